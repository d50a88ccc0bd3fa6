"""The groups and relays that follow the outbox, and the sweep of what all are through with."""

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


def _edge(end: Any) -> ColumnElement[int]:
    return select(end(_row.position)).where(_row.topic == _c.topic).scalar_subquery()


# The two ends of an index range, which no planner reads by a scan.
HAS_BACKLOG = or_(_edge(func.min) <= 0, _edge(func.max) > _c.position)


def id_of(kind: ReaderKind, name: str, topic: str) -> bytes:
    return digest(str(kind), name, topic)


def register(
    connection: Connection, kind: ReaderKind, name: str, topic: str, retention: float
) -> bytes:
    id_, known = id_of(kind, name, topic), READERS.update().values(retention=retention)
    if not connection.execute(known.where(_c.id == id_)).rowcount:
        is_stranger = kind is ReaderKind.RELAY and EVERY_TOPIC not in topics_of(
            connection, kind, name
        )
        start = _start_of_relay(connection, topic, retention) if is_stranger else 0
        insert_once(connection, TOPICS, {"topic": topic, "head": 0})
        row = {"kind": str(kind), "name": name, "topic": topic, "retention": retention}
        insert_once(connection, READERS, {"id": id_, "position": start, "offered": 0, **row})
    return id_


def topics_of(connection: Connection, kind: ReaderKind, name: str) -> set[str]:
    return set(connection.scalars(select(_c.topic).where(_c.kind == kind.value, _c.name == name)))


def _start_of_relay(connection: Connection, topic: str, retention: float) -> int:
    """It may be an old relay under a new name, and inboxes forget what is past `retention`."""
    others = select(_c.name, _c.position).where(
        _c.kind == ReaderKind.RELAY.value, _c.topic.in_([EVERY_TOPIC, topic])
    )
    relays = {row.name: row.position for row in connection.execute(others.order_by(_c.position))}
    old = select(func.max(_row.position)).where(
        _row.topic == topic,
        _row.position.between(1, max(relays.values(), default=0)),
        _row.created_at <= clock(-retention),
    )
    start: int = connection.scalar(old) or 0
    if behind := [name for name, position in relays.items() if position < start]:
        raise ConfigurationError(
            f"a new relay cannot tell where to start in {topic}: the relay {behind[0]} has not "
            "sent rows that another sent long ago. To go on with its work, give this relay its "
            "name; if it is retired, run `onceward messages forget` on it"
        )
    return start


def sweep(connection: Connection, topic: str) -> bool:
    """Return whether there is more to sweep."""
    held = select(func.min(PENDING.c.position)).where(PENDING.c.reader == _c.id).scalar_subquery()
    known = select(_c.kind, _c.name, _c.topic, _c.position, _c.retention, held.label("held"))
    rows = connection.execute(known.where(_c.topic.in_([topic, EVERY_TOPIC]))).all()
    readers = [row for row in rows if row.topic == topic]
    if not readers or {row[:2] for row in rows} != {row[:2] for row in readers}:
        return False
    through = min(row.held - 1 if row.held else row.position for row in readers)
    is_old = _row.created_at <= clock(-max(row.retention for row in readers))
    first = select(_row.number, is_old).where(
        _row.topic == topic, _row.position.between(1, through)
    )
    found = connection.execute(first.order_by(_row.position).limit(SWEPT_AT_ONCE))
    if numbers := [number for number, old in found if old]:
        with transaction(connection):
            delete_each(connection, _row.number, numbers)
    return len(numbers) > SWEPT_AT_ONCE // 2
