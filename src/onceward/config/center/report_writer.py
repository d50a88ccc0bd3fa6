"""Stores each node's latest report, in batches."""

import asyncio
import functools
import math
import time
from collections import defaultdict

from msgspec import Struct
from sqlalchemy import (
    ARRAY,
    Connection,
    Dialect,
    Insert,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite

from onceward.config.center.tables import NODES, ConfigTables, now
from onceward.config.wire import Report, encode
from onceward.storage.sql import dialects
from onceward.storage.sql.texts import TextWriter

# A stored time that is this far ahead was written before the database's clock was set back.
_CLOCK_STEP_SECONDS = 5
_COLUMNS = NODES.columns.keys()
_STALL_SECONDS = 1.0
_ROWS_PER_BATCH = 5000
# An entry's times are rounded up to this, so that nodes which report together have equal entries.
_TICK_SECONDS = 0.125


class _Entry(Struct, frozen=True, gc=False):
    """All of a node's row but its name and its report's time. Most nodes' entries are equal."""

    report: Report
    mode: str
    labels: str
    left_at: float
    online_until: float


# For each config and node, its entry and when its report was read.
_Batch = dict[tuple[str, str], tuple[_Entry, float]]


class ReportWriter:
    """Dates reports by the database's clock, and replaces a row only with a later report.

    A node can move between replicas, and the one that it left must not overwrite the new one.
    """

    def __init__(self, tables: ConfigTables) -> None:
        self._tables = tables
        self._unsaved: _Batch = {}
        self._saving = asyncio.Lock()
        self._offset = self._last_stamp = self._doubtful_until = -math.inf
        self._awake_at = self._sure_at = time.monotonic()

    def set_clock(self, database_time: float, asked_at: float, answered_at: float) -> bool:
        """Adjust our offset from the database's clock, which was read between two local times.

        Return whether that clock has been set, forwards or back.
        """
        before = self._offset
        self._offset = min(max(before, database_time - answered_at), database_time - asked_at)
        if was_set := abs(self._offset - before) > _CLOCK_STEP_SECONDS:
            self._last_stamp = -math.inf
            self._unsaved = {
                key: (entry, self.stamp()) for key, (entry, _) in self._unsaved.items()
            }
        return was_set

    def stamp(self) -> float:
        """Return the database's time for a report that was just read.

        Call it several times a second, so that it notices a stall of this process. A report read
        after a stall may have waited all that time, and is dated at the stall's start.
        """
        now = time.monotonic()
        if now > self._awake_at + _STALL_SECONDS:
            self._doubtful_until = now + _STALL_SECONDS
        if now >= self._doubtful_until:
            self._sure_at = now
        self._awake_at = now
        self._last_stamp = max(self._sure_at + self._offset, self._last_stamp + 1e-6)
        return self._last_stamp

    def enqueue(
        self,
        key: tuple[str, str],
        report: Report,
        mode: str,
        labels: str,
        stamp: float,
        online_for: float,
    ) -> None:
        """Queue the report of a config's node. With `online_for` 0, the node has just left."""
        earlier = self._unsaved.get(key)
        if not earlier or earlier[1] <= stamp:
            at = (time.monotonic() + self._offset) // _TICK_SECONDS * _TICK_SECONDS + _TICK_SECONDS
            left_at, until = (0.0, at + online_for) if online_for else (at, 0.0)
            self._unsaved[key] = _Entry(report, mode, labels, left_at, until), stamp

    async def save(self) -> None:
        """Store every report that was queued before this call."""
        async with self._saving:
            # The rows are sorted, so that two replicas' batches cannot deadlock.
            waiting = sorted(self._unsaved)
            for start in range(0, len(waiting), _ROWS_PER_BATCH):
                keys = waiting[start : start + _ROWS_PER_BATCH]
                batch = {key: self._unsaved[key] for key in keys}
                await self._tables.write(_write, batch)
                for key, saved in batch.items():
                    if self._unsaved[key] is saved:
                        del self._unsaved[key]


def _values(entry: _Entry, writer: TextWriter) -> tuple[object, ...]:
    """Return an entry's values in the order of the table's columns."""
    report = entry.report
    reason = report.reason and writer.stored(report.reason)
    trouble = report.trouble and writer.stored(report.trouble)
    held = report.version, report.hash, report.rejected, report.applying
    times = entry.left_at, entry.online_until
    return *held, reason, trouble, entry.mode, entry.labels, report.health, *times


def _write(db: Connection, batch: _Batch) -> None:
    """Upsert through the driver, because SQLAlchemy takes longer over each row than SQLite."""
    horizon = int(now(db) // _CLOCK_STEP_SECONDS + 2) * _CLOCK_STEP_SECONDS
    writer = TextWriter(db)
    if db.dialect.name == "sqlite":
        # One statement for all equal nodes, as the driver would take the GIL again for each row.
        groups: defaultdict[tuple[str, _Entry], dict[str, float]] = defaultdict(dict)
        for (config, node), (entry, stamp) in batch.items():
            groups[config, entry][node] = stamp
        shared = [
            (c, *_values(e, writer), encode(nodes).decode()) for (c, e), nodes in groups.items()
        ]
        db.exec_driver_sql(_text_of(db.dialect, horizon), shared)
        return
    values = {entry: _values(entry, writer) for entry in {entry for entry, _ in batch.values()}}
    rows = [(*key, *values[entry], stamp) for key, (entry, stamp) in batch.items()]
    if db.dialect.name == "postgresql":  # where a driver may send a statement for each row
        arrays = zip(_COLUMNS, zip(*rows, strict=True), strict=True)
        db.execute(_upsert("postgresql", horizon), {f"p_{name}": [*each] for name, each in arrays})
        return
    statement = _text_of(db.dialect, horizon)
    named = (dict(zip(_COLUMNS, row, strict=True)) for row in rows)
    db.exec_driver_sql(statement, rows if db.dialect.positional else list(named))


@functools.lru_cache(maxsize=1)
def _text_of(dialect: Dialect, horizon: int) -> str:
    return str(_upsert(dialects.family(dialect), horizon).compile(dialect=dialect))


@functools.lru_cache(maxsize=1)
def _upsert(family: str, horizon: int) -> Insert:
    heard_at, changing = NODES.c.heard_at, [each for each in NODES.columns if not each.primary_key]
    # The horizon is a literal, since with a parameter PyMySQL would send each row on its own.
    is_from_the_future = heard_at > literal_column(str(horizon))
    if family == "mysql":
        adding = mysql.insert(NODES)
        is_later = (adding.inserted.heard_at >= heard_at) | is_from_the_future
        # MySQL assigns the columns in order, so the condition relies on heard_at being the last.
        changes = [(c.name, case((is_later, adding.inserted[c.name]), else_=c)) for c in changing]
        return adding.on_duplicate_key_update(changes)
    insert = (postgresql if family == "postgresql" else sqlite).insert(NODES)
    if family == "postgresql":
        arrays = (cast(bindparam(f"p_{c.name}"), ARRAY(c.type)) for c in NODES.columns)
        insert = insert.from_select(_COLUMNS, select(*map(func.unnest, arrays)))
    else:
        each = func.json_each(bindparam("stamps")).table_valued("key", "value")
        own = {"node": each.c.key, "heard_at": each.c.value}
        row = (own.get(name, bindparam(f"p_{name}")) for name in _COLUMNS)
        # Without a WHERE, SQLite would read the ON of ON CONFLICT as a join's.
        insert = insert.from_select(_COLUMNS, select(*row).where(true()))
    upsert: Insert = insert.on_conflict_do_update(
        index_elements=NODES.primary_key.columns,
        set_={column: insert.excluded[column.name] for column in changing},
        where=(insert.excluded.heard_at >= heard_at) | is_from_the_future,
    )
    return upsert
