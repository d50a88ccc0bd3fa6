"""Coordination in a SQL database, each operation committed on its own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from onceward.coordination.backends import Action, Backend, LockCommand, Name, Window
from onceward.coordination.entries import EntryState, StockCommand, StockEntry
from onceward.coordination.sql import counters, locks, stocks
from onceward.runtime.flow import Flow
from onceward.storage.sql import schema
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import PoolKind, SqlStore

T = TypeVar("T")

_SCAN_TIMEOUT = 60.0


class SqlBackend(Backend):
    store: SqlStore

    def __init__(self, store: SqlStore) -> None:
        self.store, self._executor = store, SqlExecutor(store, schema.COORDINATION)

    def lock(self, command: LockCommand) -> Flow[int]:
        # A release does not queue behind those who poll for the lock.
        return self._executor.write(locks.apply, command, first=command.action is Action.RELEASE)

    def lock_in_background(self, commands: Sequence[LockCommand]) -> Flow[list[int]]:
        return self._executor.write(locks.apply_all, commands, kind=PoolKind.RENEWALS)

    def next_number(self, name: Name) -> Flow[int]:
        return self._executor.write(counters.add, "sequence", name, 1)

    def lease_worker(self, worker: int, not_before: int, span: int) -> Flow[Window | None]:
        return self._executor.write(counters.lease_worker, worker, not_before, span)

    def stock(self, name: Name, command: StockCommand) -> Flow[StockEntry]:
        return self._transact(stocks.apply, name, command)

    def available(self, name: Name) -> Flow[int]:
        while (count := (yield from self._executor.call(stocks.available, name))) is None:
            yield from self._executor.transact(stocks.lapse_some, name)
        return int(count)

    def reservations(self, name: Name) -> Flow[dict[bytes, StockEntry]]:
        found: dict[bytes, StockEntry] = {}
        after = b""
        while rows := (
            yield from self._executor.write(stocks.page, name, after, timeout=_SCAN_TIMEOUT)
        ):
            for row in rows:
                found[row.exact_key or row.key.encode()] = StockEntry(
                    EntryState(row.state), row.quantity
                )
            after = rows[-1].id
        return found

    def delete_stock(self, name: Name) -> Flow[None]:
        yield from self._transact(stocks.delete, name, timeout=_SCAN_TIMEOUT)

    def _transact(self, work: Callable[..., T | None], *args: Any, **options: Any) -> Flow[T]:
        while (result := (yield from self._executor.transact(work, *args, **options))) is None:
            pass
        return result
