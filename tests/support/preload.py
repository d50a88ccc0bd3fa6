"""What the children of the crash tests would otherwise each import."""

import gc
import importlib

for name in (
    "alembic.operations",
    "alembic.script",
    "httpx",
    "psycopg",
    "pymysql",
    "pytest",
    "sqlalchemy.dialects.mysql",
    "onceward.http.asgi",
    "onceward.keys.sessions",
    "onceward.keys.redis",
    "onceward.keys.atomic_claims",
    "onceward.coordination.redis",
    "onceward.coordination.sql",
    "onceward.messaging.brokers.kafka",
    "onceward.messaging.brokers.rabbitmq",
    "onceward.messaging.brokers.redis",
    "drill.shop",
    "onceward.cli",
    "uvicorn.protocols.http.h11_impl",
    "tests.support.edge",
    "onceward.config.center.server",
    "onceward.config.node.follower",
):
    importlib.import_module(name)
gc.freeze()  # or each child's collector would walk, and so copy, all of this
