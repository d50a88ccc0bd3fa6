"""The center's end of a node's WebSocket, and the scan that makes up for what was lost."""

import asyncio
import contextlib
import functools
import time
from typing import NoReturn

from starlette.types import Receive, Send

from onceward.config import wire
from onceward.config.center import events
from onceward.config.center.feed import Feed
from onceward.config.center.hub import Hub
from onceward.config.wire import Report
from onceward.durations import DAY
from onceward.errors import OncewardError
from onceward.retry.schedule import Schedule
from onceward.storage import jobs

_SCAN = 0.25
_AGAIN = Schedule(attempts=None, backoff="exponential", delay=1, max_delay=30)
_HEARTBEAT = {"type": "websocket.send", "text": wire.encode(wire.Heartbeat()).decode()}
# A connection that was replaced may still deliver a word or two, but does not keep on talking.
_TWIN_AFTER = 3


class Pushes:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.peers: set[_Peer] = set()
        self.newest: dict[tuple[str, str], _Peer] = {}

    async def serve(
        self, feed: Feed, node: str, heartbeat: float, receive: Receive, send: Send
    ) -> None:
        await _Peer(self, feed, node, heartbeat, send).serve(receive)

    async def scan(self) -> NoReturn:
        while True:
            slept_at = time.monotonic()
            await asyncio.sleep(_SCAN)
            now = time.monotonic()
            # If we were held up ourselves, the nodes' words may be waiting to be read.
            was_on_time = now - slept_at < 2 * _SCAN
            for peer in self.peers:
                if was_on_time and now > peer.silent_at:
                    peer.hang_up()
                elif peer.again_at and now >= peer.again_at:
                    peer.push_again()


class _Peer:
    def __init__(self, pushes: Pushes, feed: Feed, node: str, heartbeat: float, send: Send) -> None:
        self._pushes, self._feed, self._node, self._send = pushes, feed, node, send
        self._key = feed.name, node
        self._silence = wire.silence_limit(heartbeat)
        self.silent_at = time.monotonic() + self._silence
        self.again_at = 0.0
        self._report: Report | None = None
        self._stamp = self._renew_at = 0.0
        self._words_since_replaced = 0
        self._offered: object = None
        self._pushes_made = 0
        self._pushing: asyncio.Task[None] | None = None
        self._life = asyncio.timeout(None)

    async def serve(self, receive: Receive) -> None:
        pushes = self._pushes
        try:
            async with self._life:
                pushes.peers.add(self)
                self._feed.listeners.add(self)
                while (message := await receive())["type"] == "websocket.receive":
                    if not await self._hear(message.get("text") or message.get("bytes") or b""):
                        break
        except OSError:  # it hung up, or we did
            pass
        finally:
            pushes.peers.discard(self)
            self._feed.listeners.discard(self)
            if self._pushing:
                self._pushing.cancel()
            if pushes.newest.get(self._key) is self:
                del pushes.newest[self._key]
                # If it is we who leave, the node is on its way back, and `--wait` must wait for it.
                if pushes.hub.is_serving:
                    self._note(online_for=0)

    def hang_up(self) -> None:
        if not self._life.expired():
            self._life.reschedule(0)

    def look(self) -> None:
        if not self._pushing and self._is_owed():
            self._pushing = jobs.in_task(self._push())

    def push_again(self) -> None:
        self._offered, self.again_at = None, 0.0
        self.look()

    async def _hear(self, text: str | bytes) -> bool:
        try:
            report = wire.read_report(text).checked()
        except wire.MALFORMED as error:
            reason = f"not a report: {error}".encode("ascii", "replace")[:120].decode()
            await self._send({"type": "websocket.close", "code": 1008, "reason": reason})
            return False
        now, earlier, newest = time.monotonic(), self._report, self._pushes.newest
        self._report, self.silent_at = report, now + self._silence
        is_news = not earlier or _standing(earlier) != _standing(report)
        if is_news:
            self._pushes_made = 0
        elif earlier and earlier.applying != report.applying:
            is_news = True
        if not earlier or self._key not in newest:
            newest[self._key], is_news = self, True
        if newest[self._key] is self:
            self._stamp = self._pushes.hub.roster.stamp()
            # The stored time matters only if this replica dies, so not every heartbeat renews it.
            if is_news or now >= self._renew_at:
                self._renew_at = now + self._silence
                self._note(online_for=2 * self._silence + 1)
        else:
            await self._suspect_a_twin()
        self.look()
        if report.heartbeat:
            await self._send(_HEARTBEAT)
        return True

    def _note(self, online_for: float) -> None:
        assert self._report
        self._pushes.hub.roster.note(*self._key, self._report, "push", self._stamp, online_for)

    def _is_owed(self) -> bool:
        report = self._report
        return bool(
            report and self._feed.is_behind(self._node, report) and self._offered != self._gap()
        )

    def _gap(self) -> object:
        assert self._report
        return _standing(self._report), self._feed.rollout.due(self._node)

    async def _push(self) -> None:
        try:
            while self._is_owed():
                report, gap = self._report, self._gap()
                assert report
                parcel = None
                try:
                    parcel = await self._feed.parcel_for(self._node, report)
                except OncewardError as error:
                    self._feed.outage.note(error)
                if gap != self._gap():
                    continue
                self._offered, self._pushes_made = gap, self._pushes_made + 1
                self.again_at = time.monotonic() + _pause_after(self._pushes_made)
                if parcel:
                    self._feed.outage.end()
                    await self._send({"type": "websocket.send", "text": parcel.push})
        except OSError:  # the reader learns of that too
            pass
        finally:
            self._pushing = None

    async def _suspect_a_twin(self) -> None:
        self._words_since_replaced += 1
        if self._words_since_replaced == _TWIN_AFTER:
            message = f"two agents call themselves {self._node}, and only the newer one is shown"
            note = functools.partial(events.note, node=self._node)
            today = [self._node, time.time() // DAY]
            with contextlib.suppress(OncewardError):
                await self._pushes.hub.database.write(
                    note, self._feed.name, "duplicate", today, message
                )


@functools.lru_cache(maxsize=16)
def _pause_after(pushes: int) -> float:
    return _AGAIN.pause_after(pushes)


def _standing(report: Report) -> object:
    return report.version, report.hash, report.rejected, report.trouble, report.full
