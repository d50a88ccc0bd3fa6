"""Kafka's records, settings and groups, seen through a plain client."""

import time

import confluent_kafka
import pytest
from confluent_kafka import KafkaError

import onceward
from onceward.messaging import TOMBSTONE, Consumer, Processor, Producer, send
from onceward.messaging.brokers import open_broker
from tests.support import processes
from tests.support.bus import on, received, record, send_samples
from tests.support.kafka import HEARTBEAT, put, records, with_one_partition, write_with_java
from tests.support.waiting import KEPT_LEASE, PATIENCE, until


@on("kafka")
def test_kafka_records(bus):
    send_samples(bus)
    got = sorted(records(bus, bus.topic, 2), key=lambda each: each.headers())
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
    anonymous, _, _, last = sorted(received(bus))
    assert anonymous[1:] == (None, b"anonymous", {})
    assert last == ("C", b"\xff", b"", {"n": "\0\\xff", "none": ""})


@on("kafka")
def test_javas_records_are_read_once_and_our_keys_land_where_javas_do(bus):
    keys = [*(f"key-{n}" for n in range(40)), "é😀", "x" * 300]
    write_with_java(bus, bus.topic, [(key, "java") for key in keys])
    with Producer(bus.url) as producer:
        for key in keys:
            producer.send(bus.topic, b"ours", partition_key=key)
    seen = []
    bus.consumer(lambda db, message: seen.append(message)).drain()
    javas, ours = (
        {m.partition_key: m.partition for m in seen if m.body == body}
        for body in (b"java", b"ours")
    )
    assert (javas, len(seen), set(ours.values())) == (ours, 2 * len(keys), {0, 1, 2, 3})
    places = {(r.partition(), r.offset(), r.value()) for r in records(bus, bus.topic, len(seen))}
    assert {(m.partition, m.offset, m.body) for m in seen} == places


@on("kafka")
def test_a_record_with_no_id_is_known_by_its_place(bus, command):
    def handler(db, message):
        runs.append((message.offset, message.id))
        assert len(runs) != 2
        record(db, message)

    with_one_partition(bus)
    put(bus, "same", "same", "same", timestamp=int(time.time() * 1000))
    runs = []
    bus.consumer(handler, attempts=1).drain()
    command("dead-letters", "retry", "--all", "--store", bus.store)
    bus.server.set_offset(bus.group, bus.topic, 0)
    bus.consumer(handler).drain()
    assert ([offset for offset, _ in runs], runs[1]) == ([0, 1, 2, 1], runs[3])
    assert (len({*bus.effects}), len(bus.effects), bus.dead_letters) == (3, 3, [])


@on("kafka")
def test_a_users_message_id_sees_that_a_record_has_none(bus):
    put(bus, "1", "1", headers={"ce_id": "theirs"})
    bus.send("ours")
    bus.consumer(message_id=lambda message: message.id or message.headers["ce_id"]).drain()
    assert sorted(bus.effects) == ["ours", "theirs"]


@on("kafka")
def test_tombstones_are_read_sent_and_forwarded(bus):
    def forward(out, message):
        seen.append(message.is_tombstone)
        out.send(copy, message.body, partition_key=message.partition_key)

    seen, copy = [], f"{bus.topic}-copy"
    with bus.engine.begin() as db:
        for body in (TOMBSTONE, b"", None):
            send(db, bus.topic, body, partition_key="k")
    bus.publish()
    Processor(bus.url, bus.topic, forward, **bus.options()).drain()
    assert seen == [True, False, False]
    for topic, headers in ((bus.topic, {"id"}), (copy, {"id", "origin"})):
        found = records(bus, topic, 3)
        assert [each.value() for each in found] == [None, b"", b"null"]
        assert {name.removeprefix("onceward-") for name, _ in found[0].headers()} == headers


def test_the_group_protocol_is_never_left_to_librdkafka():
    classic, new = (
        open_broker(f"kafka://a{query}").settings.for_consumer("g", 30)
        for query in ("", "?group.protocol=consumer")
    )
    assert (classic["group.protocol"], "session.timeout.ms" in new) == ("classic", False)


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


def test_a_kafka_urls_password():
    assert open_broker("kafka://a?sasl.password=a+b%26").settings.secrets == ["a+b&"]
    with pytest.raises(onceward.ConfigurationError, match="malformed"):
        open_broker("kafka://me:12?secret@a")


def test_a_kafka_group_cannot_start_at_the_end():
    open_broker("kafka://a?auto.offset.reset=earliest")
    with pytest.raises(onceward.ConfigurationError, match="skips messages"):
        open_broker("kafka://a?auto.offset.reset=latest")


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


@on("kafka-mock")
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


def drain_with_callbacks(url, topic, options):
    settings = {"statistics.interval.ms": 1, "stats_cb": lambda _: None}
    Consumer(url, topic, record, **options, options=settings).drain()


@on("kafka")
def test_a_callback_right_after_an_assignment_does_not_abort_the_process(bus):
    bus.send(0)
    with processes.child(drain_with_callbacks, bus.url, bus.topic, bus.options()) as child:
        child.join(PATIENCE)
        assert (child.exitcode, bus.effects) == (0, ["0"])
