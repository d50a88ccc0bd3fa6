"""Breaking the deadlocks that come of holding a handler's locks until its response.

A handler's commit() frees no row under `atomic=True`. Another request may then wait for that row
while it occupies what the holder needs to finish: the event loop, or the last worker thread.
The database sees no cycle in this, so it would last for ever.
"""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.engine import ExceptionContext

from onceward.errors import TransactionMisuse
from onceward.storage.sql import dialects

MAX_BLOCK_SECONDS = 3.0
_LOOK_AT_THREADS_EVERY = 0.2
_LOOK_AGAIN_IN_A_STALL = 0.01
_MAX_GROWTH = 10
_ALARM = "onceward_alarm"


class _Loop(threading.local):
    def __init__(self) -> None:
        self.holders: set[Connection] = set()


_this_loop = _Loop()


@contextlib.contextmanager
def holding_locks(connection: Connection) -> Iterator[None]:
    """Watch for both stalls while a request on this thread's event loop has a transaction."""
    if not asyncio._get_running_loop():  # under WSGI, a request keeps its thread to the end
        yield
        return
    if not event.contains(Engine, "handle_error", _explain):
        event.listen(Engine, "before_cursor_execute", _set_alarm)
        event.listen(Engine, "after_cursor_execute", _clear_alarm)
        event.listen(Engine, "handle_error", _explain)
    holders, valve = _this_loop.holders, _ThreadValve(connection)
    holders.add(connection)
    try:
        yield
    finally:
        holders.discard(connection)
        valve.stop()


class _ThreadValve:
    """Lets the queue for Starlette's threads through, when none of them has come free."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None
        if "anyio" in sys.modules:
            import anyio.to_thread

            self._limiter = anyio.to_thread.current_default_thread_limiter()
            self._look(None)

    def _look(self, earlier: object) -> None:
        state = self._limiter.statistics()
        usual = self._limiter.total_tokens
        # Above its limit, the stall that was found earlier is not over.
        stalled = state.borrowed_tokens > usual
        if state.tasks_waiting and (stalled or state.borrowers == earlier):
            self._limiter.total_tokens = min(
                state.borrowed_tokens + state.tasks_waiting, usual * _MAX_GROWTH
            )
            self._limiter.total_tokens = usual
        if not self._connection.closed:
            delay = _LOOK_AGAIN_IN_A_STALL if stalled else _LOOK_AT_THREADS_EVERY
            self._timer = asyncio.get_running_loop().call_later(delay, self._look, state.borrowers)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()


def _set_alarm(connection: Connection, *_: Any) -> None:
    # Only a loop's own thread has holders, so this statement is about to block that loop.
    holders = _this_loop.holders
    if not holders or connection.dialect.is_async or connection.dialect.name == "sqlite":
        return  # SQLite gives up on a lock by itself
    if any(other is not connection and not other.closed for other in holders):
        driver = connection.connection.driver_connection

        def ring() -> None:
            alarm.finished.set()  # first, so that the error which follows is explained
            dialects.shutdown_socket(driver)

        alarm = threading.Timer(MAX_BLOCK_SECONDS, ring)
        alarm.daemon = True
        vars(connection)[_ALARM] = alarm
        alarm.start()


def _clear_alarm(connection: Connection, *_: Any) -> bool:
    """Return whether it had gone off."""
    if alarm := vars(connection).pop(_ALARM, None):
        rang: bool = alarm.finished.is_set()
        alarm.cancel()
        return rang
    return False


def _explain(failure: ExceptionContext) -> TransactionMisuse | None:
    if not (failure.connection and _clear_alarm(failure.connection)):
        return None
    return TransactionMisuse(
        f"a statement blocked the event loop for {MAX_BLOCK_SECONDS:.0f} s while another request "
        "needed that loop to commit, and was cut off. Use a sync Session only in `def` "
        "handlers, or give the middleware an AsyncEngine"
    )
