"""Buyers of one item: sales a second as more are in flight, median of 5 rounds."""

import asyncio
import itertools
import statistics
import time

import matplotlib.figure
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.figures import DOCS, Figure
from benchmarks.harness import Samples
from onceward import aio
from tests.support import processes
from tests.support.servers import Postgres, Redis

TITLE = "One hot item, sales a second"
ROUNDS = 5
SECONDS = 0.7
SPREAD_SECONDS = 2
BUYERS = (1, 2, 4, 8, 16, 32, 64)
# Processes, and engines in each. Buyers with an engine each know as little of one another as
# single-threaded workers do.
SPREADS = {"4 processes": (4, 1), "4 processes, an engine for each buyer": (4, 16)}
PLENTY = 10**9
CHART = DOCS / "contention.png"
ITEMS = sa.Table(
    "items",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("remaining", sa.Integer),
    sa.Column("version", sa.Integer),
)
VERSIONED, PESSIMISTIC, IN_REDIS = "update_versioned", "SELECT FOR UPDATE", "Stock on Redis"


def contenders(engine, stock):
    keys, the_item = itertools.count(), ITEMS.c.id == 1
    locking = sa.select(ITEMS.c.remaining).where(the_item).with_for_update()
    writing = ITEMS.update().where(the_item)

    def take_one(row):
        return {"remaining": row.remaining - 1}

    async def pessimistic():
        async with engine.begin() as db:
            return await db.execute(writing, take_one((await db.execute(locking)).one()))

    def versioned(**options):
        return lambda: aio.update_versioned(engine, ITEMS, {"id": 1}, take_one, **options)

    return {
        "optimistic only": versioned(lock_after=None, attempts=1000),
        VERSIONED: versioned(),
        PESSIMISTIC: pessimistic,
        IN_REDIS: lambda: stock.reserve(1, key=next(keys)),
    }


async def rate(buy, buyers):
    return await rate_of([buy] * buyers, SECONDS)


async def rate_of(buyers, seconds):
    """Counts what is sold while all the buyers are at work."""
    sold, end = 0, time.perf_counter() + seconds

    async def buyer(buy):
        nonlocal sold
        while time.perf_counter() < end:
            assert await buy()
            sold += time.perf_counter() < end

    await asyncio.gather(*map(buyer, buyers))
    return sold / seconds


async def measure(database, store):
    url = database.replace("://", "+asyncpg://")
    engine, stock = create_async_engine(url, pool_size=max(BUYERS)), aio.Stock(store, "sku-1")
    async with engine.begin() as db:
        await db.run_sync(ITEMS.create)
        await db.execute(ITEMS.insert().values(id=1, remaining=PLENTY, version=0))
    await stock.add(PLENTY, key="delivery")
    ways, samples = contenders(engine, stock), Samples()
    for buy in ways.values():
        await rate(buy, max(BUYERS))
    for _, buyers, (name, buy) in itertools.product(range(ROUNDS), BUYERS, ways.items()):
        samples.add(name, buyers, value=await rate(buy, buyers))
    await engine.dispose()
    return {name: [samples.median(name, buyers) for buyers in BUYERS] for name in ways}


def buy_in_a_process(_, start, url, engines, buyers):
    async def rounds():
        pools = [create_async_engine(url, pool_size=buyers // engines) for _ in range(engines)]
        ways, rates = [contenders(each, None) for each in pools], []
        for _, name in itertools.product(range(1 + ROUNDS), (VERSIONED, PESSIMISTIC)):
            start()
            buying = [each[name] for each in ways] * (buyers // engines)
            rates.append(await rate_of(buying, SPREAD_SECONDS))
        for each in pools:
            await each.dispose()
        return rates[2:]  # the first round has opened the connections

    return asyncio.run(rounds())


def measure_spread(database, count, engines):
    """The rates of `update_versioned` and of locking, for buyers in several processes."""
    url, buyers = database.replace("://", "+asyncpg://"), max(BUYERS) // count
    rates = processes.together(buy_in_a_process, count, url, engines, buyers)
    totals = [sum(each) for each in zip(*rates, strict=True)]
    return statistics.median(totals[::2]), statistics.median(totals[1::2])


def draw(rates):
    figure = matplotlib.figure.Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, line in rates.items():
        axes.loglog(BUYERS, line, label=name, marker="o", markersize=4)
    axes.set(xlabel="buyers of one item in flight", ylabel="sales a second")
    axes.set_xticks(BUYERS, map(str, BUYERS))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(CHART, dpi=110, metadata={"Software": None})


def figures():
    with Postgres(durable=True) as sql, sql.empty() as url, Redis("--appendonly", "yes") as redis:
        rates = asyncio.run(measure(url, redis.url))
        spread = {what: measure_spread(url, *layout) for what, layout in SPREADS.items()}
    draw(rates)
    locked = rates.pop(PESSIMISTIC)
    for place in (0, -1):
        for name, line in rates.items():
            what = f"{name}, {BUYERS[place]} in flight"
            yield Figure(what, line[place], PESSIMISTIC, locked[place], is_alike=name != IN_REDIS)
    for layout, (ours, theirs) in spread.items():
        what = f"{VERSIONED}, {max(BUYERS)} in flight in {layout}"
        yield Figure(what, ours, PESSIMISTIC, theirs)
