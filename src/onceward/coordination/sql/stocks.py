"""Stocks in SQL. Every writer first locks the stock's counter, in a short transaction."""

from typing import Any

from sqlalchemy import Connection, Float, bindparam, select

from onceward.coordination.backends import Name
from onceward.coordination.entries import MOVES, EntryState, Event, StockCommand, StockEntry
from onceward.coordination.sql import counters
from onceward.coordination.sql.tables import COUNTERS, ENTRIES
from onceward.keys.identity import digest, readable
from onceward.storage.sql.columns import clock

_BATCH_SIZE = 2000

_c = ENTRIES.c
_IS_DUE = _c.lapses_at <= clock()
_READ = select(_c.state, _c.quantity, _IS_DUE).where(_c.id == bindparam("p_id"))
_INSERT = ENTRIES.insert().values(lapses_at=clock(bindparam("p_lapse", type_=Float))).inline()
_MOVE = ENTRIES.update().where(_c.id == bindparam("p_id")).values(lapses_at=None)
_DUE = select(_c.id, _c.quantity).where(_c.stock == bindparam("p_id"), _IS_DUE).limit(_BATCH_SIZE)
_AVAILABLE = select(
    _DUE.limit(None).exists(),
    select(COUNTERS.c.value).where(COUNTERS.c.id == bindparam("p_id")).scalar_subquery(),
)


def apply(connection: Connection, name: Name, command: StockCommand) -> StockEntry | None:
    """Apply the command. Return None if reservations lapsed and it must be called again."""
    count, id_ = counters.add(connection, "stock", name, 0), digest(name.id, command.key)
    row: Any = connection.execute(_READ, {"p_id": id_}).first() or ("absent", 0, False)
    entry = StockEntry(EntryState(row[0]), row[1])
    if not (move := MOVES.get((entry.state, Event.LAPSE if row[2] else command.event))):
        return entry
    is_new, (state, sign) = entry.state is EntryState.ABSENT, move
    quantity = command.quantity if is_new else entry.quantity
    if count + sign * quantity < 0:
        return None if _let_lapse(connection, name) else entry
    if is_new:
        text = readable(raw := command.key[1:])
        exact = None if text.encode() == raw else raw
        about = {"stock": name.id, "key": text, "exact_key": exact, "quantity": quantity}
        made = {"id": id_, "state": str(state), "p_lapse": command.lapse or None, **about}
        connection.execute(_INSERT, made)
    else:
        connection.execute(_MOVE, {"p_id": id_, "state": str(state)})
    if sign:
        counters.add(connection, "stock", name, sign * quantity)
    return StockEntry(state, quantity)


def available(connection: Connection, name: Name) -> int | None:
    """Return the count, or None if reservations must lapse first."""
    is_any_due, count = connection.execute(_AVAILABLE, {"p_id": name.id}).one()
    return None if is_any_due else int(count or 0)


def lapse_some(connection: Connection, name: Name) -> None:
    counters.add(connection, "stock", name, 0)
    _let_lapse(connection, name)


def page(connection: Connection, name: Name, after: bytes) -> list[Any]:
    mine = _c.stock == name.id, _c.state != str(EntryState.ADDED), _c.id > after
    query = select(_c.id, _c.key, _c.exact_key, _c.state, _c.quantity).where(*mine)
    return list(connection.execute(query.order_by(_c.id).limit(10 * _BATCH_SIZE)))


def delete(connection: Connection, name: Name) -> bool:
    counters.add(connection, "stock", name, 0)
    connection.execute(ENTRIES.delete().where(_c.stock == name.id))
    connection.execute(COUNTERS.delete().where(COUNTERS.c.id == name.id))
    return True


def _let_lapse(connection: Connection, name: Name) -> bool:
    if due := connection.execute(_DUE, {"p_id": name.id}).all():
        state, sign = MOVES[EntryState.RESERVED, Event.LAPSE]
        lapsing = ENTRIES.update().where(_c.id.in_([row.id for row in due]))
        connection.execute(lapsing.values(state=str(state), lapses_at=None))
        counters.add(connection, "stock", name, sign * sum(row.quantity for row in due))
    return bool(due)
