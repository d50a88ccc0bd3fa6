"""The counters of sequences, Snowflake workers and stocks. A stock's writers lock its counter."""

import functools

from sqlalchemy import Connection, Insert, bindparam, func, select
from sqlalchemy.dialects import mysql, postgresql, sqlite

from onceward.coordination.backends import Name, Window
from onceward.coordination.sql.tables import COUNTERS
from onceward.storage.sql import columns, dialects
from onceward.versions import insert_once

_value = COUNTERS.c.value
_THE_ROW = COUNTERS.c.id == bindparam("p_id")
_READ = select(_value, columns.clock()).where(_THE_ROW)
_SET = COUNTERS.update().where(_THE_ROW, _value == bindparam("p_seen"))


def add(connection: Connection, kind: str, name: Name, amount: int) -> int:
    """Add to a counter, which is made if missing, and return its value. This locks its row."""
    family = dialects.family(connection.dialect)
    row = {"id": name.id, "kind": kind, "name": name.text, "amount": amount}
    result = connection.execute(_adding(family), row)
    if family == "sqlite":  # the caller has the write lock, so this read is current
        result = connection.execute(_READ, {"p_id": name.id})
    if family != "mysql":
        return int(result.scalar_one())
    # MySQL has no RETURNING. An update reports the value plus 1, to differ from an insert's 0.
    return result.lastrowid - 1 if result.lastrowid else amount


def lease_worker(connection: Connection, worker: int, not_before: int, span: int) -> Window | None:
    name = Name.of("worker", worker)
    if not (row := connection.execute(_READ, {"p_id": name.id}).first()):
        made = {"id": name.id, "kind": "worker", "name": name.text, "value": 0}
        insert_once(connection, COUNTERS, made)
        row = connection.execute(_READ, {"p_id": name.id}).one()
    taken_until, now = row[0], int(row[1] * 1000)
    start = max(now + 1, not_before)
    taking = {"p_id": name.id, "p_seen": taken_until, "value": start + span}
    if taken_until > start or not connection.execute(_SET, taking).rowcount:
        return None
    return Window(now, start, start + span)


@functools.cache
def _adding(family: str) -> Insert:
    amount = bindparam("amount", type_=_value.type)
    if family == "mysql":
        start = mysql.insert(COUNTERS).values(value=amount)
        return start.on_duplicate_key_update(value=func.last_insert_id(_value + amount + 1) - 1)
    statement = (
        (postgresql if family == "postgresql" else sqlite)
        .insert(COUNTERS)
        .values(value=amount)
        .on_conflict_do_update(index_elements=["id"], set_={"value": _value + amount})
    )
    return statement.returning(_value) if family == "postgresql" else statement  # type: ignore[no-any-return]
