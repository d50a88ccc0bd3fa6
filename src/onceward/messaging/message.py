"""A message, and the limits within which every broker carries it unchanged."""

import contextlib
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic

import msgspec
from typing_extensions import TypeVar

from onceward import telemetry
from onceward.errors import InvalidKey, InvalidMessage, OncewardError, UnreadableMessage
from onceward.keys.identity import digest, key_bytes, text_or_bytes
from onceward.messaging.bodies import TOMBSTONE, encode

# With its framing, this fits a Kafka broker's default of 1,048,588.
MAX_MESSAGE_BYTES = 1_000_000
# A batch that is read or published takes no further message at this size.
BATCH_BYTES = 4 << 20
# AMQP puts the id in a short string, and the key and all headers in one frame of 128 KiB.
_MAX_ID_BYTES = _MAX_HEADER_NAME_BYTES = 255
_MAX_HEADER_COUNT, _MAX_HEADER_BYTES = 500, 64_000
_MAX_NAME_BYTES = 249  # the limit of a Kafka topic's name
OUR_HEADERS = "onceward-"
_TOMBSTONE, _ORIGIN, _PLACE = (f"{OUR_HEADERS}{name}" for name in ("tombstone", "origin", "place"))
_ROUTING_HEADERS = ("CC", "BCC")  # RabbitMQ routes a message by these


T = TypeVar("T", default=Any)


class Message(msgspec.Struct, Generic[T], frozen=True):
    """A message as a handler gets it. In `Message[Paid]`, its `value` is a `Paid`."""

    topic: str
    id: str
    body: bytes
    partition_key: str | bytes | None = None
    """The key as text, or as bytes if it is not UTF-8."""
    headers: dict[str, str] = {}
    partition: int | None = None
    """On Kafka, the partition that it was read from."""
    offset: int | None = None
    """On Kafka, its offset in that partition."""
    origin: int | None = None
    """If a `Processor` derived its id, the fingerprint of the input that it came from."""
    attempt: int = 1
    """Which attempt of the handler this is."""
    decoded: Any = msgspec.UNSET
    # A duplicate may differ in these, and is still the same argument to a guarded function.
    _onceward_uncompared: ClassVar = ("partition", "offset", "origin", "attempt", "decoded")

    @property
    def value(self) -> T:
        """The body as the type that the handler's annotation names, or else `json()`."""
        value: T = self.json() if self.decoded is msgspec.UNSET else self.decoded
        return value

    @property
    def is_tombstone(self) -> bool:
        """Whether its body is Kafka's null value, `TOMBSTONE`."""
        return self.body is TOMBSTONE

    def json(self) -> Any:
        """Decode the body. If it is not JSON, raise `UnreadableMessage`, which is not retried."""
        if self.is_tombstone:
            raise UnreadableMessage("it is a tombstone, with no body: check `is_tombstone` first")
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise UnreadableMessage(f"the body is not JSON: {error}") from None

    def __repr__(self) -> str:
        return f"Message(topic={self.topic!r}, id={self.id!r}, {len(self.body)} bytes)"


def compose(
    topic: str, body: object, partition_key: object, id_: object, headers: Mapping[str, str] | None
) -> Message:
    """Make a message of `send`'s arguments, or raise `InvalidMessage`."""
    message = _checked(topic, body, partition_key, id_, headers)
    return (
        _traced(message, current.trace_headers()) if (current := telemetry.current()) else message
    )


def broken_limit(message: Message) -> str | None:
    """Return the limit that a message breaks, if any, apart from the size of its body."""
    try:
        _checked(message.topic, b"", message.partition_key, message.id, message.headers)
    except InvalidMessage as error:
        return str(error)
    return None


def _checked(
    topic: str, body: object, partition_key: object, id_: object, headers: Mapping[str, str] | None
) -> Message:
    check_name("topic", topic, InvalidMessage)
    try:
        is_empty = partition_key is None or partition_key in ("", b"")
        key = raw(partition_key) if is_empty else key_bytes(partition_key, "partition_key")  # type: ignore[arg-type]
        name = str(uuid.uuid4()) if id_ is None else key_bytes(id_, "id").decode()
        header_bytes = _checked_header_bytes(headers)
        if isinstance(partition_key, str):
            partition_key.encode()
    except InvalidKey as error:
        raise InvalidMessage(str(error)) from None
    except UnicodeError:
        raise InvalidMessage("id, partition_key and headers must be valid Unicode") from None
    if len(name.encode()) > _MAX_ID_BYTES or "\0" in name:
        raise InvalidMessage(f"id must be at most {_MAX_ID_BYTES} bytes long, and have no NUL")
    data = encode(body)
    if (size := len(data) + len(key or b"") + header_bytes) > MAX_MESSAGE_BYTES:
        raise InvalidMessage(
            f"the body, key and headers are {size:,} bytes, over the limit of "
            f"{MAX_MESSAGE_BYTES:,}: store the content elsewhere, and send its address"
        )
    return Message(topic, name, data, partition_key_from(key), dict(headers or {}))


def _traced(message: Message, context: dict[str, str]) -> Message:
    """Add the trace's context, unless the sender gave one or it would break a limit."""
    if context and context.keys().isdisjoint(map(str.lower, message.headers)):
        with contextlib.suppress(InvalidMessage):
            headers = context | message.headers
            return _checked(message.topic, message.body, message.partition_key, message.id, headers)
    return message


def check_name(what: str, name: object, error: type[OncewardError]) -> None:
    if not (isinstance(name, str) and name and name.isprintable() and name == name.strip()):
        raise error(f"a {what} is printable text with no space at either end, not {name!r:.80}")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise error(f"a {what}'s name can be at most {_MAX_NAME_BYTES} bytes long")


def _checked_header_bytes(headers: Mapping[str, str] | None) -> int:
    if headers is None:
        return 0
    if not isinstance(headers, Mapping) or len(headers) > _MAX_HEADER_COUNT:
        raise InvalidMessage(f"headers must be a mapping, of at most {_MAX_HEADER_COUNT}")
    size = 0
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise InvalidMessage(f"the header {name!r:.80} must have text as its name and value")
        if not (0 < len(name.encode()) <= _MAX_HEADER_NAME_BYTES and name.isprintable()):
            raise InvalidMessage(
                f"a header's name is 1 to {_MAX_HEADER_NAME_BYTES} printable bytes"
            )
        if name.startswith(OUR_HEADERS) or name in _ROUTING_HEADERS:
            raise InvalidMessage(f"the header {name} is reserved: give it another name")
        size += len(name.encode()) + len(value.encode())
    if size > _MAX_HEADER_BYTES:
        raise InvalidMessage(f"the headers are over the limit of {_MAX_HEADER_BYTES:,} bytes")
    return size


def count_that_fit(sizes: Sequence[int], room: int = BATCH_BYTES) -> tuple[int, int]:
    """Return how many bodies of these sizes a batch takes, and the room that it then has left."""
    for count, size in enumerate(sizes):
        if room <= 0:
            return count, room
        room -= size
    return len(sizes), room


def raw(key: str | bytes | None) -> bytes | None:
    """Return a partition key as the bytes that are stored and sent."""
    return key.encode() if isinstance(key, str) else key


def partition_key_from(key: bytes | None) -> str | bytes | None:
    return None if key is None else text_or_bytes(key)


def fingerprint(message: Message) -> int:
    """Return the number by which an inbox tells a duplicate from another message of the same id.

    A processor's output may differ from run to run, so it is known by its input.
    """
    if message.origin is not None:
        return message.origin
    return int.from_bytes(digest(None if message.is_tombstone else message.body)[:8], signed=True)


def wire_headers(message: Message) -> dict[str, str]:
    """Return a message's headers, and ours for the fields that have no other place."""
    ours = {_TOMBSTONE: "1"} if message.is_tombstone else {}
    if message.origin is not None:
        ours[_ORIGIN] = str(message.origin)
    if message.offset is not None:
        ours[_PLACE] = f"{message.partition}:{message.offset}"
    return message.headers | ours


def headers_as_json(message: Message) -> str | None:
    headers = wire_headers(message)
    return json.dumps(headers, separators=(",", ":")) if headers else None


def header_text(value: object) -> str:
    """Return a header's name or value as text. Brokers and other producers add other types."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)


def decode(
    topic: str,
    id_: str | bytes | None,
    body: bytes,
    key: bytes | None,
    headers: Mapping[Any, object] | str | bytes | None,
) -> tuple[Message, str | None]:
    """Return a message that keeps all of a broker's fields, and why it is unreadable if it is."""
    fault, fields = None, headers or {}
    if isinstance(fields, (str, bytes)):
        try:
            fields = msgspec.json.decode(fields, type=dict[str, Any] | None) or {}
        except (ValueError, msgspec.DecodeError, RecursionError):
            fault, fields = "its headers are not a JSON object", {f"{OUR_HEADERS}headers": headers}
    texts = {header_text(name): header_text(value) for name, value in fields.items()}
    if isinstance(id_, bytes) and isinstance(id_ := partition_key_from(id_), bytes):
        fault, id_ = "its id is not UTF-8", header_text(id_)
    if not texts:
        return Message(topic, id_ or "", body, partition_key_from(key), texts), fault
    body = TOMBSTONE if texts.pop(_TOMBSTONE, None) and not body else body
    (origin,) = _numbers(texts.pop(_ORIGIN, ""), 1)
    partition, offset = _numbers(texts.pop(_PLACE, ""), 2)
    message = Message(
        topic, id_ or "", body, partition_key_from(key), texts, partition, offset, origin
    )
    return message, fault


def _numbers(text: str, count: int) -> list[int | None]:
    """Read `count` 64-bit numbers with colons between them. Anything else gives None for each."""
    if not text:
        return [None] * count
    parts = text.split(":")
    fit = (re.fullmatch(r"-?[0-9]{1,19}", part) and abs(int(part)) < 2**63 for part in parts)
    return [*map(int, parts)] if len(parts) == count and all(fit) else [None] * count
