"""`insert_once` and `upsert`, on each database and isolation level."""

import random

import pytest
import sqlalchemy as sa

from onceward import ConfigurationError
from onceward.versions import insert_once, upsert
from tests.support.tables import ACCOUNTS, ORDERS, PRICES, column
from tests.versions.helpers import ACCOUNT, ORDER, SETUPS, only, put, race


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
