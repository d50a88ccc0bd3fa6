"""Kafka as a broker."""

import re

from onceward.errors import ConfigurationError, OncewardError
from onceward.messaging.brokers.base import Publisher, Source, Subscription
from onceward.messaging.brokers.kafka.base import KafkaBase
from onceward.messaging.brokers.kafka.publisher import KafkaPublisher
from onceward.messaging.brokers.kafka.source import KafkaSource

_TOPIC = re.compile(r"[a-zA-Z0-9._-]+")  # librdkafka would take ^ for a pattern


class Kafka(KafkaBase):
    def source(self, subscription: Subscription) -> Source:
        return KafkaSource(self, subscription)

    def publisher(self) -> Publisher:
        return KafkaPublisher(self)

    def check(self, subscription: Subscription) -> None:
        check_topic(subscription.topic, ConfigurationError)


def check_topic(topic: str, error: type[OncewardError]) -> None:
    if not _TOPIC.fullmatch(topic):
        raise error("a Kafka topic has only letters, digits, '.', '_' and '-'")
