"""The `receive` and `send` that an ASGI application gets for a keyed request."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from onceward.http.exchange import Exchange
from onceward.http.responses import Headers, Response, header
from onceward.http.spool import Spool
from onceward.storage.flow import arun

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# An endless stream would fill the disk while its transaction waits for the last byte.
LARGEST_HELD = 1 << 30


def is_framed(status: int, headers: Headers) -> bool:
    """Whether a client can tell that this response is whole before the server ends it."""
    return status in (204, 304) or header(headers, b"content-length") is not None


async def answer(response: Response, send: Send) -> None:
    status, headers = response.status, response.headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


class Relay:
    """The client sees the end of the response only after the outcome is settled."""

    __slots__ = (
        "_body",
        "_exchange",
        "_gone",
        "_holding",
        "_over",
        "_receive",
        "_request",
        "_send",
        "_start",
        "settled",
    )

    def __init__(self, exchange: Exchange, request: Spool, receive: Receive, send: Send) -> None:
        self._exchange = exchange
        self._request = request.chunks()
        self._receive = receive
        self._send = send
        self._start: Message | None = None
        self._body = Spool()
        self._holding = True
        self._gone = False
        self._over: asyncio.Event | bool = False
        self.settled = False

    async def receive(self) -> Message:
        for chunk, more in self._request:
            return {"type": "http.request", "body": chunk, "more_body": more}
        # News of a hang-up waits for the response's end, or it would cancel the handler.
        if self._over is not True:
            over = self._over = self._over or asyncio.Event()
            await over.wait()
        return await self._receive()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and self._start is None:
            self._start = message
            headers = message["headers"] = list(message.get("headers", ()))
            if not (self._exchange.holds_whole_response or is_framed(message["status"], headers)):
                await self._let_go(more=True)
        elif message["type"] != "http.response.body" or self._start is None or self.settled:
            await self._pass(message)
        elif message.get("more_body"):
            await self._take(message)
        else:
            await self._finish(self._start, message)

    def close(self) -> None:
        self._body.close()

    async def _take(self, message: Message) -> None:
        limit = self._exchange.rules.max_response
        self._keep(message)
        if not self._holding:
            await self._pass(message)
        elif not self._exchange.holds_whole_response and self._body.size > limit:
            await self._let_go(more=True)
        elif self._body.size > max(limit, LARGEST_HELD):
            raise RuntimeError("atomic=True cannot hold back a response of over 1 GiB")

    def _keep(self, message: Message) -> None:
        if self._holding or self._body.size <= self._exchange.rules.max_response:
            self._body.write(message.get("body", b""))

    async def _finish(self, start: Message, last: Message) -> None:
        whole = self._holding and not self._body.size
        self._keep(last)
        self.settled = True
        instead = await arun(self._exchange.settle(start["status"], start["headers"], self._body))
        if instead:
            await answer(instead, self._pass)
        elif self._holding and not whole:
            await self._let_go(more=False)
        else:
            if whole:
                await self._pass(start)
            await self._pass(last)
        if isinstance(self._over, asyncio.Event):
            self._over.set()
        self._over = True

    async def _let_go(self, *, more: bool) -> None:
        assert self._start is not None
        self._holding = False
        # A copy: outer middleware adds to the headers in place, and would again on a replay.
        await self._pass({**self._start, "headers": list(self._start["headers"])})
        if self._body.size:
            for chunk, follows in self._body.chunks():
                await self._pass(
                    {"type": "http.response.body", "body": chunk, "more_body": follows or more}
                )

    async def _pass(self, message: Message) -> None:
        if not self._gone:
            try:
                await self._send(message)
            except OSError:  # how a server tells that the client has hung up
                self._gone = True
