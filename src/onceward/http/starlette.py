"""Seeing a stream fail behind Starlette's BaseHTTPMiddleware, which is `@app.middleware("http")`.

When the application inside it raises halfway through a response, that middleware ends the response
as if it were whole, and raises only afterwards. From outside, that looks like a background task
that failed, so the application is watched from inside the middleware.
"""

import copy
import functools

from starlette.middleware.base import BaseHTTPMiddleware
from starlette.types import Message, Receive, Scope, Send

from onceward.http.guard import CLAIMED
from onceward.http.responses import IncompleteResponse


@functools.cache
def watch_streams() -> None:
    """Wrap the class's `__call__`, once. Requests without a claimed key are not affected."""
    usual = BaseHTTPMiddleware.__call__

    @functools.wraps(usual)
    async def call(self: BaseHTTPMiddleware, scope: Scope, receive: Receive, send: Send) -> None:
        await usual(_watching(self, scope) if CLAIMED in scope else self, scope, receive, send)

    BaseHTTPMiddleware.__call__ = call  # type: ignore[method-assign]


def _watching(middleware: BaseHTTPMiddleware, scope: Scope) -> BaseHTTPMiddleware:
    """A copy of the middleware for one request, whose application reports to the exchange."""
    _, exchange = scope[CLAIMED]

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        is_halfway, exchange.cut_short_by = False, None

        async def note(message: Message) -> None:
            nonlocal is_halfway
            if message["type"] in ("http.response.start", "http.response.body"):
                is_halfway = "status" in message or message.get("more_body", False)
            await send(message)

        try:
            await middleware.app(scope, receive, note)
        except Exception as error:
            if is_halfway:
                exchange.cut_short_by = error
            raise
        if is_halfway:
            exchange.cut_short_by = IncompleteResponse(
                "the application did not finish its response"
            )

    watching = copy.copy(middleware)
    watching.app = watched
    return watching
