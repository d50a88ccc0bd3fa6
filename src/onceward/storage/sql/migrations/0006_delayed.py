"""Messages that wait for their time."""

import sqlalchemy as sa
from alembic.operations import Operations

from onceward.storage.sql.ddl import BLOB, INSTANT, NAME, SERIAL, TEXT, Changes, needed

revision = "0006"
down_revision = "0005"


def upgrade(op: Operations, schema: str | None) -> None:
    changes = Changes(op, schema)
    changes.create_table(
        "onceward_delayed",
        needed("number", SERIAL, primary_key=True, autoincrement=True),
        needed("topic", NAME),
        needed("id", NAME),
        sa.Column("partition_key", BLOB),
        sa.Column("headers", TEXT),
        needed("body", BLOB),
        needed("due_at", INSTANT),
    )
    changes.create_index("onceward_delayed", "due_at", "topic", "due_at", "number")
    changes.create_index("onceward_delayed", "id", "id", "topic")
