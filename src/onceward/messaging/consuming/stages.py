"""Where a batch's handlers run: on their own, or in one transaction with a savepoint for each."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection, exc
from sqlalchemy.orm import Session

from onceward.errors import LockLost, TransactionLost, TransactionMisuse
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.inbox import Inbox, MessageAttempt
from onceward.runtime.flow import Flow, Step
from onceward.runtime.functions import refuse_coroutine
from onceward.storage.sessionmakers import Maker
from onceward.storage.sql import batches, faults, guards, schema, tenancy
from onceward.storage.sql.adapters.sqlalchemy import PooledTransaction, check_other_sessions
from onceward.storage.sql.guards import GuardedTransaction
from onceward.storage.sql.sessions import JoinedSession
from onceward.storage.sql.store import SqlStore
from onceward.storage.sql.transactions import OwnTransaction, Savepoint

# Deferred constraints and triggers run at the commit.
_COMMIT_TIMEOUT = 60.0
LOCK_FAULTS = (faults.Fault.CONFLICT, faults.Fault.LOCKED)
_SESSION_METHODS = (
    *("add", "delete", "merge", "expunge", "expunge_all", "flush", "refresh"),
    *("execute", "scalar", "scalars", "get", "begin"),
)


class BatchLost(Exception):
    """The whole transaction is lost, with the work of the earlier messages in it."""

    def __init__(self, cause: Exception, *, is_cut: bool = False, is_forced: bool = False) -> None:
        self.cause = cause
        self.is_cut = is_cut
        """Whether the connection was lost."""
        self.is_forced = is_forced
        """Whether the handler ended it, so that what it wrote may have been committed."""


class WriteNotUndone(TransactionMisuse):
    """The handler failed after a write to a table that MySQL cannot roll back."""


class Stage:
    """Runs handlers with no transaction of ours."""

    must_commit = False
    """Whether the batch must end before another handler runs."""

    def __init__(self, config: ConsumerConfig) -> None:
        self._config = config

    def open(self, attempts: Sequence[MessageAttempt]) -> Flow[bool]:
        """Return whether these messages are ours to run."""
        yield from ()
        return True

    def handle(self, pending: PendingMessage) -> Flow[Exception | None]:
        """Run the handler, and return its exception."""
        handler = self._config.handler
        try:
            result = yield Step(handler, handler, (pending.lend(),))
        except Exception as error:
            return error
        refuse_coroutine(handler, result)
        pending.delivery.outputs = result if self._config.has_outputs else ()
        return None

    def commit(self, attempts: Sequence[MessageAttempt]) -> Flow[None]:
        yield from ()

    def close(self) -> Flow[None]:
        yield from ()


class TransactionStage(Stage):
    """One savepoint moves along the transaction, to stand before each message in turn."""

    def __init__(self, config: ConsumerConfig, own: OwnTransaction, inbox: Inbox) -> None:
        super().__init__(config)
        self._own, self._inbox = own, inbox

    def open(self, attempts: Sequence[MessageAttempt]) -> Flow[bool]:
        def claim(connection: Connection) -> bool:
            if connection.dialect.name == "postgresql":
                reading = [f"SELECT {tenancy.SETTINGS}"]
                self._own.note_settings(batches.send(connection, reading, fetch=True))
            self._savepoint = Savepoint(self._own.db, "onceward_message")
            return self._inbox.claim(connection, attempts)

        return self._own.begin(claim)

    def handle(self, pending: PendingMessage) -> Flow[Exception | None]:
        own = self._own
        guard = GuardedTransaction(
            "the handler", own.db, pending.inbox_id, self._config.retention, is_ours=True
        )
        try:
            with guard:
                result = yield from self._run_handler(guard, pending)
            guard.close()
            yield own.step(self._keep)
        except Exception as error:
            guard.close()
            try:
                yield own.step(self._undo)
            except Exception as failure:
                # The handler's own time-out, too, costs an async driver its connection.
                is_own = guard.commits.breach or isinstance(error, TimeoutError)
                is_gone = faults.fault_of(failure) is faults.Fault.NO_SAVEPOINT
                is_forced = guard.has_lasting_writes or (is_gone and not _follows_deadlock(error))
                is_cut = not (is_own or is_forced) and own.is_disconnected()
                raise BatchLost(error, is_cut=is_cut, is_forced=is_forced) from failure
            if not guard.has_lasting_writes:
                return error
            lasting = WriteNotUndone("the handler failed after a write that MySQL cannot roll back")
            lasting.__cause__ = error
            return lasting
        finally:
            guard.close()
            # Others wait for such a lock, and a later message's failure would repeat such a write.
            hooks = own.db.hooks_in_use()
            self.must_commit = guard.has_lasting_writes or bool(hooks and hooks.locks)
        guard.outside.is_active = False
        refuse_coroutine(self._config.handler, result)
        return None

    def commit(self, attempts: Sequence[MessageAttempt]) -> Flow[None]:
        def seal(before: list[str], _: list[str]) -> None:
            batches.send(connection := self._own.db.connection(), before)
            self._inbox.seal(connection, attempts)

        try:
            yield from self._own.commit(self._finish, seal, _COMMIT_TIMEOUT)
        except (exc.DBAPIError, LockLost) as error:
            raise BatchLost(error) from None

    def close(self) -> Flow[None]:
        return self._own.rollback()

    @abstractmethod
    def _run_handler(self, guard: GuardedTransaction, pending: PendingMessage) -> Flow[object]:
        """Run the handler after the savepoint, and raise unless its work can be kept."""

    def _keep(self) -> None:
        self._savepoint.move()

    def _undo(self) -> None:
        self._savepoint.undo()

    def _finish(self) -> None:
        pass


class SessionStage(TransactionStage):
    """Gives each handler a SQLAlchemy session. One that is left as new serves the next too."""

    def __init__(self, config: ConsumerConfig, store: SqlStore, make: Maker, inbox: Inbox) -> None:
        super().__init__(
            config, PooledTransaction(store, "effectively-once", schema.MESSAGES), inbox
        )
        self._make = make
        self._joined: JoinedSession | None = None

    def _run_handler(self, guard: GuardedTransaction, pending: PendingMessage) -> Flow[object]:
        own, savepoint, handler = self._own, self._savepoint, self._config.handler
        if savepoint.nested is None:
            yield own.step(own.db.enter, savepoint)
        joined = self._joined or self._join(guard)
        guard.commits.cover(*own.db.handles())
        result = yield Step(handler, handler, (self._given, pending.lend()))
        guard.check()
        check_other_sessions(guard)
        guard.commits.lift()
        if not joined.is_like_new:
            joined.hold_back_hooks()
            joined.session.expire_on_commit = False  # the hooks run when it has been closed
            yield own.step(joined.session.commit)  # which leaves our transaction open
            yield own.step(self._close_session)
        if guard.connection.get_nested_transaction() is not savepoint.nested:
            raise TransactionMisuse(
                "the handler ended its transaction or left a savepoint open: "
                "raise to undo its writes"
            )
        return result

    def _join(self, guard: GuardedTransaction) -> JoinedSession:
        db, connection = self._own.db, guard.connection
        self._given: Any = self._make(
            join_transaction_mode="rollback_only", close_resets_only=False
        )
        session = db.session = getattr(self._given, "sync_session", self._given)
        joined = self._joined = JoinedSession(session, connection, db.hooks)
        # The transaction has begun already, so `with db.begin():` is a savepoint.
        vars(session)["begin"] = lambda nested=True: Session.begin(session, nested=True)
        if self._given is not session:
            _refuse_late_tasks(guard.driver, session, *_SESSION_METHODS)
            if "execute" not in vars(connection):
                _refuse_late_tasks(guard.driver, connection, "execute", "scalar", "exec_driver_sql")
        joined.remember_state()
        return joined

    def _close_session(self) -> None:
        joined, self._joined = self._joined, None
        if joined:
            joined.session.close()

    _finish = _close_session

    def _undo(self) -> None:
        self._close_session()
        with contextlib.suppress(TransactionLost):  # a failed flush has ended it already
            self._own.db.abort(self._savepoint)
        self._savepoint.nested = None
        super()._undo()


def _refuse_late_tasks(driver: object, holder: object, *methods: str) -> None:
    """A task that outlived its async handler would write in the next message's savepoint."""

    def checked(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if guards.has_outlived_its_guard(driver):
            raise TransactionMisuse("the handler that started this task has ended: await it there")
        return method(*args, **options)

    for name in methods:
        vars(holder)[name] = functools.partial(checked, getattr(holder, name))


def _follows_deadlock(error: BaseException | None) -> bool:
    """Whether a deadlock came before this error. MySQL has then rolled the transaction back."""
    while error is not None and faults.fault_of(error) not in LOCK_FAULTS:
        error = error.__context__
    return error is not None
