"""Keys in a SQL database, each command committed on its own."""

import functools
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from onceward.flow import Flow
from onceward.keys import rows, statements
from onceward.keys.large_results import MAX_INLINE
from onceward.keys.lifecycle import STARTING, Event
from onceward.keys.records import Command, Record, Records, Search
from onceward.storage import dialects
from onceward.storage.sql import SqlStore, Use

_PAGE = 2000
# A filter has no index, so one page may have to read the whole table.
_SEARCH_TIMEOUT = 60.0


class SqlRecords(Records):
    store: SqlStore

    def apply(self, command: Command) -> Flow[Record | None]:
        # In a burst, what has run is saved before more is started.
        ending = command.event not in STARTING
        call = self.store.call(functools.partial(self._apply, command), first=ending)
        is_large = len(command.result) > MAX_INLINE
        refusal = yield from self._upload(command, call) if is_large else call
        return refusal and (yield from self._completed(command, refusal))

    def apply_aside(self, commands: Sequence[Command]) -> Flow[list[Record | None]]:
        def apply_all(connection: Connection) -> list[Record | None]:
            return [self._apply(command, connection) for command in commands]

        return self.store.call(apply_all, Use.RENEWALS)

    def _apply(self, command: Command, connection: Connection) -> Record | None:
        if self.store.family == "sqlite":
            # A repeat only reads, and need not queue for the write lock.
            record = command.event is Event.CLAIM and rows.glance(connection, command.identity.id)
            if record and not record.permits(command):
                return record
            dialects.take_turn(connection)
        refusal = rows.apply(connection, command)
        if command.event is Event.FINISH:
            rows.SWEEPER.nudge(connection, command.keep)
        return refusal

    def _glance(self, id_: bytes) -> Flow[Record | None]:
        return self.store.call(lambda connection: rows.glance(connection, id_))

    def _read_result(self, record: Record) -> Flow[bytes | None]:
        return self.store.call(lambda connection: rows.read_result(connection, record))

    def search(self, search: Search, found: Callable[[Record], None]) -> Flow[None]:
        columns = statements.KEYS.c
        query = statements.listing().where(statements.STATE.in_(list(map(str, search.states))))
        for column, wanted in ((columns.name, search.name), (columns.key, search.key)):
            if wanted is not None:
                query = query.where(column == wanted)

        def page(after: bytes, connection: Connection) -> list[Record]:
            rest = query.where(columns.id > after).order_by(columns.id).limit(_PAGE)
            return [rows.record_of(row) for row in connection.execute(rest)]

        yield from self.store.call(lambda _: None)  # so that a hung store fails in the usual time
        after = b""
        while records := (
            yield from self.store.call(functools.partial(page, after), timeout=_SEARCH_TIMEOUT)
        ):
            for record in records:
                if search.matches(record):  # MySQL's = ignores trailing spaces
                    found(record)
            after = records[-1].identity.id
