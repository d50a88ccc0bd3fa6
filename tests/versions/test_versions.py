"""Idempotent writes, state machines and optimistic locks, on each database and isolation level."""

import asyncio
import enum
import functools
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import StaleDataError

from onceward import (
    ConfigurationError,
    IllegalTransition,
    InvalidValue,
    NotFound,
    TransactionMisuse,
    VersionConflict,
    VersionRequired,
    aio,
)
from onceward.versions import (
    StateMachine,
    contention,
    etag,
    if_match,
    insert_once,
    update_versioned,
    upsert,
)
from tests.config.test_docs import (
    end,
    nginx,  # noqa: F401 - a fixture
)
from tests.support import processes, stores
from tests.support.scripted import Scripted, reply
from tests.support.servers import free_port
from tests.support.tables import (
    ACCOUNTS,
    ORDERS,
    PRICES,
    Base,
    Card,
    Cash,
    Page,
    Payment,
    Seat,
    Status,
    column,
    engine_for,
)
from tests.support.waiting import PATIENCE, until

SNAPSHOT = "postgresql REPEATABLE READ"
SETUPS = ["sqlite", "postgresql", SNAPSHOT, "mysql", "mysql READ COMMITTED"]
MOVES = {"CREATED": ["PAID", "CANCELLED"], "PAID": ["SHIPPED"]}
FLOW = StateMachine(ORDERS.c.status, MOVES)
ORDER, ACCOUNT = {"order_id": "O-1"}, {"id": 1}


def only(*setups):
    return pytest.mark.parametrize("setup", setups, indirect=True)


@pytest.fixture(scope="module", params=SETUPS)
def setup(request, server, tmp_path_factory):
    kind, _, level = request.param.partition(" ")
    with stores.empty(kind, server, tmp_path_factory.mktemp("versions")) as url:
        engine = engine_for(stores.with_driver(url), level)
        Base.metadata.create_all(engine)
        yield engine, (stores.with_driver(url), level)
        engine.dispose()


@pytest.fixture
def engine(setup):
    with setup[0].begin() as db:
        for table in reversed(Base.metadata.sorted_tables):
            db.execute(table.delete())
    return setup[0]


def put(engine, table, **values):
    with engine.begin() as db:
        assert insert_once(db, table, values)


def race(setup, work, count):
    """Runs `work(engine, number)` in that many processes at once, and gives their results."""
    return processes.together(_with_engine, count, setup[1], work)


def _with_engine(number, start, recipe, work):
    engine = engine_for(*recipe)
    engine.connect().close()
    start()
    return work(engine, number)


def test_insert_once_ignores_only_duplicates(engine):
    with engine.begin() as db:
        assert insert_once(db, ORDERS, ORDER | {"amount": 100, "receipt": "R"}) is True
        assert insert_once(db, ORDERS, ORDER | {"amount": 5}) is False
        assert insert_once(db, ORDERS, {"order_id": "O-2", "receipt": "R"}) is False
        assert insert_once(db, ORDERS, {"order_id": "O-3", "amount": sa.literal(3) + 4})
    faults = [{"amount": None}, {"customer": 404}, {"order_id": "far-too-long"}]
    for fault in faults[: 2 if engine.name == "sqlite" else 3]:
        with pytest.raises(sa.exc.DBAPIError), engine.begin() as db:
            insert_once(db, ORDERS, {"order_id": "O-4"} | fault)
    with engine.connect() as db:
        insert_once(db, ORDERS, {"order_id": "undone"})
    assert column(engine, ORDERS.c.amount) == [7, 100]


@only(*SETUPS[1:])
def test_a_duplicate_that_is_newer_than_the_snapshot(engine):
    with engine.begin() as db:
        db.execute(ORDERS.select()).all()
        put(engine, ORDERS, **ORDER)
        assert insert_once(db, ORDERS, ORDER) is False
        assert insert_once(db, ORDERS, {"order_id": "O-2"})
    assert column(engine, ORDERS.c.order_id) == ["O-1", "O-2"]


@only("postgresql")
def test_postgresqls_other_constraints(engine):
    def table(name, definition):
        db.execute(sa.text(f'CREATE TEMP TABLE "{name}" (id int PRIMARY KEY, {definition})'))
        return sa.Table(name, sa.MetaData(), autoload_with=db)

    with engine.connect() as db:
        soon = table("Soon", "n int UNIQUE DEFERRABLE")
        assert [insert_once(db, soon, {"id": id_, "n": 1}) for id_ in (1, 2)] == [True, False]
        with pytest.raises(ConfigurationError, match="INITIALLY DEFERRED"):
            insert_once(db, table("late", "n int UNIQUE INITIALLY DEFERRED"), {"id": 1})
        rooms = table("rooms", "n int, EXCLUDE USING gist (int4range(n, n + 9) WITH &&)")
        assert [insert_once(db, rooms, {"id": 1, "n": 1}) for _ in range(2)] == [True, False]
        with pytest.raises(sa.exc.IntegrityError, match="exclusion"):
            insert_once(db, rooms, {"id": 2, "n": 5})


def insert_twenty(engine, _):
    won = []
    for number in range(20):
        with engine.begin() as db:
            won += [number] * insert_once(db, ORDERS, {"order_id": f"O-{number}"})
    return won


def test_racing_inserts_have_one_winner(setup, engine):
    assert sorted(n for won in race(setup, insert_twenty, 4) for n in won) == list(range(20))


def test_a_guarded_upsert(engine):
    def price(cents, version, **more):
        with engine.begin() as db:
            values = {"id": 1, "cents": cents, "version": version, **more}
            return upsert(db, PRICES, values, version="version")

    assert [price(5, 7), price(5, 7), price(6, 7), price(4, 6)] == [True, False, False, False]
    assert (column(engine, PRICES.c.cents), column(engine, PRICES.c.touched)) == ([5], [None])
    assert [price(5, 8), price(9, 10, details={"a": [1]}), price(1, 9)] == [True, True, False]
    with engine.begin() as db:
        assert db.execute(PRICES.select()).one()[:6] == (1, 10, 9, None, {"a": [1]}, "yes")
        db.execute(PRICES.update().values(version=None))
    assert price(3, 0)


def test_a_plain_upsert(engine):
    with engine.begin() as db:
        for values in ({"balance": 5, "version": 9}, {"balance": 5}, {"balance": sa.literal(6)}):
            assert upsert(db, ACCOUNTS, ACCOUNT | values) is True
        assert [upsert(db, ACCOUNTS, {"id": id_}) for id_ in (1, 2)] == [False, True]
        assert db.execute(ACCOUNTS.select().order_by("id")).all() == [(1, 6, 11), (2, None, 0)]


@pytest.mark.parametrize("version", [None, "version"])
@pytest.mark.parametrize("id_", [2, 3], ids=["updating", "inserting"])
def test_an_upsert_never_takes_another_row_for_its_own(engine, version, id_):
    put(engine, PRICES, id=1, barcode="taken", cents=1, version=1)
    put(engine, PRICES, id=2, cents=2, version=1)
    values = {"id": id_, "barcode": "taken", "cents": 9, "version": 5}
    with pytest.raises(sa.exc.IntegrityError), engine.begin() as db:
        upsert(db, PRICES, values, version=version)
    assert column(engine, PRICES.c.cents) == [1, 2]


def upsert_shuffled(engine, number):
    won = []
    for id_ in range(1, 16):
        for version in random.Random(number * id_).sample([1, 2, 3, 4] * 2, 8):
            values = {"id": id_, "barcode": str(id_), "cents": version * 100, "version": version}
            while True:
                try:
                    with engine.begin() as db:
                        won += [(id_, version)] * upsert(db, PRICES, values, version="version")
                    break
                except sa.exc.OperationalError as error:
                    assert error.orig.sqlstate == "40001"  # noqa: PT017 - a snapshot's abort
    return won


def test_shuffled_and_repeated_upserts_leave_the_newest(setup, engine):
    won = [each for some in race(setup, upsert_shuffled, 4) for each in some]
    assert (len(won), column(engine, PRICES.c.cents)) == (len(set(won)), [400] * 15)


def outcome(engine, machine, to, where=ORDER, values=None):
    try:
        with engine.begin() as db:
            return machine.advance(db, where, to, values)
    except (IllegalTransition, NotFound) as error:
        return type(error)


def test_applied_repeat_illegal_and_missing(engine):
    assert outcome(engine, FLOW, "PAID") is NotFound
    put(engine, ORDERS, **ORDER)
    for to, amount, answer in (
        ("SHIPPED", 2, IllegalTransition),
        ("CREATED", 3, False),
        ("PAID", 4, True),
        ("PAID", 5, False),
        ("CANCELLED", 6, IllegalTransition),
        ("SHIPPED", ORDERS.c.amount * 10, True),
        ("PAID", 8, False),
        ("LOST", 9, IllegalTransition),
    ):
        assert outcome(engine, FLOW, to, values={"amount": amount}) is answer, to
    assert (column(engine, ORDERS.c.status), column(engine, ORDERS.c.amount)) == (["SHIPPED"], [40])


@only("sqlite")
@pytest.mark.parametrize(
    ("moves", "start", "at", "to", "answer"),
    [
        ({"a": "bc", "b": "d", "c": "d"}, None, "d", "b", IllegalTransition),
        ({"a": "b", "b": "c", "c": "b"}, None, "c", "b", True),
        ({"a": "b", "b": "ac"}, None, "c", "b", False),
        ({"a": "b", "b": "c", "c": "a"}, None, "c", "b", IllegalTransition),
        ({"a": "b", "b": "c", "c": "a"}, "a", "c", "b", False),
        ({"a": "b", "x": "c", "b": "c"}, None, "c", "b", IllegalTransition),
        ({"a": "b"}, None, "stranger", "b", IllegalTransition),
    ],
)
def test_only_a_sure_repeat_is_false(engine, moves, start, at, to, answer):
    put(engine, ORDERS, **ORDER, status=at)
    machine = StateMachine(ORDERS.c.status, {k: list(v) for k, v in moves.items()}, start=start)
    assert outcome(engine, machine, to) is answer


def test_enums_as_states(engine):
    members = {Status[state]: [Status[each] for each in MOVES[state]] for state in MOVES}
    put(engine, ORDERS, **ORDER, status="created")
    for machine, to in (
        (StateMachine(ORDERS.c.phase, members), Status.PAID),
        (StateMachine(ORDERS.c.phase, MOVES), "SHIPPED"),
        (StateMachine(ORDERS.c.status, members), Status.PAID),
    ):
        assert [outcome(engine, machine, to) for _ in range(2)] == [True, False]
    assert column(engine, ORDERS.c.phase) + column(engine, ORDERS.c.status) == [
        Status.SHIPPED,
        "paid",
    ]


@pytest.mark.parametrize(
    ("state", "moves", "options", "cause"),
    [
        (ORDERS.c.status, {}, {}, "at least one move"),
        (ORDERS.c.status, {"CREATED": "PAID"}, {}, "must be a list"),
        (ORDERS.c.status, {"CREATED": [None]}, {}, "cannot hold"),
        (ORDERS.c.status, {"CREATED": ["x" * 17]}, {}, "cannot hold"),
        (ORDERS.c.phase, {"CREATED": ["PAYED"]}, {}, "cannot hold"),
        (ORDERS.c.status, MOVES, {"start": "NEW"}, "not among"),
        (ORDERS.c.status, MOVES | {"PAYD": ["SHIPPED"]}, {"start": "CREATED"}, "'PAYD'"),
        ("status", MOVES, {}, "column"),
    ],
)
def test_a_faulty_graph(state, moves, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        StateMachine(state, moves, **options)


@only(*SETUPS[1:])
def test_advance_judges_the_current_row_and_not_a_snapshot(setup, engine):
    put(engine, ORDERS, **ORDER)
    with engine.connect() as db:
        db.execute(ORDERS.select()).all()
        put(engine, ORDERS, order_id="O-2", status="PAID")
        put(engine, ORDERS, order_id="O-3")
        assert FLOW.advance(db, {"order_id": "O-2"}, "PAID") is False
        outcome(engine, FLOW, "PAID")
        if setup[1][1] != "REPEATABLE READ":
            assert FLOW.advance(db, ORDER, "PAID") is False
            assert FLOW.advance(db, {"order_id": "O-3"}, "PAID") is True
            return
        with pytest.raises(VersionConflict, match="snapshot"):
            FLOW.advance(db, {"order_id": "O-3"}, "PAID")
        with pytest.raises(sa.exc.OperationalError, match="serialize"):
            FLOW.advance(db, ORDER, "SHIPPED")
    with engine.connect() as db, pytest.raises(NotFound):
        FLOW.advance(db, ORDER | {"amount": db.execute(ORDERS.delete()).rowcount - 2}, "SHIPPED")


def test_a_key_that_names_several_rows_changes_none(engine):
    for order, amount in (("O-1", 1), ("O-2", 1), ("O-3", 2)):
        put(engine, ORDERS, order_id=order, amount=amount)
    with engine.begin() as db:
        with pytest.raises(InvalidValue, match="several rows"):
            FLOW.advance(db, {"amount": 1}, "PAID")
        assert FLOW.advance(db, {"amount": 2}, "PAID")
    assert column(engine, ORDERS.c.status) == ["CREATED", "CREATED", "PAID"]


def move_twenty(engine, number):
    won = []
    for order in range(20):
        try:
            answer = outcome(engine, FLOW, MOVES["CREATED"][number % 2], {"order_id": str(order)})
            won += [order] * (answer is True)
        except sa.exc.OperationalError as error:
            assert error.orig.sqlstate == "40001"  # noqa: PT017 - a snapshot's abort
    return won


def test_racing_transitions_have_one_winner(setup, engine):
    for order in range(20):
        put(engine, ORDERS, order_id=str(order))
    assert sorted(n for won in race(setup, move_twenty, 4) for n in won) == list(range(20))


def move(table, state, at, to, **options):
    def write(db, where, **given):
        machine = StateMachine(getattr(getattr(table, "c", table), state), {at: [to]}, **given)
        return machine.advance(db, where, to, **options)

    return write


def save(table, **values):
    return lambda db, where, **given: upsert(db, table, where | values, **given)


SEAT = {"hall": 1, "number": 1}
WRITES = {
    "advance": (PRICES, ACCOUNT, {"cents": 1}, move(PRICES, "cents", 1, 2)),
    "advance, counter": (Seat, SEAT, {}, move(Seat, "state", "free", "held")),
    "advance, generator": (Page, ACCOUNT, {"text": "a"}, move(Page, "text", "a", "b")),
    "advance, class": (Cash, ACCOUNT, {"cents": 1}, move(Cash, "cents", 1, 2)),
    "advance, second table": (Card, ACCOUNT, {"digits": "a"}, move(Card, "digits", "a", "b")),
    "upsert": (PRICES, ACCOUNT, {}, save(PRICES, cents=2)),
    "upsert, counter": (Seat, SEAT, {}, save(Seat, holder="b")),
    "upsert, generator": (Page, ACCOUNT, {}, save(Page, text="b")),
    "upsert, class": (Cash, ACCOUNT, {}, save(Cash, cents=2)),
    "upsert, second table": (Card, ACCOUNT, {}, save(Card, digits="b")),
}


@pytest.mark.parametrize(("table", "where", "first", "write"), WRITES.values(), ids=WRITES)
def test_a_write_raises_the_version_that_update_versioned_reads(engine, table, where, first, write):
    def read(db, **expect):
        return update_versioned(db, table, where, lambda _: {}, **expect)

    put(engine, table, **where, **first)
    seen = read(engine)
    with engine.connect() as db:
        assert write(db, where, version=False)
        assert read(db) == seen
    with engine.begin() as db:
        assert write(db, where)
    with pytest.raises(VersionConflict):
        read(engine, expect=seen)
    assert table is Page or read(engine) == (seen or 0) + 1


def test_a_version_among_the_values_is_taken_only_if_it_is_higher(engine):
    machine, versions = StateMachine(PRICES.c.cents, {1: [1]}), []
    put(engine, PRICES, id=1, cents=1, version=5)
    with engine.begin() as db:
        for write in (
            lambda: upsert(db, PRICES, {"id": 1, "cents": 1, "version": 1}),
            lambda: upsert(db, PRICES, {"id": 1, "version": 6}),
            lambda: upsert(db, PRICES, {"id": 1, "version": 20}),
            lambda: machine.advance(db, ACCOUNT, 1, {"version": 20}),
            lambda: machine.advance(db, ACCOUNT, 1, {"version": 30}),
            lambda: machine.advance(db, ACCOUNT, 1, version=False),
            lambda: machine.advance(db, ACCOUNT, 1, {"version": 3}, version=False),
            lambda: upsert(db, PRICES, {"id": 1, "version": 2}, version=False),
        ):
            assert write()
            versions.append(db.scalar(sa.select(PRICES.c.version)))
    assert versions == [6, 7, 20, 21, 30, 30, 3, 2]


def test_only_a_write_that_happens_raises_the_version(engine):
    machine = StateMachine(Card.digits, {"a": ["b"]})
    put(engine, PRICES, id=1, cents=5, version=1)
    put(engine, Card, id=1, digits="b")
    with engine.begin() as db:
        guarded = [upsert(db, PRICES, {"id": 1, "cents": n}, version="cents") for n in (5, 6, 4)]
        assert guarded == [False, True, False]
        assert upsert(db, PRICES, ACCOUNT) is machine.advance(db, ACCOUNT, "b") is False
    assert column(engine, PRICES.c.version) + column(engine, Payment.version) == [2, 1]


@pytest.mark.parametrize(
    ("kind", "value", "is_key"),
    [(sa.Text, "1.2", False), (sa.Integer, 1, True)],
    ids=["text", "key"],
)
def test_a_column_that_is_only_named_version_is_left_alone(kind, value, is_key):
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("state", sa.Text)
    table = sa.Table("t", sa.MetaData(), *columns, sa.Column("version", kind, primary_key=is_key))
    row = {"id": 1, "version": value}
    with sa.create_engine("sqlite://").begin() as db:
        table.create(db)
        assert all(upsert(db, table, row | {"state": state}) for state in "ab")
        assert StateMachine(table.c.state, {"b": ["c"]}).advance(db, row, "c")
        assert db.execute(table.select()).all() == [(1, "c", value)]


@only("sqlite")
def test_a_sessions_object_follows_a_plain_version_unless_it_is_stale(engine):
    put(engine, Cash, id=1, cents=1)
    with Session(engine, expire_on_commit=False) as db:
        cash = db.get(Cash, 1)
        assert upsert(db, Cash, {"id": 1, "cents": 2})
        assert (cash.cents, cash.version) == (2, 2)
        db.commit()
        update_versioned(engine, Cash, ACCOUNT, lambda _: {"cents": 3})
        assert StateMachine(Cash.cents, {3: [4]}).advance(db, ACCOUNT, 4)
        assert (cash.cents, cash.version) == (4, 2)


class Overdrawn(Exception):
    pass


def debit(row):
    if row.balance < 1:
        raise Overdrawn
    return {"balance": row.balance - 1}


def debit_25(engine, _):
    paid = 0
    for _ in range(25):
        try:
            paid += bool(update_versioned(engine, ACCOUNTS, ACCOUNT, debit))
        except Overdrawn:
            continue
    return paid


def test_200_debits_on_a_balance_of_190(setup, engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=190)
    assert sum(race(setup, debit_25, 8)) == 190
    assert column(engine, ACCOUNTS.c.balance) + column(engine, ACCOUNTS.c.version) == [0, 190]


def interfering(engine, seen, times):
    def change(row):
        seen.append(row.version)
        if len(seen) <= times:
            update_versioned(engine, ACCOUNTS, ACCOUNT, debit)
        return debit(row)

    return change


def test_a_conflict_is_tried_again_on_the_fresh_row(engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10, version=None)
    seen = []
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, interfering(engine, seen, 2)) == 3
    assert (seen, column(engine, ACCOUNTS.c.balance)) == ([None, 1, 2], [7])
    options = {"attempts": 4, "lock_after": None}
    with pytest.raises(VersionConflict, match="each of 4 attempts"):
        update_versioned(engine, ACCOUNTS, ACCOUNT, interfering(engine, [], 9), **options)


@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=str)
def test_after_three_conflicts_the_row_is_locked(engine, options):
    def change(row):
        with engine.connect() as other:
            try:
                if engine.name == "sqlite":
                    other.exec_driver_sql("PRAGMA busy_timeout = 0")
                other.execute(ACCOUNTS.select().with_for_update(nowait=True))
                other.execute(ACCOUNTS.update().values(version=ACCOUNTS.c.version + 1))
                other.commit()
            except sa.exc.OperationalError:
                pass
            other.invalidate()
        return debit(row)

    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    assert update_versioned(engine.execution_options(**options), ACCOUNTS, ACCOUNT, change) == 4


def test_what_the_function_raises_or_returns(engine):
    def raising(row):
        calls.append(1)
        raise error

    put(engine, ACCOUNTS, **ACCOUNT, balance=1)
    calls, error = [], VersionConflict("the caller's own")
    with pytest.raises(VersionConflict) as raised:
        update_versioned(engine, ACCOUNTS, ACCOUNT, raising)
    assert (raised.value, calls) == (error, [1])
    for bad in (None, {"balanse": 1}, {"version": 9}):
        with pytest.raises(InvalidValue):
            update_versioned(engine, ACCOUNTS, ACCOUNT, lambda _, bad=bad: bad)
    with pytest.raises(NotFound):
        update_versioned(engine, ACCOUNTS, {"id": 2}, debit)
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, lambda _: {}) == 0
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, lambda row: dict(row._mapping)) == 1
    assert engine.pool.checkedout() == 0


def test_expect_never_runs_on_another_version(engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    seen = []
    with pytest.raises(VersionConflict, match="at version 1"):
        update_versioned(engine, ACCOUNTS, ACCOUNT, interfering(engine, seen, 1), expect=0)
    assert seen == [0]
    for header in ('"0"', 'W/"0"', '"0-gzip"', '"1-x"', 'w/"1"', "1", '"11"'):
        with pytest.raises(VersionConflict) as raised:
            update_versioned(engine, ACCOUNTS, ACCOUNT, debit, expect=if_match(header))
        assert raised.value.status_code == 412
    for version, header in enumerate([etag(1), '"9", "2"', "*", 'W/"4"', '"5-gzip"'], start=2):
        assert (
            update_versioned(engine, ACCOUNTS, ACCOUNT, debit, expect=if_match(header)) == version
        )
    with pytest.raises(VersionRequired) as raised:
        if_match(None)
    assert raised.value.status_code == 428


@pytest.mark.parametrize("as_seen", [lambda seen: seen, lambda seen: if_match(etag(seen))])
def test_a_null_version_is_checked_like_any_other(engine, as_seen):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10, version=None)
    assert update_versioned(engine, ACCOUNTS, ACCOUNT, debit, expect=as_seen(None)) == 1
    with engine.connect() as db:
        for given in (engine, db):
            with pytest.raises(VersionConflict, match="at version 1"):
                update_versioned(given, ACCOUNTS, ACCOUNT, debit, expect=as_seen(None))
    assert column(engine, ACCOUNTS.c.balance) == [9]


@only("sqlite")
def test_an_etag_that_has_been_through_nginx(engine, stack, tmp_path, nginx):  # noqa: F811
    def serve(request):
        change = debit if request.method == "PATCH" else lambda _: {}
        try:
            expect = if_match(request.headers.get("If-Match", "*"))
            version = update_versioned(engine, ACCOUNTS, ACCOUNT, change, expect=expect)
        except VersionConflict as error:
            return reply(error.status_code)
        return reply(200, b"text " * 100, ETag=etag(version), Content_Type="text/html")

    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    origin, port = stack.enter_context(Scripted()), free_port()
    origin.usual = serve
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    (tmp_path / "nginx.conf").write_text(
        "pid nginx.pid; events {} http { access_log off; gzip on;"
        + "".join(f"{kind}_temp_path tmp;" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {origin.url}; }} }} }}"
    )
    stack.callback(end, tmp_path / "nginx.pid")
    subprocess.run([nginx, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"], check=True)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        tag = client.get("/").headers["ETag"]
        statuses = [client.patch("/", headers={"If-Match": tag}).status_code for _ in range(2)]
    assert (tag, statuses, column(engine, ACCOUNTS.c.balance)) == ('W/"0"', [200, 412], [9])


def is_locked(engine):
    with engine.connect() as other:
        try:
            if engine.name == "sqlite":
                other.exec_driver_sql("PRAGMA busy_timeout = 0")
                other.exec_driver_sql("BEGIN IMMEDIATE")
            other.execute(ACCOUNTS.select().with_for_update(nowait=True))
        except sa.exc.OperationalError:
            return True
        finally:
            other.invalidate()
    return False


def test_a_writer_that_is_not_alone_locks_at_once(engine):
    def change(row):
        locks.append(is_locked(engine))
        if len(locks) == 1:
            update_versioned(ours, ACCOUNTS, ACCOUNT, change)
        return debit(row)

    put(engine, ACCOUNTS, **ACCOUNT, balance=2)
    ours, locks = engine_for(engine.url), []
    assert update_versioned(ours, ACCOUNTS, ACCOUNT, change) == 2
    assert locks == [False, True, False]
    ours.dispose()


def test_a_crowd_throws_no_work_away_and_leaves_the_pool_free(setup, engine, monkeypatch):
    def change(row):
        connections.append(crowded.pool.checkedout())
        until(lambda: len(connections) > 1)
        return debit(row)

    monkeypatch.setattr(contention, "STALL_TIMEOUT", PATIENCE)
    put(engine, ACCOUNTS, **ACCOUNT, balance=64)
    crowded, connections = engine_for(*setup[1]), []
    with ThreadPoolExecutor(64) as threads:
        start = functools.partial(threads.submit, update_versioned, crowded, ACCOUNTS, ACCOUNT)
        debits = [start(change)]
        until(lambda: connections)
        debits += [start(change) for _ in range(63)]
        assert sorted(each.result() for each in debits) == list(range(1, 65))
    # Only a writer that found itself alone does not lock, and so may have to run again.
    assert len(connections) < 96
    assert (max(connections) <= 5, column(engine, ACCOUNTS.c.balance)) == (True, [0])
    crowded.dispose()


def test_a_row_that_other_processes_keep_changing_is_locked_until_it_cools(
    setup, engine, monkeypatch
):
    def change(row):
        locks.append(is_locked(engine))
        if len(locks) == 1:
            for _ in range(3):
                update_versioned(engine, ACCOUNTS, ACCOUNT, debit)
        return debit(row)

    monkeypatch.setattr(contention, "CLOSE_READS", PATIENCE)
    put(engine, ACCOUNTS, **ACCOUNT, balance=100)
    ours, locks = engine_for(*setup[1]), []
    for _ in range(20):
        update_versioned(ours, ACCOUNTS, ACCOUNT, change)
    ours.dispose()
    assert (locks, column(engine, ACCOUNTS.c.balance)) == (
        [False, *[True] * 17, *[False] * 3],
        [77],
    )


@only("postgresql")
def test_writers_behind_a_stalled_one_meet_the_databases_time_out_together(
    setup, engine, monkeypatch
):
    monkeypatch.setattr(contention, "STALL_TIMEOUT", 0.01)
    put(engine, ACCOUNTS, **ACCOUNT, balance=8)
    ours = engine_for(*setup[1])
    with ThreadPoolExecutor(8) as threads, engine.connect() as holder:
        holder.execute(ACCOUNTS.select().with_for_update())
        for _ in range(8):
            threads.submit(update_versioned, ours, ACCOUNTS, ACCOUNT, debit)
        until(lambda: ours.pool.checkedout() == 8)
    ours.dispose()
    assert column(engine, ACCOUNTS.c.balance) == [0]


def impatient(setup):
    """An engine that soon gives up on a lock, and the list of its time-outs."""
    ours, time_outs = engine_for(*setup[1]), []
    limits = {"postgresql": "lock_timeout = 50", "mysql": "innodb_lock_wait_timeout = 0"}

    @sa.event.listens_for(ours, "connect")
    def limit(driver, _):
        driver.cursor().execute(f"SET {limits[ours.name]}")
        driver.commit()

    sa.event.listen(ours, "handle_error", lambda context: time_outs.append(context.statement))
    return ours, time_outs


@only("postgresql", SNAPSHOT, "mysql")
def test_the_lock_on_a_hot_row_makes_no_writer_time_out(setup, engine):
    """The second holds the lock. The third cannot take it, and the first cannot write."""

    def first(row):
        began.append("first")
        until(lambda: "third" in began)
        return debit(row)

    def second(row):
        began.append("second")
        until(lambda: any(each.startswith("UPDATE") for each in time_outs))
        return debit(row)

    def third(row):
        began.append("third")
        until(lambda: len(debits) == 3 and debits[0].done() and debits[1].done())
        return debit(row)

    put(engine, ACCOUNTS, **ACCOUNT, balance=3)
    (ours, time_outs), began, debits = impatient(setup), [], []
    with ThreadPoolExecutor(3) as threads:
        for change in (first, second, third):
            debits.append(threads.submit(update_versioned, ours, ACCOUNTS, ACCOUNT, change))
            until(lambda name=change.__name__: name in began or debits[-1].done())
        assert sorted(each.result() for each in reversed(debits)) == [1, 2, 3]
    ours.dispose()
    assert (time_outs[0].startswith("SELECT"), column(engine, ACCOUNTS.c.balance)) == (True, [0])


@only("postgresql", "mysql")
@pytest.mark.parametrize(("lock_after", "waits"), [(None, 1), (0, 1), (3, 4)])
def test_a_lock_that_stays_is_reported_as_the_databases_time_out(setup, engine, lock_after, waits):
    put(engine, ACCOUNTS, **ACCOUNT, balance=1)
    ours, time_outs = impatient(setup)
    with engine.connect() as holder:
        holder.execute(ACCOUNTS.select().with_for_update())
        with pytest.raises(sa.exc.OperationalError, match="timeout"):
            update_versioned(ours, ACCOUNTS, ACCOUNT, debit, lock_after=lock_after)
    ours.dispose()
    assert len(time_outs) == waits


def debit_in_eight_threads(engine, _):
    with ThreadPoolExecutor(8) as threads:
        debits = threads.map(
            lambda _: update_versioned(engine, ACCOUNTS, ACCOUNT, debit), range(40)
        )
        return list(debits)


def test_crowds_in_several_processes_lose_no_update(setup, engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=120)
    versions = [each for some in race(setup, debit_in_eight_threads, 3) for each in some]
    assert (sorted(versions), column(engine, ACCOUNTS.c.balance)) == (list(range(1, 121)), [0])


@only("postgresql")
async def test_tasks_that_are_cancelled_in_the_queue_hold_nobody_up(engine, monkeypatch):
    async def stuck(_):
        began.set()
        await asyncio.Future()

    monkeypatch.setattr(contention, "STALL_TIMEOUT", 10 * PATIENCE)
    put(engine, ACCOUNTS, **ACCOUNT, balance=4)
    ours, began = create_async_engine(engine.url), asyncio.Event()
    tasks = [
        asyncio.create_task(aio.update_versioned(ours, ACCOUNTS, ACCOUNT, change))
        for change in [stuck] * 6 + [debit] * 4
    ]
    await began.wait()
    for task in tasks[:6]:
        task.cancel()
    assert sorted(await asyncio.wait_for(asyncio.gather(*tasks[6:]), PATIENCE)) == [1, 2, 3, 4]
    await asyncio.wait(tasks)
    await ours.dispose()


@only("postgresql")
def test_a_commit_whose_reply_is_lost_is_not_tried_again(setup, engine, relayed):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    relay, url = relayed(setup[1][0])
    relay.lose_reply_to(b"COMMIT")
    with pytest.raises(sa.exc.OperationalError):
        update_versioned(engine_for(url), ACCOUNTS, ACCOUNT, debit)
    assert column(engine, ACCOUNTS.c.balance) == [9]


@only("sqlite")
def test_bad_input(engine):
    with engine.begin() as db:
        for call, cause in (
            (lambda: update_versioned(db, PRICES, ACCOUNT, debit, version="seen_at"), "one tick"),
            (lambda: update_versioned(db, PRICES, ACCOUNT, debit, version="barcode"), "integer"),
            (lambda: update_versioned(db, ORDERS, ORDER, debit), "version="),
            (lambda: update_versioned(db, PRICES, {}, debit), "which row"),
            (lambda: update_versioned("sqlite://", PRICES, ACCOUNT, debit), "engine"),
            (lambda: upsert(db, PRICES, {"cents": 1}), "prices.id"),
            (lambda: upsert(db, PRICES, ACCOUNT | {"cents": PRICES.c.cents + 1}), "reads a column"),
            (lambda: FLOW.advance(db, {"order_id": 7}, "PAID"), "int is no key"),
            (lambda: FLOW.advance(db, ORDER | {"customer": None}, "PAID"), "NoneType is no key"),
            (lambda: upsert(db, PRICES, ACCOUNT, version="version"), "prices.version"),
            (lambda: upsert(db, PRICES, ACCOUNT, version="seen_at"), "timestamp"),
            (lambda: upsert(db, PRICES, ACCOUNT, version=True), "name, or False"),
            (lambda: FLOW.advance(db, ORDER, "PAID", version=1), "name, or False"),
            (lambda: update_versioned(db, PRICES, ACCOUNT, debit, version=False), "needs a"),
            (lambda: insert_once(db, PRICES, [ACCOUNT]), "dict"),
            (lambda: insert_once(db, PRICES, {"sku": 1}), "no column 'sku'"),
            (lambda: insert_once(db, "prices", ACCOUNT), "Table"),
            (lambda: insert_once(engine, PRICES, ACCOUNT), "Session or Connection"),
            (lambda: insert_once(AsyncSession(), PRICES, ACCOUNT), "onceward.aio"),
            (lambda: FLOW.advance(db, ORDER, "PAID", {"status": "x"}), "cannot set"),
        ):
            with pytest.raises((ConfigurationError, InvalidValue), match=cause):
                call()


def test_a_mapped_class_and_its_session(engine):
    place, booking = {"hall": 1, "number": 2}, StateMachine(Seat.state, {"free": ["held"]})
    with Session(engine) as db:
        db.add(Seat(**place))
        assert insert_once(db, Seat, place) is False  # so the session was flushed
        assert insert_once(db, Seat, {"hall": 1, "number": 3})
        seat = db.get(Seat, (1, 2))
        assert booking.advance(db, place, "held", {"holder": "ann"})
        assert (seat.state, seat.holder, seat.revision) == ("held", "ann", 2)
        assert upsert(db, Seat, place | {"holder": "bob"})
        assert (seat.holder, seat.revision) == ("bob", 3)
        assert update_versioned(db, Seat, place, lambda row: {"holder": row.holder + "!"}) == 4
        assert (seat.holder, seat.revision) == ("bob!", 4)
        seat.holder = "cy"
        db.commit()
    assert column(engine, Seat.revision) == [1, 5]


@pytest.mark.parametrize(
    ("kind", "key", "field"), [(Seat, {"hall": 1, "number": 1}, "holder"), (Page, ACCOUNT, "text")]
)
def test_it_agrees_with_version_id_col(engine, kind, key, field):
    put(engine, kind, **key)
    for ours in (
        lambda db: update_versioned(engine, kind, key, lambda _: {field: "ours"}),
        lambda db: upsert(db, kind, key | {field: "ours"}),
    ):
        with Session(engine, expire_on_commit=False) as session:
            stale = session.scalar(sa.select(kind))
            session.commit()
            with engine.begin() as db:
                ours(db)
            setattr(stale, field, "theirs")
            with pytest.raises(StaleDataError):
                session.commit()


@pytest.mark.parametrize("key", [1, "1"], ids=["as loaded", "as in a URL"])
@only("sqlite", "mysql")
def test_a_sessions_object_gets_no_version_that_it_has_not_earned(engine, key):
    place, booking = {"hall": key, "number": 1}, StateMachine(Seat.state, {"free": ["held"]})
    put(engine, Seat, **place)
    with Session(engine, expire_on_commit=False) as db:
        seat = db.scalar(sa.select(Seat))
        db.commit()
        update_versioned(engine, Seat, place, lambda _: {"holder": "another"})
        assert (booking.advance(db, place, "held"), seat.state) == (True, "held")
        seat.holder = "lost update"
        with pytest.raises(StaleDataError):
            db.commit()


@only("postgresql")
def test_a_savepoints_rollback_reaches_the_sessions_object(engine):
    put(engine, Page, **ACCOUNT, text="old")
    with Session(engine) as db:
        page, savepoint = db.get(Page, 1), db.begin_nested()
        update_versioned(db, Page, ACCOUNT, lambda _: {"text": "new"})
        assert page.text == "new"
        savepoint.rollback()
        assert page.text == "old"


@only("mysql")
def test_upsert_on_a_table_with_triggers(engine):
    with engine.connect() as db:
        for event in ("INSERT", "UPDATE"):
            body = f"AFTER {event} ON prices FOR EACH ROW SET @seen = 1"
            db.execute(sa.text(f"CREATE TRIGGER on_{event} {body}"))
        try:
            rows = [
                {"id": n, "version": v, "barcode": n} for n, v in ("15", "15", "25", "16", "14")
            ]
            answers = [upsert(db, PRICES, row, version="version") for row in rows]
            assert answers == [True, False, True, True, False]
            with pytest.raises(sa.exc.IntegrityError):
                upsert(db, PRICES, {"id": 3, "barcode": "1"})
        finally:
            for event in ("INSERT", "UPDATE"):
                db.execute(sa.text(f"DROP TRIGGER on_{event}"))


def upsert_new_rows(engine, _):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        rows = ({"id": n, "barcode": str(n), "version": 1} for n in range(1500))
        return sum(upsert(db, PRICES, row, version="version") for row in rows)


@only("postgresql")
@pytest.mark.thorough("postgresql")
def test_racing_upserts_of_a_new_row_do_not_clash_on_its_second_key(setup, engine):
    assert sum(race(setup, upsert_new_rows, 6)) == 1500


def test_an_autocommit_connection_is_left_without_a_transaction(engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        assert update_versioned(db, ACCOUNTS, ACCOUNT, interfering(engine, [], 1)) == 2
    assert column(engine, ACCOUNTS.c.balance) == [8]


async def test_tasks_that_share_an_in_memory_database():
    engine = create_async_engine("sqlite+aiosqlite://")
    async with engine.begin() as db:
        await db.run_sync(ACCOUNTS.create)
        await aio.insert_once(db, ACCOUNTS, ACCOUNT | {"balance": 30})

    async def later(turns):
        for _ in range(turns):
            await asyncio.to_thread(int)
        await aio.update_versioned(engine, ACCOUNTS, ACCOUNT, debit)

    await asyncio.gather(*map(later, range(30)))
    async with engine.connect() as db:
        assert await db.scalar(sa.select(ACCOUNTS.c.balance)) == 0
    await engine.dispose()


def test_an_index_on_an_expression_and_an_enum_with_an_alias():
    phase = enum.Enum("Phase", {"NEW": 1, "CREATED": 1, "PAID": 2, "SHIPPED": 3})
    columns = sa.Column("tenant", sa.Integer), sa.Column("phase", sa.Enum(phase), default=phase.NEW)
    index = sa.Index("u", "tenant", sa.text("lower(mail)"), unique=True)
    table = sa.Table("t", sa.MetaData(), *columns, sa.Column("mail", sa.Text), index)
    machine = StateMachine(table.c.phase, {"NEW": ["PAID"], "PAID": ["SHIPPED"]})
    with sa.create_engine("sqlite://").begin() as db:
        table.create(db)
        db.execute(table.insert(), [{"tenant": 1, "mail": mail} for mail in "ab"])
        with pytest.raises(InvalidValue, match="several rows"):
            machine.advance(db, {"tenant": 1}, "PAID")
        assert machine.advance(db, {"mail": "a"}, "PAID")
        assert db.scalars(sa.select(table.c.phase)).all() == [phase.PAID, phase.NEW]


@only(SNAPSHOT)
@pytest.mark.parametrize(
    "preparation",
    [
        "CREATE SCHEMA b; CREATE TABLE b.orders (LIKE orders); SET LOCAL search_path = b",
        "SET LOCAL ROLE tenant",
    ],
)
def test_a_look_past_the_snapshot_shows_no_row_that_the_caller_may_not_see(engine, preparation):
    put(engine, ORDERS, **ORDER, status="PAID")
    with engine.begin() as db:
        rights = "IN ROLE pg_write_all_data, pg_read_all_data"
        db.execute(sa.text(f"DROP ROLE IF EXISTS tenant; CREATE ROLE tenant {rights}"))
        db.execute(sa.text("ALTER TABLE orders ENABLE ROW LEVEL SECURITY"))
    with engine.connect() as db:
        db.execute(sa.text(preparation))
        with pytest.raises(NotFound):
            FLOW.advance(db, ORDER, "PAID")


def test_inheritance(engine):
    def add_one(row):
        return {"cents": row.cents + 1, "digits": row.digits + "!"}

    with Session(engine) as db:
        assert insert_once(db, Cash, {"id": 50, "cents": 1})
        assert insert_once(db, Card, {"id": 51, "cents": 2, "digits": "42"})
        assert insert_once(db, Card, {"id": 52, "cents": 3, "digits": "42"}) is False
        for version, is_written in ((2, True), (3, True), (2, False)):
            values = {"id": 53, "cents": version, "digits": str(version), "version": version}
            assert upsert(db, Card, values, version="version") is is_written
        db.commit()
        assert update_versioned(engine, Card, {"digits": "42"}, add_one) == 2
        with pytest.raises(NotFound):
            update_versioned(engine, Cash, {"id": 51}, add_one)
        with pytest.raises(InvalidValue, match="not a Card"):
            upsert(db, Card, {"id": 50, "cents": 9})
        with pytest.raises(NotFound):
            StateMachine(Card.cents, {1: [9]}).advance(db, {"id": 50}, 9)
        for state, to in ((Card.cents, 4), (Card.digits, "4")):
            assert StateMachine(state, {type(to)(3): [to]}).advance(db, {"id": 53}, to)
        with pytest.raises(TransactionMisuse), engine.connect() as alone:
            insert_once(alone.execution_options(isolation_level="AUTOCOMMIT"), Card, {"id": 60})
        found = db.scalars(sa.select(Payment).order_by(Payment.id))
        assert [(type(p), p.cents, getattr(p, "digits", None)) for p in found] == [
            (Cash, 1, None),
            (Card, 3, "42!"),
            (Card, 4, "4"),
        ]


@pytest.mark.parametrize("kind", [*stores.ASYNC_DRIVERS, "postgresql", "sqlite"])
async def test_the_async_twins(new_store, kind):
    url = new_store(kind)
    blocking = engine_for(stores.with_driver(url))
    Base.metadata.create_all(blocking)
    engine = create_async_engine(url) if "+" in kind else blocking
    db, flow = (
        AsyncSession(engine) if "+" in kind else Session(engine),
        aio.StateMachine(ORDERS.c.phase, MOVES),
    )
    for answer in (True, False):
        assert await aio.insert_once(db, ORDERS, ORDER) is answer
        assert await flow.advance(db, ORDER, "PAID") is answer
        for version in (1, 2):
            values = ACCOUNT | {"balance": 40, "version": version}
            assert await aio.upsert(db, ACCOUNTS, values, version="version") is answer
    assert await aio.update_versioned(db, ACCOUNTS, ACCOUNT, debit, expect=2) == 3
    with pytest.raises(VersionConflict):
        await aio.update_versioned(db, ACCOUNTS, ACCOUNT, debit, expect=None)
    pricing = aio.StateMachine(PRICES.c.cents, {1: [1]})
    for version in (None, False):
        assert await aio.upsert(db, PRICES, {"id": 1, "cents": 1}, version=version)
        assert await pricing.advance(db, ACCOUNT, 1, version=version)
    assert await aio.upsert(db, PRICES, {"id": 1, "cents": 1})
    assert await aio.update_versioned(db, PRICES, ACCOUNT, lambda _: {}) == 2
    await (db.commit() if "+" in kind else asyncio.to_thread(db.commit))

    async def slowly(row):
        await asyncio.sleep(0)
        return debit(row)

    debits = (aio.update_versioned(engine, ACCOUNTS, ACCOUNT, slowly) for _ in range(39))
    assert sorted(await asyncio.gather(*debits)) == list(range(4, 43))

    began = asyncio.Event()
    stuck = asyncio.create_task(
        aio.update_versioned(
            engine, ACCOUNTS, ACCOUNT, lambda _: began.set() or asyncio.Future(), lock_after=0
        )
    )
    await began.wait()
    stuck.cancel()
    await asyncio.wait([stuck])
    assert (engine.pool.checkedout(), column(blocking, ACCOUNTS.c.balance)) == (0, [0])
    await (engine.dispose() if "+" in kind else asyncio.sleep(0))
