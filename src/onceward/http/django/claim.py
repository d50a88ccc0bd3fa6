"""An attempt in a transaction of Django's own connection. It stays on one thread."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from django import db
from django.db import transaction
from sqlalchemy import Connection, exc

from onceward.errors import TransactionLost, TransactionMisuse
from onceward.http.django.database import database_of
from onceward.keys import in_transaction, rows
from onceward.keys.committing import CommittingClaim, keys_in_line
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record, new_token
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow
from onceward.storage.sql import faults, retries, schema
from onceward.storage.sql.faults import Fault
from onceward.storage.sql.pools import QUEUE_TIMEOUT

logger = logging.getLogger("onceward")


class DjangoClaim(CommittingClaim):
    """The view runs in a savepoint, so that the key can outlast a transaction that it broke."""

    def __init__(self, alias: str, policy: Policy, identity: Identity) -> None:
        super().__init__(policy, identity)
        self.wrapper: Any = db.connections[alias]
        self.database = database_of(self.wrapper)
        self._line = contextlib.ExitStack()
        self._held = contextlib.ExitStack()  # the place in line, then the transaction
        self._view = contextlib.ExitStack()
        self._driver: object = None
        self.is_committed = False
        self.may_drop_writes = False
        self.after_commit: Callable[[], None] = lambda: None  # before the view's on_commit

    def _take(self, command: Command) -> Flow[Record | None]:
        database, id_ = self.database, self.identity.id
        with contextlib.ExitStack() as held:
            line = held.enter_context(self._line)
            if database.is_sqlite:
                # A repeat only reads, and need not queue for the write lock.
                found = yield from self._retry_transient(lambda: rows.read(self._connect(), id_))
                if found and not found.permits(command):
                    return found
                in_line = database.part(keys_in_line).get()
                if in_line.setdefault(id_, self.token) != self.token:
                    return rows.absent(command)
                line.callback(in_line.pop, id_)
                ticket = database.writers.ask()
                line.callback(database.writers.leave, ticket)
                if not (yield background.finished(ticket, QUEUE_TIMEOUT)):
                    raise database.unavailable(f"it did not come free in {QUEUE_TIMEOUT:.0f} s")
            if record := (yield from self._retry_transient(lambda: self._begin(command, held))):
                return record
            self._held = held.pop_all()
        return None

    def _retry_transient(self, work: Callable[[], Record | None]) -> Flow[Record | None]:
        def attempt() -> Flow[Record | None]:
            yield from ()
            self._driver = None
            try:
                with self._as_sqlalchemy():
                    return work()
            except exc.DBAPIError as error:
                # A kept connection may have died while idle.
                error.connection_invalidated = bool(self._driver) and self._close_if_dead()
                raise

        dialect, deadline = self.database.engine.dialect, time.monotonic() + TIMEOUT
        return retries.retry_transient(attempt, self.database, dialect, deadline)

    def _connect(self) -> Connection:
        connection = self.database.borrow(self.wrapper)
        self._driver = self.wrapper.connection
        if not schema.is_ensured(connection):
            # On SQLite it makes them right here, and threads that raced would lock each other out.
            with self.database.preparing, transaction.atomic(self.wrapper.alias):
                schema.ensure(connection)
        return connection

    def _begin(self, command: Command, held: contextlib.ExitStack) -> Record | None:
        alias = self.wrapper.alias
        if not (self.wrapper.in_atomic_block or self.wrapper.get_autocommit()):
            raise TransactionMisuse(
                f"ATOMIC cannot commit on {self.database.label}, where AUTOCOMMIT is off"
            )
        self._connection = self._connect()
        with contextlib.ExitStack() as begun:
            is_outermost = not self.wrapper.in_atomic_block  # not so in a TestCase
            begun.enter_context(transaction.atomic(alias))
            if record := in_transaction.take(self._connection, command):
                return record
            if is_outermost:
                transaction.on_commit(self._note_commit, alias)
            self._hooks_before_the_view = len(self.wrapper.run_on_commit)
            self._view.enter_context(transaction.atomic(alias))
            held.push(begun.pop_all())
        return None

    def raised(self, error: BaseException) -> Flow[None]:
        yield from ()
        with contextlib.suppress(db.Error):
            self._held.push(self._view.pop_all())
            self._held.__exit__(type(error), error, error.__traceback__)

    def not_done(self) -> Flow[None]:
        """Roll back the claim, and with it all that the view wrote."""
        return self.raised(RuntimeError("the request is not done"))

    @property
    def has_commit_hooks(self) -> bool:
        return len(self.wrapper.run_on_commit) > self._hooks_before_the_view

    def also_done(self, identity: Identity, result: bytes) -> Flow[None]:
        yield from ()
        command = Command(Event.FINISH, identity, new_token(), self.policy.ttl, result=result)
        if not self.wrapper.needs_rollback:
            rows.apply(self._connection, command)

    def _apply_alone(self, command: Command) -> Flow[None]:
        def apply() -> None:
            with transaction.atomic(self.wrapper.alias):
                rows.apply(self._connect(), command)

        yield from self._retry_transient(apply)

    def _commit(self, command: Command) -> Flow[None]:
        yield from ()
        try:
            with self._as_sqlalchemy(), self._held:
                self._end_view()
                in_transaction.end(self._connection, command)
        except Exception as error:
            if self.is_committed:
                # The retry would get the stored response, so the first caller gets it too.
                logger.exception("An on_commit function raised after the request had committed")
            elif isinstance(error, TransactionLost):
                raise self.database.unavailable(str(error)) from None
            elif not isinstance(error, exc.DBAPIError):
                raise
            elif self._close_if_dead() or faults.fault_of(error) in faults.WORTH_A_RETRY:
                raise self.database.unavailable(error) from None
            else:  # the view's own, such as a deferred constraint
                raise error.__cause__ or error from None

    def _end_view(self) -> None:
        is_broken = self.wrapper.needs_rollback
        try:
            self._view.close()
        except db.Error as error:
            if faults.driver_fault(error.__cause__ or error) is not Fault.ABORTED:
                raise
            is_broken = True
        if self.wrapper.needs_rollback:  # not even our savepoint is left
            raise TransactionLost("the transaction ended while the view ran, as after a deadlock")
        if is_broken and not self.may_drop_writes:
            raise TransactionMisuse(
                "the view answered with success, but it had caught a database error that broke "
                "the request's transaction, so nothing is committed. Put the statement that may "
                "fail in its own `with transaction.atomic():`"
            )

    def _note_commit(self) -> None:
        self.is_committed = True
        self._line.close()
        self.after_commit()

    def _close_if_dead(self) -> bool:
        wrapper = self.wrapper
        if wrapper.connection is not self._driver:  # Django has replaced it already
            return True
        if wrapper.is_usable():
            return False
        if not wrapper.in_atomic_block:
            with contextlib.suppress(db.Error):
                wrapper.close()
        return True

    @contextlib.contextmanager
    def _as_sqlalchemy(self) -> Iterator[None]:
        """So that one table of faults serves Django's statements and ours."""
        try:
            yield
        except db.Error as error:
            if self.is_committed:
                raise
            raise exc.DBAPIError(None, None, error.__cause__ or error) from error
