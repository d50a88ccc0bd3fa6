"""From Redis Streams into PostgreSQL with fsync on: messages a second, median of 5 rounds."""

import asyncio
import json
import logging

import redis
import sqlalchemy as sa
from faststream.redis import RedisBroker, StreamSub
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from benchmarks.figures import Figure
from benchmarks.harness import ORDER, Clock, Samples
from onceward.messaging import Consumer
from tests.support import stores
from tests.support.servers import Postgres, Redis

TITLE = "From Redis Streams into PostgreSQL, messages a second"
ROUNDS = 5
MESSAGES = 5000
INSERT = stores.LEDGER.insert()


class AckClock(Clock):
    """Stops at the last message's ACK, which follows its commit."""

    def __init__(self, client):
        super().__init__(MESSAGES)
        self.client = client

    def rate(self):
        while self.client.xpending("orders", "billing")["pending"]:
            pass
        return super().rate()


def pay(db, order):
    return db.execute(INSERT, {"entry": order["order_id"]})


def plain_loop(broker, store, clock):
    sessions = sessionmaker(engine := sa.create_engine(store))
    client = redis.Redis.from_url(broker)
    while read := client.xreadgroup("billing", "me", {"orders": ">"}, count=500):
        for place, fields in read[0][1]:
            with sessions.begin() as db:
                pay(db, json.loads(fields[b"body"]))
            client.xack("orders", "billing", place)
            clock.handled()
    engine.dispose()
    return clock.rate()


def faststream(broker, store, clock, is_async):
    engine = create_async_engine(store) if is_async else sa.create_engine(store)
    sessions = (async_sessionmaker if is_async else sessionmaker)(engine)

    def blocking(fields: dict):
        with sessions.begin() as db:
            pay(db, json.loads(fields["body"]))
        clock.handled()

    async def awaited(fields: dict):
        async with sessions.begin() as db:
            await pay(db, json.loads(fields["body"]))
        clock.handled()

    async def run():
        app = RedisBroker(broker, logger=None)
        stream = StreamSub("orders", group="billing", consumer="me")
        app.subscriber(stream=stream)(awaited if is_async else blocking)
        await app.start()
        while clock.count < MESSAGES:
            await asyncio.sleep(0.01)
        rate = await asyncio.to_thread(clock.rate)
        await app.stop()
        await engine.dispose() if is_async else engine.dispose()
        return rate

    return asyncio.run(run())


def ours(broker, store, clock, is_async):
    def blocking(db, message):
        pay(db, message.json())
        if clock.handled():
            consumer.stop()

    async def awaited(db, message):
        await pay(db, message.json())
        if clock.handled():
            consumer.stop()

    handler = awaited if is_async else blocking
    consumer = Consumer(broker, "orders", handler, group="billing", store=store)
    consumer.run()
    return clock.rate()


CONTENDERS = {
    "onceward, def": lambda *given: ours(*given, False),
    "onceward, async def": lambda *given: ours(*given, True),
    "a plain loop with no guard": plain_loop,
    "FastStream, def": lambda *given: faststream(*given, False),
    "FastStream, async def": lambda *given: faststream(*given, True),
}
RATIOS = [
    ("onceward, def", "a plain loop with no guard"),
    ("onceward, def", "FastStream, def"),
    ("onceward, async def", "FastStream, async def"),
]


def fill(client, round_):
    client.delete("orders")
    with client.pipeline(transaction=False) as pipe:
        for n in range(MESSAGES):
            pipe.xadd("orders", {"id": f"{round_}-{n}", "partition_key": n % 1000, "body": ORDER})
        pipe.xgroup_create("orders", "billing", "0").execute()


def figures():
    logging.getLogger("faststream").setLevel(logging.ERROR)
    samples = Samples()
    with Redis() as broker, Postgres(durable=True) as server, server.empty() as url:
        watch = sa.create_engine(store := stores.with_driver(url))
        stores.LEDGER.create(watch)
        for round_ in range(ROUNDS):
            for name, contender in CONTENDERS.items():
                fill(broker.client, f"{name}{round_}")
                samples.add(name, value=contender(broker.url, store, AckClock(broker.client)))
                with watch.begin() as db:
                    assert db.execute(stores.LEDGER.delete()).rowcount == MESSAGES
        watch.dispose()
    for consumer, peer in RATIOS:
        what = consumer.replace("onceward", "Consumer")
        yield Figure(what, samples.median(consumer), peer, samples.median(peer))
