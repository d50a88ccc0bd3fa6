"""The inbox, which records what has become of each message of a group.

`messaging/lifecycle.py` has the states of a row. A worker calls `mark_in_flight`, then `claim` and
`seal` at the two ends of the handlers' transaction, and `record` for attempts that were not sealed.
"""

import enum
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, bindparam, exc, func, select

from onceward.messaging import dead_letters
from onceward.messaging.consuming.config import ConsumerConfig, PendingMessage
from onceward.messaging.database import transaction
from onceward.messaging.lifecycle import MARKED, Event, State, permits, rows_permitting, state_after
from onceward.messaging.statements import (
    BulkStatement,
    array_of,
    as_array,
    by_index,
    delete_each,
    listed_rows,
)
from onceward.messaging.tables import GROUPS, INBOX, AnyRow
from onceward.storage.sql import dialects, faults, texts
from onceward.storage.sql.bulk import by_primary_key, upserting
from onceward.storage.sql.columns import clock
from onceward.storage.sql.sweep import SWEPT_AT_ONCE

# A mark that is younger than this shows no death: its worker is about to lock the row.
_CLAIM_GRACE_SECONDS = 0.5
# A handler with no transaction locks no row, so its mark is renewed, and lasts this long.
MARK_LEASE_SECONDS = 2.0

_KILLED = "the process died while handling it"
_COMMITTED = "its handler committed the transaction, so part of its effect may stand"
_IN_DOUBT = "a handler committed its batch's transaction and was cut short, so its effect may stand"


class AttemptResult(enum.Enum):
    NOT_RUN = enum.auto()  # the handler did not run, or its run does not count
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()  # and the message has attempts left
    DEAD = enum.auto()


@dataclass(slots=True)
class MessageAttempt:
    """One attempt at a message, from the mark on its row until its result is recorded."""

    pending: PendingMessage
    runs: int = 0
    """How many attempts the message has used up."""
    is_suspect: bool = False
    """Whether a process died in a batch that had this message."""
    result: AttemptResult = AttemptResult.NOT_RUN
    error: BaseException | str = ""
    was_interrupted: bool = False
    """Whether the transaction ended while the handler was running."""


@dataclass
class Plan:
    """What to do with the messages that were picked. Those in no list wait for a later pass."""

    attempts: list[MessageAttempt] = field(default_factory=list)
    """These are marked, and run now."""
    given_up: list[MessageAttempt] = field(default_factory=list)
    """These have just become dead letters, without running."""
    done: list[PendingMessage] = field(default_factory=list)
    """These are duplicates of messages that are done."""
    dead: list[PendingMessage] = field(default_factory=list)
    """These are duplicates of dead letters."""
    reused: list[PendingMessage] = field(default_factory=list)
    """These have the id of a message that is done or dead, but another body."""
    busy: list[PendingMessage] = field(default_factory=list)
    """Another worker is running these."""


class Inbox:
    """The inbox as one worker uses it. A mark with its own `token` never counts as a death."""

    def __init__(self, config: ConsumerConfig, token: str) -> None:
        self._config, self._token = config, token
        self.expires = 0
        """The uptime at which rows expire, as of the last `count_uptime`, or 0 before any."""
        self._uptime, self._counted_at = 0, time.monotonic()

    def mark_in_flight(self, db: Connection, messages: Sequence[PendingMessage]) -> Plan:
        """Decide which of these messages run now, and mark their rows in a commit of its own."""
        while True:
            try:
                return self._mark_if_all_new(db, messages) or self._mark_any(db, messages)
            except exc.IntegrityError as error:  # another consumer has just marked a duplicate
                if faults.fault_of(error) is not faults.Fault.DUPLICATE:
                    raise

    def claim(self, db: Connection, attempts: Sequence[MessageAttempt]) -> bool:
        """Lock the rows, first in the handlers' transaction. Roll that back if this is False."""
        ids = _ids(attempts)
        if db.dialect.name == "postgresql":
            db.exec_driver_sql(_FORBID_COMMIT)
            values = {"state": state_after(Event.FINISH), "token": self._token}
            return db.execute(_UPDATE_CLAIMABLE, values | as_array(ids)).rowcount == len(ids)
        return len(_LOCK_CLAIMABLE(db, ids).all()) == len(ids) and bool(
            _UPDATE(db, ids, state=state_after(Event.CLAIM), token=self._token).rowcount
        )

    def seal(self, db: Connection, attempts: Sequence[MessageAttempt]) -> None:
        """Write the attempts' results, last in the handlers' transaction."""
        if db.dialect.name == "postgresql":
            db.exec_driver_sql(_ALLOW_COMMIT)
        else:
            succeeded = _ids(each for each in attempts if each.result is AttemptResult.SUCCEEDED)
            _UPDATE(db, succeeded, state=state_after(Event.FINISH))
        self._unmark(db, [each for each in attempts if each.result is not AttemptResult.SUCCEEDED])

    def record(self, db: Connection, attempts: Sequence[MessageAttempt]) -> set[bytes]:
        """Write results that no transaction sealed. Return the ids of locked rows, to try again."""
        if not self._config.is_atomic and all(
            a.result is AttemptResult.SUCCEEDED for a in attempts
        ):
            # The usual case needs one statement, as such a group keeps no row locked for long.
            values = self._values_after(attempts[0])
            _UPDATE_OURS(db, _ids(attempts), p_token=self._token, **values)
            return set()
        ours = [row.id for row in _READ(db, _ids(attempts)) if self._is_ours(row)]
        locked, committed, others = _lock_free_rows(db, ours), [], []
        for attempt in attempts:
            if not ((row := locked.get(attempt.pending.inbox_id)) and self._is_ours(row)):
                continue
            # A claim outlives its transaction only if a handler has committed that by force.
            if permits(Event.FINISH, row.state) and attempt.was_interrupted:
                others.append(_given_up(attempt.pending, row.runs + 1, _COMMITTED))
            elif permits(Event.FINISH, row.state) and attempt.result is AttemptResult.SUCCEEDED:
                committed.append(row.id)
            else:
                others.append(attempt)
        _UPDATE(db, committed, state=state_after(Event.FINISH))
        self._unmark(db, others)
        return {*ours} - {*locked}

    def count_uptime(self, db: Connection, interval: float, is_connected: bool) -> None:
        """Read the group's uptime and advance it. Call it about every `interval` seconds.

        Rows expire by the group's uptime. By the calendar, a group that came back from a long
        outage would delete the rows of the very messages that the broker is about to deliver again.
        """
        config, group = self._config, GROUPS.c
        is_this_group = group.id == config.group_id
        times = select(group.uptime, group.seen_at, clock()).where(is_this_group)
        if not (found := db.execute(times).first()):
            writer = texts.TextWriter(db)
            row = {"id": config.group_id, "uptime": 0, "seen_at": clock()}
            row |= {
                "name": writer.value(config.group),
                "topic": writer.value(writer.fitted(config.topic)),
            }
            dialects.acquire_sqlite_write_lock(db)
            db.execute(upserting(db, GROUPS, [row]))
            found = db.execute(times).one()
        self._uptime, seen_at, now = found
        later = self._uptime + int(min(max(now - seen_at, 0), 2 * interval) * 1000) * is_connected
        # A relay resends a message for up to `retention` after its first try.
        self.expires = later + int(2 * (config.retention + interval) * 1000)
        self._counted_at = time.monotonic()
        if is_connected:
            dialects.acquire_sqlite_write_lock(db)
            # If the uptime has changed, another consumer has just counted the same time.
            advance = GROUPS.update().where(is_this_group, group.uptime == self._uptime)
            if db.execute(advance.values(uptime=later, seen_at=clock())).rowcount:
                self._uptime = later

    def sweep(self, db: Connection) -> bool:
        """Delete some expired rows, in a transaction. Return whether more are left."""
        given = {"p_group": self._config.group_id, "p_now": self._uptime, "p_limit": SWEPT_AT_ONCE}
        delete_each(db, _c.id, ids := db.scalars(_LOCK_EXPIRED, given).all())
        return len(ids) == SWEPT_AT_ONCE

    def _mark_if_all_new(self, db: Connection, messages: Sequence[PendingMessage]) -> Plan | None:
        """On PostgreSQL, do the usual case in one statement: none of the messages has a row."""
        if db.dialect.name != "postgresql" or (plan := self._plan(messages, {}, ())).given_up:
            return None
        bodies = {each.pending.inbox_id: each.pending.fingerprint for each in plan.attempts}
        given = _as_arrays(bodies) | _as_parameters(self._mark_for(plan.attempts))
        return plan if db.execute(_INSERT_IF_ALL_NEW, given).rowcount else None

    def _mark_any(self, db: Connection, messages: Sequence[PendingMessage]) -> Plan:
        with transaction(db):
            rows = {row.id: row for row in _READ(db, [each.inbox_id for each in messages])}
            unsettled = [id_ for id_, row in rows.items() if permits(Event.MARK_ALONE, row.state)]
            rows |= (locked := _lock_free_rows(db, unsettled))
            plan = self._plan(messages, rows, {*unsettled} - {*locked})
            for attempts in filter(None, (plan.attempts, plan.given_up)):
                mark = self._mark_for(attempts)
                bodies = {each.pending.inbox_id: each.pending.fingerprint for each in attempts}
                if new := {id_: body for id_, body in bodies.items() if id_ not in rows}:
                    _insert(db, new, mark)
                if known := [id_ for id_ in bodies if id_ in rows]:
                    _MARK(db, known, **mark)
                # A row stands for the body that is about to run.
                if other := [id_ for id_ in known if rows[id_].fingerprint != bodies[id_]]:
                    each = sa.case(*((_c.id == id_, bodies[id_]) for id_ in other))
                    setting = INBOX.update().where(_c.id.in_(other))
                    db.execute(
                        by_primary_key(setting.values(fingerprint=sa.cast(each, sa.BigInteger)))
                    )
            self._unmark(db, plan.given_up)
            return plan

    def _plan(
        self,
        messages: Sequence[PendingMessage],
        rows: dict[bytes, AnyRow],
        locked_by_others: Collection[bytes],
    ) -> Plan:
        config, plan, is_full = self._config, Plan(), False
        held_keys: set[object] = set()
        grace = _CLAIM_GRACE_SECONDS if config.is_atomic else MARK_LEASE_SECONDS
        for pending in messages:
            row = rows.get(pending.inbox_id, _NO_ROW)
            _, state, token, runs, is_suspect, body, marked_at, now = row
            if not permits(Event.MARK_ALONE, state):
                is_reused = len({body, pending.fingerprint} - {None}) > 1
                duplicates = plan.done if state == State.DONE else plan.dead
                (plan.reused if is_reused else duplicates).append(pending)
                continue
            key, has_others_mark = pending.order_key, state in MARKED and token != self._token
            is_fresh = has_others_mark and now < marked_at + grace
            if is_fresh or pending.inbox_id in locked_by_others:
                plan.busy.append(pending)
                held_keys.add(key)
                continue
            if has_others_mark and state == State.ALONE:
                # It killed its process, so the earlier death that made it a suspect counts too.
                runs, is_suspect = runs + 1 + is_suspect, False
            is_suspect = bool(is_suspect or (has_others_mark and state == State.BATCHED))
            cause = _KILLED if runs >= config.attempts else pending.fault
            if (cause := _IN_DOUBT if state == State.CLAIMED else cause) is not None:
                plan.given_up.append(_given_up(pending, runs, cause))
            elif not is_full and (key is None or key not in held_keys):
                # A message that must run alone ends the plan. With one attempt each must, as a
                # suspect's second run would be one too many.
                is_full = bool(runs or is_suspect or pending.must_run_alone or config.attempts == 1)
                if not (is_full and plan.attempts):
                    plan.attempts.append(MessageAttempt(pending, runs, is_suspect))
        return plan

    def _mark_for(self, attempts: Sequence[MessageAttempt]) -> dict[str, object]:
        return {
            "group_id": self._config.group_id,
            "state": state_after(Event.MARK_ALONE if len(attempts) == 1 else Event.MARK_BATCH),
            "token": self._token,
            "runs": attempts[0].runs,
            "suspect": attempts[0].is_suspect,
            # Others may have counted uptime since we did, but no faster than time passes.
            "expires": self.expires + int((time.monotonic() - self._counted_at) * 1000),
        }

    def _is_ours(self, row: AnyRow) -> bool:
        return row.token == self._token and permits(Event.REOPEN, row.state)

    def _unmark(self, db: Connection, attempts: Sequence[MessageAttempt]) -> None:
        """Reopen or give up on rows that this transaction has locked, as their results say."""
        alike: dict[tuple[tuple[str, object], ...], list[MessageAttempt]] = {}
        for each in attempts:
            alike.setdefault(tuple(self._values_after(each).items()), []).append(each)
        for values, some in alike.items():
            _UPDATE(db, _ids(some), **dict(values))
        if dead := [each for each in attempts if each.result is AttemptResult.DEAD]:
            letter_of = self._config.dead_letter_of
            dead_letters.save_all(db, [letter_of(a.pending, a.error, a.runs) for a in dead])

    def _values_after(self, attempt: MessageAttempt) -> dict[str, object]:
        result = attempt.result
        state = state_after(Event.GIVE_UP if result is AttemptResult.DEAD else Event.REOPEN)
        if result in (AttemptResult.FAILED, AttemptResult.DEAD):
            return {"state": state, "runs": attempt.runs, "suspect": False}
        if result is AttemptResult.SUCCEEDED and not self._config.is_atomic:
            # At least once, the row only counted attempts, so the next sweep may delete it.
            return {"state": state, "runs": 0, "suspect": False, "expires": 0}
        return {"state": state}


def renew_marks(db: Connection, ids: Sequence[bytes]) -> None:
    if ids:
        _MARK(db, ids)


def _insert(db: Connection, bodies: dict[bytes, int | None], mark: dict[str, object]) -> None:
    """Add marked rows with these ids and fingerprints, in one round trip with any driver."""
    match dialects.family(db.dialect):
        case "postgresql":
            db.execute(_INSERT_FROM_ARRAYS, _as_arrays(bodies) | _as_parameters(mark))
        case "mysql":
            db.execute(_INSERT_FROM_LIST, {"p_rows": [*bodies.items()]} | _as_parameters(mark))
        case _:
            db.execute(_INSERT, [{"id": id_, "fingerprint": bodies[id_]} | mark for id_ in bodies])


def _as_arrays(bodies: dict[bytes, int | None]) -> dict[str, object]:
    numbers = ",".join("NULL" if body is None else f"{body:d}" for body in bodies.values())
    return {"p_bodies": f"{{{numbers}}}", **as_array(list(bodies))}


def _as_parameters(mark: dict[str, object]) -> dict[str, object]:
    return {f"p_{name}": value for name, value in mark.items()}


def _lock_free_rows(db: Connection, ids: Sequence[bytes]) -> dict[bytes, AnyRow]:
    """Lock and return those of the rows that nobody else has locked."""
    return {row.id: row for row in _LOCK(db, ids)} if ids else {}


def _given_up(pending: PendingMessage, runs: int, cause: BaseException | str) -> MessageAttempt:
    return MessageAttempt(pending, runs, result=AttemptResult.DEAD, error=cause)


def _ids(attempts: Iterable[MessageAttempt]) -> list[bytes]:
    return [attempt.pending.inbox_id for attempt in attempts]


_c = INBOX.c
_ROW = select(_c.id, _c.state, _c.token, _c.runs, _c.suspect, _c.fingerprint, _c.marked_at, clock())
_NO_ROW = (None, State.OPEN, "", 0, False, None, 0.0, 0.0)
_IS_CLAIMABLE = rows_permitting(Event.CLAIM)


def _skipping_locked(query: Any) -> Any:
    return by_primary_key(query).with_for_update(skip_locked=True)


_READ = BulkStatement(_c.id, _ROW.where)
_LOCK = BulkStatement(_c.id, lambda rows: _skipping_locked(_ROW.where(rows)))
_LOCK_CLAIMABLE = BulkStatement(
    _c.id, lambda rows: _skipping_locked(select(_c.id).where(rows, _IS_CLAIMABLE))
)
_UPDATE = BulkStatement(_c.id, lambda rows: by_primary_key(INBOX.update().where(rows)))
_OURS = INBOX.update().where(_c.token == bindparam("p_token"), rows_permitting(Event.REOPEN))
_UPDATE_OURS = BulkStatement(_c.id, lambda rows: by_primary_key(_OURS.where(rows)))
_MARK = BulkStatement(
    _c.id, lambda rows: by_primary_key(INBOX.update().where(rows)).values(marked_at=clock())
)
_INSERT = INBOX.insert().values(marked_at=clock())
_MARK_COLUMNS = ("group_id", "state", "token", "runs", "suspect", "expires")
_MARK_VALUES = clock(), *(bindparam(f"p_{name}", type_=_c[name].type) for name in _MARK_COLUMNS)
_NEW_COLUMNS = ["id", "fingerprint", "marked_at", *_MARK_COLUMNS]
_LISTED = listed_rows("id", "fingerprint")
_INSERT_FROM_LIST = INBOX.insert().from_select(_NEW_COLUMNS, select(*_LISTED.c, *_MARK_VALUES))
_LOCK_EXPIRED = (
    by_index(select(_c.id), INBOX, "onceward_inbox_expires")
    .where(_c.group_id == bindparam("p_group"), _c.expires < bindparam("p_now"))
    .order_by(_c.expires)
    .limit(bindparam("p_limit"))
    .with_for_update(skip_locked=True)
)

# PostgreSQL's most frequent statements look each id up by itself. Given a list, it would scan a
# table of up to ten thousand rows.
_EACH_ID = func.unnest(array_of(_c.id)).table_valued("id").render_derived()
_CTID: sa.ColumnElement[object] = sa.literal_column("ctid")
_FIND_CTID = select(_CTID).select_from(INBOX).where(_c.id == _EACH_ID.c.id).correlate(_EACH_ID)
_NEW_ROWS = select(
    func.unnest(array_of(_c.id)),
    func.unnest(sa.cast(bindparam("p_bodies", type_=sa.String), sa.ARRAY(sa.BigInteger))),
    *_MARK_VALUES,
)
_INSERT_FROM_ARRAYS = INBOX.insert().from_select(_NEW_COLUMNS, _NEW_ROWS)
_ROWS_IF_ALL_NEW = _NEW_ROWS.where(
    ~sa.exists().select_from(_EACH_ID).where(_FIND_CTID.scalar_subquery().is_not(None)),
    # A mark need only outlive this process, and not the server.
    func.set_config("synchronous_commit", "off", sa.true()) == "off",
)
_INSERT_IF_ALL_NEW = (
    INBOX.insert()
    .from_select(_NEW_COLUMNS, _ROWS_IF_ALL_NEW)
    .execution_options(preserve_rowcount=True)
)
_LOCK_CTID = _FIND_CTID.where(_IS_CLAIMABLE).with_for_update(skip_locked=True).scalar_subquery()
_LOCKED_CTIDS = func.array(select(_LOCK_CTID).select_from(_EACH_ID).scalar_subquery())
_UPDATE_CLAIMABLE = INBOX.update().where(sa.any_(_LOCKED_CTIDS) == _CTID)
# A commit reads this cursor to its end, and fails on the unknown setting.
_FORBID_COMMIT = (
    "DECLARE onceward_guard CURSOR WITH HOLD FOR "
    "SELECT current_setting('onceward: a handler must not commit its transaction')"
)
_ALLOW_COMMIT = "CLOSE onceward_guard"
