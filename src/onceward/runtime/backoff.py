"""Decides when to try again and when to stop. Every retry loop in onceward uses it."""

import math
import time
from collections.abc import Callable
from typing import Literal, TypeVar

import tenacity
from tenacity.wait import wait_base

from onceward.errors import ConfigurationError
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, pause
from onceward.runtime.options import whole_number

T = TypeVar("T")

_BACKOFFS: dict[str, Callable[[float, float], wait_base]] = {
    "fixed": lambda first, _: tenacity.wait_fixed(first),
    "exponential": tenacity.wait_exponential,
    # wait_exponential_jitter is not used, because it has no jitter at the cap.
    "jittered": tenacity.wait_random_exponential,
}


Backoff = Literal["fixed", "exponential", "jittered"]
DEFAULT_ATTEMPTS, DEFAULT_DELAY = 5, 0.2


class Schedule:
    """The pauses between attempts, and when they end. `@retrying` documents the options."""

    def __init__(
        self,
        *,
        attempts: int | None = DEFAULT_ATTEMPTS,
        deadline: Duration | None = None,
        backoff: Backoff = "jittered",
        delay: Duration = DEFAULT_DELAY,
        max_delay: Duration | None = None,
    ) -> None:
        attempts = None if attempts is None else whole_number("attempts", attempts, 1)
        if not (isinstance(backoff, str) and backoff in _BACKOFFS):
            raise ConfigurationError(
                f'backoff is "fixed", "exponential" or "jittered", not {backoff!r}'
            )
        delay = seconds("delay", delay, zero=True)
        cap = seconds("max_delay", max(delay, 10) if max_delay is None else max_delay, zero=True)
        self.deadline = (
            math.inf if deadline is None else seconds("deadline", deadline, forever=True)
        )
        self._plan = tenacity.Retrying(
            wait=_BACKOFFS[backoff](min(delay, cap), cap if delay else 0),
            stop=tenacity.stop_after_attempt(attempts) if attempts else tenacity.stop_never,
        )

    def pause_after(self, failures: int) -> float:
        return self._plan.wait(self._state(failures))

    def ends_at(self, failures: int) -> bool:
        return self._plan.stop(self._state(failures))

    def _state(self, failures: int) -> tenacity.RetryCallState:
        state = tenacity.RetryCallState(self._plan, None, (), {})
        state.attempt_number = failures
        return state

    def repeat(
        self, attempt: Callable[[], Flow[T]], is_retryable: Callable[[Exception], bool]
    ) -> Flow[T]:
        """Run `attempt` until it returns, or re-raise its last exception unchanged."""
        state = RetryState(self)
        while True:
            try:
                return (yield from attempt())
            except Exception as error:
                if not is_retryable(error) or (wait := state.next_pause()) is None:
                    raise
            yield pause(wait)


class RetryState:
    """The failures and the remaining time of one call under a schedule."""

    __slots__ = ("_end", "_schedule", "failures")

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._end = time.monotonic() + schedule.deadline
        self.failures = 0

    @property
    def time_left(self) -> float:
        return self._end - time.monotonic()

    def next_pause(self, asked: float = 0.0) -> float | None:
        """Count a failure and return the next pause, or None to give up.

        `asked` is the pause that the server has requested.
        """
        self.failures += 1
        backoff, spare = self._schedule.pause_after(self.failures), self.time_left - asked
        if spare <= 0 or self._schedule.ends_at(self.failures):
            return None
        if backoff >= spare:  # the requested pause alone still fits before the deadline
            return asked or None
        # The backoff is added, so that clients told the same time do not all return together.
        return asked + backoff
