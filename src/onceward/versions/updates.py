"""Read, change, and write if the version is still the one that was read."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, Update, bindparam, exc

from onceward.errors import ConfigurationError, InvalidValue, VersionConflict
from onceward.flow import Flow
from onceward.storage import dialects
from onceward.storage.db import Db, step_on
from onceward.storage.dialects import Fault
from onceward.versions import borrowed, rows, stamps
from onceward.versions.changes import Conflict, Expected, calling, check_expected, contending
from onceward.versions.targets import Part, Target, Values

USUAL_ATTEMPTS = 10
USUAL_LOCK_AFTER = 3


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
        self._version = version or target.counter or "version"
        self._names = tuple(where)
        target.check_where(where)
        _check_version(target, self._version)

    def on(self, engine: Engine, attempts: int, lock_after: int | None) -> Flow[Any]:
        """Each try in a transaction of its own: an old one would read the old version again."""
        if lock_after is not None and (type(lock_after) is not int or lock_after < 0):
            raise ConfigurationError(f"lock_after must be a whole number or None: {lock_after!r}")

        def attempt(failures: int) -> Flow[Any]:
            return self._attempt(engine, lock_after is not None and failures >= lock_after)

        return contending(attempt, attempts, f"the row of {self._target.name}")

    def within(self, db: Db) -> Flow[Any]:
        """In a caller's transaction, which cannot be retried, so under the row's lock."""
        connection = yield db.step(borrowed.connection_of, db.blocking, self._target)
        row = yield db.step(self._read, connection, True)
        values = yield from self._changed(row)
        try:
            version, written = yield db.step(self._write, connection, row, values)
        except Conflict:
            raise VersionConflict(f"the row of {self._target.name} changed meanwhile") from None
        borrowed.refresh(db.blocking, self._target, row._mapping, written)
        return version

    def _attempt(self, engine: Engine, locking: bool) -> Flow[Any]:
        opened: list[Connection] = []

        def begin() -> Any:
            connection = engine.connect()
            opened.append(connection)
            if locking and _cannot_queue(connection):
                connection.execution_options(isolation_level="READ COMMITTED")
            with _conflicts():
                return self._read(connection, locking)

        def end(row: Any, values: Values) -> Any:
            with _conflicts():
                version, _ = self._write(opened[0], row, values)
                opened[0].commit()
            opened.pop().close()
            return version

        try:
            row = yield step_on(engine, begin)
            return (yield step_on(engine, end, row, (yield from self._changed(row))))
        finally:
            if opened:
                yield step_on(engine, _abandon, opened[0])

    def _read(self, connection: Connection, locking: bool) -> Any:
        if locking:
            rows.lock_if_sqlite(connection, self._target)
        query = rows.selecting_all(self._target, self._names, locking)
        return rows.one(connection, self._target, query, self._where)

    def _changed(self, row: Any) -> Flow[Values]:
        old = row._mapping[self._version]
        check_expected(self._expect, old, f"the row of {self._target.name}")
        values: Values = yield calling(self._change, row)
        self._target.check(values, "what the function returns")
        if self._version in values and values[self._version] != old:
            raise InvalidValue(f"the function cannot set {self._version}, which is counted for it")
        return values

    def _write(self, connection: Connection, row: Any, values: Values) -> tuple[Any, Values]:
        target, name, seen = self._target, self._version, row._mapping
        if not values:
            return seen[name], {}
        written = {key: value for key, value in values.items() if key != name}
        for counter in {name, target.counter or name}:
            written |= stamps.next_after(target, counter, seen[counter])
        if len(target.parts) == 1:
            # By its primary key where that was not given, so that a row added since is left alone.
            is_exact = target.is_one_row(self._where) or not target.key
            where = self._where if is_exact else {key: seen[key] for key in target.key}
            self._write_part(connection, target.parts[0], where, seen, written)
        else:
            with borrowed.savepoint(connection):
                for part in sorted(target.parts, key=lambda part: name not in part.columns):
                    key = {(n := target.name_of(c)): seen[n] for c in part.table.primary_key}
                    self._write_part(connection, part, key, seen, written)
        if name not in written:
            written[name] = self._read(connection, False)._mapping[name]
        return written[name], written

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
        if not rows.write(connection, statement, rows.bound(where) | {_SEEN: seen[name]}, row):
            raise Conflict


_SEEN = "onceward_seen"
_check_version = functools.lru_cache(maxsize=1024)(stamps.check)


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
    name = connection.dialect.name
    return name == "postgresql" or (name != "sqlite" and dialects.is_autocommit(connection))


@contextmanager
def _conflicts() -> Iterator[None]:
    """Only these say for sure that nothing was committed. A lost connection does not."""
    try:
        yield
    except exc.DBAPIError as error:
        if dialects.fault_of(error) in (Fault.CONFLICT, Fault.LOCKED):
            raise Conflict from error
        raise


def _abandon(connection: Connection) -> None:
    try:
        # After a COMMIT that found SQLite locked, SQLAlchemy thinks that nothing is left open.
        if not connection.invalidated:
            connection.connection.rollback()
        connection.close()
    except Exception:  # the first error is the one to report
        connection.invalidate()
