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

# MariaDB makes a join of a longer list, and may then scan the table.
MAX_LISTED = 999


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
    """Delete rows by their primary key, a number or a digest, and wait for no other row's lock."""
    for start in range(0, len(keys), MAX_LISTED):
        some = keys[start : start + MAX_LISTED]
        if dialects.family(connection.dialect) == "mysql":
            connection.exec_driver_sql(_delete_by_join(connection, column, some))
        else:
            connection.execute(column.table.delete().where(column.in_(some)))


def _delete_by_join(connection: Connection, column: Column[Any], keys: Sequence[object]) -> str:
    """Return MySQL's DELETE. Given a list of keys, it scans a small table in spite of any hint."""
    quote = connection.dialect.identifier_preparer.quote_identifier
    names = connection.schema_for_object(column.table), column.table.name
    table = ".".join(map(quote, filter(None, names)))
    literals = (f"x'{key.hex()}'" if isinstance(key, bytes) else f"{key:d}" for key in keys)
    listed = " UNION ALL ".join(f"SELECT {literal} AS k" for literal in literals)
    return (
        f"DELETE {table} FROM ({listed}) AS listed "
        f"STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {table}.{quote(column.name)} = listed.k"
    )
