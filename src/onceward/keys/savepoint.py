"""An attempt in a savepoint of its caller's transaction."""

import contextlib
import logging
from typing import Any

from sqlalchemy import Connection, exc

from onceward.errors import OncewardError, TransactionLost
from onceward.keys import in_transaction, rows
from onceward.keys.claim import Claim
from onceward.keys.fence import CommitGuard
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record
from onceward.runtime.flow import Flow
from onceward.storage.sql import dialects, engines, faults, first_savepoint, schema
from onceward.storage.sql.db import CallerTransaction
from onceward.storage.sql.faults import Fault
from onceward.storage.sql.write_locks import holding_write_lock

logger = logging.getLogger("onceward")

_MAX_BLOCK_SECONDS = 1.0


class SavepointClaim(Claim):
    __slots__ = ("_connection", "_db", "_fence", "_root", "_savepoint", "_while_running")

    def __init__(self, db: CallerTransaction, policy: Policy, identity: Identity) -> None:
        super().__init__(policy, identity)
        self._db = db
        self._savepoint: Any = None
        self._fence: CommitGuard | None = None
        self._while_running = contextlib.ExitStack()

    def _take(self, command: Command) -> Flow[Record | None]:
        try:
            record: Record | None = yield self._db.step(self._claim, command)
        except BaseException as error:
            yield from self.raised(error)
            raise
        assert self._fence
        if record:
            self._fence.remove()
            return record
        self._fence.put_up()
        self._while_running.callback(self._fence.take_down)
        if self._connection.dialect.name == "sqlite":
            file = engines.sqlite_file(self._connection.engine.url)
            self._while_running.enter_context(holding_write_lock(file))
        return None

    def done(self, result: bytes) -> Flow[None]:
        assert self._fence
        self._while_running.close()
        try:
            self._fence.check()
            seal = self._command(Event.SEAL, self.policy.ttl, result=result)
            yield self._db.step(self._seal, seal)
        except BaseException as error:
            yield from self.raised(error)
            raise
        self._fence.remove()

    def not_done(self) -> Flow[None]:
        self._while_running.close()
        try:
            if self._savepoint:
                yield self._db.step(self._undo)
        finally:
            if self._fence:
                self._fence.remove()

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, GeneratorExit):  # an abandoned coroutine can do no more I/O
            self._savepoint = None
        return self.not_done()

    def _claim(self, command: Command) -> Record | None:
        try:
            connection = self._connection = self._db.connection()
        except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
            raise self._db.unavailable(error) from None
        self._fence = CommitGuard(self.identity.name, self._db.blocking, connection)
        self._db.flush()  # first, so that the caller's own errors are not taken for ours
        try:
            for last_try in (False, True):
                try:
                    return self._claim_in(connection, command)
                except exc.DBAPIError as error:
                    if last_try or faults.fault_of(error) is not Fault.NO_TABLE:
                        raise
                    self._undo()
                    schema.forget(connection.dialect)
        except exc.DBAPIError as error:
            raise self._explained(error) from error.__cause__
        raise AssertionError("unreachable")

    def _claim_in(self, connection: Connection, command: Command) -> Record | None:
        dialects.require_transaction(connection, self.identity.name, "db")
        try:
            schema.ensure(connection)
        except exc.OperationalError as error:
            if connection.dialect.name != "sqlite" or faults.fault_of(error) is not Fault.LOCKED:
                raise
            # The first call makes the tables in its own transaction, and holds the lock as it runs.
            return rows.absent(command)
        if connection.dialect.name == "sqlite" and not dialects.sqlite_began(connection):
            # A repeat only reads, and need not take the write lock.
            record = rows.read(connection, self.identity.id)
            if record and not record.permits(command):
                return record
            try:
                dialects.begin_sqlite_write(connection, min(self.policy.wait, _MAX_BLOCK_SECONDS))
            except exc.OperationalError as error:
                if faults.fault_of(error) is not Fault.LOCKED:
                    raise
                return rows.absent(command)
        with first_savepoint.elide_first_savepoint(connection):
            self._savepoint = self._db.savepoint()
        self._root = connection.get_transaction()
        record = in_transaction.take(connection, command)
        if record:
            # Nothing was written, and a rollback would expire all of a session's objects.
            self._savepoint.commit()
            self._savepoint = None
        return record

    def _explained(self, error: exc.DBAPIError) -> OncewardError | exc.DBAPIError:
        fault = faults.fault_of(error)
        if fault is Fault.NO_TABLE:
            return schema.missing("this connection cannot see them")
        if fault is Fault.TABLE_TOO_NEW:
            return schema.missing("they are newer than this transaction, so try it again")
        if error.connection_invalidated:
            return self._db.unavailable(error)
        return error  # such as a serialization failure, which the caller knows to retry

    def _seal(self, command: Command) -> None:
        self._db.flush()
        if not self._savepoint.is_active or self._connection.closed:
            raise in_transaction.lost(command)
        try:
            in_transaction.end(self._connection, command)
        except TransactionLost:
            self._root = None  # the savepoint has gone with it
            raise
        except exc.DBAPIError as error:
            error.hide_parameters = True  # they hold the result
            raise self._explained(error) from error.__cause__
        self._savepoint.commit()
        self._savepoint = None

    def _undo(self) -> None:
        savepoint, self._savepoint = self._savepoint, None
        if not savepoint:
            return
        intact = self._root and self._root.is_active and self._db.holds(savepoint)
        try:
            if intact:
                savepoint.rollback()
                return
        except Exception as error:
            logger.info("Rolling back to a savepoint failed with %s", type(error).__name__)
        # The savepoint is gone. What was written since has no key, and the caller must not be
        # able to commit it.
        self._db.invalidate()
