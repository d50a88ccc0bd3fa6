"""The loop that takes jobs from their arrival to their ACK."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from onceward.errors import StoreUnavailable
from onceward.flow import Flow, pause
from onceward.keys.records import new_token
from onceward.messaging import letters
from onceward.messaging.brokers.base import Delivery, Tenure
from onceward.messaging.consuming import upkeep
from onceward.messaging.consuming.batch import Batch, log_failure
from onceward.messaging.consuming.group import Group, Job, Promise
from onceward.messaging.consuming.handoff import Handoff
from onceward.messaging.consuming.inbox import Attempt, Ending, Inbox
from onceward.messaging.consuming.lineup import Lineup
from onceward.messaging.consuming.stages import Bare
from onceward.messaging.database import Database
from onceward.messaging.outages import Outage
from onceward.messaging.outbox.readers import SweepTimer
from onceward.storage import jobs

_TICK, _LETTER_POLL = 0.1, 1.0
_KILLED = "the process died while handling it"
_MOST_REMEMBERED = 10_000


class Worker(ABC):
    def __init__(
        self, group: Group, database: Database | None, handoff: Handoff, stops: Callable[[], bool]
    ) -> None:
        self.group, self.database, self.handoff = group, database, handoff
        self.lineup = Lineup(group, handoff)
        self.is_stopping = stops
        self._outage = Outage(f"The group {group.name} on {group.topic}")
        self._letters_at = 0.0

    def work(self) -> Flow[None]:
        handoff = self.handoff
        while not self.is_stopping():
            if handoff.failure:
                raise handoff.failure
            try:
                is_last = handoff.is_drained and handoff.is_empty
                yield from self.prepare()
                if self.database and (is_last or time.monotonic() >= self._letters_at):
                    yield from self._fetch_letters(self.database)
                if picked := self.lineup.pick():
                    handoff.in_hand = [job.delivery for job in picked]
                    yield from self.handle(picked)
                elif is_last and not self.lineup:
                    return
                else:
                    yield from handoff.wait(min(self.lineup.next_due - time.monotonic(), _TICK))
                self._outage.end()
            except StoreUnavailable as error:
                handoff.in_hand = ()
                yield pause(self._outage.note(error))
            handoff.in_hand = ()

    def prepare(self) -> Flow[None]:
        yield from ()

    @abstractmethod
    def handle(self, picked: Sequence[Job]) -> Flow[None]: ...

    def ack_surely(self, job: Job) -> Flow[bool]:
        answer = self.handoff.ack_surely(job.delivery)
        while not (yield jobs.finished(answer, _TICK)):
            if self.handoff.failure or (self.is_stopping() and not self.handoff.is_connected):
                return False
        return answer.result()

    def _fetch_letters(self, database: Database) -> Flow[None]:
        group, due = self.group, (yield from database.call(letters.find_due, [self.group.id]))
        self._letters_at = time.monotonic() + (_TICK if due else _LETTER_POLL)
        if due and len(self.lineup.letters) < letters.DUE_AT_ONCE:
            for row in reversed((yield from database.write(letters.take, due, group.lease))):
                if row.id not in self.lineup.letters:
                    delivery = Delivery(letters.message_of(row), None, Tenure(None), None)
                    self.lineup.add_letter(group.job(delivery, row.id))


class AckingFirst(Worker):
    """At most once. One message at a time, so that a death loses no more than that."""

    _unburied: letters.Letter | None = None

    def prepare(self) -> Flow[None]:
        if self._unburied and self.database:
            yield from self.database.transact(letters.bury, self._unburied)
        self._unburied = None

    def handle(self, picked: Sequence[Job]) -> Flow[None]:
        job, began = picked[0], time.monotonic()
        if job.letter and self.database:
            is_ours = yield from self.database.write(letters.discard, job.letter)
        elif not (is_ours := (yield from self.ack_surely(job))):
            yield pause(_TICK)
            return
        self.lineup.remove([job], ack=False)
        if is_ours and (error := job.fault or (yield from Bare(self.group).handle(job))):
            log_failure(
                self.group, job, error, "it is a dead letter" if self.database else "it is lost"
            )
            self._unburied = self.group.letter(job, error, 0 if job.fault else 1)
            yield from self.prepare()
        self.lineup.note_pace(1, time.monotonic() - began)


class AckingLast(Worker):
    """At least once, and effectively once. They differ in the stage that the handlers run on."""

    database: Database

    def __init__(
        self,
        group: Group,
        database: Database,
        handoff: Handoff,
        stops: Callable[[], bool],
        stage: Callable[[Inbox], Bare],
    ) -> None:
        super().__init__(group, database, handoff, stops)
        self._inbox, self._stage = Inbox(group, new_token()), stage
        self._upkeep = SweepTimer(group.retention)
        self._unrecorded: dict[bytes, Attempt] = {}
        # Finished too late for their ACK. With no inbox, a slow handler would get them for ever.
        self._overdue: dict[bytes, None] = {}

    def work(self) -> Flow[None]:
        try:
            yield from super().work()
        finally:
            with contextlib.suppress(StoreUnavailable):  # then they count as deaths
                yield from self._record()

    def prepare(self) -> Flow[None]:
        yield from self._record()
        if self._upkeep.is_due:
            given = (self.group, self._inbox, self._upkeep.gap, self.handoff.is_connected)
            self._upkeep.done(more=(yield from self.database.transact(upkeep.tend, *given)))

    def handle(self, picked: Sequence[Job]) -> Flow[None]:
        if overdue := [job for job in picked if self._overdue.pop(job.id, 0) is None]:
            return (yield from self._finish(overdue))
        if unrecorded := [job for job in picked if job.id in self._unrecorded]:
            return _put_off(unrecorded)
        marks = {job.id: Attempt(job) for job in picked}
        self._unrecorded |= marks
        plan = yield from self.database.call(self._inbox.announce, picked)
        self._forget(marks)
        self._unrecorded |= {attempt.job.id: attempt for attempt in plan.attempts}
        _put_off(plan.busy)
        yield from self._finish(plan.done)
        yield from self._finish(plan.dead, is_dead=True)
        if not plan.attempts:
            return None
        first = plan.attempts[0]
        if first.job.fault or first.runs >= self.group.attempts:
            first.ending, first.error = Ending.DEAD, first.job.fault or _KILLED
            return log_failure(self.group, first.job, first.error, "it is a dead letter")
        finished: list[Job] = []
        try:
            for start in range(0, len(plan.attempts), size := self.group.batch):
                if len(finished) == start and not self.is_stopping():
                    yield from self._run(plan.attempts[start : start + size], finished)
        finally:
            self._note_overdue(finished)
            yield from self._finish(finished)
        return (yield from self._record_or_excuse(plan.attempts))

    def _run(self, attempts: Sequence[Attempt], finished: list[Job]) -> Flow[None]:
        batch = Batch(self.group, attempts, self._stage(self._inbox))
        try:
            yield from batch.run(self.is_stopping)
        finally:
            finished += batch.finished
            if batch.is_recorded:
                self._forget([attempt.job.id for attempt in attempts])
            if batch.runs:
                self.lineup.note_pace(batch.runs, batch.seconds)

    def _note_overdue(self, finished: Sequence[Job]) -> None:
        if self.group.promise is Promise.AT_LEAST_ONCE and not self.group.has_outputs:
            self._overdue |= {job.id: None for job in finished if job.delivery.tenure.is_over}
        while len(self._overdue) > _MOST_REMEMBERED:
            del self._overdue[next(iter(self._overdue))]

    def _record_or_excuse(self, attempts: Sequence[Attempt]) -> Flow[None]:
        try:
            yield from self._record()
        except StoreUnavailable:
            for attempt in () if self.group.promise is Promise.EFFECTIVELY_ONCE else attempts:
                if attempt.ending in (Ending.FAILED, Ending.DEAD):  # of this outage, most likely
                    attempt.ending = Ending.NOT_RUN
            raise

    def _finish(self, finished: Sequence[Job], *, is_dead: bool = False) -> Flow[None]:
        self.lineup.remove([job for job in finished if not job.letter], ack=True)
        for job in finished:
            if not job.letter:
                continue
            if job.delivery.outputs and not (yield from self.ack_surely(job)):
                job.not_before = time.monotonic() + _LETTER_POLL
                continue
            self.lineup.remove([job], ack=False)
            if not (is_dead and job.letter == job.id):
                yield from self.database.write(letters.discard, job.letter)

    def _record(self) -> Flow[None]:
        if attempts := list(self._unrecorded.values()):
            locked = yield from self.database.transact(self._inbox.record_later, attempts)
            self._forget(self._unrecorded.keys() - locked)

    def _forget(self, ids: Iterable[bytes]) -> None:
        for id_ in ids:
            del self._unrecorded[id_]


def _put_off(busy: Sequence[Job]) -> None:
    for job in busy:
        job.not_before = time.monotonic() + _TICK
