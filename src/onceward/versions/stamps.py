"""The next version of a row, as SQLAlchemy's `version_id_col` would have it."""

import functools
from typing import Any, Literal, TypeAlias

from sqlalchemy import Column, ColumnElement, Connection, case, func, literal_column

from onceward.errors import ConfigurationError
from onceward.versions import rows
from onceward.versions.targets import Target, Values, holds_numbers

# A column's name, None for the default column, or False for no version at all.
VersionOption: TypeAlias = str | Literal[False] | None


def check(target: Target, name: str) -> None:
    target.version_column(name)
    if not (_is_servers(target, name) or _generator(target, name)):
        target.counting_column(name)


def check_option(version: object) -> None:
    if not (version is None or version is False or (isinstance(version, str) and version)):
        raise ConfigurationError(f"version is a column's name, or False, not {version!r}")


def next_after(target: Target, name: str, old: Any) -> dict[str, Any]:
    if _is_servers(target, name):
        return {}
    generate = _generator(target, name)
    return {name: generate(old) if generate else (old or 0) + 1}


@functools.lru_cache(maxsize=1024)
def counted(target: Target, *names: str | None) -> tuple[str, ...]:
    """Those of these versions that a statement can raise without having read the row."""
    return tuple(
        name
        for name in dict.fromkeys(names)
        if name and _adds_one(target, name) and not _is_servers(target, name)
    )


def one_more(column: Column[Any], given: Any = None) -> ColumnElement[Any]:
    """The column's next version. One that the caller has `given` is taken only if it is higher."""
    old = func.coalesce(column, literal_column("0"))
    following = old + literal_column("1")
    return following if given is None else case((old < given, given), else_=following)


def generated(
    connection: Connection, target: Target, where: Values, values: Values
) -> dict[str, Any]:
    """The next version from a class's own `version_id_generator`, which needs the current one."""
    name = target.counter
    if not name or name in values or not _generator(target, name) or _adds_one(target, name):
        return {}
    row = rows.first(connection, target, where, [name], locking=True)
    return next_after(target, name, row[0] if row else None)


def _generator(target: Target, name: str) -> Any:
    return target.mapper.version_id_generator if target.mapper and name == target.counter else None


def _is_servers(target: Target, name: str) -> bool:
    """Whether a trigger, or the database itself, changes this version."""
    column = target.columns[name]
    return _generator(target, name) is False and bool(column.system or column.server_onupdate)


def _adds_one(target: Target, name: str) -> bool:
    if generate := _generator(target, name):
        return getattr(generate, "__module__", "").startswith("sqlalchemy.")
    return holds_numbers(target.columns[name])
