"""The center's HTTP and WebSocket interface."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from onceward import telemetry
from onceward.config import bundle, wire
from onceward.config.access import STATUSES
from onceward.config.answers import Forget, Promote, Publish, RollBack
from onceward.config.center import changes, polling, queries
from onceward.config.center.admin import NODES, AdminService
from onceward.config.center.page import Page
from onceward.config.center.pushing import NodeSocket, Peer, PeerRegistry
from onceward.config.center.replica import Replica
from onceward.config.center.tokens import Role, Tokens
from onceward.errors import InvalidConfig, InvalidKey, KeyReused, OncewardError, StoreUnavailable
from onceward.runtime.service import Outage

_STATUSES: dict[type, int] = {**STATUSES, InvalidKey: 400, KeyReused: 422}
_PUSH_PATH = "/config/push"
_CHANGES: dict[str, tuple[Callable[..., Any], type]] = {
    "publish": (changes.publish, Publish),
    "rollback": (changes.roll_back, RollBack),
    "promote": (changes.promote, Promote),
    "forget": (changes.forget, Forget),
}


class Api:
    def __init__(self, replica: Replica, tokens: Tokens) -> None:
        self._replica, self._tokens = replica, tokens
        self._admin, self._registry = AdminService(replica), PeerRegistry(replica)
        routes = [
            self._route("/healthz", Role.NOBODY, self._health),
            self._route("/config", Role.NODE, functools.partial(polling.answer, replica)),
            self._route(_PUSH_PATH, Role.NODE, _not_upgraded),
            self._route("/configs", Role.NODE, lambda _: self._admin.summaries()),
            self._route("/config/status", Role.NODE, self._status),
            self._route("/config/history", Role.NODE, self._history),
            # Old versions may hold secrets that no node should have any more.
            self._route("/config/diff", Role.ADMIN, self._diff),
            *(
                self._route(
                    f"/config/{verb}", Role.ADMIN, functools.partial(self._change, verb), "POST"
                )
                for verb in _CHANGES
            ),
            *Page(self._admin, tokens).routes,
        ]
        self._outage = Outage("A request")
        handlers = dict.fromkeys([OncewardError, HTTPException, ClientDisconnect], _problem)
        self._http = Starlette(routes=routes, exception_handlers=handlers)

    async def run(self) -> None:
        with telemetry.reading(self._admin.gauges, NODES):
            await asyncio.gather(
                self._replica.run(), self._registry.scan(), self._admin.watch_canaries()
            )

    async def admit_socket(
        self, connection: HTTPConnection
    ) -> Response | Callable[[NodeSocket], Peer]:
        """Return an error response for an upgrade request, or else a factory for its `Peer`."""
        try:
            if connection.scope["path"] != _PUSH_PATH:
                raise HTTPException(404)
            self._admit(connection, Role.NODE)
            query = queries.read(connection, queries.NodeQuery)
            node = bundle.check_name("a node's name", query.node)
            feed = await self._replica.feed(query.name, node)
            self._replica.require_service()  # a stop meanwhile would not have closed this socket
        except (OncewardError, HTTPException) as error:
            return await _problem(connection, error)
        return functools.partial(Peer, self._registry, feed, node, query.heartbeat)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._http(scope, receive, send)
        except asyncio.CancelledError:
            if not self._replica.is_stopping:
                raise
            with contextlib.suppress(RuntimeError, TimeoutError):  # its response has begun
                async with asyncio.timeout(0.1):
                    response = await _problem(HTTPConnection(scope), StoreUnavailable())
                    await response(scope, receive, send)

    def _route(
        self,
        path: str,
        role: Role,
        handle: Callable[[Request], Awaitable[object]],
        method: str = "GET",
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            self._admit(request, role)
            try:
                answer = await handle(request)
            except StoreUnavailable as error:
                self._outage.note(error)
                raise
            return answer if isinstance(answer, Response) else _json(answer)

        return Route(path, endpoint, methods=[method])

    def _admit(self, connection: HTTPConnection, needed: Role) -> None:
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        role = self._tokens.role_of(token.strip()) if scheme.lower() == "bearer" else Role.NOBODY
        if role is Role.NOBODY and needed:
            raise HTTPException(
                401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"}
            )
        if role < needed:
            raise HTTPException(403, "this needs the admin's token, and that is a node's")

    async def _health(self, _: Request) -> object:
        self._replica.require_service()
        return {"status": "ok"}

    async def _status(self, request: Request) -> object:
        query = queries.read(request, queries.StatusQuery)
        return await self._admin.status(query.name, is_brief=query.brief)

    async def _history(self, request: Request) -> object:
        return await self._admin.history(queries.read(request, queries.HistoryQuery))

    async def _diff(self, request: Request) -> object:
        return await self._admin.diff(queries.read(request, queries.DiffQuery))

    async def _change(self, verb: str, request: Request) -> object:
        name, (change, kind) = queries.read(request, queries.ConfigQuery).name, _CHANGES[verb]
        body = await queries.body_of(request, wire.MAX_BODY_BYTES)
        try:
            command: Any = msgspec.json.decode(body or b"{}", type=kind)
        except wire.MALFORMED as error:
            raise InvalidConfig(f"the body is wrong: {error}") from None
        key = request.headers.get("idempotency-key")
        return await self._admin.change(change, name, command, key, f"{verb} {bundle.sha256(body)}")


async def _not_upgraded(_: Request) -> object:
    raise HTTPException(426, "a proxy dropped the WebSocket upgrade: pass it on, or use pull mode")


def _json(value: object, status: int = 200, kind: str = "application/json") -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(wire.encode(value), status, headers, kind)


async def _problem(_: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers or {}
    else:
        status, detail, headers = _STATUSES.get(type(error), 503), str(error), {}
        if status == 503:  # the store's address is for the log, not for whoever holds a token
            detail, headers = "it is stopping, or cannot use its store", {"Retry-After": "1"}
    problem = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    response = _json(problem, status, "application/problem+json")
    response.headers.update(headers)
    return response
