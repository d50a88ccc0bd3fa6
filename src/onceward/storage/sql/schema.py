"""Makes and upgrades our tables.

Each file in migrations/ is an Alembic revision, numbered in order. It gets its operations as an
argument, because `alembic.op` is one global for all threads. It must be safe to run again,
because MySQL commits each DDL statement on its own.
"""

import weakref
from pathlib import Path

from sqlalchemy import Column, Connection, Dialect, MetaData, String, Table, exc, inspect, select

from onceward.errors import SchemaMissing
from onceward.runtime import hints
from onceward.storage.sql import dialects, engines, faults, internals, search_indexes

# Each feature asks only for its own revision, so users of no new feature need no migration.
NOTHING, KEYS, COORDINATION, OUTBOX, CONFIGS = "", "0001", "0002", "0003", "0004"
PROGRESS, DELAYED, HOLDS, SLOTS, RUNS = "0005", "0006", "0007", "0008", "0009"
ROLLOUTS = "0010"
MESSAGES = SLOTS
"""What consumers and relays need."""
HEAD = "head"
"""What `migrate` asks for: every revision, and the indexes for searching keys."""
_TABLES = {
    KEYS: ("onceward_version", "onceward_keys"),
    COORDINATION: ("onceward_locks", "onceward_counters", "onceward_stock_entries"),
    OUTBOX: (
        "onceward_outbox",
        "onceward_topics",
        "onceward_readers",
        "onceward_pending",
        "onceward_groups",
        "onceward_inbox",
        "onceward_dead_letters",
    ),
    CONFIGS: (
        "onceward_configs",
        "onceward_config_versions",
        "onceward_config_blobs",
        "onceward_config_nodes",
        "onceward_config_events",
    ),
    PROGRESS: ("onceward_checkpoints", "onceward_relays"),
    DELAYED: ("onceward_delayed", "onceward_moved"),
    HOLDS: ("onceward_holds", "onceward_parked"),
    SLOTS: (),
    RUNS: ("onceward_runs",),
    ROLLOUTS: ("onceward_config_tokens", "onceward_config_sessions"),
}
DATA_TABLES = {table for tables in _TABLES.values() for table in tables} - {"onceward_version"}
"""The tables that are empty when they are new."""

_MIGRATIONS = Path(__file__).with_name("migrations")
_VERSION = Table("onceward_version", MetaData(), Column("version_num", String(32)))
_POSTGRESQL_LOCK = int.from_bytes(b"onceward")
_MYSQL_LOCK = "CONCAT('onceward:', CRC32(COALESCE(DATABASE(), '')))"

# This is keyed by dialect object, which an engine shares only with its copies.
_checked: weakref.WeakKeyDictionary[Dialect, dict[str | None, str]] = weakref.WeakKeyDictionary()


def schema_of(connection: Connection) -> str | None:
    return connection.schema_for_object(_VERSION)


def missing(reason: str) -> SchemaMissing:
    return SchemaMissing(
        f"onceward's tables are not ready: {reason}. Make them ahead of time with "
        f"{hints.command('migrate', store_option=True)} or `onceward.migrate(store)`"
    )


def is_ensured(connection: Connection, revision: str = KEYS) -> bool:
    return _checked.get(connection.dialect, {}).get(schema_of(connection), "") >= revision


def ensure(connection: Connection, revision: str = KEYS) -> None:
    """Make the tables if they are missing. Only HEAD ends the connection's transaction."""
    if is_ensured(connection, revision):
        return
    schema = schema_of(connection)
    if revision == HEAD:
        ensure(connection, max(_TABLES))
        search_indexes.add_to_live_table(connection, schema)
        return
    if _revision_without_locking(connection) < revision:
        # Make all that a transaction may need later, since making tables during one can fail.
        target = max(revision, OUTBOX)
        try:
            if dialects.family(connection.dialect) == "sqlite":
                # A second connection would wait for this one, or see another in-memory database.
                dialects.acquire_sqlite_write_lock(connection)
                _upgrade(connection, target)
            else:
                with engines.unpooled_connection(connection.engine, schema) as separate:
                    _upgrade_under_lock(separate, target)
        except exc.DBAPIError as error:
            if faults.fault_of(error) is faults.Fault.DENIED:
                raise missing("this database user may not create them") from None
            raise
    _checked.setdefault(connection.dialect, {})[schema] = revision


def forget(dialect: Dialect) -> None:
    """Have `ensure` check again, because the tables were dropped or rolled back."""
    _checked.pop(dialect, None)


def revision_of(connection: Connection) -> str:
    inspector, schema = inspect(connection), schema_of(connection)
    complete = ""
    for revision, tables in _TABLES.items():
        if not all(inspector.has_table(table, schema) for table in tables):
            break
        complete = revision
    return complete and min(complete, connection.scalar(select(_VERSION.c.version_num)) or "")


def _revision_without_locking(connection: Connection) -> str:
    """Return `revision_of`, and leave no lock that an upgrade on another connection would wait for.

    On Oracle's MySQL, DESCRIBE locks a table's name until the transaction ends, even if there is no
    such table. Reading the catalog instead would take a snapshot, which hides the new tables.
    """
    dialect = connection.dialect
    is_oracles = dialects.family(dialect) == "mysql" and not getattr(dialect, "is_mariadb", False)
    may_begin = internals.listeners_of(connection, "begin")  # which a hook can do in autocommit too
    if not is_oracles or (dialects.is_autocommit(connection) and not may_begin):
        return revision_of(connection)
    with engines.unpooled_connection(connection.engine, schema_of(connection)) as separate:
        return revision_of(separate)


def _upgrade_under_lock(separate: Connection, target: str) -> None:
    # Whoever had to wait for the lock must see what its holder committed.
    engines.set_isolation_level(separate, "READ COMMITTED")
    if dialects.family(separate.dialect) == "postgresql":
        separate.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_POSTGRESQL_LOCK})")
    elif not separate.exec_driver_sql(f"SELECT GET_LOCK({_MYSQL_LOCK}, 600)").scalar():
        raise missing("another process has been making them for ten minutes")
    _upgrade(separate, target)
    separate.commit()


def _upgrade(connection: Connection, target: str) -> None:
    current, schema = revision_of(connection), schema_of(connection)
    if current >= target:
        return
    # These imports are slow, so a process that finds nothing to do frees the lock without them.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(_MIGRATIONS, version_locations=[str(_MIGRATIONS)])
    context = MigrationContext.configure(
        connection, opts={"version_table": _VERSION.name, "version_table_schema": schema}
    )
    for script in reversed(list(scripts.iterate_revisions(target, current or "base"))):
        script.module.upgrade(Operations(context), schema)
        if script.revision == KEYS:
            search_indexes.add_if_table_is_empty(connection, schema)
        context.stamp(scripts, script.revision)
