"""The worker, which takes each message from its arrival in the buffer to its acknowledgement.

On each pass, the `Scheduler` picks the messages that may run. `AckFirstWorker` acknowledges one and
then runs it. `AckLastWorker` marks them in the inbox, runs them in batches, and then acknowledges.
"""

import logging
import math
import time
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from sqlalchemy import Connection

from onceward.errors import StoreUnavailable
from onceward.keys.records import new_token
from onceward.messaging import dead_letters
from onceward.messaging.brokers.base import Delivery, Ownership
from onceward.messaging.consuming.batch import MAX_BATCH_SECONDS, BatchRun, log_failure
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.fetcher import DeliveryBuffer
from onceward.messaging.consuming.inbox import (
    MARK_LEASE_SECONDS,
    AttemptResult,
    Inbox,
    MessageAttempt,
    renew_marks,
)
from onceward.messaging.consuming.stages import Stage
from onceward.messaging.database import WritingPauses
from onceward.runtime import background
from onceward.runtime.flow import Flow, pause
from onceward.runtime.leases import LeaseBackend, renewers_of
from onceward.runtime.service import Loop, Outage, Until, Upkeep
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import PoolKind
from onceward.storage.sql.sweep import sweep_interval

logger = logging.getLogger("onceward")

_POLL_SECONDS, _DEAD_LETTER_POLL_SECONDS = 0.1, 1.0
# The batches of one pass share one commit of their marks.
_BATCHES_PER_PASS = 4
# A worker fetches as many messages ahead as it can handle in this time.
_PREFETCH_SECONDS, _MAX_PREFETCH_MESSAGES = 0.25, 500
_MAX_UNACKNOWLEDGED_IDS = 10_000


class Scheduler:
    """Holds the pending messages, and picks those that may run next."""

    def __init__(self, config: ConsumerConfig, buffer: DeliveryBuffer) -> None:
        self._config, self._buffer = config, buffer
        self._waiting: OrderedDict[PendingMessage, None] = OrderedDict()
        self._seconds_per_message = 0.0
        self.dead_letter_ids: set[bytes] = set()
        """The dead letters that are being retried here."""
        self.next_due = math.inf
        """When to pick again, unless something arrives before."""

    def __len__(self) -> int:
        return len(self._waiting)

    def add_dead_letter(self, pending: PendingMessage) -> None:
        """Put the retry of a dead letter ahead of all that is waiting."""
        assert pending.dead_letter_id
        self.dead_letter_ids.add(pending.dead_letter_id)
        self._waiting[pending] = None
        self._waiting.move_to_end(pending, last=False)

    def pick(self) -> list[PendingMessage]:
        """Return messages in order of arrival, but none behind a waiting message of its key."""
        config = self._config
        for delivery in self._buffer.take_arrivals():
            self._waiting[config.identify(delivery)] = None
        limit = config.batch * _BATCHES_PER_PASS if config.batch > 1 else 1
        limit = min(limit, self._messages_in(MAX_BATCH_SECONDS))
        now, held_back, self.next_due = time.monotonic(), 0, math.inf
        picked: dict[bytes, PendingMessage] = {}
        held_ids: set[bytes] = set()
        held_keys: set[object] = set()
        lost = []
        for pending in self._waiting:
            id_, key, is_early = pending.inbox_id, pending.order_key, pending.not_before > now
            if pending.delivery.ownership.is_over:
                lost.append(pending)
            elif is_early or id_ in held_ids or (key is not None and key in held_keys):
                held_back += not pending.dead_letter_id
                held_keys.add(key)
                if is_early:
                    held_ids.add(id_)
                    self.next_due = min(self.next_due, pending.not_before)
            elif (first := picked.setdefault(id_, pending)) is not pending:
                # A duplicate waits for the next pass. If it may run then, it holds back its key.
                if first.order_key != key or not config.is_atomic:
                    held_keys.add(key)
            elif len(picked) == limit:
                break
        if picked:
            self.next_due = now
        self._buffer.held_back = held_back
        self.remove(lost, ack=False)
        return list(picked.values())

    def remove(self, messages: Iterable[PendingMessage], *, ack: bool) -> None:
        deliveries = []
        for pending in messages:
            del self._waiting[pending]
            if pending.dead_letter_id:
                self.dead_letter_ids.discard(pending.dead_letter_id)
            else:
                deliveries.append(pending.delivery)
        if deliveries:
            self._buffer.release(deliveries, ack=ack)

    def note_speed(self, count: int, seconds: float) -> None:
        """Fit the prefetch to the handler's speed, so a slow consumer leaves the rest to others."""
        latest = seconds / count
        self._seconds_per_message = (latest + (self._seconds_per_message or latest)) / 2
        self._buffer.wanted = min(self._messages_in(_PREFETCH_SECONDS), 4 * self._buffer.wanted)

    def _messages_in(self, seconds: float) -> int:
        each = max(self._seconds_per_message, seconds / _MAX_PREFETCH_MESSAGES)
        return max(int(seconds / each), 1)


class Worker(Loop):
    """What both workers do: pick messages, take in dead letters to retry, and renew leases."""

    def __init__(
        self,
        config: ConsumerConfig,
        executor: SqlExecutor | None,
        buffer: DeliveryBuffer,
        until: Until,
        is_stopping: Callable[[], bool],
    ) -> None:
        super().__init__(f"The group {config.group} on {config.topic}", until, is_stopping)
        self.config, self.executor, self.buffer = config, executor, buffer
        self.scheduler, self.token = Scheduler(config, buffer), new_token()
        if executor:
            self.leases = _WorkerLeases(executor, config.lease)
        self._poll_dead_letters_at = 0.0
        self._retrying = Upkeep(f"Retrying the dead letters of {config.group} on {config.topic}")
        self._broker_was_drained = False
        self._pauses = WritingPauses(executor)

    def run(self) -> Flow[bool]:
        renewer, retried = None, self.scheduler.dead_letter_ids
        if self.executor and not self.executor.store.in_memory:
            renewer = renewers_of(self.leases).get()[None]
            renewer.hold(self.token, min(MARK_LEASE_SECONDS, self.config.lease), retried)
        try:
            if renewer:
                yield from renewer.connect()
            return (yield from super().run())
        finally:
            if renewer:
                renewer.stop()
            try:
                yield from self.record_attempts()
                if self.executor and retried:  # or the next run would wait for their leases
                    yield from self.executor.write(dead_letters.set_lease, list(retried), 0)
            except StoreUnavailable as error:
                group = self.config.group
                logger.warning("The last attempts of %s are not recorded: %s", group, error)

    def run_pass(self) -> Flow[bool]:
        buffer = self.buffer
        if buffer.failure:
            raise buffer.failure
        # Read first, so that a drain ends only after a whole pass that began with nothing left.
        self._broker_was_drained = buffer.is_drained and buffer.is_empty
        yield from self.record_attempts()
        yield from self.sweep_inbox()
        is_due = time.monotonic() >= self._poll_dead_letters_at and not self._retrying.is_put_off
        failure = None
        if self._broker_was_drained or is_due:
            failure = yield from self._retrying.attempt(self._take_dead_letters())
        picked = first = self.scheduler.pick()
        has_worked = False
        try:
            while picked:
                buffer.in_progress = [pending.delivery for pending in picked]
                if not (yield from self.process(picked)):
                    break
                has_worked = True
                if self.until is not Until.ONE_PASS or self.is_stopping():
                    break
                # The next run will not know which messages must run alone, so a single pass goes
                # on with its own messages until each is finished or has to wait.
                picked = [pending for pending in self.scheduler.pick() if pending in first]
        finally:
            buffer.in_progress = ()
        if failure and not has_worked and self.until is not Until.STOPPED:
            raise failure  # dead letters may be due, so the run must not end as if none were
        return has_worked

    def is_drained(self) -> Flow[bool]:
        yield from ()
        return self._broker_was_drained and not self.scheduler

    def wait_for_work(self) -> Flow[None]:
        return self.buffer.wait(min(self.scheduler.next_due - time.monotonic(), _POLL_SECONDS))

    @abstractmethod
    def process(self, picked: Sequence[PendingMessage]) -> Flow[bool]:
        """Run or finish as many of these as can be, and return whether that was any."""

    @abstractmethod
    def record_attempts(self) -> Flow[None]:
        """Save the results of attempts that the store does not have yet."""

    def sweep_inbox(self) -> Flow[None]:
        yield from ()

    def ack_and_confirm(self, pending: PendingMessage) -> Flow[bool]:
        """Acknowledge a message now, and return whether the broker confirmed that."""
        answer = self.buffer.request_confirmed_ack(pending.delivery)
        while not (yield background.finished(answer, _POLL_SECONDS)):
            if self.buffer.failure or (self.is_stopping() and not self.buffer.is_connected):
                return False
        return answer.result()

    def _take_dead_letters(self) -> Flow[None]:
        """Schedule the group's dead letters that an operator has asked to retry."""
        if not (executor := self.executor):
            return
        config, scheduler = self.config, self.scheduler
        due = yield from executor.call(dead_letters.find_due, [config.group_id])
        interval = _POLL_SECONDS if due else _DEAD_LETTER_POLL_SECONDS
        self._poll_dead_letters_at = time.monotonic() + interval
        if due and len(scheduler.dead_letter_ids) < dead_letters.RETRIED_AT_ONCE:
            for row in reversed((yield from executor.write(dead_letters.take, due, config.lease))):
                if row.id not in scheduler.dead_letter_ids:
                    delivery = Delivery(dead_letters.message_of(row), None, Ownership(None), None)
                    scheduler.add_dead_letter(config.identify(delivery, row.id))


class AckFirstWorker(Worker):
    """Gives at most once. It takes one message at a time, so a death loses no more than that."""

    _unrecorded: dead_letters.DeadLetter | None = None

    def process(self, picked: Sequence[PendingMessage]) -> Flow[bool]:
        yield from self._pauses.begin()  # if the store is the broker, each ACK is a write
        config, pending, began = self.config, picked[0], time.monotonic()
        if pending.fault is not None and self.executor:
            # No handler will run, so its dead letter can precede the ACK, and survive a death.
            letter = config.dead_letter_of(pending, pending.fault, 0)
            yield from self.executor.transact(dead_letters.save, letter)
        if pending.dead_letter_id and self.executor:
            is_ours = pending.fault is not None or (
                yield from self.executor.write(dead_letters.delete, pending.dead_letter_id)
            )
        elif not (is_ours := (yield from self.ack_and_confirm(pending))):
            yield pause(_POLL_SECONDS)
            return False
        self._pauses.note_wait(writing := time.monotonic() - began)
        self.scheduler.remove([pending], ack=False)
        if not is_ours:
            return False
        error, runs = pending.fault, 0
        if error is None:
            handling = config.telemetry.trace(pending.message, Stage(config).handle(pending))
            error, runs = (yield from handling), 1
        if error is None:
            config.telemetry.count("done")
        else:
            consequence = "it is a dead letter" if self.executor else "it is lost"
            log_failure(config, pending, error, consequence)
            self._unrecorded = config.dead_letter_of(pending, error, 1) if runs else None
        self.scheduler.note_speed(1, seconds := time.monotonic() - began)
        self._pauses.end(was_busy=2 * writing > seconds)
        return True

    def record_attempts(self) -> Flow[None]:
        if self._unrecorded and self.executor:
            yield from self.executor.transact(dead_letters.save, self._unrecorded)
        self._unrecorded = None


class AckLastWorker(Worker):
    """Gives at least once, or effectively once if `make_stage` runs handlers in a transaction."""

    executor: SqlExecutor

    def __init__(
        self,
        config: ConsumerConfig,
        executor: SqlExecutor,
        buffer: DeliveryBuffer,
        until: Until,
        is_stopping: Callable[[], bool],
        make_stage: Callable[[Inbox], Stage],
    ) -> None:
        super().__init__(config, executor, buffer, until, is_stopping)
        self._inbox, self._make_stage = Inbox(config, self.token), make_stage
        self._sweep_at, self._has_counted_uptime = 0.0, False
        self._handler_outage = Outage(f"A handler of the group {config.group}")
        self._has_progressed = True
        self._sweeping = Upkeep(f"Sweeping the inbox of {config.group} on {config.topic}")
        self._has_expired_rows = False
        self._handler_seconds = 0.0
        # Attempts whose rows may still hold our mark, by inbox id.
        self._unrecorded: dict[bytes, MessageAttempt] = {}
        # Messages that finished too late for their ACK, and will come again. At least once, no
        # inbox row says that they are done, so a slow handler would get them for ever.
        self._unacknowledged: dict[bytes, None] = {}

    def process(self, picked: Sequence[PendingMessage]) -> Flow[bool]:
        if returned := [each for each in picked if each.inbox_id in self._unacknowledged]:
            for pending in returned:
                del self._unacknowledged[pending.inbox_id]
            yield from self._finish(returned)
            return True
        if unrecorded := [each for each in picked if each.inbox_id in self._unrecorded]:
            _postpone(unrecorded, _POLL_SECONDS)
            return False
        yield from self._pauses.begin()
        began, self._handler_seconds = time.monotonic(), 0.0
        # Until the store answers, any of these rows may hold our mark.
        self._unrecorded |= (in_doubt := {each.inbox_id: MessageAttempt(each) for each in picked})
        plan = yield from self.executor.call(self._inbox.mark_in_flight, picked)
        self._pauses.note_wait(time.monotonic() - began)
        self._note_recorded(in_doubt)
        self._unrecorded |= {attempt.pending.inbox_id: attempt for attempt in plan.attempts}
        _postpone(plan.busy, _POLL_SECONDS)
        for attempt in plan.given_up:
            log_failure(self.config, attempt.pending, attempt.error, "it is a dead letter")
        self.config.telemetry.count("duplicate", len(plan.done))
        dead = [*plan.dead, *(attempt.pending for attempt in plan.given_up)]
        yield from self._finish(plan.done)
        yield from self._finish(dead, is_dead=True)
        for pending in plan.reused:  # the next pass makes it a dead letter
            self.config.set_apart(pending)
        yield from self._run_attempts(plan.attempts)
        was_mostly_writing = time.monotonic() - began > 2 * self._handler_seconds
        self._pauses.end(was_busy=self.config.is_atomic or was_mostly_writing)
        return bool(plan.attempts or plan.done or plan.reused or dead)

    def record_attempts(self) -> Flow[None]:
        if attempts := list(self._unrecorded.values()):
            locked = yield from self.executor.transact(self._inbox.record, attempts)
            self._note_recorded(self._unrecorded.keys() - locked)

    def sweep_inbox(self) -> Flow[None]:
        # No row can be marked before the group's uptime is known. The rest can wait.
        if self._sweeping.is_put_off and self._inbox.expires:
            return
        if (
            failure := (yield from self._sweeping.attempt(self._sweep()))
        ) and not self._inbox.expires:
            raise failure

    def _sweep(self) -> Flow[None]:
        interval, is_connected = sweep_interval(self.config.retention), self.buffer.is_connected
        if time.monotonic() >= self._sweep_at or (is_connected and not self._has_counted_uptime):
            yield from self.executor.call(self._inbox.count_uptime, interval, is_connected)
            self._sweep_at = time.monotonic() + interval
            self._has_counted_uptime, self._has_expired_rows = is_connected, True
        if self._has_expired_rows:
            self._has_expired_rows = yield from self.executor.transact(self._inbox.sweep)

    def _run_attempts(self, attempts: Sequence[MessageAttempt]) -> Flow[None]:
        """Run batches until one has a message that did not finish, and acknowledge the rest."""
        config, outage = self.config, None
        finished: list[PendingMessage] = []
        if not config.is_atomic:  # no row lock shows that these are still running
            self.leases.marked_ids = [attempt.pending.inbox_id for attempt in attempts]
        try:
            for start in range(0, len(attempts), config.batch):
                if len(finished) < start or self.is_stopping():
                    break
                batch = attempts[start : start + config.batch]
                outage = yield from self._run_batch(batch, finished)
        finally:
            self.leases.marked_ids = []
            config.telemetry.count("done", len(finished))
            self._note_unacknowledged(finished)
            yield from self._finish(finished)
        if outage and not finished and self.until is Until.ONE_PASS:
            raise StoreUnavailable(outage)
        if outage:
            seconds = self._handler_outage.note(outage)
            # While no message gets through, trying thousands would only add to the trouble.
            if not (self._has_progressed or finished):
                yield pause(seconds)
            self._has_progressed = False
        elif any(pending.outages for pending in finished):
            self._handler_outage.end()
        self._has_progressed |= bool(finished)
        try:
            yield from self.record_attempts()
        except StoreUnavailable:
            # A handler with a connection of its own has most likely failed of this same outage.
            for attempt in () if config.is_atomic else attempts:
                if attempt.result in (AttemptResult.FAILED, AttemptResult.DEAD):
                    attempt.result = AttemptResult.NOT_RUN
            raise

    def _run_batch(
        self, attempts: Sequence[MessageAttempt], finished: list[PendingMessage]
    ) -> Flow[str | None]:
        """Add the messages that succeed to `finished`, and return any outage that a handler met."""
        batch = BatchRun(self.config, attempts, self._make_stage(self._inbox))
        began = time.monotonic()

        def must_give_way() -> bool:
            self._pauses.note_wait(time.monotonic() - began)
            return self._pauses.is_due()

        try:
            yield from batch.run(self.is_stopping, must_give_way)
        finally:
            if batch.is_committed:
                finished += (attempt.pending for attempt in batch.succeeded)
            if batch.is_committed and self.config.is_atomic:
                self._note_recorded([attempt.pending.inbox_id for attempt in attempts])
            if batch.runs:
                self.scheduler.note_speed(batch.runs, batch.seconds)
                self._handler_seconds += batch.seconds
        if batch.has_given_way:
            yield from self._pauses.pause()
            return (yield from self._run_batch(attempts, finished))
        return batch.outage

    def _finish(self, messages: Sequence[PendingMessage], *, is_dead: bool = False) -> Flow[None]:
        """Acknowledge those that came from the broker, and delete the dead letters of the rest."""
        self.scheduler.remove([each for each in messages if not each.dead_letter_id], ack=True)
        spent: list[bytes] = []
        for pending in messages:
            if not pending.dead_letter_id:
                continue
            # A processor's outputs are published by the ACK, even where the broker needs none.
            has_outputs = bool(pending.delivery.outputs)
            if has_outputs and not (yield from self.ack_and_confirm(pending)):
                pending.delivery.outputs, pending.fault = (), pending.delivery.fault
                _postpone([pending], _DEAD_LETTER_POLL_SECONDS)
                continue
            self.scheduler.remove([pending], ack=False)
            if is_dead and pending.dead_letter_id == pending.inbox_id:  # it has been replaced
                continue
            if has_outputs:  # at once, or a death would publish them again
                yield from self.executor.write(dead_letters.delete, pending.dead_letter_id)
            else:
                spent.append(pending.dead_letter_id)
        if spent:
            yield from self.executor.write(dead_letters.delete_all, spent)

    def _note_unacknowledged(self, finished: Sequence[PendingMessage]) -> None:
        if not (self.config.is_atomic or self.config.has_outputs):
            late = (each.inbox_id for each in finished if each.delivery.ownership.is_over)
            self._unacknowledged |= dict.fromkeys(late)
        while len(self._unacknowledged) > _MAX_UNACKNOWLEDGED_IDS:
            del self._unacknowledged[next(iter(self._unacknowledged))]

    def _note_recorded(self, inbox_ids: Iterable[bytes]) -> None:
        for id_ in inbox_ids:
            del self._unrecorded[id_]


def _postpone(messages: Sequence[PendingMessage], seconds: float) -> None:
    for pending in messages:
        pending.not_before = time.monotonic() + seconds


# The ids of the inbox rows, and of the dead letters, that one renewal covers.
_Renewal = tuple[list[bytes], list[bytes]]


class _WorkerLeases(LeaseBackend[_Renewal]):
    """Shows other consumers that work which no row lock covers is still going on.

    It renews the marks of a handler that has no transaction, and the dead letters being retried.
    """

    def __init__(self, executor: SqlExecutor, lease: float) -> None:
        self.store, self._executor, self._lease = executor.store, executor, lease
        self.marked_ids: list[bytes] = []

    def renewal(self, held: set[bytes]) -> _Renewal:
        return self.marked_ids, list(held)

    def send(self, commands: Sequence[_Renewal]) -> Flow[list[None]]:
        for renewal in filter(any, commands):
            yield from self._executor.write(self._renew, *renewal, kind=PoolKind.RENEWALS)
        return [None] * len(commands)

    def report(self, command: _Renewal, reply: None) -> None:
        pass

    def _renew(self, db: Connection, marked: list[bytes], retried: list[bytes]) -> None:
        renew_marks(db, marked)
        dead_letters.set_lease(db, retried, self._lease)
