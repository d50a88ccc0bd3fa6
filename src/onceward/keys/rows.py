"""The SQL table of keys, and how a command is applied to it, on any connection.

The functions that take a connection come first. Their statements follow, which are made from the
life cycle's table, and then those of an operator's search.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    DateTime,
    Dialect,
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
    exc,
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
from sqlalchemy.util import await_only, greenlet_spawn

from onceward.keys.identity import Identity
from onceward.keys.large_results import MAX_INLINE, Transfers
from onceward.keys.lifecycle import STARTING, TRANSITIONS, Event, Holder, State
from onceward.keys.records import LEASE_LAPSED, Command, Record, Search
from onceward.keys.stored import not_stored
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.storage.sql import dialects, faults
from onceward.storage.sql.batches import Bound, as_text, bind, sqlalchemys_errors
from onceward.storage.sql.bulk import update_owned
from onceward.storage.sql.columns import BLOB, Instant, clock
from onceward.storage.sql.sweep import Sweeper

# These are further off than any record's times, and within every database's range.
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

SWEEPER = Sweeper(KEYS)
_Given = Callable[[str], ColumnElement[Any]]
"""Returns the expression for one of a command's values, by its name in `parameters` less "p_"."""
_OTHER_TYPES: dict[str, Any] = {"lease": Float, "life": Float, "seen": String}
# These two are keyed by dialect object, which an engine shares only with its copies.
_downloads: weakref.WeakKeyDictionary[Dialect, Transfers] = weakref.WeakKeyDictionary()
_Compiled = tuple[str, list[tuple[str, Callable[[Any], Any] | None]]]
_compiled_statements: weakref.WeakKeyDictionary[Dialect, dict[UpdateBase, _Compiled]] = (
    weakref.WeakKeyDictionary()
)


def _literal(state: State) -> ColumnElement[str]:
    return literal_column(f"'{state}'", String)


def _parameter(name: str) -> ColumnElement[Any]:
    return bindparam(f"p_{name}", type_=_OTHER_TYPES.get(name) or KEYS.c[name].type)


# 0.5.0 gave running and unknown records an expiry too, but they are kept until they are settled.
_MAY_EXPIRE = or_(*(KEYS.c.state == _literal(state) for state in (State.DONE, State.WITHDRAWN)))
_STATE = case(
    (and_(KEYS.c.expires_at <= clock(), _MAY_EXPIRE), _literal(State.ABSENT)),
    (KEYS.c.lease_until <= clock(), _literal(State.LAPSED)),
    else_=KEYS.c.state,
)
_HAS_ID = KEYS.c.id == _parameter("id")
_DELETE = delete(KEYS).where(_HAS_ID)
_IS_DONE = KEYS.c.state == _literal(State.DONE)
INTERIM = type_coerce(case((_IS_DONE, null()), else_=KEYS.c.result), LargeBinary)
"""What a record holds in place of a result, if it is not done."""


def apply(connection: Connection, command: Command, *, locking: bool = False) -> Record | None:
    """Return None if the command was applied, or else the record in its way, less a large result.

    An absent record means that a claim has lost to another, whose row cannot be seen yet. Every
    write carries its own condition, so nothing depends on the reads between them.
    """
    event, family = command.event, dialects.family(connection.dialect)
    values = parameters(connection, command)

    def write(statement: UpdateBase) -> bool:
        try:
            return write_compiled(connection, statement, values) > 0
        except exc.IntegrityError as error:
            if faults.fault_of(error) is not faults.Fault.DUPLICATE:
                raise
            return False

    def insert() -> bool:
        return write(_insert_statement(event, family))

    def change() -> bool:
        return write(_change_statement(event))

    if insert() if event is Event.CLAIM else change():
        return None
    row = read_inline(connection, command.identity.id, locking=locking)
    record = row or absent(command)
    if not record.permits(command):
        return record
    if row and change():
        return None
    # There was no row, or the sweep has just taken an expired one.
    if absent(command).permits(command) and (insert() or (not row and change())):
        return None
    return read_inline(connection, command.identity.id, locking=locking) or absent(command)


def renew_all(connection: Connection, commands: Sequence[Command]) -> set[tuple[bytes, str]]:
    """Renew leases with a statement for each length of lease. Return the ids and tokens renewed."""
    alike: dict[tuple[float, float], list[Command]] = {}
    for command in commands:
        alike.setdefault((command.lease, command.keep), []).append(command)
    c, renewed = KEYS.c, set()
    new = {name: value for name, value in new_values(Event.RENEW).items() if name != "token"}
    is_held = _STATE.in_([*map(_literal, TRANSITIONS[Event.RENEW].sources)])
    for some in alike.values():
        tokens = {command.identity.id: command.token for command in some}
        renewed |= update_owned(
            connection, c.token, tokens, is_held, new, parameters(connection, some[0])
        )
    return renewed


def can_write_without_waiting(connection: Connection) -> bool:
    """Whether `write_compiled` takes WITHOUT_LOCK_WAIT as its prefix here."""
    return getattr(connection.dialect, "is_mariadb", False) and not _translates_schemas(connection)


def _translates_schemas(connection: Connection) -> bool:
    return bool(connection.get_execution_options().get("schema_translate_map"))


def insert_without_waiting(connection: Connection, command: Command) -> bool | None:
    """On MariaDB, write a claim if there is no row, or fail at once if another has its lock.

    Return None if that cannot be tried, and False if there is a row, which is then share-locked.
    """
    if not can_write_without_waiting(connection):
        return None
    statement, values = _insert_statement(command.event, "mysql"), parameters(connection, command)
    try:
        write_compiled(connection, statement, values, dialects.WITHOUT_LOCK_WAIT)
    except exc.IntegrityError:
        return False
    return True


def inserting(connection: Connection, command: Command, around: str) -> Bound:
    """For a batch on PostgreSQL: write the record, unless there is a row."""
    statement = _insert_statement(command.event, "postgresql")
    return bind(connection, statement, parameters(connection, command), around)


def changing(connection: Connection, command: Command) -> Bound:
    """For a batch on PostgreSQL: change the record, if the life cycle permits."""
    return bind(connection, _change_statement(command.event), parameters(connection, command))


def deleting(connection: Connection, id_: bytes) -> Bound:
    """For a batch on PostgreSQL: delete the record, whatever its state."""
    return bind(connection, _DELETE, {"p_id": id_})


def absent(command: Command) -> Record:
    return Record(command.identity, State.ABSENT)


def read(connection: Connection, id_: bytes) -> Record | None:
    """Read the record with its result."""
    record = read_inline(connection, id_)
    return record and with_result(connection, record)


def read_inline(connection: Connection, id_: bytes, *, locking: bool = False) -> Record | None:
    """Read the record, leaving out a large result."""
    row: Any = connection.execute(_read_statement(locking=locking), {"p_id": id_}).first()
    return inline_record(row) if row else None


def inline_record(row: Sequence[Any]) -> Record:
    """Return the record of a row of `inline_listing`."""
    record = record_of(row[:-1])
    if row[-1]:
        record.mark_large()
    return record


def with_result(connection: Connection, record: Record, *, locking: bool = False) -> Record:
    """Add a large result to the record. If that has changed meanwhile, return an absent one.

    The read is made on this connection, since only it may be able to see the record yet.
    """
    if not record.large_result:
        return record
    read_here = functools.partial(read_result, connection, locking=locking)

    def reading(record: Record) -> Flow[bytes | None]:
        result: bytes | None = yield Step(
            read_here, functools.partial(greenlet_spawn, read_here), (record,)
        )
        return result

    dialect = connection.dialect
    fetching = record.fetch_result(_downloads.setdefault(dialect, Transfers()), reading)
    is_unchanged = await_only(arun(fetching)) if dialect.is_async else run(fetching)
    return record if is_unchanged else Record(record.identity, State.ABSENT)


def read_result(connection: Connection, record: Record, *, locking: bool = False) -> bytes | None:
    """Read the done record's result, unless the key has passed to another token."""
    which = {"p_id": record.identity.id, "p_token": record.token}
    result: bytes | None = connection.scalar(_result_statement(locking=locking), which)
    return result


def record_of(row: Sequence[Any]) -> Record:
    """Return the record of a row of `listing`, after which may come a result."""
    record = Record(Identity(*row[:5]), State(row[5]), *row[6:])
    record.result = record.result or b""
    return record


def parameters(connection: Connection, command: Command) -> dict[str, Any]:
    identity, result = command.identity, command.result
    if not dialects.blob_fits(connection, len(result)):
        result = not_stored("it is larger than the database's max_allowed_packet")
    return {
        "p_id": identity.id,
        "p_name": identity.name,
        "p_key": identity.key,
        "p_fingerprint": identity.fingerprint,
        "p_credentials": identity.credentials,
        "p_token": command.token,
        "p_seen": command.seen,
        "p_lease": command.lease,
        "p_life": None if command.keep == math.inf else command.lease + command.keep,
        "p_error": command.error,
        "p_result": result or None,
    }


def write_compiled(
    connection: Connection, statement: UpdateBase, values: Mapping[str, Any], prefix: str = ""
) -> int:
    """Run a statement without SQLAlchemy's work for each call, and return its row count.

    `prefix` is SQL to put in front of it, and cannot be used with a schema translation.
    """
    dialect = connection.dialect
    if _translates_schemas(connection):
        return connection.execute(statement, values).rowcount
    known = _compiled_statements.get(dialect) or _compiled_statements.setdefault(dialect, {})
    text, binds = known.get(statement) or known.setdefault(statement, _compile(statement, dialect))
    text = prefix + text
    parameters = [convert(values[name]) if convert else values[name] for name, convert in binds]
    if dialect.positional:
        return connection.exec_driver_sql(text, tuple(parameters)).rowcount
    named = {name: value for (name, _), value in zip(binds, parameters, strict=True)}
    if dialect.driver == "psycopg" and not dialect.is_async and connection.in_transaction():
        return _on_kept_cursor(connection, text, named)
    return connection.exec_driver_sql(text, named).rowcount


def _on_kept_cursor(connection: Connection, text: str, values: dict[str, Any]) -> int:
    """Run the statement on a cursor of its own, since psycopg looks up adapters for a new one."""
    pooled = connection.connection
    cursor = pooled.info.get(text) or pooled.info.setdefault(text, pooled.cursor())
    with sqlalchemys_errors(connection):
        cursor.execute(text, values)
    return int(cursor.rowcount)


def _compile(statement: UpdateBase, dialect: Dialect) -> _Compiled:
    compiled: Any = statement.compile(dialect=dialect)
    names = compiled.positiontup if dialect.positional else set(compiled.bind_names.values())
    types = {name: compiled.binds[name].type.dialect_impl(dialect) for name in names}
    return compiled.string, [(name, types[name].bind_processor(dialect)) for name in names]


def new_values(event: Event, given: _Given = _parameter) -> dict[str, Any]:
    """Return what the event writes to a row that exists."""
    target = TRANSITIONS[event].target
    running = target is State.RUNNING
    values = {
        "state": _literal(target),
        "token": given("token"),
        "updated_at": clock(),
        "lease_until": clock(given("lease")) if running else null(),
        "expires_at": clock(given("life")),
        "error": given("error") if target is State.UNKNOWN else null(),
    }
    if event is not Event.RENEW:
        values["result"] = null() if target is State.WITHDRAWN else given("result")
    if target is State.DONE:  # a stored response may need its key abbreviated
        values["key"] = given("key")
    if event not in (Event.RENEW, Event.FINISH_IN_TRANSACTION):
        values |= {column: given(column) for column in ("fingerprint", "credentials")}
    return values | ({"started_at": clock()} if event in STARTING else {})


def first_values(event: Event, given: _Given = _parameter) -> dict[str, Any]:
    """Return what the event writes to a new row."""
    identity = {column: given(column) for column in ("id", "name", "key")}
    return new_values(event, given) | identity | {"started_at": clock()}


@functools.cache
def _insert_statement(event: Event, family: str) -> UpdateBase:
    """Return the INSERT of a record. If the row exists it does nothing, or fails on MySQL."""
    values = first_values(event)
    if family == "mysql":
        return insert(KEYS).values(values)
    start: Any = (postgresql if family == "postgresql" else sqlite).insert(KEYS)
    return start.values(values).on_conflict_do_nothing().execution_options(preserve_rowcount=True)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def inserting_as_text(table: str) -> tuple[str, list[str]]:
    """Return PostgreSQL's plain INSERT of a done record, and the names of its $ values."""
    sql, names = as_text(_insert_statement(Event.FINISH, "mysql"))
    return sql.replace(KEYS.name, table, 1), names


@functools.cache
def _change_statement(event: Event) -> UpdateBase:
    """Return the UPDATE or DELETE that changes the row if the life cycle permits."""
    where = (_HAS_ID, permitted(event))
    if TRANSITIONS[event].target is State.ABSENT:
        return delete(KEYS).where(*where)
    return update(KEYS).where(*where).values(new_values(event))


def permitted(event: Event, given: _Given = _parameter) -> ColumnElement[bool]:
    """Return the condition on which the life cycle lets the event change a row."""
    sources = TRANSITIONS[event].sources
    holds = {
        Holder.OWNER: KEYS.c.token == given("token"),
        Holder.OTHER: KEYS.c.token != given("token"),
        Holder.SEEN: KEYS.c.token == given("seen"),
    }
    return or_(
        *(
            and_(
                _STATE.in_([_literal(state) for state in sources if sources[state] == holders]),
                true() if holders == Holder.ANYONE else or_(*(holds[one] for one in holders)),
            )
            for holders in dict.fromkeys(sources.values())
        )
    )


@functools.cache
def _read_statement(*, locking: bool) -> Select[Any]:
    query = inline_listing().where(_HAS_ID)
    return query.with_for_update(read=True) if locking else query


def inline_listing() -> Select[Any]:
    """Return the query for records, their results, and whether each was left out for its size."""
    is_large = and_(_IS_DONE, func.length(KEYS.c.result) > literal_column(str(MAX_INLINE)))
    result = case((is_large, null()), else_=KEYS.c.result)
    return listing().add_columns(type_coerce(result, LargeBinary), is_large)


@functools.cache
def _result_statement(*, locking: bool) -> Select[Any]:
    query = select(KEYS.c.result).where(_HAS_ID, _IS_DONE, KEYS.c.token == _parameter("token"))
    return query.with_for_update(read=True) if locking else query


def listing() -> Select[Any]:
    """Return a query for the fields of a `Record` in their order, except the result."""
    c = KEYS.c
    identity = (c.id, c.name, c.key, c.fingerprint, c.credentials)
    times = (c.started_at, c.updated_at, c.lease_until, c.expires_at, clock())
    return select(*identity, _STATE, c.token, *times, c.error)


def matching(search: Search, family: str) -> Executable:
    """Return the query for the ids that a search wants, in a form that uses the indexes."""
    c, filters = KEYS.c, []
    if search.since is not None:
        filters.append(c.updated_at >= _moment(search.since, family))
    if search.key is not None:
        texts = sorted(search.key_texts)
        filters += [c.key.in_(texts), _STATE.in_(list(map(_literal, search.states)))]
        if family == "postgresql":
            filters.append(func.hashtext(c.key).in_([func.hashtext(text) for text in texts]))
        if search.name is not None:  # the bare column would select the wrong index
            filters.append(c.name.concat("") == search.name)
        return select(c.id).where(*filters).limit(search.limit)
    if search.name is not None:
        filters.append(c.name == search.name)

    def first_in(state: State) -> Select[Any]:
        stored = State.RUNNING if state is State.LAPSED else state
        # A planner takes `_STATE = x` to hold for few rows, and would then sort the whole table.
        not_another = _STATE.not_in([_literal(other) for other in State if other is not state])
        query = select(c.id).where(c.state == _literal(stored), *filters, not_another)
        if search.error and state is State.UNKNOWN:
            position = func.strpos if family == "postgresql" else func.instr
            query = query.where(position(c.error, search.error) > 0)
        elif search.error and not (state is State.LAPSED and search.error in LEASE_LAPSED):
            query = query.where(false())
        if search.limit:
            order = c.started_at if state is State.RUNNING else c.updated_at.desc()
            query = query.order_by(order).limit(search.limit)
        return select(query.subquery())

    # It is one statement, so that a key which changes its state meanwhile is found exactly once.
    return union_all(*map(first_in, search.states))


def _moment(since: datetime | timedelta, family: str) -> ColumnElement[Any]:
    if isinstance(since, timedelta):
        return clock(literal(-min(since.total_seconds(), _MAX_SPAN), Float))
    moment = datetime.fromtimestamp(min(max(since.timestamp(), 0), _MAX_TIMESTAMP), UTC)
    if family == "postgresql":
        return literal(moment, DateTime(timezone=True))
    precision = "milliseconds" if family == "sqlite" else "microseconds"
    return literal(moment.replace(tzinfo=None).isoformat(" ", precision))
