"""A Redis that may forget is refused, a replica is waited for, and one address may be sharded."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import uuid

import pytest
import redis
import redis.asyncio
import sqlalchemy as sa

import onceward
from onceward import StoreUnavailable, UnsafeStore, aio, idempotent
from onceward.coordination import Lock, Sequence, Snowflake, Stock
from onceward.messaging import Consumer, Producer, Relay, send
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from tests.conftest import started
from tests.support.replicated import ReplicatedCluster, SentinelPair, cut_off_replicas
from tests.support.servers import ShardedRedis, program
from tests.support.stores import records, states
from tests.support.waiting import auntil, until

NO_FILE = "--appendonly", "no"
QUICK_SYNC = "--repl-diskless-sync-delay", "0"
EVICTING = "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"


@pytest.fixture(autouse=True)
def _short_wait(monkeypatch):
    monkeypatch.setattr("onceward.storage.redis.replicas._WAIT_MS", 400)


def anew(url):
    """The same server as a store that knows nothing of it yet, as in a process that starts."""
    return f"{url}{'&' if '?' in url else '?'}client_name={uuid.uuid4().hex}"


async def close(store):
    if isinstance(store, redis.asyncio.Redis):
        await store.aclose()


def charge(store, **options):
    return idempotent(store, key="order", name="n", **options)(lambda order: 7)(uuid.uuid4())


@pytest.fixture(params=["url", "url, async", "client", "client, async"])
def caller(request, stack):
    """Gives a blocking function that makes a call with a new key, always through one store."""

    def make(url, sentinel=None):
        package = redis.asyncio if "async" in request.param else redis
        if request.param.startswith("url"):
            store = anew(url)
        elif sentinel:
            store = package.Sentinel([("127.0.0.1", sentinel.port)]).master_for("shop")
        elif "+cluster" in url:
            store = package.RedisCluster.from_url(url.replace("+cluster", ""))
        else:
            store = package.from_url(url)
        if package is redis:
            return lambda: charge(store)

        @idempotent(store, key="order", name="n")
        async def soon(order):
            return 7

        loop = stack.enter_context(asyncio.Runner())
        if not isinstance(store, str):
            stack.callback(lambda: loop.run(store.aclose()))
        return lambda: loop.run(soon(uuid.uuid4()))

    return make


@pytest.fixture
def follower(own_redis):
    def start(primary, *options):
        replica = own_redis(*QUICK_SYNC, *options, "--replicaof", "127.0.0.1", primary.port)
        until_confirming(primary)
        return replica

    return start


def until_confirming(primary):
    for _ in range(2):  # the first may have been written before there was a replica to send it to
        until(lambda: primary.client.publish("hello", "") + primary.client.wait(1, 100))


def refused(call, error=StoreUnavailable, match="0 of 1 replicas"):
    with pytest.raises(error, match=match):
        call()
    return True


def comes_to_be_refused(call, error=StoreUnavailable, match="0 of 1 replicas"):
    refused(lambda: until(lambda: not call(), patience=5), error, match)


def is_served(call):
    with contextlib.suppress(StoreUnavailable):
        return call()


def test_a_stock_redis_is_refused_until_it_has_the_file(own_redis, caller):
    call = caller((server := own_redis(*NO_FILE)).url)
    refused(call, UnsafeStore, "appendonly yes.*allow_loss=True.*allow_loss=true")
    assert server.client.dbsize() == 0
    server.client.config_set("appendonly", "yes")
    assert call() == 7


def test_who_accepts_a_stock_redis(own_redis):
    url = own_redis(*NO_FILE).url
    with Lock(url, "a"):
        assert Sequence(url, "a").next()
        assert Snowflake(url, lease=0.01).next()
    Stock(url, "a", allow_loss=True).add(1, key="delivery")
    assert charge(url, allow_loss=True) == charge(f"{url}?allow_loss=true") == 7
    for call in (  # none of those has let the others through
        lambda: charge(url),
        lambda: charge(url, allow_eviction=True),
        lambda: charge(f"{url}?allow_eviction=true"),
        lambda: charge(f"{url}?replicas=0"),
        lambda: Stock(url, "a").reserve(key="order"),
        lambda: asyncio.run(aio.Stock(url, "a").reserve(key="order")),
    ):
        refused(call, UnsafeStore, "appendonly yes")


def test_messages_are_not_published_to_a_stock_redis(own_redis, new_store):
    server, got = own_redis(*NO_FILE), []
    url, engine = server.url, sa.create_engine(new_store("sqlite"))
    with engine.begin() as db:
        send(db, "t", "relayed")
    refused(Relay(engine, url).drain, UnsafeStore, "appendonly yes.*allow_loss")
    with Producer(url) as producer:
        refused(lambda: producer.send("t", "refused"), UnsafeStore, "appendonly yes.*allow_loss")
    Relay(engine, url, allow_loss=True).drain()
    for store, options in (
        (url, {"allow_loss": True}),
        (f"{url}?allow_loss=true", {}),
        (url, {"delivery": "at-most-once"}),
    ):
        with Producer(store, **options) as producer:
            producer.send("t", "sent")
    Consumer(url, "t", lambda db, m: got.append(m.json()), group="g", store=engine).drain()
    assert got == ["relayed", "sent", "sent", "sent"]


def test_the_keys_commands_and_the_proxy_on_a_stock_redis(own_redis, command):
    url = own_redis(*NO_FILE).url
    with pytest.raises(ZeroDivisionError):
        idempotent(url, key="order", name="n", allow_loss=True)(lambda order: 1 / 0)("O-1")
    assert "O-1" in command("keys", "list", "--store", url)
    command("keys", "release", "O-1", "--store", url)
    assert states(url) == {}
    proxy = [sys.executable, "-m", "onceward", "proxy", "--upstream", "http://127.0.0.1:1"]
    proxy += ["--port", "0", "--store"]
    ended = subprocess.run([*proxy, url], capture_output=True, text=True, timeout=30)
    assert (ended.returncode, "?allow_loss=true" in ended.stderr) == (1, True), ended.stderr
    with subprocess.Popen([*proxy, f"{url}?allow_loss=true"], stdout=subprocess.PIPE) as process:
        greeting = process.stdout.readline()
        process.kill()
    assert b"Listening" in greeting


def test_a_hidden_policy_is_not_taken_for_noeviction(own_redis):
    client = redis.Redis.from_url(own_redis().url)
    parse = client.response_callbacks["INFO"]

    def hiding(*args, **kwargs):
        return {k: v for k, v in parse(*args, **kwargs).items() if "maxmemory" not in k}

    client.set_response_callback("INFO", hiding)
    refused(lambda: charge(client), UnsafeStore, "does not show its eviction policy.*allow_loss")
    assert Sequence(client, "a").next()
    assert charge(client, allow_eviction=True) == charge(client, allow_loss=True) == 7


def test_a_redis_without_info_needs_allow_loss(own_redis, guarded):
    url = own_redis("--user", "app", "on", ">pw", "~*", "+@all", "-info").url
    url = url.replace("//", "//app:pw@")
    refused(lambda: charge(url, allow_eviction=True), UnsafeStore, r"\+info.*allow_loss")
    assert Sequence(url, "a").next()
    assert guarded(idempotent(url, key="k", name="n", allow_loss=True))(lambda k: 7)(1) == 7


def test_every_fault_is_named_at_once_and_allow_loss_accepts_them_all(own_redis):
    url = own_redis(*NO_FILE, *EVICTING).url
    refused(lambda: charge(url), UnsafeStore, "appendonly yes.*allkeys-lru.*noeviction")
    refused(Lock(url, "a").acquire, UnsafeStore, "allkeys-lru")
    assert charge(url, allow_loss=True) == 7
    Lock(url, "a", allow_loss=True).acquire().release()


def test_a_restart_without_the_file_is_noticed(own_redis, caller):
    call = caller((server := own_redis()).url)
    call()
    server.stop()
    server.options = NO_FILE
    server.start()
    comes_to_be_refused(call, UnsafeStore, "appendonly yes")
    refused(call, UnsafeStore, "appendonly yes")


@pytest.mark.parametrize("who", ["key", "stock", "producer"])
def test_the_first_write_after_a_change_is_not_acknowledged(own_redis, stack, monkeypatch, who):
    monkeypatch.setattr("onceward.storage.redis.replicas._INFO_CACHE_SECONDS", 0)
    url = (server := own_redis()).url
    producer = stack.enter_context(Producer(url))
    call = {
        "key": lambda: charge(url),
        "stock": lambda: Stock(url, "a").add(1, key=uuid.uuid4()),
        "producer": lambda: producer.send("t", 1),
    }[who]
    call()
    server.client.config_set("appendonly", "no")
    refused(call, UnsafeStore, "appendonly yes")


def test_a_new_connection_relies_on_nothing_that_the_old_one_learned(own_redis, relayed, guarded):
    relay, url = relayed(own_redis().url)
    forgetful = own_redis(*NO_FILE)
    call = guarded(idempotent(url, key="order", name="n"))(lambda order: 7)
    call(1)
    relay.target = forgetful.port
    relay.cut()
    refused(lambda: call(2), UnsafeStore, "appendonly yes")


@pytest.mark.thorough
def test_a_redis_that_is_loading_its_file_is_unavailable_and_not_unsafe(own_redis):
    server = own_redis("--key-load-delay", 100)  # microseconds for each command
    pipeline = server.client.pipeline(transaction=False)
    for _ in range(50_000):
        pipeline.incr("count")
    pipeline.execute()
    server.stop()
    server.process = server.spawn(*server.command())

    def is_loading():
        with contextlib.suppress(redis.ConnectionError):
            return server.client.info()["loading"]

    until(is_loading)
    refused(lambda: charge(server.url), StoreUnavailable, "loading")


def test_a_replica_is_waited_for_also_by_a_process_that_never_saw_it(own_redis, follower, caller):
    follower(primary := own_redis(*QUICK_SYNC, *NO_FILE))
    cut_off_replicas(primary)
    refused(caller(primary.url), match=r"0 of 1 replicas.*\?replicas=0")
    refused(lambda: charge(primary.url, allow_loss=True))
    assert charge(f"{primary.url}?replicas=0") == 7


@pytest.mark.thorough("client")
def test_a_replica_that_joins_later_is_waited_for(own_redis, follower, caller):
    call = caller((primary := own_redis(*QUICK_SYNC)).url)
    call()
    replica = follower(primary)
    assert call() == 7
    with replica.paused():
        comes_to_be_refused(call)
    assert until(lambda: is_served(call)) == 7


async def test_an_absent_replica_costs_no_lease_and_leaves_no_key_behind(own_redis, follower):
    follower(primary := own_redis(*QUICK_SYNC))
    url, running, may_end = primary.url, [], {"early": asyncio.Event(), "late": asyncio.Event()}

    @idempotent(url, key="order", name="n", lease=1.5)
    async def slow(order, ends="late"):
        running.append(order)
        await may_end[ends].wait()

    def keys(state):
        return records(f"{url}?replicas=0", state=state)

    live, early = asyncio.gather(*map(slow, range(150))), asyncio.create_task(slow(-1, "early"))
    await auntil(lambda: len(running) == 151)
    cut_off_replicas(primary)
    may_end["early"].set()
    await asyncio.sleep(0.1)
    # That result is resent until it is confirmed, which must not hold up this claim's withdrawal.
    await asyncio.to_thread(refused, lambda: charge(url))
    await early
    await auntil(lambda: len(keys(None)) == 151)
    cut_at, written = primary.client.time()[0] + 1, len(primary.client.keys("onceward:key:*"))
    with pytest.raises(StoreUnavailable):
        await slow("never written")
    assert len(primary.client.keys("onceward:key:*")) == written
    await auntil(lambda: sum(each.updated_at > cut_at for each in keys("running")) == 150)
    may_end["late"].set()
    primary.client.execute_command("ACL", "SETUSER", "default", "+@all")
    await live


@pytest.mark.parametrize("given", [str, redis.asyncio.from_url])
async def test_no_renewal_waits_behind_a_wait_for_replicas(own_redis, follower, monkeypatch, given):
    replica = follower(primary := own_redis(*QUICK_SYNC))
    store, running = given(primary.url), []
    may_end = {"short": asyncio.Event(), "long": asyncio.Event()}

    @idempotent(store, key="order", name="n", lease=1.5)
    async def slow(order):
        running.append(order)
        await may_end[order].wait()

    def renewed_at():
        (record,) = records(f"{primary.url}?replicas=0", key="long")
        assert record.state == "running"
        return record.updated_at

    short, long = (asyncio.create_task(slow(order)) for order in may_end)
    await auntil(lambda: len(running) == 2)
    async with aio.Lock(store, "a", lease=1.5) as held:
        monkeypatch.setattr("onceward.storage.redis.replicas._WAIT_MS", 1500)
        with replica.paused():
            may_end["short"].set()
            await short  # its result is resent from now on
            since = renewed_at()
            await auntil(lambda: renewed_at() > since + 2)
            assert not held.lost
        may_end["long"].set()
        await long
    await close(store)


def test_an_unconfirmed_result_is_resent_after_a_failover(own_redis, follower, relayed):
    new = follower(old := own_redis(*QUICK_SYNC))
    address, url = relayed(old.url)
    idempotent(url, key="order", name="n")(lambda order: cut_off_replicas(old))("O-1")

    def waits():
        return old.client.info("commandstats")["cmdstat_wait"]["calls"]

    before = waits()
    until(lambda: waits() > before + 1)
    new.client.replicaof("NO", "ONE")
    assert states(new.url) == {"O-1": "running"}
    address.target = new.port
    address.cut()
    until(lambda: states(new.url) == {"O-1": "done"})


def test_operators_read_keys_while_a_replica_is_away(own_redis, follower, command):
    follower(primary := own_redis(*QUICK_SYNC))
    for order, result in (("small", "receipt"), ("large", "receipt" * 100_000)):
        idempotent(primary.url, key="order", name="n")(lambda order, r=result: r)(order)
    cut_off_replicas(primary)
    for order in ("small", "large"):
        assert order in command("keys", "list", "--store", primary.url)
        assert "receipt" in command("keys", "show", order, "--store", primary.url)


def test_stock_locks_and_messages_wait_too(own_redis, follower):
    follower(primary := own_redis(*QUICK_SYNC))
    cut_off_replicas(primary)
    refused(lambda: Stock(primary.url, "a").add(1, key="delivery"))
    refused(Lock(primary.url, "a").acquire)
    with Producer(primary.url, attempts=1) as producer:
        refused(lambda: producer.send("t", 1), onceward.BrokerUnavailable)
    assert primary.client.xlen("t") == 0


@pytest.mark.thorough("async")
def test_a_promoted_replica_goes_on_alone_until_it_has_one(own_redis, follower, relayed, caller):
    new = follower(old := own_redis(*QUICK_SYNC, *NO_FILE), *NO_FILE)
    address, url = relayed(old.url)
    (call := caller(url))()
    old.stop()
    new.client.replicaof("NO", "ONE")
    address.target = new.port
    address.cut()
    assert call() == caller(url)() == 7
    follower(new)
    cut_off_replicas(new)
    refused(caller(url))
    comes_to_be_refused(call)


def test_a_primary_that_is_promoted_a_second_time_goes_on_alone(own_redis, follower):
    second = follower(first := own_redis(*QUICK_SYNC))
    for old, new in ((first, second), (second, first)):
        assert charge(anew(old.url)) == 7
        new.client.replicaof("NO", "ONE")
        assert charge(anew(new.url)) == 7
        old.client.replicaof("127.0.0.1", new.port)
        until_confirming(new)
    cut_off_replicas(first)
    refused(lambda: charge(anew(first.url)))


def test_a_replica_that_restarts_and_is_then_promoted_goes_on_alone(own_redis, follower):
    new = follower(old := own_redis(*QUICK_SYNC))
    charge(old.url)
    until(lambda: not new.client.info()["aof_rewrite_in_progress"])
    for server in (old, new):
        server.stop()
    new.start()
    assert new.client.hget("onceward:replicas", "wait") == b"1"
    new.client.replicaof("NO", "ONE")
    assert charge(new.url) == 7


@pytest.mark.parametrize("file", ["yes", "no"], ids=["append-only file", "snapshot"])
def test_a_primary_that_restarts_still_waits_until_told_not_to(own_redis, follower, file):
    replica = follower(primary := own_redis(*QUICK_SYNC, "--appendonly", file))
    charge(primary.url)
    replica.stop()
    until(lambda: not primary.client.info()["rdb_bgsave_in_progress"])  # that of the replica's copy
    primary.client.save()
    primary.stop()
    primary.start()
    refused(lambda: charge(primary.url), match="HSET onceward:replicas wait 0")
    primary.client.hset("onceward:replicas", "wait", 0)
    if file == "yes":
        assert charge(primary.url) == 7
    else:
        refused(lambda: charge(primary.url), UnsafeStore, "appendonly yes")


def test_a_backup_is_no_replica(own_redis, tmp_path):
    server = own_redis(*QUICK_SYNC)
    backup = [program("redis-cli"), "-p", str(server.port), "--rdb", tmp_path / "backup"]
    subprocess.run(backup, check=True, capture_output=True)
    assert charge(server.url) == 7


def test_a_first_replica_that_is_still_copying_is_waited_for_only_without_the_file(own_redis):
    primary = own_redis("--repl-diskless-sync-delay", 100)
    own_redis("--replicaof", "127.0.0.1", primary.port)
    until(lambda: primary.client.info()["connected_slaves"])
    assert charge(primary.url) == 7
    primary.client.config_set("appendonly", "no")
    refused(lambda: charge(anew(primary.url)))


def test_a_first_replica_that_copies_over_two_connections_is_not_waited_for(own_redis):
    primary = own_redis(*QUICK_SYNC, "--rdb-key-save-delay", 100_000)
    replica = own_redis("--key-load-delay", 300_000)
    if not primary.client.config_get("dual-channel-replication-enabled"):
        pytest.skip("only Valkey has this option")
    for server in (primary, replica):
        server.client.config_set("dual-channel-replication-enabled", "yes")
    primary.client.mset(dict.fromkeys(range(10), 1))
    replica.client.replicaof("127.0.0.1", primary.port)
    for connections in (2, 1):  # the copy's own connection ends while the replica still loads it
        until(lambda n=connections: primary.client.info()["connected_slaves"] == n)
        assert charge(anew(primary.url)) == 7


@pytest.mark.parametrize("kind", [SentinelPair, ReplicatedCluster])
@pytest.mark.thorough("Cluster", "client", "async")
def test_a_failover_needs_no_option(stack, kind, caller):
    servers = started(stack, kind())
    call = caller(servers.url, getattr(servers, "sentinel", None))
    until(lambda: all(is_served(call) for _ in range(20)))
    cut_off_replicas(servers.primary)
    comes_to_be_refused(call)
    servers.primary.stop()
    until(servers.has_failed_over)
    until(lambda: all(is_served(call) for _ in range(20)))


def test_a_node_that_lagged_and_was_replaced_is_not_probed_for_ever(new_store):
    store = open_store(anew(new_store("cluster")))
    store.servers.lagging.add("127.0.0.1:1")
    run(store.require_replicas("127.0.0.1:1"))
    assert not store.servers.lagging


def test_a_plain_url_to_a_cluster_names_the_fix(new_store):
    url = new_store("cluster").replace("+cluster", "")
    refused(lambda: [charge(url) for _ in range(50)], match=r"redis\+cluster://")


@pytest.fixture(scope="module")
def sharded():
    with contextlib.ExitStack() as stack:
        yield started(stack, ShardedRedis())


@pytest.mark.parametrize("given", [str, redis.from_url, redis.asyncio.from_url])
async def test_keys_are_batched_and_renewed_behind_one_sharded_address(sharded, stack, given):
    url, may_end = stack.enter_context(sharded.empty()), asyncio.Event()

    @idempotent(store := given(anew(url)), key="order", name="n", lease=0.6)
    async def slow(order):
        await may_end.wait()
        return uuid.uuid4()

    def are_renewed():
        return sum(each.updated_at > each.started_at for each in records(anew(url))) == 20

    calls = asyncio.gather(*map(slow, range(20)))
    await auntil(are_renewed)
    may_end.set()
    assert await calls == await asyncio.gather(*map(slow, range(20)))
    await close(store)


async def test_coordination_behind_one_sharded_address(sharded):
    async def use(name):
        async with aio.Lock(url, name):
            await (stock := aio.Stock(url, name, lapse=60)).add(2, key="delivery")
            assert await stock.reserve(key="order")
            assert await aio.Sequence(url, name).next()
            return await stock.available()

    url = anew(sharded.url)
    assert await asyncio.gather(*map(use, range(20))) == [1] * 20


def test_streams_behind_one_sharded_address(sharded, new_store):
    url, store, got = anew(sharded.url), new_store("sqlite"), []
    topics = ["paid", "{shop}.sent"]
    with Producer(url) as producer:
        for topic, number in itertools.product(topics, range(3)):
            producer.send(topic, number)
    for topic in topics:
        Consumer(url, topic, lambda db, m: got.append(m.json()), group="g", store=store).drain()
    assert got == [0, 1, 2] * 2
