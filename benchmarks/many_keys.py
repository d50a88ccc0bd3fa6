"""Leased ASGI requests a second with 100,000 and 1,000,000 keys stored, median of 5 rounds."""

import asyncio
import contextlib
import os
import random
import tempfile

import sqlalchemy as sa

from benchmarks.figures import Figure
from benchmarks.harness import Samples, Shop, rate
from onceward.http.asgi import IdempotencyMiddleware
from onceward.storage.registry import open_store
from tests.support.servers import MariaDb, Postgres, Redis

TITLE = "With a million keys stored, requests a second"
SIZES = (100_000, 1_000_000)
ROUNDS = 5
# Real requests, whose records then lie scattered among copies under random ids.
REAL = 20_000

_COLUMNS = "name, {key}, state, token, fingerprint, credentials, started_at, updated_at, expires_at"
_NUMBERS = {
    "postgresql": ("decode(md5(CAST(n AS text)), 'hex')", "generate_series(1, {count}) AS n"),
    "mysql": ("UNHEX(MD5(seq))", "seq_1_to_{count}"),
    "sqlite": (
        "randomblob(16)",
        "(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {count}) "
        "SELECT n FROM s)",
    ),
}


def fill(url, count):
    store = open_store(url)
    if store.kind == "redis":
        client = store._url.client()
        record = client.get(client.randomkey())
        for _ in range(count // 10_000):
            with client.pipeline(transaction=False) as pipeline:
                for _ in range(10_000):
                    pipeline.set(f"onceward:key:{os.urandom(16).hex()}", record, ex=86_400)
                pipeline.execute()
        return
    id_, numbers = _NUMBERS[store.family]
    columns = _COLUMNS.format(key=store.engine.dialect.identifier_preparer.quote("key"))
    with store.engine.begin() as db:
        db.execute(
            sa.text(
                f"INSERT INTO onceward_keys (id, {columns}, result) SELECT {id_}, one.* FROM "
                f"(SELECT {columns}, result FROM onceward_keys LIMIT 1) AS one, "
                + numbers.format(count=count)
                + " ORDER BY 1"
            )
        )
    if store.family == "postgresql":  # or autovacuum would do it in the middle of a round
        with store.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
            db.execute(sa.text("VACUUM ANALYZE onceward_keys"))
            db.execute(sa.text("CHECKPOINT"))


def new_keys(count):
    return [os.urandom(16).hex().encode() for _ in range(count)]


async def measure(urls, requests, callers):
    shop, samples, old = Shop(), Samples(), new_keys(min(REAL, requests * ROUNDS))
    random.shuffle(old)
    apps = [IdempotencyMiddleware(shop, url) for url in urls]
    for url, app, size in zip(urls, apps, SIZES, strict=True):
        await rate(app, old, callers)
        fill(url, size - len(old))
    for round_ in range(ROUNDS):
        for app, size in zip(apps, SIZES, strict=True):
            shop.runs = 0
            samples.add(size, "first calls", value=await rate(app, new_keys(requests), callers))
            samples.add(size, "replays", value=await rate(app, old[round_::ROUNDS], callers))
            assert shop.runs == requests
    return samples


@contextlib.contextmanager
def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        yield f"sqlite:///{folder}/keys.db"


@contextlib.contextmanager
def on(server):
    with server, server.empty() as url:
        yield url


STORES = {
    "Redis": (lambda: on(Redis()), 20_000, 64),
    "PostgreSQL": (lambda: on(Postgres(durable=True)), 2000, 8),
    "MariaDB": (lambda: on(MariaDb(durable=True)), 2000, 8),
    "SQLite": (sqlite, 400, 8),
}


def figures():
    for name, (start, requests, callers) in STORES.items():
        with start() as small, start() as large:
            samples = asyncio.run(measure([small, large], requests, callers))
        for kind in ("first calls", "replays"):
            few, many = (samples.median(size, kind) for size in SIZES)
            label = f"{name}, {kind}, {callers} in flight"
            yield Figure(label, many, "100,000 keys", few)
