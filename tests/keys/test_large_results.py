"""Many duplicates of a large result: all are replayed, from one copy, and other keys go on."""

import asyncio
import os
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import onceward
from onceward import atomic, idempotent
from onceward.keys import large_results, rows
from onceward.keys.atomic_claims import TransactionClaim
from onceward.keys.identity import Identity
from onceward.keys.large_results import MAX_INLINE, MAX_TRANSFERS
from onceward.keys.leased import LeasedClaim, Leases
from onceward.keys.lifecycle import Event
from onceward.keys.policy import Policy
from onceward.keys.records import Command, new_token
from onceward.keys.registry import records_of
from onceward.runtime.flow import Step, arun, run
from onceward.storage.registry import open_store
from onceward.storage.sql.adapters.sqlalchemy import PooledTransaction
from tests.support import stores
from tests.support.stores import only, only_store
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.migrated

LARGE = os.urandom(1 << 20)
POLICY = Policy("n", wait=PATIENCE)
MODES = [
    *(f"leased {kind}" for kind in (*stores.ALL, "postgresql+asyncpg")),
    *(f"atomic {kind}" for kind in (*stores.SQL, "mysql+asyncmy")),
]


class Keys:
    """Claims keys as the middleware does, leased or in a transaction."""

    def __init__(self, mode, url):
        self.mode, self.store = mode, open_store(url)
        self.records = records_of(self.store)

    def claim(self, key):
        if self.mode == "atomic":
            new = lambda: PooledTransaction(self.store, "the test")  # noqa: E731
            return TransactionClaim(new, POLICY, identity(key), "the test")
        return LeasedClaim(self.store.part(Leases), POLICY, identity(key))

    def call(self, key, result=LARGE):
        """Return the record that is replayed, or None for the first call."""
        claim = self.claim(key)
        if record := (yield from claim.acquire()):
            return record
        yield from claim.done(result)
        return None

    async def together(self, keys):
        return await asyncio.gather(*(arun(self.call(key)) for key in keys))


def identity(key, text=None):
    return Identity(str(key).encode().ljust(16), "n", text or str(key), "f" * 32, "c" * 32)


@pytest.fixture(params=MODES)
def keys(request, new_store):
    mode, kind = request.param.split()
    return Keys(mode, new_store(kind))


def each_mode(*modes):
    return pytest.mark.parametrize("keys", modes, indirect=True)


class Held:
    """Holds back the flows of a method of `Records`, from the moment when they start."""

    def __init__(self, monkeypatch, owner, method, when=lambda *_: True):
        self.started, self.go = 0, asyncio.Event()
        real = getattr(owner, method)

        def held(*args, **options):
            if when(*args):
                self.started += 1
                yield Step(None, self.go.wait)
            return (yield from real(*args, **options))

        monkeypatch.setattr(owner, method, held)

    async def reached(self, count):
        await asyncio.to_thread(until, lambda: self.started >= count)


def assert_one_copy(records):
    assert len({id(record.result) for record in records}) == 1
    assert records[0].result == LARGE


@pytest.mark.thorough("mysql", "cluster")
async def test_tasks_share_one_copy_and_need_little_memory(keys):
    await keys.together(["big"])
    await keys.together(["big"] * 20)  # which opens the connections
    tracemalloc.start()
    try:
        records = await keys.together(["big"] * 200)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_one_copy(records)
    assert peak < 15 * len(LARGE)


@each_mode(*(mode for mode in MODES if "+" not in mode))
@pytest.mark.thorough("mysql", "cluster")
def test_threads_share_one_copy(keys):
    run(keys.call("big"))
    with ThreadPoolExecutor(40) as threads:
        assert_one_copy(list(threads.map(lambda _: run(keys.call("big")), range(40))))


@pytest.mark.thorough("mysql", "cluster")
async def test_duplicates_that_waited_for_the_first_call_share_one_copy(keys, monkeypatch):
    first, polls = keys.claim("big"), []
    assert await arun(first.acquire()) is None
    monkeypatch.setattr("onceward.keys.claim.pause", lambda _: polls.append(1) or _yielding())
    waiting = asyncio.ensure_future(keys.together(["big"] * 50))
    await asyncio.to_thread(until, lambda: len(polls) >= 50)
    await arun(first.done(LARGE))
    assert_one_copy(await waiting)


def _yielding():
    return Step(None, asyncio.sleep, (0.05,))


@each_mode("leased redis", "leased postgresql", "leased mysql")
async def test_the_result_travels_once(keys, relayed):
    await keys.together(["big"])
    url = keys.store.url.render_as_string() if keys.store.kind == "sql" else keys.store.label
    relay, through = relayed(url)
    assert_one_copy(await Keys(keys.mode, through).together(["big"] * 100))
    assert len(LARGE) < relay.replied < 3 * len(LARGE)  # PostgreSQL sends bytes as hex


@each_mode("leased redis", "leased sqlite", "leased postgresql", "atomic postgresql")
async def test_other_keys_go_on_while_large_results_are_fetched_a_few_at_a_time(keys, monkeypatch):
    many = range(40)
    for key in many:
        await arun(keys.call(key, LARGE[: MAX_INLINE + 1] + b"%d" % key))
    await arun(keys.call("small", b"old"))
    held = Held(monkeypatch, keys.records, "_read_result")
    fetching = asyncio.ensure_future(keys.together([*many] * 3))
    await held.reached(MAX_TRANSFERS)
    assert await arun(keys.call("new", b"new")) is None
    assert (await arun(keys.call("small"))).result == b"old"
    assert held.started == MAX_TRANSFERS
    held.go.set()
    assert [int(record.result[MAX_INLINE + 1 :]) for record in await fetching] == [*many] * 3
    assert held.started <= len(many)


@each_mode("leased redis", "leased postgresql")
async def test_other_keys_go_on_while_large_results_are_saved_a_few_at_a_time(keys, monkeypatch):
    claims = [keys.claim(key) for key in range(12)]
    for claim in claims:
        await arun(claim.acquire())
    is_large = [True]
    method = "evaluate_all" if keys.store.kind == "redis" else "call"
    held = Held(monkeypatch, keys.store, method, lambda *_: is_large)
    saving = asyncio.gather(*(arun(claim.done(LARGE)) for claim in claims))
    await held.reached(MAX_TRANSFERS)
    is_large.clear()
    assert await arun(keys.call("new", b"new")) is None
    assert (held.started, saving.done()) == (MAX_TRANSFERS, False)
    held.go.set()
    await saving
    assert {record.result for record in await keys.together(range(12))} == {LARGE}


@pytest.mark.parametrize("change", ["released", "resolved"])
@each_mode("leased redis", "leased sqlite", "leased mysql")
async def test_a_record_that_changes_before_its_result_is_fetched(keys, monkeypatch, change):
    await keys.together(["big"])
    seen = (await arun(keys.records.read(identity("big").id))).token
    held = Held(monkeypatch, keys.records, "_read_result")
    repeat = asyncio.ensure_future(arun(keys.call("big", b"ran again")))
    await held.reached(1)
    other = Identity(identity("big").id, "n", "big", "e" * 32)
    event = Event.FORCE_FREE if change == "released" else Event.FORCE_RESOLVE
    command = Command(event, other, new_token(), seen=seen, result=LARGE[::-1])
    assert await arun(keys.records.apply(command)) is None
    held.go.set()
    if change == "released":
        assert await repeat is None
    else:  # another call's result must not pass for that of the record which was compared
        with pytest.raises(onceward.KeyReused):
            await repeat


@each_mode("leased redis")
async def test_a_copy_that_is_still_held_is_not_replayed_for_a_newer_record(keys):
    await keys.together(["big"])
    old = await arun(keys.call("big"))
    command = Command(Event.FORCE_RESOLVE, old.identity, "aa", seen=old.token, result=LARGE[::-1])
    await arun(keys.records.apply(command))
    assert (await arun(keys.call("big"))).result == LARGE[::-1]
    copy = weakref.ref(old.large_result)
    del old
    assert copy() is None


@each_mode("leased redis")
async def test_a_reader_that_is_cancelled_hands_the_fetch_on(keys, monkeypatch):
    await keys.together(["big"])
    held = Held(monkeypatch, keys.records, "_read_result")
    for count in range(1, MAX_TRANSFERS + 2):
        reader = asyncio.ensure_future(arun(keys.call("big")))
        await held.reached(count)
        if count > MAX_TRANSFERS:
            others = asyncio.ensure_future(keys.together(["big"] * 5))
            await arun(keys.call("small", b""))  # by now they wait for the reader
        reader.cancel()
    held.go.set()
    assert_one_copy(await others)


@each_mode("leased redis")
async def test_those_who_wait_fail_with_the_fetch_ahead_of_them(keys, monkeypatch):
    await keys.together(range(10))

    def silent(_):
        yield from ()
        raise keys.store.timed_out()

    with monkeypatch.context() as patch:
        patch.setattr(keys.records, "_read_result", silent)
        held = Held(patch, keys.records, "_read_result")
        calls = (arun(keys.call(key)) for key in [*range(10)] * 2)
        failing = asyncio.gather(*calls, return_exceptions=True)
        await held.reached(MAX_TRANSFERS)
        await arun(keys.call("small", b""))  # by now they all wait
        held.go.set()
        assert {type(error) for error in await failing} == {onceward.StoreUnavailable}
    assert held.started == MAX_TRANSFERS
    assert_one_copy(await keys.together([0, 0]))


@each_mode("leased redis")
async def test_a_fetch_that_stands_still_does_not_hold_others_for_ever(keys, monkeypatch):
    await keys.together(["big"])
    monkeypatch.setattr(large_results, "_STALL_TIMEOUT", 0.1)
    held = Held(monkeypatch, keys.records, "_read_result")
    stuck = asyncio.ensure_future(arun(keys.call("big")))
    await held.reached(1)
    with pytest.raises(onceward.StoreUnavailable, match="no large result"):
        await arun(keys.call("big"))
    stuck.cancel()


@each_mode("leased redis")
async def test_blocking_code_on_a_loops_thread_does_not_wait_for_its_tasks(keys, monkeypatch):
    await keys.together(["big"])
    with monkeypatch.context() as patch:
        held = Held(patch, keys.records, "_read_result")
        task = asyncio.ensure_future(arun(keys.call("big")))
        await held.reached(1)
    record = run(keys.call("big"))
    held.go.set()
    assert_one_copy([record, await task])


@only_store("redis", "sqlite", "postgresql", "mysql")
@pytest.mark.parametrize("text", ["short", "\\xff" * MAX_INLINE], ids=["short key", "long key"])
def test_results_of_every_size_near_the_limit(store, text):
    if "mysql" in store:
        text = text[:60_000]
    records = records_of(open_store(store))
    # Redis counts the record's first line too, which has about 140 bytes with a short key.
    on_redis = range(MAX_INLINE - 190, MAX_INLINE - 130) if store.startswith("redis") else ()
    for size in (0, 1, MAX_INLINE, MAX_INLINE + 1, *(on_redis if text == "short" else ())):
        key, result = identity(size, text), b"\n" * size
        for event in (Event.FAIL, Event.FORCE_RESOLVE):
            run(records.apply(Command(event, key, "aa", seen="aa", result=result)))
            found = run(records.apply(Command(Event.CLAIM, key, "bb")))
            assert (found.identity, found.result) == (key, result)
            assert run(records.read(key.id)).result == result


def test_a_small_result_takes_no_second_round_trip(store, monkeypatch):
    keys = Keys("leased", store)
    run(keys.call("small", LARGE[: MAX_INLINE - 300]))
    monkeypatch.setattr(keys.records, "_read_result", None)
    assert run(keys.call("small")).result == LARGE[: MAX_INLINE - 300]


@pytest.mark.thorough("mysql", "cluster")
def test_a_functions_large_result_is_replayed_to_all(store, guarded):
    text, runs = LARGE.hex(), []
    report = guarded(idempotent(store, key="day", name="n"))(lambda day: runs.append(day) or text)
    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(lambda _: report("monday") == text, range(12)))
    assert runs == ["monday"]


def test_an_atomic_call_replays_a_large_result_that_is_not_committed_yet(engine):
    report = atomic(key="day", name="n")(lambda db, day: os.urandom(MAX_INLINE).hex())
    with engine.begin() as db:
        assert report(db, "monday") == report(db, "monday")


async def test_an_async_atomic_call_replays_a_large_result(async_ledger):
    engine, _ = async_ledger("postgresql+asyncpg")

    @atomic(key="day", name="n")
    async def report(db, day):
        return os.urandom(MAX_INLINE).hex()

    async def call():
        async with engine.begin() as db:
            return await report(db, "monday")

    assert len({await call(), *await asyncio.gather(*(call() for _ in range(8)))}) == 1
    await engine.dispose()


@only("mysql")
def test_a_large_result_that_is_newer_than_the_callers_snapshot(engine):
    report = atomic(key="day", name="n", wait=0)(lambda db, day: os.urandom(MAX_INLINE).hex())
    onceward.migrate(engine)
    with engine.begin() as late:
        late.execute(stores.LEDGER.select()).all()
        with engine.begin() as db:
            first = report(db, "monday")
        assert report(late, "monday") == first


def test_readers_on_their_own_connections_share_one_fetch(engine):
    run(Keys("leased", engine).call("big"))
    fetches, everyone = [], threading.Barrier(8)

    @sa.event.listens_for(engine, "before_cursor_execute")
    def count(_, __, statement, *___):
        fetches.extend([1] * statement.startswith("SELECT onceward_keys.result"))

    def read(_):
        with engine.connect() as db:
            everyone.wait(PATIENCE)
            return rows.read(db, identity("big").id)

    with ThreadPoolExecutor(8) as threads:
        assert_one_copy(list(threads.map(read, range(8))))
    assert fetches == [1]
