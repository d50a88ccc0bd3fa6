"""Consumers that run many handlers at once, beside task queues, with fsync on.

To time some runs alone, with other options for the consumer or another number of `messages`:

    python -m benchmarks.consume_concurrently wait-redis insert-def concurrency=8
"""

import ast
import asyncio
import contextlib
import functools
import itertools
import sys
import time
from typing import NamedTuple

import sqlalchemy as sa
import uvloop

import onceward
from benchmarks.figures import Figure
from benchmarks.task_queues import WAIT, Celery, PgQueuer, Procrastinate, Setting, pay
from onceward.messaging import Consumer, Message, Relay
from tests.support import processes, stores
from tests.support.brokers import RabbitMq
from tests.support.kafka import Kafka
from tests.support.servers import Postgres, Redis
from tests.support.waiting import until

TITLE = "Many handlers at once, messages a second"
KEYS = 250
TIMEOUT = 120
SERVERS = {
    "sql": lambda: Postgres(durable=True),
    "redis": Redis,
    "rabbitmq": RabbitMq,
    "kafka": Kafka,
}
FILL = sa.text("""
    INSERT INTO onceward_outbox (topic, id, partition_key, body)
    SELECT :topic, gen_random_uuid(), convert_to((n % :keys)::text, 'UTF8'), convert_to(
        json_build_object('number', n, 'order_id', 'O-' || n, 'cents', 4200)::text, 'UTF8'
    )
    FROM generate_series(0, :messages - 1) AS n
""")
INSERT_ALL = sa.text("INSERT INTO ledger (entry) SELECT unnest(CAST(:entries AS text[]))")


class Timings:
    """When each message's handler began and ended, in memory that the processes share."""

    def __init__(self, messages):
        self.began, self.ended = (processes.CONTEXT.RawArray("d", messages) for _ in range(2))
        self.runs, self.process = (processes.CONTEXT.RawArray("B", messages) for _ in range(2))

    def record(self, process, order, began):
        number = order["number"]
        self.began[number], self.ended[number] = began, time.perf_counter()
        self.process[number] = process
        self.runs[number] += 1

    @property
    def are_complete(self):
        return 0 not in bytes(self.runs)

    def check_order(self):
        pairs = zip(self.ended, self.began[KEYS:], strict=False)
        assert all(ended <= next_began for ended, next_began in pairs), "a key's order was broken"

    def rate(self, at_once):
        """Return the rate once every process has warmed up, and before the work runs out."""
        ended, processes_ = zip(*sorted(zip(self.ended, self.process, strict=True)), strict=True)
        joined, count = max(map(processes_.index, set(processes_))), len(ended)
        first = min(joined + count // 5, count // 2)
        # Handlers that wait equally long end in waves, so the span has a whole number of those.
        span = (count * 9 // 10 - first) // at_once * at_once
        return span / (ended[first + span] - ended[first])


class Onceward:
    def __init__(self, *, is_async, **options):
        self.is_async, self.options = is_async, options

    def fill(self, setting):
        onceward.migrate(setting.store)
        if setting.broker.startswith("amqp"):  # which keeps messages only for a group that it knows
            self._consumer(setting, None).drain()
        with _engine(setting).begin() as db:
            db.execute(FILL, {"topic": setting.topic, "keys": KEYS, "messages": setting.messages})
            db.exec_driver_sql("ANALYZE onceward_outbox")
        if setting.broker != setting.store:
            Relay(setting.store, setting.broker).drain()

    def work(self, setting, record):
        self._consumer(setting, record).run()

    def _consumer(self, setting, record):
        waits = setting.handler == "wait"

        def blocking(db, message):
            began, order = time.perf_counter(), message.json()
            time.sleep(WAIT) if waits else pay(db, order)
            record(order, began)

        async def awaited(db, message):
            began, order = time.perf_counter(), message.json()
            await (asyncio.sleep(WAIT) if waits else pay(db, order))
            record(order, began)

        def blocking_without_db(message):
            blocking(None, message)

        async def awaited_without_db(message):
            await awaited(None, message)

        def batch(db, messages: list[Message]):
            began, orders = time.perf_counter(), [message.json() for message in messages]
            db.execute(INSERT_ALL, {"entries": [order["order_id"] for order in orders]})
            for order in orders:
                record(order, began)

        handler = batch if setting.handler == "batch" else awaited if self.is_async else blocking
        if self.options.get("delivery") == "at-least-once":
            handler = awaited_without_db if self.is_async else blocking_without_db
        # Kafka's groups span topics, so each run has a group of its own.
        where = {"group": setting.topic, "store": setting.store}
        return Consumer(setting.broker, setting.topic, handler, **where, **self.options)


class Run(NamedTuple):
    contender: object
    handler: str
    messages: int
    broker: str = "sql"
    processes: int = 1


def _waiting(broker, *, is_async=True, delivery="at-least-once", processes=1):
    ours = Onceward(is_async=is_async, concurrency=64, delivery=delivery)
    return Run(ours, "wait", 5000 * processes, broker, processes)


RUNS = {
    "wait-pgqueuer": Run(PgQueuer(), "wait", 5000),
    "wait-procrastinate": Run(Procrastinate(), "wait", 1000),
    "wait-celery": Run(Celery(), "wait", 2000, "redis"),
    **{f"wait-{broker}": _waiting(broker) for broker in SERVERS},
    "wait-def": _waiting("sql", is_async=False),
    "wait-db": _waiting("sql", delivery="effectively-once"),
    "two-sql": _waiting("sql", processes=2),
    "two-redis": _waiting("redis", processes=2),
    "insert-pgqueuer": Run(PgQueuer(), "insert", 4000),
    "insert-pgqueuer-asyncpg": Run(PgQueuer(), "insert by asyncpg", 8000),
    "insert-procrastinate": Run(Procrastinate(), "insert", 1000),
    "insert-celery": Run(Celery(), "insert", 1500, "redis"),
    "insert-def": Run(Onceward(is_async=False, concurrency=4), "insert", 6000),
    "insert-async": Run(Onceward(is_async=True, concurrency=16), "insert", 6000),
    "batch": Run(Onceward(is_async=False), "batch", 30_000),
}
PEERS = {
    "pgqueuer": "PgQueuer",
    "pgqueuer-asyncpg": "PgQueuer, inserting by asyncpg",
    "procrastinate": "procrastinate",
    "celery": "Celery",
    "sql": "one process",
    "redis": "one process",
}
ROWS = [
    ("Waits 50 ms, PostgreSQL", "wait-sql", "wait-pgqueuer"),
    ("Waits 50 ms, PostgreSQL", "wait-sql", "wait-procrastinate"),
    ("Waits 50 ms, PostgreSQL, def", "wait-def", "wait-pgqueuer"),
    ("Waits 50 ms, PostgreSQL, effectively once", "wait-db", "wait-pgqueuer"),
    ("Waits 50 ms, Redis", "wait-redis", "wait-pgqueuer"),
    ("Waits 50 ms, Redis", "wait-redis", "wait-celery"),
    ("Waits 50 ms, PostgreSQL, two processes", "two-sql", "wait-sql"),
    ("Waits 50 ms, Redis, two processes", "two-redis", "wait-redis"),
    ("Inserts a row, def", "insert-def", "insert-pgqueuer"),
    ("Inserts a row, async def", "insert-async", "insert-pgqueuer"),
    ("Inserts a row, def", "insert-def", "insert-pgqueuer-asyncpg"),
    ("Inserts a row, def", "insert-def", "insert-procrastinate"),
    ("Inserts a row, def", "insert-def", "insert-celery"),
    ("Inserts a batch", "batch", "insert-pgqueuer"),
    ("Inserts a batch", "batch", "insert-pgqueuer-asyncpg"),
    # These come last, since their servers use the processor even while they are idle.
    ("Waits 50 ms, RabbitMQ", "wait-rabbitmq", "wait-pgqueuer"),
    ("Waits 50 ms, Kafka", "wait-kafka", "wait-pgqueuer"),
]


class Bench(contextlib.ExitStack):
    """Times runs, and starts each server when the first run needs it."""

    def __init__(self):
        super().__init__()
        self._servers, self._topics = {}, (f"orders-{number}" for number in itertools.count())

    def measure(self, run):
        """Return a run's rate, after checking that each message took effect once, and in order."""
        with self._server("sql").empty() as store:
            broker = store if run.broker == "sql" else self._server(run.broker).url
            setting = Setting(run.handler, run.messages, store, broker, next(self._topics))
            if run.broker == "redis":
                self._server("redis").client.flushall()
            elif run.broker == "kafka":
                self._server("kafka").create(setting.topic)
            stores.LEDGER.create(_engine(setting))
            run.contender.fill(setting)
            timings = _work_off(run, setting)
        assert set(timings.runs) == {1}, "a message ran twice"
        # The messages of one batch begin and end together.
        if isinstance(run.contender, Onceward) and run.handler != "batch":
            timings.check_order()
        return timings.rate(setting.at_once * run.processes)

    def _server(self, name):
        if name not in self._servers:
            self._servers[name] = self.enter_context(SERVERS[name]())
        return self._servers[name]


def _work_off(run, setting):
    timings, everyone = Timings(run.messages), processes.CONTEXT.Barrier(run.processes)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(processes.child(_work, run, setting, timings, number, everyone))
            for number in range(run.processes)
        ]
        deadline = time.monotonic() + TIMEOUT
        while not timings.are_complete:
            assert all(worker.is_alive() for worker in workers), "a consumer has ended"
            assert time.monotonic() < deadline, f"only {sum(timings.runs)} messages were handled"
            time.sleep(0.1)
        if run.handler != "wait":
            until(lambda: len(stores.entries(_engine(setting))) >= run.messages)
            entries = stores.entries(_engine(setting))
            assert len(entries) == len(set(entries)) == run.messages, "a row was inserted twice"
    return timings


def _work(run, setting, timings, number, everyone):
    # PgQueuer's command runs on uvloop, so every contender does.
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    everyone.wait()
    run.contender.work(setting, functools.partial(timings.record, number))


def _engine(setting):
    return sa.create_engine(stores.with_driver(setting.store), poolclass=sa.NullPool)


def figures():
    with Bench() as bench:
        rate = functools.cache(lambda name: bench.measure(RUNS[name]))
        for what, ours, theirs in ROWS:
            peer = PEERS[theirs.partition("-")[2]]
            is_alike = RUNS[ours].handler != "batch" and RUNS[ours].processes == 1
            yield Figure(what, rate(ours), peer, rate(theirs), is_alike=is_alike)


def main(words):
    names = [word for word in words if "=" not in word]
    if not names or set(names) - RUNS.keys():
        sys.exit(f"Choose from {', '.join(RUNS)}")
    pairs = (word.split("=", 1) for word in words if "=" in word)
    options = {name: ast.literal_eval(value) for name, value in pairs}
    messages = options.pop("messages", None)
    with Bench() as bench:
        for name in names:
            run = RUNS[name]._replace(messages=messages or RUNS[name].messages)
            if isinstance(run.contender, Onceward):
                run.contender.options |= options
            print(f"{name}: {bench.measure(run):,.0f} a second", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
