"""The inbox: what has become of each message of a group.

Before a handler runs, its row is marked in a commit of its own. Whoever finds another's mark on an
unlocked row knows that a process died there. A death in a batch only makes each of its messages a
suspect, to be run alone; it counts against the one that then kills again.
"""

import enum
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    and_,
    any_,
    bindparam,
    exc,
    exists,
    func,
    literal_column,
    select,
    true,
)

from onceward.messaging import letters
from onceward.messaging.consuming.group import Group, Job
from onceward.messaging.database import Among, array_of, as_array, by_key, transaction
from onceward.messaging.tables import INBOX, AnyRow
from onceward.storage import dialects
from onceward.storage.dialects import clock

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
# PostgreSQL's two usual statements look each id up by itself, as a list would have it scan a
# table of up to ten thousand rows.
_EACH = func.unnest(array_of(_c.id)).table_valued("id").render_derived()
_PLACE: ColumnElement[object] = literal_column("ctid")
_ITS_PLACE = select(_PLACE).select_from(INBOX).where(_c.id == _EACH.c.id).correlate(_EACH)
_INSERT_IF_ALL_NEW = (
    INBOX.insert()
    .from_select(
        ["id", "marked_at", *_GIVEN],
        select(
            func.unnest(array_of(_c.id)),
            clock(),
            *(bindparam(f"p_{name}", type_=_c[name].type) for name in _GIVEN),
        ).where(
            ~exists().select_from(_EACH).where(_ITS_PLACE.scalar_subquery().is_not(None)),
            # A mark need only outlive this process.
            func.set_config("synchronous_commit", "off", true()) == "off",
        ),
    )
    .execution_options(preserve_rowcount=True)
)
_UNSEEN = (None, State.OPEN, "", 0, False, False)
_IS_UNSETTLED = and_(_c.state != State.DONE.value, _c.state != State.DEAD.value)
_ITS_LOCK = _ITS_PLACE.where(_IS_UNSETTLED).with_for_update(skip_locked=True).scalar_subquery()
_LOCKED_PLACES = func.array(select(_ITS_LOCK).select_from(_EACH).scalar_subquery())
_CLAIM_AT_ONCE = INBOX.update().where(any_(_LOCKED_PLACES) == _PLACE)
_FREE = Among(
    _c.id,
    lambda rows: by_key(select(_c.id).where(rows, _IS_UNSETTLED)).with_for_update(skip_locked=True),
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
        """Decide which of these run now, and mark them."""
        while True:
            try:
                return self._announce_new(db, jobs) or self._announce_any(db, jobs)
            except exc.IntegrityError as error:  # another consumer has a duplicate
                if dialects.fault_of(error) is not dialects.Fault.DUPLICATE:
                    raise

    def _announce_new(self, db: Connection, jobs: Sequence[Job]) -> Plan | None:
        """The usual case, as one statement on PostgreSQL."""
        if db.dialect.name != "postgresql":
            return None
        plan = self._plan(jobs, {}, ())
        mark = {f"p_{name}": value for name, value in self._mark_for(plan).items()}
        ids = as_array([attempt.job.id for attempt in plan.attempts])
        return plan if db.execute(_INSERT_IF_ALL_NEW, mark | ids).rowcount else None

    def _announce_any(self, db: Connection, jobs: Sequence[Job]) -> Plan:
        with transaction(db):
            rows = _rows(db, _READ, [job.id for job in jobs])
            unsettled = [id_ for id_, row in rows.items() if row.state not in _SETTLED]
            rows |= (locked := _rows(db, _LOCK, unsettled))
            plan = self._plan(jobs, rows, {*unsettled} - {*locked})
            ids = [attempt.job.id for attempt in plan.attempts]
            if new := [{"id": id_} | self._mark_for(plan) for id_ in ids if id_ not in rows]:
                db.execute(_INSERT, new)
            if known := [id_ for id_ in ids if id_ in rows]:
                _MARK(db, known, **self._mark_for(plan))
            return plan

    def _plan(
        self, jobs: Sequence[Job], rows: dict[bytes, AnyRow], taken: Collection[bytes]
    ) -> Plan:
        plan, is_full = Plan(), False
        keys: set[object] = set()
        for job in jobs:
            _, state, token, runs, is_suspect, is_fresh = rows.get(job.id, _UNSEEN)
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

    def _mark_for(self, plan: Plan) -> dict[str, object]:
        return {
            "group_id": self._group.id,
            "state": (State.ALONE if len(plan.attempts) == 1 else State.BATCHED).value,
            "token": self._token,
            "runs": plan.attempts[0].runs,
            "suspect": plan.attempts[0].is_suspect,
            "expires": self.expires,
        }

    def claim(self, db: Connection, attempts: Sequence[Attempt]) -> bool:
        """In the handlers' transaction, which must be rolled back if this is False."""
        ids = [attempt.job.id for attempt in attempts]
        done = {"state": State.DONE.value, "token": self._token}
        if db.dialect.name == "postgresql":
            return db.execute(_CLAIM_AT_ONCE, done | as_array(ids)).rowcount == len(ids)
        return len(_FREE(db, ids).all()) == len(ids) and bool(_SET(db, ids, **done).rowcount)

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
            _SET(db, [self._bury(db, each) for each in alike], **values)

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


def _rows(db: Connection, statement: Among, ids: Sequence[bytes]) -> dict[bytes, AnyRow]:
    return {row.id: row for row in statement(db, ids)} if ids else {}
