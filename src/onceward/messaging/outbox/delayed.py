"""The messages that wait for their time, as their readers and operators ask about them."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, Double, String, bindparam, func, select

from onceward.messaging.statements import by_index
from onceward.messaging.tables import DELAYED
from onceward.storage.sql.columns import clock
from onceward.storage.sql.dialects import family

_c = DELAYED.c


class Waiting(NamedTuple):
    messages: int
    next_due_at: float
    """In seconds since the epoch."""


def is_due_within(db: Connection, topic: str, seconds: float) -> bool:
    """Return whether a message of the topic is due now or within `seconds`. It reads one row.

    To learn that nothing is left, ask this before the outbox, since a message moves that way.
    """
    return bool(db.scalar(_IS_DUE, {"p_topic": topic, "p_seconds": seconds}))


def due_topics(db: Connection, among: Collection[str] | None, seconds: float = 0) -> list[str]:
    """Return those of these topics, or of all, that have a message due within `seconds`.

    It is one statement, which reads a few index entries for each topic that has delayed messages.
    """
    if among is not None and len(among) < 2:
        return [topic for topic in among if is_due_within(db, topic, seconds)]
    query = _GROUPED_DUE if family(db.dialect) == "mysql" else _STEPPED_DUE
    found = {*filter(None, db.scalars(query, {"p_seconds": seconds}))}
    return sorted(found if among is None else found.intersection(among))


def waiting_by_topic(db: Connection) -> dict[str, Waiting]:
    """Count each topic's delayed messages. This reads an index entry for every one of them."""
    return {topic: Waiting(count, due_at) for topic, count, due_at in db.execute(_WAITING)}


def by_due_time(query: Any) -> Any:
    """Keep MySQL on the index of topics and due times, whatever its statistics say."""
    return by_index(query, DELAYED, "onceward_delayed_due_at")


def _next_due_at(topic: Any) -> Any:
    first = by_due_time(select(_c.due_at)).where(_c.topic == topic).order_by(_c.due_at).limit(1)
    return first.scalar_subquery()


def _stepped_due() -> Any:
    # From the top, because PostgreSQL's dead index entries are at the start of each topic.
    steps = select(func.max(_c.topic).label("topic")).cte("steps", recursive=True)
    before = select(func.max(_c.topic)).where(_c.topic < steps.c.topic).scalar_subquery()
    steps = steps.union_all(select(before).where(steps.c.topic.is_not(None)))
    return select(steps.c.topic).where(_next_due_at(steps.c.topic) <= _HORIZON)


_HORIZON = clock(bindparam("p_seconds", type_=Double))
_IS_DUE = select(_next_due_at(bindparam("p_topic", type_=String)) <= _HORIZON)
_STEPPED_DUE = _stepped_due()
_GROUPED_DUE = (
    by_due_time(select(_c.topic)).group_by(_c.topic).having(func.min(_c.due_at) <= _HORIZON)
)
_WAITING = select(_c.topic, func.count(), func.min(_c.due_at)).group_by(_c.topic)
