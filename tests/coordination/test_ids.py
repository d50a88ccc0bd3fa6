"""`Sequence` and `Snowflake`, on every store."""

import asyncio
import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from onceward import StoreUnavailable, aio
from onceward.coordination import Sequence, Snowflake, snowflakes
from onceward.coordination.registry import backend_of
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from tests.support import processes, stores
from tests.support.stores import only_store
from tests.support.waiting import until

KINDS = {
    "sequence": lambda store: Sequence(store, "n"),
    "snowflake": lambda s: Snowflake(s, lease=0.05),
}
BOTH = pytest.mark.parametrize("kind", KINDS)


def is_rising(numbers):
    return numbers == sorted(set(numbers)) and 0 < numbers[0] <= numbers[-1] < 1 << 63


def make_many(_, start, store, kind):
    snowflakes.WORKERS = 8  # so that processes meet
    source, count = KINDS[kind](store), 30 if kind == "sequence" else 20_000
    start()
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda _: [source.next() for _ in range(count)], range(2)))


@BOTH
@pytest.mark.thorough("cluster", "sqlite")
def test_unique_and_rising_across_threads_processes_and_restarts(store, kind):
    before, after = (
        [each for lists in processes.together(make_many, count, store, kind) for each in lists]
        for count in (4, 1)
    )
    everything = [number for numbers in before + after for number in numbers]
    assert all(map(is_rising, before + after))
    assert len(set(everything)) == len(everything)
    assert max(map(max, before)) < min(map(min, after))


def fork_after_use(_, start, store, kind):
    source, (ours, theirs) = KINDS[kind](store), processes.CONTEXT.Pipe()
    first = source.next()
    is_parent = os.fork()
    numbers = [first, *(source.next() for _ in range(30 if kind == "sequence" else 5000))]
    if not is_parent:
        theirs.send(numbers)
        os._exit(0)
    return numbers, ours.recv()


@BOTH
def test_a_fork(store, kind):
    ((parent, child),) = processes.together(fork_after_use, 1, store, kind)
    assert (is_rising(parent), is_rising(child)) == (True, True)
    assert set(parent) & set(child) == {parent[0]}


def test_sequences_are_apart_and_on_sql_count_from_one(sql_store):
    assert [Sequence(sql_store, name).next() for name in ("a", "a", "A", "a ", "a")] == [
        1,
        2,
        1,
        1,
        3,
    ]


@BOTH
@only_store("redis")
def test_they_rise_after_flushall_and_a_clock_set_back(store, server, kind, monkeypatch):
    source = KINDS[kind](store)
    numbers = [source.next()]
    server("redis").client.flushall()
    monkeypatch.setattr(time, "time", lambda: 0)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    assert is_rising(numbers + [source.next() for _ in range(50)])


def test_a_workers_windows_never_overlap(store):
    def lease(worker, not_before=0):
        return run(backend_of(open_store(store)).lease_worker(worker, not_before, 60_000))

    first = lease(7)
    assert (lease(7), lease(7, first.end - 1), bool(lease(8))) == (None, None, True)
    assert lease(7, first.end)[1:] == (first.end, first.end + 60_000)


@only_store("redis")
def test_nor_after_redis_has_forgotten_them(store, server):
    backend = backend_of(open_store(store))
    until(
        lambda: (window := run(backend.lease_worker(1, 0, 200))) and window.start == window.now + 1
    )
    before = run(backend.lease_worker(7, 0, 200))
    server("redis").client.flushall()
    assert run(backend.lease_worker(7, 0, 200)).start >= before.end


@only_store("sqlite")
def test_ids_rise_when_the_stores_clock_is_set_back(store, monkeypatch):
    source, backend = Snowflake(store, lease=0.02), backend_of(open_store(store))
    numbers, lease_worker = [source.next()], backend.lease_worker

    def an_hour_behind(worker, not_before, span):
        window = yield from lease_worker(worker, not_before, span)
        return window and window._replace(now=window.now - 3_600_000, start=not_before)

    monkeypatch.setattr(backend, "lease_worker", an_hour_behind)
    assert is_rising(numbers + [source.next() for _ in range(200_000)])


@only_store("redis", "postgresql")
def test_without_its_store_it_stops_at_its_windows_end(store, relayed):
    relay, url = relayed(store)
    source = Snowflake(url, lease=0.2)
    numbers = [source.next()]
    relay.go_down()

    def go_on():
        for _ in range(10**7):
            numbers.append(source.next())

    with pytest.raises(StoreUnavailable):
        go_on()
    assert (numbers[-1] >> 22) - (numbers[0] >> 22) < 200
    relay.mode = "open"
    assert is_rising([*numbers, source.next()])


def stop_between_ids(store, report):
    snowflakes.WORKERS = 1
    source = Snowflake(store, lease=0.2)
    report.send(source.next())
    os.kill(os.getpid(), signal.SIGSTOP)
    last = 0
    with contextlib.suppress(StoreUnavailable):
        for _ in range(10**6):
            last = source.next()
    report.send((last >> 22) + snowflakes.EPOCH)


@only_store("redis", "postgresql")
def test_a_stopped_process_whose_worker_has_passed_on_makes_no_id(store):
    backend, (ours, theirs) = backend_of(open_store(store)), processes.CONTEXT.Pipe()
    with processes.child(stop_between_ids, store, theirs) as stopped:
        ours.recv()
        window = until(lambda: run(backend.lease_worker(0, 0, 60_000)))
        os.kill(stopped.pid, signal.SIGCONT)
        assert ours.recv() < window.start


@only_store("postgresql")
async def test_a_blocking_call_on_the_loop_does_not_wait_for_a_task(store):
    task = asyncio.create_task(aio.Snowflake(store).next())
    await asyncio.sleep(0)
    assert Snowflake(store).next() < await task


@pytest.mark.parametrize("kind", ["redis", "cluster", *stores.ASYNC_DRIVERS])
async def test_the_async_twins(new_store, kind):
    store = new_store(kind)
    for source in (aio.Sequence(store, "n"), aio.Snowflake(store, lease=0.05)):
        numbers = await asyncio.gather(*(source.next() for _ in range(100)))
        assert len(set(numbers)) == 100
        assert await source.next() > max(numbers)
