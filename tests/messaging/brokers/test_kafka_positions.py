"""Where a group goes on when Kafka has deleted records, forgotten offsets or remade a topic."""

import time

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions

from onceward.messaging import Processor
from onceward.messaging.brokers.kafka.positions import Proof
from onceward.messaging.brokers.kafka.topics import TopicIdentity
from onceward.messaging.tables import CHECKPOINTS
from tests.support import stores
from tests.support.bus import down, on
from tests.support.kafka import put, records, with_one_partition
from tests.support.waiting import PATIENCE, until

pytestmark = on("kafka")
PROTOCOLS = pytest.mark.parametrize(
    "protocol",
    [
        "group.protocol=classic",
        pytest.param("group.protocol=consumer", marks=pytest.mark.thorough),
        pytest.param(
            "partition.assignment.strategy=cooperative-sticky", marks=pytest.mark.thorough
        ),
    ],
)
KINDS = ["effectively-once", "at-least-once", "at-most-once", "processor"]


@pytest.fixture
def seen(bus):
    """The bodies that `reader`'s handlers were given, from a topic of one partition."""
    with_one_partition(bus)
    return []


def reader(bus, seen, kind="at-least-once", **options):
    """By default it has no inbox, so that any repeat shows."""

    def handler(*given):
        seen.append(given[-1].body.decode())

    if kind == "processor":
        return Processor(bus.url, bus.topic, handler, **bus.options(**options))
    return bus.consumer(handler, delivery=kind, **options)


def gaps(bus):
    return [row.error.partition("offsets ")[2].partition(" before")[0] for row in bus.dead_letters]


def committed_proof(bus):
    group = ConsumerGroupTopicPartitions(bus.group)
    (answer,) = bus.server.admin("list_consumer_group_offsets", [group])
    return Proof.parse(answer.topic_partitions[0].metadata)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough("at-least", "at-most", "processor")
def test_a_gap_is_one_dead_letter_that_no_retry_runs(bus, seen, kind, command):
    put(bus, *"01")
    reader(bus, seen, kind).drain()
    put(bus, *"23456")
    bus.server.delete_records(bus.topic, 5)
    reader(bus, seen, kind).drain()
    assert (seen, gaps(bus)) == ([*"0156"], ["2 to 4 of partition 0"])
    for options in ({}, {"message_id": lambda message: message.headers["ce_id"]}):
        command("dead-letters", "retry", "--all", "--store", bus.store)
        reader(bus, seen, kind, **options).drain()
        assert (seen, gaps(bus)) == ([*"0156"], ["2 to 4 of partition 0"])


@PROTOCOLS
def test_a_gap_opens_under_a_running_consumer(bus, seen, protocol):
    bus.url = f"{bus.server.wired_url}?{protocol}&reconnect.backoff.max.ms=200"
    put(bus, "0")
    bus.start(reader(bus, seen, lease=10))
    until(lambda: bus.server.offsets(bus.group, bus.topic) == {0: 1})
    with down(bus.server.wire):
        put(bus, *"123")
        bus.server.delete_records(bus.topic, 3)
    until(lambda: "3" in seen)
    assert (seen, gaps(bus)) == ([*"03"], ["1 to 2 of partition 0"])


def test_the_offset_stays_before_a_gap_until_its_dead_letter_is_stored(bus, seen, caplog):
    put(bus, *"012")
    bus.server.set_offset(bus.group, bus.topic, 0)
    bus.server.delete_records(bus.topic, 2)
    with down(bus.wire_to_store()):
        stop = bus.start(reader(bus, seen))
        until(lambda: "has a gap" in caplog.text)
        stop()
    assert bus.server.offsets(bus.group, bus.topic) == {0: 0}
    reader(bus, seen).drain()
    assert (seen, gaps(bus)) == (["2"], ["0 to 1 of partition 0"])


def test_a_new_groups_start_and_transaction_markers_are_no_gaps(bus, seen):
    put(bus, "deleted", "a")
    bus.server.delete_records(bus.topic, 1)
    put(bus, "aborted", transaction="abort")
    put(bus, "b", transaction="commit")
    until(lambda: reader(bus, seen).drain() or bus.server.offsets(bus.group, bus.topic) == {0: 6})
    bus.server.delete_records(bus.topic, 6)
    put(bus, "c")
    reader(bus, seen).drain()
    assert (seen, bus.dead_letters) == ([*"abc"], [])


def test_a_group_that_has_seen_only_an_empty_partition_notices_a_gap(bus, seen):
    reader(bus, seen).drain()
    put(bus, *"01")
    bus.server.delete_records(bus.topic, 1)
    reader(bus, seen).drain()
    assert (seen, gaps(bus)) == (["1"], ["0 to 0 of partition 0"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough("effectively", "at-most", "processor")
def test_forgotten_offsets_repeat_nothing_and_hide_no_gap(bus, seen, kind):
    for values, oldest in (("01", 0), ("2", 0), ("345", 5)):
        put(bus, *values)
        bus.server.delete_records(bus.topic, oldest)
        reader(bus, seen, kind).drain()
        bus.server.forget_offsets(bus.group)
        with bus.engine.begin() as db:
            db.exec_driver_sql("DELETE FROM onceward_inbox WHERE state <> 'dead'")
    assert (seen, gaps(bus)) == ([*"0125"], ["3 to 4 of partition 0"])


def test_a_running_consumer_saves_the_offsets_that_it_found(bus, seen):
    put(bus, *"01")
    bus.server.set_offset(bus.group, bus.topic, 2)
    bus.start(reader(bus, seen))
    until(lambda: bus.count("checkpoints WHERE position = 2"))
    put(bus, "2")
    until(lambda: bus.count("checkpoints WHERE position = 3"))


def test_a_group_with_no_offsets_waits_for_its_checkpoints(bus, seen, caplog):
    put(bus, "0")
    reader(bus, seen).drain()
    bus.server.forget_offsets(bus.group)
    put(bus, "1")
    with down(bus.wire_to_store()):
        bus.start(reader(bus, seen))
        until(lambda: "checkpoints cannot be read" in caplog.text)
    assert until(lambda: "1" in seen and seen) == [*"01"]


def test_an_operator_can_have_a_group_read_again(bus, seen, command):
    put(bus, *"01")
    reader(bus, seen).drain()
    bus.server.set_offset(bus.group, bus.topic, 1)
    reader(bus, seen).drain()
    bus.server.forget_offsets(bus.group)
    command("messages", "forget", bus.group, "--yes", "--store", bus.store)
    reader(bus, seen).drain()
    assert seen == [*"01", "1", *"01"]


@pytest.mark.parametrize(("kind", "again"), [("at-least-once", "01"), ("at-most-once", "")])
@pytest.mark.thorough("at-most")
def test_an_offset_past_the_end(bus, seen, kind, again, caplog):
    put(bus, *"01")
    bus.server.set_offset(bus.group, bus.topic, 9)
    reader(bus, seen, kind).drain()
    put(bus, "2")
    reader(bus, seen, kind).drain()
    assert (seen, "goes back from offset 9" in caplog.text) == ([*again, "2"], True)


def remake(bus):
    bus.server.delete(bus.topic)
    bus.server.create(bus.topic, 1)


def test_a_remade_topic_is_read_from_its_start(bus, seen):
    put(bus, *"aa")
    reader(bus, seen, "effectively-once").drain()
    old = committed_proof(bus)
    remake(bus)
    put(bus, *"aab")
    bus.server.set_offset(bus.group, bus.topic, 2, old)  # as a member does that has not noticed yet
    reader(bus, seen, "effectively-once").drain()
    assert (seen, bus.dead_letters) == ([*"aaaab"], [])


@pytest.mark.parametrize(("copy", "expected"), [("abc", "abc"), ("axc", "abaxc"), ("a", "aba")])
def test_on_another_cluster_only_a_copy_goes_on_from_the_checkpoint(bus, seen, copy, expected):
    put(bus, *"ab", timestamp=(stamp := int(time.time() * 1000)))
    reader(bus, seen).drain()
    proof = committed_proof(bus)._replace(topic=TopicIdentity("other", "its-id"))
    remake(bus)
    with bus.engine.begin() as db:
        db.execute(CHECKPOINTS.update().values(proof=str(proof)))
    put(bus, *copy, timestamp=stamp)
    reader(bus, seen).drain()
    assert seen == [*expected]


def test_an_offset_that_was_mirrored_from_another_cluster_holds(bus, seen):
    put(bus, *"ab")
    bus.server.set_offset(
        bus.group, bus.topic, 1, Proof(TopicIdentity("other", "its-id"), 700, "0" * 32)
    )
    reader(bus, seen).drain()
    assert seen == ["b"]


@PROTOCOLS
@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.thorough("2-")
def test_a_topic_is_remade_under_a_running_consumer(bus, seen, protocol, count):
    bus.url = f"{bus.server.wired_url}?{protocol}&reconnect.backoff.max.ms=200"
    put(bus, *"abc")
    bus.start(reader(bus, seen, "effectively-once", lease=10))
    until(lambda: bus.server.offsets(bus.group, bus.topic) == {0: 3})
    with down(bus.server.wire):  # so that it never sees the topic missing
        remake(bus)
        put(bus, *"01234"[:count])
    until(lambda: len(seen) >= 3 + count)
    assert (seen, bus.dead_letters) == ([*"abc", *"01234"[:count]], [])


@pytest.mark.thorough
def test_a_compacted_topic_has_no_gaps_and_keeps_its_checkpoint(bus):
    def compact(left):
        put(bus, "roll", key="roll")  # the segment that is being written is never compacted
        return [r.value() for r in records(bus, bus.topic, 1) if r.key() != b"roll"] == left

    def handler(db, message):
        if message.partition_key != "roll":
            stores.write(db, f"{message.partition_key}={message.body.decode()}")

    eager = {"segment_ms": 100, "min_cleanable_dirty_ratio": 0, "max_compaction_lag_ms": 100}
    with_one_partition(bus, cleanup_policy="compact", **eager)
    put(bus, "1", key="kept")
    put(bus, "1", key="a")
    bus.consumer(handler).drain()
    bus.server.forget_offsets(bus.group)
    with bus.engine.begin() as db:
        db.exec_driver_sql("DELETE FROM onceward_inbox")
    put(bus, "2", "3", key="a")
    put(bus, "1", None, key="b")
    until(lambda: compact([b"1", b"3", None]), patience=2 * PATIENCE)
    bus.consumer(handler).drain()
    assert (bus.effects, bus.dead_letters) == (["kept=1", "a=1", "a=3", "b="], [])
    bus.send("no key")
    assert [row.group_name for row in bus.dead_letters] == ["relay:main"]


@pytest.mark.thorough
def test_what_a_remade_topic_has_lost_already_is_a_gap(bus, seen):
    put(bus, "a")
    reader(bus, seen).drain()
    remake(bus)
    put(bus, *"012")
    bus.server.delete_records(bus.topic, 2)
    reader(bus, seen).drain()
    assert (seen, gaps(bus)) == (["a", "2"], ["0 to 1 of partition 0"])
