"""The inbox: what has become of each message of a group.

Before a handler runs, its row is marked in a commit of its own. Whoever finds another's old mark on
an unlocked row knows that a process died there. A death in a batch only makes each of its messages
a suspect, to be run alone; it counts against the one that then kills again.
"""

import enum
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, exc

from onceward.messaging import dead_letters
from onceward.messaging.consuming import inbox_rows as rows
from onceward.messaging.consuming.group import ConsumerConfig, PendingMessage
from onceward.messaging.consuming.inbox_rows import MARKS, SETTLED, State
from onceward.messaging.database import transaction
from onceward.messaging.tables import AnyRow
from onceward.storage.sql import faults

# A younger mark's lock is about to follow. With no transaction there is none, so marks are renewed.
_UNTIL_LOCKED, RENEWED_WITHIN = 0.5, 2.0
_UNSEEN = (None, State.OPEN, "", 0, False, 0.0, 0.0)
_KILLED = "the process died while handling it"
_COMMITTED = "its handler committed the transaction, so part of its effect may stand"
_IN_DOUBT = "a handler committed its batch's transaction and was cut short, so its effect may stand"


class Ending(enum.Enum):
    NOT_RUN = enum.auto()
    """Or its run does not count."""
    PASSED = enum.auto()
    FAILED = enum.auto()
    DEAD = enum.auto()


@dataclass(slots=True)
class Attempt:
    job: PendingMessage
    runs: int = 0
    """Those that count."""
    is_suspect: bool = False
    ending: Ending = Ending.NOT_RUN
    error: BaseException | str = ""
    is_torn: bool = False
    """The transaction ended under its handler."""


@dataclass
class Plan:
    done: list[PendingMessage] = field(default_factory=list)
    dead: list[PendingMessage] = field(default_factory=list)
    busy: list[PendingMessage] = field(default_factory=list)
    hopeless: list[Attempt] = field(default_factory=list)
    """Dead letters from now on."""
    attempts: list[Attempt] = field(default_factory=list)


class Inbox:
    """One worker's work on it. Its own marks never count as deaths."""

    def __init__(self, group: ConsumerConfig, token: str) -> None:
        self._group, self._token = group, token
        self.expires = 0

    def mark_in_flight(self, db: Connection, jobs: Sequence[PendingMessage]) -> Plan:
        """Decide which of these run now, and mark them."""
        while True:
            try:
                return self._announce_new(db, jobs) or self._announce_any(db, jobs)
            except exc.IntegrityError as error:  # another consumer has a duplicate
                if faults.fault_of(error) is not faults.Fault.DUPLICATE:
                    raise

    def _announce_new(self, db: Connection, jobs: Sequence[PendingMessage]) -> Plan | None:
        """The usual case, as one statement on PostgreSQL."""
        if db.dialect.name != "postgresql" or (plan := self._plan(jobs, {}, ())).hopeless:
            return None
        is_new = rows.insert_if_all_new(db, _ids(plan.attempts), self._mark(plan.attempts))
        return plan if is_new else None

    def _announce_any(self, db: Connection, jobs: Sequence[PendingMessage]) -> Plan:
        with transaction(db):
            found = rows.read(db, [job.id for job in jobs])
            unsettled = [id_ for id_, row in found.items() if row.state not in SETTLED]
            found |= (locked := rows.lock(db, unsettled))
            plan = self._plan(jobs, found, {*unsettled} - {*locked})
            for some in filter(None, (plan.attempts, plan.hopeless)):
                mark, ids = self._mark(some), _ids(some)
                if new := [{"id": id_} | mark for id_ in ids if id_ not in found]:
                    db.execute(rows.INSERT, new)
                if known := [id_ for id_ in ids if id_ in found]:
                    rows.MARK(db, known, **mark)
            self._write(db, plan.hopeless)
            return plan

    def _plan(
        self, jobs: Sequence[PendingMessage], found: dict[bytes, AnyRow], taken: Collection[bytes]
    ) -> Plan:
        plan, is_full = Plan(), False
        keys: set[object] = set()
        grace = _UNTIL_LOCKED if self._group.is_atomic else RENEWED_WITHIN
        for job in jobs:
            _, state, token, runs, is_suspect, marked_at, now = found.get(job.id, _UNSEEN)
            is_left = state in MARKS and token != self._token
            if state in SETTLED:
                (plan.done if state == State.DONE else plan.dead).append(job)
                continue
            if job.id in taken or (is_left and now < marked_at + grace):
                plan.busy.append(job)
                keys.add(job.key)
                continue
            if is_left and state == State.ALONE:
                runs, is_suspect = runs + 1 + is_suspect, False
            is_suspect = bool(is_suspect or (is_left and state == State.BATCHED))
            cause = _KILLED if runs >= self._group.attempts else job.fault
            if (cause := _IN_DOUBT if state == State.CLAIMED else cause) is not None:
                plan.hopeless.append(Attempt(job, runs, False, Ending.DEAD, cause))
            elif not is_full and (job.key is None or job.key not in keys):
                # With one attempt, a suspect's run would be one too many.
                is_full = bool(runs or is_suspect or job.is_alone or self._group.attempts == 1)
                if not (is_full and plan.attempts):
                    plan.attempts.append(Attempt(job, runs, is_suspect))
        return plan

    def _mark(self, attempts: Sequence[Attempt]) -> dict[str, object]:
        return {
            "group_id": self._group.id,
            "state": (State.ALONE if len(attempts) == 1 else State.BATCHED).value,
            "token": self._token,
            "runs": attempts[0].runs,
            "suspect": attempts[0].is_suspect,
            "expires": self.expires,
        }

    def claim(self, db: Connection, attempts: Sequence[Attempt]) -> bool:
        """First in the handlers' transaction, which must be rolled back if this is False."""
        if is_guarded := db.dialect.name == "postgresql":
            db.exec_driver_sql(rows.FORBID_COMMIT)
        state = State.DONE if is_guarded else State.CLAIMED
        return rows.set_if_free(db, _ids(attempts), state=state.value, token=self._token)

    def seal(self, db: Connection, attempts: Sequence[Attempt]) -> None:
        """Last in that transaction."""
        if db.dialect.name == "postgresql":
            db.exec_driver_sql(rows.ALLOW_COMMIT)
        else:
            passed = _ids(attempt for attempt in attempts if attempt.ending is Ending.PASSED)
            rows.SET(db, passed, state=State.DONE.value)
        self._write(db, [attempt for attempt in attempts if attempt.ending is not Ending.PASSED])

    def record(self, db: Connection, attempts: Sequence[Attempt]) -> set[bytes]:
        """For those that no transaction sealed. Returns the locked rows, to be tried again."""
        ours = [id_ for id_, row in rows.read(db, _ids(attempts)).items() if self._is_ours(row)]
        found, committed, others = rows.lock(db, ours), [], []
        for attempt in attempts:
            if not ((row := found.get(attempt.job.id)) and self._is_ours(row)):
                continue
            if row.state == State.CLAIMED and attempt.is_torn:
                others.append(Attempt(attempt.job, row.runs + 1, False, Ending.DEAD, _COMMITTED))
            elif row.state == State.CLAIMED and attempt.ending is Ending.PASSED:
                committed.append(row.id)
            else:
                others.append(attempt)
        rows.SET(db, committed, state=State.DONE.value)
        self._write(db, others)
        return {*ours} - {*found}

    def _is_ours(self, row: AnyRow) -> bool:
        return row.token == self._token and row.state not in SETTLED

    def _write(self, db: Connection, attempts: Sequence[Attempt]) -> None:
        for values, alike in itertools.groupby(attempts, self._row_after):
            rows.SET(db, _ids(alike), **values)
        for each in attempts:
            if each.ending is Ending.DEAD:
                dead_letters.dead_letter(db, self._group.letter(each.job, each.error, each.runs))

    def _row_after(self, attempt: Attempt) -> dict[str, object]:
        if attempt.ending in (Ending.FAILED, Ending.DEAD):
            state = State.DEAD if attempt.ending is Ending.DEAD else State.OPEN
            return {"state": state.value, "runs": attempt.runs, "suspect": False}
        if (
            attempt.ending is Ending.PASSED and not self._group.is_atomic
        ):  # it only counted attempts
            return {"state": State.OPEN.value, "runs": 0, "suspect": False, "expires": 0}
        return {"state": State.OPEN.value}


def _ids(attempts: Iterable[Attempt]) -> list[bytes]:
    return [attempt.job.id for attempt in attempts]
