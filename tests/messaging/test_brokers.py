"""Each broker's wire format and own ways, seen through its plain client."""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
from collections import Counter

import confluent_kafka
import pika
import pytest
import sqlalchemy as sa
from confluent_kafka import KafkaError

import onceward
from onceward.messaging import Message, Processor, Producer, send
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.kafka import transactions
from onceward.messaging.brokers.rabbitmq.link import Link
from tests.support import processes
from tests.support.brokers import REAL_KAFKA
from tests.support.bus import on
from tests.support.waiting import KEPT_LEASE, PATIENCE, until

ON_THE_MOCK = pytest.mark.skipif(bool(REAL_KAFKA), reason="it has the mock inject errors")
ON_A_REAL_ONE = pytest.mark.skipif(not REAL_KAFKA, reason="set $ONCEWARD_TEST_KAFKA")
PRODUCE, HEARTBEAT, TXN_OFFSET_COMMIT, END_TXN = 0, 12, 28, 26


def send_samples(bus):
    with bus.engine.begin() as db:
        send(db, bus.topic, {"cents": 1}, id="A", partition_key="O-1", headers={"é": "1"})
        send(db, bus.topic, b"", id="B")
    bus.publish()


def received(bus, **options):
    seen = []
    bus.consumer(lambda db, message: seen.append(message), **options).drain()
    return [(m.id, m.partition_key, m.body, m.headers) for m in seen]


def faults(bus):
    return [letter.error.partition(":")[0].partition(";")[0] for letter in bus.letters]


@on("redis")
def test_redis_entries(bus):
    client = bus.server.client
    send_samples(bus)
    assert [fields for _, fields in client.xrange(bus.topic)] == [
        {
            b"id": b"A",
            b"partition_key": b"O-1",
            b"body": b'{"cents":1}',
            b"headers": b'{"\\u00e9":"1"}',
        },
        {b"id": b"B", b"partition_key": b"", b"body": b""},
    ]
    for fields in (
        {"body": "anonymous"},
        {"body": "anonymous"},
        {"id": "C", "body": "", "headers": "{"},
        {"id": b"\xff", "body": ""},
        {"id": "D", "cents": "5"},
        {"id": "C", "body": "x", "headers": '{"n": 1}'},
    ):
        client.xadd(bus.topic, fields)
    assert received(bus)[2:] == [("C", None, b"x", {"n": "1"})]
    assert faults(bus) == [
        "it has no id",
        "it has no id",
        "its headers are not a JSON object",
        "its id is not UTF-8",
        "it has no field named body",
    ]
    assert json.loads(bus.letters[4].body) == {"id": "D", "cents": "5"}
    assert (
        client.xpending(bus.topic, bus.group)["pending"],
        client.xinfo_consumers(bus.topic, bus.group),
    ) == (0, [])


@on("redis")
def test_a_stream_is_trimmed_of_only_what_is_old_and_acknowledged_by_every_group(bus):
    client, lengths = bus.server.client, []
    for place in (*(f"1-{n}" for n in range(250)), "*"):
        client.xadd(bus.topic, {"id": place, "body": ""}, id=place)
    client.xgroup_create(bus.topic, "slow", "0")
    for step in (
        lambda: None,
        lambda: client.xreadgroup("slow", "x", {bus.topic: ">"}),
        lambda: client.xack(bus.topic, "slow", *(f"1-{n}" for n in range(250) if n != 120)),
        lambda: client.xack(bus.topic, "slow", "1-120", client.xrevrange(bus.topic)[0][0]),
    ):
        step()
        for _ in range(2):
            bus.consumer().drain()
        lengths.append(client.xlen(bus.topic))
    assert lengths == [251, 251, 131, 1]


@on("redis")
def test_a_consumer_outlives_deleted_entries_and_a_flush(bus):
    client = bus.server.client
    bus.send("deleted", "kept")
    client.xgroup_create(bus.topic, bus.group, "0")
    client.xdel(bus.topic, client.xreadgroup(bus.group, "dead", {bus.topic: ">"})[0][1][0][0])
    bus.start(bus.consumer())
    bus.until_effects(1)
    client.flushall()
    client.script_flush()
    bus.send("after")
    assert bus.until_effects(2) == ["kept", "after"]


@on("redis")
def test_a_full_redis_can_still_be_consumed_and_one_that_evicts_is_refused(bus, own_redis):
    bus.url = (server := own_redis()).url
    bus.consumer().drain()
    bus.send("0")
    server.client.config_set("maxmemory", 1)
    with pytest.raises(onceward.BrokerUnavailable, match="maxmemory"):
        Producer(bus.url, attempts=1).send(bus.topic, 1)
    bus.consumer().drain()
    assert bus.effects == ["0"]
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    bus.url += "/1"
    with pytest.raises(onceward.UnsafeStore):
        bus.consumer().drain()


@on("cluster")
def test_a_stream_with_a_hash_tag_of_its_own(bus):
    bus.topic = "{orders}:paid"
    bus.send("0")
    bus.consumer().drain()
    assert bus.effects == ["0"]


@pytest.fixture
def amqp(bus, stack):
    link = Link(pika.URLParameters(bus.url))
    stack.callback(link.close)
    return link, link.channel()


@on("rabbitmq")
def test_rabbitmq_messages(bus, amqp):
    (link, channel), got = amqp, []
    link.call(channel.queue_declare, f"{bus.topic}:billing", passive=True)
    link.call(channel.queue_declare, tap := f"tap-{bus.topic}", exclusive=True)
    link.call(channel.queue_bind, tap, bus.topic)
    send_samples(bus)
    channel.basic_consume(
        tap, lambda _, __, p, body: got.append((p.message_id, p.headers, p.delivery_mode, body))
    )
    link.await_(lambda: len(got) == 2)
    assert got == [
        ("A", {"é": "1", "onceward-partition-key": "O-1"}, 2, b'{"cents":1}'),
        ("B", None, 2, b""),
    ]
    channel.basic_publish(bus.topic, "", b"anonymous")
    odd = pika.BasicProperties(message_id="C", headers={"n": 1, "x-death": [{"a": b"\xff"}]})
    channel.basic_publish(bus.topic, "any", b"x", odd)
    link.await_(lambda: len(got) == 4)
    assert [(id_, headers.get("n")) for id_, _, _, headers in received(bus)[2:]] == [("C", "1")]
    assert faults(bus) == ["it has no id"]


@on("rabbitmq")
def test_a_full_queue_keeps_the_rest_in_the_outbox(bus, caplog):
    small = {"options": {"queue_arguments": {"x-max-length": 2, "x-overflow": "reject-publish"}}}
    bus.topic += "-small"
    bus.consumer(**small).drain()
    bus.send(*(ids := ["a.0", "a.1", "b.0", "c.0", "c.1", "a.2"]), publish=False)
    bus.start(bus.relay())
    until(lambda: "a queue is full" in caplog.text)
    seen = []
    bus.start(bus.consumer(seen.append, delivery="at-least-once", **small))
    until(lambda: {message.id for message in seen} == {*ids})
    assert len(seen) == 6


@on("rabbitmq")
def test_a_queues_settings_and_its_deletion(bus, amqp):
    with pytest.raises(onceward.ConfigurationError, match="other settings"):
        bus.consumer(ordered=False).drain()
    bus.start(bus.consumer())
    bus.send("0")
    bus.until_effects(1)
    amqp[0].call(amqp[1].queue_delete, f"{bus.topic}:billing")
    bus.send("1")
    assert bus.until_effects(2) == ["0", "1"]


@on("rabbitmq")
def test_a_quorum_queue(bus):
    bus.join("safe", **(quorum := {"options": {"queue_arguments": {"x-queue-type": "quorum"}}}))
    bus.send(0, 1)
    bus.consumer(group="safe", **quorum).drain()
    assert bus.effects == ["0", "1"]


@on("rabbitmq")
def test_an_orderly_stop_does_not_cancel_before_it_gives_back(bus):
    wire = bus.breakable()
    bus.consumer().drain()
    cancel = (60).to_bytes(2) + (30).to_bytes(2)
    assert not any(cancel in request for request in wire.requests)


@on("rabbitmq")
def test_at_least_once_a_handler_that_outlasts_its_channel_does_not_loop(bus, caplog):
    wire, runs = bus.breakable(), []

    def handler(message):
        runs.append(message.id)
        caplog.clear()
        wire.cut()  # as the broker does after 30 minutes
        until(lambda: "is waiting" in caplog.text)

    bus.send("0")
    bus.consumer(handler, delivery="at-least-once").drain()
    assert runs == ["0"]


@on("rabbitmq")
def test_no_password_reaches_an_error(bus):
    with pytest.raises(onceward.BrokerUnavailable, match="ACCESS_REFUSED") as failure:
        Producer(bus.url.replace(":guest", ":hunter2"), attempts=1).send("t", 1)
    assert "hunter2" not in str(failure.value)


@on("sqlite", "postgresql", "mysql")
def test_another_language_can_insert_into_the_outbox(bus):
    row = "INSERT INTO onceward_outbox (topic, id, partition_key, headers, body) "
    row += "VALUES (:t, '{}', 'k', '{}', 'x')"
    with bus.engine.begin() as db:
        for id_, headers in (("A", '{"h": "1"}'), ("B", "[")):
            db.execute(sa.text(row.format(id_, headers)), {"t": bus.topic})
    assert (received(bus), faults(bus)) == (
        [("A", "k", b"x", {"h": "1"})],
        ["its headers are not a JSON object"],
    )


def records(bus, topic, count, isolation="read_committed"):
    """Those of a topic with one partition, or `count` of any."""
    settings = {
        "bootstrap.servers": bus.server.address,
        "group.id": "tap",
        "isolation.level": isolation,
    }
    with contextlib.closing(confluent_kafka.Consumer(settings)) as reader:
        numbers = reader.list_topics(topic, PATIENCE).topics[topic].partitions
        reader.assign([confluent_kafka.TopicPartition(topic, number, 0) for number in numbers])
        return reader.consume(count, PATIENCE) + reader.consume(100, 0.2)


@on("kafka")
def test_kafka_records(bus):
    send_samples(bus)
    got = sorted(records(bus, bus.topic, 2), key=lambda record: record.headers())
    assert [(r.key(), r.value(), r.headers()) for r in got] == [
        (b"O-1", b'{"cents":1}', [("onceward-id", b"A"), ("é", b"1")]),
        (None, b"", [("onceward-id", b"B")]),
    ]
    assert got[0].partition() == confluent_kafka.murmur2(b"O-1", 4)
    foreign = confluent_kafka.Producer({"bootstrap.servers": bus.server.address})
    foreign.produce(bus.topic, b"anonymous")
    foreign.produce(
        bus.topic, None, b"\xff", headers={"onceward-id": "C", "n": b"\0\xff", "none": None}
    )
    foreign.flush(PATIENCE)
    assert sorted(received(bus))[2:] == [("C", b"\xff", b"", {"n": "\0\\xff", "none": ""})]
    assert faults(bus) == ["it has no id"]


def test_kafka_settings_pass_through():
    url = "kafka://me:p%40ss@b,a:1?sasl.mechanism=SCRAM-SHA-512&linger.ms=9"
    broker = open_broker(url, {"ssl.ca.location": "/ca.pem", "fetch.min.bytes": 2})
    producer, consumer = broker.settings.for_producer(), broker.settings.for_consumer("g", 30)
    shared = {
        "security.protocol": "SASL_SSL",
        "sasl.password": "p@ss",
        "ssl.ca.location": "/ca.pem",
    }
    assert producer.items() >= (shared | {"linger.ms": "9", "enable.idempotence": True}).items()
    assert (
        consumer.items()
        >= (shared | {"fetch.min.bytes": 2, "isolation.level": "read_committed"}).items()
    )
    assert (broker.label, broker.describe("bad p@ss")) == ("kafka://a:1,b:9092", "bad ***")


@pytest.fixture
def doubling(bus):
    """A processor of a topic with one partition, which sends two messages for each."""
    bus.topic += "-in"
    runs, outputs = Counter(), f"{bus.topic}-out"
    for topic in (bus.topic, outputs):
        bus.server.create(topic, 1)

    def handler(out, message):
        runs[message.id] += 1
        for half in "ab":
            out.send(outputs, f"{message.id}{half}".encode())
        assert message.id != "bad" or runs["bad"] > 2

    def read(count, **options):
        found = records(bus, outputs, count, **options)
        return [record.value().decode() for record in found], {r.headers()[0][1] for r in found}

    return Processor(bus.url, bus.topic, handler, **bus.subscription(attempts=2)), runs, read


@on("kafka")
def test_a_processor_publishes_only_what_a_handler_that_returned_sent(bus, doubling, command):
    processor, runs, read = doubling
    bus.send("0", "bad", "1", key="k")
    processor.drain()
    assert read(4)[0] == ["0a", "0b", "1a", "1b"]
    command("dead-letters", "retry", "bad", "--store", bus.store)
    bus.start(processor)
    until(lambda: not bus.letters)
    # The mock drops a transaction's offsets, so the topic may bring the message once more.
    assert ({"bada", "badb"} <= set(read(6)[0]), runs["bad"] in (3, 4)) == (True, True)


@ON_THE_MOCK
@on("kafka")
@pytest.mark.parametrize(
    ("api", "code", "producers", "times"),
    [
        (END_TXN, KafkaError.CONCURRENT_TRANSACTIONS, 1, 1),
        (TXN_OFFSET_COMMIT, KafkaError.ILLEGAL_GENERATION, 1, 2),
        (PRODUCE, KafkaError.TOPIC_AUTHORIZATION_FAILED, 1, 2),
        (END_TXN, KafkaError.PRODUCER_FENCED, 2, 2),
    ],
    ids=["retriable", "abortable offsets", "abortable output", "fatal"],
)
def test_transaction_errors(bus, doubling, api, code, producers, times, monkeypatch):
    (processor, runs, read), made = doubling, []
    monkeypatch.setattr(
        transactions, "Producer", lambda s: made.append(s) or confluent_kafka.Producer(s)
    )
    bus.send("0")
    bus.server.fail(api, code)
    processor.drain()
    bodies, ids = read(2)
    assert (len(made), min(runs["0"], 2), bodies[-2:], len(ids), bus.letters) == (
        producers,
        times,
        ["0a", "0b"],
        2,
        [],
    )


def test_a_call_with_a_retriable_error_is_resumed():
    def commit(timeout):
        if errors:
            raise confluent_kafka.KafkaException(errors.pop())

    errors = [KafkaError(KafkaError._TIMED_OUT, retriable=True)] * 2
    transactions._resumed(commit)
    errors += [KafkaError(KafkaError._FENCED, fatal=True)]
    with pytest.raises(confluent_kafka.KafkaException):
        transactions._resumed(commit)


@ON_A_REAL_ONE
@on("kafka")
@pytest.mark.timeout(600)
def test_on_a_real_broker_outputs_and_offsets_commit_together(bus, doubling):
    processor, runs, read = doubling
    bus.send(*(ids := [str(n) for n in range(300)]), key="k")
    for when in ("before", "aborted", "after", "before"):
        given = (bus.url, bus.topic, bus.subscription(batch=20), when)
        assert processes.exit_code(process_and_die, *given) == -signal.SIGKILL
    processor.drain()
    expected = [id_ + half for id_ in ids for half in "ab"]
    assert read(600)[0] == expected
    assert len(read(601, isolation="read_uncommitted")[0]) > 600
    runs.clear()
    processor.drain()
    assert not runs


def process_and_die(url, topic, subscription, when):
    """At its second commit, with outputs and offsets at the broker."""
    commits = itertools.count(1)

    class Dying(confluent_kafka.Producer):
        def commit_transaction(self, timeout):
            is_last = next(commits) == 2
            self.flush(timeout)
            if is_last and when == "aborted":
                error = KafkaError(KafkaError._FAIL, txn_requires_abort=True)
                raise confluent_kafka.KafkaException(error)
            if not (is_last and when == "before"):
                super().commit_transaction(timeout)
            if is_last or aborted:
                os.kill(os.getpid(), signal.SIGKILL)

        def abort_transaction(self, timeout):
            super().abort_transaction(timeout)
            aborted.append(True)

    def handler(out, message):
        time.sleep(0.01)  # so that there are many transactions
        for half in "ab":
            out.send(f"{topic}-out", f"{message.id}{half}".encode())

    aborted, transactions.Producer = [], Dying
    Processor(url, topic, handler, **subscription).drain()


@ON_THE_MOCK
@on("kafka")
def test_an_output_that_kafka_refuses_for_good_makes_its_input_a_dead_letter(bus, command):
    def handler(out, message):
        out.send(f"{bus.topic}-out", bytes(5000 if message.id == "k.1" else 1))

    bus.send("k.0", "k.1", "k.2")
    processor = Processor(
        bus.url + "?message.max.bytes=2000", bus.topic, handler, **bus.subscription()
    )
    processor.drain()
    assert (faults(bus), bus.letters[0].message_id) == (["Kafka refuses an output of it"], "k.1")
    command("dead-letters", "retry", "k.1", "--store", bus.store)
    bus.start(processor)
    until(lambda: [letter.due_at for letter in bus.letters] == [None])


@on("kafka")
def test_a_consumer_with_no_room_keeps_polling(bus, caplog):
    def handler(message):
        runs.append(message.id)
        time.sleep(lease + 1 if len(runs) == 1 else 0)

    lease = max(bus.lease, KEPT_LEASE)
    runs, polling = [], {"max.poll.interval.ms": lease * 1000}
    bus.send(*(ids := [str(n) for n in range(20)]), key="k")
    bus.consumer(handler, delivery="at-least-once", batch=2, options=polling).drain()
    assert (runs, "MAX_POLL" in caplog.text) == (ids, False)


def test_closing_in_an_outage_tries_once(monkeypatch, caplog):
    tries, may_fail = [], threading.Event()

    def connect():
        tries.append(may_fail.wait(PATIENCE))
        raise ConnectionError

    producer = Producer("redis://127.0.0.1:1", delivery="at-most-once")
    monkeypatch.setattr(producer._broker, "publisher", connect)
    for n in range(2000):
        producer.send("t", n)
    producer._courier.get()._is_closing = True
    may_fail.set()
    producer.close()
    assert (len(tries), len(caplog.records)) == (1, 2000)


def test_a_kafka_urls_password():
    assert open_broker("kafka://a?sasl.password=a+b%26").settings.secrets == ["a+b&"]
    with pytest.raises(onceward.ConfigurationError, match="malformed"):
        open_broker("kafka://me:12?secret@a")


@on("rabbitmq")
def test_a_quorum_queue_from_before_version_4(bus, monkeypatch, caplog):
    bus.join("old", **(quorum := {"options": {"queue_arguments": {"x-queue-type": "quorum"}}}))
    monkeypatch.setattr("onceward.messaging.brokers.rabbitmq.source.header_text", lambda _: "4.1")
    bus.consumer(group="old", **quorum).drain()
    assert "delivery-limit" in caplog.text


@ON_THE_MOCK
@on("kafka")
@pytest.mark.thorough
def test_a_consumer_that_kafka_has_fenced_starts_again(bus, caplog):
    bus.url += "?group.instance.id=a"
    bus.start(bus.consumer())
    bus.send("before")
    bus.until_effects(1)
    bus.server.fail(HEARTBEAT, KafkaError.FENCED_INSTANCE_ID)
    until(lambda: "is waiting" in caplog.text)
    bus.send("after")
    assert bus.until_effects(2) == ["before", "after"]


@ON_THE_MOCK
@on("kafka")
@pytest.mark.thorough
def test_a_processor_that_was_thrown_out_commits_under_its_old_generation(bus, monkeypatch):
    class Watched(confluent_kafka.Producer):
        def send_offsets_to_transaction(self, offsets, group, timeout):
            named.append(group)

    named, subscription = [], Subscription(bus.topic, "g", True, bus.server.SHORTEST_LEASE, 100)
    monkeypatch.setattr(transactions, "Producer", Watched)
    bus.send("0")
    with contextlib.closing(
        transactions.TransactionalKafka(bus.url, {}).source(subscription)
    ) as source:
        deliveries = until(lambda: source.fetch(1, 0.1))
        member = source.consumer.consumer_group_metadata()
        bus.server.fail(HEARTBEAT, KafkaError.ILLEGAL_GENERATION)
        until(lambda: source.consumer.consumer_group_metadata() != member)
        source.ack(deliveries, surely=False)
    assert named == [member]


def test_a_kafka_group_cannot_start_at_the_end():
    open_broker("kafka://a?auto.offset.reset=earliest")
    with pytest.raises(onceward.ConfigurationError, match="skips messages"):
        open_broker("kafka://a?auto.offset.reset=latest")


@on("rabbitmq")
@pytest.mark.parametrize("ordered", [True, False])
def test_a_quorum_queue_keeps_the_acks_from_right_before_a_close(bus, ordered):
    broker = open_broker(bus.url, {"queue_arguments": {"x-queue-type": "quorum"}})
    subscription = Subscription(bus.topic, "safe", ordered, 30, 100)
    broker.source(subscription).close()
    for _ in range(3):
        with contextlib.closing(broker.publisher()) as publisher:
            publisher.publish(bus.topic, [Message(bus.topic, str(n), b"") for n in range(400)])
        with contextlib.closing(broker.source(subscription)) as source:
            held = []
            while len(held) < 400:
                held += source.fetch(500 - len(held), 0.1)
            source.ack(held, surely=False)
        with contextlib.closing(broker.source(subscription)) as source:
            assert (source.fetch(500, 0.1), source.is_drained()) == ([], True)
