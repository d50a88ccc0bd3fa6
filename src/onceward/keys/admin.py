"""Lets an operator find keys, and settle the unknown ones."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from onceward.keys.lifecycle import UNSETTLED, Event, State
from onceward.keys.records import Command, Record, Records, Search, new_token
from onceward.runtime.flow import Flow

_RELEASED_AT_ONCE = 100
# Counting all matches would cost as much as reading them.
_MAX_COUNTED = 1000
_STATES: dict[str | None, tuple[State, ...]] = {
    None: Search().states,
    "running": (State.RUNNING,),
    "done": (State.DONE,),
    "unknown": UNSETTLED,
}


@dataclass(frozen=True)
class Found:
    records: list[Record]
    total: int | None
    """How many keys match, or None if they are too many to count."""


def find(
    records: Records,
    *,
    name: str | None = None,
    key: str | bytes | None = None,
    state: str | None = None,
    error: str | None = None,
    since: datetime | timedelta | None = None,
    limit: int | None = None,
) -> Flow[Found]:
    """Return the matching keys, in the order of `Record.rank`."""
    too_many = limit and max(limit, _MAX_COUNTED) + 1
    found: list[Record] = []
    search = Search(name, key, _STATES[state], error, since, too_many)
    yield from records.store.unconfirmed(records.search(search, found.append))
    found.sort(key=lambda record: record.rank)
    return Found(found[:limit], None if too_many and len(found) >= too_many else len(found))


def read(records: Records, id_: bytes) -> Flow[Record | None]:
    """Return the record with its result. Like `find`, this works while a replica is away."""
    return records.store.unconfirmed(records.read(id_))


def release(records: Records, seen: Iterable[Record], *, force: bool = False) -> Flow[list[Record]]:
    """Free the keys that are still as they were seen, and return those."""
    event = Event.FORCE_FREE if force else Event.FREE
    released, remaining = [], iter(seen)
    while batch := list(itertools.islice(remaining, _RELEASED_AT_ONCE)):
        commands = [Command(event, each.identity, new_token(), seen=each.token) for each in batch]
        refusals = yield from records.apply_in_background(commands)
        # A command that was sent twice is refused with an absent record, and has still worked.
        released += [r for r, no in zip(batch, refusals, strict=True) if not (no and no.exists)]
    return released


def resolve(
    records: Records, seen: Record, result: bytes, ttl: float, *, force: bool = False
) -> Flow[bool]:
    """Mark the key done with this result, if it is still as it was seen."""
    event = Event.FORCE_RESOLVE if force else Event.RESOLVE
    command = Command(event, seen.identity, new_token(), ttl, seen=seen.token, result=result)
    return (yield from records.apply(command)) is None
