"""From Kafka to Kafka in transactions: messages a second, median of 5 rounds.

Several of a processor's batches may share a transaction. In each round it runs first, and the
hand-written loop then runs twice: with the processor's `batch`, and with its mean transaction.
"""

import contextlib
import json
import uuid

import confluent_kafka

from benchmarks.consume_kafka import fill
from benchmarks.figures import Figure
from benchmarks.harness import Clock, Samples
from onceward.messaging import Processor
from onceward.messaging.brokers.kafka import transactions
from tests.support.kafka import Kafka
from tests.support.servers import Postgres

TITLE = "From Kafka to Kafka in transactions, messages a second"
ROUNDS = 5
MESSAGES = 30_000


def invoice(order):
    return {"order_id": order["order_id"], "cents": order["cents"] * order["quantity"]}


def ours(broker, store, group):
    """Return the rate, and the mean number of inputs in a transaction."""

    class Counting(confluent_kafka.Producer):
        def begin_transaction(self):
            begun.append(True)
            super().begin_transaction()

    def handler(out, message):
        out.send("invoices", invoice(message.json()), partition_key=message.partition_key)
        clock.handled()
        if clock.is_done:
            processor.stop()

    begun, clock, transactions.Producer = [], Clock(MESSAGES), Counting
    processor = Processor(broker.url, "orders", handler, group=group, store=store)
    processor.run()
    return clock.rate(), round(MESSAGES / len(begun))


def by_hand(broker, group, batch):
    where, clock = {"bootstrap.servers": broker.address}, Clock(MESSAGES)
    producer = confluent_kafka.Producer(where | {"transactional.id": group})
    producer.list_topics("invoices", 10)
    producer.init_transactions()
    manual = {"group.id": group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    with contextlib.closing(confluent_kafka.Consumer(where | manual)) as consumer:
        consumer.subscribe(["orders"])
        while not clock.is_done:
            if not (records := consumer.consume(min(batch, MESSAGES - clock.count), 1)):
                continue
            producer.begin_transaction()
            for record in records:
                body = json.dumps(invoice(json.loads(record.value())))
                producer.produce("invoices", body, record.key(), headers={"id": str(uuid.uuid4())})
                clock.handled()
            offsets = consumer.position(consumer.assignment())
            producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
            producer.commit_transaction()
        return clock.rate()


def figures():
    samples = Samples()
    with Kafka() as broker, Postgres(durable=True) as server, server.empty() as store:
        fill(broker, MESSAGES)
        broker.create("invoices")
        for round_ in range(ROUNDS):
            rate, batch = ours(broker, store, f"ours-{round_}")
            samples.add("ours", value=rate)
            samples.add("batch", value=batch)
            samples.add("theirs", value=by_hand(broker, f"theirs-{round_}", batch))
            for group in ("ours", "theirs"):
                assert sum(broker.offsets(f"{group}-{round_}", "orders").values()) == MESSAGES
    peer = f"a hand-written loop, {samples.median('batch'):.0f} to a transaction"
    yield Figure("Processor", samples.median("ours"), peer, samples.median("theirs"))
