"""Opening the SQL store that has the outbox, the inbox and dead letters."""

import contextlib
import math
import time
from collections.abc import Iterator

from sqlalchemy import Connection

from onceward.errors import ConfigurationError
from onceward.runtime.flow import Flow, pause
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store
from onceward.storage.sql import dialects, schema
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import PoolKind, SqlStore

POSTGRESQL_SETTINGS = {
    # A host that vanishes must not keep a topic locked.
    "idle_in_transaction_session_timeout": "10s",
    # These tables grow a thousandfold between two ANALYZEs, and a plan made for a small one scans.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}
_APPLY_SETTINGS = "SELECT " + ", ".join(
    f"set_config('{name}', '{value}', true)" for name, value in POSTGRESQL_SETTINGS.items()
)
# SQLite's other writers look for the lock only every 0.1 s, and give up after five seconds.
_WRITING_SECONDS, _PAUSE_SECONDS = 1.0, 0.12
# Rivals begin their pauses one after another, and only the time that all of them share is free.
_PAUSE_SECONDS_BESIDE_RIVALS = 0.3
# A writer that waited this long has rivals, and counts on them for a while.
_WAIT_THAT_SHOWS_RIVALS, _RIVALS_REMEMBERED_SECONDS = 0.1, 5.0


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
    return executor_for(with_any_topic(store), is_async=False)


def with_any_topic(store: Store) -> Store:
    """Return a store that can name every topic, if the charset in its URL could not."""
    if not isinstance(store, SqlStore) or store.is_users_engine:
        return store
    return store.with_unicode() if {"charset", "client_encoding"} & {*store.url.query} else store


@contextlib.contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """Run a short transaction, with the settings that messaging's tables need on PostgreSQL."""
    with dialects.short_transaction(db):
        if db.dialect.name == "postgresql" and dialects.IN_TEST not in vars(db):
            db.exec_driver_sql(_APPLY_SETTINGS)
        yield


def planned_by_index(db: Connection) -> contextlib.AbstractContextManager[None]:
    """Give reads the settings of `transaction`, without taking SQLite's write lock."""
    return transaction(db) if db.dialect.name == "postgresql" else contextlib.nullcontext()


class WritingPauses:
    """Has a busy writer to a SQLite file leave the write lock to the application now and then.

    If each paused by itself, another would take the lock meanwhile. So all processes pause at the
    first chance in each second of the machine's clock, and one that gets the lock before it has
    paused must give it back. A writer with little to do seldom meets the turn of a second.
    """

    def __init__(self, executor: SqlExecutor | None) -> None:
        self._is_needed = bool(executor and executor.store.file)
        self._period, self._ended_at, self._rivals_until = 0.0, -math.inf, -math.inf

    def begin(self) -> Flow[None]:
        """Call this before a piece of writing. It pauses if that is due."""
        now = time.monotonic()
        # Beside rivals, a gap may only mean that this writer's next work had to wait for the lock.
        if now > max(self._ended_at + _PAUSE_SECONDS, self._rivals_until):
            self._period = _period()
        elif self.is_due():
            yield from self.pause()

    def end(self, *, was_busy: bool = True) -> None:
        """Call this after it. `was_busy` is False if the lock was free for most of that time."""
        self._ended_at = time.monotonic() if was_busy else -math.inf

    def note_wait(self, seconds: float) -> None:
        """Take note of how long it took to get the lock for a short write."""
        if seconds > _WAIT_THAT_SHOWS_RIVALS:
            self._rivals_until = time.monotonic() + _RIVALS_REMEMBERED_SECONDS

    def is_due(self) -> bool:
        return self._is_needed and self._period != _period()

    def pause(self) -> Flow[None]:
        self._period, has_rivals = _period(), time.monotonic() < self._rivals_until
        yield pause(_PAUSE_SECONDS_BESIDE_RIVALS if has_rivals else _PAUSE_SECONDS)


def _period() -> float:
    return time.time() // _WRITING_SECONDS
