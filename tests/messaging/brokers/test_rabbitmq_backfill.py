"""A group that first starts on RabbitMQ after the relay has published."""

import contextlib
import threading

import pika
import pytest
import sqlalchemy as sa

from onceward import BrokerUnavailable
from onceward.messaging import Producer, Relay, send
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.rabbitmq import backfill
from onceward.messaging.brokers.rabbitmq.connection import AmqpConnection
from onceward.messaging.brokers.rabbitmq.publisher import RabbitPublisher
from onceward.messaging.outbox import relaying
from tests.support import stores
from tests.support.brokers import RabbitMq
from tests.support.bus import on
from tests.support.waiting import until

pytestmark = on("rabbitmq")


@pytest.fixture
def amqp(bus):
    with contextlib.closing(AmqpConnection(pika.URLParameters(bus.url))) as connection:
        yield connection


@pytest.fixture
def quick(monkeypatch):
    """Skip the new group's wait, where no relay runs while it starts."""
    monkeypatch.setattr(backfill, "_SETTLE_SECONDS", 0)


def watcher(bus, seen, group="late", **options):
    """A group with no inbox, which would show any duplicate."""
    settings = {"delivery": "at-least-once", "group": group} | options
    return bus.consumer(lambda message: seen.append(message.id), **settings)


def has_backfills(bus):
    return bus.count("readers WHERE backfills IS NOT NULL")


def test_it_gets_the_past_ahead_of_live_messages_and_alone(bus, new_store, quick):
    first, late, other_store = [], [], new_store("sqlite")
    bus.send("k.0", "k.1")
    watcher(bus, late, store=other_store).drain()
    bus.send("k.2")
    bus.send("k.3")
    watcher(bus, late, store=other_store).drain()
    bus.consumer(lambda message: first.append(message), delivery="at-least-once").drain()
    assert late == [message.id for message in first] == ["k.0", "k.1", "k.2", "k.3"]
    assert ([message.headers for message in first], has_backfills(bus)) == ([{}] * 4, 0)


def test_single_passes_send_a_backfill(bus, quick):
    late, relay = [], bus.relay()
    bus.send(*(ids := [f"k.{n}" for n in range(160)]))
    watcher(bus, late).drain()
    while relay.run_once():
        pass
    watcher(bus, late).drain()
    assert late == ids


def test_a_second_request_gives_the_group_its_time_anew(bus, amqp, quick):
    def ask_and_die():
        backfill.NewGroup(amqp, Subscription(bus.topic, "late", True, 30, 60)).ask_before_binding()
        bus.relay().run_once()

    bus.send(0)
    ask_and_die()
    with bus.engine.begin() as db:
        long_ago = "regexp_replace(backfills, '\"asked_at\": [0-9.]+', '\"asked_at\": 1')"
        db.execute(sa.text(f"UPDATE onceward_readers SET backfills = {long_ago}"))
    ask_and_die()
    assert has_backfills(bus)


def test_under_load_with_two_relays_it_gets_each_message_once_and_in_order(bus):
    ids, late, is_over = [f"k{n % 20}.{n}" for n in range(1500)], [], threading.Event()
    bus.send(*ids, publish=False)
    for _ in range(2):
        bus.start(bus.relay())
    until(lambda: bus.count("readers WHERE position >= 1500"))

    def keep_sending():
        while not is_over.wait(0.02) and len(ids) < 3000:
            bus.send(id_ := f"k0.{len(ids)}", publish=False)
            ids.append(id_)

    (sender := threading.Thread(target=keep_sending)).start()
    try:
        bus.start(watcher(bus, late))
        until(lambda: len(late) > 1500 and not has_backfills(bus))
    finally:
        is_over.set()
        sender.join()
    bus.send("k0.last", publish=False)
    until(lambda: "k0.last" in late)
    for key in range(20):
        ours = [id_ for id_ in [*ids, "k0.last"] if id_.startswith(f"k{key}.")]
        assert [id_ for id_ in late if id_.startswith(f"k{key}.")] == ours


def test_the_other_groups_go_on_during_a_backfill_whose_rows_are_kept(bus, quick, monkeypatch):
    late, publish = [], RabbitPublisher.relay

    def live_only(publisher, topic, messages, route):
        assert not route.only_for
        return publish(publisher, topic, messages, route)

    bus.send("k.0")
    watcher(bus, late).drain()
    with monkeypatch.context() as patch:
        patch.setattr(RabbitPublisher, "relay", live_only)
        stop = bus.start(bus.relay())
        until(lambda: has_backfills(bus))
        bus.send("k.1", publish=False)
        bus.start(bus.consumer())
        assert bus.until_effects(2) == ["k.0", "k.1"]
        stop()
        with contextlib.suppress(BrokerUnavailable):
            bus.relay(retention=0.001).run_once()  # which sweeps
        watcher(bus, late).drain()
        assert late == []
    bus.publish()
    watcher(bus, late).drain()
    assert late == ["k.0", "k.1"]


def test_it_gets_the_past_of_every_outbox(bus, new_store, quick, stack):
    late, engine = [], sa.create_engine(stores.with_driver(second := new_store("mysql")))
    stack.callback(engine.dispose)
    with engine.begin() as db:
        send(db, bus.topic, 1, id="second")
    bus.send("first")
    (other := Relay(second, bus.url, name="main")).drain()
    watcher(bus, late).drain()
    with Producer(bus.url) as producer:
        producer.send(bus.topic, 1, id="direct")
    bus.publish()
    other.drain()
    watcher(bus, late).drain()
    assert late == ["direct", "first", "second"]


def test_a_relay_that_started_while_it_joined_is_asked_too(bus, quick, monkeypatch):
    late, ask = [], backfill.NewGroup.ask_before_binding
    monkeypatch.setattr(backfill.NewGroup, "ask_before_binding", lambda g: ask(g) or bus.send(0))
    watcher(bus, late).drain()
    bus.publish()
    watcher(bus, late).drain()
    assert late == ["0"]


def test_a_deleted_queue_is_filled_again_only_as_far_as_an_inbox_remembers(bus, amqp, quick):
    late = []
    watcher(bus, late).drain()
    bus.send("old", "young", key="k")
    watcher(bus, late).drain()
    with bus.engine.begin() as db:
        db.execute(sa.text("UPDATE onceward_outbox SET created_at = '2001-01-01' WHERE id = 'old'"))
    for group in ("late", bus.group):
        amqp.ask("queue_delete", f"{bus.topic}:{group}")
    for _ in range(2):
        watcher(bus, late).drain()
        bus.consumer().drain()
        bus.relay(retention=1e9).drain()
    assert (late, bus.effects) == (["old", "young"], ["young"])


def test_a_backfill_does_not_end_before_the_queue_is_bound(bus, amqp, quick, monkeypatch, caplog):
    late = []
    bus.relay(topics=[bus.topic]).drain()
    with monkeypatch.context() as patch:  # it dies with its queue declared and not bound
        ask = AmqpConnection.ask
        patch.setattr(
            AmqpConnection, "ask", lambda c, m, *a, **k: ("bind" in m[:10]) or ask(c, m, *a, **k)
        )
        watcher(bus, late).drain()
    bus.start(bus.relay())
    until(lambda: "A backfill of" in caplog.text)
    bus.send("k.0", publish=False)
    until(lambda: bus.count("readers WHERE position > 0"))
    bus.start(watcher(bus, late))
    assert until(lambda: late) == ["k.0"]


def test_requests_that_lead_nowhere_hold_up_nothing(bus, amqp, monkeypatch):
    monkeypatch.setattr(relaying, "_MISSING_QUEUE_SECONDS", 0.2)
    bus.send(0)
    channel, request = amqp.channel(), '{"topic": "%s", "queue": "%s", "max_age": null}'
    amqp.call(channel.confirm_delivery, (confirmed := []).append)
    for body in (b"\xff", request % (bus.topic, "theirs"), request % (bus.topic, f"{bus.topic}:x")):
        channel.basic_publish(backfill.exchange_of(bus.topic), "", body)
    amqp.wait_until(lambda: confirmed and confirmed[-1].method.delivery_tag == 3)
    bus.send(1)
    bus.consumer().drain()
    assert (bus.effects, has_backfills(bus)) == (["0", "1"], 0)


def test_a_request_that_comes_during_a_lease_goes_ahead_of_its_rows(bus, quick, monkeypatch):
    late, lease = [], relaying.Outbox.lease
    bus.send("k.0")
    bus.send("k.1", publish=False)

    def lease_and_stall(*given):
        monkeypatch.setattr(relaying.Outbox, "lease", lease)
        watcher(bus, late).drain()
        return lease(*given)

    monkeypatch.setattr(backfill.Requests.are_waiting, "__defaults__", (0,))
    monkeypatch.setattr(relaying.Outbox, "lease", lease_and_stall)
    bus.publish()
    watcher(bus, late).drain()
    assert late == ["k.0", "k.1"]


class NarrowRabbitMq(RabbitMq):
    """Its user may make anything, but write and read only one topic and its group's queue."""

    def prepare(self):
        super().prepare()
        with open(self.folder / "rabbitmq.conf", "a") as settings:
            print("default_permissions.configure = .*", file=settings)
            for right in ("write", "read"):
                print(f"default_permissions.{right} = ^orders(:billing)?$", file=settings)


@pytest.mark.thorough
def test_a_user_with_narrow_rights_goes_on_without_backfills(bus, stack, caplog):
    bus.url, bus.topic = stack.enter_context(NarrowRabbitMq()).url, "orders"
    bus.join(bus.group)
    bus.send(0)
    bus.consumer().drain()
    assert (bus.effects, "get no earlier messages" in caplog.text) == (["0"], True)
