"""Services, such as consumers and relays, and the one loop that they all run.

A `Service` is the object that a user starts and stops. Each run of it makes a `Loop`, which repeats
one pass of work and waits out outages. A new service writes that pass, and gets `run`, `drain` and
`run_once` from `BlockingService` or `AsyncService`.
"""

import asyncio
import contextlib
import enum
import logging
import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from onceward.errors import (
    BrokerUnavailable,
    ConfigurationError,
    SchemaMissing,
    StoreUnavailable,
    TransactionMisuse,
)
from onceward.runtime import background
from onceward.runtime.backoff import Schedule
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, arun, pause, run

logger = logging.getLogger("onceward")

# Waiting does not cure these errors, so they end a run.
FATAL = (ConfigurationError, SchemaMissing, TransactionMisuse)

DEFAULT_PATIENCE = 10

_BACKOFF = Schedule(attempts=None, delay=0.1, max_delay=2)
_SECONDS_BETWEEN_WARNINGS = 60.0
# Upkeep that hangs until its time-out thus takes under a tenth of a loop's time.
_PAUSE_PER_SECOND_LOST = 10


class Outage:
    """Counts consecutive failures, to back off from them and to log them once a minute."""

    def __init__(self, who: str) -> None:
        self._who = who
        self._failures = 0
        self._logged_at = -math.inf

    def note(self, cause: object) -> float:
        """Count a failure, and return the seconds to pause before the next try."""
        self._failures += 1
        if (now := time.monotonic()) >= self._logged_at + _SECONDS_BETWEEN_WARNINGS:
            self._logged_at = now
            logger.warning("%s is waiting: %s", self._who, cause)
        return _BACKOFF.pause_after(self._failures)

    def log_next(self) -> None:
        """Have the next failure logged however soon it comes, as its cause is another."""
        self._logged_at = -math.inf

    def end(self) -> None:
        if self._failures:
            self._failures, self._logged_at = 0, -math.inf
            logger.info("%s goes on", self._who)


class Upkeep:
    """Work beside a loop's main job, such as a sweep. Its failure must not stop that job."""

    def __init__(self, what: str) -> None:
        self._outage, self._not_before = Outage(what), 0.0

    @property
    def is_put_off(self) -> bool:
        """Whether it failed so recently that it should not be tried now."""
        return time.monotonic() < self._not_before

    def attempt(self, work: Flow[None]) -> Flow[Exception | None]:
        """Do the work. If a store or broker is unavailable for it, log and return that error."""
        began = time.monotonic()
        try:
            yield from work
        except (StoreUnavailable, BrokerUnavailable) as error:
            now = time.monotonic()
            pause_ = max(self._outage.note(error), _PAUSE_PER_SECOND_LOST * (now - began))
            self._not_before = now + pause_
            return error
        self._outage.end()
        return None


class PeriodicUpkeep(Upkeep):
    """Upkeep that is due every `gap` seconds."""

    def __init__(self, what: str, gap: float) -> None:
        super().__init__(what)
        self._gap = gap
        self.failure: Exception | None = None
        """Why the last try failed, if it did."""

    def hasten(self) -> None:
        self._not_before = 0.0

    def run(self, work: Flow[bool]) -> Flow[bool]:
        """Do the work if it is due. If that returns True, there is more, and it stays due."""
        has_more = False

        def noting_result() -> Flow[None]:
            nonlocal has_more
            has_more = yield from work

        if not self.is_put_off:
            self.failure = yield from self.attempt(noting_result())
            if not has_more:
                self._not_before = max(self._not_before, time.monotonic() + self._gap)
        return has_more


class Until(enum.Enum):
    """When a run ends. Each of them also ends when the service is stopped."""

    STOPPED = enum.auto()
    DRAINED = enum.auto()
    ONE_PASS = enum.auto()


class Loop(ABC):
    """Repeats a pass of work. `who` names it in the log, as in "The relay to x"."""

    def __init__(self, who: str, until: Until, is_stopping: Callable[[], bool]) -> None:
        self.until, self.is_stopping = until, is_stopping
        self.outage = Outage(who)

    def run(self) -> Flow[bool]:
        """Make passes until the run ends, and return whether any of them did work."""
        has_worked = False
        while not self.is_stopping():
            if self.until is Until.ONE_PASS:
                return (yield from self.run_pass())
            try:
                if (yield from self.run_pass()):
                    has_worked = True
                elif self.until is Until.DRAINED and (yield from self.is_drained()):
                    break
                else:
                    yield from self.wait_for_work()
                self.outage.end()
            except Exception as error:
                yield from self.back_off(error)
        return has_worked

    @abstractmethod
    def run_pass(self) -> Flow[bool]:
        """Do a bounded piece of the work that is due, and return whether there was any."""

    @abstractmethod
    def wait_for_work(self) -> Flow[None]:
        """Wait after a pass that found no work. A stop is noticed only when this returns."""

    def is_drained(self) -> Flow[bool]:
        """Return whether nothing is left to wait for, after a pass that found no work."""
        yield from ()
        return True

    def back_off(self, error: Exception) -> Flow[None]:
        """Pause if `error` is an outage. Raise any other error, which ends the run."""
        if not isinstance(error, StoreUnavailable):
            raise error
        yield pause(self.outage.note(error))


class Service(ABC):
    _is_async = False
    """Whether its flow needs an event loop."""
    _patience = 0.0
    """The `patience` of the latest drain."""

    def __init__(self) -> None:
        self._stop_is_requested = self._was_stopped = self._has_run = False
        self._running = threading.Lock()

    def stop(self) -> None:
        """Ask the run to finish its current work and end. Any thread or signal handler may."""
        self._stop_is_requested = True

    def _is_stopping(self) -> bool:
        return self._stop_is_requested

    @abstractmethod
    def _serve(self, until: Until) -> Flow[bool]:
        """Open what a run needs, run its `Loop`, and close it all again."""

    def _run_blocking(self, until: Until) -> bool:
        if self._is_async and _is_on_event_loop():
            raise ConfigurationError(
                "an event loop is running here: await the twin in onceward.aio"
            )
        with self._one_run(until), self._stopped_by_signals(until):
            flow = self._serve(until)
            return asyncio.run(arun(flow)) if self._is_async else run(flow)

    async def _run_async(self, until: Until) -> bool:
        with self._one_run(until):
            flow = self._serve(until)
            serving = (
                background.in_task(arun(flow))
                if self._is_async
                else background.in_thread(lambda: run(flow))
            )
            try:
                return await asyncio.shield(asyncio.wrap_future(serving))
            except asyncio.CancelledError:
                self.stop()
                await background.to_the_end(serving)
                raise

    @contextlib.contextmanager
    def _one_run(self, until: Until) -> Iterator[None]:
        if not self._running.acquire(blocking=False):
            raise ConfigurationError(f"this {type(self).__name__} is running: make another one")
        try:
            yield
        finally:
            self._was_stopped, self._stop_is_requested = self._stop_is_requested, False
            self._has_run |= until is not Until.ONE_PASS
            self._running.release()

    @contextlib.contextmanager
    def _stopped_by_signals(self, until: Until) -> Iterator[None]:
        # The caller of a single pass has a loop of its own, which would never hear of the signal.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main and until is not Until.ONE_PASS else ()
        previous = {number: signal.getsignal(number) for number in numbers}

        def restore() -> None:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def on_signal(*_: object) -> None:
            self.stop()
            restore()  # so that a second signal ends a handler that hangs

        for number in previous:
            signal.signal(number, on_signal)
        try:
            yield
        finally:
            restore()


class BlockingService(Service):
    def run(self) -> None:
        """Work until `stop()`, SIGTERM or SIGINT, and wait out any outage."""
        self._run_blocking(Until.STOPPED)

    def drain(self, *, patience: Duration = DEFAULT_PATIENCE) -> None:
        """Work as `run` does, but also return when nothing is due now or within `patience`."""
        self._patience = seconds("patience", patience, zero=True)
        self._run_blocking(Until.DRAINED)

    def run_once(self) -> bool:
        """Make one pass over the work that is due now, and return whether there was any.

        An outage is raised instead of waited out, and signals are left to the caller.
        """
        return self._run_blocking(Until.ONE_PASS)


class AsyncService(Service):
    async def run(self) -> None:
        """Work until `stop()` or a cancellation. Both let the current work finish."""
        await self._run_async(Until.STOPPED)

    async def drain(self, *, patience: Duration = DEFAULT_PATIENCE) -> None:
        """Work as `run` does, but also return when nothing is due now or within `patience`."""
        self._patience = seconds("patience", patience, zero=True)
        await self._run_async(Until.DRAINED)

    async def run_once(self) -> bool:
        """Make one pass over the work that is due now, and return whether there was any.

        An outage is raised instead of waited out.
        """
        return await self._run_async(Until.ONE_PASS)


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
