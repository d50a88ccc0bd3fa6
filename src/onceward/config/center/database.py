"""The center's way to its SQL store."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, select

from onceward.errors import ConfigurationError
from onceward.runtime.flow import arun
from onceward.storage.registry import open_store
from onceward.storage.sql import columns, executor, schema
from onceward.storage.sql.store import PoolKind, SqlStore

T = TypeVar("T")

# For work that moves a config's files, or makes the tables.
SLOW = 60.0
_QUICK = 10.0
_NOW = select(columns.clock())


def now(connection: Connection) -> float:
    return connection.execute(_NOW).scalar_one()


class Database:
    def __init__(self, url: str) -> None:
        store = open_store(url)
        if not isinstance(store, SqlStore) or store.in_memory:
            raise ConfigurationError(
                f"the center keeps its configs in tables, and {store.label} cannot keep any: "
                "give --store as a SQLite file, PostgreSQL or MySQL"
            )
        self.store = store.with_driver(is_async=False)
        # SQLite's readers would sleep through our own commits, and for longer than those take.
        reading = PoolKind.TRANSACTIONS if store.family == "sqlite" else PoolKind.COMMANDS
        self.flows = executor.SqlExecutor(self.store, schema.CONFIGS, reading)

    async def read(self, work: Callable[..., T], *args: Any, timeout: float = _QUICK) -> T:
        return await arun(self.flows.call(work, *args, timeout=timeout))

    async def write(self, work: Callable[..., T], *args: Any, timeout: float = _QUICK) -> T:
        """In one transaction that `@atomic` can join. What it reads after a lock is current."""

        def whole(db: Connection) -> T:
            if self.store.family != "sqlite":
                db.execution_options(isolation_level="READ COMMITTED")
            if self.store.family == "postgresql":  # a replica that vanishes must not keep a lock
                db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
            return work(db, *args)

        return await arun(self.flows.write(whole, kind=PoolKind.TRANSACTIONS, timeout=timeout))
