"""An ASGI application that passes each request to the upstream, and its response back."""

import asyncio
import ssl
from collections.abc import AsyncIterator

import httpcore

from onceward.http.asgi import Scope
from onceward.http.guard import CLAIMED
from onceward.http.proxy.upstream import Upstream
from onceward.http.relay import Receive, Send

_CONNECT_TIMEOUT = 5.0
# Below any usual server's own limit, so that it seldom closes a connection as we take it.
_IDLE_LIFE = 1.0
_FAILURES = (httpcore.NetworkError, httpcore.TimeoutException, httpcore.ProtocolError, OSError)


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
        url = upstream.url
        self._upstream = upstream
        self._origin = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port).origin
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._timeouts = {"connect": _CONNECT_TIMEOUT, "read": timeout, "write": timeout}
        # Not httpcore's pool, whose cost for each request grows with the requests in flight.
        self._idle: list[httpcore.AsyncHTTPConnection] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        uploaded = asyncio.Event()

        async def upload() -> AsyncIterator[bytes]:
            while not uploaded.is_set():
                message = await receive()
                if message["type"] != "http.request":
                    raise ClientLeft
                if not message.get("more_body"):
                    uploaded.set()
                yield message.get("body", b"")

        async def hang_up() -> None:  # the middleware keeps a keyed request's from us
            await uploaded.wait()
            await receive()
            if not ended.is_set():
                passing.cancel()

        ended = asyncio.Event()
        passing = asyncio.create_task(self._pass(scope, upload(), send, ended))
        watching = asyncio.create_task(hang_up())
        try:
            await asyncio.wait([passing])
        finally:
            watching.cancel()
            passing.cancel()
        if passing.cancelled():
            raise ClientLeft
        passing.result()

    async def _pass(
        self, scope: Scope, body: AsyncIterator[bytes], send: Send, ended: asyncio.Event
    ) -> None:
        # On a kept connection, a request that the upstream never read looks like one that it did.
        is_keyed = CLAIMED in scope
        origin, headers = self._origin, self._upstream.request_headers(scope)
        target = self._upstream.target(scope)
        has_left = False

        async def trace(event: str, _: object) -> None:
            nonlocal has_left
            has_left = has_left or not event.startswith("connection.")

        request = httpcore.Request(
            scope["method"],
            httpcore.URL(scheme=origin.scheme, host=origin.host, port=origin.port, target=target),
            headers=headers + [(b"connection", b"close")] * is_keyed,
            content=body,
            extensions={"timeout": self._timeouts, "trace": trace},
        )
        connection = (None if is_keyed else await self._kept()) or httpcore.AsyncHTTPConnection(
            origin, ssl_context=self._tls, keepalive_expiry=_IDLE_LIFE
        )
        is_reusable = False
        try:
            response = await connection.handle_async_request(request)
            if not 200 <= response.status <= 599:
                raise httpcore.RemoteProtocolError(f"status {response.status}")
            headers = self._upstream.response_headers(response.headers)
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            async for chunk in response.aiter_stream():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await response.aclose()
            is_reusable = connection.is_available()
        except _FAILURES as error:
            if not has_left:
                raise UpstreamUnreachable from error
            is_silent = isinstance(error, httpcore.TimeoutException)
            raise (UpstreamSilent if is_silent else UpstreamBrokeOff) from error
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                await connection.aclose()
        ended.set()
        await send({"type": "http.response.body"})

    async def _kept(self) -> httpcore.AsyncHTTPConnection | None:
        while self._idle and self._idle[0].has_expired():
            await self._idle.pop(0).aclose()
        while self._idle:
            if not (connection := self._idle.pop()).has_expired():
                return connection
            await connection.aclose()
        return None
