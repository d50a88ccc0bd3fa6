"""Coordination's tables, as the code uses them. The migrations make them."""

from sqlalchemy import BigInteger, Column, MetaData, String, Table, Text

from onceward.storage.sql.columns import BLOB, Instant

_TABLES = MetaData()

LOCKS = Table(
    "onceward_locks",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("name", Text),
    Column("owner", String),
    Column("first_token", BigInteger),
    Column("token", BigInteger),
    Column("lease_until", Instant),
    Column("expires_at", Instant),
)
# A value is a sequence's last number, the end of a Snowflake worker's window, or a stock's count.
COUNTERS = Table(
    "onceward_counters",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("kind", String),
    Column("name", Text),
    Column("value", BigInteger),
)
ENTRIES = Table(
    "onceward_stock_entries",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("stock", BLOB),
    Column("key", Text),
    Column("exact_key", BLOB),  # set only if `key` has escapes
    Column("state", String),
    Column("quantity", BigInteger),
    Column("lapses_at", Instant),
)
