"""Who gets a replay, what it holds, and what a reader of the store can see."""

import asyncio
import json
import ssl
import uuid
from types import SimpleNamespace

import httpx
import pytest
import sqlalchemy as sa
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from fastapi import FastAPI, Request
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from pydantic import BaseModel
from starlette.middleware.sessions import SessionMiddleware

from onceward import ConfigurationError
from onceward.http import asgi, cookies, identity, wsgi
from onceward.keys.identity import abbreviated, is_guessable
from onceward.keys.registry import records_of
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from tests.shops.djangoshop import harness
from tests.shops.servers import serving
from tests.support import stores
from tests.support.servers import certificate
from tests.support.waiting import PATIENCE, auntil
from tests.support.web import client_of, keyed, problem_of, replayed

RANDOM, GUESSABLE = "0b9f6e0c-6a53-4f0e-9d3b-5f1c2a7e8d41", "order-1"
REFUSED = (422, "other-credentials")
either_key = pytest.mark.parametrize("key", [RANDOM, GUESSABLE], ids=["random", "guessable"])


@pytest.fixture
def store(new_store):
    return new_store("redis")


@pytest.fixture(params=["asgi", "wsgi", "django"])
def serve(request, stack, store):
    """Gives a function that posts. The handler answers with a new number and sets `cookies`."""

    def make(*set_cookies, statuses=(), **options):
        statuses = list(statuses)

        def handle():
            return statuses.pop(0) if statuses else 201, uuid.uuid4().hex.encode()

        async def asgi_app(scope, receive, send):
            status, body = handle()
            headers = [(b"set-cookie", cookie.encode()) for cookie in set_cookies]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})

        def wsgi_app(environ, start_response):
            status, body = handle()
            start_response(f"{status} -", [("Set-Cookie", cookie) for cookie in set_cookies])
            return [body]

        def view(_):
            status, body = handle()
            response = HttpResponse(body, status=status)
            for cookie in set_cookies:
                response.cookies.load(cookie)
            return response

        if request.param == "asgi":
            app = asgi.IdempotencyMiddleware(asgi_app, store, **options)
            return lambda key, **headers: asyncio.run(
                client_of(app).post("/", headers=keyed(key, **headers))
            )
        if request.param == "wsgi":
            send = harness.sender(wsgi.IdempotencyMiddleware(wsgi_app, store, **options))
        else:
            settings = {name.upper(): value for name, value in options.items()}
            stack.enter_context(harness.site(view, STORE=store, **settings))
            send = harness.sender(WSGIHandler())
        return lambda key, **headers: send(headers=keyed(key, **headers))

    return make


def new_key():
    return str(uuid.uuid4())


def culprit_of(response):
    assert problem_of(response) == REFUSED
    return response.json()["detail"].partition("(")[2].partition(" differs)")[0]


def suspects_of(response):
    """For an unguessable key, the answer lists each header that may differ."""
    return culprit_of(response).split(" or ")


@pytest.mark.parametrize("caller", [None, lambda _: "user 1"], ids=["no caller", "caller"])
def test_another_host_or_certificate_gets_no_replay(serve, caller):
    post = serve(caller=caller)
    for name, pattern in {
        "host": "{}.shop.test",
        "x-forwarded-host": "{}.shop.test, gateway",
        "forwarded": 'for=10.0.0.1;host="{}.shop.test:443"',
        "x-ssl-client-s-dn": "CN={}",
        "client-cert": ":{}:",
        "x-amzn-mtls-clientcert-subject": "CN={}",
        "x-forwarded-client-cert": 'Hash={}00;Subject="CN=same"',
    }.items():
        key, alice, bob = new_key(), *({name: pattern.format(who)} for who in ("aa", "bb"))
        post(key, **alice)
        assert name in suspects_of(post(key, **bob))
        assert replayed(post(key, **alice))


def test_ports_addresses_and_pods_may_differ(serve):
    post, mesh = serve(), 'By=spiffe://c/a;Hash={};Subject="";URI=spiffe://c/ns/n/sa/gateway'
    for name, first, second in [
        ("Host", "Shop.Test:8001", "shop.test.:8002"),
        ("Host", "10.0.0.1:80", "[::1]:81"),
        ("Host", "localhost", "127.0.0.1"),
        ("X-Forwarded-Host", "shop.test, 10.0.0.1", "shop.test:443,fe80::1"),
        ("Forwarded", "for=10.0.0.1;host=shop.test", 'for=10.0.0.2; Host="shop.test:443"'),
        ("X-Forwarded-Client-Cert", mesh.format("aa"), mesh.format("bb")),
    ]:
        key = f"{GUESSABLE} {first}".replace(",", "")
        post(key, **{name: first})
        assert replayed(post(key, **{name: second})), first


TELLING = "X-Shopify-Shop-Domain X-Device-Id X-Site-Id X-Candidate-Id X-Blog-Id X-Scheme-Id"
TELLING += " X-Forwarded-Prefix X-Geo-Id"
VARYING = """
    Accept-Language Priority Referer Sec-Fetch-Site User-Agent Via Traceparent Tracestate Baggage
    X-B3-SpanId Sentry-Trace X-Datadog-Parent-Id X-Amzn-Trace-Id X-Request-Id X-Correlation-ID
    X-Ms-Client-Request-Id Postman-Token X-Forwarded-For X-Forwarded-Proto X-Real-IP CF-Ray
    X-Envoy-Expected-Rq-Timeout-Ms X-Amz-Cf-Id X-SSL-Session-Id X-Request-Start X-Retry-Count
    X-Stainless-Retry-Count Amz-Sdk-Request X-Attempt Stripe-Signature X-Shopify-Hmac-Sha256 DPoP
    Paypal-Transmission-Sig Date X-Amz-Date Webhook-Timestamp X-Shopify-Triggered-At X-CSRFToken
    X-Timer
"""


def test_a_guessable_key_is_compared_on_every_custom_header(serve):
    post = serve()
    for name in TELLING.split():
        for key in (random := new_key(), name):
            post(key, **{name: "alice"})
        assert replayed(post(random, **{name: "bob"}))
        assert culprit_of(post(name, **{name: "bob"})) == culprit_of(post(name)) == name.lower()
        assert replayed(post(name, **{name: "alice"}))
    post(GUESSABLE)
    assert culprit_of(post(GUESSABLE, X_Site_Id="bob")) == "x-site-id"
    for name in VARYING.split():
        assert replayed(post(GUESSABLE, **{name: "bob"})), name


def test_a_stranger_is_told_only_of_the_secret(serve):
    (post := serve())(GUESSABLE, Cookie="session=a", Account_Id="7")
    assert {culprit_of(post(GUESSABLE, Account_Id=guess)) for guess in "78"} == {"cookie"}


def test_an_unknown_key_names_the_header_too(serve):
    (post := serve(statuses=[502]))(GUESSABLE, X_Site_Id="a")
    assert culprit_of(post(GUESSABLE, X_Site_Id="b")) == "x-site-id"
    assert problem_of(post(GUESSABLE, X_Site_Id="a")) == (500, "outcome-unknown")


def test_ignored_headers_and_cookies_may_differ(serve):
    post = serve(ignore=["Host", "X-Hop", "AB_test"])
    post(GUESSABLE, Host="eu.test", X_Hop="1", Cookie="AB_test=a; sid=1")
    assert replayed(post(GUESSABLE, Host="us.test", X_Hop="2", Cookie="AB_test=b; sid=1"))
    assert culprit_of(post(GUESSABLE, Cookie="sid=2")) == "cookie"
    (post := serve(credentials=["ai_session"]))(RANDOM, Cookie="ai_session=alice")
    assert problem_of(post(RANDOM, Cookie="ai_session=bob")) == REFUSED
    with pytest.raises(ConfigurationError, match="x-a is in both"):
        serve(ignore=["X-A"], credentials=["x-a"])


@pytest.mark.parametrize(
    ("key", "guessable"),
    [
        (RANDOM, False),
        (f"pay:{RANDOM.upper()}:1", False),
        (RANDOM.replace("-", ""), False),
        ("evt_01ARZ3NDEKTSV4RRFFQ69G5FAV", False),
        (RANDOM[:-1], True),
        ("2027010112000000000000000000000017", True),
        ("20270101120000000000000017", True),
        ("checkoutforcustomernumber1", True),
    ],
)
def test_which_keys_could_be_guessed(key, guessable):
    assert is_guessable(key.encode()) == guessable
    assert (abbreviated(key.encode()) == key) == guessable


def test_a_certificate_that_the_server_saw(store):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [environ["SSL_CLIENT_S_DN"].encode()]

    def post(who):
        environ = {"REQUEST_METHOD": "POST", "wsgi.input": SimpleNamespace(read=None)}
        environ |= {"HTTP_IDEMPOTENCY_KEY": RANDOM, "SSL_CLIENT_S_DN": who}
        return b"".join(wsgi.IdempotencyMiddleware(app, store)(environ, lambda *_: None))

    assert [post("alice"), post("alice")] == [b"alice"] * 2
    assert b"client certificate" in post("bob")


@pytest.mark.parametrize("shell", ["asgi", "django"])
async def test_a_certificate_in_the_tls_extension(stack, store, shell):
    stack.enter_context(harness.site(lambda _: HttpResponse(), STORE=store))
    app = ASGIHandler() if shell == "django" else asgi.IdempotencyMiddleware(FastAPI(), store)

    def post(who):
        def over_tls(scope, receive, send):
            return app(scope | {"extensions": {"tls": {"client_cert_chain": [who]}}}, receive, send)

        return client_of(over_tls).post("/", headers=keyed(RANDOM))

    await post("alice")
    assert "client certificate" in suspects_of(await post("bob"))
    assert replayed(await post("alice"))


def test_client_certificates_under_gunicorn(store, tmp_path, monkeypatch):
    pems = {}
    for who in ("server", "alice", "bob"):
        (tmp_path / who).mkdir()
        pems[who] = certificate(tmp_path / who)
    (trusted := tmp_path / "trusted.pem").write_text("".join(p.read_text() for p in pems.values()))
    tls = f"--certfile={pems['server']} --ca-certs={trusted} --cert-reqs={ssl.CERT_REQUIRED:d}"
    monkeypatch.setenv("GUNICORN_CMD_ARGS", tls)

    def post(who):
        context = ssl.create_default_context(cafile=pems["server"])
        context.load_cert_chain(pems[who])
        url = f"{address.replace('http', 'https')}/orders/1"
        return httpx.post(url, headers=keyed(RANDOM), verify=context, timeout=PATIENCE)

    with serving("wsgi-threads", store=store, folder=str(tmp_path)) as address:
        assert post("alice").status_code == 201
        assert "client certificate" in suspects_of(post("bob"))
        assert replayed(post("alice"))


def test_analytics_consent_bot_and_balancer_cookies_are_no_credentials(serve):
    (post := serve())(GUESSABLE, Cookie="sid=a")
    incidental = "_ga _ga_X1 _gid _fbp _hjSession_1 OptanonConsent cookie_consent __cf_bm AWSALB"
    for name in [*incidental.split(), "datadome", "BIGipServerpool", "ARRAffinity"]:
        assert replayed(post(GUESSABLE, Cookie=f"{name}=1; sid=a")), name
    for name in ("_gallery_session", "AWSELBAuthSessionCookie-0", "consent_token", "cart"):
        assert culprit_of(post(GUESSABLE, Cookie=f"{name}=1; sid=a")) == "cookie"


@either_key
def test_a_cookie_may_come_back_as_it_was_or_as_the_response_set_it(serve, key):
    post = serve("session=new; Path=/", "basket=b; Max-Age=60", "flash=; Max-Age=0")
    first = post(key, Cookie="session=old; flash=hi; lang=en")
    for session in ("old", "new"):
        for others in ("", "basket=b;", "flash=hi;", "flash=hi; basket=b;"):
            repeat = post(key, Cookie=f"{others} lang=en; session={session}")
            assert (repeat.text, repeat.cookies["basket"]) == (first.text, "b")
    for stranger in (
        "session=other; lang=en",
        "session=new",
        "lang=en; basket=b",
        "session=new; lang=en; basket=c",
        "session=new; lang=en; flash=other",
        "session=b; lang=en; basket=new",
        "session=other; session=new; lang=en",
    ):
        assert "cookie" in suspects_of(post(key, Cookie=stranger))
    assert "authorization" in suspects_of(
        post(key, Cookie="session=new; lang=en", Authorization="x")
    )


@either_key
def test_a_response_that_ends_a_session_is_not_replayed_to_anyone_without_one(serve, key):
    post = serve("session=deleted; expires=Thu, 01-Jan-1970 00:00:01 GMT")
    post(key, Cookie="session=alice")
    assert [replayed(post(key)), replayed(post(key, Cookie="session=deleted"))] == [
        key == RANDOM,
        False,
    ]


def test_an_unknown_request_is_retried_with_the_cookie_that_its_failure_set(serve):
    post = serve("session=new", statuses=[502], on_unknown="retry")
    post(GUESSABLE, Cookie="session=old")
    assert problem_of(post(GUESSABLE, Cookie="session=other")) == REFUSED
    second, third = (post(GUESSABLE, Cookie="session=new") for _ in range(2))
    assert (second.status_code, third.text) == (201, second.text)


@either_key
async def test_a_retry_with_the_cookie_of_a_stream_that_still_runs_waits(store, key):
    may_end = asyncio.Event()

    async def app(scope, receive, send):
        headers = [(b"set-cookie", b"session=new")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await may_end.wait()
        await send({"type": "http.response.body", "body": b"paid"})

    def post(**headers):
        guarded = asgi.IdempotencyMiddleware(app, store, wait=0)
        return client_of(guarded).post("/", headers=keyed(key, **headers))

    first = asyncio.create_task(post())
    await auntil(lambda: stores.states(store))
    assert problem_of(await post(Cookie="session=new")) == (409, "in-progress")
    assert "authorization" in suspects_of(await post(Authorization="x"))
    may_end.set()
    await first
    assert (await post(Cookie="session=new")).text == "paid"
    assert problem_of(await post(Cookie="session=other")) == REFUSED


@pytest.mark.parametrize(
    ("key", "headers", "keeps_cookie"),
    [
        (RANDOM, {}, True),
        (RANDOM, {"Authorization": "Bearer a"}, True),
        (GUESSABLE, {"Authorization": "Bearer a"}, True),
        (GUESSABLE, {"Cookie": "sessionid=a"}, True),
        (GUESSABLE, {"Cookie": "shop=4f0e9d3b5f1c2a7e8d410b9f"}, True),
        (GUESSABLE, {"X-API-Key": "a"}, True),
        (GUESSABLE, {}, False),
        (
            GUESSABLE,
            {"Cookie": "authenticated=false; has_session=0; ab=checkout_v2_variant_b"},
            False,
        ),
        (GUESSABLE, {"X-Tenant-Key": "acme", "X-Author": "web", "X-Auth-Provider": "x"}, False),
        (GUESSABLE, {"Cookie": "lang=en; zone=America/Argentina/Buenos_Aires"}, False),
        (GUESSABLE, {"X-Tenant-Id": "7", "X-Auth-Request-Email": "a@shop.test"}, False),
        (GUESSABLE, {"X-SSL-Client-Cert": "public"}, False),
    ],
)
def test_set_cookie_is_replayed_only_under_a_secret(serve, store, key, headers, keeps_cookie):
    post = serve("basket=b")
    first, second = (post(key, **headers) for _ in range(2))
    assert (second.text, "basket" in second.cookies) == (first.text, keeps_cookie)
    assert [RANDOM in shown for shown in stores.states(store)] == [False]


def test_a_caller_is_no_secret(serve, store):
    post = serve("basket=b", caller=lambda _: "user 1")
    for key in (GUESSABLE, RANDOM):
        post(key, Authorization="old")
        assert ("basket" in post(key, Authorization="new").cookies) == (key == RANDOM)
    assert set(stores.states(store)) == {GUESSABLE, abbreviated(RANDOM.encode())}


def test_a_key_stays_whole_where_it_need_not_be_the_secret(serve, store):
    post, unknown, anonymous = serve(statuses=[502]), new_key(), new_key()
    for key, headers in ((unknown, {}), (RANDOM, {"Authorization": "a"}), (anonymous, {})):
        post(key, **headers)
    short = abbreviated(anonymous.encode())
    assert stores.states(store) == {unknown: "unknown", RANDOM: "done", short: "done"}
    assert (short[:8], anonymous[9:] in short) == (anonymous[:8], False)


class Card(BaseModel):
    number: str
    cents: int


def results_in(store):
    records = records_of(open_store(store))
    return [run(records.read(found.identity.id)).result for found in stores.records(store)]


@pytest.mark.parametrize(
    "setup", ["redis", "cluster", *stores.SQL, *(f"{k} atomic" for k in stores.SQL)]
)
@pytest.mark.thorough("mysql", "cluster")
async def test_a_stored_response_is_readable_only_by_a_repeat(new_store, setup, command):
    store, app = new_store(setup.split()[0]), FastAPI()
    app.add_middleware(asgi.IdempotencyMiddleware, store=store, atomic="atomic" in setup)

    @app.post("/pay")
    def pay(card: Card): ...

    def post():
        return client_of(app).post("/pay", json={"number": "4242424242"}, headers=keyed(RANDOM))

    first, second = await post(), await post()
    assert (first.status_code, "4242424242" in first.text) == (422, True)
    assert (replayed(second), second.content) == (True, first.content)
    (result,), (record,) = results_in(store), stores.records(store)
    shown = command("keys", "show", "--id", record.identity.id.hex(), "--json", "--store", store)
    assert json.loads(shown)["result"] == {"status": 422, "sealed": True}
    for secret in ("4242424242", "missing", RANDOM[9:]):
        assert secret not in f"{result} {shown}"


@pytest.mark.parametrize("part", ["key", "content", "credentials", "caller"])
async def test_each_part_of_a_repeat_is_needed_to_unseal(new_store, part):
    """Whoever can write to the store may copy another's response into a record of their own."""
    store = new_store("sqlite")

    async def post(key=RANDOM, content="a", credentials="a", caller=None):
        app = asgi.IdempotencyMiddleware(FastAPI(), store, caller=lambda _: caller)
        headers = keyed(key, Authorization=credentials)
        return await client_of(app).post("/", content=content, headers=headers)

    def execute(statement, **values):
        with sa.create_engine(store, poolclass=sa.NullPool).begin() as db:
            db.execute(sa.text(statement), values)

    victim = {"caller": "alice"} if part == "caller" else {}
    await post(**victim)
    (stolen,) = results_in(store)
    execute("DELETE FROM onceward_keys")
    await post(**victim | {part: "b"})
    execute("UPDATE onceward_keys SET result = :stolen", stolen=stolen)
    assert problem_of(await post(**victim | {part: "b"})) == (410, "result-not-stored")


async def test_what_an_operator_resolves_stays_clear(store, command):
    client = client_of(asgi.IdempotencyMiddleware(lambda *_: 1 / 0, store), raising=False)
    await client.post("/", headers=keyed(RANDOM))
    assert "result" not in command("keys", "show", RANDOM, "--json", "--store", store)
    command("keys", "resolve", RANDOM, "--status", "201", "--result", '"paid"', "--store", store)
    assert "paid" in command("keys", "show", RANDOM, "--store", store)
    assert (await client.post("/", headers=keyed(RANDOM))).json() == "paid"
    assert problem_of(await client.post("/", headers=keyed(RANDOM, Cookie="a=b"))) == REFUSED


async def test_duplicates_of_a_large_response_share_one_copy_and_get_it_in_pieces(store):
    body, pieces, everyone = bytes(range(256)) * 4096, [], asyncio.Barrier(3)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    async def slow_server(scope, receive, send):
        async def slowly(message):
            if "status" in message:
                message["headers"].append((b"outer", b"1"))
                await everyone.wait()
            pieces.append((len(message.get("body", b"")), len(identity._shared_responses)))
            await send(message)

        await guarded(scope, receive, slowly)

    guarded = asgi.IdempotencyMiddleware(app, store)
    await client_of(guarded).post("/", headers=keyed(RANDOM))
    posts = (client_of(slow_server).post("/", headers=keyed(RANDOM)) for _ in range(3))
    assert {(r.content, r.headers["outer"]) for r in await asyncio.gather(*posts)} == {(body, "1")}
    assert (set(pieces), len(identity._shared_responses)) == ({(0, 1), (1 << 18, 1)}, 0)


@pytest.mark.parametrize("setup", ["redis", "sqlite atomic", "postgresql atomic", "memory atomic"])
@pytest.mark.parametrize("outer", ["sessions", "http", "http sessions", "sessions around"])
async def test_a_guest_keeps_the_cookie_that_outer_middleware_set(new_store, setup, outer):
    store = "sqlite://" if "memory" in setup else new_store(setup.split()[0])
    app = FastAPI()
    app.add_middleware(asgi.IdempotencyMiddleware, store=store, atomic="atomic" in setup)

    async def keep_basket(request, call_next):
        request.scope["session"] = {"basket": "new"}
        response = await call_next(request)
        response.set_cookie("session", request.session["basket"])
        return response

    if "http" in outer:
        app.middleware("http")(keep_basket if outer == "http" else lambda r, call: call(r))
    if outer.endswith("sessions"):
        app.add_middleware(SessionMiddleware, secret_key="only for tests")

    @app.post("/")
    def add(request: Request):
        request.session["basket"] = uuid.uuid4().hex

    if "around" in outer:
        guarded = asgi.IdempotencyMiddleware(app.router, store, atomic="atomic" in setup)
        app = SessionMiddleware(AsyncExitStackMiddleware(guarded), secret_key="only for tests")
    browser = client_of(app)
    first = await browser.post("/", headers=keyed(RANDOM))
    for client in (client_of(app), browser):
        repeat = await client.post("/", headers=keyed(RANDOM))
        assert (replayed(repeat), repeat.cookies["session"]) == (True, first.cookies["session"])


def test_a_cookie_that_outer_wsgi_middleware_set(store):
    def app(environ, start_response):
        environ["basket"] = "b"
        start_response("200 OK", [])
        return [b"added"]

    def outer(environ, start_response):
        def start(status, headers):
            headers += (
                [("Set-Cookie", f"basket={environ['basket']}")] if "basket" in environ else []
            )
            return start_response(status, headers)

        return wsgi.IdempotencyMiddleware(app, store)(environ, start)

    send = harness.sender(outer)
    assert [send(headers=keyed(RANDOM)).cookies["basket"] for _ in range(2)] == ["b", "b"]


@pytest.mark.parametrize(
    ("header", "value"),
    [
        (b"a=1; Max-Age=0", b""),
        (b"a=1; max-age=-1", b""),
        (b'a=""', b""),
        (b"a=null; expires=Thu, 01 Jan 1970 00:00:00 GMT", b""),
        (b"a=1; Expires=Thu, 01 Jan 1970 00:00:00 GMT; Max-Age=10", b"1"),
        (b"a=1; Expires=Fri, 31 Dec 9999 23:59:59 GMT", b"1"),
        (b"a=1; Expires=Fri, 31 Dec 99999 23:59:59 GMT", b"1"),
        (b"a = x=y ; Expires=soon", b"x=y"),
    ],
)
def test_what_a_set_cookie_leaves(header, value):
    assert cookies.changed_by([header], {}) == {b"a": value}


async def test_a_broken_record_fails_only_its_own_request_in_a_batch(store, server):
    client = client_of(asgi.IdempotencyMiddleware(FastAPI(), store), raising=False)
    keys, redis = [new_key() for _ in range(8)], server("redis").client

    async def statuses():
        posts = (client.post("/", headers=keyed(key)) for key in keys)
        return sorted(response.status_code for response in await asyncio.gather(*posts))

    await statuses()
    for name in redis.keys("onceward:key:*")[:2]:
        redis.set(name, redis.get(name).partition(b"\n")[0] + b"\nhbroken")
    assert await statuses() == [404] * 6 + [500] * 2
