"""What PostgreSQL knows of a table that the user's Table need not say."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection, Dialect, Table, text

from onceward.storage.sql import engines

_TRAITS = text("""
    SELECT coalesce(bool_or(i.indisexclusion OR NOT i.indimmediate), false),
           coalesce(bool_or(i.indisunique AND c.condeferred), false),
           coalesce(bool_or(i.indisunique AND NOT i.indisprimary), false)
    FROM pg_index AS i
    LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid AND c.contype IN ('p', 'u')
    WHERE i.indrelid = to_regclass(:name)
""")
_STANDING = text(
    "SELECT current_user, current_setting('search_path'), row_security_active(to_regclass(:name))"
)
_STAND_IN = text(
    "SELECT set_config('role', :role, true), set_config('search_path', :path, true),"
    " set_config('lock_timeout', '500ms', true)"
)


class Traits(NamedTuple):
    # ON CONFLICT DO NOTHING hides a broken exclusion constraint, and refuses a deferrable key.
    needs_plain_insert: bool = False
    has_deferred_key: bool = False
    has_second_key: bool = False


_known: weakref.WeakKeyDictionary[Dialect, dict[tuple[str | None, str], Traits]]
_known = weakref.WeakKeyDictionary()


def traits_of(connection: Connection, table: Table) -> Traits:
    """Read once for each engine."""
    dialect = connection.dialect
    known = _known.get(dialect) or _known.setdefault(dialect, {})
    parts = connection.schema_for_object(table), table.name
    if parts not in known:
        name = _name(connection, table)
        known[parts] = Traits(*connection.execute(_TRAITS, {"name": name}).one())
    return known[parts]


@contextlib.contextmanager
def past_the_snapshot(connection: Connection, table: Table) -> Iterator[Connection | None]:
    """A second connection that sees what this one would in a new transaction.

    None under row security, whose policies may go by settings that cannot be copied.
    """
    role, path, is_secured = connection.execute(_STANDING, {"name": _name(connection, table)}).one()
    if is_secured:
        yield None
        return
    translation = connection.get_execution_options().get("schema_translate_map")
    with engines.unpooled_connection(connection.engine) as spare:
        spare.execution_options(schema_translate_map=translation, isolation_level="READ COMMITTED")
        spare.execute(_STAND_IN, {"role": role, "path": path})
        yield spare


def _name(connection: Connection, table: Table) -> str:
    parts = connection.schema_for_object(table), table.name
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts if part)
