"""The status page. It is read-only, so a forged request cannot change anything."""

import asyncio
import dataclasses
import functools
import hashlib
import itertools
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qs, parse_qsl, urlencode

import jinja2
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from onceward.config import bundle
from onceward.config.access import STATUSES
from onceward.config.answers import STATES, ConfigSummary, Diff, FileDiff, Status, visible
from onceward.config.center import diffs, queries
from onceward.config.center.admin import AdminService
from onceward.config.center.page.nodes import MAX_CELLS, Filter, Fleet, Listing
from onceward.config.center.tokens import SESSION_LIFE, Grant
from onceward.errors import InvalidConfig, NotFound, OncewardError
from onceward.runtime import background

T = TypeVar("T")

_HERE = Path(__file__).parent
_MAX_FORM_BYTES = 8192
_VERSIONS_PER_PAGE = 20
# An element of a diff counts as some characters too, since it is what slows a browser down.
_MAX_DIFF_CHARACTERS, _CHARACTERS_PER_ELEMENT = 2_000_000, 100
# The status of more nodes is reused for some times as long as it took to read, up to a limit.
_MAX_NODES_READ_ANEW, _REUSE_FACTOR, _MAX_REUSE_SECONDS = 2000, 9, 10.0
_PAGES_AFTER_LOGIN = ("status", "changes")
_UNAVAILABLE = "the center is stopping, or cannot reach its store"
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
    """The page's routes. Links are relative, so any proxy prefix works."""

    def __init__(self, admin: AdminService) -> None:
        self._admin = admin
        self._fleets = _SharedReads[Fleet](lambda fleet: len(fleet.nodes))
        self._summaries = _SharedReads[list[ConfigSummary]](
            lambda configs: sum(sum(config.counts.values()) for config in configs)
        )
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"visible": visible, "utc": _utc, "ago": _ago, "span": _span}
        self._templates.filters["number"] = "{:,}".format
        # The digest is in the files' addresses, so no browser keeps an earlier release's.
        static = b"".join(file.read_bytes() for file in sorted((_HERE / "static").iterdir()))
        self._templates.globals |= {"digest": bundle.sha256(static)[:8], "max_cells": MAX_CELLS}
        self._templates.globals |= {"states": STATES, "link": _link, "root": "./", "grant": None}
        self._templates.globals["candidate"] = _candidate
        self.routes: list[BaseRoute] = [
            Route("/", self._require_login(self._configs)),
            Route("/status", self._require_login(self._status)),
            Route("/changes", self._require_login(self._changes)),
            Route("/session", self._require_login(_still_logged_in)),
            Route("/login", self._login, methods=["GET", "POST"]),
            Route("/logout", self._logout, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
        ]

    def in_place_of(self, problem: Response, connection: HTTPConnection) -> Response:
        """Return the page that a browser gets where a program gets this error response."""
        code = problem.status_code
        message = {404: "there is no page at this address", 503: _UNAVAILABLE}.get(
            code, "this address is not one for a browser to open"
        )
        root = "../" * (connection.scope["raw_path"].count(b"/") - 1) or "./"
        text = self._templates.get_template("error.html").render(message=message, root=root)
        kept = {name: problem.headers.get(name) for name in ("Allow", "WWW-Authenticate")}
        return HTMLResponse(text, code, _HEADERS | {k: v for k, v in kept.items() if v})

    def _require_login(self, view: View) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            grant = None
            try:
                if grant := await self._admin.session(_cookie(request)):
                    return await view(request, grant)
                asked = _own_page(f"{request.scope['path'][1:]}?{request.query_params}")
                return RedirectResponse(_link("login", next=asked), 303, _HEADERS)
            except HTTPException as error:
                code, message = error.status_code, error.detail
            except (InvalidConfig, NotFound) as error:
                code, message = STATUSES[type(error)], str(error)
            except OncewardError:
                code, message = 503, _UNAVAILABLE
            return await self._render("error", code, message=message, grant=grant)

        return endpoint

    async def _configs(self, _: Request, grant: Grant) -> Response:
        configs = await self._summaries.get(grant, lambda: self._admin.summaries(grant))
        return await self._render("configs", configs=configs, grant=grant)

    async def _status(self, request: Request, grant: Grant) -> Response:
        async def read() -> Fleet:
            return await background.off_loop(Fleet, await self._admin.status(name))

        if not grant.may_read(name := _config_name(request)):
            raise HTTPException(403, "your token may not read this config")
        text = functools.partial(_text, request)
        is_canary = text("canary") not in ("", "0", "false")
        wanted = Filter(text("node"), text("state"), text("label"), is_canary)
        page, before = _number(request, "page", "page"), _number(request, "before", "version")
        fleet = await self._fleets.get(name, read)
        older = queries.HistoryQuery(name, _VERSIONS_PER_PAGE, before)
        query = {"name": name, **dataclasses.asdict(wanted), "page": page, "before": before}
        return await self._render(
            "status",
            grant=grant,
            fleet=fleet,
            status=fleet.status,
            query=query,
            listing=await background.off_loop(Listing, fleet, wanted, page or 1),
            pointed=text("pointed"),
            entries=await self._admin.history(older) if fleet.status.version else [],
        )

    async def _changes(self, request: Request, grant: Grant) -> Response:
        if not grant.may_publish(name := _config_name(request)):
            raise HTTPException(403, "your token may not see this config's files")
        old, new = (_number(request, key, "version") for key in ("old", "new"))
        diff = await self._admin.diff(queries.DiffQuery(name, old, new))
        return await self._render("changes", diff=diff, files=_fitted(diff), grant=grant)

    async def _login(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._render("login", message=None)
        try:
            form = parse_qs((await queries.body_of(request, _MAX_FORM_BYTES)).decode("latin-1"))
            cookie = await self._admin.log_in(form.get("token", [""])[0].strip())
            if cookie and (earlier := _cookie(request)):  # which no later logout could end
                await self._admin.log_out(earlier)
        except InvalidConfig:
            cookie = None
        except OncewardError:
            return await self._render("login", 503, message=_UNAVAILABLE)
        if not cookie:
            message = "that is not the admin token, nor a named token that is still valid"
            return await self._render("login", 401, message=message)
        return _redirect(request, _own_page(_text(request, "next")) or "./", cookie)

    async def _logout(self, request: Request) -> Response:
        if not (cookie := _cookie(request)):
            return RedirectResponse("login", 303, _HEADERS)
        try:
            await self._admin.log_out(cookie)
        except OncewardError:  # the cookie stays, because only with it can the login be ended
            message = f"you are still logged in, because {_UNAVAILABLE}. Try again"
            return await self._render("error", 503, message=message, grant=Grant())
        return _redirect(request, "login", "")

    async def _render(self, name: str, code: int = 200, **context: Any) -> Response:
        template = self._templates.get_template(f"{name}.html")
        return HTMLResponse(await background.off_loop(template.render, context), code, _HEADERS)


class _SharedReads(Generic[T]):
    """Lets viewers share a read of many nodes, so that the center's time is left for the nodes."""

    def __init__(self, count_nodes: Callable[[T], int]) -> None:
        self._count_nodes = count_nodes
        self._reads: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
        if key not in self._reads:
            self._reads[key] = background.in_task(self._read(key, read))
        return await asyncio.shield(self._reads[key])

    async def _read(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
        began, kept_for = time.monotonic(), 0.0
        try:
            found = await read()
            if self._count_nodes(found) > _MAX_NODES_READ_ANEW:
                kept_for = min(_REUSE_FACTOR * (time.monotonic() - began), _MAX_REUSE_SECONDS)
            return found
        finally:
            asyncio.get_running_loop().call_later(kept_for, self._reads.pop, key)


async def _still_logged_in(*_: object) -> Response:
    return Response(status_code=204, headers=_HEADERS)


def _text(request: Request, key: str) -> str:
    return request.query_params.get(key, "").strip()


def _number(request: Request, key: str, what: str) -> int | None:
    if (text := _text(request, key)) and not re.fullmatch(r"[0-9]{1,18}", text):
        raise InvalidConfig(f"“{visible(text[:40])}” is not the number of a {what}")
    return int(text) if text else None


def _config_name(request: Request) -> str:
    if not (name := _text(request, "name")):
        raise InvalidConfig("the address names no config")
    return bundle.check_name("a config's name", name)


def _link(page: str, query: dict[str, object] | None = None, /, **changes: object) -> str:
    """Return the relative address of a page, without the parameters that are empty."""
    given = (query or {}) | changes
    text = urlencode({key: 1 if value is True else value for key, value in given.items() if value})
    return f"{page}?{text}" if text else page


def _own_page(address: str) -> str | None:
    """Return the address, written anew, if it is that of a page which a login may lead to."""
    page, _, query = address.partition("?")
    return _link(page, dict(parse_qsl(query))) if page in _PAGES_AFTER_LOGIN else None


def _cookie_name(request: Request) -> str:
    """Name the cookie after the host and port, since browsers share cookies between ports."""
    host = request.headers.get("host", "").encode("latin-1")
    return f"onceward_{hashlib.sha256(host).hexdigest()[:8]}"


def _cookie(request: Request) -> str:
    """Return the login's cookie. Of several, browsers send the one with the longest path first."""
    sent = ";".join(request.headers.getlist("cookie"))
    found = re.search(rf"(?:^|;)\s*{_cookie_name(request)}=([^;]*)", sent)
    return found[1] if found else ""


def _redirect(request: Request, address: str, cookie: str) -> Response:
    """Redirect and set the login's cookie, or with an empty one delete it."""
    response = RedirectResponse(address, 303, _HEADERS)
    schemes = request.url.scheme, request.headers.get("x-forwarded-proto")
    response.set_cookie(
        _cookie_name(request),
        cookie,
        max_age=SESSION_LIFE if cookie else 0,
        path=None,  # so the browser takes the proxy's prefix, and other sites there get no cookie
        secure="https" in schemes,
        httponly=True,
    )
    return response


def _candidate(config: Status | ConfigSummary) -> int | None:
    """Return the version that only the canaries are due, if there is one."""
    is_on_trial = config.canary or (config.rollout and config.rollout.is_running)
    return config.version if is_on_trial else None


def _fitted(diff: Diff) -> Iterator[tuple[FileDiff, list[list[diffs.Piece]], bool]]:
    """Yield each file, as many of its lines as the page has room for, and whether that is all."""
    room = _MAX_DIFF_CHARACTERS
    for file in diff.files:
        lines: dict[int, list[diffs.Piece]] = {}
        pieces = ((n, piece) for n in range(len(file.lines)) for piece in diffs.pieces(file, n))
        while room > 0 and (found := next(pieces, None)):
            lines.setdefault(found[0], []).append(found[1])
            room -= len(found[1].text) + _CHARACTERS_PER_ELEMENT
        yield file, list(lines.values()), next(pieces, None) is None


def _utc(moment: float | str) -> str:
    if isinstance(moment, str):
        return moment[:19].replace("T", " ")
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S}"


def _span(seconds: float) -> str:
    """Write a duration in its two largest units, as "4 min 10 s"."""
    parts, left = [], round(seconds)
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        count, left = divmod(left, size)
        parts.append(f"{count} {unit}" if count else "")
    largest = list(itertools.dropwhile(lambda part: not part, parts))[:2]
    return " ".join(largest).strip() or "0 s"


def _ago(moment: float) -> str:
    minutes = (time.time() - moment) // 60
    return f"{_span(minutes * 60)} ago" if minutes > 0 else "under a minute ago"
