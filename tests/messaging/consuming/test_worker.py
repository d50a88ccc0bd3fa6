"""Running and stopping a consumer, its pace, and the options that it refuses."""

import asyncio
import inspect
import threading
import time

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from onceward import ConfigurationError, RetryLater, aio
from onceward.messaging import Consumer, Processor, Producer, Relay, database, send
from onceward.messaging.consuming.config import ConsumerConfig
from onceward.messaging.consuming.stages import TransactionStage
from onceward.runtime.flow import pause
from tests.support import stores
from tests.support.bus import on, record
from tests.support.waiting import PATIENCE, auntil


@pytest.mark.parametrize("kind", stores.ASYNC_DRIVERS)
@pytest.mark.thorough("mysql+aiomysql", "psycopg_async")
async def test_on_a_users_loop_and_engine_a_cancellation_finishes_the_current_message(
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
            await aio.send(db, "t", n, id=n, partition_key=n)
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

    await aio.Consumer(bus.url, bus.topic, handler, **bus.options()).drain()
    assert (len(bus.effects), threading.current_thread() in threads) == (21, False)


@on("redis")
def test_an_in_memory_store_and_none_at_all(bus):
    engine, seen = sa.create_engine("sqlite://"), []
    stores.LEDGER.create(engine)
    bus.send(0, 0, 1)
    bus.consumer(store=engine).drain()
    bus.consumer(seen.append, store=None, group="quick", delivery="at-most-once").drain()
    assert (stores.entries(engine), len(seen)) == (["0", "1"], 3)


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


@on("sqlite")
def test_on_sqlite_a_group_that_waited_for_the_lock_joins_the_others_pause(bus, monkeypatch):
    period, events, open_stage = [0], [], TransactionStage.open

    def open_after_a_wait(stage, attempts):
        if len(events) == 2:
            period[0] = 1  # the other groups have begun their pause meanwhile
        return open_stage(stage, attempts)

    def pause_for_the_application(seconds):
        with bus.engine.begin() as db:
            stores.write(db, "the lock is free")
        events.append(seconds > 0.1)  # SQLite's longest step between two looks at the lock
        return pause(0)

    monkeypatch.setattr(database, "_period", lambda: period[0])
    monkeypatch.setattr(database, "pause", pause_for_the_application)
    monkeypatch.setattr(TransactionStage, "open", open_after_a_wait)
    bus.send(*"abcd")
    bus.consumer(lambda db, message: events.append(message.id), batch=1).drain()
    assert (events, bus.effects) == (["a", "b", True, "c", "d"], ["the lock is free"])


@on("sqlite")
@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once"])
def test_on_sqlite_a_busy_group_with_no_transaction_pauses_too(bus, delivery, monkeypatch):
    handled, pauses = [], []
    monkeypatch.setattr(database, "_period", lambda: len(handled) // 10)
    monkeypatch.setattr(database, "_PAUSE_SECONDS", PATIENCE)  # so that it never counts as idle
    monkeypatch.setattr(database, "pause", lambda _: pauses.append(len(handled)) or pause(0))
    bus.send(*range(50))
    bus.consumer(handled.append, delivery=delivery, batch=1).drain()
    assert {*pauses} <= {10, 20, 30, 40, 50}
    assert pauses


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
        ("attempts", lambda: bus.consumer(attempts=0)),
        ("concurrency", lambda: bus.consumer(concurrency=0)),
        ("after_dead_letter", lambda: bus.consumer(after_dead_letter="skip")),
        (r"\(db, message, error\)", lambda: bus.consumer(on_dead_letter=record)),
        ("a topic and its handler", lambda: Consumer(bus.url, "t", group="g")),
        ("a topic and its handler", lambda: Consumer(bus.url, {}, group="g")),
        ("a topic and its handler", lambda: Consumer(bus.url, {"t": record}, record, group="g")),
        ("all be `async def`", lambda: Consumer(bus.url, {"a": record, "b": awaited}, group="g")),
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


def test_options_are_keywords_whose_defaults_agree():
    def defaults(kind):
        parameters = inspect.signature(kind).parameters.values()
        assert all(each.kind is not each.VAR_KEYWORD for each in parameters)
        return {each.name: each.default for each in parameters}

    consumer, processor = defaults(Consumer), defaults(Processor)
    assert {name for name, _ in consumer.items() ^ processor.items()} == {"delivery", "session"}
    assert all(f" {name}: " in Consumer.__init__.__doc__ for name in consumer)
    for kind in (Producer, Relay):
        assert all(f" {name}: " in kind.__init__.__doc__ for name in defaults(kind))
    with pytest.raises(TypeError, match="'retries'"):
        Consumer("sqlite:///unused.db", "t", record, group="g", retries=3)


@on("sqlite")
def test_a_drain_waits_for_what_its_own_handlers_send(bus):
    def handler(db, message):
        record(db, message)
        if message.id == "first":
            if not waited:
                waited.append(1)
                raise RetryLater(0.4)
            send(db, bus.topic, None, id="second")
        elif message.id == "second":
            send(db, "other", None, id="third", delay=0.3)

    waited = []
    bus.send("first")
    Consumer(bus.url, {bus.topic: handler, "other": record}, **bus.options()).drain()
    assert bus.effects == ["first", "second", "third"]


@on("sqlite")
def test_a_message_that_ends_after_its_handover_does_not_stand_for_a_new_one_of_its_id(
    bus, monkeypatch
):
    deliveries, identify, seen = [], ConsumerConfig.identify, []
    monkeypatch.setattr(
        ConsumerConfig, "identify", lambda *given: deliveries.append(given[1]) or identify(*given)
    )

    def handler(message):
        seen.append(message.json())
        if len(seen) == 1:
            deliveries[0].ownership.end()
            bus.send("k.0", body="new")

    bus.send("k.0", body="old")
    bus.consumer(handler, delivery="at-least-once", lease=1).drain()
    assert seen == ["old", "new"]
