"""Labels, staged rollouts, layouts and purges of configs, and the center's tokens and logins."""

import sqlalchemy as sa
from alembic.operations import Operations

from onceward.storage.sql.ddl import TEXT, Changes, needed

revision = "0010"
down_revision = "0009"


def upgrade(op: Operations, schema: str | None) -> None:
    changes, name, digest = Changes(op, schema), sa.String(200), sa.String(64)
    changes.add_columns("onceward_configs", TEXT, "plan")
    changes.add_columns("onceward_config_versions", TEXT, "selector", "layout")
    changes.add_columns("onceward_config_versions", digest, "layout_id")
    changes.add_columns("onceward_config_versions", sa.Boolean, "purged")
    changes.add_columns("onceward_config_nodes", sa.Text, "labels")
    changes.add_columns("onceward_config_nodes", sa.String(8), "health")
    changes.add_columns("onceward_config_nodes", sa.Double, "left_at")
    changes.create_table(
        "onceward_config_tokens",
        needed("name", name, primary_key=True),
        needed("digest", digest),
        needed("nonce", sa.Integer),
        needed("scope", TEXT),
        needed("created_at", sa.Double),
    )
    changes.create_table(
        "onceward_config_sessions",
        needed("id", digest, primary_key=True),
        needed("proof", digest),
        needed("name", name),
        needed("expires_at", sa.Double),
    )
