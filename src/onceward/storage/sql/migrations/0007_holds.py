"""Failures that wait in the store, and the keys that they hold."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

from onceward.storage.sql.ddl import BLOB, DIGEST, INSTANT, MYSQLS, TEXT, TOKEN, Changes, needed

revision = "0007"
down_revision = "0006"


def upgrade(op: Operations, schema: str | None) -> None:
    changes = Changes(op, schema)
    changes.add_columns("onceward_inbox", sa.Integer, "deaths", "suspicions")
    changes.add_columns("onceward_inbox", INSTANT, "due_at")
    changes.add_columns("onceward_dead_letters", DIGEST, "hold_id")
    changes.create_table(
        "onceward_holds",
        needed("id", DIGEST, primary_key=True),
        needed("group_id", DIGEST),
        sa.Column("partition_key", BLOB),
        needed("head", sa.BigInteger),
        needed("tail", sa.BigInteger),
        needed("held_at", INSTANT),
        sa.Column("due_at", INSTANT),
        sa.Column("owner", TOKEN),
        sa.Column("dead_letter_id", DIGEST),
    )
    changes.create_index("onceward_holds", "due_at", "group_id", "due_at")
    changes.create_table(
        "onceward_parked",
        needed("place", sa.LargeBinary().with_variant(mysql.BINARY(24), *MYSQLS), primary_key=True),
        needed("inbox_id", DIGEST),
        needed("wire_id", BLOB),
        sa.Column("partition_key", BLOB),
        sa.Column("headers", TEXT),
        needed("body", BLOB),
        sa.Column("fault", BLOB),
    )
