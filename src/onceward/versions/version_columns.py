"""Which columns can hold a row's version, and its next value as `version_id_col` would have it."""

import functools
from typing import Any, Literal, TypeAlias

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Date,
    DateTime,
    Time,
    case,
    func,
    literal_column,
)

from onceward.errors import ConfigurationError
from onceward.versions.targets import Target, Values

# A column's name, None for the default column, or False for no version at all.
VersionOption: TypeAlias = str | Literal[False] | None


def check_option(version: object) -> None:
    if not (version is None or version is False or (isinstance(version, str) and version)):
        raise ConfigurationError(f"version is a column's name, or False, not {version!r}")


def check(target: Target, name: str, *, is_ordered: bool = False) -> None:
    """Raise unless this column can be a version. `is_ordered` says that we compare it with `<`."""
    if name not in target.columns:
        raise ConfigurationError(
            f"{target.name} has no column {name!r}: add an integer one, or name it in version="
        )
    if isinstance(target.type_of(name), DateTime | Date | Time):
        raise ConfigurationError(
            f"{target.name}.{name} is a timestamp, which cannot be a version: two writes can "
            "fall in one tick, and clocks go back, so an update would be lost. Use an integer"
        )
    needs_numbers = is_ordered or not (_is_set_by_server(target, name) or _generator(target, name))
    if needs_numbers and not target.holds_numbers(name):
        raise ConfigurationError(f"{target.name}.{name} must be an integer to be a version")


def next_after(target: Target, name: str, old: Any) -> dict[str, Any]:
    """Return the values that take this version from `old` to its next."""
    if _is_set_by_server(target, name):
        return {}
    generate = _generator(target, name)
    return {name: generate(old) if generate else (old or 0) + 1}


@functools.lru_cache(maxsize=1024)
def incrementable(target: Target, *names: str | None) -> tuple[str, ...]:
    """Return those of these versions that a statement can raise without having read the row."""
    return tuple(
        name
        for name in dict.fromkeys(names)
        if name and _adds_one(target, name) and not _is_set_by_server(target, name)
    )


def increment(column: Column[Any], given: Any = None) -> ColumnElement[Any]:
    """Return the SQL for the column's next version. A `given` one is taken if it is higher."""
    old = func.coalesce(column, literal_column("0"))
    following = old + literal_column("1")
    return following if given is None else case((old < given, given), else_=following)


def from_generator(
    connection: Connection, target: Target, where: Values, values: Values
) -> dict[str, Any]:
    """Lock the row and return its next version, if its class has its own `version_id_generator`."""
    name = target.mapper_version
    if not name or name in values or not _generator(target, name) or _adds_one(target, name):
        return {}
    row = target.first(connection, where, [name], locking=True)
    return next_after(target, name, row[0] if row else None)


def _generator(target: Target, name: str) -> Any:
    mapper = target.mapper
    return mapper.version_id_generator if mapper and name == target.mapper_version else None


def _is_set_by_server(target: Target, name: str) -> bool:
    """Whether a trigger, or the database itself, changes this version."""
    column = target.columns[name]
    return _generator(target, name) is False and bool(column.system or column.server_onupdate)


def _adds_one(target: Target, name: str) -> bool:
    if generate := _generator(target, name):
        return getattr(generate, "__module__", "").startswith("sqlalchemy.")
    return target.holds_numbers(name)
