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
# Messages that wait for their time, and then move to the outbox.
DELAYED = Table(
    "onceward_delayed",
    _TABLES,
    Column("number", BigInteger, primary_key=True),
    Column("topic", String),
    Column("id", String),
    Column("partition_key", BLOB),
    Column("headers", Text),
    Column("body", BLOB),
    Column("due_at", Instant),
    Column("created_at", Instant),
    Column("copy_id", BLOB),  # what the copies that several schedulers send have in common
)
# The `copy_id` of each delayed message that has moved lately, so that no other copy follows it.
MOVED = Table(
    "onceward_moved", _TABLES, Column("id", BLOB, primary_key=True), Column("expires_at", Instant)
)
TOPICS = Table(
    "onceward_topics",
    _TABLES,
    Column("topic", String, primary_key=True),
    Column("head", BigInteger),  # the last position that was given to a row
    Column("settled", BigInteger),  # no row up to this number is still without a position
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
    Column("offered", BigInteger),  # the last position that a relay may have published
    Column("offered_at", Instant),
    Column("marked", BigInteger),  # the last position that a relay has noted in its broker
    Column("resend_through", BigInteger),  # the last position that its broker has forgotten
    Column("backfills", Text),  # JSON: see `Backfill` in outbox/readers.py
    Column("members", Text),  # JSON: see `GroupLease` in brokers/leased.py
)
# Each relay's name has a random token, by which brokers and groups tell two outboxes apart.
RELAYS = Table(
    "onceward_relays",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("token", String),
)
# The rows that a group which reads the outbox itself has taken and not yet acknowledged.
PENDING = Table(
    "onceward_pending",
    _TABLES,
    Column("reader", BLOB, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("owner", String),
    Column("lease_until", Instant),
    Column("slot", Integer),  # see brokers/leased.py; null if version 0.5 took the row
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
    Column("state", String),  # see lifecycle.py
    Column("token", String),  # the worker that marked it last
    Column("runs", Integer),  # the attempts that are used up
    Column("deaths", Integer),  # how many of those killed the process
    Column("suspicions", Integer),  # the deaths in which other messages were running too
    Column("suspect", Boolean, default=False),  # only version 0.5 reads it
    Column("due_at", Instant),  # when its pause after a failure ends
    Column("marked_at", Instant),
    Column("expires", BigInteger),  # the uptime of its group at which it may be swept
    Column("fingerprint", BigInteger),  # of the body; null matches any body
)
# How far each group has come in each log of its topic. See checkpoints.py.
CHECKPOINTS = Table(
    "onceward_checkpoints",
    _TABLES,
    Column("group_id", BLOB, primary_key=True),
    Column("log", String, primary_key=True),
    Column("position", BigInteger),
    Column("proof", String),
)
DEAD_LETTERS = Table(
    "onceward_dead_letters",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("group_id", BLOB),
    Column("group_name", Text),
    Column("topic", String),
    Column("message_id", Text),  # the id that operators see and search by
    Column("wire_id", BLOB),  # the id as the broker delivered it
    Column("partition_key", BLOB),
    Column("headers", Text),
    Column("body", BLOB),
    Column("error", Text),
    Column("traceback", Text),
    Column("attempts", Integer),
    Column("failed_at", Instant),
    Column("due_at", Instant),  # when to retry it; null until an operator asks for that
    Column("hold_id", BLOB),  # the key that it holds, if it holds one
    Column("is_handled", Boolean),  # whether `on_dead_letter` has committed for its message
)
# The keys whose messages wait in the store. See holds.py.
HOLDS = Table(
    "onceward_holds",
    _TABLES,
    Column("id", BLOB, primary_key=True),
    Column("group_id", BLOB),
    Column("partition_key", BLOB),  # null for a single message that holds no key
    Column("head", BigInteger),  # the position of its first parked message
    Column("tail", BigInteger),  # the position that the next one gets
    Column("held_at", Instant),
    Column("due_at", Instant),  # the end of its pause or lease; null if it waits for an operator
    Column("owner", String),  # the lease's token, while a consumer runs its messages
    Column("dead_letter_id", BLOB),  # the dead letter that holds it, if one does
)
PARKED = Table(
    "onceward_parked",
    _TABLES,
    Column("place", BLOB, primary_key=True),  # its hold's id, and then its position in 8 bytes
    Column("inbox_id", BLOB),
    Column("wire_id", BLOB),
    Column("partition_key", BLOB),
    Column("headers", Text),
    Column("body", BLOB),
    Column("size", Integer),  # of the body, which MySQL would have to read to tell
    Column("fault", BLOB),  # why the broker's fields were unreadable, if they were
)
