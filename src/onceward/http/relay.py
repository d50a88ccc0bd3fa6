"""The `receive` and `send` that an ASGI application gets for a keyed request."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from onceward.http.exchange import Exchange
from onceward.http.responses import Response, header
from onceward.http.spool import Spool
from onceward.storage.flow import arun

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# An endless stream would fill the disk while its transaction waits for the last byte.
LARGEST_HELD = 1 << 30


def is_framed(start: Message) -> bool:
    """Whether a client can tell that this response is whole before the server ends it."""
    headers = start.get("headers")
    if type(headers) is not list:  # ASGI allows any iterable, which reading would use up
        headers = start["headers"] = list(headers or ())
    return header(headers, b"content-length") is not None or start["status"] in (204, 304)


async def answer(response: Response, send: Send) -> None:
    status, headers = response.status, response.headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


class Relay:
    """The client sees the end of the response only after the outcome is settled."""

    __slots__ = (
        "_chunks",
        "_exchange",
        "_gone",
        "_holding",
        "_over",
        "_read",
        "_receive",
        "_request",
        "_send",
        "_start",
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
        self._chunks: Spool | None = None  # only for a response that comes in pieces
        self._holding = True
        self._gone = False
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
            if not (is_framed(message) or self._exchange.holds_whole_response):
                await self._let_go(more=True)
        elif start is None or self.settled or message["type"] != "http.response.body":
            await self._pass(message)
        elif message.get("more_body"):
            await self._take(message)
        else:
            body = self._whole(message) if self._chunks else message.get("body", b"")
            self.settled = True
            if instead := await arun(
                self._exchange.settle(start["status"], start["headers"], body)
            ):
                await answer(instead, self._pass)
                # Or the application would go on to the background tasks of a failed request.
                self.replaced = True
                raise RuntimeError("the response was replaced, because its commit failed")
            if not self._holding:
                await self._pass(message)
            else:
                await (self._let_go(more=False) if self._chunks else self._pass(start, message))
            if isinstance(self._over, asyncio.Event):
                self._over.set()
            self._over = True

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()

    async def _take(self, message: Message) -> None:
        size, limit = self._keep(message).size, self._exchange.rules.max_response
        if not self._holding:
            await self._pass(message)
        elif not self._exchange.holds_whole_response and size > limit:
            await self._let_go(more=True)
        elif size > max(limit, LARGEST_HELD):
            raise RuntimeError("atomic=True cannot hold back a response of over 1 GiB")

    def _keep(self, message: Message) -> Spool:
        chunks = self._chunks = self._chunks or Spool()
        if self._holding or chunks.size <= self._exchange.rules.max_response:
            chunks.write(message.get("body", b""))
        return chunks

    def _whole(self, last: Message) -> bytes | None:
        chunks = self._keep(last)
        return chunks.whole() if chunks.size <= self._exchange.rules.max_response else None

    async def _let_go(self, *, more: bool) -> None:
        assert self._start is not None
        self._holding = False
        # A copy: outer middleware adds to the headers in place, and would again on a replay.
        await self._pass({**self._start, "headers": list(self._start["headers"])})
        for chunk, follows in self._chunks.chunks() if self._chunks else ():
            await self._pass(
                {"type": "http.response.body", "body": chunk, "more_body": follows or more}
            )

    async def _pass(self, *messages: Message) -> None:
        try:
            for message in () if self._gone else messages:
                await self._send(message)
        except OSError:  # how a server tells that the client has hung up
            self._gone = True
