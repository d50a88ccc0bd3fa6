"""Which writes raise a row's version."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from onceward import VersionConflict
from onceward.versions import StateMachine, update_versioned, upsert
from tests.support.tables import PRICES, Card, Cash, Page, Payment, Seat, column
from tests.versions.helpers import ACCOUNT, only, put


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
