"""A topic's rows as a log that can be followed.

Row numbers commit out of order, so a reader that followed them would skip a late transaction.
Readers follow positions instead, which they hand out themselves: under the topic's lock, and only
to rows that have committed.
"""

import itertools
from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, bindparam, func, select

from onceward.messaging.message import BATCH_BYTES, Message, decode
from onceward.messaging.statements import BulkStatement, by_primary_key
from onceward.messaging.tables import OUTBOX, TOPICS, AnyRow

_POSITIONS_AT_ONCE = 500

_c = OUTBOX.c
_OF_TOPIC = _c.topic == bindparam("p_topic")
_IS_THE_TOPIC = TOPICS.c.topic == bindparam("p_topic")
_LOCK_HEAD = select(TOPICS.c.head).where(_IS_THE_TOPIC).with_for_update()
_MOVE_HEAD = TOPICS.update().where(_IS_THE_TOPIC).values(head=bindparam("p_head"))
# Not "= 0", which lets PostgreSQL walk the primary key through all rows that have a position.
_WITHOUT_POSITION = (
    select(_c.number)
    .where(_OF_TOPIC, _c.position <= 0)
    .order_by(_c.position, _c.number)
    .limit(_POSITIONS_AT_ONCE)
)
_SHIFTED = _c.number + bindparam("p_shift", type_=BigInteger)
_SET_POSITIONS = BulkStatement(
    _c.number, lambda rows: by_primary_key(OUTBOX.update().where(rows).values(position=_SHIFTED))
)
_READ = select(_c.position, _c.id, _c.body, _c.partition_key, _c.headers).where(_OF_TOPIC)
_READ = _READ.order_by(_c.position)
_SIZES = select(_c.position, func.length(_c.body)).where(_OF_TOPIC).order_by(_c.position)
_IS_AFTER = _c.position > bindparam("p_after")
_SIZES_AFTER = _SIZES.where(_IS_AFTER).limit(bindparam("p_limit"))
_BETWEEN = _READ.where(_IS_AFTER, _c.position <= bindparam("p_last"))
_SIZES_AT = BulkStatement(_c.position, _SIZES.where)
_AT = BulkStatement(_c.position, _READ.where)
_NEXT_TOPIC = select(func.min(_c.topic)).where(_c.topic > bindparam("p_topic"))


def read(db: Connection, topic: str, after: int, limit: int) -> Sequence[AnyRow]:
    """Give new rows positions, and return the rows past `after`. Call it in a transaction."""
    given = {"p_topic": topic, "p_after": after, "p_limit": limit}
    head = db.execute(_LOCK_HEAD, given).scalar_one()
    sizes = db.execute(_SIZES_AFTER, given).all() if head > after else []
    if len(sizes) < limit and (numbers := db.scalars(_WITHOUT_POSITION, given).all()):
        shift = head + 1 - numbers[0]
        _SET_POSITIONS(db, numbers, p_shift=shift)
        db.execute(_MOVE_HEAD, {"p_topic": topic, "p_head": numbers[-1] + shift})
        sizes = db.execute(_SIZES_AFTER, given).all()
    if not sizes:
        return []
    return db.execute(_BETWEEN, given | {"p_last": _positions_that_fit(sizes)[-1]}).all()


def read_at(db: Connection, topic: str, positions: Sequence[int]) -> Sequence[AnyRow]:
    """Return the rows at the first of these positions, as many as fit in one batch."""
    sizes = _SIZES_AT(db, positions, p_topic=topic).all()
    return _AT(db, _positions_that_fit(sizes), p_topic=topic).all()


def _positions_that_fit(sizes: Sequence[AnyRow]) -> list[int]:
    totals = itertools.accumulate((size for _, size in sizes), initial=0)
    return [row[0] for row, before in zip(sizes, totals, strict=False) if before < BATCH_BYTES]


def message_of(topic: str, row: AnyRow) -> tuple[Message, str | None]:
    _, id_, body, key, headers = row
    return decode(topic, id_, _as_bytes(body), None if key is None else _as_bytes(key), headers)


def _as_bytes(value: object) -> bytes:
    # SQLite keeps text and numbers as they are, even in a column of bytes.
    return value if isinstance(value, bytes) else str(value).encode()


def topics(db: Connection) -> list[str]:
    """Return the outbox's topics, with one step in the index for each, whatever its backlog."""
    found = [""]
    while topic := db.scalar(_NEXT_TOPIC, {"p_topic": found[-1]}):
        found.append(topic)
    return found[1:]
