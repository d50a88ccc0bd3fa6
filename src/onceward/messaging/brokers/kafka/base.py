"""What Kafka's consumers and producers share: making a client, and the records' format."""

from collections.abc import Callable, Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from onceward.errors import ConfigurationError
from onceward.messaging.brokers.base import Broker
from onceward.messaging.brokers.kafka.settings import Settings
from onceward.messaging.message import OUR_HEADERS, Message, decode, raw

_ID = f"{OUR_HEADERS}id"


class KafkaBase(Broker):
    system = "kafka"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.settings = Settings(url, options)
        super().__init__(f"kafka://{','.join(self.settings.hosts)}", *self.settings.secrets)

    def make_client(
        self, kind: Any, settings: dict[str, Any], on_error: Callable[[Any], None]
    ) -> Any:
        """Make a Consumer or a Producer. It reconnects by itself, and tells only `on_error` why."""
        try:
            return kind({"error_cb": on_error} | settings)
        except (KafkaException, TypeError, ValueError) as error:
            cause = self.describe(error)
            raise ConfigurationError(f"librdkafka refuses the settings: {cause}") from None

    def describe(self, cause: Any) -> str:
        error = cause.args[0] if isinstance(cause, KafkaException) and cause.args else cause
        is_kafkas = isinstance(error, KafkaError)
        return super().describe(f"{error.name()}: {error.str()}" if is_kafkas else cause)


def produce(producer: Any, message: Message, **more: Any) -> None:
    headers = [(_ID, message.id), *message.headers.items()]
    encoded = [(name, value.encode()) for name, value in headers]
    producer.produce(
        message.topic, message.body, raw(message.partition_key), headers=encoded, **more
    )


def message_of(record: Any) -> tuple[Message, str | None]:
    fault = None
    try:
        headers = {name: value or b"" for name, value in record.headers() or ()}
    except (UnicodeError, SystemError):
        headers, fault = {}, "a header's name is not UTF-8"
    id_, body = headers.pop(_ID, None), record.value() or b""
    message, other = decode(record.topic(), id_, body, record.key(), headers)
    return message, fault or other
