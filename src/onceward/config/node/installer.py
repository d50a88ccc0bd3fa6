"""Applies a version: check it, switch to it, reload, and roll back if any of that fails."""

import asyncio
import contextlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from onceward.config.bundle import NO_CONFIG, Config
from onceward.config.node.folder import AgentFolder
from onceward.config.node.hooks import Hooks, Rejection
from onceward.config.node.state import StoredRejection
from onceward.config.wire import Health
from onceward.errors import ConfigurationError
from onceward.runtime import background
from onceward.runtime.backoff import Schedule

logger = logging.getLogger("onceward")

T = TypeVar("T")

# After a reload has failed for both the new and the old version, the next try waits this long.
_RELOAD_RETRY_PAUSE = 30.0

_BACKOFF = Schedule(attempts=None, backoff="exponential", delay=2, max_delay=300)
_MAX_REPAIRS_IN_A_ROW = 3
# How long an update waits for a cancelled health hook to end.
_HEALTH_STOP_TIMEOUT = 0.1


class _HealthChecks:
    """Runs the health hook at each heartbeat, except while a version is installed or reloaded."""

    def __init__(self, name: str, hooks: Hooks) -> None:
        self._name, self._hooks = name, hooks
        self.result: Health = ""
        self.schedule: tuple[float, Callable[[], None]] | None = None
        """The heartbeat, and what to call when the result changes. It is None while stopped."""
        self.task: asyncio.Task[None] | None = None

    def resume(self, config: Config) -> None:
        if self._hooks.has_health and self.schedule and config.version and not self.task:
            self.task = asyncio.create_task(self._repeat(config, *self.schedule))

    async def pause(self) -> None:
        if task := self.task:
            self.task = None
            task.cancel()
            await asyncio.wait([task], timeout=_HEALTH_STOP_TIMEOUT)

    async def _repeat(self, config: Config, interval: float, notify: Callable[[], None]) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(began + interval - time.monotonic())
            began, failure = time.monotonic(), None
            try:
                await self._hooks.health(config)
            except Rejection as rejection:
                failure = "\n".join([str(rejection), *getattr(rejection, "__notes__", ())])
            if self.task is not asyncio.current_task():  # the hook ignored its cancellation
                return
            if (result := "failing" if failure else "passing") != self.result:
                self.result = "failing" if failure else "passing"
                level, why = (logging.WARNING, f": {failure}") if failure else (logging.INFO, "")
                logger.log(
                    level, "Version %d of %s is %s%s", config.version, self._name, result, why
                )
                notify()


class Installer(ABC):
    """Applies one version at a time, and keeps the state that the node reports."""

    def __init__(
        self, name: str, hooks: Hooks, on_applied: Callable[[Config], None] = lambda _: None
    ) -> None:
        self._name, self._hooks, self._on_applied = name, hooks, on_applied
        self.applied = NO_CONFIG
        self.rejected = self.reason = self.trouble = ""
        self._lock, self._health = asyncio.Lock(), _HealthChecks(name, hooks)

    @property
    def health(self) -> Health:
        return self._health.result

    def all_trouble(self) -> str:
        """Return why the node does not run the version that it holds, if that is so."""
        return self.trouble or self._hooks.trouble(self.applied)

    def note_purge(self, version: int) -> None:  # noqa: B027
        """Keep no old copy of this version or a lower one."""

    async def open(self) -> None:  # noqa: B027
        """Load what an earlier run of the agent left behind."""

    async def maintain(self, interval: float, notify: Callable[[], None]) -> None:
        """Keep checking the version in use, and call `notify` when the report has changed."""
        self._health.schedule = interval, notify
        if not self._lock.locked():
            self._health.resume(self.applied)
        try:
            await self._keep_repairing(interval, notify)
        finally:
            self._health.schedule = None
            await self._health.pause()

    def close(self) -> None:
        """Release what this agent holds, so that another agent can start."""
        self._hooks.close()

    async def install(self, config: Config, offer: str) -> None:
        async with self._lock:
            try:
                if self._health.task:
                    await self._health.pause()
                await self._activate(config)
            except asyncio.CancelledError:
                logger.warning("Stopping in the midst of version %d: going back", config.version)
                await self._roll_back()
                raise
            except Exception as error:
                is_rejection = isinstance(error, Rejection)
                reason = str(error) if is_rejection else f"the agent met a {type(error).__name__}"
                await self._roll_back()
                await self._note_rejection(offer, reason, error)
                self.reject(config.version, offer, reason)
            else:
                self.rejected = self.reason = ""
                self._set_applied(config)
                logger.info("Applied version %d of %s", config.version, self._name)
            self._health.resume(self.applied)

    def reject(self, version: int, offer: str, reason: str) -> None:
        self.rejected, self.reason = offer, reason
        logger.warning("Rejected version %d of %s: %s", version, self._name, reason)

    def _set_applied(self, config: Config) -> None:
        self.applied, self._health.result = config, "waiting" if self._hooks.has_health else ""
        self._on_applied(config)

    @abstractmethod
    async def _keep_repairing(self, interval: float, notify: Callable[[], None]) -> None: ...

    @abstractmethod
    async def _activate(self, config: Config) -> None: ...

    @abstractmethod
    async def _roll_back(self) -> None:
        """Restore the last version, and set `trouble` if that fails too."""

    async def _note_rejection(self, offer: str, reason: str, cause: Exception) -> None:  # noqa: B027
        """Decide how long this rejection lasts before the version is tried again."""

    def _note_trouble(self, trouble: str) -> None:
        self.trouble = trouble
        logger.warning("%s: %s", self._name, trouble)


class MemoryInstaller(Installer):
    """Keeps the files in memory only."""

    _owes_reload = False

    async def _keep_repairing(self, interval: float, notify: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_RELOAD_RETRY_PAUSE)
            if self.trouble:
                async with self._lock:
                    await self._health.pause()
                    await self._roll_back()
                    self._health.resume(self.applied)
                notify()

    async def _activate(self, config: Config) -> None:
        await self._hooks.check(config, None)
        self._owes_reload = True
        await self._hooks.reload(config)
        self._owes_reload, self.trouble = False, ""

    async def _roll_back(self) -> None:
        try:
            if self._owes_reload:
                await self._hooks.reload(self.applied)
        except Rejection as rejection:
            self._note_trouble(f"on going back, {rejection}")
        else:
            self._owes_reload, self.trouble = False, ""


class _DiskError(Rejection):
    """Writing the files failed. The version is not at fault, so it is tried again later."""


class FolderInstaller(Installer):
    """Installs versions in a folder, and repairs the folder when its files are changed."""

    def __init__(
        self,
        name: str,
        hooks: Hooks,
        folder: AgentFolder,
        on_applied: Callable[[Config], None] = lambda _: None,
    ) -> None:
        super().__init__(name, hooks, on_applied)
        self._folder = folder
        self._repairs_in_a_row, self._repair_at = 0, 0.0
        self._disk_errors, self._rejection_expires_at = 0, math.inf

    async def open(self) -> None:
        folder, hooks = self._folder, self._hooks
        if (stored := folder.state.rejection) and stored.hooks == hooks.identity:
            self.rejected, self.reason = stored.offer, stored.reason
        if not hooks.checks_on_disk:
            await _on_disk(folder.remove_staged)
        if not folder.held.version:
            return
        # This comes before the first report, which must not acknowledge files that are missing.
        try:
            await _on_disk(folder.show, folder.held)
        except Rejection as rejection:
            self.trouble = str(rejection)
        if hooks.run_at_start:
            try:
                await hooks.check(folder.held, None)
                await hooks.reload(folder.held)
            except Rejection as rejection:
                logger.warning("The saved copy of %s is not used: %s", self._name, rejection)
                return
            if not self.trouble:
                await self._settle()
        elif folder.owes_reload:
            self.trouble = self.trouble or "its files were restored, and the reload is running"
        self._set_applied(folder.held)

    def note_purge(self, version: int) -> None:
        self._folder.purged = max(self._folder.purged, version)

    async def _keep_repairing(self, interval: float, notify: Callable[[], None]) -> None:
        while True:
            before = self.trouble, self.rejected
            await self.repair()
            if (self.trouble, self.rejected) != before:
                notify()
            await asyncio.sleep(interval)

    async def repair(self) -> None:
        """Restore files that differ on disk, and finish what a crash interrupted."""
        async with self._lock:
            if time.monotonic() >= self._rejection_expires_at:  # so that the center sends it again
                self.rejected, self.reason, self._rejection_expires_at = "", "", math.inf
            if time.monotonic() >= self._repair_at:
                await self._repair_files()
                self._health.resume(self.applied)
            if self._folder.owes_purge:
                with contextlib.suppress(Rejection):  # the next heartbeat tries again
                    await _on_disk(self._folder.purge)

    def close(self) -> None:
        super().close()
        self._folder.close()

    async def _repair_files(self) -> None:
        is_intact = not self.trouble and await _on_disk(self._folder.is_intact)
        was_needed = not is_intact and await self._restore()
        self._repairs_in_a_row = self._repairs_in_a_row + 1 if was_needed else 0
        if self._repairs_in_a_row >= _MAX_REPAIRS_IN_A_ROW and not self.trouble:
            self._note_trouble("something keeps changing its files")
        if self.trouble:
            self._repair_at = time.monotonic() + _BACKOFF.pause_after(self._repairs_in_a_row)

    async def _activate(self, config: Config) -> None:
        folder, self._rejection_expires_at = self._folder, math.inf
        staged = await _on_disk(folder.stage, config) if self._hooks.checks_on_disk else None
        await self._hooks.check(config, staged)
        await _on_disk(folder.show, config)
        await self._hooks.reload(config)
        await _on_disk(folder.commit, config)
        self.trouble, self._repairs_in_a_row, self._repair_at, self._disk_errors = "", 0, 0.0, 0
        await self._settle()

    async def _roll_back(self) -> None:
        if await self._restore() and self.trouble:
            self._repair_at = time.monotonic() + _RELOAD_RETRY_PAUSE

    async def _restore(self) -> bool:
        """Put the folder and its program on the last version. Return whether that was needed."""
        folder = self._folder
        try:
            await _on_disk(folder.show, folder.held)
        except Rejection as rejection:
            self._note_trouble(f"it cannot restore its last version: {rejection}")
            return True
        if not folder.owes_reload:
            self.trouble = ""
            await self._settle()
            return False
        logger.warning("Restored the last version of %s", self._name)
        await self._health.pause()
        try:
            if not folder.was_empty:
                await self._hooks.reload(self.applied)
        except Rejection as rejection:
            self._note_trouble(f"with its last version restored, {rejection}")
            await self._settle(still_owes_reload=True)
        else:
            self.trouble = ""
            await self._settle()
        return True

    async def _settle(self, *, still_owes_reload: bool = False) -> None:
        # The reload stays owed, so the next repair tries again.
        with contextlib.suppress(Rejection):
            await _on_disk(self._folder.settle, still_owes_reload)

    async def _note_rejection(self, offer: str, reason: str, cause: Exception) -> None:
        if isinstance(cause, _DiskError):
            self._disk_errors += 1
            self._rejection_expires_at = time.monotonic() + _BACKOFF.pause_after(self._disk_errors)
        elif identity := self._hooks.identity:
            with contextlib.suppress(Rejection):  # a restart then tries the version once more
                await _on_disk(
                    self._folder.state.write_rejection, StoredRejection(offer, reason, identity)
                )


async def _on_disk(work: Callable[..., T], *args: Any) -> T:
    """Run file operations in a thread. A cancellation waits, so that no two steps overlap."""
    try:
        return await background.to_the_end(background.in_thread(lambda: work(*args)))
    except OSError as error:
        logger.warning("Writing files failed: %s", error)
        raise _DiskError(f"the files could not be written: {error.strerror}") from None
    except ConfigurationError as error:
        raise _DiskError(str(error)) from None
    except UnicodeError:
        raise Rejection("the agent's locale cannot name a path: run it under UTF-8") from None
