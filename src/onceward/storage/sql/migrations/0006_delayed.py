"""Messages that wait for their time."""

import sqlalchemy as sa
from alembic.operations import Operations

from onceward.storage.sql.ddl import BLOB, DIGEST, INSTANT, NAME, SERIAL, TEXT, Changes, needed

revision = "0006"
down_revision = "0005"

_NOW = {
    "postgresql": "statement_timestamp()",
    "sqlite": "(strftime('%Y-%m-%d %H:%M:%f', 'now'))",
}
# SQLite compares times as text, so one in any other form would come due at the wrong time.
_IS_SQLITE_TIME = (
    "due_at GLOB '????-??-?? ??:??:??*' AND substr(due_at, 20) NOT GLOB '*[^.0-9]*' "
    "AND datetime(due_at) IS NOT NULL"
)


def upgrade(op: Operations, schema: str | None) -> None:
    changes = Changes(op, schema)
    name = changes.db.dialect.name
    checks = [sa.CheckConstraint(_IS_SQLITE_TIME, "due_at_is_utc_text")] * (name == "sqlite")
    now = sa.text(_NOW.get(name, "(UTC_TIMESTAMP(6))"))
    changes.create_table(
        "onceward_delayed",
        needed("number", SERIAL, primary_key=True, autoincrement=True),
        needed("topic", NAME),
        needed("id", NAME),
        sa.Column("partition_key", BLOB),
        sa.Column("headers", TEXT),
        needed("body", BLOB),
        sa.Column("due_at", INSTANT, *checks, nullable=False),
        needed("created_at", INSTANT, server_default=now),
        sa.Column("copy_id", DIGEST),
    )
    changes.create_index("onceward_delayed", "due_at", "topic", "due_at", "number")
    changes.create_index("onceward_delayed", "id", "id")
    changes.create_table(
        "onceward_moved", needed("id", DIGEST, primary_key=True), needed("expires_at", INSTANT)
    )
    changes.create_index("onceward_moved", "expires_at", "expires_at")
