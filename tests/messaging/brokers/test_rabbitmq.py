"""RabbitMQ's messages, queues and connections, seen through a plain client."""

import contextlib

import pika
import pytest

import onceward
from onceward.messaging import Message, Producer
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.rabbitmq import topology
from onceward.messaging.brokers.rabbitmq.connection import AmqpConnection
from tests.support.bus import faults, on, received, send_samples
from tests.support.waiting import until


@pytest.fixture
def amqp(bus, stack):
    connection = AmqpConnection(pika.URLParameters(bus.url))
    stack.callback(connection.close)
    return connection, connection.channel()


@on("rabbitmq")
def test_rabbitmq_messages(bus, amqp):
    (connection, channel), got = amqp, []
    connection.call(channel.queue_declare, f"{bus.topic}:billing", passive=True)
    connection.call(channel.queue_declare, tap := f"tap-{bus.topic}", exclusive=True)
    connection.call(channel.queue_bind, tap, bus.topic)
    send_samples(bus)
    channel.basic_consume(
        tap, lambda _, __, p, body: got.append((p.message_id, p.headers, p.delivery_mode, body))
    )
    connection.wait_until(lambda: len(got) == 2)
    assert got == [
        ("A", {"é": "1", "onceward-partition-key": "O-1"}, 2, b'{"cents":1}'),
        ("B", None, 2, b""),
    ]
    channel.basic_publish(bus.topic, "", b"anonymous")
    odd = pika.BasicProperties(message_id="C", headers={"n": 1, "x-death": [{"a": b"\xff"}]})
    channel.basic_publish(bus.topic, "any", b"x", odd)
    connection.wait_until(lambda: len(got) == 4)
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
def test_a_quorum_queue_from_before_version_4(bus, monkeypatch, caplog):
    monkeypatch.setattr(AmqpConnection, "version", (3, 13))
    bus.join("old")
    monkeypatch.setattr(AmqpConnection, "version", (4, 1))
    bus.join("old")
    assert "delivery-limit" in caplog.text


@on("rabbitmq")
@pytest.mark.parametrize("version", [(3, 12), (3, 13), None])
def test_a_new_queue_is_quorum_from_3_13_and_an_old_one_keeps_its_type(bus, version, monkeypatch):
    def typed(kind):
        return {"options": {"queue_arguments": {"x-queue-type": kind}}}

    if version:
        monkeypatch.setattr(AmqpConnection, "version", version)
    with contextlib.closing(AmqpConnection(pika.URLParameters(bus.url))) as connection:
        usual, other = ("quorum", "classic")[:: 1 if connection.version >= (3, 13) else -1]
    bus.join("new")
    bus.join("new", **typed(usual))
    with pytest.raises(onceward.ConfigurationError, match="x-queue-type"):
        bus.join("new", **typed(other))
    bus.join("old", **typed(other))
    bus.send(0)
    bus.consumer(group="old").drain()
    assert bus.effects == ["0"]


@on("rabbitmq")
def test_no_classic_queue_is_made_unasked_on_what_may_be_an_old_cluster(bus, monkeypatch, caplog):
    monkeypatch.setattr(AmqpConnection, "version", (3, 12))
    monkeypatch.setattr(topology, "_is_local", lambda host: False)
    with pytest.raises(onceward.ConfigurationError, match="needs a type"):
        bus.join("new")
    bus.join("new", options={"queue_arguments": {"x-queue-type": "classic"}})
    bus.join("new")
    assert "has no type" in caplog.text


@on("rabbitmq")
@pytest.mark.parametrize("kind", ["topic", "direct", "headers", "amq.topic"])
def test_a_topic_may_be_an_exchange_of_another_type(bus, amqp, kind):
    bus.topic = kind if "." in kind else f"{bus.topic}-{kind}"
    if kind != bus.topic:
        amqp[0].ask("exchange_declare", bus.topic, kind, durable=True)
    bus.join(bus.group)
    bus.send("relayed")
    key = "" if kind == "direct" else "order.paid"
    amqp[0].call(amqp[1].confirm_delivery, (confirmed := []).append)
    amqp[1].basic_publish(bus.topic, key, b"", pika.BasicProperties(message_id="theirs"))
    amqp[0].wait_until(lambda: confirmed)
    bus.consumer().drain()
    assert bus.effects == ["relayed", "theirs"]


@on("rabbitmq")
def test_routing_and_binding_keys(bus, amqp):
    bus.topic += "-routed"
    amqp[0].ask("exchange_declare", bus.topic, "topic", durable=True)
    bus.join("all")
    bus.join(bus.group, **(paid := {"options": {"binding_keys": ["*.paid"]}}))
    for key in ("order.made", "order.paid"):
        with Producer(bus.url, options={"routing_key": key}) as producer:
            producer.send(bus.topic, 1, id=key)
    bus.consumer(**paid).drain()
    assert bus.effects == ["order.paid"]
    with pytest.raises(onceward.ConfigurationError, match="list of such texts"):
        bus.consumer(options={"binding_keys": "*.paid"})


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
            source.ack(held, confirm=False)
        with contextlib.closing(broker.source(subscription)) as source:
            assert (source.fetch(500, 0.1), source.is_drained()) == ([], True)


@on("rabbitmq")
def test_an_orderly_stop_does_not_cancel_before_it_gives_back(bus):
    wire = bus.breakable()
    bus.consumer().drain()
    cancel = (60).to_bytes(2) + (30).to_bytes(2)
    assert not any(cancel in request for request in wire.requests)


@on("rabbitmq")
@pytest.mark.parametrize("name", ["_terminate_stream", "_consumers"])
def test_a_pika_that_has_renamed_a_private_name_is_refused(bus, name, monkeypatch):
    def without_consumers(*args):
        del (channel := make_channel(*args))._consumers
        return channel

    make_channel = pika.SelectConnection.channel
    if name == "_consumers":
        monkeypatch.setattr(pika.SelectConnection, "channel", without_consumers)
    else:
        monkeypatch.delattr(pika.connection.Connection, name)
    with pytest.raises(onceward.ConfigurationError, match=f"has no .*{name}"):
        bus.consumer().run_once()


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
