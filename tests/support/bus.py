"""One topic on one broker, with a store that has the outbox, the inbox and a ledger."""

import contextlib
import threading
import uuid
from concurrent.futures import Future

import pytest
import sqlalchemy as sa

import onceward
from onceward.messaging import Consumer, Relay, admin, send, tables
from onceward.storage.sql.columns import clock
from tests.support import stores
from tests.support.relay import Relay as Wire
from tests.support.waiting import KEPT_LEASE, PATIENCE, until

BROKERS = ["redis", "cluster", "rabbitmq", "kafka", "postgresql", "mysql", "sqlite"]
BROKERS += [pytest.param("kafka-consumer-protocol", marks=pytest.mark.thorough)]


def on(*kinds):
    return pytest.mark.parametrize("bus", kinds, indirect=True)


def record(db, message):
    stores.write(db, message.id)


class Bus:
    def __init__(self, kind, server, new_store, stack):
        kind, new_protocol, _ = kind.partition("-consumer-protocol")
        self.server = None if kind == "sqlite" else server(kind)
        kind = "kafka" if kind.startswith("kafka") else kind
        self.kind, self.stack = kind, stack
        self.is_sql = kind in stores.SQL
        self.topic = f"t{uuid.uuid4().hex[:8]}"
        # Kafka's groups span topics, and outlive a test.
        self.group = f"billing-{self.topic}" if kind == "kafka" else "billing"
        self.store = new_store(kind if self.is_sql else "postgresql", migrated=True)
        is_store = kind in stores.ALL
        self.url = self.store if self.is_sql else new_store(kind) if is_store else self.server.url
        self.url += "?group.protocol=consumer" if new_protocol else ""
        self.short_lease = self.server.SHORTEST_LEASE if kind == "kafka" else 1
        # Kafka's members hear of a rebalance at their next heartbeat, a third of a lease away.
        self.lease = KEPT_LEASE if kind == "kafka" else 30
        self.engine = sa.create_engine(stores.with_driver(self.store), **self._patience())
        stack.callback(self.engine.dispose)
        stores.LEDGER.create(self.engine)
        onceward.migrate(self.engine)  # so that no test's first statement is a check of the tables
        if kind == "kafka":
            self.server.create(self.topic)
        self.join(self.group)

    def _patience(self):
        return {"connect_args": {"timeout": PATIENCE}} if self.kind == "sqlite" else {}

    def join(self, group, **options):
        """Make the group known to RabbitMQ, which keeps messages only for groups that it knows."""
        if self.kind == "rabbitmq":
            self.consumer(group=group, **options).drain()

    def unordered(self):
        self.group += "-shared"
        self.join(self.group, ordered=False)

    def send(self, *ids, key=None, body=None, publish=True):
        """Send these ids. With no `key`, what comes before a dot in an id is its partition key."""
        with self.engine.begin() as db:
            for id_ in map(str, ids):
                own = id_.partition(".")[0] if "." in id_ else None
                send(db, self.topic, body, id=id_, partition_key=key or own)
        if publish:
            self.publish()

    def publish(self):
        if not self.is_sql:
            self.relay().drain()

    def relay(self, **options):
        return Relay(self.store, self.url, name="main", **options)

    def options(self, **options):
        usual = {"group": self.group, "store": self.store, "lease": self.lease, "delay": 0.02}
        return usual | options

    def consumer(self, handler=record, **options):
        return Consumer(self.url, self.topic, handler, **self.options(**options))

    def start(self, service):
        """Run a service in a thread, and return the function that stops it."""
        ended = Future()

        def run():
            try:
                ended.set_result(service.run())
            except BaseException as error:
                ended.set_exception(error)

        def stop():
            if not ended.done():
                service.stop()
            ended.result(PATIENCE)

        threading.Thread(target=run, daemon=True).start()
        self.stack.callback(stop)
        return stop

    @property
    def effects(self):
        return stores.entries(self.engine)

    def until_effects(self, count):
        until(lambda: len(self.effects) >= count)
        return self.effects

    def ask(self, work, *args):
        with self.engine.connect() as db:
            return work(db, *args)

    @property
    def dead_letters(self):
        return self.ask(admin.find_dead_letters, (), None, None, None, None, True)

    def count(self, table):
        return self.ask(lambda db: db.scalar(sa.text(f"SELECT count(*) FROM onceward_{table}")))

    def make_due(self):
        """End the pauses of the messages that have failed."""
        with self.engine.begin() as db:
            for table in (tables.INBOX, tables.HOLDS):
                waiting = table.update().where(table.c.due_at.is_not(None))
                db.execute(waiting.values(due_at=clock(-1)))

    def wire_to_store(self):
        wire, self.store = self._wire(self.store)
        return wire

    def breakable(self):
        """Return what takes the broker down and up. Make the broker's clients after this call."""
        if self.kind in ("sqlite", "cluster"):
            return None
        if self.kind == "kafka":
            self.url = self.url.replace(self.server.url, self.server.wired_url)
            self.stack.callback(self.server.wire.come_up)
            return self.server.wire
        wire, self.url = self._wire(self.url)
        return wire

    def _wire(self, url):
        port = sa.make_url(url).port
        wire = self.stack.enter_context(Wire(port))
        return wire, url.replace(f":{port}", f":{wire.port}")


@contextlib.contextmanager
def down(*parts):
    for part in parts:
        part.go_down()
    try:
        yield
    finally:
        for part in parts:
            part.come_up()


def by_key(ids):
    found = {}
    for id_ in ids:
        found.setdefault(id_.partition(".")[0], []).append(id_)
    return found


def send_samples(bus):
    with bus.engine.begin() as db:
        send(db, bus.topic, {"cents": 1}, id="A", partition_key="O-1", headers={"é": "1"})
        send(db, bus.topic, b"", id="B")
    bus.publish()


def received(bus, **options):
    seen = []
    bus.consumer(lambda db, message: seen.append(message), **options).drain()
    return [(m.id, m.partition_key, m.body, m.headers) for m in seen]


def faults(bus):
    return [row.error.partition(":")[0].partition(";")[0] for row in bus.dead_letters]
