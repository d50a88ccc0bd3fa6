"""What an operator asks of the store: backlogs, dead letters, and forgetting a retired reader."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    bindparam,
    func,
    literal_column,
    or_,
    select,
    union_all,
)

from onceward.messaging import dead_letters
from onceward.messaging.database import planned_by_index, transaction
from onceward.messaging.outbox import log
from onceward.messaging.outbox.readers import EVERY_TOPIC
from onceward.messaging.statements import delete_each
from onceward.messaging.tables import (
    CHECKPOINTS,
    DEAD_LETTERS,
    GROUPS,
    INBOX,
    OUTBOX,
    PENDING,
    READERS,
    AnyRow,
)
from onceward.storage.sql import dialects, texts
from onceward.storage.sql.columns import blob_in, clock

_row, _reader, _dead = OUTBOX.c, READERS.c, DEAD_LETTERS.c
_OWNERS = PENDING.c.reader, _reader.id, CHECKPOINTS.c.group_id, GROUPS.c.id
_CONTENT = ("body", "headers", "partition_key", "wire_id", "traceback")
_PRINTED_CONTROL = re.compile(r"\\x([01][0-9a-f]|7f|[89][0-9a-f])")
_MAX_POSITION = 2**63 - 1
_RANGES_AT_ONCE = 100
_FORGOTTEN_AT_ONCE = 5 * dialects.MAX_LISTED
_CHECKED_AT_ONCE = 10_000


class _Range(NamedTuple):
    """The rows of a topic whose positions are above `after`, and at most `last`."""

    topic: str
    after: int
    last: int = _MAX_POSITION


# How many rows wait, and when the first of them was sent.
_Waiting = tuple[int, float | None]


def backlogs(db: Connection) -> list[dict[str, Any]]:
    """Return the backlog of each reader of each topic, and of each topic that has no reader.

    It reads no row that its reader has finished, and counts dozens of backlogs in a statement.
    """
    with planned_by_index(db):
        return _backlogs(db)


def _backlogs(db: Connection) -> list[dict[str, Any]]:
    columns = _reader["id", "kind", "topic", "position"]
    known: dict[str, dict[Any, Any]] = {topic: {} for topic in (EVERY_TOPIC, *log.topics(db))}
    for row in db.execute(select(*columns, texts.read(db, _reader.name))):
        known.setdefault(row.topic, {})[row.kind, row.name] = row
    # A relay that has not met a topic yet will start at its oldest row.
    relays = dict.fromkeys(known.pop(EVERY_TOPIC))
    lines = [
        (topic, kind, name, reader, _ranges_ahead_of(topic, reader))
        for topic in sorted(known)
        for (kind, name), reader in sorted((relays | known[topic]).items())
        or [((None, None), None)]
    ]
    counted = _count(db, list({each: None for *_, ranges in lines for each in ranges}))
    held = {reader: (count, first) for reader, count, first in db.execute(_HELD)}
    now, found = db.execute(select(clock())).scalar_one(), []
    for topic, kind, name, reader, ranges in lines:
        parts = [held.get(reader and reader.id, (0, None)), *(counted[each] for each in ranges)]
        count = sum(count for count, _ in parts)
        oldest = min((first for _, first in parts if first), default=now)
        age = round(max(now - oldest, 0), 3) if count else None
        found.append(
            {"topic": topic, "kind": kind, "reader": name, "backlog": count, "age_seconds": age}
        )
    return found


def _ranges_ahead_of(topic: str, reader: "AnyRow | None") -> list[_Range]:
    if reader is None:
        return [_Range(topic, -_MAX_POSITION)]
    return [_Range(topic, -_MAX_POSITION, 0), _Range(topic, reader.position)]


def _count(db: Connection, ranges: Sequence[_Range]) -> dict[_Range, _Waiting]:
    found = {}
    for start in range(0, len(ranges), _RANGES_AT_ONCE):
        some = ranges[start : start + _RANGES_AT_ONCE]
        given = {
            f"{name}_{place}": value
            for place, each in enumerate(some)
            for name, value in each._asdict().items()
        }
        for place, count, first in db.execute(_counting(len(some)), given):
            found[some[place]] = count, first
    return found


@functools.lru_cache(maxsize=8)
def _counting(ranges: int) -> Executable:
    """Return a query with each range written out. In a join, MariaDB would read whole topics."""

    def one(place: int) -> Any:
        after, last = (bindparam(f"{name}_{place}", type_=BigInteger) for name in ("after", "last"))
        rows = (
            _row.topic == bindparam(f"topic_{place}"),
            _row.position > after,
            _row.position <= last,
        )
        count = log.by_position(select(func.count()).select_from(OUTBOX)).where(*rows)
        first = log.by_position(select(_row.created_at)).where(*rows)
        first = first.order_by(_row.position, _row.number).limit(1)
        return select(literal_column(str(place)), count.scalar_subquery(), first.scalar_subquery())

    return union_all(*map(one, range(ranges)))


_SENT_AT = (
    log.by_position(select(_row.created_at))
    .where(_row.topic == _reader.topic, _row.position == PENDING.c.position)
    .scalar_subquery()
)
_HELD = (
    select(PENDING.c.reader, func.count(_SENT_AT), func.min(_SENT_AT))
    .join_from(PENDING, READERS, _reader.id == PENDING.c.reader)
    .where(PENDING.c.position <= _reader.position)
    .group_by(PENDING.c.reader)
)


def count_dead_letters(db: Connection) -> list[dict[str, Any]]:
    """Count each group's dead letters in the index, and read only one of them, for the names."""
    totals = func.count().label("letters"), func.count(_dead.due_at).label("due")
    counts = select(_dead.group_id, *totals).group_by(_dead.group_id).subquery()
    names = (
        select(texts.read(db, column)).where(_dead.group_id == counts.c.group_id).limit(1)
        for column in (_dead.topic, _dead.group_name)
    )
    query = select(*(name.scalar_subquery() for name in names), counts.c.letters, counts.c.due)
    with planned_by_index(db):
        rows = db.execute(query).all()
    return [
        dict(zip(("topic", "group", "count", "retrying"), row, strict=True)) for row in sorted(rows)
    ]


def find_dead_letters(
    db: Connection,
    ids: Sequence[str],
    topic: str | None,
    group: str | None,
    error: str | None,
    limit: int | None = None,
    with_content: bool = False,
    older_than: float | None = None,
    with_retrying: bool = True,
) -> Sequence[AnyRow]:
    """Return those that match, oldest first. An id is a message's, or a dead letter's in hex."""
    query = select(*dead_letters.columns(db, () if with_content else _CONTENT))
    conditions: list[ColumnElement[bool]] = [] if with_retrying else [_dead.due_at.is_(None)]
    if older_than is not None:
        conditions.append(_dead.failed_at <= clock(-older_than))
    if ids:
        row_ids = [bytes.fromhex(id_) for id_ in ids if re.fullmatch("[0-9a-f]{32}", id_)]
        named = texts.is_one_of(db, _dead.message_id, (t for id_ in ids for t in meanings(id_)))
        conditions.append(or_(named, blob_in(_dead.id, row_ids)))
    for column, wanted in ((_dead.topic, topic), (_dead.group_name, group)):
        conditions += [] if wanted is None else [texts.is_one_of(db, column, [wanted])]
    query = query.where(*conditions).order_by(_dead.failed_at, _dead.id)
    if error is None:
        return db.execute(query.limit(limit)).all()
    parts, page = meanings(error), max(limit or 0, _CHECKED_AT_ONCE)
    query = query.where(texts.may_contain(db, _dead.error, parts)).limit(limit and page)
    found: list[AnyRow] = []
    for start in itertools.count(0, page):
        rows = db.execute(query.offset(start or None)).all()
        # SQLite's search ignores case, so this check must too.
        found += (r for r in rows if any(part.lower() in r.error.lower() for part in parts))
        if limit is None or len(found) >= limit or len(rows) < page:
            break
    return found[:limit]


def meanings(typed: str) -> set[str]:
    """Return the texts that an operator may mean. Control characters are printed as escapes."""
    return {typed, _PRINTED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), typed)}


def find_readers_and_groups(db: Connection, name: str, topic: str | None) -> list[bytes]:
    """Return the id of each outbox reader and each inbox group that has this name."""
    found: list[bytes] = []
    for row in (_reader, GROUPS.c):
        query = select(row.id).where(texts.is_one_of(db, row.name, [name]))
        is_of_topic = [] if topic is None else [texts.is_one_of(db, row.topic, [topic])]
        found += db.scalars(query.where(*is_of_topic))
    return found


def forget(db: Connection, ids: Sequence[bytes]) -> bool:
    """Delete some of the rows of these groups or relays, and return whether more are left."""
    with transaction(db):
        theirs = select(INBOX.c.id).where(blob_in(INBOX.c.group_id, ids))
        rows = db.scalars(theirs.limit(_FORGOTTEN_AT_ONCE)).all()
        delete_each(db, INBOX.c.id, rows)
        for column in () if rows else _OWNERS:
            db.execute(column.table.delete().where(blob_in(column, ids)))
    return bool(rows)
