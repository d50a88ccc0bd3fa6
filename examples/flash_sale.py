"""A flash sale: reserve in Redis, settle in SQL, and reconcile the two, while workers are killed.

    python examples/flash_sale.py redis://localhost sqlite:///sale.db

The first is a store. The second is a SQLAlchemy URL, such as mysql+pymysql://user@host/database.

The stock has the last word. An order is written as pending, then the reservation is confirmed,
and only then the order. Wherever a worker dies, one of two things is left: a reservation without
an order, which lapses, or a pending order, which the buyer's retry or `reconcile` settles.
"""

import multiprocessing
import os
import random
import signal
import sys
import time
import uuid

import sqlalchemy as sa

from onceward import ReservationLapsed
from onceward.coordination import Stock
from onceward.versions import StateMachine, insert_once

ITEMS, BUYERS, WORKERS = 100, 150, 4
LAPSE = 2  # seconds; a real sale gives minutes

orders = sa.Table(
    "flash_orders",
    sa.MetaData(),
    sa.Column("sale", sa.String(32), primary_key=True),
    sa.Column("buyer", sa.String(32), primary_key=True),
    sa.Column("status", sa.String(16), default="pending"),
)
flow = StateMachine(orders.c.status, {"pending": ["confirmed", "lapsed"]})


def buy(stock, engine, order):
    """Safe to repeat from the start."""
    if not stock.reserve(1, key=order["buyer"], lapse=LAPSE):
        return  # most buyers of a real sale end here, and never reach the database
    maybe_die()
    with engine.begin() as db:
        insert_once(db, orders, order)
    maybe_die()
    settle(stock, engine, order, maybe_die)


def settle(stock, engine, order, between=lambda: None):
    try:
        stock.confirm(order["buyer"])
        status = "confirmed"
    except ReservationLapsed:
        status = "lapsed"
    between()
    with engine.begin() as db:
        flow.advance(db, order, status)


def reconcile(stock, engine, sale):
    for buyer in buyers_with(engine, sale, "pending"):
        settle(stock, engine, {"sale": sale, "buyer": buyer})


def buyers_with(engine, sale, status):
    with engine.connect() as db:
        return set(db.scalars(sa.select(orders.c.buyer).filter_by(sale=sale, status=status)))


def open_stock(store, sale):
    # So that this made-up sale runs on any Redis. For a real one, leave allow_loss out.
    return Stock(store, sale, allow_loss=True)


def maybe_die():
    if random.random() < 0.05:
        os.kill(os.getpid(), signal.SIGKILL)


def work(store, database, sale, buyers, place):
    """Half of the buyers whose request dies send it again; the others walk away."""
    stock, engine = open_stock(store, sale), sa.create_engine(database)
    while place.value < len(buyers):
        buyer, is_persistent = buyers[place.value], place.value % 2
        place.value += not is_persistent
        buy(stock, engine, {"sale": sale, "buyer": buyer})
        place.value += is_persistent


def serve(store, database, sale, buyers):
    """Returns how many workers were killed."""
    context, kills = multiprocessing.get_context("forkserver"), 0
    context.set_forkserver_preload(["__main__", "onceward.coordination.redis"])
    shares = [(buyers[n::WORKERS], context.RawValue("i")) for n in range(WORKERS)]
    while shares:
        workers = [context.Process(target=work, args=(store, database, sale, *s)) for s in shares]
        for worker in workers:
            worker.start()
        codes = [worker.join() or worker.exitcode for worker in workers]
        if any(code > 0 for code in codes):
            sys.exit("A worker failed.")
        shares = [share for share, code in zip(shares, codes, strict=True) if code]
        kills += len(shares)
    return kills


def main(store, database):
    sale, engine = uuid.uuid4().hex, sa.create_engine(database)
    orders.create(engine, checkfirst=True)
    stock, kills = open_stock(store, sale), 0
    stock.add(ITEMS, key="delivery")
    for wave in range(20):  # what lapses goes to later buyers
        kills += serve(store, database, sale, [f"{wave}-{n}" for n in range(BUYERS)])
        reconcile(stock, engine, sale)
        while any(each.state == "reserved" for each in stock.reservations()):
            time.sleep(0.1)
        if not stock.available():
            break
    sold = {each.key for each in stock.reservations() if each.state == "confirmed"}
    ordered, left = buyers_with(engine, sale, "confirmed"), stock.available()
    stock.delete()
    print(f"{kills} workers were killed.")
    print(f"{ITEMS} items, {len(sold)} confirmed in the stock,", end=" ")
    print(f"{len(ordered)} confirmed orders, {left} left")
    return sold == ordered and len(sold) + left == ITEMS


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 3 else not main(*sys.argv[1:]))
