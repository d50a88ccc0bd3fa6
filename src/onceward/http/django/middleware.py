"""The Django shell around the HTTP rules."""

import functools
from collections.abc import Callable
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.http import HttpRequest, HttpResponseBase

from onceward.http import environ
from onceward.http.django import bodies, replies, sessions, settings, streaming, users
from onceward.http.exchange import Exchange
from onceward.http.guard import CLAIMED, COMPARED_ON_THE_LOOP, Guard
from onceward.http.identity import KeyedRequest
from onceward.http.responses import Refusal
from onceward.http.rules import KeyedHead, Rules, User
from onceward.keys.attempt import Attempt
from onceward.runtime import background
from onceward.runtime.flow import Flow, Twins, arun, run


def _either_way(function: Callable[..., Any]) -> Twins:
    """A blocking function is awaited in the request's own thread, where its ORM connection is."""
    if iscoroutinefunction(function):
        return Twins(lambda *args: async_to_sync(function)(*args), function)
    return Twins(function, lambda *args: sync_to_async(function)(*args))


_DEFAULT_CALLER = _either_way(users.default_caller)
_SAVE_SESSION = _either_way(sessions.save)


class IdempotencyMiddleware:
    """Run each request that has an Idempotency-Key once, and replay its response to repeats.

    List it last in MIDDLEWARE. With `ONCEWARD = {"ATOMIC": True}` the key is in the transaction
    of Django's own connection.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        options = settings.read()
        caller, store = options.pop("caller"), options.pop("store", None)
        database = options.pop("database", None)
        if callable(on_unknown := options.get("on_unknown")):
            options["on_unknown"] = _either_way(on_unknown)
        self._rules = Rules(**options)
        if database:
            from onceward.http.django import atomic  # which loads SQLAlchemy

            self._guard = atomic.guard(self._rules, caller, database)
        else:
            self._guard = Guard.of(self._rules, caller, store)
        # Even under ASGI, Django runs parts of a request in threads.
        self._guard.store.require_sync("guard Django's ASGI application from outside")
        self._is_atomic = bool(database)
        self._heads = environ.Heads(self._rules)
        self._sessions = sessions.middleware_around(type(self))
        self._is_async = iscoroutinefunction(get_response)
        self._get = get_response
        self._next = _either_way(get_response)
        self._shielded = _either_way(self._despite_a_hang_up)
        self._caller = caller and _either_way(caller)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if request.method not in self._rules.methods:
            return self._get(request)
        flow = self._guarded(request)
        return arun(flow) if self._is_async else run(flow)

    def process_exception(self, request: HttpRequest, exception: Exception) -> None:
        """Django makes a 500 of an exception before we see it, and `retry_on` needs its type."""
        if exchange := vars(request).get("_onceward_exchange"):
            exchange.error = exception

    def _guarded(self, request: HttpRequest) -> Flow[HttpResponseBase]:
        try:
            head = self._heads.read(request.META, getattr(request, "scope", None))
        except Refusal as refusal:
            return replies.of(refusal.response)
        if head is None:
            # Any label derives a new key here, so a view works the same without a key.
            attempt = Attempt(self._rules.policy.name, None, request=request)
            with attempt:
                response = yield self._next.step(request)
            streaming.keep_current(attempt, response)
            return response  # type: ignore[no-any-return]
        if self._is_async or hasattr(request, "scope"):
            return (yield self._shielded.step(request, head))  # type: ignore[no-any-return]
        return (yield from self._keyed(request, head))

    async def _despite_a_hang_up(self, request: HttpRequest, head: KeyedHead) -> HttpResponseBase:
        """Django's ASGI handler cancels a request whose client has left."""
        # A transaction belongs to one thread, to which Django brings all of a request's queries.
        flow = self._keyed(request, head)
        work = sync_to_async(run)(flow) if self._is_atomic else arun(flow)
        return await background.uncancelled(work, streaming.run_out)

    def _keyed(self, request: HttpRequest, head: KeyedHead) -> Flow[HttpResponseBase]:
        try:
            keyed = yield from self._identify(request, head)
        except Refusal as refusal:
            return replies.of(refusal.response)
        marks = getattr(request, "scope", request.META)
        exchange = self._guard.exchange(keyed, request, marks)
        if instead := (yield from exchange.admit()):
            return replies.of(instead)
        marks[CLAIMED] = self._guard.store, exchange
        vars(request)["_onceward_exchange"] = exchange
        try:
            return (yield from self._handle(request, head, exchange))
        finally:
            marks.pop(CLAIMED, None)
            vars(request).pop("_onceward_exchange", None)

    def _handle(self, request: Any, head: KeyedHead, exchange: Exchange) -> Flow[HttpResponseBase]:
        users_session = head.user is User.OF_A_SESSION and request.session.session_key
        with exchange:
            try:
                bodies.rewind(request)  # on_unknown may have read it
                response = yield self._next.step(request)
                has_ended = users_session and users_session != request.session.session_key
                if self._sessions and sessions.has_changes(request, response):
                    yield _SAVE_SESSION.step(self._sessions, request, response)
                if has_ended:
                    yield from sessions.store_for_signed_out(exchange, response)
                ending = replies.settling(exchange, response)
            except BaseException as error:
                yield from exchange.raised(error)
                raise
            response = yield from ending
        replies.add_cookies_at_close(exchange, response)
        return response

    def _identify(self, request: HttpRequest, head: KeyedHead) -> Flow[KeyedRequest]:
        length = environ.declared_length(request.META)
        is_small = length is not None and length <= COMPARED_ON_THE_LOOP

        def work(function: Callable[..., Any], *args: Any) -> Flow[Any]:
            return function(*args) if is_small else (yield _either_way(function).step(*args))

        body = yield from work(bodies.take, request, self._rules)
        caller = None
        if self._guard.caller is not users.signed_in_user:
            caller = self._caller and (yield self._caller.step(request))
        elif hasattr(request, "user"):
            caller = yield _DEFAULT_CALLER.step(request, head)
        query = request.META.get("QUERY_STRING", "").encode("latin-1", "backslashreplace")
        identify = functools.partial(KeyedRequest, self._rules, head, caller, str(request.method))
        keyed: KeyedRequest = yield from work(identify, request.path, query, body)
        bodies.rewind(request)
        return keyed
