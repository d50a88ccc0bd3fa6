"""Messaging's short pieces of work on a SQL store."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import (
    ARRAY,
    Column,
    ColumnElement,
    Connection,
    CursorResult,
    String,
    any_,
    bindparam,
    cast,
    false,
)

from onceward.errors import ConfigurationError
from onceward.flow import Flow
from onceward.storage import dialects, engines, schema
from onceward.storage.base import TIMEOUT, Store
from onceward.storage.sql import SqlStore, Use
from onceward.storage.urls import StoreLike, open_store

T = TypeVar("T")

SWEPT_AT_ONCE = 500
_SETTINGS = {
    # A host that vanishes must not keep a topic locked.
    "idle_in_transaction_session_timeout": "10s",
    # These tables grow a thousandfold between two ANALYZEs, and a plan made for a small one scans.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}
_OUR_SETTINGS = "SELECT " + ", ".join(
    f"set_config('{k}', '{v}', true)" for k, v in _SETTINGS.items()
)


class Database:
    def __init__(self, store: Store, *, is_async: bool | None = False) -> None:
        """A URL gets a driver that is async or not, as asked. With None, any will do."""
        if not isinstance(store, SqlStore):
            raise ConfigurationError(
                f"the outbox, the inbox and dead letters are tables, and {store.label} has none: "
                "give the store as a SQLite, PostgreSQL or MySQL database"
            )
        if is_async is not None and store.is_async != is_async:
            if store.is_users_engine or store.in_memory:
                raise ConfigurationError(
                    f"{'async' if is_async else 'blocking'} code cannot use this engine: give "
                    f"the store as {'an AsyncEngine' if is_async else 'an Engine'} or as a URL"
                )
            store = open_store(engines.with_usual_driver(store.url, is_async=is_async))
            assert isinstance(store, SqlStore)
        self.store = store
        # In memory, the other uses get a database of their own, which has no outbox.
        self._use = Use.TRANSACTIONS if store.in_memory else Use.COMMANDS

    @classmethod
    def for_a_thread(cls, given: "StoreLike | None") -> "Database":
        store = open_store(given)
        if isinstance(store, SqlStore) and store.in_memory:
            raise ConfigurationError(
                "the outbox is read by a thread of its own, which cannot share an in-memory "
                "database's one connection: use a SQLite file"
            )
        is_loops = isinstance(store, SqlStore) and store.needs_loop
        return cls(open_store(store.url) if is_loops else store)  # type: ignore[attr-defined]

    def call(self, work: Callable[..., T], *args: Any, timeout: float = TIMEOUT) -> Flow[T]:
        """Each statement commits by itself. The work must be safe to repeat."""
        return self.store.call(
            lambda connection: work(connection, *args),
            self._use,
            timeout=timeout,
            revision=schema.MESSAGES,
        )

    def write(self, work: Callable[..., T], *args: Any) -> Flow[T]:
        def in_turn(connection: Connection) -> T:
            dialects.take_turn(connection)
            return work(connection, *args)

        return self.call(in_turn)

    def transact(self, work: Callable[..., T], *args: Any) -> Flow[T]:
        def whole(connection: Connection) -> T:
            with transaction(connection):
                return work(connection, *args)

        return self.call(whole)


@contextlib.contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    dialects.take_turn(connection)
    family = dialects.family(connection.dialect)
    if family == "mysql":  # whose gap locks would wait for senders' open transactions
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    with dialects.short_transaction(connection):
        if family == "postgresql":
            connection.exec_driver_sql(_OUR_SETTINGS)
        yield


class Among:
    """A statement on the rows whose `column` is one of some numbers or digests."""

    def __init__(self, column: Column[Any], make: Callable[[ColumnElement[bool]], Any]) -> None:
        self._listed = make(column.in_(bindparam("p_among", expanding=True)))
        self._array = make(column == any_(array_of(column)))
        self._none = make(false())  # see blob_in

    def __call__(self, db: Connection, keys: Sequence[Any], **given: Any) -> CursorResult[Any]:
        if db.dialect.name == "postgresql":
            return db.execute(self._array, given | as_array(keys))
        return db.execute(self._listed if keys else self._none, given | {"p_among": keys})


def array_of(column: Column[Any]) -> ColumnElement[Any]:
    """For PostgreSQL. As a literal, it is quick to send, and gets a plan for today's table."""
    return cast(bindparam("p_among", type_=String, literal_execute=True), ARRAY(column.type))


def as_array(keys: Sequence[bytes] | Sequence[int]) -> dict[str, str]:
    items = (rf"\\x{key.hex()}" if isinstance(key, bytes) else f"{key:d}" for key in keys)
    return {"p_among": f"{{{','.join(items)}}}"}


def by_key(statement: Any) -> Any:
    """MySQL would rather scan a small table, and then wait for rows that others have locked."""
    where = [] if statement.is_dml else statement.columns_clause_froms
    for name in ("mysql", "mariadb"):
        statement = statement.with_hint(*where, text="FORCE INDEX (PRIMARY)", dialect_name=name)
    return statement


def delete_each(connection: Connection, column: Column[Any], keys: Sequence[object]) -> None:
    # MySQL's DELETE takes no index hint.
    if keys and dialects.family(connection.dialect) == "mysql":
        one = column.table.delete().where(column == bindparam("p_key"))
        connection.execute(one, [{"p_key": key} for key in keys])
    elif keys:
        connection.execute(column.table.delete().where(column.in_(keys)))
