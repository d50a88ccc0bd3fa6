"""Sentinel, and what a Redis failover loses with and without `replicas=`."""

import itertools
import time

import pytest
import redis

import onceward
from onceward.coordination import Lock, Stock
from onceward.messaging import Consumer, Producer
from tests.conftest import started
from tests.support.failover import fail_over
from tests.support.replicated import ReplicatedCluster, Sentinel, SentinelPair, cut_off_replicas
from tests.support.servers import Redis
from tests.support.waiting import PATIENCE, until

KINDS = {"sentinel": SentinelPair, "cluster": ReplicatedCluster}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("replicas", [0, 1], ids=["asynchronous", "confirmed"])
@pytest.mark.thorough("cluster", "confirmed")
def test_a_failover_after_a_cut_doubles_effects_unless_replicas_confirm(stack, kind, replicas):
    servers = started(stack, KINDS[kind]())
    losses = fail_over(servers, f"{servers.url}?replicas={replicas}", cut_for=0.3)
    assert (losses.doubled == 0) == bool(replicas), losses


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough("cluster", "async def")
def test_nothing_is_acknowledged_that_no_replica_has(stack, kind, guarded):
    servers, runs = started(stack, KINDS[kind]()), []
    url = f"{servers.url}?replicas=1"
    charge = guarded(onceward.idempotent(url, key="order", name="n"))(lambda order: runs.append(1))
    charge(1)
    (stock := Stock(url, "sku")).add(5, key="delivery")
    for primary in getattr(servers, "nodes", [servers.primary]):
        cut_off_replicas(primary)
    for call in (lambda: charge(2), lambda: stock.reserve(1, key="order")):
        with pytest.raises(onceward.StoreUnavailable, match="0 of 1 replicas"):
            call()
    with Producer(url, attempts=1) as producer, pytest.raises(onceward.BrokerUnavailable):
        producer.send("t", 1)
    assert runs == [1]


def test_locks_and_streams_work_through_sentinel(new_store):
    url, got = f"{new_store('sentinel')}/3?replicas=1", []
    with Lock(url, "name") as held, Producer(url) as producer:
        producer.send("t", held.token)
    options = {"group": "g", "delivery": "at-most-once"}
    Consumer(url, "t", lambda message: got.append(message.json()), **options).drain()
    assert got == [held.token]


def test_a_users_own_sentinel_client(server):
    pair, runs = server("sentinel"), []
    client = redis.Sentinel([("127.0.0.1", pair.sentinel.port)]).master_for("shop")
    with Lock(client, "own", lease=0.3):
        charge = onceward.idempotent(client, key="order", name="own")(lambda order: runs.append(1))
        assert (charge(1), charge(1), runs) == (None, None, [1])


def test_the_primary_and_the_sentinels_have_logins_of_their_own(stack, guarded):
    primary = started(stack, Redis())
    sentinel = started(stack, Sentinel(primary, "sentinel auth-pass shop s3cret-a"))
    primary.client.config_set("requirepass", "s3cret-a")
    sentinel.client.execute_command("ACL", "SETUSER", "default", ">s3cret-b")
    url = f"redis+sentinel://:s3cret-a@127.0.0.1:{sentinel.port}/shop?sentinel_password=s3cret-"

    def call(url):
        return guarded(onceward.idempotent(url, key="order", name="n"))(lambda order: 7)(1)

    assert call(url + "b") == 7
    for wrong in (url + "c", url.replace("shop", "other") + "b"):
        with pytest.raises(onceward.StoreUnavailable) as caught:
            call(wrong)
        assert "s3cret" not in str(caught.value)


@pytest.mark.thorough("blocking")
@pytest.mark.parametrize("kind", ["blocking", "async"])
async def test_a_deposed_primary_is_left_before_it_knows(stack, kind):
    pair, orders = started(stack, SentinelPair()), itertools.count()
    guard = onceward.idempotent(pair.url, key="order", name="n")
    blocking = guard(lambda order: None)

    @guard
    async def charge(order):
        pass

    async def call():
        return await charge(next(orders)) if kind == "async" else blocking(next(orders))

    await call()
    # So that Sentinel can neither demote it nor close its connections.
    pair.primary.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-client|kill")
    pair.sentinel.client.execute_command("SENTINEL", "FAILOVER", "shop")
    until(pair.has_failed_over)
    before, deadline = pair.replica.client.dbsize(), time.monotonic() + PATIENCE
    while pair.replica.client.dbsize() == before:
        assert time.monotonic() < deadline
        await call()


def test_a_repeat_on_another_connection_does_not_vouch_for_an_unconfirmed_write(stack):
    pair = started(stack, SentinelPair())
    first, second = (Stock(f"{pair.url}?replicas=1&client_name={name}", "sku") for name in "ab")
    first.add(5, key="delivery")
    assert second.available() == 5
    with pair.replica.paused():
        for stock in (first, second):
            with pytest.raises(onceward.StoreUnavailable, match="0 of 1 replicas"):
                stock.reserve(1, key="order")
