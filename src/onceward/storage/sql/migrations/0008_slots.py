"""The members of a group that reads the outbox itself, and the slots that they share."""

import sqlalchemy as sa
from alembic.operations import Operations

from onceward.storage.sql.ddl import Changes

revision = "0008"
down_revision = "0007"


def upgrade(op: Operations, schema: str | None) -> None:
    changes = Changes(op, schema)
    changes.add_columns("onceward_readers", sa.Text(), "members")
    changes.add_columns("onceward_pending", sa.Integer, "slot")
