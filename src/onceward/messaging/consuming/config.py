"""A consumer's checked settings, and the pending message that it makes of each delivery."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from onceward.errors import InvalidKey
from onceward.keys.identity import digest, key_bytes, readable
from onceward.keys.records import new_token
from onceward.messaging.brokers.base import Delivery, Guarantee
from onceward.messaging.dead_letters import DeadLetter
from onceward.messaging.message import Message, fingerprint
from onceward.messaging.observed import GroupTelemetry
from onceward.runtime.backoff import Schedule

_REUSED = (
    "its id is that of an earlier message with another body; give each message an id of its own. "
    "A retry runs it"
)


@dataclass(eq=False, slots=True)
class PendingMessage:
    """A message that a worker has received and not yet finished."""

    delivery: Delivery
    message: Message
    """The message as the handler gets it, which may have another id than the broker gave it."""
    inbox_id: bytes
    """The id of this message's inbox row, and of its dead letter if it becomes one."""
    order_key: str | bytes | None
    """Messages with the same key run in order. None means that this one waits for no other."""
    fault: BaseException | str | None
    """Why the handler cannot be given this message, if it cannot."""
    dead_letter_id: bytes | None
    """The dead letter that this retries, if it came from the store instead of the broker."""
    fingerprint: int | None = None
    """What a duplicate of it has too, or None if any message of its id is a duplicate."""
    not_before: float = 0.0
    must_run_alone: bool = False
    """Whether it may have made a batch fail."""
    # How often each kind of failure that uses up no attempt has happened to it.
    outages: int = 0
    lost_connections: int = 0
    conflicts: int = 0

    def lend(self) -> Message:
        """Return a copy of the message for one run of the handler."""
        return _copy(self.message)

    def __str__(self) -> str:
        return f"the message {readable(self.message.id.encode()[:255])!r} on {self.message.topic}"


@dataclass(kw_only=True)
class ConsumerConfig:
    group: str
    topic: str
    guarantee: Guarantee
    handler: Callable[..., Any]
    ordered: bool
    attempts: int
    backoff: Schedule
    batch: int
    lease: float
    retention: float
    message_id: Callable[[Message], object] | None
    telemetry: GroupTelemetry
    has_outputs: bool = False
    """Whether the handler returns messages, which are published with the acknowledgement."""
    group_id: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.group_id = digest("inbox", self.group, self.topic)

    @property
    def is_atomic(self) -> bool:
        """Whether handlers run in the inbox's transaction."""
        return self.guarantee is Guarantee.EFFECTIVELY_ONCE

    def identify(self, delivery: Delivery, dead_letter_id: bytes | None = None) -> PendingMessage:
        """Find a delivery's id and inbox row. A message that has no usable id gets a fault."""
        message = delivery.message
        fault: BaseException | str | None = delivery.fault
        if self.message_id and not fault:
            try:
                message = replace(message, id=_id_as_text(self.message_id(_copy(message))))
            except Exception as error:
                fault = error
        elif self.has_outputs and not message.id:
            location = delivery.location or (dead_letter_id or b"").hex()
            message = replace(message, id=f"{self.topic}:{location}")
        if fault is None and not message.id:
            fault = "it has no id: have its producer set one, or give the consumer message_id="
        # With `message_id`, the user has said what makes two messages the same.
        body = None if self.message_id else fingerprint(message)
        if fault is None and dead_letter_id and dead_letter_id == self._id_of_reuse(message, body):
            inbox_id = dead_letter_id
        elif fault is None:
            inbox_id = digest(self.group_id, message.id)
        else:
            location = delivery.location or new_token()
            inbox_id = dead_letter_id or digest(self.group_id, location, message.body)
        order_key = message.partition_key if self.ordered and not dead_letter_id else None
        return PendingMessage(delivery, message, inbox_id, order_key, fault, dead_letter_id, body)

    def set_apart(self, pending: PendingMessage) -> None:
        """Give a message that reuses an id an inbox row of its own, and the fault that says so."""
        pending.inbox_id = self._id_of_reuse(pending.message, pending.fingerprint)
        pending.fault, pending.order_key = _REUSED, None

    def _id_of_reuse(self, message: Message, body: int | None) -> bytes:
        return digest(self.group_id, "reused", message.id, body)

    def dead_letter_of(
        self, pending: PendingMessage, error: BaseException | str, attempts: int
    ) -> DeadLetter:
        original, id_ = pending.delivery.message, pending.message.id
        return DeadLetter(
            pending.inbox_id, self.group_id, self.group, original, id_, error, attempts
        )


def _copy(message: Message) -> Message:
    # What a user's code does to the headers must reach neither a retry nor a dead letter.
    return replace(message, headers=message.headers.copy())


def _id_as_text(id_: object) -> str:
    try:
        return key_bytes(id_, "what message_id returned").decode()
    except UnicodeError:
        raise InvalidKey("what message_id returned is not UTF-8") from None
