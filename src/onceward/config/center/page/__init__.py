"""The status page. It only shows, so a forged request can change nothing."""

import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from onceward.config.answers import STATES, Status, visible
from onceward.config.center import queries
from onceward.config.center.admin import AdminService
from onceward.config.center.tokens import SESSION_LIFE, Role, Tokens
from onceward.errors import InvalidConfig, NotFound, OncewardError
from onceward.runtime import background

_HERE = Path(__file__).parent
_MAX_FORM = 8192
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

View = Callable[[Request], Awaitable[Response]]


class Page:
    """Every address is relative and one level deep, so it works under any prefix of a proxy."""

    def __init__(self, desk: AdminService, tokens: Tokens) -> None:
        self._desk, self._tokens = desk, tokens
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"visible": visible, "utc": _utc}
        self._templates.globals["states"] = STATES
        self.routes: list[BaseRoute] = [
            Route("/", self._private(self._configs)),
            Route("/status", self._private(self._status)),
            Route("/changes", self._private(self._changes)),
            Route("/login", self._login, methods=["GET", "POST"]),
            Route("/logout", self._logout, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
        ]

    def _private(self, view: View) -> View:
        async def endpoint(request: Request) -> Response:
            if not self._tokens.is_session(request.cookies.get(_cookie_name(request), "")):
                return RedirectResponse("login", 303, _HEADERS)
            try:
                return await view(request)
            except (InvalidConfig, NotFound) as error:
                status = 404 if isinstance(error, NotFound) else 400
                return await self._render("error", status, message=str(error))
            except OncewardError:
                return await self._render("error", 503, message="the store cannot be reached")

        return endpoint

    async def _configs(self, _: Request) -> Response:
        return await self._render("configs", configs=await self._desk.summaries())

    async def _status(self, request: Request) -> Response:
        asked = queries.read(request, queries.Listing, limit=20)
        status = await self._desk.status(asked.name)
        entries = await self._desk.history(asked) if status.version else []
        return await self._render("status", status=status, entries=entries, groups=_groups(status))

    async def _changes(self, request: Request) -> Response:
        diff = await self._desk.diff(queries.read(request, queries.Pair))
        return await self._render("changes", diff=diff)

    async def _login(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._render("login", failed=False)
        form = parse_qs((await queries.body_of(request, _MAX_FORM)).decode("latin-1"))
        token = form.get("token", [""])[0].strip()
        if self._tokens.role_of(token) is not Role.ADMIN:
            return await self._render("login", 401, failed=True)
        response = RedirectResponse("./", 303, _HEADERS)
        schemes = request.url.scheme, request.headers.get("x-forwarded-proto")
        response.set_cookie(
            _cookie_name(request),
            self._tokens.new_session(token),
            max_age=SESSION_LIFE,
            secure="https" in schemes,
            httponly=True,
        )
        return response

    async def _logout(self, request: Request) -> Response:
        response = RedirectResponse("login", 303, _HEADERS)
        response.delete_cookie(_cookie_name(request))
        return response

    async def _render(self, name: str, code: int = 200, **facts: Any) -> Response:
        template = self._templates.get_template(f"{name}.html")
        return HTMLResponse(await background.off_loop(template.render, facts), code, _HEADERS)


def _cookie_name(request: Request) -> str:
    """Cookies know no ports, and two centers may share a host."""
    host = request.headers.get("host", "").encode("latin-1")
    return f"onceward_{hashlib.sha256(host).hexdigest()[:8]}"


def _utc(moment: float | str) -> str:
    if isinstance(moment, str):
        return moment[:19].replace("T", " ")
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S}"


def _groups(status: Status) -> list[tuple[tuple[str, int, str], list[str]]]:
    """A thousand nodes that fail in one way make one line."""
    groups = defaultdict(list)
    for state in ("rejected", "pending", "offline"):
        for node in status.nodes:
            if node.state == state:
                groups[state, node.ack_version, node.error or ""].append(node.node)
    return list(groups.items())
