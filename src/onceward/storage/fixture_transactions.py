"""A transaction of our own inside the one that a user's test will roll back."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Column, Connection, Engine, MetaData, Table, event, exc
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, Step
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.fixtures import Fixture
from onceward.storage.sessionmakers import maker_for
from onceward.storage.sql import (
    batches,
    dialects,
    faults,
    guards,
    hooks,
    pools,
    schema,
    sessions,
    tenancy,
)
from onceward.storage.sql.adapters import sqlalchemy as adapter
from onceward.storage.sql.hooks import Listener
from onceward.storage.sql.store import SqlStore, store_of_engine
from onceward.storage.sql.transactions import OwnTransaction, Savepoint, run_here, step_on
from onceward.storage.sql.writes import TRACKER

T = TypeVar("T")

# What a transaction keeps on its connection, which here serves many of them.
_IS_IN_USE = "onceward_is_in_use"
_ATTRIBUTES = (_IS_IN_USE, adapter.LENDER, TRACKER, dialects.HAS_FAILED)
_QUEUE = "onceward_queue"
_numbers = itertools.count()


def store_of(fixture: Fixture) -> SqlStore:
    return store_of_engine(fixture.bind.engine)


def maker_in(fixture: Fixture, usual: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Return what makes sessions that write where the test does. `is_async` is about `usual`."""
    store = store_of(fixture)
    prepare(fixture)
    make = fixture.maker or (usual if store.is_async == is_async else maker_for(store, None))
    return fixture.binding(make)


def prepare(fixture: Fixture) -> None:
    """Have a session's commit on the test's connection work as a real one, and commit nothing."""
    bind = fixture.bind
    if not isinstance(bind, Connection) or sessions.ON_BEGIN in vars(bind):
        return
    vars(bind)[sessions.ON_BEGIN] = _watch
    if fixture.session:  # which may have begun already
        _watch(getattr(fixture.session, "sync_session", fixture.session))
    if bind.dialect.name == "sqlite":
        # sqlite3 begins only at the first write, so releasing an earlier savepoint would commit.
        event.listen(bind, "savepoint", lambda db, _: dialects.acquire_sqlite_write_lock(db))


def _watch(session: Session) -> None:
    if not event.contains(session, "after_transaction_end", _run_hooks):
        event.listen(session, "after_transaction_end", _run_hooks)


def _run_hooks(session: Session, transaction: SessionTransaction) -> None:
    """Run what waits for a commit that will never come. A rollback has removed its own."""
    bind = session.bind
    if transaction.parent or not isinstance(bind, Connection) or vars(bind).get(_IS_IN_USE):
        return
    if bind.in_transaction() and not bind.invalidated:
        run_here(hooks.notify(_take_listeners(bind), committed=True))


def _take_listeners(connection: Connection) -> list[Listener]:
    driver = connection.connection.driver_connection
    waiting = None if guards.guards_on(driver) else adapter.take_hooks(driver)
    return waiting.take_listeners() if waiting else []


def _ensure_tables(connection: Connection) -> None:
    """Make all that the test may need, since a later upgrade would wait for the test's locks."""
    if schema.is_ensured(connection, schema.RUNS):
        return
    schema.ensure(connection, schema.RUNS)
    try:
        runs = Table("onceward_runs", MetaData(), Column("id"))
        connection.execute(runs.select().limit(1)).close()
    except exc.DBAPIError as error:
        if faults.fault_of(error) is not faults.Fault.TABLE_TOO_NEW:
            raise
        raise schema.missing("they are newer than the test's transaction") from None


class FixtureTransaction(OwnTransaction):
    """A savepoint on the test's connection, whose release stands for the commit."""

    is_shared = True
    restored_settings = frozenset(tenancy.NAMES)

    def __init__(self, fixture: Fixture, owner: str, *, queues: bool = True) -> None:
        """With `queues`, it waits for other requests, and takes over the test's session.

        Without, it may be inside the transaction of one of those.
        """
        super().__init__(store_of(fixture), owner)
        self._fixture, self._queues = fixture, queues
        given = fixture.session if queues else None
        self._session: Session | None = getattr(given, "sync_session", given)
        self._permit = contextlib.ExitStack()
        self._restoring = contextlib.ExitStack()
        self._savepoint: Savepoint | None = None
        self._ending: background.Job[None] | None = None

    def begin(self, first: Callable[[Connection], T]) -> Flow[T]:
        def begin() -> T:
            try:
                return first(self._open())
            except BaseException:
                self._undo()
                raise

        def attempt() -> Flow[T]:
            result: T = yield self.step(begin)
            return result

        if self._queues:
            queue = vars(self._fixture.bind).setdefault(_QUEUE, FairSemaphore(1))
            self._permit.callback(queue.leave, permit := queue.ask())
            if not (yield background.finished(permit, pools.QUEUE_TIMEOUT)):
                raise self.store.unavailable("another request has the test's one connection")
        dialect, deadline = self._fixture.bind.dialect, time.monotonic() + TIMEOUT
        return (yield from pools.retry_transient(attempt, self.store, dialect, deadline))

    def _open(self) -> Connection:
        fixture, restoring = self._fixture, self._restoring
        if session := self._session:
            self._take_over(session)
        connection = fixture.connection or fixture.bind
        self._is_outermost = not fixture.connection
        if isinstance(connection, Engine):
            connection = restoring.enter_context(connection.connect())
            connection.begin()
        restoring.callback(setattr, fixture, "connection", fixture.connection)
        fixture.connection, attributes = connection, vars(connection)
        outer = {name: attributes.pop(name) for name in _ATTRIBUTES if name in attributes}
        restoring.callback(attributes.update, outer)
        for name in _ATTRIBUTES:
            restoring.callback(attributes.pop, name, None)
        attributes[_IS_IN_USE] = True
        self.db = adapter.SqlAlchemyTransaction(connection)
        self._nested = connection.get_nested_transaction()
        dialects.acquire_sqlite_write_lock(connection)
        dialects.require_transaction(connection, self._owner, "the test's connection")
        _ensure_tables(connection)
        savepoint = Savepoint(self.db, f"onceward_test_{next(_numbers)}")
        savepoint.set()
        self._savepoint = savepoint
        return connection

    def _take_over(self, session: Session) -> None:
        """End the session's transaction, which is older than our savepoint, and note its state."""
        commits = sessions.commits_of(session)
        if session.in_transaction():
            expires, session.expire_on_commit = session.expire_on_commit, False
            try:
                commits.commit_for_the_handler(quietly=True)
            finally:
                session.expire_on_commit = expires
        commits.has_committed = commits.has_committed_writes = False
        for holder, name in (session, "join_transaction_mode"), (commits, "joined"):
            self._restoring.callback(setattr, holder, name, getattr(holder, name))
        self._restoring.callback(vars(session).pop, "get_bind", None)

    def outside_transaction(self, work: Callable[[Connection], T]) -> Flow[T]:
        own = FixtureTransaction(self._fixture, self._owner, queues=self._queues)
        try:
            return (yield from own.begin(work))
        finally:
            yield from own.rollback()

    def step(self, work: Callable[..., Any], *args: Any) -> Step:
        return step_on(self._fixture.bind.engine, work, *args)

    def note_settings(self, settings: Sequence[str]) -> None:
        # The test's transaction goes on, and must keep its constraints deferred.
        self.closing = tenancy.restoring(self.db.connection(), settings)[-1:]

    def may_chain(self) -> bool:
        return False

    def discard_connection(self) -> None:
        """The test needs it, and its rollback takes a handler's settings back."""

    def _take_back(self) -> None:
        pass

    def _commit(self, finish: Callable[[bool], None], timeout: float) -> Flow[None]:
        def commit() -> list[Listener]:
            assert self._savepoint
            connection = self.db.connection()
            try:
                finish(False)
                self._end_nested(connection, keep=True)
                self._savepoint.commit()  # which checks deferred constraints
                batches.send(connection, [self._savepoint.releasing] * self._savepoint.is_set)
            except BaseException:
                self._undo()
                raise
            self._savepoint = None
            listeners = _take_listeners(connection)
            with self._restoring:
                if self._is_outermost and connection is not self._fixture.bind:
                    connection.commit()
            return listeners

        with self._permit:
            listeners = yield self.step(commit)
            self.on_committed()
        yield from hooks.notify(listeners, committed=True)

    def rollback(self) -> Flow[None]:
        if self._ending:
            yield from background.until_done(self._ending)
        with self._permit:
            if self._savepoint:
                yield self.step(self._undo)

    def abandon(self) -> background.Job[None] | None:
        def undo() -> None:
            with self._permit:
                self._undo()

        if not (self._ending or (self._savepoint and self.store.is_async)):
            undo()
        elif not self._ending:
            self._ending = background.in_task(greenlet_spawn(undo))
        return self._ending

    def release(self) -> None:
        self.abandon()

    def _undo(self) -> None:
        savepoint, self._savepoint = self._savepoint, None
        self.on_end()
        with self._restoring, contextlib.suppress(exc.SQLAlchemyError):
            if savepoint:
                if self.db.session:
                    self.db.session.rollback()
                self._end_nested(self.db.connection(), keep=False)
                savepoint.undo(release=True)

    def _end_nested(self, connection: Connection, *, keep: bool) -> None:
        """End what SQLAlchemy has open inside, as the end of a real transaction would."""
        adapter.take_back_all(connection)
        while (inner := connection.get_nested_transaction()) and inner is not self._nested:
            inner.commit() if keep else inner.rollback()
