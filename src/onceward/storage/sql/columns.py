"""Column types for times and bytes, and a clock, that work alike on every database."""

import base64
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    DateTime,
    Dialect,
    LargeBinary,
    Text,
    TypeDecorator,
    false,
    func,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from onceward.storage.sql.dialects import family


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
    """Bytes that are sent to MySQL as Base64.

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
    """Return `column IN values`. On MySQL, SQLAlchemy's empty list of blobs matches most rows."""
    return column.in_(values) if values else false()


class clock(FunctionElement[float]):
    """The database's time now, or that many seconds from now (NULL for NULL)."""

    type = Instant()
    inherit_cache = True


@compiles(clock)
def _compile_clock(element: clock, compiler: SQLCompiler, **options: Any) -> str:
    offset = compiler.process(element.clauses, **options)
    match family(compiler.dialect):
        case "postgresql":
            # now() would give the time at which the caller's transaction began.
            now, later = "statement_timestamp()", "(statement_timestamp() + {} * interval '1 s')"
        case "mysql":
            now, later = "UTC_TIMESTAMP(6)", "(UTC_TIMESTAMP(6) + INTERVAL {} * 1e6 MICROSECOND)"
        case _:
            now = "strftime('%Y-%m-%d %H:%M:%f', 'now')"
            later = "strftime('%Y-%m-%d %H:%M:%f', 'now', {} || ' seconds')"
    return later.format(offset) if offset else now
