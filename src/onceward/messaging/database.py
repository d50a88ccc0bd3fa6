"""The store that has the outbox, the inbox and dead letters."""

import contextlib
from collections.abc import Iterator

from sqlalchemy import Connection

from onceward.errors import ConfigurationError
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store
from onceward.storage.sql import dialects, executor, schema
from onceward.storage.sql.store import PoolKind, SqlStore

_SETTINGS = {
    # A host that vanishes must not keep a topic locked.
    "idle_in_transaction_session_timeout": "10s",
    # These tables grow a thousandfold between two ANALYZEs, and a plan made for a small one scans.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}
_OUR_SETTINGS = "SELECT " + ", ".join(
    f"set_config('{k}', '{v}', true)" for k, v in _SETTINGS.items()
)


class Database(executor.SqlExecutor):
    def __init__(self, store: Store, *, is_async: bool | None = False) -> None:
        """A URL gets a driver that is async or not, as asked. With None, any will do."""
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
        # In memory, the other uses get a database of their own, which has no outbox.
        kind = PoolKind.TRANSACTIONS if store.in_memory else PoolKind.COMMANDS
        super().__init__(store, schema.MESSAGES, kind)

    @classmethod
    def for_a_thread(cls, given: "StoreLike | None") -> "Database":
        store = open_store(given)
        if isinstance(store, SqlStore) and store.in_memory:
            raise ConfigurationError(
                "the outbox is read by a thread of its own, which cannot share an in-memory "
                "database's one connection: use a SQLite file"
            )
        return cls(store.off_its_loop() if isinstance(store, SqlStore) else store)

    def _transaction(self, db: Connection) -> contextlib.AbstractContextManager[None]:
        return transaction(db)


@contextlib.contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    with dialects.short_transaction(connection):
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(_OUR_SETTINGS)
        yield
