"""Running one batch, and judging each message's attempt."""

import logging
import os
import time
import traceback
from collections.abc import Callable, Sequence

from onceward import errors
from onceward.messaging import observed
from onceward.messaging.consuming.group import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.inbox import Attempt, Ending
from onceward.messaging.consuming.scheduler import MAX_BATCH_SECONDS
from onceward.messaging.consuming.stages import CLASHES, Bare, Spoilt
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow
from onceward.runtime.outages import FATAL
from onceward.storage.sql import faults

logger = logging.getLogger("onceward")

# So many lost connections under one message are its own doing.
_MAX_CUTS = 10
# A deadlock or a serialization failure asks for a retry, and the inbox's own rows cause some.
_MAX_CONFLICTS = 50
_AFTER_A_CONFLICT = Schedule(attempts=None, delay=0.005, max_delay=0.5)
_FORCED = "the handler ended its transaction, so part of its effect may stand"
_NOBODYS_FAULT = (errors.StoreUnavailable, errors.BrokerUnavailable, errors.InProgress)
_WHILE_WAITING = Schedule(attempts=None, delay=0.2, max_delay=5)
_OUR_CODE = os.path.dirname(errors.__file__) + os.sep


class Batch:
    """It sets each attempt's ending as it goes, so those are right wherever it is cut short."""

    def __init__(self, group: ConsumerConfig, attempts: Sequence[Attempt], stage: Bare) -> None:
        self._group, self._attempts, self._stage = group, attempts, stage
        self.is_final = not group.is_atomic
        """Whether what passed is finished."""
        self.obstacle: str | None = None
        """What a handler has to wait for."""
        self.runs, self.seconds = 0, 0.0

    @property
    def passed(self) -> list[Attempt]:
        return [attempt for attempt in self._attempts if attempt.ending is Ending.PASSED]

    def run(self, is_stopping: Callable[[], bool]) -> Flow[None]:
        try:
            is_open = yield from self._stage.open(self._attempts)
            if is_open and (yield from self._handle_all(is_stopping)):
                yield from self._commit()
        finally:
            yield from self._stage.close()

    def _handle_all(self, is_stopping: Callable[[], bool]) -> Flow[bool]:
        began = time.monotonic()
        keys: set[object] = set()
        for attempt in self._attempts:
            job = attempt.job
            if is_stopping() or self.obstacle or self.seconds > MAX_BATCH_SECONDS:
                break
            if job.delivery.ownership.is_over or (job.key is not None and job.key in keys):
                keys.add(job.key)
                continue
            attempt.is_torn = True
            try:
                error = yield from observed.handling(self._group, job, self._stage.handle(job))
            except Spoilt as spoilt:
                job.cuts += spoilt.is_cut
                is_outage = spoilt.is_cut and job.cuts <= _MAX_CUTS
                self._judge(attempt, spoilt.cause, is_outage, is_final=spoilt.is_forced)
                return False
            except FATAL:
                raise
            except BaseException as fatal:  # such as sys.exit(), which would end each successor too
                self._judge(attempt, fatal)
                raise
            attempt.is_torn = False
            self.runs, self.seconds = self.runs + 1, time.monotonic() - began
            if error is None:
                attempt.ending = Ending.PASSED
            else:
                keys.add(job.key)
                self._judge(attempt, error)
        return True

    def _commit(self) -> Flow[None]:
        try:
            yield from self._stage.commit(self._attempts)
        except Spoilt as spoilt:
            for attempt in (passed := self.passed):
                attempt.job.is_alone = True  # to find whose writes it refused
                attempt.ending = Ending.NOT_RUN
            if len(passed) == 1:
                self._judge(passed[0], spoilt.cause.with_traceback(None))
        else:
            self.is_final = True

    def _judge(
        self,
        attempt: Attempt,
        error: BaseException,
        is_outage: bool = False,
        is_final: bool = False,
    ) -> None:
        group, job, now = self._group, attempt.job, time.monotonic()
        fault = faults.fault_of(error)
        if is_final:
            cause, error = error, errors.TransactionMisuse(_FORCED)
            error.__cause__ = cause
        elif is_outage or isinstance(error, _NOBODYS_FAULT):
            job.waits += 1
            job.not_before = now + _WHILE_WAITING.pause_after(job.waits)
            self.obstacle = f"{job} met {_described(error)}, which uses up no attempt"
            return
        elif fault in CLASHES and len(self._attempts) > 1:
            job.is_alone = True  # it may have clashed over a neighbour's locks
            return
        elif fault is faults.Fault.CONFLICT and job.conflicts < _MAX_CONFLICTS:
            job.conflicts += 1
            job.not_before = now + _AFTER_A_CONFLICT.pause_after(job.conflicts)
            return
        attempt.runs, attempt.error = attempt.runs + 1, error
        if (
            is_final
            or attempt.runs >= group.attempts
            or isinstance(error, errors.UnreadableMessage)
        ):
            attempt.ending, fate = Ending.DEAD, "it is a dead letter"
        else:
            attempt.ending, fate = Ending.FAILED, f"attempt {attempt.runs} of {group.attempts}"
            job.not_before = now + group.pauses.pause_after(attempt.runs)
        log_failure(group, job, error, fate)


def log_failure(
    group: ConsumerConfig, job: PendingMessage, error: BaseException | str, fate: str
) -> None:
    observed.count(group, "failed")
    cause = error if isinstance(error, str) else _described(error)
    logger.warning("The group %s failed on %s (%s): %s", group.name, job, cause, fate)


def _described(error: BaseException) -> str:
    """Without a text that may quote the message. A dead letter has that."""
    frames = traceback.extract_tb(error.__traceback__)
    places = (
        f" at {f.filename}:{f.lineno}" for f in frames if not f.filename.startswith(_OUR_CODE)
    )
    advice = (
        f": {error}"
        if isinstance(error, (errors.TransactionMisuse, errors.StoreUnavailable))
        else ""
    )
    return f"{type(error).__name__}{next(places, '')}{advice}"
