"""Keyed calls from threads and tasks while a Redis primary dies."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import onceward
from tests.support.replicated import cut_off_replicas
from tests.support.waiting import until

_MOST_CALLS = 500_000


@dataclass
class Losses:
    acknowledged: int
    doubled: int
    unknown: int
    outage: float
    rate: float


def fail_over(servers, url, cut_for=0.0, before=200):
    """Each key is called once before or during the failover, and again after it."""
    runs, acknowledged, failed_at = Counter(), [], []
    numbers, over = itertools.count(), threading.Event()

    @onceward.idempotent(url, key="order", name="charge", lease=2, wait=5)
    def charge(order):
        runs[order] += 1

    @onceward.idempotent(url, key="order", name="charge", lease=2)
    async def charge_async(order):
        runs[order] += 1

    @contextlib.contextmanager
    def recorded(order):
        try:
            yield
        except onceward.StoreUnavailable:
            failed_at.append(time.monotonic())
        else:
            acknowledged.append(order)

    def orders():
        return itertools.takewhile(lambda n: n < _MOST_CALLS and not over.is_set(), numbers)

    def in_thread():
        for order in orders():
            with recorded(order):
                charge(order)

    async def in_task():
        for order in orders():
            with recorded(order):
                await charge_async(order)
            await asyncio.sleep(0)

    async def in_tasks():
        await asyncio.gather(*(in_task() for _ in range(4)))

    with ThreadPoolExecutor(3) as pool:
        loads = [
            pool.submit(in_thread),
            pool.submit(in_thread),
            pool.submit(asyncio.run, in_tasks()),
        ]
        try:
            began = time.monotonic()
            until(lambda: len(acknowledged) >= before or any(load.done() for load in loads))
            rate = len(acknowledged) / (time.monotonic() - began)
            if cut_for:
                cut_off_replicas(servers.primary)
                time.sleep(cut_for)
            servers.primary.stop()
            killed_at = time.monotonic()
            until(servers.has_failed_over)
            # With `?replicas=1`, the new primary takes no call until it has a replica of its own.
            servers.primary.start()
            until(lambda: time.monotonic() > max(failed_at, default=0) + 1.5, patience=60)
            so_far = len(acknowledged)
            until(lambda: len(acknowledged) > so_far + 50)
        finally:
            over.set()
        for load in loads:
            load.result()

    async def repeat(order):
        with contextlib.suppress(onceward.OutcomeUnknown):
            return await charge_async(order)
        return "unknown"

    async def repeat_all():
        chunks = (acknowledged[start : start + 200] for start in range(0, len(acknowledged), 200))
        return [each for chunk in chunks for each in await asyncio.gather(*map(repeat, chunk))]

    unknown = asyncio.run(repeat_all()).count("unknown")
    doubled = sum(count > 1 for count in runs.values())
    outage = max(failed_at, default=killed_at) - killed_at
    return Losses(len(acknowledged), doubled, unknown, outage, rate)
