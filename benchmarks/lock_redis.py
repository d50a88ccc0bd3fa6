"""An uncontended lock on Redis: acquisitions and releases a second, median of 9 rounds."""

import asyncio
import time

import redis
import redis.asyncio

from benchmarks.figures import Figure
from benchmarks.harness import Samples
from onceward import aio
from onceward.coordination import Lock
from tests.support.servers import Redis

TITLE = "An uncontended lock on Redis, holds a second"
ROUNDS = 9
CALLS = 2000


def blocking(make):
    began = time.perf_counter()
    for _ in range(CALLS):
        with make():
            pass
    return CALLS / (time.perf_counter() - began)


async def awaited(make):
    began = time.perf_counter()
    for _ in range(CALLS):
        async with make():
            pass
    return CALLS / (time.perf_counter() - began)


def figures():
    samples = Samples()
    with Redis() as server, asyncio.Runner() as runner:
        url = server.url
        client, async_client = redis.from_url(url), redis.asyncio.from_url(url)
        contenders = {
            ("blocking", "ours"): lambda: blocking(lambda: Lock(url, "a")),
            ("blocking", "peer"): lambda: blocking(lambda: client.lock("b", 30)),
            ("async", "ours"): lambda: runner.run(awaited(lambda: aio.Lock(url, "a"))),
            ("async", "peer"): lambda: runner.run(awaited(lambda: async_client.lock("b", 30))),
        }
        for warming in (True, *[False] * ROUNDS):
            for label, measure in contenders.items():
                if (value := measure()) and not warming:
                    samples.add(*label, value=value)
        runner.run(async_client.aclose())
    for kind in ("blocking", "async"):
        ours, theirs = (samples.median(kind, who) for who in ("ours", "peer"))
        yield Figure(f"`Lock`, {kind}", ours, "redis-py", theirs)
