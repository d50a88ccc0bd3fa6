"""The center's way to its SQL store."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, select

from onceward.errors import ConfigurationError, OncewardError
from onceward.flow import Flow, arun
from onceward.storage import dialects, engines, schema
from onceward.storage.sql import SqlStore, Use
from onceward.storage.urls import open_store

T = TypeVar("T")

# For work that moves a config's files, or makes the tables.
SLOW = 60.0
_QUICK = 10.0
_NOW = select(dialects.clock())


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
        blocking = open_store(engines.with_usual_driver(store.url, is_async=False))
        assert isinstance(blocking, SqlStore)
        self.store = blocking if store.is_async else store
        # SQLite's readers would sleep through our own commits, and for longer than those take.
        self._reading = Use.TRANSACTIONS if store.family == "sqlite" else Use.COMMANDS

    async def read(self, work: Callable[..., T], *args: Any, timeout: float = _QUICK) -> T:
        return await self._call(lambda db: work(db, *args), self._reading, timeout)

    def reading(self, work: Callable[[Connection], T]) -> Flow[T]:
        return self.store.call(work, self._reading, timeout=_QUICK, revision=schema.CONFIGS)

    async def write(self, work: Callable[..., T], *args: Any, timeout: float = _QUICK) -> T:
        """In one transaction. What it reads after a row's lock is current."""

        def in_turn(db: Connection) -> T:
            if self.store.family != "sqlite":
                db.execution_options(isolation_level="READ COMMITTED")
            if self.store.family == "postgresql":  # a replica that vanishes must not keep a lock
                db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
            dialects.take_turn(db)
            return work(db, *args)

        return await self._call(in_turn, Use.TRANSACTIONS, timeout)

    async def _call(self, work: Callable[[Connection], T], use: Use, timeout: float) -> T:
        def wary(db: Connection) -> T:
            try:
                return work(db)
            except Exception as error:
                # After a failover or a restore, this connection may lead to the wrong place.
                if not (isinstance(error, OncewardError) or dialects.fault_of(error)):
                    db.invalidate()
                raise

        return await arun(self.store.call(wary, use, timeout=timeout, revision=schema.CONFIGS))
