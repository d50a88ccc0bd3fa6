"""What PostgreSQL knows of a table that the user's Table need not say."""

import weakref
from typing import NamedTuple

from sqlalchemy import Connection, Dialect, Table, text

_TRAITS = text("""
    SELECT coalesce(bool_or(i.indisexclusion OR NOT i.indimmediate), false),
           coalesce(bool_or(i.indisunique AND c.condeferred), false),
           coalesce(bool_or(i.indisunique AND NOT i.indisprimary), false)
    FROM pg_index AS i
    LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid AND c.contype IN ('p', 'u')
    WHERE i.indrelid = to_regclass(:name)
""")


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
        name = ".".join('"' + part.replace('"', '""') + '"' for part in parts if part)
        known[parts] = Traits(*connection.execute(_TRAITS, {"name": name}).one())
    return known[parts]
