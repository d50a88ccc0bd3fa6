"""At least once, and effectively once. They differ in the stage that the handlers run on."""

import time
from collections.abc import Callable, Iterable, Sequence

from onceward.errors import StoreUnavailable
from onceward.messaging import dead_letters, observed
from onceward.messaging.consuming import upkeep
from onceward.messaging.consuming.batch import Batch, log_failure
from onceward.messaging.consuming.delivery_buffer import DeliveryBuffer
from onceward.messaging.consuming.group import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.inbox import Attempt, Ending, Inbox
from onceward.messaging.consuming.stages import Bare
from onceward.messaging.consuming.worker import LETTER_POLL, TICK, Worker
from onceward.messaging.database import Database
from onceward.runtime.flow import Flow, pause
from onceward.runtime.outages import Outage
from onceward.storage.sql.sweep import SweepTimer

_MAX_OVERDUE = 10_000
# SQLite's other writers look for the lock only every 0.1 s, and give up after five seconds.
_MAX_STINT, _BREAK = 1.0, 0.12


class AckingLast(Worker):
    database: Database

    def __init__(
        self,
        group: ConsumerConfig,
        database: Database,
        buffer: DeliveryBuffer,
        stops: Callable[[], bool],
        stage: Callable[[Inbox], Bare],
    ) -> None:
        super().__init__(group, database, buffer, stops)
        self._inbox, self._stage = Inbox(group, self.token), stage
        self._upkeep, self._has_counted_uptime = SweepTimer(group.retention), False
        self._obstacles = Outage(f"A handler of the group {group.name}")
        self._is_getting_on = True
        self._stint_began = self._stint_ended = 0.0
        self._unrecorded: dict[bytes, Attempt] = {}
        # Finished too late for their ACK. With no inbox, a slow handler would get them for ever.
        self._overdue: dict[bytes, None] = {}

    def record(self) -> Flow[None]:
        if attempts := list(self._unrecorded.values()):
            locked = yield from self.database.transact(self._inbox.record, attempts)
            self._forget(self._unrecorded.keys() - locked)

    def sweep(self) -> Flow[None]:
        is_connected = self.buffer.is_connected
        if self._upkeep.is_due or (is_connected and not self._has_counted_uptime):
            given = (self.group, self._inbox, self._upkeep.gap, is_connected)
            self._upkeep.done(more=(yield from self.database.call(upkeep.sweep, *given)))
            self._has_counted_uptime = is_connected

    def handle(self, picked: Sequence[PendingMessage]) -> Flow[None]:
        if overdue := [job for job in picked if job.id in self._overdue]:
            for job in overdue:
                del self._overdue[job.id]
            yield from self._finish(overdue)
        elif unrecorded := [job for job in picked if job.id in self._unrecorded]:
            _put_off(unrecorded, TICK)
        else:
            yield from self._let_others_write()
            yield from self._try((yield from self._announce(picked)))
            self._stint_ended = time.monotonic()

    def _announce(self, picked: Sequence[PendingMessage]) -> Flow[list[Attempt]]:
        self._unrecorded |= (in_doubt := {job.id: Attempt(job) for job in picked})
        plan = yield from self.database.call(self._inbox.mark_in_flight, picked)
        self._forget(in_doubt)
        self._unrecorded |= {attempt.job.id: attempt for attempt in plan.attempts}
        _put_off(plan.busy, TICK)
        for attempt in plan.hopeless:
            log_failure(self.group, attempt.job, attempt.error, "it is a dead letter")
        observed.count(self.group, "duplicate", len(plan.done))
        yield from self._finish(plan.done)
        yield from self._finish([*plan.dead, *(each.job for each in plan.hopeless)], is_dead=True)
        return plan.attempts

    def _try(self, attempts: Sequence[Attempt]) -> Flow[None]:
        finished: list[PendingMessage] = []
        obstacle = None
        self.heartbeat.marks = [] if self.group.is_atomic else [each.job.id for each in attempts]
        try:
            for start in range(0, len(attempts), size := self.group.batch):
                if len(finished) < start or self.is_stopping():
                    break
                obstacle = yield from self._run(attempts[start : start + size], finished)
        finally:
            self.heartbeat.marks = []
            observed.count(self.group, "done", len(finished))
            self._note_overdue(finished)
            yield from self._finish(finished)
        if obstacle or any(job.waits for job in finished):
            yield from self._bear(obstacle, bool(finished))
        self._is_getting_on |= bool(finished)
        try:
            yield from self.record()
        except StoreUnavailable:
            for attempt in () if self.group.is_atomic else attempts:
                if attempt.ending in (Ending.FAILED, Ending.DEAD):  # of this outage, most likely
                    attempt.ending = Ending.NOT_RUN
            raise

    def _run(self, attempts: Sequence[Attempt], finished: list[PendingMessage]) -> Flow[str | None]:
        batch = Batch(self.group, attempts, self._stage(self._inbox))
        try:
            yield from batch.run(self.is_stopping)
        finally:
            if batch.is_final:
                finished += (attempt.job for attempt in batch.passed)
            if batch.is_final and self.group.is_atomic:
                self._forget([attempt.job.id for attempt in attempts])
            if batch.runs:
                self.scheduler.note_pace(batch.runs, batch.seconds)
        return batch.obstacle

    def _bear(self, obstacle: str | None, has_finished_any: bool) -> Flow[None]:
        """While no message gets through, trying thousands would only add to the trouble."""
        if not obstacle:
            return self._obstacles.end()
        seconds = self._obstacles.note(obstacle)
        if not (self._is_getting_on or has_finished_any):
            yield pause(seconds)
        self._is_getting_on = False
        return None

    def _let_others_write(self) -> Flow[None]:
        now = time.monotonic()
        if now > self._stint_ended + _BREAK:
            self._stint_began = now
        elif (
            self.group.is_atomic
            and self.database.store.file
            and now > self._stint_began + _MAX_STINT
        ):
            yield pause(_BREAK)
            self._stint_began = time.monotonic()

    def _note_overdue(self, finished: Sequence[PendingMessage]) -> None:
        if not (self.group.is_atomic or self.group.has_outputs):
            self._overdue |= {job.id: None for job in finished if job.delivery.ownership.is_over}
        while len(self._overdue) > _MAX_OVERDUE:
            del self._overdue[next(iter(self._overdue))]

    def _finish(self, finished: Sequence[PendingMessage], *, is_dead: bool = False) -> Flow[None]:
        self.scheduler.remove([job for job in finished if not job.letter], ack=True)
        for job in finished:
            if not job.letter:
                continue
            if job.delivery.outputs and not (yield from self.ack_surely(job)):
                job.delivery.outputs, job.fault = (), job.delivery.fault
                _put_off([job], LETTER_POLL)
                continue
            self.scheduler.remove([job], ack=False)
            if not (is_dead and job.letter == job.id):
                yield from self.database.write(dead_letters.discard, job.letter)

    def _forget(self, ids: Iterable[bytes]) -> None:
        for id_ in ids:
            del self._unrecorded[id_]


def _put_off(waiting: Sequence[PendingMessage], seconds: float) -> None:
    for job in waiting:
        job.not_before = time.monotonic() + seconds
