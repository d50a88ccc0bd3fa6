"""The operators' queries and changes, which the API and the status page share."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from onceward import telemetry
from onceward.config.answers import ConfigSummary, Diff, HistoryEntry, Status, TokenEntry
from onceward.config.center import (
    changes,
    diffs,
    history,
    purging,
    rollouts,
    status,
    tokens,
    trials,
)
from onceward.config.center.queries import DiffQuery, HistoryQuery
from onceward.config.center.replica import Replica, repeat
from onceward.config.center.tables import SLOW_TIMEOUT
from onceward.config.center.tokens import Grant
from onceward.errors import OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.flow import run
from onceward.runtime.service import Outage

NODES = "onceward.config.nodes"
_TRIAL_CHECK_INTERVAL, _MAX_TRIAL_CHECK_PAUSE = 0.25, 3.0


class AdminService:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._tables = replica, replica.tables
        self._diff_lock = asyncio.Lock()

    async def status(self, name: str, *, is_brief: bool = False) -> Status:
        await self._check(name)
        await self._replica.report_writer.save()
        read = status.read, name, self._replica.uptime, is_brief
        found = await self._tables.read(*read)
        # So that a halt which an operator has seen is among the events too.
        if found.canary and found.canary.state == "halted" and await self._advance(name):
            return await self._tables.read(*read)
        return found

    async def summaries(self, grant: Grant) -> list[ConfigSummary]:
        """Return the summaries of the configs that this token may read."""
        await self._replica.report_writer.save()
        uptime = self._replica.uptime
        found = await self._tables.read(status.read_summaries, uptime, timeout=SLOW_TIMEOUT)
        return [summary for summary in found if grant.may_read(summary.name)]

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
        """Make a change to the config `name`, or with an empty name to the tokens."""
        await self._check(name)
        # Canaries are chosen and promoted by the nodes' latest reports.
        await self._replica.report_writer.save()
        keyed = (changes.once, key, request) if key else ()
        result = await self._tables.write(*keyed, change, name, command, timeout=SLOW_TIMEOUT)
        if change is purging.purge:
            await self._tables.read(purging.empty_log, timeout=SLOW_TIMEOUT)
        if name in self._replica.feeds or not name:
            # The change is committed, and a later refresh finds it.
            with contextlib.suppress(StoreUnavailable):
                await self._replica.refresh()
        return result

    async def tokens(self) -> list[TokenEntry]:
        return await self._tables.read(tokens.listed)

    async def log_in(self, token: str) -> str | None:
        """Return a cookie for the page, or None if the token is wrong or is the nodes' own."""
        grant = await self._replica.grant_of(token)
        if not grant or not (grant.is_admin or grant.name):
            return None
        return await self._tables.write(self._replica.tokens.open_session, token, grant)

    async def session(self, cookie: str) -> Grant | None:
        """Return what the holder of this cookie may do, or None if it is no open login's."""
        if not cookie:
            return None
        await self._replica.refresh()
        return await self._tables.read(self._replica.tokens.session, cookie)

    async def log_out(self, cookie: str) -> None:
        await self._tables.write(tokens.close_session, cookie)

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

    async def watch_trials(self) -> None:
        """Keep moving staged rollouts on, and recording halted canaries, even if nobody asks."""

        async def check() -> None:
            began = time.monotonic()
            for name in await self._tables.read(rollouts.with_candidates):
                outage = outages.setdefault(name, Outage(f"The rollout of {name}"))
                try:
                    await self._advance(name)
                except OncewardError as error:  # which must not hold up the other configs
                    outage.note(error)
                else:
                    outage.end()
            # A large fleet is checked less often, so that most of the time is left for its nodes.
            await asyncio.sleep(min(3 * (time.monotonic() - began), _MAX_TRIAL_CHECK_PAUSE))

        outages: dict[str, Outage] = {}
        await repeat("Watching rollouts", _TRIAL_CHECK_INTERVAL, check)

    async def _advance(self, name: str) -> bool:
        uptime = self._replica.uptime
        await self._replica.report_writer.save()
        if is_due := await self._tables.read(trials.is_due_to_advance, name, uptime):
            await self._replica.refresh()  # so that the uptime allows for a clock that was just set
            await self._tables.write(trials.advance, name, uptime)
            await self._replica.refresh()
        return is_due
