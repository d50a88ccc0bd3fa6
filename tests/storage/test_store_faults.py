"""Stores that are down, hung, restarted, or lose replies."""

import asyncio
import contextlib
import json
import sqlite3
import subprocess
import sys
import threading
import time
import uuid

import pytest
import redis
import redis.asyncio
import sqlalchemy as sa

import onceward
from onceward import idempotent
from onceward.http.asgi import IdempotencyMiddleware
from onceward.keys.registry import records_of
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from onceward.storage.sql.sweep import Sweeper
from tests.shops.effects import runs
from tests.shops.fastapishop import build
from tests.support import stores
from tests.support.servers import free_port
from tests.support.stores import LEDGER, entries, states
from tests.support.waiting import auntil, until
from tests.support.web import client_of, keyed, problem_of, replayed

NETWORKED = ["postgresql", "mysql", "redis"]
# What tells a claim and a save on the wire.
MARKERS = {
    "redis": (b'"claim"', b'"finish"'),
    "mysql": (b"INSERT INTO onceward_keys", b"state='done'"),
    "postgresql": (b"INSERT INTO onceward_keys", b"state='done'"),
}


def charging(guarded, store, runs, during=lambda: None, **options):
    @guarded(idempotent(store, key="order", name="n", **options))
    def charge(order):
        runs.append(order)
        during()
        return uuid.uuid4()

    return charge


@contextlib.contextmanager
def unavailable():
    """The promise is five seconds; the bound here only tells a time-out from a hang."""
    began = time.monotonic()
    with pytest.raises(onceward.StoreUnavailable):
        yield
    assert time.monotonic() - began < 8


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "redis", "redis+cluster"])
def test_nothing_listens(scheme, guarded):
    done = []
    with unavailable():
        charging(guarded, f"{scheme}://127.0.0.1:{free_port()}/0", done)("A")
    assert done == []


@pytest.mark.parametrize("kind", [*NETWORKED, *stores.ASYNC_DRIVERS[1:]])
@pytest.mark.thorough("aiomysql", "asyncmy", "psycopg_async", "mysql")
async def test_a_hung_store_and_its_return(kind, new_store, relayed):
    relay, url = relayed(new_store(kind))
    done = []

    async def charge(order):
        done.append(order)

    async def refused(call):
        with unavailable():
            await call

    soon = idempotent(url, key="order", name="n")(charge)
    now = idempotent(url, key="order", name="n")(lambda order: done.append(order))
    await soon("A")
    await asyncio.to_thread(now, "B")
    relay.mode = "hung"
    # More callers than any pool has connections, on old connections and new ones.
    calls = [soon(f"C{n}") for n in range(40)] + [asyncio.to_thread(now, "D")]
    await asyncio.gather(*map(refused, calls))
    assert done == ["A", "B"]
    relay.mode = "open"
    await soon("C0")
    await asyncio.to_thread(now, "D")
    assert done == ["A", "B", "C0", "D"]


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
@pytest.mark.thorough("mysql")
def test_a_connection_that_never_answers_again_is_cut(kind, new_store, relayed, disposed):
    relay, url = relayed(new_store(kind))
    engine, done = disposed(sa.create_engine(stores.with_driver(url), pool_size=1)), []
    charge = charging(lambda decorator: decorator, engine, done)
    charge("A")
    relay.mode = "hung"
    with unavailable():
        charge("B")
    relay.mode = "open"
    charge("C")
    assert done == ["A", "C"]


def test_a_connection_lost_at_its_isolation_level_is_replaced(new_store, relayed, caplog):
    relay, url = relayed(new_store("mysql"))
    relay.lose_reply_to(b"ISOLATION LEVEL READ COMMITTED")
    onceward.migrate(url)
    assert relay.sprung.is_set()
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_hung_cluster_node_holds_up_only_its_own_keys(new_store, server):
    url, done = new_store("cluster"), []

    @idempotent(url, key="order", wait=30)
    async def charge(order):
        done.append(order)

    await charge("warm")
    with server("cluster").nodes[2].paused():
        results = await asyncio.gather(*map(charge, range(30)), return_exceptions=True)
    assert {type(result) for result in results} == {type(None), onceward.StoreUnavailable}
    assert len(done) == 1 + results.count(None)
    await asyncio.gather(*map(charge, range(30)))
    assert len(done) == 31


@pytest.mark.thorough
async def test_a_hung_cluster_node_costs_the_others_no_lease(new_store, server):
    url, nodes, running, go_on = new_store("cluster"), server("cluster").nodes, [], asyncio.Event()

    @idempotent(url, key="order", lease=3)
    async def charge(order):
        running.append(order)
        await go_on.wait()

    def outlived_their_leases():
        healthy = [node.client for node in nodes[:2]]
        now = healthy[0].time()[0] * 1000
        heads = [json.loads(c.get(key).splitlines()[0]) for c in healthy for key in c.scan_iter()]
        assert all(lease_until > now for _, _, _, _, _, lease_until, *_ in heads)
        return now > heads[0][3] + 8000

    calls = asyncio.gather(*map(charge, range(30)))
    await auntil(lambda: len(running) == 30)
    with nodes[2].paused():
        await auntil(outlived_their_leases)
    go_on.set()
    await calls


def test_a_primary_that_became_a_replica_is_left(own_redis, relayed):
    old, new, done = own_redis(), own_redis(), []
    relay, url = relayed(old.url)

    @idempotent(url, key="order")
    async def soon(order):
        done.append(order)

    now = charging(lambda decorator: decorator, url, done)
    with asyncio.Runner() as loop:
        calls = (now, lambda order: loop.run(soon(order)))
        for call in calls:
            call("before")
        old.client.replicaof("127.0.0.1", new.port)
        relay.target = new.port
        for call in calls:
            with pytest.raises(onceward.StoreUnavailable, match="READONLY"):
                call("during")
            call("after")
    assert done == ["before"] * 2 + ["after"] * 2


def test_an_ending_loop_waits_for_its_clients_saves(new_store, relayed):
    relay, url = relayed(store := new_store("redis"))

    async def main():
        @idempotent(redis.asyncio.from_url(url), key="order")
        async def charge(order):
            relay.go_down()

        await charge("A")
        threading.Timer(0.3, setattr, (relay, "mode", "open")).start()

    asyncio.run(main())
    assert states(store) == {"A": "done"}


def test_a_locked_sqlite_file(new_store):
    url, done = new_store("sqlite"), []
    onceward.migrate(url)
    with contextlib.closing(sqlite3.connect(open_store(url).file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with unavailable():
            charging(lambda decorator: decorator, url, done)("A")
    charging(lambda decorator: decorator, url, done)("A")
    assert done == ["A"]


@pytest.mark.parametrize("kind", NETWORKED)
@pytest.mark.parametrize("which", [0, 1], ids=["claim", "save"])
@pytest.mark.thorough("save-mysql", "async def-claim-mysql")
def test_a_lost_reply_is_resent(kind, which, new_store, relayed, guarded):
    relay, url = relayed(store := new_store(kind))
    done = []
    charge = charging(guarded, url, done)
    charge("warm")
    relay.lose_reply_to(MARKERS[kind][which])
    assert charge("A") == charge("A")
    assert relay.sprung.is_set()
    assert (done, states(store)["A"]) == (["warm", "A"], "done")


@pytest.mark.parametrize("kind", NETWORKED)
@pytest.mark.thorough("mysql")
def test_a_claim_whose_reply_never_came_is_withdrawn(kind, new_store, relayed, guarded):
    relay, url = relayed(store := new_store(kind))
    done = []
    charge = charging(guarded, url, done)
    charge("warm")
    relay.lose_reply_to(MARKERS[kind][0], then="down")
    with unavailable():
        charge("A")
    assert states(store)["A"] == "running"
    relay.mode = "open"
    until(lambda: "A" not in states(store))
    charge("A")
    assert done == ["warm", "A"]


@pytest.mark.parametrize("kind", NETWORKED)
@pytest.mark.thorough("mysql")
def test_a_result_is_returned_and_saved_later(kind, new_store, relayed, guarded):
    relay, url = relayed(store := new_store(kind))
    receipt = charging(guarded, url, [], during=relay.go_down)("A")
    assert states(store) == {"A": "running"}
    relay.mode = "open"
    until(lambda: states(store) == {"A": "done"})
    assert charging(guarded, store, [])("A") == receipt


def test_an_exiting_process_still_saves(new_store):
    store = new_store("sqlite")
    script = f"import onceward; onceward.idempotent({store!r}, key='k', name='n')"
    subprocess.run([sys.executable, "-c", script + "(lambda k: exit())('A')"], check=True)
    assert states(store) == {"A": "unknown"}


@pytest.mark.parametrize("ending", [None, KeyError, TimeoutError])
@pytest.mark.thorough("mysql-async")
def test_every_command_may_be_sent_twice(store, guarded, monkeypatch, ending):
    records, done = records_of(open_store(store)), []
    apply = records.apply

    def twice(command):
        yield from apply(command)
        return (yield from apply(command))

    def during():
        if ending and len(done) == 1:
            raise ending

    monkeypatch.setattr(records, "apply", twice)
    charge = charging(guarded, store, done, during, retry_on=KeyError, on_unknown="retry", wait=0)
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        charge("A")
    assert charge("A") == charge("A")
    assert len(done) == (2 if ending else 1)


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_script_flush(kind, new_store, server, guarded):
    nodes = getattr(server(kind), "nodes", [server(kind)])
    done = []
    charge = charging(guarded, new_store(kind), done, lambda: flush())

    def flush():
        for node in nodes:
            node.client.script_flush()

    receipt = charge("A")
    flush()
    assert (charge("A"), done) == (receipt, ["A"])


async def test_script_flush_under_many_callers(new_store, server):
    @idempotent(new_store("redis"), key="order")
    async def charge(order):
        if order % 50 == 0:
            server("redis").client.script_flush()
        return uuid.uuid4()

    first, second = [await asyncio.gather(*map(charge, range(2000))) for _ in range(2)]
    assert first == second


def restart(server):
    server.stop()
    server.start()


async def test_a_restart_with_an_append_only_file(own_redis):
    server, done = own_redis("--appendonly", "yes", "--appendfsync", "always"), []
    now = charging(lambda decorator: decorator, server.url, done, lambda: restart(server))

    @idempotent(server.url, key="order", name="n")
    async def soon(order):
        done.append(order)

    receipt = now("A")
    for _ in range(2):
        assert now("A") == await soon("A") == receipt
        restart(server)
    assert done == ["A"]


def test_a_redis_that_forgot_the_claim_still_gets_the_result(own_redis, guarded):
    server, done = own_redis("--appendonly", "no"), []
    charge = charging(guarded, server.url, done, lambda: restart(server), allow_loss=True)
    assert charge("A") == charge("A")
    assert done == ["A"]


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_an_evicting_redis_is_refused(own_redis, guarded, policy):
    limits = ("--maxmemory", "64mb", "--maxmemory-policy", policy)
    server, done = own_redis(*limits, "--rename-command", "CONFIG", ""), []
    with pytest.raises(onceward.UnsafeStore, match=rf"{policy}.*noeviction.*allow_loss"):
        charging(guarded, server.url, done)("A")
    assert (done, server.client.dbsize()) == ([], 0)
    charging(guarded, server.url, done, allow_eviction=True)("A")
    charging(guarded, server.url + "?allow_eviction=true", done)("B")
    assert done == ["A", "B"]


def test_one_evicting_cluster_node_is_enough(new_store, server, stack):
    node = server("cluster").nodes[2].client
    stack.callback(node.config_set, "maxmemory", 0, "maxmemory-policy", "noeviction")
    node.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    client = redis.RedisCluster.from_url(new_store("cluster").replace("+cluster", ""))
    with pytest.raises(onceward.UnsafeStore):
        charging(lambda decorator: decorator, client, [])("A")


def test_a_redis_that_hides_its_policy_is_refused(own_redis, guarded):
    server = own_redis("--user", "app", "on", ">pw", "~*", "+@all", "-info")
    with pytest.raises(onceward.UnsafeStore, match=r"\+info"):
        charging(guarded, server.url.replace("//", "//app:pw@"), [])("A")


def test_a_full_redis_refuses_new_keys_and_still_replays(own_redis, guarded):
    server, done = own_redis(), []
    charge = charging(guarded, server.url, done)
    receipt = charge("A")
    server.client.config_set("maxmemory", 1)
    with pytest.raises(onceward.StoreUnavailable, match="OOM"):
        charge("B")
    assert (charge("A"), done) == (receipt, ["A"])


def test_login_database_and_tls(own_redis, guarded):
    folder = own_redis().folder
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    key.chmod(0o644)
    server = own_redis(
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
        *("--user", "app", "on", ">p@ss", "~*", "+@all"),
    )
    url = f"rediss://app:p%40ss@127.0.0.1:{port}/3"
    charging(guarded, f"{url}?ssl_ca_certs={certificate}", [])("A")
    assert server.client.info("keyspace")["db3"]["keys"] == 1
    with pytest.raises(onceward.StoreUnavailable, match="certificate"):
        charging(guarded, url, [], allow_eviction=True)("B")


async def test_round_trips(new_store, relayed):
    relay, url = relayed(new_store("redis"))

    @idempotent(url, key="order")
    async def charge(order): ...

    async def trips(*orders):
        relay.requests.clear()
        await asyncio.gather(*map(charge, orders))
        return b"".join(relay.requests).count(b"EVALSHA")

    await charge("warm")
    assert (await trips("A"), await trips("A")) == (2, 1)
    assert await trips(*range(64)) <= 10


async def test_a_blocked_loop_is_not_blamed_on_the_store(new_store, monkeypatch):
    monkeypatch.setattr("onceward.storage.redis.batching.TIMEOUT", 1.5)

    @idempotent(new_store("redis"), key="order", lease=0.6)
    async def charge(order):
        return states(store)[order]

    store = new_store("redis")
    await charge("warm")
    waiting = asyncio.create_task(charge("A"))
    await asyncio.sleep(0)
    threading.Event().wait(2)  # the claim's reply lies unread for longer than its lease
    assert await waiting == "running"


@pytest.mark.parametrize("kind", ["postgresql", "mysql", "postgresql+asyncpg"])
@pytest.mark.parametrize("fault", ["down", "hung"])
@pytest.mark.thorough("hung-postgresql+", "hung-mysql")
async def test_atomic_middleware_answers_503(
    kind, fault, new_store, relayed, tmp_path, monkeypatch
):
    monkeypatch.setattr(Sweeper, "sweep_if_due", lambda *_: None)  # its COMMIT springs the trap
    relay, url = relayed(store := new_store(kind))
    watch = open_store(stores.with_driver(store)).engine
    LEDGER.create(watch)
    async with client_of(build(url, tmp_path, atomic=True)) as client:

        def post(order):
            return client.post(f"/orders/{order}", headers=keyed(order))

        assert (await post("warm")).status_code == 201
        relay.lose_reply_to(b"COMMIT", then=fault)
        assert problem_of(await post("A")) == (503, "store-unavailable")
        began = time.monotonic()
        for response in await asyncio.gather(*(post(f"B{n}") for n in range(50))):
            assert problem_of(response) == (503, "store-unavailable")
            assert response.headers["retry-after"] == "1"
        assert time.monotonic() - began < 8
        assert not any(runs(tmp_path, f"B{n}") for n in range(50))
        relay.mode = "open"
        relay.cut()  # the engine is the user's, and has no time-out to free a hung connect
        assert replayed(await post("A"))
        assert (await post("B0")).status_code == 201
    assert entries(watch) == ["warm", "A", "B0"]


async def test_leased_middleware_answers_503_but_delivers_what_has_run(new_store, relayed):
    relay, url = relayed(store := new_store("redis"))

    async def app(scope, receive, send):
        relay.go_down()
        await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body", "body": b"paid"})

    async with client_of(IdempotencyMiddleware(app, url)) as client:
        assert (await client.post("/", headers=keyed("A"))).text == "paid"
        assert problem_of(await client.post("/", headers=keyed("B"))) == (503, "store-unavailable")
        relay.mode = "open"
        await auntil(lambda: states(store) == {"A": "done"})


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_connection_to_a_primary_that_has_become_read_only_is_not_kept(kind, new_store):
    url = new_store(kind)
    charge = idempotent(url, key="order", name="n")(lambda order: 7)
    charge(0)
    demoting = {"postgresql": "CHARACTERISTICS AS TRANSACTION", "mysql": "TRANSACTION"}[kind]
    run(open_store(url).call(lambda db: db.exec_driver_sql(f"SET SESSION {demoting} READ ONLY")))
    with pytest.raises(onceward.StoreUnavailable):
        charge(1)
    assert charge(2) == 7
