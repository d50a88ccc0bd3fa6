"""Push mode at the center: each node's WebSocket, and the scan that repeats lost updates."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from starlette.requests import HTTPConnection
from starlette.responses import Response
from websockets import http11
from websockets.frames import CloseCode
from websockets.protocol import State
from websockets.server import ServerProtocol

from onceward.config import labels, wire
from onceward.config.center import events
from onceward.config.center.feed import Feed, is_behind
from onceward.config.center.queries import NodeQuery
from onceward.config.center.replica import Replica
from onceward.config.center.tokens import Grant
from onceward.config.center.updates import EncodedUpdate
from onceward.config.sockets import SOCKET_LOG, Socket
from onceward.config.wire import Report
from onceward.errors import OncewardError
from onceward.runtime import background
from onceward.runtime.backoff import Schedule
from onceward.runtime.durations import DAY

# Returns an error response for an upgrade request, or else a factory for the socket's peer.
Admit = Callable[[HTTPConnection], Awaitable["Response | Callable[[NodeSocket], Peer]"]]

_SCAN_INTERVAL = 0.25
_RESEND_BACKOFF = Schedule(attempts=None, backoff="exponential", delay=1, max_delay=30)
# A replaced connection may still deliver a report or two. This many mean a second agent.
_REPORTS_OF_A_DUPLICATE = 3


class NodeSocket(Socket):
    """The center's end of a WebSocket, to which uvicorn hands the transport at the upgrade.

    It bypasses ASGI, where each socket needs a task and each push a new frame for every node.
    """

    protocol: ServerProtocol

    def __init__(self, admit: Admit, **_: Any) -> None:
        """uvicorn passes its own state as keywords, none of which is used."""
        super().__init__(ServerProtocol(max_size=wire.MAX_PUSH_BYTES, logger=SOCKET_LOG))
        self._admit = admit
        self._peer: Peer | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if peer := self._peer:
            self._peer = None
            peer.on_disconnect()

    def on_request(self, request: http11.Request) -> None:
        background.in_task(self._open(request))

    def on_message(self, message: bytes) -> None:
        if self._peer:
            self._peer.on_message(message)
        else:  # the client has not waited for the handshake
            self.transport.abort()

    def close(self, code: int = CloseCode.GOING_AWAY, reason: str = "") -> None:
        """Send a close frame and disconnect, without waiting for a reply that may never come."""
        if self.protocol.state is State.OPEN:
            self.protocol.send_close(code, reason)
            self.flush()
        self.disconnect()

    async def _open(self, request: http11.Request) -> None:
        path, _, query = request.path.partition("?")
        credentials = request.headers.get_all("Authorization")
        headers = [(b"authorization", value.encode(errors="replace")) for value in credentials]
        scope = {"type": "websocket", "path": path, "headers": headers}
        try:
            answer = await self._admit(HTTPConnection(scope | {"query_string": query.encode()}))
            if isinstance(answer, Response):
                response = self.protocol.reject(answer.status_code, bytes(answer.body).decode())
                del response.headers["Content-Type"], response.headers["Content-Length"]
                response.headers.update(answer.headers.items())
            else:
                response = self.protocol.accept(request)
            self.protocol.send_response(response)
            self.flush()
            if not (isinstance(answer, Response) or self.transport.is_closing()):
                self._peer = answer(self)
        finally:
            if not self._peer:
                self.disconnect()


class PeerRegistry:
    """All the nodes that have a WebSocket to this replica."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.peers: set[Peer] = set()
        self.newest: dict[tuple[str, str], Peer] = {}

    async def scan(self) -> NoReturn:
        """Keep disconnecting silent nodes, and pushing updates again that got no answer."""
        while True:
            slept_at = time.monotonic()
            await asyncio.sleep(_SCAN_INTERVAL)
            self.replica.report_writer.stamp()
            now = time.monotonic()
            # If this process was stalled, the nodes' reports may still be waiting in their sockets.
            was_on_time = now - slept_at < 2 * _SCAN_INTERVAL
            for peer in list(self.peers):
                if was_on_time and now > peer.silent_at:
                    peer.disconnect()
                elif peer.resend_at and now >= peer.resend_at:
                    peer.resend()


class Peer:
    """One connected node: it records the node's reports, and pushes the updates that are due."""

    def __init__(
        self, registry: PeerRegistry, feed: Feed, query: NodeQuery, grant: Grant, socket: NodeSocket
    ) -> None:
        assert query.node
        self._registry, self._feed, self._node, self._socket = registry, feed, query.node, socket
        self._key, self.grant = (feed.name, query.node), grant
        self._labels_text, self._labels = query.labels, labels.parse(query.labels)
        self._max_silence = wire.silence_limit(query.heartbeat)
        self.silent_at = time.monotonic() + self._max_silence
        self.resend_at = 0.0
        self._report: Report | None = None
        self._stamp = self._stored_stamp = self._renew_at = 0.0
        self._reports_since_replaced = self._push_count = 0
        self._node_state: object = None
        self._offered: str | None = None
        self._is_waiting = False
        registry.peers.add(self)
        feed.listeners.add(self)

    def on_message(self, message: bytes) -> None:
        try:
            report, node_state = _read_report(message)
        except wire.MALFORMED as error:
            reason = f"not a report: {error}".encode("ascii", "replace")[:120].decode()
            self._socket.close(CloseCode.POLICY_VIOLATION, reason)
            return
        earlier, self._report = self._report, report
        self.silent_at = time.monotonic() + self._max_silence
        if has_moved := node_state != self._node_state:
            self._node_state, self._offered = node_state, None
            self._push_count, self.resend_at = 0, 0.0
        if not earlier or self._key not in self._registry.newest:
            self._registry.newest[self._key], self._renew_at = self, 0.0
        is_same = earlier and (earlier.applying, earlier.health) == (report.applying, report.health)
        self._record(report, has_moved or not is_same)
        self.check_for_update()
        if report.heartbeat:
            self._socket.send(self._feed.heartbeat)

    def on_disconnect(self) -> None:
        registry = self._registry
        registry.peers.discard(self)
        self._feed.listeners.discard(self)
        if registry.newest.get(self._key) is self:
            del registry.newest[self._key]
            # If this replica is the one that stops, the node stays online: it is reconnecting, and
            # `--wait` must wait for it.
            if self._report and registry.replica.is_serving:
                self._queue_report(self._report, online_for=0)
        self._report = None

    def disconnect(self) -> None:
        self._socket.close()

    def check_for_update(self) -> None:
        feed, report = self._feed, self._report
        if self._is_waiting or not report:
            return
        due = feed.rollout.due(self._node, self._labels)
        if self._offered == due.id or not is_behind(report, due):
            return
        if update := feed.updates.cached(due, report):
            self._push(due.id, update)
        else:
            self._is_waiting = True
            background.in_task(self._await_update(due.id, report))

    def resend(self) -> None:
        self._offered, self.resend_at = None, 0.0
        self.check_for_update()

    async def _await_update(self, offer: str, report: Report) -> None:
        feed, node_state, update = self._feed, self._node_state, None
        try:
            update = await feed.update_for(self._node, self._labels, report)
        except OncewardError as error:
            feed.outage.note(error)
        finally:
            self._is_waiting = False
        if (
            node_state == self._node_state
            and offer == feed.rollout.due(self._node, self._labels).id
        ):
            self._push(offer, update)
        else:
            self.check_for_update()

    def _push(self, offer: str, update: EncodedUpdate | None) -> None:
        """Send the update unless the socket is backed up. Either way, the scan repeats it later."""
        self._offered, self._push_count = offer, self._push_count + 1
        self.resend_at = time.monotonic() + _pause_after(self._push_count)
        if update and not self._socket.transport.get_write_buffer_size() > wire.MAX_PUSH_BYTES:
            self._socket.send(update.frame)

    def _record(self, report: Report, has_changed: bool) -> None:
        if self._registry.newest[self._key] is not self:
            self._reports_since_replaced += 1
            if self._reports_since_replaced == _REPORTS_OF_A_DUPLICATE:
                background.in_task(self._record_duplicate())
            return
        self._stamp = self._registry.replica.report_writer.stamp()
        rollout = self._feed.rollout
        # Not every heartbeat is stored. Its time matters only if this replica dies, and to show
        # that a canary has outlasted its stage's bake.
        has_baked = self._stored_stamp < rollout.baked_at <= self._stamp
        if (
            has_changed
            or self.silent_at >= self._renew_at
            or (has_baked and self._node in rollout.canaries)
        ):
            self._stored_stamp = self._stamp
            self._renew_at = self.silent_at + self._max_silence
            self._queue_report(report, online_for=2 * self._max_silence + 1)

    def _queue_report(self, report: Report, online_for: float) -> None:
        self._registry.replica.report_writer.enqueue(
            self._key, report, "push", self._labels_text, self._stamp, online_for
        )

    async def _record_duplicate(self) -> None:
        message = f"two agents call themselves {self._node}, and only the newer one is shown"
        record = functools.partial(events.record, node=self._node)
        today = [self._node, time.time() // DAY]
        with contextlib.suppress(OncewardError):
            await self._registry.replica.tables.write(
                record, self._feed.name, "duplicate", today, message
            )


@functools.lru_cache(maxsize=64)  # most nodes say the same
def _read_report(message: bytes) -> tuple[Report, object]:
    """Return a report, and the part of it that decides which update the node needs."""
    report = wire.read_report(message).checked()
    held = report.version, report.hash, report.layout
    return report, (*held, report.rejected, report.trouble, report.full)


@functools.lru_cache(maxsize=16)
def _pause_after(pushes: int) -> float:
    return _RESEND_BACKOFF.pause_after(pushes)
