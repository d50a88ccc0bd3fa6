"""Putting a version to use: check it, switch to it, reload, and go back if that fails."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from onceward.config.bundle import Config
from onceward.config.node.hooks import Hooks, Rejection

logger = logging.getLogger("onceward")

NOTHING = Config(0, "", {})
# A reload that has just failed twice, for the new version and for the old, is given a rest.
REST = 30.0


class Installer(ABC):
    def __init__(
        self, name: str, hooks: Hooks, on_applied: Callable[[Config], None] = lambda _: None
    ) -> None:
        self._name, self._hooks, self._on_applied = name, hooks, on_applied
        self.applied = NOTHING
        self.rejected = self.reason = self.trouble = ""
        self._turn = asyncio.Lock()

    async def open(self) -> None:  # noqa: B027
        """Take up what an earlier run left."""

    @abstractmethod
    async def keep(self, interval: float, on_news: Callable[[], None]) -> None:
        """Look after the version in use, and say when there is something to report."""

    def close(self) -> None:  # noqa: B027
        """Let another agent have what this one holds."""

    async def install(self, config: Config, offer: str) -> None:
        async with self._turn:
            try:
                await self._put_to_use(config)
            except asyncio.CancelledError:
                logger.warning("Stopping in the midst of version %d: going back", config.version)
                await self._go_back()
                raise
            except Exception as error:
                is_ours = isinstance(error, Rejection)
                reason = str(error) if is_ours else f"the agent met a {type(error).__name__}"
                await self._go_back()
                await self._note_rejection(offer, reason, error)
                self.reject(config.version, offer, reason)
            else:
                self.rejected = self.reason = ""
                self._hold(config)
                logger.info("Applied version %d of %s", config.version, self._name)

    def reject(self, version: int, offer: str, reason: str) -> None:
        self.rejected, self.reason = offer, reason
        logger.warning("Rejected version %d of %s: %s", version, self._name, reason)

    def _hold(self, config: Config) -> None:
        self.applied = config
        self._on_applied(config)

    @abstractmethod
    async def _put_to_use(self, config: Config) -> None: ...

    @abstractmethod
    async def _go_back(self) -> None:
        """If that fails too, it is `trouble`."""

    async def _note_rejection(self, offer: str, reason: str, cause: Exception) -> None:  # noqa: B027
        """Decide how long it stands."""

    def _note_trouble(self, trouble: str) -> None:
        self.trouble = trouble
        logger.warning("%s: %s", self._name, trouble)


class MemoryInstaller(Installer):
    _owes_reload = False

    async def keep(self, interval: float, on_news: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(REST)
            if self.trouble:
                async with self._turn:
                    await self._go_back()
                on_news()

    async def _put_to_use(self, config: Config) -> None:
        await self._hooks.check(config, None)
        self._owes_reload = True
        await self._hooks.reload(config)
        self._owes_reload, self.trouble = False, ""

    async def _go_back(self) -> None:
        try:
            if self._owes_reload:
                await self._hooks.reload(self.applied)
        except Rejection as rejection:
            self._note_trouble(f"on going back, {rejection}")
        else:
            self._owes_reload, self.trouble = False, ""
