"""Streaming responses, whose code runs after the middleware has returned."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from onceward.flow import Flow, arun, run
from onceward.http.exchange import Exchange
from onceward.http.outflow import Outflow
from onceward.http.streams import Chunks, Started, to_the_end
from onceward.keys.attempt import Attempt
from onceward.storage import jobs


def keep_current(attempt: Attempt, response: Any) -> None:
    """Let the code that makes a stream see `current()`."""
    if response.streaming and not getattr(response, "file_to_stream", None):
        each = _each_awaited_within if response.is_async else _each_within
        response.streaming_content = each(attempt, response.streaming_content)


def _each_within(scope: Attempt | Exchange, source: Iterator[bytes]) -> Iterator[bytes]:
    while True:
        with scope:
            chunk = next(source, None)
        if chunk is None:
            return
        yield chunk


async def _each_awaited_within(
    scope: Attempt | Exchange, source: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    while True:
        with scope:
            chunk = await anext(source, None)
        if chunk is None:
            return
        yield chunk


class Stream:
    """A leased request's body, which is settled at its end, whoever is listening."""

    def __init__(
        self,
        exchange: Exchange,
        outflow: Outflow,
        settle: Callable[[bytes | None], Flow[object]],
        source: Any,
    ) -> None:
        self._exchange = exchange
        self._outflow = outflow
        self._settle = settle
        self._source = source
        self._is_heard = True
        self._handed: asyncio.Queue[bytes | None] = asyncio.Queue()

    def blocking(self) -> Iterable[bytes]:
        return Started(to_the_end(self._chunks()))

    async def awaited(self) -> AsyncIterator[bytes]:
        chunks = self._listen()
        await anext(chunks)  # so that the loop closes it, if Django never does
        return chunks

    def awaited_elsewhere(self) -> AsyncIterator[bytes]:
        """For a blocking server, which reads it on a loop that is not there yet."""
        return self._awaited_chunks()

    def _chunks(self) -> Chunks:
        yield b""
        try:
            for chunk in _each_within(self._exchange, self._source):
                yield from self._outflow.take(chunk)
        except BaseException as error:
            run(self._exchange.raised(error))
            raise
        run(self._settle(self._outflow.finish()))
        yield from self._outflow.rest()

    async def _awaited_chunks(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in _each_awaited_within(self._exchange, self._source):
                for piece in self._outflow.take(chunk):
                    yield piece
        except BaseException as error:
            await arun(self._exchange.raised(error))
            raise
        await arun(self._settle(self._outflow.finish()))
        for piece in self._outflow.rest():
            yield piece

    async def _listen(self) -> AsyncGenerator[bytes, None]:
        """The view's generator runs in a task of its own, which a hang-up does not cancel."""
        pump = None
        try:
            yield b""
            pump = jobs.in_task(self._pump())
            while (chunk := await self._handed.get()) is not None:
                try:
                    yield chunk
                finally:
                    self._handed.task_done()
        finally:
            self._is_heard = False
            with contextlib.suppress(asyncio.QueueEmpty):
                self._handed.get_nowait()
                self._handed.task_done()
            await jobs.to_the_end(pump or jobs.in_task(self._pump()))

    async def _pump(self) -> None:
        try:
            async for chunk in self._awaited_chunks():
                if self._is_heard:
                    self._handed.put_nowait(chunk)
                    await self._handed.join()
        finally:
            self._handed.put_nowait(None)
