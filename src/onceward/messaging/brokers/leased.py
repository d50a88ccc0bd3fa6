"""Reading a log whose server does not know which consumers are alive: Redis Streams and SQL.

In order, the holder of the group's lease reads all that is pending, whoever took it, and then what
is new. Out of order, each consumer leases the entries that it takes.
"""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from onceward.messaging.brokers.base import Delivery, Ownership, Source, Subscription
from onceward.messaging.message import Message
from onceward.storage.sql.sweep import SweepTimer

Entry = tuple[Any, tuple[Message, str | None]]

_STANDBY_POLL = 0.25


class LeasedSource(Source):
    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._ownership = Ownership(self, 0)
        self._held: set[Any] = set()
        self._last: Any = None
        self._renew_at = 0.0
        self._sweeps = SweepTimer(subscription.retention)

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if time.monotonic() >= self._renew_at:
            self._renew()
        if self._sweeps.is_due:
            self._sweeps.done(more=self._sweep())
        if not room or self._ownership.is_over:
            self._rest(wait)
            return []
        entries = self._take(room, self._last, wait)
        if entries is None:
            self._start_over()
            return []
        fresh = [entry for entry in entries if entry[0] not in self._held]
        self._held.update(place for place, _ in fresh)
        self._last = entries[-1][0] if entries else self._last
        return [Delivery(*content, self._ownership, place, str(place)) for place, content in fresh]

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        places = [delivery.receipt for delivery in deliveries]
        self._held.difference_update(places)
        if self._remove(places, confirm=confirm) == len(places):
            return True
        if confirm:  # another consumer has been here, and may have the rest too
            self._start_over()
        return False

    def is_caught_up(self) -> bool:
        return True  # each fetch asks the server, and what is left is leased to other consumers

    def close(self) -> None:
        with contextlib.suppress(Exception):  # then the leases run out
            self._release()

    def _start_over(self) -> None:
        self._ownership.end()
        self._renew_at = 0.0

    def _renew(self) -> None:
        subscription, now = self.subscription, time.monotonic()
        if self._ownership.is_over:
            self._held, self._last = set(), None
            if not subscription.ordered:
                self._release()
        is_ours = self._lead() if subscription.ordered else self._keep(list(self._held))
        self._renew_at = now + (
            subscription.lease / 3 if is_ours else min(subscription.lease / 3, _STANDBY_POLL)
        )
        if not is_ours:
            self._ownership.end()
        elif self._ownership.is_over:
            self._ownership, self._held, self._last = (
                Ownership(self, now + subscription.lease),
                set(),
                None,
            )
        else:
            self._ownership.extend(now + subscription.lease)

    def _rest(self, seconds: float) -> None:
        time.sleep(seconds)

    @abstractmethod
    def _lead(self) -> bool:
        """Take or renew the group's lease."""

    @abstractmethod
    def _keep(self, places: Sequence[Any]) -> bool:
        """Renew these entries' leases, and tell whether all are still ours."""

    @abstractmethod
    def _take(self, most: int, after: Any, wait: float) -> list[Entry] | None:
        """None if the group's lease is another's. It must lose nothing if it is sent twice."""

    @abstractmethod
    def _remove(self, places: Sequence[Any], *, confirm: bool) -> int: ...

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _sweep(self) -> bool:
        """Return whether there is more to sweep."""
