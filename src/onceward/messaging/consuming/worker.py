"""The loop that takes jobs from their arrival to their ACK."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from onceward.errors import StoreUnavailable
from onceward.keys.records import new_token
from onceward.messaging import dead_letters
from onceward.messaging.brokers.base import Delivery, Ownership
from onceward.messaging.consuming.delivery_buffer import DeliveryBuffer
from onceward.messaging.consuming.group import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.heartbeat import Heartbeat
from onceward.messaging.consuming.inbox import RENEWED_WITHIN
from onceward.messaging.consuming.scheduler import Scheduler
from onceward.messaging.database import Database
from onceward.runtime import background
from onceward.runtime.flow import Flow, pause
from onceward.runtime.leases import renewers_of
from onceward.runtime.outages import Outage

logger = logging.getLogger("onceward")

TICK, LETTER_POLL = 0.1, 1.0


class Worker(ABC):
    def __init__(
        self,
        group: ConsumerConfig,
        database: Database | None,
        buffer: DeliveryBuffer,
        stops: Callable[[], bool],
    ) -> None:
        self.group, self.database, self.buffer = group, database, buffer
        self.scheduler = Scheduler(group, buffer)
        self.is_stopping, self.token = stops, new_token()
        if database:
            self.heartbeat = Heartbeat(database, group.lease)
        self._outage = Outage(f"The group {group.name} on {group.topic}")
        self._letters_at = 0.0

    def work(self) -> Flow[None]:
        renewer = None
        if self.database and not self.database.store.in_memory:
            renewer = renewers_of(self.heartbeat).get()[None]
            renewer.hold(self.token, min(RENEWED_WITHIN, self.group.lease), self.scheduler.letters)
        try:
            if renewer:
                yield from renewer.connect()
            yield from self._loop()
        finally:
            if renewer:
                renewer.stop()
            try:
                yield from self.record()
            except StoreUnavailable as error:
                logger.warning(
                    "The last attempts of %s are not recorded: %s", self.group.name, error
                )

    def _loop(self) -> Flow[None]:
        buffer = self.buffer
        while not self.is_stopping():
            if buffer.failure:
                raise buffer.failure
            try:
                is_last = buffer.is_drained and buffer.is_empty
                yield from self.record()
                yield from self.sweep()
                if self.database and (is_last or time.monotonic() >= self._letters_at):
                    yield from self._fetch_letters(self.database)
                if picked := self.scheduler.pick():
                    buffer.in_hand = [job.delivery for job in picked]
                    yield from self.handle(picked)
                elif is_last and not self.scheduler:
                    return
                else:
                    yield from buffer.wait(min(self.scheduler.next_due - time.monotonic(), TICK))
                self._outage.end()
            except StoreUnavailable as error:
                buffer.in_hand = ()
                yield pause(self._outage.note(error))
            buffer.in_hand = ()

    @abstractmethod
    def record(self) -> Flow[None]:
        """Tell the store what it does not know yet."""

    def sweep(self) -> Flow[None]:
        yield from ()

    @abstractmethod
    def handle(self, picked: Sequence[PendingMessage]) -> Flow[None]: ...

    def ack_surely(self, job: PendingMessage) -> Flow[bool]:
        answer = self.buffer.ack_surely(job.delivery)
        while not (yield background.finished(answer, TICK)):
            if self.buffer.failure or (self.is_stopping() and not self.buffer.is_connected):
                return False
        return answer.result()

    def _fetch_letters(self, database: Database) -> Flow[None]:
        group, due = self.group, (yield from database.call(dead_letters.find_due, [self.group.id]))
        self._letters_at = time.monotonic() + (TICK if due else LETTER_POLL)
        if due and len(self.scheduler.letters) < dead_letters.DUE_AT_ONCE:
            for row in reversed((yield from database.write(dead_letters.take, due, group.lease))):
                if row.id not in self.scheduler.letters:
                    delivery = Delivery(dead_letters.message_of(row), None, Ownership(None), None)
                    self.scheduler.add_letter(group.job(delivery, row.id))
