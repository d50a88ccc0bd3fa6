"""A Processor's Kafka transactions."""

import contextlib
import itertools
import os
import signal
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import confluent_kafka
import pytest
from confluent_kafka import KafkaError

from onceward.keys.identity import digest
from onceward.messaging import Consumer, Message, Processor
from onceward.messaging.brokers.base import Subscription
from onceward.messaging.brokers.kafka import transactions
from onceward.messaging.consuming import fetcher
from tests.support import processes
from tests.support.bus import faults, on, record
from tests.support.kafka import (
    END_TXN,
    HEARTBEAT,
    PRODUCE,
    TXN_OFFSET_COMMIT,
    read_with_java,
    records,
    with_one_partition,
    write_with_java,
)
from tests.support.waiting import PATIENCE, until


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
        return [each.value().decode() for each in found], {r.headers()[0][1] for r in found}

    return (
        Processor(
            bus.url, bus.topic, handler, **bus.options(attempts=2, after_dead_letter="continue")
        ),
        runs,
        read,
    )


@on("kafka")
def test_a_processor_publishes_only_what_a_handler_that_returned_sent(bus, doubling, command):
    processor, runs, read = doubling
    bus.send("0", "bad", "1", key="k")
    processor.drain()
    assert read(4)[0] == ["0a", "0b", "1a", "1b"]
    command("dead-letters", "retry", "bad", "--store", bus.store)
    bus.start(processor)
    until(lambda: not bus.dead_letters)
    assert (read(6)[0][4:], runs["bad"]) == (["bada", "badb"], 3)


@on("kafka")
@pytest.mark.parametrize(
    "why", ["a pause", pytest.param("a dead letter", marks=pytest.mark.thorough)]
)
def test_a_message_that_has_to_wait_pauses_only_its_partition(bus, why, command, monkeypatch):
    monkeypatch.setattr(fetcher, "_MAX_BUFFERED_MESSAGES", 300)
    bus.topic += "-in"
    bus.server.create(bus.topic, 2)
    bus.server.create(outputs := f"{bus.topic}-out", 1)
    is_mended, partitions = False, {}

    def handler(out, message: Message[None]):
        partitions[message.partition_key] = message.partition
        out.send(outputs, message.id.encode())
        assert is_mended or message.id != "a.0"

    def sent(count):
        return [each.value().decode() for each in records(bus, outputs, count)]

    options = {"attempts": 2, "delay": 3600} if why == "a pause" else {"attempts": 1}
    processor = Processor(bus.url, bus.topic, handler, **bus.options(batch=50, **options))
    bus.send(*(held := [f"a.{n}" for n in range(1000)]))
    stop = bus.start(processor)
    until(lambda: bus.count("inbox WHERE runs = 1"))
    bus.send(*(others := [f"d.{n}" for n in range(400)]))
    assert (sent(400), partitions["a"] != partitions["d"]) == (others, True)
    stop()
    is_mended = True
    processor.drain()  # which neither forgets the pause nor waits for it
    assert (bus.count("parked"), bus.count("inbox WHERE runs = 1")) == (0, 1)
    bus.make_due()
    if why == "a dead letter":
        command("dead-letters", "retry", "a.0", "--store", bus.store)
    processor.drain()
    assert sent(1400)[400:] == held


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


@on("kafka")
def test_a_call_that_never_returns_ends_only_its_producer(bus, doubling, monkeypatch, stack):
    class Hanging(confluent_kafka.Producer):
        def send_offsets_to_transaction(self, *given):
            if next(calls) == 0:
                self.flush(PATIENCE)
                released.wait()
            else:
                super().send_offsets_to_transaction(*given)

    (processor, runs, read), calls, released = doubling, itertools.count(), threading.Event()
    stack.callback(released.set)
    monkeypatch.setattr(transactions, "Producer", Hanging)
    monkeypatch.setattr(transactions, "TIMEOUT", 1)
    bus.send("0")
    bus.start(processor)
    assert (read(2)[0], runs["0"] > 1) == (["0a", "0b"], True)


def test_a_call_with_a_retriable_error_is_resumed():
    def commit(timeout):
        if errors:
            raise confluent_kafka.KafkaException(errors.pop())

    errors = [KafkaError(KafkaError._TIMED_OUT, retriable=True)] * 2
    transactions._call_resuming(commit)
    errors += [KafkaError(KafkaError._FENCED, fatal=True)]
    with pytest.raises(confluent_kafka.KafkaException):
        transactions._call_resuming(commit)


INPUTS = [str(n) for n in range(60)]
OUTPUTS = [value + half for value in INPUTS for half in "ab"]


def double(out, message):
    for half in (b"a", b"b"):
        out.send(f"{message.topic}-out", message.body + half)


def process_with_a_signal(url, topic, settings, number, step, news):
    """Signal this process at one step of its second transaction, and report what happens next."""

    def reach(reached):
        if (reached, len(begun)) == (step, 2):
            os.kill(os.getpid(), number)
            time.sleep(1)  # for librdkafka to hear that it has lost its partitions

    class Signalling(confluent_kafka.Producer):
        def begin_transaction(self):
            super().begin_transaction()
            begun.append(True)
            reach("begun")

        def send_offsets_to_transaction(self, *given):
            self.flush(PATIENCE)
            reach("outputs sent")
            super().send_offsets_to_transaction(*given)
            reach("offsets sent")

        def commit_transaction(self, timeout):
            if (step, len(begun)) == ("aborted", 2):
                error = KafkaError(KafkaError._FAIL, txn_requires_abort=True)
                raise confluent_kafka.KafkaException(error)
            super().commit_transaction(timeout)
            reach("committed")

        def abort_transaction(self, timeout):
            super().abort_transaction(timeout)
            reach("aborted")

    def slowly(out, message):
        time.sleep(0.01)  # so that there are many transactions
        double(out, message)

    def transact(*given, usual=transactions._Source._transact):
        is_committed = False
        try:
            return (is_committed := usual(*given))
        finally:
            if len(begun) == 2:
                news.send(is_committed)

    begun, transactions.Producer, transactions._Source._transact = [], Signalling, transact
    Processor(url, topic, slowly, **settings | {"batch": 1}).run()


@pytest.fixture
def inputs(bus):
    """A topic of records with no ids from Kafka's Java producer. It gives the outputs' topic."""
    with_one_partition(bus)
    bus.server.create(f"{bus.topic}-out", 1)
    write_with_java(bus, bus.topic, [("k", value) for value in INPUTS])
    return f"{bus.topic}-out"


@on("kafka")
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
@pytest.mark.thorough("consumer")
def test_outputs_and_offsets_commit_together_through_kills(bus, inputs, protocol):
    bus.url += f"?group.protocol={protocol}&transaction.timeout.ms=3000"
    settings, (_, news) = bus.options(lease=bus.short_lease), processes.CONTEXT.Pipe()
    for step in ("outputs sent", "offsets sent", "aborted", "committed"):
        given = bus.url, bus.topic, settings, signal.SIGKILL, step, news
        assert processes.exit_code(process_with_a_signal, *given) == -signal.SIGKILL
        done = 2 * bus.server.offsets(bus.group, bus.topic).get(0, 0)
        assert [each.value().decode() for each in records(bus, inputs, done)] == OUTPUTS[:done]
    stop = bus.start(Processor(bus.url, bus.topic, double, **settings))
    until(lambda: bus.server.offsets(bus.group, bus.topic) == {0: len(INPUTS)})
    stop()
    assert len(records(bus, inputs, len(OUTPUTS), "read_uncommitted")) >= len(OUTPUTS) + 6
    assert (read_with_java(bus, inputs, len(OUTPUTS)), bus.dead_letters) == (OUTPUTS, [])


@on("kafka")
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
@pytest.mark.parametrize("step", ["begun", "outputs sent", "offsets sent", "committed"])
@pytest.mark.thorough("consumer", "begun", "offsets", "committed")
def test_a_zombie_is_fenced(bus, inputs, step, protocol):
    # Once its offsets are sent, only its time-out can end it. Before, only the group may.
    timeout = 3000 if step == "offsets sent" else 100_000
    bus.url += f"?group.protocol={protocol}&transaction.timeout.ms={timeout}"
    settings, (heard, news) = bus.options(lease=bus.short_lease), processes.CONTEXT.Pipe()
    given = bus.url, bus.topic, settings, signal.SIGSTOP, step, news
    with processes.child(process_with_a_signal, *given) as zombie:
        until(lambda: "State:\tT" in Path(f"/proc/{zombie.pid}/status").read_text())
        bus.start(Processor(bus.url, bus.topic, double, **settings))
        until(lambda: bus.server.offsets(bus.group, bus.topic) == {0: len(INPUTS)})
        os.kill(zombie.pid, signal.SIGCONT)
        assert heard.poll(PATIENCE)
        assert heard.recv() is (step == "committed")
        assert read_with_java(bus, inputs, len(OUTPUTS)) == OUTPUTS
        assert (bus.server.offsets(bus.group, bus.topic), zombie.is_alive()) == ({0: 60}, True)


@on("kafka")
@pytest.mark.parametrize("options", [{}, {"message_id": lambda message: message.id}])
def test_an_inbox_drops_the_outputs_of_a_duplicate_input_even_if_they_differ(bus, options):
    def stamp(out, message):
        out.send(outputs, next(runs))

    runs, outputs = itertools.count(), f"{bus.topic}-out"
    bus.send("same", body=1)
    bus.send("same", body=2 if options else 1)
    Processor(bus.url, bus.topic, stamp, **bus.options(**options)).drain()
    Consumer(bus.url, outputs, record, **bus.options(group=outputs)).drain()
    derived = uuid.UUID(bytes=digest(bus.group, bus.topic, "same", 0))
    assert (next(runs), bus.effects, bus.dead_letters) == (2, [str(derived)], [])


@on("kafka")
@pytest.mark.parametrize("refuser", ["client", "broker"])
@pytest.mark.thorough("client")
def test_an_output_that_kafka_refuses_for_good_makes_its_input_a_dead_letter(bus, command, refuser):
    def handler(out, message):
        out.send(f"{bus.topic}-out", bytes(5000 if message.id == "k.1" else 1))

    bus.send("k.0", "k.1", "k.2")
    bus.server.create(f"{bus.topic}-out", 1, max_message_bytes=2000)
    bus.url += "?message.max.bytes=2000" if refuser == "client" else ""
    processor = Processor(bus.url, bus.topic, handler, **bus.options(after_dead_letter="continue"))
    processor.drain()
    assert len(records(bus, f"{bus.topic}-out", 2)) == 2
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
        named.clear()  # the offsets of empty partitions may have been committed already
        source.ack(deliveries, confirm=False)
    assert {*named} == {member}


@on("kafka")
def test_one_pass_of_a_processor_commits_its_outputs(bus, doubling):
    processor, _, read = doubling
    bus.send("0")
    assert (processor.run_once(), read(2)[0]) == (True, ["0a", "0b"])


@on("kafka")
@pytest.mark.thorough
def test_single_passes_find_an_output_that_kafka_refuses_for_good(bus):
    def handler(out, message):
        out.send(f"{bus.topic}-out", bytes(5000))

    bus.send("0")
    processor = Processor(bus.url + "?message.max.bytes=2000", bus.topic, handler, **bus.options())
    assert [processor.run_once() for _ in range(3)] == [True] * 3
    assert faults(bus) == ["Kafka refuses an output of it"]


@on("kafka")
@pytest.mark.thorough
def test_commits_in_between_do_not_clear_a_suspect_and_a_close_frees_the_producer(bus):
    def send(location, size):
        return source._transact([(location, Message(out, location, bytes(size)))], [])

    bus.server.create(out := f"{bus.topic}-out", 1, max_message_bytes=2000)
    broker = transactions.TransactionalKafka(bus.url, {})
    with contextlib.closing(
        broker.source(Subscription(bus.topic, bus.group, True, 30, 100))
    ) as source:
        for _ in range(3):
            assert not send("bad", 5000)
            until(lambda: send("good", 1))
    assert ([*broker.refused], broker.suspects) == (["bad"], {})
    assert confluent_kafka.Producer not in map(type, vars(source).values())
