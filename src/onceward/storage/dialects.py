"""Where SQLite, PostgreSQL and MySQL differ."""

import base64
import contextlib
import enum
import socket
import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    Dialect,
    LargeBinary,
    Text,
    TypeDecorator,
    exc,
    false,
    func,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from onceward.errors import ConfigurationError
from onceward.storage.base import SQLITE_PATIENCE


def family(dialect: Dialect) -> str:
    name = "mysql" if dialect.name == "mariadb" else dialect.name
    if name not in ("sqlite", "postgresql", "mysql"):
        raise ConfigurationError(
            f"{name} is not a supported database: use SQLite, PostgreSQL, MySQL or MariaDB"
        )
    return name


class Instant(TypeDecorator[float]):
    """A UTC timestamp column, read as seconds since the epoch."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        # sqlite3 gives text, or a datetime on a connection with converters, such as Django's.
        kinds: dict[str, TypeEngine[Any]] = {"mysql": mysql.DATETIME(fsp=6), "sqlite": Text()}
        return kinds.get(family(dialect), self.impl_instance)

    def process_result_value(self, value: datetime | str | None, dialect: Dialect) -> float | None:
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
        return None if value is None else value.replace(tzinfo=value.tzinfo or UTC).timestamp()


class _Base64Blob(TypeDecorator[bytes]):
    """Bytes that travel as text.

    Drivers escape bytes to twice their size, which puts 10 MiB over MariaDB's packet limit,
    and aiomysql 0.3 cannot send them at all beside PyMySQL 1.2.
    """

    impl = mysql.LONGBLOB
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Any:
        return lambda value: None if value is None else base64.b64encode(value).decode()

    def bind_expression(self, value: Any) -> Any:
        return func.from_base64(value, type_=Text)


BLOB = LargeBinary().with_variant(_Base64Blob(), "mysql", "mariadb")


def blob_in(column: ColumnElement[bytes], values: Collection[bytes]) -> ColumnElement[bool]:
    """On MySQL, SQLAlchemy writes an empty list of these as IN (0), which matches most rows."""
    return column.in_(values) if values else false()


def blob_fits(connection: Connection, size: int) -> bool:
    if size < 500_000 or family(connection.dialect) != "mysql":
        return True
    packet: int = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
    return size * 4 // 3 + 100_000 < packet


class clock(FunctionElement[float]):
    """The database's time now, or that many seconds from now (NULL for NULL)."""

    type = Instant()
    inherit_cache = True


@compiles(clock)
def _compile_clock(element: clock, compiler: SQLCompiler, **options: Any) -> str:
    offset = compiler.process(element.clauses, **options)
    match family(compiler.dialect):
        case "postgresql":
            # Not now(), which stands still at the start of the caller's transaction.
            now, later = "statement_timestamp()", "(statement_timestamp() + {} * interval '1 s')"
        case "mysql":
            now, later = "UTC_TIMESTAMP(6)", "(UTC_TIMESTAMP(6) + INTERVAL {} * 1e6 MICROSECOND)"
        case _:
            now = "strftime('%Y-%m-%d %H:%M:%f', 'now')"
            later = "strftime('%Y-%m-%d %H:%M:%f', 'now', {} || ' seconds')"
    return later.format(offset) if offset else now


class Fault(enum.Enum):
    DUPLICATE = enum.auto()
    LOCKED = enum.auto()
    CONFLICT = enum.auto()  # a deadlock or a serialization failure
    NO_TABLE = enum.auto()
    TABLE_TOO_NEW = enum.auto()  # made after the transaction took its snapshot
    NO_SAVEPOINT = enum.auto()
    ABORTED = enum.auto()  # by an earlier error
    DENIED = enum.auto()


# At a transaction's end, these are not the fault of what it did: a second try may commit.
WORTH_A_RETRY = (Fault.LOCKED, Fault.CONFLICT, Fault.NO_SAVEPOINT, Fault.ABORTED)


_FAULTS: dict[object, Fault] = {
    "23505": Fault.DUPLICATE,
    "55P03": Fault.LOCKED,
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "42P01": Fault.NO_TABLE,
    "3B001": Fault.NO_SAVEPOINT,
    "25P01": Fault.NO_SAVEPOINT,
    "25P02": Fault.ABORTED,
    "42501": Fault.DENIED,
    1062: Fault.DUPLICATE,
    1205: Fault.LOCKED,
    1020: Fault.CONFLICT,
    1213: Fault.CONFLICT,
    1146: Fault.NO_TABLE,
    1412: Fault.TABLE_TOO_NEW,
    1305: Fault.NO_SAVEPOINT,
    1142: Fault.DENIED,
    "database is locked": Fault.LOCKED,
    "no such savepoint": Fault.NO_SAVEPOINT,
    "no such table": Fault.NO_TABLE,
    "UNIQUE constraint failed": Fault.DUPLICATE,
}


def fault_of(error: BaseException) -> Fault | None:
    return driver_fault(error.orig) if isinstance(error, exc.DBAPIError) and error.orig else None


def driver_fault(error: BaseException) -> Fault | None:
    first = next(iter(error.args), None)
    if isinstance(first, int):
        return _FAULTS.get(first)
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return _FAULTS.get(state or str(first).partition(":")[0])


def is_autocommit(connection: Connection) -> bool:
    if family(connection.dialect) == "sqlite" and sqlite_began(connection):
        return False  # SQLAlchemy's recipe turns autocommit on and sends BEGIN itself
    driver = connection.connection.dbapi_connection
    try:
        return bool(driver and connection.dialect.detect_autocommit_setting(driver))
    except NotImplementedError:
        return connection.get_execution_options().get("isolation_level") == "AUTOCOMMIT"


def sqlite_began(connection: Connection) -> bool:
    return bool(connection.connection.driver_connection.in_transaction)  # type: ignore[union-attr]


def take_turn(connection: Connection) -> None:
    """Wait to be SQLite's one writer. The other databases have no such turn."""
    if connection.dialect.name == "sqlite":
        begin_sqlite_write(connection, SQLITE_PATIENCE)


def begin_sqlite_write(connection: Connection, patience: float) -> None:
    """Take SQLite's write lock, unless a transaction is open already.

    sqlite3 begins only at the first write, so releasing an earlier savepoint would commit.
    """
    # SQLite's own wait backs off to 100 ms, and then starves beside a busy writer.
    usual = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    if sqlite_began(connection):
        return
    deadline = time.monotonic() + patience
    connection.exec_driver_sql("PRAGMA busy_timeout = 2")
    try:
        while not sqlite_began(connection):
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            except exc.OperationalError as error:
                if fault_of(error) is not Fault.LOCKED or time.monotonic() >= deadline:
                    raise
    finally:
        if not connection.invalidated:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(usual)}")


@contextlib.contextmanager
def short_transaction(connection: Connection) -> Iterator[None]:
    """On an autocommit connection of ours. What is read after a row's lock is current."""
    if (name := family(connection.dialect)) == "sqlite":  # whose write lock has begun one
        yield
        return
    begin = "START TRANSACTION" if name == "mysql" else "BEGIN ISOLATION LEVEL READ COMMITTED"
    connection.exec_driver_sql(begin)
    try:
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        try:
            connection.exec_driver_sql("ROLLBACK")
        except exc.SQLAlchemyError:
            connection.invalidate()
        raise


@contextlib.contextmanager
def mysql_without_lock_waits(connection: Connection) -> Iterator[None]:
    """Fail instead of queueing: inserts that queue for one row deadlock when it rolls back."""
    least = 0 if getattr(connection.dialect, "is_mariadb", False) else 1
    connection.exec_driver_sql(
        f"SET @onceward_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = {least}"
    )
    try:
        yield
    finally:
        if not connection.invalidated:
            connection.exec_driver_sql("SET innodb_lock_wait_timeout = @onceward_wait")


def sever(driver_connection: Any) -> None:
    """Wake whoever is blocked on this connection; most drivers have no read time-out."""
    with contextlib.suppress(Exception):  # it is closed already, or has no socket
        holder = getattr(driver_connection, "_sock", driver_connection)  # PyMySQL hides it
        with socket.socket(fileno=socket.dup(holder.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
