"""Idempotency keys for any ASGI application, such as FastAPI or Starlette."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, MutableMapping
from typing import TYPE_CHECKING, Any, Unpack

from onceward.http import certificates
from onceward.http.asgi_channel import (
    AsgiChannel,
    Message,
    Receive,
    Send,
    answer,
    keep_replayed_cookies,
    starts_framed,
)
from onceward.http.cookies import set_cookies
from onceward.http.exchange import Exchange
from onceward.http.guard import CLAIMED, COMPARED_ON_THE_LOOP, Guard
from onceward.http.identity import KeyedRequest
from onceward.http.responses import IncompleteResponse, Refusal
from onceward.http.rules import HttpOptions, Rules
from onceward.http.spool import Spool
from onceward.http.starlette import FINAL_HEAD, watch_starlette
from onceward.keys.attempt import Attempt
from onceward.runtime.flow import arun
from onceward.storage.registry import StoreLike

if TYPE_CHECKING:
    from onceward.storage.sessionmakers import Maker

__all__ = ["IdempotencyMiddleware"]

Scope = MutableMapping[str, Any]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# With these an application sends its response past us, where it cannot be stored.
_BYPASSES = frozenset(
    {"http.response.pathsend", "http.response.zerocopysend", "http.response.trailers"}
)


class IdempotencyMiddleware:
    """Run each request that has an Idempotency-Key once, and replay its response to repeats.

    With `atomic=True` the key is in the transaction of `current_session()`, made by `session`
    if that is given. `caller` is a function of the scope that returns a verified identity;
    each caller then has keys of its own. `store` defaults to $ONCEWARD_STORE.
    """

    def __init__(
        self,
        app: App,
        store: "StoreLike | None" = None,
        *,
        atomic: bool = False,
        session: "Maker | None" = None,
        caller: Callable[[Scope], Any] | None = None,
        **options: Unpack[HttpOptions],
    ) -> None:
        self.app = app
        self._guard = Guard.of(Rules(**options), caller, store, atomic=atomic, session=session)
        self._rules, self._sessions = self._guard.rules, self._guard.sessions
        watch_starlette()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        guard, rules, method = self._guard, self._rules, scope["method"]
        if method not in rules.methods:
            return await self._unkeyed(scope, receive, send)
        try:
            certificate = certificates.in_scope(scope) if "extensions" in scope else b""
            if head := rules.read_head(scope["headers"], certificate):
                message = await receive()
                is_whole = not message.get("more_body") and message["type"] == "http.request"
                body = Spool(message.get("body", b""))
                if not (is_whole or await self._read_on(body, message, receive)):
                    return None  # the client has left, and nothing is claimed
                if body.size > rules.max_body:
                    raise rules.too_large()
        except Refusal as refusal:
            return await answer(refusal.response, send)
        if head is None:
            # Any label derives a new key here, so a handler works the same without a key.
            with Attempt(rules.policy.name, None, request=scope):
                return await self._unkeyed(scope, receive, send)

        caller = guard.caller and guard.caller(scope)
        if caller is not None and inspect.isawaitable(caller):
            caller = await caller
        path, query = scope["path"], scope.get("query_string", b"")
        if body.size <= COMPARED_ON_THE_LOOP:
            keyed = KeyedRequest(rules, head, caller, method, path, query, body)
        else:
            request = (rules, head, caller, method, path, query, body)
            keyed = await asyncio.to_thread(KeyedRequest, *request)
        exchange = guard.exchange(keyed, scope, scope)
        if not (instead := await arun(exchange.admit())):
            if not self._sessions:
                return await self._handle(exchange, body, scope, receive, send)
            async with self._sessions.watching_threads(at_once=True):
                return await self._handle(exchange, body, scope, receive, send)
        if FINAL_HEAD in scope and (replayed := set_cookies(instead.headers)):
            scope[FINAL_HEAD].append(functools.partial(keep_replayed_cookies, replayed))
        return await answer(instead, send)

    async def _read_on(self, body: Spool, message: Message, receive: Receive) -> bool:
        """Read the rest of the body, or until it is too large. False if the client leaves."""
        while message.get("more_body") and body.size <= self._rules.max_body:
            message = await receive()
            body.write(message.get("body", b""))
        return bool(message["type"] == "http.request")

    async def _handle(
        self, exchange: Exchange, body: Spool, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if (extensions := scope.get("extensions")) and not _BYPASSES.isdisjoint(extensions):
            scope["extensions"] = {k: v for k, v in extensions.items() if k not in _BYPASSES}
        scope[CLAIMED] = self._guard.store, exchange
        channel = AsgiChannel(exchange, body, receive, send)
        if FINAL_HEAD in scope:
            channel.sees_final_head = True
            scope[FINAL_HEAD].append(channel.on_final_head)
        try:
            with exchange:
                await self.app(scope, channel.receive, channel.send)
            if not channel.settled:
                raise IncompleteResponse("the application did not finish its response")
        except BaseException as error:
            if channel.replaced and isinstance(error, Exception):
                return
            if channel.settled or not (instead := await arun(exchange.raised(error))):
                raise
            await answer(instead, send)
        finally:
            scope.pop(CLAIMED, None)
            channel.close()
            body.close()
            if self._sessions:
                await arun(exchange.close())
        return

    async def _unkeyed(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._sessions:
            return await self.app(scope, receive, send)
        session, status = self._sessions.for_request(scope["method"]), 500

        async def committing(message: Message) -> None:
            # Commit before the client can see an end, but not under a stream's open cursor.
            nonlocal status
            if message["type"] == "http.response.start":
                status, ending = message["status"], starts_framed(message)
            else:
                ending = message["type"] == "http.response.body" and not message.get("more_body")
            if ending:
                await arun(session.end(status))
            await send(message)

        async with self._sessions.watching_threads():
            try:
                with session:
                    return await self.app(scope, receive, committing)
            finally:
                await arun(session.close())
