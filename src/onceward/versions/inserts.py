"""Inserting a row unless a duplicate is there."""

import functools
from typing import Any

from sqlalchemy import Connection, Insert, Table, exc
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError
from onceward.storage.sql import dialects, faults
from onceward.versions import borrowed, rows
from onceward.versions.catalog import traits_of
from onceward.versions.targets import Part, Target, Values


def insert_once(db: Session | Connection, target: Target, values: Values) -> bool:
    target.check(values)
    connection, values = borrowed.connection_of(db, target), target.for_new_row(values)
    part, family = target.parts[0], dialects.family(connection.dialect)
    # MySQL undoes only the statement that fails. Its INSERT IGNORE would cut values short.
    is_plain = family == "mysql"
    needs_savepoint = len(target.parts) > 1
    if family == "postgresql":
        traits = traits_of(connection, part.table)
        if traits.has_deferred_key:
            raise ConfigurationError(
                f"a unique key of {target.name} is INITIALLY DEFERRED, so a duplicate would show "
                "only at the commit: make it INITIALLY IMMEDIATE"
            )
        # Under a snapshot, ON CONFLICT aborts the transaction if the duplicate is newer.
        needs_savepoint |= traits.needs_plain_insert or borrowed.has_snapshot(connection)
    try:
        if needs_savepoint:
            with borrowed.savepoint(connection, target):
                _insert_parts(connection, target, values)
        elif is_plain:
            rows.execute(connection, plain(part.table), part.take(values))
        else:
            return unless_there(connection, part.table, part.take(values))
    except exc.IntegrityError as error:
        if faults.fault_of(error) is faults.Fault.DUPLICATE and (is_plain or needs_savepoint):
            return False
        raise
    return True


def unless_there(connection: Connection, table: Table, row: Values) -> bool:
    """For PostgreSQL and SQLite."""
    return (
        rows.execute(connection, _doing_nothing(table, connection.dialect.name), row).rowcount > 0
    )


def with_parents_key(part: Part, values: Values, parent: Values) -> dict[str, Any]:
    """The row of a subclass's table. `parent` is the row above it, by column key."""
    inherited = {
        column.key: parent[key.column.key]
        for column in part.table.primary_key
        for key in column.foreign_keys
        if key.column.key in parent
    }
    return part.take(values) | inherited


def _insert_parts(connection: Connection, target: Target, values: Values) -> None:
    parent: Values = {}
    for part in target.parts:
        row = with_parents_key(part, values, parent)
        made = rows.execute(connection, part.table.insert(), row).inserted_primary_key
        parent = made._mapping if made else {}


@functools.lru_cache(maxsize=1024)
def plain(table: Table) -> Insert:
    return table.insert().inline()


@functools.lru_cache(maxsize=1024)
def _doing_nothing(table: Table, family: str) -> Insert:
    start = postgresql.insert(table) if family == "postgresql" else sqlite.insert(table)
    return start.on_conflict_do_nothing().inline().execution_options(preserve_rowcount=True)
