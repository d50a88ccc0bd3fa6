"""Applies many claims, or many results, to the SQL table of keys at once.

This is a fast path. It settles the commands that go as expected, and leaves each other one to its
caller and `rows.apply`. On a server, each statement commits by itself, and gives up soon if a row
is locked.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    LargeBinary,
    Select,
    bindparam,
    exc,
    func,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy.dialects import mysql, postgresql

from onceward.keys import rows
from onceward.keys.lifecycle import Event, State
from onceward.keys.records import Command, Record
from onceward.storage.sql import dialects
from onceward.storage.sql.bulk import by_primary_key
from onceward.storage.sql.group_commit import ALONE, Unsent

Reply = Record | Unsent | None

# The values that a claim or a result needs, with their types in PostgreSQL's JSON.
_TYPES = {
    **dict.fromkeys(("id", "name", "key", "fingerprint", "credentials", "token", "result"), "text"),
    **dict.fromkeys(("lease", "life"), "float8"),
}
_NAMES = [f"p_{name}" for name in _TYPES]
_BASE64_IN_JSON = ("id", "result")
# The setting ends with the statement. It is below deadlock_timeout, so we yield in a deadlock too.
_WITH_LOCK_TIMEOUT = "(SELECT set_config('lock_timeout', '100ms', true)) IS NOT NULL"


def claim_all(connection: Connection, commands: Sequence[Command]) -> list[Reply]:
    if _write(connection, commands):
        return [None] * len(commands)
    found = _read(connection, [command.identity.id for command in commands])
    # One row that exists makes MySQL refuse the whole INSERT.
    missing = [command for command in commands if command.identity.id not in found]
    has_inserted = 0 < len(missing) < len(commands) and _write(connection, missing)

    def reply_to(command: Command) -> Reply:
        if not (row := found.get(command.identity.id)):
            return None if has_inserted else ALONE
        record = rows.inline_record(row)
        if record.state is State.RUNNING and record.token == command.token:
            return None
        return ALONE if record.permits(command) else record

    return [reply_to(command) for command in commands]


def finish_all(connection: Connection, commands: Sequence[Command]) -> list[Reply]:
    return [None if _write(connection, commands) else ALONE] * len(commands)


def _write(connection: Connection, commands: Sequence[Command]) -> bool:
    """Send the first command for each id. Return whether all the commands were applied."""
    firsts = {command.identity.id: command for command in reversed(commands)}
    # With the rows in one order, two groups cannot deadlock.
    given = [rows.parameters(connection, firsts[id_]) for id_ in sorted(firsts)]
    event, table = commands[0].event, dialects.quoted_name(connection, rows.KEYS)
    if connection.dialect.name == "postgresql":
        statement = _for_postgresql(event, table)
        result = connection.execute(statement, {"given": msgspec.json.encode(given).decode()})
        return result.rowcount == len(commands)
    before, after = _for_mysql(event, table)
    listed = dialects.mysql_rows(_NAMES, [[each[name] for name in _NAMES] for each in given])
    try:
        return dialects.mysql_write_or_give_up(connection, before + listed + after) == len(commands)
    except exc.IntegrityError:
        return False


def _read(connection: Connection, ids: Sequence[bytes]) -> dict[bytes, Sequence[Any]]:
    query = _reading(dialects.family(connection.dialect))
    return {bytes(row[0]): row for row in connection.execute(query, {"ids": [*{*ids}]})}


@functools.cache
def _reading(family: str) -> Select[Any]:
    query, id_ = rows.inline_listing(), rows.KEYS.c.id
    if family == "mysql":
        return by_primary_key(query.where(id_.in_(bindparam("ids", expanding=True))))  # type: ignore[no-any-return]
    # Given a list, a plan that was kept from when the table was small would read all of it.
    wanted = func.unnest(bindparam("ids", type_=ARRAY(LargeBinary))).table_valued("id")
    wanted = wanted.render_derived("wanted")
    found = query.where(id_ == wanted.c.id).limit(literal_column("1")).lateral()
    return select(found).select_from(wanted.join(found, true()))


@functools.lru_cache(maxsize=1024)
def _for_postgresql(event: Event, table: str) -> Any:
    dialect = postgresql.base.PGDialect(paramstyle="named")  # type: ignore[no-untyped-call]

    def given(name: str) -> ColumnElement[Any]:
        column = f"given.p_{name}"
        return literal_column(f"decode({column}, 'base64')" if name in _BASE64_IN_JSON else column)

    # A result is an upsert, which finds each row through the index whatever the planner expects.
    action = "NOTHING"
    if event is Event.FINISH:
        changes = ", ".join(f"{name} = excluded.{name}" for name in rows.new_values(event))
        permitted = rows.permitted(event, lambda name: literal_column(f"excluded.{name}"))
        action = f"UPDATE SET {changes} WHERE {permitted.compile(dialect=dialect)}"
    values = rows.first_values(event, given)
    listed = ", ".join(f"p_{name} {type_}" for name, type_ in _TYPES.items())
    # SQLAlchemy has doubled any % in the name, and will again.
    table = table.replace("%%", "%").replace(":", r"\:")
    return text(
        f"INSERT INTO {table} AS {rows.KEYS.name} ({', '.join(values)}) "
        f"SELECT {', '.join(str(value.compile(dialect=dialect)) for value in values.values())} "
        f"FROM json_to_recordset(CAST(CAST(:given AS text) AS json)) AS given ({listed}) "
        f"WHERE {_WITH_LOCK_TIMEOUT} ON CONFLICT (id) DO {action}"
    ).execution_options(preserve_rowcount=True)


@functools.lru_cache(maxsize=1024)
def _for_mysql(event: Event, table: str) -> tuple[str, str]:
    """Return the SQL that goes before and after the query that gives the commands' values."""
    dialect, alias = mysql.base.MySQLDialect(), rows.KEYS.name

    def given(name: str) -> ColumnElement[Any]:
        return literal_column(f"given.p_{name}")

    if event is Event.CLAIM:
        values = rows.first_values(event, given)
        names = ", ".join(f"`{name}`" for name in values)
        selected = ", ".join(str(value.compile(dialect=dialect)) for value in values.values())
        return f"INSERT INTO {table} ({names}) SELECT {selected} FROM (", ") AS given"
    changes = ", ".join(
        f"{alias}.`{name}` = {value.compile(dialect=dialect)}"
        for name, value in rows.new_values(event, given).items()
    )
    return "UPDATE (", (
        f") AS given STRAIGHT_JOIN {table} AS {alias} FORCE INDEX (PRIMARY) "
        f"ON {alias}.id = given.p_id SET {changes} "
        f"WHERE {rows.permitted(event, given).compile(dialect=dialect)}"
    )
