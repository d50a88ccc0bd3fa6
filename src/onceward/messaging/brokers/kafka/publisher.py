"""Publishing to Kafka with an idempotent producer."""

import functools
from collections.abc import Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from onceward.errors import MessageRefused
from onceward.messaging.brokers.base import TIMEOUT, Postponed, Publisher, PublishResult
from onceward.messaging.brokers.kafka.clients import Clients, produce
from onceward.messaging.message import Message

FOR_GOOD = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError.TOPIC_EXCEPTION,
)


class KafkaPublisher(Publisher):
    def __init__(self, broker: Clients) -> None:
        self._broker = broker
        self._troubles: list[Any] = []
        self._producer = broker.make(
            Producer, broker.settings.for_producer(), self._troubles.append
        )
        self._known: set[str] = set()

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]:
        if topic not in self._known and (obstacle := self._look_up(topic)):
            return [obstacle] * len(messages)
        errors: dict[int, Any] = {}

        # It only stores: during a fatal error, calls on the error itself would fail.
        def report(index: int, error: Any, _: object = None) -> None:
            errors[index] = error

        for index, message in enumerate(messages):
            try:
                produce(self._producer, message, on_delivery=functools.partial(report, index))
            except KafkaException as error:
                if error.args[0].code() == KafkaError._FATAL:
                    raise
                report(index, error.args[0])
        if self._producer.flush(TIMEOUT):
            raise self._broker.unavailable(self._cause(f"no answer within {TIMEOUT:.0f} s"))
        self._troubles.clear()
        if any(errors.values()):
            self._known.discard(topic)
        return [errors[index] and self._verdict(errors[index]) for index in range(len(messages))]

    def idle(self) -> None:
        self._producer.poll(0)
        del self._troubles[:-10]

    def close(self) -> None:
        self._producer.purge(blocking=False)
        self._producer.flush(0)

    def _look_up(self, topic: str) -> PublishResult:
        """A message for an unknown topic would wait 30 s for it, and hold up the others."""
        try:
            error = self._producer.list_topics(topic, timeout=TIMEOUT / 2).topics[topic].error
        except KafkaException as failure:
            return Postponed(str(self._broker.unavailable(self._cause(failure))))
        if error is None:
            self._known.add(topic)
            return None
        verdict = self._verdict(error)
        return verdict if isinstance(verdict, MessageRefused) else Postponed(str(verdict))

    def _cause(self, otherwise: Any) -> Any:
        self._producer.poll(0)
        telling = [e for e in self._troubles if e.code() != KafkaError._ALL_BROKERS_DOWN]
        self._troubles.clear()
        return telling[-1] if telling else otherwise

    def _verdict(self, error: Any) -> PublishResult:
        if error.code() in FOR_GOOD:
            return MessageRefused(f"Kafka refuses it: {self._broker.describe(error)}")
        return self._broker.unavailable(error)
