"""What readers need when a broker forgets, and the inbox's fingerprints of bodies."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

revision = "0005"
down_revision = "0004"

# An ALTER that waits for its lock keeps running consumers waiting behind it.
_SHORT_LOCK_WAITS = {"postgresql": "SET LOCAL lock_timeout = '1s'", "sqlite": None}


def upgrade(op: Operations, schema: str | None) -> None:
    mysqls, db = ("mysql", "mariadb"), op.get_bind()
    digest = sa.LargeBinary().with_variant(mysql.BINARY(16), *mysqls)

    def create(table: str, *columns: sa.Column[Any]) -> None:
        storage = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
        options = {f"{name}_{k}": v for name in mysqls for k, v in storage.items()}
        op.create_table(table, *columns, schema=schema, if_not_exists=True, **options)

    def add(table: str, kind: Any, *names: str) -> None:
        present = {column["name"] for column in sa.inspect(db).get_columns(table, schema)}
        for name in names:
            if name not in present:
                op.add_column(table, sa.Column(name, kind), schema=schema)

    if setting := _SHORT_LOCK_WAITS.get(db.dialect.name, "SET lock_wait_timeout = 1"):
        db.exec_driver_sql(setting)
    add("onceward_inbox", sa.BigInteger, "fingerprint")
    add("onceward_readers", sa.BigInteger, "marked", "resend_through")
    add("onceward_readers", sa.Text(), "backfills")
    add("onceward_topics", sa.BigInteger, "settled")
    create(
        "onceward_checkpoints",
        sa.Column("group_id", digest, primary_key=True),
        sa.Column("log", sa.String(64), primary_key=True),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("proof", sa.String(255), nullable=False),
    )
    create(
        "onceward_relays",
        sa.Column("id", digest, primary_key=True),
        sa.Column("token", sa.String(32), nullable=False),
    )
