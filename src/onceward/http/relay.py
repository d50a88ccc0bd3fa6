"""The `receive` and `send` that an ASGI application gets for a keyed request."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from onceward.flow import arun
from onceward.http.exchange import Exchange
from onceward.http.outflow import Outflow
from onceward.http.responses import Response, is_framed
from onceward.http.spool import Spool

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


def starts_framed(start: Message) -> bool:
    headers = start.get("headers")
    if type(headers) is not list:  # ASGI allows any iterable, which reading would use up
        headers = start["headers"] = list(headers or ())
    return is_framed(start["status"], headers)


async def answer(response: Response, send: Send) -> None:
    status, headers = response.status, response.headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


class Relay:
    """The client sees the end of the response only after the outcome is settled."""

    __slots__ = (
        "_exchange",
        "_gone",
        "_outflow",
        "_over",
        "_read",
        "_receive",
        "_request",
        "_send",
        "_start",
        "_started",
        "replaced",
        "settled",
    )

    def __init__(self, exchange: Exchange, request: Spool, receive: Receive, send: Send) -> None:
        self._exchange = exchange
        self._request = request
        self._read: int | None = 0
        self._receive = receive
        self._send = send
        self._start: Message | None = None
        self._outflow: Outflow | None = None  # only for a response that comes in pieces
        self._started = self._gone = False
        self._over: asyncio.Event | bool = False
        self.settled = self.replaced = False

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
            self._start = message
            if not (starts_framed(message) or self._exchange.holds_whole_response):
                await self._pass_chunks(())
        elif start is None or self.settled or message["type"] != "http.response.body":
            await self._pass(message)
        elif message.get("more_body"):
            outflow = self._outflow = self._outflow or Outflow(self._exchange, not self._started)
            chunks = outflow.take(message.get("body", b""))
            if not outflow.is_holding:
                await self._pass_chunks(chunks)
        else:
            last = message.get("body", b"")
            body = self._outflow.finish(last) if self._outflow else last
            self.settled = True
            if instead := await arun(
                self._exchange.settle(start["status"], start["headers"], body)
            ):
                await answer(instead, self._pass)
                # Or the application would go on to the background tasks of a failed request.
                self.replaced = True
                raise RuntimeError("the response was replaced, because its commit failed")
            if self._outflow:
                await self._pass_chunks(self._outflow.rest(), ending=True)
            else:
                await (self._pass(message) if self._started else self._pass(start, message))
            if isinstance(self._over, asyncio.Event):
                self._over.set()
            self._over = True

    def close(self) -> None:
        if self._outflow:
            self._outflow.close()

    async def _pass_chunks(self, chunks: Iterable[bytes], *, ending: bool = False) -> None:
        assert self._start is not None
        if not self._started:
            self._started = True
            # A copy: outer middleware adds to the headers in place, and would again on a replay.
            await self._pass({**self._start, "headers": list(self._start["headers"])})
        for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
            more = following is not None or not ending
            await self._pass({"type": "http.response.body", "body": chunk, "more_body": more})

    async def _pass(self, *messages: Message) -> None:
        try:
            for message in () if self._gone else messages:
                await self._send(message)
        except OSError:  # how a server tells that the client has hung up
            self._gone = True
