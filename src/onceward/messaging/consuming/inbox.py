"""The inbox: what has become of each message of a group.

Before a handler runs, its row is marked in a commit of its own. Whoever finds another's mark on an
unlocked row knows that a process died there. A death in a batch only makes each of its messages a
suspect, to be run alone; it counts against the one that then kills again.
"""

import enum
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ARRAY, BigInteger, Connection, bindparam, exc, func, select

from onceward.messaging import letters
from onceward.messaging.consuming.group import Group, Job
from onceward.messaging.database import Among, by_key, transaction
from onceward.messaging.tables import INBOX, AnyRow
from onceward.storage import dialects
from onceward.storage.dialects import BLOB, clock

# Another consumer's mark that is younger than this is about to be followed by its lock.
_GRACE = 0.5


class State(enum.StrEnum):
    OPEN = enum.auto()
    BATCHED = enum.auto()
    ALONE = enum.auto()
    DONE = enum.auto()
    DEAD = enum.auto()


_MARKS, _SETTLED = (State.BATCHED, State.ALONE), (State.DONE, State.DEAD)


class Ending(enum.Enum):
    UNCLAIMED = enum.auto()
    """Drop the mark, unless the message is done after all."""
    NOT_RUN = enum.auto()
    """Take back the claim too."""
    FAILED = enum.auto()
    DEAD = enum.auto()
    PASSED = enum.auto()
    """Handled without an inbox: only the count of attempts was kept, and is over."""


@dataclass(slots=True)
class Attempt:
    job: Job
    runs: int = 0
    """Earlier ones that count."""
    is_suspect: bool = False
    ending: Ending = Ending.UNCLAIMED
    error: BaseException | str = ""
    ended_transaction: bool = False


@dataclass
class Plan:
    done: list[Job] = field(default_factory=list)
    dead: list[Job] = field(default_factory=list)
    busy: list[Job] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)


_c = INBOX.c
_ROW = select(_c.id, _c.state, _c.token, _c.runs, _c.suspect, _c.marked_at > clock(-_GRACE))
_READ = Among(_c.id, lambda rows: _ROW.where(rows))
_LOCK = Among(_c.id, lambda rows: by_key(_ROW.where(rows)).with_for_update(skip_locked=True))
_SET = Among(_c.id, lambda rows: by_key(INBOX.update().where(rows)))
_MARK = Among(_c.id, lambda rows: by_key(INBOX.update().where(rows)).values(marked_at=clock()))
_INSERT = INBOX.insert().values(marked_at=clock())
_GIVEN = ("group_id", "state", "token", "runs", "suspect", "expires")
_INSERT_ARRAY = INBOX.insert().from_select(
    ["id", "marked_at", *_GIVEN],
    select(
        func.unnest(bindparam("p_among", type_=ARRAY(BLOB))),
        clock(),
        *(bindparam(f"p_{name}", type_=_c[name].type) for name in _GIVEN),
    ),
)
_UNSETTLED = select(_c.id).where(_c.state != State.DONE.value, _c.state != State.DEAD.value)
_FREE = Among(_c.id, lambda rows: by_key(_UNSETTLED.where(rows)).with_for_update(skip_locked=True))
_CLAIM = Among(
    _c.id,
    lambda rows: (
        INBOX.update()
        .where(_c.id.in_(_UNSETTLED.where(rows).with_for_update(skip_locked=True).correlate(None)))
        .values(state=State.DONE.value, token=bindparam("p_token"))
    ),
)
_EXPIRED = select(_c.id).where(
    _c.group_id == bindparam("p_group"), _c.expires < bindparam("p_now", type_=BigInteger)
)
EXPIRED = _EXPIRED.order_by(_c.expires).limit(bindparam("p_most")).with_for_update(skip_locked=True)


class Inbox:
    """One worker's work on it. Its own marks never count as deaths."""

    def __init__(self, group: Group, token: str) -> None:
        self._group, self._token = group, token
        self.expires = 0

    def announce(self, db: Connection, jobs: Sequence[Job]) -> Plan:
        while True:
            try:
                with transaction(db, is_durable=False):  # it need only outlive this process
                    rows = _rows(db, _READ, [job.id for job in jobs])
                    unsettled = [id_ for id_, row in rows.items() if row.state not in _SETTLED]
                    rows |= (locked := _rows(db, _LOCK, unsettled))
                    return self._mark(db, self._plan(jobs, rows, {*unsettled} - {*locked}), rows)
            except exc.IntegrityError as error:  # another consumer has a duplicate
                if dialects.fault_of(error) is not dialects.Fault.DUPLICATE:
                    raise

    def _plan(
        self, jobs: Sequence[Job], rows: dict[bytes, AnyRow], taken: Collection[bytes]
    ) -> Plan:
        plan, is_full = Plan(), False
        keys: set[object] = set()
        for job in jobs:
            _, state, token, runs, is_suspect, is_fresh = rows.get(job.id) or (
                None,
                "",
                "",
                0,
                0,
                0,
            )
            is_left = state in _MARKS and token != self._token
            if state in _SETTLED:
                (plan.done if state == State.DONE else plan.dead).append(job)
            elif job.id in taken or (is_left and is_fresh):
                plan.busy.append(job)
                keys.add(job.key)
            elif not is_full and (job.key is None or job.key not in keys):
                if is_left and state == State.ALONE:
                    runs, is_suspect = runs + 1 + is_suspect, False
                attempt = Attempt(
                    job, runs, bool(is_suspect or (is_left and state == State.BATCHED))
                )
                # With one attempt, a suspect's run would be one too many.
                is_full = bool(runs or attempt.is_suspect or job.is_alone or job.fault)
                is_full |= self._group.attempts == 1
                if not (is_full and plan.attempts):
                    plan.attempts.append(attempt)
        return plan

    def _mark(self, db: Connection, plan: Plan, rows: Collection[bytes]) -> Plan:
        if not plan.attempts:
            return plan
        first, ids = plan.attempts[0], [attempt.job.id for attempt in plan.attempts]
        mark = {
            "group_id": self._group.id,
            "state": (State.ALONE if len(ids) == 1 else State.BATCHED).value,
            "token": self._token,
            "runs": first.runs,
            "suspect": first.is_suspect,
            "expires": self.expires,
        }
        new, known = [id_ for id_ in ids if id_ not in rows], [id_ for id_ in ids if id_ in rows]
        if new and db.dialect.name == "postgresql":
            db.execute(_INSERT_ARRAY, {"p_among": new} | {f"p_{k}": v for k, v in mark.items()})
        elif new:
            db.execute(_INSERT, [{"id": id_, **mark} for id_ in new])
        if known:
            db.execute(_MARK(db), {"p_among": known, **mark})
        return plan

    def claim(self, db: Connection, attempts: Sequence[Attempt]) -> bool:
        """In the handlers' transaction, which must be rolled back if this is False."""
        given = {"p_among": [attempt.job.id for attempt in attempts]}
        if dialects.family(db.dialect) != "mysql":
            return db.execute(_CLAIM(db), given | {"p_token": self._token}).rowcount == len(
                attempts
            )
        if len(db.execute(_FREE(db), given).all()) < len(attempts):
            return False
        db.execute(_SET(db), given | {"state": State.DONE.value, "token": self._token})
        return True

    def record_later(self, db: Connection, attempts: Sequence[Attempt]) -> set[bytes]:
        """In a transaction of its own. Returns the rows that are locked, to be tried again."""
        rows = _rows(db, _READ, [attempt.job.id for attempt in attempts])
        ours = [id_ for id_, row in rows.items() if row.token == self._token]
        rows, due = _rows(db, _LOCK, ours), []
        for attempt in attempts:
            row = rows.get(attempt.job.id)
            if not row or row.token != self._token or row.state == State.DEAD:
                continue
            if attempt.ended_transaction and row.state == State.DONE:
                cause = "its handler committed the transaction, so part of its effect may stand"
                due.append(Attempt(attempt.job, attempt.runs + 1, ending=Ending.DEAD, error=cause))
            elif attempt.ending is not Ending.UNCLAIMED or row.state in _MARKS:
                due.append(attempt)
        self.record(db, due)
        return {*ours} - {*rows}

    def record(self, db: Connection, attempts: Iterable[Attempt]) -> None:
        """On rows that this transaction has locked."""
        for values, alike in itertools.groupby(attempts, _row_after):
            db.execute(_SET(db), values | {"p_among": [self._bury(db, each) for each in alike]})

    def _bury(self, db: Connection, attempt: Attempt) -> bytes:
        if attempt.ending is Ending.DEAD:
            letters.bury(db, self._group.letter(attempt.job, attempt.error, attempt.runs))
        return attempt.job.id


def _row_after(attempt: Attempt) -> dict[str, object]:
    match attempt.ending:
        case Ending.PASSED:
            return {"state": State.OPEN.value, "runs": 0, "suspect": False, "expires": 0}
        case Ending.FAILED | Ending.DEAD:
            state = State.DEAD if attempt.ending is Ending.DEAD else State.OPEN
            return {"state": state.value, "runs": attempt.runs, "suspect": False}
    return {"state": State.OPEN.value}


def _rows(db: Connection, statement: Among[Any], ids: Sequence[bytes]) -> dict[bytes, AnyRow]:
    return {row.id: row for row in db.execute(statement(db), {"p_among": ids})} if ids else {}
