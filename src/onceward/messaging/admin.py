"""What an operator asks of the store: backlogs, dead letters, and forgetting a retired reader."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, or_, select

from onceward.messaging.database import transaction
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
from onceward.storage.sql.columns import blob_in, clock
from onceward.storage.sql.sweep import SWEPT_AT_ONCE

_row, _reader, _dead = OUTBOX.c, READERS.c, DEAD_LETTERS.c
_OWNERS = PENDING.c.reader, _reader.id, CHECKPOINTS.c.group_id, GROUPS.c.id


def backlogs(db: Connection) -> list[dict[str, Any]]:
    """Return the backlog of each reader of each topic, and of each topic that has no reader."""
    known = db.execute(select(READERS)).all()
    found: list[dict[str, Any]] = []
    for topic in sorted({*log.topics(db), *(reader.topic for reader in known)} - {EVERY_TOPIC}):
        # A relay that has not met this topic yet will start at its oldest row.
        readers = {(r.kind, r.name): None for r in known if r.topic == EVERY_TOPIC} | {
            (r.kind, r.name): r for r in known if r.topic == topic
        }
        for (kind, name), reader in sorted(readers.items()) or [((None, None), None)]:
            waiting = select(func.count(), func.min(_row.created_at), clock())
            waiting = waiting.where(
                _row.topic == topic, *([_is_ahead_of(reader)] if reader else [])
            )
            count, oldest, now = db.execute(waiting).one()
            age = round(max(now - oldest, 0), 3) if count else None
            found.append(
                {"topic": topic, "kind": kind, "reader": name, "backlog": count, "age_seconds": age}
            )
    return found


def _is_ahead_of(reader: AnyRow) -> ColumnElement[bool]:
    pending = select(PENDING.c.position).where(PENDING.c.reader == reader.id)
    return or_(_row.position <= 0, _row.position > reader.position, _row.position.in_(pending))


def count_dead_letters(db: Connection) -> list[dict[str, Any]]:
    names = func.min(_dead.topic), func.min(_dead.group_name)
    rows = db.execute(
        select(*names, func.count(), func.count(_dead.due_at)).group_by(_dead.group_id)
    )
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
) -> Sequence[AnyRow]:
    """Return those that match, oldest first. An id is a message's, or a dead letter's in hex."""
    omitted = () if with_content else ("body", "headers", "partition_key", "wire_id", "traceback")
    query = select(*(column for column in _dead if column.name not in omitted))
    if ids:
        row_ids = [
            bytes.fromhex(id_)
            for id_ in ids
            if len(id_) == 32 and not id_.strip("0123456789abcdef")
        ]
        query = query.where(or_(_dead.message_id.in_(ids), blob_in(_dead.id, row_ids)))
    for column, wanted in ((_dead.topic, topic), (_dead.group_name, group)):
        query = query if wanted is None else query.where(column == wanted)
    query = query if error is None else query.where(_dead.error.contains(error, autoescape=True))
    return db.execute(query.order_by(_dead.failed_at, _dead.id).limit(limit)).all()


def find_readers_and_groups(db: Connection, name: str, topic: str | None) -> list[AnyRow]:
    """Return the id and topic of each outbox reader and each inbox group that has this name."""
    tables = [select(t.c.id, t.c.topic).where(t.c.name == name) for t in (READERS, GROUPS)]
    return [row for each in tables for row in db.execute(each) if topic in (None, row.topic)]


def forget(db: Connection, id_: bytes) -> bool:
    """Delete some of the rows of a group or relay, and return whether more are left."""
    with transaction(db):
        rows = db.scalars(
            select(INBOX.c.id).where(INBOX.c.group_id == id_).limit(SWEPT_AT_ONCE)
        ).all()
        delete_each(db, INBOX.c.id, rows)
        for column in () if rows else _OWNERS:
            db.execute(column.table.delete().where(column == id_))
    return bool(rows)
