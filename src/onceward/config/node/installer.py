"""Putting a version to use: stage, check, switch, reload, and back again if that fails."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from onceward.config.bundle import Config
from onceward.config.node.folder import NOTHING, Folder
from onceward.config.node.hooks import Hooks, Rejection
from onceward.errors import ConfigurationError
from onceward.retry.schedule import Schedule
from onceward.storage import jobs

logger = logging.getLogger("onceward")

T = TypeVar("T")

_REPAIRS = Schedule(attempts=None, backoff="exponential", delay=2, max_delay=300)


class Installer:
    """Without a folder, the files are in memory only."""

    def __init__(
        self,
        name: str,
        hooks: Hooks,
        folder: Folder | None,
        on_applied: Callable[[Config], None] = lambda _: None,
    ) -> None:
        self._name, self._hooks, self._folder, self._on_applied = name, hooks, folder, on_applied
        self.applied = NOTHING
        self.rejected = self.reason = self.trouble = ""
        self._on_disk = NOTHING
        self._failed_repairs, self._repair_at = 0, 0.0
        self._turn = asyncio.Lock()

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    async def open(self) -> None:
        if not (folder := self._folder):
            return
        self._on_disk, journal = await jobs.off_loop(folder.read), folder.state.journal
        if journal.hooks == self._hooks.identity:
            self.rejected, self.reason = journal.rejected, journal.reason
        if not self._on_disk.version:
            return
        try:
            if self._hooks.need_the_saved_copy:
                await _write(folder.show, self._on_disk)
                await self._hooks.check(self._on_disk, None)
                await self._hooks.reload(self._on_disk)
                await _write(folder.settle, self._on_disk)
        except Rejection as rejection:
            logger.warning("The saved copy of %s is not used: %s", self._name, rejection)
        else:
            self._hold(self._on_disk)

    def close(self) -> None:
        if self._folder:
            self._folder.state.close()

    async def repair(self) -> None:
        """Restore what differs on disk, and finish what a crash cut short."""
        async with self._turn:
            if self._folder and time.monotonic() >= self._repair_at:
                await self._repair(self._folder)

    async def install(self, config: Config, offer: str) -> None:
        async with self._turn:
            try:
                if self._folder:
                    await self._install_files(self._folder, config, offer)
                else:
                    await self._install_in_memory(config)
            except Rejection as rejection:
                self.reject(config.version, offer, str(rejection))
            else:
                self.rejected = self.reason = self.trouble = ""
                self._failed_repairs, self._repair_at = 0, 0.0
                self._hold(config)
                logger.info("Applied version %d of %s", config.version, self._name)

    def reject(self, version: int, offer: str, reason: str) -> None:
        self.rejected, self.reason = offer, reason
        logger.warning("Rejected version %d of %s: %s", version, self._name, reason)

    def _hold(self, config: Config) -> None:
        self.applied = config
        self._on_applied(config)

    async def _install_in_memory(self, config: Config) -> None:
        await self._hooks.check(config, None)
        try:
            await self._hooks.reload(config)
        except Rejection as rejection:
            raise await self._reload_the_last(rejection) from None

    async def _install_files(self, folder: Folder, config: Config, offer: str) -> None:
        if not self.trouble:  # what was edited by hand is saved before its version is deleted
            await self._repair(folder)
        staged = await _write(folder.stage, config)
        try:
            await self._by_hook(folder, offer, self._hooks.check(config, staged))
            await _write(folder.show, config)
            await self._by_hook(folder, offer, self._hooks.reload(config))
            await _write(folder.state.write_applied, config)
        except Rejection as rejection:
            raise await self._go_back(folder, rejection) from None
        except asyncio.CancelledError:  # the next start owes the reload
            await self._try(_write(folder.show, self._on_disk))
            raise
        self._on_disk, folder.state.journal.rejected = config, ""
        await self._try(_write(folder.settle, config))

    async def _by_hook(self, folder: Folder, offer: str, hook: Awaitable[None]) -> None:
        """What a hook rejects stays rejected after a restart. A full disk may pass by then."""
        try:
            await hook
        except Rejection as rejection:
            journal = folder.state.journal
            journal.rejected, journal.reason = offer, str(rejection)
            journal.hooks = self._hooks.identity or ""
            await self._try(_write(folder.state.write_journal))
            raise

    async def _go_back(self, folder: Folder, rejection: Rejection) -> Rejection:
        journal = folder.state.journal
        if journal.owes_reload:
            if not await self._try(_write(folder.show, self._on_disk)):
                return rejection
            if self._on_disk.files or journal.displaced:
                rejection = await self._reload_the_last(rejection)
        await self._try(_write(folder.settle, self._on_disk))
        return rejection

    async def _reload_the_last(self, rejection: Rejection) -> Rejection:
        try:
            await self._hooks.reload(self._last)
        except Rejection as again:
            return Rejection(f"{rejection}; on going back, {again}")
        return rejection

    @property
    def _last(self) -> Config:
        is_unused = self._hooks.need_the_saved_copy and not self.applied.version
        return self._on_disk if self._folder and not is_unused else self.applied

    async def _repair(self, folder: Folder) -> None:
        async def restore() -> None:
            await _write(folder.show, self._on_disk)
            if (journal := folder.state.journal).owes_reload:
                logger.warning("Restored version %d of %s", self._on_disk.version, self._name)
                if self._on_disk.files or journal.displaced:
                    await self._hooks.reload(self._last)
                await _write(folder.settle, self._on_disk)

        if await self._try(restore()):
            self.trouble, self._failed_repairs = "", 0

    async def _try(self, work: Awaitable[object]) -> bool:
        """What fails here is tried again by the next repair, and shows in the status till then."""
        try:
            await work
        except Rejection as error:
            self.trouble = f"restoring its files failed: {error}"
            self._failed_repairs += 1
            self._repair_at = time.monotonic() + _REPAIRS.pause_after(self._failed_repairs)
            logger.warning("%s: %s", self._name, self.trouble)
            return False
        return True


async def _write(work: Callable[..., T], *args: Any) -> T:
    """Not cancelled halfway, or the next step would run beside it."""
    try:
        return await jobs.to_the_end(jobs.in_thread(lambda: work(*args)))
    except OSError as error:
        logger.warning("Writing files failed: %s", error)
        raise Rejection(f"the files could not be written: {error.strerror}") from None
    except ConfigurationError as error:
        raise Rejection(str(error)) from None
