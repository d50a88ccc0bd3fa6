"""What a worker does for one topic: it admits messages as jobs, and settles their results.

`AckFirst` acknowledges a message and then has it run. `AckLast` marks messages in the inbox, has
them run, and acknowledges them when they are done, parked or dead.
"""

import contextlib
import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from onceward.errors import OncewardError, StoreUnavailable, UnreadableMessage
from onceward.messaging import dead_letters, holds
from onceward.messaging.consuming import failures
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.failures import AttemptResult, Judge, MessageAttempt
from onceward.messaging.consuming.fetcher import DeliveryBuffer
from onceward.messaging.consuming.inbox import Inbox, Plan
from onceward.messaging.consuming.runners import Job, Runners
from onceward.messaging.consuming.scheduler import Scheduler
from onceward.messaging.consuming.stages import CallLost, Invocation, Stage
from onceward.messaging.consuming.stored import StoredWork
from onceward.runtime import background
from onceward.runtime.flow import Flow, pause
from onceward.runtime.service import Upkeep
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.sweep import sweep_interval

POLL_SECONDS = 0.1
_BLOCKED_POLL_SECONDS = 1.0
_MAX_UNACKNOWLEDGED_IDS = 10_000
# A dead letter is saved without `on_dead_letter` if that has killed the process this often.
_MAX_DEATHS_WITH_HOOK = failures.MAX_DEATHS + 2
_MAX_HOOK_OUTAGES = 10


@dataclass(eq=False)
class Topic(ABC):
    config: ConsumerConfig
    executor: SqlExecutor | None
    buffer: DeliveryBuffer
    _token: str
    _is_stopping: Callable[[], bool]
    _make_hook_stage: Callable[[], Stage]

    def __post_init__(self) -> None:
        config, executor = self.config, self.executor
        self._inbox, self.judge = Inbox(config, self._token), Judge(config)
        self.stored = executor and StoredWork(config, executor, self._inbox.unpark)
        self.scheduler = Scheduler(config, self.buffer, self._note_stored_removal)
        self._unrecorded: dict[MessageAttempt, None] = {}
        """The attempts whose results the store does not have yet."""
        self._passed_at = 0.0
        self.finished = 0
        """How many messages have succeeded."""

    @property
    def next_due(self) -> float:
        """When it has work again, unless something happens before."""
        breaker, poll_at = self.judge.breaker, self.stored.poll_at if self.stored else math.inf
        moments = [breaker.probe_at] * breaker.is_open + [poll_at, self.scheduler.next_due]
        # What was due before the last pass waits for a job to end, which wakes the worker anyway.
        return min((each for each in moments if each > self._passed_at), default=math.inf)

    @property
    def running_ids(self) -> list[bytes]:
        """The inbox rows whose marks must be renewed. Any thread may ask."""
        return []

    @property
    def has_unsaved_results(self) -> bool:
        return bool(self._unrecorded)

    def take_work(self, *, now: bool) -> Flow[None]:
        """Schedule what has come from the broker, and what is due in the store."""
        self._passed_at = time.monotonic()
        self.scheduler.take_arrivals()
        if self.stored:
            room = self.scheduler.room_for_stored
            if self.judge.breaker.is_open:
                room = int(not self.scheduler.has_stored)
            self.scheduler.add_stored((yield from self.stored.take(room, now=now)))

    def is_drained(self, patience: float) -> Flow[bool]:
        """Return whether a drain has nothing to wait for, if the broker has nothing more."""
        if not self.scheduler.has_only_late_messages(patience):
            return False
        return not self.stored or (yield from self.stored.is_idle(patience))

    def is_paused_for(self, seconds: float) -> bool:
        opened_at = self.judge.breaker.opened_at
        return opened_at is not None and time.monotonic() >= opened_at + seconds

    @abstractmethod
    def admit(self, queue: Runners, jobs: list[Job]) -> Flow[bool]:
        """Add the jobs that may run now, also if this raises. Return whether it did any work."""

    @abstractmethod
    def note_results(self, job: Job) -> None:
        """Take note of a job that has ended."""

    @abstractmethod
    def settle(self) -> Flow[None]:
        """Save the results that the store does not have yet, and acknowledge what is finished."""

    def sweep(self) -> Flow[None]:
        yield from ()

    def _jobs_of(self, attempts: Sequence[MessageAttempt], queue: Runners) -> list[Job]:
        dealt = self.scheduler.jobs_of([each.pending for each in attempts], queue.free)
        return [Job(self.config, [attempts[at] for at in job], self._mark_alone) for job in dealt]

    def _mark_alone(self, attempt: MessageAttempt, is_alone: bool) -> Flow[None]:
        yield from ()

    def _ack_and_confirm(self, messages: Sequence[PendingMessage]) -> Flow[list[bool]]:
        """Acknowledge messages now, and return for each whether the broker confirmed that."""
        buffer = self.buffer
        answers = [buffer.request_confirmed_ack(each.delivery) for each in messages]
        while answers and not (yield background.finished(answers[-1], POLL_SECONDS)):
            if buffer.failure or (self._is_stopping() and not buffer.is_connected):
                break
        return [answer.done() and answer.result() for answer in answers]

    def _run_hook(self, attempt: MessageAttempt, save: Callable[[Connection], bool]) -> Flow[None]:
        """Commit `on_dead_letter` with the dead letter that `save` writes, unless that is False.

        If it fails, the attempt says so, and its dead letter is still to be saved.
        """
        config, pending, cause = self.config, attempt.pending, attempt.error
        assert config.on_dead_letter
        if isinstance(cause, str):
            cause = (UnreadableMessage if cause == pending.fault else OncewardError)(cause)
        stage, ending = self._make_hook_stage(), None
        error: Exception | None = OncewardError("the process died in on_dead_letter")
        attempt.is_handled = True
        try:
            if attempt.deaths < _MAX_DEATHS_WITH_HOOK:
                yield from self._mark_alone(attempt, True)
                if not (yield from stage.open((), save)):
                    attempt.is_handled = None
                    return None
                message = config.lend_dead(pending, attempt.runs)
                call = Invocation(config.on_dead_letter, (message, cause), pending.inbox_id + b"!")
                if (error := (yield from stage.run(call))) is None:
                    return (yield from stage.commit(has_succeeded=True))
        except CallLost as lost:
            error, ending = lost.cause, lost.ending
        except BaseException:
            attempt.is_handled = None
            raise
        finally:
            yield from stage.close()
        assert error is not None
        if failures.is_passing(error, ending) and pending.hook_outages < _MAX_HOOK_OUTAGES:
            attempt.is_handled, pending.hook_outages = None, pending.hook_outages + 1
            raise StoreUnavailable(f"on_dead_letter met {type(error).__name__} on {pending}")
        failures.note_failed_hook(config, attempt, error)
        return None

    def _note_stored_removal(self, pending: PendingMessage, is_finished: bool) -> None:
        assert self.stored
        self.stored.note_removal(pending, is_finished)
        if pending.dead_letter_id and self.config.has_outputs:
            self.scheduler.unblock()
        self.buffer.worker_wakeup.set()


class AckFirst(Topic):
    """Gives at most once. It takes only what can start at once, so a death loses no more."""

    def admit(self, queue: Runners, jobs: list[Job]) -> Flow[bool]:
        picked, ours = self.scheduler.pick(queue), list[MessageAttempt]()
        try:
            for pending in picked:
                if pending.fault is not None:
                    # No handler will run, so its dead letter can precede the ACK, and survive a
                    # death.
                    attempt = MessageAttempt(
                        pending, result=AttemptResult.DEAD, error=pending.fault
                    )
                    yield from self._save(attempt)
            fetched = [each for each in picked if each.is_from_broker]
            answers = yield from self._ack_and_confirm(fetched)
            ours += (
                MessageAttempt(each) for each, yes in zip(fetched, answers, strict=True) if yes
            )
            for pending in picked:
                if not pending.is_from_broker and (yield from self._take_from_store(pending)):
                    ours.append(MessageAttempt(pending))
        finally:
            jobs += self._start(ours, queue)
            self.scheduler.land({*picked} - {each.pending for each in ours})
        if picked and not ours:
            yield pause(POLL_SECONDS)
        return bool(ours)

    def note_results(self, job: Job) -> None:
        for attempt in job.attempts:
            if attempt.result is AttemptResult.SUCCEEDED:
                self.finished += 1
                self.config.telemetry.count("done")
            elif attempt.result is AttemptResult.FAILED:
                attempt.result, attempt.runs = AttemptResult.DEAD, 1
                self._log(attempt)
                self._unrecorded[attempt] = None
        self._remove([attempt.pending for attempt in job.attempts])

    def settle(self) -> Flow[None]:
        for attempt in [*self._unrecorded]:
            yield from self._save(attempt)
            del self._unrecorded[attempt]
        if self.stored:
            yield from self.stored.give_back()

    def _take_from_store(self, pending: PendingMessage) -> Flow[bool]:
        """Delete a dead letter before it runs, and return whether it is ours."""
        assert self.executor
        assert self.stored
        if pending.fault is not None:
            return True
        if not (id_ := pending.dead_letter_id):  # it was parked under the group's earlier delivery
            return True
        if not (is_ours := (yield from self.executor.write(dead_letters.delete, id_))):
            self.stored.postpone(pending, 0)
        return is_ours

    def _start(self, ours: Sequence[MessageAttempt], queue: Runners) -> list[Job]:
        unreadable = [each for each in ours if each.pending.fault is not None]
        for attempt in unreadable:
            attempt.error = attempt.pending.fault or ""
            self._log(attempt)
        self._remove([attempt.pending for attempt in unreadable])
        return self._jobs_of([each for each in ours if each.pending.fault is None], queue)

    def _remove(self, messages: Sequence[PendingMessage]) -> None:
        # A dead letter has been deleted already, and a new one may have its id.
        for is_finished in (True, False):
            some = [each for each in messages if (not each.dead_letter_id) == is_finished]
            self.scheduler.remove(some, is_finished=is_finished, ack=False)

    def _save(self, attempt: MessageAttempt) -> Flow[None]:
        config = self.config

        def save_if_unhandled(db: Connection) -> bool:
            if is_new := not dead_letters.is_handled(db, attempt.pending.inbox_id):
                dead_letters.save(db, attempt.dead_letter(config))
            return is_new

        if attempt.needs_hook(config):
            yield from self._run_hook(attempt, save_if_unhandled)
        if self.executor and not (attempt.is_handled or attempt.needs_hook(config)):
            yield from self.executor.transact(dead_letters.save, attempt.dead_letter(config))

    def _log(self, attempt: MessageAttempt) -> None:
        consequence = "it is a dead letter" if self.executor else "it is lost"
        failures.log_failure(self.config, attempt, consequence)


class AckLast(Topic):
    """Gives at least once, or effectively once if the runners' stages are transactions."""

    executor: SqlExecutor
    stored: StoredWork

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sweep_at, self._has_counted_uptime, self._has_expired_rows = 0.0, False, False
        self._sweeping = Upkeep(f"{self.config}, sweeping its inbox,")
        self._running: set[MessageAttempt] = set()
        self._durable: list[PendingMessage] = []
        # Messages that finished too late for their ACK, and will come again. At least once, no
        # inbox row says that they are done, so a slow handler would get them for ever.
        self._unacknowledged: dict[object, None] = {}

    @property
    def running_ids(self) -> list[bytes]:
        if self.config.is_atomic:  # a row lock shows that it is running
            return []
        return [attempt.pending.inbox_id for attempt in self._running.copy()]

    def admit(self, queue: Runners, jobs: list[Job]) -> Flow[bool]:
        scheduler, breaker = self.scheduler, self.judge.breaker
        if breaker.is_open and (self._running or time.monotonic() < breaker.probe_at):
            return False
        picked = scheduler.pick(queue, is_probe=breaker.is_open)
        if self._unacknowledged and (
            returned := [each for each in picked if _copy_id(each) in self._unacknowledged]
        ):
            for pending in returned:
                del self._unacknowledged[_copy_id(pending)]
            scheduler.land(picked)
            yield from self._finish(returned)
            return True
        if not picked:
            return False
        try:
            plan = yield from self.executor.call(
                self._inbox.mark_in_flight, picked, breaker.is_open
            )
        except BaseException:
            # Until the store answers, any of these rows may hold our mark.
            self._unrecorded |= dict.fromkeys(map(MessageAttempt, picked))
            raise
        self._running.update(plan.attempts)
        jobs += self._jobs_of(plan.attempts, queue)
        self._unrecorded |= dict.fromkeys(plan.given_up)
        scheduler.land({*picked} - {each.pending for each in (*plan.attempts, *plan.given_up)})
        yield from self._follow(plan)
        return plan.makes_progress

    def note_results(self, job: Job) -> None:
        self._running.difference_update(job.attempts)
        for attempt in job.attempts:
            if attempt.result is AttemptResult.FAILED:
                self.judge.decide(attempt)
            elif attempt.result is AttemptResult.SUCCEEDED:
                self.judge.note_success()
            # Its runner may still find it durable, so this is read once.
            if is_durable := attempt.is_durable:
                self._durable.append(attempt.pending)
            if not (is_durable and self.config.is_atomic):
                self._unrecorded[attempt] = None
                attempt.is_finished = is_durable

    def settle(self) -> Flow[None]:
        durable, self._durable = self._durable, []
        yield from self._finish_successes(durable)
        try:
            yield from self._record()
        except StoreUnavailable:
            # A handler with a connection of its own has most likely failed of this same outage.
            for attempt in () if self.config.is_atomic else self._unrecorded:
                if attempt.is_own_failure and not attempt.pending.hook_outages:
                    attempt.result = AttemptResult.NOT_RUN
            raise
        yield from self.stored.give_back()

    def sweep(self) -> Flow[None]:
        # No row can be marked before the group's uptime is known. The rest can wait.
        if self._sweeping.is_put_off and self._inbox.expires:
            return
        failure = yield from self._sweeping.attempt(self._sweep())
        if failure and not self._inbox.expires:
            raise failure

    def _sweep(self) -> Flow[None]:
        interval, is_connected = sweep_interval(self.config.retention), self.buffer.is_connected
        if time.monotonic() >= self._sweep_at or (is_connected and not self._has_counted_uptime):
            yield from self.executor.call(self._inbox.count_uptime, interval, is_connected)
            self._sweep_at = time.monotonic() + interval
            self._has_counted_uptime, self._has_expired_rows = is_connected, True
            yield from self.executor.transact(holds.unblock_orphans, self.config.group_id)
        if self._has_expired_rows:
            self._has_expired_rows = yield from self.executor.transact(self._inbox.sweep)

    def _mark_alone(self, attempt: MessageAttempt, is_alone: bool) -> Flow[None]:
        return self.executor.write(self._inbox.mark_alone, attempt, is_alone)

    def _follow(self, plan: Plan) -> Flow[None]:
        """Deal with the messages of a plan that do not run."""
        config, now = self.config, time.monotonic()
        for attempt in plan.given_up:
            failures.log_failure(config, attempt, "it is a dead letter")
        for pending in plan.reused:  # the next pass makes it a dead letter
            config.set_apart(pending)
        for pending in plan.busy:
            pending.not_before = now + POLL_SECONDS
        for pending, seconds in plan.waiting:
            self._wait(pending, seconds)
        for attempt in plan.parked:
            self.stored.expect(attempt.pause)
        self.scheduler.note_parked(len(plan.parked))
        if plan.busy or plan.waiting:  # so that the next pick finds when they are due
            self.buffer.worker_wakeup.set()
        config.telemetry.count("duplicate", len(plan.done))
        yield from self._finish([*plan.done, *(attempt.pending for attempt in plan.parked)])
        yield from self._finish(plan.dead, is_dead=True)

    def _wait(self, pending: PendingMessage, seconds: float) -> None:
        if not pending.is_from_broker:
            self.stored.postpone(pending, seconds)
            return
        # A processor cannot park, so the rest of the partition stays in Kafka meanwhile.
        pending.is_blocked = seconds == math.inf
        seconds = _BLOCKED_POLL_SECONDS if pending.is_blocked else seconds
        pending.not_before = time.monotonic() + seconds
        if seconds >= _BLOCKED_POLL_SECONDS:
            pending.delivery.ownership.pause_until(pending.not_before + _BLOCKED_POLL_SECONDS)

    def _record(self) -> Flow[None]:
        config, inbox = self.config, self._inbox
        for attempt in [each for each in self._unrecorded if each.needs_hook(config)]:
            yield from self._run_hook(attempt, functools.partial(inbox.give_up, attempt=attempt))
        if not (attempts := [*self._unrecorded]):
            return
        later: set[MessageAttempt] = set()
        if all(attempt.is_finished for attempt in attempts):
            yield from self.executor.write(inbox.forget, attempts)
        elif not (
            inbox.may_confirm(attempts) and (yield from self.executor.call(inbox.confirm, attempts))
        ):
            later = yield from self.executor.transact(inbox.record, attempts)
        self._unrecorded = {attempt: None for attempt in attempts if attempt in later}
        # A failure is acknowledged in a later pass, when its mark finds it parked or dead.
        saved = [each for each in attempts if not (each.is_finished or each in later)]
        self.scheduler.land(each.pending for each in saved)
        if not all(each.is_confirmed for each in saved):
            self.buffer.worker_wakeup.set()
        yield from self._finish_successes([each.pending for each in saved if each.is_confirmed])

    def _finish_successes(self, messages: Sequence[PendingMessage]) -> Flow[None]:
        config = self.config
        self.finished += len(messages)
        config.telemetry.count("done", len(messages))
        if not (config.is_atomic or config.has_outputs):
            late = (_copy_id(each) for each in messages if each.delivery.ownership.is_over)
            self._unacknowledged |= dict.fromkeys(late)
        while len(self._unacknowledged) > _MAX_UNACKNOWLEDGED_IDS:
            del self._unacknowledged[next(iter(self._unacknowledged))]
        return self._finish(messages)

    def _finish(self, messages: Sequence[PendingMessage], *, is_dead: bool = False) -> Flow[None]:
        """Acknowledge those that came from the broker, and have the rest deleted from the store."""
        # A processor's outputs are published by the ACK, even where the broker needs none.
        unsent = [each for each in messages if not each.is_from_broker and each.delivery.outputs]
        replaced = [each for each in messages if is_dead and each.dead_letter_id == each.inbox_id]
        apart = {*unsent, *replaced}
        self.scheduler.remove([m for m in messages if m not in apart], is_finished=True, ack=True)
        self.scheduler.remove(replaced, is_finished=False, ack=False)
        for pending in unsent:
            if all((yield from self._ack_and_confirm([pending]))):
                self.scheduler.remove([pending], is_finished=True, ack=False)
                with contextlib.suppress(StoreUnavailable):  # at once, or a death publishes again
                    yield from self.stored.give_back()
            else:
                pending.delivery.outputs, pending.fault = (), pending.delivery.fault
                pending.not_before = time.monotonic() + _BLOCKED_POLL_SECONDS
                self.scheduler.land([pending])


def _copy_id(pending: PendingMessage) -> object:
    """Return what a redelivery of this message has too, and a new message of its id has not."""
    return pending.inbox_id, pending.fingerprint, pending.delivery.location
