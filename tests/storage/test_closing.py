"""No connection of ours outlives its engine or its event loop.

One that did would be closed by the garbage collector, with "Event loop is closed" or the like.
"""

import asyncio
import threading

import pytest
import redis.asyncio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_only

import onceward
from onceward import idempotent
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from onceward.storage.sql.store import PoolKind
from onceward.storage.sql.sweep import Sweeper
from tests.support import stores
from tests.support.waiting import PATIENCE, until


def open_connections(engine):
    """Return a set that holds the connections of the engine's pool and its copies, until closed."""
    connections = set()
    sa.event.listen(engine, "connect", lambda connection, _: connections.add(connection))
    sa.event.listen(engine, "close", lambda connection, _: connections.discard(connection))
    return connections


@pytest.fixture
def engine(new_store):
    return sa.create_engine(new_store("sqlite", migrated=True))


@pytest.mark.parametrize("disposed", ["the original", "the copy", "another copy"])
def test_disposal_closes_the_pools_of_an_engines_copy(engine, disposed):
    connections, copy = open_connections(engine), engine.execution_options(logging_token="a")
    onceward.migrate(copy)
    sa.create_engine(engine.url).dispose()
    assert connections
    engines = {"the original": engine, "the copy": copy, "another copy": engine.execution_options()}
    engines[disposed].dispose()
    assert not connections


def test_a_connection_that_is_in_use_at_disposal_is_closed_when_it_is_returned(engine):
    connections = open_connections(engine)
    checkout = run(open_store(engine).checkout(PoolKind.TRANSACTIONS))
    run(checkout.open(lambda _: None))
    engine.dispose()
    assert len(connections) == 1
    checkout.close().result(PATIENCE)
    assert not connections


def save_as_the_loop_ends(store, relay, close):
    """Leave a result to be saved after the user has closed the client."""

    @idempotent(store, key="order")
    async def charge(order):
        relay.go_down()

    async def main():
        await charge("A")
        await close()
        asyncio.get_running_loop().call_later(0.1, relay.come_up)

    asyncio.run(main())


def test_a_late_save_leaves_no_sql_connection_on_its_loop(new_store, relayed):
    relay, url = relayed(store := new_store("postgresql+asyncpg", migrated=True))
    engine = create_async_engine(url)
    connections = open_connections(engine.sync_engine)
    save_as_the_loop_ends(engine, relay, engine.dispose)
    assert stores.states(stores.with_driver(store)) == {"A": "done"}
    assert not [each for each in connections if not each.driver_connection.is_closed()]


def test_a_sweep_that_a_late_save_starts_ends_with_the_loop(new_store, relayed, monkeypatch):
    relay, url = relayed(new_store("postgresql+asyncpg", migrated=True))
    engine, sweeps = create_async_engine(url), []

    def endless_sweep(*_):
        sweeps.append(asyncio.current_task())
        await_only(asyncio.Event().wait())

    monkeypatch.setattr(Sweeper, "_sweep", endless_sweep)
    save_as_the_loop_ends(engine, relay, engine.dispose)
    assert [sweep.done() for sweep in sweeps] == [True]


def test_a_late_save_leaves_no_redis_connection_on_its_loop(own_redis, relayed):
    relay, url = relayed((server := own_redis()).url)
    client = redis.asyncio.from_url(url, client_name="shop")
    save_as_the_loop_ends(client, relay, client.aclose)
    assert stores.states(server.url) == {"A": "done"}
    until(lambda: "shop" not in [each["name"] for each in server.client.client_list()])


def test_a_sweep_outlasts_the_loop_of_the_call_that_started_it(new_store, stack, monkeypatch):
    url = new_store("postgresql+asyncpg", migrated=True)
    stack.callback((watch := sa.create_engine(stores.with_driver(url))).dispose)

    @idempotent(url, key="order")
    async def charge(order):
        pass

    def kept():
        with watch.connect() as db:
            return set(db.scalars(sa.text("SELECT k.key FROM onceward_keys AS k")))

    asyncio.run(charge("old"))
    with watch.begin() as db:
        db.execute(sa.text("UPDATE onceward_keys SET expires_at = started_at"))
    may_sweep, batch = threading.Event(), Sweeper._batch

    def late_batch(*args):
        await_only(asyncio.to_thread(may_sweep.wait, PATIENCE / 10))
        return batch(*args)

    monkeypatch.setattr(Sweeper, "_batch", late_batch)
    asyncio.run(charge("new"))
    may_sweep.set()
    until(lambda: kept() == {"new"})
