"""What `onceward keys` takes with 10,000 and 1,000,000 keys stored, and what its indexes cost."""

import asyncio
import time
from datetime import timedelta

from benchmarks.figures import Figure
from benchmarks.harness import Samples, Shop, rate
from benchmarks.many_keys import STORES, new_keys
from onceward.http.asgi import IdempotencyMiddleware
from onceward.storage.registry import open_store
from tests.support import stores
from tests.support.many_keys import drop_indexes, fill

TITLE = "Searching a million keys"
FEW, MANY = 10_000, 1_000_000
ROUNDS = 5
SEARCHES = {
    "list": {},
    "list --state unknown": {"state": "unknown"},
    "list --name": {"name": "rare"},
    "list --since": {"since": timedelta(seconds=1)},
    "show KEY": {"key": "k7"},
}


def searching(name, small, large):
    samples = Samples()
    for _ in range(1 if name == "Redis" else ROUNDS):
        for words, filters in SEARCHES.items():
            for url in (small, large):
                began = time.perf_counter()
                stores.records(url, limit=100, **filters)
                samples.add(words, url, value=(time.perf_counter() - began) * 1000)
    for words in SEARCHES:
        few, many = (samples.median(words, url) for url in (small, large))
        if name == "Redis":  # which has no index
            yield Figure(f"{name}, `{words}`, ms", many)
        else:
            yield Figure(f"{name}, `{words}`, ms", many, "10,000 keys", few, is_cost=True)


async def claiming(urls, requests, callers):
    samples, apps = Samples(), [IdempotencyMiddleware(Shop(), url) for url in urls]
    for _ in range(ROUNDS):
        for url, app in zip(urls, apps, strict=True):
            samples.add(url, value=await rate(app, new_keys(requests), callers))
    return [samples.median(url) for url in urls]


def figures():
    for name, (start, requests, callers) in STORES.items():
        with start() as small, start() as large:
            fill(small, FEW)
            fill(large, MANY)
            yield from searching(name, small, large)
            if name == "Redis":
                continue
            with start() as bare:
                fill(bare, MANY)
                drop_indexes(open_store(bare).engine)
                ours, theirs = asyncio.run(claiming([large, bare], requests, callers))
            yield Figure(f"{name}, first calls a second", ours, "without the indexes", theirs)
