"""Where a batch's handlers run: bare, or in one transaction with a savepoint for each."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection, exc
from sqlalchemy.orm import Session

from onceward.errors import TransactionMisuse
from onceward.flow import Flow, Step
from onceward.functions import refuse_coroutine
from onceward.keys.fence import Fence
from onceward.messaging.consuming.group import Group, Job
from onceward.messaging.consuming.inbox import Attempt, Inbox
from onceward.messaging.consuming.savepoints import Savepoint
from onceward.messaging.database import by_index, take_turn
from onceward.storage import dialects, engines, jobs, schema
from onceward.storage.base import TIMEOUT
from onceward.storage.db import step_on
from onceward.storage.makers import Maker
from onceward.storage.sql import SqlStore, Use
from onceward.storage.write_locks import holding_write_lock

# Deferred constraints and triggers run at the commit.
_COMMIT_TIMEOUT = 60.0


class Spoilt(Exception):
    """The whole transaction is lost, with the work of the earlier messages in it."""

    def __init__(self, cause: Exception, *, is_cut: bool) -> None:
        self.cause, self.is_cut = cause, is_cut


class Bare:
    is_atomic = False

    def __init__(self, group: Group) -> None:
        self._group = group

    def open(self, attempts: Sequence[Attempt]) -> Flow[bool]:
        yield from ()
        return True

    def handle(self, job: Job) -> Flow[Exception | None]:
        handler = self._group.handler
        try:
            result = yield Step(handler, handler, (job.message,))
        except Exception as error:
            return error
        refuse_coroutine(handler, result)
        job.delivery.outputs = result if self._group.has_outputs else ()
        return None

    def commit(self, unfinished: Sequence[Attempt]) -> Flow[None]:
        yield from ()

    def close(self) -> Flow[None]:
        yield from ()


class InTransaction(Bare):
    is_atomic = True

    def __init__(self, group: Group, store: SqlStore, make: Maker, inbox: Inbox) -> None:
        super().__init__(group)
        self._store, self._make, self._inbox = store, make, inbox
        self._savepoint: Savepoint | None = None
        self._db: Any = None
        self._while_open = contextlib.ExitStack()

    def open(self, attempts: Sequence[Attempt]) -> Flow[bool]:
        def claim(connection: Connection) -> bool:
            connection.begin()
            if dialects.is_autocommit(connection):
                raise TransactionMisuse(
                    "effectively-once needs transactions, but the engine is in AUTOCOMMIT mode: "
                    "pass an engine that is not"
                )
            take_turn(connection)
            self._connection, self._restore = connection, schema.restorer(connection)
            with by_index(connection):
                return self._inbox.claim(connection, attempts)

        self._line = yield from self._store.line(Use.TRANSACTIONS, schema.MESSAGES)
        self._while_open.enter_context(holding_write_lock(self._store.file))
        return (yield from self._line.open(claim))

    def handle(self, job: Job) -> Flow[Exception | None]:
        handler, connection = self._group.handler, self._connection
        db = self._db = self._db or self._new_db()
        session: Any = getattr(db, "sync_session", db)
        fence = Fence("the handler", session, connection)
        result: object = None
        try:
            if not self._savepoint:
                yield self._step(self._save)
            fence.put_up()
            try:
                result = yield Step(handler, handler, (db, job.message))
            finally:
                fence.take_down()
            fence.check()
            yield self._step(self._keep, session)
        except Exception as error:
            try:
                yield self._step(self._undo, session)
            except Exception as failure:
                raise Spoilt(error, is_cut=connection.invalidated and not fence.breach) from failure
            return error
        finally:
            fence.remove()
        refuse_coroutine(handler, result)
        return None

    def commit(self, unfinished: Sequence[Attempt]) -> Flow[None]:
        def finish(connection: Connection) -> None:
            if self._db:
                getattr(self._db, "sync_session", self._db).close()
            self._restore()
            self._inbox.record(connection, unfinished)
            self._line.finish()

        try:
            yield from self._line.call(finish, _COMMIT_TIMEOUT)
        except exc.SQLAlchemyError as error:
            # Only an error that the server sent shows that it has not committed.
            is_refusal = isinstance(error, exc.DBAPIError) and not error.connection_invalidated
            if not is_refusal or dialects.fault_of(error) is dialects.Fault.LOCKED:
                raise self._store.unavailable(error) from None
            raise Spoilt(error, is_cut=False) from None

    def close(self) -> Flow[None]:
        self._while_open.close()
        if not (yield jobs.finished(self._line.close(), TIMEOUT)):
            self._line.give_up()

    def _step(self, work: Callable[..., None], *args: object) -> Step:
        return step_on(self._connection.engine, work, *args)

    def _new_db(self) -> Any:
        db: Any = self._make(join_transaction_mode="rollback_only", close_resets_only=False)
        session: Session = getattr(db, "sync_session", db)
        connection, usual = self._connection, session.get_bind
        session.bind = connection
        if "binds" not in self._make.kw and usual.__func__ is Session.get_bind:  # type: ignore[attr-defined]
            return db

        def get_bind(*args: Any, **options: Any) -> Any:
            bind = usual(*args, **options)
            is_ours = bind.engine.pool is connection.engine.pool
            is_outside = bind.get_execution_options().get(engines.OUTSIDE)
            return connection if is_ours and not is_outside else bind

        session.get_bind = get_bind  # type: ignore[method-assign]
        return db

    def _save(self) -> None:
        self._savepoint = Savepoint(self._connection)

    def _keep(self, session: Session) -> None:
        assert self._savepoint
        if not _is_like_new(session):
            session.commit()  # which flushes and runs its hooks, and leaves our transaction open
            session.close()
            self._db = None
        self._savepoint.move()

    def _undo(self, session: Session) -> None:
        savepoint, self._savepoint, self._db = self._savepoint, None, None
        assert savepoint
        session.close()
        savepoint.undo()


def _is_like_new(session: Session) -> bool:
    """Then it serves the next message too: making one costs as much as a small handler."""
    hooks = session.dispatch
    return session.is_active and not (
        session.identity_map
        or session.new
        or session.info
        or session.in_nested_transaction()
        or hooks.after_begin
        or hooks.before_commit
        or hooks.after_commit
        or hooks.after_transaction_end
    )
