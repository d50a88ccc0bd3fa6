"""Three Kafka brokers, of which one dies."""

import contextlib
import time

import pytest
from confluent_kafka.admin import NewTopic

from onceward.messaging import Consumer, Processor, Producer
from tests.conftest import started
from tests.support import kafka, stores
from tests.support.bus import Bus, by_key, down
from tests.support.waiting import PATIENCE, until

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def cluster():
    with contextlib.ExitStack() as stack:
        yield started(stack, kafka.KafkaCluster())


@pytest.fixture
def bus(cluster, new_store, stack):
    return Bus("kafka", lambda _: cluster, new_store, stack)


@contextlib.contextmanager
def killed(bus, number):
    def is_whole():
        partitions = bus.server.describe(bus.topic)
        return partitions and all(len(each.isrs) == len(each.replicas) for each in partitions)

    node = bus.server.nodes[number - 1]
    node.stop()
    try:
        yield
    finally:
        node.start()
        until(is_whole, patience=4 * PATIENCE)


def copies(bus, topic):
    replicas = {len(each.replicas) for each in until(lambda: bus.server.describe(topic))}
    return replicas, bus.server.setting(topic, "min.insync.replicas")


def test_no_topic_that_we_cause_has_a_single_copy(bus):
    relayed, produced, output, read = (f"{bus.topic}-{n}" for n in range(4))
    bus.topic = relayed
    bus.send("0")
    with Producer(bus.url) as producer:
        producer.send(produced, 1)
    Processor(bus.url, relayed, lambda out, _: out.send(output, 1), **bus.options()).drain()
    url = f"{bus.url}?allow.auto.create.topics=true"
    Consumer(url, read, lambda db, message: None, **bus.options()).drain()
    assert [copies(bus, topic) for topic in (relayed, produced, output, read)] == [({3}, "2")] * 4


def test_a_topic_that_is_made_while_a_broker_is_down_has_three_copies(bus):
    with killed(bus, 3), Producer(bus.url, attempts=None, deadline=2 * PATIENCE) as producer:
        until(lambda: {len(each.isrs) for each in bus.server.describe(bus.topic) or ()} == {2})
        producer.send(new := f"{bus.topic}-new", 1)
    assert copies(bus, new) == ({3}, "2")


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_each_leader_is_killed_under_load(bus, protocol):
    """From the outbox through a processor to a consumer, with two members in each group."""

    def forward(out, message):
        out.send(outputs, message.id, partition_key=message.partition_key)

    def load(until_effects):
        """Go on sending until this many more messages have come all the way."""
        goal, deadline = len(bus.effects) + until_effects, time.monotonic() + 4 * PATIENCE
        while len(bus.effects) < goal:
            assert time.monotonic() < deadline
            ids.extend(new := [f"{n % 20}.{n}" for n in range(len(ids), len(ids) + 10)])
            bus.send(*new, publish=False)
            time.sleep(0.1)

    ids, outputs = [], f"{bus.topic}-out"
    bus.server.create(outputs)
    bus.url += f"?group.protocol={protocol}"
    bus.lease = 10
    bus.start(bus.relay())
    for _ in range(2):
        bus.start(Processor(bus.url, bus.topic, forward, **bus.options()))
        settings = bus.options(group=outputs)
        bus.start(Consumer(bus.url, outputs, lambda db, m: stores.write(db, m.json()), **settings))
    load(100)
    # So the leaders of the partitions, of the groups, of the transactions and of the quorum die.
    for number in (1, 2, 3):
        with killed(bus, number):
            load(len(ids) - len(bus.effects) + 200)
    until(lambda: len(bus.effects) >= len(ids), patience=4 * PATIENCE)
    assert (by_key(bus.effects), bus.dead_letters) == (by_key(ids), [])
    # The relay may publish a message twice, and the processor has one output for each record.
    inputs = kafka.records(bus, bus.topic, len(ids))
    assert len(kafka.records(bus, outputs, len(inputs))) == len(inputs)


def test_after_an_unclean_election_a_group_goes_back_to_where_the_logs_part(bus):
    bus.topic += "-unclean"
    unclean = {"unclean.leader.election.enable": "true"}
    new = NewTopic(bus.topic, 1, replica_assignment=[[1, 2]], config=unclean)
    bus.server.admin("create_topics", [new])
    nodes, second = bus.server.nodes, bus.server.nodes[1]
    bus.url = "kafka://" + ",".join(f"127.0.0.1:{node.wire.port}" for node in nodes)
    seen, wires = [], [node.wire for node in nodes]
    kafka.put(bus, *"ab")
    reader = bus.consumer(
        lambda m: seen.append(m.body.decode()), delivery="at-least-once", lease=90
    )
    bus.start(reader)
    second.stop()
    kafka.put(bus, *"cd")
    until(lambda: len(seen) == 4)
    with down(*wires), killed(bus, 1):
        second.start()
        until(lambda: [each.leader for each in bus.server.describe(bus.topic) or ()] == [2])
        kafka.put(bus, *"xyz")
    until(lambda: "z" in seen, patience=2 * PATIENCE)
    assert seen == [*"abcdxyz"]
