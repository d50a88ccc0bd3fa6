"""The contract of a broker.

Sources and publishers block, and each is used by one thread. Whoever gets an exception from one
closes it and opens another.
"""

import enum
import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from onceward.errors import BrokerUnavailable, MessageRefused, StoreUnavailable
from onceward.keys.records import new_token
from onceward.messaging.checkpoints import Checkpoints
from onceward.messaging.message import Message
from onceward.storage.base import describe

TIMEOUT = 10.0


class Guarantee(enum.StrEnum):
    EFFECTIVELY_ONCE = "effectively-once"
    AT_LEAST_ONCE = "at-least-once"
    AT_MOST_ONCE = "at-most-once"


class Postponed(BrokerUnavailable):
    """The broker is unavailable, and has certainly not received the message."""


class Overtaking(Postponed):
    """Earlier messages must go first: the broker has lost them, or a new group wants them."""


class NoSuchGroup(Postponed):
    """The queue that a backfill is for does not exist."""


# None means that the broker has confirmed the message.
PublishResult = MessageRefused | BrokerUnavailable | None


class Ownership:
    """The time for which some deliveries are ours. After it, the broker delivers them again."""

    def __init__(self, source: "Source | None", until: float = math.inf) -> None:
        self.source = source
        self._until, self._paused_until = until, 0.0

    @property
    def is_paused(self) -> bool:
        """Whether a delivery has to wait in memory, so that no more should be fetched."""
        return time.monotonic() < self._paused_until

    def pause_until(self, moment: float) -> None:
        self._paused_until = max(self._paused_until, moment)

    @property
    def is_over(self) -> bool:
        if time.monotonic() >= self._until or (self.source and self.source.is_closed):
            self.end()
        return self._until == -math.inf

    def extend(self, until: float) -> None:
        if not self.is_over:
            self._until = until

    def end(self) -> None:
        self._until = -math.inf


@dataclass(eq=False, slots=True)
class Delivery:
    message: Message
    fault: str | None
    """Why the message is unreadable, if it is."""
    ownership: Ownership
    receipt: Any
    """What the source needs to acknowledge it."""
    location: str | None = None
    """Where the broker keeps it, if that is the same at each delivery."""
    outputs: Sequence[Message] = ()
    """The messages to publish in one transaction with the acknowledgement."""


@dataclass(frozen=True)
class Subscription:
    topic: str
    group: str
    ordered: bool
    lease: float
    retention: float
    guarantee: Guarantee = Guarantee.EFFECTIVELY_ONCE
    checkpoints: Checkpoints | None = None
    """None if the group has no store that outlives the process."""
    on_revoke: Callable[[float], None] = lambda _: None
    """Waits at most so many seconds for the handler to finish revoked deliveries, and ACKs them."""
    is_in_use: Callable[[Ownership], bool] = lambda _: False
    """Whether a delivery of this ownership may be running, or its ACK has yet to reach the source.

    Once an ownership has ended and this has said no, no handler starts on any of its deliveries.
    """
    concurrency: int = 1
    is_one_of_several: bool = False
    """Whether its consumer reads other topics too."""
    patience: float = 0.0
    """A drain waits for the delayed messages that are due within so many seconds."""
    owner: str = field(default_factory=new_token)

    def __str__(self) -> str:
        return f"The group {self.group} on {self.topic}"


class Source(ABC):
    is_closed = False
    confirms_in_sequence = False
    """Whether it can confirm an ACK only for the oldest delivery of an ownership."""

    @abstractmethod
    def fetch(self, room: int, wait: float) -> list[Delivery]:
        """Return about `room` deliveries, oldest first. This also keeps the earlier ones ours."""

    @abstractmethod
    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        """Acknowledge them. With `confirm`, True means that no other consumer had or gets any."""

    @abstractmethod
    def is_drained(self) -> bool:
        """Return whether nothing is left for this consumer. Call it while holding no delivery."""

    def is_caught_up(self) -> bool:
        """Return whether the fetch that was just empty means that no delivery is on its way."""
        return self.is_drained()

    @abstractmethod
    def close(self) -> None:
        """Give back what is not acknowledged."""

    @property
    def is_connected(self) -> bool:
        return True


class Route(NamedTuple):
    """What a relay says about messages from its outbox. See outbox/relaying.py."""

    relay: str
    """The relay's token."""
    positions: Sequence[int]
    """Each message's position in the outbox."""
    marked: int = 0
    resend_through: int = 0
    only_for: str | None = None
    """The late group's queue, if this is a backfill."""
    not_for: Collection[str] = ()
    """The queues that will get these messages through their backfills instead."""


class BackfillRequest(msgspec.Struct):
    """A new group's request for what the outbox still keeps of a topic."""

    topic: str
    queue: str
    max_age: float | None
    """The age of the oldest message that it wants, if there is a limit."""


class Publisher(ABC):
    is_atomic = False
    """Whether it takes a batch whole or not at all."""

    has_marked = False
    """Whether the broker noted the last position of the batch that was relayed last."""

    @abstractmethod
    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]: ...

    def relay(
        self, topic: str, messages: Sequence[Message], route: Route
    ) -> Sequence[PublishResult]:
        """Publish messages from an outbox."""
        return self.publish(topic, messages)

    def find_marks(self, relay: str, topics: Sequence[str]) -> Mapping[str, int]:
        """Return a relay's last position in each topic for which the broker can tell it."""
        return {}

    def next_request(self, relay: str, topics: Collection[str]) -> BackfillRequest | None:
        """Return the oldest request for a backfill. It comes again until `finish_request`."""
        return None

    def finish_request(self) -> None:  # noqa: B027
        pass

    def probe(self, topic: str, route: Route) -> PublishResult:
        """Check that the queue of a backfill gets the topic's live messages."""
        return None

    def idle(self) -> None:  # noqa: B027
        """Keep the connection alive."""

    def close(self) -> None:  # noqa: B027
        pass


class Broker(ABC):
    system: str
    """OpenTelemetry's name for this kind of broker."""
    keeps_marks = False
    """Whether a relay can find out what it has forgotten."""
    takes_requests = False
    """Whether a new group gets earlier messages only by asking the relays."""

    def __init__(self, label: str, *secrets: str | None) -> None:
        self.label = label
        self._secrets = secrets

    @abstractmethod
    def source(self, subscription: Subscription) -> Source: ...

    @abstractmethod
    def publisher(self) -> Publisher: ...

    def check(self, subscription: Subscription) -> None:  # noqa: B027
        """Raise if this subscription can never work on this broker."""

    def check_caller(self) -> None:  # noqa: B027
        """Raise if the calling code holds a lock that a publisher would wait for."""

    def describe(self, cause: BaseException | str) -> str:
        """Return the text of an error, without the broker's passwords."""
        return describe(cause, *self._secrets)

    def unavailable(self, cause: BaseException | str) -> BrokerUnavailable:
        if isinstance(cause, BrokerUnavailable | StoreUnavailable):
            return BrokerUnavailable(re.sub(r"\Athe store", "the broker", str(cause)))
        return BrokerUnavailable(f"the broker {self.label} is unavailable: {self.describe(cause)}")
