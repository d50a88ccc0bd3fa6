"""Sweeping a group's inbox by the group's own uptime.

By the calendar, a group that came back from a long outage would sweep the rows of the very
messages that the broker is about to deliver again.
"""

from sqlalchemy import Connection, select

from onceward.messaging.consuming.group import ConsumerConfig
from onceward.messaging.consuming.inbox import Inbox
from onceward.messaging.consuming.inbox_rows import EXPIRED
from onceward.messaging.database import transaction
from onceward.messaging.statements import delete_each
from onceward.messaging.tables import GROUPS, INBOX
from onceward.storage.sql.columns import clock
from onceward.storage.sql.dialects import acquire_sqlite_write_lock
from onceward.storage.sql.sweep import SWEPT_AT_ONCE
from onceward.versions import insert_once

_c = GROUPS.c


def sweep(
    db: Connection, group: ConsumerConfig, inbox: Inbox, gap: float, is_connected: bool
) -> bool:
    """Call it about every `gap` seconds. Returns whether there is more to sweep."""
    acquire_sqlite_write_lock(db)
    if not db.scalar(select(_c.id).where(_c.id == group.id)):
        names = {"id": group.id, "name": group.name, "topic": group.topic}
        insert_once(db, GROUPS, {**names, "uptime": 0, "seen_at": clock()})
    with transaction(db):
        return _sweep(db, group, inbox, gap, is_connected)


def _sweep(
    db: Connection, group: ConsumerConfig, inbox: Inbox, gap: float, is_connected: bool
) -> bool:
    reading = select(_c.uptime, _c.seen_at, clock()).where(_c.id == group.id).with_for_update()
    uptime, seen_at, now = db.execute(reading).one()
    if is_connected:
        uptime += int(min(max(now - seen_at, 0), 2 * gap) * 1000)
        db.execute(GROUPS.update().where(_c.id == group.id).values(uptime=uptime, seen_at=clock()))
    # A relay resends a message for up to `retention` after its first try.
    inbox.expires = uptime + int(2 * (group.retention + gap) * 1000)
    ids = db.scalars(EXPIRED, {"p_group": group.id, "p_now": uptime, "p_most": SWEPT_AT_ONCE}).all()
    delete_each(db, INBOX.c.id, ids)
    return len(ids) == SWEPT_AT_ONCE
