"""Leased ASGI middleware on SQL stores, in process: requests a second, median of 5 rounds."""

import asyncio
import contextlib
import logging
import sqlite3
import tempfile
import uuid

import fastapi_idempotency_key
import idemkit
from idemkit.backends.postgres import PostgresBackend, init_pg

from benchmarks.atomic_postgres import delayed
from benchmarks.figures import Figure
from benchmarks.harness import Samples, Shop, rate
from onceward.http.asgi import IdempotencyMiddleware
from tests.support.servers import MariaDb, Postgres

TITLE = "ASGI middleware on SQL, requests a second"
ROUNDS = 5
REQUESTS = {64: 1600, 1: 150}
KINDS = ("first calls", "replays")


@contextlib.asynccontextmanager
async def with_idemkit(shop, url):
    await init_pg(url)
    async with contextlib.aclosing(PostgresBackend.from_url(url)) as backend:
        yield idemkit.IdempotencyMiddleware(shop, backend=backend)


@contextlib.asynccontextmanager
async def with_fastapi_idempotency_key(shop, url):
    backend = fastapi_idempotency_key.SQLiteBackend(url.removeprefix("sqlite:///") + "2")
    try:
        yield fastapi_idempotency_key.IdempotencyMiddleware(shop, backend=backend)
    finally:
        await backend.close()


async def measure(title, url, peer="", with_peer=None):
    shop, samples = Shop(), Samples()
    async with contextlib.AsyncExitStack() as stack:
        apps = {"onceward": IdempotencyMiddleware(shop, url)}
        if peer:
            apps[peer] = await stack.enter_async_context(with_peer(shop, url))
        for callers, count in REQUESTS.items():
            for warming in (True, *[False] * ROUNDS):
                for name, app in apps.items():
                    keys = [str(uuid.uuid4()).encode() for _ in range(64 if warming else count)]
                    shop.runs = 0
                    for kind in KINDS:
                        value = await rate(app, keys, callers)
                        assert shop.runs == len(keys), f"{name} ran {shop.runs} of {len(keys)}"
                        if not warming:
                            samples.add(name, callers, kind, value=value)
    return [
        Figure(
            f"{title}, {kind}, {callers} in flight",
            samples.median("onceward", callers, kind),
            peer,
            samples.median(peer, callers, kind) if peer else 0,
        )
        for callers in REQUESTS
        for kind in KINDS
    ]


def figures():
    logging.getLogger("idemkit").setLevel(logging.ERROR)
    with Postgres(durable=True) as server, server.empty() as url:
        yield from asyncio.run(measure("PostgreSQL", url, "idemkit", with_idemkit))
        with delayed(url, 0.001) as far:
            yield from asyncio.run(measure("PostgreSQL 1 ms away", far, "idemkit", with_idemkit))
    with MariaDb(durable=True) as server, server.empty() as url:
        yield from asyncio.run(measure("MariaDB", url))
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(sqlite3.connect(f"{folder}/keys.db")) as db:
            db.execute("PRAGMA journal_mode=WAL")  # as the peer does for its own file
        peer = "fastapi-idempotency-key", with_fastapi_idempotency_key
        yield from asyncio.run(measure("SQLite", f"sqlite:///{folder}/keys.db", *peer))
