"""SQLAlchemy's sessions and connections, and a transaction of our own on a store's pool.

SQLAlchemy has no event after a connection's commit, and none that can take a savepoint's statement
over. So on the engines that we guard, the dialect's methods for those are wrapped.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Dialect, Engine, event, exc
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import Session, scoped_session

from onceward.errors import ConfigurationError, TransactionLost, TransactionMisuse
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, Step
from onceward.runtime.scoped import PerProcess
from onceward.storage.sql import (
    dialects,
    engines,
    guards,
    hooks,
    internals,
    schema,
    sessions,
    tenancy,
    writes,
)
from onceward.storage.sql.hooks import Callback, Listener, TransactionHooks
from onceward.storage.sql.pools import Checkout, Pool
from onceward.storage.sql.store import PoolKind, SqlStore
from onceward.storage.sql.transactions import (
    CallerTransaction,
    OwnTransaction,
    Savepoint,
    off_the_loop,
    run_here,
    step_on,
)

T = TypeVar("T")

_OUR_WRITE = re.compile(r"(?:INSERT INTO|UPDATE) (?:\S+\.)?onceward_(?:keys|outbox) ")
LENDER = "onceward_lender"
# By the id of the driver's connection, which is kept with them so that the id is not used again.
_hooks: PerProcess[dict[int, tuple[TransactionHooks, object]]] = PerProcess(dict)


class SqlAlchemyTransaction(CallerTransaction):
    def __init__(self, given: Any) -> None:
        if isinstance(given, scoped_session) or hasattr(given, "session_factory"):
            given = given()
        self.is_async = not isinstance(given, Session | Connection)
        if self.is_async:
            given = getattr(given, "sync_session", None) or given.sync_connection
        self.blocking: Session | Connection = given
        self.session = given if isinstance(given, Session) else None
        self._connection: Connection | None = None

    @functools.cached_property
    def engine(self) -> Engine:
        if isinstance(self.blocking, Connection):
            return self.blocking.engine
        try:
            return self.blocking.get_bind().engine
        except exc.UnboundExecutionError:
            raise ConfigurationError(
                "this Session has no default bind, so the key has no database: give it one"
            ) from None

    def connection(self) -> Connection:
        if not self._connection:
            observe(self.engine.dialect)
            db = self.blocking
            self._connection = db.connection() if isinstance(db, Session) else db
        return self._connection

    def hooks(self) -> TransactionHooks:
        return hooks_of(self.connection())

    def hooks_in_use(self) -> TransactionHooks | None:
        return _hooks_in_use(self.connection())

    def on_commit(self, callback: Callback) -> None:
        if self.session:  # which may be in a savepoint that it has not yet sent
            sessions.commits_of(self.session).add(callback, self.connection(), hooks_of)
        else:
            super().on_commit(callback)

    def is_unused(self) -> bool:
        if not (session := self.session):
            return not self.blocking.in_transaction()
        # One that is bound to a connection may be about to join a transaction there.
        is_alone = isinstance(session.bind, Engine) and "get_bind" not in vars(session)
        return is_alone and not (session.in_transaction() or session.identity_map)

    def rollback(self) -> None:
        self._connection = None
        self.blocking.rollback()

    def unflushed(self) -> set[int]:
        session = self.session
        return {*map(id, (*session.new, *session.dirty, *session.deleted))} if session else set()

    def for_sqlalchemy(self) -> Session | Connection:
        return self.blocking

    def hooks_of_unflushed(self) -> set[TransactionHooks]:
        session = self.session
        assert session
        kinds = {*map(type, (*session.new, *session.dirty, *session.deleted))}
        return {hooks_of(session.connection({"mapper": kind})) for kind in kinds}

    def handles(self) -> Sequence[object]:
        return [self.connection(), *filter(None, [self.session])]

    def flush(self) -> None:
        if self.session:
            sessions.flush(self.session)

    def enter(self, savepoint: Savepoint) -> None:
        lend(self.connection(), savepoint)
        try:
            savepoint.nested = self.blocking.begin_nested()
            if isinstance(self.blocking, Session):
                self.blocking.connection()  # a session takes its savepoint only when it is used
        finally:
            _lender_of(self.connection()).offer = None

    def prepare_to_leave(self, savepoint: Savepoint) -> None:
        self.flush()
        if not savepoint.nested.is_active or self.connection().closed:
            raise TransactionLost
        while (inner := self.blocking.get_nested_transaction()) is not savepoint.nested:
            assert inner
            inner.commit()

    def leave(self, savepoint: Savepoint) -> None:
        _lender_of(self.connection()).take_back(savepoint)
        if isinstance(self.blocking, Session):
            sessions.commit_quietly(self.blocking, savepoint.nested)
        else:
            savepoint.nested.commit()

    def abort(self, savepoint: Savepoint) -> None:
        _lender_of(self.connection()).take_back(savepoint)
        while inner := self.blocking.get_nested_transaction():
            inner.rollback()
            if inner is savepoint.nested:
                return
        raise TransactionLost

    def invalidate(self) -> None:
        if self.blocking.in_transaction():
            with contextlib.suppress(exc.SQLAlchemyError):  # then it cannot commit anyway
                (self.session.connection() if self.session else self.connection()).invalidate()

    async def awaited(self, work: Callable[..., T], *args: Any) -> T:
        if self.is_async or not self.session or self.session.bind:
            return await super().awaited(work, *args)
        return await off_the_loop(None, work, *args)  # type: ignore[no-any-return]


adapt = SqlAlchemyTransaction


class PooledTransaction(OwnTransaction):
    """Our own transaction, on a connection from the store's pool."""

    is_pooled = True
    restored_settings = frozenset(tenancy.NAMES)

    def __init__(
        self,
        store: SqlStore,
        owner: str,
        revision: str = schema.KEYS,
        pool: Pool | None = None,
        *,
        kind: PoolKind = PoolKind.TRANSACTIONS,
        in_place: bool = False,
    ) -> None:
        """`pool` takes the place of the store's pool of that `kind`.

        With `in_place`, it works in the caller's thread, under the driver's own time-outs alone.
        """
        super().__init__(store, owner)
        self._revision, self._kind, self._in_place = revision, kind, in_place
        self._checkout = Checkout(pool, revision) if pool else None

    def begin(self, first: Callable[[Connection], T]) -> Flow[T]:
        def begin(connection: Connection) -> T:
            self.db = SqlAlchemyTransaction(connection)
            if not connection.in_transaction():
                connection.begin()
            dialects.require_transaction(connection, self._owner, "the engine")
            dialects.acquire_sqlite_write_lock(connection)
            self._translation = connection.get_execution_options().get("schema_translate_map")
            result = first(connection)
            connection.execution_options(**{engines.OUTSIDE: False})  # it is the handler's now
            self._options = connection.get_execution_options()
            return result

        return (yield from (yield from self._checked_out()).open(begin))

    def must_queue(self) -> Flow[bool]:
        return (yield from self._checked_out()).must_queue

    def _checked_out(self) -> Flow[Checkout]:
        if not self._checkout:
            self._checkout = yield from self.store.checkout(self._kind, self._revision)
            if self._in_place:
                self._checkout.start = background.in_place
        return self._checkout

    def work_in_place(self) -> None:
        self._in_place = not self.store.is_async
        if self._in_place and self._checkout:
            self._checkout.start = background.in_place

    def outside_transaction(self, work: Callable[[Connection], T]) -> Flow[T]:
        return self.store.call(work, revision=self._revision)

    def step(self, work: Callable[..., Any], *args: Any) -> Step:
        return step_on(self.db.engine, work, *args)

    def note_settings(self, settings: Sequence[str]) -> None:
        self.closing = tenancy.restoring(self.db.connection(), settings)

    def may_chain(self) -> bool:
        connection = self.db.connection()
        is_as_given = connection.get_execution_options() == self._options
        return is_as_given and not (self.db.hooks_in_use() or _has_transaction_hooks(connection))

    def discard_connection(self) -> None:
        if self._checkout and not self.store.in_memory:
            self._checkout.is_spent = True

    def _take_back(self) -> None:
        ours = {"schema_translate_map": self._translation, engines.OUTSIDE: True}
        self.db.connection().execution_options(**ours)

    def _commit(self, finish: Callable[[bool], None], timeout: float) -> Flow[None]:
        checkout, is_committed = self._checkout, False
        listeners: list[Listener] = []
        assert checkout

        # One job, which thus needs nothing of an event loop that another handler may block.
        def commit(connection: Connection) -> None:
            nonlocal is_committed
            finish(True)
            # They run below, where the commit's time-out does not cover them.
            if taken := take_hooks(connection.connection.driver_connection):
                listeners.extend(taken.take_listeners())
            checkout.finish()
            is_committed = True

        def after_the_job(_: object) -> None:
            if listeners:
                hooks.in_background(listeners, committed=is_committed)

        try:
            yield from checkout.call(commit, timeout)
        except BaseException:
            self._close().add_done_callback(after_the_job)  # it may still be running
            raise
        self._close()
        self.on_committed()
        yield from hooks.notify(listeners, committed=True)

    def rollback(self) -> Flow[None]:
        if (checkout := self._checkout) and not (yield background.finished(self._close(), TIMEOUT)):
            checkout.give_up()

    def release(self) -> None:
        if self._checkout:
            self._close()

    def abandon(self) -> background.Job[None] | None:
        if not self._checkout:
            return None
        self._checkout.give_up()
        return self._close()

    def _close(self) -> background.Job[None]:
        checkout, self._checkout = self._checkout, None
        assert checkout
        self.on_end()
        if hasattr(self, "db"):  # a handler that is still at work must not commit before this
            vars(self.db.connection())["commit"] = _refuse_late_commit
        return checkout.close(self.on_end)  # again, since a claim may still be running


def _has_transaction_hooks(connection: Connection) -> bool:
    """Whether a user's listener waits for each transaction, perhaps to give it a setting."""
    events = (connection, "begin"), (connection, "commit"), (connection.engine.pool, "checkout")
    return any(internals.listeners_of(*each) for each in events)


def _refuse_late_commit() -> None:
    raise TransactionMisuse("this connection's transaction has ended")


def hooks_of(connection: Connection) -> TransactionHooks:
    observe(connection.dialect)
    driver = connection.connection.driver_connection
    return _hooks.get().setdefault(id(driver), (TransactionHooks(), driver))[0]


def _hooks_in_use(connection: Connection) -> TransactionHooks | None:
    if not (known := _hooks.get()) or connection.closed or connection.invalidated:
        return None
    return known.get(id(connection.connection.driver_connection), (None, None))[0]


def take_hooks(driver: object) -> TransactionHooks | None:
    return _hooks.get().pop(id(driver), (None, None))[0]


class _Lender:
    """Lets a connection's `begin_nested` take one of our savepoints, in place of a new one."""

    def __init__(self) -> None:
        self.offer: Savepoint | None = None
        self.standing_offer: Savepoint | None = None
        """Taken by each nested transaction that is the outermost."""
        self.lent: dict[str, Savepoint | None] = {}  # by SQLAlchemy's name; None if taken back

    def take_back(self, savepoint: Savepoint) -> None:
        """From now on, the end of its nested transaction sends nothing."""
        self.lent |= {name: None for name, each in self.lent.items() if each is savepoint}


def _lender_of(connection: Connection) -> _Lender:
    lender: _Lender = vars(connection).get(LENDER) or _Lender()
    vars(connection)[LENDER] = lender
    return lender


def lend(connection: Connection, savepoint: Savepoint, *, standing: bool = False) -> None:
    """Have the next nested transaction use this savepoint, or with `standing` each outermost."""
    observe(connection.dialect)
    setattr(_lender_of(connection), "standing_offer" if standing else "offer", savepoint)


def take_back_all(connection: Connection) -> None:
    """From now on, the end of a nested transaction that has a savepoint of ours sends nothing."""
    lender = _lender_of(connection)
    lender.lent = dict.fromkeys(lender.lent)


def observe(dialect: Any) -> None:
    """Wrap the methods of one engine's dialect that end transactions and savepoints."""
    if hasattr(dialect, "_onceward"):
        return
    dialects.family(dialect)
    for method in (_do_commit, _do_savepoint, _do_release_savepoint, _do_rollback_to_savepoint):
        _wrap(dialect, method.__name__[1:], method)
    for name in ("do_rollback", "do_close", "do_terminate"):
        _wrap(dialect, name, _do_rollback)
    dialect._onceward = True


def _wrap(dialect: Dialect, name: str, method: Callable[..., None]) -> None:
    usual = getattr(dialect, name)
    if not hasattr(usual, "is_ours"):  # another thread may have got here first
        wrapped: Any = functools.partial(method, dialect, usual)
        wrapped.is_ours = True
        setattr(dialect, name, wrapped)


def _driver_of(dialect: Dialect, connection: Any) -> object:
    return dialect.get_driver_connection(getattr(connection, "dbapi_connection", connection))


def _do_commit(dialect: Dialect, usual: Callable[[Any], None], connection: Any) -> None:
    driver = _driver_of(dialect, connection)
    waiting = _hooks.get().get(id(driver), (None, None))[0]
    try:
        # Where every way to commit ends, such as a transaction object's.
        if around := guards.guards_on(driver):
            around[-1].commits.refuse("commit")
        if waiting:
            waiting.check()
    except Exception:
        dialect.do_rollback(connection)  # SQLAlchemy counts it as over, and would leave it open
        raise
    is_committed, waiting = False, take_hooks(driver)
    try:
        usual(connection)
        is_committed = True
    finally:
        if waiting:
            run_here(waiting.end(committed=is_committed))


def _do_rollback(dialect: Dialect, usual: Callable[[Any], None], connection: Any) -> None:
    waiting = take_hooks(_driver_of(dialect, connection)) if _hooks.get() else None
    try:
        usual(connection)
    finally:
        if waiting:
            run_here(waiting.end(committed=False))


def _do_savepoint(
    _: Dialect, usual: Callable[..., None], connection: Connection, name: str
) -> None:
    if lender := vars(connection).get(LENDER):
        is_outermost = not connection.in_nested_transaction()
        if is_outermost and (savepoint := lender.standing_offer):
            lender.lent[name] = savepoint
            return savepoint.set()  # type: ignore[no-any-return]
        if savepoint := lender.offer:
            lender.lent[name], lender.offer = savepoint, None
            return savepoint.set()  # type: ignore[no-any-return]
    usual(connection, name)
    if waiting := _hooks_in_use(connection):
        waiting.note_savepoint(name)
    return None


def _do_release_savepoint(
    _: Dialect, usual: Callable[..., None], connection: Connection, name: str
) -> None:
    if not ((lender := vars(connection).get(LENDER)) and name in lender.lent):
        usual(connection, name)
    elif savepoint := lender.lent.pop(name):
        savepoint.commit()


def _do_rollback_to_savepoint(
    _: Dialect, usual: Callable[..., None], connection: Connection, name: str
) -> None:
    if not ((lender := vars(connection).get(LENDER)) and name in lender.lent):
        usual(connection, name)
        if waiting := _hooks_in_use(connection):
            run_here(waiting.undo_to(name))
    elif savepoint := lender.lent.pop(name):
        savepoint.undo()


# These listen to all engines, since a write beside a guarded transaction may come from any.
# Outside such a transaction they do nothing.


@event.listens_for(Engine, "before_cursor_execute")
def _check_statement(
    connection: Connection, _: object, statement: str, values: object, context: Any, __: object
) -> None:
    for guard in guards.watching_guards():
        if is_within(guard, connection):
            guard.note_statement(statement, values)
            continue
        if context and context.execution_options.get(engines.OUTSIDE):
            continue
        # Our statements on Django's connection pass its execute wrappers by.
        wrapper = getattr(_borrowed_from(connection), "wrapper", None)
        if wrapper and writes.is_write(statement):
            guards.check_django_write(guard, wrapper)
        elif is_beside(guard, connection) and writes.is_write(statement):
            guard.outside.refuse(
                "this write on another connection",
                "write through its own db, which in a request is onceward.current_session()",
            )


@event.listens_for(Engine, "after_cursor_execute")
def _note_statement(connection: Connection, cursor: Any, statement: str, *_: object) -> None:
    if tracker := vars(connection).get(writes.TRACKER):
        tracker.note(statement, cursor.rowcount)
    observer = guards.write_observer.get()
    is_mysql = connection.dialect.name in ("mysql", "mariadb")
    on_mysql = is_mysql and guards.guards_on(connection.connection.driver_connection)
    if not ((observer or on_mysql) and writes.may_write(statement)):
        return
    if on_mysql and not _OUR_WRITE.search(statement):
        on_mysql[-1].note_mysql_write(connection.connection.cursor)
    if observer and not connection.get_execution_options().get(engines.OUTSIDE):
        if borrowed := _borrowed_from(connection):
            if not (borrowed.may_commit_unseen or dialects.is_autocommit(connection)):
                observer(borrowed.hooks())
        elif not dialects.is_autocommit(connection):
            observer(hooks_of(connection))


@event.listens_for(Engine, "handle_error")
def _note_failure(failure: ExceptionContext) -> None:
    if failure.connection:
        vars(failure.connection)[dialects.HAS_FAILED] = True


def is_beside(guard: guards.GuardedTransaction, bind: Engine | Connection) -> bool:
    """Whether this is another connection to the guard's database."""
    if bind.get_execution_options().get(engines.OUTSIDE):
        return False
    return engines.address_of(bind.engine) == guard.address and not is_within(guard, bind)


def is_within(guard: guards.GuardedTransaction, bind: Engine | Connection) -> bool:
    """Whether this connection works in the guard's transaction."""
    if not isinstance(bind, Connection) or bind is guard.connection:
        return bind is guard.connection
    # All sessions of an in-memory database share a connection, which each of them would commit.
    is_shared = bind.engine.pool is guard.connection.engine.pool and guard.db.store.in_memory
    is_same = bind.connection.driver_connection is guard.driver
    return is_same and (not is_shared or _borrowed_from(bind) is not None)


def _borrowed_from(connection: Connection) -> CallerTransaction | None:
    """Return the adapter of the library that owns this connection, if that is not SQLAlchemy."""
    pooled: Any = connection.connection
    return pooled.transaction if hasattr(pooled, "is_borrowed") else None


def check_send(connection: Connection) -> None:
    """Raise if a message that is sent on this connection would not commit with the key."""
    watching = guards.watching_guards()
    if not watching or connection.get_execution_options().get(engines.OUTSIDE):
        return
    if not any(is_within(guard, connection) for guard in watching):
        watching[-1].outside.refuse("this send on another connection", "send it on its own db")


def check_other_sessions(guard: guards.GuardedTransaction) -> None:
    """Raise if another session on the guard's database holds changes to write later."""
    for session in guard.outside.sessions:
        if session is guard.db.session or not sessions.has_changes(session):
            continue
        with contextlib.suppress(exc.UnboundExecutionError):
            if is_beside(guard, session.get_bind()):
                guard.outside.refuse(
                    "the change that is waiting in another session",
                    "make it in its own db, which in a request is onceward.current_session()",
                )
