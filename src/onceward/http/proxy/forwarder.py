"""An ASGI application that passes each request to the upstream, and its response back."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable
from typing import Any

import h11

from onceward.http.asgi import Scope
from onceward.http.asgi_channel import Receive, Send
from onceward.http.guard import CLAIMED
from onceward.http.proxy.link import Link
from onceward.http.proxy.upstream import Upstream

_CONNECT_TIMEOUT = 5.0
# Below any usual server's own limit, so that it seldom closes a connection as we take it.
_IDLE_LIFE = 1.0


class UpstreamUnreachable(Exception):
    """No byte of the request has left."""


class UpstreamSilent(Exception):
    """It may have the request."""


class UpstreamBrokeOff(Exception):
    """It may have the request."""


class ClientLeft(Exception):
    pass


class Forwarder:
    def __init__(self, upstream: Upstream, timeout: float) -> None:
        self._upstream = upstream
        self._timeout = timeout
        self._tls = ssl.create_default_context() if upstream.url.scheme == "https" else None
        self._idle: dict[Link, asyncio.TimerHandle] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # On a kept connection, a request that the upstream never read looks like one that it did.
        is_keyed = CLAIMED in scope
        headers = self._upstream.request_headers(scope) + [(b"connection", b"close")] * is_keyed
        head = h11.Request(
            method=scope["method"], target=self._upstream.target(scope), headers=headers
        )
        link = await self._connect() if is_keyed or not self._idle else self._take_idle()
        try:
            await _Passage(self._upstream, link, self._timeout).run(scope, head, receive, send)
        except BaseException:
            link.transport.abort()
            raise
        self._keep_or_close(link)
        await send({"type": "http.response.body"})

    async def _connect(self) -> Link:
        url, loop = self._upstream.url, asyncio.get_running_loop()
        port = url.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                _, link = await loop.create_connection(
                    Link, url.raw_host.decode(), port, ssl=self._tls
                )
        except OSError as error:
            raise UpstreamUnreachable from error
        return link

    def _take_idle(self) -> Link:
        link, timer = self._idle.popitem()
        timer.cancel()
        link.on_idle_event = None
        return link

    def _keep_or_close(self, link: Link) -> None:
        def close() -> None:
            if timer := self._idle.pop(link, None):
                timer.cancel()
            link.transport.abort()

        if not link.start_over():
            return close()
        link.on_idle_event = close
        self._idle[link] = asyncio.get_running_loop().call_later(_IDLE_LIFE, close)
        return None


class _Passage:
    """One request going up while its response comes down."""

    def __init__(self, upstream: Upstream, link: Link, timeout: float) -> None:
        self._upstream = upstream
        self._link = link
        self._timeout = timeout
        self._is_sent = asyncio.Event()
        self._silence: asyncio.Timeout | None = None
        self._awaits_client = self._is_over = False

    async def run(self, scope: Scope, head: h11.Request, receive: Receive, send: Send) -> None:
        going = asyncio.create_task(self._go_up(head, receive))
        try:
            if await self._come_down(scope, send) < 300:
                # It has accepted the request early, and may go on reading until it hangs up.
                with contextlib.suppress(TimeoutError):
                    await self._patiently(self._is_sent.wait())
        except (OSError, h11.ProtocolError) as error:
            if going.done():
                raise going.exception() or ClientLeft from None
            is_silent = isinstance(error, TimeoutError)
            raise (UpstreamSilent if is_silent else UpstreamBrokeOff) from error
        finally:
            self._is_over = True
            going.cancel()

    async def _go_up(self, head: h11.Request, receive: Receive) -> None:
        """Ends only when the client has left, which the middleware hides if there is a key."""
        try:
            with contextlib.suppress(ConnectionError):  # its answer may have come all the same
                await self._link.send(head)
                await self._upload(receive)
                await self._link.flushed()
            self._is_sent.set()
            while (await receive())["type"] == "http.request":
                pass
        except ClientLeft:
            pass
        finally:
            self._is_sent.set()
            if not self._is_over:
                self._link.break_off()

    async def _upload(self, receive: Receive) -> None:
        more = True
        while more:
            self._note_progress(awaits_client=True)
            message = await receive()
            self._note_progress(awaits_client=False)
            if message["type"] != "http.request":
                raise ClientLeft
            if chunk := message.get("body"):
                await self._link.send(h11.Data(chunk))
            more = message.get("more_body", False)
        await self._link.send(h11.EndOfMessage())

    async def _come_down(self, scope: Scope, send: Send) -> int:
        while isinstance(head := await self._next(), h11.InformationalResponse):
            pass
        if not isinstance(head, h11.Response) or head.status_code > 599:
            raise ConnectionError
        headers = self._upstream.response_headers(head.headers, scope)
        await send({"type": "http.response.start", "status": head.status_code, "headers": headers})
        while isinstance(event := await self._next(), h11.Data):
            await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        return head.status_code

    async def _next(self) -> Any:
        return await self._patiently(self._link.receive())

    async def _patiently(self, waiting: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(None) as self._silence:
                self._note_progress(awaits_client=self._awaits_client)
                return await waiting
        finally:
            self._silence = None

    def _note_progress(self, *, awaits_client: bool) -> None:
        """A slow upload is no silence of the upstream's."""
        self._awaits_client = awaits_client
        if self._silence and not self._silence.expired():
            now = asyncio.get_running_loop().time()
            self._silence.reschedule(None if awaits_client else now + self._timeout)
