"""A million messages that are worked off, held or delayed, beside fewer, with fsync on."""

import contextlib
import re
import statistics
import time
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

import onceward
from benchmarks.figures import Figure
from benchmarks.harness import ORDER
from onceward.messaging import Consumer, Relay, send
from onceward.messaging.tables import DEAD_LETTERS, DELAYED, PARKED
from tests.support import processes, stores
from tests.support.servers import Postgres, Redis

TITLE = "A backlog of a million messages"
SIZES = (100_000, 1_000_000)
FILL = """
    INSERT INTO onceward_outbox (topic, id, partition_key, body)
    SELECT 'orders', gen_random_uuid(), convert_to((n % 1000)::text, 'UTF8'), :body
    FROM generate_series(1, :size) AS n
"""
# After each hundred messages of the key "held" comes one of another key.
FILL_HELD = """
    INSERT INTO onceward_outbox (topic, id, partition_key, body)
    SELECT 'orders', gen_random_uuid(),
        convert_to(CASE WHEN n % 101 = 0 THEN (n % 1000)::text ELSE 'held' END, 'UTF8'), :body
    FROM generate_series(1, :size + :size / 100) AS n
"""
FILL_DELAYED = """
    INSERT INTO onceward_delayed (topic, id, body, due_at)
    SELECT 'orders', lpad(n::text, 36, '0'), :body, now() + interval '1 day' + n * interval '1 ms'
    FROM generate_series(1, :size) AS n
"""
BESIDE_DELAYED, COMING_DUE = 10_000, 30


def pay(db, message):
    db.execute(INSERT, {"entry": message.json()["order_id"]})


def pay_unless_held(db, message):
    if message.partition_key == "held":
        raise ValueError("this key's first message becomes a dead letter")
    pay(db, message)


INSERT = stores.LEDGER.insert()
RELAY, OF_REDIS, OF_OUTBOX = "Relay, outbox to Redis", "Consumer of Redis", "Consumer of the outbox"
HOLDING = "Consumer with a held key"
WORKERS = {
    RELAY: lambda store, broker: Relay(store, broker),
    OF_REDIS: lambda store, broker: Consumer(broker, "orders", pay, group="a", store=store),
    OF_OUTBOX: lambda store, _: Consumer(store, "orders", pay, group="b"),
    HOLDING: lambda store, _: Consumer(store, "orders", pay_unless_held, group="c", attempts=1),
}


def work(name, store, broker, pipe):
    service, began = WORKERS[name](store, broker), time.perf_counter()
    service.drain()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    pipe.send((time.perf_counter() - began, int(peak) / 1024))


@contextlib.contextmanager
def database():
    with Postgres(durable=True) as server, server.empty() as store:
        engine = sa.create_engine(stores.with_driver(store), poolclass=sa.NullPool)
        onceward.migrate(engine)
        stores.LEDGER.create(engine)
        yield store, engine


def fill(engine, statement, size):
    with engine.begin() as db:
        db.execute(sa.text(statement), {"body": ORDER, "size": size})


def count(engine, table):
    with engine.connect() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(table))


@contextlib.contextmanager
def reporting(function, *args):
    """Run a function in a process, and give what waits for its next report."""
    ours, theirs = processes.CONTEXT.Pipe()
    with processes.child(function, *args, theirs):
        theirs.close()  # so that the process's death ends the wait
        yield ours.recv


def drained(name, store, broker=None):
    """Return the seconds that a worker took to drain, and its peak memory in MiB."""
    with reporting(work, name, store, broker) as report:
        return report()


def measure(names, size):
    with database() as (store, engine), Redis() as broker:
        fill(engine, FILL, size)
        for name in names:
            seconds, peak = drained(name, store, broker.url)
            yield name, (size / seconds, peak)
        assert count(engine, stores.LEDGER) == size


def worked_off():
    small, large = (
        dict(measure([RELAY, OF_REDIS], size)) | dict(measure([OF_OUTBOX], size)) for size in SIZES
    )
    for name in (RELAY, OF_REDIS, OF_OUTBOX):
        (rate, peak), (later_rate, later_peak) = small[name], large[name]
        yield Figure(f"{name}, a second", later_rate, "100,000", rate)
        yield Figure(f"{name}, peak MiB", later_peak, "100,000", peak, is_cost=True)


def measure_held(size):
    with database() as (store, engine):
        fill(engine, FILL_HELD, size)
        seconds, peak = drained(HOLDING, store)
        healthy = size // 100
        counts = [count(engine, table) for table in (stores.LEDGER, DEAD_LETTERS, PARKED)]
        assert counts == [healthy, 1, size - 1], counts
    return healthy / seconds, peak


def held():
    (rate, peak), (later_rate, later_peak) = map(measure_held, SIZES)
    what = "Held behind a dead letter"
    yield Figure(f"{what}, other keys' messages a second", later_rate, "100,000", rate)
    yield Figure(f"{what}, peak MiB", later_peak, "100,000", peak, is_cost=True)


def report_lateness(store, pipe):
    def handler(db, message):
        pipe.send(time.time() - message.json())

    Consumer(store, "orders", handler, group="b").run()


def measure_delayed(size):
    with database() as (store, engine):
        fill(engine, FILL_DELAYED, size)
        fill(engine, FILL, BESIDE_DELAYED)
        seconds, peak = drained(OF_OUTBOX, store)
        assert count(engine, stores.LEDGER) == BESIDE_DELAYED
        with reporting(report_lateness, store) as report:
            with engine.begin() as db:
                send(db, "orders", 0)
            report()  # the consumer is running
            with engine.begin() as db:
                for due in [time.time() + 1 + number / 10 for number in range(COMING_DUE)]:
                    send(db, "orders", due, at=datetime.fromtimestamp(due, UTC))
            lateness = [report() * 1000 for _ in range(COMING_DUE)]
        assert count(engine, DELAYED) == size
    return BESIDE_DELAYED / seconds, peak, statistics.median(lateness), max(lateness)


def delayed():
    rate, peak, median, worst = zip(measure_delayed(SIZES[-1]), measure_delayed(0), strict=True)

    def figure(what, pair, **goal):
        return Figure(f"Beside delayed messages, {what}", pair[0], "none", pair[1], **goal)

    yield figure("a second", rate)
    yield figure("peak MiB", peak, is_cost=True)
    yield figure("median lateness, ms", median, is_cost=True)
    yield figure("worst lateness, ms", worst, is_cost=True)


def figures():
    yield from worked_off()
    yield from held()
    yield from delayed()
