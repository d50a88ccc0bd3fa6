"""A user's first program, for an environment that has onceward and little else.

python smoke.py STORE BROKER
"""

import asyncio
import sys

import onceward
from onceward.coordination import Lock, Stock
from onceward.messaging import Consumer, Producer

store, broker = sys.argv[1:]
runs = []


@onceward.idempotent(store, key="order", name="charge")
def charge(order):
    runs.append(order)
    return len(runs)


@onceward.idempotent(store, key="order", name="charge")
async def charge_async(order):
    return charge.__wrapped__(order)


assert [charge(1), asyncio.run(charge_async(1)), asyncio.run(charge_async(2))] == [1, 1, 2]
with Lock(store, "lock"):
    (stock := Stock(store, "sku")).add(1, key="delivery")
    assert (stock.reserve(1, key="a"), stock.reserve(1, key="b")) == (True, False)


async def handle(db, message):
    runs.append(message.json())


inbox = "sqlite:///inbox.db" if store.startswith("redis") else store
consumer = Consumer(broker, "smoke", handle, group="g", store=inbox, lease=6)
if broker.startswith("amqp"):
    consumer.drain()  # which makes the group's queue
with Producer(broker) as producer:
    for _ in range(2):
        producer.send("smoke", "once", id="m")
consumer.drain()
assert runs == [1, 2, "once"]
