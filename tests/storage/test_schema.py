import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

import onceward
from onceward import atomic, idempotent
from onceward.config.center.tables import CONFIGS
from onceward.coordination import Sequence
from onceward.coordination.sql.tables import COUNTERS, ENTRIES, LOCKS
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.records import Command
from onceward.keys.registry import records_of
from onceward.keys.rows import KEYS
from onceward.messaging import Consumer, Producer, send
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from onceward.storage.sql import schema, sweep
from onceward.storage.sql.store import PoolKind
from tests.support import processes, stores
from tests.support.stores import LEDGER, entries, only, write
from tests.support.waiting import PATIENCE, until

debit = atomic(key="order", name="debit", ttl=1)(lambda db, order: write(db, order) and None)


def test_migrate_may_be_repeated_on_any_store(store):
    onceward.migrate(store)
    asyncio.run(onceward.aio.migrate(store))
    assert stores.records(store) == []


def test_the_migrations_make_the_tables_that_the_code_uses(engine):
    onceward.migrate(engine)
    for table in (KEYS, LOCKS, COUNTERS, ENTRIES, *CONFIGS.metadata.tables.values()):
        made = [column["name"] for column in sa.inspect(engine).get_columns(table.name)]
        assert sorted(made) == sorted(table.columns.keys())
    folder = schema._MIGRATIONS
    scripts = ScriptDirectory(folder, version_locations=[str(folder)])
    assert scripts.get_heads() == [max(schema._TABLES)]


def first_use(url, everyone, number):
    everyone.wait(PATIENCE)
    if number % 2:
        idempotent(url, key="order", name="n")(lambda order: 1)(number)
    else:
        with sa.create_engine(stores.with_driver(url)).begin() as db:
            debit(db, number)


def test_several_processes_start_at_once(engine, sql_store, stack):
    everyone = processes.CONTEXT.Barrier(6)
    children = [
        stack.enter_context(processes.child(first_use, sql_store, everyone, n)) for n in range(6)
    ]
    assert [child.join(60) or child.exitcode for child in children] == [0] * 6
    assert len(entries(engine)) == 3


@only("mysql")
def test_a_second_pool_does_not_use_an_engine_that_is_still_learning_its_server(sql_store):
    engine, began, other_is_done = (
        sa.create_engine(stores.with_driver(sql_store)),
        threading.Event(),
        threading.Event(),
    )
    learn = engine.dialect.initialize

    def slowly(connection):
        if not began.is_set():
            began.set()
            other_is_done.wait(PATIENCE)
        learn(connection)

    engine.dialect.initialize, store = slowly, open_store(engine)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(
            lambda: run(store.call(lambda _: 1, PoolKind.RENEWALS, timeout=PATIENCE))
        )
        began.wait(PATIENCE)
        try:
            assert run(store.call(lambda _: 2)) == 2
        finally:
            other_is_done.set()
        assert first.result() == 1


@only("postgresql")
def test_an_upgrade_keeps_the_keys_and_needs_no_migration_until_new_tables_are_used(
    sql_store, engine
):
    role, runs = f"app_{os.urandom(4).hex()}", []

    def pay(url):
        return idempotent(url, key="order", name="n")(lambda order: runs.append(order) or 7)("A")

    pay(sql_store)
    with engine.begin() as db:  # as the first release left it
        later = {*sa.inspect(db).get_table_names()} - {"onceward_keys", "onceward_version"}
        db.execute(sa.text(f"DROP TABLE {', '.join(later)}"))
        db.execute(sa.text("UPDATE onceward_version SET version_num = '0001'"))
        db.execute(sa.text(f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC"))
        db.execute(sa.text(f"GRANT ALL ON onceward_keys, onceward_version TO {role}"))
    assert pay(sql_store.replace("root", role)) == 7
    with pytest.raises(onceward.SchemaMissing):
        Sequence(sql_store.replace("root", role), "n").next()
    assert (Sequence(sql_store, "n").next(), pay(sql_store), runs) == (1, 7, ["A"])


def test_making_the_tables_never_commits_the_callers_work(engine):
    with engine.connect() as db:
        write(db, "the caller's")
        debit(db, "A")
        db.rollback()
    assert entries(engine) == []


@only("mysql")
def test_a_snapshot_older_than_the_tables(engine):
    with engine.connect() as db:
        write(db, "the caller's")
        db.execute(LEDGER.select()).all()
        with pytest.raises(onceward.SchemaMissing, match=r"onceward migrate.*onceward\.migrate"):
            debit(db, "A")
        db.commit()
        debit(db, "A")
        db.commit()
    assert entries(engine) == ["the caller's", "A"]


@only("postgresql")
def test_a_user_who_may_not_make_tables(engine, sql_store):
    role = f"app_{os.urandom(4).hex()}"
    with engine.begin() as db:
        db.execute(sa.text(f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC"))
    pay = idempotent(sql_store.replace("root", role), key="order", name="n")(lambda order: 1)
    with pytest.raises(onceward.SchemaMissing, match="may not create"):
        pay("A")
    onceward.migrate(engine)
    with engine.begin() as db:
        db.execute(sa.text(f"GRANT ALL ON onceward_keys, onceward_version TO {role}"))
    assert pay("B") == 1


def test_tables_that_a_test_suite_dropped_come_back(engine):
    pay = idempotent(engine, key="order", name="n")(lambda order: order)
    for order in ("A", "B", "C"):
        if order == "B":
            assert pay(order) == order
        else:
            with engine.begin() as db:
                debit(db, order)
        with engine.begin() as db:
            db.execute(sa.text("DROP TABLE onceward_keys"))
    assert entries(engine) == ["A", "C"]


def test_a_newer_release_may_have_migrated_already(engine, sql_store):
    onceward.migrate(engine)
    with engine.begin() as db:
        db.execute(sa.text("UPDATE onceward_version SET version_num = '9999'"))
    assert idempotent(sql_store, key="order", name="n")(lambda order: 1)("A") == 1


@pytest.mark.parametrize("mode", ["leased", "atomic"])
def test_expired_rows_are_swept_by_ordinary_use(engine, mode, monkeypatch):
    monkeypatch.setattr(sweep, "SWEPT_AT_ONCE", 7)
    records = records_of(open_store(engine))
    for name, keep in [("old", 0.001)] * 30 + [("kept", 600)]:
        identity = Identity(os.urandom(16), name, "k", "")
        run(records.apply(Command(Event.FAIL, identity, "aa", keep)))

    def names_after_a_call():
        if mode == "leased":
            idempotent(engine, key="order", name="new")(lambda order: 1)(os.urandom(8))
        with engine.begin() as db:
            if mode == "atomic":
                debit(db, os.urandom(8).hex())
            return set(db.scalars(sa.select(KEYS.c.name)))

    until(lambda: "old" not in names_after_a_call())
    assert "kept" in names_after_a_call()


def test_blocking_calls_through_an_async_driver_sweep_too(new_store):
    url = new_store("postgresql+asyncpg")
    pay = idempotent(url, key="order", name="n", ttl=0.01)(lambda order: 1)
    pay("old")

    def swept():
        pay(os.urandom(8))
        with open_store(stores.with_driver(url)).engine.connect() as db:
            return "old" not in db.scalars(sa.select(KEYS.c.key)).all()

    assert until(swept)


def test_the_second_releases_tables_gain_those_of_messages(sql_store, engine):
    first = Sequence(engine, "n").next()
    with engine.begin() as db:
        for table in schema._TABLES[schema.OUTBOX]:
            db.execute(sa.text(f"DROP TABLE {table}"))
        db.execute(sa.text("UPDATE onceward_version SET version_num = '0002'"))
    with Producer(sql_store) as producer:
        producer.send("t", 1, id="A")
    Consumer(sql_store, "t", lambda db, message: write(db, message.id), group="g").drain()
    assert (entries(engine), Sequence(engine, "n").next()) == (["A"], first + 1)


def test_the_third_releases_tables_gain_those_of_configs(sql_store, engine, bare_edge):
    with engine.begin() as db:
        send(db, "t", 1, id="A")
    assert not sa.inspect(engine).has_table(CONFIGS.name)
    bare_edge.start_center(sql_store)
    assert "version 1" in bare_edge.publish({"a": "1"})
    Consumer(sql_store, "t", lambda db, message: write(db, message.id), group="g").drain()
    assert entries(engine) == ["A"]


@only("sqlite")
def test_a_table_that_mysql_skips_during_anothers_migration_is_asked_for_again(engine):
    errors = [sa.exc.OperationalError("DESCRIBE", None, Exception(1684, "was skipped"))]

    def work(db):
        if errors:
            raise errors.pop()
        return "done"

    assert run(open_store(engine).call(work)) == "done"
