"""The SQL helpers beside hand-written statements: commits a second, median of 100 rounds."""

import itertools
import tempfile
import time

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from benchmarks.figures import Figure
from benchmarks.harness import Samples
from onceward.versions import StateMachine, insert_once, update_versioned, upsert
from tests.support.servers import MariaDb, Postgres
from tests.support.stores import with_driver

TITLE = "SQL helpers, commits a second"
ROUNDS = 100  # short ones, since the time of a sync drifts
CALLS = 50
ROWS = sa.Table(
    "rows",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("status", sa.String(16)),
    sa.Column("cents", sa.Integer),
    sa.Column("version", sa.Integer),
)
FLOW = StateMachine(ROWS.c.status, {"CREATED": ["PAID"]})
c = ROWS.c


def new_row(id_, version=1):
    return {"id": id_, "status": "CREATED", "cents": 100, "version": version}


def ours(engine):
    def debit(id_):
        return update_versioned(engine, ROWS, {"id": id_}, lambda row: {"cents": row.cents - 1})

    return {
        "insert_once": committed(engine, lambda db, id_: insert_once(db, ROWS, new_row(id_))),
        "upsert": committed(
            engine, lambda db, id_: upsert(db, ROWS, new_row(id_, 2), version="version")
        ),
        "advance": committed(engine, lambda db, id_: FLOW.advance(db, {"id": id_}, "PAID")),
        "update_versioned": debit,
    }


def by_hand(engine):
    """Each statement is built once, which is the fastest way to write it."""
    start = {"mysql": mysql, "postgresql": postgresql, "sqlite": sqlite}[engine.name].insert(ROWS)
    names = ("status", "cents", "version")
    if engine.name == "mysql":
        new, inserting = start.inserted, start.prefix_with("IGNORE")
        changes = [(n, sa.func.if_(c.version < new.version, new[n], c[n])) for n in names]
        upserting = start.on_duplicate_key_update(changes)
    else:
        new, inserting = start.excluded, start.on_conflict_do_nothing()
        changes = {name: new[name] for name in names}
        is_newer = c.version < new.version
        upserting = start.on_conflict_do_update(index_elements=["id"], set_=changes, where=is_newer)
    the_row = c.id == sa.bindparam("key")
    paying = ROWS.update().where(the_row, c.status == "CREATED")
    paying = paying.values(status="PAID", version=c.version + 1)
    reading = ROWS.select().where(the_row)
    writing = ROWS.update().where(the_row, c.version == sa.bindparam("seen"))

    def debit(db, id_):
        row = db.execute(reading, {"key": id_}).one()
        changed = {"cents": row.cents - 1, "version": row.version + 1}
        return db.execute(writing, {"key": id_, "seen": row.version, **changed}).rowcount

    statements = {
        "insert_once": lambda db, id_: db.execute(inserting, new_row(id_)),
        "upsert": lambda db, id_: db.execute(upserting, new_row(id_, 2)),
        "advance": lambda db, id_: db.execute(paying, {"key": id_}).rowcount,
        "update_versioned": debit,
    }
    return {name: committed(engine, statement) for name, statement in statements.items()}


def committed(engine, work):
    def call(id_):
        with engine.begin() as db:
            return work(db, id_)

    return call


def measure(label, url):
    engine, samples, ids = sa.create_engine(with_driver(url)), Samples(), itertools.count()
    ROWS.create(engine)
    contenders = {"ours": ours(engine), "by hand": by_hand(engine)}
    for number, warming in enumerate((True, *[False] * ROUNDS)):
        for who, calls in sorted(contenders.items(), reverse=number % 2):
            batch = list(itertools.islice(ids, CALLS))
            for name, call in calls.items():
                began = time.perf_counter()
                assert all(call(id_) for id_ in batch)
                if not warming:
                    samples.add(who, name, value=CALLS / (time.perf_counter() - began))
    engine.dispose()
    for name in contenders["ours"]:
        rate, bare = (samples.median(who, name) for who in contenders)
        yield Figure(f"{label}, `{name}`", rate, "by hand", bare)


def figures():
    for label, kind in (("PostgreSQL", Postgres), ("MariaDB", MariaDb)):
        with kind(durable=True) as server, server.empty() as url:
            yield from measure(label, url)
    with tempfile.TemporaryDirectory() as folder:
        yield from measure("SQLite", f"sqlite:///{folder}/rows.db")
