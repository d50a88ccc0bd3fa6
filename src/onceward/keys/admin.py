"""Lets an operator find keys, and settle the unknown ones.

The operations on records come first. `KeyAdmin` adds the checks of what an operator asks for, and
serves both `onceward keys` and the functions of `onceward.keys`.
"""

import builtins
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec

from onceward.errors import IllegalTransition, InvalidKey, InvalidValue, NotFound
from onceward.keys import notes as noting
from onceward.keys import stored, stored_responses
from onceward.keys.identity import key_bytes, readable
from onceward.keys.lifecycle import UNSETTLED, Event, State
from onceward.keys.listed import ListedKey, ShownKey, is_same_attempt, listed, shown
from onceward.keys.records import Command, Record, Records, Search, new_token
from onceward.keys.registry import records_of
from onceward.keys.stored_responses import Response
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow
from onceward.storage.fixtures import for_leased_keys
from onceward.storage.registry import StoreLike, open_store


class _NotGiven:
    def __repr__(self) -> str:
        return "..."


NOT_GIVEN: Any = _NotGiven()
"""A default other than None, since a key that is None by mistake must not select many."""

CHANGED_MEANWHILE = "the key changed meanwhile, and was left alone: look at it again"
_MAX_CHOICES = 20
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
    key: str | bytes | tuple[str | bytes, ...] | None = None,
    state: str | None = None,
    error: str | None = None,
    since: datetime | timedelta | None = None,
    notes: Mapping[str, str] | None = None,
    route: str | None = None,
    limit: int | None = None,
) -> Flow[Found]:
    """Return the matching keys, in the order of `Record.rank`."""
    too_many = limit and max(limit, _MAX_COUNTED) + 1
    found: list[Record] = []
    search = Search(name, key, _STATES[state], error, since, too_many)
    if notes or route:  # only unsettled records have these, and they are few enough to read
        states = tuple(each for each in search.states if each is not State.DONE)
        search, too_many = Search(name, key, states, error, since), None

    def keep(record: Record) -> None:
        heading = noting.load(record.result)
        has_notes = (notes or {}).items() <= heading.notes.items()
        if has_notes and (not route or route in f"{heading.method or ''} {heading.route or ''}"):
            found.append(record)

    if search.states:
        yield from records.store.unconfirmed(records.search(search, keep))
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


def content_of(result: Any, status: int | None) -> bytes:
    """Return what a record stores for an operator's result and status."""
    if status is not None and not (isinstance(status, int) and 200 <= status <= 599):
        raise InvalidValue(f"a status is a number from 200 to 599, not {status!r:.40}")
    if isinstance(result, Response):
        if status is not None:
            raise InvalidValue("a Response has its own status: give no other")
        response = result
    elif result is NOT_GIVEN:
        if status is None:
            return stored.not_stored("an operator gave none")
        response = Response.of(status)
    elif status in (204, 304):
        raise InvalidValue(f"a {status} response has no body")
    else:
        try:
            response = Response.json(status or 200, result)
        except (TypeError, AttributeError, ValueError, RecursionError):
            raise InvalidValue(f"the result, a {type(result).__name__}, is not JSON") from None
    if len(response.body) > stored.MAX_SIZE:
        raise InvalidValue(f"the result is over {stored.MAX_SIZE >> 20} MiB")
    if status is None and response is not result:
        return stored.JSON + response.body
    return stored_responses.dump(response.status, response.headers, response.body)


def as_json(text: bytes) -> msgspec.Raw:
    """Return a result that is stored as it was written, so that 9.90 keeps its digits."""
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(str(error)) from None
    return msgspec.Raw(text)


def id_of(text: object) -> bytes:
    if not (isinstance(text, str) and re.fullmatch(r"[0-9a-fA-F]{32}", text)):
        raise InvalidValue("an id is 32 hex digits")
    return bytes.fromhex(text)


def text_of(key: object) -> bytes:
    """Return the text under which a key is listed, for any key that a function may have."""
    return b":".join(map(key_bytes, key)) if isinstance(key, tuple) else key_bytes(key)


def kept_for(ttl: Duration | None) -> float:
    # The handler's own ttl is not stored, and a shorter one would let the key run again.
    return math.inf if ttl is None else seconds("ttl", ttl, forever=True)


class KeyAdmin:
    """An operator's work on one store. Its errors name options as `spell` does."""

    def __init__(
        self, store: "StoreLike | None", spell: Callable[[str], str] = "{}=".format
    ) -> None:
        self.records = records_of(for_leased_keys(open_store(store)))
        self._spell = spell

    def check_store(self) -> Flow[None]:
        """Raise unless the store has keys, since a mistyped URL must not look like an all-clear."""
        if self.records.store.kind == "sql":
            from onceward.storage.sql import schema  # which loads SQLAlchemy

            yield from self.records.store.require_tables(schema.KEYS)

    def find(self, **filters: Any) -> Flow[Found]:
        checked = _checked(**filters)
        yield from self.check_store()
        return (yield from find(self.records, **checked))

    def list(self, **filters: Any) -> Flow[builtins.list[ListedKey]]:
        return [listed(record) for record in (yield from self.find(**filters)).records]

    def show(self, key: Any, name: str | None, id_: str) -> Flow[ShownKey]:
        return shown((yield from self._one(key, name, id_)))

    def resolve(
        self,
        key: Any,
        name: str | None,
        id_: str,
        *,
        result: Any,
        status: int | None,
        ttl: Duration | None,
        force: bool,
    ) -> Flow[ListedKey]:
        content, kept = content_of(result, status), kept_for(ttl)
        record = yield from self._one(key, name, id_)
        self._require_unknown(key, record, force, "replaces its result")
        if not (yield from resolve(self.records, record, content, kept, force=force)):
            raise IllegalTransition(CHANGED_MEANWHILE)
        return listed(record)

    def release(
        self,
        key: Any,
        name: str | None,
        id_: str,
        *,
        force: bool,
        confirm: Callable[[builtins.list[ListedKey]], None] = lambda _: None,
        **filters: Any,
    ) -> Flow[builtins.list[ListedKey]]:
        """Release one key, or else the unknown ones that match, unless `confirm` raises."""
        spell, given = (
            self._spell,
            [option for option, value in filters.items() if value or isinstance(value, timedelta)],
        )
        if key is not NOT_GIVEN or id_ is not NOT_GIVEN:
            if given:
                raise InvalidValue(
                    f"filters select many keys: drop {' and '.join(map(spell, given))}, "
                    f"or the key and {spell('id')}"
                )
            record = yield from self._one(key, name, id_)
            self._require_unknown(key, record, force, "lets its effect happen a second time")
            if not (yield from release(self.records, [record], force=force)):
                raise IllegalTransition(CHANGED_MEANWHILE)
            return [listed(record)]
        if force:
            raise InvalidValue(
                f"{spell('force')} takes one key at a time: give it, or {spell('id')}"
            )
        if not (name or given):
            raise InvalidValue(
                f"give a key or {spell('id')}, or select many with a filter such as "
                f"{spell('name')}, {spell('error')} or {spell('since')}"
            )
        matches = (yield from self.find(state="unknown", name=name, **filters)).records
        confirm([*map(listed, matches)])
        return [*map(listed, (yield from release(self.records, matches)))]

    def _one(self, key: Any, name: str | None, id_: str) -> Flow[Record]:
        """Return the one record that a key or an id selects, with its result."""
        if (key is NOT_GIVEN) == (id_ is NOT_GIVEN):
            raise InvalidValue(f"give either a key or {self._spell('id')}")
        if id_ is not NOT_GIVEN or isinstance(key, ListedKey):
            ids = [id_of(key.id if id_ is NOT_GIVEN else id_)]
            yield from self.check_store()
        else:
            matches = (
                yield from self.find(name=name, key=text_of(key), limit=_MAX_CHOICES)
            ).records
            if len(matches) > 1:
                options = f"{self._spell('name')} or {self._spell('id')}"
                choices = "".join(map(self._choice, matches))
                raise InvalidKey(f"several records have this key; choose with {options}:{choices}")
            ids = [each.identity.id for each in matches]
        record = (yield from read(self.records, ids[0])) if ids else None
        if record is None or name not in (None, record.identity.name):
            raise NotFound(
                f"there is no such key in {self.records.store.label}; it may have expired or been "
                "released, or be in another store"
            )
        return record

    def _choice(self, record: Record) -> str:
        identity, option = record.identity, self._spell("id")
        gap = "" if option.endswith("=") else " "
        return f"\n  {option}{gap}{identity.id.hex()}  {identity.name}  {record.outcome}"

    def _require_unknown(self, key: Any, record: Record, force: bool, consequence: str) -> None:
        if isinstance(key, ListedKey) and not is_same_attempt(record, key.started_at):
            raise IllegalTransition(CHANGED_MEANWHILE)
        if record.outcome is not State.UNKNOWN and not force:
            raise IllegalTransition(
                f"the key is {record.outcome}, not unknown; {self._spell('force')} {consequence}"
            )


def _checked(**filters: Any) -> dict[str, Any]:
    """Return the filters as `find` takes them, with each text as it would be stored."""
    state, since, limit, notes = map(filters.get, ("state", "since", "limit", "notes"))
    if state not in _STATES:
        raise InvalidValue(f'state is "running", "done" or "unknown", not {state!r}')
    if not (limit is None or (isinstance(limit, int) and limit > 0)):
        raise InvalidValue(f"limit is a number of 1 or more, or None, not {limit!r}")
    if not (since is None or isinstance(since, datetime | timedelta)):
        raise InvalidValue("since is a datetime, or a timedelta that counts back from now")
    if notes is not None:
        if not isinstance(notes, Mapping) or None in notes.values():
            raise InvalidValue('notes maps names to values other than None, as in {"order": "O-1"}')
        filters["notes"] = noting.as_texts(notes)
    for option in ("name", "error", "route"):
        if (text := filters.get(option)) is not None:
            if not isinstance(text, str):
                raise InvalidValue(f"{option} is a string, not a {type(text).__name__}")
            filters[option] = readable(text.encode("utf-8", "backslashreplace"))
    return filters
