"""One of Django's databases as a store, so that our SQL runs in Django's own transaction."""

import threading
from typing import Any

from django.db import connections
from sqlalchemy import URL, Connection, NullPool, create_engine

from onceward.errors import ConfigurationError
from onceward.runtime.scoped import PerProcess
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.base import Store
from onceward.storage.sql import engines

_DRIVERS = {
    "sqlite3": "sqlite+pysqlite",
    "pysqlite3": "sqlite+pysqlite",
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "pymysql": "mysql+pymysql",
}

_databases: PerProcess[dict[tuple[object, ...], "Database"]] = PerProcess(dict)


class _Borrowed:
    """Django's driver connection, which only Django may commit, roll back or close."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def commit(self) -> None:
        pass

    rollback = close = commit


class Database(Store):
    kind = "django"

    def __init__(self, wrapper: Any) -> None:
        self._alias, given = wrapper.alias, wrapper.settings_dict
        super().__init__(f"DATABASES[{self._alias!r}]", given.get("PASSWORD"), needs_loop=False)
        driver = getattr(wrapper, "Database", None)
        scheme = _DRIVERS.get(getattr(driver, "__name__", "").partition(".")[0])
        if not scheme:
            raise ConfigurationError(
                f"ATOMIC cannot use {self.label}, whose ENGINE is {given['ENGINE']}: it works on "
                "SQLite, on PostgreSQL, and on MySQL or MariaDB with mysqlclient or PyMySQL"
            )
        self.is_sqlite = scheme.startswith("sqlite")
        has_file = self.is_sqlite and not wrapper.is_in_memory_db()
        url = URL.create(scheme, database=str(given["NAME"]) if has_file else None)
        self.file = engines.sqlite_file(url)
        # SQLite's own wait for its one writer is no queue: some would starve.
        self.writers = FairSemaphore(1)
        options = {"use_native_hstore": False} if scheme.startswith("postgresql") else {}
        self.engine = create_engine(
            url, creator=self._spare, poolclass=NullPool, hide_parameters=True, **options
        )
        self._is_known = False
        self.preparing = threading.Lock()

    def borrow(self, wrapper: Any) -> Connection:
        wrapper.ensure_connection()
        driver: Any = _Borrowed(wrapper.connection)
        # Not the engine's own pool, whose hooks would set Django's connection up anew.
        pool = NullPool(lambda: driver, dialect=self.engine.dialect)
        connection = Connection(self.engine, pool.connect())
        if not self._is_known:
            with self.preparing:
                self.engine.dialect.initialize(connection)
                self._is_known = True
        return connection

    def _spare(self) -> Any:
        """A short-lived connection, for making our tables and for the sweep."""
        wrapper: Any = connections.create_connection(self._alias).copy()
        for option in ("pool", "isolation_level"):
            wrapper.settings_dict["OPTIONS"].pop(option, None)
        wrapper.ensure_connection()
        wrapper.set_autocommit(False)
        return wrapper.connection


def database_of(wrapper: Any) -> Database:
    # Not by alias alone: the test runner points an alias at another database.
    where = (wrapper.alias, *(wrapper.settings_dict.get(part) for part in ("NAME", "HOST", "PORT")))
    known = _databases.get()
    return known.get(where) or known.setdefault(where, Database(wrapper))
