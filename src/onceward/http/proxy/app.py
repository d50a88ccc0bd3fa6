"""The proxy as an ASGI application: the middleware around the forwarder."""

import asyncio
import logging
from collections.abc import Iterable
from email.utils import formatdate
from typing import Any
from urllib.parse import unquote

from onceward.http.asgi import IdempotencyMiddleware, Scope
from onceward.http.asgi_channel import Message, Receive, Send, answer
from onceward.http.proxy import forwarder
from onceward.http.proxy.upstream import Upstream, hops_left
from onceward.http.responses import Headers, Refusal, Response, header, problem
from onceward.http.rules import tokens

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

        async def dated(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            if "status" in message:
                message = {**message, "headers": _completed(message["headers"], scope["headers"])}
            await send(message)

        try:
            path = self._upstream.target(scope).partition(b"?")[0]
            if hops_left(scope) == 0:
                return await answer(
                    Response.of(200 if scope["method"] == "OPTIONS" else 501), dated
                )
            # So that a target in absolute form is the same request as its path.
            scope["path"] = unquote(path.removeprefix(self._upstream.prefix))
            await self._guarded(scope, receive, dated)
        except Refusal as refusal:
            await answer(refusal.response, dated)
        except forwarder.ClientLeft:
            if not has_begun:  # nobody reads it, but the server would log its lack
                await answer(Response.of(400), dated)
        except asyncio.CancelledError:  # the drain is over, and the server would log a traceback
            if not has_begun:
                detail = f"The proxy was stopped. {_MAY_HAVE_RUN}"
                await answer(problem("upstream-broke-off", detail), dated)
        except tuple(_PROBLEMS) as error:
            kind, detail = _PROBLEMS[type(error)]
            logger.warning("%s: %s", kind, type(error.__cause__).__name__)
            if not has_begun:  # otherwise the server cuts the connection, which tells the client
                await answer(problem(kind, detail), dated)
        return None

    def _caller(self, scope: Scope) -> tuple[bytes, ...] | None:
        name = str(self._caller_header).encode()
        return tuple(value for other, value in scope["headers"] if other == name and value) or None


def _completed(response: Headers, request: Headers) -> Headers:
    fields = [*response]
    if not header(response, b"date"):
        fields.append((b"date", formatdate(usegmt=True).encode()))
    # A server in front may have framed such a request otherwise: RFC 9112, 6.1.
    if header(request, b"transfer-encoding") and header(request, b"content-length"):
        fields.append((b"connection", b"close"))
    return fields
