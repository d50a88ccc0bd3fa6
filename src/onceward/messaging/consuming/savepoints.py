"""One savepoint that moves along a batch, to stand before each message in turn."""

import contextlib
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.util import greenlet_spawn

from onceward.errors import TransactionMisuse
from onceward.runtime.flow import Step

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
        self.move = Step(self._move, self._move_on_loop)
        """Keeps what was written. On psycopg it goes straight to libpq, in one round trip."""

    def undo(self) -> None:
        """Raises if the savepoint is gone. Afterwards, it is of no more use."""
        while nested := self._connection.get_nested_transaction():
            nested.rollback()
        # Once more, for what was written after a rollback, and to see that it is still there.
        self._connection.exec_driver_sql(f"ROLLBACK TO SAVEPOINT {self._name}")

    def _move(self) -> None:
        if wire := self._wire():
            with self._driver.lock:
                if wire.exec_(self._both).status == _COMMAND_OK:
                    return
        self._move_slowly()  # which raises the usual error for a failure above

    async def _move_on_loop(self) -> None:
        if wire := self._wire():
            from psycopg import OperationalError, generators

            with contextlib.suppress(OperationalError):
                async with self._driver.lock:
                    wire.send_query(self._both)
                    results = await self._driver.wait(generators.execute(wire))
                if all(result.status == _COMMAND_OK for result in results):
                    return
        await greenlet_spawn(self._move_slowly)

    def _wire(self) -> Any:
        if self._connection.get_nested_transaction() is not self._nested:
            raise TransactionMisuse(_MISUSE)
        wire = None if self._connection.invalidated else getattr(self._driver, "pgconn", None)
        return wire if wire and wire.transaction_status == _IN_TRANSACTION else None

    def _move_slowly(self) -> None:
        for statement in self._moves:
            self._connection.exec_driver_sql(statement)
