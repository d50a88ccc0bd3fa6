"""Configs, their versions and files, and the nodes that run them."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

revision = "0004"
down_revision = "0003"


def upgrade(op: Operations, schema: str | None) -> None:
    mysqls = ("mysql", "mariadb")
    name, digest, number = sa.String(200), sa.String(64), sa.BigInteger
    storage = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
    options = {f"{db}_{k}": v for db in mysqls for k, v in storage.items()}

    def create(table: str, key: dict[str, Any], **rest: Any) -> None:
        columns = [
            sa.Column(column, kind, nullable=False, primary_key=column in key, autoincrement=False)
            for column, kind in (key | rest).items()
        ]
        op.create_table(table, *columns, schema=schema, if_not_exists=True, **options)

    create(
        "onceward_configs",
        {"config": name},
        stamp=sa.String(32),
        version=number,
        hash=digest,
        stable_version=number,
        stable_hash=digest,
        attempt=number,
        percent=sa.Double,
        canaries=sa.Text().with_variant(mysql.LONGTEXT, *mysqls),
    )
    create(
        "onceward_config_versions",
        {"config": name, "version": number},
        hash=digest,
        published_at=sa.Double,
        files=number,
        size=number,
        author=sa.Text,
        message=sa.Text,
        copy_of=number,
        released=sa.Boolean,
        rejected=sa.Boolean,
    )
    create(
        "onceward_config_blobs",
        {"config": name, "hash": digest, "part": sa.Integer},
        data=sa.LargeBinary().with_variant(mysql.LONGBLOB, *mysqls),
    )
    create(
        "onceward_config_nodes",
        {"config": name, "node": name},
        ack_version=number,
        ack_hash=digest,
        rejected=sa.String(120),
        applying=sa.String(120),
        reason=sa.Text,
        trouble=sa.Text,
        mode=sa.String(8),
        online_until=sa.Double,
        heard_at=sa.Double,
    )
    create(
        "onceward_config_events",
        {"config": name, "id": digest},
        happened_at=sa.Double,
        event=sa.Text,
    )
