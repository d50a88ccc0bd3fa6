"""Keeping a session's object in step with a row that is written past the ORM."""

import contextlib
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, inspect
from sqlalchemy.orm import Session

from onceward.storage.sql import internals
from onceward.versions import rows
from onceward.versions.targets import Target, Values


class Mirror:
    """Made before the write. It costs no query unless the session may hold the row's object."""

    def __init__(
        self, db: Session | Connection, connection: Connection, target: Target, where: Values
    ) -> None:
        self._db, self._target = db, target
        self._object = self._find(connection, where) if target.mapper else None
        self._is_stale = False
        version = target.version
        if self._object is not None and version and version in vars(self._object):
            current = rows.first(connection, target, where, [version], locking=True)
            self._is_stale = not current or current[0] != vars(self._object)[version]

    def refresh(self, written: Iterable[str]) -> None:
        if self._object is None or isinstance(self._db, Connection):
            return
        target, state = self._target, inspect(self._object)
        names = {*written, target.version}
        names |= {name for name, c in target.columns.items() if c.onupdate or c.server_onupdate}
        if self._is_stale:  # its other columns are old, so a write based on it must still fail
            names.discard(target.version)
        # Not those with a change that the caller has yet to flush.
        names = (names & state.dict.keys()) - state.committed_state.keys() - {*target.key}
        if names:
            internals.register_altered(self._db, state)  # so that a savepoint's rollback expires it
            self._db.refresh(self._object, [str(name) for name in names])

    def _find(self, connection: Connection, where: Values) -> Any:
        target, db = self._target, self._db
        if isinstance(db, Connection) or not db.identity_map or not target.mapper:
            return None
        key: Any = [where.get(name) for name in target.key]
        if not all(map(_is_as_loaded, target.key_columns, key)):
            key = rows.first(connection, target, where, target.key, locking=False)
        return key and db.identity_map.get(target.mapper.identity_key_from_primary_key(tuple(key)))


def _is_as_loaded(column: Any, value: object) -> bool:
    with contextlib.suppress(NotImplementedError):
        return type(value) is column.type.python_type
    return False
