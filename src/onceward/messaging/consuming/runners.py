"""Running handlers: a job is a list of marked messages, and a runner works through jobs in turn.

With a concurrency of 1 the worker is the only runner. With more, each is a thread or a task, and a
job has the messages of one key, so that a slow handler holds up no other key.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from onceward.errors import StoreUnavailable, UnreadableMessage
from onceward.messaging.brokers.base import Guarantee
from onceward.messaging.consuming.config import ConsumerConfig
from onceward.messaging.consuming.failures import OUTAGES, AttemptResult, Ending, MessageAttempt
from onceward.messaging.consuming.stages import CallLost, Invocation, Stage
from onceward.messaging.database import WritingPauses
from onceward.runtime import background
from onceward.runtime.flow import Flow, arun, pause, run
from onceward.runtime.service import FATAL, Outage

# A job starts no further call after this long, so that its messages are soon acknowledged.
MAX_JOB_SECONDS = 0.15
# The worker keeps enough jobs ready for this long, so that no runner waits for its next pass.
_READY_SECONDS, _MAX_READY_JOBS = 0.04, 250
_CLOSING_POLL_SECONDS = 0.1


class Call(NamedTuple):
    """One call of a handler, on one message or a batch."""

    job: "Job"
    attempts: list[MessageAttempt]
    is_watched: bool
    """Whether a death during this call must count against its message."""

    @property
    def ids(self) -> list[bytes]:
        return [each.pending.inbox_id for each in self.attempts]

    @property
    def may_chain(self) -> bool:
        is_apart = self.is_watched or self.attempts[0].pending.must_commit_alone
        return not (is_apart or self.job.config.batch == 1)


class Job:
    """Gives out its calls in order, and leaves out the rest of a key that has met a failure."""

    def __init__(
        self,
        config: ConsumerConfig,
        attempts: Sequence[MessageAttempt],
        mark_alone: Callable[[MessageAttempt, bool], Flow[None]],
    ) -> None:
        self.config, self.attempts, self.mark_alone = config, attempts, mark_alone
        self.is_exclusive = config.concurrency > 1 and any(a.is_suspect(config) for a in attempts)
        """Whether no other job may run beside it, so that a death can be blamed."""
        self._is_acknowledged = config.guarantee is Guarantee.AT_MOST_ONCE
        self._left = deque(attempts)
        self._stopped_keys: set[object] = set()
        self._began: float | None = None
        self.runs, self.seconds = 0, 0.0

    def next_call(self, is_stopping: bool) -> Call | None:
        """Return the next call. It stays the next until `finish` or `fail`."""
        config, left = self.config, self._left
        if (is_stopping or self.seconds > MAX_JOB_SECONDS) and not self._is_acknowledged:
            return None
        attempts: list[MessageAttempt] = []
        limit, is_watched = config.batch if config.handler.takes_batch else 1, False
        while left and len(attempts) < limit:
            pending = left[0].pending
            if self._is_acknowledged:
                attempts.append(left.popleft())
                continue
            if pending.order_key in self._stopped_keys or pending.delivery.ownership.is_over:
                self._stop([left.popleft()])
                continue
            watched = left[0].must_be_watched(config)
            limit = 1 if watched else min(limit, pending.batch_limit)
            if len(attempts) < limit:
                attempts.append(left.popleft())
                is_watched = watched
        left.extendleft(reversed(attempts))
        return Call(self, attempts, is_watched) if attempts else None

    def start(self) -> None:
        if self._began is None:
            self._began = time.monotonic()

    def finish(self, call: Call) -> None:
        """Take note that a call has returned. It may still fail to commit."""
        for attempt in call.attempts:
            self._left.popleft()
            attempt.result = AttemptResult.SUCCEEDED
        self.runs += len(call.attempts)
        self.seconds = time.monotonic() - (self._began or 0)

    def fail(self, call: Call, error: BaseException, ending: Ending | None = None) -> None:
        """After `finish`, take note of a call's error. A batch is split, to find whose it is."""
        attempts = call.attempts
        is_final = ending in (Ending.CUT, Ending.FORCED) or isinstance(error, OUTAGES)
        is_split = len(attempts) > 1 and not (is_final or self._is_acknowledged)
        for attempt in attempts:
            if ending is Ending.UNCLEAR:
                attempt.result, attempt.pending.must_commit_alone = AttemptResult.NOT_RUN, True
            elif is_split:
                attempt.result = AttemptResult.NOT_RUN
                attempt.pending.batch_limit = (len(attempts) + 1) // 2
            else:
                attempt.result, attempt.error, attempt.ending = AttemptResult.FAILED, error, ending
        if is_split and not ending:
            self._left.extendleft(reversed(attempts))
        else:
            self._stop(attempts)
        if isinstance(error, OUTAGES):  # trying the rest would only add to the trouble
            self.cancel()

    def void(self, call: Call) -> None:
        """After `finish`, take note that a call's run does not count."""
        for attempt in call.attempts:
            attempt.result = AttemptResult.NOT_RUN

    def cancel(self) -> None:
        """Leave the rest to a later pass."""
        if not self._is_acknowledged:
            self._left.clear()

    def _stop(self, attempts: Sequence[MessageAttempt]) -> None:
        self._stopped_keys |= {each.pending.order_key for each in attempts} - {None}


class Runners:
    """The queue of jobs that are ready, and the threads or tasks that take them."""

    def __init__(
        self,
        concurrency: int,
        is_async: bool,
        make_runner: Callable[["Runners"], "Runner"],
        wake_worker: Callable[[], None],
    ) -> None:
        self.concurrency, self._is_async = concurrency, is_async
        self._make_runner, self._wake_worker = make_runner, wake_worker
        self._lock = threading.Lock()
        self._ready: deque[Job] = deque()
        self._finished: list[Job] = []
        self._running, self._is_exclusive, self._is_closing = 0, False, False
        self._idle: list[Future[None]] = []
        self._started: list[background.Job[None]] = []
        self._job_seconds = 0.0
        self._wanted_ready = 0
        self.failure: BaseException | None = None
        """The error that ended a runner, for the worker to raise."""

    # The worker calls these.

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return bool(self._running or self._ready or self._finished)

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    @property
    def free(self) -> int:
        """How many more jobs would start at once."""
        with self._lock:
            return max(self.concurrency - self._running - len(self._ready), 0)

    @property
    def room(self) -> int:
        """How many more jobs would start soon."""
        with self._lock:
            return max(self.concurrency + self._wanted_ready - self._running - len(self._ready), 0)

    def submit(self, jobs: Sequence[Job]) -> Flow[None]:
        """Have these jobs run. With a concurrency of 1, they run before this returns."""
        with self._lock:
            self._ready += jobs
            wanted = min(self._running + len(self._ready), self.concurrency)
        if self.concurrency == 1:
            yield from self._make_runner(self).run() if wanted else ()
            return
        self._wake_runners()
        while len(self._started) < wanted:
            self._started.append(
                background.in_task(arun(self._serve()))
                if self._is_async
                else background.in_thread(lambda: run(self._serve()))
            )

    def take_finished(self) -> list[Job]:
        with self._lock:
            jobs, self._finished = self._finished, []
        if self.concurrency > 1 and (times := [job.seconds for job in jobs if job.runs]):
            latest = sum(times) / len(times)
            self._job_seconds = (latest + 3 * (self._job_seconds or latest)) / 4
            wanted = self.concurrency * _READY_SECONDS / max(self._job_seconds, 1e-6)
            self._wanted_ready = min(int(wanted), _MAX_READY_JOBS)
        return jobs

    def close(self) -> None:
        """Have each runner end when no job is ready."""
        with self._lock:
            self._is_closing = True
            idle, self._idle = self._idle, []
        for each in idle:
            each.set_result(None)

    def wait(self, meanwhile: Callable[[], Flow[object]]) -> Flow[None]:
        """After `close`, wait until every job has been handed back."""
        for started in self._started:
            while not (yield background.finished(started, _CLOSING_POLL_SECONDS)):
                yield from meanwhile()
        yield from self._make_runner(self).run()

    # The runners call these.

    def take(self) -> Job | None:
        with self._lock:
            if not self._may_start():
                return None
            job = self._ready.popleft()
            self._running, self._is_exclusive = self._running + 1, job.is_exclusive
            return job

    def hand_back(self, job: Job) -> None:
        with self._lock:
            self._finished.append(job)
            self._running, self._is_exclusive = self._running - 1, False
            is_running_low = len(self._ready) <= self._wanted_ready // 2
        if job.is_exclusive:
            self._wake_runners()
        if is_running_low:
            self._wake_worker()

    def _may_start(self) -> bool:
        must_wait = self._is_exclusive or (self._ready and self._ready[0].is_exclusive)
        return bool(self._ready and not (must_wait and self._running))

    def _wake_runners(self) -> None:
        with self._lock:
            woken = [self._idle.pop() for _ in range(min(len(self._ready), len(self._idle)))]
        for each in woken:
            each.set_result(None)

    def _serve(self) -> Flow[None]:
        runner, outage = self._make_runner(self), Outage("A handler's transaction")
        try:
            while True:
                try:
                    yield from runner.run()
                    outage.end()
                except StoreUnavailable as error:
                    yield pause(outage.note(error))
                with self._lock:
                    if self._is_closing:
                        return
                    if self._may_start():
                        continue
                    self._idle.append(wakeup := Future[None]())
                yield from background.until_done(wakeup)
        except BaseException as error:
            self.failure = self.failure or error
            self._wake_worker()
        finally:
            runner.on_exit()


class Runner:
    """Runs the jobs that are ready, chaining their calls on one stage for as long as it can."""

    def __init__(
        self,
        queue: Runners,
        make_stage: Callable[[], Stage],
        is_stopping: Callable[[], bool],
        pauses: WritingPauses | None,
        on_exit: Callable[[], None],
    ) -> None:
        """`pauses` is for a stage that takes SQLite's write lock. A thread ends with `on_exit`."""
        self._queue, self._make_stage, self._is_stopping = queue, make_stage, is_stopping
        self._pauses, self.on_exit = pauses, on_exit
        self._jobs: deque[Job] = deque()
        self._undurable: list[MessageAttempt] = []

    def run(self) -> Flow[None]:
        """Work until no job is ready."""
        try:
            while True:
                self._hand_back_until(call := self._next_call())
                if call:
                    yield from self._run_chain(call)
                elif not self._take():  # an exclusive job may have waited for ours
                    return
        finally:
            self._hand_back_until(None)

    def _next_call(self) -> Call | None:
        is_stopping = self._is_stopping()
        for job in self._jobs:
            if call := job.next_call(is_stopping):
                return call
        while taken := self._take():
            if call := taken.next_call(is_stopping):
                return call
        return None

    def _take(self) -> Job | None:
        if job := self._queue.take():
            self._jobs.append(job)
        return job

    def _hand_back_until(self, call: Call | None) -> None:
        while self._jobs and not (call and self._jobs[0] is call.job):
            self._undurable = []  # the worker confirms those, so that no key waits for ours
            self._queue.hand_back(self._jobs.popleft())

    def _run_chain(self, call: Call) -> Flow[None]:
        if call.is_watched:
            yield from call.job.mark_alone(call.attempts[0], True)
        stage, began = self._make_stage(), time.monotonic()
        self._undurable, must_give_way = [], False
        try:
            if not (yield from stage.open(call.ids)):
                return call.job.cancel()
            if self._pauses:
                self._pauses.note_wait(time.monotonic() - began)
                must_give_way = self._pauses.is_due()
            following = None if must_give_way else call
            while following:
                following = yield from self._run_call(stage, following)
        finally:
            yield from stage.close()
        if call.is_watched and not call.job.config.is_atomic:  # a transaction has done this
            try:
                yield from call.job.mark_alone(call.attempts[0], False)
            except StoreUnavailable:
                if call.attempts[0].result is AttemptResult.FAILED:  # most likely of this outage
                    call.job.void(call)
                raise
        if self._pauses and must_give_way:
            yield from self._pauses.pause()
        return None

    def _run_call(self, stage: Stage, call: Call) -> Flow[Call | None]:
        """Run a call that the stage has claimed, and return the next one if it is claimed too."""
        job, error = call.job, None
        try:
            error = yield from self._run_handler(stage, call)
            if error is not None:
                job.fail(call, error)
            may_chain = error is None and stage.may_chain and call.may_chain
            if not (may_chain and (following := self._next_call()) and following.may_chain):
                yield from stage.commit(has_succeeded=error is None)
                self._note_durable(call.attempts if error is None else ())
                return None
            is_claimed = yield from stage.chain(following.ids)
        except CallLost as lost:
            # The earlier calls may be undone too, so their keys must not go on yet.
            if error is None:
                job.fail(call, lost.cause, lost.ending)
            job.cancel()
            return None
        self._undurable += call.attempts
        if stage.is_chain_durable:
            self._note_durable(())
        if not is_claimed:
            job.cancel()
            following.job.cancel()
            return None
        self._hand_back_until(following)
        return following

    def _run_handler(self, stage: Stage, call: Call) -> Flow[Exception | None]:
        job, config, first = call.job, call.job.config, call.attempts[0].pending
        job.start()
        try:
            try:
                messages = [config.lend(each.pending, each.runs + 1) for each in call.attempts]
                given = messages if config.handler.takes_batch else messages[0]
                running = stage.run(Invocation(config.handler.function, (given,), first.inbox_id))
                error = yield from config.telemetry.trace(first.message, running)
            finally:
                job.finish(call)
        except UnreadableMessage as unreadable:  # a validator has changed its mind
            raise CallLost(unreadable, Ending.REFUSED) from None
        except CallLost:
            raise
        except FATAL:
            job.void(call)
            raise
        except BaseException as fatal:
            job.fail(call, fatal)
            raise
        if config.has_outputs and error is None:
            first.delivery.outputs = stage.result  # type: ignore[assignment]
        return error

    def _note_durable(self, attempts: Sequence[MessageAttempt]) -> None:
        for attempt in (*self._undurable, *attempts):
            attempt.is_durable = True
        self._undurable = []
