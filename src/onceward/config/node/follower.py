"""A node's life: hold a line to the center, take one update at a time, and say how it went."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future

from onceward.config import wire
from onceward.config.node import pull, push
from onceward.config.node.installer import Installer
from onceward.config.node.line import Route
from onceward.config.wire import Fetch, Report, Update
from onceward.errors import InvalidConfig, OncewardError
from onceward.runtime.backoff import Schedule
from onceward.runtime.service import Outage

logger = logging.getLogger("onceward")

# Early in an outage, a try and its pause take under 5 s. Later, the center may be drowning in
# handshakes, or the line may be slow, so both grow.
_EARLY = 15.0
_EARLY_TRIES = 3.0, Schedule(attempts=None, delay=0.5, max_delay=1.5)
_LATE_TRIES = 20.0, Schedule(attempts=None, delay=0.5, max_delay=10)
_TIME_TO_FINISH, _TIME_TO_GO_BACK = 1.5, 2.5


class Follower:
    def __init__(self, route: Route, installer: Installer) -> None:
        self._route, self._installer = route, installer
        self._stop: Future[None] = Future()
        self._work: asyncio.Task[None] | None = None
        self._applying, self._wants_all = "", False
        self._words = 0
        self._outage = Outage(f"The agent of {route.name}")
        self._failures, self._failing_since = 0, 0.0
        self._last_failure: str | None = "the center has not answered"
        self.on_news: Callable[[], None] = lambda: None

    def stop(self) -> None:
        """From any thread."""
        with contextlib.suppress(Exception):  # it was stopped before
            self._stop.set_result(None)

    def why_empty(self) -> str:
        if self._installer.reason:
            return f"it rejected the one it got, as {self._installer.reason}"
        return self._last_failure or "the center has none for it"

    async def run(self) -> None:
        stopped = asyncio.shield(asyncio.wrap_future(self._stop))
        living = asyncio.create_task(self._live())
        try:
            await asyncio.wait([stopped, living], return_when=asyncio.FIRST_COMPLETED)
            if self._work:
                await asyncio.wait([self._work], timeout=_TIME_TO_FINISH)
        finally:
            self.stop()
            left = set(filter(None, (living, self._work)))
            # The second cancellation ends the going back that the first one starts.
            while left:
                for task in left:
                    task.cancel()
                _, left = await asyncio.wait(left, timeout=_TIME_TO_GO_BACK)
            self._installer.close()
        if not living.cancelled() and (fault := living.exception()):
            self._last_failure = f"it has ended with a {type(fault).__name__}"
            logger.error("The agent of %s has ended", self._route.name, exc_info=fault)
            raise fault

    def report(self) -> Report:
        installer = self._installer
        return Report(
            version=installer.applied.version,
            hash=installer.applied.hash,
            rejected=installer.rejected,
            reason=installer.reason[:1000],
            trouble=installer.trouble[:1000],
            applying=self._applying,
            full=self._wants_all,
        )

    def hear(self, offered: Update | Fetch | None) -> None:
        if self._last_failure:
            self._failures, self._last_failure = 0, None
            self._outage.end()
        self._words += 1
        if offered:
            self._take(offered)
        elif self._words == 2 and self.report() == Report():
            logger.info("The center has no version of %s for this node yet", self._route.name)

    def _take(self, offered: Update | Fetch) -> None:
        """While it is busy, it drops an update: its next report brings it the newest."""
        if not (self._work or self._stop.done()):
            self._applying, self._work = offered.offer, asyncio.create_task(self._apply(offered))
        self.on_news()  # so that the center knows what it was at, should that be its last word

    async def _live(self) -> None:
        await self._installer.open()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._installer.keep(self._route.heartbeat, lambda: self.on_news()))
            await self._keep_connected()

    async def _keep_connected(self) -> None:
        route, (patience, pauses) = self._route, _EARLY_TRIES
        while True:
            try:
                await (pull if route.mode == "pull" else push).hold(route, self, patience)
            except Exception as error:  # no answer, and no fault of a proxy, is a reason to give up
                cause = (
                    error if isinstance(error, OncewardError) else route.access.unreachable(error)
                )
                self._last_failure = str(cause)
                self._outage.note(cause)
            if not self._failures:
                self._failing_since = time.monotonic()
            self._failures += 1
            is_early = time.monotonic() < self._failing_since + _EARLY
            patience, pauses = _EARLY_TRIES if is_early else _LATE_TRIES
            await asyncio.sleep(pauses.pause_after(self._failures))

    async def _apply(self, offered: Update | Fetch) -> None:
        try:
            update = offered if isinstance(offered, Update) else await pull.fetch(self._route, self)
            if update:
                self._applying = update.offer
                await self._install(update)
        except Exception as error:  # the center sends it again
            logger.warning(
                "Fetching %s failed: %s", self._route.name, self._route.access.describe(error)
            )
        finally:
            self._applying, self._work = "", None
            self.on_news()

    async def _install(self, update: Update) -> None:
        installer, held = self._installer, self._installer.applied
        is_held = (update.version, update.hash) == (held.version, held.hash)
        # It crossed with our last report, which will bring the right one.
        if is_held or update.offer == installer.rejected or update.base not in ("", held.hash):
            return
        try:
            config = wire.result_of(update, held.files)
        except InvalidConfig as error:
            if update.base:
                logger.warning("Asking for all of %s, as %s", self._route.name, error)
                self._wants_all = True
            else:
                installer.reject(update.version, update.offer, str(error))
            return
        await installer.install(config, update.offer)
        self._wants_all = False
