"""One config as this replica serves it: who is behind, and who to wake when it changes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from onceward.config.center.database import Database
from onceward.config.center.rollouts import Rollout
from onceward.config.center.update_cache import Archive, Parcel, UpdateCache
from onceward.config.wire import Report
from onceward.errors import OncewardError
from onceward.runtime import background
from onceward.runtime.service import Outage

_WOKEN_AT_ONCE = 250


class Listener(Protocol):
    def look(self) -> None:
        """The rollout has changed."""

    def hang_up(self) -> None: ...


class Feed:
    def __init__(
        self, name: str, database: Database, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self.name, self._refresh = name, refresh
        self.is_read = False
        self.used_at = time.monotonic()
        self.listeners: set[Listener] = set()
        self.outage = Outage(f"Pushing {name}")
        self.rollout, self._archive = Rollout(name), Archive(name, database)
        self._update_cache = UpdateCache(self.rollout, self._archive)

    def take(self, rollout: Rollout) -> None:
        usual, self.rollout = self.rollout.due(None), rollout
        self._update_cache = UpdateCache(rollout, self._archive)
        if self.listeners:
            background.in_task(self._announce(Report(usual.version, usual.hash)))

    def is_behind(self, node: str | None, report: Report) -> bool:
        due = self.rollout.due(node)
        # Only a plain GET has a version with no hash.
        holds = report.version == due.version and report.hash in (due.hash, "")
        return not (holds or report.applying or report.rejected == due.id)

    def at_hand(self, node: str | None, report: Report) -> Parcel | None:
        return self._update_cache.at_hand(node, report)

    async def parcel_for(self, node: str | None, report: Report) -> Parcel | None:
        is_fresh = False
        while self.is_behind(node, report):
            update_cache = self._update_cache
            if report.version >= update_cache.rollout.due(node).version and not is_fresh:
                # It may come from a replica that knows more, and must not be sent backwards.
                await self._refresh()
                is_fresh = True
                continue
            parcel = await update_cache.parcel_for(node, report)
            if update_cache is self._update_cache:
                self.outage.end()
                return parcel
        return None

    async def _announce(self, usual: Report) -> None:
        """With the update that most nodes need at hand, none of them has to wait for it."""
        if usual.version < self.rollout.stable_version:
            with contextlib.suppress(OncewardError):  # each node's own try reports that
                await self.parcel_for(None, usual)
        for count, listener in enumerate(list(self.listeners), 1):
            if listener in self.listeners:
                listener.look()
            if count % _WOKEN_AT_ONCE == 0:
                await asyncio.sleep(0)
