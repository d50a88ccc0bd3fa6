"""What Kafka's consumers and producers share: making a client, and the records' format."""

from collections.abc import Callable, Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from msgspec.structs import replace

from onceward.errors import ConfigurationError
from onceward.keys.identity import digest
from onceward.messaging.bodies import TOMBSTONE
from onceward.messaging.brokers.base import Broker
from onceward.messaging.brokers.kafka.settings import Settings
from onceward.messaging.message import OUR_HEADERS, Message, decode, raw, wire_headers

_ID = f"{OUR_HEADERS}id"


class KafkaBase(Broker):
    system = "kafka"
    derives_ids = True
    """Whether a record with no id gets one from its place in the log."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.settings = Settings(url, options)
        super().__init__(f"kafka://{','.join(self.settings.hosts)}", *self.settings.secrets)

    def make_client(
        self, kind: Any, settings: dict[str, Any], on_error: Callable[[Any], None]
    ) -> Any:
        """Make a client. It reconnects by itself, and tells only `on_error` why."""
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
    value: bytes | None = message.body
    if message.is_tombstone:  # which needs no header here
        message, value = replace(message, body=b""), None
    headers = [(_ID, message.id), *wire_headers(message).items()]
    encoded = [(name, text.encode()) for name, text in headers]
    producer.produce(message.topic, value, raw(message.partition_key), headers=encoded, **more)


def message_of(record: Any, *, derives_id: bool = True) -> tuple[Message, str | None]:
    """Return a record's message, and why it is unreadable if it is."""
    fault, topic, key, value = None, record.topic(), record.key(), record.value()
    partition, offset = record.partition(), record.offset()
    try:
        headers = {name: text or b"" for name, text in record.headers() or ()}
    except (UnicodeError, SystemError):
        headers, fault = {}, "a header's name is not UTF-8"
    if not (id_ := headers.pop(_ID, None)) and derives_id:
        # A topic that is made anew has the same offsets again, but not with the same records.
        id_ = f"{partition}:{offset}:{digest(topic, record.timestamp()[1], key, value).hex()}"
    message, other = decode(topic, id_, TOMBSTONE if value is None else value, key, headers)
    return replace(message, partition=partition, offset=offset), fault or other
