"""A relay's turn at one topic: taking the next rows, and recording what came of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, Double, bindparam, select

from onceward.messaging import dead_letters
from onceward.messaging.outbox import log
from onceward.messaging.outbox.readers import HAS_NEWS, IS_FREE, LEASE_END, THE_READER
from onceward.messaging.statements import Among
from onceward.messaging.tables import READERS, AnyRow
from onceward.storage.sql.columns import clock

_AT_ONCE = 250
# Only to spare duplicates: two relays that publish the same rows still keep their order.
_LEASE = 5.0
_MIN_DOUBT = 3600.0

_c = READERS.c
_WAITING = Among(_c.id, lambda rows: select(_c.topic).where(rows, HAS_NEWS))
_OURS = Among(_c.id, lambda rows: select(_c.topic).where(rows, IS_FREE, HAS_NEWS))
_IS_STALE = _c.offered_at <= clock(bindparam("p_ago", type_=Double))
_LOCK = select(_c.position, _c.offered, _IS_STALE, IS_FREE).where(THE_READER).with_for_update()
_LEASED = (
    READERS.update().where(THE_READER).values(owner=bindparam("p_owner"), lease_until=LEASE_END)
)
_OFFER = _LEASED.values(offered=bindparam("p_offered"), offered_at=clock())
_HOLDING = select(_c.position, _c.owner).where(THE_READER).with_for_update()
_SETTLE = READERS.update().where(THE_READER)


@dataclass
class Offer:
    rows: Sequence[AnyRow]
    is_repeat: bool
    """An earlier try may have published them."""
    is_stale: bool
    """That was so long ago that inboxes could have forgotten them."""


def waiting(db: Connection, readers: Sequence[bytes], owner: str | None) -> Sequence[str]:
    """The topics that have a backlog; with an `owner`, only those that no other relay is at."""
    query = _OURS if owner else _WAITING
    return query(db, readers, p_owner=owner).scalars().all()


def take(db: Connection, reader: bytes, topic: str, owner: str, retention: float) -> Offer | None:
    """In a transaction."""
    given = {"p_reader": reader, "p_owner": owner, "p_lease": _LEASE}
    found = db.execute(_LOCK, given | {"p_ago": -max(retention, _MIN_DOUBT)}).first()
    if not found:  # it was forgotten, and will register again
        return None
    position, offered, is_stale, is_free = found
    if not (is_free and (rows := log.read(db, topic, position, _AT_ONCE))):
        return None
    if repeated := [row for row in rows if row.position <= offered]:
        db.execute(_LEASED, given)
        return Offer(repeated, True, bool(is_stale))
    db.execute(_OFFER, given | {"p_offered": rows[-1].position})
    return Offer(rows, False, False)


def settle(
    db: Connection,
    reader: bytes,
    owner: str,
    through: int,
    dead: dict[int, dead_letters.DeadLetter],
    rest_is_unsent: bool,
) -> None:
    """In a transaction. All rows up to `through` are confirmed or dead."""
    if not (found := db.execute(_HOLDING, {"p_reader": reader}).first()):
        return
    for position, letter in dead.items():
        if found.position < position <= through:
            dead_letters.dead_letter(db, letter)
    changes: dict[str, object] = {"position": max(found.position, through)}
    if found.owner == owner:
        changes |= {"owner": None} | ({"offered": through} if rest_is_unsent else {})
    db.execute(_SETTLE, {"p_reader": reader, **changes})
