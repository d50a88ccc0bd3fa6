"""What operators ask of a replica, through the API or the page."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from onceward import telemetry
from onceward.config.answers import Diff, Entry, Status, Summary
from onceward.config.center import changes, diffs, history, status
from onceward.config.center.database import SLOW
from onceward.config.center.queries import Listing, Pair
from onceward.config.center.replica import Replica, repeat
from onceward.errors import NotFound, OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.flow import run

NODES = "onceward.config.nodes"
_HALT_CHECK = 2.0


class AdminService:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._database = replica, replica.database
        self._diffing = asyncio.Lock()

    async def status(self, name: str, *, is_brief: bool = False) -> Status:
        await self._replica.report_writer.save()
        read = functools.partial(
            status.read, is_brief=is_brief, is_newly_back=self._replica.is_newly_back
        )
        found = await self._database.read(read, name)
        if not status.has_unnoted_halt(found):
            return found
        await self._database.write(status.note_halt, found)
        return await self._database.read(read, name)

    async def summaries(self) -> list[Summary]:
        await self._replica.report_writer.save()
        return await self._database.read(status.of_all, timeout=SLOW)

    async def history(self, asked: Listing) -> list[Entry]:
        return await self._database.read(history.read, asked.name, asked.limit, asked.before)

    async def diff(self, asked: Pair) -> Diff:
        pair = asked.name, asked.old, asked.new
        async with self._diffing:  # one at a time, for the memory that a large one takes
            old, new = await self._database.read(history.load_pair, *pair, timeout=SLOW)
            return await background.off_loop(diffs.between, asked.name, old, new)

    async def change(
        self, change: Callable[..., Any], name: str, order: Any, key: str | None, request: str
    ) -> Any:
        await (
            self._replica.report_writer.save()
        )  # canaries and promotions go by what the nodes have said
        keyed = (changes.once, key, request) if key else ()
        outcome = await self._database.write(*keyed, change, name, order, timeout=SLOW)
        if name in self._replica.feeds:
            with contextlib.suppress(StoreUnavailable):  # it is committed, and will be read
                await self._replica.refresh()
        return outcome

    def gauges(self) -> Iterator[tuple[str, float, telemetry.Labels]]:
        """For the exporter's thread. A name that only nodes have asked for is no label."""
        with contextlib.suppress(OncewardError):
            for config in run(self._database.flows.call(status.of_all)):
                for state, count in config.counts.items() if config.version else ():
                    yield NODES, count, {"onceward.config": config.name, "onceward.state": state}

    async def watch_canaries(self) -> None:
        """So that a halt is logged when nobody asks for the status."""

        async def look() -> None:
            for feed in list(self._replica.feeds.values()):
                if feed.rollout.is_canary:
                    with contextlib.suppress(NotFound):
                        await self.status(feed.name)

        await repeat("Watching canaries", _HALT_CHECK, look)
