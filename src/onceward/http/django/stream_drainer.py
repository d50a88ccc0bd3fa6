"""An async stream that runs to its end after its reader has gone."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

from onceward.runtime import background


class StreamDrainer:
    """Reads chunks in a task of its own, which goes on when the client's task is cancelled."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._listener: asyncio.Task[Any] | None = None
        self._handed: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._wanted = asyncio.Event()
        self._is_heard = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        task = self._start()
        if (listener := asyncio.current_task()) and listener is not self._listener:
            self._listener = listener
            listener.add_done_callback(self._note_end)
        self._wanted.set()
        try:
            if (chunk := await self._handed.get()) is not None:
                return chunk
        except asyncio.CancelledError:
            self._hang_up()
            await background.to_the_end(task)  # while the request still has its thread
            raise
        self._handed.put_nowait(None)
        await task
        raise StopAsyncIteration

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._hang_up)

    def _note_end(self, listener: asyncio.Task[Any]) -> None:
        if listener.cancelled() or listener.exception():
            self._hang_up()

    def _hang_up(self) -> None:
        self._is_heard = False
        self._wanted.set()
        self._start()

    def _start(self) -> asyncio.Task[None]:
        self._task = self._task or background.in_task(self._drainer())
        return self._task

    async def _drainer(self) -> None:
        try:
            async for chunk in self._chunks:
                if self._is_heard:
                    self._wanted.clear()
                    self._handed.put_nowait(chunk)
                    await self._wanted.wait()
        finally:
            self._handed.put_nowait(None)
