"""An ASGI application that passes each request to the upstream, and its response back."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable
from typing import Any

import h11

from onceward.http.asgi import Receive, Scope, Send
from onceward.http.exchange import CLAIMED
from onceward.http.proxy.connection import UpstreamConnection
from onceward.http.proxy.upstream import Upstream

_CONNECT_TIMEOUT = 5.0
# This is below the usual servers' idle time-outs, so they seldom close a connection as we reuse it.
_IDLE_TIMEOUT = 1.0


class UpstreamUnreachable(Exception):
    """Connecting failed, so no byte of the request was sent."""


class UpstreamSilent(Exception):
    """The upstream did not answer in time, and may have received the request."""


class UpstreamBrokeOff(Exception):
    """The upstream hung up or broke the protocol, and may have received the request."""


class ClientLeft(Exception):
    """The client disconnected before the end of the response."""


class Forwarder:
    def __init__(self, upstream: Upstream, timeout: float) -> None:
        self._upstream = upstream
        self._timeout = timeout
        self._tls = ssl.create_default_context() if upstream.url.scheme == "https" else None
        self._idle: dict[UpstreamConnection, asyncio.TimerHandle] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A keyed request gets a new connection. On a reused one, a request that the upstream never
        # read cannot be told from one that it did.
        is_keyed = CLAIMED in scope
        headers = self._upstream.request_headers(scope) + [(b"connection", b"close")] * is_keyed
        head = h11.Request(
            method=scope["method"], target=self._upstream.target(scope), headers=headers
        )
        connection = await self._connect() if is_keyed or not self._idle else self._take_idle()
        try:
            await _RoundTrip(self._upstream, connection, self._timeout).run(
                scope, head, receive, send
            )
        except BaseException:
            connection.transport.abort()
            raise
        self._keep_or_close(connection)
        await send({"type": "http.response.body"})

    async def _connect(self) -> UpstreamConnection:
        url, loop = self._upstream.url, asyncio.get_running_loop()
        port = url.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                _, connection = await loop.create_connection(
                    UpstreamConnection, url.raw_host.decode(), port, ssl=self._tls
                )
        except OSError as error:
            raise UpstreamUnreachable from error
        return connection

    def _take_idle(self) -> UpstreamConnection:
        connection, timer = self._idle.popitem()
        timer.cancel()
        connection.on_idle_event = None
        return connection

    def _keep_or_close(self, connection: UpstreamConnection) -> None:
        def close() -> None:
            if timer := self._idle.pop(connection, None):
                timer.cancel()
            connection.transport.abort()

        if not connection.reset():
            return close()
        connection.on_idle_event = close
        self._idle[connection] = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT, close)
        return None


class _RoundTrip:
    """Sends one request to the upstream while it relays the response."""

    def __init__(self, upstream: Upstream, connection: UpstreamConnection, timeout: float) -> None:
        self._upstream = upstream
        self._connection = connection
        self._timeout = timeout
        self._is_sent = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None
        self._awaits_client = self._is_over = False

    async def run(self, scope: Scope, head: h11.Request, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send_request(head, receive))
        try:
            if await self._relay_response(scope, send) < 300:
                # It has accepted the request early, and may go on reading until it hangs up.
                with contextlib.suppress(TimeoutError):
                    await self._with_timeout(self._is_sent.wait())
        except (OSError, h11.ProtocolError) as error:
            if sending.done():
                raise sending.exception() or ClientLeft from None
            is_silent = isinstance(error, TimeoutError)
            raise (UpstreamSilent if is_silent else UpstreamBrokeOff) from error
        finally:
            self._is_over = True
            sending.cancel()

    async def _send_request(self, head: h11.Request, receive: Receive) -> None:
        """Send the request, and then wait for a disconnect, which the middleware hides if keyed."""
        try:
            with contextlib.suppress(ConnectionError):  # the upstream may have answered anyway
                await self._connection.send(head)
                await self._upload(receive)
                await self._connection.flushed()
            self._is_sent.set()
            while (await receive())["type"] == "http.request":
                pass
        except ClientLeft:
            pass
        finally:
            self._is_sent.set()
            if not self._is_over:
                self._connection.abort()

    async def _upload(self, receive: Receive) -> None:
        more = True
        while more:
            self._note_progress(awaits_client=True)
            message = await receive()
            self._note_progress(awaits_client=False)
            if message["type"] != "http.request":
                raise ClientLeft
            if chunk := message.get("body"):
                await self._connection.send(h11.Data(chunk))
            more = message.get("more_body", False)
        await self._connection.send(h11.EndOfMessage())

    async def _relay_response(self, scope: Scope, send: Send) -> int:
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
        return await self._with_timeout(self._connection.receive())

    async def _with_timeout(self, waiting: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._note_progress(awaits_client=self._awaits_client)
                return await waiting
        finally:
            self._deadline = None

    def _note_progress(self, *, awaits_client: bool) -> None:
        """Restart the upstream's time-out, which is suspended while we wait for the client."""
        self._awaits_client = awaits_client
        if self._deadline and not self._deadline.expired():
            now = asyncio.get_running_loop().time()
            self._deadline.reschedule(None if awaits_client else now + self._timeout)
