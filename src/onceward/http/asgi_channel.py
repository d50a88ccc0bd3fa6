"""The `receive` and `send` that an ASGI application gets for a keyed request."""

import asyncio
import itertools
import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from onceward.http.cookies import without_overrides
from onceward.http.exchange import Exchange
from onceward.http.response_buffer import ResponseBuffer
from onceward.http.responses import IncompleteResponse, Response, is_framed
from onceward.http.spool import Spool
from onceward.runtime.flow import Flow, arun

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_PIECE = 1 << 18
# The names of exceptions by which an iterator, a file or a queue tells of its normal end.
_ENDS_OF_DATA = (
    "StopIteration",
    "StopAsyncIteration",
    "EOFError",
    "EndOfStream",
    "Empty",
    "QueueEmpty",
)


def starts_framed(start: Message) -> bool:
    headers = start.get("headers")
    if type(headers) is not list:  # ASGI allows any iterable, which reading would use up
        headers = start["headers"] = list(headers or ())
    return is_framed(start["status"], headers)


async def keep_replayed_cookies(replayed: list[bytes], start: Message) -> None:
    """Outer middleware takes a replay's client for a new guest, and would give it another id."""
    start["headers"] = without_overrides(start["headers"], replayed)


async def answer(response: Response, send: Send) -> None:
    status, headers, body = response.status, response.headers, response.body
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if len(body) <= _PIECE:
        return await send({"type": "http.response.body", "body": body})
    # In pieces, so that the server does not buffer a copy of the whole for each slow client.
    for at in range(0, len(body), _PIECE):
        piece, more = body[at : at + _PIECE], at + _PIECE < len(body)
        await send({"type": "http.response.body", "body": piece, "more_body": more})
    return None


class AsgiChannel:
    """The client sees the end of the response only after the outcome is settled."""

    __slots__ = (
        "_buffer",
        "_error_at_start",
        "_exchange",
        "_gone",
        "_over",
        "_read",
        "_receive",
        "_request",
        "_send",
        "_sent_start",
        "_start",
        "replaced",
        "sees_final_head",
        "settled",
    )

    def __init__(self, exchange: Exchange, request: Spool, receive: Receive, send: Send) -> None:
        self._exchange = exchange
        self._request = request
        self._read: int | None = 0
        self._receive = receive
        self._send = send
        self._start: Message | None = None
        self._buffer: ResponseBuffer | None = None  # only for a response that comes in pieces
        self._sent_start: Message | None = None  # as outer middleware has it
        self._gone = False
        self._over: asyncio.Event | bool = False
        self.settled = self.replaced = self.sees_final_head = False

    async def receive(self) -> Message:
        if self._read is not None:
            chunk, self._read = self._request.chunk_at(self._read)
            return {"type": "http.request", "body": chunk, "more_body": self._read is not None}
        # News of a hang-up waits for the response's end, or it would cancel the handler.
        if self._over is not True:
            over = self._over = self._over or asyncio.Event()
            await over.wait()
        return await self._receive()

    async def send(self, message: Message) -> None:
        start = self._start
        if start is None and message["type"] == "http.response.start":
            self._start, self._error_at_start = message, sys.exception()
            if not (starts_framed(message) or self._exchange.holds_whole_response):
                await self._pass_chunks(())
        elif start is None or self.settled or message["type"] != "http.response.body":
            await self._pass(message)
        elif message.get("more_body"):
            buffer = self._buffer or self._start_buffer(start)
            chunks = buffer.take(message.get("body", b""))
            if not buffer.is_holding:
                await self._pass_chunks(chunks)
        elif instead := await arun(self._settle(start, message.get("body", b""))):
            await answer(instead, self._pass)
            # Or the application would go on to the background tasks of a failed request.
            self.replaced = True
            raise RuntimeError("the response was replaced, because its commit failed")
        else:
            await self._pass_end(start, message)

    async def on_final_head(self, start: Message) -> None:
        await arun(self._exchange.note_sent(start["headers"]))

    def close(self) -> None:
        if self._buffer:
            self._buffer.close()

    def _start_buffer(self, start: Message) -> ResponseBuffer:
        self._buffer = ResponseBuffer(self._exchange, start["status"], start["headers"])
        return self._buffer

    def _settle(self, start: Message, last: bytes) -> Flow[Response | None]:
        exchange = self._exchange
        if exchange.cut_short_by:
            raise exchange.cut_short_by
        body: bytes | None = last
        if self._buffer or not last:
            self._refuse_an_end_by_error()
            body = (self._buffer or self._start_buffer(start)).finish(last)
        ending = exchange.settle(start["status"], start["headers"], body)
        self.settled = True
        return ending

    async def _pass_end(self, start: Message, message: Message) -> None:
        known = len(start["headers"])
        if not (sent := self._sent_start):
            sent = self._sent_start = start
            await self._pass(start)
        if len(sent["headers"]) != known and not self.sees_final_head:  # they were added in place
            await arun(self._exchange.note_sent(sent["headers"]))
        if self._buffer:
            await self._pass_chunks(self._buffer.rest(), ending=True)
        else:
            await self._pass(message)
        if isinstance(self._over, asyncio.Event):
            self._over.set()
        self._over = True

    def _refuse_an_end_by_error(self) -> None:
        """Middleware that ends a stream in its `except` or `finally` has only half of it."""
        error = sys.exception()
        if error not in (None, self._error_at_start) and type(error).__name__ not in _ENDS_OF_DATA:
            raise IncompleteResponse("the response was ended after an exception") from error

    async def _pass_chunks(self, chunks: Iterable[bytes], *, ending: bool = False) -> None:
        assert self._start is not None
        if not self._sent_start:
            # A copy: outer middleware adds to the headers in place, and would again on a replay.
            self._sent_start = {**self._start, "headers": list(self._start["headers"])}
            await self._pass(self._sent_start)
        for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
            more = following is not None or not ending
            await self._pass({"type": "http.response.body", "body": chunk, "more_body": more})

    async def _pass(self, message: Message) -> None:
        try:
            if not self._gone:
                await self._send(message)
        except OSError:  # how a server tells that the client has hung up
            self._gone = True
