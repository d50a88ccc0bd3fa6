"""What each node last said, on its way to the database in batches."""

import asyncio
import math
import time
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, literal_column
from sqlalchemy.dialects import mysql, postgresql, sqlite

from onceward.config.center.database import Database, now
from onceward.config.center.tables import NODES
from onceward.config.wire import Report
from onceward.keys.identity import readable
from onceward.storage import dialects

# A stored time that is this far ahead was written before the database's clock was set back.
_CLOCK_STEP = 5.0
_ROWS_AT_ONCE = 2000


class _Word(NamedTuple):
    report: Report
    mode: str
    online_until: float
    stamp: float


class Roster:
    """A node may move between replicas, so a row takes only what was heard later than it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsaved: dict[tuple[str, str], _Word] = {}
        self._saving = asyncio.Lock()
        self._offset = self._last_stamp = -math.inf

    def set_clock(self, told: float, asked_at: float, answered_at: float) -> None:
        """The database told its time between these two of ours. A quick answer narrows it down."""
        self._offset = min(max(self._offset, told - answered_at), told - asked_at)

    def stamp(self) -> float:
        """The database's time, and later than every stamp before it."""
        self._last_stamp = max(time.monotonic() + self._offset, self._last_stamp + 1e-6)
        return self._last_stamp

    def note(
        self, config: str, node: str, report: Report, mode: str, stamp: float, online_for: float
    ) -> None:
        earlier = self._unsaved.get((config, node))
        if not earlier or earlier.stamp <= stamp:
            until = time.monotonic() + self._offset + online_for if online_for else 0.0
            self._unsaved[config, node] = _Word(report, mode, until, stamp)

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


def _row(key: tuple[str, str], word: _Word) -> dict[str, Any]:
    (config, node), (report, mode, until, stamp) = key, word
    return {
        "config": config,
        "node": node,
        "ack_version": report.version,
        "ack_hash": report.hash,
        "rejected": report.rejected,
        "applying": report.applying,
        "reason": report.reason and readable(report.reason.encode()),
        "trouble": report.trouble and readable(report.trouble.encode()),
        "mode": mode,
        "online_until": until,
        "heard_at": stamp,
    }


def _write(db: Connection, rows: list[dict[str, Any]]) -> None:
    family, heard_at = dialects.family(db.dialect), NODES.c.heard_at
    # Not a parameter, which would keep PyMySQL from sending the rows as one statement.
    is_from_the_future = heard_at > literal_column(f"{now(db) + _CLOCK_STEP:.0f}")
    changing = [column for column in NODES.columns if not column.primary_key]
    if family == "mysql":
        adding = mysql.insert(NODES)
        is_news = (adding.inserted.heard_at >= heard_at) | is_from_the_future
        # MySQL assigns in order, and heard_at is the last.
        changes = [(c.name, case((is_news, adding.inserted[c.name]), else_=c)) for c in changing]
        db.execute(adding.on_duplicate_key_update(changes), rows)
        return
    insert = (postgresql if family == "postgresql" else sqlite).insert(NODES)
    upsert = insert.on_conflict_do_update(
        index_elements=NODES.primary_key.columns,
        set_={column: insert.excluded[column.name] for column in changing},
        where=(insert.excluded.heard_at >= heard_at) | is_from_the_future,
    )
    db.execute(upsert, rows)
