"""A topic's rows as a log that can be followed.

Row numbers commit out of order, so a reader that followed them would skip a late transaction.
Readers follow positions instead, which they hand out themselves: under the topic's lock, and only
to rows that have committed.
"""

from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, bindparam, func, select

from onceward.messaging.database import Among, by_key
from onceward.messaging.message import Message, decode
from onceward.messaging.tables import OUTBOX, TOPICS, AnyRow

_PLACED_AT_ONCE = 500

_c = OUTBOX.c
_OF_TOPIC = _c.topic == bindparam("p_topic")
_THE_TOPIC = TOPICS.c.topic == bindparam("p_topic")
_HEAD = select(TOPICS.c.head).where(_THE_TOPIC).with_for_update()
_MOVE_HEAD = TOPICS.update().where(_THE_TOPIC).values(head=bindparam("p_head"))
# Not "= 0", which lets PostgreSQL walk the primary key through all the rows that are placed.
_UNPLACED = select(_c.number).where(_OF_TOPIC, _c.position <= 0).order_by(_c.position, _c.number)
_UNPLACED = _UNPLACED.limit(_PLACED_AT_ONCE)
_SHIFTED = _c.number + bindparam("p_shift", type_=BigInteger)
_PLACE = Among(
    _c.number, lambda rows: by_key(OUTBOX.update().where(rows).values(position=_SHIFTED))
)
_READ = select(_c.position, _c.id, _c.body, _c.partition_key, _c.headers).where(_OF_TOPIC)
_AFTER = _READ.where(_c.position > bindparam("p_after")).order_by(_c.position)
_AFTER = _AFTER.limit(bindparam("p_most"))
_AT = Among(_c.position, lambda rows: _READ.where(rows).order_by(_c.position))
_NEXT_TOPIC = select(func.min(_c.topic)).where(_c.topic > bindparam("p_topic"))


def read(connection: Connection, topic: str, after: int, most: int) -> Sequence[AnyRow]:
    """In a transaction."""
    given = {"p_topic": topic, "p_after": after, "p_most": most}
    head = connection.execute(_HEAD, given).scalar_one()
    if head - after < most and (numbers := connection.scalars(_UNPLACED, given).all()):
        shift = head + 1 - numbers[0]
        _PLACE(connection, numbers, p_shift=shift)
        connection.execute(_MOVE_HEAD, {"p_topic": topic, "p_head": numbers[-1] + shift})
    return connection.execute(_AFTER, given).all()


def read_at(connection: Connection, topic: str, positions: Sequence[int]) -> Sequence[AnyRow]:
    return _AT(connection, positions, p_topic=topic).all()


def message_of(topic: str, row: AnyRow) -> tuple[Message, str | None]:
    # SQLite keeps text as text, even in a column of bytes.
    _, id_, body, key, headers = row
    body, key = (part.encode() if isinstance(part, str) else part for part in (body, key))
    return decode(topic, id_, body, key, headers)


def topics(connection: Connection) -> list[str]:
    """By one step in the index for each, however long their backlogs."""
    found = [""]
    while topic := connection.scalar(_NEXT_TOPIC, {"p_topic": found[-1]}):
        found.append(topic)
    return found[1:]
