"""The outbox, the inbox and dead letters."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

revision = "0003"
down_revision = "0002"

_NOW = {
    "postgresql": "statement_timestamp()",
    "sqlite": "(strftime('%Y-%m-%d %H:%M:%f', 'now'))",
}


def upgrade(op: Operations, schema: str | None) -> None:
    mysqls = ("mysql", "mariadb")
    instant = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *mysqls)
    digest = sa.LargeBinary().with_variant(mysql.BINARY(16), *mysqls)
    blob = sa.LargeBinary().with_variant(mysql.LONGBLOB, *mysqls)
    text = sa.Text().with_variant(mysql.LONGTEXT, *mysqls)
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    name, token = sa.String(255), sa.String(32)
    now = sa.text(_NOW.get(op.get_bind().dialect.name, "(UTC_TIMESTAMP(6))"))

    def create(table: str, *columns: sa.Column[Any], index: list[str]) -> None:
        storage = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
        options = {f"{db}_{k}": v for db in mysqls for k, v in storage.items()}
        op.create_table(table, *columns, schema=schema, if_not_exists=True, **options)
        if index and not sa.inspect(op.get_bind()).get_indexes(table, schema):
            op.create_index(f"{table}_{index[1]}", table, index, schema=schema)

    def needed(column: str, kind: Any, **options: Any) -> sa.Column[Any]:
        return sa.Column(column, kind, nullable=False, **options)

    create(
        "onceward_outbox",
        needed("number", serial, primary_key=True, autoincrement=True),
        needed("topic", name),
        needed("position", sa.BigInteger, server_default="0"),
        needed("id", name),
        sa.Column("partition_key", blob),
        sa.Column("headers", text),
        needed("body", blob),
        needed("created_at", instant, server_default=now),
        index=["topic", "position", "number"],
    )
    create(
        "onceward_topics",
        needed("topic", name, primary_key=True),
        needed("head", sa.BigInteger),
        index=[],
    )
    create(
        "onceward_readers",
        needed("id", digest, primary_key=True),
        needed("kind", sa.String(16)),
        needed("name", text),
        needed("topic", name),
        needed("position", sa.BigInteger),
        needed("retention", sa.Double),
        sa.Column("owner", token),
        sa.Column("lease_until", instant),
        needed("offered", sa.BigInteger, server_default="0"),
        sa.Column("offered_at", instant),
        index=[],
    )
    create(
        "onceward_pending",
        needed("reader", digest, primary_key=True),
        needed("position", sa.BigInteger, primary_key=True, autoincrement=False),
        needed("owner", token),
        needed("lease_until", instant),
        index=[],
    )
    create(
        "onceward_groups",
        needed("id", digest, primary_key=True),
        needed("name", text),
        needed("topic", name),
        needed("uptime", sa.BigInteger),
        needed("seen_at", instant),
        index=[],
    )
    create(
        "onceward_inbox",
        needed("id", digest, primary_key=True),
        needed("group_id", digest),
        needed("state", sa.String(16)),
        needed("token", token),
        needed("runs", sa.Integer),
        needed("suspect", sa.Boolean),
        needed("marked_at", instant),
        needed("expires", sa.BigInteger),
        index=["group_id", "expires"],
    )
    create(
        "onceward_dead_letters",
        needed("id", digest, primary_key=True),
        needed("group_id", digest),
        needed("group_name", text),
        needed("topic", name),
        needed("message_id", text),
        needed("wire_id", blob),
        sa.Column("partition_key", blob),
        sa.Column("headers", text),
        needed("body", blob),
        needed("error", text),
        needed("traceback", text),
        needed("attempts", sa.Integer),
        needed("failed_at", instant),
        sa.Column("due_at", instant),
        index=["group_id", "due_at"],
    )
