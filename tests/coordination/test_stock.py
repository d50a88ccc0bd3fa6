"""`Stock`, on every store."""

import asyncio
import random
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from onceward import (
    IllegalTransition,
    InvalidKey,
    InvalidValue,
    KeyReused,
    NotFound,
    OncewardError,
    ReservationLapsed,
    StoreUnavailable,
    aio,
)
from onceward.coordination import Reservation, Stock
from onceward.coordination.sql import counters, stocks
from tests.support import processes, stores
from tests.support.stores import only_store
from tests.support.waiting import until

pytestmark = pytest.mark.migrated


@pytest.fixture
def stock(store):
    stock = Stock(store, "sku-1")
    stock.add(10, key="delivery")
    return stock


def test_each_call_is_safe_to_repeat(stock):
    for _ in range(2):
        stock.add(10, key="delivery")
        assert [stock.reserve(3, key="a"), stock.reserve(7, key=42)] == [True, True]
        assert stock.reserve(1, key="c") is False
        stock.confirm("a")
    assert stock.available() == 0
    for _ in range(2):
        stock.cancel("42")
    assert [stock.reserve(7, key=42), stock.reserve(1, key="c")] == [False, True]
    assert stock.available() == 6
    assert stock.reservations() == [
        ("42", 7, "cancelled"),
        ("a", 3, "confirmed"),
        ("c", 1, "reserved"),
    ]


def test_a_cancel_that_overtakes_its_reserve_wins(stock):
    stock.cancel("a")
    assert (stock.reserve(2, key="a"), stock.available()) == (False, 10)


def test_what_is_refused_changes_nothing(stock):
    for key in "ab":
        stock.reserve(2, key=key)
    stock.confirm("a")
    stock.cancel("b")
    for call, error in (
        (lambda: stock.cancel("a"), IllegalTransition),
        (lambda: stock.confirm("b"), IllegalTransition),
        (lambda: stock.confirm("delivery"), NotFound),
        (lambda: stock.reserve(3, key="a"), KeyReused),
        (lambda: stock.reserve(3, key="b"), KeyReused),
        (lambda: stock.add(3, key="delivery"), KeyReused),
        (lambda: stock.reserve(1, key=None), InvalidKey),
    ):
        with pytest.raises(error):
            call()
    for amount in (0, -1, 1.0, True, "1", Decimal(1), None, 10**13):
        for call in (stock.add, stock.reserve):
            with pytest.raises(InvalidValue):
                call(amount, key="new")
    assert stock.available() == 8


def test_names_and_keys_are_text_byte_for_byte(store, stock):
    keys = ["k", "K", "k ", "k\n1 2 ", "{}*", "count", "é\0", b"\xff", "\\xff"]
    assert all(stock.reserve(1, key=key) for key in keys)
    other = Stock(store, "SKU-1")
    assert (stock.available(), other.available(), other.reserve(1, key="k")) == (1, 0, False)
    other.add(10**12, key="delivery")
    other.delete()
    other.add(5, key="delivery")
    assert (other.available(), {r.key for r in stock.reservations()}) == (5, set(keys))


@pytest.mark.parametrize("noticed_by", ["available", "reserve", "confirm"])
@pytest.mark.thorough("cluster", "mysql", "sqlite")
def test_a_reservation_lapses(stock, noticed_by):
    assert stock.reserve(2, key="paid", lapse=1)
    stock.confirm("paid")
    assert stock.reserve(3, key="kept", lapse=600)
    assert stock.reserve(5, key="slow", lapse=1)
    if noticed_by == "available":
        until(lambda: stock.available() == 5)
    elif noticed_by == "reserve":
        until(lambda: stock.reserve(5, key="next"))
        stock.cancel("next")
    else:
        until(lambda: not stock.reserve(5, key="slow"))
    with pytest.raises(ReservationLapsed, check=lambda error: error.is_stale):
        stock.confirm("slow")
    stock.cancel("slow")
    assert (stock.reserve(5, key="slow"), stock.available()) == (False, 5)
    assert Reservation("slow", 5, "lapsed") in stock.reservations()


@only_store("redis", "sqlite")
async def test_a_crowd_that_lapses_together(store, monkeypatch):
    monkeypatch.setattr(stocks, "_BATCH_SIZE", 7)
    stock, count = aio.Stock(store, "sku-1", lapse=0.001), 30 if "sqlite" in store else 1200
    await stock.add(count, key="delivery")
    await asyncio.gather(*(stock.reserve(key=number) for number in range(count)))
    while await stock.reserve(key=count - 1):
        pass
    assert await stock.reserve(count, key="all", lapse=600)
    assert len(await stock.reservations()) == count + 1


CALLS = st.tuples(
    st.sampled_from(["add", "reserve", "confirm", "cancel"]),
    st.sampled_from("abc"),
    st.integers(1, 3),
)


def test_redis_and_sql_agree_and_stock_is_conserved(new_store):
    urls = [new_store("redis"), "sqlite://"]

    @given(st.lists(CALLS, max_size=14))
    def check(calls):
        name, histories = uuid.uuid4(), []
        for stock in (Stock(url, name) for url in urls):
            history, added = [], {}
            for method, key, amount in calls:
                amounts = [amount] * (method in ("add", "reserve"))
                try:
                    history.append(getattr(stock, method)(*amounts, key=key))
                    added |= {key: amount} if method == "add" else {}
                except OncewardError as error:
                    history.append(type(error))
            held = [r.quantity for r in stock.reservations() if r.state != "cancelled"]
            assert 0 <= stock.available() == sum(added.values()) - sum(held)
            histories.append(history)
        assert histories[0] == histories[1]

    check()


def buy(number, start, store):
    stock, buyers = Stock(store, "sku-1"), random.Random(number).sample(range(150), 150)
    start()
    return [buyer for buyer in buyers if stock.reserve(1, key=buyer)]


@pytest.mark.thorough("mysql")
def test_150_buyers_who_each_send_four_times_get_100_items(store):
    Stock(store, "sku-1").add(100, key="delivery")
    sold = {buyer for won in processes.together(buy, 4, store) for buyer in won}
    assert (len(sold), Stock(store, "sku-1").available()) == (100, 0)


@pytest.mark.parametrize("kind", ["redis", "cluster", *stores.ASYNC_DRIVERS])
async def test_the_async_twin(new_store, kind):
    stock = aio.Stock(new_store(kind), "sku-1")
    await stock.add(20, key="delivery")
    answers = await asyncio.gather(*(stock.reserve(1, key=n % 30) for n in range(60)))
    first, second, *_ = sold = sorted({n % 30 for n, answer in enumerate(answers) if answer})
    await stock.confirm(first)
    await stock.cancel(second)
    assert (len(sold), await stock.available()) == (20, 1)
    await stock.delete()
    assert await stock.reservations() == []


@only_store("postgresql", "mysql")
@pytest.mark.parametrize("level", ["AUTOCOMMIT", "SERIALIZABLE"])
async def test_a_users_engine_at_any_isolation(store, level):
    engine = sa.create_engine(stores.with_driver(store)).execution_options(isolation_level=level)
    stock = aio.Stock(engine, "sku-1")
    await stock.add(20, key="delivery")
    assert sum(await asyncio.gather(*(stock.reserve(1, key=n) for n in range(60)))) == 20
    engine.dispose()


@pytest.mark.parametrize(("kind", "marker"), [("redis", b"reserve"), ("postgresql", b"COMMIT")])
def test_a_lost_reply_takes_nothing_twice(new_store, relayed, kind, marker):
    relay, url = relayed(new_store(kind))
    stock = Stock(url, "sku-1")
    stock.add(10, key="delivery")
    relay.lose_reply_to(marker)
    assert (stock.reserve(4, key="a"), stock.available(), relay.sprung.is_set()) == (True, 6, True)


def test_a_full_redis_refuses_a_reserve_whole(own_redis):
    stock = Stock((server := own_redis()).url, "sku-1", lapse=600)
    stock.add(10, key="delivery")
    server.client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailable, match="OOM"):
        stock.reserve(4, key="a")
    assert (stock.available(), stock.reservations()) == (10, [])


@pytest.mark.thorough
def test_the_flash_sale_example_reconciles_through_kills(new_store):
    example = Path(__file__).parents[2] / "examples/flash_sale.py"
    command = [
        sys.executable,
        example,
        new_store("redis"),
        stores.with_driver(new_store("postgresql")),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "100 items, 100 confirmed in the stock, 100 confirmed orders, 0 left" in result.stdout


@only_store("postgresql", "mysql")
def test_two_who_see_a_reservation_lapse_put_it_back_once(store, monkeypatch):
    (stock := Stock(store, "sku-1")).add(1, key="delivery")
    stock.reserve(1, key="slow", lapse=0.001)
    lock, rivals = counters.add, [stock]

    def lock_after_a_rival(*args):
        while rivals:
            rival = rivals.pop()
            until(rival.available)
        return lock(*args)

    monkeypatch.setattr(counters, "add", lock_after_a_rival)
    assert (until(stock.available), rivals) == (1, [])
