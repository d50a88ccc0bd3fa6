"""From Kafka into PostgreSQL with fsync on: messages a second, median of 5 rounds.

The peers commit their offsets in the background, as they do by default, which is their fastest way.
"""

import asyncio
import contextlib
import json
import logging

import confluent_kafka
import sqlalchemy as sa
from faststream.confluent import KafkaBroker
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from benchmarks.figures import Figure
from benchmarks.harness import ORDER, Clock, Samples
from onceward.messaging import Consumer
from tests.support import stores
from tests.support.kafka import Kafka
from tests.support.servers import Postgres

TITLE = "From Kafka into PostgreSQL, messages a second"
ROUNDS = 5
MESSAGES = 10_000
INSERT = stores.LEDGER.insert()


def fill(broker, messages):
    broker.create("orders")
    producer = confluent_kafka.Producer({"bootstrap.servers": broker.address})
    for n in range(messages):
        producer.produce("orders", ORDER, str(n % 1000), headers={"onceward-id": str(n)})
    assert producer.flush(60) == 0


def pay(db, order):
    return db.execute(INSERT, {"entry": order["order_id"]})


def plain_loop(broker, store, group, clock):
    sessions = sessionmaker(engine := sa.create_engine(store))
    settings = {"bootstrap.servers": broker.address, "auto.offset.reset": "earliest"}
    with contextlib.closing(confluent_kafka.Consumer(settings | {"group.id": group})) as consumer:
        consumer.subscribe(["orders"])
        while not clock.is_done:
            for record in consumer.consume(min(500, MESSAGES - clock.count), 1):
                with sessions.begin() as db:
                    pay(db, json.loads(record.value()))
                clock.handled()
        rate = clock.rate()
    engine.dispose()
    return rate


def faststream(broker, store, group, clock, is_async):
    engine = create_async_engine(store) if is_async else sa.create_engine(store)
    sessions = (async_sessionmaker if is_async else sessionmaker)(engine)

    def blocking(order: dict):
        with sessions.begin() as db:
            pay(db, order)
        clock.handled()

    async def awaited(order: dict):
        async with sessions.begin() as db:
            await pay(db, order)
        clock.handled()

    async def run():
        app = KafkaBroker(broker.address, logger=None)
        subscriber = app.subscriber("orders", group_id=group, auto_offset_reset="earliest")
        subscriber(awaited if is_async else blocking)
        await app.start()
        while not clock.is_done:
            await asyncio.sleep(0.01)
        rate = clock.rate()
        await app.stop()
        await engine.dispose() if is_async else engine.dispose()
        return rate

    return asyncio.run(run())


def ours(broker, store, group, clock, is_async, **options):
    def handled():
        clock.handled()
        if clock.is_done:
            consumer.stop()

    def blocking(db, message):
        pay(db, message.json())
        handled()

    async def awaited(db, message):
        await pay(db, message.json())
        handled()

    handler = awaited if is_async else blocking
    consumer = Consumer(broker.url, "orders", handler, group=group, store=store, **options)
    consumer.run()
    rate = clock.rate()
    assert sum(broker.offsets(group, "orders").values()) == MESSAGES
    return rate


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


def figures():
    logging.getLogger("faststream").setLevel(logging.ERROR)
    samples = Samples()
    with Kafka() as broker, Postgres(durable=True) as server, server.empty() as url:
        watch = sa.create_engine(store := stores.with_driver(url))
        stores.LEDGER.create(watch)
        fill(broker, MESSAGES)
        for round_ in range(ROUNDS):
            for name, contender in CONTENDERS.items():
                rate = contender(broker, store, f"{name} {round_}", Clock(MESSAGES))
                samples.add(name, value=rate)
                with watch.begin() as db:
                    assert db.execute(stores.LEDGER.delete()).rowcount == MESSAGES
        watch.dispose()
    for consumer, peer in RATIOS:
        what = consumer.replace("onceward", "Consumer from Kafka")
        yield Figure(what, samples.median(consumer), peer, samples.median(peer))
