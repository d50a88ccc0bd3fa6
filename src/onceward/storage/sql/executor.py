"""Running short pieces of work on a SQL store. Each piece must be safe to repeat."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from sqlalchemy import Connection

from onceward.runtime.flow import Flow
from onceward.storage.sql import dialects
from onceward.storage.sql.store import PoolKind, SqlStore

T = TypeVar("T")


class SqlExecutor:
    """Calls `work(connection, *args)` on a pooled connection, with `SqlStore.call`'s options.

    `revision` is the migration that makes the tables that the work needs, and `transaction` is
    what `transact` wraps the work in.
    """

    def __init__(
        self,
        store: SqlStore,
        revision: str,
        kind: PoolKind = PoolKind.COMMANDS,
        *,
        transaction: Callable[
            [Connection], AbstractContextManager[None]
        ] = dialects.short_transaction,
    ) -> None:
        self.store, self._transaction = store, transaction
        self._defaults: dict[str, Any] = {"revision": revision, "kind": kind}

    def call(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[T]:
        """Run work whose statements each commit by themselves."""
        return self.store.call(lambda db: work(db, *args), **self._defaults | options)

    def write(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[T]:
        """Run work as `call` does, after taking SQLite's write lock."""

        def with_write_lock(db: Connection) -> T:
            dialects.acquire_sqlite_write_lock(db)
            return work(db, *args)

        return self.call(with_write_lock, **options)

    def transact(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[T]:
        """Run work in one transaction."""

        def in_transaction(db: Connection) -> T:
            with self._transaction(db):
                return work(db, *args)

        return self.call(in_transaction, **options)
