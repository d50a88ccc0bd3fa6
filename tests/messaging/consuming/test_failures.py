"""What uses up an attempt, what is waited out, and what becomes a dead letter."""

import asyncio
import contextlib
import time

import pytest
import sqlalchemy as sa

import onceward
from onceward.messaging import send
from tests.support import stores
from tests.support.bus import on, record
from tests.support.waiting import until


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
    assert (len(times), bus.dead_letters[0].attempts) == (4, 4)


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


@on("postgresql")
def test_the_log_has_no_content(bus, caplog):
    def handler(db, message):
        raise ValueError(message.body)

    bus.send("forged\nline", body=b"4111")
    bus.consumer(handler, attempts=1).drain()
    assert [word in caplog.text for word in ("test_failures.py:", "4111", "forged\n")] == [
        True,
        False,
        False,
    ]


@on(*stores.SQL)
def test_a_body_that_is_no_json_and_a_failing_message_id_are_dead_at_once(bus, command):
    runs = []

    def handler(db, message):
        runs.append(message.id)
        message.json()["cents"]

    for body in ({"order": 7, "cents": 1}, {"cents": 2}, {"order": 7}, b"\xff{"):
        bus.send(len(str(body)), body=body)
    by_order = {"message_id": lambda message: message.json()["order"]}
    bus.consumer(handler, **by_order).drain()
    assert (runs, sorted(x.error[:10] for x in bus.dead_letters)) == (
        ["7"],
        ["KeyError: ", "Unreadable"],
    )
    command("dead-letters", "retry", "--all", "--store", bus.store)
    bus.consumer(handler).drain()
    assert (len(runs), [(x.error[:10], x.attempts) for x in bus.dead_letters]) == (
        3,
        [("Unreadable", 1)],
    )


class Falsy(Exception):
    def __len__(self):
        return 0


@on("postgresql")
@pytest.mark.parametrize("delivery", ["effectively-once", "at-most-once"])
def test_a_handler_cannot_change_its_message_for_a_retry_or_a_dead_letter(bus, delivery, caplog):
    async def handler(*given):
        given[-1].headers["tenant"] = given[-1].headers.pop("tenant").encode()
        raise Falsy

    with bus.engine.begin() as db:
        send(db, bus.topic, 1, headers={"tenant": "a"})
    bus.consumer(handler, attempts=2, delivery=delivery).drain()
    assert [(x.error, x.headers) for x in bus.dead_letters] == [("Falsy: ", '{"tenant":"a"}')]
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
    assert (len(runs), len(bus.dead_letters)) == (2, 1)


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
    until(lambda: len(runs) == 2 or bus.dead_letters)
    assert not bus.dead_letters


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
    assert (len(runs), bus.dead_letters, len(caplog.records)) == (103, [], 1)


@on("postgresql")
def test_a_drop_calls_off_a_retry(bus, command):
    bus.send(0)
    bus.consumer(lambda db, message: 1 / 0, attempts=1).drain()
    for verb in ("retry", "drop"):
        command("dead-letters", verb, "0", "--store", bus.store)
    bus.send(0)
    bus.consumer().drain()
    assert (bus.effects, bus.dead_letters) == ([], [])


@on("redis")
def test_at_most_once_an_unreadable_message_is_a_dead_letter_before_its_ack(bus, monkeypatch):
    def fail(*_):
        raise onceward.StoreUnavailable("down")

    bus.server.client.xadd(bus.topic, {"body": "no id"})
    consumer = bus.consumer(lambda message: None, delivery="at-most-once")
    with monkeypatch.context() as patch, contextlib.suppress(onceward.StoreUnavailable):
        patch.setattr("onceward.messaging.dead_letters.save", fail)
        consumer.run_once()
    consumer.drain()
    assert [row.body for row in bus.dead_letters] == [b"no id"]
