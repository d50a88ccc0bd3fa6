"""The center's end of a pushed node, and the scan that makes up for what was lost."""

import asyncio
import contextlib
import functools
import time
from typing import NoReturn

from websockets.frames import CloseCode

from onceward.config import wire
from onceward.config.center import events
from onceward.config.center.feed import Feed
from onceward.config.center.node_socket import NodeSocket
from onceward.config.center.replica import Replica
from onceward.config.center.update_cache import Parcel
from onceward.config.sockets import frame_of
from onceward.config.wire import Report
from onceward.errors import OncewardError
from onceward.runtime import background
from onceward.runtime.backoff import Schedule
from onceward.runtime.durations import DAY

_SCAN = 0.25
_AGAIN = Schedule(attempts=None, backoff="exponential", delay=1, max_delay=30)
_HEARTBEAT = frame_of(wire.encode(wire.Heartbeat()))
# A connection that was replaced may still deliver a word or two, but does not keep on talking.
_TWIN_AFTER = 3


class Pushes:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.peers: set[Peer] = set()
        self.newest: dict[tuple[str, str], Peer] = {}

    async def scan(self) -> NoReturn:
        while True:
            slept_at = time.monotonic()
            await asyncio.sleep(_SCAN)
            self.replica.report_writer.stamp()
            now = time.monotonic()
            # If we were held up ourselves, the nodes' words may be waiting to be read.
            was_on_time = now - slept_at < 2 * _SCAN
            for peer in list(self.peers):
                if was_on_time and now > peer.silent_at:
                    peer.hang_up()
                elif peer.again_at and now >= peer.again_at:
                    peer.push_again()


class Peer:
    def __init__(
        self, pushes: Pushes, feed: Feed, node: str, heartbeat: float, socket: NodeSocket
    ) -> None:
        self._pushes, self._feed, self._node, self._socket = pushes, feed, node, socket
        self._key = feed.name, node
        self._silence = wire.silence_limit(heartbeat)
        self.silent_at = time.monotonic() + self._silence
        self.again_at = 0.0
        self._report: Report | None = None
        self._stamp = self._renew_at = 0.0
        self._words_since_replaced = self._pushes_made = 0
        self._standing: object = None
        self._offered: str | None = None
        self._is_waiting = False
        pushes.peers.add(self)
        feed.listeners.add(self)

    def hear(self, message: bytes) -> None:
        try:
            report = wire.read_report(message).checked()
        except wire.MALFORMED as error:
            reason = f"not a report: {error}".encode("ascii", "replace")[:120].decode()
            self._socket.close(CloseCode.POLICY_VIOLATION, reason)
            return
        earlier, self._report = self._report, report
        self.silent_at = time.monotonic() + self._silence
        standing = report.version, report.hash, report.rejected, report.trouble, report.full
        if has_moved := standing != self._standing:
            self._standing, self._offered, self._pushes_made, self.again_at = standing, None, 0, 0.0
        if not earlier or self._key not in self._pushes.newest:
            self._pushes.newest[self._key], self._renew_at = self, 0.0
        self._record(report, has_moved or not earlier or earlier.applying != report.applying)
        self.look()
        if report.heartbeat:
            self._socket.send(_HEARTBEAT)

    def leave(self) -> None:
        pushes = self._pushes
        pushes.peers.discard(self)
        self._feed.listeners.discard(self)
        if pushes.newest.get(self._key) is self:
            del pushes.newest[self._key]
            # If it is we who leave, the node is on its way back, and `--wait` must wait for it.
            if self._report and pushes.replica.is_serving:
                self._note(self._report, online_for=0)
        self._report = None

    def hang_up(self) -> None:
        self._socket.close()

    def look(self) -> None:
        feed, node, report = self._feed, self._node, self._report
        if self._is_waiting or not (report and feed.is_behind(node, report)):
            return
        if self._offered == (offer := feed.rollout.due(node).id):
            return
        if parcel := feed.at_hand(node, report):
            self._push(offer, parcel)
        else:
            self._is_waiting = True
            background.in_task(self._await_parcel(offer, report))

    def push_again(self) -> None:
        self._offered, self.again_at = None, 0.0
        self.look()

    async def _await_parcel(self, offer: str, report: Report) -> None:
        feed, standing, parcel = self._feed, self._standing, None
        try:
            parcel = await feed.parcel_for(self._node, report)
        except OncewardError as error:
            feed.outage.note(error)
        finally:
            self._is_waiting = False
        if standing == self._standing and offer == feed.rollout.due(self._node).id:
            self._push(offer, parcel)
        else:
            self.look()

    def _push(self, offer: str, parcel: Parcel | None) -> None:
        """Whatever becomes of it, the scan makes the next try."""
        self._offered, self._pushes_made = offer, self._pushes_made + 1
        self.again_at = time.monotonic() + _pause_after(self._pushes_made)
        if parcel and not self._socket.transport.get_write_buffer_size() > wire.MAX_PUSH:
            self._socket.send(parcel.frame)

    def _record(self, report: Report, is_news: bool) -> None:
        if self._pushes.newest[self._key] is not self:
            self._words_since_replaced += 1
            if self._words_since_replaced == _TWIN_AFTER:
                background.in_task(self._note_a_twin())
            return
        self._stamp = self._pushes.replica.report_writer.stamp()
        # The stored time matters only if this replica dies, so not every heartbeat renews it.
        if is_news or self.silent_at >= self._renew_at:
            self._renew_at = self.silent_at + self._silence
            self._note(report, online_for=2 * self._silence + 1)

    def _note(self, report: Report, online_for: float) -> None:
        self._pushes.replica.report_writer.note(self._key, report, "push", self._stamp, online_for)

    async def _note_a_twin(self) -> None:
        message = f"two agents call themselves {self._node}, and only the newer one is shown"
        note = functools.partial(events.note, node=self._node)
        today = [self._node, time.time() // DAY]
        with contextlib.suppress(OncewardError):
            await self._pushes.replica.database.write(
                note, self._feed.name, "duplicate", today, message
            )


@functools.lru_cache(maxsize=16)
def _pause_after(pushes: int) -> float:
    return _AGAIN.pause_after(pushes)
