"""The worker, which takes each message from its arrival in a buffer to its acknowledgement.

On each pass, and for each topic, it settles the jobs that have ended, takes in new messages, and
admits those that may run as jobs for the runners. Only the runners' work is concurrent.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

from onceward.errors import StoreUnavailable
from onceward.messaging.consuming.fetcher import Wakeup
from onceward.messaging.consuming.inbox import MARK_LEASE_SECONDS, kept_for, renew_marks
from onceward.messaging.consuming.runners import Job, Runner, Runners
from onceward.messaging.consuming.stages import Stage
from onceward.messaging.consuming.topics import POLL_SECONDS, Topic
from onceward.messaging.database import WritingPauses
from onceward.runtime.durations import redelivered_for
from onceward.runtime.flow import Flow, restore
from onceward.runtime.leases import LeaseBackend, renewers_of
from onceward.runtime.service import Loop, Until
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import PoolKind

logger = logging.getLogger("onceward")

# While runners have enough to do, the worker lets results gather for this long.
_BUSY_POLL_SECONDS = 0.02


class Worker(Loop):
    def __init__(
        self,
        topics: Sequence[Topic],
        wakeup: Wakeup,
        until: Until,
        patience: float,
        is_stopping: Callable[[], bool],
        make_stage: Callable[[], Stage],
        on_thread_exit: Callable[[], None],
    ) -> None:
        config = self._config = topics[0].config
        names = ", ".join(topic.config.topic for topic in topics)
        super().__init__(f"The group {config.group} on {names}", until, is_stopping)
        self._topics, self._wakeup, self._patience = [*topics], wakeup, patience
        self._by_name = {topic.config.topic: topic for topic in topics}
        self._executor = topics[0].executor
        self._pauses = WritingPauses(self._executor)
        self._is_ending = False
        self._handler_seconds = self._worked_at = 0.0
        self._were_drained: set[Topic] = set()

        def make_runner(queue: Runners) -> Runner:
            pauses = self._pauses if config.is_atomic else None
            return Runner(queue, make_stage, self._must_stop, pauses, on_thread_exit)

        self._runners = Runners(
            config.concurrency, config.handler.is_async, make_runner, wakeup.set
        )

    def run(self) -> Flow[bool]:
        config, renewer, waits_for_handlers = self._config, None, True
        if self._executor and not self._executor.store.in_memory:
            renewer = renewers_of(_WorkerLeases(self._executor)).get()[None]
            renewer.hold("worker", min(MARK_LEASE_SECONDS, config.lease), self._topics.copy())
        token = redelivered_for.set(kept_for(config.retention))
        try:
            if renewer:
                yield from renewer.connect()
            return (yield from super().run())
        except (KeyboardInterrupt, asyncio.CancelledError):  # a second signal
            waits_for_handlers = False
            raise
        finally:
            try:
                yield from self._end(waits_for_handlers)
            finally:
                restore(token)
                if renewer:
                    renewer.stop()

    def run_pass(self) -> Flow[bool]:
        # Read first, so that a drain ends only after a whole pass that began with nothing left.
        self._were_drained = {*filter(self._is_broker_drained, self._topics)}
        is_last_look = len(self._were_drained) == len(self._topics) and not self._runners.is_busy
        for topic in self._topics:
            yield from self._settle(topic)
            yield from topic.sweep()
            yield from topic.take_work(now=is_last_look)
        has_worked = yield from self._admit()
        if self.until is Until.ONE_PASS:
            has_worked = yield from self._finish_pass(has_worked)
        for topic in self._topics if self.until is not Until.STOPPED and not has_worked else ():
            if topic.stored and topic.stored.failure:  # so that the run does not end as if none
                raise topic.stored.failure  # of the stored messages were due
        if has_worked and self._runners.is_busy:
            yield from self.wait_for_work()
        return has_worked

    def is_drained(self) -> Flow[bool]:
        is_drained = not self._runners.is_busy
        for topic in self._topics:
            if not topic.is_paused_for(self._patience):
                is_drained &= yield from topic.is_drained(self._patience)
                is_drained &= topic in self._were_drained and self._is_broker_drained(topic)
        return is_drained

    def wait_for_work(self) -> Flow[None]:
        longest = _BUSY_POLL_SECONDS if self._runners.has_ready else POLL_SECONDS
        due = min((topic.next_due for topic in self._topics), default=math.inf)
        return self._wakeup.wait(min(due - time.monotonic(), longest))

    def _is_broker_drained(self, topic: Topic) -> bool:
        """Whether it has said so since the last handler, which may have sent a message."""
        return (topic.buffer.drained_at or 0) > self._worked_at and topic.buffer.is_empty

    def _must_stop(self) -> bool:
        return self._is_ending or bool(self._runners.failure) or self.is_stopping()

    def _admit(self) -> Flow[bool]:
        has_worked = False
        self._topics.append(self._topics.pop(0))  # each is first in turn to the free runners
        for topic in self._topics:
            if failure := self._runners.failure or topic.buffer.failure:
                raise failure
            if self.is_stopping():
                break
            yield from self._pauses.begin()
            began, self._handler_seconds = time.monotonic(), 0.0
            jobs: list[Job] = []
            try:
                is_admitted = yield from topic.admit(self._runners, jobs)
                self._pauses.note_wait(time.monotonic() - began)
            finally:
                yield from self._runners.submit(jobs)
            if is_admitted:
                has_worked, self._worked_at = True, time.monotonic()
                if self._config.concurrency == 1:
                    yield from self._settle(topic)
                was_writing = time.monotonic() - began > 2 * self._handler_seconds
                self._pauses.end(was_busy=self._config.is_atomic or was_writing)
        return has_worked

    def _settle(self, topic: Topic) -> Flow[None]:
        for job in (jobs := self._runners.take_finished()):
            its_topic = self._by_name[job.config.topic]
            if job.runs:
                its_topic.scheduler.note_speed(job.runs, job.seconds)
                self._handler_seconds += job.seconds
            its_topic.note_results(job)
        may_run_hook = topic.has_unsaved_results
        yield from topic.settle()
        if jobs or may_run_hook:
            self._worked_at = time.monotonic()

    def _finish_pass(self, has_worked: bool) -> Flow[bool]:
        """Go on with the messages of a single pass, until each is finished or has to wait."""
        is_working = has_worked
        while (is_working or self._runners.is_busy) and not self.is_stopping():
            if self._runners.is_busy:
                yield from self.wait_for_work()
            is_working = self._runners.is_busy
            for topic in self._topics:
                yield from self._settle(topic)
            is_working |= yield from self._admit()
        for topic in self._topics:
            if topic.judge.last_outage and not topic.finished:
                raise StoreUnavailable(topic.judge.last_outage)
        return has_worked

    def _end(self, waits_for_handlers: bool) -> Flow[None]:
        """Let the running handlers finish, save their results, and give back what is leased."""
        self._is_ending = True
        self._runners.close()
        if waits_for_handlers:
            yield from self._runners.wait(self._settle_all)
        if failure := (yield from self._settle_all()):
            group = self._config.group
            logger.warning("The last attempts of %s are not recorded: %s", group, failure)
            return
        for topic in self._topics:
            topic.scheduler.drop_stored()  # or the next run would wait for their leases
        yield from self._settle_all()

    def _settle_all(self) -> Flow[Exception | None]:
        failure = None
        for topic in self._topics:
            try:
                yield from self._settle(topic)
            except StoreUnavailable as error:
                failure = error
        return failure


class _WorkerLeases(LeaseBackend[Sequence[Topic]]):
    """Shows other consumers that work which no row lock covers is still going on.

    It renews the marks of handlers that have no transaction, and the leases on stored messages.
    """

    def __init__(self, executor: SqlExecutor) -> None:
        self.store, self._executor = executor.store, executor

    def renewal(self, held: Sequence[Topic]) -> Sequence[Topic]:
        return held

    def send(self, commands: Sequence[Sequence[Topic]]) -> Flow[list[None]]:
        executor, kind = self._executor, PoolKind.RENEWALS
        for topic in (topic for topics in commands for topic in topics):
            if marked := topic.running_ids:
                yield from executor.write(renew_marks, marked, kind=kind)
            if topic.stored and topic.stored.must_renew:
                (yield from executor.transact(topic.stored.renew, kind=kind))()
        return [None] * len(commands)

    def report(self, command: Sequence[Topic], reply: None) -> None:
        pass
