"""Where a batch's handlers run: bare, or in one transaction with a savepoint for each."""

import contextlib
from collections.abc import Callable, Sequence

from sqlalchemy import Connection, exc
from sqlalchemy.orm import Session

from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.inbox import Inbox, MessageAttempt
from onceward.messaging.consuming.loans import JoinedSession, in_turns
from onceward.messaging.consuming.savepoints import Savepoint
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, Step
from onceward.runtime.functions import refuse_coroutine
from onceward.storage.sessionmakers import Maker
from onceward.storage.sql import dialects, faults, schema, tenancy
from onceward.storage.sql.db import step_on
from onceward.storage.sql.store import PoolKind, SqlStore
from onceward.storage.sql.write_locks import holding_write_lock

# Deferred constraints and triggers run at the commit.
_COMMIT_TIMEOUT = 60.0
CLASHES = (faults.Fault.CONFLICT, faults.Fault.LOCKED)


class Spoilt(Exception):
    """The whole transaction is lost, with the work of the earlier messages in it."""

    def __init__(self, cause: Exception, *, is_cut: bool = False, is_forced: bool = False) -> None:
        self.cause = cause
        self.is_cut = is_cut
        """The connection was lost."""
        self.is_forced = is_forced
        """The handler ended it, and what it wrote afterwards may have been committed."""


class Bare:
    def __init__(self, group: ConsumerConfig) -> None:
        self._group = group

    def open(self, attempts: Sequence[MessageAttempt]) -> Flow[bool]:
        yield from ()
        return True

    def handle(self, job: PendingMessage) -> Flow[Exception | None]:
        handler = self._group.handler
        try:
            result = yield Step(handler, handler, (job.lend(),))
        except Exception as error:
            return error
        refuse_coroutine(handler, result)
        job.delivery.outputs = result if self._group.has_outputs else ()
        return None

    def commit(self, attempts: Sequence[MessageAttempt]) -> Flow[None]:
        yield from ()

    def close(self) -> Flow[None]:
        yield from ()


class InTransaction(Bare):
    def __init__(self, group: ConsumerConfig, store: SqlStore, make: Maker, inbox: Inbox) -> None:
        super().__init__(group)
        self._store, self._make, self._inbox = store, make, inbox
        self._savepoint: Savepoint | None = None
        self._loan: JoinedSession | None = None
        self._while_open = contextlib.ExitStack()

    def open(self, attempts: Sequence[MessageAttempt]) -> Flow[bool]:
        def claim(connection: Connection) -> bool:
            connection.begin()
            dialects.require_transaction(connection, "effectively-once", "the engine")
            dialects.acquire_sqlite_write_lock(connection)
            self._connection, self._restore = connection, tenancy.restorer(connection)
            handler = self._group.handler
            self._handler = in_turns(handler, connection) if self._store.is_async else handler
            return self._inbox.claim(connection, attempts)

        self._checkout = yield from self._store.checkout(PoolKind.TRANSACTIONS, schema.MESSAGES)
        self._while_open.enter_context(holding_write_lock(self._store.file))
        return (yield from self._checkout.open(claim))

    def handle(self, job: PendingMessage) -> Flow[Exception | None]:
        handler, connection = self._handler, self._connection
        loan = self._loan = self._loan or JoinedSession(self._make, connection)
        try:
            if not self._savepoint:
                self._savepoint = yield self._step(Savepoint, connection)
            move = self._savepoint.move
            result = yield Step(handler, handler, (loan.db, job.lend()))
            loan.fence.check()
            if not loan.is_like_new:
                self._loan = None
                yield self._step(_flush_and_close, loan.end())
            yield move
        except Exception as error:
            self._loan = None
            try:
                yield self._step(self._undo, loan.end())
            except Exception as failure:
                # The handler's own time-out, too, costs an async driver its connection.
                is_own = loan.fence.breach or isinstance(error, TimeoutError)
                is_cut = connection.invalidated and not is_own
                is_gone = faults.fault_of(failure) is faults.Fault.NO_SAVEPOINT
                is_forced = is_gone and not _follows_a_clash(error)
                raise Spoilt(error, is_cut=is_cut, is_forced=is_forced) from failure
            return error
        refuse_coroutine(handler, result)
        return None

    def commit(self, attempts: Sequence[MessageAttempt]) -> Flow[None]:
        session = self._loan and self._loan.end()

        def finish(connection: Connection) -> None:
            if session:
                session.close()
            self._restore()
            self._inbox.seal(connection, attempts)
            self._checkout.finish()

        try:
            yield from self._checkout.call(finish, _COMMIT_TIMEOUT)
        except (exc.SQLAlchemyError, OSError) as error:
            # Only an error that the server sent shows that it has not committed.
            is_refusal = isinstance(error, exc.DBAPIError) and not error.connection_invalidated
            if not is_refusal or faults.fault_of(error) is faults.Fault.LOCKED:
                raise self._store.unavailable(error) from None
            raise Spoilt(error) from None

    def close(self) -> Flow[None]:
        if self._loan:
            self._loan.end()
        self._while_open.close()
        if not (yield background.finished(self._checkout.close(), TIMEOUT)):
            self._checkout.give_up()

    def _step(self, work: Callable[..., object], *args: object) -> Step:
        return step_on(self._connection.engine, work, *args)

    def _undo(self, session: Session) -> None:
        savepoint, self._savepoint = self._savepoint, None
        assert savepoint
        session.close()
        savepoint.undo()


def _follows_a_clash(error: BaseException | None) -> bool:
    """At which MySQL rolls the whole transaction back."""
    while error is not None and faults.fault_of(error) not in CLASHES:
        error = error.__context__
    return error is not None


def _flush_and_close(session: Session) -> None:
    session.commit()  # which also runs its hooks, and leaves our transaction open
    session.close()
