"""One savepoint that moves along a batch, to stand before each message in turn."""

from typing import Any

from sqlalchemy import Connection
from sqlalchemy.util import await_only

from onceward.errors import TransactionMisuse

_MISUSE = "the handler ended its transaction or left a savepoint open: raise to undo its writes"
_COMMAND_OK, _IN_TRANSACTION = 1, 2  # libpq's


class Savepoint:
    """A session that joins the connection rolls back only this far, as after a failed flush."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._nested = connection.begin_nested()
        self._name = name = self._nested._savepoint
        self._moves = [f"RELEASE SAVEPOINT {name}", f"SAVEPOINT {name}"]
        self._both = "; ".join(self._moves).encode()
        self._driver: Any = connection.connection.driver_connection

    def move(self) -> None:
        """Keep what was written. Not through SQLAlchemy, whose way costs more than a handler."""
        connection, driver = self._connection, self._driver
        if connection.get_nested_transaction() is not self._nested:
            raise TransactionMisuse(_MISUSE)
        is_psycopg = hasattr(driver, "pgconn") and not connection.invalidated
        if is_psycopg and driver.pgconn.transaction_status == _IN_TRANSACTION:
            ask = _ask_on_loop if connection.dialect.is_async else _ask
            if ask(driver, self._both):
                return
        for statement in self._moves:  # which also raises the usual error for a failure above
            connection.exec_driver_sql(statement)

    def undo(self) -> None:
        """Raises if the savepoint is gone. Afterwards, it is of no more use."""
        while nested := self._connection.get_nested_transaction():
            nested.rollback()
        # Once more, for what was written after a rollback, and to see that it is still there.
        self._connection.exec_driver_sql(f"ROLLBACK TO SAVEPOINT {self._name}")


def _ask(driver: Any, statements: bytes) -> bool:
    with driver.lock:
        return bool(driver.pgconn.exec_(statements).status == _COMMAND_OK)


def _ask_on_loop(driver: Any, statements: bytes) -> bool:
    from psycopg.generators import execute

    async def ask() -> bool:
        async with driver.lock:
            driver.pgconn.send_query(statements)
            results = await driver.wait(execute(driver.pgconn))
        return all(result.status == _COMMAND_OK for result in results)

    try:
        return await_only(ask())
    except driver.OperationalError:
        return False
