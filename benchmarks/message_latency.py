"""From a commit to its handler in another process, on an idle PostgreSQL with fsync on: ms."""

import random
import statistics
import time

import sqlalchemy as sa

from benchmarks.figures import Figure
from onceward.messaging import Consumer, Relay, send
from tests.support import processes, stores
from tests.support.servers import Postgres, Redis

TITLE = "From a commit to its handler, ms"
MESSAGES = 200
WARMING = 10
# A consumer of the outbox may take six times as long as a bare LISTEN.


def consume(broker, store, pipe):
    def handler(db, message):
        pipe.send(time.perf_counter())

    Consumer(broker, "orders", handler, group="billing", store=store).run()


def relay(store, broker):
    Relay(store, broker).run()


def listen(store, pipe):
    """The least that any reader of a table can do."""
    with sa.create_engine(stores.with_driver(store), isolation_level="AUTOCOMMIT").connect() as db:
        db.exec_driver_sql("LISTEN onceward_outbox")
        pipe.send(None)
        while any(db.connection.driver_connection.notifies(stop_after=1)):
            pipe.send(time.perf_counter())


def measure(store, pipe, count=MESSAGES, notify=True):
    engine, times, gaps = sa.create_engine(stores.with_driver(store)), [], random.Random(1)
    for _ in range(WARMING + count):
        time.sleep(gaps.uniform(0.02, 0.04))
        with engine.connect() as db:
            send(db, "orders", {"order": "O-1"}, notify=notify)
            began = time.perf_counter()
            db.commit()
        times.append((pipe.recv() - began) * 1000)
    engine.dispose()
    cuts = statistics.quantiles(times[WARMING:], n=20)
    return {"median": cuts[9], "95th percentile": cuts[18]}


def figures():
    ours, theirs = processes.CONTEXT.Pipe()
    rows = []
    with Postgres(durable=True) as server, Redis() as broker:
        with server.empty() as store, processes.child(listen, store, theirs):
            ours.recv()
            bare = measure(store, ours)
        with server.empty() as store, processes.child(consume, store, store, theirs):
            rows.append(("A consumer of the outbox", measure(store, ours)))
            rows.append(("The same by polling alone", measure(store, ours, 20, notify=False)))
        with (
            server.empty() as store,
            processes.child(relay, store, broker.url),
            processes.child(consume, broker.url, store, theirs),
        ):
            rows.append(("Through a relay and Redis", measure(store, ours)))
    for what, times in rows:
        for cut, took in times.items():
            yield Figure(f"{what}, {cut}", took, "a bare LISTEN", bare[cut], is_cost=True)
