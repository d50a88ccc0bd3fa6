"""Messages that wait for their time: sending, moving and cancelling them."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from onceward import InvalidMessage, StoreUnavailable, TransactionMisuse, aio
from onceward.messaging import TOMBSTONE, Producer, Relay, cancel, send
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.database import executor_for_thread
from onceward.messaging.outbox import delayed, readers
from onceward.messaging.tables import DELAYED, OUTBOX
from onceward.runtime.flow import run
from onceward.storage.sql import schema
from onceward.storage.sql.columns import clock
from tests.messaging.test_outbox_scale import add_rows, change, measuring, numbers_up_to
from tests.support import stores
from tests.support.bus import on, received
from tests.support.waiting import PATIENCE, until

PAST = datetime(2020, 1, 1, tzinfo=UTC)
on_sql, on_servers = on(*stores.SQL), on("postgresql", "mysql")

pytestmark = pytest.mark.thorough("[mysql", "-mysql", "thousand_topics", "rabbitmq")


def schedule(bus, *ids, body=None, topic=None, **when):
    with bus.engine.begin() as db:
        for id_ in ids:
            send(db, topic or bus.topic, body, id=id_, **when or {"at": PAST})


def cancelled(bus, id_):
    with bus.engine.begin() as db:
        return cancel(db, bus.topic, id_)


def add_waiting(bus, count, year, topic=None):
    change(
        bus,
        "INSERT INTO onceward_delayed (topic, id, body, due_at) "
        f"SELECT {topic or repr(bus.topic)}, seq, '1', '{year}-01-01 00:00:00' "
        f"FROM ({numbers_up_to(bus, count)}) AS numbers",
    )


def new_mover(bus):
    executor = executor_for_thread(bus.store)
    run(executor.transact(readers.register, readers.ReaderKind.GROUP, "g", [bus.topic], 3600))
    return delayed.Mover("A test", executor, 3600)


def move(bus):
    return run(new_mover(bus).move([bus.topic]))


def in_outbox(bus):
    query = sa.select(OUTBOX.c.id).where(OUTBOX.c.position > 0).order_by(OUTBOX.c.position)
    return bus.ask(lambda db: db.scalars(query).all())


def due_times(bus):
    return bus.ask(lambda db: dict(db.execute(sa.select(DELAYED.c.id, DELAYED.c.due_at)).all()))


def now(bus):
    return bus.ask(lambda db: db.scalar(sa.select(clock())))


@pytest.mark.thorough("cluster", "kafka")
def test_a_due_message_arrives_whole_and_a_later_one_waits(bus):
    with bus.engine.begin() as db:
        send(db, bus.topic, {"a": 1}, id="A", partition_key="O-1", headers={"é": "1"}, delay=0)
        send(db, bus.topic, b"", id="later", delay=timedelta(hours=1))
    bus.publish()
    assert received(bus) == [("A", "O-1", b'{"a":1}', {"é": "1"})]
    assert [*due_times(bus)] == ["later"]


@on(*stores.SQL, "redis")
def test_running_readers_handle_a_message_at_its_time_and_not_before(bus):
    handled = []
    if not bus.is_sql:
        bus.start(bus.relay())
    bus.start(bus.consumer(lambda message: handled.append(now(bus)), delivery="at-least-once"))
    earliest = now(bus) + 0.7
    schedule(bus, "by delay", delay=0.7)
    schedule(bus, "by time", at=datetime.fromtimestamp(earliest, timezone(timedelta(hours=-7))))
    until(lambda: len(handled) == 2)
    assert min(handled) >= earliest - 1e-6


@on_sql
def test_times_are_stored_exactly_and_counted_by_topic(bus):
    at = datetime(2090, 6, 1, 12, 0, 0, 250_001, timezone(timedelta(hours=5, minutes=30)))
    schedule(bus, "at", at=at)
    schedule(bus, "far", delay=(span := timedelta(days=36_500)))
    schedule(bus, "tiny", delay=1e-9, topic="another")
    times, present = due_times(bus), now(bus)
    assert times["at"] == at.timestamp()
    assert present - PATIENCE < times["far"] - span.total_seconds() <= times["tiny"] <= present
    waiting = {bus.topic: (2, times["at"]), "another": (1, times["tiny"])}
    assert bus.ask(delayed.waiting_by_topic) == waiting
    assert [bus.ask(delayed.is_due_within, bus.topic, s) for s in (0, 3e9)] == [False, True]
    assert bus.ask(delayed.due_topics, None) == ["another"]
    assert bus.ask(delayed.due_topics, [bus.topic, "a third"], 3e9) == [bus.topic]


@on("postgresql")
def test_a_bad_time_or_id_is_refused_and_the_transaction_goes_on(bus):
    bad = [
        *(({"delay": d}, "delay must be") for d in (-1, math.nan, math.inf, 1e12, -(10**400))),
        *(({"delay": d}, "delay must be") for d in ("5", True, timedelta(seconds=-1), PAST)),
        *(({"at": at}, "must be a datetime") for at in (date(2030, 1, 1), 1.9e9, "2030-01-01")),
        *(({"at": t.replace(tzinfo=UTC)}, "from 1970") for t in (datetime.min, datetime.max)),
        ({"at": datetime(2030, 1, 1)}, "no time zone"),
        ({"at": PAST, "delay": 0}, "not both"),
    ]
    with bus.engine.begin() as db:
        for when, words in bad:
            with pytest.raises(InvalidMessage, match=words):
                send(db, bus.topic, 1, **when)
        for topic, id_ in [(bus.topic, None), (bus.topic, ""), (bus.topic, "a\0"), (" ", "A")]:
            with pytest.raises(InvalidMessage):
                cancel(db, topic, id_)
        send(db, bus.topic, 1, id="A", delay=0)
    assert [*due_times(bus)] == ["A"]
    autocommit = bus.engine.execution_options(isolation_level="AUTOCOMMIT")
    with autocommit.connect() as db, pytest.raises(TransactionMisuse, match="cancel needs a"):
        cancel(db, bus.topic, "A")
    with Producer(bus.store) as producer, pytest.raises(TypeError, match="delay"):
        producer.send(bus.topic, 1, delay=5)


def test_a_plain_send_needs_no_table_of_delayed_messages(engine):
    with engine.begin() as db:
        send(db, "t", 1)
    with engine.begin() as db:
        db.exec_driver_sql("DROP TABLE IF EXISTS onceward_delayed")
    schema.forget(engine.dialect)
    with engine.begin() as db:
        send(db, "t", 2)
    assert not sa.inspect(engine).has_table(DELAYED.name)


@on_sql
def test_another_program_can_write_a_delayed_message(bus):
    insert = (
        "INSERT INTO onceward_delayed (topic, id, body, due_at) "
        f"VALUES ('{bus.topic}', '{{0}}', '1', '{{0}}')"
    )
    times = [*["-infinity"] * (bus.kind == "postgresql"), "2020-01-01 00:00:00"]
    change(bus, *map(insert.format, times))
    for form in ("2020-01-01T00:00:00", "2020-01-01 00:00:00+02:00", "1577836800"):
        if bus.kind == "sqlite":
            with pytest.raises(sa.exc.IntegrityError, match="due_at_is_utc_text"):
                change(bus, insert.format(form))
    bus.consumer().drain()
    assert bus.effects == times


@on_sql
@pytest.mark.parametrize("earlier", [1, 600])
def test_a_message_takes_the_place_of_its_time_although_no_reader_ran(bus, earlier):
    def date_them(table, columns, **years):
        setting = f"UPDATE onceward_{table} SET {columns}"
        for id_, year in years.items():
            change(bus, f"{setting.format(f'{year}-01-01 00:00:00')} WHERE id = '{id_}'")

    add_rows(bus, [bus.topic], each=earlier)
    change(bus, "UPDATE onceward_outbox SET created_at = '2001-01-01 00:00:00'")
    schedule(bus, "d", "b", "late")
    bus.send("c", "e", publish=False)
    date_them("outbox", "created_at = '{}'", c=2003, e=2005)
    date_them("delayed", "due_at = '{}', created_at = '2000-01-01 00:00:00'", b=2002, d=2004)
    change(bus, "UPDATE onceward_delayed SET due_at = '2004-06-01 00:00:00' WHERE id = 'late'")
    seen = []
    bus.consumer(lambda message: seen.append(message.id), delivery="at-least-once").drain()
    assert seen[earlier:] == ["b", "c", "d", "e", "late"]


@on("sqlite")
def test_a_message_that_is_sent_after_its_time_takes_no_others_place(bus):
    schedule(bus, "due", "sent late")
    bus.send("live", publish=False)
    change(bus, "UPDATE onceward_outbox SET created_at = '2003-01-01 00:00:00'")
    dating = "UPDATE onceward_delayed SET due_at = '{}', created_at = '{}' WHERE id = '{}'"
    change(bus, dating.format("2002-01-01 00:00:00", "2000-01-01 00:00:00", "due"))
    change(bus, dating.format("2001-01-01 00:00:00", "2004-01-01 00:00:00", "sent late"))
    bus.consumer().drain()
    assert bus.effects.index("due") < bus.effects.index("live")


@on_sql
def test_readers_that_race_move_each_message_once_and_in_order(bus):
    def move_all(mover):
        while bus.ask(delayed.is_due_within, bus.topic, 0):
            mover._limit = 7
            run(mover.move([bus.topic]))
            assert not mover.failure

    add_waiting(bus, 100, 2020)
    in_order = bus.ask(lambda db: db.scalars(sa.select(DELAYED.c.id).order_by("number")).all())
    movers = [new_mover(bus) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(move_all, movers)]
    assert (in_outbox(bus), bus.count("outbox")) == (in_order, 100)


@on_sql
def test_the_copies_of_several_schedulers_are_one_message_however_late(bus):
    def handled():
        seen = []
        bus.consumer(lambda m: seen.append((m.id, m.body)), delivery="at-least-once").drain()
        return seen

    with bus.engine.begin() as db:
        send(db, bus.topic, b"", id="tick", at=PAST, headers={"from": "first"})
        if bus.kind != "sqlite":  # no scheduler waits for another
            schedule(bus, "tick", body=b"")
    schedule(bus, "tick", body=b"", at=PAST.astimezone(timezone(timedelta(hours=2))))
    assert handled() == [("tick", b"")]
    schedule(bus, "tick", body=b"")
    assert (handled(), bus.count("delayed")) == ([], 0)
    schedule(bus, "tick", body=b"other")
    schedule(bus, "tick", body=TOMBSTONE)
    schedule(bus, "tick", body=b"", at=PAST + timedelta(seconds=1))
    assert handled() == [("tick", b"other"), ("tick", b""), ("tick", b"")]


@on("sqlite", "postgresql")
def test_the_notes_of_moved_copies_are_swept(bus, monkeypatch):
    schedule(bus, "old")
    move(bus)
    change(bus, "UPDATE onceward_moved SET expires_at = '2001-01-01 00:00:00'")
    monkeypatch.setattr(delayed, "_SWEEPER", delayed.Sweeper(delayed.MOVED))
    schedule(bus, "new")
    move(bus)
    until(lambda: bus.count("moved") == 1)
    assert in_outbox(bus) == ["old", "new"]


@on_sql
def test_cancel_removes_every_copy_and_no_other_message(bus):
    schedule(bus, "x", "x", "X", "x ", 7)
    schedule(bus, "x", delay=60)
    schedule(bus, "x", topic="another")
    assert [cancelled(bus, id_) for id_ in ("x", "x", "7", "none")] == [True, False, True, False]
    with bus.engine.begin() as db:
        assert cancel(db, bus.topic, send(db, bus.topic, 1, delay=0))
    schedule(bus, "x")
    bus.consumer().drain()
    assert (bus.effects, cancelled(bus, "x"), bus.count("delayed")) == (["X", "x ", "x"], False, 1)


@on_sql
def test_cancel_is_false_when_another_copy_has_gone(bus):
    schedule(bus, "tick")
    with bus.engine.begin() as db:
        if bus.kind != "sqlite":
            db.execute(stores.LEDGER.select())  # which takes MySQL's snapshot
        move(bus)
        schedule(bus, "tick")
        assert not cancel(db, bus.topic, "tick")
    assert bus.count("delayed") == 0


@on_servers
def test_an_open_cancel_holds_up_no_other_message(bus):
    schedule(bus, "A", "B", "C")
    with bus.engine.connect() as db:
        assert cancel(db, bus.topic, "B")
        move(bus)
        assert in_outbox(bus) == ["A", "C"]
        db.rollback()
    move(bus)
    assert in_outbox(bus) == ["A", "C", "B"]


@on_servers
def test_a_cancel_that_meets_a_move_waits_for_it_and_is_false(bus, monkeypatch):
    def note_later(*args, usual=delayed._note_first_copies):
        has_locked.set()
        until(lambda: bus.ask(lambda db: db.scalar(sa.text(waiters))))
        return usual(*args)

    waiters = {
        "postgresql": "SELECT count(*) FROM pg_locks WHERE NOT granted",
        "mysql": "SELECT count(*) FROM information_schema.processlist "
        "WHERE info LIKE 'SELECT onceward_delayed.number%FOR UPDATE' AND time_ms > 50",
    }[bus.kind]
    has_locked = threading.Event()
    monkeypatch.setattr(delayed, "_note_first_copies", note_later)
    schedule(bus, "A", delay=0)
    with ThreadPoolExecutor(1) as pool:
        moving = pool.submit(move, bus)
        assert has_locked.wait(PATIENCE)
        assert (cancelled(bus, "A"), moving.result()) == (False, [bus.topic])
    assert in_outbox(bus) == ["A"]


@on_sql
def test_each_message_is_either_cancelled_or_moved_in_a_race(bus):
    def keep_moving():
        while not is_over.is_set():
            mover._limit = 1
            run(mover.move([bus.topic]))

    ids, is_over, mover, kept = (
        [f"{n:02}" for n in range(40)],
        threading.Event(),
        new_mover(bus),
        [],
    )
    with ThreadPoolExecutor(1) as pool:
        moving = pool.submit(keep_moving)
        try:
            for id_ in ids:
                schedule(bus, id_, id_)
                kept += [id_] * (not cancelled(bus, id_))
        finally:
            is_over.set()
        moving.result()
    assert (in_outbox(bus), bus.count("delayed")) == (kept, 0)


@on("mysql")
def test_on_mysql_a_cancel_sees_past_its_snapshot_and_locks_no_gap(bus):
    schedule(bus, "moved", delay=0)
    with bus.engine.begin() as db, bus.engine.connect() as sender:
        if bus.server.admin("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):
            db.exec_driver_sql("SET innodb_snapshot_isolation = OFF")
        db.execute(stores.LEDGER.select())
        move(bus)
        schedule(bus, "newer", delay=60)
        assert [cancel(db, bus.topic, id_) for id_ in ("newer", "moved", "none")] == [1, 0, 0]
        sender.exec_driver_sql("SET innodb_lock_wait_timeout = 1")
        for id_ in ("a", "moved", "newer", "none", "z"):
            send(sender, bus.topic, 1, id=id_, delay=30)
        sender.commit()
    assert bus.count("delayed") == 5


@pytest.mark.parametrize("kind", ["mysql+asyncmy", "sqlite+aiosqlite"])
async def test_an_async_driver_sends_and_cancels(new_store, kind):
    await aio.migrate(engine := create_async_engine(new_store(kind)))
    async with engine.begin() as db:
        await aio.send(db, "t", 1, id="A", at=PAST)
    async with engine.begin() as db:
        assert [await aio.cancel(db, "t", "A") for _ in range(2)] == [True, False]
    await engine.dispose()


@on("sqlite")
def test_a_relay_drains_what_is_due_within_its_patience(bus, new_store, server):
    def published():
        return [*map(server("redis").client.xlen, (bus.topic, "another"))]

    relay = Relay(bus.store, to := new_store("redis"))
    schedule(bus, "due", delay=0)
    schedule(bus, "in an hour", delay=3600)
    relay.drain(patience=0)
    assert published() == [1, 0]
    schedule(bus, "soon", delay=0.5)
    schedule(bus, "not ours", topic="another")
    Relay(bus.store, to, topics=[bus.topic, "a third"]).drain()
    assert published() == [2, 0]
    assert (relay.run_once(), published()) == (True, [2, 1])


@on("sqlite")
def test_an_idle_reader_leaves_the_write_lock_alone(bus):
    schedule(bus, "later", delay=3600)
    mover = new_mover(bus)
    with bus.engine.begin() as db:
        stores.write(db, "holds the lock")
        assert (run(mover.find_due(None)), mover.failure) == ([], None)


@on("sqlite")
def test_a_move_that_fails_holds_up_no_live_message_and_is_tried_again(bus, new_store, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("the move timed out")

    schedule(bus, "due")
    with monkeypatch.context() as patch:
        patch.setattr(delayed, "_move", fail)
        with pytest.raises(StoreUnavailable, match="the move timed out"):
            Relay(bus.store, new_store("redis")).run_once()
        bus.send("live")
        bus.start(bus.consumer())
        assert bus.until_effects(1) == ["live"]
    assert bus.until_effects(2) == ["live", "due"]


@on_sql
@pytest.mark.parametrize("waiting", [10_000, pytest.param(1_000_000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("year", [2100, 2020], ids=["later", "all due"])
def test_waiting_messages_add_nothing_to_a_poll_a_move_or_a_cancel(bus, waiting, year):
    def cost(count):
        add_waiting(bus, count, year)
        change(bus, f"ANALYZE {'TABLE ' * (bus.kind == 'mysql')}onceward_delayed")
        schedule(bus, f"due among {count}", "cancelled", at=PAST - timedelta(days=1))
        with measuring(bus, "delayed") as costs:
            mover = delayed.Mover("A test", executor_for_thread(bus.engine), 3600)
            assert cancelled(bus, "cancelled")
            assert bus.ask(delayed.is_due_within, bus.topic, 0)
            assert run(mover.move(run(mover.find_due(None)))) == [bus.topic]
        return sum(costs)

    new_mover(bus)
    few = cost(1000)
    assert 0 < cost(waiting) < 2 * few + 50


@on_sql
def test_live_messages_take_turns_with_many_that_are_due(bus):
    add_waiting(bus, 10_000, 2020)
    source, seen = Sql(bus.engine).source(Subscription(bus.topic, "g", True, 30, 1e6)), []
    with contextlib.closing(source):
        until(lambda: source.fetch(10, 0))
        for _ in range(20):  # as when its handler is busy
            source.fetch(0, 0)
        assert bus.count("outbox") <= 1000
        bus.send("live")
        while "live" not in seen:
            seen += [each.message.id for each in source.fetch(200, 0.01)]
    assert len(seen) < 2000


@on("sqlite")
def test_live_messages_follow_a_full_batch_although_more_are_due(bus):
    add_waiting(bus, 1000, 2020)
    change(bus, "UPDATE onceward_delayed SET created_at = due_at")
    bus.send("live")
    move(bus)
    assert in_outbox(bus)[500:] == ["live"]


@on("sqlite")
def test_a_move_takes_one_batch_of_bytes(bus):
    schedule(bus, *map(str, range(12)), body=bytes(900_000), delay=0)
    move(bus)
    assert in_outbox(bus) == [*map(str, range(5))]


@on_servers
def test_a_thousand_topics_share_their_round_trips(bus, new_store, server):
    add_waiting(bus, 1000, 2020, topic := "CONCAT('topic-', seq)")
    add_waiting(bus, 1000, 2100, topic)
    wire, to = bus.wire_to_store(), new_store("redis")
    Relay(bus.store, to).drain()
    assert {server("redis").client.xlen(f"topic-{n + 1}") for n in range(1000)} == {1}
    assert (before := sum(wire.round_trips)) < 2000
    mover = delayed.Mover("A test", executor_for_thread(bus.store), 3600)
    assert (run(mover.find_due(None)), sum(wire.round_trips) - before < 5) == ([], True)
