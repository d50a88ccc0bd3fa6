"""Coalescing the commands of concurrent tasks into one round trip."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from onceward.storage.base import TIMEOUT, Store
from onceward.storage.jobs import TICK

T = TypeVar("T")

# Redis runs a batch without a break, so these bound how long its other clients wait.
MOST_ITEMS = 256
_MOST_BYTES = 1 << 20


class Batcher(Generic[T]):
    """Sends at once when idle; what arrives during a round trip shares the next one."""

    def __init__(self, store: Store, send: Callable[[list[T]], Awaitable[list[Any]]]) -> None:
        self._store = store
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[T, int, asyncio.Future[Any]]] = deque()
        self._in_flight: list[asyncio.Future[Any]] = []
        self._sender: asyncio.Task[None] | None = None
        self._watching = False
        self._context = contextvars.Context()  # so that no caller's variables are kept alive

    def submit(self, item: T, size: int) -> asyncio.Future[Any]:
        reply = self._loop.create_future()
        self._waiting.append((item, size, reply))
        if self._sender is None or self._sender.done():
            self._sender = self._loop.create_task(self._drain(), context=self._context)
            if not self._watching:
                self._watch(self._in_flight, 0.0)
        return reply

    async def _drain(self) -> None:
        while self._waiting:
            items: list[T] = []
            replies = self._in_flight = []
            total = 0
            while self._waiting and len(items) < MOST_ITEMS and total < _MOST_BYTES:
                item, size, reply = self._waiting.popleft()
                if not reply.done():
                    items.append(item)
                    replies.append(reply)
                    total += size
            try:
                results = await self._send(items) if items else []
            except Exception as error:
                self._fail(error)
            else:
                for reply, result in zip(replies, results, strict=True):
                    if not reply.done():
                        reply.set_result(result)

    def _watch(self, last_seen: object, waited: float) -> None:
        # One slow timer for all batches: a time-out on each would cost a lone caller dearly.
        waited = waited + TICK if self._in_flight is last_seen else TICK
        sender = self._sender
        if sender and waited > TIMEOUT:
            sender.cancel()
            self._sender = None
            self._fail(self._store.silent())
        elif sender and sender.done():
            self._sender = None
            if sender.cancelled():
                self._fail(self._store.unavailable("the task that talks to it was cancelled"))
        self._watching = self._sender is not None
        if self._watching:
            self._loop.call_later(TICK, self._watch, self._in_flight, waited, context=self._context)

    def _fail(self, error: Exception) -> None:
        """Those still in the queue fail too: a second wait would overrun their deadline."""
        for reply in (*self._in_flight, *(reply for _, _, reply in self._waiting)):
            if not reply.done():
                reply.set_exception(type(error)(*error.args))
        self._waiting.clear()
