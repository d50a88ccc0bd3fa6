"""Messaging's classes for blocking code."""

from collections.abc import Mapping
from typing import Self

from onceward.messaging.consumer import BaseConsumer
from onceward.messaging.message import compose
from onceward.messaging.processor import BaseProcessor
from onceward.messaging.producer import BaseProducer
from onceward.messaging.relay import BaseRelay
from onceward.runtime.flow import run
from onceward.runtime.service import BlockingService


class Consumer(BaseConsumer, BlockingService):
    """Runs a handler on each message of a topic, as one member of a group."""


class Processor(BaseProcessor, BlockingService):
    """Reads a Kafka topic and writes to others, in Kafka transactions."""


class Relay(BaseRelay, BlockingService):
    """Publishes what `send` has committed."""


class Producer(BaseProducer):
    """Publishes straight to a broker. Threads may share one."""

    def send(
        self,
        topic: str,
        body: object,
        *,
        partition_key: object = None,
        id: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Publish a message, and return its id."""
        return run(self._send(compose(topic, body, partition_key, id, headers)))

    def close(self) -> None:
        """Publish what is waiting, and disconnect."""
        run(self._publisher.get().close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
