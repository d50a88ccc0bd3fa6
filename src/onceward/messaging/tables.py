"""Messaging's tables, as the code uses them. The migrations make them."""

from typing import Any, TypeAlias

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Integer,
    MetaData,
    Row,
    String,
    Table,
    Text,
)

from onceward.storage.sql.columns import BLOB, Instant

AnyRow: TypeAlias = "Row[*tuple[Any, ...]]"

_TABLES = MetaData()

OUTBOX = Table(
    "onceward_outbox",
    _TABLES,
    Column("number", BigInteger, primary_key=True),
    Column("topic", String),
    Column("position", BigInteger),  # 0 until a reader has seen the row committed
    Column("id", String),
    Column("partition_key", BLOB),
    Column("headers", Text),
    Column("body", BLOB),
    Column("created_at", Instant),
)
TOPICS = Table(
    "onceward_topics",
    _TABLES,
    Column("topic", String, primary_key=True),
    Column("head", BigInteger),
)
# How far each relay, and each group that reads the outbox itself, has come in each topic.
READERS = Table(
    "onceward_readers",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("kind", String),
    Column("name", Text),
    Column("topic", String),
    Column("position", BigInteger),
    Column("retention", Double),
    Column("owner", String),
    Column("lease_until", Instant),
    Column("offered", BigInteger),  # what a relay may have published, confirmed or not
    Column("offered_at", Instant),
)
# What such a group has taken and not acknowledged.
PENDING = Table(
    "onceward_pending",
    _TABLES,
    Column("reader", BLOB, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("owner", String),
    Column("lease_until", Instant),
)
# The groups that keep an inbox here.
GROUPS = Table(
    "onceward_groups",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("name", Text),
    Column("topic", String),
    Column("uptime", BigInteger),  # milliseconds for which any of its consumers has run
    Column("seen_at", Instant),
)
INBOX = Table(
    "onceward_inbox",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("group_id", BLOB),
    Column("state", String),
    Column("token", String),
    Column("runs", Integer),
    Column("suspect", Boolean),
    Column("marked_at", Instant),
    Column("expires", BigInteger),  # by its group's uptime
)
DEAD_LETTERS = Table(
    "onceward_dead_letters",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("group_id", BLOB),
    Column("group_name", Text),
    Column("topic", String),
    Column("message_id", Text),  # for people
    Column("wire_id", BLOB),
    Column("partition_key", BLOB),
    Column("headers", Text),
    Column("body", BLOB),
    Column("error", Text),
    Column("traceback", Text),
    Column("attempts", Integer),
    Column("failed_at", Instant),
    Column("due_at", Instant),  # set by a retry
)
