"""Moves large results to and from a store, a few at a time and with one copy of each in memory.

A small result comes with its record. A large one is left out, and is fetched in a second step.
Otherwise each duplicate would bring a copy through the connections that other keys need too.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TypeVar

from onceward.errors import StoreUnavailable
from onceward.runtime import background
from onceward.runtime.flow import Flow, Step
from onceward.runtime.scoped import PerLoop, PerProcess
from onceward.runtime.semaphores import FairSemaphore, KeyedLock

T = TypeVar("T")

MAX_INLINE = 1 << 16
"""The size in bytes above which a result is large."""
MAX_TRANSFERS = 2
# Only a transfer on a caller's own connection has no deadline, and can stand still for this long.
_STALL_TIMEOUT = 30.0


class SharedResult:
    """The one copy of a stored result. It lasts as long as a record or a waiter refers to it."""

    content: bytes | None = None


_shared: PerProcess[tuple[threading.RLock, weakref.WeakValueDictionary[Hashable, SharedResult]]]
_shared = PerProcess(lambda: (threading.RLock(), weakref.WeakValueDictionary()))


def shared_result(version: Hashable) -> SharedResult:
    """Return the object that all readers of this version of a record get."""
    lock, results = _shared.get()
    with lock:
        return results.setdefault(version, SharedResult())


class Transfers:
    """The transfers of large results in one direction, between this process and one server."""

    def __init__(self) -> None:
        # Two queues, because blocking code on a loop's thread must not wait for that loop's tasks.
        self._thread_queue = PerProcess(_Queue)
        self._task_queue = PerLoop(_Queue)

    def run(self, transfer: Flow[T]) -> Flow[T]:
        """Run the transfer once fewer than MAX_TRANSFERS others are running."""
        queue: _Queue = yield Step(self._thread_queue.get, self._queue_of_loop)
        return (yield from queue.run(transfer))

    def fetch(self, shared: SharedResult, read: Callable[[], Flow[bytes | None]]) -> Flow[None]:
        """Fill `shared` with what `read` returns, unless another reader does so first."""
        queue: _Queue = yield Step(self._thread_queue.get, self._queue_of_loop)
        waiter = queue.readers.join(shared)
        try:
            if waiter:
                yield from queue.wait_for(waiter)
            if shared.content is None:
                content = yield from queue.run(read())
                shared.content = shared.content or content  # another loop may have been faster
        finally:
            queue.readers.leave(shared, waiter)

    async def _queue_of_loop(self) -> "_Queue":
        return self._task_queue.get()


class _Queue:
    def __init__(self) -> None:
        self.readers = KeyedLock()
        self._permits = FairSemaphore(MAX_TRANSFERS)
        self._ended = 0
        self._last_failure: list[str] = []

    def run(self, transfer: Flow[T]) -> Flow[T]:
        permit = self._permits.ask()
        try:
            yield from self.wait_for(permit)
            try:
                return (yield from transfer)
            except StoreUnavailable as error:
                self._last_failure = [str(error)]
                raise
            finally:
                self._ended += 1
        finally:
            self._permits.leave(permit)

    def wait_for(self, permit: Future[None]) -> Flow[None]:
        """Wait for the permit, but raise if a transfer ahead fails or the queue stalls."""
        old_failure, stalled = self._last_failure, 0.0
        while not permit.done():
            ended = self._ended
            yield background.finished(permit, background.TICK)
            # All waiters fail now, or each would wait for the same time-out after the other.
            if self._last_failure is not old_failure:
                raise StoreUnavailable(*self._last_failure)
            stalled = stalled + background.TICK if ended == self._ended else 0.0
            if stalled >= _STALL_TIMEOUT:
                raise StoreUnavailable(f"the store has sent no large result for {stalled:.0f} s")
