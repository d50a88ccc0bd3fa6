"""Reading a log whose server does not know which consumers are alive: Redis Streams and SQL.

In an ordered group, the holder of the group's lease reads all pending entries, whoever took them,
and then the new ones. In an unordered group, each consumer leases the entries that it takes.
"""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from onceward.messaging.brokers.base import Delivery, Ownership, Source, Subscription
from onceward.messaging.message import Message

# A position in the log, with its message and why that is unreadable, if it is.
Entry = tuple[Any, tuple[Message, str | None]]

_STANDBY_POLL_SECONDS = 0.25


class LeasedSource(Source):
    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._ownership = Ownership(self, 0)
        self._held: set[Any] = set()
        self._last: Any = None
        self._renew_at = 0.0

    def fetch(self, room: int, wait: float) -> list[Delivery]:
        if time.monotonic() >= self._renew_at:
            self._renew()
        self._do_upkeep()
        if not room or self._ownership.is_over:
            self._wait(wait)
            return []
        entries = self._take(room, self._last, wait)
        if entries is None:
            self._drop_ownership()
            return []
        fresh = [entry for entry in entries if entry[0] not in self._held]
        self._held.update(position for position, _ in fresh)
        self._last = entries[-1][0] if entries else self._last
        return [
            Delivery(*content, self._ownership, position, str(position))
            for position, content in fresh
        ]

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool) -> bool:
        positions = [delivery.receipt for delivery in deliveries]
        self._held.difference_update(positions)
        if self._acknowledge(positions, confirm=confirm) == len(positions):
            return True
        if confirm:  # another consumer has been here, and may have the rest too
            self._drop_ownership()
        return False

    def is_caught_up(self) -> bool:
        return True  # each fetch asks the server, and what is left is leased to other consumers

    def close(self) -> None:
        with contextlib.suppress(Exception):  # then the leases run out
            self._release()

    def _drop_ownership(self) -> None:
        self._ownership.end()
        self._renew_at = 0.0

    def _renew(self) -> None:
        subscription, now = self.subscription, time.monotonic()
        if self._ownership.is_over:
            self._held, self._last = set(), None
            if not subscription.ordered:
                self._release()
        is_ours = (
            self._take_group_lease()
            if subscription.ordered
            else self._renew_entries(list(self._held))
        )
        self._renew_at = now + (
            subscription.lease / 3
            if is_ours
            else min(subscription.lease / 3, _STANDBY_POLL_SECONDS)
        )
        if not is_ours:
            self._ownership.end()
        elif self._ownership.is_over:
            self._ownership = Ownership(self, now + subscription.lease)
            self._held, self._last = set(), None
        else:
            self._ownership.extend(now + subscription.lease)

    def _wait(self, seconds: float) -> None:
        time.sleep(seconds)

    @abstractmethod
    def _take_group_lease(self) -> bool:
        """Take or renew the group's lease, and return whether it is ours."""

    @abstractmethod
    def _renew_entries(self, positions: Sequence[Any]) -> bool:
        """Renew these entries' leases, and return whether all are still ours."""

    @abstractmethod
    def _take(self, limit: int, after: Any, wait: float) -> list[Entry] | None:
        """Take the next entries, or return None if the group's lease is another consumer's.

        The request must lose no entry if it is sent twice.
        """

    @abstractmethod
    def _acknowledge(self, positions: Sequence[Any], *, confirm: bool) -> int:
        """Acknowledge these entries, and return how many of them were still pending."""

    @abstractmethod
    def _release(self) -> None:
        """Give back this consumer's leases."""

    @abstractmethod
    def _do_upkeep(self) -> None:
        """Do what is due beside reading, such as deleting old entries. It raises no outage."""
