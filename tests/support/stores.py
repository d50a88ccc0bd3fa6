import contextlib
import functools
import tempfile
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase

import onceward
from onceward.keys import admin
from onceward.keys.registry import records_of
from onceward.runtime.durations import DAY, redelivered_for
from onceward.runtime.flow import run
from onceward.storage.registry import open_store

SQL = ["sqlite", "postgresql", "mysql"]
ALL = [*SQL, "redis", "cluster"]
ASYNC_DRIVERS = [
    "sqlite+aiosqlite",
    "postgresql+asyncpg",
    "postgresql+psycopg_async",
    "mysql+asyncmy",
    "mysql+aiomysql",
]

LEDGER = sa.Table(
    "ledger",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("entry", sa.String(80), nullable=False),
)


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __table__ = LEDGER


def only(*kinds):
    return pytest.mark.parametrize("sql_store", kinds, indirect=True)


def only_store(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@contextlib.contextmanager
def empty(kind, server, folder):
    family, _, driver = kind.partition("+")
    if family == "sqlite":
        yield f"{kind}:///{folder}/{uuid.uuid4().hex}.db"
        return
    with server(family).empty() as url:
        yield url.replace("://", f"+{driver}://") if driver else url


@contextlib.contextmanager
def migrated(kind, server, folder):
    """Like `empty`, but on PostgreSQL and SQLite it copies a database that has onceward's tables.

    That is quicker than making them. Other stores are empty, and get the tables at first use.
    """
    family = kind.partition("+")[0]
    if family == "postgresql":
        with server(family).empty(f"TEMPLATE {_postgresql_template(server(family))}") as url:
            yield url.replace(family, kind, 1)
        return
    with empty(kind, server, folder) as url:
        if family == "sqlite":
            Path(sa.make_url(url).database).write_bytes(sqlite_template())
        yield url


@functools.cache
def _postgresql_template(server):
    server.admin("CREATE DATABASE migrated")
    _migrate(server.url_of("migrated"))
    return "migrated"


@functools.cache
def sqlite_template():
    with tempfile.TemporaryDirectory() as folder:
        _migrate(f"sqlite:///{folder}/migrated.db")
        return Path(folder, "migrated.db").read_bytes()


def _migrate(url):
    engine = sa.create_engine(with_driver(url))
    try:
        onceward.migrate(engine)
    finally:
        engine.dispose()


def with_driver(url):
    """The same database through its usual blocking driver."""
    scheme, rest = url.split("://")
    family = scheme.partition("+")[0]
    driver = {"postgresql": "+psycopg", "mysql": "+pymysql"}.get(family, "")
    return f"{family}{driver}://{rest}"


def write(db, entry):
    return db.execute(LEDGER.insert().values(entry=entry))


def entries(engine):
    with engine.connect() as db:
        return db.scalars(sa.select(LEDGER.c.entry).order_by(LEDGER.c.id)).all()


def records(store, **filters):
    return run(admin.find(records_of(open_store(store)), **filters)).records


def states(store):
    return {record.identity.key: str(record.outcome) for record in records(store)}


def days_kept(store):
    return {
        each.identity.key: each.expires_at and round((each.expires_at - each.updated_at) / DAY)
        for each in records(store)
    }


@contextlib.contextmanager
def in_a_handler(days):
    """Run the block as a consumer whose inbox keeps an id for this long runs its handler."""
    token = redelivered_for.set(days * DAY)
    try:
        yield
    finally:
        redelivered_for.reset(token)
