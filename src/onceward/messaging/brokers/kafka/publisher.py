"""Publishing to Kafka with an idempotent producer."""

import functools
from collections.abc import Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from onceward.errors import MessageRefused
from onceward.messaging.brokers.base import TIMEOUT, Postponed, Publisher, PublishResult
from onceward.messaging.brokers.kafka.base import KafkaBase, produce
from onceward.messaging.brokers.kafka.topics import Topics
from onceward.messaging.message import Message

PERMANENT_ERRORS = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError.TOPIC_EXCEPTION,
)


class KafkaPublisher(Publisher):
    def __init__(self, broker: KafkaBase) -> None:
        self._broker = broker
        self._client_errors: list[Any] = []
        self._producer = broker.make_client(
            Producer, broker.settings.for_producer(), self._client_errors.append
        )
        self._topics = Topics(
            broker, self._producer, broker.settings.creates_topics(by_default=True)
        )

    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]:
        if failure := self._look_up(topic):
            return [failure] * len(messages)
        errors: dict[int, Any] = {}

        # This only stores the error. During a fatal one, calls on the error itself would fail.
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
        self._client_errors.clear()
        if any(errors.values()):
            self._topics.forget(topic)
        return [errors[index] and self._result(errors[index]) for index in range(len(messages))]

    def idle(self) -> None:
        self._producer.poll(0)
        self._topics.idle()
        del self._client_errors[:-10]

    def close(self) -> None:
        self._topics.close()
        self._producer.purge(blocking=False)
        self._producer.flush(0)

    def _look_up(self, topic: str) -> PublishResult:
        """Check that a topic exists. A message for an unknown one would hold up others for 30 s."""
        try:
            error = self._topics.ensure(topic)
        except KafkaException as failure:
            return Postponed(str(self._broker.unavailable(self._cause(failure))))
        if error is None:
            return None
        result = self._result(error)
        return result if isinstance(result, MessageRefused) else Postponed(str(result))

    def _cause(self, otherwise: Any) -> Any:
        """Return the client's last specific error, which says more than a time-out does."""
        self._producer.poll(0)
        specific = [e for e in self._client_errors if e.code() != KafkaError._ALL_BROKERS_DOWN]
        self._client_errors.clear()
        return specific[-1] if specific else otherwise

    def _result(self, error: Any) -> PublishResult:
        if error.code() in PERMANENT_ERRORS:
            return MessageRefused(f"Kafka refuses it: {self._broker.describe(error)}")
        return self._broker.unavailable(error)
