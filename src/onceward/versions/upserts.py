"""Inserting a row, or updating the one with its primary key, in one statement."""

import functools
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Insert,
    Table,
    and_,
    bindparam,
    case,
    func,
    literal_column,
    or_,
    select,
    true,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError, InvalidValue
from onceward.storage.sql import dialects
from onceward.versions import borrowed, inserts, rows, stamps
from onceward.versions.catalog import traits_of
from onceward.versions.mirrors import Mirror
from onceward.versions.stamps import VersionOption
from onceward.versions.targets import Part, Target, Values, is_expression

# MySQL counts one row for an insert and for an update that changes nothing, so the statement
# reports through LAST_INSERT_ID, with numbers that no real id reaches.
_WRITTEN, _OLDER, _CLASH = range((1 << 63) - 4, (1 << 63) - 1)
_KEY = "onceward_key"


def upsert(db: Session | Connection, target: Target, values: Values, option: VersionOption) -> bool:
    target.check(values)
    stamps.check_option(option)
    version = option or None
    if not target.key:
        raise ConfigurationError(f"{target.name} has no primary key for upsert to match")
    if version:
        target.counting_column(version)
    for name in (*target.key, version) if version else target.key:
        if values.get(name) is None or is_expression(values[name]):
            raise InvalidValue(f"upsert needs a plain value for {target.name}.{name}")
    for name, value in values.items():
        if is_expression(value) and select(value).columns_clause_froms:
            raise InvalidValue(
                f"the value for {name} reads a column, which a new row does not have"
            )
    connection, new = borrowed.connection_of(db, target), target.for_new_row(values)
    changes, where = dict(values), {name: values[name] for name in target.key}
    _refuse_other_class(connection, target, where)
    mirror = Mirror(db, connection, target, where)
    raised: tuple[str, ...] = ()
    # Given only the key, it updates nothing. A version that guards the write rises with it.
    if option is not False and len(values) > len(where) and version != target.version:
        raised = stamps.counted(target, target.version)
        changes |= stamps.generated(connection, target, where, values)
    if len(target.parts) == 1:
        is_written = _upsert(connection, target, target.parts[0], new, changes, version, raised)
    else:
        with borrowed.savepoint(connection, target):
            is_written = _upsert_parts(connection, target, new, changes, version, raised)
    if is_written:
        mirror.refresh(changes)
    return is_written


def _refuse_other_class(connection: Connection, target: Target, where: Values) -> None:
    for is_ours in target.of_this_class():
        columns = target.parts[0].columns
        the_row = (columns[name] == value for name, value in where.items())
        if connection.execute(select(columns[target.key[0]]).where(*the_row, ~is_ours)).first():
            raise InvalidValue(f"the row with this key is not a {target.name}")


def _upsert_parts(
    connection: Connection,
    target: Target,
    new: Values,
    changes: Values,
    version: str | None,
    raised: tuple[str, ...],
) -> bool:
    base, *others = target.parts
    if version and version not in base.columns:
        raise ConfigurationError(f"the version of {target.name} must be in its base class's table")
    is_written = _upsert(connection, target, base, new, changes, version, raised)
    if version and not is_written:
        return False
    parent = base.take(new)
    for part in others:
        parent = inserts.with_parents_key(part, new, parent)
        key = {target.name_of(column): parent[column.key] for column in part.table.primary_key}
        is_written |= _upsert(connection, target, part, {**new, **key}, changes, None, raised)
    return is_written


def _upsert(
    connection: Connection,
    target: Target,
    part: Part,
    new: Values,
    changes: Values,
    version: str | None,
    raised: tuple[str, ...],
) -> bool:
    table, family, row = part.table, dialects.family(connection.dialect), part.take(new)
    key = tuple(c for c in target.key_columns if c.table is table) or tuple(table.primary_key)
    changed = part.take(changes)
    for column in key:
        changed.pop(column.key, None)
    copied = tuple(name for name, value in changed.items() if row.get(name) is value)
    computed = {name: value for name, value in changed.items() if name not in copied}
    counted = tuple(part.columns[name].key for name in raised if name in part.columns)
    if changed or counted:
        computed |= _on_update(table, {*changed, *counted}, row)
    guard = part.columns[version].key if version else None
    build = _statement if computed else _kept_statement
    statement = build(table, family, tuple(c.key for c in key), copied, guard, counted, **computed)

    if family == "postgresql":
        traits = traits_of(connection, table)
        # Two that insert one new row at once would clash on that key: ON CONFLICT (id) waits
        # only for the key that it names.
        is_exposed = traits.has_second_key and not traits.needs_plain_insert
        if is_exposed and inserts.unless_there(connection, table, row):
            return True
    if family != "mysql":
        return rows.execute(connection, statement, row).rowcount > 0
    rest = dict(row)
    result = rows.execute(connection, statement, rest, {_KEY: rest.pop(key[0].key)})
    if (report := result.lastrowid) not in (_WRITTEN, _OLDER, _CLASH):  # a trigger has hidden it
        report = connection.scalar(select(func.last_insert_id()))
    if report == _CLASH:  # with another row, on another key: let MySQL say which
        rows.execute(connection, inserts.plain(table), row)
    return report != _OLDER


class _Context:
    """What SQLAlchemy gives an `onupdate` function."""

    def __init__(self, row: Values) -> None:
        self.current_parameters = row

    def get_current_parameters(self, isolate_multiinsert_groups: bool = True) -> Values:
        return self.current_parameters


def _on_update(table: Table, changed: set[str], row: Values) -> dict[str, Any]:
    """SQLAlchemy leaves `onupdate` out of an upsert."""
    rules: dict[str, Any] = {
        column.key: column.onupdate for column in _updating(table) if column.key not in changed
    }
    return {
        name: rule.arg(_Context(row)) if rule.is_callable else rule.arg
        for name, rule in rules.items()
    }


@functools.lru_cache(maxsize=1024)
def _updating(table: Table) -> list[Column[Any]]:
    return [column for column in table.columns if hasattr(column.onupdate, "arg")]


def _statement(
    table: Table,
    family: str,
    key: tuple[str, ...],
    copied: tuple[str, ...],
    version: str | None,
    counted: tuple[str, ...],
    /,
    **computed: Any,
) -> Insert:
    start: Any = {"mysql": mysql, "postgresql": postgresql, "sqlite": sqlite}[family].insert(table)
    old, new = table.c, start.inserted if family == "mysql" else start.excluded
    changes = {name: new[name] for name in copied} | {
        name: value if is_expression(value) else bindparam(None, value, old[name].type)
        for name, value in computed.items()
    }
    changes |= {name: stamps.one_more(old[name], changes.get(name)) for name in counted}
    is_newer = or_(old[version].is_(None), old[version] < new[version]) if version else None
    if family == "mysql":
        is_same_row = and_(*(old[name] == new[name] for name in key))
        given = bindparam(_KEY, type_=old[key[0]].type)
        start = start.values({key[0]: func.if_(_reporting(_WRITTEN), given, given)})
        statement = start.on_duplicate_key_update(
            _mysql_changes(table, key[0], changes, version, is_same_row, is_newer)
        )
    elif changes:
        statement = start.on_conflict_do_update(
            index_elements=[old[name] for name in key],
            set_={old[name]: value for name, value in changes.items()},
            where=is_newer,
        )
    else:
        statement = start.on_conflict_do_nothing(index_elements=[old[name] for name in key])
    return statement.inline().execution_options(preserve_rowcount=True)  # type: ignore[no-any-return]


_kept_statement = functools.lru_cache(maxsize=1024)(_statement)


def _reporting(number: int) -> ColumnElement[int]:
    return func.last_insert_id(literal_column(str(number)))


def _mysql_changes(
    table: Table,
    key: str,
    changes: dict[str, Any],
    version: str | None,
    is_same_row: ColumnElement[bool],
    is_newer: ColumnElement[bool] | None,
) -> list[tuple[str, Any]]:
    """MySQL updates whichever row it hits on any unique key, and takes no WHERE."""
    old = table.c
    is_due = and_(is_same_row, true() if is_newer is None else is_newer)
    report = case(
        *[(is_due, literal_column("0"))] * bool(changes),
        (is_same_row, _reporting(_OLDER)),
        else_=_reporting(_CLASH),
    )
    # Each assignment sees those before it, so the version comes last.
    return [(key, func.if_(report, old[key], old[key]))] + [
        (name, func.if_(is_due, changes[name], old[name]))
        for name in sorted(changes, key=lambda name: name == version)
    ]
