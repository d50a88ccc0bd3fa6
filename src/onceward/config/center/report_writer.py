"""What each node last said, on its way to the database in batches."""

import asyncio
import functools
import math
import time

from msgspec import Struct
from sqlalchemy import Connection, Dialect, Insert, case, literal_column
from sqlalchemy.dialects import mysql, postgresql, sqlite

from onceward.config.center.database import Database, now
from onceward.config.center.tables import NODES
from onceward.config.wire import Report
from onceward.keys.identity import readable
from onceward.storage.sql import dialects

# A stored time that is this far ahead was written before the database's clock was set back.
_CLOCK_STEP = 5
_COLUMNS = NODES.columns.keys()
_STALL = 1.0
_ROWS_AT_ONCE = 2000


class _Word(Struct, gc=False):
    report: Report
    mode: str
    online_until: float
    stamp: float


class ReportWriter:
    """A node may move between replicas, so a row takes only what was heard later than it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsaved: dict[tuple[str, str], _Word] = {}
        self._saving = asyncio.Lock()
        self._offset = self._last_stamp = self._doubtful_until = -math.inf
        self._awake_at = self._sure_at = time.monotonic()

    def set_clock(self, told: float, asked_at: float, answered_at: float) -> None:
        """The database told its time between these two of ours. A quick answer narrows it down."""
        self._offset = min(max(self._offset, told - answered_at), told - asked_at)

    def stamp(self) -> float:
        """The database's time for a word just read. Call it several times a second.

        After a stall, a word may have waited since the stall began, and is dated so.
        """
        now = time.monotonic()
        if now > self._awake_at + _STALL:
            self._doubtful_until = now + _STALL
        if now >= self._doubtful_until:
            self._sure_at = now
        self._awake_at = now
        self._last_stamp = max(self._sure_at + self._offset, self._last_stamp + 1e-6)
        return self._last_stamp

    def note(
        self, key: tuple[str, str], report: Report, mode: str, stamp: float, online_for: float
    ) -> None:
        earlier = self._unsaved.get(key)
        if not earlier or earlier.stamp <= stamp:
            until = time.monotonic() + self._offset + online_for if online_for else 0.0
            self._unsaved[key] = _Word(report, mode, until, stamp)

    async def save(self) -> None:
        """When this returns, all that was noted before it is stored."""
        async with self._saving:
            # In one order, or two replicas' batches would deadlock.
            waiting = sorted(self._unsaved)
            for start in range(0, len(waiting), _ROWS_AT_ONCE):
                batch = {key: self._unsaved[key] for key in waiting[start : start + _ROWS_AT_ONCE]}
                await self._database.write(_write, [_row(*item) for item in batch.items()])
                for key, saved in batch.items():
                    if self._unsaved[key] is saved:
                        del self._unsaved[key]


def _row(key: tuple[str, str], word: _Word) -> tuple[object, ...]:
    """In the order of the table's columns."""
    report = word.report
    reason = report.reason and readable(report.reason.encode())
    trouble = report.trouble and readable(report.trouble.encode())
    held = report.version, report.hash, report.rejected, report.applying
    return *key, *held, reason, trouble, word.mode, word.online_until, word.stamp


def _write(db: Connection, rows: list[tuple[object, ...]]) -> None:
    """Straight to the driver, as SQLAlchemy's work on a row takes longer than SQLite's."""
    horizon = int(now(db) // _CLOCK_STEP + 2) * _CLOCK_STEP
    statement = _text_of(db.dialect, horizon)
    named = (dict(zip(_COLUMNS, row, strict=True)) for row in rows)
    db.exec_driver_sql(statement, rows if db.dialect.positional else list(named))


@functools.lru_cache(maxsize=1)
def _text_of(dialect: Dialect, horizon: int) -> str:
    return str(_upsert(dialects.family(dialect), horizon).compile(dialect=dialect))


def _upsert(family: str, horizon: int) -> Insert:
    heard_at, changing = NODES.c.heard_at, [its for its in NODES.columns if not its.primary_key]
    # Not a parameter, which would keep PyMySQL from sending the rows as one statement.
    is_from_the_future = heard_at > literal_column(str(horizon))
    if family == "mysql":
        adding = mysql.insert(NODES)
        is_news = (adding.inserted.heard_at >= heard_at) | is_from_the_future
        # MySQL assigns in order, and heard_at is the last.
        changes = [(c.name, case((is_news, adding.inserted[c.name]), else_=c)) for c in changing]
        return adding.on_duplicate_key_update(changes)
    insert = (postgresql if family == "postgresql" else sqlite).insert(NODES)
    upsert: Insert = insert.on_conflict_do_update(
        index_elements=NODES.primary_key.columns,
        set_={column: insert.excluded[column.name] for column in changing},
        where=(insert.excluded.heard_at >= heard_at) | is_from_the_future,
    )
    return upsert
