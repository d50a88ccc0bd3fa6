"""A relay's work on one topic: publishing its next rows, and burying those that cannot go."""

import itertools
import logging
import time
from dataclasses import dataclass

from onceward.errors import BrokerUnavailable
from onceward.keys.identity import digest
from onceward.messaging import dead_letters
from onceward.messaging.brokers.base import Postponed
from onceward.messaging.database import Database
from onceward.messaging.dispatch import Dispatcher
from onceward.messaging.message import Message, breach_by
from onceward.messaging.outbox import log, offers
from onceward.messaging.tables import AnyRow
from onceward.runtime.flow import Flow
from onceward.runtime.outages import Outage
from onceward.storage.sql.sweep import SweepTimer

logger = logging.getLogger("onceward")

_STALE = "a relay may have published it so long ago that inboxes would not know it again"


@dataclass
class Forwarder:
    name: str
    reader: bytes
    relay: str
    retention: float
    database: Database
    dispatcher: Dispatcher
    not_before: float = 0.0

    def __post_init__(self) -> None:
        self.sweeps = SweepTimer(self.retention)
        self._outage = Outage(f"The topic {self.name}, on its way to {self.relay},")
        self._confirmed: set[int] = set()  # positions after one that failed

    def forward(self, owner: str) -> Flow[bool]:
        """One batch. Returns whether there may be more."""
        given = (self.reader, self.name, owner, self.retention)
        if not (offer := (yield from self.database.transact(offers.take, *given))):
            return False
        dead, failures = self._publish(offer)
        settled = self._confirmed | {*dead}
        positions = (row.position for row in offer.rows)
        through = max(itertools.takewhile(settled.__contains__, positions), default=0)
        is_unsent = not offer.is_repeat and all(isinstance(each, Postponed) for each in failures)
        is_unsent &= max(self._confirmed, default=0) <= through
        yield from self.database.transact(
            offers.settle, self.reader, owner, through, dead, is_unsent
        )
        self._confirmed = {position for position in self._confirmed if position > through}
        if failures:
            self.not_before = time.monotonic() + self._outage.note(failures[0])
        else:
            self._outage.end()
        return not failures

    def retry(self, letter: AnyRow) -> Flow[bool]:
        """Returns whether the broker answered."""
        message = dead_letters.message_of(letter)
        verdict = breach_by(message) or self.dispatcher.send([message])[0]
        if isinstance(verdict, BrokerUnavailable):
            return False
        if verdict is None:
            yield from self.database.write(dead_letters.discard, letter.id)
        else:
            yield from self.database.transact(
                dead_letters.dead_letter, self._letter(letter.id, message, verdict)
            )
        return True

    def _publish(
        self, offer: offers.Offer
    ) -> tuple[dict[int, dead_letters.DeadLetter], list[BrokerUnavailable]]:
        ready: dict[int, Message] = {}
        dead, failures = {}, []

        def give_up(position: int, message: Message, cause: Exception | str) -> None:
            dead[position] = self._letter(digest(self.reader, position), message, cause)

        for row in offer.rows:
            if row.position in self._confirmed:
                continue
            message, fault = log.message_of(self.name, row)
            # Other programs write rows too, and what no broker can frame would look like an outage.
            if fault := _STALE if offer.is_stale else fault or breach_by(message):
                give_up(row.position, message, fault)
            else:
                ready[row.position] = message
        verdicts = self.dispatcher.send(list(ready.values())) if ready else []
        for (position, message), verdict in zip(ready.items(), verdicts, strict=False):
            if verdict is None:
                self._confirmed.add(position)
            elif isinstance(verdict, BrokerUnavailable):
                failures.append(verdict)
            else:
                give_up(position, message, verdict)
        return dead, failures

    def _letter(
        self, id_: bytes, message: Message, error: Exception | str
    ) -> dead_letters.DeadLetter:
        logger.warning("%r is a dead letter of the relay to %s: %s", message, self.relay, error)
        return dead_letters.DeadLetter(
            id_, self.reader, f"relay:{self.relay}", message, message.id, error, 1
        )
