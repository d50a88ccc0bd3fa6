"""asyncpg's connections, and those of its pool.

SQLAlchemy's own adapter would change how the connection decodes JSON, so this one goes without it.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import asyncpg  # type: ignore[import-untyped]
from sqlalchemy import URL, Engine, exc

from onceward.storage.sql import batches, internals
from onceward.storage.sql.adapters import bridge
from onceward.storage.sql.adapters.bridge import BufferedCursor, PlainTransaction

_HAS_ROWS = re.compile(r"\s*(?:select|show|with)\b|.*\bRETURNING\b", re.IGNORECASE | re.DOTALL)
_JSON_VALUE = re.compile(r"(\$\d+)(::JSONB?)\b(?!\[)")
_JSON_TYPES = {114: "json", 3802: "jsonb"}
_MAX_REMEMBERED = 500


class AsyncpgTransaction(PlainTransaction):
    is_async = True

    def __init__(self, given: Any) -> None:
        self.driver = internals.asyncpg_connection(given)
        if self.driver is None or self.driver.is_closed():
            raise asyncpg.InterfaceError("the connection is closed, or back in its pool")

    @functools.cached_property
    def engine(self) -> Engine:
        settings = internals.asyncpg_settings(self.driver)
        login = [settings[name] for name in ("user", "password", "host", "port", "database")]

        def make() -> Engine:
            password = login[1] if isinstance(login[1], str) else None
            url = URL.create("postgresql+asyncpg", login[0], password, *login[2:])
            return bridge.spare_engine(url, lambda: asyncpg.connect(**settings))

        return bridge.engine_for(("asyncpg", *login, str(settings["server_settings"])), make)

    def cursor(self) -> BufferedCursor:
        return BufferedCursor(self._run)

    def is_open(self) -> bool:
        return bool(self.driver.is_in_transaction())

    def is_autocommit(self) -> bool:
        return not self.is_open()

    def native(self, error: exc.DBAPIError) -> BaseException:
        return (error.orig and error.orig.__cause__) or error

    async def _run(self, sql: str, values: Any) -> tuple[Any, Sequence[Any], int]:
        # SQLAlchemy has encoded the JSON, and a codec on this connection would do so again.
        sql, values = _JSON_VALUE.sub(r"\1::TEXT\2", sql), values or ()
        with batches.asyncpgs_errors(self.engine.dialect):
            if not _HAS_ROWS.match(sql):
                count = (await self.driver.execute(sql, *values)).rpartition(" ")[2]
                return None, (), int(count) if count.isdigit() else -1
            columns = await self._columns_of(sql)
            rows = [list(row.values()) for row in await self.driver.fetch(sql, *values)]
            for oid, name in _JSON_TYPES.items():
                places = [at for at, column in enumerate(columns) if column[1] == oid]
                if rows and places and await self._leaves_as_text(name):
                    for row, at in ((row, at) for row in rows for at in places):
                        row[at] = row[at] and json.loads(row[at])
            return columns, list(map(tuple, rows)), len(rows)

    async def _columns_of(self, sql: str) -> list[tuple[Any, ...]]:
        """Return the DBAPI description, which `fetch` does not give."""
        known: dict[str, list[tuple[Any, ...]]] = vars(self.engine).setdefault("_columns", {})
        if not (columns := known.get(sql)):
            attributes = (await self.driver.prepare(sql, name="")).get_attributes()
            columns = [(each.name, each.type.oid, *[None] * 5) for each in attributes]
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            known[sql] = columns
        return columns

    async def _leaves_as_text(self, json_type: str) -> bool:
        return isinstance(await self.driver.fetchval(f"SELECT '{{}}'::{json_type}"), str)


adapt = AsyncpgTransaction
