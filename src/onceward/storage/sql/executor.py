"""A capability's short pieces of work on a SQL store. Each must be safe to repeat."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from sqlalchemy import Connection

from onceward.runtime.flow import Flow
from onceward.storage.sql import dialects
from onceward.storage.sql.store import PoolKind, SqlStore

T = TypeVar("T")


class SqlExecutor:
    """`revision` has the capability's tables. Options are those of `SqlStore.call`."""

    def __init__(self, store: SqlStore, revision: str, kind: PoolKind = PoolKind.COMMANDS) -> None:
        self.store = store
        self._usual: dict[str, Any] = {"revision": revision, "kind": kind}

    def call(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[T]:
        """Each statement commits by itself."""
        return self.store.call(lambda db: work(db, *args), **self._usual | options)

    def write(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[T]:
        """The same, once it has SQLite's write lock."""

        def in_turn(db: Connection) -> T:
            dialects.acquire_sqlite_write_lock(db)
            return work(db, *args)

        return self.call(in_turn, **options)

    def transact(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[T]:
        def whole(db: Connection) -> T:
            with self._transaction(db):
                return work(db, *args)

        return self.call(whole, **options)

    def _transaction(self, db: Connection) -> AbstractContextManager[None]:
        return dialects.short_transaction(db)
