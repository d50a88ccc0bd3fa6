"""The default attempts, and the pause of a topic whose handler fails for every key."""

import itertools
from collections import Counter

import pytest

import onceward
from onceward.messaging import Consumer
from onceward.messaging.consuming import failures
from onceward.messaging.tables import HOLDS
from onceward.storage.sql.columns import clock
from tests.support.bus import by_key, on, record
from tests.support.waiting import until

pytestmark = pytest.mark.thorough("order[1-")


def test_default_attempts_span_hours_and_are_close_together_for_the_first_ten_minutes():
    pause_after = failures.pauses_for(None, "exponential", 0.5, None)
    pauses = [*map(pause_after, range(1, failures.DEFAULT_ATTEMPTS))]
    times = [*itertools.accumulate(pauses, initial=0)]
    assert 3 * 3600 < times[-1] < 4 * 3600
    assert max(pause for pause, at in zip(pauses, times, strict=False) if at < 660) <= 20
    assert failures.pauses_for(30, "exponential", 0.5, None)(29) == 60
    assert failures.pauses_for(None, "exponential", 3600, None)(50) == 3600


@on("postgresql", "redis", "rabbitmq", "kafka")
@pytest.mark.thorough("redis", "rabbitmq", "kafka")
@pytest.mark.parametrize("concurrency", [1, 8])
def test_an_outage_uses_up_no_attempts_and_keeps_the_order(bus, concurrency, monkeypatch, caplog):
    monkeypatch.setattr(failures, "DEFAULT_ATTEMPTS", 3)
    monkeypatch.setattr(failures, "_MAX_PROBE_GAP", 0.01)
    failed, is_down = [], True

    def handler(db, message):
        if is_down:
            failed.append(message.partition_key)
            raise ConnectionError
        record(db, message)

    bus.send(*(ids := [f"{n % 20}.{n}" for n in range(200)]))
    bus.start(bus.consumer(handler, concurrency=concurrency, delay=0.2))
    until(lambda: len(failed) >= 80 or bus.dead_letters)
    assert (bus.dead_letters, len({*failed})) == ([], 20)
    bus.send(*(later := [f"{n % 25}.{n}" for n in range(200, 250)]))
    is_down = False
    assert by_key(bus.until_effects(250)) == by_key(ids + later)
    assert caplog.text.count("The group") <= 10


@on("postgresql")
def test_a_paused_topic_tries_one_key_at_a_time_and_ends_a_drain(bus):
    runs = []
    bus.send(*range(300))
    bus.consumer(lambda db, message: runs.append(1) or 1 / 0, batch=10).drain(patience=1)
    assert (10 < len(runs) < 60, bus.count("inbox WHERE runs > 0")) == (True, 9)


@on("postgresql")
def test_a_run_of_bad_messages_does_not_pause_a_topic_for_good(bus, monkeypatch):
    monkeypatch.setattr(failures, "DEFAULT_ATTEMPTS", 2)

    def handler(db, message):
        assert not message.id.startswith("bad")
        record(db, message)

    bus.send(*(f"bad{n}.0" for n in range(600)), "good.0")
    bus.start(bus.consumer(handler, batch=20))
    assert bus.until_effects(1) == ["good.0"]
    until(lambda: bus.count("dead_letters") > 50)  # failures count again


@on("sqlite")
@pytest.mark.parametrize("why", ["attempts", "misuse"])
def test_given_attempts_and_a_misuse_always_count(bus, why, monkeypatch):
    monkeypatch.setattr(failures, "DEFAULT_ATTEMPTS", 2)
    runs = Counter()

    def handler(db, message):
        runs[message.id] += 1
        raise onceward.TransactionMisuse if why == "misuse" else ConnectionError

    bus.send(*range(30))
    bus.consumer(handler, attempts=2 if why == "attempts" else None).drain()
    assert ({*runs.values()}, len(bus.dead_letters)) == ({2}, 30)


@on("sqlite")
def test_one_topics_outage_pauses_no_other(bus, caplog):
    down = bus.topic
    bus.send(*range(20))
    bus.topic = "healthy"
    bus.start(Consumer(bus.url, {down: lambda db, m: 1 / 0, "healthy": record}, **bus.options()))
    until(lambda: "fails for every key" in caplog.text)
    bus.send(*range(50))
    assert bus.until_effects(50) == [*map(str, range(50))]


@on("sqlite")
def test_a_bad_message_in_every_key_pauses_a_topic_only_for_hours(bus, monkeypatch):
    def handler(db, message):
        assert message.id.endswith(".good")
        record(db, message)

    monkeypatch.setattr(failures, "DEFAULT_ATTEMPTS", 3)
    bus.send(*(f"{key}.{kind}" for kind in ("bad", "good") for key in range(12)))
    consumer = bus.consumer(handler, delay=0.2, after_dead_letter="continue")
    consumer.drain(patience=0.5)
    assert (bus.effects, bus.dead_letters) == ([], [])
    with bus.engine.begin() as db:
        db.execute(HOLDS.update().values(held_at=clock(-4 * 3600)))
    consumer.drain()
    assert (len(bus.effects), len(bus.dead_letters)) == (12, 12)
