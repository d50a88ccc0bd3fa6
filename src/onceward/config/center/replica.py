"""One replica's state, and the loops that keep it in step with the database."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from sqlalchemy import Connection

from onceward.config.center import rollouts
from onceward.config.center.feed import Feed
from onceward.config.center.report_writer import ReportWriter
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import ConfigTables, now
from onceward.errors import OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.service import Outage

logger = logging.getLogger("onceward")

# ACKs are stored, and another replica's publishes are noticed, at this interval.
_SYNC_INTERVAL = 0.2
_FEED_IDLE_TIMEOUT = 120.0
# After this long without its store, a replica disconnects its nodes so that they find another.
_MAX_CUTOFF = 15.0
# Nodes reconnect within this time, which is longer than an agent's longest pause.
_RECONNECT_SECONDS = 12.0
_FINAL_SAVE_TIMEOUT = 1.5


async def repeat(what: str, pause: float, work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` for ever, with a pause between runs and backoff after errors."""
    outage = Outage(what)
    while True:
        try:
            await work()
        except OncewardError as error:
            await asyncio.sleep(outage.note(error))
        else:
            outage.end()
            await asyncio.sleep(pause)


class Replica:
    """One center process: the feeds of the configs in use, and the reports to be stored."""

    def __init__(self, tables: ConfigTables) -> None:
        self.tables = tables
        self.report_writer = ReportWriter(tables)
        self.is_stopping = False
        self.feeds: dict[str, Feed] = {}
        self._reading = asyncio.Lock()
        self._next_reading: asyncio.Task[None] | None = None
        self._failing_since: dict[str, float] = {}
        self._back_at = time.monotonic()

    @property
    def is_serving(self) -> bool:
        failing_since = min(self._failing_since.values(), default=math.inf)
        return not self.is_stopping and time.monotonic() < failing_since + _MAX_CUTOFF

    @property
    def has_just_recovered(self) -> bool:
        """Whether it started or recovered so recently that nodes may still be reconnecting."""
        return time.monotonic() < self._back_at + _RECONNECT_SECONDS

    def require_service(self) -> None:
        if not self.is_serving:
            raise StoreUnavailable("the center is stopping, or cannot use its store")

    async def feed(self, name: str, node: str | None = None) -> Feed:
        """Return the feed of a config, once its name and the node's are known to be storable."""
        self.require_service()
        await self.tables.check_name("a config's name", name)
        await self.tables.check_name("a node's name", node or "")
        if not (feed := self.feeds.get(name)):
            feed = self.feeds[name] = Feed(name, self.tables, self.refresh)
        feed.used_at = time.monotonic()
        if not feed.is_read:
            await self.refresh()
        if not feed.is_read:
            raise StoreUnavailable(f"the stored row of {name} is damaged")
        return feed

    async def refresh(self) -> None:
        """Wait for a read of the rollouts that starts after this call. Callers share it."""
        self._next_reading = self._next_reading or background.in_task(self._read())
        await asyncio.shield(self._next_reading)

    async def run(self) -> None:
        await asyncio.gather(
            self._repeat_essential("Reading configs", self._follow),
            self._repeat_essential("Saving ACKs", self.report_writer.save),
        )

    def stop(self) -> None:
        self.is_stopping = True
        self._disconnect_all()

    async def save_before_exit(self) -> None:
        try:
            await asyncio.wait_for(self.report_writer.save(), _FINAL_SAVE_TIMEOUT)
        except (TimeoutError, OncewardError):
            logger.warning("The last ACKs were not stored: their nodes will send them again")

    async def _repeat_essential(self, what: str, work: Callable[[], Awaitable[None]]) -> None:
        """Repeat `work`, and stop serving nodes while it has been failing for too long."""

        async def watched() -> None:
            began = time.monotonic()
            try:
                await work()
            except OncewardError:
                self._failing_since.setdefault(what, began)
                if not self.is_serving:
                    self._disconnect_all()
                raise
            if not self.is_serving:
                self._back_at = time.monotonic()
            self._failing_since.pop(what, None)

        await repeat(what, _SYNC_INTERVAL, watched)

    async def _follow(self) -> None:
        began = time.monotonic()
        for name, feed in list(self.feeds.items()):
            if feed.listeners:
                feed.used_at = began
            elif began > feed.used_at + _FEED_IDLE_TIMEOUT:
                del self.feeds[name]
        await self.refresh()

    async def _read(self) -> None:
        async with self._reading:
            self._next_reading = None
            feeds = dict(self.feeds)
            seen = {name: feed.rollout.stamp for name, feed in feeds.items()}
            clock, changed = await self.tables.read(_read_changes, seen)
            self.report_writer.set_clock(*clock)
            for name, feed in feeds.items():
                if isinstance(change := changed.get(name), OncewardError):
                    feed.outage.note(change)
                    continue
                feed.is_read = True
                if change:
                    feed.set_rollout(change)

    def _disconnect_all(self) -> None:
        for feed in self.feeds.values():
            for listener in list(feed.listeners):
                listener.disconnect()


def _read_changes(
    db: Connection, seen: dict[str, str]
) -> tuple[tuple[float, float, float], dict[str, Rollout | StoreUnavailable]]:
    """Return a reading of the database's clock, and the rollouts whose stamps have changed."""
    asked_at = time.monotonic()
    clock, stamps = (now(db), asked_at, time.monotonic()), rollouts.stamps(db, list(seen))
    return clock, rollouts.read_each(db, [n for n in seen if stamps.get(n, "") != seen[n]])
