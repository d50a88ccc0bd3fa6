"""The processor, which reads, handles and writes messages in Kafka transactions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from onceward.errors import ConfigurationError, InvalidMessage
from onceward.keys.identity import digest
from onceward.messaging.brokers import require
from onceward.messaging.brokers.base import Broker
from onceward.messaging.consumer import (
    DEFAULT_BACKOFF,
    DEFAULT_BATCH,
    DEFAULT_DELAY,
    DEFAULT_LEASE,
    AfterDeadLetter,
    BaseConsumer,
    Function,
)
from onceward.messaging.handlers import Handler, handler_of
from onceward.messaging.message import Message, compose, fingerprint
from onceward.messaging.outbox.readers import DEFAULT_RETENTION
from onceward.runtime.backoff import Backoff
from onceward.runtime.durations import Duration
from onceward.runtime.functions import refuse_coroutine
from onceward.storage.registry import StoreLike


class Outputs:
    """What a handler sends. It is published only if the handler returns."""

    def __init__(self, group: str, input_: Message, origin: int | None = None) -> None:
        self._input = group, input_.topic, input_.id
        self._origin = fingerprint(input_) if origin is None else origin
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
        """Add an output, and return its id.

        The default id is derived from the input's, so inboxes recognise the outputs of a duplicate.
        """
        from onceward.messaging.brokers.kafka import check_topic

        name = _as_uuid(digest(*self._input, len(self.messages))) if id is None else id
        message = compose(topic, body, partition_key, name, headers)
        check_topic(topic, InvalidMessage)  # or it would abort each transaction that it is in
        self.messages.append(replace(message, origin=self._origin) if id is None else message)
        return message.id


def _as_uuid(data: bytes) -> str:
    """Return what `str(UUID(bytes=data))` does, in a fraction of its time."""
    text = data.hex()
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


class BaseProcessor(BaseConsumer):
    _has_outputs = True

    def __init__(
        self,
        broker: str,
        topic: str | Mapping[str, Function],
        handler: Callable[[Outputs, Message], object] | None = None,
        *,
        group: str,
        store: "StoreLike | None" = None,
        ordered: bool = True,
        concurrency: int = 1,
        attempts: int | None = None,
        backoff: Backoff = DEFAULT_BACKOFF,
        delay: Duration = DEFAULT_DELAY,
        max_delay: Duration | None = None,
        on_dead_letter: Function | None = None,
        after_dead_letter: AfterDeadLetter = "hold",
        lease: Duration = DEFAULT_LEASE,
        message_id: Callable[[Message], object] | None = None,
        retention: Duration = DEFAULT_RETENTION,
        batch: int = DEFAULT_BATCH,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Check the options, which mean what they do for a `Consumer`.

        Args:
            broker: A kafka:// URL.
            handler: A function of `(out, message)`. What it sends to `out` commits together with
                the message's offset.
            store: The SQL database that counts attempts and keeps dead letters.
        """
        # With `message_id`, inputs of one id are duplicates whatever their bodies.
        self._outputs_of = functools.partial(
            Outputs, group, origin=None if message_id is None else 0
        )
        super().__init__(
            broker,
            topic,
            handler,
            group=group,
            store=store,
            delivery="at-least-once",
            ordered=ordered,
            concurrency=concurrency,
            attempts=attempts,
            backoff=backoff,
            delay=delay,
            max_delay=max_delay,
            on_dead_letter=on_dead_letter,
            after_dead_letter=after_dead_letter,
            lease=lease,
            message_id=message_id,
            retention=retention,
            batch=batch,
            options=options,
        )

    def _handler_of(self, function: Function, parameters: str) -> Handler:
        handler = handler_of(function, "out, message")
        if handler.takes_batch:
            raise ConfigurationError("a Processor's handler takes one message, not a list")

        def collect(message: Message) -> list[Message]:
            refuse_coroutine(function, function(out := self._outputs_of(message), message))
            return out.messages

        async def collect_awaiting(message: Message) -> list[Message]:
            await handler.function(out := self._outputs_of(message), message)
            return out.messages

        return dataclasses.replace(
            handler, function=collect_awaiting if handler.is_async else collect
        )

    def _open_broker(self, broker: "StoreLike", options: Mapping[str, Any] | None) -> Broker:
        if not (isinstance(broker, str) and broker.strip().startswith("kafka://")):
            raise ConfigurationError("a Processor needs Kafka: elsewhere, send in a Consumer's db")
        require("confluent-kafka")
        from onceward.messaging.brokers.kafka.transactions import TransactionalKafka

        return TransactionalKafka(broker.strip(), options or {})
