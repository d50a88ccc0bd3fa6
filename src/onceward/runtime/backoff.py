"""When to try again, and when to stop. Every retry loop in onceward takes its pauses from here."""

import math
import time
from collections.abc import Callable
from typing import Literal, TypedDict, TypeVar, Unpack

import tenacity
from tenacity.wait import wait_base

from onceward.errors import ConfigurationError
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, pause
from onceward.runtime.options import refuse_unknown, whole

T = TypeVar("T")

_BACKOFFS: dict[str, Callable[[float, float], wait_base]] = {
    "fixed": lambda first, _: tenacity.wait_fixed(first),
    "exponential": tenacity.wait_exponential,
    # Not wait_exponential_jitter, which loses its jitter at the cap.
    "jittered": tenacity.wait_random_exponential,
}


class RetryOptions(TypedDict, total=False):
    """Durations are seconds or timedeltas."""

    attempts: int | None
    """How many tries in all: 5. None for no limit."""
    deadline: Duration | None
    """How long after the first try the last may start: no limit."""
    backoff: Literal["fixed", "exponential", "jittered"]
    """Pauses stay at `delay`, double from it, or are random up to that double: "jittered"."""
    delay: Duration
    """The first pause: 0.2 s."""
    max_delay: Duration
    """Where the doubling stops: 10 s."""


class Schedule:
    def __init__(self, **options: Unpack[RetryOptions]) -> None:
        refuse_unknown(options, RetryOptions, "those for retries are")
        attempts, deadline = options.get("attempts", 5), options.get("deadline")
        attempts = None if attempts is None else whole("attempts", attempts, 1)
        backoff = options.get("backoff", "jittered")
        if not (isinstance(backoff, str) and backoff in _BACKOFFS):
            raise ConfigurationError(
                f'backoff is "fixed", "exponential" or "jittered", not {backoff!r}'
            )
        delay = seconds("delay", options.get("delay", 0.2), zero=True)
        cap = seconds("max_delay", options.get("max_delay", max(delay, 10)), zero=True)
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
        self, attempt: Callable[[], Flow[T]], is_passing: Callable[[Exception], bool]
    ) -> Flow[T]:
        """Try until an attempt returns. The exception that ends it comes out as it is."""
        tries = Tries(self)
        while True:
            try:
                return (yield from attempt())
            except Exception as error:
                if not is_passing(error) or (wait := tries.next_pause()) is None:
                    raise
            yield pause(wait)


class Tries:
    """One call's way through a schedule."""

    __slots__ = ("_end", "_schedule", "failures")

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._end = time.monotonic() + schedule.deadline
        self.failures = 0

    @property
    def time_left(self) -> float:
        return self._end - time.monotonic()

    def next_pause(self, asked: float = 0.0) -> float | None:
        """Count a failure; None means to give up. The other side has `asked` for a pause."""
        self.failures += 1
        backoff, spare = self._schedule.pause_after(self.failures), self.time_left - asked
        if spare <= 0 or self._schedule.ends_at(self.failures):
            return None
        if backoff >= spare:  # a pause that was asked for, and fits, is pause enough
            return asked or None
        # Added, or all who were told the same time would come back together.
        return asked + backoff
