"""The operators' queries and changes, which the API and the status page share."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from onceward import telemetry
from onceward.config.answers import ConfigSummary, Diff, HistoryEntry, Status
from onceward.config.center import changes, diffs, history, status
from onceward.config.center.queries import DiffQuery, HistoryQuery
from onceward.config.center.replica import Replica, repeat
from onceward.config.center.tables import SLOW_TIMEOUT
from onceward.errors import NotFound, OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.flow import run

NODES = "onceward.config.nodes"
_HALT_CHECK_INTERVAL = 2.0


class AdminService:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._tables = replica, replica.tables
        self._diff_lock = asyncio.Lock()

    async def status(self, name: str, *, is_brief: bool = False) -> Status:
        await self._check(name)
        await self._replica.report_writer.save()
        read = functools.partial(
            status.read, is_brief=is_brief, has_just_recovered=self._replica.has_just_recovered
        )
        found = await self._tables.read(read, name)
        if not status.has_unrecorded_halt(found):
            return found
        await self._tables.write(status.record_halt, found)
        return await self._tables.read(read, name)

    async def summaries(self) -> list[ConfigSummary]:
        await self._replica.report_writer.save()
        return await self._tables.read(status.read_summaries, timeout=SLOW_TIMEOUT)

    async def history(self, query: HistoryQuery) -> list[HistoryEntry]:
        await self._check(query.name)
        return await self._tables.read(history.read, query.name, query.limit, query.before)

    async def diff(self, query: DiffQuery) -> Diff:
        pair = await self._check(query.name), query.old, query.new
        async with self._diff_lock:  # one at a time, because a large diff takes much memory
            old, new = await self._tables.read(history.load_pair, *pair, timeout=SLOW_TIMEOUT)
            return await background.off_loop(diffs.between, query.name, old, new)

    async def change(
        self, change: Callable[..., Any], name: str, command: Any, key: str | None, request: str
    ) -> Any:
        await self._check(name)
        # Canaries are chosen and promoted by the nodes' latest reports.
        await self._replica.report_writer.save()
        keyed = (changes.once, key, request) if key else ()
        result = await self._tables.write(*keyed, change, name, command, timeout=SLOW_TIMEOUT)
        if name in self._replica.feeds:
            # The change is committed, and a later refresh finds it.
            with contextlib.suppress(StoreUnavailable):
                await self._replica.refresh()
        return result

    async def _check(self, name: str) -> str:
        return await self._tables.check_name("a config's name", name)

    def gauges(self) -> Iterator[tuple[str, float, telemetry.Labels]]:
        """Yield the node counts, on the metrics exporter's thread.

        A config with no version is left out, since any node could otherwise add labels.
        """
        with contextlib.suppress(OncewardError):
            for config in run(self._tables.executor.call(status.read_summaries)):
                for state, count in config.counts.items() if config.version else ():
                    yield NODES, count, {"onceward.config": config.name, "onceward.state": state}

    async def watch_canaries(self) -> None:
        """Check the canaries regularly, so that a halt is logged even if nobody asks."""

        async def check() -> None:
            for feed in list(self._replica.feeds.values()):
                if feed.rollout.is_canary:
                    with contextlib.suppress(NotFound):
                        await self.status(feed.name)

        await repeat("Watching canaries", _HALT_CHECK_INTERVAL, check)
