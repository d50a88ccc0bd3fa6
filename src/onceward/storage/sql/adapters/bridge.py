"""Running our SQL on a connection that another library owns."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, exc
from sqlalchemy.util import await_only

from onceward.errors import TransactionMisuse
from onceward.runtime.scoped import PerProcess
from onceward.storage.sql import batches
from onceward.storage.sql.hooks import TransactionHooks
from onceward.storage.sql.transactions import CallerTransaction

_engines: PerProcess[dict[object, Engine]] = PerProcess(dict)


class _Borrowed:
    """The driver's connection as SQLAlchemy sees it. Only the owner may end its transaction."""

    def __init__(self, transaction: "BridgedTransaction", driver: Any) -> None:
        self.transaction = transaction
        self.driver_connection = self._connection = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self.driver_connection, name)

    def cursor(self, *_: object) -> Any:
        return self.transaction.cursor()

    @property
    def autocommit(self) -> bool:
        return self.transaction.is_autocommit()

    def commit(self, *_: object) -> None:
        pass

    rollback = close = terminate = invalidate = commit


class _Pooled(_Borrowed):
    """The same, in the shape of a connection from SQLAlchemy's pool."""

    is_borrowed, is_valid, is_detached = True, True, False

    def __init__(self, transaction: "BridgedTransaction", driver: Any) -> None:
        super().__init__(transaction, driver)
        self.dbapi_connection = _Borrowed(transaction, driver)
        self.info: dict[str, Any] = {}


class BridgedTransaction(CallerTransaction):
    """The engine makes spare connections, for our tables and the sweep. It never pools `driver`."""

    driver: Any
    _connection: Connection | None = None

    @abstractmethod
    def cursor(self) -> Any:
        """Return a blocking DBAPI cursor whose rows are tuples, whatever the owner has set."""

    @abstractmethod
    def is_autocommit(self) -> bool:
        """Whether a statement would now commit by itself."""

    def connection(self) -> Connection:
        # SQLAlchemy gives one up at a cancellation, though the driver's is still in use.
        if not self._connection or self._connection.invalidated:
            self._connection = Connection(self.engine, _Pooled(self, self.driver))  # type: ignore[arg-type]
            dialect = self.engine.dialect
            if getattr(dialect, "default_isolation_level", None) is None:
                dialect.initialize(self._connection)
        return self._connection

    def native(self, error: exc.DBAPIError) -> BaseException:
        return error.orig or error


def engine_for(key: object, make: Callable[[], Engine]) -> Engine:
    known = _engines.get()
    return known.get(key) or known.setdefault(key, make())


def spare_engine(url: URL, connect: Callable[[], Any], **options: Any) -> Engine:
    """Make an engine that connects through a function. Its URL only names the database."""
    options = {"poolclass": NullPool, "hide_parameters": True} | options
    if url.get_backend_name() == "postgresql" and url.get_driver_name() != "asyncpg":
        options["use_native_hstore"] = False
    if not url.get_dialect().is_async:
        return create_engine(url, creator=connect, **options)
    from sqlalchemy.ext.asyncio import create_async_engine

    return create_async_engine(url, async_creator=connect, **options).sync_engine


class PlainTransaction(BridgedTransaction):
    """The transaction of a PostgreSQL driver's own connection."""

    may_commit_unseen = True

    def hooks(self) -> TransactionHooks:
        raise TransactionMisuse(
            "onceward cannot see when a plain driver's connection commits, so on_commit and a "
            "Lock do not work inside this transaction: take the lock around the transaction, "
            "and do after it what must follow the commit"
        )

    def hooks_in_use(self) -> None:
        return None

    def invalidate(self) -> None:
        """The rollback that failed has aborted it, so PostgreSQL will commit nothing."""

    def has_written(self) -> bool:
        """Whether a transaction is open, and has written."""
        if not self.is_open():
            return False
        asking = ["SELECT txid_current_if_assigned()::text"]
        return batches.send(self.connection(), asking, fetch=True)[0] is not None

    @abstractmethod
    def is_open(self) -> bool: ...


class BufferedCursor:
    """A blocking DBAPI cursor over an async driver. It works only in SQLAlchemy's greenlet."""

    arraysize = 1

    def __init__(
        self, run: Callable[[str, Any], Awaitable[tuple[Any, Sequence[Any], int]]]
    ) -> None:
        """`run` gives a statement's description, rows and row count."""
        self._run = run
        self.description: Any = None
        self.rowcount = -1
        self._rows: list[Any] = []

    def execute(self, sql: str, values: Any = None) -> None:
        self.description, rows, self.rowcount = await_only(self._run(sql, values))
        self._rows = list(reversed(rows))

    def fetchone(self) -> Any:
        return self._rows.pop() if self._rows else None

    def fetchmany(self, size: int = 1) -> list[Any]:
        return [self._rows.pop() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def close(self) -> None:
        self._rows = []
