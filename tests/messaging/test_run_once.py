"""`run_once()` of a consumer and a relay: one pass, which says whether it did any work."""

import os
import signal

import pytest

import onceward
from onceward import aio
from tests.support.bus import down, on, record


@pytest.mark.thorough("cluster", "mysql", "kafka")
def test_a_pass_handles_what_is_waiting_and_acknowledges_it(bus):
    consumer = bus.consumer()
    assert consumer.run_once() is False
    bus.send("0")
    assert (consumer.run_once(), bus.effects) == (True, ["0"])
    assert consumer.run_once() is False


@on("sqlite")
@pytest.mark.parametrize("delivery", ["effectively-once", "at-least-once", "at-most-once"])
def test_a_pass_takes_one_batch_and_leaves_the_rest_in_order(bus, delivery):
    seen = []
    consumer = bus.consumer(lambda *given: seen.append(given[-1].id), delivery=delivery, batch=1)
    bus.send(0, 1, 2, key="k")
    passes = [(consumer.run_once(), len(seen)) for _ in range(4)]
    assert (passes, seen) == ([(True, 1), (True, 2), (True, 3), (False, 3)], ["0", "1", "2"])


@on("sqlite")
def test_each_pass_makes_one_attempt_and_retries_dead_letters(bus, command):
    bus.send(0, 1)
    failing = bus.consumer(lambda db, message: 1 / 0, attempts=2, batch=1, delay=600)
    for _ in range(2):
        assert [failing.run_once() for _ in range(3)] == [True, True, False]
        bus.make_due()
    assert [row.attempts for row in bus.dead_letters] == [2, 2]
    command("dead-letters", "retry", "--all", "--store", bus.store)
    consumer = bus.consumer(batch=1)
    assert [consumer.run_once() for _ in range(2)] == [True, False]
    assert (sorted(bus.effects), bus.dead_letters) == (["0", "1"], [])


@on("postgresql")
def test_a_pass_finds_the_message_whose_writes_made_the_commit_fail(bus):
    with bus.engine.begin() as db:
        db.exec_driver_sql("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED")

    def handler(db, message):
        for _ in range(2 if message.id == "twice" else 1):
            record(db, message)

    bus.send("0", "twice", "1")
    assert (bus.consumer(handler, delay=600).run_once(), bus.effects) == (True, ["0", "1"])


@on("sqlite")
def test_an_outage_that_a_handler_meets_is_raised_and_uses_up_no_attempt(bus):
    def handler(db, message):
        raise onceward.InProgress

    bus.send("0")
    with pytest.raises(onceward.StoreUnavailable, match="met InProgress"):
        bus.consumer(handler, attempts=1).run_once()
    assert (bus.consumer(attempts=1).run_once(), bus.effects) == (True, ["0"])


@on("postgresql")
def test_a_pass_waits_for_its_concurrent_handlers(bus):
    bus.send(*(ids := [f"{n % 4}.{n}" for n in range(12)]))
    assert (bus.consumer(concurrency=4).run_once(), sorted(bus.effects)) == (True, sorted(ids))


@on("redis")
def test_a_relays_pass_publishes_one_batch(bus):
    relay = bus.relay()
    assert relay.run_once() is False
    bus.send(*range(300), publish=False)
    passes = [(relay.run_once(), bus.server.client.xlen(bus.topic)) for _ in range(3)]
    assert passes == [(True, 250), (True, 300), (False, 300)]


@on("redis")
def test_an_outage_is_raised_and_loses_nothing(bus):
    broker, store = bus.breakable(), bus.wire_to_store()
    bus.send("0", publish=False)
    for service in (bus.relay(), bus.consumer()):
        with down(broker), pytest.raises(onceward.BrokerUnavailable):
            service.run_once()
        with down(store), pytest.raises(onceward.StoreUnavailable):
            service.run_once()
        assert service.run_once() is True
    assert bus.effects == ["0"]


@on("sqlite")
def test_a_signal_reaches_the_callers_own_handler(bus, stack):
    heard = []
    stack.callback(
        signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    )
    bus.send("0")
    bus.consumer(lambda db, message: os.kill(os.getpid(), signal.SIGTERM)).run_once()
    assert heard == [1]


@on("redis")
@pytest.mark.parametrize("is_async", [True, False])
async def test_the_async_twins(bus, is_async):
    async def record_async(db, message):
        await db.run_sync(record, message)

    handler = record_async if is_async else record
    bus.send("0", publish=False)
    for service in (
        aio.Relay(bus.store, bus.url),
        aio.Consumer(bus.url, bus.topic, handler, **bus.options()),
    ):
        assert [await service.run_once(), await service.run_once()] == [True, False]
    assert bus.effects == ["0"]
