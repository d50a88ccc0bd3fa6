"""The contract of a broker.

Sources and publishers block, and each is used by one thread. Whoever gets an exception from one
closes it and opens another.
"""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onceward.errors import BrokerUnavailable, MessageRefused, StoreUnavailable
from onceward.keys.records import new_token
from onceward.messaging.message import Message
from onceward.storage.base import describe

TIMEOUT = 10.0


class Postponed(BrokerUnavailable):
    """The message has surely gone nowhere."""


# None is the broker's confirmation.
PublishResult = MessageRefused | BrokerUnavailable | None


class Ownership:
    """The time for which deliveries are ours. After it, the broker delivers them again."""

    def __init__(self, source: "Source | None", until: float = math.inf) -> None:
        self.source = source
        self._until = until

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
    """Why it is unreadable."""
    ownership: Ownership
    receipt: Any
    location: str | None = None
    """Where the broker keeps it, if that is the same at each delivery."""
    outputs: Sequence[Message] = ()
    """To publish in one transaction with the acknowledgement."""


@dataclass(frozen=True)
class Subscription:
    topic: str
    group: str
    ordered: bool
    lease: float
    retention: float
    on_revoke: Callable[[float], None] = lambda _: None
    """Waits so long for the handler to be through with ended tenures, and acknowledges its work."""
    owner: str = field(default_factory=new_token)

    def __str__(self) -> str:
        return f"The group {self.group} on {self.topic}"


class Source(ABC):
    is_closed = False

    @abstractmethod
    def fetch(self, room: int, wait: float) -> list[Delivery]:
        """Return about `room` deliveries, oldest first. This also keeps the earlier ones ours."""

    @abstractmethod
    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        """With `confirm`, True means that no other consumer has had, or will get, any of them."""

    @abstractmethod
    def is_drained(self) -> bool:
        """Whether nothing is left for this consumer, which holds no delivery."""

    def is_caught_up(self) -> bool:
        """Return whether the fetch that was just empty means that no delivery is on its way."""
        return self.is_drained()

    @abstractmethod
    def close(self) -> None:
        """Give back what is not acknowledged."""

    @property
    def is_connected(self) -> bool:
        return True


class Publisher(ABC):
    is_atomic = False
    """Whether it takes a batch whole or not at all."""

    @abstractmethod
    def publish(self, topic: str, messages: Sequence[Message]) -> Sequence[PublishResult]: ...

    def idle(self) -> None:  # noqa: B027
        """Keep the connection alive."""

    def close(self) -> None:  # noqa: B027
        pass


class Broker(ABC):
    system: str
    """As OpenTelemetry names it."""

    def __init__(self, label: str, *secrets: str | None) -> None:
        self.label = label
        self._secrets = secrets

    @abstractmethod
    def source(self, subscription: Subscription) -> Source: ...

    @abstractmethod
    def publisher(self) -> Publisher: ...

    def check(self, subscription: Subscription) -> None:  # noqa: B027
        """Raise if these terms can never work here."""

    def check_caller(self) -> None:  # noqa: B027
        """Raise if the code that is running would wait for ever for a publisher."""

    def describe(self, cause: BaseException | str) -> str:
        return describe(cause, *self._secrets)

    def unavailable(self, cause: BaseException | str) -> BrokerUnavailable:
        if isinstance(cause, BrokerUnavailable | StoreUnavailable):
            return BrokerUnavailable(re.sub(r"\Athe store", "the broker", str(cause)))
        return BrokerUnavailable(f"the broker {self.label} is unavailable: {self.describe(cause)}")
