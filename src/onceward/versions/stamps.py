"""The next version of a row, as SQLAlchemy's `version_id_col` would have it."""

import functools
from typing import Any

from sqlalchemy import Connection, func

from onceward.versions import rows
from onceward.versions.targets import Target, Values


@functools.lru_cache(maxsize=1024)
def check(target: Target, name: str) -> None:
    target.version_column(name)
    if not (_is_servers(target, name) or _generator(target, name)):
        target.counting_column(name)


def next_after(target: Target, name: str, old: Any) -> dict[str, Any]:
    if _is_servers(target, name):
        return {}
    generate = _generator(target, name)
    return {name: generate(old) if generate else (old or 0) + 1}


def next_unread(connection: Connection, target: Target, name: str, where: Values) -> dict[str, Any]:
    """For a write that has not read the row, and does only if a generator needs its version."""
    if _is_servers(target, name):
        return {}
    if _adds_one(target, name):
        return {name: func.coalesce(target.columns[name], 0) + 1}
    row = rows.first(connection, target, where, [name], locking=True)
    return next_after(target, name, row[0] if row else None)


def _generator(target: Target, name: str) -> Any:
    return target.mapper.version_id_generator if target.mapper and name == target.counter else None


def _is_servers(target: Target, name: str) -> bool:
    """Whether a trigger, or the database itself, changes this version."""
    column = target.columns[name]
    return _generator(target, name) is False and bool(column.system or column.server_onupdate)


def _adds_one(target: Target, name: str) -> bool:
    generate = _generator(target, name)
    return not generate or getattr(generate, "__module__", "").startswith("sqlalchemy.")
