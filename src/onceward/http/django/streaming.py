"""Streaming responses, whose code runs after the middleware has returned."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asgiref.sync import sync_to_async

from onceward.http.django.stream_drainer import StreamDrainer
from onceward.http.exchange import Exchange
from onceward.http.response_buffer import ResponseBuffer
from onceward.http.streams import Chunks, Started
from onceward.keys.attempt import Attempt
from onceward.runtime.flow import Flow, Step, arun, run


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


async def run_out(response: Any) -> None:
    """Read a response that Django will not, because its client has left."""
    if response.streaming and response.is_async:
        async for _ in response.streaming_content:
            pass
    elif response.streaming:
        await sync_to_async(lambda: deque(response.streaming_content, 0))()


class Stream:
    """A leased request's body, which is settled at its end, whoever is listening."""

    def __init__(
        self,
        exchange: Exchange,
        buffer: ResponseBuffer,
        settle: Callable[[bytes | None], Flow[object]],
        response: Any,
    ) -> None:
        self._exchange = exchange
        self._buffer = buffer
        self._settle = settle
        self._response = response
        self._source = response.streaming_content
        # At a hang-up Django would close the view's generator, which then looks finished.
        self._closers, response._resource_closers = response._resource_closers, []

    def attach(self) -> Flow[Any]:
        """Return the response, with this as its body."""
        response = self._response
        if response.is_async:
            response.streaming_content = yield Step(self._for_a_later_loop, self._for_this_loop)
        else:
            response.streaming_content = Started(self._chunks(), run_out=True)
        return response

    def _chunks(self) -> Chunks:
        with self._closing():
            try:
                yield b""
                for chunk in _each_within(self._exchange, self._source):
                    yield from self._buffer.take(chunk)
                ending = self._settle(self._buffer.finish())
            except BaseException as error:
                run(self._exchange.raised(error))
                raise
            run(ending)
            yield from self._buffer.rest()

    async def _awaited_chunks(self) -> AsyncIterator[bytes]:
        with self._closing():
            try:
                yield b""
                async for chunk in _each_awaited_within(self._exchange, self._source):
                    for piece in self._buffer.take(chunk):
                        yield piece
                ending = self._settle(self._buffer.finish())
            except BaseException as error:
                await arun(self._exchange.raised(error))
                raise
            await arun(ending)
            for piece in self._buffer.rest():
                yield piece

    def _for_a_later_loop(self) -> AsyncIterator[bytes]:
        """Under WSGI, Django reads an async stream whole, on a loop of its own."""
        return self._awaited_chunks()

    async def _for_this_loop(self) -> AsyncIterator[bytes]:
        chunks = self._awaited_chunks()
        await anext(chunks)  # so that the loop closes it, if it is dropped
        return StreamDrainer(chunks)

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._buffer.close()
            for close in self._closers:
                with contextlib.suppress(Exception):  # as Django does
                    close()
