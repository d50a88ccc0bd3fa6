"""Read, process and write in Kafka transactions."""

import uuid
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from onceward.errors import ConfigurationError, InvalidMessage
from onceward.keys.identity import digest
from onceward.messaging.brokers import require
from onceward.messaging.brokers.base import Broker
from onceward.messaging.consumer import BaseConsumer, ConsumerOptions
from onceward.messaging.handlers import check_handler, is_async
from onceward.messaging.message import Message, compose
from onceward.runtime.functions import refuse_coroutine
from onceward.storage.registry import StoreLike


class Outputs:
    """What a handler sends. It is published only if the handler returns."""

    def __init__(self, group: str, cause: Message) -> None:
        self._cause = group, cause.topic, cause.id
        self.messages: list[Message] = []

    def send(
        self,
        topic: str,
        body: object,
        *,
        partition_key: object = None,
        id: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """The id follows from the input's, so a duplicate input makes outputs that inboxes know."""
        from onceward.messaging.brokers.kafka import check_topic

        derived = uuid.UUID(bytes=digest(*self._cause, len(self.messages)))
        message = compose(topic, body, partition_key, derived if id is None else id, headers)
        check_topic(topic, InvalidMessage)  # or it would abort each transaction that it is in
        self.messages.append(message)
        return message.id


class BaseProcessor(BaseConsumer):
    def __init__(
        self,
        broker: str,
        topic: str,
        handler: Callable[[Outputs, Message], object],
        *,
        group: str,
        store: "StoreLike | None" = None,
        **options: Unpack[ConsumerOptions],
    ) -> None:
        """What the handler sends to `out` commits together with its message's offset.

        The store counts attempts and keeps dead letters.
        """
        check_handler(handler, "out, message")

        def collect(message: Message) -> list[Message]:
            refuse_coroutine(handler, handler(out := Outputs(group, message), message))
            return out.messages

        async def collect_awaiting(message: Message) -> list[Message]:
            pending: Any = handler(out := Outputs(group, message), message)
            await pending
            return out.messages

        collector = collect_awaiting if is_async(handler) else collect
        super().__init__(
            broker, topic, collector, group=group, store=store, delivery="at-least-once", **options
        )
        self._group.has_outputs = True

    def _open(self, broker: "StoreLike", options: Mapping[str, Any] | None) -> Broker:
        if not (isinstance(broker, str) and broker.strip().startswith("kafka://")):
            raise ConfigurationError("a Processor needs Kafka: elsewhere, send in a Consumer's db")
        require("confluent-kafka")
        from onceward.messaging.brokers.kafka.transactions import TransactionalKafka

        return TransactionalKafka(broker.strip(), options or {})
