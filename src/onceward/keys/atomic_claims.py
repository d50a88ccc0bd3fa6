"""Claims whose key commits with the handler's writes: in the caller's transaction, or in our own.

On PostgreSQL, a first attempt only takes the key's advisory lock and sees that there is no record.
It inserts the done record at its end. Elsewhere, and whenever a record is in the way, an attempt
writes a running record first, and changes that at its end.
"""

import contextlib
import functools
import logging
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import msgspec
from sqlalchemy import Connection, event, exc

from onceward.errors import OncewardError, StoreUnavailable, TransactionLost, TransactionMisuse
from onceward.keys import rows
from onceward.keys.claim import Claim, OtherSchema
from onceward.keys.identity import Identity, digest
from onceward.keys.leased import leave_unknown
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import TOKEN_LENGTH, Command, Record
from onceward.keys.registry import records_of
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow
from onceward.runtime.scoped import PerProcess
from onceward.storage.base import Store
from onceward.storage.sql import (
    batches,
    deadlocks,
    dialects,
    faults,
    guards,
    internals,
    schema,
    tenancy,
)
from onceward.storage.sql.adapters.sqlalchemy import check_other_sessions
from onceward.storage.sql.batches import Bound
from onceward.storage.sql.faults import Fault
from onceward.storage.sql.guards import GuardedTransaction
from onceward.storage.sql.hooks import Listener
from onceward.storage.sql.store import SqlStore
from onceward.storage.sql.transactions import (
    COMMIT_REFUSED,
    CallerTransaction,
    OwnTransaction,
    Savepoint,
    forbidding_commit,
)

logger = logging.getLogger("onceward")

T = TypeVar("T")

_MAX_BLOCK_SECONDS = 1.0
# The handler's last writes may have to wait for row locks.
_FLUSH_TIMEOUT = 60.0
# PostgreSQL's default budget of locks for one transaction. A bulk job that took one for each
# of its keys would fill the server's lock table.
_MAX_ADVISORY_LOCKS = 64
# The setting has a y for each lock of this transaction, then n if another has this one, or x if
# we did not try. It outlasts the statement, since only a later one sees what the last holder wrote.
_LOCKS = "rtrim(coalesce(current_setting('onceward.locks', true), ''), 'nx')"
_LOCKING = (
    f"SELECT set_config('onceward.locks', {_LOCKS} || CASE WHEN length({_LOCKS}) >= "
    f"{_MAX_ADVISORY_LOCKS} THEN 'x' WHEN pg_try_advisory_xact_lock($1::bigint) THEN 'y' "
    "ELSE 'n' END, true)"
)
_LOOKING = (
    "SELECT right(current_setting('onceward.locks'), 1), "
    "EXISTS (SELECT FROM {table} WHERE id = $1)::text, current_setting('transaction_isolation'), "
    "(pg_identify_object('pg_class'::regclass, $2::text::regclass, 0)).identity, "
    f"current_schema()::text, {tenancy.SETTINGS}"
)


@functools.lru_cache(maxsize=1024)
def _schema_mark(name: str | None) -> str:
    """Return the end of a token, which tells in which schema its record was claimed."""
    return digest("schema", name)[:4].hex()


class AtomicClaim(Claim):
    """What the two kinds share: the key's record in an open transaction, and the guard."""

    guard: GuardedTransaction | None = None
    schema_name: str | None = None
    """PostgreSQL's current schema at the claim."""
    has_snapshot = False
    """Whether PostgreSQL isolates this transaction more than READ COMMITTED does."""
    _mark = ""
    _table: str | None = None  # where the record is to be inserted, if it has not been written
    _closing: Sequence[str] = ()
    _settings: Sequence[str] = ()

    def running(self) -> AbstractContextManager[None]:
        assert self.guard
        return self.guard

    def _claim_key(
        self, command: Command, before: Sequence[str] = (), after: Sequence[str] = ()
    ) -> Record | None:
        """Claim the key without waiting for another transaction that has it.

        `before` and `after` are sent around our statements, in their round trip if possible.
        """
        assert self.guard
        connection = self.guard.connection
        if connection.dialect.name == "postgresql":
            return self._claim_on_postgresql(connection, command, before, after)
        batches.send(connection, before)
        if record := _claim_row(connection, command):
            return record
        batches.send(connection, after)
        return None

    def _claim_on_postgresql(
        self, connection: Connection, command: Command, before: Sequence[str], after: Sequence[str]
    ) -> Record | None:
        assert self.guard
        id_, cursor = self.identity.id, f"onceward_guard_{self.guard.depth}"
        tenant = schema.schema_of(connection)
        table = (
            '"{}".onceward_keys'.format(tenant.replace('"', '""')) if tenant else "onceward_keys"
        )
        looking = Bound(_LOOKING.replace("{table}", table), (id_, table))
        claiming: list[batches.Statement] = [
            *before,
            forbidding_commit(cursor),
            Bound(_LOCKING, (_lock_number(connection, id_),)),
            *after,
            looking,
        ]
        answer = batches.send(connection, claiming, fetch=True)
        locked, exists, isolation, table, self.schema_name, *self._settings = answer
        self._closing, self._mark = [f"CLOSE {cursor}"], _schema_mark(self.schema_name)
        self.has_snapshot = isolation != "read committed"
        # An older snapshot may miss a record, which only a write would meet.
        if (locked, exists) == ("y", "false") and not self.has_snapshot:
            self._table = table
            return None
        self._table, command = None, self._marked(command)
        record = rows.read(connection, id_) if exists == "true" else None
        if record and not record.permits(command):
            return record
        if record := rows.absent(command) if locked == "n" else _claim_row(connection, command):
            return record
        batches.send(connection, after)  # again, now that the record stands before them
        return None

    def _store_result(self, command: Command, before: Sequence[str], after: Sequence[str]) -> None:
        """Store the result, or raise if the claim is no longer in this transaction."""
        assert self.guard
        connection, before = self.guard.db.connection(), [*before, *self._closing]
        rows.SWEEPER.sweep_if_due(connection, command.keep)
        try:
            if self._table:
                batches.send(connection, [*before, self._inserting(connection, command), *after])
                return
            batches.send(connection, before)
            if rows.apply(connection, command):
                raise self._lost()
            batches.send(connection, after)
        except exc.DBAPIError as error:
            fault, error.hide_parameters = faults.fault_of(error), True  # they hold the result
            if fault is Fault.NO_SAVEPOINT:
                raise self._lost() from None
            # A leased call, or a bulk job past its budget of locks, has written the record.
            if fault is Fault.DUPLICATE and "onceward_keys" in str(error.orig):
                raise self._lost("was overtaken by another") from None
            raise

    def _inserting(self, connection: Connection, command: Command) -> Bound:
        assert self._table
        sql, names = rows.inserting_as_text(self._table)
        values = rows.parameters(connection, command)
        return Bound(sql, tuple(values[name] for name in names))

    def _command(self, event: Event, keep: float = 0, **content: Any) -> Command:
        return self._marked(super()._command(event, keep, **content))

    def _marked(self, command: Command) -> Command:
        return msgspec.structs.replace(command, token=self.token + self._mark)

    def _refuse_other_schema(self, record: Record | None) -> Record | None:
        if record and record.exists and record.token[TOKEN_LENGTH:] not in ("", self._mark):
            raise OtherSchema(
                f"{self.identity.name} was first called for the key {self.identity.key!r} in "
                "another schema (search_path): put the tenant in the key"
            )
        return record

    def _check_guard(self) -> None:
        assert self.guard
        self.guard.check()
        check_other_sessions(self.guard)

    def _lost(self, how: str = "ended, as after a deadlock,") -> TransactionLost:
        return TransactionLost(
            f"the transaction that claimed the key {self.identity.key!r} {how} while "
            f"{self.identity.name} was running: roll back and try again"
        )

    def _leave_unknown(self, store: Store, cause: str = "WriteNotRolledBack") -> Flow[None]:
        return leave_unknown(store, self.policy, self.identity, cause, self.interim)


def _lock_number(connection: Connection, id_: bytes) -> int:
    """Return the key's advisory lock. It is that of 0.5.0, whose workers may run beside ours."""
    tenant = schema.schema_of(connection)
    return int.from_bytes((digest(tenant, id_) if tenant else id_)[:8], signed=True)


def _reserve(connection: Connection, command: Command) -> Record | None:
    """Write a claim's reservation, without waiting for another transaction that has that key."""
    if connection.dialect.name == "postgresql":
        lock = _lock_number(connection, command.identity.id)
        if not connection.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({lock})").scalar():
            return rows.absent(command)
    return _claim_row(connection, command)


def _claim_row(connection: Connection, command: Command) -> Record | None:
    if dialects.family(connection.dialect) != "mysql":
        refusal = rows.apply(connection, command)
        return refusal and rows.with_result(connection, refusal)
    try:
        is_new = command.event is not Event.TAKE_OVER
        if inserted := rows.insert_without_waiting(connection, command) if is_new else None:
            return None
        if inserted is False:  # a repeat, whose read has nothing to wait for
            record = rows.read_inline(connection, command.identity.id, locking=True)
            if record and not record.permits(command):
                return rows.with_result(connection, record, locking=True)
        with dialects.mysql_without_lock_waits(connection, command.identity.id) as may_insert:
            if not may_insert:
                return rows.absent(command)
            # Only a locking read sees past the transaction's snapshot.
            refusal = rows.apply(connection, command, locking=True)
            return refusal and rows.with_result(connection, refusal, locking=True)
    except exc.DBAPIError as error:
        if faults.fault_of(error) is not Fault.LOCKED:
            raise
        return rows.absent(command)


class _UnknownIfUndone(Listener):
    def __init__(self, leave_unknown: Callable[[], Flow[None]]) -> None:
        self.undone = leave_unknown  # type: ignore[method-assign]


class SavepointClaim(AtomicClaim):
    """An attempt in its caller's transaction, and in a savepoint unless it is the first work."""

    def __init__(self, db: CallerTransaction, policy: Policy, identity: Identity) -> None:
        super().__init__(policy, identity)
        self._db = db
        self._savepoint: Savepoint | None = None
        self._is_first = self.has_lost_transaction = False

    def _take(self, command: Command) -> Flow[Record | None]:
        try:
            record: Record | None = yield self._db.step(self._claim, command)
        except BaseException as error:
            yield from self.raised(error)
            raise
        return self._refuse_other_schema(record)

    def done(self, result: bytes) -> Flow[None]:
        try:
            self._check_guard()
            yield self._db.step(
                self._finish,
                self._command(Event.FINISH_IN_TRANSACTION, self.policy.ttl, result=result),
            )
        except BaseException as error:
            yield from self.raised(error)
            raise

    def not_done(self) -> Flow[None]:
        return self.raised(Exception())

    def raised(self, error: BaseException) -> Flow[None]:
        if not (guard := self.guard):
            return
        guard.commits.lift()
        try:
            # An abandoned coroutine can do no more I/O.
            if not self._savepoint or isinstance(error, GeneratorExit):
                return
            has_ended = yield self._db.step(self._undo)
        finally:
            self._close()
        if guard.has_lasting_writes:
            yield from self._leave_unknown(self._db.store)
        elif has_ended and self._db.may_commit_unseen and COMMIT_REFUSED not in str(error):
            yield from self._leave_unknown(self._db.store, "TransactionEnded")

    def _claim(self, command: Command, *, is_last_try: bool = False) -> Record | None:
        db = self._db
        # On SQLite, a savepoint costs little, and a full rollback could take new tables with it.
        self._is_first = db.is_unused() and db.engine.dialect.name != "sqlite"
        try:
            connection = db.connection()
        except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
            raise db.store.unavailable(error) from None
        guard = self.guard = GuardedTransaction(
            self.identity.name, db, self.identity.id, self.policy.ttl
        )
        db.flush()  # first, so that the caller's own errors are not taken for ours
        try:
            record = self._claim_in(connection, command)
        except exc.DBAPIError as error:
            fault = faults.fault_of(error)
            if fault is Fault.ABORTED:  # before our savepoint
                self._savepoint = None
            if is_last_try or fault not in (Fault.NO_TABLE, Fault.NO_STATEMENT):
                raise self._explained(error) from error.__cause__
            self._close()
            self._undo()
            schema.forget(connection.dialect)
            return self._claim(command, is_last_try=True)
        if record:
            self._close()
        else:
            guard.commits.cover(*db.handles())
        return record

    def _claim_in(self, connection: Connection, command: Command) -> Record | None:
        assert self.guard
        if not connection.in_transaction():
            connection.begin()  # whose hooks may begin a transaction on an autocommit driver
        dialects.require_transaction(connection, self.identity.name, "db")
        try:
            schema.ensure(connection)
            if connection.dialect.name == "sqlite" and not dialects.sqlite_began(connection):
                # A repeat only reads, and need not take the write lock.
                record = rows.read(connection, self.identity.id)
                if record and not record.permits(command):
                    return record
                dialects.begin_sqlite_write(connection, min(self.policy.wait, _MAX_BLOCK_SECONDS))
        except exc.OperationalError as error:
            if connection.dialect.name != "sqlite" or faults.fault_of(error) is not Fault.LOCKED:
                raise
            # Another attempt holds the write lock, perhaps to make the tables.
            return rows.absent(command)
        savepoint = self._savepoint = Savepoint(self._db, f"onceward_{self.guard.depth}")
        if record := self._claim_key(command, [] if self._is_first else [savepoint.setting]):
            batches.send(connection, [*self._closing, *self._releasing])
            self._savepoint = None
        elif not self._is_first:
            savepoint.note_set()
            self._db.enter(savepoint)
        return record

    @property
    def _releasing(self) -> list[str]:
        return [self._savepoint.releasing] if self._savepoint and not self._is_first else []

    def _explained(self, error: exc.DBAPIError) -> OncewardError | exc.DBAPIError:
        fault = faults.fault_of(error)
        if fault is Fault.NO_TABLE:
            return schema.missing("this connection cannot see them")
        if fault is Fault.TABLE_TOO_NEW:
            return schema.missing("they are newer than this transaction, so try it again")
        if error.connection_invalidated:
            return self._db.store.unavailable(error)
        return error  # such as a serialization failure, which the caller knows to retry

    def _finish(self, command: Command) -> None:
        db, savepoint, guard = self._db, self._savepoint, self.guard
        assert savepoint
        assert guard
        try:
            db.flush() if self._is_first else db.prepare_to_leave(savepoint)
        except TransactionLost:
            raise self._lost() from None
        try:
            self._store_result(command, (), self._releasing)
        except exc.DBAPIError as error:
            raise self._explained(error) from error.__cause__
        self._savepoint = None
        self._close()
        if not self._is_first:
            db.leave(savepoint)
        if guard.has_lasting_writes:
            db.hooks().add(_UnknownIfUndone(functools.partial(self._leave_unknown, db.store)))

    def _undo(self) -> bool:
        """Roll back to the savepoint. Return whether the handler had ended the transaction."""
        savepoint, self._savepoint = self._savepoint, None
        try:
            if self._is_first:
                self._db.rollback()
            elif savepoint:
                if savepoint.nested is not None:
                    self._db.abort(savepoint)
                savepoint.undo(release=True)
        except Exception as error:
            logger.info("Rolling back to a savepoint failed with %s", type(error).__name__)
            # What was written since has no key, and the caller must not be able to commit it.
            self._db.invalidate()
            self.has_lost_transaction = True
            return faults.fault_of(error) is Fault.NO_SAVEPOINT
        return False

    def _close(self) -> None:
        assert self.guard
        self.guard.outside.is_active = False
        self.guard.close()


def _queued_keys(_: Store) -> PerProcess[dict[bytes, str]]:
    """Make the map of the keys that this process runs or has in the queue, to their tokens."""
    return PerProcess(dict)


class TransactionClaim(AtomicClaim):
    """An attempt in a transaction of our own."""

    _is_lock_free = False  # on SQLite, while a workflow runs
    _savepoint_names: Sequence[str] = ()
    """Savepoints for the handler, which on PostgreSQL are set with the claim."""

    def __init__(
        self,
        new_transaction: Callable[[], OwnTransaction],
        policy: Policy,
        identity: Identity,
        owner: str,
    ) -> None:
        """`owner` is what the guard's errors call the attempt."""
        super().__init__(policy, identity)
        self._new_transaction, self._owner = new_transaction, owner
        self._savepoints: list[Savepoint] = []
        self._reclaim: Callable[[], None] = lambda: None

    def _take(self, command: Command) -> Flow[Record | None]:
        own = self._own = self._new_transaction()
        store, id_ = own.store, self.identity.id
        queued = self._queued = store.part(_queued_keys).get()
        own.on_end, own.on_committed = self._close, self._after_commit
        record: Record | None = rows.absent(command)
        try:
            # A repeat only reads, and need not queue. This also finds out a store that is hung.
            is_contended = id_ in queued or (yield from own.must_queue())
            if store.file or (is_contended and not store.in_memory):
                found = yield from self._read_without_queueing(own)
                if found and not found.permits(command):
                    return found
            if queued.setdefault(id_, self.token) == self.token:
                record = yield from own.begin(functools.partial(self._claim, command))
        finally:
            if record:  # a duplicate waits without a connection
                self._dequeue()
                own.release()
        if record and own.is_shared:
            yield from own.rollback()
        return self._refuse_other_schema(record)

    def _read_without_queueing(self, own: OwnTransaction) -> Flow[Record | None]:
        store, id_ = own.store, self.identity.id
        if own.is_pooled:
            found = yield from records_of(store).read(id_)
        else:
            found = yield from own.outside_transaction(
                lambda connection: rows.read(connection, id_)
            )
        if not (found and (mark := found.token[TOKEN_LENGTH:])):
            return found
        # Only the claim can tell the schema if a hook may set it as the transaction begins.
        if internals.listeners_of(store.engine, "begin"):
            return None
        ours = yield from own.outside_transaction(_current_schema)
        return found if mark == _schema_mark(ours) else None

    def _claim(self, command: Command, connection: Connection) -> Record | None:
        db = self._own.db
        remedy = "commit the session instead"
        guard = self.guard = GuardedTransaction(
            self._owner, db, self.identity.id, self.policy.ttl, is_ours=True, remedy=remedy
        )
        self._savepoints = [Savepoint(db, name) for name in self._savepoint_names]
        # A rollback to a savepoint must not undo the reservation.
        is_early = connection.dialect.name == "postgresql" and not self.reservation
        early = self._savepoints if is_early else []
        try:
            record = self._claim_key(command, (), [each.setting for each in early])
            if self.reservation and not record:
                record = _reserve(connection, self.reservation)
            if record:
                guard.close()
                return record
            for savepoint in early:
                savepoint.note_set()
            if self._settings:
                self._own.note_settings(self._settings)
            if connection.dialect.name == "sqlite":
                self._claimed_on_sqlite(command)
            handles = db.handles()  # which are not to include the handler's session
            self._join(guard)
        except BaseException:
            guard.close()
            raise
        guard.commits.cover(*handles)
        return None

    def _claimed_on_sqlite(self, command: Command) -> None:
        assert self.guard
        if self._own.is_pooled:
            self._reclaim = _reclaimer(self.guard.connection, command)
        driver: Any = self.guard.driver
        self.guard.without_write_lock = functools.partial(
            self._without_write_lock, command, driver.total_changes
        )

    def _without_write_lock(self, command: Command, changes: int, work: Flow[T]) -> Flow[T]:
        """Roll the claim back, which is all that was written, and make it anew after `work`."""
        guard, own = self.guard, self._own
        assert guard
        connection, driver = guard.connection, cast(Any, guard.driver)
        if self._is_lock_free:
            raise TransactionMisuse(
                f"{guard.name} has SQLite's only write lock, so its workflows cannot run side by "
                "side: await them one after another"
            )
        if driver.total_changes != changes:
            raise TransactionMisuse(f"{guard.name} has written, and holds SQLite's only write lock")

        def claim_again() -> None:
            try:
                dialects.acquire_sqlite_write_lock(connection)
                refusal = _claim_row(connection, command)
                if refusal or (self.reservation and _reserve(connection, self.reservation)):
                    raise self._lost("was overtaken by another")
            except Exception as error:
                lost = error if isinstance(error, TransactionLost) else self._lost("ended")
                guard.commits.breach = lost
                raise lost from None
            finally:  # or a handler that caught the error would commit each write
                batches.send(connection, ["BEGIN"] * (not dialects.sqlite_began(connection)))
                batches.send(connection, [each.setting for each in self._savepoints if each.is_set])
            self._claimed_on_sqlite(command)
            self._is_lock_free = False

        self._is_lock_free = True
        with guards.hidden():
            yield own.step(batches.send, connection, ["ROLLBACK"])
            try:
                with guard.suspended():
                    return (yield from work)
            finally:
                if guard.is_open and not isinstance(sys.exception(), GeneratorExit):
                    yield own.step(claim_again)

    def done(self, result: bytes) -> Flow[None]:
        guard, own = self.guard, self._own
        assert guard
        command = self._command(Event.FINISH_IN_TRANSACTION, self.policy.ttl, result=result)
        timeout = _FLUSH_TIMEOUT if self._has_work_left() else TIMEOUT

        def finish_work() -> None:
            self._reclaim()
            self._check_guard()
            self._finish_work()
            guard.outside.is_active = False  # for the hooks

        try:
            storing = functools.partial(self._store_result, command)
            yield from own.commit(finish_work, storing, timeout)
        except BaseException as error:
            guard.outside.is_active = True
            yield from self.raised(error)
            if not isinstance(error, exc.DBAPIError):
                raise
            if faults.fault_of(error) in faults.WORTH_A_RETRY:
                raise own.store.unavailable(error) from None
            native = own.db.native(error)  # the handler's own, such as a broken constraint
            raise native from native.__cause__
        finally:
            self._dequeue()

    def amend(self, result: bytes) -> Flow[None]:
        command = self._command(Event.FINISH, self.policy.ttl, result=result)
        own = self._new_transaction()
        try:
            yield from own.begin(lambda connection: rows.apply(connection, command))
            yield from own.commit(lambda: None, lambda before, after: None, TIMEOUT)
        finally:
            own.release()

    def also_done(self, identity: Identity, result: bytes) -> Flow[None]:
        command = Command(Event.FINISH, identity, self.token, self.policy.ttl, result=result)
        with contextlib.suppress(exc.DBAPIError):  # the transaction is broken, as its end will show
            yield self._own.step(rows.apply, self._own.db.connection(), command)

    def not_done(self) -> Flow[None]:
        """Roll back the claim, and with it all that the handler wrote."""
        return self.raised(Exception())

    def raised(self, error: BaseException) -> Flow[None]:
        if isinstance(error, Exception):
            yield from self._own.rollback()
            yield from self._after_rollback()
        else:  # a cancelled task or an exiting process must not wait for the store
            self._own.abandon()
            self._dequeue()
            if self.guard and self.guard.has_lasting_writes:
                self._own.store.in_background(self._after_rollback())

    def abandon(self) -> Flow[bool]:
        """Roll back although the handler may still be at work. Return whether that has ended."""
        job = self._own.abandon()
        has_ended: bool = not job or (yield background.finished(job, TIMEOUT))
        yield from self._after_rollback()
        return has_ended

    def _join(self, guard: GuardedTransaction) -> None:
        """Prepare the claimed transaction for the handler."""

    def _has_work_left(self) -> bool:
        """Whether `_finish_work` may write."""
        return False

    def _finish_work(self) -> None:
        """Settle what the handler has left open. This runs in one job with the commit."""

    def _after_commit(self) -> None:
        pass

    def _after_rollback(self) -> Flow[None]:
        try:
            if self.guard and self.guard.has_lasting_writes:
                self.guard.has_lasting_writes = False
                yield from self._leave_unknown(self._own.store)
        finally:
            self._dequeue()

    def _close(self) -> None:
        if self.guard:
            self.guard.close()

    def _dequeue(self) -> None:
        if self._queued.get(self.identity.id) == self.token:
            del self._queued[self.identity.id]

    @property
    def store(self) -> SqlStore:
        return self._own.store


class JoinedClaim(TransactionClaim):
    """An attempt of a request or a task, whose own commits and rollbacks end only savepoints."""

    has_succeeded = True
    """False if `done` is to keep only what the handler has committed, as after a 4xx answer."""
    _is_running = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        assert self.guard
        with self.guard, self._scope(), deadlocks.holding_locks(self.guard):
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    def done(self, result: bytes) -> Flow[None]:
        # The last flush and the commit call the handler's listeners, which may send a task.
        with contextlib.nullcontext() if self._is_running else self.running():
            yield from super().done(result)

    @abstractmethod
    def has_written(self) -> bool:
        """Whether `done` would commit a write or a callback, although the handler has failed."""

    def is_cut_by(self, error: Exception) -> bool:
        """Whether an outage or a deadlock has ended this attempt, so that another may succeed."""
        return (
            isinstance(error, StoreUnavailable | TransactionLost)
            or faults.fault_of(error) in (Fault.CONFLICT, Fault.NO_SAVEPOINT)
            or (isinstance(error, exc.DBAPIError) and error.connection_invalidated)
        )

    def close(self) -> Flow[None]:
        """Clean up after the handler and its background tasks."""
        yield from ()

    @abstractmethod
    def _scope(self) -> AbstractContextManager[None]:
        """Return what is entered around each part of the handler's work."""


def _current_schema(connection: Connection) -> str | None:
    name: str | None = connection.exec_driver_sql("SELECT current_schema()").scalar()
    return name


def _reclaimer(connection: Connection, command: Command) -> Callable[..., None]:
    """Return a function that mends a SQLite transaction which was rolled back behind our back.

    All sessions of an in-memory database share one connection, and closing any rolls it back.
    The next savepoint would then be a transaction of its own, and commit without the key.
    """
    driver: Any = connection.connection.driver_connection
    written = driver.total_changes

    def reclaim(*_: object) -> None:
        nonlocal written
        if not dialects.sqlite_began(connection):
            dialects.acquire_sqlite_write_lock(connection)
            if driver.total_changes == written:  # only the claim was lost
                _claim_row(connection, command)
                written = driver.total_changes

    event.listen(connection, "savepoint", reclaim)
    return reclaim
