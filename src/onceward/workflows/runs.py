"""The SQL table of runs, and the statements on it."""

import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import Column, ColumnElement, Connection, bindparam, exc, func, or_, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.sql.dml import UpdateBase

from onceward.keys import lifecycle as keys
from onceward.keys import rows
from onceward.keys.identity import Identity, digest, readable
from onceward.storage.sql import batches, dialects, faults, schema
from onceward.storage.sql.bulk import by_index, by_primary_key
from onceward.storage.sql.columns import BLOB, Instant, clock
from onceward.storage.sql.sweep import Sweeper
from onceward.workflows.lifecycle import ACTIVE, ENDED, STUCK, State

RUNS = sa.Table(
    "onceward_runs",
    sa.MetaData(),
    Column("id", BLOB, primary_key=True),
    Column("name", sa.Text),
    Column("key", sa.Text),
    Column("fingerprint", sa.String),
    Column("credentials", sa.String),
    Column("state", sa.String),
    Column("token", sa.String),
    Column("attempts", sa.Integer),  # the finisher's, in the present direction
    Column("steps", sa.Text),  # JSON: see `Entry`
    Column("schema_name", sa.Text),  # PostgreSQL's current schema when it began
    Column("reason", sa.Text),  # why it is undone
    Column("failure", sa.Text),  # how its last attempt failed
    Column("blocked_by", BLOB),  # the unknown key that it is stuck on
    Column("started_at", Instant),
    Column("lease_until", Instant),
    Column("due_at", Instant),  # when the finisher may take it, or else when it ended or got stuck
    Column("expires_at", Instant),
    Column("arguments", BLOB),
    Column("result", BLOB),
)
SWEEPER = Sweeper(RUNS)

_c = RUNS.c
_MAX_REASON_LENGTH = 1000


class Entry(msgspec.Struct, array_like=True):
    """A step that has been tried. Its record among the keys says what came of that."""

    name: str
    is_call: bool
    has_undo: bool
    is_dropped: bool = False
    """Whether an operator has said that the run may end without reaching it."""


class Row(msgspec.Struct):
    """A run as its store has it. Times are seconds since the epoch, by the store's clock."""

    identity: Identity
    state: State = State.OPEN
    token: str = ""
    attempts: int = 0
    steps: list[Entry] = []
    schema_name: str | None = None
    reason: str | None = None
    failure: str | None = None
    blocked_by: bytes | None = None
    started_at: float = 0.0
    lease_until: float | None = None
    due_at: float = 0.0
    expires_at: float | None = None
    read_at: float = 0.0
    arguments: bytes | None = None
    result: bytes | None = None
    read_in: str | None = None
    """The current schema of the connection that read it."""

    @property
    def is_held(self) -> bool:
        return self.lease_until is not None and self.lease_until > self.read_at

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= self.read_at

    def note_abort(self, reason: str, result: bytes) -> None:
        """`result` is what repeats get once the run is undone."""
        self.reason = readable(reason[:_MAX_REASON_LENGTH].encode("utf-8", "backslashreplace"))
        self.result = result

    def step(self, name: str, fingerprint: str = "", *, is_undo: bool = False) -> Identity:
        """Return the identity of a step's key, or of its undo's."""
        run, suffix = self.identity, "/undo" * is_undo
        id_ = digest("step", run.id, name, is_undo)
        return Identity(id_, f"{run.name}/{name}{suffix}", run.key, fingerprint)

    def step_ids(self) -> list[bytes]:
        is_undone = self.reason is not None
        names = [(each.name, undo) for each in self.steps for undo in {False, is_undone}]
        return [self.step(name, is_undo=is_undo).id for name, is_undo in names]


def start(connection: Connection, row: Row, lease: float) -> bool:
    """Insert a new run, unless it exists or another transaction is inserting it. Do not wait."""
    family, identity = dialects.family(connection.dialect), row.identity
    given = {f"p_{name}": getattr(identity, name) for name in identity.__struct_fields__}
    given |= {"p_token": row.token, "p_lease": lease, "p_arguments": row.arguments}
    if family == "postgresql":
        lock = digest("run", schema.schema_of(connection), identity.id)[:8]
        given["p_lock"] = int.from_bytes(lock, signed=True)
        inserting = batches.bind(connection, _inserting(family), given, _STARTING)
        count, row.schema_name = batches.send(connection, [inserting], fetch=True)
        return bool(count == "1")
    if family == "sqlite":
        return rows.write_compiled(connection, _inserting(family), given) > 0
    try:
        if rows.can_write_without_waiting(connection):
            prefix = dialects.WITHOUT_LOCK_WAIT
            return rows.write_compiled(connection, _inserting(family), given, prefix) > 0
        with dialects.mysql_without_lock_waits(connection, identity.id) as may_insert:
            return may_insert and rows.write_compiled(connection, _inserting(family), given) > 0
    except exc.DBAPIError as error:
        if faults.fault_of(error) not in (faults.Fault.DUPLICATE, faults.Fault.LOCKED):
            raise
        return False


def take(connection: Connection, id_: bytes, token: str, lease: float, *, if_due: bool) -> bool:
    """Take the lease of a run that has not ended, and that nobody holds."""
    given = {"p_id": id_, "p_token": token, "p_lease": lease}
    return connection.execute(_TAKE_IF_DUE if if_due else _TAKE, given).rowcount > 0


def saving(
    row: Row, *, lease: float | None = None, due: float = 0, life: float | None = None
) -> tuple[UpdateBase, dict[str, Any]]:
    """Return the UPDATE of a row that still has our token. The times are in seconds from now."""
    given = {f"p_{name}": getattr(row, name) for name in _SAVED}
    given |= {"p_id": row.identity.id, "p_token": row.token, "p_state": str(row.state)}
    given |= {"p_steps": _steps_as_json(row.steps), "p_lease": lease, "p_life": life}
    given["p_due"] = lease or due
    return _END if row.state in ENDED else _SAVE, given


def set_lease(
    connection: Connection, id_: bytes, token: str, lease: float | None, due: float
) -> None:
    """Renew the lease, or with None give it up. This does nothing once it is another's."""
    dialects.acquire_sqlite_write_lock(connection)
    connection.execute(_SET_LEASE, {"p_id": id_, "p_token": token, "p_lease": lease, "p_due": due})


def delete_if_expired(connection: Connection, id_: bytes) -> None:
    connection.execute(RUNS.delete().where(_HAS_ID, _c.expires_at <= clock()), {"p_id": id_})


def read(connection: Connection, id_: bytes) -> Row | None:
    query = _READ_WITH_SCHEMA if connection.dialect.name == "postgresql" else _READ
    found = connection.execute(query, {"p_id": id_}).first()
    return _row_of(found) if found else None


def find(connection: Connection, *conditions: Any, limit: int | None = None) -> list[Row]:
    """Return the runs that meet the conditions, latest first, without arguments and results."""
    query = _LISTING.where(_IS_KEPT, *conditions).order_by(_c.due_at.desc()).limit(limit)
    return [_row_of(each) for each in connection.execute(query)]


def due(connection: Connection, names: Collection[str], within: float, limit: int) -> list[Any]:
    """Return the names and ids of runs for a finisher to take, now or within so many seconds.

    It reads only unfinished runs, however many have ended.
    """
    given = {"p_names": [*names], "p_due": within, "p_limit": limit}
    return [tuple(row) for query in _DUE for row in connection.execute(query, given)]


def overdue(connection: Connection, seconds: float) -> dict[str, int]:
    """Count, by their names, the runs that a finisher should have taken so long ago."""
    counts = select(_c.name, func.count()).where(_is_in(ACTIVE), _c.due_at <= clock(-seconds))
    return dict(connection.execute(_by_state(counts).group_by(_c.name)).all())


def totals(connection: Connection) -> list[tuple[str, str, int, float]]:
    """Return the name, the state, the count and the greatest age of the runs that are not done."""
    wanted = _is_in([state for state in State if state is not State.DONE])
    query = select(_c.name, _c.state, func.count(), func.min(_c.started_at), clock()).where(wanted)
    found = connection.execute(_by_state(query).where(_IS_KEPT).group_by(_c.name, _c.state))
    return [(name, state, count, max(now - first, 0)) for name, state, count, first, now in found]


def _steps_as_json(steps: Sequence[Entry]) -> str:
    """Write them as ASCII, which every connection's charset carries."""
    text = msgspec.json.encode(steps).decode()
    return text if text.isascii() else json.dumps(json.loads(text))


def _row_of(found: Sequence[Any]) -> Row:
    state, token, attempts, steps, *rest = found[5:]
    entries = msgspec.json.decode(steps, type=list[Entry])
    return Row(Identity(*found[:5]), State(state), token, attempts, entries, *rest)


def _is_in(states: Collection[str], column: Any = _c.state) -> ColumnElement[bool]:
    """The states are literals, so that a prepared statement is planned on the index."""
    return column.in_([sa.literal_column(f"'{state}'", sa.String) for state in states])  # type: ignore[no-any-return]


def _by_state(query: Any) -> Any:
    return by_index(query, RUNS, "onceward_runs_due_at")


def _parameter(column: str) -> ColumnElement[Any]:
    return bindparam(f"p_{column}", type_=_c[column].type)


def _from_now(name: str) -> ColumnElement[Any]:
    return clock(bindparam(f"p_{name}", type_=sa.Float))


@functools.cache
def _inserting(family: str) -> UpdateBase:
    given = ("id", "name", "key", "fingerprint", "credentials", "token", "arguments")
    values: dict[str, Any] = {name: _parameter(name) for name in given}
    values |= {"lease_until": _from_now("lease"), "due_at": _from_now("lease")}
    literals = {"state": f"'{State.OPEN}'", "attempts": "0", "steps": "'[]'"}
    values |= {name: sa.literal_column(text) for name, text in literals.items()}
    values["started_at"] = clock()
    if family == "mysql":
        return RUNS.insert().values(values)
    if family == "sqlite":
        return sqlite.insert(RUNS).values(values).on_conflict_do_nothing()
    values["schema_name"] = func.current_schema()
    # Without the lock, ON CONFLICT would wait for a duplicate's transaction.
    is_locked = func.pg_try_advisory_xact_lock(bindparam("p_lock", type_=sa.BigInteger))
    selected = select(*values.values()).where(is_locked)
    return postgresql.insert(RUNS).from_select([*values], selected).on_conflict_do_nothing()


_HAS_ID = _c.id == _parameter("id")
_UPDATE = by_primary_key(RUNS.update()).where(_HAS_ID)
_IS_KEPT = or_(_c.expires_at.is_(None), _c.expires_at > clock())
_IS_FREE = or_(_c.lease_until.is_(None), _c.lease_until <= clock())
_IS_UNBLOCKED = sa.and_(
    _is_in(STUCK),
    _c.blocked_by.is_not(None),
    ~sa.exists().where(
        rows.KEYS.c.id == _c.blocked_by,
        _is_in((keys.State.RUNNING, keys.State.UNKNOWN), rows.KEYS.c.state),
    ),
)
_TAKE = _UPDATE.where(_is_in((*ACTIVE, *STUCK)), _IS_FREE).values(
    token=_parameter("token"), lease_until=_from_now("lease"), due_at=_from_now("lease")
)
_TAKE_IF_DUE = _TAKE.where(or_(_is_in(ACTIVE) & (_c.due_at <= clock()), _IS_UNBLOCKED))
_TIMES = {"lease_until": _from_now("lease"), "due_at": _from_now("due")}
_OURS = _UPDATE.where(_c.token == _parameter("token")).values(_TIMES)
_SET_LEASE = _OURS.where(_c.lease_until.is_not(None))
_SAVED = ("attempts", "reason", "failure", "blocked_by", "result")
_SAVE = _OURS.values({name: _parameter(name) for name in ("state", "steps", *_SAVED)})
_END = _SAVE.values(expires_at=_from_now("life"), arguments=sa.null())
_LISTING = select(*(each for each in _c if each.name not in ("arguments", "result")), clock())
_READ = _LISTING.add_columns(_c.arguments, _c.result).where(_HAS_ID)
_READ_WITH_SCHEMA = _READ.add_columns(sa.cast(func.current_schema(), sa.Text))
_STARTING = "WITH new AS ({} RETURNING 1) SELECT count(*)::text, current_schema()::text FROM new"
_NAMED = _by_state(select(_c.name, _c.id)).where(_c.name.in_(bindparam("p_names", expanding=True)))
_FIRST = _NAMED.order_by(_c.due_at).limit(bindparam("p_limit", type_=sa.Integer))
_DUE = (
    _FIRST.where(_is_in(ACTIVE), _c.due_at <= _from_now("due")),
    _FIRST.where(_IS_UNBLOCKED, _IS_FREE),
)
