"""Lets the commands of concurrent callers share a round trip and a commit."""

import asyncio
import contextlib
import contextvars
import enum
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Literal, TypeVar

from onceward.errors import StoreUnavailable
from onceward.runtime import background
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.runtime.scoped import PerLoop, PerProcess

C = TypeVar("C")
R = TypeVar("R")

# This many callers send for themselves, and this many groups are under way at once. With two, the
# database and Python work at the same time.
_MAX_IN_FLIGHT = 2
_MAX_COMMANDS = 128
# Written in hex, this still fits the default packet limit of any MySQL.
_MAX_BYTES = 256 << 10
# A group that fails within this many seconds leaves each caller the time for a try of its own.
_QUICK_FAILURE = 0.5


class Unsent(enum.Enum):
    ALONE = enum.auto()


ALONE: Literal[Unsent.ALONE] = Unsent.ALONE
"""The reply to a command that its group did not settle, and that its caller must send itself."""


class GroupCommit(Generic[C, R]):
    """Sends a command at once if few others are under way, and otherwise in the next group.

    `send_group` returns a reply for each command. It runs in none of its callers' contexts, and
    must not wait long for a row, since that would hold up unrelated keys. `may_group` says whether
    a command can go in a group. A command must be safe to send twice.
    """

    def __init__(
        self,
        send_alone: Callable[[C], Flow[R]],
        send_group: Callable[[Sequence[C]], Flow[Sequence[R | Unsent]]],
        may_group: Callable[[C], bool],
        size: Callable[[C], int],
    ) -> None:
        self._send_alone, self._may_group, self._size = send_alone, may_group, size
        # Two queues, because blocking code on a loop's thread must not wait for that loop's tasks.
        self._of_threads = PerProcess(lambda: _Queue(send_group, None))
        self._of_tasks = PerLoop(lambda: _Queue(send_group, asyncio.get_running_loop()))

    def send(self, command: C) -> Flow[R]:
        queue: _Queue = yield Step(self._of_threads.get, self._queue_of_loop)
        queue.callers.append(None)
        try:
            if len(queue.callers) > _MAX_IN_FLIGHT and self._may_group(command):
                reply: R | Unsent = yield from queue.send(command, self._size(command))
                if reply is not ALONE:
                    return reply
            return (yield from self._send_alone(command))
        finally:
            queue.callers.pop()

    async def _queue_of_loop(self) -> "_Queue":
        return self._of_tasks.get()


class _Queue:
    """The commands that wait for a group, of one event loop or of all threads."""

    def __init__(
        self,
        send_group: Callable[[Sequence[Any]], Flow[Sequence[Any]]],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.callers: list[None] = []  # a count that threads can change without a lock
        self._send_group, self._loop = send_group, loop
        self._waiting: deque[tuple[Any, int, background.Job[Any]]] = deque()
        self._lock = threading.Lock()
        self._senders = 0
        self._is_starting = False

    def send(self, command: object, size: int) -> Flow[Any]:
        reply: background.Job[Any] = self._loop.create_future() if self._loop else Future()
        self._waiting.append((command, size, reply))
        try:
            self._start_sender()
            return (yield Step(Future.result, _same, (reply,)))
        except BaseException:
            if not self._loop:  # a task's cancellation has done this already
                reply.cancel()
            raise

    def _start_sender(self) -> None:
        with self._lock:
            if self._is_starting or self._senders == _MAX_IN_FLIGHT or not self._waiting:
                return
            self._senders, self._is_starting = self._senders + 1, True
        sender: background.Job[None] | None = None
        try:
            with contextlib.suppress(RuntimeError):  # the process can start no more threads
                sender = contextvars.Context().run(self._new_sender)
        finally:  # a signal or gevent's time-out can be raised here too
            if sender:
                # On a loop, the callers that it woke run first, and so share the next group.
                sender.add_done_callback(self._sender_ended)
            else:
                self._sender_ended(None)

    def _new_sender(self) -> background.Job[None]:
        if self._loop:
            return background.in_task(arun(self._send_next()))
        return background.in_thread(lambda: run(self._send_next()))

    def _sender_ended(self, sender: background.Job[None] | None) -> None:
        with self._lock:
            self._senders -= 1
        if not sender or sender.cancelled():  # perhaps before it began
            self._is_starting = False
            _answer([reply for _, reply in self._take(everything=True)], ALONE)
        self._start_sender()

    def _send_next(self) -> Flow[None]:
        self._is_starting = False
        if not (group := self._take()):
            return
        commands, replies = zip(*group, strict=True)
        began = time.monotonic()
        try:
            self._start_sender()
            results = yield from self._send_group(commands)
            for reply, result in zip(replies, results, strict=True):
                if not reply.done():
                    reply.set_result(result)
        except StoreUnavailable as error:
            if time.monotonic() < began + _QUICK_FAILURE:
                return  # the cause may be one row, or a hook that needs its caller's context
            # Those in the queue fail too, since another time-out would overrun their deadline.
            for _, reply in (*group, *self._take(everything=True)):
                if not reply.done():
                    reply.set_exception(type(error)(*error.args))
        finally:
            _answer(replies, ALONE)  # any other error is then raised to the caller that caused it

    def _take(self, *, everything: bool = False) -> list[tuple[Any, background.Job[Any]]]:
        group: list[tuple[Any, background.Job[Any]]] = []
        used = 0
        with self._lock:
            while self._waiting and (
                everything or (len(group) < _MAX_COMMANDS and used < _MAX_BYTES)
            ):
                command, size, reply = self._waiting.popleft()
                if _is_awaited(reply):
                    group.append((command, reply))
                    used += size
        return group


def _is_awaited(reply: background.Job[Any]) -> bool:
    """Whether the caller still waits. A thread can then no longer cancel, and so race the reply."""
    if isinstance(reply, Future):
        return reply.set_running_or_notify_cancel()
    return not reply.cancelled()


def _answer(replies: Sequence[background.Job[Any]], result: object) -> None:
    for reply in replies:
        if not reply.done():
            reply.set_result(result)


def _same(future: Any) -> Any:
    return future
