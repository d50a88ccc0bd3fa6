"""Sentinel, and what a Redis failover loses with and without the wait for replicas."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from redis.crc import key_slot

import onceward
from onceward import aio
from onceward.coordination import Lock, Stock
from onceward.coordination.backends import Name
from onceward.messaging import Consumer, Message, Producer
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import Postponed
from tests.conftest import started
from tests.support.failover import fail_over
from tests.support.relay import Relay
from tests.support.replicated import ReplicatedCluster, Sentinel, SentinelPair, cut_off_replicas
from tests.support.servers import Redis, free_port
from tests.support.waiting import PATIENCE, until

KINDS = {"sentinel": SentinelPair, "cluster": ReplicatedCluster}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("replicas", [0, None, 1], ids=["asynchronous", "default", "confirmed"])
@pytest.mark.thorough("cluster", "asynchronous", "confirmed")
def test_a_failover_after_a_cut_doubles_effects_unless_replicas_confirm(stack, kind, replicas):
    servers = started(stack, KINDS[kind]())
    query = "" if replicas is None else f"?replicas={replicas}"
    losses = fail_over(servers, servers.url + query, cut_for=0.3)
    assert (losses.doubled == 0) == (replicas != 0), losses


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
    stubborn(pair)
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


def stubborn(pair):
    """Sentinel can then neither demote the primary nor close its connections."""
    pair.primary.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-client|kill")


@pytest.mark.thorough
def test_a_primary_that_only_sentinel_has_lost_is_left_soon_after_the_switch(stack):
    pair, orders = started(stack, SentinelPair()), itertools.count()
    charge = onceward.idempotent(pair.url, key="order", name="n")(lambda order: None)
    charge(next(orders))
    stubborn(pair)
    pair.primary.client.execute_command("ACL", "SETUSER", "default", "-ping")
    until(lambda: charge(next(orders)) or pair.has_failed_over())
    before, calls = pair.replica.client.dbsize(), 0
    while pair.replica.client.dbsize() == before:
        charge(next(orders))
        calls += 1
        time.sleep(0.05)
    assert calls < 30


@pytest.mark.thorough
def test_a_lock_on_a_users_own_client_is_renewed_on_the_new_primary(stack):
    pair = started(stack, SentinelPair())
    client = redis.Sentinel([("127.0.0.1", pair.sentinel.port)]).master_for("shop")
    with Lock(client, "a", lease=6):
        (key,) = pair.primary.client.keys("onceward:lock:*")
        first = pair.primary.client.get(key)
        until(
            lambda: pair.replica.client.get(key) not in (None, first)
        )  # the renewer has connected
        stubborn(pair)
        pair.sentinel.client.execute_command("SENTINEL", "FAILOVER", "shop")
        until(pair.has_failed_over)
        inherited = pair.replica.client.get(key)
        until(lambda: pair.replica.client.get(key) != inherited)


def test_sentinels_that_are_gone_are_named_without_their_clients(guarded):
    url = f"redis+sentinel://127.0.0.1:{free_port()}/shop?sentinel_password=s3cret"
    with pytest.raises(
        onceward.StoreUnavailable, match=r"'shop'; a sentinel gave .*Conn"
    ) as caught:
        guarded(onceward.idempotent(url, key="order", name="n"))(lambda order: 7)(1)
    assert "<redis" not in str(caught.value)


@pytest.mark.thorough
def test_a_wait_that_is_cut_is_not_confirmed_by_another_node(stack):
    cluster = started(stack, ReplicatedCluster())
    server = cluster.primary.client
    for name in itertools.count():
        (stock := Stock(f"{cluster.url}?replicas=1", name)).add(5, key="delivery")
        if server.keys("onceward:stock*"):
            break

    def cut_the_wait():
        waits = [c for c in server.client_list() if c["cmd"] == "wait" and "b" in c["flags"]]
        return waits and server.client_kill_filter(_id=waits[0]["id"])

    with cluster.replica.paused(), ThreadPoolExecutor() as pool:
        cutting = pool.submit(until, cut_the_wait)
        with pytest.raises(onceward.StoreUnavailable):
            stock.reserve(1, key="order")
        cutting.result()


@pytest.fixture
def pair(stack):
    quick = "--repl-diskless-sync-delay", "0"
    primary = started(stack, Redis(*quick))
    replica = started(stack, Redis(*quick, "--replicaof", "127.0.0.1", primary.port))
    until(lambda: primary.client.set("a", 1) and primary.client.wait(1, 100))
    return primary, replica


@pytest.mark.thorough("async def")
def test_an_address_that_moves_to_the_new_primary_is_followed(pair, stack, guarded):
    (old, new), orders = pair, itertools.count()
    address = stack.enter_context(Relay(old.port))
    url = f"redis://127.0.0.1:{address.port}?replicas=1"
    charge = guarded(onceward.idempotent(url, key="order", name="n"))(lambda order: 7)
    charge(next(orders))
    new.client.replicaof("NO", "ONE")
    old.client.replicaof("127.0.0.1", new.port)
    address.target = new.port

    def is_served():
        with contextlib.suppress(onceward.StoreUnavailable):
            return charge(next(orders))

    until(is_served)


def test_a_full_redis_still_confirms_a_repeat_by_a_write_of_its_own(pair):
    server = pair[0].client
    (stock := Stock(f"{pair[0].url}?replicas=1", "sku")).add(5, key="delivery")
    server.config_set("maxmemory", 1)
    server.delete(*server.keys("onceward:wait:*"), "none")
    written = server.info("replication")["master_repl_offset"]
    assert stock.available() == 5
    assert server.info("replication")["master_repl_offset"] > written + 50
    publisher = open_broker(f"{pair[0].url}?replicas=1").publisher()
    assert isinstance(publisher.publish("t", [Message("t", "1", b"")])[0], Postponed)


@pytest.mark.thorough
def test_with_its_replicas_gone_a_stream_is_neither_flooded_nor_drained_at_most_once(pair, caplog):
    url, server, got = f"{pair[0].url}?replicas=1", pair[0].client, []
    with Producer(url, attempts=3, delay=0) as producer:
        for number in range(3):
            producer.send("t", number)
        cut_off_replicas(pair[0])
        with pytest.raises(onceward.BrokerUnavailable):
            producer.send("t", 3)
    assert server.xlen("t") == 4
    consumer = Consumer(url, "t", got.append, group="g", delivery="at-most-once")
    with ThreadPoolExecutor() as pool:
        pool.submit(consumer.run)
        try:
            until(lambda: got or "replicas confirmed" in caplog.text)
        finally:
            consumer.stop()
    assert (got, server.xpending("t", "g")["pending"]) == ([], 4)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["blocking", "async"])
async def test_a_slot_is_refused_while_it_moves_and_followed_once_it_has(stack, kind):
    cluster = started(stack, ReplicatedCluster())
    source, target, url = (
        cluster.primary.client,
        cluster.nodes[0].client,
        f"{cluster.url}?replicas=1",
    )
    for name in itertools.count():
        Stock(url, name).available()
        slot = key_slot(Name.of("stock", name).id.hex().encode())
        with contextlib.suppress(redis.ResponseError):
            source.get(f"{{{Name.of('stock', name).id.hex()}}}")
            break

    async def available():
        count = (aio.Stock if kind == "async" else Stock)(url, name).available()
        return await count if kind == "async" else count

    assert await available() == 0
    source.flushall()
    ids = [node.execute_command("CLUSTER MYID") for node in (source, target)]
    target.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", ids[0])
    source.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", ids[1])
    with pytest.raises(onceward.StoreUnavailable, match="Ask"):
        await available()
    for node in (target, source, cluster.nodes[2].client):
        node.execute_command("CLUSTER SETSLOT", slot, "NODE", ids[1])
    assert await available() == 0
