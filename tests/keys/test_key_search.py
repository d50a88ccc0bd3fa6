"""Searching keys: the right ones in order, at a cost that does not grow with the store."""

import hashlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import redis
import sqlalchemy as sa

import onceward
from onceward import atomic, idempotent
from onceward.keys import admin, rows
from onceward.keys.identity import MAX_KEY_LENGTH, Identity
from onceward.keys.lifecycle import UNSETTLED, Event, State
from onceward.keys.records import Command, Search
from onceward.keys.registry import records_of
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from onceward.storage.sql import search_indexes
from tests.conftest import started
from tests.support import many_keys, released_shop, stores
from tests.support.many_keys import drop_indexes
from tests.support.servers import ShardedRedis
from tests.support.stores import only, only_store
from tests.support.waiting import PATIENCE, until

STORED = 20_000
debit = atomic(key="order", name="debit")(lambda db, order: None)


def leave(store, event, name, key, **content):
    command = Command(event, Identity(os.urandom(16), name, key, ""), "aa", **content)
    assert run(records_of(open_store(store)).apply(command)) is None
    return command.identity.id


def listed(store, **filters):
    return [record.identity.key for record in stores.records(store, **filters)]


def lacking(engine, schema=None):
    with engine.connect() as db:
        return len(search_indexes.missing(db, schema))


def position(record):
    """Written out again, to check the stores' own orders."""
    if record.outcome == "running":
        return 0, record.started_at
    return 1 if record.outcome == "unknown" else 2, -record.updated_at


def check_every_filter(store, monkeypatch):
    monkeypatch.setattr(admin, "_MAX_COUNTED", 1)  # so that the store has to choose
    monkeypatch.setattr("onceward.keys.redis._SCANNED_AT_ONCE", 8)
    kinds = [
        (Event.CLAIM, {"lease": 600}),
        (Event.CLAIM, {"lease": 0.001}),
        (Event.FAIL, {"error": "TimeoutError"}),
        (Event.FAIL, {"error": "HTTP 502"}),
        (Event.FAIL, {}),
        (Event.FINISH, {"result": b"\n"}),
        (Event.FINISH, {"keep": 0.001}),
        (Event.WITHDRAW, {}),
    ]
    names = ['pay "ü"', "n" * 499 + "a", "n" * 499 + "b"]
    mix = itertools.product(range(2), names, kinds)
    ids = [leave(store, event, name, f"k{n}", **more) for n, name, (event, more) in mix]
    records = records_of(open_store(store))
    until(lambda: run(records.read(ids[-2])) is None)
    stored = sorted(filter(None, (run(records.read(id_)) for id_ in ids)), key=position)
    assert len(stored) == 36
    middle = sorted(record.updated_at for record in stored)[18] - 0.0000005
    filters = {
        "name": [None, *names[:2]],
        "state": [None, "running", "unknown", "done"],
        "error": [None, "Timeout", "timeout", "Lapsed", "e"],
        "since": [None, datetime.fromtimestamp(middle, UTC), timedelta(hours=1), timedelta(0)],
    }
    for name, state, error, since in itertools.product(*filters.values()):
        if [name, state, error, since].count(None) < 2:
            continue
        wanted = [
            record
            for record in stored
            if name in (None, record.identity.name)
            and state in (None, record.outcome)
            and (error is None or error in (record.cause or ""))
            and since != timedelta(0)
            and (not isinstance(since, datetime) or record.updated_at >= middle)
        ]
        for limit in (None, 2):
            found = stores.records(
                store, name=name, state=state, error=error, since=since, limit=limit
            )
            assert list(map(position, found)) == list(map(position, wanted[:limit]))
            assert {r.identity.id for r in found} <= {r.identity.id for r in wanted}
    assert (listed(store, key="k1"), listed(store, key="k1", name=names[1])) == (
        ["k1"] * 18,
        ["k1"] * 6,
    )


def test_every_filter_gives_the_first_matches_in_order(store, monkeypatch):
    check_every_filter(store, monkeypatch)


@pytest.mark.thorough("mysql", "postgresql")
def test_a_table_without_the_indexes_gives_the_same(engine, monkeypatch, caplog):
    onceward.migrate(engine)
    assert (listed(engine), caplog.text) == ([], "")
    drop_indexes(engine)
    check_every_filter(engine, monkeypatch)
    assert "`onceward migrate` adds them" in caplog.text


def test_one_address_for_several_shards_gives_the_same(stack, monkeypatch):
    # There, a script that scans would see only one shard.
    monkeypatch.setattr("onceward.keys.redis._SCAN", "return {'0'}")
    check_every_filter(started(stack, ShardedRedis()).url, monkeypatch)


def test_the_longest_keys_are_stored_and_told_apart(store):
    start = os.urandom(MAX_KEY_LENGTH // 2).hex()[1:]
    name = "".join(chr(0x20000 + byte) for byte in os.urandom(500))
    for end in "ab":
        leave(store, Event.FINISH, name, start + end)
    assert listed(store, key=f"{start}a", name=name) == [f"{start}a"]


def rows_read(db, statement):
    """How many rows the database looks at for the statement."""
    if db.dialect.name == "sqlite":
        steps = []  # a row takes it at least three
        db.connection.set_progress_handler(lambda: steps.append(1), 10)
        db.execute(statement).all()
        return len(steps)
    if db.dialect.name == "postgresql":  # or the workers' rows would not be counted
        db.exec_driver_sql("SET max_parallel_workers_per_gather = 0")
    counters = {
        "postgresql": "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
        "WHERE relname = 'onceward_keys'",
        "mysql": "SHOW SESSION STATUS "
        "WHERE variable_name LIKE 'Handler_read%' OR variable_name = 'Handler_icp_attempts'",
    }[db.dialect.name]

    def so_far():
        return sum(int(row[-1]) for row in db.execute(sa.text(counters)))

    before = so_far()
    db.execute(statement).all()
    return so_far() - before


def test_a_sql_search_reads_little_more_than_it_finds(sql_store, engine):
    many_keys.fill(sql_store, STORED)
    leave(sql_store, Event.FINISH, "bulk", random := "c0ffee00" * 4)
    leave(sql_store, Event.FINISH, "rare", "done")
    leave(sql_store, Event.FAIL, "bulk", "unknown", error="Timeout")
    searches = [
        *({}, {"states": (State.DONE,)}, {"name": "bulk"}, {"name": "rare"}),
        *({"since": timedelta(seconds=30)}, {"since": timedelta(days=1), "name": "bulk"}),
        *({"key": f"k{STORED}"}, {"key": random, "name": "bulk"}),
        *({"error": "Time"}, {"states": UNSETTLED, "name": "bulk", "limit": None}),
    ]
    with engine.connect() as db:
        for filters in searches:
            statement = rows.matching(Search(**{"limit": 20} | filters), engine.name)
            assert db.execute(statement).all(), filters
            assert rows_read(db, statement) < STORED / 40, filters
    assert listed(sql_store, limit=5) == ["unknown", "done", random, "k1", "k2"]


@only_store("redis", "cluster")
def test_redis_sends_little_more_than_is_printed_and_runs_only_short_scripts(store, server):
    shared = server("cluster" if "cluster" in store else "redis")
    nodes = [node.client for node in getattr(shared, "nodes", [shared])]
    many_keys.fill(store, STORED)
    leave(store, Event.FAIL, "bulk", "unknown", result=bytes(1 << 20))
    assert listed(store, limit=3) == ["unknown", "k1", "k2"]
    for search, most in [
        (Search(limit=20), 1000),
        (Search(states=UNSETTLED), 1),
        (Search(key=f"k{STORED}"), 1),
    ]:
        for node in nodes:
            node.config_resetstat()
        run(records_of(open_store(store)).search(search, lambda _: None))
        assert (
            sum(node.info("stats")["total_net_output_bytes"] for node in nodes) < 150 * most + 9999
        )
        assert sum(n.info("commandstats")["cmdstat_eval"]["calls"] for n in nodes) > STORED / 1000


@only_store("cluster")
def test_a_key_whose_slot_is_being_moved_is_found(store, server):
    many_keys.fill(store, 3)
    key, cluster = f"onceward:key:{hashlib.md5(b'1').hexdigest()}", open_store(store).client
    slot, port = cluster.keyslot(key), cluster.get_node_from_key(key).port
    source, target, _ = sorted(server("cluster").nodes, key=lambda node: node.port != port)
    old, new = (node.client.execute_command("CLUSTER MYID") for node in (source, target))
    try:
        target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", old)
        source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", new)
        source.client.migrate("127.0.0.1", target.port, key, 0, 5000)
        assert listed(store) == ["k1", "k2", "k3"]
    finally:
        for node in (source, target):
            node.client.flushall()
            node.client.execute_command("CLUSTER SETSLOT", slot, "STABLE")


@only_store("redis")
def test_a_record_of_a_later_format_is_reported(store):
    with redis.Redis.from_url(store) as client:
        client.set(f"onceward:key:{'0' * 32}", "[2]\n")
    with pytest.raises(onceward.StoreUnavailable, match="cannot read"):
        listed(store)


def test_a_new_table_has_the_indexes(engine):
    with engine.begin() as db:
        debit(db, "A")
    assert lacking(engine) == 0


@only("postgresql")
def test_a_tenants_table_gets_them_too(engine):
    with engine.begin() as db:
        db.exec_driver_sql('CREATE SCHEMA "Acme"')
    tenant = engine.execution_options(schema_translate_map={None: "Acme"})
    leave(tenant, Event.FINISH, "n", "A")
    assert lacking(engine, "Acme") == 0
    with engine.begin() as db:
        db.exec_driver_sql('DROP INDEX "Acme".onceward_keys_by_key')
    onceward.migrate(tenant)
    assert (lacking(engine, "Acme"), listed(tenant, key="A")) == (0, ["A"])


@pytest.mark.thorough("sqlite")
def test_a_released_table_is_indexed_only_by_migrate_and_still_serves_the_release(
    released, sql_store, engine
):
    first = released.call(released_shop.call_functions, sql_store, "old")
    replayed = released_shop.call_functions(sql_store, "new")
    assert replayed["O-1"] == first["O-1"]
    assert (listed(sql_store, key="O-1"), lacking(engine)) == (["O-1"] * 2, 3)
    onceward.migrate(sql_store)
    assert (listed(sql_store, key="O-1"), lacking(engine)) == (["O-1"] * 2, 0)
    assert released.call(released_shop.call_functions, sql_store, "old again") == replayed


@pytest.fixture
def unindexed(engine):
    onceward.migrate(engine)
    drop_indexes(engine)
    return engine


@only("postgresql", "mysql")
def test_claims_go_on_while_the_build_waits_for_an_open_transaction(unindexed, sql_store):
    waiting = {
        "postgresql": "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' "
        "AND datname = current_database()",
        "mysql": "SELECT 1 FROM information_schema.processlist WHERE state LIKE '%metadata lock'",
    }[unindexed.name]

    def build_is_waiting():
        with unindexed.connect() as db:
            return db.scalar(sa.text(waiting))

    with ThreadPoolExecutor(1) as threads:
        with unindexed.begin() as db:
            debit(db, "open")
            migration = threads.submit(onceward.migrate, sql_store)
            until(build_is_waiting)
            assert idempotent(sql_store, key="n", name="n")(lambda n: n)(7) == 7
            onceward.migrate(unindexed)  # a second one neither waits nor disturbs the first
            assert not migration.done()
        migration.result(PATIENCE)
    assert lacking(unindexed) == 0


def test_a_transaction_that_never_ends_only_postpones_the_build(unindexed, monkeypatch, caplog):
    monkeypatch.setattr(search_indexes, "_MYSQL_TRIES", 1)
    monkeypatch.setattr(search_indexes, "_POSTGRESQL_TIMEOUT", 0.3)
    with unindexed.begin() as db:
        debit(db, "open")
        onceward.migrate(unindexed)
    assert ("`onceward migrate` again" in caplog.text, lacking(unindexed)) == (True, 3)
    monkeypatch.undo()
    onceward.migrate(unindexed)
    assert lacking(unindexed) == 0


@only("postgresql")
def test_the_callers_snapshot_postpones_it_and_leaves_no_index(unindexed, monkeypatch, caplog):
    monkeypatch.setattr(search_indexes, "_POSTGRESQL_TIMEOUT", 0.3)
    with unindexed.connect().execution_options(isolation_level="REPEATABLE READ") as db:
        db.exec_driver_sql("SELECT 1")
        onceward.migrate(unindexed)
    assert "`onceward migrate` again" in caplog.text
    with unindexed.connect() as db:
        assert not db.scalar(sa.text("SELECT count(*) FROM pg_index WHERE NOT indisvalid"))


def test_several_migrations_at_once(unindexed, sql_store):
    everyone = threading.Barrier(4)

    def migrate(_):
        engine = sa.create_engine(stores.with_driver(sql_store))
        everyone.wait(PATIENCE)
        onceward.migrate(engine)
        engine.dispose()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(migrate, range(4)))
    assert lacking(unindexed) == 0


@only("postgresql")
def test_a_build_that_was_cut_short_is_made_again(unindexed):
    for key in "AB":
        leave(unindexed, Event.FINISH, "n", key)
    failing = "CREATE UNIQUE INDEX CONCURRENTLY onceward_keys_by_state ON onceward_keys (state)"
    with unindexed.connect() as db, pytest.raises(sa.exc.IntegrityError):
        db.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(failing)
    assert lacking(unindexed) == 3
    onceward.migrate(unindexed)
    assert lacking(unindexed) == 0


@pytest.mark.parametrize("kind", stores.ASYNC_DRIVERS)
async def test_an_async_engine_builds_them_too(kind, async_ledger):
    engine, watch = async_ledger(kind)
    onceward.migrate(watch)
    drop_indexes(watch)
    await onceward.aio.migrate(engine)
    await engine.dispose()
    assert lacking(watch) == 0


@only("postgresql", "mysql")
def test_a_user_who_may_not_index_can_still_migrate_claim_and_search(unindexed, sql_store, caplog):
    user = f"app_{os.urandom(4).hex()}"
    everything = "ALL TABLES IN SCHEMA public" if unindexed.name == "postgresql" else "*"
    login = user if unindexed.name == "postgresql" else f"{user}@localhost"
    with unindexed.begin() as db:
        db.exec_driver_sql(f"CREATE USER {login}")
        db.exec_driver_sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {everything} TO {login}")
    url = sql_store.replace("root", user)
    onceward.migrate(url)
    assert "may not index" in caplog.text
    assert (idempotent(url, key="n", name="n")(lambda n: n)("A"), listed(url)) == ("A", ["A"])
