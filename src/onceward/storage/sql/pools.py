"""Checks a SQL connection out of a pool, and works on it under a deadline, with retries."""

import asyncio
import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy.pool
from sqlalchemy import Connection, Dialect, Engine, event, exc

from onceward.errors import ConfigurationError, OncewardError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.base import Store
from onceward.storage.sql import dialects, engines, faults, schema, tenancy
from onceward.storage.sql.faults import Fault

T = TypeVar("T")

# This is as long as SQLAlchemy waits for a pooled connection.
QUEUE_TIMEOUT = 30.0

_TRANSIENT = (Fault.LOCKED, Fault.CONFLICT, Fault.NO_TABLE, Fault.TABLE_TOO_NEW, Fault.NO_STATEMENT)
_RETRIES = Schedule(attempts=None, delay=0.005, max_delay=0.01)
_MIN_SECONDS_FOR_A_TRY = 0.6
# Work may outlast its time-out while the server keeps answering, but not this.
_MAX_SECONDS_WITH_ANSWERS = 60.0

_working: contextvars.ContextVar["Checkout | None"] = contextvars.ContextVar(
    "onceward_checkout", default=None
)


@dataclass
class Pool:
    """A pool, the queue for it, and the way to run blocking code on its connections."""

    store: Store
    engine: Engine
    connections: sqlalchemy.pool.Pool
    start: Callable[[Callable[[], Any]], background.Job[Any]]
    semaphore: FairSemaphore
    autocommit: bool
    last_failure: tuple[float, str] = (0.0, "")
    hung: set[background.Job[Any]] = field(default_factory=set)
    is_disposed: bool = False

    def dispose(self) -> None:
        """Close the idle connections now, and those in use when they are returned."""
        if self.connections is not self.engine.pool:
            self.is_disposed = True
            self.connections.dispose()


class Checkout:
    """One connection, from `open` to `close`. Callers queue for it without holding a thread.

    A time-out counts from the server's last answer, so that distance slows work down and does not
    stop it. No lease depends on a time-out: each runs from before its command was sent.
    """

    def __init__(self, pool: Pool, revision: str) -> None:
        self._pool = pool
        self.start = pool.start
        """Runs a piece of work. One that runs it in place saves a thread, and has no time-out."""
        self._revision = revision
        self._permit: Future[None] | None = None
        self._job: background.Job[Any] | None = None
        self._connection: Connection | None = None
        self._driver: object = None
        self._has_given_up = False
        self._lock = threading.Lock()
        self.answered_at = -math.inf
        self.is_spent = False
        """Whether to close the connection when it is returned, as it has a user's settings."""

    @property
    def must_queue(self) -> bool:
        return self._pool.semaphore.is_full

    def open(
        self, work: Callable[[Connection], T], *, timeout: float = TIMEOUT, first: bool = False
    ) -> Flow[T]:
        """Get a connection and do `work`, which must be safe to repeat on another.

        `first` goes to the head of the queue. Call `close` afterwards, whatever the outcome.
        """
        pool = self._pool
        self._permit = pool.semaphore.ask(first=first)
        if not self._permit.done():
            yield from self._wait_for_permit(self._permit)
        deadline = time.monotonic() + timeout
        try:
            return (yield from self._open_with_retries(work, timeout, deadline))
        except StoreUnavailable as error:
            if self._has_given_up or time.monotonic() > deadline - timeout / 2:
                pool.last_failure = time.monotonic(), str(error)
            raise

    def _wait_for_permit(self, permit: Future[None]) -> Flow[None]:
        """Wait in the queue, but raise as soon as a caller ahead has found the store to be hung."""
        pool, asked, waited = self._pool, time.monotonic(), 0.0
        while True:
            admitted = yield background.finished(permit, background.TICK)
            failed_at, message = pool.last_failure
            if failed_at > asked:  # or each caller would wait for its own time-out
                raise StoreUnavailable(message)
            if admitted:
                return
            waited += background.TICK
            if waited >= (TIMEOUT if pool.hung else QUEUE_TIMEOUT):
                raise pool.store.unavailable(f"no connection came free in {waited:.0f} s")

    def _open_with_retries(
        self, work: Callable[[Connection], T], timeout: float, deadline: float
    ) -> Flow[T]:
        def on_new_connection() -> T:
            self._release()
            connection = self._connect()
            try:
                schema.ensure(connection, self._revision)
                connection.commit()  # the tables stay, whatever becomes of the work
                return work(connection)
            except Exception as error:
                # After a failover or a restore, this connection may lead to the wrong place.
                is_known = isinstance(error, OncewardError) or faults.fault_of(error)
                if not (
                    is_known or connection.closed or engines.is_in_memory(self._pool.engine.url)
                ):
                    connection.invalidate()
                raise

        def attempt() -> Flow[T]:
            return self._run(on_new_connection, timeout, deadline - time.monotonic())

        return retry_transient(attempt, self._pool.store, self._pool.engine.dialect, deadline)

    def call(self, work: Callable[[Connection], T], timeout: float = TIMEOUT) -> Flow[T]:
        """Do more work on the open connection. Its errors are raised unchanged."""
        connection = self._connection
        assert connection is not None
        return self._run(lambda: work(connection), timeout, timeout)

    def _run(self, work: Callable[[], T], timeout: float, left: float) -> Flow[T]:
        """Wait `left` seconds for the work, and then until `timeout` after the last answer."""

        def noting_answers() -> T:
            token = _working.set(self)
            try:
                return work()
            finally:
                _working.reset(token)

        last_chance, self.answered_at = time.monotonic() + _MAX_SECONDS_WITH_ANSWERS, -math.inf
        job = self._job = self.start(noting_answers)
        try:
            while not (yield background.finished(job, left)):
                left = min(self.answered_at + timeout, last_chance) - time.monotonic()
                if left <= 0:
                    self._pool.hung.add(job)
                    job.add_done_callback(self._pool.hung.discard)
                    raise self._pool.store.timed_out(timeout)
        except BaseException:
            self.give_up()
            raise
        return job.result()  # type: ignore[no-any-return]

    def give_up(self) -> None:
        """Shut the connection's socket down, so that nothing still running can use it."""
        with self._lock:
            self._has_given_up = True
            dialects.shutdown_socket(self._driver)
        if isinstance(self._job, asyncio.Future) and not self._is_sqlite:
            self._job.cancel()

    def close(self, when_idle: Callable[[], None] = lambda: None) -> Future[None]:
        """Once the connection is idle, call `when_idle`, roll back and return it. Do not wait."""
        closed: Future[None] = Future()
        permit, self._permit = self._permit, None

        def leave(_: object = None) -> None:
            if permit:
                self._pool.semaphore.leave(permit)
            closed.set_result(None)

        def release(_: object = None) -> None:
            when_idle()
            if permit and self._connection:
                self._job = self.start(self._release)
                self._job.add_done_callback(leave)
            else:
                leave()

        if self._job and not self._job.done():
            self._job.add_done_callback(release)
        else:
            release()
        return closed

    def finish(self) -> None:
        """Commit and return the connection, from inside a piece of work."""
        assert self._connection is not None
        self._connection.commit()
        self._release()

    @property
    def _is_sqlite(self) -> bool:
        return self._pool.engine.dialect.name == "sqlite"

    def _connect(self) -> Connection:
        pool = self._pool
        connection = self._connection = engines.connect(pool.engine, pool.connections)
        pooled = connection.connection
        with self._lock:
            if self._has_given_up:
                raise pool.store.timed_out()
            self._driver = pooled.driver_connection
        # An engine's own level is set anew at each checkout.
        is_reset = "isolation_level" in connection.get_execution_options()
        if pool.autocommit and (is_reset or "onceward_autocommit" not in pooled.info):
            pooled.commit()  # a checkout hook may have begun a transaction
            # With autocommit, a process that is paused between statements holds no lock.
            pool.engine.dialect.set_isolation_level(pooled.dbapi_connection, "AUTOCOMMIT")  # type: ignore[arg-type]
            pooled.info["onceward_autocommit"] = True
        if pool.autocommit:
            dialects.skip_needless_commits(connection)
        else:
            tenancy.note_session(connection)
        return connection

    def _release(self) -> None:
        connection = self._connection
        if connection is None:
            return
        with contextlib.suppress(Exception):  # a dead connection has nothing left to undo
            if not self._has_given_up:
                connection.rollback()
        with self._lock:
            self._connection = self._driver = None
        with contextlib.suppress(Exception):
            if self.is_spent or (self._has_given_up and not self._is_sqlite):
                connection.invalidate()
            connection.close()
            if self._pool.is_disposed:
                self._pool.dispose()


# This listens to all engines, since tables are made on a connection of their own.
@event.listens_for(Engine, "after_cursor_execute")
def _note_answer(*_: object) -> None:
    if checkout := _working.get():
        checkout.answered_at = time.monotonic()


def retry_transient(
    attempt: Callable[[], Flow[T]], store: Store, dialect: Dialect, deadline: float
) -> Flow[T]:
    """Repeat `attempt` after transient faults, and raise StoreUnavailable for an outage.

    Each attempt must call `schema.ensure`, which makes the tables again if they were dropped.
    """
    tables_were_missing = False

    def is_transient(error: Exception) -> bool:
        nonlocal tables_were_missing
        fault = faults.fault_of(error)
        if fault is Fault.NO_TABLE:
            if tables_were_missing:
                raise schema.missing("this connection cannot see them") from None
            tables_were_missing = True
            schema.forget(dialect)
        stale = isinstance(error, exc.DBAPIError) and error.connection_invalidated
        return (
            stale or fault in _TRANSIENT
        ) and time.monotonic() < deadline - _MIN_SECONDS_FOR_A_TRY

    try:
        return (yield from _RETRIES.repeat(attempt, is_transient))
    except OncewardError:
        raise
    except Exception as error:
        if cause := faults.refusal_of_value(error):
            raise ConfigurationError(
                f"the store {store.label} cannot hold a value that it was given ({cause}). If that "
                "is text, connect with utf8mb4 on MySQL, and use a UTF8 database on PostgreSQL"
            ) from None
        raise store.unavailable(error) from None
