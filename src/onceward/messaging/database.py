"""Opening the SQL store that has the outbox, the inbox and dead letters."""

import contextlib
from collections.abc import Iterator

from sqlalchemy import Connection

from onceward.errors import ConfigurationError
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store
from onceward.storage.sql import dialects, schema
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import PoolKind, SqlStore

_POSTGRESQL_SETTINGS = {
    # A host that vanishes must not keep a topic locked.
    "idle_in_transaction_session_timeout": "10s",
    # These tables grow a thousandfold between two ANALYZEs, and a plan made for a small one scans.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}
_APPLY_SETTINGS = "SELECT " + ", ".join(
    f"set_config('{name}', '{value}', true)" for name, value in _POSTGRESQL_SETTINGS.items()
)


def executor_for(store: Store, *, is_async: bool | None = None) -> SqlExecutor:
    """Return an executor whose driver is async or blocking, as asked. With None, either will do."""
    if not isinstance(store, SqlStore):
        raise ConfigurationError(
            f"the outbox, the inbox and dead letters are tables, and {store.label} has none: "
            "give the store as a SQLite, PostgreSQL or MySQL database"
        )
    if is_async is not None and store.is_async != is_async:
        if store.is_users_engine or store.in_memory:
            raise ConfigurationError(
                f"{'async' if is_async else 'blocking'} code cannot use this engine: give "
                f"the store as {'an AsyncEngine' if is_async else 'an Engine'} or as a URL"
            )
        store = store.with_driver(is_async=is_async)
    # In memory, each other kind of pool gets a database of its own, which has no outbox.
    kind = PoolKind.TRANSACTIONS if store.in_memory else PoolKind.COMMANDS
    return SqlExecutor(store, schema.MESSAGES, kind, transaction=transaction)


def executor_for_thread(given: "StoreLike | None") -> SqlExecutor:
    """Return a blocking executor for one of our own threads, which read and write the outbox."""
    store = open_store(given)
    if isinstance(store, SqlStore) and store.in_memory:
        raise ConfigurationError(
            "the outbox is read by a thread of its own, which cannot share an in-memory "
            "database's one connection: use a SQLite file"
        )
    store = store.for_own_thread() if isinstance(store, SqlStore) else store
    return executor_for(store, is_async=False)


@contextlib.contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """Run a short transaction, with the settings that messaging's tables need on PostgreSQL."""
    with dialects.short_transaction(db):
        if db.dialect.name == "postgresql":
            db.exec_driver_sql(_APPLY_SETTINGS)
        yield
