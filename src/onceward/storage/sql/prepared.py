"""Running a fixed statement without SQLAlchemy's per-call compile and cache work."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import Connection, Dialect
from sqlalchemy.sql.dml import UpdateBase

from onceward.storage.sql.batches import sqlalchemys_errors

_Plan = tuple[str, list[tuple[str, Callable[[Any], Any] | None]]]
_plans: weakref.WeakKeyDictionary[Dialect, dict[UpdateBase, _Plan]] = weakref.WeakKeyDictionary()


def write(
    connection: Connection, statement: UpdateBase, values: Mapping[str, Any], prefix: str = ""
) -> int:
    """Return the number of rows written. `prefix` is SQL, and rules out a schema translation."""
    dialect = connection.dialect
    if connection.get_execution_options().get("schema_translate_map"):
        return connection.execute(statement, values).rowcount
    plans = _plans.get(dialect) or _plans.setdefault(dialect, {})
    text, binds = plans.get(statement) or plans.setdefault(statement, _plan(statement, dialect))
    text = prefix + text
    parameters = [convert(values[name]) if convert else values[name] for name, convert in binds]
    if dialect.positional:
        return connection.exec_driver_sql(text, tuple(parameters)).rowcount
    named = {name: value for (name, _), value in zip(binds, parameters, strict=True)}
    if dialect.driver == "psycopg" and not dialect.is_async and connection.in_transaction():
        return _on_kept_cursor(connection, text, named)
    return connection.exec_driver_sql(text, named).rowcount


def _on_kept_cursor(connection: Connection, text: str, values: dict[str, Any]) -> int:
    """psycopg looks up adapters anew for each cursor, so each statement keeps one."""
    pooled = connection.connection
    cursor = pooled.info.get(text) or pooled.info.setdefault(text, pooled.cursor())
    with sqlalchemys_errors(connection):
        cursor.execute(text, values)
    return int(cursor.rowcount)


def _plan(statement: UpdateBase, dialect: Dialect) -> _Plan:
    compiled: Any = statement.compile(dialect=dialect)
    names = compiled.positiontup if dialect.positional else set(compiled.bind_names.values())
    types = {name: compiled.binds[name].type.dialect_impl(dialect) for name in names}
    return compiled.string, [(name, types[name].bind_processor(dialect)) for name in names]
