"""A consumer's checked settings for one topic, and the pending message that it makes of each."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from onceward.errors import InvalidKey, UnreadableMessage
from onceward.keys.identity import digest, key_bytes, readable
from onceward.keys.records import new_token
from onceward.messaging import gaps
from onceward.messaging.brokers.base import Delivery, Guarantee
from onceward.messaging.handlers import Handler
from onceward.messaging.message import Message, fingerprint, raw
from onceward.messaging.observed import GroupTelemetry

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
    fault: BaseException | str | None
    """Why the handler cannot be given this message, if it cannot."""
    fingerprint: int | None
    """What a duplicate of it has too, or None if any message of its id is a duplicate."""
    order_key: object = None
    """Messages with the same key run in order. None means that this one waits for no other."""
    hold_id: bytes | None = None
    """The hold of its key, which may not exist. None means that it can hold no key."""
    value: object = UNSET
    """Its decoded body, until a handler has had that."""

    # These tell where it came from, if that is the store and not the broker.
    is_parked: bool = False
    dead_letter_id: bytes | None = None
    was_handled: bool = False
    """Whether `on_dead_letter` has committed for its dead letter."""
    waiting_since: float | None = None

    not_before: float = 0.0
    is_blocked: bool = False
    """Whether it waits in memory behind a dead letter."""
    batch_limit: int = sys.maxsize
    """The most messages that a batch with this one may have, after larger ones have failed."""
    must_commit_alone: bool = False
    """Whether it met an error that may have been its neighbour's."""
    # How often each kind of failure that uses up no attempt has happened to it.
    outages: int = 0
    lost_connections: int = 0
    conflicts: int = 0
    hook_outages: int = 0

    @property
    def is_from_broker(self) -> bool:
        return not (self.is_parked or self.dead_letter_id)

    def __str__(self) -> str:
        return f"the message {readable(self.message.id.encode()[:255])!r} on {self.message.topic}"


@dataclass(kw_only=True)
class ConsumerConfig:
    group: str
    topic: str
    guarantee: Guarantee
    handler: Handler
    ordered: bool
    concurrency: int
    attempts: int
    pause_after: Callable[[int], float]
    """Gives the pause after so many attempts."""
    may_pause_topic: bool
    """Whether failures of many keys in a row count as an outage."""
    dead_letter_holds: bool
    on_dead_letter: Callable[..., Any] | None
    batch: int
    lease: float
    retention: float
    message_id: Callable[[Message], object] | None
    telemetry: GroupTelemetry
    has_outputs: bool
    """Whether the handler returns messages, which are published with the acknowledgement."""
    group_id: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.group_id = digest("inbox", self.group, self.topic)

    def __str__(self) -> str:
        return f"The group {self.group} on {self.topic}"

    @property
    def is_atomic(self) -> bool:
        """Whether handlers run in the inbox's transaction."""
        return self.guarantee is Guarantee.EFFECTIVELY_ONCE

    def identify(self, delivery: Delivery, stored_id: bytes | None = None) -> PendingMessage:
        """Find a delivery's id and inbox row. A message that cannot be handled gets a fault.

        `stored_id` is the inbox row that it had when it was parked or became a dead letter.
        """
        message = delivery.message
        fault: BaseException | str | None = delivery.fault or gaps.fault_of(message)
        if self.message_id and not fault:
            try:
                message = replace(message, id=_id_as_text(self.message_id(_copy(message))))
            except Exception as error:
                fault = error
        elif self.has_outputs and not message.id:
            location = delivery.location or (stored_id or b"").hex()
            message = replace(message, id=f"{self.topic}:{location}")
        if fault is None and not message.id:
            fault = "it has no id: have its producer set one, or give the consumer message_id="
        # With `message_id`, the user has said what makes two messages the same.
        body = None if self.message_id else fingerprint(message)
        if fault is None and stored_id and stored_id == self._id_of_reuse(message, body):
            inbox_id = stored_id
        elif fault is None:
            inbox_id = digest(self.group_id, message.id)
        else:
            location = delivery.location or new_token()
            inbox_id = stored_id or digest(self.group_id, location, message.body)
        pending = PendingMessage(delivery, message, inbox_id, fault, body)
        if self.ordered and (key := message.partition_key) is not None:
            pending.order_key, pending.hold_id = key, digest(self.group_id, "key", raw(key))
        if self.handler.decoder and fault is None:
            try:
                pending.value = self.handler.decode(message)
            except UnreadableMessage as error:
                pending.fault = error
        return pending

    def lend(self, pending: PendingMessage, attempt: int) -> Message:
        """Return a copy of the message for one run of the handler."""
        value, pending.value = pending.value, UNSET
        if value is UNSET and self.handler.decoder and pending.fault is None:
            value = self.handler.decode(pending.message)
        return _copy(pending.message, attempt=attempt, decoded=value)

    def lend_dead(self, pending: PendingMessage, runs: int) -> Message:
        """Do as `lend` for a dead letter, whose body may not fit the handler's type."""
        try:
            return self.lend(pending, max(runs, 1))
        except UnreadableMessage:
            return _copy(pending.message, attempt=max(runs, 1))

    def set_apart(self, pending: PendingMessage) -> None:
        """Give a message that reuses an id an inbox row of its own, and the fault that says so."""
        pending.inbox_id = self._id_of_reuse(pending.message, pending.fingerprint)
        pending.fault, pending.hold_id = _REUSED, None
        if pending.is_from_broker:
            pending.order_key = None

    def _id_of_reuse(self, message: Message, body: int | None) -> bytes:
        return digest(self.group_id, "reused", message.id, body)


def _copy(message: Message, **changes: object) -> Message:
    # What a user's code does to the headers must reach neither a retry nor a dead letter.
    return replace(message, headers=message.headers.copy(), **changes)


def _id_as_text(id_: object) -> str:
    try:
        return key_bytes(id_, "what message_id returned").decode()
    except UnicodeError:
        raise InvalidKey("what message_id returned is not UTF-8") from None
