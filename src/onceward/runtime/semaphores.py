"""Waiting in line, first come first served, for threads and tasks alike."""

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
_held = contextvars.ContextVar("onceward_turns", default=())


class FairSemaphore:
    """A semaphore."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return not self._free

    def ask(self, *, first: bool = False) -> Future[None]:
        """Return a ticket that is done once its holder has a place."""
        ticket: Future[None] = Future()
        with self._lock:
            if self._free:
                self._free -= 1
                ticket.set_result(None)
            elif first:
                self._waiting.appendleft(ticket)
            else:
                self._waiting.append(ticket)
        return ticket

    def leave(self, ticket: Future[None]) -> None:
        """Give up the ticket's place, or its spot in the queue."""
        if ticket.cancel():
            return
        with self._lock:
            while self._waiting:
                successor = self._waiting.popleft()
                if successor.set_running_or_notify_cancel():
                    successor.set_result(None)
                    return
            self._free += 1

    def during(self, work: Flow[T]) -> Flow[T]:
        """Do `work` in a place, however long that takes to get. Work inside it shares the place."""
        if self in _held.get():
            return (yield from work)
        ticket, token = self.ask(), _held.set((*_held.get(), self))
        try:
            yield from background.until_done(ticket)
            return (yield from work)
        finally:
            self.leave(ticket)
            restore(token)


class KeyedLock:
    """A line for each name, kept only while someone is in it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector may close an abandoned waiter inside it
        self._waiting: dict[Hashable, dict[Future[None], None]] = {}

    def join(self, queue: Hashable) -> Future[None] | None:
        """None for the first, which is the usual case and must be cheap. Else done at its turn."""
        with self._lock:
            if queue not in self._waiting:
                self._waiting[queue] = {}
                return None
            turn: Future[None] = Future()
            self._waiting[queue][turn] = None
            return turn

    def leave(self, queue: Hashable, turn: Future[None] | None) -> None:
        with self._lock:
            waiting = self._waiting[queue]
            if turn and not turn.done():
                del waiting[turn]
            elif not waiting:
                del self._waiting[queue]
            else:
                del waiting[successor := next(iter(waiting))]
                successor.set_result(None)
