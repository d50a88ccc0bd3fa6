"""A Processor's Kafka transactions."""

import contextlib
import itertools
import os
import signal
import time
from collections import Counter

import confluent_kafka
import pytest
from confluent_kafka import KafkaError

from onceward.messaging import Processor
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.kafka import transactions
from tests.support import processes
from tests.support.bus import faults, on
from tests.support.kafka import (
    END_TXN,
    HEARTBEAT,
    PRODUCE,
    TXN_OFFSET_COMMIT,
    records,
)
from tests.support.waiting import until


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

    return Processor(bus.url, bus.topic, handler, **bus.options(attempts=2)), runs, read


@on("kafka")
def test_a_processor_publishes_only_what_a_handler_that_returned_sent(bus, doubling, command):
    processor, runs, read = doubling
    bus.send("0", "bad", "1", key="k")
    processor.drain()
    assert read(4)[0] == ["0a", "0b", "1a", "1b"]
    command("dead-letters", "retry", "bad", "--store", bus.store)
    bus.start(processor)
    until(lambda: not bus.dead_letters)
    # The mock drops a transaction's offsets, so the topic may bring the message once more.
    assert ({"bada", "badb"} <= set(read(6)[0]), runs["bad"] in (3, 4)) == (True, True)


@on("kafka-mock")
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
    assert (len(made), min(runs["0"], 2), bodies[-2:], len(ids), bus.dead_letters) == (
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
    transactions._call_resuming(commit)
    errors += [KafkaError(KafkaError._FENCED, fatal=True)]
    with pytest.raises(confluent_kafka.KafkaException):
        transactions._call_resuming(commit)


@on("kafka")
@pytest.mark.timeout(600)
def test_on_a_real_broker_outputs_and_offsets_commit_together(bus, doubling):
    processor, runs, read = doubling
    bus.send(*(ids := [str(n) for n in range(300)]), key="k")
    for when in ("before", "aborted", "after", "before"):
        given = (bus.url, bus.topic, bus.options(batch=20), when)
        assert processes.exit_code(process_and_die, *given) == -signal.SIGKILL
    processor.drain()
    expected = [id_ + half for id_ in ids for half in "ab"]
    assert read(600)[0] == expected
    assert len(read(601, isolation="read_uncommitted")[0]) > 600
    runs.clear()
    processor.drain()
    assert not runs


def process_and_die(url, topic, settings, when):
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
    Processor(url, topic, handler, **settings).drain()


@on("kafka-mock")
def test_an_output_that_kafka_refuses_for_good_makes_its_input_a_dead_letter(bus, command):
    def handler(out, message):
        out.send(f"{bus.topic}-out", bytes(5000 if message.id == "k.1" else 1))

    bus.send("k.0", "k.1", "k.2")
    processor = Processor(bus.url + "?message.max.bytes=2000", bus.topic, handler, **bus.options())
    processor.drain()
    assert (faults(bus), bus.dead_letters[0].message_id) == (
        ["Kafka refuses an output of it"],
        "k.1",
    )
    command("dead-letters", "retry", "k.1", "--store", bus.store)
    bus.start(processor)
    until(lambda: [row.due_at for row in bus.dead_letters] == [None])


@on("kafka-mock")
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
        source.ack(deliveries, confirm=False)
    assert named == [member]


@on("kafka")
def test_one_pass_of_a_processor_commits_its_outputs(bus, doubling):
    processor, _, read = doubling
    bus.send("0")
    assert (processor.run_once(), read(2)[0]) == (True, ["0a", "0b"])


@on("kafka-mock")
@pytest.mark.thorough
def test_single_passes_find_an_output_that_kafka_refuses_for_good(bus):
    def handler(out, message):
        out.send(f"{bus.topic}-out", bytes(5000))

    bus.send("0")
    processor = Processor(bus.url + "?message.max.bytes=2000", bus.topic, handler, **bus.options())
    assert [processor.run_once() for _ in range(3)] == [True] * 3
    assert faults(bus) == ["Kafka refuses an output of it"]
