"""Applying a command to the table of keys, on any connection and in any transaction."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Dialect, exc
from sqlalchemy.sql.dml import UpdateBase
from sqlalchemy.util import await_only, greenlet_spawn

from onceward.keys import statements
from onceward.keys.identity import Identity
from onceward.keys.large_results import Transfers
from onceward.keys.lifecycle import Event, State
from onceward.keys.records import Command, Record
from onceward.keys.stored import not_stored
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.storage.sql import columns, dialects, faults, prepared, schema
from onceward.storage.sql.sweep import Sweeper

SWEEPER = Sweeper(statements.KEYS)
# By dialect object, which an engine shares with its copies and with no other engine.
_downloads: weakref.WeakKeyDictionary[Dialect, Transfers] = weakref.WeakKeyDictionary()


def apply(connection: Connection, command: Command, *, locking: bool = False) -> Record | None:
    """Return None if the command was applied, else the record in its way, as `glance` gives it.

    A claim that gets an absent record lost to one that cannot be seen yet. Every write carries
    its own condition, so nothing depends on the reads between them.
    """
    event, family = command.event, dialects.family(connection.dialect)
    values = parameters(connection, command)

    def write(statement: UpdateBase) -> bool:
        try:
            return prepared.write(connection, statement, values) > 0
        except exc.IntegrityError as error:
            if faults.fault_of(error) is not faults.Fault.DUPLICATE:
                raise
            return False

    def insert() -> bool:
        return write(statements.inserting(event, family))

    def change() -> bool:
        return write(statements.changing(event))

    if insert() if event is Event.CLAIM else change():
        return None
    row = glance(connection, command.identity.id, locking=locking)
    record = row or absent(command)
    if not record.permits(command):
        return record
    if row and change():
        return None
    # There was no row, or the sweep has just taken an expired one.
    if absent(command).permits(command) and (insert() or (not row and change())):
        return None
    return glance(connection, command.identity.id, locking=locking) or absent(command)


def insert_without_waiting(connection: Connection, command: Command) -> bool:
    """On MariaDB, write a claim if there is no row, or fail at once if another has its lock."""
    if not getattr(connection.dialect, "is_mariadb", False) or schema.schema_of(connection):
        return False
    inserting, values = (
        statements.inserting(command.event, "mysql"),
        parameters(connection, command),
    )
    try:
        prepared.write(
            connection, inserting, values, "SET STATEMENT innodb_lock_wait_timeout = 0 FOR "
        )
    except exc.IntegrityError:
        return False
    return True


def absent(command: Command) -> Record:
    return Record(command.identity, State.ABSENT)


def read(connection: Connection, id_: bytes) -> Record | None:
    """Read the record with its result."""
    record = glance(connection, id_)
    return record and completed(connection, record)


def glance(connection: Connection, id_: bytes, *, locking: bool = False) -> Record | None:
    """Read the record, leaving out a large result."""
    row: Any = connection.execute(statements.reading(locking=locking), {"p_id": id_}).first()
    if not row:
        return None
    record = record_of(row[:-2])
    record.result = row[-2] or b""
    if row[-1]:
        record.mark_large()
    return record


def completed(connection: Connection, record: Record, *, locking: bool = False) -> Record:
    """Add a large result to the record. If that has changed meanwhile, return an absent one.

    The read is made on this connection, since only it may be able to see the record yet.
    """
    if not record.large:
        return record
    read_here = functools.partial(read_result, connection, locking=locking)

    def reading(record: Record) -> Flow[bytes | None]:
        result: bytes | None = yield Step(
            read_here, functools.partial(greenlet_spawn, read_here), (record,)
        )
        return result

    dialect = connection.dialect
    fetching = record.fetch_result(_downloads.setdefault(dialect, Transfers()), reading)
    is_unchanged = await_only(arun(fetching)) if dialect.is_async else run(fetching)
    return record if is_unchanged else Record(record.identity, State.ABSENT)


def read_result(connection: Connection, record: Record, *, locking: bool = False) -> bytes | None:
    """Read the done record's result, unless the key has passed to another token."""
    which = {"p_id": record.identity.id, "p_token": record.token}
    result: bytes | None = connection.scalar(statements.reading_result(locking=locking), which)
    return result


def record_of(row: Sequence[Any]) -> Record:
    return Record(Identity(*row[:5]), State(row[5]), *row[6:])


def parameters(connection: Connection, command: Command) -> dict[str, Any]:
    who, result = command.identity, command.result
    if not columns.blob_fits(connection, len(result)):
        result = not_stored("it is larger than the database's max_allowed_packet")
    return {
        "p_id": who.id,
        "p_name": who.name,
        "p_key": who.key,
        "p_fingerprint": who.fingerprint,
        "p_credentials": who.credentials,
        "p_token": command.token,
        "p_seen": command.seen,
        "p_lease": command.lease,
        "p_life": None if command.keep == math.inf else command.lease + command.keep,
        "p_error": command.error,
        "p_result": result or None,
    }
