"""`send`, the relay, and how long rows are kept."""

import dataclasses
import datetime
import decimal
import json
import math
import uuid

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

import onceward
from onceward.errors import BrokerUnavailable, MessageRefused
from onceward.messaging import Consumer, Message, Relay, admin, dead_letters, send
from onceward.messaging.brokers.base import Publisher
from onceward.messaging.consuming.fetcher import DeliveryBuffer
from onceward.messaging.dispatch import Dispatcher
from onceward.messaging.message import MAX_MESSAGE_BYTES, compose
from onceward.messaging.outbox import wakeups
from tests.support import stores
from tests.support.bus import by_key, down, on, record
from tests.support.stores import only
from tests.support.waiting import until

LONG_AGO = "'2001-01-01 00:00:00'"


def change(bus, statement, **values):
    with bus.engine.begin() as db:
        db.execute(sa.text(statement), values)


def arrivals(bus, **options):
    seen = []
    bus.consumer(
        lambda message: seen.append(message.id), delivery="at-least-once", **options
    ).drain()
    return seen


def test_a_message_goes_out_only_if_its_transaction_commits_even_on_first_use(engine):
    for id_, end in (("undone", Session.rollback), ("kept", Session.commit)):
        with Session(engine) as db:
            send(db, "t", None, id=id_)
            end(db)
    Consumer(engine, "t", record, group="g").drain()
    assert stores.entries(engine) == ["kept"]


@only("postgresql", "sqlite")
def test_send_needs_a_transaction(engine):
    with engine.connect() as db, pytest.raises(onceward.TransactionMisuse, match="AUTOCOMMIT"):
        send(db.execution_options(isolation_level="AUTOCOMMIT"), "t", 1)


@only("postgresql")
def test_what_no_broker_would_carry_unchanged_is_refused_at_send(engine):
    loop = []
    loop.append(loop)
    with engine.begin() as db:
        for cause, wrong in [
            ("over the limit of 1,000,000", {"body": bytes(MAX_MESSAGE_BYTES + 1)}),
            (
                "over the limit of 1,000,000",
                {"body": bytes(MAX_MESSAGE_BYTES), "partition_key": "k"},
            ),
            ("cannot be JSON", {"body": {"cents": math.nan}}),
            ("cannot be JSON", {"body": object()}),
            ("cannot be JSON", {"body": loop}),
            ("topic", {"topic": ""}),
            ("topic", {"topic": "orders "}),
            ("topic", {"topic": "é" * 125}),
            ("id is ''", {"id": ""}),
            ("255 bytes", {"id": "é" * 128}),
            ("NUL", {"id": "a\0"}),
            ("Unicode", {"partition_key": "\ud800"}),
            ("partition_key is a float", {"partition_key": 1.0}),
            ("8192", {"partition_key": "k" * 8193}),
            ("text as its name and value", {"headers": {"n": 1}}),
            ("reserved", {"headers": {"onceward-id": "x"}}),
            ("reserved", {"headers": {"CC": "x"}}),
            ("printable", {"headers": {"a\0b": "x"}}),
            ("64,000", {"headers": {"n": "x" * 64_000}}),
        ]:
            with pytest.raises(onceward.InvalidMessage, match=cause):
                send(db, **{"topic": "t", "body": 1} | wrong)
        stores.write(db, "still usable")
    assert stores.entries(engine) == ["still usable"]


def test_usual_types_are_sent_as_json():
    class Line(pydantic.BaseModel):
        cents: decimal.Decimal

    order = dataclasses.make_dataclass("Order", ["id", "day"])(
        uuid.UUID(int=1), datetime.date(2026, 1, 2)
    )
    message = compose("t", [order, Line(cents="1.10")], 42, order.id, None)
    assert json.loads(message.body) == [
        {"id": str(order.id), "day": "2026-01-02"},
        {"cents": "1.10"},
    ]
    assert (message.partition_key, message.id) == ("42", str(order.id))


@on("redis", "rabbitmq", "kafka")
@pytest.mark.thorough("kafka")
def test_relays_at_once_send_each_row_once_and_in_order(bus):
    stops = [bus.start(bus.relay()) for _ in range(3)]
    ids = [f"{n % 9}.{n}" for n in range(600)]
    for start in range(0, 600, 50):
        bus.send(*ids[start : start + 50], publish=False)
    until(lambda: [row["backlog"] for row in bus.ask(admin.backlogs)] == [0])
    for stop in stops:
        stop()
    assert by_key(arrivals(bus)) == by_key(ids)


@pytest.mark.parametrize("kind", ["mysql", "sqlite"])
@on("redis")
def test_a_relay_from_each_store_and_to_another(bus, kind, new_store):
    engine = sa.create_engine(stores.with_driver(far := new_store(kind)))
    with engine.begin() as db:
        ids = [send(db, bus.topic, n, partition_key="k") for n in range(600)]
        send(db, "unwanted", 1)
    Relay(far, bus.store, topics=[bus.topic]).drain()
    engine.dispose()
    bus.publish()
    assert (arrivals(bus), bus.count("outbox")) == (ids, 600)


@on("redis", "rabbitmq")
def test_a_row_whose_confirmation_is_lost_is_sent_again(bus):
    wire = bus.breakable()
    bus.send("warm")
    wire.lose_reply_to(b"doubtful")
    bus.send("doubtful")
    assert arrivals(bus) == ["warm", "doubtful", "doubtful"]


@on("rabbitmq", "kafka")
def test_a_message_that_is_refused_for_good_blocks_nothing(bus, command):
    bus.send("a.0", "huge.0", "b.0", "huge.1", "a.1", publish=False)
    change(
        bus, "UPDATE onceward_outbox SET body = :body WHERE id = 'huge.0'", body=bytes(2_000_000)
    )
    bus.publish()
    bus.consumer().drain()
    assert by_key(bus.effects) == by_key(["a.0", "a.1", "b.0", "huge.1"])
    assert [(x.group_name, x.message_id, len(x.body)) for x in bus.dead_letters] == [
        ("relay:main", "huge.0", 2_000_000)
    ]
    change(bus, "UPDATE onceward_dead_letters SET body = 'small'; DELETE FROM onceward_outbox")
    command("dead-letters", "retry", "--group", "relay:main", "--store", bus.store)
    bus.publish()
    assert (arrivals(bus), bus.dead_letters) == (["huge.0"], [])


@on("rabbitmq", "kafka-mock", "redis")
@pytest.mark.thorough("kafka")
def test_a_topic_that_cannot_take_messages_yet_holds_up_no_other(bus, caplog):
    early = f"a{bus.topic}"
    if bus.kind == "kafka":
        bus.server.call("topic_set_error", early, 3)
    if bus.kind == "redis":
        bus.server.client.set(early, "no stream")
    with bus.engine.begin() as db:
        ids = [send(db, early, n, partition_key="k") for n in range(300)]
    bus.start(bus.relay())
    bus.start(bus.consumer())
    bus.send("other", publish=False)
    assert bus.until_effects(1) == ["other"]
    until(lambda: f"The topic {early}" in caplog.text)
    assert bus.ask(admin.backlogs)[0]["backlog"] == 300
    if bus.kind == "kafka":
        bus.server.call("topic_set_error", early, 0)
    if bus.kind == "redis":
        bus.server.client.delete(early)
    bus.start(Consumer(bus.url, early, record, **bus.options(group=early)))
    assert (bus.until_effects(301)[1:], bus.dead_letters) == (ids, [])


class Picky(Publisher):
    """No real broker fails one message of a batch on demand."""

    def __init__(self, results):
        self.results, self.taken = results, []

    def publisher(self):
        return self

    def publish(self, topic, messages):
        if refusals := [
            v for m in messages if isinstance(v := self.results.get(m.id), MessageRefused)
        ]:
            return refusals[:1] * len(messages)
        self.taken += [message.id for message in messages if message.id not in self.results]
        return [self.results.get(message.id) for message in messages]


def test_a_keys_next_message_waits_for_the_confirmation_of_its_last():
    messages = [Message("t", id_, b"", id_[0]) for id_ in ("a0", "a1", "b0", "b1")]
    broker = Picky({"a0": BrokerUnavailable()})
    results = Dispatcher(broker).send(messages)
    assert (broker.taken, [v is None for v in results]) == (["b0"], [False, False, True, False])
    broker = Picky({"a0": MessageRefused()})
    results = Dispatcher(broker).send(messages)
    assert (broker.taken, [v is None for v in results]) == (
        ["b0", "a1", "b1"],
        [False, True, True, True],
    )


@on("redis")
@pytest.mark.parametrize("was_tried", [True, False])
def test_the_outbox_never_resends_what_an_inbox_may_have_forgotten(bus, was_tried, caplog):
    wire = bus.breakable()
    bus.send("warm")
    if was_tried:
        wire.lose_reply_to(b"doubtful", then="down")
    with down(*[] if was_tried else [wire]):
        bus.send("doubtful", publish=False)
        stop = bus.start(bus.relay())
        until(lambda: "is waiting" in caplog.text)
        stop()
    wire.come_up()
    change(bus, f"UPDATE onceward_readers SET offered_at = {LONG_AGO}")
    bus.send("later")
    assert arrivals(bus) == ["warm", "doubtful", "later"]
    assert [row.message_id for row in bus.dead_letters] == ["doubtful"] * was_tried


@on("redis")
def test_a_relay_under_a_new_name_resends_only_what_is_within_retention(bus):
    change(bus, "INSERT INTO onceward_readers VALUES ('x', 'group', 'idle', :t, 0, 1)", t=bus.topic)
    bus.send("old", "young", key="k")
    bus.send("old and unsent", key="k", publish=False)
    change(bus, f"UPDATE onceward_outbox SET created_at = {LONG_AGO} WHERE id LIKE 'old%'")
    Relay(bus.store, bus.url).drain()
    assert arrivals(bus) == ["old", "young", "young", "old and unsent"]


@on(*stores.SQL)
def test_a_row_is_kept_for_retention_and_until_every_reader_has_finished(bus, new_store, command):
    def fail_on_1(db, message):
        if message.id == "1":
            slow.stop()
            raise ValueError

    relay = Relay(bus.store, new_store("redis"), name="far")
    relay.drain()  # before the topic exists
    bus.consumer().drain()
    (slow := bus.consumer(fail_on_1, group="slow")).drain()
    bus.send(0, 1, 2, key="k")
    change(bus, f"UPDATE onceward_outbox SET created_at = {LONG_AGO} WHERE id <> '2'")
    counts = []
    for step in (bus.consumer().drain, slow.run, relay.drain, bus.consumer(group="slow").drain):
        step()
        bus.consumer().drain()
        counts.append(bus.count("outbox"))
    assert counts == [3, 3, 2, 1]


@on("postgresql")
def test_a_commit_wakes_readers_and_polling_finds_the_rest(bus, monkeypatch):
    listeners = "FROM pg_stat_activity WHERE datname = current_database()"
    monkeypatch.setattr(wakeups, "_POLL_SECONDS_WHILE_LISTENING", 600)
    bus.send("first")
    bus.start(bus.consumer())
    until(lambda: bus.effects and not bus.count("pending"))
    bus.send("notified")
    bus.until_effects(2)
    monkeypatch.undo()
    change(bus, f"SELECT pg_terminate_backend(pid) {listeners} AND pid <> pg_backend_pid()")
    with bus.engine.begin() as db:
        send(db, bus.topic, 1, id="polled", notify=False)
    assert bus.until_effects(3) == ["first", "notified", "polled"]


@on("mysql")
def test_an_empty_list_of_ids_selects_nothing(bus):
    bus.send(*range(20))
    bus.consumer(lambda db, message: 1 / 0, attempts=1, group="ours").drain()
    change(bus, f"UPDATE onceward_dead_letters SET due_at = {LONG_AGO}")
    bus.send("waiting")
    assert not any(
        (
            bus.ask(dead_letters.find_due, []),
            bus.ask(dead_letters.take, [], 1),
        )
    )
    assert len(bus.ask(admin.find_dead_letters, ["1"], None, None, None)) == 1


@on("postgresql")
def test_a_new_group_reads_a_topic_that_was_swept_empty(bus):
    bus.send(*range(100))
    bus.consumer().drain()
    change(bus, "DELETE FROM onceward_outbox")
    bus.send("new")
    assert arrivals(bus, group="newcomer") == ["new"]


@on("redis")
def test_a_new_relay_does_not_guess_between_two_that_are_far_apart(bus, own_redis):
    (behind := Relay(bus.store, (far := own_redis()).url, name="behind")).drain()
    bus.send("old")
    change(bus, f"UPDATE onceward_outbox SET created_at = {LONG_AGO}")
    with pytest.raises(onceward.ConfigurationError, match="the relay behind has not sent"):
        Relay(bus.store, far.url).drain()
    with pytest.raises(onceward.ConfigurationError, match="give a name"):
        Relay(bus.store, far.client)
    behind.drain()
    assert far.client.xlen(bus.topic) == 1


@on("redis", "sqlite")
def test_large_bodies_are_read_a_few_at_a_time(bus, monkeypatch):
    counts, deliver = [], DeliveryBuffer.deliver
    monkeypatch.setattr(
        DeliveryBuffer, "deliver", lambda h, some: counts.append(len(some)) or deliver(h, some)
    )
    bus.send(*range(24), body=bytes(900_000))
    assert (len(arrivals(bus)), max(counts) <= 16) == (24, True)


@on("rabbitmq")
def test_a_foreign_row_that_no_broker_can_frame_is_a_dead_letter(bus):
    bus.send("k.0", "k.1", "k.2", publish=False)
    change(bus, "UPDATE onceward_outbox SET id = :id WHERE id = 'k.1'", id="é" * 200)
    bus.publish()
    assert (arrivals(bus), ["255 bytes" in x.error for x in bus.dead_letters]) == (
        ["k.0", "k.2"],
        [True],
    )


@on("sqlite")
def test_sqlite_rows_with_numbers_for_bytes(bus):
    seen = []
    bus.send(0)
    change(bus, "UPDATE onceward_outbox SET partition_key = 42, body = 7")
    bus.consumer(lambda db, message: seen.append((message.partition_key, message.body))).drain()
    assert seen == [("42", b"7")]


@on("postgresql", "mysql")
@pytest.mark.thorough("mysql")
def test_a_pending_row_that_was_deleted_by_hand_is_passed_over(bus):
    bus.send("k.0", "k.1", "k.2")
    (stuck := bus.consumer(lambda db, message: stuck.stop() or 1 / 0)).run()
    change(bus, "DELETE FROM onceward_outbox WHERE id = 'k.0'")
    bus.consumer().drain()
    assert (bus.effects, bus.count("pending")) == (["k.1", "k.2"], 0)
