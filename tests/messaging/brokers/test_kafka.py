"""Kafka's records, settings and groups, seen through a plain client."""

import time

import confluent_kafka
import pytest
from confluent_kafka import KafkaError

import onceward
from onceward.messaging.brokers import open_broker
from tests.support.bus import faults, on, received, send_samples
from tests.support.kafka import HEARTBEAT, records
from tests.support.waiting import KEPT_LEASE, PATIENCE, until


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
