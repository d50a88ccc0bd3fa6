"""A SQL database as a store, with a pool of connections for each kind of work."""

import asyncio
import contextlib
import enum
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import sqlalchemy.pool
from sqlalchemy import URL, Connection, Engine, event, make_url
from sqlalchemy.util import greenlet_spawn

from onceward.errors import ConfigurationError, SchemaMissing, StoreUnavailable, TransactionMisuse
from onceward.runtime import background, hints
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, Step
from onceward.runtime.scoped import PerLoop, PerProcess
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.base import Store
from onceward.storage.risks import NONE, Risks
from onceward.storage.sql import dialects, engines, schema, sweep, writes
from onceward.storage.sql.pools import Checkout, Pool

T = TypeVar("T")
Start = Callable[[Callable[[], Any]], background.Job[Any]]

_MIGRATION_TIMEOUT = 600.0
_NOT_DJANGOS_CONNECTION = (
    "Django's connection is none, since a store commits on connections of its own. To work on "
    "Django's database, use the forms in onceward.django, or `manage.py onceward`"
)

_by_url: dict[URL, "SqlStore"] = {}
_on_users_engines: weakref.WeakValueDictionary[int, "SqlStore"] = weakref.WeakValueDictionary()
_sqlite_pools: weakref.WeakSet[sqlalchemy.pool.Pool] = weakref.WeakSet()

# A write to SQLite opens the database, its journal and their folder.
_DESCRIPTORS_NEEDED = 3
# Another thread may take those that are freed, so there are enough for several tries.
_SPARE_DESCRIPTORS = 4 * _DESCRIPTORS_NEEDED
_spares: PerProcess[tuple[threading.Lock, list[int]]] = PerProcess(lambda: (threading.Lock(), []))


class PoolKind(enum.Enum):
    """Each kind of work has its own pool, so none can starve another or the user's."""

    COMMANDS = enum.auto()
    RENEWALS = enum.auto()
    TRANSACTIONS = enum.auto()
    BLOCKING = enum.auto()  # for a caller that blocks its event loop, whose tasks hold the others
    RUNS = enum.auto()  # a request holds its transaction while its workflow runs

    @property
    def has_transactions(self) -> bool:
        return self in (PoolKind.TRANSACTIONS, PoolKind.RUNS)


class SqlStore(Store):
    kind = "sql"

    def __init__(self, engine: Engine, *, ours: bool) -> None:
        url = engine.url
        self.family = dialects.family(engine.dialect)
        self.is_async = engine.dialect.is_async
        self.in_memory = engines.is_in_memory(url)
        self.file = engines.sqlite_file(url)
        self.url = url
        super().__init__(engines.label(url), url.password, needs_loop=self.is_async and not ours)
        self.is_users_engine = not ours
        self._users_engine = None if ours else engine
        self._first_engine = engine
        self._blocking: PerProcess[dict[PoolKind, Pool]] = PerProcess(dict)
        self._on_loop: PerLoop[dict[PoolKind, Pool]] = PerLoop(dict, _close_pools)
        self._our_engine: PerProcess[Engine] | PerLoop[Engine] = (
            PerLoop(lambda: engines.build(url), lambda made: greenlet_spawn(made.dispose))
            if self.is_async
            else PerProcess(lambda: engines.build(url))
        )
        if not ours:
            _on_users_engines[id(self)] = self

    @property
    def engine(self) -> Engine:
        """The engine for users' sessions. With an async driver, this is its `sync_engine`."""
        return self._users_engine or self._our_engine.get()

    @property
    def can_group(self) -> bool:
        """Whether the commands of several callers may share a connection and a statement."""
        return not (self.in_memory or engines.may_depend_on_caller(self._first_engine))

    def prepare(self, accepted: Risks = NONE) -> Flow[None]:
        remedy = "give it another file or a Redis"
        self.refuse_own_lock("a leased call, lock, sequence or stock", remedy)
        yield from ()

    def refuse_own_lock(self, who: str, remedy: str) -> None:
        if self.file and writes.holds_sqlite_write_lock(self.file):
            raise TransactionMisuse(
                f"{who} cannot use {self.label} inside an atomic call or a handler, which holds "
                f"SQLite's only write lock: {remedy}"
            )

    def with_driver(self, *, is_async: bool) -> "SqlStore":
        """Return a store for the same database, with a sync or an async driver."""
        if self.is_async == is_async:
            return self
        return _own_store(engines.with_usual_driver(self.url, is_async=is_async))

    def with_unicode(self) -> "SqlStore":
        """Return a store for the same database, whose connections carry any text."""
        url = self.url
        if self.family == "mysql":
            url = url.difference_update_query(["collation"]).update_query_dict(
                {"charset": "utf8mb4"}
            )
        elif url.get_driver_name().startswith("psycopg"):
            url = url.update_query_dict({"client_encoding": "utf8"})
        return _own_store(url)

    def for_own_thread(self) -> "SqlStore":
        """Return a store that a thread of ours can use, which a user's async engine is not."""
        return _own_store(self.url) if self.needs_loop else self

    def checkout(self, kind: PoolKind, revision: str = schema.KEYS) -> Flow[Checkout]:
        """Return an unopened checkout. `revision` is the migration whose tables the work needs."""
        if self.in_memory and not kind.has_transactions:
            return Checkout(self._private_memory(), revision)
        is_on_loop = self.needs_loop or (self.is_async and kind is not PoolKind.RENEWALS)
        if is_on_loop and kind is not PoolKind.BLOCKING:
            return Checkout((yield Step(self._blocking_pool, self._loop_pool, (kind,))), revision)
        return Checkout(self._blocking_pool(kind), revision)

    def own_pool(self, size: int) -> Pool:
        """Return a new pool for so many transactions at once. The caller disposes of it."""
        start = _in_task if self.is_async else background.in_thread
        connections = engines.kept_connections(self.engine, size)
        return Pool(self, self.engine, connections, start, FairSemaphore(size), autocommit=False)

    def call(
        self,
        work: Callable[[Connection], T],
        kind: PoolKind = PoolKind.COMMANDS,
        *,
        timeout: float = TIMEOUT,
        first: bool = False,
        revision: str = schema.KEYS,
    ) -> Flow[T]:
        """Do `work` and commit it. It must be safe to repeat."""
        if kind is PoolKind.RENEWALS:
            with contextlib.suppress(StoreUnavailable):
                return (yield from self._call(work, kind, timeout, first, revision))
            # If that connection is lost and no new one can be had, the callers' may still work.
            kind, first = PoolKind.COMMANDS, True
        return (yield from self._call(work, kind, timeout, first, revision))

    def connect_for_renewals(self, shard: str | None) -> Flow[None]:
        def ping(connection: Connection) -> None:
            connection.exec_driver_sql("SELECT 1").close()

        return self._call(ping, PoolKind.RENEWALS, TIMEOUT, False, schema.NOTHING)

    async def leave_loop(self) -> None:
        await self._on_loop.close()
        await sweep.finish_on_this_loop()

    def _call(
        self,
        work: Callable[[Connection], T],
        kind: PoolKind,
        timeout: float,
        first: bool,
        revision: str,
    ) -> Flow[T]:
        checkout = yield from self.checkout(kind, revision)

        def work_and_commit(connection: Connection) -> T:
            result = work(connection)
            checkout.finish()
            return result

        try:
            return (yield from checkout.open(work_and_commit, timeout=timeout, first=first))
        finally:
            checkout.close()

    def require_tables(self, revision: str) -> Flow[None]:
        remedy = f"check that it is the right store, or make them with {hints.command('migrate')}"
        if self.file and not os.path.exists(self.file):
            raise SchemaMissing(f"{self.file} does not exist, nor do onceward's tables: {remedy}")
        if (yield from self.call(schema.revision_of, revision=schema.NOTHING)) < revision:
            raise SchemaMissing(f"{self.label} does not have onceward's tables: {remedy}")

    def migrate(self) -> Flow[None]:
        yield from self.call(_migrate, PoolKind.TRANSACTIONS, timeout=_MIGRATION_TIMEOUT)

    def _blocking_pool(self, kind: PoolKind) -> Pool:
        pools = self._blocking.get()
        if kind not in pools:
            if self.is_async and kind in (PoolKind.RENEWALS, PoolKind.BLOCKING):
                pool = self._pool(kind, self._users_engine or engines.build(self.url), _on_own_loop)
            elif self.is_async:
                pool = self._pool_on_temporary_loops(kind)
            else:
                pool = self._pool(
                    kind,
                    self.engine,
                    background.in_place if self.in_memory else background.in_thread,
                )
            pools.setdefault(kind, pool)
        return pools[kind]

    async def _loop_pool(self, kind: PoolKind) -> Pool:
        pools = self._on_loop.get()
        if kind not in pools:
            # A command must not hold SQLite's write lock while its caller's loop is blocked.
            is_apart = self.file and not kind.has_transactions
            pools[kind] = self._pool(kind, self.engine, _on_own_loop if is_apart else _in_task)
        return pools[kind]

    def _pool(self, kind: PoolKind, engine: Engine, start: Start) -> Pool:
        if kind is PoolKind.RENEWALS:
            connections = engines.kept_connections(engine, 1)
            start = _with_spare_descriptors(start) if self.file else start
        else:
            connections = engine.pool if self.in_memory else engine.pool.recreate()
        is_single = self.family == "sqlite" or kind is PoolKind.RENEWALS
        capacity = 1 if is_single else engines.capacity(connections, overflow=kind.has_transactions)
        if self.file and not self.is_async:
            _sqlite_pools.add(connections)
        return Pool(
            self,
            engine,
            connections,
            start,
            FairSemaphore(capacity),
            not kind.has_transactions,
        )

    def _pool_on_temporary_loops(self, kind: PoolKind) -> Pool:
        """Serve blocking code through an async driver: a loop and a connection for each call."""

        def start(work: Callable[[], T]) -> background.Job[T]:
            return background.in_thread(lambda: asyncio.run(greenlet_spawn(work)))

        return self._pool(kind, engines.build(self.url, pooled=False), start)

    def _private_memory(self) -> Pool:
        # An in-memory database has one connection, and our commits must not be its user's.
        pools = self._blocking.get()
        if PoolKind.COMMANDS not in pools:
            engine = engines.build(make_url("sqlite://"))
            pools.setdefault(
                PoolKind.COMMANDS, self._pool(PoolKind.COMMANDS, engine, background.in_thread)
            )
        return pools[PoolKind.COMMANDS]

    def _dispose(self, engine: Engine) -> None:
        schema.forget(engine.dialect)
        pools = self._blocking.get()
        if self.is_async and not self.in_memory:
            if blocking := pools.pop(PoolKind.BLOCKING, None):
                wait([_on_own_loop(blocking.dispose)], TIMEOUT)
            with contextlib.suppress(RuntimeError):  # no loop is running, so it has no pools
                pools = self._on_loop.get()
        _dispose_pools(pools)


def _in_task(work: Callable[[], T]) -> background.Job[T]:
    return background.in_task(greenlet_spawn(work))


def _on_own_loop(work: Callable[[], T]) -> Future[T]:
    return background.on_own_loop(greenlet_spawn(work))


def _with_spare_descriptors(start: Start) -> Start:
    """Let the work open SQLite's journal even if the process can open no more files.

    Outside WAL mode, each write opens that file, and a renewal that fails loses its lease.
    """
    return lambda work: start(_spares_freed()(work))


@contextlib.contextmanager
def _spares_freed() -> Iterator[None]:
    """Close a few spare descriptors for the block to use, and open the spares again after it."""
    lock, spares = _spares.get()
    with lock:
        for _ in range(min(_DESCRIPTORS_NEEDED, len(spares))):
            os.close(spares.pop())
    try:
        yield
    finally:
        with lock, contextlib.suppress(OSError):
            while len(spares) < _SPARE_DESCRIPTORS:
                spares.append(os.open(os.devnull, os.O_RDONLY))


def _migrate(connection: Connection) -> None:
    schema.forget(connection.dialect)
    schema.ensure(connection, schema.HEAD)


def _dispose_pools(pools: dict[PoolKind, Pool]) -> None:
    while pools:
        pools.popitem()[1].dispose()


# A copy from `execution_options` would not hear of its original's disposal through a listener of
# its own. The two have the same dialect.
@event.listens_for(Engine, "engine_disposed")
def _dispose_with_engine(engine: Engine) -> None:
    for reference in _on_users_engines.valuerefs():
        if (store := reference()) and store.engine.dialect is engine.dialect:
            store._dispose(engine)


_close_pools = functools.partial(greenlet_spawn, _dispose_pools)


def _close_idle_sqlite() -> None:
    # A child that inherits an open SQLite file believes that it holds its parent's locks.
    for pool in list(_sqlite_pools):
        pool.dispose()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_idle_sqlite)


def store_of_url(text: str) -> SqlStore:
    return _own_store(engines.parse(text))


def _own_store(url: URL) -> SqlStore:
    return _by_url.get(url) or _by_url.setdefault(url, SqlStore(engines.build(url), ours=True))


def store_of_engine(given: object) -> SqlStore:
    engine = getattr(given, "sync_engine", given)
    if not isinstance(engine, Engine) or hasattr(given, "sync_connection"):
        raise ConfigurationError(
            "a store is a URL, a SQLAlchemy engine or a redis-py client, "
            f"not {type(given).__name__}{hints.for_django(_NOT_DJANGOS_CONNECTION)}"
        )
    # The store is kept on the engine, so that our pools live exactly as long as it does.
    held: dict[str, SqlStore] = vars(engine)
    return held.get("_onceward") or held.setdefault("_onceward", SqlStore(engine, ours=False))
