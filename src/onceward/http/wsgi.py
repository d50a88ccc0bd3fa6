"""Idempotency keys for any WSGI application, such as Flask."""

import http.client
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from onceward.errors import ConfigurationError
from onceward.http import environ as cgi
from onceward.http import responses
from onceward.http.exchange import Exchange
from onceward.http.guard import CLAIMED, Guard
from onceward.http.identity import KeyedRequest
from onceward.http.response_buffer import ResponseBuffer
from onceward.http.responses import Refusal, Response
from onceward.http.rules import HttpOptions, KeyedHead, Rules
from onceward.http.spool import Spool
from onceward.http.streams import Chunks, Started, within
from onceward.http.wsgi_call import Call
from onceward.keys.attempt import Attempt
from onceward.runtime.flow import run
from onceward.storage.registry import StoreLike

if TYPE_CHECKING:
    from onceward.http.sessions import RequestSession
    from onceward.storage.sessionmakers import Maker

__all__ = ["IdempotencyMiddleware"]


class IdempotencyMiddleware:
    """Run each request that has an Idempotency-Key once, and replay its response to repeats.

    With `atomic=True` the key is in the transaction of `current_session()`, made by `session`
    if that is given. `caller` is a function of the environ that returns a verified identity;
    each caller then has keys of its own. `store` defaults to $ONCEWARD_STORE.
    """

    def __init__(
        self,
        app: WSGIApplication,
        store: "StoreLike | None" = None,
        *,
        atomic: bool = False,
        session: "Maker | None" = None,
        caller: Callable[[WSGIEnvironment], Any] | None = None,
        **options: Unpack[HttpOptions],
    ) -> None:
        self.app = app
        rules = Rules(**options)
        self._guard = guard = Guard.of(rules, caller, store, atomic=atomic, session=session)
        self._heads = cgi.Heads(guard.rules)
        guard.store.require_sync("use the ASGI middleware")
        if guard.sessions and guard.sessions.store.is_async:
            raise ConfigurationError("a WSGI handler cannot use an async driver: give a sync one")
        if any(map(inspect.iscoroutinefunction, (caller, guard.rules.policy.on_unknown))):
            raise ConfigurationError("under WSGI, caller and on_unknown cannot be async")
        if flask := sys.modules.get("flask"):
            flask.got_request_exception.connect(_note_flask_error)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        guard = self._guard
        method = environ["REQUEST_METHOD"].upper()
        is_guarded = method in guard.rules.methods
        try:
            head = self._heads.read(environ) if is_guarded else None
            body = head and _take_body(environ, guard.rules)
        except Refusal as refusal:
            return _answer(refusal.response, start_response)
        if head and body:
            return self._keyed(head, body, environ, start_response)
        session = guard.sessions.for_request(method) if guard.sessions else None
        # With an attempt, a handler works the same without a key.
        attempt = is_guarded and Attempt(guard.rules.policy.name, None, request=environ)
        if not (scopes := [scope for scope in (attempt, session) if scope]):
            return self.app(environ, start_response)
        chunks = self._unkeyed(session, environ, start_response)
        return Started(within(scopes, chunks), run_out=False)

    def _keyed(
        self, head: KeyedHead, body: Spool, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        guard, method = self._guard, environ["REQUEST_METHOD"].upper()
        raw_path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        path = raw_path.encode("latin-1").decode("utf-8", "surrogateescape")
        query = environ.get("QUERY_STRING", "").encode("latin-1")
        environ["onceward.body"] = body  # its file lasts as long as the request
        # Rewound for each who may read it: `caller`, `on_unknown` and the application.
        environ["wsgi.input"] = body.reader()
        caller = guard.caller and guard.caller(environ)
        keyed = KeyedRequest(guard.rules, head, caller, method, path, query, body)
        exchange = guard.exchange(keyed, environ, environ)
        environ["wsgi.input"] = body.reader()
        if instead := run(exchange.admit()):
            return _answer(instead, start_response)
        environ["wsgi.input"] = body.reader()
        environ[CLAIMED] = guard.store, exchange
        chunks = self._handle(exchange, environ, start_response)
        return Started(within([exchange], chunks), run_out=True)

    def _handle(
        self, exchange: Exchange, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Chunks:
        call = Call(start_response)
        try:
            with closing(call):  # after the outcome, since that runs background work
                try:
                    chunks = call.begin(self.app, environ)
                    buffer = ResponseBuffer(exchange, call.status, call.headers)
                    for chunk in chunks:
                        passing = buffer.take(chunk)
                        if not buffer.is_holding:
                            yield from call.pass_on(passing)
                    exchange.error = exchange.error or call.error
                    ending = exchange.settle(call.status, call.headers, buffer.finish())
                except BaseException as error:
                    if not (instead := run(exchange.raised(error))):
                        raise
                else:
                    instead = run(ending)
                if instead:
                    yield from (b"", *_answer(instead, start_response))
                else:
                    call.send_head()
                    if sent := call.headers_if_added_to():
                        run(exchange.note_sent(sent))
                    yield from call.pass_on(buffer.rest())
        finally:
            environ.pop(CLAIMED, None)
            if self._guard.sessions:
                run(exchange.close())

    def _unkeyed(
        self, session: "RequestSession | None", environ: WSGIEnvironment, start: StartResponse
    ) -> Chunks:
        call = Call(start)
        try:
            with closing(call):
                chunks = call.begin(self.app, environ)
                # Commit before the client can see an end, but not under a stream's open cursor.
                if session and call.is_framed:
                    run(session.end(call.status))
                yield from call.pass_on(chunks)
                if session:
                    run(session.end(call.status))
        finally:
            if session:
                run(session.close())


def _take_body(environ: WSGIEnvironment, rules: Rules) -> Spool:
    length = cgi.declared_length(environ)
    if environ.get("HTTP_TRANSFER_ENCODING") or length is None:
        if environ.get("wsgi.input_terminated"):
            length = None
        elif length is None and environ.get("HTTP_TRANSFER_ENCODING"):
            raise Refusal("length-required", "This server cannot read chunks: send Content-Length.")
        else:
            length = length or 0
    body = cgi.spool(environ["wsgi.input"].read, length, rules)
    environ["CONTENT_LENGTH"] = str(body.size)
    environ.pop("HTTP_TRANSFER_ENCODING", None)
    return body


def _answer(response: Response, start_response: StartResponse) -> list[bytes]:
    phrase = http.client.responses.get(response.status, "Unknown")
    start_response(f"{response.status} {phrase}", responses.decoded(response.headers))
    return [response.body]


def _note_flask_error(_: object, exception: BaseException, **__: object) -> None:
    """Flask makes a 500 of an exception before we can see it, and `retry_on` needs its type."""
    if claimed := sys.modules["flask"].request.environ.get(CLAIMED):
        _, exchange = claimed
        exchange.error = exception
