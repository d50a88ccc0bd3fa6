"""Putting a version to use in a folder, and keeping the folder so."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from onceward.config.bundle import Config
from onceward.config.node.folder import Folder
from onceward.config.node.hooks import Hooks, Rejection
from onceward.config.node.installer import REST, Installer
from onceward.config.node.state import Refusal
from onceward.errors import ConfigurationError
from onceward.runtime import background
from onceward.runtime.backoff import Schedule

logger = logging.getLogger("onceward")

T = TypeVar("T")

_PAUSES = Schedule(attempts=None, backoff="exponential", delay=2, max_delay=300)
_TOO_MANY_RESTORES = 3


class _DiskFault(Rejection):
    """It says nothing of the version, and may pass."""


class FolderInstaller(Installer):
    def __init__(
        self,
        name: str,
        hooks: Hooks,
        folder: Folder,
        on_applied: Callable[[Config], None] = lambda _: None,
    ) -> None:
        super().__init__(name, hooks, on_applied)
        self._folder = folder
        self._repairs_in_a_row, self._repair_at = 0, 0.0
        self._disk_faults, self._forgive_at = 0, math.inf

    async def open(self) -> None:
        folder, hooks = self._folder, self._hooks
        if (refusal := folder.state.refusal) and refusal.hooks == hooks.identity:
            self.rejected, self.reason = refusal.offer, refusal.reason
        if not folder.held.version:
            return
        # Before the first report, which must not speak for files that are not there.
        try:
            await _on_disk(folder.show, folder.held)
        except Rejection as rejection:
            self.trouble = str(rejection)
        if hooks.need_the_saved_copy:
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
        self._hold(folder.held)

    async def keep(self, interval: float, on_news: Callable[[], None]) -> None:
        while True:
            before = self.trouble, self.rejected
            await self.repair()
            if (self.trouble, self.rejected) != before:
                on_news()
            await asyncio.sleep(interval)

    async def repair(self) -> None:
        """Restore what differs on disk, and finish what a crash cut short."""
        async with self._turn:
            if time.monotonic() >= self._forgive_at:  # so that the center sends it again
                self.rejected, self.reason, self._forgive_at = "", "", math.inf
            if time.monotonic() < self._repair_at:
                return
            was_needed = await self._restore()
            self._repairs_in_a_row = self._repairs_in_a_row + 1 if was_needed else 0
            if self._repairs_in_a_row >= _TOO_MANY_RESTORES and not self.trouble:
                self._note_trouble("something keeps changing its files")
            if self.trouble:
                self._repair_at = time.monotonic() + _PAUSES.pause_after(self._repairs_in_a_row)

    def close(self) -> None:
        self._folder.state.close()

    async def _put_to_use(self, config: Config) -> None:
        folder, self._forgive_at = self._folder, math.inf
        await self._hooks.check(config, await _on_disk(folder.stage, config))
        await _on_disk(folder.show, config)
        await self._hooks.reload(config)
        await _on_disk(folder.commit, config)
        self.trouble, self._repairs_in_a_row, self._repair_at, self._disk_faults = "", 0, 0.0, 0
        await self._settle()

    async def _go_back(self) -> None:
        if not await self._restore():
            await self._settle()  # which deletes what was staged
        elif self.trouble:
            self._repair_at = time.monotonic() + REST

    async def _restore(self) -> bool:
        """Have the folder and its program on the last version. Tell whether they were not."""
        folder = self._folder
        try:
            await _on_disk(folder.show, folder.held)
        except Rejection as rejection:
            self._note_trouble(f"it cannot restore its last version: {rejection}")
            return True
        if not folder.owes_reload:
            self.trouble = ""
            return False
        logger.warning("Restored the last version of %s", self._name)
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
        with contextlib.suppress(Rejection):  # the reload stays owed, so a repair settles it
            await _on_disk(self._folder.settle, still_owes_reload)

    async def _note_rejection(self, offer: str, reason: str, cause: Exception) -> None:
        if isinstance(cause, _DiskFault):
            self._disk_faults += 1
            self._forgive_at = time.monotonic() + _PAUSES.pause_after(self._disk_faults)
        elif identity := self._hooks.identity:
            with contextlib.suppress(Rejection):  # a restart then tries the version once more
                await _on_disk(self._folder.state.write_refusal, Refusal(offer, reason, identity))


async def _on_disk(work: Callable[..., T], *args: Any) -> T:
    """Not cancelled halfway, or the next step would run beside it."""
    try:
        return await background.to_the_end(background.in_thread(lambda: work(*args)))
    except OSError as error:
        logger.warning("Writing files failed: %s", error)
        raise _DiskFault(f"the files could not be written: {error.strerror}") from None
    except ConfigurationError as error:
        raise _DiskFault(str(error)) from None
    except UnicodeError:
        raise Rejection("the agent's locale cannot name a path: run it under UTF-8") from None
