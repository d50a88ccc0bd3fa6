"""The next version of a row, as SQLAlchemy's `version_id_col` would have it."""

from typing import Any

from sqlalchemy import Integer, func

from onceward.versions.targets import Target, plain_type


def _generator(target: Target, name: str) -> Any:
    return target.mapper.version_id_generator if target.mapper and name == target.counter else None


def is_servers(target: Target, name: str) -> bool:
    """Whether a trigger, or the database itself, changes this version."""
    column = target.version_column(name)
    return _generator(target, name) is False and bool(column.system or column.server_onupdate)


def check(target: Target, name: str) -> None:
    if not (is_servers(target, name) or _generator(target, name)):
        target.counting_column(name)


def next_after(target: Target, name: str, old: Any) -> dict[str, Any]:
    if is_servers(target, name):
        return {}
    generate = _generator(target, name)
    return {name: generate(old) if generate else (old or 0) + 1}


def next_in_sql(target: Target, name: str) -> dict[str, Any]:
    """For a statement that has not read the row."""
    column, generate = target.columns[name], _generator(target, name)
    if generate is False and (column.system or column.server_onupdate):
        return {}
    if generate and not isinstance(plain_type(column), Integer):
        return {name: generate(None)}
    return {name: func.coalesce(column, 0) + 1}
