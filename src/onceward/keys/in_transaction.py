"""A key's record inside an open transaction: what the decorator and the middleware share."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, event, exc

from onceward.errors import TransactionLost
from onceward.keys import rows
from onceward.keys.records import Command, Record
from onceward.storage.sql import dialects, faults

# PostgreSQL's default budget of locks for one transaction. A bulk job that took one for each
# of its keys would fill the server's lock table.
_MAX_ADVISORY_LOCKS = 64


def take(connection: Connection, command: Command) -> Record | None:
    """Claim the key without waiting for another transaction that has it."""
    match dialects.family(connection.dialect):
        case "postgresql":
            return _apply(connection, command, advisory=_may_lock(connection, command))
        case "mysql":
            try:
                with dialects.mysql_without_lock_waits(connection):
                    # Only a locking read sees past the transaction's snapshot.
                    return _apply(connection, command, locking=True)
            except exc.DBAPIError as error:
                if faults.fault_of(error) is not faults.Fault.LOCKED:
                    raise
                return rows.absent(command)
        case _:
            return _apply(connection, command)


def _apply(
    connection: Connection, command: Command, *, advisory: bool = False, locking: bool = False
) -> Record | None:
    refusal = rows.apply(connection, command, advisory=advisory, locking=locking)
    return refusal and rows.completed(connection, refusal, locking=locking)


def _may_lock(connection: Connection, command: Command) -> bool:
    # Not in connection.info, where the pool would keep a forgotten session alive.
    transaction, keys = vars(connection).get("onceward_locks", (None, set()))
    if transaction is not connection.get_transaction():
        keys = set()
        vars(connection)["onceward_locks"] = connection.get_transaction(), keys
    if len(keys) < _MAX_ADVISORY_LOCKS:
        keys.add(command.identity.id)
    return command.identity.id in keys


def end(connection: Connection, command: Command) -> None:
    """Seal or release the claim, which proves that it is still in this transaction."""
    if rows.apply(connection, command):
        raise lost(command)
    if command.result:
        rows.SWEEPER.nudge(connection, command.keep)


def lost(command: Command) -> TransactionLost:
    return TransactionLost(
        f"the transaction that claimed the key {command.identity.key!r} ended while "
        f"{command.identity.name} was running, as after a deadlock: roll back and try again"
    )


def reclaimer(connection: Connection, command: Command) -> Callable[..., None]:
    """Mend a SQLite transaction that was rolled back behind our back.

    All sessions of an in-memory database share one connection, and closing any rolls it back.
    The next savepoint would then be a transaction of its own, and commit without the key.
    """
    driver: Any = connection.connection.driver_connection
    written = driver.total_changes

    def reclaim(*_: object) -> None:
        nonlocal written
        if not dialects.sqlite_began(connection):
            dialects.acquire_sqlite_write_lock(connection)
            if driver.total_changes == written:  # only the claim was lost
                take(connection, command)
                written = driver.total_changes

    event.listen(connection, "savepoint", reclaim)
    return reclaim
