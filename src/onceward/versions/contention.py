"""Noticing that a row is hot, so that its writers lock it at once and throw no work away.

Writers in this process are counted. Those in other processes show in the row's version, which
jumps between two reads. This only picks the faster way: every write still checks its version.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple, TypeVar

from sqlalchemy import Engine, Table

from onceward.runtime import background
from onceward.runtime.flow import Flow
from onceward.runtime.semaphores import FairSemaphore
from onceward.versions.targets import Values

T = TypeVar("T")

# One holds the row's lock and a few wait for it, so the row is never idle. More would only take
# connections from the pool, and PostgreSQL gets slower with each waiter.
_MAX_AT_DATABASE = 4
# After so long with no progress, writers wait at the database instead, where its time-outs apply.
_PROGRESS_TIMEOUT = 1.0
# A row is hot for its next 16 reads if its version jumps by 3 between two reads within a second.
_HOT_JUMP, _JUMP_SECONDS, _HOT_READS = 3, 1.0, 16
_MAX_READINGS = 1024
_POOL_ATTRIBUTE = "_onceward_rows"


class _Writers:
    """The calls of this process that are updating one row."""

    __slots__ = ("count", "finished", "queue")

    def __init__(self) -> None:
        self.count = self.finished = 0
        self.queue: FairSemaphore | None = None


class _Reading(NamedTuple):
    version: int
    at: float
    hot_reads_left: int


class _Rows:
    """What is known of the rows that one connection pool writes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the collector may close an abandoned flow inside it
        self.writers: dict[Hashable, _Writers] = {}
        self.readings: OrderedDict[Hashable, _Reading] = OrderedDict()  # from a first conflict on


class Contention:
    """One call's view of the other writers of its row."""

    def __init__(self, engine: Engine, table: Table, where: Values) -> None:
        attributes = vars(engine.pool)
        self._rows: _Rows = attributes.get(_POOL_ATTRIBUTE) or attributes.setdefault(
            _POOL_ATTRIBUTE, _Rows()
        )
        self._row = table, repr((where, engine.get_execution_options().get("schema_translate_map")))
        self._version: object = None
        # Once a wait for the hot row has timed out, this call is better off without the lock.
        self.has_timed_out = False

    def is_hot(self) -> bool:
        """Whether to lock the row at once. Only work inside `during` may ask."""
        if self.has_timed_out:
            return False
        if self._rows.writers[self._row].count > 1:
            return True
        reading = self._rows.readings.get(self._row)
        return reading is not None and reading.hot_reads_left > 0

    def has_jumped(self, version: object) -> bool:
        """Record the version that was just read, and return whether it shows the row to be hot."""
        self._version = version
        return self._row in self._rows.readings and self._record() and not self.has_timed_out

    def note_conflict(self) -> None:
        self._record()

    def _record(self) -> bool:
        version, readings, now = self._version, self._rows.readings, time.monotonic()
        if not isinstance(version, int):
            return False
        with self._rows.lock:
            last = readings.pop(self._row, None) or _Reading(version, now, 0)
            has_jumped = version - last.version >= _HOT_JUMP and now - last.at < _JUMP_SECONDS
            left = _HOT_READS if has_jumped else last.hot_reads_left - 1
            readings[self._row] = _Reading(version, now, left)
            if len(readings) > _MAX_READINGS:
                readings.popitem(last=False)
        return has_jumped

    def during(self, work: Flow[T]) -> Flow[T]:
        """Do `work` as a writer of the row. All but the first wait their turn in this process."""
        rows, row = self._rows, self._row
        with rows.lock:
            writers = rows.writers.get(row) or rows.writers.setdefault(row, _Writers())
            if writers.count and not writers.queue:
                writers.queue = FairSemaphore(_MAX_AT_DATABASE)
            writers.count += 1
        ticket = (queue := writers.queue) and queue.ask()
        try:
            seen = None
            while ticket and not ticket.done() and seen != writers.finished:
                seen = writers.finished
                yield background.finished(ticket, _PROGRESS_TIMEOUT)
            return (yield from work)
        finally:
            if queue and ticket:
                queue.leave(ticket)
            with rows.lock:
                writers.count -= 1
                writers.finished += 1
                if not writers.count:
                    del rows.writers[row]
