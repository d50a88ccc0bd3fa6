"""Idempotency keys."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None


def upgrade(op: Operations, schema: str | None) -> None:
    instant = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
    digest = sa.LargeBinary().with_variant(mysql.BINARY(16), "mysql", "mariadb")
    blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
    op.create_table(
        "onceward_keys",
        sa.Column("id", digest, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("token", sa.String(32), nullable=False),
        sa.Column("fingerprint", sa.String(32), nullable=False),
        sa.Column("credentials", sa.String(32), nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("started_at", instant, nullable=False),
        sa.Column("updated_at", instant, nullable=False),
        sa.Column("lease_until", instant),
        sa.Column("expires_at", instant),
        sa.Column("result", blob),
        schema=schema,
        if_not_exists=True,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
        mariadb_engine="InnoDB",
        mariadb_charset="utf8mb4",
        mariadb_collate="utf8mb4_bin",
    )
    indexes = sa.inspect(op.get_bind()).get_indexes("onceward_keys", schema)
    if "onceward_keys_expiry" not in {index["name"] for index in indexes}:
        op.create_index("onceward_keys_expiry", "onceward_keys", ["expires_at"], schema=schema)
