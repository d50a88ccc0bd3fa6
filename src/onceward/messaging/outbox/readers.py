"""The groups and relays that read the outbox, and the sweep of the rows that all have read."""

import enum
from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, bindparam, func, or_, select

from onceward.errors import ConfigurationError
from onceward.keys.identity import digest
from onceward.messaging.database import transaction
from onceward.messaging.statements import delete_each
from onceward.messaging.tables import OUTBOX, PENDING, READERS, TOPICS
from onceward.runtime.durations import DAY
from onceward.storage.sql.columns import clock
from onceward.storage.sql.sweep import SWEPT_AT_ONCE
from onceward.versions import insert_once

DEFAULT_RETENTION = 7 * DAY
# The row by which a relay says that it will want topics that it has not seen yet.
EVERY_TOPIC = ""


class ReaderKind(enum.StrEnum):
    GROUP = enum.auto()
    RELAY = enum.auto()


_c, _row = READERS.c, OUTBOX.c
IS_THE_READER = _c.id == bindparam("p_reader")
IS_FREE = or_(_c.owner.is_(None), _c.owner == bindparam("p_owner"), _c.lease_until <= clock())
LEASE_END = clock(bindparam("p_lease", type_=Double))


def _position_at(end: Any) -> ColumnElement[int]:
    return select(end(_row.position)).where(_row.topic == _c.topic).scalar_subquery()


# This looks only at the two ends of an index range, so no planner makes a scan of it.
HAS_BACKLOG = or_(_position_at(func.min) <= 0, _position_at(func.max) > _c.position)


def id_of(kind: ReaderKind, name: str, topic: str) -> bytes:
    return digest(str(kind), name, topic)


def register(db: Connection, kind: ReaderKind, name: str, topic: str, retention: float) -> bytes:
    """Add a reader of a topic, or update its retention, and return its id."""
    id_, known = id_of(kind, name, topic), READERS.update().values(retention=retention)
    if not db.execute(known.where(_c.id == id_)).rowcount:
        is_new_relay = kind is ReaderKind.RELAY and EVERY_TOPIC not in topics_of(db, kind, name)
        start = _start_of_new_relay(db, topic, retention) if is_new_relay else 0
        insert_once(db, TOPICS, {"topic": topic, "head": 0})
        row = {"kind": str(kind), "name": name, "topic": topic, "retention": retention}
        insert_once(db, READERS, {"id": id_, "position": start, "offered": 0, **row})
    return id_


def topics_of(db: Connection, kind: ReaderKind, name: str) -> set[str]:
    return set(db.scalars(select(_c.topic).where(_c.kind == kind.value, _c.name == name)))


def _start_of_new_relay(db: Connection, topic: str, retention: float) -> int:
    """Return the position after which a relay with a new name starts.

    It may be an old relay that was renamed, so it skips the rows that were sent more than
    `retention` ago, which inboxes may have forgotten.
    """
    others = select(_c.name, _c.position).where(
        _c.kind == ReaderKind.RELAY.value, _c.topic.in_([EVERY_TOPIC, topic])
    )
    relays = {row.name: row.position for row in db.execute(others.order_by(_c.position))}
    old = select(func.max(_row.position)).where(
        _row.topic == topic,
        _row.position.between(1, max(relays.values(), default=0)),
        _row.created_at <= clock(-retention),
    )
    start: int = db.scalar(old) or 0
    if behind := [name for name, position in relays.items() if position < start]:
        raise ConfigurationError(
            f"a new relay cannot tell where to start in {topic}: the relay {behind[0]} has not "
            "sent rows that another sent long ago. To go on with its work, give this relay its "
            "name; if it is retired, run `onceward messages forget` on it"
        )
    return start


def sweep(db: Connection, topic: str) -> bool:
    """Delete some old rows that every reader has finished, and return whether more are left."""
    held = select(func.min(PENDING.c.position)).where(PENDING.c.reader == _c.id).scalar_subquery()
    known = select(_c.kind, _c.name, _c.topic, _c.position, _c.retention, held.label("held"))
    rows = db.execute(known.where(_c.topic.in_([topic, EVERY_TOPIC]))).all()
    readers = [row for row in rows if row.topic == topic]
    if not readers or {row[:2] for row in rows} != {row[:2] for row in readers}:
        return False
    through = min(row.held - 1 if row.held else row.position for row in readers)
    is_old = _row.created_at <= clock(-max(row.retention for row in readers))
    first = select(_row.number, is_old).where(
        _row.topic == topic, _row.position.between(1, through)
    )
    found = db.execute(first.order_by(_row.position).limit(SWEPT_AT_ONCE))
    if numbers := [number for number, old in found if old]:
        with transaction(db):
            delete_each(db, _row.number, numbers)
    return len(numbers) > SWEPT_AT_ONCE // 2
