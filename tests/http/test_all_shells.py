"""The table of answers, for every shell under its real server."""

import asyncio
import contextlib
import functools
import json
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import requests
import sqlalchemy as sa

from onceward.http.client import AsyncRetryTransport, RetryAdapter, RetryTransport
from tests.shops.effects import doom, open_gate, runs
from tests.shops.servers import serving
from tests.support import stores
from tests.support.relay import Relay
from tests.support.servers import program
from tests.support.waiting import PATIENCE, until
from tests.support.web import keyed, plain_client, problem_of, replayed

USUAL = """
    asgi leased redis
    asgi atomic sqlite
    asgi atomic postgresql
    asgi atomic postgresql+asyncpg
    wsgi-threads leased redis
    wsgi-threads-preload atomic postgresql
    django-wsgi leased redis
    django-wsgi atomic mysql
    django-asgi leased redis
    django-asgi atomic postgresql
    proxy leased redis
"""
THOROUGH = """
    wsgi-sync atomic mysql
    wsgi-sync-preload leased redis
    django-wsgi atomic sqlite
    asgi leased sqlite
    asgi atomic mysql
    asgi leased cluster
    asgi leased postgresql
    asgi atomic sqlite+aiosqlite
    wsgi-threads-preload leased cluster
    wsgi-sync leased postgresql
    wsgi-sync-preload leased sqlite
    wsgi-threads atomic sqlite
    wsgi-sync-preload atomic postgresql
    django-wsgi atomic postgresql
    django-asgi leased postgresql
    django-asgi atomic sqlite
    django-asgi atomic mysql
    proxy leased sqlite
"""
SETUPS = [
    pytest.param(line.strip(), marks=marks)
    for lines, marks in ((USUAL, ()), (THOROUGH, pytest.mark.thorough))
    for line in lines.strip().splitlines()
]


@pytest.fixture(scope="module", params=SETUPS)
def setup(request, server, tmp_path_factory):
    shell, mode, kind = request.param.split()
    folder = tmp_path_factory.mktemp("shop")
    with stores.empty(kind, server, folder) as url:
        engine = None
        if mode == "atomic":
            engine = sa.create_engine(stores.with_driver(url), poolclass=sa.NullPool)
            stores.LEDGER.create(engine)
        settings = {"store": url, "folder": str(folder), "atomic": mode == "atomic"}
        limits = {"wait": 0.5, "max_body": 3 << 20, "max_response": 2 << 20}
        limits["exclude"] = ["/login", "/other/excluded-*"]
        another = functools.partial(serving, shell, **settings)
        with another(**limits) as address:
            yield SimpleNamespace(
                shell=shell, address=address, engine=engine, another=another, **settings
            )


@pytest.fixture
def shop(setup):
    order = uuid.uuid4().hex
    with plain_client(base_url=setup.address, timeout=PATIENCE) as client:

        def post(path="/orders/{}", method="POST", key=order, headers=(), **options):
            headers = [*keyed(key).items(), *dict(headers).items()] if key is not None else headers
            client.cookies.clear()
            headers = httpx.Headers(headers)
            headers["Connection"] = "close"  # uvicorn drops a connection after an exception
            return client.request(method, path.format(order), headers=headers, **options)

        yield SimpleNamespace(
            post=post,
            order=order,
            runs=lambda: runs(setup.folder, order),
            rows=lambda: stores.entries(setup.engine).count(order),
            **vars(setup),
        )


def test_a_repeat_gets_the_same_response(shop):
    first, second = shop.post(json={"a": 1}), shop.post(json={"a": 1})
    assert (second.status_code, second.content) == (first.status_code, first.content)
    assert (first.status_code, replayed(first), replayed(second)) == (201, False, True)
    varying = ("date", "idempotent-replayed")
    same = [[h for h in r.headers.multi_items() if h[0] not in varying] for r in (first, second)]
    assert same[0] == same[1]
    assert second.cookies["session"] == "secret-cookie"
    assert replayed(shop.post(json={"a": 1}, headers={"Cookie": "session=secret-cookie"}))
    assert shop.runs() == 1


def test_the_same_key_for_another_request(shop):
    shop.post(json={"a": 1})
    for other in (
        {"json": {"a": 2}},
        {"json": {"a": 1}, "method": "PATCH"},
        {"json": {"a": 1}, "path": "/other/{}"},
        {"json": {"a": 1}, "params": {"coupon": "x"}},
    ):
        assert problem_of(shop.post(**other)) == (422, "key-reused")
    assert shop.runs() == 1


def test_equal_content_is_the_same_request(shop):
    as_json = {"Content-Type": "application/json"}
    shop.post(content=b'{"a": 1, "b": [1.50]}', headers=as_json)
    assert replayed(shop.post(content=b'{"b":[1.5],"a":1.0}', headers=as_json))
    upload = {"files": {"scan": b"x" * (2 << 20)}, "data": {"note": "n"}, "key": shop.order + "2"}
    assert shop.post(**upload).json()["size"] > 2 << 20
    assert replayed(shop.post(**upload))  # httpx makes a new boundary each time


@pytest.mark.parametrize("header", ["Authorization", "Cookie", "X-API-Key", "X-Tenant-ID", "Host"])
def test_other_credentials_get_no_replay_and_no_second_run(shop, header):
    receipt = shop.post(headers={header: "alice"}).json()["receipt"]
    for headers in ({header: "mallory"}, {}):
        response = shop.post(headers=headers)
        assert problem_of(response) == (422, "other-credentials")
        assert receipt not in response.text
    assert replayed(shop.post(headers={header: "alice", "User-Agent": "new", "X-Request-ID": "2"}))
    assert shop.runs() == 1


def test_still_running(shop):
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(shop.post, params={"gate": True})
        until(shop.runs)
        second = shop.post(params={"gate": True})
        open_gate(shop.folder, shop.order)
    assert (problem_of(second), second.headers["retry-after"]) == ((409, "in-progress"), "1")
    assert (first.result().status_code, shop.runs()) == (201, 1)


@pytest.mark.parametrize("path", ["/raises/{}", "/orders/{}?status=503"])
def test_a_failure(shop, path):
    assert shop.post(path).status_code >= 500
    second = shop.post(path)
    if shop.atomic:
        assert (shop.runs(), shop.rows()) == (2, 0)
    else:
        assert (problem_of(second), shop.runs()) == ((500, "outcome-unknown"), 1)


def test_without_a_key_or_a_guarded_method(shop):
    for options in ({"key": None}, {"method": "PUT"}) * 2:
        assert not replayed(shop.post(**options))
    assert shop.runs() == 4
    assert not shop.atomic or shop.rows() == 4


def test_an_excluded_path_is_served_as_if_it_had_no_key(shop):
    order = f"excluded-{shop.order}"
    for options in ({}, {}, {"key": ""}, {"content": b"x" * (4 << 20)}):
        response = shop.post(f"/other/{order}", **options)
        assert (response.status_code, replayed(response)) == (201, False)
    assert runs(shop.folder, order) == 4
    assert not shop.atomic or stores.entries(shop.engine).count(order) == 4


def test_a_page_may_read_our_headers(shop):
    for options in ({}, {}, {"key": ""}):
        response = shop.post(headers={"Origin": "https://page.test"}, **options)
        exposed = response.headers["access-control-expose-headers"]
        assert exposed == "Idempotent-Replayed, Retry-After"
        assert "access-control-allow-origin" not in response.headers
    assert shop.runs() == 1


def test_bad_keys(shop):
    for options in (
        {"key": ""},
        {"key": '""'},
        {"key": "k" * 256},
        {"headers": keyed("another")},
    ):
        assert problem_of(shop.post(**options)) == (400, "key-invalid")
    assert shop.runs() == 0
    longest = shop.order.ljust(255, "k")
    assert shop.post(key=longest).status_code == 201
    assert replayed(shop.post(key=f'"{longest}"', headers=keyed(longest)))


def test_a_body_over_the_limit(shop):
    chunks = [bytes(1 << 20)] * 3
    assert problem_of(shop.post(content=b"".join([*chunks, b"!"]))) == (413, "body-too-large")
    if shop.shell == "django-wsgi":  # which reads no chunked body
        return
    assert problem_of(shop.post(content=iter([*chunks, b"!"]))) == (413, "body-too-large")
    assert shop.post(content=iter(chunks)).json()["size"] == 3 << 20


def test_which_statuses_are_done(shop):
    """In atomic mode each of these handlers has committed a write."""
    stored, free = (200, 400, 402, 403, 404, 409, 422), (425, "429 with Retry-After")
    outcomes = dict.fromkeys(stored, "stored") | dict.fromkeys(free, "free")
    if shop.atomic:
        outcomes |= {401: "stored", 405: "stored", 408: "free", 429: "free"}
    else:
        outcomes |= {401: "free", 405: "free", 408: "unknown", 429: "stored"}
    for case, wanted in outcomes.items():
        status, order = int(str(case)[:3]), f"{shop.order}-{case}".replace(" ", "-")
        params = {"status": status, "commit": 1} | ({} if status == case else {"retry_after": 1})
        first, second = (shop.post(f"/orders/{order}", key=order, params=params) for _ in range(2))
        seen = (first.status_code, second.status_code, replayed(second), runs(shop.folder, order))
        assert (
            seen
            == {
                "stored": (status, status, True, 1),
                "free": (status, status, False, 2),
                "unknown": (status, 500, False, 1),
            }[wanted]
        )
        assert not shop.atomic or stores.entries(shop.engine).count(order) == (wanted == "stored")


def test_our_client_causes_one_effect_of_a_handler_that_answers_429(shop):
    with httpx.Client(transport=RetryTransport(delay=0.01), timeout=PATIENCE) as client:
        response = client.post(f"{shop.address}/orders/{shop.order}?status=429&commit=1")
    assert response.status_code == 429
    assert shop.rows() == 0 if shop.atomic else shop.runs() == 1


def test_redirects(shop):
    here = f"/redirect/{shop.order}"
    for status, to, done in ((307, f"{here}/", False), (308, "/next", True), (303, here, True)):
        options = {"key": f"{shop.order}{status}", "params": {"status": status, "to": to}}
        shop.post(here, **options)
        assert replayed(shop.post(here, **options)) == done
    assert not shop.atomic or shop.rows() == 2
    first = shop.post("/orders/{}/", follow_redirects=True)
    assert (first.status_code, shop.post("/orders/{}/").content) == (201, first.content)


def test_streamed_and_oversized_responses(shop):
    first, second = (shop.post("/stream/{}?chunks=20") for _ in range(2))
    assert (len(first.content), replayed(second)) == (20 << 16, True)
    assert first.content == second.content
    first, second = (shop.post("/stream/{}?chunks=40", key=shop.order + "2") for _ in range(2))
    assert (len(first.content), problem_of(second)) == (40 << 16, (410, "result-not-stored"))
    assert shop.runs() == 2


def test_a_stream_that_fails_halfway(shop):
    with contextlib.suppress(httpx.RemoteProtocolError):
        assert shop.post("/stream/{}?chunks=2&fail=1").status_code == 500
    if shop.atomic:
        assert shop.rows() == 0
    else:
        assert problem_of(shop.post("/stream/{}?chunks=2&fail=1")) == (500, "outcome-unknown")


def send_raw(shop, target, length, body):
    head = f"POST {target} HTTP/1.1\r\nHost: 127.0.0.1\r\nIdempotency-Key: {shop.order}\r\n"
    connection = socket.create_connection(("127.0.0.1", httpx.URL(shop.address).port))
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n{body}".encode())
    return connection


def test_a_client_that_hangs_up_loses_nothing(shop):
    target = f"/stream/{shop.order}?chunks=10&gate=1"
    with send_raw(shop, target, 0, ""):
        until(shop.runs)
    assert shop.post(target).status_code == 409
    open_gate(shop.folder, shop.order)
    retry = until(lambda: (r := shop.post(target)).status_code != 409 and r)
    assert (replayed(retry), len(retry.content), shop.runs()) == (True, 10 << 16, 1)


def test_a_leased_stream_flows_and_outlives_its_client(shop):
    target = f"/stream/{shop.order}?chunks=30&halt=1"
    with send_raw(shop, target, 0, "") as connection:
        until(shop.runs)
        if not shop.atomic:
            connection.settimeout(PATIENCE)
            assert len(connection.makefile("rb").read(60_000)) == 60_000
    assert shop.post(target).status_code == 409
    open_gate(shop.folder, shop.order)
    retry = until(lambda: (r := shop.post(target)).status_code != 409 and r)
    assert (replayed(retry), len(retry.content), shop.runs()) == (True, 30 << 16, 1)


def test_an_upload_cut_short_claims_nothing(shop):
    with send_raw(shop, f"/orders/{shop.order}", 100, "half") as connection:
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    assert not replayed(response := shop.post(content="whole"))
    assert (response.status_code, shop.runs()) == (201, 1)


async def flood(addresses, orders):
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(timeout=60, limits=limits, trust_env=False) as client:
        return await asyncio.gather(
            *(
                client.post(f"{addresses[n % len(addresses)]}/threaded/{o}", headers=keyed(o))
                for n, o in enumerate(orders)
            )
        )


@pytest.mark.thorough(
    "wsgi-sync",
    "django-asgi leased",
    "django-wsgi leased",
    "mysql",
    "sqlite",
    "asyncpg",
    "preload",
    "django",
    "proxy",
)
async def test_fifty_duplicates_on_two_workers_and_eighty_keys_on_one(shop):
    with shop.another() as one, shop.another() as two:
        await flood([one, two], [f"{shop.order}-warm"] * 2)
        responses = await flood([one, two], [shop.order] * 50)
        assert {(r.status_code, r.content) for r in responses} == {(201, responses[0].content)}
        assert (shop.runs(), sum(map(replayed, responses))) == (1, 49)

        orders = [f"{shop.order}-{n}" for n in range(80)]
        assert {r.status_code for r in await flood([one], orders)} == {201}
        assert {runs(shop.folder, order) for order in orders} == {1}
    assert not shop.atomic or shop.rows() == 1


def test_a_worker_killed_after_its_write(shop):
    doom(shop.folder, shop.order)
    with shop.another(lease=0.3) as doomed, contextlib.suppress(httpx.TransportError):
        last = httpx.post(f"{doomed}/orders/{shop.order}", headers=keyed(shop.order), timeout=60)
        assert problem_of(last) == (502, "upstream-broke-off")
    assert shop.runs() == 1
    retry = shop.post()
    if shop.atomic:
        assert (retry.status_code, shop.rows()) == (201, 1)
    else:
        assert (problem_of(retry), shop.runs()) == ((500, "outcome-unknown"), 1)


def with_httpx(url):
    with httpx.Client(transport=RetryTransport(delay=0.01), timeout=PATIENCE) as client:
        return client.post(url, json={"cents": 4200}).json()


def with_async_httpx(url):
    async def post():
        transport = AsyncRetryTransport(delay=0.01)
        async with httpx.AsyncClient(transport=transport, timeout=PATIENCE) as client:
            return (await client.post(url, json={"cents": 4200})).json()

    return asyncio.run(post())


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", RetryAdapter(delay=0.01))
        return session.post(url, json={"cents": 4200}, timeout=PATIENCE).json()


def with_curl(url):
    key = f"Idempotency-Key: {uuid.uuid4()}"
    options = ["--silent", "--fail", "--noproxy", "*", "--retry", "3", "--retry-all-errors"]
    body = ["--header", "Content-Type: application/json", "--data", '{"cents":4200}']
    command = [program("curl"), *options, "--header", key, *body, url]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.thorough("asyncpg", "wsgi-sync", "django", "sqlite")
def test_clients_through_a_relay_that_loses_every_other_reply(shop):
    clients = [with_httpx, with_async_httpx, with_requests] * 3 + [with_curl]
    orders = [f"{shop.order}-{n}" for n in range(len(clients))]
    with Relay(httpx.URL(shop.address).port) as relay:
        relay.lose_every_other_reply()
        receipts = {
            post(f"http://127.0.0.1:{relay.port}/orders/{order}")["receipt"]
            for post, order in zip(clients, orders, strict=True)
        }
    assert len(receipts) == relay.lost == len(orders)
    assert {runs(shop.folder, order) for order in orders} == {1}
    assert not shop.atomic or {stores.entries(shop.engine).count(o) for o in orders} == {1}
