"""`Lock`, on every store."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
import sqlalchemy as sa

from onceward import (
    ConfigurationError,
    InvalidKey,
    LockLost,
    LockTimeout,
    StoreUnavailable,
    TransactionMisuse,
    UnsafeStore,
    aio,
    atomic,
)
from onceward.coordination import Lock
from onceward.coordination.backends import OVER, Action, LockCommand, Name
from onceward.coordination.registry import backend_of
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from onceward.storage.sql import dialects
from onceward.versions import upsert
from tests.support import processes, stores
from tests.support.stores import only_store
from tests.support.tables import PRICES, column
from tests.support.waiting import KEPT_LEASE, PATIENCE, until

pytestmark = pytest.mark.migrated


def is_free(store, name="a"):
    try:
        with Lock(store, name, wait=0):
            return True
    except LockTimeout:
        return False


def test_one_holder_and_rising_tokens(store):
    with Lock(store, "a") as first:
        first.check()
        assert [is_free(store, name) for name in ("a", "A", "a ")] == [False, True, True]
        with pytest.raises(LockTimeout, match=r"'a'.*0\.05 s"):
            Lock(store, "a", wait=0.05).acquire()
    with pytest.raises(KeyError), Lock(store, "a", wait=0) as second:
        raise KeyError
    third = Lock(store, "a", wait=0).acquire()
    third.release()
    third.release()
    assert not third.lost
    assert first.token < second.token < third.token < 1 << 63


def test_each_command_is_safe_to_send_twice_and_only_for_its_owner(store):
    def send(action, owner, token=0):
        command = LockCommand(action, Name.of("lock", "a"), owner, 60, token)
        return run(backend_of(open_store(store)).lock(command))

    token = send(Action.ACQUIRE, "aa")
    assert (send(Action.ACQUIRE, "aa"), bool(send(Action.RENEW, "aa"))) == (token, True)
    assert [send(action, "bb") for action in Action] == [0, 0, 0]
    assert send(Action.RELEASE, "aa")
    assert not send(Action.RENEW, "aa")
    assert send(Action.ACQUIRE, "bb") > token
    assert send(Action.RELEASE, "aa", token) == OVER
    assert not is_free(store)


def count_under_the_lock(_, start, store, file):
    lock, tokens = Lock(store, "counter", wait=60), []
    start()

    def add_one(_):
        with lock as held:
            number = int(file.read_text())
            file.write_text(str(number + 1))
            tokens.append((number, held.token))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(add_one, range(20)))
    return tokens


@pytest.mark.thorough("cluster", "sqlite")
def test_processes_and_threads_take_turns(store, tmp_path):
    (file := tmp_path / "counter").write_text("0")
    held = sorted(
        t for some in processes.together(count_under_the_lock, 4, store, file) for t in some
    )
    numbers, tokens = zip(*held, strict=True)
    assert (numbers, list(tokens)) == (tuple(range(80)), sorted(set(tokens)))


@pytest.mark.thorough("cluster", "sqlite", "mysql")
def test_a_live_holder_keeps_it_past_its_lease(store):
    with Lock(store, "a", lease=KEPT_LEASE) as held:
        with pytest.raises(LockTimeout):
            Lock(store, "a", wait=KEPT_LEASE + 0.2).acquire()
        assert not held.lost


@pytest.mark.thorough("mysql", "cluster", "sqlite")
def test_the_longest_hold(store):
    def overstay():
        with Lock(store, "a", lease=0.6, max_hold=1) as held, Lock(store, "a", wait=PATIENCE):
            assert held.lost
            held.check()

    with pytest.raises(LockLost, match="max_hold"):
        overstay()


def write_fenced(ledger, token, cents):
    with sa.create_engine(ledger).begin() as db:
        return upsert(db, PRICES, {"id": 1, "cents": cents, "version": token}, version="version")


def hold_and_stop(store, ledger, report):
    try:
        with Lock(store, "a", lease=1.5) as held:
            report.send("held")
            os.kill(os.getpid(), signal.SIGSTOP)
            report.send((held.lost, write_fenced(ledger, held.token, 1)))
    except LockLost:
        report.send("told")


@pytest.mark.thorough("mysql", "cluster", "sqlite")
def test_a_stopped_holder_is_fenced_off_and_finds_out(store, new_store):
    ledger, (ours, theirs) = new_store("sqlite"), processes.CONTEXT.Pipe()
    PRICES.create(sa.create_engine(ledger))
    with processes.child(hold_and_stop, store, ledger, theirs) as stopped:
        assert ours.recv() == "held"
        with Lock(store, "a", wait=PATIENCE) as held:
            assert write_fenced(ledger, held.token, 2)
            os.kill(stopped.pid, signal.SIGCONT)
            assert [ours.recv(), ours.recv()] == [(True, False), "told"]
            assert not is_free(store)
    assert column(sa.create_engine(ledger), PRICES.c.cents) == [2]


@only_store("redis", "cluster")
def test_after_flushall_the_holder_is_told_and_tokens_still_rise(store, server):
    def flush():
        for node in getattr(server("cluster" if "cluster" in store else "redis"), "nodes", ()) or [
            server("redis")
        ]:
            node.client.flushall()

    first = Lock(store, "a").acquire()
    flush()
    second = Lock(store, "a", lease=3, wait=0).acquire()
    assert second.token > first.token
    with pytest.raises(LockLost):
        first.release()
    assert not is_free(store)
    flush()
    until(lambda: second.lost)


@only_store("redis", "postgresql")
def test_tokens_rise_when_the_stores_clock_is_behind_them(store, server):
    with Lock(store, "a") as held:
        ahead = held.token + 10**9
    if store.startswith("redis"):
        (key,) = (client := server("redis").client).keys()
        client.set(key, f"1 - 1 {ahead} 0")
    else:
        with open_store(store).engine.begin() as db:
            db.execute(sa.text(f"UPDATE onceward_locks SET token = {ahead}"))
    with Lock(store, "a") as held:
        assert held.token == ahead + 1


@only_store("redis", "postgresql")
def test_a_holder_that_is_cut_off_knows_before_another_holds(store, relayed):
    relay, url = relayed(store)
    held = Lock(url, "a", lease=1).acquire()
    relay.go_down()
    with Lock(store, "a", wait=PATIENCE):
        assert held.lost
    with pytest.raises(LockLost):
        held.release()


@only_store("redis")
def test_a_lost_reply_or_an_outage_leaves_no_lock_behind(store, relayed):
    relay, url = relayed(store)
    lock = Lock(url, "a", lease=600)
    with lock:
        relay.go_down()
    relay.mode = "open"
    until(lambda: is_free(store))
    relay.lose_reply_to(b"acquire", then="down")
    with pytest.raises(StoreUnavailable):
        lock.acquire()
    assert not is_free(store)
    relay.mode = "open"
    until(lambda: is_free(store))


@only_store("sqlite")
def test_a_loss_does_not_hide_the_blocks_own_error(store, caplog):
    def work():
        with Lock(store, "a", max_hold=0.5) as held:
            until(lambda: held.lost)
            raise KeyError

    with pytest.raises(KeyError):
        work()
    assert "was lost" in caplog.text


def fork_inside(store):
    with Lock(store, "a") as held:
        if not (child := os.fork()):
            is_lost = held.lost
            held.release()
            os._exit(0 if is_lost else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert not is_free(store)


@only_store("redis", "postgresql")
def test_a_forked_child_neither_holds_nor_frees_it(store):
    assert processes.exit_code(fork_inside, store) == 0


@only_store("redis")
@pytest.mark.parametrize("first_to_leave", [0, 1], ids=["the old", "the new"])
def test_blocks_that_share_a_lock_each_leave_their_own_hold(store, first_to_leave):
    lock = Lock(store, "a", max_hold=1.5)

    def block():
        try:
            with lock:
                yield
        except LockLost:
            yield "lost"
        yield "kept"

    blocks = [block(), block()]
    for each in blocks:
        next(each)
    assert (next(blocks[first_to_leave]), is_free(store)) == [("lost", False), ("kept", True)][
        first_to_leave
    ]


@only_store("postgresql")
def test_an_engine_with_its_own_isolation_holds_no_row_between_statements(store, disposed):
    engine = disposed(sa.create_engine(stores.with_driver(store)))
    opened = open_store(engine.execution_options(isolation_level="REPEATABLE READ"))
    assert [run(opened.call(dialects.is_autocommit)) for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("kind", [*stores.ALL, *stores.ASYNC_DRIVERS])
async def test_tasks_take_turns_and_a_cancelled_one_frees_it(new_store, kind):
    store, inside, entered = new_store(kind), [], asyncio.Event()
    lock = aio.Lock(store, "a", lease=600, wait=PATIENCE)

    async def visit():
        async with lock as held:
            inside.append(held.token)
            await asyncio.sleep(0)
            assert inside[-1] == held.token

    async def stay():
        async with lock:
            entered.set()
            await asyncio.Future()

    await asyncio.gather(*(visit() for _ in range(20)))
    assert inside == sorted(set(inside))
    for cancels in (1, 50):  # as anyio does, at every await
        entered.clear()
        task = asyncio.create_task(stay())
        await entered.wait()
        for _ in range(cancels):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        await visit()


@only_store("redis", "cluster", "sqlite")
async def test_tasks_that_are_cancelled_while_they_acquire(store):
    locks = [aio.Lock(store, number, lease=600, wait=20) for number in range(100)]
    await (await locks[0].acquire()).release()
    tasks = [asyncio.create_task(lock.acquire()) for lock in locks]
    for _ in range(2):  # so that each has handed its request to the store
        await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for lock in locks:
        await (await lock.acquire()).release()


@only_store("redis")
async def test_a_users_own_async_client_is_renewed(store):
    async with redis.asyncio.from_url(store) as client:
        with pytest.raises(ConfigurationError, match=r"onceward\.aio\.Lock"):
            Lock(client, "a")
        async with aio.Lock(client, "a", lease=KEPT_LEASE):
            with pytest.raises(LockTimeout):
                await aio.Lock(client, "a", wait=KEPT_LEASE + 0.2).acquire()


@only_store("sqlite")
def test_what_cannot_work_is_refused(store, own_redis):
    with pytest.raises(InvalidKey, match="lock's name"):
        Lock(store, "")
    with pytest.raises(ConfigurationError, match="lease"):
        Lock(store, "a", lease=0)
    evicting = own_redis("--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru").url
    with pytest.raises(UnsafeStore):
        is_free(evicting)
    inside = atomic(key="order", name="n")(lambda db, order: is_free(store))
    with sa.create_engine(store).connect() as db, pytest.raises(TransactionMisuse):
        inside(db, "A")
