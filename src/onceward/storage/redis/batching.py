"""Combines the commands of concurrent tasks into batches, each of which is one round trip."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

from onceward.runtime.background import TICK, TIMEOUT
from onceward.storage.base import Store

# Redis runs a batch without a break, so these bound how long its other clients wait.
_MAX_ITEMS = 256
_MAX_BYTES = 1 << 20
# A batch of this size is sent without waiting for the one ahead, so that Redis and Python overlap.
_EAGER_BATCH_SIZE = 32
_MAX_IN_FLIGHT = 4

# This is called with a string reply, before any caller in its batch wakes.
Preview = Callable[[bytes], None]


class Batch:
    __slots__ = ("abort", "after", "arguments", "keys", "previews", "replies", "size", "waited")

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self.arguments: list[bytes] = []
        self.replies: list[asyncio.Future[Any]] = []
        self.previews: list[Preview | None] = []
        self.after: list[Callable[[], None]] = []
        self.size = 0
        self.waited = 0.0
        self.abort: Callable[[], object] | None = None  # set only while it is in flight


class Batcher:
    """Sends a command at once when idle. Commands that arrive meanwhile share the next round trip.

    `send` must start a batch, set its `abort`, and have `settle` called when it ends.
    """

    def __init__(self, store: Store, send: Callable[["Batcher", Batch], None]) -> None:
        self._store = store
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._filling = Batch()
        self._full: list[Batch] = []
        self._in_flight: list[Batch] = []
        self._waking = 0
        self._watching = False

    def submit(self, key: bytes, argument: bytes, preview: Preview | None) -> asyncio.Future[Any]:
        reply: asyncio.Future[Any] = asyncio.Future(loop=self._loop)
        batch = self._filling
        batch.keys.append(key)
        batch.arguments.append(argument)
        batch.replies.append(reply)
        batch.previews.append(preview)
        batch.size += len(argument)
        idle = not (self._in_flight or self._waking)
        if idle or len(batch.keys) >= _EAGER_BATCH_SIZE or batch.size >= _MAX_BYTES:
            self._send_next()
        return reply

    def after_sending(self, callback: Callable[[], None]) -> None:
        """If any command is queued or in flight, call back when the newest one has ended."""
        if self._filling.keys:
            self._filling.after.append(callback)
        elif pending := self._full or self._in_flight:
            pending[-1].after.append(callback)

    def settle(self, batch: Batch, outcome: list[Any] | Exception) -> None:
        if batch.abort is None:
            return
        batch.abort = None
        self._in_flight.remove(batch)
        if isinstance(outcome, Exception):
            # The queued batches fail too, because waiting again would overrun their deadline.
            failed, self._full, self._filling = [batch, *self._full, self._filling], [], Batch()
            for reply in (reply for each in failed for reply in each.replies):
                if not reply.done():
                    reply.set_exception(type(outcome)(*outcome.args))
            for callback in (callback for each in failed for callback in each.after):
                callback()
            return
        for callback in batch.after:
            callback()
        for reply, preview, result in zip(batch.replies, batch.previews, outcome, strict=True):
            if preview and type(result) is bytes:
                preview(result)
            if not reply.cancelled():
                reply.set_result(result)
        if len(outcome) > 1 and not self._full:
            # The callers that were just woken run first, so their next commands share a batch.
            self._waking += 1
            self._loop.call_soon(self._after_waking)
        else:
            self._send_next()

    def _after_waking(self) -> None:
        self._waking -= 1
        self._send_next()

    def _send_next(self) -> None:
        if not (self._full or self._filling.keys):
            return
        batch, room = self._filling, len(self._in_flight) < _MAX_IN_FLIGHT
        if (room and not self._full) or len(batch.keys) >= _MAX_ITEMS or batch.size >= _MAX_BYTES:
            self._full.append(batch)
            self._filling = Batch()
        if room:
            batch = self._full.pop(0)
            self._in_flight.append(batch)
            self._send(self, batch)
            if not self._watching:
                self._tick_later()

    def _tick_later(self) -> None:
        # All batches share one coarse timer, since a timer for each would slow a single caller.
        self._watching = True
        self._loop.call_later(TICK, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        self._watching = False
        for batch in list(self._in_flight):
            batch.waited += TICK
            if batch.waited >= TIMEOUT and (abort := batch.abort):
                self.settle(batch, self._store.timed_out())
                abort()
        if self._in_flight:
            self._tick_later()
