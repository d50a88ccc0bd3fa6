"""What readers need when a broker forgets, and the inbox's fingerprints of bodies."""

import sqlalchemy as sa
from alembic.operations import Operations

from onceward.storage.sql.ddl import DIGEST, NAME, TOKEN, Changes, needed

revision = "0005"
down_revision = "0004"


def upgrade(op: Operations, schema: str | None) -> None:
    changes = Changes(op, schema)
    changes.add_columns("onceward_inbox", sa.BigInteger, "fingerprint")
    changes.add_columns("onceward_readers", sa.BigInteger, "marked", "resend_through")
    changes.add_columns("onceward_readers", sa.Text(), "backfills")
    changes.add_columns("onceward_topics", sa.BigInteger, "settled")
    changes.create_table(
        "onceward_checkpoints",
        needed("group_id", DIGEST, primary_key=True),
        needed("log", sa.String(64), primary_key=True),
        needed("position", sa.BigInteger),
        needed("proof", NAME),
    )
    changes.create_table(
        "onceward_relays", needed("id", DIGEST, primary_key=True), needed("token", TOKEN)
    )
