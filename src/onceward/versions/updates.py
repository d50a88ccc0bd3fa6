"""Read, change, and write if the version is still the one that was read."""

from __future__ import annotations  # or each call would evaluate those of its inner functions

import functools
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, StaticPool, Update, bindparam

from onceward.errors import ConfigurationError, InvalidValue
from onceward.runtime.flow import Flow, Step
from onceward.runtime.options import whole_number
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.sql import dialects, engines, faults
from onceward.storage.sql.faults import Fault
from onceward.storage.sql.transactions import CallerTransaction, step_on
from onceward.versions import postgresql, sessions, version_columns
from onceward.versions.conflicts import (
    Conflict,
    Expected,
    change_step,
    check_expected,
    retry_conflicts,
)
from onceward.versions.contention import Contention
from onceward.versions.targets import (
    PARAMETER_PREFIX,
    Part,
    Target,
    Values,
    bound,
    execute,
    is_expression,
)

DEFAULT_ATTEMPTS = 10
DEFAULT_LOCK_AFTER = 3

_SEEN = f"{PARAMETER_PREFIX}seen"


class AttemptTransaction:
    """The new transaction of one attempt, on a connection from an engine's pool."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_open = False

    def step(self, work: Callable[..., Any], *args: Any) -> Step:
        return step_on(self._engine, work, *args)

    def begin(self, *, locking: bool) -> Connection:
        """Begin, in such a way that a locking read can wait for its row if `locking` is set."""
        connection = self._connection = self._engine.connect()
        self.is_open = True
        # Under a snapshot PostgreSQL aborts each waiter for a row, and autocommit holds no lock.
        if (
            locking
            and self._engine.name != "sqlite"
            and (postgresql.has_snapshot(connection) or dialects.is_autocommit(connection))
        ):
            engines.set_isolation_level(connection, "READ COMMITTED")
        return connection

    def commit(self) -> None:
        """Commit. If this raises and `is_open` is still set, the error came from the COMMIT."""
        self._connection.commit()
        self.is_open = False
        self._connection.close()

    def rollback(self) -> None:
        connection, self.is_open = self._connection, False
        try:
            # After a COMMIT that found SQLite locked, SQLAlchemy thinks that nothing is left open.
            if not connection.invalidated:
                connection.connection.rollback()
            connection.close()
        except Exception:  # the first error is the one to report
            connection.invalidate()


class VersionedUpdate:
    """One call of `update_versioned`."""

    def __init__(
        self,
        target: Target,
        where: Values,
        change: Callable[[Any], Any],
        version: str | None,
        expect: Expected,
    ) -> None:
        self._target, self._change, self._expect = target, change, expect
        self._version = version or target.default_version or "version"
        if version is False:  # type: ignore[comparison-overlap]
            raise ConfigurationError("update_versioned needs a version: it cannot be False")
        self._where, self._what = target.checked_where(where), f"the row of {target.name}"
        _check_version(target, self._version)

    def on_engine(
        self,
        engine: Engine,
        attempts: int,
        lock_after: int | None,
        new_transaction: Callable[[Engine], AttemptTransaction] = AttemptTransaction,
    ) -> Flow[Any]:
        """Make each attempt in a new transaction, since an old one would read the old version."""
        if lock_after is not None:
            whole_number("lock_after", lock_after, 0)
        contention = Contention(engine, self._target.parts[0].table, self._where)
        is_sqlite = engine.name == "sqlite"

        def attempt(failures: int) -> Flow[Any]:
            if lock_after is None:
                return self._attempt(new_transaction(engine), is_sqlite, False, None)
            # A wait that timed out was our choice, so it does not count towards `lock_after`.
            must_lock = failures - contention.has_timed_out >= lock_after
            return self._attempt(new_transaction(engine), is_sqlite, must_lock, contention)

        flow = retry_conflicts(attempt, attempts, self._what)
        if lock_after is not None:
            flow = contention.during(flow)
        if not isinstance(engine.pool, StaticPool):
            return flow
        # All of this pool's connections are one, on which a rollback would undo another's write.
        queue: FairSemaphore = vars(engine.pool).setdefault("_onceward_queue", FairSemaphore(1))
        return queue.during(flow)

    def in_transaction(self, db: CallerTransaction, attempts: int) -> Flow[Any]:
        """Lock the row, since a caller's transaction cannot be retried. Autocommit can be."""
        handle = yield db.step(db.for_sqlalchemy)
        connection = yield db.step(sessions.connection_of, handle, self._target)
        locking = not (yield db.step(dialects.is_autocommit, connection))

        def write(seen: Values, values: Values) -> Any:
            in_session = sessions.SessionObject(handle, connection, self._target, self._where)
            version, written = self._write(connection, seen, values)
            in_session.refresh(written)
            return version

        def attempt(_: int) -> Flow[Any]:
            row, seen = yield db.step(self._read, connection, locking)
            return (yield db.step(write, seen, (yield from self._changes(row, seen))))

        return (yield from retry_conflicts(attempt, 1 if locking else attempts, self._what))

    def _attempt(
        self,
        transaction: AttemptTransaction,
        is_sqlite: bool,
        must_lock: bool,
        contention: Contention | None,
    ) -> Flow[Any]:
        # Locking a hot row is only faster, so it must not fail this writer or one that waits for
        # it, in any process. On SQLite, a lock's time-out may also be a stale snapshot.
        is_optional = contention is not None and not must_lock
        retries_lock = is_optional or is_sqlite

        def read(locking: bool) -> tuple[Connection, Any, Values]:
            try:
                connection = transaction.begin(locking=locking)
                row, seen = self._read(connection, locking)
            except Exception as error:
                if contention and is_optional and faults.fault_of(error) is Fault.LOCKED:
                    contention.has_timed_out = True
                _raise_if_conflict(error, retries_lock)
                raise
            return connection, row, seen

        def begin(locking: bool) -> tuple[Connection, Any, Values]:
            connection, row, seen = read(locking)
            if contention and contention.has_jumped(seen[self._version]) and not locking:
                transaction.rollback()  # a write without the lock would only meet a conflict
                return read(True)
            return connection, row, seen

        def write(connection: Connection, seen: Values, values: Values) -> Any:
            try:
                version, _ = self._write(connection, seen, values)
                transaction.commit()
            except Exception as error:
                if transaction.is_open:
                    _raise_if_conflict(error, retries_lock)
                raise
            return version

        try:
            locking = must_lock or (contention is not None and contention.is_hot())
            connection, row, seen = yield transaction.step(begin, locking)
            values = yield from self._changes(row, seen)
            return (yield transaction.step(write, connection, seen, values))
        except Conflict:
            if contention:
                contention.note_conflict()
            raise
        finally:
            if transaction.is_open:
                yield transaction.step(transaction.rollback)

    def _read(self, connection: Connection, locking: bool) -> tuple[Any, Values]:
        if locking:
            self._target.lock_if_sqlite(connection)
        return self._target.read(connection, self._where, locking=locking)

    def _changes(self, row: Any, seen: Values) -> Flow[Values]:
        old = seen[self._version]
        check_expected(self._expect, old, self._what)
        returned = yield change_step(self._change, row)
        values = self._target.checked(returned, "what the function returns")
        if self._version in values and values[self._version] != old:
            raise InvalidValue(f"the function cannot set {self._version}, which is counted for it")
        return values

    def _write(self, connection: Connection, seen: Values, values: Values) -> tuple[Any, Values]:
        """Return the new version, and what was written."""
        target, name = self._target, self._version
        if not values:
            return seen[name], {}
        # A function may return the whole row, of which some columns cannot be set at all.
        settable = {
            key: value
            for key, value in values.items()
            if key != name and not (key in target.read_only and value is seen[key])
        }
        written = dict(target.for_update(connection, settable))
        for each in {name, target.mapper_version or name}:
            written |= version_columns.next_after(target, each, seen[each])
        # It is written by its primary key, so that a row which has been added since is left alone.
        keys = [
            target.for_lookup(connection, {key: seen[key] for key in target.key_in(part)})
            for part in target.parts
        ]
        if len(keys) == 1:
            self._write_part(connection, target.parts[0], keys[0] or self._where, seen, written)
        else:
            with sessions.savepoint(connection, target):
                parts = zip(target.parts, keys, strict=True)
                for part, key in sorted(parts, key=lambda each: name not in each[0].columns):
                    self._write_part(connection, part, key, seen, written)
        if name in written and not is_expression(written[name]):
            return written[name], written
        now = {key: written.get(key, value) for key, value in keys[0].items()}
        return target.first(connection, now, [name], locking=False)[0], written

    def _write_part(
        self, connection: Connection, part: Part, where: Values, seen: Values, written: Values
    ) -> None:
        target, name, row = self._target, self._version, part.row_of(written)
        version = name if name in part.columns else None
        if version and not row:  # the database raises the version, but only if the row is written
            row = part.row_of({key: seen[key] for key in where})
        if not row:
            return
        statement = _statement(target, part, tuple(where), version, seen[name] is None)
        if not execute(connection, statement, row, bound(where) | {_SEEN: seen[name]}).rowcount:
            raise Conflict


_check_version = functools.lru_cache(maxsize=1024)(version_columns.check)


@functools.lru_cache(maxsize=1024)
def _statement(
    target: Target, part: Part, names: tuple[str, ...], version: str | None, was_null: bool
) -> Update:
    statement = part.table.update().where(*target.conditions(names, part))
    if not version:
        return statement
    column = part.columns[version]
    return statement.where(column.is_(None) if was_null else column == bindparam(_SEEN))


def _raise_if_conflict(error: Exception, retries_lock: bool) -> None:
    """Retry only errors that show that nothing was committed, which a lost connection does not."""
    fault = faults.fault_of(error)
    if fault is Fault.CONFLICT or (fault is Fault.LOCKED and retries_lock):
        raise Conflict from error
