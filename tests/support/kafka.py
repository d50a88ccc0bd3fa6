"""What the tests of Kafka share."""

import contextlib

import confluent_kafka
import pytest

from tests.support.brokers import REAL_KAFKA
from tests.support.waiting import PATIENCE

ON_THE_MOCK = pytest.mark.skipif(bool(REAL_KAFKA), reason="it has the mock inject errors")
ON_A_REAL_ONE = pytest.mark.skipif(not REAL_KAFKA, reason="set $ONCEWARD_TEST_KAFKA")
# The numbers of these requests in Kafka's protocol.
PRODUCE, HEARTBEAT, TXN_OFFSET_COMMIT, END_TXN = 0, 12, 28, 26


def records(bus, topic, count, isolation="read_committed"):
    """Read `count` records of a topic with a plain client, and any that follow at once."""
    settings = {
        "bootstrap.servers": bus.server.address,
        "group.id": "tap",
        "isolation.level": isolation,
    }
    with contextlib.closing(confluent_kafka.Consumer(settings)) as reader:
        numbers = reader.list_topics(topic, PATIENCE).topics[topic].partitions
        reader.assign([confluent_kafka.TopicPartition(topic, number, 0) for number in numbers])
        return reader.consume(count, PATIENCE) + reader.consume(100, 0.2)
