"""What the writes must find out on PostgreSQL: a table's constraints, and the isolation level."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, Dialect, Table, text

from onceward.storage.sql import engines

_CONSTRAINTS = text("""
    SELECT coalesce(bool_or(i.indisexclusion OR NOT i.indimmediate), false),
           coalesce(bool_or(i.indisunique AND c.condeferred), false),
           coalesce(bool_or(i.indisunique AND NOT i.indisprimary), false)
    FROM pg_index AS i
    LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid AND c.contype IN ('p', 'u')
    WHERE i.indrelid = to_regclass(:name)
""")
_READ_ROLE = text(
    "SELECT current_user, current_setting('search_path'), row_security_active(to_regclass(:name))"
)
_SET_ROLE = text(
    "SELECT set_config('role', :role, true), set_config('search_path', :path, true),"
    " set_config('lock_timeout', '500ms', true)"
)
_PSYCOPG2_LEVELS = {2: "REPEATABLE READ", 3: "SERIALIZABLE"}


class Constraints(NamedTuple):
    # ON CONFLICT DO NOTHING hides a broken exclusion constraint, and refuses a deferrable key.
    needs_plain_insert: bool = False
    has_deferred_key: bool = False
    has_second_key: bool = False


_known: weakref.WeakKeyDictionary[Dialect, dict[tuple[str | None, str], Constraints]]
_known = weakref.WeakKeyDictionary()


def constraints_of(connection: Connection, table: Table) -> Constraints:
    """Read the table's constraints from the catalog, once for each engine."""
    dialect = connection.dialect
    known = _known.get(dialect) or _known.setdefault(dialect, {})
    parts = connection.schema_for_object(table), table.name
    if parts not in known:
        name = _name(connection, table)
        known[parts] = Constraints(*connection.execute(_CONSTRAINTS, {"name": name}).one())
    return known[parts]


def has_snapshot(connection: Connection) -> bool:
    """Whether this is PostgreSQL above READ COMMITTED, as far as the client knows."""
    if connection.dialect.name != "postgresql":
        return False
    level = connection.get_execution_options().get("isolation_level")
    if hasattr(connection.connection, "is_borrowed"):  # its owner sets the level on the driver
        given: Any = getattr(connection.connection, "isolation_level", None)
        level = getattr(given, "name", None) or _PSYCOPG2_LEVELS.get(given)
    return (level or connection.default_isolation_level or "")[:3].upper() in ("REP", "SER")


@contextlib.contextmanager
def outside_snapshot(connection: Connection, table: Table) -> Iterator[Connection | None]:
    """Open a second connection that sees what this one would see in a new transaction.

    It is None under row security, whose policies may go by settings that cannot be copied.
    """
    role, path, is_secured = connection.execute(
        _READ_ROLE, {"name": _name(connection, table)}
    ).one()
    if is_secured:
        yield None
        return
    translation = connection.get_execution_options().get("schema_translate_map")
    with engines.unpooled_connection(connection.engine) as spare:
        spare.execution_options(schema_translate_map=translation)
        engines.set_isolation_level(spare, "READ COMMITTED")
        spare.execute(_SET_ROLE, {"role": role, "path": path})
        yield spare


def _name(connection: Connection, table: Table) -> str:
    parts = connection.schema_for_object(table), table.name
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts if part)
