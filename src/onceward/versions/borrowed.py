"""Writing in a caller's Session or Connection as the ORM would."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, inspect
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import set_committed_value

from onceward.storage import dialects
from onceward.storage.base import TIMEOUT
from onceward.versions.targets import Target, Values, is_expression


def connection_of(db: Session | Connection, target: Target) -> Connection:
    if isinstance(db, Connection):
        return db
    if db.autoflush:
        db.flush()
    return db.connection({"mapper": target.mapper, "clause": target.parts[0].table})


def refresh(db: Session | Connection, target: Target, where: Values, written: Values) -> None:
    """Bring the session's own object for that row up to date."""
    if isinstance(db, Connection) or not (target.mapper and db.identity_map):
        return
    computed = [n for n, c in target.columns.items() if c.onupdate or c.server_onupdate]
    for found in _objects(db, target, where):
        state: Any = inspect(found)
        stale = [name for name in computed if name not in written]
        for name, value in written.items():
            if name in state.committed_state or name in target.key:
                continue  # a change that the caller has yet to flush
            if is_expression(value):
                stale.append(name)
            else:
                set_committed_value(found, name, value)
        if stale := [name for name in stale if name not in state.committed_state]:
            db.expire(found, stale)


def _objects(session: Session, target: Target, where: Values) -> list[object]:
    assert target.mapper
    if all(name in where for name in target.key):
        key = target.mapper.identity_key_from_primary_key(tuple(where[n] for n in target.key))
        found = session.identity_map.get(key)
        return [] if found is None else [found]
    return [
        each
        for each in session.identity_map.values()
        if isinstance(each, target.mapper.class_)
        and all(vars(each).get(name) == value for name, value in where.items())
    ]


@contextlib.contextmanager
def savepoint(connection: Connection) -> Iterator[None]:
    if dialects.is_autocommit(connection):  # where an error spoils nothing
        yield
        return
    if connection.dialect.name == "sqlite":
        dialects.begin_sqlite_write(connection, TIMEOUT)
    with connection.begin_nested():
        yield


def has_snapshot(connection: Connection) -> bool:
    """Whether this is PostgreSQL above READ COMMITTED, as far as SQLAlchemy knows."""
    level = connection.get_execution_options().get("isolation_level")
    level = level or connection.default_isolation_level or ""
    return connection.dialect.name == "postgresql" and level[:3].upper() in ("REP", "SER")
