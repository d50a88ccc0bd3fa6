"""In a message's handler, a key is kept by default for as long as the message may come again."""

import uuid

import pytest
import sqlalchemy as sa

import onceward
from onceward import atomic, idempotent
from onceward.keys.rows import KEYS
from onceward.runtime.durations import DAY
from tests.support.stores import days_kept, in_a_handler, only, only_store, write


@only_store("sqlite", "redis")
def test_a_default_ttl_grows_and_a_given_one_stands(store, guarded):
    def guard(**options):
        decorator = idempotent(store, key="order", name="n", **options)
        return guarded(decorator)(lambda order: uuid.uuid4())

    usual = guard()
    with in_a_handler(days=14):
        receipt = usual("default")
        guard(ttl=DAY)("given")
        guard(ttl=None)("for ever")
    with in_a_handler(days=0.1):
        usual("short inbox")
    with in_a_handler(days=200 * 365):
        usual("endless inbox")
    usual("outside")
    assert usual("default") == receipt
    assert days_kept(store) == {
        "default": 14,
        **dict.fromkeys(["given", "short inbox", "outside"], 1),
        **dict.fromkeys(["for ever", "endless inbox"]),
    }


def test_an_atomic_key_is_kept_as_long(engine):
    debit = atomic(key="order", name="n")(lambda db, order: write(db, order) and uuid.uuid4())
    with engine.begin() as db:
        debit(db, "before")
        with in_a_handler(days=14):
            receipt = debit(db, "inside")
        debit(db, "after")
    with engine.begin() as db:
        assert debit(db, "inside") == receipt
    assert days_kept(engine) == {"before": 1, "inside": 14, "after": 1}


@only("postgresql")
def test_a_key_that_is_done_at_a_later_commit_is_kept_as_long(engine, new_store):
    store = new_store("sqlite")
    place = idempotent(store, key="order", name="n")(lambda db, order: write(db, order) and None)
    with engine.begin() as db, in_a_handler(days=14):
        place(db, "A")
    assert days_kept(store) == {"A": 14}


@only_store("sqlite", "redis")
def test_an_unknown_key_stays_and_is_kept_as_long_once_it_is_settled(store):
    @idempotent(store, key="order", on_unknown=lambda attempt: "found")
    def charge(order):
        raise ConnectionError

    with in_a_handler(days=14):
        with pytest.raises(ConnectionError):
            charge("A")
        assert days_kept(store) == {"A": None}
        assert (charge("A"), days_kept(store)) == ("found", {"A": 14})


@only("postgresql")
def test_the_note_of_a_leased_call_is_kept_as_long(engine, new_store, stack):
    stack.callback((keys := sa.create_engine(new_store("sqlite"))).dispose)
    charge = idempotent(keys, key="id_", name="charge")(lambda id_: None)
    place = atomic(key="order", name="place")(lambda db, order: charge(1))
    onceward.migrate(keys)
    with engine.begin() as db, in_a_handler(days=14):
        place(db, "A")
    with keys.connect() as db:
        note, key = db.scalars(sa.select(KEYS.c.expires_at).order_by(KEYS.c.expires_at))
    assert (round((key - note) / DAY), days_kept(keys)) == (0, {"1": 14})
