"""An attempt at a message, and what its failure means: a pause, an outage or a dead letter."""

import enum
import logging
import math
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from onceward import errors
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.dead_letters import DeadLetter
from onceward.runtime.backoff import Backoff, Schedule
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.service import Outage
from onceward.storage.sql import faults

logger = logging.getLogger("onceward")

# By default, attempts are 20 s apart for a quarter of an hour, so that the end of an outage is soon
# noticed. Then they are ten minutes apart, for three hours.
DEFAULT_ATTEMPTS, _QUICK_ATTEMPTS, _QUICK_PAUSE, _SLOW_PAUSE = 66, 48, 20.0, 600.0
_MAX_PAUSE_WITH_ATTEMPTS = 60.0
MAX_DEATHS = 5
# A message that loses more connections than this is taken to be the cause.
_MAX_LOST_CONNECTIONS = 10
# A deadlock or a serialization failure asks for a retry, and the inbox's own rows cause some.
_MAX_CONFLICTS = 50
_CONFLICT_BACKOFF = Schedule(attempts=None, delay=0.005, max_delay=0.5)
OUTAGES = (errors.StoreUnavailable, errors.BrokerUnavailable, errors.InProgress)
_OUTAGE_BACKOFF = Schedule(attempts=None, delay=0.2, max_delay=5)
# So many outages are waited out in memory, before the message waits in the store.
_SHORT_OUTAGES = 3
_KEYS_THAT_SHOW_AN_OUTAGE, _LONGEST_OUTAGE = 10, 3 * 3600
_MIN_PROBE_GAP, _MAX_PROBE_GAP = 0.01, 1.0
_ENDED_BY_FORCE = "the handler ended its transaction, so part of its effect may stand"
_OUR_FOLDER = os.path.dirname(errors.__file__) + os.sep


class WriteNotUndone(errors.TransactionMisuse):
    """The handler failed after a write to a table that MySQL cannot roll back."""


class Ending(enum.Enum):
    """How a handler's transaction ended, if that was not our doing."""

    CUT = enum.auto()  # the connection was lost
    FORCED = enum.auto()  # by the handler, so what it wrote may have been committed
    REFUSED = enum.auto()  # by the database, for this message
    UNCLEAR = enum.auto()  # by the database, for this message or its neighbour


class AttemptResult(enum.Enum):
    NOT_RUN = enum.auto()  # the handler did not run, or its run does not count
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()  # and the message may run again
    DEAD = enum.auto()


@dataclass(eq=False, slots=True)
class MessageAttempt:
    """One attempt at a message, from the mark on its row until its result is recorded."""

    pending: PendingMessage
    runs: int = 0
    """How many attempts the message has used up."""
    deaths: int = 0
    """How many of those killed the process."""
    suspicions: int = 0
    """How many processes died while it was marked together with other messages."""
    result: AttemptResult = AttemptResult.NOT_RUN
    is_durable: bool = False
    """Whether it succeeded, and no crash of the database can undo that."""
    is_confirmed: bool = False
    """Whether the inbox has shown it to be done, after it was not known to be durable."""
    is_finished: bool = False
    """Whether its message has been acknowledged, and only its mark is left."""
    error: BaseException | str = ""
    ending: Ending | None = None
    pause: float = 0.0
    """How long it waits in the store after its failure."""
    is_handled: bool | None = None
    """Whether `on_dead_letter` commits with its dead letter. None until that has been tried."""
    hook_error: BaseException | None = None

    @property
    def is_own_failure(self) -> bool:
        """Whether the handler has just run and raised."""
        has_failed = self.result in (AttemptResult.FAILED, AttemptResult.DEAD)
        return (
            has_failed and self.error is not self.pending.fault and not isinstance(self.error, str)
        )

    def is_suspect(self, config: ConsumerConfig) -> bool:
        """Whether it may have killed a process, so that nothing else must run beside it."""
        # Running one by one is slow, so a single death among concurrent handlers is let pass.
        tolerated = config.concurrency > 1 and not self._is_last(config)
        return bool(self.deaths or self.suspicions > tolerated)

    def must_be_watched(self, config: ConsumerConfig) -> bool:
        """Whether a death during its run must count, so that it gets no run too many."""
        return self.is_suspect(config) or (self._is_last(config) and not config.handler.takes_batch)

    def needs_hook(self, config: ConsumerConfig) -> bool:
        """Whether it is a dead letter that has yet to go through `on_dead_letter`."""
        is_due = self.result is AttemptResult.DEAD and self.is_handled is None
        return bool(is_due and config.on_dead_letter and not self.pending.was_handled)

    def _is_last(self, config: ConsumerConfig) -> bool:
        return self.runs + self.suspicions + 1 >= config.attempts

    def dead_letter(self, config: ConsumerConfig, *, holds: bool = False) -> DeadLetter:
        pending = self.pending
        return DeadLetter(
            pending.inbox_id,
            config.group_id,
            config.group,
            pending.delivery.message,
            pending.message.id,
            self.error,
            self.runs,
            hold_id=pending.hold_id if holds else None,
            is_handled=self.is_handled or pending.was_handled,
            hook_error=self.hook_error,
        )


def pauses_for(
    attempts: int | None, backoff: Backoff, delay: Duration, max_delay: Duration | None
) -> Callable[[int], float]:
    """Return the function that gives the pause after so many attempts."""

    def capped_at(usual: float) -> Callable[[int], float]:
        cap = max(seconds("delay", delay, zero=True), usual) if max_delay is None else max_delay
        return Schedule(backoff=backoff, delay=delay, max_delay=cap).pause_after

    if attempts is not None:
        return capped_at(_MAX_PAUSE_WITH_ATTEMPTS)
    quick, slow = capped_at(_QUICK_PAUSE), capped_at(_SLOW_PAUSE)
    return lambda runs: (quick if runs < _QUICK_ATTEMPTS else slow)(runs)


class CircuitBreaker:
    """Pauses a topic whose handler fails for many keys in a row, until a probe succeeds."""

    def __init__(self) -> None:
        self._failed_keys: set[bytes] = set()
        self._succeeded_at = -math.inf
        self.opened_at: float | None = None
        self.probe_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.opened_at is not None

    def note_success(self) -> None:
        self._failed_keys.clear()
        self._succeeded_at, self.opened_at = time.monotonic(), None

    def note_failure(self, pending: PendingMessage) -> None:
        now = time.monotonic()
        # A message that went on failing while others succeeded says nothing about an outage.
        if not self.is_open and now - _age_of(pending) >= self._succeeded_at:
            self._failed_keys.add(pending.hold_id or pending.inbox_id)
            if len(self._failed_keys) >= _KEYS_THAT_SHOW_AN_OUTAGE:
                self.opened_at = now
        if self.opened_at is not None:
            # The first probes are quick, in case the cause is only a run of bad messages.
            gap = (now - self.opened_at) / 10
            self.probe_at = now + min(max(gap, _MIN_PROBE_GAP), _MAX_PROBE_GAP)


class Judge:
    """Decides, for one topic, whether a failure uses up an attempt, and what follows it."""

    def __init__(self, config: ConsumerConfig) -> None:
        self._config, self.breaker = config, CircuitBreaker()
        self._outage = Outage(str(config))
        self.last_outage: str | None = None
        """A description of the latest outage that a handler met, until one succeeds."""

    def note_success(self) -> None:
        self.breaker.note_success()
        self._outage.end()
        self.last_outage = None

    def decide(self, attempt: MessageAttempt) -> None:
        """Turn the error of a run into the attempt's result."""
        config, pending, error = self._config, attempt.pending, attempt.error
        assert isinstance(error, BaseException)
        if attempt.ending is Ending.FORCED:
            cause, error = error, errors.TransactionMisuse(_ENDED_BY_FORCE)
            attempt.error, error.__cause__ = error, cause
            return self._count(attempt, is_permanent=True)
        if isinstance(error, errors.RetryLater):
            return self._retry_later(attempt, error)
        if attempt.ending is Ending.CUT:
            pending.lost_connections += 1
            if pending.lost_connections <= _MAX_LOST_CONNECTIONS:
                return self._wait_out(attempt, in_memory=True)
        elif isinstance(error, OUTAGES):
            return self._wait_out(attempt, in_memory=pending.outages < _SHORT_OUTAGES)
        if faults.fault_of(error) is faults.Fault.CONFLICT and pending.conflicts < _MAX_CONFLICTS:
            pending.conflicts += 1
            return _run_again(attempt, _CONFLICT_BACKOFF.pause_after(pending.conflicts))
        if isinstance(error, errors.UnreadableMessage | WriteNotUndone):
            return self._count(attempt, is_permanent=True)
        if not isinstance(error, Exception):  # such as sys.exit(), which ends each successor too
            attempt.deaths += 1
        elif config.may_pause_topic and not isinstance(error, errors.TransactionMisuse):
            self.breaker.note_failure(pending)
            # A bug in one message of each key looks like an outage, but must not last for ever.
            if self.breaker.is_open and _age_of(pending) < _LONGEST_OUTAGE:
                config.telemetry.count("failed")
                attempt.pause = config.pause_after(attempt.runs + 1)
                self._outage.note(
                    f"its handler fails for every key, now with {_describe(error)}. Until one "
                    "succeeds it tries one key at a time, which uses up no attempts"
                )
                return None
        return self._count(attempt, is_permanent=attempt.deaths >= MAX_DEATHS)

    def _retry_later(self, attempt: MessageAttempt, error: errors.RetryLater) -> None:
        try:
            attempt.pause = seconds("RetryLater's delay", error.delay, zero=True)
        except errors.ConfigurationError as refusal:
            attempt.error, refusal.__cause__ = refusal, error
            self._count(attempt, is_permanent=False)

    def _wait_out(self, attempt: MessageAttempt, *, in_memory: bool) -> None:
        pending = attempt.pending
        assert isinstance(attempt.error, BaseException)
        pending.outages += 1
        self.breaker.note_failure(pending)
        self.last_outage = f"{pending} met {_describe(attempt.error)}, which uses up no attempt"
        self._outage.note(self.last_outage)
        attempt.pause = _OUTAGE_BACKOFF.pause_after(pending.outages)
        if in_memory:
            _run_again(attempt, attempt.pause)

    def _count(self, attempt: MessageAttempt, *, is_permanent: bool) -> None:
        config = self._config
        attempt.runs += 1
        if is_permanent or attempt.runs >= config.attempts:
            attempt.result = AttemptResult.DEAD
            log_failure(config, attempt, "it is a dead letter")
        else:
            attempt.pause = config.pause_after(attempt.runs)
            log_failure(config, attempt, f"attempt {attempt.runs} of {config.attempts}")


def _age_of(pending: PendingMessage) -> float:
    return 0.0 if pending.waiting_since is None else time.monotonic() - pending.waiting_since


def _run_again(attempt: MessageAttempt, pause: float) -> None:
    attempt.result, attempt.pending.not_before = AttemptResult.NOT_RUN, time.monotonic() + pause


def is_passing(error: BaseException, ending: Ending | None) -> bool:
    """Whether an error says nothing about the code that met it."""
    is_conflict = faults.fault_of(error) is faults.Fault.CONFLICT
    return ending is Ending.CUT or isinstance(error, OUTAGES) or is_conflict


def log_failure(config: ConsumerConfig, attempt: MessageAttempt, consequence: str) -> None:
    config.telemetry.count("failed")
    cause = attempt.error if isinstance(attempt.error, str) else _describe(attempt.error)
    pending = attempt.pending
    logger.warning("The group %s failed on %s (%s): %s", config.group, pending, cause, consequence)


def note_failed_hook(config: ConsumerConfig, attempt: MessageAttempt, error: BaseException) -> None:
    attempt.is_handled, attempt.hook_error = False, error
    who, cause = attempt.pending, _describe(error)
    logger.error("on_dead_letter of the group %s failed on %s (%s)", config.group, who, cause)


def _describe(error: BaseException) -> str:
    """Name an error's type and line. Its text may quote the message, so only ours is shown."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = (
        f" at {f.filename}:{f.lineno}" for f in frames if not f.filename.startswith(_OUR_FOLDER)
    )
    is_ours = isinstance(error, errors.TransactionMisuse | errors.StoreUnavailable)
    return f"{type(error).__name__}{next(lines, '')}{f': {error}' if is_ours else ''}"
