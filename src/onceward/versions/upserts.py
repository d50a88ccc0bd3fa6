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
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError, InvalidValue
from onceward.storage.sql import dialects
from onceward.versions import inserts, postgresql, sessions, version_columns
from onceward.versions.targets import PARAMETER_PREFIX, Part, Target, Values, execute, is_expression
from onceward.versions.version_columns import VersionOption

# MySQL counts one row for an insert and for an update that changes nothing, so the statement
# reports through LAST_INSERT_ID, with numbers that no real id reaches.
_WRITTEN, _OLDER, _CLASH = range((1 << 63) - 4, (1 << 63) - 1)
_KEY = f"{PARAMETER_PREFIX}key"


def upsert(db: Session | Connection, target: Target, values: Values, option: VersionOption) -> bool:
    values = target.checked(values)
    version_columns.check_option(option)
    version = option or None
    if not target.key:
        raise ConfigurationError(f"{target.name} has no primary key for upsert to match")
    if version:
        version_columns.check(target, version, is_ordered=True)
    connection = sessions.connection_of(db, target)
    new = target.for_insert(connection, values)
    for name in (*target.key, version) if version else target.key:
        if values.get(name) is None or name not in new or is_expression(new[name]):
            raise InvalidValue(f"upsert needs a plain value for {target.name}.{name}")
    for name, value in values.items():
        if is_expression(value) and select(value).columns_clause_froms:
            raise InvalidValue(
                f"the value for {name} reads a column, which a new row does not have"
            )
    changes, where = dict(target.for_upsert(values, new)), {name: new[name] for name in target.key}
    _refuse_other_class(connection, target, where)
    in_session = sessions.SessionObject(db, connection, target, where)
    incremented: tuple[str, ...] = ()
    # Given only the key, it updates nothing. A version that guards the write rises with it.
    if option is not False and len(values) > len(where) and version != target.default_version:
        incremented = version_columns.incrementable(target, target.default_version)
        changes |= version_columns.from_generator(connection, target, where, values)
    if len(target.parts) == 1:
        is_written = _upsert(
            connection, target, target.parts[0], new, changes, version, incremented
        )
    else:
        with sessions.savepoint(connection, target):
            is_written = _upsert_parts(connection, target, new, changes, version, incremented)
    if is_written:
        in_session.refresh(changes)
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
    incremented: tuple[str, ...],
) -> bool:
    base, *others = target.parts
    if version and version not in base.columns:
        raise ConfigurationError(f"the version of {target.name} must be in its base class's table")
    is_written = _upsert(connection, target, base, new, changes, version, incremented)
    if version and not is_written:
        return False
    parent = base.row_of(new)
    for part in others:
        parent = inserts.with_parents_key(part, new, parent)
        key = {target.name_of(column): parent[column.key] for column in part.table.primary_key}
        is_written |= _upsert(connection, target, part, {**new, **key}, changes, None, incremented)
    return is_written


def _upsert(
    connection: Connection,
    target: Target,
    part: Part,
    new: Values,
    changes: Values,
    version: str | None,
    incremented: tuple[str, ...],
) -> bool:
    table, family, row = part.table, dialects.family(connection.dialect), part.row_of(new)
    key = tuple(c for c in target.key_columns if c.table is table) or tuple(table.primary_key)
    changed = part.row_of(changes)
    for column in key:
        changed.pop(column.key, None)
    copied = tuple(name for name, value in changed.items() if row.get(name) is value)
    computed = {name: value for name, value in changed.items() if name not in copied}
    counters = tuple(part.columns[name].key for name in incremented if name in part.columns)
    if changed or counters:
        computed |= _onupdate_values(table, {*changed, *counters}, row)
    guard = part.columns[version].key if version else None
    build = _statement if computed else _cached_statement
    statement = build(table, family, tuple(c.key for c in key), copied, guard, counters, **computed)

    if family == "postgresql":
        constraints = postgresql.constraints_of(connection, table)
        # Two that insert one new row at once would clash on a second key: ON CONFLICT (id) waits
        # only for the key that it names.
        may_clash = constraints.has_second_key and not constraints.needs_plain_insert
        if may_clash and inserts.insert_if_absent(connection, table, row):
            return True
    if family != "mysql":
        return execute(connection, statement, row).rowcount > 0
    rest = dict(row)
    result = execute(connection, statement, rest, {_KEY: rest.pop(key[0].key)})
    if (report := result.lastrowid) not in (_WRITTEN, _OLDER, _CLASH):  # a trigger has hidden it
        report = connection.scalar(select(func.last_insert_id()))
    if report == _CLASH:  # with another row, on another key: let MySQL say which
        execute(connection, inserts.plain_insert(table), row)
    return report != _OLDER


class _OnupdateContext:
    """Stands for the context that SQLAlchemy gives an `onupdate` function."""

    def __init__(self, row: Values) -> None:
        self.current_parameters = row

    def get_current_parameters(self, isolate_multiinsert_groups: bool = True) -> Values:
        return self.current_parameters


def _onupdate_values(table: Table, changed: set[str], row: Values) -> dict[str, Any]:
    """Return the columns' `onupdate` values, which SQLAlchemy leaves out of an upsert."""
    rules: dict[str, Any] = {
        column.key: column.onupdate
        for column in _columns_with_onupdate(table)
        if column.key not in changed
    }
    return {
        name: rule.arg(_OnupdateContext(row)) if rule.is_callable else rule.arg
        for name, rule in rules.items()
    }


@functools.lru_cache(maxsize=1024)
def _columns_with_onupdate(table: Table) -> list[Column[Any]]:
    return [column for column in table.columns if hasattr(column.onupdate, "arg")]


def _statement(
    table: Table,
    family: str,
    key: tuple[str, ...],
    copied: tuple[str, ...],
    version: str | None,
    counters: tuple[str, ...],
    /,
    **computed: Any,
) -> Insert:
    start = inserts.INSERTS[family](table)
    old, new = table.c, start.inserted if family == "mysql" else start.excluded
    changes = {name: new[name] for name in copied} | {
        name: value if is_expression(value) else bindparam(None, value, old[name].type)
        for name, value in computed.items()
    }
    changes |= {name: version_columns.increment(old[name], changes.get(name)) for name in counters}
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


_cached_statement = functools.lru_cache(maxsize=1024)(_statement)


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
    """Return assignments that change only the row with this key, and only if it is older.

    MySQL updates whichever row it hits on any unique key, and takes no WHERE.
    """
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
