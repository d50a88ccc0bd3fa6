"""One config on one replica: the rollout that it knows, and the nodes that wait for a change."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from onceward.config import wire
from onceward.config.center import events, history
from onceward.config.center.rollouts import Offer, Rollout
from onceward.config.center.tables import ConfigTables
from onceward.config.center.tokens import Grant
from onceward.config.center.updates import AsyncCache, EncodedUpdate, UpdateCache
from onceward.config.labels import NO_LABELS, Labels
from onceward.config.sockets import frame_of
from onceward.config.wire import Report
from onceward.errors import OncewardError
from onceward.runtime import background
from onceward.runtime.service import Outage

_NOTIFY_BATCH_SIZE = 2000


class Listener(Protocol):
    """A node's open WebSocket or long poll."""

    grant: Grant

    def check_for_update(self) -> None:
        """Send the node an update if one is due, as after a change of the rollout."""

    def disconnect(self) -> None: ...


def is_behind(report: Report, due: Offer) -> bool:
    """Return whether the node that made this report should be sent the version that it is due."""
    # Only a GET that is not a node's report names a version without its hash.
    holds = (
        report.version == due.version
        and report.hash in (due.hash, "")
        and report.layout in (due.layout_id, None)
    )
    return not (holds or report.applying or report.rejected == due.id)


class Feed:
    def __init__(
        self, name: str, tables: ConfigTables, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self.name, self._tables, self._refresh = name, tables, refresh
        self.is_read = False
        self.used_at = time.monotonic()
        self.listeners: set[Listener] = set()
        self.outage = Outage(f"Pushing {name}")
        # Updates are encoded one at a time, which limits how many versions are in memory.
        self._encoding = asyncio.Lock()
        self._use(Rollout(name))

    def set_rollout(self, rollout: Rollout) -> None:
        previous, held = self.rollout, self.rollout.stable
        self._use(rollout)
        if rollout.version == previous.version + 1:  # most nodes hold these, so save a query
            self._known += previous.live
        if self.listeners:
            background.in_task(self._notify_listeners(Report(held.version, held.hash)))

    def _use(self, rollout: Rollout) -> None:
        """Empty the caches too, which may be from before a purge or a restore of the database."""
        self.rollout, self._known = rollout, rollout.live
        self.heartbeat = frame_of(wire.encode(wire.Heartbeat(rollout.purged)))
        self.updates = UpdateCache(self.name, self._tables, self._encoding)
        self._versions = AsyncCache[str](1000)
        self._restores = AsyncCache[None](1000)

    async def update_for(
        self, node: str | None, labels: Labels, report: Report
    ) -> EncodedUpdate | None:
        """Return the update that the node is due, or None if it needs none."""
        is_fresh = False
        while is_behind(report, due := (rollout := self.rollout).due(node, labels)):
            if report.version >= due.version and not is_fresh:
                # The node may come from a replica that has seen a newer rollout. Read the database
                # again, so that it is not sent back to an older version.
                await self._refresh()
                is_fresh = True
                continue
            update = await self._update_under(rollout, node, due, report)
            if rollout is self.rollout:
                self.outage.end()
                return update
        return None

    async def _update_under(
        self, rollout: Rollout, node: str | None, due: Offer, report: Report
    ) -> EncodedUpdate | None:
        updates, held = self.updates, (report.version, report.hash)
        is_ours = not report.hash or report.hash == await self._hash_of(report.version)
        # A node outside the canary can have the canary's version only from a promotion that the
        # database has since lost.
        is_ahead = (
            rollout.candidate
            and held == (rollout.version, rollout.hash)
            and node not in rollout.canaries
        )
        if node and (is_ahead or not is_ours):
            await self._restores.get(held, self._record_restore, node, report)
        if not due.version:
            return None
        update = await updates.get(due, report.hash if is_ours and not report.full else "")
        if is_ours and report.version < due.version:
            updates.remember(due, report, update)
        return update

    async def _hash_of(self, version: int) -> str:
        """Return a version's hash, or empty text if the history has no such version."""

        async def look_up() -> str:
            found = await self._tables.read(history.find, self.name, version)
            return found[0].hash if found else ""

        known = next((each.hash for each in self._known if each.version == version), None)
        return known or await self._versions.get(version, look_up)

    async def _record_restore(self, node: str, report: Report) -> None:
        message = (
            f"{node} holds a version {report.version} that this center has not sent it, "
            "as after a restore from a backup: nodes take the center's version"
        )
        record = functools.partial(
            events.record, node=node, node_version=report.version, version=self.rollout.version
        )
        held = [report.version, report.hash]
        await self._tables.write(record, self.name, "restored", held, message)

    async def _notify_listeners(self, previous: Report) -> None:
        """Encode the update that most nodes need, and then notify all listeners."""
        if previous.version < self.rollout.stable.version:
            with contextlib.suppress(OncewardError):  # each node's own attempt reports the error
                await self.update_for(None, NO_LABELS, previous)
        for count, listener in enumerate(list(self.listeners), 1):
            if listener in self.listeners:
                listener.check_for_update()
            if count % _NOTIFY_BATCH_SIZE == 0:
                await asyncio.sleep(0)
