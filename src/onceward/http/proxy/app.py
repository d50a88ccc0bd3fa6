"""The proxy's ASGI application, which is the middleware around the forwarder, and its server."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable
from email.utils import formatdate
from typing import Any
from urllib.parse import unquote

import httpx

from onceward.errors import ConfigurationError
from onceward.http.asgi import IdempotencyMiddleware, Message, Receive, Scope, Send, answer
from onceward.http.proxy import forwarder
from onceward.http.proxy.upstream import Upstream, hops_left
from onceward.http.responses import Headers, Refusal, Response, header, problem
from onceward.http.rules import tokens
from onceward.runtime import serving

logger = logging.getLogger("onceward")

_MAY_HAVE_RUN = "The request may have taken effect."
_PROBLEMS = {
    forwarder.UpstreamUnreachable: (
        "upstream-unreachable",
        "The service could not be reached. The request was not run: send it again.",
    ),
    forwarder.UpstreamSilent: (
        "upstream-silent",
        f"The service did not answer in time. {_MAY_HAVE_RUN}",
    ),
    forwarder.UpstreamBrokeOff: (
        "upstream-broke-off",
        f"The service hung up, or its answer was not HTTP. {_MAY_HAVE_RUN}",
    ),
}

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LOOPBACK_OR_ANY = (*_LOOPBACK, "0.0.0.0", "::")


class Proxy:
    def __init__(
        self,
        upstream: Upstream,
        store: str | None,
        *,
        timeout: float,
        caller_header: str | None = None,
        retry_on: Iterable[int] = (),
        **options: Any,
    ) -> None:
        self._upstream = upstream
        self._caller_header = caller_header and tokens("caller-header", caller_header)[0].lower()
        self._guarded = IdempotencyMiddleware(
            forwarder.Forwarder(upstream, timeout),
            store,
            caller=self._caller if caller_header else None,
            retry_on=[forwarder.UpstreamUnreachable, *retry_on],
            **options,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_with_date(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            if "status" in message:
                message = {
                    **message,
                    "headers": _with_required_headers(message["headers"], scope["headers"]),
                }
            await send(message)

        try:
            path = self._upstream.target(scope).partition(b"?")[0]
            if hops_left(scope) == 0:
                return await answer(
                    Response.of(200 if scope["method"] == "OPTIONS" else 501), send_with_date
                )
            # This makes a target in absolute form the same request as its path.
            scope["path"] = unquote(path.removeprefix(self._upstream.prefix))
            await self._guarded(scope, receive, send_with_date)
        except Refusal as refusal:
            await answer(refusal.response, send_with_date)
        except forwarder.ClientLeft:
            if not has_begun:  # nobody reads this, but the server would log a missing response
                await answer(Response.of(400), send_with_date)
        except asyncio.CancelledError:  # the drain is over, and the server would log a traceback
            if not has_begun:
                detail = f"The proxy was stopped. {_MAY_HAVE_RUN}"
                await answer(problem("upstream-broke-off", detail), send_with_date)
        except tuple(_PROBLEMS) as error:
            kind, detail = _PROBLEMS[type(error)]
            logger.warning("%s: %s", kind, type(error.__cause__).__name__)
            if not has_begun:  # otherwise the server cuts the connection, which tells the client
                await answer(problem(kind, detail), send_with_date)
        return None

    def _caller(self, scope: Scope) -> tuple[bytes, ...] | None:
        name = str(self._caller_header).encode()
        return tuple(value for other, value in scope["headers"] if other == name and value) or None


def _with_required_headers(response: Headers, request: Headers) -> Headers:
    """Add the Date header, and Connection: close if the request's length was ambiguous."""
    fields = [*response]
    if not header(response, b"date"):
        fields.append((b"date", formatdate(usegmt=True).encode()))
    # A server in front may have read this request's length differently: RFC 9112, 6.1.
    if header(request, b"transfer-encoding") and header(request, b"content-length"):
        fields.append((b"connection", b"close"))
    return fields


def listen(host: str, port: int, upstream: httpx.URL) -> socket.socket:
    if upstream.port == port and upstream.host in _LOOPBACK and host in _LOOPBACK_OR_ANY:
        raise ConfigurationError("the upstream is the proxy's own address: give another --port")
    return serving.listen(host, port)


def serve(app: Proxy, listener: socket.socket, drain: float, ready: Callable[[], None]) -> None:
    # h11 is always installed, so request targets are parsed in the same way everywhere.
    config = serving.settings(app, drain, http="h11", ws="none", date_header=False)
    logging.getLogger("uvicorn.error").addFilter(_is_not_about_upgrades)
    server = serving.Server(config)
    ready()
    server.run([listener])


def _is_not_about_upgrades(record: logging.LogRecord) -> bool:
    """Filter out uvicorn's warnings about Upgrade headers, which Java's client always sends."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))
