"""Sending several statements in as few round trips as the driver allows.

| Driver | Round trips |
| --- | --- |
| psycopg 3 | One, through libpq's pipeline. A transaction's BEGIN travels with it. |
| psycopg 2 | One, since it joins statements and their values as text |
| asyncpg | One for each run of statements that have no values, and one for each other |
| Any other | One for each |
"""

import contextlib
import functools
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, exc
from sqlalchemy.util import await_only

from onceward.storage.sql import internals
from onceward.storage.sql.writes import TRACKER

_IDLE, _FATAL_ERROR = 0, 7  # libpq's
_PLACEHOLDER = re.compile(r"'[^']*'|\"[^\"]*\"|\$(\d+)")
_AS_IT_IS = {"no_parameters": True}


class Bound(NamedTuple):
    """A statement for PostgreSQL, with $1, $2 and so on for its values."""

    sql: str
    values: tuple[bytes | str | float | None, ...]


Statement = str | Bound
Row = Sequence[Any]


def send(connection: Connection, statements: Sequence[Statement], *, fetch: bool = False) -> Row:
    """Run the statements, up to the first that fails. Errors are SQLAlchemy's, as usual.

    With `fetch`, return the row of the last one, whose columns must all be text.
    """
    if not statements:
        return ()
    if not connection.in_transaction():
        connection.begin()  # whose hooks may send statements
    if has_pipeline(connection):
        row = _through_libpq(connection, statements, fetch)
    elif connection.dialect.driver == "psycopg2":
        row = _as_one_text(connection, statements, fetch)
    elif connection.dialect.driver == "asyncpg":
        row = _through_asyncpg(connection, statements, fetch)
    else:
        for statement in statements[:-1]:
            _alone(connection, statement, False)
        return _alone(connection, statements[-1], fetch)
    if tracker := vars(connection).get(TRACKER):  # these ways pass SQLAlchemy's events by
        for statement in statements:
            tracker.note(statement if isinstance(statement, str) else statement.sql)
    return row


def has_pipeline(connection: Connection) -> bool:
    """Whether a batch can end with COMMIT, and the driver will know that it has."""
    return connection.dialect.driver == "psycopg" and _libpq_has_pipeline()


@functools.cache
def _libpq_has_pipeline() -> bool:
    import psycopg

    return bool(psycopg.Pipeline.is_supported())


@contextlib.contextmanager
def sqlalchemys_errors(connection: Connection) -> Iterator[None]:
    """Raise the errors of direct calls to the driver as SQLAlchemy would."""
    pooled, dialect = connection.connection, connection.dialect
    failure = dialect.loaded_dbapi.Error
    try:
        yield
    except failure as error:
        if lost := dialect.is_disconnect(error, pooled, None):
            connection.invalidate(error)
        raise exc.DBAPIError.instance(
            None, None, error, failure, connection_invalidated=lost, dialect=dialect
        ) from error
    except (Exception, GeneratorExit):
        raise
    except BaseException as error:  # cancelled, perhaps with replies unread
        connection.invalidate(error)
        raise


def _alone(connection: Connection, statement: Statement, fetch: bool) -> Row:
    if isinstance(statement, str):
        result = connection.exec_driver_sql(statement, execution_options=_AS_IT_IS)
    elif connection.dialect.paramstyle == "numeric_dollar":
        result = connection.exec_driver_sql(*statement)
    else:
        result = connection.exec_driver_sql(*_with_percent_signs(statement))
    with result:
        return result.one() if fetch else ()


def _with_percent_signs(statement: Bound) -> tuple[str, tuple[Any, ...]]:
    sql, order = _percent_form(statement.sql)
    return sql, tuple(statement.values[index] for index in order)


@functools.lru_cache(maxsize=256)
def _percent_form(sql: str) -> tuple[str, list[int]]:
    order = [int(number) - 1 for number in _PLACEHOLDER.findall(sql) if number]
    return _PLACEHOLDER.sub(lambda m: "%s" if m[1] else m[0], sql.replace("%", "%%")), order


def _as_one_text(connection: Connection, statements: Sequence[Statement], fetch: bool) -> Row:
    with sqlalchemys_errors(connection):
        cursor: Any = connection.connection.cursor()
        with cursor:
            texts = [
                cursor.mogrify(*((each,) if isinstance(each, str) else _with_percent_signs(each)))
                for each in statements
            ]
            cursor.execute(b"; ".join(texts))
            return cursor.fetchone() if fetch else ()


def _through_asyncpg(connection: Connection, statements: Sequence[Statement], fetch: bool) -> Row:
    driver: Any = connection.connection.driver_connection
    joined: list[str] = []

    def send_joined() -> None:
        if joined:
            with sqlalchemys_errors(connection), asyncpgs_errors(connection.dialect):
                await_only(driver.execute("; ".join(joined)))
            joined.clear()

    for at, statement in enumerate(statements, 1):
        is_fetched = fetch and at == len(statements)
        # SQLAlchemy begins the transaction at the first statement that it sends itself.
        if isinstance(statement, str) and not is_fetched and driver.is_in_transaction():
            joined.append(statement)
            continue
        send_joined()
        if row := _alone(connection, statement, is_fetched):
            return row
    send_joined()
    return ()


@contextlib.contextmanager
def asyncpgs_errors(dialect: Any) -> Iterator[None]:
    """Raise asyncpg's errors as those of the DBAPI that SQLAlchemy makes of it."""
    import asyncpg  # type: ignore[import-untyped]

    try:
        yield
    except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
        is_constraint = isinstance(error, asyncpg.IntegrityConstraintViolationError)
        dbapi = dialect.loaded_dbapi
        translated = (dbapi.IntegrityError if is_constraint else dbapi.Error)(str(error))
        translated.pgcode = translated.sqlstate = getattr(error, "sqlstate", None)
        raise translated from error


def _through_libpq(connection: Connection, statements: Sequence[Statement], fetch: bool) -> Row:
    driver: Any = connection.connection.driver_connection
    if driver.pgconn.transaction_status == _IDLE and not driver.autocommit:
        statements = [_begin_for(driver), *statements]
    exchange = _exchange(driver.pgconn, statements, fetch, driver.info.encoding)
    with sqlalchemys_errors(connection):
        if connection.dialect.is_async:
            return await_only(_wait_on_loop(driver, exchange))
        with driver.lock:
            return driver.wait(exchange)  # type: ignore[no-any-return]


async def _wait_on_loop(driver: Any, exchange: Generator[Any, Any, Row]) -> Row:
    async with driver.lock:
        return await driver.wait(exchange)  # type: ignore[no-any-return]


def _begin_for(driver: Any) -> str:
    words = ["BEGIN"]
    if driver.isolation_level is not None:
        words.append(f"ISOLATION LEVEL {driver.isolation_level.name.replace('_', ' ')}")
    if driver.read_only is not None:
        words.append("READ ONLY" if driver.read_only else "READ WRITE")
    if driver.deferrable is not None:
        words.append("DEFERRABLE" if driver.deferrable else "NOT DEFERRABLE")
    return " ".join(words)


_libpq_io = functools.cache(internals.psycopg_io)


def _exchange(
    libpq: Any, statements: Sequence[Statement], fetch: bool, encoding: str
) -> Generator[Any, Any, Row]:
    """Write the statements and read their results, as a generator for psycopg's `wait`."""
    flush, read, error_from = _libpq_io()
    if all(isinstance(each, str) for each in statements):
        libpq.send_query("; ".join(statements).encode(encoding))  # type: ignore[arg-type]
        yield from flush(libpq)
        results = yield from read(libpq)
    else:
        queries = [_encoded(each, encoding) for each in statements]
        libpq.enter_pipeline_mode()
        for sql, values, formats in queries:
            libpq.send_query_params(sql, values, None, formats)
        libpq.pipeline_sync()
        yield from flush(libpq)
        results = []
        for _ in statements:
            results += yield from read(libpq)
            if libpq.status:  # the connection is lost, and no more results will come
                break
        else:
            yield from read(libpq)  # the mark of the pipeline's end
            libpq.exit_pipeline_mode()
    for result in results:
        if result.status == _FATAL_ERROR:
            raise error_from(result, encoding)
    if not fetch:
        return ()
    cells = (results[-1].get_value(0, column) for column in range(results[-1].nfields))
    return [None if cell is None else cell.decode(encoding) for cell in cells]


def _encoded(statement: Statement, encoding: str) -> tuple[bytes, Any, Any]:
    """Return the SQL, the values and their formats. Bytes go as they are, all else as text."""
    if isinstance(statement, str):
        return statement.encode(encoding), None, None
    formats = [int(isinstance(value, bytes)) for value in statement.values]
    values = [
        value if value is None or isinstance(value, bytes) else str(value).encode(encoding)
        for value in statement.values
    ]
    return statement.sql.encode(encoding), values, formats
