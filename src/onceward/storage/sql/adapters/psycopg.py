"""Connections of psycopg 2, and of psycopg 3, sync and async."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from sqlalchemy import URL, Engine

from onceward.errors import TransactionMisuse
from onceward.storage.sql.adapters import bridge
from onceward.storage.sql.adapters.bridge import BufferedCursor, PlainTransaction

_IDLE = 0  # libpq's


class PsycopgTransaction(PlainTransaction):
    def __init__(self, driver: Any) -> None:
        self.driver = driver
        self._is_version_3 = hasattr(driver, "pgconn")
        self._library: Any = sys.modules["psycopg" if self._is_version_3 else "psycopg2"]
        self.is_async = self._is_version_3 and isinstance(driver, self._library.AsyncConnection)
        if driver.closed:
            raise self._library.OperationalError("the connection is closed")
        if self._is_version_3 and driver.pgconn.pipeline_status:
            raise TransactionMisuse("db is in pipeline mode: call this outside `db.pipeline()`")
        info = driver.info
        self._login = info.host, info.port, info.dbname, info.user, info.password, info.options

    @functools.cached_property
    def engine(self) -> Engine:
        return bridge.engine_for((type(self.driver), *self._login), self._make_engine)

    def _make_engine(self) -> Engine:
        host, port, name, user, password, _ = self._login
        if self._is_version_3:
            settings = self.driver.info.get_parameters()
            kind = self._library.AsyncConnection if self.is_async else self._library.Connection
            # Its statements are few, and a prepared one is unsafe behind PgBouncer.
            connect = functools.partial(kind.connect, prepare_threshold=None)
        else:
            settings, connect = self.driver.info.dsn_parameters, self._library.connect
        settings |= {"password": password} if password else {}
        scheme = f"postgresql+{self._library.__name__}{'_async' * self.is_async}"
        url = URL.create(scheme, user, password or None, host, port, name)
        return bridge.spare_engine(url, lambda: connect(**settings))

    def cursor(self) -> Any:
        if self.is_async:
            return BufferedCursor(self._run_on_loop)
        if self._is_version_3:
            return self._library.Cursor(self.driver, row_factory=self._library.rows.tuple_row)
        from psycopg2 import extensions, extras  # type: ignore[import-untyped]

        cursor = self.driver.cursor(cursor_factory=extensions.cursor)
        extras.register_uuid(conn_or_curs=cursor)  # as SQLAlchemy does for its connections
        return cursor

    async def _run_on_loop(self, sql: str, values: Any) -> tuple[Any, Sequence[Any], int]:
        rows = self._library.rows.tuple_row
        async with self._library.AsyncCursor(self.driver, row_factory=rows) as cursor:
            await cursor.execute(sql, values)
            found = await cursor.fetchall() if cursor.description else []
            return cursor.description, found, cursor.rowcount

    def is_open(self) -> bool:
        return bool(self.driver.info.transaction_status != _IDLE)

    def is_autocommit(self) -> bool:
        return bool(self.driver.autocommit) and not self.is_open()

    def handles(self) -> Sequence[object]:
        # psycopg 2's class takes no attributes. There, the server alone refuses a commit.
        return [self.driver] if hasattr(self.driver, "__dict__") else []


adapt = PsycopgTransaction
