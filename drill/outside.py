"""Those whom the shop deals with, and who keep books of their own: its client, and the provider."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import uvicorn

from onceward.http.client import RetryTransport
from onceward.retry import retrying

ACCOUNTS, OPENING_BALANCE = 1000, 10**9
_BUYERS, _MOST_AHEAD = 8, 50
# Neighbouring orders share an account, so that a consumer has the chance to reorder them.
_ORDERS_IN_A_ROW = 4


def run_client(url, folder, seed, orders, placed, charged):
    """One in fifty buyers gives up after one try, and never learns what became of the order."""
    http = httpx.Client(
        base_url=url,
        transport=RetryTransport(attempts=3, delay=0.05, budget=None),
        timeout=15,
        trust_env=False,
    )
    impatient = httpx.Client(base_url=url, timeout=15, trust_env=False)
    numbers = itertools.count()

    @retrying(on=httpx.HTTPError, attempts=None, deadline=180, delay=0.1, max_delay=1)
    def insist(order):
        return http.post("/orders", json=order).raise_for_status()

    def try_once(order):
        headers = {"Idempotency-Key": order["order_id"]}
        return impatient.post("/orders", json=order, headers=headers).raise_for_status()

    def buy():
        for number in itertools.takewhile(lambda number: number < orders, numbers):
            _wait_for_the_consumer(number, charged)
            account = random.Random(f"{seed} row {number // _ORDERS_IN_A_ROW}").randrange(ACCOUNTS)
            order = {"order_id": f"O-{number}", "account": account}
            order["cents"] = random.Random(f"{seed} {number}").randint(1, 9999)
            insists = number % 50 != 49
            try:
                answer = (insist if insists else try_once)(order).json()
            except httpx.HTTPError as error:
                answer = {"receipt": None, "error": repr(error)}
            history.write(json.dumps(order | answer | {"insisted": insists}).encode() + b"\n")
            placed.value = max(placed.value, number)

    with open(f"{folder}/history.jsonl", "ab") as history, ThreadPoolExecutor(_BUYERS) as pool:
        for buyer in [pool.submit(buy) for _ in range(_BUYERS)]:
            buyer.result()


def _wait_for_the_consumer(number, charged):
    """Or it would do most of its work after the last fault. Some orders never reach it."""
    deadline = time.monotonic() + 60
    while charged.value < number * 0.97 - _MOST_AHEAD and time.monotonic() < deadline:
        time.sleep(0.05)


def run_provider(folder, listener, charged):
    async def charge(scope, receive, send):
        _, _, order_id, cents = scope["path"].split("/")
        charged.value += 1
        entry = {"order_id": order_id, "cents": int(cents), "charge": charged.value}
        ledger.write(json.dumps(entry).encode() + b"\n")
        body = b"%d" % entry["charge"]
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 201, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    with open(f"{folder}/charges.jsonl", "ab", buffering=0) as ledger:
        settings = {"lifespan": "off", "log_level": "error", "timeout_keep_alive": 600}
        uvicorn.Server(uvicorn.Config(charge, **settings)).run([listener])
