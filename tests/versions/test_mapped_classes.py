"""The versioned writes with the ORM's classes and sessions."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import StaleDataError

from onceward import InvalidValue, NotFound, TransactionMisuse
from onceward.versions import StateMachine, insert_once, update_versioned, upsert
from tests.support.tables import Card, Cash, Page, Payment, Seat, column
from tests.versions.helpers import ACCOUNT, only, put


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
