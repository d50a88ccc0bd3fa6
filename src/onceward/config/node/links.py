"""A node's line to the center: a WebSocket, or one long poll after another."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from onceward.config import bundle, wire
from onceward.config.access import Access
from onceward.config.wire import Fetch, Report, Update
from onceward.errors import ConfigurationError, NotFound, OncewardError

# At DEBUG, websockets logs headers and frames: the token and the files.
_SILENCED = logging.Logger("onceward.socket", logging.CRITICAL + 1)  # noqa: LOG001
_DOWNLOAD_PATIENCE = 60.0


@dataclass(frozen=True)
class Route:
    access: Access
    name: str
    node: str
    mode: str
    heartbeat: float

    def __post_init__(self) -> None:
        bundle.check_name("a config's name", self.name)
        bundle.check_name("a node's name", self.node)
        if self.mode not in ("push", "pull"):
            raise ConfigurationError(f'mode is "push" or "pull", not {self.mode!r}')
        if not wire.SHORTEST_HEARTBEAT <= self.heartbeat <= wire.LONGEST_HEARTBEAT:
            raise ConfigurationError(
                f"heartbeat is {wire.SHORTEST_HEARTBEAT} to {wire.LONGEST_HEARTBEAT:g} seconds"
            )

    @property
    def query(self) -> dict[str, Any]:
        return {"name": self.name, "node": self.node, "heartbeat": self.heartbeat}


class Node(Protocol):
    news: asyncio.Event

    def report(self) -> Report: ...

    def hear_from_center(self) -> None: ...

    def take(self, offered: Update | Fetch) -> None: ...


async def hold_line(route: Route, node: Node, patience: float) -> NoReturn:
    """Raises when the line fails. `patience` is how long its opening may take."""
    try:
        await (_pull if route.mode == "pull" else _push)(route, node, patience)
    except OncewardError:
        raise
    except InvalidStatus as error:
        raise route.access.refusal(error.response.status_code, error.response.body) from None
    except TimeoutError:
        raise route.access.unreachable("it has gone silent") from None
    except Exception as error:  # whatever answers there, and whatever a proxy needs, is no way out
        raise route.access.unreachable(error) from None


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the token is for this center only


async def _push(route: Route, node: Node, patience: float) -> NoReturn:
    access, is_secure = route.access, route.access.url.scheme == "https"
    url = access.at("config/push").copy_with(scheme="wss" if is_secure else "ws")
    socket = await _Connect(
        str(url.copy_with(params=route.query)),
        additional_headers=access.headers,
        ssl=access.trust if is_secure else None,
        proxy=access.proxy,
        open_timeout=patience,
        ping_interval=None,
        compression=None,
        max_size=2 * wire.LARGEST_PUSH,
        logger=_SILENCED,
    )
    speaking = asyncio.create_task(_speak(socket, route, node))
    silence, loop = wire.silence_limit(route.heartbeat), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(min(silence, patience)) as deadline:
            while True:
                message = wire.read_push(await socket.recv(decode=False))
                deadline.reschedule(loop.time() + silence)
                node.hear_from_center()
                if not isinstance(message, wire.Heartbeat):
                    node.take(message)
    finally:
        speaking.cancel()
        socket.transport.abort()  # a closing handshake would wait for a center that is gone


async def _speak(socket: ClientConnection, route: Route, node: Node) -> None:
    loop, beat_at = asyncio.get_running_loop(), 0.0
    timer = None
    try:
        with contextlib.suppress(WebSocketException):  # the reader learns of that too
            while True:
                node.news.clear()
                report = node.report()
                if loop.time() >= beat_at - 0.01:
                    beat_at = loop.time() + route.heartbeat
                    timer = loop.call_at(beat_at, node.news.set)
                    report = msgspec.structs.replace(report, heartbeat=True)
                await socket.send(wire.encode(report), text=True)
                await node.news.wait()
    finally:
        if timer:
            timer.cancel()


async def fetch(route: Route, node: Node) -> Update | None:
    report = msgspec.structs.replace(node.report(), applying="")
    async with _client(route.access) as client:
        answer = await _ask(client, route, report, _DOWNLOAD_PATIENCE, ack=False)
    return answer if isinstance(answer, Update) else None


async def _pull(route: Route, node: Node, patience: float) -> NoReturn:
    """One request at a time, so that reports arrive in their order."""
    wait, timeout = 0.0, patience
    before_update: Report | None = None
    async with _client(route.access) as client:
        while True:
            node.news.clear()
            report, asked_at = node.report(), time.monotonic()
            if before_update and not report.applying:
                if report == before_update:  # asking again at once would bring the same again
                    raise route.access.unreachable("its update could not be taken")
                before_update = None
            held_for = 0 if report.applying else wait
            offered = await _ask(client, route, report, timeout, wait=held_for, notice=True)
            node.hear_from_center()
            if offered:
                before_update = report
                node.take(offered)
                await asyncio.sleep(0)  # an update that needs no waiting needs no report of its own
            elif report.applying:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(route.heartbeat):
                        await node.news.wait()
            else:  # a cache in between may answer a long poll at once
                await asyncio.sleep(asked_at + min(wait, 1) - time.monotonic())
            wait, timeout = route.heartbeat, wire.silence_limit(route.heartbeat)


def _client(access: Access) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        headers=access.headers, verify=access.trust, proxy=access.proxy, trust_env=False
    )


async def _ask(
    client: httpx.AsyncClient, route: Route, report: Report, timeout: float, **more: Any
) -> Update | Fetch | None:
    access, said = route.access, msgspec.to_builtins(report) | {"hash": report.hash}
    query = route.query | {"since_version": said.pop("version", 0)} | said | more
    body = bytearray()
    try:
        url = access.at("config")
        async with client.stream("GET", url, params=query, timeout=timeout) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > wire.LARGEST_BODY:
                    raise access.unreachable("its answer is larger than any config")
        if response.status_code == 200:
            return wire.read_notice(body)
    except (httpx.HTTPError, OSError, *wire.MALFORMED) as error:
        raise access.unreachable(error) from None
    if response.status_code != 304:
        refusal = access.refusal(response.status_code, body)
        if not isinstance(refusal, NotFound):
            raise refusal
    return None
