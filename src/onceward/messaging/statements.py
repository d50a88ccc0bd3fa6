"""Statements on many rows at once, in the form that each database plans well."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import (
    ARRAY,
    Column,
    ColumnElement,
    Connection,
    CursorResult,
    String,
    any_,
    bindparam,
    cast,
    false,
)

from onceward.storage.sql import dialects


class BulkStatement:
    """A statement on the rows whose `column` is one of the numbers or digests in a call.

    `make` builds the statement from the condition that selects those rows.
    """

    def __init__(self, column: Column[Any], make: Callable[[ColumnElement[bool]], Any]) -> None:
        self._listed = make(column.in_(bindparam("p_among", expanding=True)))
        self._array = make(column == any_(array_of(column)))
        self._none = make(false())  # blob_in says why an empty list needs this

    def __call__(self, db: Connection, keys: Sequence[Any], **given: Any) -> CursorResult[Any]:
        if db.dialect.name == "postgresql":
            return db.execute(self._array, given | as_array(keys))
        return db.execute(self._listed if keys else self._none, given | {"p_among": keys})


def array_of(column: Column[Any]) -> ColumnElement[Any]:
    """Return PostgreSQL's array of keys. A literal is quick to send, and is planned anew."""
    return cast(bindparam("p_among", type_=String, literal_execute=True), ARRAY(column.type))


def as_array(keys: Sequence[bytes] | Sequence[int]) -> dict[str, str]:
    """Return the parameter that `array_of` reads."""
    items = (rf"\\x{key.hex()}" if isinstance(key, bytes) else f"{key:d}" for key in keys)
    return {"p_among": f"{{{','.join(items)}}}"}


def by_primary_key(statement: Any) -> Any:
    """Keep MySQL from scanning a small table, and so waiting for rows that others have locked."""
    where = [] if statement.is_dml else statement.columns_clause_froms
    for name in ("mysql", "mariadb"):
        statement = statement.with_hint(*where, text="FORCE INDEX (PRIMARY)", dialect_name=name)
    return statement


def delete_each(connection: Connection, column: Column[Any], keys: Sequence[object]) -> None:
    # MySQL's DELETE takes no index hint, and only a single key makes it use the index.
    if keys and dialects.family(connection.dialect) == "mysql":
        one = column.table.delete().where(column == bindparam("p_key"))
        connection.execute(one, [{"p_key": key} for key in keys])
    elif keys:
        connection.execute(column.table.delete().where(column.in_(keys)))
