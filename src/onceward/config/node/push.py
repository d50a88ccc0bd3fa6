"""A node's WebSocket to the center."""

import asyncio
import random
from typing import NoReturn

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from onceward.config import wire
from onceward.config.node.line import Node, Route
from onceward.config.sockets import SOCKET_LOG, Socket


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the token is for this center only


async def hold(route: Route, node: Node, patience: float) -> NoReturn:
    """Raises when the line fails. `patience` is how long its opening may take."""
    access, is_secure = route.access, route.access.url.scheme == "https"
    url = access.at("config/push").copy_with(scheme="wss" if is_secure else "ws")
    try:
        opened = await _Connect(
            str(url.copy_with(params=route.query)),
            additional_headers=access.headers,
            ssl=access.trust if is_secure else None,
            proxy=access.proxy,
            open_timeout=patience,
            ping_interval=None,
            compression=None,
            max_size=2 * wire.MAX_PUSH,
            logger=SOCKET_LOG,
        )
    except InvalidStatus as error:
        raise access.refusal(error.response.status_code, error.response.body) from None
    line = _Line(opened, route, node, patience)
    try:
        await line.ended.wait()
    finally:
        line.end("it was stopped")
    raise access.unreachable(line.cause)


class _Line(Socket):
    """It takes over after the handshake. The center says nothing before our first report."""

    def __init__(self, opened: ClientConnection, route: Route, node: Node, patience: float) -> None:
        super().__init__(opened.protocol)
        self._node, self._interval, self._loop = node, route.heartbeat, asyncio.get_running_loop()
        self._silence = wire.answer_limit(route.heartbeat)
        self.ended = asyncio.Event()
        self.cause: BaseException | str = ""
        self._silent_at = self._loop.time() + min(self._silence, patience)
        self._has_news = False
        self.connection_made(opened.transport)
        self._watchdog = self._loop.call_at(self._silent_at, self._watch)
        self._beating: asyncio.Handle = self._loop.call_soon(self._beat, random.random())
        node.on_news = self._report_soon
        if opened.transport.is_closing():
            self.end("it hung up")
        else:
            opened.transport.set_protocol(self)

    def end(self, cause: BaseException | str) -> None:
        self.cause = self.cause or cause
        self._watchdog.cancel()
        self._beating.cancel()
        self.transport.abort()  # a closing handshake would wait for a center that is gone
        self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        closed = self.protocol.close_rcvd
        self.end(exc or f"it hung up{f' with {closed}' if closed else ''}")

    def hear(self, message: bytes) -> None:
        try:
            said = wire.read_push(message)
        except wire.MALFORMED as error:
            self.end(error)
            return
        self._silent_at = self._loop.time() + self._silence
        self._node.hear(None if isinstance(said, wire.Heartbeat) else said)

    def _report_soon(self) -> None:
        """An update that needs no waiting has been applied by then, and makes one report."""
        if not self._has_news:
            self._has_news = True
            self._loop.call_soon(self._report)

    def _report(self) -> None:
        self._has_news = False
        self.say(wire.encode(self._node.report()))

    def _beat(self, share: float = 1.0) -> None:
        """The first pause is random, or nodes that connect together would beat together."""
        self._beating = self._loop.call_later(self._interval * share, self._beat)
        self.say(wire.encode(msgspec.structs.replace(self._node.report(), heartbeat=True)))

    def _watch(self) -> None:
        """Cheaper than a timer that each message sets anew."""
        if self._loop.time() < self._silent_at:
            self._watchdog = self._loop.call_at(self._silent_at, self._watch)
        else:
            self.end("it has gone silent")
