"""An operator's view of the keys, and the settling of unknown ones."""

import heapq
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from onceward.flow import Flow
from onceward.keys.lifecycle import UNSETTLED, Event, State
from onceward.keys.records import Command, Record, Records, Search, new_token

_AT_ONCE = 100
_STATES: dict[str | None, tuple[State, ...]] = {
    None: Search().states,
    "running": (State.RUNNING,),
    "done": (State.DONE,),
    "unknown": UNSETTLED,
}
_URGENCY = {State.RUNNING: 0, State.UNKNOWN: 1, State.DONE: 2}


@dataclass(frozen=True)
class Found:
    records: list[Record]
    total: int


def find(
    records: Records,
    *,
    name: str | None = None,
    key: str | None = None,
    state: str | None = None,
    error: str | None = None,
    since: datetime | timedelta | None = None,
    limit: int | None = None,
) -> Flow[Found]:
    """The matching keys: running ones, oldest first, then unknown and done ones, newest first."""
    kept: list[Record] = []
    counter = itertools.count()

    def consider(record: Record) -> None:
        if error is not None and error not in (record.cause or ""):
            return
        if since is not None and record.updated_at < _cutoff(since, record):
            return
        next(counter)
        kept.append(record)
        if limit and len(kept) > 2 * limit + 1000:
            kept[:] = heapq.nsmallest(limit, kept, key=_rank)

    yield from records.search(Search(name, key, _STATES[state]), consider)
    return Found(sorted(kept, key=_rank)[:limit], next(counter))


def _cutoff(since: datetime | timedelta, record: Record) -> float:
    if isinstance(since, timedelta):
        return record.read_at - since.total_seconds()
    return since.timestamp()


def _rank(record: Record) -> tuple[int, float]:
    running = record.state is State.RUNNING
    return _URGENCY[record.outcome], record.started_at if running else -record.updated_at


def release(records: Records, seen: Iterable[Record], *, force: bool = False) -> Flow[list[Record]]:
    """Free the keys that are still as they were seen, and return those."""
    event = Event.FORCE_FREE if force else Event.FREE
    released, waiting = [], iter(seen)
    while batch := list(itertools.islice(waiting, _AT_ONCE)):
        commands = [Command(event, each.identity, new_token(), seen=each.token) for each in batch]
        refusals = yield from records.apply_aside(commands)
        # Absent is what a resent command finds.
        released += [r for r, no in zip(batch, refusals, strict=True) if not (no and no.exists)]
    return released


def resolve(
    records: Records, seen: Record, result: bytes, ttl: float, *, force: bool = False
) -> Flow[bool]:
    """Mark the key done with this result, if it is still as it was seen."""
    event = Event.FORCE_RESOLVE if force else Event.RESOLVE
    command = Command(event, seen.identity, new_token(), ttl, seen=seen.token, result=result)
    return (yield from records.apply(command)) is None
