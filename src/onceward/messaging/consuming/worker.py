"""The loop that takes jobs from their arrival to their ACK."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from onceward.errors import StoreUnavailable
from onceward.keys.records import new_token
from onceward.messaging import letters
from onceward.messaging.brokers.base import Delivery, Tenure
from onceward.messaging.consuming.group import Group, Job
from onceward.messaging.consuming.handoff import Handoff
from onceward.messaging.consuming.heartbeat import Heartbeat
from onceward.messaging.consuming.inbox import RENEWED_WITHIN
from onceward.messaging.consuming.lineup import Lineup
from onceward.messaging.database import Database
from onceward.runtime import background
from onceward.runtime.flow import Flow, pause
from onceward.runtime.leases import keepers_of
from onceward.runtime.outages import Outage

logger = logging.getLogger("onceward")

TICK, LETTER_POLL = 0.1, 1.0


class Worker(ABC):
    def __init__(
        self, group: Group, database: Database | None, handoff: Handoff, stops: Callable[[], bool]
    ) -> None:
        self.group, self.database, self.handoff = group, database, handoff
        self.lineup = Lineup(group, handoff)
        self.is_stopping, self.token = stops, new_token()
        if database:
            self.heartbeat = Heartbeat(database, group.lease)
        self._outage = Outage(f"The group {group.name} on {group.topic}")
        self._letters_at = 0.0

    def work(self) -> Flow[None]:
        keeper = None
        if self.database and not self.database.store.in_memory:
            keeper = keepers_of(self.heartbeat).get()[None]
            keeper.hold(self.token, min(RENEWED_WITHIN, self.group.lease), self.lineup.letters)
        try:
            if keeper:
                yield from keeper.connect()
            yield from self._loop()
        finally:
            if keeper:
                keeper.stop()
            try:
                yield from self.record()
            except StoreUnavailable as error:
                logger.warning(
                    "The last attempts of %s are not recorded: %s", self.group.name, error
                )

    def _loop(self) -> Flow[None]:
        handoff = self.handoff
        while not self.is_stopping():
            if handoff.failure:
                raise handoff.failure
            try:
                is_last = handoff.is_drained and handoff.is_empty
                yield from self.record()
                yield from self.tend()
                if self.database and (is_last or time.monotonic() >= self._letters_at):
                    yield from self._fetch_letters(self.database)
                if picked := self.lineup.pick():
                    handoff.in_hand = [job.delivery for job in picked]
                    yield from self.handle(picked)
                elif is_last and not self.lineup:
                    return
                else:
                    yield from handoff.wait(min(self.lineup.next_due - time.monotonic(), TICK))
                self._outage.end()
            except StoreUnavailable as error:
                handoff.in_hand = ()
                yield pause(self._outage.note(error))
            handoff.in_hand = ()

    @abstractmethod
    def record(self) -> Flow[None]:
        """Tell the store what it does not know yet."""

    def tend(self) -> Flow[None]:
        yield from ()

    @abstractmethod
    def handle(self, picked: Sequence[Job]) -> Flow[None]: ...

    def ack_surely(self, job: Job) -> Flow[bool]:
        answer = self.handoff.ack_surely(job.delivery)
        while not (yield background.finished(answer, TICK)):
            if self.handoff.failure or (self.is_stopping() and not self.handoff.is_connected):
                return False
        return answer.result()

    def _fetch_letters(self, database: Database) -> Flow[None]:
        group, due = self.group, (yield from database.call(letters.find_due, [self.group.id]))
        self._letters_at = time.monotonic() + (TICK if due else LETTER_POLL)
        if due and len(self.lineup.letters) < letters.DUE_AT_ONCE:
            for row in reversed((yield from database.write(letters.take, due, group.lease))):
                if row.id not in self.lineup.letters:
                    delivery = Delivery(letters.message_of(row), None, Tenure(None), None)
                    self.lineup.add_letter(group.job(delivery, row.id))
