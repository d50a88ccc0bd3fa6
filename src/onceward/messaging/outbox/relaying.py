"""A relay's transactions on the outbox. Each covers many topics with the same few statements.

A relay has one reader's row for each topic, with these positions in it:

| Column | Is the last position that |
| --- | --- |
| `position` | the broker has confirmed, with all before it |
| `offered` | may have been published |
| `marked` | Redis has noted in the stream, so that a lower mark there shows a loss |
| `resend_through` | Redis has forgotten, so that groups may have had the rows up to it |
| `backfills` | each late group has been sent, apart from the other groups |
"""

import functools
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from sqlalchemy import Connection, Double, bindparam, or_, select

from onceward.keys.identity import digest
from onceward.keys.records import new_token
from onceward.messaging import dead_letters
from onceward.messaging.dead_letters import DeadLetter
from onceward.messaging.outbox import log, readers
from onceward.messaging.outbox.readers import IS_FREE, LEASE_END, Backfill, ReaderKind, backfills_of
from onceward.messaging.statements import BulkStatement
from onceward.messaging.tables import READERS, RELAYS, AnyRow
from onceward.storage.sql.bulk import by_primary_key, update_each, upserting
from onceward.storage.sql.columns import clock
from onceward.storage.sql.dialects import family

logger = logging.getLogger("onceward")

_ROWS_AT_ONCE = 250
# A backfill has two turns for each of the live rows, so that it catches up.
_BACKFILL_TURNS = 2
# A group makes its queue a moment after it has asked for a backfill, unless it dies first.
_MISSING_QUEUE_SECONDS = 30.0
# This lease only spares duplicates: two relays that publish the same rows still keep their order.
_LEASE_SECONDS = 5.0
# However short the retention is, a row that may have been published is sent again for this long.
_MIN_RESEND_SECONDS = 3600.0


@dataclass
class Lease:
    """A topic's next rows. The relay sets the fields from `through` on as it publishes them."""

    reader: AnyRow
    """The reader's row, as it was when the lease was taken."""
    queue: str | None
    """The late group that alone gets these rows, if they are a backfill."""
    after: int
    rows: Sequence[AnyRow] = ()
    end: int = 0
    """The position to go on from once all these rows are settled."""
    is_last: bool = False
    """Whether the topic had nothing more to send."""
    is_passed_over: bool = False
    """Whether other topics' rows had filled the batch."""
    is_repeat: bool = False
    """Whether an earlier try may have published these rows."""

    through: int = 0
    """All rows up to this position are confirmed or dead."""
    marked: int | None = None
    is_whole: bool = False
    """Whether all went well, which for a backfill shows that its queue is bound."""
    has_no_queue: bool = False
    """Whether the queue of its backfill does not exist."""
    rest_is_unsent: bool = True
    dead: dict[int, DeadLetter] = field(default_factory=dict)

    @property
    def is_stale(self) -> bool:
        """Whether that try was so long ago that inboxes could have forgotten the rows."""
        return self.is_repeat and bool(self.reader.is_stale)


class Outbox:
    """The outbox as one run of a relay uses it. Each method that locks needs a transaction."""

    def __init__(self, name: str, retention: float) -> None:
        self._name, self._owner = name, new_token()
        self._given = {
            "p_name": name,
            "p_owner": self._owner,
            "p_lease": _LEASE_SECONDS,
            "p_ago": -max(retention, _MIN_RESEND_SECONDS),
        }

    def id_of(self, topic: str) -> bytes:
        return readers.id_of(ReaderKind.RELAY, self._name, topic)

    def token(self, db: Connection) -> str:
        """Return what tells this relay's messages from those of any other name or outbox."""
        id_ = digest("relay", self._name)
        stored = select(RELAYS.c.token).where(RELAYS.c.id == id_)
        while not (token := db.scalar(stored)):
            db.execute(upserting(db, RELAYS, [{"id": id_, "token": new_token()[:16]}]))
        return token  # type: ignore[no-any-return]

    def with_backlog(self, db: Connection, free_only: bool) -> Sequence[str]:
        """Return the topics that have rows to send, or only those that no other relay has."""
        return db.scalars(_with_backlog(family(db.dialect), free_only), self._given).all()

    def lease(self, db: Connection, topics: Collection[str]) -> list[Lease]:
        """Lease the next rows of those of these topics that have any and are free."""
        leases = []
        for reader in self._lock(db, topics):
            if reader.is_free:
                backfills = backfills_of(reader.backfills)
                queue = next((name for name, each in backfills.items() if each.turns), None)
                after = backfills[queue].position if queue else reader.position
                leases.append(Lease(reader, queue, after, through=after))
        if not leases:
            return []
        batches = log.read(db, {each.reader.topic: each.after for each in leases}, _ROWS_AT_ONCE)
        for each in leases:
            _fill(each, batches[each.reader.topic])
        leases = [each for each in leases if not each.is_last or each.end > each.after]
        new = [each for each in leases if each.rows and not (each.queue or each.is_repeat)]
        ours = {"owner": self._owner, "lease_until": clock(_LEASE_SECONDS)}
        offers = {each.reader.id: {"offered": each.rows[-1].position} for each in new}
        update_each(db, _c.id, offers, offered_at=clock(), **ours)
        if others := [each.reader.id for each in leases if each.reader.id not in offers]:
            _LEASE(db, others, **self._given)
        return leases

    def advance(self, db: Connection, leases: Sequence[Lease]) -> None:
        """Record how far each lease's rows are settled, and give the leases back."""
        changes, dead = {}, []
        by_topic = {each.reader.topic: each for each in leases}
        for reader in self._lock(db, by_topic):
            lease, is_ours = by_topic[reader.topic], reader.owner == self._owner
            backfills = backfills_of(reader.backfills)
            backfill = backfills.get(lease.queue or "")
            at = backfill.position if backfill else -1 if lease.queue else reader.position
            row = {name: getattr(reader, name) for name in ("position", "offered", "marked")}
            if at >= lease.after:  # or another relay has gone back meanwhile
                dead += [each for place, each in lease.dead.items() if at < place <= lease.through]
                if backfill:
                    _advance_backfill(lease, reader, backfills)
                else:
                    row["position"] = max(at, lease.through)
                    row["marked"] = lease.marked or reader.marked
                    if is_ours and lease.rest_is_unsent and not lease.is_repeat:
                        row["offered"] = lease.through
                    for each in backfills.values():
                        each.turns = _BACKFILL_TURNS
            owner = None if is_ours else reader.owner
            changes[reader.id] = row | {"owner": owner, "backfills": _as_json(backfills)}
        if dead:
            dead_letters.save_all(db, dead)
        update_each(db, _c.id, changes)

    def marks(self, db: Connection) -> dict[str, int]:
        """Return the position that the broker must still have, for each topic that it has noted."""
        return dict(db.execute(_MARKS, self._given).all())

    def go_back(self, db: Connection, marks: Mapping[str, tuple[int, int]]) -> list[str]:
        """Send again what the broker has forgotten, and return the topics in which that is so.

        Each topic has the mark that was expected and the one that was found.
        """
        changes = {}
        for reader in self._lock(db, marks):
            expected, found = marks[reader.topic]
            if reader.marked == expected:  # or another relay has seen to it
                through = max(reader.position, reader.resend_through or 0)
                back = dict.fromkeys(("position", "offered", "marked"), found)
                changes[reader.id] = back | {"resend_through": through}
        update_each(db, _c.id, changes)
        return [topic for topic in marks if self.id_of(topic) in changes]

    def start_backfill(self, db: Connection, topic: str, queue: str, max_age: float | None) -> None:
        for reader in self._lock(db, [topic]):
            old = log.last_older_than(db, {topic: reader.position}, max_age) if max_age else {}
            backfills = backfills_of(reader.backfills)
            backfills[queue] = Backfill(old.get(topic, 0), reader.now, _BACKFILL_TURNS)
            update_each(db, _c.id, {reader.id: {"backfills": _as_json(backfills)}})

    def _lock(self, db: Connection, topics: Collection[str]) -> list[AnyRow]:
        """Lock and return the topics' rows, in the order given. A forgotten relay has none."""
        ids = [self.id_of(topic) for topic in topics]
        found = {row.id: row for row in _LOCK(db, ids, **self._given)}
        return [found[id_] for id_ in ids if id_ in found]


def _fill(lease: Lease, batch: log.Batch) -> None:
    """Give a lease those rows of a batch that are published in the same way."""
    reader = lease.reader
    lease.is_repeat = not lease.queue and lease.after < reader.offered
    last = reader.position if lease.queue else reader.offered if lease.is_repeat else batch.through
    lease.rows = [row for row in batch.rows if row.position <= last]
    lease.end = min(batch.through, last)
    lease.is_passed_over = not (batch.rows or batch.is_last)
    lease.is_last = batch.is_last and lease.end == batch.through and not reader.backfills


def _advance_backfill(lease: Lease, reader: AnyRow, backfills: dict[str, Backfill]) -> None:
    backfill = backfills[queue := lease.queue or ""]
    backfill.position = max(backfill.position, lease.through)
    backfill.turns = max(backfill.turns - 1, 0) if lease.is_whole else 0
    # Live rows that may have been published were marked as not for this group.
    if lease.is_whole and backfill.position >= reader.position >= reader.offered:
        del backfills[queue]
    elif lease.has_no_queue and reader.now > backfill.asked_at + _MISSING_QUEUE_SECONDS:
        logger.warning("The queue %s asked for a backfill, and was never made", queue)
        del backfills[queue]


def _as_json(backfills: Mapping[str, Backfill]) -> str | None:
    return json.dumps(msgspec.to_builtins(backfills)) if backfills else None  # which is ASCII


@functools.cache
def _with_backlog(name: str, free_only: bool) -> Any:
    has_work = or_(readers.has_backlog(name), _c.backfills.is_not(None))
    query = select(_c.topic).select_from(readers.WITH_TOPICS).where(_IS_OURS, has_work)
    return query.where(IS_FREE) if free_only else query


_c = READERS.c
_IS_OURS = readers.is_named(ReaderKind.RELAY, bindparam("p_name"))
_IS_STALE = _c.offered_at <= clock(bindparam("p_ago", type_=Double))
_ROW = by_primary_key(
    select(READERS, _IS_STALE.label("is_stale"), IS_FREE.label("is_free"), clock().label("now"))
)
_LOCK = BulkStatement(_c.id, lambda rows: _ROW.where(rows).order_by(_c.id).with_for_update())
_LEASED = {"owner": bindparam("p_owner"), "lease_until": LEASE_END}
_LEASE = BulkStatement(
    _c.id, lambda rows: by_primary_key(READERS.update().where(rows)).values(_LEASED)
)
_MARKS = select(_c.topic, _c.marked).where(_IS_OURS, _c.marked > 0)
