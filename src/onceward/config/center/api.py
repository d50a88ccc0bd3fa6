"""The center's HTTP and WebSocket interface."""

import asyncio
import contextlib
import enum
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
from onceward.config.answers import (
    Command,
    Forget,
    NewToken,
    Promote,
    Publish,
    Purge,
    RevokeToken,
    RollBack,
)
from onceward.config.center import changes, polling, purging, queries, tokens
from onceward.config.center.admin import NODES, AdminService
from onceward.config.center.page import Page
from onceward.config.center.pushing import NodeSocket, Peer, PeerRegistry
from onceward.config.center.replica import Replica
from onceward.config.center.tokens import Grant
from onceward.errors import InvalidConfig, InvalidKey, KeyReused, OncewardError, StoreUnavailable
from onceward.runtime.service import Outage

_STATUSES: dict[type, int] = {**STATUSES, InvalidKey: 400, KeyReused: 422}
_PUSH_PATH = "/config/push"

Handler = Callable[[Request, Grant], Awaitable[object]]


class _Need(enum.Enum):
    """What a request's token must be allowed."""

    TOKEN = "use this center"
    READ = "read {}"
    PUBLISH = "publish {}, or see its diffs"
    ADMIN = "do this: it needs the admin's token"


_CHANGES: dict[str, tuple[_Need, Callable[..., Any], type]] = {
    "/config/publish": (_Need.PUBLISH, changes.publish, Publish),
    "/config/rollback": (_Need.PUBLISH, changes.roll_back, RollBack),
    "/config/promote": (_Need.PUBLISH, changes.promote, Promote),
    "/config/forget": (_Need.PUBLISH, changes.forget, Forget),
    "/config/purge": (_Need.ADMIN, purging.purge, Purge),
    "/tokens/create": (_Need.ADMIN, tokens.create, NewToken),
    "/tokens/revoke": (_Need.ADMIN, tokens.revoke, RevokeToken),
}


class Api:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._admin, self._registry = AdminService(replica), PeerRegistry(replica)
        self._page = Page(self._admin)
        routes = [
            Route("/healthz", self._health),
            self._route("/config", _Need.READ, functools.partial(polling.answer, replica)),
            self._route(_PUSH_PATH, _Need.TOKEN, _not_upgraded),
            self._route("/configs", _Need.TOKEN, lambda _, grant: self._admin.summaries(grant)),
            self._route("/config/status", _Need.READ, self._status),
            self._route("/config/history", _Need.READ, self._history),
            # Old versions may hold secrets that no node should have any more.
            self._route("/config/diff", _Need.PUBLISH, self._diff),
            self._route("/tokens", _Need.ADMIN, lambda *_: self._admin.tokens()),
            *(
                self._route(path, need, functools.partial(self._change, path), "POST")
                for path, (need, _, _) in _CHANGES.items()
            ),
            *self._page.routes,
        ]
        self._outage = Outage("A request")
        handlers = dict.fromkeys([OncewardError, HTTPException, ClientDisconnect], self._refuse)
        self._http = Starlette(routes=routes, exception_handlers=handlers)
        self._http.router.redirect_slashes = False  # which would lose a proxy's path prefix

    async def run(self) -> None:
        with telemetry.reading(self._admin.gauges, NODES):
            await asyncio.gather(
                self._replica.run(), self._registry.scan(), self._admin.watch_trials()
            )

    async def admit_socket(
        self, connection: HTTPConnection
    ) -> Response | Callable[[NodeSocket], Peer]:
        """Return an error response for an upgrade request, or else a factory for its `Peer`."""
        try:
            if connection.scope["path"] != _PUSH_PATH:
                raise HTTPException(404)
            grant = await self._admit(connection, _Need.READ)
            query = queries.read(connection, queries.NodeQuery)
            node = bundle.check_name("a node's name", query.node)
            feed = await self._replica.feed(query.name, node)
            # A stop or a revocation meanwhile would not have closed this socket.
            self._replica.require_service()
            if grant.is_revoked:
                raise queries.unauthorized()
        except (OncewardError, HTTPException) as error:
            return await _problem(connection, error)
        return functools.partial(Peer, self._registry, feed, query, grant)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._http(scope, receive, send)
        except asyncio.CancelledError:
            if not self._replica.is_stopping:
                raise
            with contextlib.suppress(RuntimeError, TimeoutError):  # its response has begun
                async with asyncio.timeout(0.1):
                    response = await self._refuse(HTTPConnection(scope), StoreUnavailable())
                    await response(scope, receive, send)

    async def _refuse(self, connection: HTTPConnection, error: Exception) -> Response:
        problem = await _problem(connection, error)
        is_browser = "text/html" in connection.headers.get("accept", "")
        return self._page.in_place_of(problem, connection) if is_browser else problem

    def _route(self, path: str, need: _Need, handle: Handler, method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                answer = await handle(request, await self._admit(request, need))
            except StoreUnavailable as error:
                self._outage.note(error)
                raise
            return answer if isinstance(answer, Response) else _json(answer)

        return Route(path, endpoint, methods=[method])

    async def _admit(self, connection: HTTPConnection, need: _Need) -> Grant:
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        grant = await self._replica.grant_of(token.strip() if scheme.lower() == "bearer" else "")
        if not grant:
            raise queries.unauthorized()
        config, is_allowed = "", grant.is_admin or need is _Need.TOKEN
        if need in (_Need.READ, _Need.PUBLISH):
            config = queries.read(connection, queries.ConfigQuery).name
            is_allowed = grant.may_read(config) if need is _Need.READ else grant.may_publish(config)
        if not is_allowed:
            whose = f"the token {grant.name}" if grant.name else "a node's token"
            raise HTTPException(403, f"{whose} may not {need.value.format(config)}")
        return grant

    async def _health(self, _: Request) -> Response:
        self._replica.require_service()
        return _json({"status": "ok"})

    async def _status(self, request: Request, _: Grant) -> object:
        query = queries.read(request, queries.StatusQuery)
        return await self._admin.status(query.name, is_brief=query.brief)

    async def _history(self, request: Request, _: Grant) -> object:
        return await self._admin.history(queries.read(request, queries.HistoryQuery))

    async def _diff(self, request: Request, _: Grant) -> object:
        return await self._admin.diff(queries.read(request, queries.DiffQuery))

    async def _change(self, path: str, request: Request, grant: Grant) -> object:
        (_, change, kind), (_, subject, verb) = _CHANGES[path], path.split("/")
        name = queries.read(request, queries.ConfigQuery).name if subject == "config" else ""
        body = await queries.body_of(request, wire.MAX_BODY_BYTES)
        try:
            command: Any = msgspec.json.decode(body or b"{}", type=kind)
        except wire.MALFORMED as error:
            raise InvalidConfig(f"the body is wrong: {error}") from None
        if subject == "tokens":
            await self._replica.tables.check_name("a token's name", command.name)
        elif grant.name:
            await self._admit(request, _CHANGES[path][0])  # the upload may outlast the token
            if isinstance(command, Command):
                command.author = grant.name
        key, identity = request.headers.get("idempotency-key"), f"{verb} {bundle.sha256(body)}"
        del body  # which can be large
        return await self._admin.change(change, name, command, key, identity)


async def _not_upgraded(*_: object) -> object:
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
