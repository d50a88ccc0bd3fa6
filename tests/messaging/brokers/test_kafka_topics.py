"""Topics that are missing, and a Kafka that has TLS, passwords and ACLs."""

import confluent_kafka
import pytest

import onceward
from onceward.messaging import Consumer, Processor, Producer, send
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.kafka import publisher
from onceward.messaging.message import Message
from tests.conftest import started
from tests.support import kafka
from tests.support.bus import on, record
from tests.support.kafka import records
from tests.support.waiting import until


def forward(out, message):
    out.send(f"{message.topic}-out", message.body)


@on("kafka")
def test_a_lone_broker_gets_the_topics_that_writers_need(bus):
    bus.topic += "-new"
    bus.send("0")
    Processor(bus.url, bus.topic, forward, **bus.options()).drain()
    assert len(records(bus, f"{bus.topic}-out", 1)) == 1


@on("kafka")
def test_a_consumer_creates_its_topic_only_if_told_to(bus, caplog):
    bus.topic += "-new"
    with pytest.raises(onceward.BrokerUnavailable, match="UNKNOWN_TOPIC"):
        bus.consumer().run_once()
    assert bus.server.describe(bus.topic) is None
    bus.consumer(options={"allow.auto.create.topics": True}).drain()
    assert bus.server.describe(bus.topic)


@on("kafka")
def test_messages_and_outputs_wait_for_a_topic_that_may_not_be_created(bus, caplog):
    def counting(out, message):
        runs.append(message.id)
        forward(out, message)

    runs, missing = [], f"{bus.topic}-out"
    bus.url += "?allow.auto.create.topics=false"
    with bus.engine.begin() as db:
        send(db, missing, b"relayed")
        send(db, bus.topic, b"forwarded", id="0")
    bus.start(bus.relay())
    bus.start(Processor(bus.url, bus.topic, counting, **bus.options()))
    until(lambda: f"The topic {missing}" in caplog.text and f"write to {missing}" in caplog.text)
    assert bus.server.describe(missing) is None
    bus.server.create(missing)
    assert {each.value() for each in records(bus, missing, 2)} == {b"relayed", b"forwarded"}
    assert (runs, bus.dead_letters) == (["0"], [])


@on("kafka-mock")
def test_many_topics_cost_few_lookups(bus, monkeypatch, stack):
    class Counting(confluent_kafka.Producer):
        def list_topics(self, topic=None, timeout=None):
            asked.append(topic)
            return super().list_topics(topic, timeout=timeout)

    asked, names = [], [f"{bus.topic}-{n}" for n in range(200)]
    for name in names[:100]:
        bus.server.create(name, 1)
    monkeypatch.setattr(publisher, "Producer", Counting)
    writer = open_broker(f"{bus.url}?allow.auto.create.topics=false").publisher()
    stack.callback(writer.close)

    def sent(topics):
        return sum(writer.publish(name, [Message(name, "0", b"")]) == [None] for name in topics)

    assert (sent(names[:100]), [*filter(None, asked)]) == (100, names[:8])
    assert sent(names[100:]) == 0
    asked.clear()
    assert (sent(names[100:]), len(asked) < 25) == (0, True)
    bus.server.create(names[-1], 1)
    until(lambda: sent(names[-1:]))


@pytest.mark.thorough
def test_a_cluster_that_has_auto_creation_off_gets_no_topic(stack):
    server = started(stack, kafka.Kafka({"auto.create.topics.enable": "false"}))
    with Producer(server.url, attempts=1) as producer:
        with pytest.raises(onceward.BrokerUnavailable, match=r"auto\.create\.topics\.enable"):
            producer.send("new", 1)
        assert server.describe("new") is None
        server.create("new")
        producer.send("new", 1)


@on("kafka-secured")
@pytest.mark.thorough
def test_tls_checks_the_brokers_certificate(bus):
    bus.url = f"kafka://127.0.0.1:{bus.server.ports['TLS']}?security.protocol=SSL"
    with Producer(bus.url, attempts=1) as producer:
        refused = pytest.raises(onceward.BrokerUnavailable, match="certificate verify failed")
        with refused:
            producer.send(bus.topic, 1)
    bus.url += f"&ssl.ca.location={bus.server.certificate}"
    bus.send("0")
    bus.consumer().drain()
    assert bus.effects == ["0"]


def grants(bus):
    """The least that docs/reference/kafka.md asks for."""
    topics = [(operation, "TOPIC", bus.topic) for operation in ("READ", "WRITE")]
    return *topics, ("READ", "GROUP", bus.group), ("WRITE", "TRANSACTIONAL_ID", f"{bus.group}-")


@on("kafka-secured")
@pytest.mark.thorough
def test_a_scram_user_needs_only_the_documented_acls(bus):
    bus.url = bus.server.add_user(bus.topic, *grants(bus))
    bus.server.create(outputs := f"{bus.topic}-out")
    bus.send("0")
    Processor(bus.url, bus.topic, forward, **bus.options()).drain()
    Consumer(bus.url, outputs, record, **bus.options()).drain()
    assert len(bus.effects) == 1


@on("kafka-secured")
@pytest.mark.thorough
def test_a_wrong_password_is_named_as_the_cause_and_not_shown(bus):
    url = bus.server.add_user(bus.topic).replace("word@", "wrong@")
    with Producer(url, attempts=1) as producer:
        refused = pytest.raises(onceward.BrokerUnavailable, match="Authentication failed")
        with refused as failure:
            producer.send(bus.topic, 1)
    assert "wrong" not in str(failure.value)


@on("kafka-secured")
@pytest.mark.thorough
def test_only_a_user_who_may_create_topics_does(bus):
    new = f"{bus.topic}-new"
    with Producer(bus.server.add_user(f"a{bus.topic}", *grants(bus)), attempts=1) as producer:
        refused = pytest.raises(onceward.BrokerUnavailable, match="TOPIC_AUTHORIZATION_FAILED")
        with refused:
            producer.send(new, 1)
    assert bus.server.describe(new) is None
    url = bus.server.add_user(f"b{bus.topic}", *grants(bus), ("CREATE", "TOPIC", new))
    with Producer(url) as producer:
        producer.send(new, 1)
    assert len(records(bus, new, 1)) == 1
