"""What holds on every broker. The tests with kills are in test_crashes.py."""

import random
import threading
import time
from collections import Counter

import pytest
import sqlalchemy as sa

import onceward
from onceward.messaging import Consumer, Producer, dead_letters, send
from onceward.messaging.consuming.config import ConsumerConfig
from onceward.messaging.message import MAX_MESSAGE_BYTES
from tests.support import stores
from tests.support.bus import by_key, down, on, record
from tests.support.waiting import KEPT_LEASE, PATIENCE, until

pytestmark = pytest.mark.thorough("cluster", "mysql", "sqlite")
BREAKABLE = on("redis", "rabbitmq", "kafka", "postgresql", "mysql")


def test_each_id_has_one_effect_in_each_group(bus):
    bus.join(other := f"other-{bus.group}")
    ids = [f"{n % 7}.{n}" for n in range(150)]
    bus.send(*ids[:100], *ids[90:], *ids[::10])
    bus.consumer().drain()
    assert by_key(bus.effects) == by_key(ids)
    bus.send(ids[0], "new")
    bus.consumer().drain()
    assert bus.effects[150:] == ["new"]
    bus.consumer(group=other).drain()
    assert Counter(bus.effects) == dict.fromkeys([*ids, "new"], 2)


def test_any_body_key_and_header_arrive_unchanged(bus):
    odd = "\0 \r\n'\"\\%s:é😀\ufeff "
    bodies = [b"", bytes(range(256)), random.Random(1).randbytes(MAX_MESSAGE_BYTES - 1), b"null"]
    values = [None, odd, "\ud800", 2**80, 0.1, {"a": [1, {"b": odd}]}]
    keys = [None, "", " ", odd, b"\xff\0", "x" * 8192, "0"]
    headers = {"id": odd, "partition_key": "", "Ünï": "x" * 60_000, "cc": "{", "n" * 255: "1"}
    with bus.engine.begin() as db:
        sent = {send(db, bus.topic, body, partition_key="k"): body for body in bodies}
        sent |= {send(db, bus.topic, value): value for value in values}
        sent |= {send(db, bus.topic, 1, partition_key=key): key for key in keys}
        sent[send(db, bus.topic, 1, headers=headers, id=(name := odd[1:] + "é" * 115))] = headers
    bus.publish()
    got = {}
    bus.consumer(lambda db, message: got.update({message.id: message})).drain()
    arrived = [got.pop(id_) for id_ in sent]
    assert [message.body for message in arrived[:4]] == bodies
    assert [message.json() for message in arrived[4:10]] == values
    assert [message.partition_key for message in arrived[10:17]] == keys
    assert (arrived[17].id, arrived[17].headers, arrived[0].headers, got) == (name, headers, {}, {})


@pytest.mark.thorough("kafka")
def test_a_failing_message_holds_back_only_its_key(bus):
    may_pass, runs = threading.Event(), Counter()

    def handler(db, message):
        runs[message.id] += 1
        record(db, message)
        assert message.id != "a.1" or may_pass.is_set()

    bus.send("a.0", "a.1", "a.2", "b.0", "b.1", "loose")
    bus.start(bus.consumer(handler, attempts=10_000, backoff="fixed"))
    until(lambda: runs["a.1"] >= 3 and len(bus.effects) >= 4)
    assert sorted(bus.effects) == ["a.0", "b.0", "b.1", "loose"]
    may_pass.set()
    assert bus.until_effects(6)[4:] == ["a.1", "a.2"]
    assert {runs[id_] for id_ in runs if id_ != "a.1"} == {1}


@pytest.mark.thorough("kafka")
def test_a_restart_neither_forgets_a_pause_nor_spends_an_attempt(bus):
    attempts = []

    def handler(db, message):
        attempts.append((message.id, message.attempt))
        record(db, message)
        assert message.id != "k.bad" or message.attempt > 1

    bus.send("k.first", "k.bad", "k.later", "other.0")
    for _ in range(2):
        bus.consumer(handler, delay=3600, attempts=2).drain()
    assert (sorted(bus.effects), bus.count("parked")) == (["k.first", "other.0"], 2)
    bus.make_due()
    bus.consumer(handler, delay=3600, attempts=2).drain()
    assert bus.effects[2:] == ["k.bad", "k.later"]
    assert [number for id_, number in attempts if id_ == "k.bad"] == [1, 2]
    assert (bus.count("parked"), bus.count("holds")) == (0, 0)


@pytest.mark.parametrize("delivery", ["effectively-once", "at-least-once", "at-most-once"])
@pytest.mark.thorough("kafka-at", "postgresql-at", "rabbitmq-at")
def test_keys_run_at_once_and_each_in_order(bus, delivery):
    is_serial = bus.kind == "sqlite" and delivery == "effectively-once"
    together = threading.Barrier(1 if is_serial else 8, timeout=PATIENCE)
    running, seen = set(), []

    def handler(*given):
        message = given[-1]
        assert message.partition_key not in running
        running.add(message.partition_key)
        if int(message.id.partition(".")[2]) < 8:
            together.wait()
        seen.append(message.id)
        running.remove(message.partition_key)

    bus.send(*(ids := [f"{n % 8}.{n}" for n in range(80)]))
    bus.consumer(handler, delivery=delivery, concurrency=8).drain()
    assert (by_key(seen), bus.dead_letters) == (by_key(ids), [])


@pytest.mark.thorough("kafka", "rabbitmq")
def test_one_consumer_reads_several_topics(bus):
    first, seen = bus.topic, []
    bus.send("a.0", "a.1")
    bus.topic += "-more"
    if bus.kind == "kafka":
        bus.server.create(bus.topic)
    bus.join(bus.group)
    bus.send("a.0")
    handlers = {first: record, bus.topic: lambda db, message: seen.append(message.topic)}
    Consumer(bus.url, handlers, **bus.options(concurrency=2)).drain()
    assert (bus.effects, seen) == (["a.0", "a.1"], [bus.topic])


def test_what_is_finished_is_acknowledged(bus):
    bus.send(*range(5))
    seen = []
    for _ in range(2):
        bus.consumer(seen.append, delivery="at-least-once").drain()
    assert sorted(message.id for message in seen) == list("01234")


@pytest.mark.thorough("rabbitmq", "kafka")
def test_a_dead_letter_can_let_its_key_go_on_and_be_retried(bus, command):
    runs = []

    def handler(db, message):
        runs.append(message.id)
        record(db, message)
        if message.id == "a.0" and runs.count("a.0") != 5:
            raise KeyError("no such account")

    with bus.engine.begin() as db:
        send(db, bus.topic, b"\xff", id="a.0", partition_key="a", headers={"h": "1"})
    bus.send("a.1", "a.0", body=b"\xff")
    bus.start(bus.consumer(handler, attempts=3, after_dead_letter="continue"))
    assert bus.until_effects(1) == ["a.1"]
    (row,) = bus.dead_letters
    stored = dead_letters.message_of(row)
    assert (stored.body, stored.headers, row.attempts) == (b"\xff", {"h": "1"}, 3)
    assert stored.offset == (0 if bus.kind == "kafka" else None)
    assert row.error == "KeyError: 'no such account'"
    command("dead-letters", "retry", "a.0", "--store", bus.store)
    until(lambda: not bus.dead_letters)
    assert (bus.effects, runs.count("a.0")) == (["a.1", "a.0"], 5)


@pytest.mark.parametrize("delivery", ["effectively-once", "at-least-once"])
@pytest.mark.thorough("postgresql-at", "rabbitmq-at", "kafka-at", "redis-eff", "rabbitmq", "redis")
def test_a_handler_slower_than_the_lease_runs_once(delivery, bus, monkeypatch):
    arrivals, identify = [], ConsumerConfig.identify
    monkeypatch.setattr(
        ConsumerConfig, "identify", lambda *given: arrivals.append(1) or identify(*given)
    )
    lease, runs = max(bus.short_lease, KEPT_LEASE), []

    def slow(*args):
        runs.append(args[-1].id)
        time.sleep(lease + 1 if args[-1].id == "slow" else 0)

    polling = {"options": {"max.poll.interval.ms": lease * 1000}} if bus.kind == "kafka" else {}
    # At least once, a rebalance that cannot wait for the handler has it run again.
    rivals = 1 if polling and delivery == "at-least-once" else 2
    settings = {"delivery": delivery, "lease": lease, **polling}
    stops = [bus.start(bus.consumer(slow, **settings)) for _ in range(rivals)]
    bus.send("slow", "next", key="k")
    until(lambda: "next" in runs)
    for stop in stops:
        stop()
    assert runs == ["slow", "next"]
    # Kafka may rebalance, and on SQLite the handler's write lock keeps out a renewal.
    assert len(arrivals) == 2 or bus.kind in ("kafka", "sqlite")


@pytest.mark.thorough("kafka")
def test_two_consumers_keep_each_keys_order_through_retries_and_handovers(bus):
    ids, failed = [f"{n % 5}.{n}" for n in range(200)], set()

    def handler(db, message):
        record(db, message)
        if message.id.endswith("3") and message.id not in failed:
            failed.add(message.id)
            raise TimeoutError

    bus.send(*ids)
    stop = bus.start(bus.consumer(handler))
    bus.until_effects(5)
    bus.start(bus.consumer(handler))
    bus.until_effects(40)
    stop()
    assert by_key(bus.until_effects(200)) == by_key(ids)


@on("redis", "cluster", "rabbitmq", "postgresql", "mysql")
def test_out_of_order_consumers_share_the_work(bus):
    bus.unordered()
    both, takers = threading.Barrier(2, timeout=PATIENCE), Counter()

    def handler(db, message):
        takers[me := threading.get_ident()] += 1
        if takers[me] == 1:
            both.wait()
        record(db, message)

    bus.send(*range(30), key="one")
    for _ in range(2):
        bus.start(bus.consumer(handler, ordered=False))
    assert sorted(map(int, bus.until_effects(30))) == list(range(30))
    assert (len(takers), takers.total()) == (2, 30)


def test_at_most_once_never_retries(bus):
    runs = []

    def handler(message):
        runs.append(message.id)
        assert message.id != "k.1"

    bus.send("k.0", "k.1", "k.2")
    for _ in range(2):
        bus.consumer(handler, delivery="at-most-once").drain()
    assert runs == ["k.0", "k.1", "k.2"]
    assert [row.message_id for row in bus.dead_letters] == ["k.1"]


@BREAKABLE
def test_outages_are_waited_out_and_use_up_no_attempts(bus, caplog):
    broker, store, waited = bus.breakable(), bus.wire_to_store(), threading.Event()

    def handler(db, message):
        if message.id == "k.1" and not waited.is_set():
            store.go_down()
        record(db, message)

    bus.start(bus.consumer(handler, attempts=1))
    if not bus.is_sql:
        bus.start(bus.relay())
    bus.send("k.0", publish=False)
    bus.until_effects(1)
    with down(broker):
        bus.send("k.1", "k.2", publish=False)
        until(lambda: "is waiting: " in caplog.text)
    until(lambda: "uses up no attempt" in caplog.text)
    waited.set()
    store.come_up()
    assert (bus.until_effects(3), bus.dead_letters) == (["k.0", "k.1", "k.2"], [])


@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once"])
@pytest.mark.thorough("kafka", "postgresql-at-most", "redis-at-most")
def test_a_producer_needs_no_database(delivery, bus):
    with Producer(bus.url, delivery=delivery) as producer:
        ids = [producer.send(bus.topic, n, partition_key="k") for n in range(70)]
    bus.consumer().drain()
    assert bus.effects == ids


@on("redis", "rabbitmq", "postgresql")
def test_a_producer_retries_under_the_same_id(bus):
    wire, seen = bus.breakable(), []
    with Producer(bus.url, delay=0.01) as producer:
        first = producer.send(bus.topic, 1)
        wire.lose_reply_to(b"second")
        second = producer.send(bus.topic, "second")
        with down(wire), pytest.raises(onceward.BrokerUnavailable) as failure:
            producer.send(bus.topic, 3, id="third")
    bus.consumer(lambda message: seen.append(message.id), delivery="at-least-once").drain()
    assert (seen, failure.value.message_id) == ([first, second, second], "third")


@on("redis", "rabbitmq")
def test_a_producer_at_most_once_neither_waits_nor_retries(bus, caplog):
    wire = bus.breakable()
    with Producer(bus.url, delivery="at-most-once") as producer:
        with down(wire):
            producer.send(bus.topic, 1, id="lost")
            until(lambda: "may be lost" in caplog.text)
        producer.send(bus.topic, 2, id="kept")
    bus.consumer().drain()
    assert bus.effects == ["kept"]


def test_a_transaction_that_commits_late_is_not_skipped(bus):
    if bus.kind == "sqlite":
        pytest.skip("SQLite has one writer")
    bus.start(bus.consumer())
    with bus.engine.connect() as slow, bus.engine.connect() as undone:
        send(slow, bus.topic, 1, id="late")
        send(undone, bus.topic, 1, id="rolled back")
        bus.send("early")
        assert bus.until_effects(1) == ["early"]
        slow.commit()
    bus.send("last")
    assert sorted(bus.until_effects(3)) == ["early", "last", "late"]


@pytest.mark.thorough("rabbitmq", "kafka")
def test_an_async_handler_gets_an_async_session(bus):
    async def handler(db, message):
        db.add(stores.Entry(entry=message.id))
        await db.execute(sa.select(1))
        await onceward.aio.send(db, "next", message.json())
        assert message.id != "1"

    bus.send(0, 1, 2, 0, key="k")
    bus.consumer(handler, attempts=2, after_dead_letter="continue").drain()
    assert (bus.effects, bus.count("outbox WHERE topic = 'next'")) == (["0", "2"], 2)
