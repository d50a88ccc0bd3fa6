"""Starting and stopping what runs until it is told to stop."""

import asyncio
import contextlib
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator

from onceward.errors import ConfigurationError
from onceward.runtime import background
from onceward.runtime.flow import Flow, arun, run


class Service(ABC):
    _is_async = False
    """Whether its work needs an event loop."""

    def __init__(self) -> None:
        self._is_stopping = self._has_run = False
        self._running = threading.Lock()

    def stop(self) -> None:
        """Have it finish what is in hand, and return. From any thread or signal handler."""
        self._is_stopping = True

    @abstractmethod
    def _serve(self, *, drains: bool) -> Flow[None]: ...

    @contextlib.contextmanager
    def _one_run(self) -> Iterator[None]:
        if not self._running.acquire(blocking=False):
            raise ConfigurationError(f"this {type(self).__name__} is running: make another one")
        try:
            yield
        finally:
            self._is_stopping, self._has_run = False, True
            self._running.release()

    def _block(self, *, drains: bool) -> bool:
        """Returns whether it was told to stop."""
        if self._is_async and asyncio._get_running_loop():
            raise ConfigurationError(
                "an event loop is running here: await the twin in onceward.aio"
            )
        with self._one_run(), self._stopped_by_signals():
            flow = self._serve(drains=drains)
            asyncio.run(arun(flow)) if self._is_async else run(flow)
            return self._is_stopping

    async def _await(self, *, drains: bool) -> None:
        with self._one_run():
            flow = self._serve(drains=drains)
            job = (
                background.in_task(arun(flow))
                if self._is_async
                else background.in_thread(lambda: run(flow))
            )
            try:
                await asyncio.shield(asyncio.wrap_future(job))
            except asyncio.CancelledError:
                self.stop()
                await background.to_the_end(job)
                raise

    @contextlib.contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        usual = {number: signal.getsignal(number) for number in numbers}

        def restore() -> None:
            for number, handler in usual.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def on_signal(*_: object) -> None:
            self.stop()
            restore()  # so that a second one ends a handler that hangs

        for number in usual:
            signal.signal(number, on_signal)
        try:
            yield
        finally:
            restore()


class Blocking(Service):
    def run(self) -> None:
        """Work until `stop()`, SIGTERM or SIGINT."""
        self._block(drains=False)

    def drain(self) -> None:
        """Work until nothing is left."""
        self._block(drains=True)


class Awaited(Service):
    async def run(self) -> None:
        """Work until `stop()` or a cancellation, which also lets it finish what is in hand."""
        await self._await(drains=False)

    async def drain(self) -> None:
        """Work until nothing is left."""
        await self._await(drains=True)
