"""A consumer's settings, and the jobs that it makes of deliveries."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from onceward.errors import InvalidKey
from onceward.keys.identity import digest, key_bytes, readable
from onceward.keys.records import new_token
from onceward.messaging.brokers.base import Delivery
from onceward.messaging.dead_letters import DeadLetter
from onceward.messaging.message import Message
from onceward.runtime.backoff import Schedule


class Promise(enum.StrEnum):
    EFFECTIVELY_ONCE = "effectively-once"
    AT_LEAST_ONCE = "at-least-once"
    AT_MOST_ONCE = "at-most-once"


@dataclass(eq=False, slots=True)
class PendingMessage:
    delivery: Delivery
    message: Message
    """As the handler gets it."""
    id: bytes
    """Of its inbox row."""
    key: str | bytes | None
    """Jobs with one key keep their order."""
    fault: BaseException | str | None
    letter: bytes | None
    """The dead letter that it retries."""
    not_before: float = 0.0
    is_alone: bool = False
    """It spoilt a batch, or may have."""
    waits: int = 0
    cuts: int = 0
    conflicts: int = 0

    def lend(self) -> Message:
        return _copy(self.message)

    def __str__(self) -> str:
        return f"the message {readable(self.message.id.encode()[:255])!r} on {self.message.topic}"


@dataclass(kw_only=True)
class ConsumerConfig:
    name: str
    topic: str
    promise: Promise
    handler: Callable[..., Any]
    ordered: bool
    attempts: int
    pauses: Schedule
    batch: int
    lease: float
    retention: float
    message_id: Callable[[Message], object] | None
    system: str = ""
    """The kind of broker."""
    has_outputs: bool = False
    """The handler returns messages, to be published with the acknowledgement."""
    id: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.id = digest("inbox", self.name, self.topic)

    @property
    def is_atomic(self) -> bool:
        """Whether handlers run in the inbox's transaction."""
        return self.promise is Promise.EFFECTIVELY_ONCE

    def job(self, delivery: Delivery, letter: bytes | None = None) -> PendingMessage:
        message = delivery.message
        fault: BaseException | str | None = delivery.fault
        if self.message_id and not fault:
            try:
                message = replace(message, id=_text(self.message_id(_copy(message))))
            except Exception as error:
                fault = error
        elif self.has_outputs and not message.id:
            message = replace(message, id=f"{self.topic}:{delivery.place or (letter or b'').hex()}")
        if fault is None and not message.id:
            fault = "it has no id: have its producer set one, or give the consumer message_id="
        if fault is not None:
            id_ = letter or digest(self.id, delivery.place or new_token(), message.body)
        else:
            id_ = digest(self.id, message.id)
        key = message.partition_key if self.ordered and not letter else None
        return PendingMessage(delivery, message, id_, key, fault, letter)

    def letter(self, job: PendingMessage, error: BaseException | str, attempts: int) -> DeadLetter:
        message = job.delivery.message
        return DeadLetter(job.id, self.id, self.name, message, job.message.id, error, attempts)


def _copy(message: Message) -> Message:
    """What users' code does to the headers must reach neither a retry nor a dead letter."""
    return replace(message, headers=message.headers.copy())


def _text(id_: object) -> str:
    try:
        return key_bytes(id_, "what message_id returned").decode()
    except UnicodeError:
        raise InvalidKey("what message_id returned is not UTF-8") from None
