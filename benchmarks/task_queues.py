"""PgQueuer, procrastinate and Celery, each set up for its best rate, and the work that they do.

A contender has `fill(setting)`, which queues the backlog, and `work(setting, record)`, which runs
in a process of its own. Each imports its library itself, so that no process loads another's.
"""

import asyncio
import json
import time
import warnings
from dataclasses import dataclass

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from tests.support import stores

WAIT, WAITS_AT_ONCE = 0.05, 64
INSERTS_AT_ONCE = 16
INSERT = stores.LEDGER.insert()


@dataclass
class Setting:
    """What one run is given. `handler` is "wait", "insert", "insert by asyncpg" or "batch"."""

    handler: str
    messages: int
    store: str
    broker: str
    topic: str

    @property
    def at_once(self):
        return WAITS_AT_ONCE if self.handler == "wait" else INSERTS_AT_ONCE

    def orders(self):
        return [{"number": n, "order_id": f"O-{n}", "cents": 4200} for n in range(self.messages)]


def pay(db, order):
    return db.execute(INSERT, {"entry": order["order_id"]})


def blocking_task(setting, record):
    engine = sa.create_engine(stores.with_driver(setting.store), pool_size=INSERTS_AT_ONCE)
    sessions = sessionmaker(engine)

    def task(order):
        began = time.perf_counter()
        if setting.handler == "wait":
            time.sleep(WAIT)
        else:
            with sessions.begin() as db:
                pay(db, order)
        record(order, began)

    return task


async def async_task(setting, record):
    url = setting.store.replace("://", "+asyncpg://")
    sessions = async_sessionmaker(create_async_engine(url, pool_size=INSERTS_AT_ONCE))
    if setting.handler == "insert by asyncpg":
        pool = await asyncpg.create_pool(setting.store, max_size=INSERTS_AT_ONCE, reset=_no_reset)

    async def task(order):
        began = time.perf_counter()
        if setting.handler == "wait":
            await asyncio.sleep(WAIT)
        elif setting.handler == "insert":
            async with sessions.begin() as db:
                await pay(db, order)
        else:
            await pool.execute("INSERT INTO ledger (entry) VALUES ($1)", order["order_id"])
        record(order, began)

    return task


async def _no_reset(connection):
    """Spare the round trip with which asyncpg's pool resets a connection after each use."""


class PgQueuer:
    BATCH = 100

    def fill(self, setting):
        from pgqueuer import Queries

        async def fill():
            queries = Queries.from_asyncpg_connection(db := await asyncpg.connect(setting.store))
            await queries.install()
            bodies = [json.dumps(order).encode() for order in setting.orders()]
            await queries.enqueue(["orders"] * len(bodies), bodies, [0] * len(bodies))
            await db.execute("ANALYZE pgqueuer")
            await db.close()

        asyncio.run(fill())

    def work(self, setting, record):
        from pgqueuer import Queries, QueueManager

        async def work():
            db = await asyncpg.connect(setting.store)
            manager = QueueManager(Queries.from_asyncpg_connection(db))
            task = await async_task(setting, record)
            # Its own limit also counts the jobs that it has fetched or not yet logged as done.
            running = asyncio.Semaphore(setting.at_once)

            @manager.entrypoint("orders")
            async def handle(job):
                async with running:
                    await task(json.loads(job.payload))

            await manager.run(batch_size=self.BATCH, max_concurrent_tasks=5 * self.BATCH)

        asyncio.run(work())


class Procrastinate:
    def _app(self, setting):
        import procrastinate

        pool = {"min_size": 4, "max_size": INSERTS_AT_ONCE}
        connector = procrastinate.PsycopgConnector(conninfo=setting.store, **pool)
        return procrastinate.App(connector=connector)

    def fill(self, setting):
        async def fill():
            async with self._app(setting).open_async() as app:
                await app.schema_manager.apply_schema_async()
                jobs = ({"order": order} for order in setting.orders())
                await app.configure_task("orders").batch_defer_async(*jobs)
                await app.connector.execute_query_async("ANALYZE procrastinate_jobs")

        asyncio.run(fill())

    def work(self, setting, record):
        async def work():
            async with self._app(setting).open_async() as app:
                app.task(name="orders")(await async_task(setting, record))
                await app.run_worker_async(concurrency=setting.at_once)

        asyncio.run(work())


class Celery:
    def _app(self, setting):
        import celery

        return celery.Celery(
            broker=setting.broker,
            task_acks_late=True,  # which makes it at least once
            task_ignore_result=True,
            # With a limit, its thread pool stands idle until the next poll sends its ACKs.
            worker_prefetch_multiplier=0,
        )

    def fill(self, setting):
        with self._app(setting) as app, app.producer_or_acquire() as producer:
            for order in setting.orders():
                app.send_task("orders", [order], producer=producer)

    def work(self, setting, record):
        warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
        app = self._app(setting)
        app.task(name="orders")(blocking_task(setting, record))
        alone = dict.fromkeys(("without_gossip", "without_mingle", "without_heartbeat"), True)
        threads = {"pool_cls": "threads", "concurrency": setting.at_once}
        app.Worker(**threads, **alone, quiet=True, loglevel="ERROR").start()
