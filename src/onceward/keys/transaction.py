"""An attempt in a transaction of its own, which its handler borrows."""

import functools
from collections.abc import Callable

from sqlalchemy import Connection, exc

from onceward.errors import StoreUnavailable, TransactionLost, TransactionMisuse
from onceward.keys import in_transaction, rows
from onceward.keys.claim import Claim
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import Command, Record, records_of
from onceward.keys.sql import SQLITE_PATIENCE
from onceward.storage import dialects, jobs
from onceward.storage.base import TIMEOUT
from onceward.storage.flow import Flow
from onceward.storage.lines import Line
from onceward.storage.scoped import PerProcess
from onceward.storage.sql import SqlStore, Use

# As long as SQLAlchemy waits for a pooled connection.
_LONGEST_QUEUE = 30.0
# The handler's last writes may have to wait for row locks.
_FLUSH_TIMEOUT = 60.0
_HANDLERS_FAULT = (exc.IntegrityError, exc.DataError, exc.ProgrammingError)


def _sqlite_queue(_: SqlStore) -> PerProcess[dict[bytes, str]]:
    """The keys that this process has in line for SQLite's write lock, with their tokens."""
    return PerProcess(dict)


class TransactionClaim(Claim):
    __slots__ = ("_line", "_store", "connection")

    connection: Connection

    def __init__(self, store: SqlStore, policy: Policy, identity: Identity) -> None:
        super().__init__(policy, identity)
        self._store = store

    def _take(self, command: Command) -> Flow[Record | None]:
        self._line: Line = yield from self._store.line(Use.TRANSACTIONS)
        record: Record | None = rows.absent(command)
        try:
            if self._store.file:  # a repeat only reads, and need not queue for the write lock
                found = yield from records_of(self._store).read(self.identity.id)
                if found and not found.permits(command):
                    return found
            if self._store.family == "sqlite":
                queued = self._store.part(_sqlite_queue).get()
                if queued.setdefault(self.identity.id, self.token) != self.token:
                    return record
            claim = functools.partial(self._claim, command)
            record = yield from self._line.open(claim, queue=_LONGEST_QUEUE)
        finally:
            if record:  # a duplicate waits without a connection
                self._close()
        return record

    def _claim(self, command: Command, connection: Connection) -> Record | None:
        if not connection.in_transaction():
            connection.begin()
        if dialects.is_autocommit(connection):
            raise TransactionMisuse(
                "atomic=True needs transactions, but the engine is in AUTOCOMMIT mode: "
                "pass an engine that is not"
            )
        if self._store.family == "sqlite":
            dialects.begin_sqlite_write(connection, SQLITE_PATIENCE)
        self.connection = connection
        return in_transaction.take(connection, command)

    def last_writes(self, work: Callable[[], None], *, slow: bool) -> Flow[None]:
        """Run the handler's closing work. If it fails, the attempt is over, and undone."""
        try:
            yield from self._call(lambda _: work(), _FLUSH_TIMEOUT if slow else TIMEOUT)
        except BaseException as error:
            yield from self.raised(error)
            raise

    def done(self, result: bytes) -> Flow[None]:
        return self._commit(self._command(Event.SEAL, self.policy.ttl, result=result))

    def not_done(self) -> Flow[None]:
        """Commit what the handler committed, without the key."""
        if self.predecessor:
            cause = self.predecessor.cause
            return self._commit(self._command(Event.FAIL, self.policy.unknown_kept, error=cause))
        return self._commit(self._command(Event.RELEASE))

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, Exception):
            yield jobs.finished(self._close(), TIMEOUT)
            self._line.give_up()  # in case the rollback hangs
        else:
            self.abandon()

    def abandon(self) -> jobs.Job[None]:
        """Roll back by cutting the connection, on which the handler may still be at work."""
        self._line.give_up()
        return self._close()

    def _commit(self, command: Command) -> Flow[None]:
        def commit(connection: Connection) -> None:
            in_transaction.end(connection, command)
            self._line.finish()

        try:
            yield from self._call(commit, TIMEOUT)
        finally:
            self._close()

    def _call(self, work: Callable[[Connection], None], timeout: float) -> Flow[None]:
        try:
            yield from self._line.call(work, timeout)
        except TransactionLost as error:
            raise StoreUnavailable(str(error)) from None
        except _HANDLERS_FAULT as error:
            error.hide_parameters = True
            raise
        except (exc.DBAPIError, exc.PendingRollbackError, exc.ResourceClosedError) as error:
            raise self._store.unavailable(error) from None

    def _close(self) -> jobs.Job[None]:
        queued = self._store.part(_sqlite_queue).get()
        if queued.get(self.identity.id) == self.token:
            del queued[self.identity.id]
        return self._line.close()
