import asyncio
import gc
import os
import signal
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import onceward
from onceward import RETRY, current, idempotent
from onceward.keys.leased import Leases
from onceward.keys.registry import records_of
from onceward.storage.registry import open_store
from tests.support import processes, stores
from tests.support.stores import records, states
from tests.support.waiting import KEPT_LEASE, PATIENCE, auntil, until

pytestmark = pytest.mark.migrated

DAY = 86_400


def test_a_repeat_is_replayed(store, guarded):
    runs = []

    @guarded(idempotent(store, key="order"))
    def charge(order, cents):
        runs.append(order)
        return {"receipt": len(runs)}

    assert charge("A", 5) == charge(order="A", cents=5) == {"receipt": 1}
    assert charge("B", 5) == {"receipt": 2}
    with pytest.raises(onceward.KeyReused, match="other arguments"):
        charge("A", 6)
    assert runs == ["A", "B"]


def test_an_exception_leaves_the_key_unknown(store, guarded):
    runs = []

    @guarded(idempotent(store, key="order"))
    def charge(order):
        runs.append(order)
        raise TimeoutError("card 4242")

    with pytest.raises(TimeoutError) as first:
        charge("A")
    assert "is now unknown" in first.value.__notes__[0]
    with pytest.raises(onceward.OutcomeUnknown, match=r"TimeoutError.*keys release.*on_unknown"):
        charge("A")
    (record,) = records(store)
    assert (runs, record.error) == (["A"], "TimeoutError")
    assert record.expires_at is None


@pytest.mark.thorough("mysql", "cluster")
def test_retry_on_frees_the_key(store, guarded):
    @guarded(idempotent(store, key="order", retry_on=(OSError, 503)))
    def charge(order, works):
        if not works:
            raise ConnectionRefusedError
        return "paid"

    with pytest.raises(ConnectionRefusedError):
        charge("A", False)
    assert states(store) == {}
    assert charge("A", True) == "paid"


def test_on_unknown_retry_runs_again_with_the_same_derived_key(store, guarded):
    sent = []

    @guarded(idempotent(store, key="order", on_unknown="retry"))
    def charge(order):
        sent.append((current().derive("psp"), current().error))
        assert current().derive("mail") != sent[-1][0]
        if len(sent) == 1:
            raise TimeoutError
        return "paid"

    with pytest.raises(TimeoutError):
        charge("A")
    assert charge("A") == charge("A") == charge("B") == "paid"
    (first, none), (second, cause), (other, _) = sent
    assert first == second != other
    assert (none, cause) == (None, "TimeoutError")
    assert str(uuid.UUID(first)) == first


def test_derived_keys_never_change(tmp_path):
    derive = idempotent(f"sqlite:///{tmp_path}/k.db", key="order", name="shop.charge")(
        lambda order: current().derive("psp")
    )
    assert derive("O-1") == "cc0eda30-0153-4aee-8044-dd25872a88c0"


def test_a_function_settles_an_unknown_under_a_fresh_claim(store, guarded):
    runs, ledger = [], {"A": "found"}

    def look_up(attempt):
        assert states(store)[attempt.key] == "running"
        assert (attempt.arguments["cents"], attempt.derive("psp")) == (5, runs[-1])
        assert abs(attempt.earlier_start.timestamp() - time.time()) < PATIENCE
        return ledger.get(attempt.key, RETRY)

    @guarded(idempotent(store, key="order", on_unknown=look_up))
    def charge(order, cents):
        runs.append(current().derive("psp"))
        if not current().error:
            raise TimeoutError
        return "ran again"

    for order, answer in (("A", "found"), ("B", "ran again")):
        with pytest.raises(TimeoutError):
            charge(order, 5)
        assert charge(order, 5) == charge(order, 5) == answer
    assert len(runs) == 3


@pytest.mark.parametrize("who_fails", ["the look-up", "the second run"])
def test_a_harmless_failure_does_not_erase_an_earlier_unknown(new_store, guarded, who_fails):
    store = new_store("sqlite")

    def look_up(attempt):
        if who_fails == "the look-up":
            raise ConnectionRefusedError
        return RETRY

    @guarded(idempotent(store, key="order", on_unknown=look_up, retry_on=ConnectionRefusedError))
    def charge(order):
        raise ConnectionRefusedError if current().error else TimeoutError

    for error in (TimeoutError, ConnectionRefusedError):
        with pytest.raises(error):
            charge("A")
    assert [record.error for record in records(store, state="unknown")] == ["TimeoutError"]


async def test_an_async_look_up(new_store):
    async def look_up(attempt):
        return f"found {attempt.key}"

    @idempotent(new_store("sqlite"), key="order", on_unknown=look_up)
    async def charge(order):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await charge("A")
    assert await charge("A") == "found A"


def test_ttl_counts_from_done(store, guarded):
    runs = []

    @guarded(idempotent(store, key="order", ttl=timedelta(milliseconds=100)))
    def charge(order, cents):
        runs.append(cents)

    charge("A", 1)
    until(lambda: not states(store))
    charge("A", 2)
    assert runs == [1, 2]


@pytest.mark.parametrize("ttl", [None, float("inf"), timedelta.max])
def test_for_ever(store, ttl):
    idempotent(store, key="order", name="n", ttl=ttl)(lambda order: 1)("A")
    assert records(store)[0].expires_at is None


def test_concurrent_threads_share_one_run(store):
    runs, everyone = [], threading.Barrier(20)

    @idempotent(store, key="order", wait=PATIENCE)
    def charge(order):
        runs.append(order)
        return uuid.uuid4()

    def call(_):
        everyone.wait()
        return charge("A")

    with ThreadPoolExecutor(20) as threads:
        assert len(set(threads.map(call, range(20)))) == len(runs) == 1


async def test_a_duplicate_waits_and_then_gives_up(store):
    started, finish = asyncio.Event(), asyncio.Event()

    async def charge(order):
        started.set()
        await finish.wait()
        return uuid.uuid4()

    patient, hasty = (idempotent(store, key="order", wait=w)(charge) for w in (PATIENCE, 0.05))
    first = asyncio.create_task(patient("A"))
    await started.wait()
    second = asyncio.create_task(patient("A"))
    with pytest.raises(onceward.InProgress):
        await hasty("A")
    finish.set()
    assert await first == await second


def outlives_its_lease(store):
    """Blocks until the key is older than its lease, checking that it never lapses."""

    def old_enough():
        (record,) = records(store)
        assert record.outcome == "running"
        return record.read_at - record.started_at > KEPT_LEASE + 0.2

    return until(old_enough)


@pytest.mark.thorough("cluster", "mysql", "sqlite", "postgresql-def", "redis-def")
def test_a_slow_handler_keeps_its_lease_even_on_a_blocked_loop(store, guarded):
    @guarded(idempotent(store, key="order", lease=KEPT_LEASE))
    def charge(order):
        return outlives_its_lease(store)

    assert charge("A") is True


@pytest.mark.parametrize("kind", ["postgresql+asyncpg", "sqlite+aiosqlite"])
@pytest.mark.thorough("aiosqlite")
async def test_leases_on_async_drivers(kind, new_store):
    url = new_store(kind)
    engine = create_async_engine(url)
    watch = stores.with_driver(url)

    @idempotent(url, key="order", lease=KEPT_LEASE, ttl=0.01)
    async def blocking(order):
        return outlives_its_lease(watch)

    @idempotent(engine, key="order", lease=KEPT_LEASE)
    async def awaiting(order):
        return await asyncio.to_thread(outlives_its_lease, watch)

    assert await blocking("A")
    await auntil(lambda: not states(watch))
    assert await awaiting("B")
    await engine.dispose()


@pytest.mark.thorough("mysql", "sqlite")
def test_a_full_pool_loses_neither_the_lease_nor_the_result(sql_store):
    engine = sa.create_engine(stores.with_driver(sql_store), pool_size=1, max_overflow=0)

    @idempotent(engine, key="order", lease=KEPT_LEASE)
    def charge(order):
        return outlives_its_lease(sql_store)

    with engine.connect():
        assert charge("A")
    assert states(sql_store) == {"A": "done"}
    engine.dispose()


async def test_a_cancelled_task_stops_renewing(store):
    started = asyncio.Event()

    @idempotent(store, key="order", retry_on=Exception)
    async def charge(order):
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(charge("A"))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await auntil(lambda: states(store) == {"A": "unknown"})
    assert not any(k._leases for k in open_store(store).part(Leases).renewers.get().values())


@stores.only_store("redis")
async def test_cancelled_duplicates_in_a_delayed_batch_leave_their_key_free(store):
    @idempotent(store, key="order", wait=2)
    async def charge(order):
        return order

    await charge("connects")
    renewer = open_store(store).part(Leases).renewers.get()[None]
    batcher = records_of(open_store(store))._evaluator._queues.get()[None]
    batcher._waking += 1  # which holds back the next batch
    calls = [asyncio.create_task(charge(order)) for order in "CCD"]
    await auntil(lambda: len(batcher._filling.keys) == 3)
    for call in calls[:2]:
        call.cancel()
    await asyncio.wait(calls[:2])
    await auntil(lambda: not renewer._withdrawals)
    batcher._after_waking()
    await calls[2]
    assert await charge("C") == "C"


def pause_in_handler(store, ending):
    states(store)  # connected first, so that it is not paused amid a renewal, with SQLite locked

    @idempotent(store, key="order", name="n", lease=0.9, retry_on=KeyError)
    def charge(order):
        os.kill(os.getpid(), signal.SIGSTOP)
        if ending != "returns":
            raise KeyError if ending == "frees" else TimeoutError
        return "the paused holder's"

    try:
        assert charge("A") == "the paused holder's"
    except (KeyError, TimeoutError):
        assert ending != "returns"


@pytest.mark.parametrize("ending", ["returns", "frees", "fails"])
@pytest.mark.thorough("cluster", "mysql", "sqlite", "postgresql-frees", "redis-frees")
def test_a_paused_holder_cannot_touch_its_successors_record(store, ending):
    onceward.migrate(store)
    with processes.child(pause_in_handler, store, ending) as holder:
        until(lambda: states(store) == {"A": "unknown"})

        @idempotent(store, key="order", name="n", on_unknown="retry")
        def charge(order):
            os.kill(holder.pid, signal.SIGCONT)
            holder.join(PATIENCE)
            assert (holder.exitcode, states(store)) == (0, {"A": "running"})
            return "the successor's"

        assert charge("A") == charge("A") == "the successor's"


def fork_after_use(store):
    @idempotent(store, key="order", name="n", lease=KEPT_LEASE, ttl=0.01)
    def charge(order, slow=False):
        return outlives_its_lease(store) if slow else order

    @idempotent(store, key="order", name="n", ttl=0.01)
    async def charge_soon(order):
        return order

    def work(who):
        for n in range(20):
            assert charge(f"{who}{n}") == f"{who}{n}"
            assert asyncio.run(charge_soon(f"{who}-{n}")) == f"{who}-{n}"

    work("before")
    until(lambda: not states(store))
    if not (pid := os.fork()):
        try:
            work("child")
            until(lambda: not states(store))
            os._exit(0 if charge("slow", slow=True) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    work("parent")


@pytest.mark.thorough("cluster", "mysql", "postgresql")
def test_a_fork_after_use_is_safe(store):
    assert processes.exit_code(fork_after_use, store) == 0


def test_stop_iteration_comes_out_as_itself(new_store):
    @idempotent(new_store("sqlite"), key="order")
    def charge(order):
        next(iter(()))

    with pytest.raises(StopIteration):
        charge("A")


def test_a_hidden_coroutine_is_not_called_done(new_store):
    store = new_store("sqlite")

    async def pay(order): ...

    with pytest.raises(onceward.ConfigurationError, match="missing await"):
        idempotent(store, key="order", name="n")(lambda order: pay(order))("A")
    assert states(store) == {"A": "unknown"}


def test_the_store_comes_from_the_environment_at_call_time(monkeypatch, new_store):
    charge = idempotent(key="order", name="n")(lambda order: 1)
    with pytest.raises(onceward.ConfigurationError, match=r"ONCEWARD_STORE.*sqlite:///onceward.db"):
        charge("A")
    monkeypatch.setenv("ONCEWARD_STORE", store := new_store("sqlite"))
    charge("A")
    assert states(store) == {"A": "done"}


def test_current_is_the_innermost_attempt(new_store):
    guard = idempotent(new_store("sqlite"), key="order", name="n")
    inner = guard(lambda order: current().key)
    assert guard(lambda order: [inner("in"), current().key])("out") == ["in", "out"]
    with pytest.raises(onceward.OutsideAttempt):
        current()


def test_a_frozen_exception_comes_out_as_itself(new_store):
    @dataclass(frozen=True)
    class Declined(Exception):
        reason: str

    @idempotent(store := new_store("sqlite"), key="order")
    def charge(order):
        raise Declined("funds")

    try:
        charge("A")
    except Declined:
        assert states(store) == {"A": "unknown"}


def test_a_look_up_that_forgets_to_answer_settles_nothing(new_store):
    @idempotent(store := new_store("sqlite"), key="order", on_unknown=lambda attempt: None)
    def charge(order) -> str:
        raise TimeoutError

    for error in (TimeoutError, onceward.ConfigurationError):
        with pytest.raises(error):
            charge("A")
    assert states(store) == {"A": "unknown"}


async def test_a_long_queue_is_not_taken_for_a_hung_store(new_store):
    engine = sa.create_engine(new_store("sqlite"))
    onceward.migrate(engine)
    sa.event.listen(engine, "commit", lambda _: threading.Event().wait(0.025))  # a slow disk

    @idempotent(engine, key="order")
    async def charge(order):
        return order

    assert await asyncio.gather(*map(charge, range(1, 101))) == list(range(1, 101))
    assert set(states(engine).values()) == {"done"}


@pytest.mark.parametrize("fails", ["the handler", "the store"])
def test_a_failed_call_leaves_no_memory_behind(new_store, guarded, fails):
    class Job:
        error = None

    url = new_store("sqlite") if fails == "the handler" else "sqlite:////nowhere/keys.db"

    @guarded(idempotent(url, key="order", ignore="job"))
    def charge(order, job):
        raise Abort

    class Abort(BaseException):
        pass

    job = Job()
    try:
        charge("A", job)
    except (Abort, onceward.StoreUnavailable) as error:
        job.error = error
    assert job.error
    alive = weakref.ref(job)
    del job
    assert until(lambda: gc.collect() >= 0 and alive() is None, patience=5)
