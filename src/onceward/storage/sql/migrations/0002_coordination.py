"""Locks, counters and stock."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

revision = "0002"
down_revision = "0001"


def upgrade(op: Operations, schema: str | None) -> None:
    instant = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
    digest = sa.LargeBinary().with_variant(mysql.BINARY(16), "mysql", "mariadb")

    def create(table: str, *columns: sa.Column[object], index: list[str]) -> None:
        storage = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
        options = {f"{db}_{k}": v for db in ("mysql", "mariadb") for k, v in storage.items()}
        id_ = sa.Column("id", digest, primary_key=True)
        op.create_table(table, id_, *columns, schema=schema, if_not_exists=True, **options)
        if index and not sa.inspect(op.get_bind()).get_indexes(table, schema):
            op.create_index(f"{table}_{index[-1]}", table, index, schema=schema)

    create(
        "onceward_locks",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("owner", sa.String(32), nullable=False),
        sa.Column("first_token", sa.BigInteger, nullable=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        sa.Column("lease_until", instant),
        sa.Column("expires_at", instant, nullable=False),
        index=["expires_at"],
    )
    create(
        "onceward_counters",
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("value", sa.BigInteger, nullable=False),
        index=[],
    )
    create(
        "onceward_stock_entries",
        sa.Column("stock", digest, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("exact_key", sa.LargeBinary),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("quantity", sa.BigInteger, nullable=False),
        sa.Column("lapses_at", instant),
        index=["stock", "lapses_at"],
    )
