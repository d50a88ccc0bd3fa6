"""The agent's main loop: stay connected, apply one update at a time, and report the result."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future

from onceward.config import wire
from onceward.config.node.connection import ConnectionSettings, fetch_update, run_pull, run_push
from onceward.config.node.installer import Installer
from onceward.config.wire import Fetch, Report, Update
from onceward.errors import AccessDenied, InvalidConfig, OncewardError
from onceward.runtime.backoff import Schedule
from onceward.runtime.service import Outage

logger = logging.getLogger("onceward")

# Each pair is a connect time-out and a backoff. Early in an outage, they add up to under 5 s. Later
# both grow, because the center may be overloaded with handshakes or the network slow.
_EARLY_OUTAGE_SECONDS = 15.0
_EARLY_TRIES = 3.0, Schedule(attempts=None, delay=0.5, max_delay=1.5)
_LATE_TRIES = 20.0, Schedule(attempts=None, delay=0.5, max_delay=10)
_FINISH_TIMEOUT, _ROLLBACK_TIMEOUT = 1.5, 2.5


class Follower:
    def __init__(self, settings: ConnectionSettings, installer: Installer) -> None:
        self._settings, self._installer = settings, installer
        self._stop: Future[None] = Future()
        self._is_stopping = False
        self._work: asyncio.Task[None] | None = None
        self._applying, self._needs_full_update = "", False
        self._messages_received = 0
        self._outage = Outage(f"The agent of {settings.name}")
        self._failures, self._failing_since = 0, 0.0
        self._last_failure: str | None = "the center has not answered"
        self.on_report_changed: Callable[[], None] = lambda: None

    def stop(self) -> None:
        """Ask `run` to return. Any thread may call this."""
        self._is_stopping = True
        with contextlib.suppress(Exception):  # it was stopped before
            self._stop.set_result(None)

    def why_empty(self) -> str:
        """Return why the agent has no version yet."""
        if self._installer.reason:
            return f"it rejected the one it got, as {self._installer.reason}"
        return self._last_failure or "the center has none for it"

    async def run(self) -> None:
        stopped = asyncio.shield(asyncio.wrap_future(self._stop))
        serving = asyncio.create_task(self._serve())
        try:
            await asyncio.wait([stopped, serving], return_when=asyncio.FIRST_COMPLETED)
            if self._work:
                await asyncio.wait([self._work], timeout=_FINISH_TIMEOUT)
        finally:
            self.stop()
            left = set(filter(None, (serving, self._work)))
            # The first cancellation starts a rollback, and the second one interrupts it.
            while left:
                for task in left:
                    task.cancel()
                _, left = await asyncio.wait(left, timeout=_ROLLBACK_TIMEOUT)
            self._installer.close()
        if not serving.cancelled() and (error := serving.exception()):
            self._last_failure = f"it has ended with a {type(error).__name__}"
            logger.error("The agent of %s has ended", self._settings.name, exc_info=error)
            raise error

    def report(self) -> Report:
        installer = self._installer
        return Report(
            version=installer.applied.version,
            hash=installer.applied.hash,
            rejected=installer.rejected,
            reason=installer.reason[:1000],
            trouble=installer.all_trouble()[:1000],
            applying=self._applying,
            full=self._needs_full_update,
            layout=installer.applied.layout.id,
            health=installer.health,
        )

    def on_purge(self, version: int) -> None:
        self._installer.note_purge(version)

    def on_message(self, offered: Update | Fetch | None) -> None:
        if self._last_failure:
            self._failures, self._last_failure = 0, None
            self._outage.end()
        self._messages_received += 1
        if offered:
            self._start_applying(offered)
        elif self._messages_received == 2 and self.report() == Report(layout=""):
            logger.info("The center has no version of %s for this node yet", self._settings.name)

    def _start_applying(self, offered: Update | Fetch) -> None:
        """Start to apply an update. A busy node drops it, and gets the newest one afterwards."""
        if not (self._work or self._is_stopping):
            self._applying, self._work = offered.offer, asyncio.create_task(self._apply(offered))
        # Report at once, so that the center knows which update it was if the node then goes silent.
        self.on_report_changed()

    async def _serve(self) -> None:
        await self._installer.open()
        async with asyncio.TaskGroup() as group:
            group.create_task(
                self._installer.maintain(self._settings.heartbeat, lambda: self.on_report_changed())
            )
            await self._keep_connected()

    async def _keep_connected(self) -> None:
        access, (connect_timeout, backoff) = self._settings.access, _EARLY_TRIES
        run = run_pull if self._settings.mode == "pull" else run_push
        while True:
            try:
                await run(self._settings, self, connect_timeout)
            except Exception as error:  # the agent keeps trying, whatever the center or a proxy did
                cause = error if isinstance(error, OncewardError) else access.unreachable(error)
                if isinstance(cause, AccessDenied) and str(cause) != self._last_failure:
                    self._outage.log_next()  # a revocation first shows as a lost connection
                self._last_failure = str(cause)
                self._outage.note(cause)
            if not self._failures:
                self._failing_since = time.monotonic()
            self._failures += 1
            is_early = time.monotonic() < self._failing_since + _EARLY_OUTAGE_SECONDS
            connect_timeout, backoff = _EARLY_TRIES if is_early else _LATE_TRIES
            await asyncio.sleep(backoff.pause_after(self._failures))

    async def _apply(self, offered: Update | Fetch) -> None:
        settings = self._settings
        try:
            update = offered if isinstance(offered, Update) else await fetch_update(settings, self)
            if update:
                self._applying = update.offer
                await self._install(update)
        except Exception as error:  # the center sends it again
            logger.warning("Fetching %s failed: %s", settings.name, settings.access.describe(error))
        finally:
            self._applying, self._work = "", None
            self.on_report_changed()

    async def _install(self, update: Update) -> None:
        installer, held = self._installer, self._installer.applied
        is_held = (update.version, update.hash) == (held.version, held.hash)
        is_held = is_held and update.layout.id == held.layout.id
        # This update was sent before our last report arrived, and the right one will follow.
        if is_held or update.offer == installer.rejected or update.base not in ("", held.hash):
            return
        try:
            config = wire.result_of(update, held.files)
        except InvalidConfig as error:
            if update.base:
                logger.warning("Asking for all of %s, as %s", self._settings.name, error)
                self._needs_full_update = True
            else:
                installer.reject(update.version, update.offer, str(error))
            return
        await installer.install(config, update.offer)
        self._needs_full_update = False
