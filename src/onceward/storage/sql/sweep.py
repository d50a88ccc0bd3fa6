"""Deletes expired rows in small batches during ordinary use, with no job to schedule."""

import asyncio
import logging
import time
import weakref

from sqlalchemy import Connection, Dialect, Engine, NullPool, Table, exc, false, select, update
from sqlalchemy.util import greenlet_spawn

from onceward.runtime import background
from onceward.runtime.scoped import PerLoop
from onceward.storage.sql import columns, dialects, engines, schema

logger = logging.getLogger("onceward")

SWEPT_AT_ONCE = 500
_MIN_INTERVAL, _MAX_INTERVAL = 1.0, 60.0

_tasks: PerLoop[weakref.WeakSet[asyncio.Task[None]]] = PerLoop(weakref.WeakSet)


class Sweeper:
    """Sweeps a table that has the columns `id` and `expires_at`.

    It never deletes a key that is running, or has the `error` that left it unknown. Version 0.5.0
    gave those an expiry, which is taken off instead.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._expired = table.c.expires_at <= columns.clock()
        self._last: weakref.WeakKeyDictionary[Dialect, dict[str | None, float]]
        self._last = weakref.WeakKeyDictionary()

    def sweep_if_due(self, connection: Connection, lifetime: float) -> None:
        """Start a sweep if one is due. `lifetime` is that of a new row, and sets the interval."""
        last, tenant = self._last.setdefault(connection.dialect, {}), schema.schema_of(connection)
        now, interval = time.monotonic(), min(max(lifetime, _MIN_INTERVAL), _MAX_INTERVAL)
        if tenant in last and now < last[tenant] + interval:
            return
        last[tenant] = now
        engine = connection.engine
        if dialects.family(engine.dialect) == "sqlite":
            # This connection is the one writer anyway. A full batch leaves the next one due.
            try:
                if self._batch(connection) == SWEPT_AT_ONCE:
                    last.pop(tenant, None)
            except exc.DBAPIError as error:
                if not dialects.sqlite_began(connection):  # the caller's writes are gone too
                    raise
                self._log_failure(error)
        elif not engine.dialect.is_async:
            background.in_thread(lambda: self._sweep(engine, tenant))
        elif engines.is_ours(engine) or isinstance(engine.pool, NullPool):
            # The caller's event loop may last only as long as this call.
            background.in_thread(lambda: asyncio.run(greenlet_spawn(self._sweep, engine, tenant)))
        else:  # a user's way of connecting may work only on this loop
            _tasks.get().add(background.in_task(greenlet_spawn(self._sweep, engine, tenant)))

    def _sweep(self, engine: Engine, tenant: str | None) -> None:
        last = self._last.setdefault(engine.dialect, {})
        # The caller's transaction must not lock these rows, nor wait for them.
        try:
            with engines.unpooled_connection(engine, tenant) as separate:
                engines.set_isolation_level(separate, "READ COMMITTED")
                swept = SWEPT_AT_ONCE
                while swept == SWEPT_AT_ONCE:
                    # No other sweep starts beside a long one, unless this one hangs.
                    last[tenant] = time.monotonic() + _MAX_INTERVAL
                    swept = self._batch(separate)
                    separate.commit()
        except Exception as error:
            self._log_failure(error)
        last[tenant] = time.monotonic()

    def _batch(self, connection: Connection) -> int:
        row = self._table.c
        unsettled = (row.state == "running") | row.error.is_not(None) if "error" in row else false()
        due = select(row.id, unsettled).where(self._expired).order_by(row.expires_at)
        found = connection.execute(due.limit(SWEPT_AT_ONCE).with_for_update(skip_locked=True)).all()
        if kept := [id_ for id_, is_unsettled in found if is_unsettled]:
            keeping = update(self._table).where(row.id.in_(kept))
            connection.execute(keeping.values(expires_at=None))
        expired = [id_ for id_, is_unsettled in found if not is_unsettled]
        dialects.delete_by_key(connection, row.id, expired)
        return len(found)

    def _log_failure(self, error: Exception) -> None:
        logger.info("Sweeping %s failed with %s", self._table.name, type(error).__name__)


async def finish_on_this_loop() -> None:
    """End the sweeps that began after this loop had cancelled its tasks, with their connections."""
    # One that is cancelled while it connects may leave its connection open, so each gets a moment.
    if tasks := [*_tasks.get()]:
        _, unfinished = await asyncio.wait(tasks, timeout=background.TICK)
        for task in unfinished:
            task.cancel()
        await asyncio.wait(tasks, timeout=background.TICK)


def sweep_interval(retention: float) -> float:
    """Return how often a loop that does its own sweeping deletes what is kept for `retention`."""
    return min(max(retention / 2, 0.2), 60)
