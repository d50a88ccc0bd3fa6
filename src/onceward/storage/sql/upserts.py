"""One statement that inserts many rows into one of our own tables, some of which may be there."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Insert, Table
from sqlalchemy.dialects import mysql, postgresql, sqlite

from onceward.storage.sql.dialects import family


def upserting(
    db: Connection, table: Table, rows: Sequence[Mapping[str, Any]], replaced: Sequence[str] = ()
) -> Insert:
    """Return the INSERT. A row whose primary key is taken only gets its `replaced` columns."""
    key = table.primary_key.columns
    if (name := family(db.dialect)) == "mysql":
        insert = mysql.insert(table).values(rows)
        new = {column: insert.inserted[column] for column in replaced}
        return insert.on_duplicate_key_update(new or {key[0].name: key[0]})
    other = (postgresql.insert if name == "postgresql" else sqlite.insert)(table).values(rows)
    if not replaced:
        return other.on_conflict_do_nothing(index_elements=key)
    new = {column: other.excluded[column] for column in replaced}
    return other.on_conflict_do_update(index_elements=key, set_=new)
