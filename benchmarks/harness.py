"""Driving an ASGI application in process, and taking samples."""

import asyncio
import json
import statistics
import time
from collections import defaultdict

ORDER = json.dumps({"order_id": "O-1001", "sku": "A-17", "quantity": 2, "cents": 4200}).encode()
RECEIPT = b'{"charge":"ch_0001","status":"paid","cents":4200}'
HEADERS = [
    (b"host", b"shop.test"),
    (b"user-agent", b"benchmark"),
    (b"accept", b"*/*"),
    (b"authorization", b"Bearer 0123456789abcdef"),
    (b"content-type", b"application/json"),
    (b"content-length", b"%d" % len(ORDER)),
]


class Shop:
    """The least that an application can do, so that what is measured is the middleware."""

    runs = 0

    async def __call__(self, scope, receive, send):
        await receive()
        self.runs += 1
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(RECEIPT)),
        ]
        await send({"type": "http.response.start", "status": 201, "headers": headers})
        await send({"type": "http.response.body", "body": RECEIPT})


async def post(app, key, status):
    messages = []

    async def receive():
        return {"type": "http.request", "body": ORDER, "more_body": False}

    async def send(message):
        messages.append(message)

    scope = {
        "type": "http",
        "http_version": "1.1",
        "scheme": "http",
        "method": "POST",
        "path": "/orders",
        "query_string": b"",
        "headers": [*HEADERS, (b"idempotency-key", key)],
    }
    await app(scope, receive, send)
    assert messages[0]["status"] == status, messages


async def rate(app, keys, callers, status=201):
    """Requests a second, with that many in flight."""
    waiting = iter(keys)

    async def caller():
        for key in waiting:
            await post(app, key, status)

    began = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return len(keys) / (time.perf_counter() - began)


class Samples:
    """Contenders take turns in rounds, so that the machine's drift hits them alike."""

    def __init__(self):
        self._values = defaultdict(list)

    def add(self, *label, value):
        self._values[label].append(value)

    def median(self, *label):
        return statistics.median(self._values[label])


class Clock:
    """From the first handler to the last commit, so that no start-up is counted."""

    def __init__(self, messages):
        self.messages, self.count, self.began = messages, 0, None

    @property
    def is_done(self):
        return self.count >= self.messages

    def handled(self):
        self.began = self.began or time.perf_counter()
        self.count += 1
        return self.count == self.messages

    def rate(self):
        return self.messages / (time.perf_counter() - self.began)
