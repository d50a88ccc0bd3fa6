"""ASGI middleware on Redis, in process: requests a second, median of 9 rounds."""

import asyncio
import logging
import uuid

import fastapi_idempotency_key
import idemkit
import idempotency_header_middleware
import redis.asyncio
from idempotency_header_middleware.backends import RedisBackend as HeaderBackend

from benchmarks.figures import Figure
from benchmarks.harness import Samples, Shop, rate
from onceward.http.asgi import IdempotencyMiddleware
from tests.support.servers import Redis

TITLE = "ASGI middleware on Redis, requests a second"
ROUNDS = 9
REQUESTS = {64: 6400, 1: 2000}
# Its Redis backend saves no fingerprint, so it reads the stored response and then refuses it.
ODD_STATUS = {("fastapi-idempotency-key", "replays"): 422}


def contenders(shop, url, clients):
    return {
        "onceward": IdempotencyMiddleware(shop, url),
        "idemkit": idemkit.IdempotencyMiddleware(shop, backend=idemkit.RedisBackend(clients[0])),
        "asgi-idempotency-header": idempotency_header_middleware.IdempotencyHeaderMiddleware(
            shop, backend=HeaderBackend(clients[1])
        ),
        "fastapi-idempotency-key": fastapi_idempotency_key.IdempotencyMiddleware(
            shop, backend=fastapi_idempotency_key.RedisBackend(clients[2])
        ),
    }


async def measure(server):
    shop, samples = Shop(), Samples()
    clients = [redis.asyncio.from_url(server.url) for _ in range(3)]
    apps = contenders(shop, server.url, clients)
    for callers, count in REQUESTS.items():
        for warming in (True, *[False] * ROUNDS):
            for name, app in apps.items():
                server.client.flushall()
                keys = [str(uuid.uuid4()).encode() for _ in range(256 if warming else count)]
                shop.runs = 0
                for kind in ("first calls", "replays"):
                    value = await rate(app, keys, callers, ODD_STATUS.get((name, kind), 201))
                    assert shop.runs == len(keys), f"{name} ran {shop.runs} of {len(keys)}"
                    if not warming:
                        samples.add(name, callers, kind, value=value)
    for client in clients:
        await client.aclose()
    return samples, list(apps)


def figures():
    logging.getLogger("idemkit").setLevel(logging.ERROR)
    with Redis() as server:
        samples, (ours, *peers) = asyncio.run(measure(server))
    for callers in REQUESTS:
        for kind in ("first calls", "replays"):
            alike = [name for name in peers if (name, kind) not in ODD_STATUS]
            theirs, fastest = max((samples.median(name, callers, kind), name) for name in alike)
            what = f"ASGI, {kind}, {callers} in flight"
            yield Figure(what, samples.median(ours, callers, kind), fastest, theirs)
