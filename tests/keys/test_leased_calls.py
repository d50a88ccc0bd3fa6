"""A leased call inside an atomic attempt, whose rollback may take away the id that keyed it."""

import contextlib
import itertools
import re

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

import onceward
from onceward import atomic, idempotent
from onceward.messaging import Consumer, send
from tests.support import stores
from tests.support.stores import Entry, entries, only, states, write
from tests.support.waiting import until


class Shop:
    def __init__(self, engine, store):
        self.engine, self.charges, self.ids = engine, [], itertools.count(1)
        self.charge = idempotent(store, key="id_", name="charge", retry_on=KeyError)(self._charge)

    def _charge(self, id_):
        if id_ == "declined":
            raise KeyError
        self.charges.append(id_)

    def place(self, ids, *, fails=False, order="O-1"):
        @atomic(key="order", name="place")
        def place(db, order):
            write(db, order)
            for id_ in ids:
                with contextlib.suppress(KeyError):
                    self.charge(id_)
            if fails:
                raise TimeoutError

        with contextlib.suppress(TimeoutError), self.engine.begin() as db:
            place(db, order)


@pytest.fixture(params=["redis", "sqlite", "mysql"])
def keys(request, new_store):
    return new_store(request.param)


@only("postgresql")
def test_a_retry_with_a_new_id_is_refused_until_the_old_key_is_released(engine, keys, command):
    shop = Shop(engine, keys)
    shop.place([1], fails=True)
    for new_id in (2, 2, 3):
        with pytest.raises(onceward.TransactionMisuse, match=r"with the key '1'") as refusal:
            shop.place([new_id])
    shop.place([9], order="another order")
    assert (shop.charges, states(keys)) == ([1, 9], {"1": "done", "9": "done"})
    words = re.search(r"`onceward (keys release.*)`", str(refusal.value))[1].split()
    command(*words, "--store", keys, "--yes")
    shop.place([4])
    assert (shop.charges, entries(engine)) == ([1, 9, 4], ["another order", "O-1"])


@only("postgresql")
@pytest.mark.parametrize(
    ("first", "retry", "charged"),
    [([1, 2], [1, 2, 3], [1, 2, 3]), ([1, 2], [2, 1, 1, 3], [1, 2, 3]), (["declined"], [1], [1])],
)
def test_a_retry_that_repeats_the_earlier_keys_may_go_on(engine, keys, first, retry, charged):
    shop = Shop(engine, keys)
    shop.place(first, fails=True)
    shop.place(retry)
    assert (shop.charges, entries(engine)) == (charged, ["O-1"])


@only("postgresql")
def test_a_messages_retry_is_refused_too(engine, new_store):
    shop = Shop(engine, new_store("sqlite"))

    def handler(db, message):
        shop.charge(write(db, "order").inserted_primary_key[0])
        assert len(shop.charges) > 1

    with engine.begin() as db:
        send(db, "t", 1)
    Consumer(engine, "t", handler, group="g", attempts=3, delay=0).drain()
    with engine.connect() as db:
        error = db.scalar(sa.text("SELECT error FROM onceward_dead_letters"))
    assert (shop.charges, "with the key '1'" in error) == ([1], True)


@pytest.mark.parametrize("commits", [True, False])
def test_a_change_that_is_not_yet_flushed_counts_as_a_write(engine, new_store, commits):
    store = new_store("sqlite")
    add = idempotent(store, key="order", name="n")(lambda db, order: db.add(Entry(entry=order)))
    with Session(engine) as db:
        add(db, "A")
        db.commit() if commits else db.rollback()
    assert (entries(engine), states(store)) == (
        (["A"], {"A": "done"}) if commits else ([], {"A": "unknown"})
    )


def test_a_function_that_commits_by_itself_is_done_at_once(engine, new_store):
    store = new_store("sqlite")

    @idempotent(store, key="order", name="n")
    def place(db, order):
        write(db, order)
        db.commit()
        db.execute(stores.LEDGER.select())

    with Session(engine) as db:
        place(db, "A")
        assert states(store) == {"A": "done"}


@only("postgresql")
def test_another_transaction_gets_no_replay_before_the_commit(engine):
    place = idempotent(engine, key="order", name="n", wait=0)(
        lambda db, order: write(db, order).rowcount
    )
    with engine.begin() as first, engine.begin() as second:
        place(first, "A")
        second.execute(sa.select(1))
        with pytest.raises(onceward.InProgress):
            place(second, "A")
    assert (entries(engine), states(engine)) == (["A"], {"A": "done"})


@only("sqlite")
def test_a_session_that_has_only_binds_by_class(engine, new_store):
    store = new_store("sqlite")
    add = idempotent(store, key="order", name="n")(lambda db, order: db.add(Entry(entry=order)))
    with Session(binds={Entry: engine}) as db:
        add(db, "A"), add(db, "A")
        db.commit()
    assert (entries(engine), states(store)) == (["A"], {"A": "done"})


@only("sqlite")
def test_an_atomic_key_that_has_expired_starts_afresh(engine, new_store):
    shop = Shop(engine, new_store("sqlite"))
    remind = atomic(key="user", name="n", ttl=0.05)(lambda db, user: shop.charge(next(shop.ids)))
    for _ in range(2):
        with engine.begin() as db:
            remind(db, "ann")
        until(lambda: not states(engine))
    assert shop.charges == [1, 2]
