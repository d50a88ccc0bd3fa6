"""The status page. It is read-only, so a forged request cannot change anything."""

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
from onceward.config.center.tokens import SESSION_LIFE, Grant
from onceward.errors import InvalidConfig, NotFound, OncewardError
from onceward.runtime import background

_HERE = Path(__file__).parent
_MAX_FORM_BYTES = 8192
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

View = Callable[[Request, Grant], Awaitable[Response]]


class Page:
    """The page's routes. Links are relative and one level deep, so any proxy prefix works."""

    def __init__(self, admin: AdminService) -> None:
        self._admin = admin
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
            Route("/", self._require_login(self._configs)),
            Route("/status", self._require_login(self._status)),
            Route("/changes", self._require_login(self._changes)),
            Route("/login", self._login, methods=["GET", "POST"]),
            Route("/logout", self._logout, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
        ]

    def _require_login(self, view: View) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                cookie = request.cookies.get(_cookie_name(request), "")
                if not (grant := await self._admin.session(cookie)):
                    return RedirectResponse("login", 303, _HEADERS)
                return await view(request, grant)
            except (InvalidConfig, NotFound) as error:
                status = 404 if isinstance(error, NotFound) else 400
                return await self._render("error", status, message=str(error))
            except OncewardError:
                return await self._render("error", 503, message="the store cannot be reached")

        return endpoint

    async def _configs(self, _: Request, grant: Grant) -> Response:
        return await self._render("configs", configs=await self._admin.summaries(grant))

    async def _status(self, request: Request, grant: Grant) -> Response:
        query = queries.read(request, queries.HistoryQuery, limit=20)
        if not grant.may_read(query.name):
            return await self._render("error", 403, message="your token may not read this config")
        status = await self._admin.status(query.name)
        entries = await self._admin.history(query) if status.version else []
        return await self._render("status", status=status, entries=entries, groups=_groups(status))

    async def _changes(self, request: Request, grant: Grant) -> Response:
        query = queries.read(request, queries.DiffQuery)
        if not grant.may_publish(query.name):
            return await self._render("error", 403, message="your token may not see these files")
        diff = await self._admin.diff(query)
        return await self._render("changes", diff=diff)

    async def _login(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._render("login", failed=False)
        form = parse_qs((await queries.body_of(request, _MAX_FORM_BYTES)).decode("latin-1"))
        token = form.get("token", [""])[0].strip()
        if not (cookie := await self._admin.log_in(token)):
            return await self._render("login", 401, failed=True)
        response = RedirectResponse("./", 303, _HEADERS)
        schemes = request.url.scheme, request.headers.get("x-forwarded-proto")
        response.set_cookie(
            _cookie_name(request),
            cookie,
            max_age=SESSION_LIFE,
            secure="https" in schemes,
            httponly=True,
        )
        return response

    async def _logout(self, request: Request) -> Response:
        await self._admin.log_out(request.cookies.get(_cookie_name(request), ""))
        response = RedirectResponse("login", 303, _HEADERS)
        response.delete_cookie(_cookie_name(request))
        return response

    async def _render(self, name: str, code: int = 200, **context: Any) -> Response:
        template = self._templates.get_template(f"{name}.html")
        return HTMLResponse(await background.off_loop(template.render, context), code, _HEADERS)


def _cookie_name(request: Request) -> str:
    """Name the cookie after the host and port, since browsers share cookies between ports."""
    host = request.headers.get("host", "").encode("latin-1")
    return f"onceward_{hashlib.sha256(host).hexdigest()[:8]}"


def _utc(moment: float | str) -> str:
    if isinstance(moment, str):
        return moment[:19].replace("T", " ")
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S}"


def _groups(status: Status) -> list[tuple[tuple[str, int, str], list[str]]]:
    """Group the nodes that are behind by state, version and error, so that each group is a row."""
    groups = defaultdict(list)
    for state in ("rejected", "pending", "offline"):
        for node in status.nodes:
            if node.state == state:
                groups[state, node.ack_version, node.error or ""].append(node.node)
    return list(groups.items())
