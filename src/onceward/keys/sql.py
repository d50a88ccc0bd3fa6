"""Keys in a SQL database, each command committed on its own."""

import functools
import logging
from collections.abc import Callable, Sequence

from sqlalchemy import Connection, exc

from onceward.keys import row_groups, rows
from onceward.keys.large_results import MAX_INLINE
from onceward.keys.lifecycle import STARTING, Event
from onceward.keys.records import Command, Record, Records, Search
from onceward.runtime import background, hints
from onceward.runtime.flow import Flow, run
from onceward.storage.base import Store
from onceward.storage.sql import columns, dialects, schema, search_indexes
from onceward.storage.sql.group_commit import ALONE, GroupCommit
from onceward.storage.sql.store import PoolKind, SqlStore

logger = logging.getLogger("onceward")

_PAGE = 500
# In a UNION, MariaDB silently empties a literal of 64 KiB.
_MAX_GROUPED_SIZE = 16 << 10
_ASYNC_SQLITE_TIMEOUT = 0.5
# Without its indexes, a search reads the whole table.
_SEARCH_TIMEOUT = 600.0


class SqlRecords(Records):
    store: SqlStore

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._groups: dict[Event, GroupCommit[Command, Record | None]] = {
            event: GroupCommit(self._send_alone, self._send_group, self._may_group, _size)
            for event in (Event.CLAIM, Event.FINISH)
        }
        # For the token of each claim that is in a group under way, what to call when that ends.
        self._after_group: dict[str, list[Callable[[], None]]] = {}

    def apply(self, command: Command) -> Flow[Record | None]:
        if len(command.result) > MAX_INLINE:
            sending = self._upload(command, self._send_alone(command))
        elif groups := self._groups.get(command.event):
            sending = groups.send(command)
        else:
            sending = self._send_alone(command)
        refusal = yield from sending
        return refusal and (yield from self._with_result(command, refusal))

    def _send_alone(self, command: Command) -> Flow[Record | None]:
        return self.store.call(functools.partial(self._apply, command), first=_goes_first(command))

    def _send_group(self, commands: Sequence[Command]) -> Flow[Sequence[row_groups.Reply]]:
        work = functools.partial(self._apply_group, commands)
        callbacks: list[Callable[[], None]] = []
        tokens = [command.token for command in commands if command.event is Event.CLAIM]
        self._after_group.update(dict.fromkeys(tokens, callbacks))
        try:
            return (yield from self.store.call(work, first=_goes_first(commands[0])))
        finally:
            for token in tokens:
                self._after_group.pop(token, None)
            for callback in callbacks:
                callback()

    def after_sending(self, claim: Command, callback: Callable[[], None]) -> None:
        self._after_group.get(claim.token, []).append(callback)

    def _may_group(self, command: Command) -> bool:
        # Whether other text can be stored depends on the connection's character set.
        identity = command.identity
        is_ascii = identity.name.isascii() and identity.key.isascii()
        return is_ascii and _size(command) <= _MAX_GROUPED_SIZE and self.store.can_group

    def _apply_group(
        self, commands: Sequence[Command], connection: Connection
    ) -> Sequence[row_groups.Reply]:
        if self.store.family == "sqlite":  # which has no round trips, and only its commit to share
            return [self._apply(command, connection) for command in commands]
        try:
            if commands[0].event is Event.CLAIM:
                return row_groups.claim_all(connection, commands)
            replies = row_groups.finish_all(connection, commands)
        except exc.DBAPIError:
            if connection.invalidated:
                raise
            return [ALONE] * len(commands)  # so that a row's lock or error stops only its own call
        rows.SWEEPER.sweep_if_due(connection, min(command.keep for command in commands))
        return replies

    def apply_in_background(self, commands: Sequence[Command]) -> Flow[list[Record | None]]:
        def apply_all(connection: Connection) -> list[Record | None]:
            renewals = [command for command in commands if command.event is Event.RENEW]
            renewed = rows.renew_all(connection, renewals)
            return [
                None
                if command.event is Event.RENEW and (command.identity.id, command.token) in renewed
                else self._apply(command, connection)
                for command in commands
            ]

        return self.store.call(apply_all, PoolKind.RENEWALS)

    def apply_blocking(
        self, command: Command, later: Callable[[Command], None]
    ) -> Flow[Record | None]:
        store, is_on_a_loop = self.store, background.is_on_a_loop()
        if not is_on_a_loop and (store.in_memory or not store.is_async):
            return (yield from self.apply(command))
        if store.in_memory:  # a task may have its one connection, and it outlives no crash anyway
            later(command)
            return None
        writing = store.call(functools.partial(self._apply, command), PoolKind.BLOCKING)
        if not (is_on_a_loop and store.is_async and store.file):
            return (yield from writing)
        job = background.in_thread(lambda: run(writing))
        if (yield background.finished(job, _ASYNC_SQLITE_TIMEOUT)):
            return job.result()
        # Another task's transaction may have the only write lock, and cannot end while we block.
        logger.warning(
            "SQLite is locked, so a note of %s is stored only after note() has returned. "
            "Use `await current().anote(...)`, which can wait for other tasks",
            command.identity.name,
        )
        return None

    def refuse_deadlock(self, who: str) -> None:
        self.store.refuse_own_lock(who, "call it before that")

    def _apply(self, command: Command, connection: Connection) -> Record | None:
        if self.store.family == "sqlite":
            # A repeat only reads, and need not queue for the write lock.
            record = command.event is Event.CLAIM and rows.read_inline(
                connection, command.identity.id
            )
            if record and not record.permits(command):
                return record
            dialects.acquire_sqlite_write_lock(connection)
        refusal = rows.apply(connection, command)
        if command.event is Event.FINISH:
            rows.SWEEPER.sweep_if_due(connection, command.keep)
        return refusal

    def _read_inline(self, id_: bytes) -> Flow[Record | None]:
        return self.store.call(lambda connection: rows.read_inline(connection, id_))

    def _read_result(self, record: Record) -> Flow[bytes | None]:
        return self.store.call(lambda connection: rows.read_result(connection, record))

    def search(self, search: Search, found: Callable[[Record], None]) -> Flow[None]:
        # This first call has the usual time-out, so that a hung store is noticed early.
        if (yield from self.store.call(_lacks_indexes)):
            logger.warning(
                "This search reads every key, because the table has no indexes for it. "
                "%s adds them while the table is in use",
                hints.command("migrate"),
            )
        matching = rows.matching(search, self.store.family)
        ids = yield from self.store.call(
            lambda connection: connection.scalars(matching).all(), timeout=_SEARCH_TIMEOUT
        )
        # The records are read in pages, because SQLite's writers wait for each statement.
        for start in range(0, len(ids), _PAGE):
            page = functools.partial(_listed, ids[start : start + _PAGE])
            for record in (yield from self.store.call(page)):
                # It may have changed meanwhile, and MySQL's = ignores trailing spaces.
                if search.matches(record):
                    found(record)


def _goes_first(command: Command) -> bool:
    """In a burst, outcomes are saved before new attempts are started."""
    return command.event not in STARTING


def _size(command: Command) -> int:
    return len(command.result) + len(command.identity.name) + len(command.identity.key)


def _lacks_indexes(connection: Connection) -> bool:
    return bool(search_indexes.missing(connection, schema.schema_of(connection)))


def _listed(ids: Sequence[bytes], connection: Connection) -> list[Record]:
    query = rows.listing().add_columns(rows.INTERIM).where(columns.blob_in(rows.KEYS.c.id, ids))
    return [rows.record_of(row) for row in connection.execute(query)]
