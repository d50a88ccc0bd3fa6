"""An open transaction behind one interface, whether it is the caller's or our own.

Our SQL always runs on a SQLAlchemy `Connection`. The modules in adapters/ get one from each kind
of `db`, and keep that library's own idea of the transaction in step with our savepoints.
"""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from onceward.errors import TransactionLost
from onceward.runtime import background
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.storage.sql import batches, dialects, engines, faults
from onceward.storage.sql.hooks import Callback, TransactionHooks
from onceward.storage.sql.store import SqlStore, store_of_engine
from onceward.storage.sql.writes import Address

T = TypeVar("T")

COMMIT_REFUSED = "onceward: a handler must not commit its transaction"
# Rolled back, so that the constraints keep their modes and deferred triggers run only at the end.
_CHECK_DEFERRED = (
    "SAVEPOINT onceward_check",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "ROLLBACK TO SAVEPOINT onceward_check",
)


_CAN_DEFER = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgdeferrable)::text"
_CATALOG_TRUSTED_FOR = 1.0

# Whether each database has a deferrable constraint, and until when that is trusted. One that is
# added meanwhile is still checked, at the real commit.
_can_defer: dict[Address, tuple[bool, float]] = {}


def forbidding_commit(name: str) -> str:
    """Return a statement after which PostgreSQL refuses to commit, until `CLOSE name`.

    A commit reads such a cursor to its end, and this one raises an error when it is read.
    """
    return f"DECLARE {name} CURSOR WITH HOLD FOR SELECT current_setting('{COMMIT_REFUSED}')"


def step_on(engine: Engine, work: Callable[..., Any], *args: Any) -> Step:
    """Run blocking code that uses this engine, or the sync face of an async one."""
    awaited = greenlet_spawn if engine.dialect.is_async else functools.partial(off_the_loop, engine)
    return Step(work, functools.partial(awaited, work), args)


async def off_the_loop(engine: Engine | None, work: Callable[..., Any], *args: Any) -> Any:
    if engine and engines.is_in_memory(engine.url):  # whose connection may belong to this thread
        return work(*args)
    return await background.to_the_end(background.in_thread(lambda: work(*args)))


def run_here(flow: Flow[T]) -> T:
    """Run a flow from blocking code, which may be the sync face of an async driver."""
    return await_only(arun(flow)) if in_greenlet() else run(flow)


class CallerTransaction(ABC):
    """The open transaction of a `db`. Methods that do I/O block: call them through `step`."""

    is_async = False
    session: Session | None = None
    """The ORM session that works in this transaction, if there is one."""
    may_commit_unseen = False
    """Whether a handler that has ended the transaction could then have committed something."""

    @property
    @abstractmethod
    def engine(self) -> Engine: ...

    @abstractmethod
    def connection(self) -> Connection:
        """Return a connection in this transaction."""

    @abstractmethod
    def hooks(self) -> TransactionHooks:
        """Return this transaction's hooks, or raise if its end cannot be observed."""

    @abstractmethod
    def hooks_in_use(self) -> TransactionHooks | None:
        """Return the hooks if something has asked for them."""

    @abstractmethod
    def invalidate(self) -> None:
        """Make sure that this transaction does not commit."""

    def is_unused(self) -> bool:
        """Whether it has not begun and holds nothing, so that it needs no savepoint."""
        return False

    def rollback(self) -> None:
        raise NotImplementedError

    def unflushed(self) -> set[int]:
        """Return the ids of the objects whose changes are still in memory."""
        return set()

    def for_sqlalchemy(self) -> Session | Connection:
        """Return the session, if there is one, or else a connection."""
        return self.connection()

    def hooks_of_unflushed(self) -> set[TransactionHooks]:
        """Return the hooks of the transactions that those changes will be written in."""
        return set()

    def handles(self) -> Sequence[object]:
        """Return the objects whose `commit`, `rollback` and `close` the commit guard replaces."""
        return ()

    def on_commit(self, callback: Callback) -> None:
        self.hooks().add(callback)

    def flush(self) -> None:  # noqa: B027 - only an ORM session has anything to write
        """Write the changes that are still in memory."""

    def enter(self, savepoint: "Savepoint") -> None:  # noqa: B027
        """Tell the library of a savepoint that we have set. `leave` or `abort` must follow."""

    def prepare_to_leave(self, savepoint: "Savepoint") -> None:  # noqa: B027
        """Finish the work inside the savepoint, or raise if that work cannot be kept."""

    def leave(self, savepoint: "Savepoint") -> None:  # noqa: B027
        """Tell the library that we have released the savepoint."""

    def abort(self, savepoint: "Savepoint") -> None:  # noqa: B027
        """Tell the library that we are about to roll back to the savepoint."""

    def native(self, error: exc.DBAPIError) -> BaseException:
        """Return the error as this library would raise it."""
        return error

    @property
    def store(self) -> SqlStore:
        return store_of_engine(self.engine)

    @property
    def address(self) -> Address:
        return engines.address_of(self.engine)

    def step(self, work: Callable[..., Any], *args: Any) -> Step:
        """Run blocking code that uses this db."""
        return Step(self.call, self.awaited, (work, *args))

    def call(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return work(*args)
        except exc.DBAPIError as error:
            if (native := self.native(error)) is error:
                raise
            raise native from native.__cause__

    async def awaited(self, work: Callable[..., T], *args: Any) -> T:
        if self.is_async:
            return await greenlet_spawn(self.call, work, *args)
        return await off_the_loop(self.engine, self.call, work, *args)  # type: ignore[no-any-return]


class Savepoint:
    """A savepoint whose statements we send ourselves, so that they can share round trips."""

    def __init__(self, db: CallerTransaction, name: str) -> None:
        self._db, self.name = db, name
        self.setting, self.releasing = f"SAVEPOINT {name}", f"RELEASE SAVEPOINT {name}"
        self.is_set = False
        self._is_stale = False  # it has been committed, but not yet released
        self.is_last = False
        """Whether the real commit follows its next `commit` at once, and stands in for that."""
        self.nested: Any = None
        """The library's own object for this savepoint, between `enter` and its end."""

    def note_set(self) -> None:
        """Call this after `setting` has been sent."""
        self.is_set, self._is_stale = True, False
        if hooks := self._db.hooks_in_use():
            hooks.note_savepoint(self.name)

    def set(self) -> None:
        """Set it here, unless it is set and nothing has been written since."""
        if not self.is_set:
            batches.send(self._db.connection(), [self.releasing] * self._is_stale + [self.setting])
        self.note_set()

    def move(self) -> None:
        """Keep what was written, and set it anew. This raises if the transaction has ended."""
        batches.send(self._db.connection(), [self.releasing, self.setting])
        self.note_set()

    def commit(self) -> None:
        """Keep what was written as a commit would: a deferred constraint raises, and undoes it."""
        connection = self._db.connection()
        is_intact = not dialects.may_be_aborted(connection)
        if self.is_last and is_intact:
            return
        if connection.dialect.name != "postgresql":
            if connection.dialect.name == "sqlite":  # MySQL replaces it when it is next set
                batches.send(connection, [self.releasing])
            self.is_set = False
            return
        address, now = self._db.address, time.monotonic()
        can_defer, trusted_until = _can_defer.get(address, (True, 0.0))
        is_known = now < trusted_until
        if is_known and not can_defer and is_intact:
            self.is_set, self._is_stale = False, True
            return
        statements = [
            *_CHECK_DEFERRED,
            self.releasing,
            self.setting,
            *[_CAN_DEFER] * (not is_known),
        ]
        try:
            if answer := batches.send(connection, statements, fetch=not is_known):
                _can_defer[address] = answer[0] == "true", now + _CATALOG_TRUSTED_FOR
        except exc.DBAPIError as error:
            with contextlib.suppress(exc.SQLAlchemyError):
                self.undo()
            if faults.fault_of(error) is faults.Fault.ABORTED:  # for which a commit rolls back
                return
            raise
        self.note_set()

    def undo(self, *, release: bool = False) -> None:
        """Roll back to it. This raises if the transaction has ended."""
        statements = [f"ROLLBACK TO SAVEPOINT {self.name}", *[self.releasing] * release]
        batches.send(self._db.connection(), statements)
        self.is_set = not release
        if hooks := self._db.hooks_in_use():
            run_here(hooks.undo_to(self.name))


class OwnTransaction(ABC):
    """A transaction that we begin and commit, and in which a handler works in between."""

    db: CallerTransaction
    """Set once `begin` has a connection."""
    is_pooled = False
    """Whether its connection comes from the store's pool."""
    is_shared = False
    """Whether a test goes on to use its connection, and so must wait for each rollback."""
    restored_settings: frozenset[str] = frozenset()
    """The session's settings that its commit brings back, if a handler has changed them."""

    def __init__(self, store: SqlStore, owner: str) -> None:
        """`owner` is what errors call the feature that needs the transaction."""
        self.store, self._owner = store, owner
        self.closing: list[str] = []
        """Statements that must run after the handler, and before our own last ones."""
        self.on_end: Callable[[], None] = lambda: None
        """Called before we commit or roll back, perhaps more than once."""
        self.on_committed: Callable[[], None] = lambda: None
        """Called after a pooled connection has committed, and before the hooks."""

    @abstractmethod
    def begin(self, first: Callable[[Connection], T]) -> Flow[T]:
        """Begin and do `first`, which may be repeated on another connection.

        `commit` or one of the ways to roll back must follow, also if this raises.
        """

    def must_queue(self) -> Flow[bool]:
        """Whether `begin` would now wait for a connection."""
        yield from ()
        return False

    @abstractmethod
    def outside_transaction(self, work: Callable[[Connection], T]) -> Flow[T]:
        """Do `work`, which only reads, without waiting in `begin`'s queue."""

    @abstractmethod
    def step(self, work: Callable[..., Any], *args: Any) -> Step:
        """Run blocking code in the transaction."""

    def commit(
        self,
        handlers_work: Callable[[], None],
        last: Callable[[list[str], list[str]], None],
        timeout: float,
    ) -> Flow[None]:
        """Do the handler's closing work, then `last`, commit, and run the hooks.

        `last` gets statements to send before and after its own. A `DBAPIError` means that the
        database refused to commit, and `StoreUnavailable` that it may have committed.
        """

        def finish(may_commit: bool) -> None:
            handlers_work()
            self._take_back()
            if hooks := self.db.hooks_in_use():
                hooks.check()
            self.on_end()
            with_commit = may_commit and batches.has_pipeline(self.db.connection())
            last(self.closing, ["COMMIT"] * with_commit)

        with self._reading_errors():
            yield from self._commit(finish, timeout)

    @abstractmethod
    def rollback(self) -> Flow[None]:
        """Roll back, unless it has ended. This raises nothing."""

    @abstractmethod
    def release(self) -> None:
        """Roll back without waiting, when no handler is at work."""

    @abstractmethod
    def abandon(self) -> background.Job[None] | None:
        """Roll back without waiting, although the handler may still be at work."""

    def is_disconnected(self) -> bool:
        return self.db.connection().invalidated

    @abstractmethod
    def may_chain(self) -> bool:
        """Whether a commit by plain SQL would go unnoticed, as nothing waits for one."""

    @abstractmethod
    def discard_connection(self) -> None:
        """Have the connection closed when the transaction has ended."""

    def work_in_place(self) -> None:  # noqa: B027
        """From now on, use the caller's thread if it can, under the driver's time-outs alone."""

    def note_settings(self, settings: Sequence[str]) -> None:  # noqa: B027
        """Take note of the values of `tenancy.SETTINGS` from before the handler."""

    @abstractmethod
    def _take_back(self) -> None:
        """Make the connection ours again after the handler, or raise if it cannot commit."""

    @abstractmethod
    def _commit(self, finish: Callable[[bool], None], timeout: float) -> Flow[None]:
        """Call `finish`, with whether it may send COMMIT itself. Commit, or else roll back."""

    @contextlib.contextmanager
    def _reading_errors(self) -> Iterator[None]:
        try:
            yield
        except TransactionLost as error:
            raise self.store.unavailable(str(error)) from None
        except (exc.PendingRollbackError, exc.ResourceClosedError, OSError) as error:
            raise self.store.unavailable(type(error).__name__) from None
        except exc.DBAPIError as error:
            # Only an error that the server sent shows that it has not committed.
            if error.connection_invalidated or faults.fault_of(error) is faults.Fault.LOCKED:
                raise self.store.unavailable(error) from None
            error.hide_parameters = True
            raise
