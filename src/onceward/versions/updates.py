"""Read, change, and write if the version is still the one that was read."""

from __future__ import annotations  # or each call would evaluate those of its inner functions

import functools
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, StaticPool, Update, bindparam, exc

from onceward.errors import ConfigurationError, InvalidValue
from onceward.runtime.flow import Flow
from onceward.runtime.options import whole_number
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.sql import dialects, faults
from onceward.storage.sql.faults import Fault
from onceward.storage.sql.transactions import CallerTransaction, step_on
from onceward.versions import borrowed, rows, stamps
from onceward.versions.changes import Conflict, Expected, calling, check_expected, contending
from onceward.versions.contention import RowWatch
from onceward.versions.mirrors import Mirror
from onceward.versions.targets import Part, Target, Values, is_expression

DEFAULT_ATTEMPTS = 10
DEFAULT_LOCK_AFTER = 3

_SEEN = "onceward_seen"


class VersionedUpdate:
    def __init__(
        self,
        target: Target,
        where: Values,
        change: Callable[[Any], Any],
        version: str | None,
        expect: Expected,
    ) -> None:
        self._target, self._where, self._change, self._expect = target, where, change, expect
        self._version = version or target.version or "version"
        if version is False:  # type: ignore[comparison-overlap]
            raise ConfigurationError("update_versioned needs a version: it cannot be False")
        target.check_where(where)
        self._names, self._what = tuple(where), f"the row of {target.name}"
        self._place = _place_of_version(target, self._version)

    def on(self, engine: Engine, attempts: int, lock_after: int | None) -> Flow[Any]:
        """Each try in a transaction of its own: an old one would read the old version again."""
        if lock_after is not None:
            whole_number("lock_after", lock_after, 0)
        watch = RowWatch(engine, self._target.parts[0].table, self._where)

        def attempt(failures: int) -> Flow[Any]:
            if lock_after is None:
                return self._attempt(engine, False, None)
            # A wait that timed out was our choice, so it does not count towards `lock_after`.
            must_lock = failures - watch.has_timed_out >= lock_after
            return self._attempt(engine, must_lock, watch)

        tries = contending(attempt, attempts, self._what)
        if lock_after is not None:
            tries = watch.during(tries)
        if not isinstance(engine.pool, StaticPool):
            return tries
        # All of this pool's connections are one, on which a rollback would undo another's write.
        turns: FairSemaphore = vars(engine.pool).setdefault("_onceward_turns", FairSemaphore(1))
        return turns.during(tries)

    def within(self, db: CallerTransaction, attempts: int) -> Flow[Any]:
        """A caller's transaction cannot be retried, so the row is locked, if there is one."""
        handle = yield db.step(db.for_sqlalchemy)
        connection = yield db.step(borrowed.connection_of, handle, self._target)
        locking = not (yield db.step(dialects.is_autocommit, connection))

        def end(row: Any, values: Values) -> Any:
            mirror = Mirror(handle, connection, self._target, self._where)
            version, written = self._write(connection, row, values)
            mirror.refresh(written)
            return version

        def attempt(_: int) -> Flow[Any]:
            row = yield db.step(self._read, connection, locking)
            return (yield db.step(end, row, (yield from self._changed(row))))

        return (yield from contending(attempt, 1 if locking else attempts, self._what))

    def _attempt(self, engine: Engine, must_lock: bool, watch: RowWatch | None) -> Flow[Any]:
        opened: list[Connection] = []
        # Locking a hot row is only faster, so it must not fail this writer or one that waits for
        # it, in any process. On SQLite, a lock's time-out may also be a stale snapshot.
        is_optional = watch is not None and not must_lock
        retries_lock = is_optional or engine.name == "sqlite"
        locking = must_lock or (watch is not None and watch.is_hot())

        def read(connection: Connection, locking: bool) -> Any:
            if locking and _cannot_queue(connection):
                connection.execution_options(isolation_level="READ COMMITTED")
            try:
                return self._read(connection, locking)
            except exc.DBAPIError as error:
                if watch and is_optional and faults.fault_of(error) is Fault.LOCKED:
                    watch.has_timed_out = True
                _raise_if_conflict(error, retries_lock)
                raise

        def begin() -> Any:
            opened.append(connection := engine.connect())
            row = read(connection, locking)
            if watch and watch.has_jumped(row[self._place]) and not locking:
                connection.rollback()  # a write without the lock would only meet a conflict
                return read(connection, True)
            return row

        def end(row: Any, values: Values) -> Any:
            try:
                version, _ = self._write(opened[0], row, values)
                opened[0].commit()
            except exc.DBAPIError as error:
                _raise_if_conflict(error, retries_lock)
                raise
            opened.pop().close()
            return version

        try:
            row = yield step_on(engine, begin)
            return (yield step_on(engine, end, row, (yield from self._changed(row))))
        except Conflict:
            if watch:
                watch.note_conflict()
            raise
        finally:
            if opened:
                yield step_on(engine, _abandon, opened[0])

    def _read(self, connection: Connection, locking: bool) -> Any:
        if locking:
            rows.lock_if_sqlite(connection, self._target)
        query = rows.selecting_all(self._target, self._names, locking)
        return rows.one(connection, self._target, query, self._where)

    def _changed(self, row: Any) -> Flow[Values]:
        old = row[self._place]
        check_expected(self._expect, old, self._what)
        values: Values = yield calling(self._change, row)
        self._target.check(values, "what the function returns")
        if self._version in values and values[self._version] != old:
            raise InvalidValue(f"the function cannot set {self._version}, which is counted for it")
        return values

    def _write(self, connection: Connection, row: Any, values: Values) -> tuple[Any, Values]:
        target, name, seen = self._target, self._version, row._mapping
        if not values:
            return seen[name], {}
        # A function may return the whole row, of which some columns cannot be set at all.
        written = {
            key: value
            for key, value in values.items()
            if key != name and not (key in target.fixed and value is seen[key])
        }
        for counter in {name, target.counter or name}:
            written |= stamps.next_after(target, counter, seen[counter])
        # By its primary key, so that a row which has been added since is left alone.
        keys = [{key: seen[key] for key in target.key_in(part)} for part in target.parts]
        if len(keys) == 1:
            self._write_part(connection, target.parts[0], keys[0] or self._where, seen, written)
        else:
            with borrowed.savepoint(connection, target):
                parts = zip(target.parts, keys, strict=True)
                for part, key in sorted(parts, key=lambda each: name not in each[0].columns):
                    self._write_part(connection, part, key, seen, written)
        if name in written and not is_expression(written[name]):
            return written[name], written
        now = {key: written.get(key, value) for key, value in keys[0].items()}
        return rows.first(connection, target, now, [name], locking=False)[0], written

    def _write_part(
        self, connection: Connection, part: Part, where: Values, seen: Values, written: Values
    ) -> None:
        target, name, row = self._target, self._version, part.take(written)
        guard = name if name in part.columns else None
        if guard and not row:  # the database counts, but only if the row is written
            row = part.take({key: seen[key] for key in where})
        if not row:
            return
        statement = _updating(target, part, tuple(where), guard, seen[name] is None)
        parameters = rows.bound(where) | {_SEEN: seen[name]}
        if not rows.execute(connection, statement, row, parameters).rowcount:
            raise Conflict


@functools.lru_cache(maxsize=1024)
def _place_of_version(target: Target, name: str) -> int:
    """Check the version column, and return its index in a row that was read."""
    stamps.check(target, name)
    return list(target.columns).index(name)


@functools.lru_cache(maxsize=1024)
def _updating(
    target: Target, part: Part, names: tuple[str, ...], version: str | None, was_null: bool
) -> Update:
    statement = part.table.update().where(*rows.matching(target, names, part))
    if not version:
        return statement
    column = part.columns[version]
    return statement.where(column.is_(None) if was_null else column == bindparam(_SEEN))


def _cannot_queue(connection: Connection) -> bool:
    """Under a snapshot PostgreSQL aborts each waiter for a row, and autocommit holds no lock."""
    is_sqlite = connection.dialect.name == "sqlite"
    return not is_sqlite and (
        borrowed.has_snapshot(connection) or dialects.is_autocommit(connection)
    )


def _raise_if_conflict(error: exc.DBAPIError, retries_lock: bool) -> None:
    """Only these say for sure that nothing was committed. A lost connection does not."""
    fault = faults.fault_of(error)
    if fault is Fault.CONFLICT or (fault is Fault.LOCKED and retries_lock):
        raise Conflict from error


def _abandon(connection: Connection) -> None:
    try:
        # After a COMMIT that found SQLite locked, SQLAlchemy thinks that nothing is left open.
        if not connection.invalidated:
            connection.connection.rollback()
        connection.close()
    except Exception:  # the first error is the one to report
        connection.invalidate()
