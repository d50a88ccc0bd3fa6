"""Idempotency keys for any ASGI application, such as FastAPI or Starlette."""

import asyncio
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any, Unpack

from onceward.errors import ConfigurationError
from onceward.http import cors, overrides
from onceward.http.config import MiddlewareConfig
from onceward.http.content import MAX_COMPARED_ON_LOOP, Spool
from onceward.http.cookies import without_overrides
from onceward.http.credentials import certificate_in_scope
from onceward.http.exchange import CLAIMED, Exchange, refuse_second_claim
from onceward.http.identity import KeyedRequest
from onceward.http.response_buffer import ResponseBuffer
from onceward.http.responses import (
    Headers,
    IncompleteResponse,
    Refusal,
    Response,
    header,
    is_framed,
    set_cookies,
)
from onceward.http.rules import HttpOptions, KeyedHead, Rules
from onceward.http.starlette import FINAL_HEAD, has_cors_middleware, watch_starlette
from onceward.http.threads import watching_threads
from onceward.keys.attempt import Attempt
from onceward.runtime.flow import Flow, arun, restore
from onceward.storage import fixtures
from onceward.storage.registry import StoreLike

if TYPE_CHECKING:
    from onceward.storage.sessionmakers import Maker

__all__ = ["IdempotencyMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# The scope of a request that was not claimed has the middleware's rules under one of these names.
GUARDED_BY = "onceward.guarded_by"  # it had no key
SKIPPED_BY = "onceward.skipped_by"  # its method or its path is not guarded
_OF_ONE_REQUEST = (CLAIMED, FINAL_HEAD, GUARDED_BY)

# These two serve `idempotency_key()`, whose module is imported only by those who have FastAPI.
startup_checks: "list[Callable[[IdempotencyMiddleware], None]]" = []
new_middleware: "weakref.WeakValueDictionary[int, IdempotencyMiddleware]"
new_middleware = weakref.WeakValueDictionary()

# With these, a response would not pass through `send` as bytes, and could not be stored.
_UNSTORABLE_EXTENSIONS = frozenset(
    {"http.response.pathsend", "http.response.zerocopysend", "http.response.trailers"}
)

_MAX_CHUNK = 1 << 18
_PREFLIGHT_TIMEOUT = 2.0
# The names of exceptions by which an iterator, a file or a queue signals its normal end.
_ENDS_OF_DATA = (
    "StopIteration",
    "StopAsyncIteration",
    "EOFError",
    "EndOfStream",
    "Empty",
    "QueueEmpty",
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
        self._config = MiddlewareConfig.of(
            Rules(**options), caller, store, atomic=atomic, session=session
        )
        self.rules, self._sessions = self._config.rules, self._config.sessions
        self._cors = cors.InnerCors(self.rules.header, lambda: has_cors_middleware(self.app))
        new_middleware[id(self)] = self
        watch_starlette()
        self._is_testing = fixtures.is_testing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "lifespan":
                await self._check_at_startup(receive, send)
            return await self.app(scope, receive, send)
        if self._is_testing and (fixture := overrides.new_fixture(scope, self.app, self._sessions)):
            token = fixtures.of_request.set(fixture)
            try:
                return await IdempotencyMiddleware.__call__(self, scope, receive, send)
            finally:
                restore(token)
        config, rules, method = self._config, self.rules, scope["method"]
        if method not in rules.methods:
            scope[SKIPPED_BY] = rules
            if method == "OPTIONS" and cors.is_preflight(scope["headers"]):
                send = functools.partial(self._note_preflights_answer, send)
            return await self._unkeyed(scope, receive, send)
        is_excluded = rules.exclude and rules.excludes(route_path(scope))
        try:
            certificate = certificate_in_scope(scope) if "extensions" in scope else b""
            if head := None if is_excluded else rules.read_head(scope["headers"], certificate):
                message = await receive()
                is_whole = not message.get("more_body") and message["type"] == "http.request"
                body = Spool(message.get("body", b""))
                if not (is_whole or await self._read_rest(body, message, receive)):
                    return None  # the client has left, and nothing is claimed
                if body.size > rules.max_body:
                    raise rules.too_large()
        except Refusal as refusal:
            return await self._answer(refusal.response, scope, send)
        if head is None:
            scope[SKIPPED_BY if is_excluded else GUARDED_BY] = rules
            # `current()` works without a key too, and then derives random keys.
            with Attempt(rules.policy.name, None, request=scope):
                return await self._unkeyed(scope, receive, send)

        caller = config.caller and config.caller(scope)
        if caller is not None and inspect.isawaitable(caller):
            caller = await caller
        path, query = scope["path"], scope.get("query_string", b"")
        if body.size <= MAX_COMPARED_ON_LOOP:
            keyed = KeyedRequest(rules, head, caller, method, path, query, body)
        else:
            request = (rules, head, caller, method, path, query, body)
            keyed = await asyncio.to_thread(KeyedRequest, *request)
        refuse_second_claim(scope, config.store, keyed)
        exchange = config.new_exchange(keyed, scope)
        if not (instead := await arun(exchange.admit())):
            if not self._sessions:
                return await self._handle(exchange, head, body, scope, receive, send)
            async with watching_threads(at_once=True):
                return await self._handle(exchange, head, body, scope, receive, send)
        if FINAL_HEAD in scope and (replayed := set_cookies(instead.headers)):
            scope[FINAL_HEAD].append(functools.partial(_keep_replayed_cookies, replayed))
        if not head.has_origin:  # which spares a replay a search of the headers
            return await answer(instead, send)
        return await self._answer(instead, scope, send)

    async def _check_at_startup(self, receive: Receive, send: Send) -> None:
        try:
            for check in startup_checks:
                check(self)
        except ConfigurationError as error:
            # A server takes a bare exception to mean that there is no lifespan, and starts anyway.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise

    async def _answer(self, response: Response, scope: Scope, send: Send) -> None:
        """Send a replay or a problem, so that the request's origin can read it if it is allowed."""
        if header(scope["headers"], cors.ORIGIN):
            _expose_in_final_head(scope)
            ask = functools.partial(self._preflight, scope)
            response = await arun(
                self._cors.apply(response, scope["method"], scope["headers"], ask)
            )
        await answer(response, send)

    async def _note_preflights_answer(self, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = list(message.get("headers", ()))
            self._cors.note_preflights_answer(message["headers"])
        await send(message)

    async def _preflight(self, scope: Scope, headers: Headers) -> Headers:
        preflight = {name: value for name, value in scope.items() if name not in _OF_ONE_REQUEST}
        preflight |= {"method": "OPTIONS", "headers": headers, SKIPPED_BY: self.rules}
        unread, answered = [{"type": "http.request", "body": b""}], list[tuple[bytes, bytes]]()

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future[Message]()

        async def send(message: Message) -> None:
            answered.extend(message.get("headers", ()))

        async with asyncio.timeout(_PREFLIGHT_TIMEOUT):
            await self._unkeyed(preflight, receive, send)
        return answered

    async def _read_rest(self, body: Spool, message: Message, receive: Receive) -> bool:
        """Read until the body ends or is too large. Return False if the client leaves."""
        while message.get("more_body") and body.size <= self.rules.max_body:
            message = await receive()
            body.write(message.get("body", b""))
        return bool(message["type"] == "http.request")

    async def _handle(
        self,
        exchange: Exchange,
        head: KeyedHead,
        body: Spool,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        if (extensions := scope.get("extensions")) and not _UNSTORABLE_EXTENSIONS.isdisjoint(
            extensions
        ):
            scope["extensions"] = {
                k: v for k, v in extensions.items() if k not in _UNSTORABLE_EXTENSIONS
            }
        scope[CLAIMED] = self._config.store, exchange
        channel = AsgiChannel(exchange, body, scope, receive, send, self._answer)
        if FINAL_HEAD in scope:
            channel.sees_final_head = True
            scope[FINAL_HEAD].append(channel.on_final_head)
        apps_send: Send = channel.send
        if head.has_origin:
            apps_send = functools.partial(_send_exposing, apps_send)
            _expose_in_final_head(scope)
        try:
            with exchange:
                await self.app(scope, channel.receive, apps_send)
            if not channel.is_settled:
                raise IncompleteResponse("the application did not finish its response")
        except BaseException as error:
            if channel.is_replaced and isinstance(error, Exception):
                return
            if channel.is_settled or not (instead := await arun(exchange.raised(error))):
                raise
            await self._answer(instead, scope, send)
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
            # Commit before the client can see the end. A stream may need its cursor until then.
            nonlocal status
            if message["type"] == "http.response.start":
                status, ending = message["status"], _starts_framed(message)
            else:
                ending = message["type"] == "http.response.body" and not message.get("more_body")
            if ending:
                await arun(session.end(status))
            await send(message)

        async with watching_threads():
            try:
                with session:
                    return await self.app(scope, receive, committing)
            finally:
                await arun(session.close())


class AsgiChannel:
    """The `receive` and `send` that the application gets for a keyed request.

    The client sees the end of the response only after the outcome is settled.
    """

    __slots__ = (
        "_answer",
        "_buffer",
        "_ended",
        "_error_at_start",
        "_exchange",
        "_has_client_left",
        "_read_offset",
        "_receive",
        "_request_body",
        "_scope",
        "_send",
        "_sent_start",
        "_start",
        "is_replaced",
        "is_settled",
        "sees_final_head",
    )

    def __init__(
        self,
        exchange: Exchange,
        request: Spool,
        scope: Scope,
        receive: Receive,
        send: Send,
        answer: Callable[[Response, Scope, Send], Awaitable[None]],
    ) -> None:
        self._exchange, self._scope, self._answer = exchange, scope, answer
        self._request_body = request
        self._read_offset: int | None = 0
        self._receive = receive
        self._send = send
        self._start: Message | None = None
        self._buffer: ResponseBuffer | None = None  # only for a response that comes in pieces
        self._sent_start: Message | None = None  # as outer middleware has it
        self._has_client_left = False
        self._ended: asyncio.Event | bool = False
        self.is_settled = self.is_replaced = self.sees_final_head = False

    async def receive(self) -> Message:
        if self._read_offset is not None:
            chunk, self._read_offset = self._request_body.chunk_at(self._read_offset)
            return {
                "type": "http.request",
                "body": chunk,
                "more_body": self._read_offset is not None,
            }
        # A disconnect is reported only after the response, since it would cancel the handler.
        if self._ended is not True:
            ended = self._ended = self._ended or asyncio.Event()
            await ended.wait()
        return await self._receive()

    async def send(self, message: Message) -> None:
        start = self._start
        if start is None and message["type"] == "http.response.start":
            self._start, self._error_at_start = message, sys.exception()
            if not (_starts_framed(message) or self._exchange.holds_whole_response):
                await self._forward_chunks(())
        elif start is None or self.is_settled or message["type"] != "http.response.body":
            await self._forward(message)
        elif message.get("more_body"):
            buffer = self._buffer or self._start_buffer(start)
            chunks = buffer.take(message.get("body", b""))
            if not buffer.is_holding:
                await self._forward_chunks(chunks)
        elif instead := await arun(self._settle(start, message.get("body", b""))):
            await self._answer(instead, self._scope, self._forward)
            # Raising keeps the application from running the background tasks of a failed request.
            self.is_replaced = True
            raise RuntimeError("the response was replaced, because its commit failed")
        else:
            await self._forward_end(start, message)

    async def on_final_head(self, start: Message) -> None:
        await arun(self._exchange.note_sent(start["headers"]))

    def close(self) -> None:
        if self._buffer:
            self._buffer.close()

    def _start_buffer(self, start: Message) -> ResponseBuffer:
        self._buffer = ResponseBuffer(self._exchange, start["status"], start["headers"])
        return self._buffer

    def _settle(self, start: Message, last: bytes) -> Flow[Response | None]:
        exchange = self._exchange
        if exchange.cut_short_by:
            raise exchange.cut_short_by
        body: bytes | None = last
        if self._buffer or not last:
            self._raise_if_ended_by_error()
            body = (self._buffer or self._start_buffer(start)).finish(last)
        ending = exchange.settle(start["status"], start["headers"], body)
        self.is_settled = True
        return ending

    async def _forward_end(self, start: Message, message: Message) -> None:
        known = len(start["headers"])
        if not (sent := self._sent_start):
            sent = self._sent_start = start
            await self._forward(start)
        if len(sent["headers"]) != known and not self.sees_final_head:  # they were added in place
            await arun(self._exchange.note_sent(sent["headers"]))
        if self._buffer:
            await self._forward_chunks(self._buffer.rest(), ending=True)
        else:
            await self._forward(message)
        if isinstance(self._ended, asyncio.Event):
            self._ended.set()
        self._ended = True

    def _raise_if_ended_by_error(self) -> None:
        """Raise if middleware ends the stream in an `except` or `finally`: it is incomplete."""
        error = sys.exception()
        if error not in (None, self._error_at_start) and type(error).__name__ not in _ENDS_OF_DATA:
            raise IncompleteResponse("the response was ended after an exception") from error

    async def _forward_chunks(self, chunks: Iterable[bytes], *, ending: bool = False) -> None:
        assert self._start is not None
        if not self._sent_start:
            # A copy: outer middleware adds to the headers in place, and would again on a replay.
            self._sent_start = {**self._start, "headers": list(self._start["headers"])}
            await self._forward(self._sent_start)
        for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
            more = following is not None or not ending
            await self._forward({"type": "http.response.body", "body": chunk, "more_body": more})

    async def _forward(self, message: Message) -> None:
        try:
            if not self._has_client_left:
                await self._send(message)
        except OSError:  # how a server tells that the client has hung up
            self._has_client_left = True


def route_path(scope: Scope) -> str:
    """Return the path as the application's routes have it. Only some servers add `root_path`."""
    path: str = scope["path"]
    rest = path.removeprefix(scope.get("root_path", "").rstrip("/"))
    return rest if rest[:1] in ("", "/") else path


def _starts_framed(start: Message) -> bool:
    headers = start.get("headers")
    if type(headers) is not list:  # ASGI allows any iterable, which reading would use up
        headers = start["headers"] = list(headers or ())
    return is_framed(start["status"], headers)


async def _send_exposing(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message = {**message, "headers": cors.exposing(list(message.get("headers", ())))}
    await send(message)


def _expose_in_final_head(scope: Scope) -> None:
    """Expose our headers again at the end, since outer CORS middleware replaces the list."""

    async def expose(start: Message) -> None:
        start["headers"] = cors.exposing(start["headers"])

    if FINAL_HEAD in scope:
        scope[FINAL_HEAD].append(expose)


async def _keep_replayed_cookies(replayed: list[bytes], start: Message) -> None:
    """Keep outer middleware from replacing a replayed cookie, as it would with a new session's."""
    start["headers"] = without_overrides(start["headers"], replayed)


async def answer(response: Response, send: Send) -> None:
    status, headers, body = response.status, response.headers, response.body
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if len(body) <= _MAX_CHUNK:
        return await send({"type": "http.response.body", "body": body})
    # In pieces, so that the server does not buffer a copy of the whole for each slow client.
    for at in range(0, len(body), _MAX_CHUNK):
        piece, more = body[at : at + _MAX_CHUNK], at + _MAX_CHUNK < len(body)
        await send({"type": "http.response.body", "body": piece, "more_body": more})
    return None
