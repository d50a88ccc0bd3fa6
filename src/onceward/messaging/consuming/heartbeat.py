"""Showing other consumers that work which no row lock covers is still going on."""

from collections.abc import Sequence

from sqlalchemy import Connection

from onceward.messaging import dead_letters
from onceward.messaging.consuming import inbox_rows
from onceward.messaging.database import Database
from onceward.runtime.flow import Flow
from onceward.runtime.leases import LeaseBackend
from onceward.storage.sql.store import PoolKind

# The marks of a handler that has no transaction, and the dead letters that are being retried.
Held = tuple[list[bytes], list[bytes]]


class Heartbeat(LeaseBackend[Held]):
    def __init__(self, database: Database, lease: float) -> None:
        self.store, self._database, self._lease = database.store, database, lease
        self.marks: list[bytes] = []

    def renewal(self, held: set[bytes]) -> Held:
        return self.marks, list(held)

    def send(self, commands: Sequence[Held]) -> Flow[list[None]]:
        for marks, retried in commands:
            if marks or retried:
                yield from self._database.write(self._renew, marks, retried, kind=PoolKind.RENEWALS)
        return [None] * len(commands)

    def report(self, command: Held, reply: None) -> None:
        pass

    def _renew(self, db: Connection, marks: list[bytes], retried: list[bytes]) -> None:
        inbox_rows.MARK(db, marks)
        dead_letters.keep(db, retried, self._lease)
