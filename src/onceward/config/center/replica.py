"""One replica's state, and the loops that keep it in step with the database."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from sqlalchemy import Connection

from onceward.config.center import rollouts
from onceward.config.center.feed import Feed, Listener
from onceward.config.center.report_writer import ReportWriter
from onceward.config.center.rollouts import Rollout
from onceward.config.center.tables import ConfigTables, now
from onceward.config.center.tokens import Grant, Tokens
from onceward.errors import OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.service import Outage

logger = logging.getLogger("onceward")

# ACKs are stored, and another replica's publishes are noticed, at this interval.
_SYNC_INTERVAL = 0.2
_FEED_IDLE_TIMEOUT = 120.0
# After this long without its store, a replica disconnects its nodes so that they find another.
_MAX_CUTOFF = 15.0
# A longer gap between two reads or writes counts as an outage of this replica.
_MAX_SYNC_GAP = 5.0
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

    def __init__(self, tables: ConfigTables, tokens: Tokens) -> None:
        self.tables, self.tokens = tables, tokens
        self.report_writer = ReportWriter(tables)
        self.is_stopping = False
        self.feeds: dict[str, Feed] = {}
        self._reading = asyncio.Lock()
        self._next_reading: asyncio.Task[None] | None = None
        self._failing_since: dict[str, float] = {}
        self._synced_at: dict[str, float] = {}
        self._back_at = time.monotonic()

    @property
    def is_serving(self) -> bool:
        failing_since = min(self._failing_since.values(), default=math.inf)
        return not self.is_stopping and time.monotonic() < failing_since + _MAX_CUTOFF

    def uptime(self) -> float:
        """Return how long it has run without a stall or an outage of its store, in seconds."""
        at = time.monotonic()
        is_in_step = at < min(self._synced_at.values(), default=-math.inf) + _MAX_SYNC_GAP
        return at - self._back_at if is_in_step else 0.0

    async def grant_of(self, token: str) -> Grant | None:
        """Return what a token may do. The store is asked, so a revocation counts at once."""
        if (own := self.tokens.own(token)) or not token:
            return own
        await self.refresh()
        return self.tokens.named(token)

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
        self._disconnect()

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
                    self._disconnect()
                raise
            ended = time.monotonic()
            if not self.is_serving or ended > self._synced_at.get(what, 0) + _MAX_SYNC_GAP:
                self._back_at = ended
            self._synced_at[what] = ended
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
            # The tokens are read last and applied first, so that no version which was published
            # after a revocation reaches a node with that token.
            (clock, changed), tokens = await self.tables.read(
                lambda db: (_read_changes(db, seen), self.tokens.read_changes(db))
            )
            if self.report_writer.set_clock(*clock):  # which makes nodes look silent for a while
                self._back_at = time.monotonic()
            if tokens:
                self.tokens.update(*tokens)
                self._disconnect(lambda listener: listener.grant.is_revoked)
            for name, feed in feeds.items():
                if isinstance(change := changed.get(name), OncewardError):
                    feed.outage.note(change)
                    continue
                feed.is_read = True
                if change:
                    feed.set_rollout(change)

    def _disconnect(self, is_chosen: Callable[[Listener], bool] = lambda _: True) -> None:
        for feed in self.feeds.values():
            for listener in list(filter(is_chosen, feed.listeners)):
                listener.disconnect()


def _read_changes(
    db: Connection, seen: dict[str, str]
) -> tuple[tuple[float, float, float], dict[str, Rollout | StoreUnavailable]]:
    """Return a reading of the database's clock, and the rollouts whose stamps have changed."""
    asked_at = time.monotonic()
    clock, stamps = (now(db), asked_at, time.monotonic()), rollouts.stamps(db, list(seen))
    return clock, rollouts.read_each(db, [n for n in seen if stamps.get(n, "") != seen[n]])
