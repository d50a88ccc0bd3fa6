"""Writing in a caller's Session or Connection as the ORM would."""

import contextlib
from collections.abc import Iterator

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from onceward.errors import TransactionMisuse
from onceward.runtime.background import TIMEOUT
from onceward.storage.sql import dialects
from onceward.versions.targets import Target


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
        yield  # an error spoils nothing
        return
    if connection.dialect.name == "sqlite":
        dialects.begin_sqlite_write(connection, TIMEOUT)
    with connection.begin_nested():
        yield


def has_snapshot(connection: Connection) -> bool:
    """Whether this is PostgreSQL above READ COMMITTED, as far as SQLAlchemy knows."""
    level = connection.get_execution_options().get("isolation_level")
    level = level or connection.default_isolation_level or ""
    return connection.dialect.name == "postgresql" and level[:3].upper() in ("REP", "SER")
