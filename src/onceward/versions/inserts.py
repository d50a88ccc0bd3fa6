"""Inserting a row unless a duplicate is there."""

import functools
from typing import Any

from sqlalchemy import Connection, Insert, Table, exc
from sqlalchemy.dialects import mysql, sqlite
from sqlalchemy.dialects.postgresql import insert as postgresql_insert
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError
from onceward.storage.sql import dialects, faults
from onceward.versions import postgresql, sessions
from onceward.versions.targets import Part, Target, Values, execute

# Each database's own INSERT, which knows its clause for a duplicate.
INSERTS: dict[str, Any] = {
    "mysql": mysql.insert,
    "postgresql": postgresql_insert,
    "sqlite": sqlite.insert,
}


def insert_once(db: Session | Connection, target: Target, values: Values) -> bool:
    values = target.checked(values)
    connection = sessions.connection_of(db, target)
    values = target.for_insert(connection, values)
    part, family = target.parts[0], dialects.family(connection.dialect)
    # MySQL undoes only the statement that fails. Its INSERT IGNORE would cut values short.
    is_plain = family == "mysql"
    needs_savepoint = len(target.parts) > 1
    if family == "postgresql":
        constraints = postgresql.constraints_of(connection, part.table)
        if constraints.has_deferred_key:
            raise ConfigurationError(
                f"a unique key of {target.name} is INITIALLY DEFERRED, so a duplicate would show "
                "only at the commit: make it INITIALLY IMMEDIATE"
            )
        # Under a snapshot, ON CONFLICT aborts the transaction if the duplicate is newer.
        needs_savepoint |= constraints.needs_plain_insert or postgresql.has_snapshot(connection)
    try:
        if needs_savepoint:
            with sessions.savepoint(connection, target):
                _insert_parts(connection, target, values)
        elif is_plain:
            execute(connection, plain_insert(part.table), part.row_of(values))
        else:
            return insert_if_absent(connection, part.table, part.row_of(values))
    except exc.IntegrityError as error:
        if faults.fault_of(error) is faults.Fault.DUPLICATE and (is_plain or needs_savepoint):
            return False
        raise
    return True


def insert_if_absent(connection: Connection, table: Table, row: Values) -> bool:
    """Insert with ON CONFLICT DO NOTHING, which MySQL lacks. Return whether it was inserted."""
    return (
        execute(connection, _insert_or_do_nothing(table, connection.dialect.name), row).rowcount > 0
    )


def with_parents_key(part: Part, values: Values, parent: Values) -> dict[str, Any]:
    """Return the row of a subclass's table. `parent` is the row above it, by column key."""
    inherited = {
        column.key: parent[key.column.key]
        for column in part.table.primary_key
        for key in column.foreign_keys
        if key.column.key in parent
    }
    return part.row_of(values) | inherited


def _insert_parts(connection: Connection, target: Target, values: Values) -> None:
    parent: Values = {}
    for part in target.parts:
        row = with_parents_key(part, values, parent)
        made = execute(connection, part.table.insert(), row).inserted_primary_key
        parent = made._mapping if made else {}


@functools.lru_cache(maxsize=1024)
def plain_insert(table: Table) -> Insert:
    return table.insert().inline()


@functools.lru_cache(maxsize=1024)
def _insert_or_do_nothing(table: Table, family: str) -> Insert:
    statement: Insert = INSERTS[family](table).on_conflict_do_nothing()
    return statement.inline().execution_options(preserve_rowcount=True)
