"""PostgreSQL behind PgBouncer in transaction mode, where a client's session is not its own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from onceward import atomic, idempotent
from onceward.coordination import Lock, Sequence
from onceward.messaging import Consumer, Relay, send
from tests.conftest import started
from tests.support import stores
from tests.support.servers import Server, program
from tests.support.stores import LEDGER, entries, write


class PgBouncer(Server):
    def __init__(self, url):
        super().__init__()
        self._target = sa.make_url(url)
        self.url = url.replace(f":{self._target.port}", f":{self.port}")

    def prepare(self):
        settings = f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
        settings += "auth_type = any\npool_mode = transaction\ndefault_pool_size = 6\n"
        target = f"* = host=127.0.0.1 port={self._target.port} user=root"
        (self.folder / "ini").write_text(f"[databases]\n{target}\n[pgbouncer]\n{settings}")

    def command(self):
        return [program("pgbouncer"), "ini"]

    def ping(self):
        with sa.create_engine(stores.with_driver(self.url), poolclass=sa.NullPool).connect():
            return True


@pytest.fixture
def pooled(stack, new_store):
    return started(stack, PgBouncer(new_store("postgresql"))).url


@pytest.fixture
def own_engine(pooled):
    """As the docs ask of a user's own."""
    engine = sa.create_engine(stores.with_driver(pooled), connect_args={"prepare_threshold": None})
    LEDGER.create(engine)
    yield engine
    engine.dispose()


@pytest.mark.parametrize("driver", ["", "+psycopg_async"])
def test_keys_and_coordination(pooled, own_engine, driver):
    url, runs = pooled.replace("://", f"{driver}://"), []
    debit = atomic(key="order", name="debit")(lambda db, order: write(db, order) and None)

    @idempotent(url, key="order", name="charge")
    async def charge(order):
        runs.append(order)

    async def charge_all():
        for _ in range(2):
            await asyncio.gather(*map(charge, range(60)))

    def work(number):
        with own_engine.begin() as db:
            debit(db, str(number % 30))
        with Lock(pooled, f"lock {number % 3}"):
            return Sequence(pooled, "numbers").next()

    asyncio.run(charge_all())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(work, range(60))) == list(range(1, 61))
    assert (sorted(runs), len(entries(own_engine))) == (list(range(60)), 30)


def test_messages_with_no_listener_left_in_the_pool(pooled, own_engine, new_store):
    for number in range(200):
        with own_engine.begin() as db:
            send(db, "t", number, partition_key=number % 7)
    Relay(pooled, broker := new_store("redis")).drain()
    for source, group in ((own_engine, "sql"), (broker, "redis")):
        handler = lambda db, message: write(db, message.id)  # noqa: E731
        Consumer(source, "t", handler, group=group, store=pooled, batch=10).drain()
    assert len(found := entries(own_engine)) == 2 * len(set(found)) == 400
    connections = [own_engine.connect() for _ in range(6)]
    listening = sa.select(sa.func.pg_listening_channels())
    assert [db.execute(listening).all() for db in connections] == [[]] * 6


def test_the_center(pooled, bare_edge):
    bare_edge.start_center(pooled)
    agent = bare_edge.in_memory()
    for number in range(8):
        bare_edge.publish({"a": str(number)}, "--wait")
    assert (agent.version, "WARNING" in bare_edge.center.log) == (8, False)
