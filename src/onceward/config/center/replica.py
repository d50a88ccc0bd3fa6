"""One replica's state, and the loops that keep it in step with the database."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from sqlalchemy import Connection

from onceward.config.center import rollouts
from onceward.config.center.database import Database, now
from onceward.config.center.feed import Feed
from onceward.config.center.report_writer import ReportWriter
from onceward.config.center.rollouts import Rollout
from onceward.errors import OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.service import Outage

logger = logging.getLogger("onceward")

# How soon an ACK is stored, and how soon a publish on another replica is seen.
_TICK = 0.2
_IDLE = 120.0
# Cut off from the store for this long, a replica lets its nodes go, to find one that is not.
_MAX_CUTOFF = 15.0
# Longer than an agent's longest pause between two tries.
_TIME_TO_RETURN = 12.0
_LAST_SAVE = 1.5


async def repeat(what: str, pause: float, work: Callable[[], Awaitable[None]]) -> None:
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
    def __init__(self, database: Database) -> None:
        self.database = database
        self.report_writer = ReportWriter(database)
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
    def is_newly_back(self) -> bool:
        return time.monotonic() < self._back_at + _TIME_TO_RETURN

    def require_service(self) -> None:
        if not self.is_serving:
            raise StoreUnavailable("the center is stopping, or cannot use its store")

    async def feed(self, name: str) -> Feed:
        self.require_service()
        if not (feed := self.feeds.get(name)):
            feed = self.feeds[name] = Feed(name, self.database, self.refresh)
        feed.used_at = time.monotonic()
        if not feed.is_read:
            await self.refresh()
        if not feed.is_read:
            raise StoreUnavailable(f"the stored row of {name} is damaged")
        return feed

    async def refresh(self) -> None:
        """Wait for a reading that begins after this call. Those who wait meanwhile share it."""
        self._next_reading = self._next_reading or background.in_task(self._read())
        await asyncio.shield(self._next_reading)

    async def run(self) -> None:
        await asyncio.gather(
            self._depend_on("Reading configs", self._follow),
            self._depend_on("Saving ACKs", self.report_writer.save),
        )

    def stop(self) -> None:
        self.is_stopping = True
        self._hang_up()

    async def save_at_last(self) -> None:
        try:
            await asyncio.wait_for(self.report_writer.save(), _LAST_SAVE)
        except (TimeoutError, OncewardError):
            logger.warning("The last ACKs were not stored: their nodes will send them again")

    async def _depend_on(self, what: str, work: Callable[[], Awaitable[None]]) -> None:
        async def watched() -> None:
            began = time.monotonic()
            try:
                await work()
            except OncewardError:
                self._failing_since.setdefault(what, began)
                if not self.is_serving:
                    self._hang_up()
                raise
            if not self.is_serving:
                self._back_at = time.monotonic()
            self._failing_since.pop(what, None)

        await repeat(what, _TICK, watched)

    async def _follow(self) -> None:
        began = time.monotonic()
        for name, feed in list(self.feeds.items()):
            if feed.listeners:
                feed.used_at = began
            elif began > feed.used_at + _IDLE:
                del self.feeds[name]
        await self.refresh()

    async def _read(self) -> None:
        async with self._reading:
            self._next_reading = None
            feeds = dict(self.feeds)
            seen = {name: feed.rollout.stamp for name, feed in feeds.items()}
            clock, changed = await self.database.read(_news, seen)
            self.report_writer.set_clock(*clock)
            for name, feed in feeds.items():
                if isinstance(news := changed.get(name), OncewardError):
                    feed.outage.note(news)
                    continue
                feed.is_read = True
                if news:
                    feed.take(news)

    def _hang_up(self) -> None:
        for feed in self.feeds.values():
            for listener in list(feed.listeners):
                listener.hang_up()


def _news(
    db: Connection, seen: dict[str, str]
) -> tuple[tuple[float, float, float], dict[str, Rollout | OncewardError]]:
    asked_at = time.monotonic()
    clock, stamps = (now(db), asked_at, time.monotonic()), rollouts.stamps(db)
    changed: dict[str, Rollout | OncewardError] = {}
    for name in (name for name in seen if stamps.get(name, "") != seen[name]):
        try:
            changed[name] = rollouts.read(db, name)
        except StoreUnavailable as damage:  # which must not stop the other configs
            changed[name] = damage
    return clock, changed
