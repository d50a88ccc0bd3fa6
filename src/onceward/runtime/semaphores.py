"""A semaphore and a lock for each key. Both serve threads and tasks alike, in order."""

import contextvars
import threading
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from typing import TypeVar

from onceward.runtime import background
from onceward.runtime.flow import Flow, restore

T = TypeVar("T")

_held: contextvars.ContextVar[tuple["FairSemaphore", ...]]
_held = contextvars.ContextVar("onceward_permits", default=())


class FairSemaphore:
    """A semaphore that grants permits in order. A permit is a future that flows can wait for."""

    def __init__(self, permits: int) -> None:
        self._free = permits
        self._waiting: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return not self._free

    def ask(self, *, first: bool = False) -> Future[None]:
        """Return a future that is done once it holds a permit. `first` skips the queue."""
        permit: Future[None] = Future()
        with self._lock:
            if self._free:
                self._free -= 1
                permit.set_result(None)
            elif first:
                self._waiting.appendleft(permit)
            else:
                self._waiting.append(permit)
        return permit

    def leave(self, permit: Future[None]) -> None:
        """Release the permit, or stop waiting for it."""
        if permit.cancel():
            return
        with self._lock:
            while self._waiting:
                successor = self._waiting.popleft()
                if successor.set_running_or_notify_cancel():
                    successor.set_result(None)
                    return
            self._free += 1

    def during(self, work: Flow[T]) -> Flow[T]:
        """Run `work` with a permit, waiting as long as it takes. Nested calls share the permit."""
        if self in _held.get():
            return (yield from work)
        permit, token = self.ask(), _held.set((*_held.get(), self))
        try:
            yield from background.until_done(permit)
            return (yield from work)
        finally:
            self.leave(permit)
            restore(token)


class KeyedLock:
    """A fair lock for each key, which takes memory only while it is held."""

    def __init__(self) -> None:
        # Re-entrant: the collector may close an abandoned waiter while it is held.
        self._lock = threading.RLock()
        self._waiting: dict[Hashable, dict[Future[None], None]] = {}

    def join(self, key: Hashable) -> Future[None] | None:
        """Take a free lock and return None, or else return a future that is done at our turn."""
        with self._lock:
            if key not in self._waiting:
                self._waiting[key] = {}
                return None
            turn: Future[None] = Future()
            self._waiting[key][turn] = None
            return turn

    def leave(self, key: Hashable, turn: Future[None] | None) -> None:
        """Release the lock, or stop waiting for it. `turn` is what `join` returned."""
        with self._lock:
            waiting = self._waiting[key]
            if turn and not turn.done():
                del waiting[turn]
            elif not waiting:
                del self._waiting[key]
            else:
                del waiting[successor := next(iter(waiting))]
                successor.set_result(None)
