"""A consumer's transactions, failures and options, on each SQL store."""

import asyncio
import contextlib
import threading
import time
from collections import Counter

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import sessionmaker

import onceward
from onceward import ConfigurationError, aio
from onceward.messaging import Consumer, Processor, Producer, Relay, dead_letters, send
from onceward.messaging.consuming import acking_last, batch, scheduler
from onceward.messaging.consuming.inbox import Ending, Inbox
from onceward.runtime.flow import pause
from tests.support import stores
from tests.support.bus import on, record
from tests.support.waiting import PATIENCE, auntil, until

ON_SQL = on(*stores.SQL)


@pytest.fixture(autouse=True)
def whole_batches(monkeypatch):
    """So that a busy machine cuts none short."""
    for module in (batch, scheduler):
        monkeypatch.setattr(module, "MAX_BATCH_SECONDS", PATIENCE)


def raising(db):
    raise ValueError


def failing_statement(db):
    stores.write(db, None)


def failing_flush(db):
    db.add(stores.Entry(entry=None))


def swallowed_flush(db):
    connection = db.connection()
    with contextlib.suppress(sa.exc.IntegrityError):
        failing_flush(db)
        db.flush()
    stores.write(connection, "after the rollback")


def committing(db):
    with contextlib.suppress(onceward.TransactionMisuse):
        db.commit()


def rolling_back(db):
    db.connection().rollback()


def leaving_a_savepoint(db):
    db.connection().begin_nested()


FAILURES = [
    raising,
    failing_statement,
    failing_flush,
    swallowed_flush,
    committing,
    rolling_back,
    leaving_a_savepoint,
]


@ON_SQL
def test_one_that_fails_touches_none_of_its_neighbours(bus):
    runs, ways = Counter(), {way.__name__: way for way in FAILURES}

    def handler(db, message):
        runs[message.id] += 1
        record(db, message)
        send(db, "next", None, id=message.id)
        ways.get(message.id, id)(db)

    good = [str(n) for n in range(len(ways) + 1)]
    bus.send(good[0], *(id_ for pair in zip(ways, good[1:], strict=True) for id_ in pair))
    bus.consumer(handler, attempts=2).drain()
    assert (bus.effects, bus.count("outbox WHERE topic = 'next'")) == (good, len(good))
    assert runs == dict.fromkeys(good, 1) | dict.fromkeys(ways, 2)
    assert sorted(letter.message_id for letter in bus.letters) == sorted(ways)


@on("postgresql")
def test_waiting_messages_share_a_transaction_whose_inbox_rows_come_first(bus, monkeypatch):
    monkeypatch.setattr(scheduler, "_WORK_AHEAD", PATIENCE)
    seen = []

    def handler(db, message):
        done = "SELECT count(*) FROM onceward_inbox WHERE state = 'done'"
        seen.append(
            (
                *db.execute(sa.text(f"SELECT txid_current(), ({done})")).one(),
                bus.count("inbox WHERE state = 'done'"),
            )
        )

    bus.send(*range(30))
    bus.consumer(handler, batch=20).drain()
    assert [(n, *row[1:]) for row, n in Counter(seen).items()] == [(20, 20, 0), (10, 30, 20)]


@on("postgresql")
def test_a_swallowed_error_and_a_refused_commit_are_their_own_messages(bus):
    with bus.engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED"))

    def handler(db, message):
        record(db, message)
        if message.id == "twice":
            record(db, message)
        with contextlib.suppress(sa.exc.DBAPIError):
            db.execute(sa.text("SELECT 1/0" if message.id == "swallowed" else "SELECT 1"))

    bus.send("0", "twice", "1", "swallowed", "2")
    bus.consumer(handler, attempts=2).drain()
    assert (bus.effects, sorted(x.message_id for x in bus.letters)) == (
        ["0", "1", "2"],
        ["swallowed", "twice"],
    )


@ON_SQL
@pytest.mark.parametrize("statement", ["COMMIT", "ROLLBACK"])
def test_a_handler_that_ends_the_transaction_by_force_costs_its_neighbours_nothing(bus, statement):
    def handler(db, message):
        record(db, message)
        if message.id == "rogue":
            db.execute(sa.text(statement))

    bus.send("0", "rogue", "1")
    bus.consumer(handler, attempts=2).drain()
    stands = statement == "COMMIT" and bus.kind != "postgresql"
    assert sorted(bus.effects) == ["0", "1", *["rogue"] * stands]
    assert [("may stand" in x.error, x.attempts, x.message_id) for x in bus.letters] == [
        (True, 1, "rogue")
    ]


@on("postgresql")
def test_a_message_that_always_loses_the_connection_ends_as_a_dead_letter(bus, monkeypatch):
    monkeypatch.setattr(batch, "_MAX_CUTS", 2)
    runs = Counter()

    def handler(db, message):
        runs[message.id] += 1
        record(db, message)
        if message.id == "cutter":
            db.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    bus.send("0", "cutter", "1")
    bus.consumer(handler, attempts=2).drain()
    assert (sorted(bus.effects), runs["cutter"], len(bus.letters)) == (["0", "1"], 4, 1)


@on("redis")
@pytest.mark.parametrize("marker", [b"COMMIT\0", b"INSERT INTO ledger"])
def test_a_lost_reply_in_the_transaction_doubles_nothing(bus, marker):
    wire = bus.wire_to_store()

    def handler(db, message):
        if not hasattr(wire, "sprung") and message.id == "1":
            wire.lose_reply_to(marker)
        record(db, message)

    bus.send(0, 1, 2, key="k")
    bus.consumer(handler, attempts=2).drain()
    assert (wire.sprung.is_set(), bus.effects, bus.letters) == (True, ["0", "1", "2"], [])


@on("redis")
def test_an_outage_under_a_handler_with_its_own_connection_uses_up_no_attempt(bus, caplog):
    wire, runs = bus.wire_to_store(), []

    def handler(message):
        runs.append(message.id)
        if len(runs) == 1:
            wire.go_down()
            raise ConnectionError

    bus.send("0")
    bus.start(bus.consumer(handler, delivery="at-least-once", attempts=1))
    until(lambda: "is waiting" in caplog.text)
    wire.come_up()
    until(lambda: len(runs) == 2 or bus.letters)
    assert not bus.letters


@on("postgresql")
def test_pauses_grow_and_attempts_outlive_the_consumer(bus):
    times = []

    def handler(db, message):
        times.append(time.monotonic())
        if len(times) == 3:
            consumer.stop()
        raise ValueError("4111 1111")

    bus.send("0")
    (consumer := bus.consumer(handler, attempts=4, delay=0.1)).run()
    assert times[1] - times[0] >= 0.1
    assert times[2] - times[1] >= 0.2
    consumer.drain()
    assert (len(times), bus.letters[0].attempts) == (4, 4)


@on("postgresql")
def test_the_log_has_no_content(bus, caplog):
    def handler(db, message):
        raise ValueError(message.body)

    bus.send("forged\nline", body=b"4111")
    bus.consumer(handler, attempts=1).drain()
    assert [word in caplog.text for word in ("test_consumer.py:", "4111", "forged\n")] == [
        True,
        False,
        False,
    ]


@ON_SQL
def test_a_body_that_is_no_json_and_a_failing_message_id_are_dead_at_once(bus, command):
    runs = []

    def handler(db, message):
        runs.append(message.id)
        message.json()["cents"]

    for body in ({"order": 7, "cents": 1}, {"cents": 2}, {"order": 7}, b"\xff{"):
        bus.send(len(str(body)), body=body)
    by_order = {"message_id": lambda message: message.json()["order"]}
    bus.consumer(handler, **by_order).drain()
    assert (runs, sorted(x.error[:10] for x in bus.letters)) == (
        ["7"],
        ["KeyError: ", "Unreadable"],
    )
    command("dead-letters", "retry", "--all", "--store", bus.store)
    bus.consumer(handler).drain()
    assert (len(runs), [(x.error[:10], x.attempts) for x in bus.letters]) == (
        3,
        [("Unreadable", 1)],
    )


@on("postgresql")
def test_no_session_state_passes_to_the_next_message(bus):
    found, commits = [], []

    def handler(db, message):
        found.append((len(db.identity_map), dict(db.info), db.in_nested_transaction()))
        match message.id:
            case "object":
                db.add(entry := stores.Entry(entry="kept"))
                db.flush()
                commits.append(entry)
            case "info":
                db.info["tenant"] = "a"
            case "nested":
                db.begin_nested()
            case "hook":
                sa.event.listen(db, "before_commit", lambda db: stores.write(db, "hooked"))

    bus.send("object", "info", "nested", "hook", "last")
    bus.consumer(handler).drain()
    assert (found, bus.effects) == ([(0, {}, False)] * 5, ["kept", "hooked"])


@on("postgresql")
def test_a_handler_may_turn_to_its_tenants_schema(bus):
    def handler(db, message):
        db.execute(sa.text("SET search_path = elsewhere"))
        assert message.id != "1"

    bus.send(0, 1, 2)
    bus.consumer(handler, attempts=2, batch=2).drain()
    assert (bus.count("inbox WHERE state = 'done'"), len(bus.letters)) == (2, 1)


@on("postgresql")
def test_a_users_sessionmaker_and_atomic_join_the_transaction(bus):
    debit = onceward.atomic(key="order", name="debit")(
        lambda db, order: stores.write(db, order) and None
    )

    def handler(db, message):
        db.add(stores.Entry(entry=message.id))
        db.flush()
        debit(db, db.info["shop"])
        assert db.connection().scalar(sa.select(stores.LEDGER.c.id).filter_by(entry=message.id))
        assert not bus.ask(
            lambda other: other.scalar(stores.LEDGER.select().filter_by(entry=message.id))
        )
        assert message.id != "0"

    sessions = sessionmaker(bus.engine, info={"shop": "a"}, binds={stores.Entry: bus.engine})
    bus.send(0, 1, 2)
    bus.consumer(handler, store=None, session=sessions, attempts=1).drain()
    assert bus.effects == ["1", "a", "2"]


@pytest.mark.parametrize("kind", stores.ASYNC_DRIVERS)
@pytest.mark.thorough("mysql+aiomysql", "psycopg_async")
async def test_on_a_users_loop_and_engine_a_cancellation_finishes_what_is_in_hand(
    kind, async_ledger
):
    (engine, watch), inside = async_ledger(kind), asyncio.Event()
    await aio.migrate(engine)

    async def handler(db, message):
        if message.id == "1":
            await asyncio.wait([doomed := asyncio.create_task(asyncio.sleep(60))], timeout=0)
            doomed.cancel()
            await doomed
        if message.id == "2":
            inside.set()
            await auntil(task.cancelling)
        await stores.write(db, message.id)

    async with engine.begin() as db:
        for n in range(4):
            await aio.send(db, "t", n, id=n, partition_key="k")
    task = asyncio.create_task(aio.Consumer(engine, "t", handler, group="g", attempts=1).run())
    await inside.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert stores.entries(watch) == ["0", "2"]
    await engine.dispose()


@on("redis")
async def test_the_async_twins(bus):
    threads = set()
    async with aio.Producer(bus.url) as producer:
        await asyncio.gather(*(producer.send(bus.topic, n, id=n) for n in range(20)))
    bus.send("20", publish=False)
    await aio.Relay(bus.store, bus.url).drain()

    def handler(db, message):
        threads.add(threading.current_thread())
        record(db, message)

    await aio.Consumer(bus.url, bus.topic, handler, **bus.subscription()).drain()
    assert (len(bus.effects), threading.current_thread() in threads) == (21, False)


@on("redis")
def test_an_in_memory_store_and_none_at_all(bus):
    engine, seen = sa.create_engine("sqlite://"), []
    stores.LEDGER.create(engine)
    bus.send(0, 0, 1)
    bus.consumer(store=engine).drain()
    bus.consumer(seen.append, store=None, group="quick", delivery="at-most-once").drain()
    assert (stores.entries(engine), len(seen)) == (["0", "1"], 3)


@ON_SQL
def test_the_inbox_is_swept_by_the_groups_uptime_and_not_the_calendar(bus):
    bus.send(0, 1)
    bus.consumer(retention=3600).drain()
    with bus.engine.begin() as db:
        db.execute(sa.text("UPDATE onceward_groups SET seen_at = '2001-01-01 00:00:00'"))
    bus.send(0, 2)
    stop = bus.start(bus.consumer(retention=0.2))
    assert bus.until_effects(3) == ["0", "1", "2"]
    until(lambda: bus.count("inbox") == 2 and not bus.count("groups WHERE seen_at < '2002-01-01'"))
    stop()
    assert bus.count("inbox") == 2


@on("sqlite")
def test_what_cannot_work_is_refused(bus):
    async def awaited(db, message):
        pass

    def generator(db, message):
        yield

    for cause, make in [
        ("delivery is one of", lambda: bus.consumer(delivery="exactly-once")),
        (r"function of \(message\)", lambda: bus.consumer(delivery="at-least-once")),
        (r"function of \(db, message\)", lambda: bus.consumer(lambda message: None)),
        ("generator", lambda: bus.consumer(generator)),
        ("no option 'retries'", lambda: bus.consumer(retries=3)),
        ("attempts", lambda: bus.consumer(attempts=None)),
        ("batch", lambda: bus.consumer(batch=0)),
        ("lease", lambda: bus.consumer(lease=0)),
        ("group is printable", lambda: bus.consumer(group="a\n")),
        ("are tables", lambda: bus.consumer(store="redis://127.0.0.1:1")),
        ("AsyncEngine", lambda: bus.consumer(awaited, store=bus.engine)),
        ("an Engine", lambda: bus.consumer(store=create_async_engine("sqlite+aiosqlite://"))),
        ("no store", lambda: Consumer("kafka://127.0.0.1:1", "t", record, group="g")),
        ("Kafka topic", lambda: Consumer("kafka://127.0.0.1:1", "^t", record, group="g")),
        ("SQLite file", lambda: Consumer("sqlite://", "t", record, group="g")),
        ("needs Kafka", lambda: Processor(bus.url, "t", record, group="g")),
        ("no relay", lambda: Relay(bus.store, bus.url)),
        ("kafka://, amqp://", lambda: Producer("nats://127.0.0.1:1")),
        ("sets acks itself", lambda: Producer("kafka://127.0.0.1:1?acks=0")),
        ("malformed", lambda: Producer("kafka://me:sec@ret@127.0.0.1:1")),
        ("malformed", lambda: Producer("amqp://me:sec/ret@127.0.0.1:1")),
        ("does not accept", lambda: Producer("amqp://127.0.0.1:1", options={"colour": 1})),
        ("refuses the settings", lambda: Producer("kafka://127.0.0.1:1?colour=1").send("t", 1)),
    ]:
        with pytest.raises(ConfigurationError, match=cause) as refusal:
            make()
        assert "ret@" not in str(refusal.value)
    bus.send(0)
    with pytest.raises(ConfigurationError, match="coroutine that nothing awaits"):
        bus.consumer(lambda db, message: awaited(db, message)).drain()
    bus.consumer(attempts=1).drain()
    assert bus.effects == ["0"]


@on("postgresql")
def test_an_engine_that_commits_each_statement_is_refused(bus):
    bus.send(0)
    with pytest.raises(onceward.TransactionMisuse, match="AUTOCOMMIT"):
        bus.consumer(store=bus.engine.execution_options(isolation_level="AUTOCOMMIT")).drain()
    assert bus.effects == []


@ON_SQL
@pytest.mark.parametrize("grace", [True, False])
def test_a_rival_between_mark_and_claim_neither_doubles_nor_buries(bus, grace, monkeypatch):
    mark_in_flight, verdicts = Inbox.mark_in_flight, []

    def mark_and_stall(inbox, db, jobs):
        plan = mark_in_flight(inbox, db, jobs)
        monkeypatch.setattr(Inbox, "mark_in_flight", mark_in_flight)
        db.commit()  # SQLite has one writer
        if not grace:
            with bus.engine.begin() as other:
                other.execute(
                    sa.text("UPDATE onceward_inbox SET marked_at = '2001-01-01 00:00:00'")
                )
        rival = Inbox(inbox._group, "rival")
        rival.expires = inbox.expires
        verdicts.append(theirs := rival.mark_in_flight(db, jobs))
        db.commit()
        with bus.engine.begin() as other:
            if theirs.attempts and rival.claim(other, theirs.attempts):
                stores.write(other, "the rival's")
                theirs.attempts[0].ending = Ending.PASSED
                rival.seal(other, theirs.attempts)
        return plan

    monkeypatch.setattr(Inbox, "mark_in_flight", mark_and_stall)
    monkeypatch.setattr("onceward.messaging.consuming.inbox._UNTIL_LOCKED", PATIENCE)
    bus.send("ours")
    bus.consumer().drain()
    assert (len(verdicts[0].busy), bus.effects) == (
        (1, ["ours"]) if grace else (0, ["the rival's"])
    )


@on("postgresql")
@pytest.mark.parametrize("through", ["connection", "session", "add"])
@pytest.mark.parametrize("fails", [True, False])
def test_a_task_that_outlives_its_handler_cannot_write(bus, through, fails, caplog):
    tasks, next_has_begun = [], asyncio.Event()

    async def write_late(target):
        await next_has_begun.wait()
        if through == "add":
            return target.add(stores.Entry(entry="late"))
        return await stores.write(target, "late")

    async def handler(db, message):
        if not tasks:
            target = await db.connection() if through == "connection" else db
            tasks.append(asyncio.create_task(write_late(target)))
            assert not fails
        elif message.id == "1":
            db.add(stores.Entry(entry=message.id))
            next_has_begun.set()
            await asyncio.wait(tasks)
            return
        await stores.write(db, message.id)

    bus.send(0, 1)
    bus.consumer(handler).drain()
    assert (sorted(bus.effects), bool(tasks[0].exception())) == (["0", "1"], True)
    assert "message '1'" not in caplog.text


@on("postgresql")
def test_listeners_and_settings_stay_with_their_message_and_begin_is_a_savepoint(bus):
    found = []

    def handler(db, message):
        found.append((len(db.dispatch.do_orm_execute), db.autoflush))
        with db.begin():
            record(db, message)
        if message.id == "listens":
            sa.event.listen(db, "do_orm_execute", id)
        db.autoflush = message.id != "sets"

    bus.send(*(ids := ["plain", "listens", "sets", "last"]))
    bus.consumer(handler).drain()
    assert (found, bus.effects) == ([(0, True)] * 4, ids)


@on("postgresql")
def test_a_tenants_role_and_schema_reach_neither_inbox_nor_outbox(bus):
    with bus.engine.begin() as db:
        db.execute(sa.text(f"CREATE SCHEMA tenant; CREATE ROLE {bus.topic}"))

    def handler(db, message):
        db.connection().execution_options(schema_translate_map={None: "tenant"})
        send(db, "next", 1)
        db.execute(sa.text(f"SET LOCAL ROLE {bus.topic}"))

    bus.send(0)
    bus.consumer(handler, attempts=1).drain()
    assert (bus.count("outbox WHERE topic = 'next'"), bus.letters) == (1, [])


class Falsy(Exception):
    def __len__(self):
        return 0


@on("postgresql")
@pytest.mark.parametrize("delivery", ["effectively-once", "at-most-once"])
def test_a_handler_cannot_change_its_message_for_a_retry_or_a_letter(bus, delivery, caplog):
    async def handler(*given):
        given[-1].headers["tenant"] = given[-1].headers.pop("tenant").encode()
        raise Falsy

    with bus.engine.begin() as db:
        send(db, bus.topic, 1, headers={"tenant": "a"})
    bus.consumer(handler, attempts=2, delivery=delivery).drain()
    assert [(x.error, x.headers) for x in bus.letters] == [("Falsy: ", '{"tenant":"a"}')]
    assert f"Falsy at {__file__}" in caplog.text


@on("postgresql")
def test_a_handlers_own_time_out_is_its_failure(bus):
    runs = []

    async def handler(db, message):
        runs.append(message.id)
        async with asyncio.timeout(0.05):
            await db.execute(sa.text("SELECT pg_sleep(20)"))

    bus.send(0)
    bus.consumer(handler, attempts=2).drain()
    assert (len(runs), len(bus.letters)) == (2, 1)


@on("postgresql")
@pytest.mark.parametrize("error", [onceward.InProgress, onceward.StoreUnavailable])
def test_what_a_handler_must_wait_for_uses_up_no_attempt_and_floods_no_log(bus, error, caplog):
    runs = []

    def handler(message):
        runs.append(message.id)
        if len(runs) <= 3:
            raise error

    bus.send(*range(100))
    bus.consumer(handler, delivery="at-least-once", attempts=1).drain()
    assert (len(runs), bus.letters, len(caplog.records)) == (103, [], 1)


@on("postgresql")
@pytest.mark.thorough
def test_a_slow_handler_with_no_transaction_is_not_taken_for_dead(bus, command, monkeypatch):
    runs, taken, read = [], [], dead_letters.message_of
    monkeypatch.setattr(dead_letters, "message_of", lambda row: taken.append(row) or read(row))

    def handler(message):
        runs.append(message.id)
        assert len(runs) > 1
        bus.send("0")  # for the other consumer, which meets our mark
        began = bus.ask(lambda db: db.scalar(sa.text("SELECT marked_at FROM onceward_inbox")))
        until(lambda: bus.count(f"inbox WHERE marked_at > '{began}'::timestamptz + '3.5 s'"))
        found.append((len(runs), len(taken), [letter.due_at is not None for letter in bus.letters]))
        for consumer in consumers:
            consumer.stop()

    subscription, found = (
        {"delivery": "at-least-once", "attempts": 1, "ordered": False, "lease": 2},
        [],
    )
    bus.send("0")
    bus.consumer(handler, **subscription).drain()
    command("dead-letters", "retry", "0", "--store", bus.store)
    consumers = [bus.consumer(handler, **subscription) for _ in range(2)]
    for consumer in consumers:
        bus.start(consumer)
    assert until(lambda: found)[0] == (2, 1, [True])


@on("sqlite")
def test_on_sqlite_a_backlog_lets_others_write(bus, monkeypatch):
    pauses = []
    monkeypatch.setattr(
        acking_last, "pause", lambda seconds: pauses.append(seconds) or pause(seconds)
    )
    monkeypatch.setattr(acking_last, "_MAX_STINT", 0.1)
    bus.send(*range(40))
    bus.consumer(lambda db, message: time.sleep(0.02), batch=1).drain()
    assert min(pauses) > 0.1  # SQLite's longest step between two looks at the lock


@on("sqlite")
def test_on_sqlite_a_producer_in_a_handler_does_not_wait_for_itself(bus):
    bus.send(0)
    bus.consumer(lambda db, message: Producer(bus.url).send("next", 1), attempts=1).drain()
    assert "write lock" in bus.letters[0].error


@on("postgresql")
def test_short_runs_sweep_the_inbox(bus):
    bus.send(0)
    for _ in range(2):
        bus.consumer(lambda message: None, delivery="at-least-once").drain()
    assert bus.count("inbox") == 0


@on("postgresql")
def test_a_drop_calls_off_a_retry(bus, command):
    bus.send(0)
    bus.consumer(lambda db, message: 1 / 0, attempts=1).drain()
    for verb in ("retry", "drop"):
        command("dead-letters", verb, "0", "--store", bus.store)
    bus.send(0)
    bus.consumer().drain()
    assert (bus.effects, bus.letters) == ([], [])


@on("postgresql")
def test_a_failure_holds_back_its_key_in_later_batches_too(bus, monkeypatch):
    failures = ["k.7"]

    def handler(db, message):
        assert not (message.id in failures and failures.pop())
        record(db, message)

    monkeypatch.setenv("ONCEWARD_STORE", "redis://127.0.0.1:1")  # for keys, and of no use here
    bus.send(*(ids := [f"k.{n}" for n in range(20)]))
    bus.consumer(handler, batch=2, store=None).drain()
    assert bus.effects == ids


@on("redis")
def test_a_slow_consumer_takes_little_ahead(bus):
    held = []

    def handler(db, message):
        held.append(bus.server.client.xpending(bus.topic, bus.group)["pending"])
        time.sleep(0.1)
        if len(held) == 8:
            consumer.stop()

    bus.send(*range(100))
    (consumer := bus.consumer(handler, ordered=False)).run()
    assert max(held) < 10


@ON_SQL
def test_a_handler_that_rolls_back_by_force_and_commits_anew_is_not_retried(bus):
    def handler(db, message):
        (driver := db.connection().connection).rollback()
        record(db, message)
        driver.commit()

    bus.send(0)
    bus.consumer(handler).drain()
    assert (bus.effects, "may stand" in bus.letters[0].error) == (["0"], True)


@on("postgresql", "mysql")
def test_a_deadlock_uses_up_no_attempt(bus):
    bus.send(0, 1)
    with bus.engine.begin() as db:
        for entry in "ab":
            stores.write(db, entry)
    both, runs = threading.Barrier(2, timeout=PATIENCE), Counter()

    def handler(db, message):
        runs[message.id] += 1
        for id_ in (1, 2) if message.id == "0" else (2, 1):
            db.execute(stores.LEDGER.update().filter_by(id=id_).values(entry=message.id))
            if runs[message.id] == 1 and id_ == int(message.id) + 1:
                both.wait()

    for _ in range(2):
        bus.start(bus.consumer(handler, attempts=1, ordered=False))
    until(lambda: bus.count("inbox WHERE state IN ('done', 'dead')") == 2)
    assert (runs.total() > 2, bus.letters) == (True, [])


@on("postgresql")
@pytest.mark.thorough
def test_consumers_on_a_serializable_engine(bus, caplog):
    strict = bus.engine.execution_options(isolation_level="SERIALIZABLE")
    bus.send(*range(100))
    for _ in range(3):
        bus.start(bus.consumer(store=strict, ordered=False, attempts=1))
    until(lambda: bus.count("inbox WHERE state IN ('done', 'dead')") == 100)
    assert (len(bus.effects), caplog.text) == (100, "")


@on("postgresql")
def test_deferred_triggers_run_under_their_handlers_role(bus):
    with bus.engine.begin() as db:
        db.exec_driver_sql(f"""
            CREATE ROLE {bus.topic}; GRANT ALL ON ledger, ledger_id_seq TO {bus.topic};
            CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN UPDATE ledger SET entry = current_user; RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER sign AFTER INSERT ON ledger INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION sign()
        """)

    def handler(db, message):
        db.execute(sa.text(f"SET ROLE {bus.topic}"))
        record(db, message)

    bus.send(0, 1)
    bus.consumer(handler, batch=1).drain()
    assert bus.effects == [bus.topic] * 2


def test_a_setting_that_a_hook_made_for_one_transaction_does_not_outlast_it(new_store):
    engine, seen = sa.create_engine(stores.with_driver(new_store("postgresql")), pool_size=1), []

    @sa.event.listens_for(engine, "begin")
    def choose_tenant(db):
        driver = db.connection.driver_connection
        seen.append(driver.execute("SHOW search_path").fetchone()[0])
        driver.execute("SET LOCAL search_path = tenant, public")

    with engine.begin() as db:
        for number in range(3):
            send(db, "t", number)
    wander = lambda db, message: db.execute(sa.text("SET search_path = elsewhere"))  # noqa: E731
    Consumer(engine, "t", wander, group="g", store=engine, batch=1).drain()
    engine.dispose()
    assert set(seen) == {'"$user", public'}


def test_what_a_checkout_hook_has_set_holds_from_the_first_batch(new_store):
    engine, seen = sa.create_engine(stores.with_driver(new_store("postgresql"))), []
    onceward.migrate(engine)
    engine.dispose()
    sa.event.listen(engine, "checkout", lambda driver, *_: driver.execute("SET work_mem = '7MB'"))
    with engine.begin() as db:
        send(db, "t", 1)

    def handler(db, message):
        seen.append(db.scalar(sa.text("SHOW work_mem")))

    Consumer(engine.url, "t", handler, group="g", store=engine).drain()
    engine.dispose()
    assert seen == ["7MB"]
