"""Where the transactions and connections of SQLite, PostgreSQL and MySQL differ."""

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sqlalchemy import Column, Connection, Dialect, Table, exc

from onceward.errors import ConfigurationError, TransactionMisuse
from onceward.storage.base import SQLITE_TIMEOUT
from onceward.storage.sql import internals
from onceward.storage.sql.faults import Fault, fault_of

T = TypeVar("T")

# MariaDB makes a join of a longer list, and may then scan the table.
MAX_LISTED = 999
_MAX_INSERTED_BYTES = 4 << 20
# This fits any MySQL's default packet limit.
_MIN_INSERTED_BYTES = 400_000
# An attribute of a SQLAlchemy Connection on which some statement has failed.
HAS_FAILED = "onceward_has_failed"
# An attribute of one that is in a user's test's transaction, which we must not end.
IN_TEST = "onceward_in_test"
IN_ERROR = 3  # libpq's status of a transaction in which a statement has failed
# MariaDB takes this in front of a statement.
WITHOUT_LOCK_WAIT = "SET STATEMENT innodb_lock_wait_timeout = 0 FOR "
# Two flags of the status that MySQL sends with each reply.
_MYSQL_IN_TRANSACTION, _MYSQL_AUTOCOMMIT = 1, 2


def family(dialect: Dialect) -> str:
    name = "mysql" if dialect.name == "mariadb" else dialect.name
    if name not in ("sqlite", "postgresql", "mysql"):
        raise ConfigurationError(
            f"{name} is not a supported database: use SQLite, PostgreSQL, MySQL or MariaDB"
        )
    return name


def is_autocommit(connection: Connection) -> bool:
    if family(connection.dialect) == "sqlite" and sqlite_began(connection):
        return False  # SQLAlchemy's recipe turns autocommit on and sends BEGIN itself
    if hasattr(connection.connection, "is_borrowed"):
        return bool(connection.connection.autocommit)
    driver = connection.connection.dbapi_connection
    try:
        return bool(driver and connection.dialect.detect_autocommit_setting(driver))
    except NotImplementedError:
        return connection.get_execution_options().get("isolation_level") == "AUTOCOMMIT"


def require_transaction(connection: Connection, who: str, given: str, remedy: str = "") -> None:
    if is_autocommit(connection):
        if hasattr(getattr(connection.connection, "transaction", None), "wrapper"):
            raise TransactionMisuse(
                f"{who} needs a transaction, but Django's connection is in AUTOCOMMIT mode: call "
                "it inside `transaction.atomic()`, or use its form in onceward.django"
            )
        raise TransactionMisuse(
            f"{who} needs a transaction, but {given} is in AUTOCOMMIT mode: "
            f"pass one that is not{remedy}"
        )


def may_be_aborted(connection: Connection) -> bool:
    """Whether PostgreSQL may refuse all but a rollback, since a statement has failed. No I/O."""
    if connection.dialect.name != "postgresql":
        return False
    # asyncpg does not tell its transaction's status.
    info = getattr(connection.connection.driver_connection, "info", None)
    return bool(info.transaction_status == IN_ERROR) if info else HAS_FAILED in vars(connection)


def is_aborted(connection: Connection) -> bool:
    if not may_be_aborted(connection):
        return False
    try:
        connection.exec_driver_sql("SELECT 1").close()
    except exc.DBAPIError as error:
        if fault_of(error) is Fault.ABORTED:
            return True
        raise
    return False


def sqlite_began(connection: Connection) -> bool:
    return bool(connection.connection.driver_connection.in_transaction)  # type: ignore[union-attr]


def acquire_sqlite_write_lock(connection: Connection) -> None:
    """Take SQLite's one write lock. On other databases this does nothing."""
    if connection.dialect.name == "sqlite":
        begin_sqlite_write(connection, SQLITE_TIMEOUT)


def begin_sqlite_write(connection: Connection, timeout: float) -> None:
    """Take SQLite's write lock, unless a transaction is open already.

    sqlite3 begins only at the first write, so releasing an earlier savepoint would commit.
    """
    # SQLite's own wait backs off to 100 ms, and then starves beside a busy writer.
    usual = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    if sqlite_began(connection):
        return
    deadline = time.monotonic() + timeout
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
    """Run a transaction on our autocommit connection, in which a read after a lock is current."""
    if (name := family(connection.dialect)) == "sqlite" or IN_TEST in vars(connection):
        acquire_sqlite_write_lock(connection)
        yield
        return
    if name == "mysql":  # its default level reads old snapshots, and takes gap locks
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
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
def mysql_without_lock_waits(connection: Connection, id_: bytes) -> Iterator[bool]:
    """Turn lock waits off, since inserts that wait for one row deadlock when it rolls back.

    Oracle's MySQL waits a second at least, so there a named lock lets one insert of `id_` wait at a
    time. The block gets False if that lock stayed taken, and must then not insert.
    """
    least, release, name = 0, "", f"'onceward:{id_.hex()}'"
    if not getattr(connection.dialect, "is_mariadb", False):
        least, release = 1, f", @onceward_turn = RELEASE_LOCK({name})"
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({name}, 1)").scalar():
            yield False
            return
    with _mysql_lock_waits_of(connection, least, release):
        yield True


def mysql_write_or_give_up(connection: Connection, sql: str) -> int:
    """Run a statement that waits for a row as briefly as MySQL allows. Return its row count."""
    if getattr(connection.dialect, "is_mariadb", False):
        return connection.exec_driver_sql(WITHOUT_LOCK_WAIT + sql).rowcount
    with _mysql_lock_waits_of(connection, 1):
        return connection.exec_driver_sql(sql).rowcount


@contextlib.contextmanager
def _mysql_lock_waits_of(connection: Connection, seconds: int, also: str = "") -> Iterator[None]:
    connection.exec_driver_sql(
        f"SET @onceward_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = {seconds}"
    )
    try:
        yield
    finally:
        if not connection.invalidated:
            connection.exec_driver_sql(f"SET innodb_lock_wait_timeout = @onceward_wait{also}")


def skip_needless_commits(connection: Connection) -> None:
    """Until this connection is returned, send MySQL no COMMIT or ROLLBACK with nothing to end.

    Its drivers send them even in autocommit mode, at the cost of a round trip each.
    """
    pooled = connection.connection
    driver, dbapi = pooled.driver_connection, pooled.dbapi_connection
    if family(connection.dialect) != "mysql":
        return

    def end(how: str) -> None:
        status = getattr(driver, "server_status", None) or _MYSQL_IN_TRANSACTION
        if status & _MYSQL_IN_TRANSACTION or not status & _MYSQL_AUTOCOMMIT:
            getattr(dbapi, how)()

    vars(pooled).update(commit=lambda: end("commit"), rollback=lambda: end("rollback"))


def shutdown_socket(driver_connection: Any) -> None:
    """Wake a thread that is blocked on this connection, as most drivers have no read time-out."""
    with contextlib.suppress(Exception):  # it is closed already, or has no socket
        holder = internals.socket_of(driver_connection)
        with socket.socket(fileno=socket.dup(holder.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


def blob_fits(connection: Connection, size: int) -> bool:
    if size < 500_000 or family(connection.dialect) != "mysql":
        return True
    packet: int = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
    return size * 4 // 3 + 100_000 < packet


def in_lists(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split values into lists that every database takes in one statement, and plans well."""
    return (values[start : start + MAX_LISTED] for start in range(0, len(values), MAX_LISTED))


def insert_all(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], sizes: Sequence[int]
) -> None:
    """Insert rows of these sizes in as few statements as the server's packet limit allows.

    A driver may send the rows of `executemany` one by one, as PyMySQL does beside a function call.
    """
    room = min(sum(sizes), _MAX_INSERTED_BYTES)
    room = room if blob_fits(connection, room) else _MIN_INSERTED_BYTES
    # SQLite may allow as few as 999 parameters, and PostgreSQL allows 32,767 with any driver.
    most = (999 if connection.dialect.name == "sqlite" else 15_000) // len(table.columns)
    groups: list[list[Mapping[str, Any]]] = []
    used = 0
    for row, size in zip(rows, sizes, strict=True):
        if not groups or used + size > room or len(groups[-1]) == most:
            groups.append([])
            used = 0
        groups[-1].append(row)
        used += size
    for group in groups:
        connection.execute(table.insert().values(group))


def quoted_name(connection: Connection, table: Table) -> str:
    """Return a table's name for raw SQL, in the schema that this connection gives it."""
    quote = connection.dialect.identifier_preparer.quote_identifier
    return ".".join(map(quote, filter(None, (connection.schema_for_object(table), table.name))))


def delete_by_key(connection: Connection, column: Column[Any], keys: Sequence[object]) -> None:
    """Delete up to MAX_LISTED rows by their primary key, and wait for no other row's lock."""
    if not keys:
        return
    if family(connection.dialect) != "mysql":
        connection.execute(column.table.delete().where(column.in_(keys)))
        return
    # Given a list of keys, MariaDB scans a small table in spite of any hint.
    quote = connection.dialect.identifier_preparer.quote_identifier
    table = quoted_name(connection, column.table)
    listed = mysql_rows(["k"], [(key,) for key in keys])
    connection.exec_driver_sql(
        f"DELETE {table} FROM ({listed}) AS listed "
        f"STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {table}.{quote(column.name)} = listed.k"
    )


def mysql_rows(names: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a query that gives these rows of bytes, numbers and None. Text becomes bytes."""

    def written(value: object) -> str:
        if isinstance(value, str):
            value = value.encode()
        if isinstance(value, bytes):
            return f"x'{value.hex()}'"
        return "NULL" if value is None else format(value, "" if type(value) is float else "d")

    first = (f"{written(value)} AS {name}" for name, value in zip(names, rows[0], strict=True))
    others = (map(written, row) for row in rows[1:])
    return " UNION ALL ".join(f"SELECT {', '.join(row)}" for row in (first, *others))
