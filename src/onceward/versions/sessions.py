"""Writing in a caller's Session or Connection as the ORM would, and keeping its objects fresh."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, inspect
from sqlalchemy.orm import Session

from onceward.errors import TransactionMisuse
from onceward.runtime.background import TIMEOUT
from onceward.storage.sql import dialects, internals
from onceward.versions.targets import Target, Values


def connection_of(db: Session | Connection, target: Target) -> Connection:
    if isinstance(db, Connection):
        return db
    if db.autoflush:
        db.flush()
    return db.connection({"mapper": target.mapper, "clause": target.parts[0].table})


@contextlib.contextmanager
def savepoint(connection: Connection, target: Target) -> Iterator[None]:
    if dialects.is_autocommit(connection):
        if len(target.parts) > 1:
            raise TransactionMisuse(
                f"{target.name} has several tables, which cannot be written in AUTOCOMMIT mode"
            )
        yield  # there is no transaction for an error to abort
        return
    if connection.dialect.name == "sqlite":
        dialects.begin_sqlite_write(connection, TIMEOUT)
    with connection.begin_nested():
        yield


class SessionObject:
    """The session's object for a row that we write past the ORM, if it has one.

    Make it before the write. It costs no query unless the session may hold such an object.
    """

    def __init__(
        self, db: Session | Connection, connection: Connection, target: Target, where: Values
    ) -> None:
        self._db, self._target = db, target
        self._object = self._find(connection, where) if target.mapper else None
        self._is_stale = False
        version = target.default_version
        if self._object is not None and version and version in vars(self._object):
            current = target.first(connection, where, [version], locking=True)
            self._is_stale = not current or current[0] != vars(self._object)[version]

    def refresh(self, written: Iterable[str]) -> None:
        if self._object is None or isinstance(self._db, Connection):
            return
        target, state = self._target, inspect(self._object)
        names = {*written, target.default_version}
        names |= {name for name, c in target.columns.items() if c.onupdate or c.server_onupdate}
        if self._is_stale:  # its other columns are old, so a write based on it must still fail
            names.discard(target.default_version)
        # A refresh would drop a change that the caller has yet to flush.
        names = (names & state.dict.keys() & state.unmodified) - {*target.key}
        if names:
            internals.register_altered(self._db, state)  # so that a savepoint's rollback expires it
            self._db.refresh(self._object, [str(name) for name in names])

    def _find(self, connection: Connection, where: Values) -> Any:
        target, db = self._target, self._db
        if isinstance(db, Connection) or not db.identity_map or not target.mapper:
            return None
        key: Any = [where.get(name) for name in target.key]
        if not all(map(_has_columns_type, target.key_columns, key)):
            key = target.first(connection, where, target.key, locking=False)
        return key and db.identity_map.get(target.mapper.identity_key_from_primary_key(tuple(key)))


def _has_columns_type(column: Any, value: object) -> bool:
    with contextlib.suppress(NotImplementedError):
        return type(value) is column.type.python_type
    return False
