"""Running the handlers of one batch, and deciding what each failure means for its message."""

import logging
import os
import time
import traceback
from collections.abc import Callable, Sequence

from onceward import errors
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.inbox import AttemptResult, MessageAttempt
from onceward.messaging.consuming.stages import LOCK_FAULTS, BatchLost, Stage, WriteNotUndone
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow
from onceward.runtime.service import FATAL
from onceward.storage.sql import faults

logger = logging.getLogger("onceward")

# A batch holds its row locks to its end, so it starts no further handler after this long.
MAX_BATCH_SECONDS = 0.1
# A message that loses more connections than this is taken to be the cause.
_MAX_LOST_CONNECTIONS = 10
# A deadlock or a serialization failure asks for a retry, and the inbox's own rows cause some.
_MAX_CONFLICTS = 50
_CONFLICT_BACKOFF = Schedule(attempts=None, delay=0.005, max_delay=0.5)
_OUTAGES = (errors.StoreUnavailable, errors.BrokerUnavailable, errors.InProgress)
_OUTAGE_BACKOFF = Schedule(attempts=None, delay=0.2, max_delay=5)
_ENDED_BY_FORCE = "the handler ended its transaction, so part of its effect may stand"
_OUR_FOLDER = os.path.dirname(errors.__file__) + os.sep


class BatchRun:
    """Sets each attempt's result as it goes, so the results are right wherever it is cut short."""

    def __init__(
        self, config: ConsumerConfig, attempts: Sequence[MessageAttempt], stage: Stage
    ) -> None:
        self._config, self._attempts, self._stage = config, attempts, stage
        self.is_committed = not config.is_atomic
        """Whether the effects of the handlers that succeeded stand."""
        self.outage: str | None = None
        """A description of the outage that a handler met, which ends the batch."""
        self.has_given_way = False
        """Whether it ran nothing, so that others could write."""
        self.runs, self.seconds = 0, 0.0

    @property
    def succeeded(self) -> list[MessageAttempt]:
        return [each for each in self._attempts if each.result is AttemptResult.SUCCEEDED]

    def run(self, is_stopping: Callable[[], bool], must_give_way: Callable[[], bool]) -> Flow[None]:
        try:
            is_open = yield from self._stage.open(self._attempts)
            self.has_given_way = is_open and self._config.is_atomic and must_give_way()
            if is_open and not self.has_given_way and (yield from self._run_handlers(is_stopping)):
                yield from self._commit()
        finally:
            yield from self._stage.close()

    def _run_handlers(self, is_stopping: Callable[[], bool]) -> Flow[bool]:
        """Return whether the transaction survived, so that it can be committed."""
        began, trace = time.monotonic(), self._config.telemetry.trace
        held_keys: set[object] = set()
        for attempt in self._attempts:
            pending, key = attempt.pending, attempt.pending.order_key
            is_due = self._stage.must_commit or self.seconds > MAX_BATCH_SECONDS
            if is_due or is_stopping() or self.outage:
                break
            if pending.delivery.ownership.is_over or (key is not None and key in held_keys):
                held_keys.add(key)
                continue
            attempt.was_interrupted = True
            try:
                error = yield from trace(pending.message, self._stage.handle(pending))
            except BatchLost as lost:
                pending.lost_connections += lost.is_cut
                is_outage = lost.is_cut and pending.lost_connections <= _MAX_LOST_CONNECTIONS
                self._fail(attempt, lost.cause, is_outage=is_outage, was_forced=lost.is_forced)
                return False
            except FATAL:
                raise
            except BaseException as fatal:  # such as sys.exit(), which would end each successor too
                self._fail(attempt, fatal)
                raise
            attempt.was_interrupted = False
            self.runs, self.seconds = self.runs + 1, time.monotonic() - began
            if error is None:
                attempt.result = AttemptResult.SUCCEEDED
            else:
                held_keys.add(key)
                self._fail(attempt, error)
        return True

    def _commit(self) -> Flow[None]:
        try:
            yield from self._stage.commit(self._attempts)
        except BatchLost as lost:
            for attempt in (succeeded := self.succeeded):
                attempt.pending.must_run_alone = True  # to find whose writes were refused
                attempt.result = AttemptResult.NOT_RUN
            if len(succeeded) == 1:
                self._fail(succeeded[0], lost.cause.with_traceback(None))
        else:
            self.is_committed = True

    def _fail(
        self,
        attempt: MessageAttempt,
        error: BaseException,
        *,
        is_outage: bool = False,
        was_forced: bool = False,
    ) -> None:
        """Decide whether a failure uses up an attempt, and when the message runs again."""
        config, pending, now = self._config, attempt.pending, time.monotonic()
        fault = faults.fault_of(error)
        if was_forced:
            cause, error = error, errors.TransactionMisuse(_ENDED_BY_FORCE)
            error.__cause__ = cause
        elif is_outage or isinstance(error, _OUTAGES):
            pending.outages += 1
            pending.not_before = now + _OUTAGE_BACKOFF.pause_after(pending.outages)
            self.outage = f"{pending} met {_describe(error)}, which uses up no attempt"
            return
        elif fault in LOCK_FAULTS and len(self._attempts) > 1:
            pending.must_run_alone = True  # the locks of another message may have been the cause
            return
        elif fault is faults.Fault.CONFLICT and pending.conflicts < _MAX_CONFLICTS:
            pending.conflicts += 1
            pending.not_before = now + _CONFLICT_BACKOFF.pause_after(pending.conflicts)
            return
        attempt.runs, attempt.error = attempt.runs + 1, error
        is_permanent = was_forced or isinstance(error, errors.UnreadableMessage | WriteNotUndone)
        if is_permanent or attempt.runs >= config.attempts:
            attempt.result = AttemptResult.DEAD
            log_failure(config, pending, error, "it is a dead letter")
        else:
            attempt.result = AttemptResult.FAILED
            pending.not_before = now + config.backoff.pause_after(attempt.runs)
            log_failure(config, pending, error, f"attempt {attempt.runs} of {config.attempts}")


def log_failure(
    config: ConsumerConfig, pending: PendingMessage, error: BaseException | str, consequence: str
) -> None:
    config.telemetry.count("failed")
    cause = error if isinstance(error, str) else _describe(error)
    logger.warning("The group %s failed on %s (%s): %s", config.group, pending, cause, consequence)


def _describe(error: BaseException) -> str:
    """Name an error's type and line. Its text may quote the message, so only ours is shown."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = (
        f" at {f.filename}:{f.lineno}" for f in frames if not f.filename.startswith(_OUR_FOLDER)
    )
    is_ours = isinstance(error, errors.TransactionMisuse | errors.StoreUnavailable)
    return f"{type(error).__name__}{next(lines, '')}{f': {error}' if is_ours else ''}"
