"""A node's connection to the center: a WebSocket in push mode, and long polls in pull mode."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from onceward.config import bundle, labels, wire
from onceward.config.access import Access
from onceward.config.labels import NO_LABELS, Labels
from onceward.config.node import forks
from onceward.config.sockets import SOCKET_LOG, Socket
from onceward.config.wire import Fetch, Report, Update
from onceward.errors import ConfigurationError, NotFound
from onceward.runtime import background

# websockets does not document this method. If it were renamed, redirects would be followed again.
if not hasattr(connect, "process_redirect"):
    raise ImportError("onceward does not support this version of websockets: install an older one")

_DOWNLOAD_TIMEOUT = 60.0


@dataclass(frozen=True)
class ConnectionSettings:
    """Which center a node connects to, for which config, and how."""

    access: Access
    name: str
    node: str
    mode: str
    heartbeat: float
    labels: Labels = NO_LABELS

    def __post_init__(self) -> None:
        bundle.check_name("a config's name", self.name)
        bundle.check_name("a node's name", self.node)
        if self.mode not in ("push", "pull"):
            raise ConfigurationError(f'mode is "push" or "pull", not {self.mode!r}')
        if not wire.MIN_HEARTBEAT <= self.heartbeat <= wire.MAX_HEARTBEAT:
            raise ConfigurationError(
                f"heartbeat is {wire.MIN_HEARTBEAT} to {wire.MAX_HEARTBEAT:g} seconds"
            )

    @property
    def query(self) -> dict[str, Any]:
        query = {"name": self.name, "node": self.node, "heartbeat": self.heartbeat}
        return query | {"labels": labels.text_of(self.labels)} if self.labels else query


class Reporter(Protocol):
    """What a connection needs of the agent."""

    on_report_changed: Callable[[], None]
    """The connection sets this, and the agent calls it when the report may have changed."""

    def report(self) -> Report: ...

    def on_message(self, offered: Update | Fetch | None) -> None:
        """Handle an answer from the center, which is None if it offers no update."""

    def on_purge(self, version: int) -> None:
        """Handle the news that this is the highest version that has been purged."""


class _Connection(ClientConnection):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        forks.keep_from_children(transport.get_extra_info("socket").fileno())
        super().connection_made(transport)


class _Connect(connect):
    """Opens a WebSocket without following redirects, which would pass the token on."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def run_push(settings: ConnectionSettings, node: Reporter, timeout: float) -> NoReturn:
    """Keep a WebSocket to the center open, and raise when it fails. `timeout` is for opening it."""
    access, is_secure = settings.access, settings.access.url.scheme == "https"
    url = access.at("config/push").copy_with(scheme="wss" if is_secure else "ws")
    try:
        opened = await _Connect(
            str(url.copy_with(params=settings.query)),
            additional_headers=access.headers,
            ssl=access.ssl_context if is_secure else None,
            proxy=access.proxy,
            open_timeout=timeout,
            ping_interval=None,
            compression=None,
            max_size=2 * wire.MAX_PUSH_BYTES,
            logger=SOCKET_LOG,
            create_connection=_Connection,
        )
    except InvalidStatus as error:
        raise access.refusal(error.response.status_code, error.response.body) from None
    socket = _PushSocket(opened, settings, node, timeout)
    try:
        await socket.ended.wait()
    finally:
        socket.end("it was stopped")
    raise access.unreachable(socket.cause)


class _PushSocket(Socket):
    """A node's end of the WebSocket, which takes the transport over after the handshake.

    No message is lost in between, because the center sends nothing before the first report.
    """

    def __init__(
        self, opened: ClientConnection, settings: ConnectionSettings, node: Reporter, timeout: float
    ) -> None:
        super().__init__(opened.protocol)
        self._node, self._interval = node, settings.heartbeat
        self._loop = asyncio.get_running_loop()
        self._max_silence = wire.answer_limit(settings.heartbeat)
        self.ended = asyncio.Event()
        self.cause: BaseException | str = ""
        self._silent_at = self._loop.time() + min(self._max_silence, timeout)
        self._is_report_scheduled = False
        self.connection_made(opened.transport)
        self._watchdog = self._loop.call_at(self._silent_at, self._check_silence)
        self._heartbeat_timer: asyncio.Handle
        self._heartbeat_timer = self._loop.call_soon(self._send_heartbeat, random.random())
        node.on_report_changed = self._report_soon
        if opened.transport.is_closing():
            self.end("it hung up")
        else:
            opened.transport.set_protocol(self)

    def end(self, cause: BaseException | str) -> None:
        self.cause = self.cause or cause
        self._watchdog.cancel()
        self._heartbeat_timer.cancel()
        self.transport.abort()  # a closing handshake would wait for a center that is gone
        self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        closed = self.protocol.close_rcvd
        self.end(exc or f"it hung up{f' with {closed}' if closed else ''}")

    def on_message(self, message: bytes) -> None:
        try:
            decoded = wire.read_push(message)
        except wire.MALFORMED as error:
            self.end(error)
            return
        self._silent_at = self._loop.time() + self._max_silence
        if not isinstance(decoded, wire.Heartbeat):
            self._node.on_message(decoded)
            return
        if decoded.purged:
            self._node.on_purge(decoded.purged)
        self._node.on_message(None)

    def _report_soon(self) -> None:
        """Report on the loop's next turn, so an update that applies at once needs one report."""
        if not self._is_report_scheduled:
            self._is_report_scheduled = True
            self._loop.call_soon(self._report)

    def _report(self) -> None:
        self._is_report_scheduled = False
        self.send_text(wire.encode(self._node.report()))

    def _send_heartbeat(self, share: float = 1.0) -> None:
        """Send a heartbeat. The first pause is random, to spread nodes that connect together."""
        self._heartbeat_timer = self._loop.call_later(self._interval * share, self._send_heartbeat)
        self.send_text(wire.encode(msgspec.structs.replace(self._node.report(), heartbeat=True)))

    def _check_silence(self) -> None:
        """End a silent connection. This is cheaper than resetting a timer at each message."""
        if self._loop.time() < self._silent_at:
            self._watchdog = self._loop.call_at(self._silent_at, self._check_silence)
        else:
            self.end("it has gone silent")


async def fetch_update(settings: ConnectionSettings, node: Reporter) -> Update | None:
    """Download an update that was too large to push."""
    report = msgspec.structs.replace(node.report(), applying="")
    async with _http_client(settings.access) as client:
        answer = await _poll(client, settings, node, report, _DOWNLOAD_TIMEOUT, ack=False)
    return answer if isinstance(answer, Update) else None


async def run_pull(settings: ConnectionSettings, node: Reporter, timeout: float) -> NoReturn:
    """Long-poll until a request fails, one request at a time so that reports arrive in order."""
    wait, changed = 0.0, asyncio.Event()
    node.on_report_changed = changed.set
    before_update: Report | None = None
    async with _http_client(settings.access) as client:
        while True:
            changed.clear()
            report, asked_at = node.report(), time.monotonic()
            if before_update and not report.applying:
                if report == before_update:  # an immediate poll would bring the same update again
                    raise settings.access.unreachable("its update could not be taken")
                before_update = None
            held_for = 0 if report.applying else wait
            poll = functools.partial(_poll, client, settings, node, timeout=timeout, notice=True)
            offered = await _hold(poll, node, report, held_for, changed)
            node.on_message(offered)
            if offered:
                before_update = report
                await asyncio.sleep(0)  # if the update applies at once, one report is enough
            elif report.applying:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(settings.heartbeat):
                        await changed.wait()
            else:  # a cache in between may answer a long poll at once
                await asyncio.sleep(asked_at + min(wait, 1) - time.monotonic())
            wait, timeout = settings.heartbeat, wire.answer_limit(settings.heartbeat)


async def _hold(
    poll: Callable[..., Coroutine[Any, Any, Update | Fetch | None]],
    node: Reporter,
    report: Report,
    wait: float,
    changed: asyncio.Event,
) -> Update | Fetch | None:
    """Make a long poll, and send each new result of the health hook beside it.

    Hanging up to send one would show the node as offline.
    """
    if not (wait and report.health):
        return await poll(report, wait=wait)
    held = background.in_task(poll(report, wait=wait))
    held.add_done_callback(lambda _: changed.set())
    try:
        while not held.done():
            await changed.wait()
            changed.clear()
            if not held.done() and node.report().health != report.health:
                await poll(report := node.report(), wait=0)
        return held.result()
    finally:
        held.cancel()


async def _note_socket(event: str, facts: dict[str, Any]) -> None:
    if event.endswith(".connect_tcp.complete"):
        forks.keep_from_children(facts["return_value"].get_extra_info("socket").fileno())


def _http_client(access: Access) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        headers=access.headers, verify=access.ssl_context, proxy=access.proxy, trust_env=False
    )


async def _poll(
    client: httpx.AsyncClient,
    settings: ConnectionSettings,
    node: Reporter,
    report: Report,
    timeout: float,
    **more: Any,
) -> Update | Fetch | None:
    access, fields = settings.access, msgspec.to_builtins(report) | {"hash": report.hash}
    query = settings.query | {"since_version": fields.pop("version", 0)} | fields | more
    body = bytearray()
    try:
        async with client.stream(
            "GET",
            access.at("config"),
            params=query,
            timeout=timeout,
            extensions={"trace": _note_socket},
        ) as response:
            if (purged := response.headers.get(wire.PURGED_HEADER, "")).isdecimal():
                node.on_purge(int(purged))
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > wire.MAX_BODY_BYTES:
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
