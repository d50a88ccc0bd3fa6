"""Idempotency keys for any ASGI application, such as FastAPI or Starlette."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, MutableMapping
from typing import TYPE_CHECKING, Any, Unpack

from onceward.flow import arun
from onceward.http import certificates
from onceward.http.cookies import set_cookies
from onceward.http.guard import CLAIMED, COMPARED_ON_THE_LOOP, Guard
from onceward.http.identity import KeyedRequest
from onceward.http.relay import (
    Message,
    Receive,
    Relay,
    Send,
    answer,
    keep_replayed_cookies,
    starts_framed,
)
from onceward.http.responses import IncompleteResponse, Refusal
from onceward.http.rules import HttpOptions, KeyedHead, Rules
from onceward.http.spool import Spool
from onceward.http.starlette import FINAL_HEAD, watch_starlette
from onceward.keys.attempt import Attempt
from onceward.storage.urls import StoreLike

if TYPE_CHECKING:
    from onceward.storage.makers import Maker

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
        if scope["method"] not in self._rules.methods:
            return await self._unkeyed(scope, receive, send)
        try:
            head = self._rules.read_head(scope["headers"], certificates.in_scope(scope))
        except Refusal as refusal:
            return await answer(refusal.response, send)
        if head is None:
            # Any label derives a new key here, so a handler works the same without a key.
            with Attempt(self._rules.policy.name, None, request=scope):
                return await self._unkeyed(scope, receive, send)
        body = Spool()
        try:
            # If the client leaves before its body's end, nothing is claimed.
            while (message := await receive())["type"] == "http.request":
                body.write(message.get("body", b""))
                if body.size > self._rules.max_body:
                    return await answer(self._rules.too_large().response, send)
                if not message.get("more_body"):
                    return await self._keyed(head, body, scope, receive, send)
        finally:
            body.close()

    async def _keyed(
        self, head: KeyedHead, body: Spool, scope: Scope, receive: Receive, send: Send
    ) -> None:
        caller = self._guard.caller and self._guard.caller(scope)
        if caller is not None and inspect.isawaitable(caller):
            caller = await caller
        request = (
            self._rules,
            head,
            caller,
            scope["method"],
            scope["path"],
            scope.get("query_string", b""),
            body,
        )
        if body.size <= COMPARED_ON_THE_LOOP:
            keyed = KeyedRequest(*request)
        else:
            keyed = await asyncio.to_thread(KeyedRequest, *request)

        exchange = self._guard.exchange(keyed, scope, scope)
        if instead := await arun(exchange.admit()):
            if FINAL_HEAD in scope and (replayed := set_cookies(instead.headers)):
                scope[FINAL_HEAD].append(functools.partial(keep_replayed_cookies, replayed))
            return await answer(instead, send)
        if (extensions := scope.get("extensions")) and not _BYPASSES.isdisjoint(extensions):
            scope["extensions"] = {k: v for k, v in extensions.items() if k not in _BYPASSES}
        scope[CLAIMED] = self._guard.store, exchange
        relay = Relay(exchange, body, receive, send)
        if FINAL_HEAD in scope:
            relay.sees_final_head = True
            scope[FINAL_HEAD].append(relay.on_final_head)
        try:
            with exchange:
                await self.app(scope, relay.receive, relay.send)
            if not relay.settled:
                raise IncompleteResponse("the application did not finish its response")
        except BaseException as error:
            if relay.replaced and isinstance(error, Exception):
                return None
            if relay.settled or not (instead := await arun(exchange.raised(error))):
                raise
            await answer(instead, send)
        finally:
            scope.pop(CLAIMED, None)
            relay.close()
            if self._sessions:
                await arun(exchange.close())
        return None

    async def _unkeyed(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._sessions:
            return await self.app(scope, receive, send)
        session, status = self._sessions.for_request(), 500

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

        try:
            with session:
                return await self.app(scope, receive, committing)
        finally:
            await arun(session.close())
