"""A live holder keeps its lease when no new connection or file descriptor can be had."""

import asyncio
import contextlib
import os
import resource
import subprocess
import sys

import pytest
import redis
import redis.asyncio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from onceward import aio, idempotent, migrate
from onceward.coordination import Lock
from onceward.messaging import Consumer, Producer
from tests.support import stores
from tests.support.processes import CONTEXT, child
from tests.support.stores import records, states
from tests.support.waiting import KEPT_LEASE, PATIENCE, auntil, until


def watched(store):
    return store if store.startswith("redis") else stores.with_driver(store)


def is_saved(store):
    return lambda: states(watched(store)) == {"A": "done"}


def renewal_of(store):
    """Gives a condition that comes true once the one running key has been renewed."""
    store = watched(store)
    (first,) = records(store)
    return lambda: records(store)[0].lease_until > first.lease_until


def pool_less(url):
    return sa.create_engine(stores.with_driver(url), poolclass=sa.NullPool)


def recycling(url):
    return sa.create_engine(stores.with_driver(url), pool_recycle=0)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("postgresql", str),
        ("postgresql", pool_less),
        ("postgresql", recycling),
        ("postgresql+asyncpg", str),
        ("mysql", pool_less),
        ("mysql+asyncmy", str),
        ("redis", str),
        ("redis", redis.Redis.from_url),
    ],
)
@pytest.mark.thorough("mysql", "async def")
def test_the_first_call_is_renewed_and_saved_with_no_new_connection(
    kind, given, new_store, relayed, guarded, disposed
):
    relay, url = relayed(store := new_store(kind))
    migrate(store)  # or the claim may take so long that a renewal connects first

    if isinstance(client := given(url), sa.Engine):
        disposed(client)

    @guarded(idempotent(client, key="order", name="n", lease=1.5))
    def charge(order):
        relay.refuse_new_connections()
        until(renewal_of(store))

    charge("A")
    until(is_saved(store))


@pytest.mark.parametrize("kind", ["postgresql", "redis"])
def test_a_lost_connection_for_renewals_is_replaced_by_the_callers(kind, new_store, relayed):
    relay, url = relayed(store := new_store(kind))
    migrate(store)
    Lock(url, "opens the connections, the one for renewals last").acquire().release()

    @idempotent(url, key="order", name="n", lease=0.6)
    def charge(order):
        until(renewal_of(store))

    relay.refuse_new_connections()
    relay.cut_newest()
    charge("A")


async def test_an_async_engine_with_no_pool(new_store, relayed):
    relay, url = relayed(store := new_store("postgresql+asyncpg"))
    await aio.migrate(store)

    @idempotent(create_async_engine(url, poolclass=sa.NullPool), key="order", lease=1.5)
    async def charge(order):
        relay.refuse_new_connections()
        await auntil(renewal_of(store))

    await charge("A")
    await auntil(is_saved(store))


async def test_an_async_client_whose_only_connection_the_handler_holds(new_store):
    client = redis.asyncio.from_url(store := new_store("redis"), max_connections=1)

    @idempotent(client, key="order", lease=0.6)
    async def charge(order):
        async with client.pubsub() as news:
            await news.subscribe("news")
            await auntil(renewal_of(store))

    await charge("A")
    await client.aclose()


@pytest.mark.parametrize("kind", ["postgresql", "postgresql+asyncpg"])
@pytest.mark.thorough("asyncpg")
async def test_a_lock_outlasts_its_lease_with_no_new_connection(kind, new_store, relayed, disposed):
    relay, url = relayed(new_store(kind))
    store = url if "+" in kind else disposed(pool_less(url))
    async with aio.Lock(store, "a", lease=KEPT_LEASE) as held:
        relay.refuse_new_connections()
        await asyncio.sleep(KEPT_LEASE + 0.2)
        assert not held.lost
        relay.come_up()


def test_a_consumers_heartbeat_needs_no_new_connection(new_store, relayed, disposed):
    relay, url = relayed(store := new_store("postgresql"))
    broker, watch, marks = new_store("redis"), pool_less(store), set()

    def is_marked_again():
        with watch.connect() as db:
            marks.add(db.scalar(sa.text("SELECT marked_at FROM onceward_inbox")))
        return len(marks) > 1

    def handler(message):
        relay.refuse_new_connections()
        with contextlib.suppress(AssertionError):
            until(is_marked_again, patience=10)
        relay.come_up()

    with Producer(broker) as producer:
        producer.send("t", 1)
    options = {"store": disposed(pool_less(url)), "delivery": "at-least-once", "lease": KEPT_LEASE}
    Consumer(broker, "t", handler, group="g", **options).drain()
    assert len(marks) > 1


ROUNDS = 3


def run_out_of_descriptors(store, exhausted, renewed):
    def take_all():
        with contextlib.suppress(OSError):
            while True:
                os.open(os.devnull, os.O_RDONLY)

    @idempotent(store, key="order", name="n", lease=1.5)
    def charge(order):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for _ in range(ROUNDS):  # as a server's waiting clients take any that come free
            take_all()
            exhausted.release()
            renewed.acquire(timeout=PATIENCE)
        take_all()

    charge("A")
    renewed.acquire(timeout=PATIENCE)  # it stays alive until it is killed


@pytest.mark.parametrize(
    "kind", [*stores.ALL, "sentinel", "sqlite+aiosqlite", "postgresql+psycopg_async"]
)
@pytest.mark.thorough("mysql", "sentinel", "psycopg_async", "cluster")
def test_a_process_with_no_free_descriptor(kind, new_store):
    store, exhausted, renewed = new_store(kind), CONTEXT.Semaphore(0), CONTEXT.Semaphore(0)
    migrate(store)
    with child(run_out_of_descriptors, store, exhausted, renewed):
        for _ in range(ROUNDS):
            assert exhausted.acquire(timeout=PATIENCE)
            until(renewal_of(store))
            renewed.release()
        until(is_saved(store))


@pytest.mark.parametrize("kind", ["sqlite+aiosqlite", "postgresql+asyncpg"])
def test_the_kept_connection_lets_the_process_end_quietly(kind, new_store):
    guard = f"onceward.idempotent({new_store(kind)!r}, key='k', name='n')"
    command = [sys.executable, "-c", f"import onceward; {guard}(lambda k: 1)('A')"]
    ended = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, b"")
