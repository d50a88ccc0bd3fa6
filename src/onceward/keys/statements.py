"""The table of keys, and the life cycle's transitions as SQL."""

import functools
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    DateTime,
    Executable,
    Float,
    LargeBinary,
    MetaData,
    Select,
    String,
    Table,
    Text,
    and_,
    bindparam,
    case,
    delete,
    false,
    func,
    insert,
    literal,
    literal_column,
    null,
    or_,
    select,
    true,
    type_coerce,
    union_all,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.sql.dml import UpdateBase

from onceward.keys.large_results import MAX_INLINE
from onceward.keys.lifecycle import STARTING, TRANSITIONS, Event, State, Who
from onceward.keys.records import LEASE_LAPSED, Search
from onceward.storage.sql.columns import BLOB, Instant, clock

# Further off than any record's times, and within every database's range.
_MAX_SPAN, _MAX_TIMESTAMP = 1e10, 1e11

KEYS = Table(
    "onceward_keys",
    MetaData(),
    Column("id", BLOB, primary_key=True),
    Column("name", Text),
    Column("key", Text),
    Column("state", String),
    Column("token", String),
    Column("fingerprint", String),
    Column("credentials", String),
    Column("error", Text),
    Column("started_at", Instant),
    Column("updated_at", Instant),
    Column("lease_until", Instant),
    Column("expires_at", Instant),
    Column("result", BLOB),
)


def _word(state: State) -> ColumnElement[str]:
    return literal_column(f"'{state}'", String)


def _given(column: str) -> ColumnElement[Any]:
    return bindparam(f"p_{column}", type_=KEYS.c[column].type)


# 0.5.0 gave running and unknown records an expiry too, but they are kept until they are settled.
_MAY_EXPIRE = or_(*(KEYS.c.state == _word(state) for state in (State.DONE, State.WITHDRAWN)))
STATE = case(
    (and_(KEYS.c.expires_at <= clock(), _MAY_EXPIRE), _word(State.ABSENT)),
    (KEYS.c.lease_until <= clock(), _word(State.LAPSED)),
    else_=KEYS.c.state,
)
_THE_ROW = KEYS.c.id == _given("id")
_IS_DONE = KEYS.c.state == _word(State.DONE)


def listing() -> Select[Any]:
    """The columns of a `Record`, in its order, but for the result."""
    c = KEYS.c
    identity = (c.id, c.name, c.key, c.fingerprint, c.credentials)
    times = (c.started_at, c.updated_at, c.lease_until, c.expires_at, clock())
    return select(*identity, STATE, c.token, *times, c.error)


def matching(search: Search, family: str) -> Executable:
    """The ids of the records that a search wants, in a form that lets it use its indexes."""
    c, filters = KEYS.c, []
    if search.since is not None:
        filters.append(c.updated_at >= _moment(search.since, family))
    if search.key is not None:
        texts = sorted(search.key_texts)
        filters += [c.key.in_(texts), STATE.in_(list(map(_word, search.states)))]
        if family == "postgresql":
            filters.append(func.hashtext(c.key).in_([func.hashtext(text) for text in texts]))
        if search.name is not None:  # not the bare column, whose index would be the wrong one
            filters.append(c.name.concat("") == search.name)
        return select(c.id).where(*filters).limit(search.limit)
    if search.name is not None:
        filters.append(c.name == search.name)

    def first_in(state: State) -> Select[Any]:
        stored = State.RUNNING if state is State.LAPSED else state
        # A planner takes `STATE = x` to hold for few rows, and would then sort the whole table.
        not_another = STATE.not_in([_word(other) for other in State if other is not state])
        query = select(c.id).where(c.state == _word(stored), *filters, not_another)
        if search.error and state is State.UNKNOWN:
            position = func.strpos if family == "postgresql" else func.instr
            query = query.where(position(c.error, search.error) > 0)
        elif search.error and not (state is State.LAPSED and search.error in LEASE_LAPSED):
            query = query.where(false())
        if search.limit:
            order = c.started_at if state is State.RUNNING else c.updated_at.desc()
            query = query.order_by(order).limit(search.limit)
        return select(query.subquery())

    # One statement, so that a key which changes its state meanwhile is found exactly once.
    return union_all(*map(first_in, search.states))


def _moment(since: datetime | timedelta, family: str) -> ColumnElement[Any]:
    if isinstance(since, timedelta):
        return clock(literal(-min(since.total_seconds(), _MAX_SPAN), Float))
    moment = datetime.fromtimestamp(min(max(since.timestamp(), 0), _MAX_TIMESTAMP), UTC)
    if family == "postgresql":
        return literal(moment, DateTime(timezone=True))
    precision = "milliseconds" if family == "sqlite" else "microseconds"
    return literal(moment.replace(tzinfo=None).isoformat(" ", precision))


@functools.cache
def reading(*, locking: bool) -> Select[Any]:
    """A record with its result, and whether that was left out for its size."""
    is_large = and_(_IS_DONE, func.length(KEYS.c.result) > literal_column(str(MAX_INLINE)))
    result = case((is_large, null()), else_=KEYS.c.result)
    query = listing().add_columns(type_coerce(result, LargeBinary), is_large).where(_THE_ROW)
    return query.with_for_update(read=True) if locking else query


@functools.cache
def reading_result(*, locking: bool) -> Select[Any]:
    query = select(KEYS.c.result).where(_THE_ROW, _IS_DONE, KEYS.c.token == _given("token"))
    return query.with_for_update(read=True) if locking else query


def _values(event: Event) -> dict[str, Any]:
    target = TRANSITIONS[event].target
    running = target is State.RUNNING
    values = {
        "state": _word(target),
        "token": _given("token"),
        "updated_at": clock(),
        "lease_until": clock(bindparam("p_lease", type_=Float)) if running else null(),
        "expires_at": clock(bindparam("p_life", type_=Float)),
        "error": _given("error") if target is State.UNKNOWN else null(),
    }
    if event is not Event.RENEW:
        values["result"] = null() if target is State.WITHDRAWN else _given("result")
    if target is State.DONE:  # a stored response may need its key abbreviated
        values["key"] = _given("key")
    if event not in (Event.RENEW, Event.SEAL):
        values |= {column: _given(column) for column in ("fingerprint", "credentials")}
    return values | ({"started_at": clock()} if event in STARTING else {})


@functools.cache
def inserting(event: Event, family: str) -> UpdateBase:
    """Write the record if there is no row. On MySQL, a row that is there is an error."""
    values = _values(event) | {column: _given(column) for column in ("id", "name", "key")}
    values["started_at"] = clock()
    if family == "mysql":
        return insert(KEYS).values(values)
    start: Any = (postgresql if family == "postgresql" else sqlite).insert(KEYS)
    return start.values(values).on_conflict_do_nothing().execution_options(preserve_rowcount=True)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def inserting_as_text(table: str) -> tuple[str, list[str]]:
    """Return PostgreSQL's plain INSERT of a done record, and the names of its $ values."""
    dialect = postgresql.base.PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    compiled: Any = inserting(Event.FINISH, "mysql").compile(dialect=dialect)
    return compiled.string.replace(KEYS.name, table, 1), compiled.positiontup


@functools.cache
def changing(event: Event) -> UpdateBase:
    """Change the row if the life cycle permits."""
    sources, target = TRANSITIONS[event]
    holds = {
        Who.OWNER: KEYS.c.token == _given("token"),
        Who.STRANGER: KEYS.c.token != _given("token"),
        Who.SEEN: KEYS.c.token == bindparam("p_seen", type_=String),
    }
    permitted = or_(
        *(
            and_(
                STATE.in_([_word(state) for state in sources if sources[state] == who]),
                true() if who == Who.ANYONE else or_(*(holds[one] for one in who)),
            )
            for who in dict.fromkeys(sources.values())
        )
    )
    where = (_THE_ROW, permitted)
    if target is State.ABSENT:
        return delete(KEYS).where(*where)
    return update(KEYS).where(*where).values(_values(event))
