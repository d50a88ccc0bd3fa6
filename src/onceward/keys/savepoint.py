"""An attempt in a savepoint of its caller's transaction."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, NoReturn

from sqlalchemy import Connection, exc

from onceward.errors import OncewardError, TransactionMisuse
from onceward.keys import in_transaction, rows
from onceward.keys.claim import Claim
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record
from onceward.keys.sql import holding_write_lock
from onceward.storage import dialects, engines, schema
from onceward.storage.db import Db
from onceward.storage.dialects import Fault
from onceward.storage.flow import Flow

logger = logging.getLogger("onceward")

_ENDINGS = ("commit", "rollback", "close", "reset")
_LONGEST_BLOCK = 1.0


class SavepointClaim(Claim):
    __slots__ = ("_connection", "_db", "_fence", "_misuse", "_savepoint")

    def __init__(self, db: Db, policy: Policy, identity: Identity) -> None:
        super().__init__(policy, identity)
        self._db = db
        self._savepoint: Any = None
        self._fence = contextlib.ExitStack()
        self._misuse: TransactionMisuse | None = None

    def _take(self, command: Command) -> Flow[Record | None]:
        try:
            record: Record | None = yield self._db.step(self._claim, command)
        except BaseException as error:
            yield from self.raised(error)
            raise
        if record is None:
            self._put_up_fence()
        return record

    def done(self, result: bytes) -> Flow[None]:
        self._fence.close()
        try:
            if self._misuse:  # even if the handler caught it
                raise self._misuse
            yield self._db.step(
                self._seal, self._command(Event.SEAL, self.policy.ttl, result=result)
            )
        except BaseException as error:
            yield from self.raised(error)
            raise

    def not_done(self) -> Flow[None]:
        self._fence.close()
        if self._savepoint:
            yield self._db.step(self._undo)

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, GeneratorExit):
            self._fence.close()
        else:
            yield from self.not_done()

    def _claim(self, command: Command) -> Record | None:
        try:
            connection = self._connection = self._db.connection()
        except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
            raise self._db.unavailable(error) from None
        self._db.flush()  # first, so that the caller's own errors are not taken for ours
        try:
            for last_try in (False, True):
                try:
                    return self._claim_in(connection, command)
                except exc.DBAPIError as error:
                    if last_try or dialects.fault_of(error) is not Fault.NO_TABLE:
                        raise
                    self._undo()
                    schema.forget(connection.dialect)
        except exc.DBAPIError as error:
            raise self._explained(error) from error.__cause__
        raise AssertionError("unreachable")

    def _claim_in(self, connection: Connection, command: Command) -> Record | None:
        if dialects.is_autocommit(connection):
            raise TransactionMisuse(
                f"{self.identity.name} needs a transaction to hold its key and its writes "
                "together, but db is in AUTOCOMMIT mode: pass a connection that is not"
            )
        schema.ensure(connection)
        if connection.dialect.name == "sqlite" and not dialects.sqlite_began(connection):
            # A repeat only reads, and need not take the write lock.
            record = rows.read(connection, self.identity.id)
            if record and not record.permits(command):
                return record
            try:
                dialects.begin_sqlite_write(connection, min(self.policy.wait, _LONGEST_BLOCK))
            except exc.OperationalError as error:
                if dialects.fault_of(error) is not Fault.LOCKED:
                    raise
                return rows.absent(command)
        self._savepoint = self._db.savepoint()
        record = in_transaction.take(connection, command)
        if record:
            # Nothing was written, and a rollback would expire all of a session's objects.
            self._savepoint.commit()
            self._savepoint = None
        return record

    def _explained(self, error: exc.DBAPIError) -> OncewardError | exc.DBAPIError:
        fault = dialects.fault_of(error)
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
        except exc.DBAPIError as error:
            error.hide_parameters = True  # they hold the result
            raise self._explained(error) from error.__cause__
        self._savepoint.commit()
        self._savepoint = None

    def _undo(self) -> None:
        savepoint, self._savepoint = self._savepoint, None
        try:
            if savepoint:
                savepoint.rollback()
        except Exception as error:
            # The savepoint went with its transaction. What was written since has no key, and
            # the caller must not be able to commit it.
            logger.info("Rolling back to a savepoint failed with %s", type(error).__name__)
            if not self._connection.closed:
                self._connection.invalidate()

    def _put_up_fence(self) -> None:
        """Until the attempt ends, the handler cannot end the transaction."""
        for holder in {self._db.blocking, self._connection}:
            own = vars(holder)
            before = {name: own[name] for name in _ENDINGS if name in own}
            own.update({name: functools.partial(self._refuse, name) for name in _ENDINGS})
            self._fence.callback(_restore, own, before)
        if self._connection.dialect.name == "sqlite":
            file = engines.sqlite_file(self._connection.engine.url)
            self._fence.enter_context(holding_write_lock(file))

    def _refuse(self, ending: str) -> NoReturn:
        self._misuse = TransactionMisuse(
            f"{ending}() inside {self.identity.name} would part its writes from its key: "
            "leave that to the caller, and raise an exception to undo the writes"
        )
        raise self._misuse


def _restore(attributes: dict[str, Any], before: dict[str, Callable[[], None]]) -> None:
    for name in _ENDINGS:
        attributes.pop(name, None)
    attributes.update(before)
