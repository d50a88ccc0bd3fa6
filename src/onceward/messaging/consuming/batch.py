"""Running one batch, and judging each message's attempt."""

import logging
import time
import traceback
from collections.abc import Callable, Sequence

from onceward.errors import BrokerUnavailable, StoreUnavailable, UnreadableMessage
from onceward.flow import Flow
from onceward.messaging.consuming.group import Group, Job
from onceward.messaging.consuming.inbox import Attempt, Ending
from onceward.messaging.consuming.lineup import LONGEST_BATCH
from onceward.messaging.consuming.stages import Bare, Spoilt
from onceward.messaging.outages import FATAL
from onceward.retry.schedule import Schedule
from onceward.storage import dialects

logger = logging.getLogger("onceward")

# So many lost connections under one message are its own doing.
_MOST_CUTS = 10
_CLASHES = (dialects.Fault.CONFLICT, dialects.Fault.LOCKED)
_IN_AN_OUTAGE = Schedule(attempts=None, delay=0.2, max_delay=5)


class Batch:
    """It sets each attempt's ending as it goes, so those are right wherever it is cut short."""

    def __init__(self, group: Group, attempts: Sequence[Attempt], stage: Bare) -> None:
        self._group, self._attempts, self._stage = group, attempts, stage
        self._passed: list[Attempt] = []
        self.finished: list[Job] = []
        self.is_recorded = False
        self.runs, self.seconds = 0, 0.0

    def run(self, is_stopping: Callable[[], bool]) -> Flow[None]:
        try:
            if (yield from self._stage.open(self._attempts)):
                for attempt in self._attempts:
                    attempt.ending = Ending.NOT_RUN
                if (yield from self._handle_all(is_stopping)):
                    yield from self._commit()
        finally:
            yield from self._stage.close()

    def _handle_all(self, is_stopping: Callable[[], bool]) -> Flow[bool]:
        began = time.monotonic()
        keys: set[object] = set()
        for attempt in self._attempts:
            job = attempt.job
            if is_stopping() or self.seconds > LONGEST_BATCH:
                break
            if job.delivery.tenure.is_over or (job.key is not None and job.key in keys):
                keys.add(job.key)
                continue
            try:
                error = yield from self._stage.handle(job)
            except Spoilt as spoilt:
                job.cuts += spoilt.is_cut
                attempt.ended_transaction = not spoilt.is_cut
                self._judge(
                    attempt, spoilt.cause, is_outage=0 < job.cuts * spoilt.is_cut <= _MOST_CUTS
                )
                return False
            except FATAL:
                raise
            except BaseException as fatal:  # such as sys.exit(), which would end each successor too
                self._judge(attempt, fatal)
                raise
            self.runs, self.seconds = self.runs + 1, time.monotonic() - began
            if error:
                keys.add(job.key)
                self._judge(attempt, error)
            elif self._stage.is_atomic:
                attempt.ending = Ending.UNCLAIMED
                self._passed.append(attempt)
            else:
                attempt.ending = Ending.PASSED
                self.finished.append(job)
        return True

    def _commit(self) -> Flow[None]:
        try:
            yield from self._stage.commit(
                [a for a in self._attempts if a.ending is not Ending.UNCLAIMED]
            )
        except Spoilt as spoilt:
            for attempt in self._passed:
                attempt.job.is_alone = True  # to find whose writes it refused
            if len(self._passed) == 1:
                self._judge(self._passed[0], spoilt.cause)
            return
        self.finished += (attempt.job for attempt in self._passed)
        self.is_recorded = self._stage.is_atomic

    def _judge(self, attempt: Attempt, error: BaseException, *, is_outage: bool = False) -> None:
        group, job, now = self._group, attempt.job, time.monotonic()
        if is_outage or isinstance(error, StoreUnavailable | BrokerUnavailable):
            job.waits += 1
            job.not_before = now + _IN_AN_OUTAGE.pause_after(job.waits)
            log_failure(group, job, error, "it waits, and uses up no attempt")
        elif len(self._attempts) > 1 and dialects.fault_of(error) in _CLASHES:
            job.is_alone = True  # it may have clashed over a neighbour's locks
        else:
            attempt.runs, attempt.error = attempt.runs + 1, error
            if attempt.runs >= group.attempts or isinstance(error, UnreadableMessage):
                attempt.ending = Ending.DEAD
                log_failure(group, job, error, "it is a dead letter")
            else:
                attempt.ending = Ending.FAILED
                job.not_before = now + group.pauses.pause_after(attempt.runs)
                log_failure(
                    group, job, error, f"that was attempt {attempt.runs} of {group.attempts}"
                )


def log_failure(group: Group, job: Job, error: BaseException | str, fate: str) -> None:
    """Without the exception's text, which may quote the message. A dead letter has that."""
    cause = error if isinstance(error, str) else type(error).__name__
    if not isinstance(error, str) and (frames := traceback.extract_tb(error.__traceback__)):
        home = getattr(getattr(group.handler, "__code__", None), "co_filename", None)
        frame = next((each for each in reversed(frames) if each.filename == home), frames[-1])
        cause += f" at {frame.filename}:{frame.lineno}"
    logger.warning("The group %s failed on %s (%s): %s", group.name, job, cause, fate)
