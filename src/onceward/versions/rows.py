"""Statements for the one row that a user's key names. They are built once, and kept."""

import functools
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from sqlalchemy import ColumnElement, Connection, CursorResult, Select, bindparam, false, select

from onceward.errors import InvalidValue, NotFound
from onceward.runtime.background import TIMEOUT
from onceward.storage.sql import dialects
from onceward.versions.targets import Part, Target, Values, is_expression


def matching(
    target: Target, names: tuple[str, ...], part: Part | None = None
) -> list[ColumnElement[bool]]:
    columns = (part or target).columns
    # Named apart from the columns, whose own names SQLAlchemy keeps for SET.
    equal = [columns[name] == bindparam(f"onceward_{n}") for n, name in enumerate(names)]
    # One table of several is written by the key that a read of them all has found.
    return [*equal, *(() if part and len(target.parts) > 1 else target.of_this_class())]


def bound(where: Values) -> dict[str, Any]:
    return {f"onceward_{n}": value for n, value in enumerate(where.values())}


def selecting(target: Target, names: tuple[str, ...], *what: Any, locking: bool) -> Select[Any]:
    query = select(*what).select_from(target.source).where(*matching(target, names))
    query = query if target.is_one_row(names) else query.limit(2)
    # On PostgreSQL this lock lets rows that refer to this one be inserted.
    return query.with_for_update(key_share=True) if locking else query


@functools.lru_cache(maxsize=1024)
def selecting_all(target: Target, names: tuple[str, ...], locking: bool) -> Select[Any]:
    columns = (column.label(name) for name, column in target.columns.items())
    return selecting(target, names, *columns, locking=locking)


def one(connection: Connection, target: Target, query: Select[Any], where: Values) -> Any:
    found = connection.execute(query, bound(where)).fetchall()
    if len(found) > 1:
        raise InvalidValue(f"{target.name} has several rows with this {_names(where)}: name one")
    if not found:
        raise NotFound(f"{target.name} has no row with this {_names(where)}")
    return found[0]


def first(
    connection: Connection, target: Target, where: Values, names: Iterable[str], *, locking: bool
) -> Any:
    """Those columns of the row, or None."""
    query = selecting(target, tuple(where), *(target.columns[n] for n in names), locking=locking)
    return connection.execute(query, bound(where)).first()


def execute(
    connection: Connection, statement: Any, row: Values, parameters: Values = MappingProxyType({})
) -> CursorResult[Any]:
    """Run a kept INSERT or UPDATE with these values."""
    if any(map(is_expression, row.values())):
        return connection.execute(statement.values(row), {**parameters})
    return connection.execute(statement, {**parameters, **row})


def lock_if_sqlite(connection: Connection, target: Target) -> None:
    """It has no FOR UPDATE, only its one write lock."""
    if connection.dialect.name != "sqlite":
        return
    if dialects.sqlite_began(connection):
        connection.execute(target.parts[0].table.delete().where(false()))
    else:
        dialects.begin_sqlite_write(connection, 8 * TIMEOUT)


def _names(where: Values) -> str:
    # Not the values, which may be personal.
    return " and ".join(where)
