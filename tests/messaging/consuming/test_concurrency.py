"""Handlers that run at once, and what one message must never notice of another."""

import asyncio
import threading
from collections import Counter

import pytest
import sqlalchemy as sa

import onceward
from onceward.keys.identity import digest
from onceward.messaging import Message
from onceward.messaging.brokers.base import Delivery, Ownership
from onceward.messaging.consuming import claims
from onceward.messaging.consuming.failures import MessageAttempt
from onceward.messaging.consuming.inbox import Inbox
from onceward.messaging.consuming.scheduler import Scheduler
from onceward.messaging.tables import INBOX
from onceward.storage.sql.writes import session_settings
from tests.support import stores
from tests.support.bus import by_key, on, record
from tests.support.waiting import PATIENCE, until


@on("postgresql", "mysql")
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.thorough("mysql")
def test_more_transactions_run_at_once_than_the_stores_pool_has(bus, is_async):
    threads, tasks = threading.Barrier(20, timeout=PATIENCE), asyncio.Barrier(20)

    def handler(db, message):
        record(db, message)
        threads.wait()

    async def awaited(db, message):
        await stores.write(db, message.id)
        await tasks.wait()

    bus.send(*(ids := [f"{n % 20}.{n}" for n in range(60)]))
    bus.consumer(awaited if is_async else handler, concurrency=20).drain()
    assert by_key(bus.effects) == by_key(ids)


@on("redis")
def test_handlers_with_no_db_hold_no_connection_and_never_exceed_the_limit(bus):
    together, running, peaks, connections = asyncio.Barrier(50), set(), [], []

    async def handler(message):
        running.add(message.id)
        peaks.append(len(running))
        if await together.wait() == 0:
            ours = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            connections.append(bus.ask(lambda db: db.scalar(sa.text(ours))))
        running.remove(message.id)

    bus.send(*range(150))
    bus.consumer(handler, delivery="at-least-once", concurrency=50).drain()
    assert (max(peaks), len(peaks), max(connections) < 10) == (50, 150, True)


@on("postgresql")
def test_a_slow_handler_holds_up_no_other_key(bus):
    def handler(db, message):
        record(db, message)
        if message.id == "slow.0":
            until(lambda: len(bus.effects) == len(ids))

    ids = [f"{n % 9}.{n}" for n in range(300)]
    bus.send(*ids[:50], "slow.0", *(f"slow.{n}" for n in range(1, 400)), *ids[50:])
    bus.consumer(handler, concurrency=3, attempts=2).drain()
    assert by_key(bus.effects) == by_key([*ids, *(f"slow.{n}" for n in range(400))])


@on("postgresql", "mysql")
def test_no_handler_holds_the_locks_of_the_one_before_it(bus):
    with bus.engine.begin() as db:
        stores.write(db, "row")

    def handler(db, message):
        locking = sa.select(stores.LEDGER.c.id).with_for_update(skip_locked=True)
        with bus.engine.begin() as other:
            are_free.append(bool(other.execute(locking).all()))
        db.execute(stores.LEDGER.update().values(entry=message.id))
        assert message.id != "2" or message.attempt > 1

    are_free = []
    bus.send(*range(5))
    bus.consumer(handler, attempts=3).drain()
    assert are_free == [True] * 6


SETTINGS = {
    "local": ("SET LOCAL app.tenant = 'a'", "SELECT current_setting('app.tenant', true)"),
    "function": ("SELECT choose_tenant()", "SELECT current_setting('app.tenant', true)"),
    "session": ("SET app.tenant = 'a'", "SELECT current_setting('app.tenant', true)"),
    "config": ("SELECT set_config('app.x', 'a', false)", "SELECT current_setting('app.x', true)"),
    "path": (
        "SET search_path = a, public",
        "SELECT split_part(current_setting('search_path'), ',', 1)",
    ),
    "hidden path": (
        "SELECT choose_path()",
        "SELECT split_part(current_setting('search_path'), ',', 1)",
    ),
}


@on("postgresql")
@pytest.mark.parametrize("way", SETTINGS)
def test_no_setting_outlasts_its_message(bus, way):
    with bus.engine.begin() as db:
        db.exec_driver_sql("""
            CREATE FUNCTION choose_tenant() RETURNS text
                AS $$ SELECT set_config('app.tenant', 'a', true) $$ LANGUAGE sql;
            CREATE FUNCTION choose_path() RETURNS text
                AS $$ SELECT set_config('search_path', 'a, public', false) $$ LANGUAGE sql
        """)
    assert_unseen_by_the_next(bus, *SETTINGS[way])


@on("mysql")
def test_no_variable_outlasts_its_message(bus):
    assert_unseen_by_the_next(bus, "SET @tenant = 'a'", "SELECT @tenant")


def assert_unseen_by_the_next(bus, setting, reading):
    seen = []

    def handler(db, message):
        seen.append(db.scalar(sa.text(reading)) == "a")
        db.execute(sa.text(setting))
        seen.append(db.scalar(sa.text(reading)) == "a")

    bus.send(*range(3))
    bus.consumer(handler).drain()
    assert seen == [False, True] * 3


@on("postgresql")
def test_each_message_has_its_own_execution_options_and_its_engines_hooks(bus):
    engine, seen = sa.create_engine(bus.engine.url), []
    bus.stack.callback(engine.dispose)

    def handler(db, message):
        tenant = db.scalar(sa.text("SELECT current_setting('app.tenant', true)"))
        seen.append((tenant, db.connection().get_execution_options().get("mine")))
        if not tenant:
            db.connection().execution_options(mine=1)

    bus.send(0, 1)
    bus.consumer(handler, store=engine).drain()
    sa.event.listen(
        engine, "begin", lambda db: db.connection.cursor().execute(SETTINGS["local"][0])
    )
    bus.send(2, 3)
    bus.consumer(handler, store=engine).drain()
    assert seen == [(None, None)] * 2 + [("a", None)] * 2


@on("postgresql")
def test_a_local_setting_costs_no_connection(bus):
    backends = set()

    def handler(db, message):
        db.execute(sa.select(sa.func.set_config("app.tenant", "a", True)))
        db.execute(sa.text("SELECT set_config('app.user', :user, true)"), {"user": "b"})
        db.execute(sa.text("SET LOCAL app.role = 'c'"))
        backends.add(db.scalar(sa.text("SELECT pg_backend_pid()")))

    bus.send(*range(20))
    bus.consumer(handler).drain()
    assert len(backends) == 1


@pytest.mark.parametrize(
    ("statement", "values", "names"),
    [
        ("SELECT set_config('a', f(1, 2), false), set_config('b', 'x', true)", (), {"set_config"}),
        ("SELECT set_config('a', %s, %s), %s", ("x", False, True), {"set_config"}),
        ("SELECT set_config('a', 'x, true)', false)", (), {"set_config"}),
        ("SELECT %s, set_config('a', lower(%s), %s)", (1, "x", True), set()),
        ("SELECT set_config($1::VARCHAR, $2, $3::BOOLEAN)", ("a", "x", True), set()),
        ("SELECT set_config(%(a)s, %(b)s, %(c)s::BOOLEAN)", {"c": True}, set()),
        ("/* app */ SET app.tenant = 'a'", (), {"app.tenant"}),
        ("-- app\nset session app.tenant to 'a'; RESET role", (), {"app.tenant", "role"}),
        ("UPDATE t\nSET a = '; SET b = 1'", (), set()),
        ("SET LOCAL a = 1; SET CONSTRAINTS ALL DEFERRED", (), set()),
        ("USE tenant", (), {"use"}),
        ("PRAGMA foreign_keys = 1", (), {"foreign_keys"}),
    ],
)
def test_which_statements_set_something_for_the_session(statement, values, names):
    assert session_settings(statement, values) == names


@on("redis")
def test_a_chained_message_takes_one_round_trip_beside_its_own(bus):
    bus.send(*range(300))
    wire = bus.wire_to_store()
    bus.consumer().drain()
    assert (len(bus.effects), sum(wire.round_trips) < 2 * 300 + 120) == (300, True)


@on("redis")
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_commit_that_the_server_has_lost_is_not_acknowledged(bus, concurrency, monkeypatch):
    """A crash undoes the commits that were not flushed, and cuts the connection."""
    chain, runs = claims.PostgresClaims.chain, Counter()

    def chain_and_crash(self, ids):
        is_claimed = chain(self, ids)
        if runs["k.1"] == 1 and not runs["k.2"]:
            runs["k.2"] = 1
            with bus.engine.begin() as db:
                db.exec_driver_sql("DELETE FROM ledger")
                db.exec_driver_sql("UPDATE onceward_inbox SET state = 'open' WHERE state = 'done'")
            self._db.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")
        return is_claimed

    def handler(db, message):
        runs[message.id] += 1
        record(db, message)

    monkeypatch.setattr(claims.PostgresClaims, "chain", chain_and_crash)
    monkeypatch.setattr(Scheduler, "_messages_in_a_job", lambda _: 10)
    bus.send(*(ids := [f"k.{n}" for n in range(4)]))
    bus.consumer(handler, concurrency=concurrency).drain()
    assert (bus.effects, runs["k.0"]) == (ids, 2)


@on("postgresql", "mysql")
def test_a_chained_message_that_a_rival_has_finished_has_no_second_effect(bus):
    def handler(db, message):
        record(db, message)
        if message.id == "0":
            with onceward.outside(), bus.engine.begin() as rival:
                rival.execute(INBOX.update().filter_by(id=taken).values(state="done", token="wr"))

    consumer = bus.consumer(handler)
    taken = digest(consumer._configs[0].group_id, "1")
    bus.send(0, 1, 2)
    consumer.drain()
    assert bus.effects == ["0", "2"]


@on("postgresql")
def test_a_refused_commit_never_reaches_the_next_handler(bus):
    with bus.engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED"))
    runs = Counter()

    def handler(db, message):
        runs[message.id] += 1
        for _ in range(2 if message.id == "twice" else 1):
            record(db, message)

    bus.send("0", "twice", "1")
    bus.consumer(handler, attempts=2).drain()
    assert (bus.effects, runs["0"], runs["1"]) == (["0", "1"], 1, 1)


@on("postgresql")
def test_a_success_is_confirmed_only_if_its_row_is_still_done(bus):
    bus.send("kept")
    (consumer := bus.consumer()).drain()
    (config,) = consumer._configs
    kept, undone = (
        MessageAttempt(
            config.identify(Delivery(Message("t", id_, b""), None, Ownership(None), None))
        )
        for id_ in ("kept", "undone")
    )
    inbox = Inbox(config, "wours")
    assert [bus.ask(inbox.confirm, some) for some in ([kept], [kept, undone])] == [True, False]


@on("postgresql")
def test_a_duplicate_of_an_unflushed_commit_is_flushed_before_its_ack(bus):
    bus.send(0)
    bus.consumer().drain()
    bus.send(0)
    before = bus.ask(lambda db: db.scalar(sa.text("SELECT xmax::text FROM onceward_inbox")))
    bus.consumer().drain()
    # A transaction that has locked a row has written to the log, so its commit waits for the disk.
    assert bus.count(f"inbox WHERE xmax::text <> '{before}'") == 1


@on("postgresql")
def test_a_stop_lets_the_running_handlers_finish_and_starts_no_other(bus):
    together = threading.Barrier(4, lambda: consumer.stop(), PATIENCE)

    def handler(db, message):
        together.wait()
        record(db, message)

    bus.send(*range(20))
    (consumer := bus.consumer(handler, concurrency=4)).run()
    assert (len(bus.effects), bus.count("inbox WHERE state IN ('batched', 'alone')")) == (4, 0)
