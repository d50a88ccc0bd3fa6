"""The leased middleware's options, and its place among other ASGI code."""

import asyncio
import logging

import pytest
from fastapi import BackgroundTasks, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse

import onceward
from onceward import RETRY, current
from onceward.http import Response
from onceward.http.asgi import IdempotencyMiddleware
from tests.shops.effects import runs
from tests.shops.fastapishop import build
from tests.support.stores import states
from tests.support.web import client_of, keyed, problem_of, replayed


@pytest.fixture
def store(new_store):
    return new_store("sqlite")


@pytest.fixture
def shop(store, tmp_path):
    return lambda **options: client_of(build(store, tmp_path, **options), raising=False)


async def call(app, send, path="/", **extra):
    async def receive():
        return {"type": "http.request"}

    headers = [(b"host", b"shop.test"), (b"idempotency-key", b"k")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app({**scope, "headers": headers, **extra}, receive, send)


async def test_required_methods_and_header(shop):
    client = shop(required=True, methods=["put"], header="X-Request-Key")
    assert problem_of(await client.put("/orders/A", headers=keyed("k"))) == (400, "key-missing")
    assert (await client.post("/orders/A")).status_code == 201
    client.cookies.clear()
    await client.put("/orders/A", headers={"X-Request-Key": "k"})
    client.cookies.clear()
    assert replayed(await client.put("/orders/A", headers={"X-Request-Key": "k"}))


async def post(client, path="/orders/A", key="k", **headers):
    client.cookies.clear()
    return await client.post(path, headers=keyed(key, **headers))


@pytest.mark.parametrize("is_async", [False, True])
async def test_each_caller_has_keys_of_its_own(shop, tmp_path, is_async):
    def user_of(scope):
        return {b"old": 7, b"new": "7", b"bob": "bob"}.get(dict(scope["headers"])[b"authorization"])

    async def user_soon(scope):
        return user_of(scope)

    client = shop(caller=user_soon if is_async else user_of)
    alice = await post(client, Authorization="old")
    assert (await post(client, Authorization="new")).content == alice.content
    assert not replayed(await post(client, Authorization="bob"))
    assert not replayed(await post(client, Authorization="stranger"))
    assert problem_of(await post(client, Authorization="other")) == (422, "other-credentials")
    assert runs(tmp_path, "A") == 3


async def test_more_credential_headers(shop):
    client = shop(credentials=["X-Shop"])
    await post(client, X_Shop="one", Cookie="a=1; b=2")
    assert replayed(await post(client, X_Shop="one", Cookie="b=2;a=1"))
    other = await post(client, X_Shop="two", Cookie="a=1; b=2")
    assert problem_of(other) == (422, "other-credentials")


@pytest.mark.parametrize(
    ("retry_on", "path", "freed"),
    [
        (503, "/orders/A?status=503", True),
        (503, "/orders/A?status=502", False),
        ([402], "/orders/A?status=402", True),
        (Exception, "/orders/A?status=500", True),
        (ConnectionError, "/orders/A?status=500", False),
        (ConnectionError, "/raises/A", True),
    ],
)
async def test_retry_on(shop, store, retry_on, path, freed):
    await post(shop(retry_on=retry_on), path)
    assert states(store) == ({} if freed else {"k": "unknown"})


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (JSONResponse({"paid": True}, 201), 201),
        (Response.json(202, {"paid": True}), 202),
        ({"paid": True}, 200),
    ],
)
async def test_a_function_settles_an_unknown(shop, tmp_path, found, status):
    answers = [found, RETRY]
    client = shop(on_unknown=lambda attempt: attempt.request["path"] and answers.pop())
    for _ in range(2):
        assert (await post(client, "/raises/A")).status_code == 500
    for _ in range(2):
        response = await post(client, "/raises/A")
        assert (response.status_code, response.json()) == (status, {"paid": True})
    assert runs(tmp_path, "A") == 2


async def test_derive_works_with_a_key_or_without(store):
    async def app(scope, receive, send):
        assert current().derive("psp") == current().derive("psp")
        await PlainTextResponse(current().derive("psp"), 425)(scope, receive, send)

    client = client_of(IdempotencyMiddleware(app, store))
    assert len({(await post(client)).text for _ in range(2)}) == 1
    assert len({(await client.post("/")).text for _ in range(2)}) == 2


async def test_a_later_exception_changes_nothing(store):
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=store)

    @app.post("/orders/A")
    def create(tasks: BackgroundTasks):
        tasks.add_task(lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        await post(client_of(app))
    assert replayed(await post(client_of(app)))


@pytest.mark.parametrize("inside", [False, True])
async def test_among_other_middleware(store, inside):
    app = FastAPI()
    app.post("/orders/A")(lambda: "x" * 2000)

    def add_others():
        app.middleware("http")(lambda request, call_next: call_next(request))
        app.add_middleware(GZipMiddleware)
        app.add_middleware(CORSMiddleware, allow_origins=["https://a.test"])

    if inside:
        add_others()
    app.add_middleware(IdempotencyMiddleware, store=store)
    if not inside:
        add_others()
    first, second = [await post(client_of(app), Origin="https://a.test") for _ in range(2)]
    assert second.headers.pop("idempotent-replayed") == "true"
    assert (first.content, first.headers) == (second.content, second.headers)


@pytest.mark.parametrize("declares_length", [False, True])
async def test_the_client_sees_no_end_before_the_save(store, declares_length):
    async def app(scope, receive, send):
        headers = [(b"content-length", b"2")] * declares_length
        await send({"type": "http.response.start", "status": 200, "headers": iter(headers)})
        await send({"type": "http.response.body", "body": b"ok", "more_body": True})
        await send({"type": "http.response.body"})

    seen = []

    async def send(message):
        seen.append(states(store)["k"])

    await call(IdempotencyMiddleware(app, store), send)
    assert seen == (["done"] * 2 if declares_length else ["running", "running", "done"])


async def test_a_server_that_raises_at_a_hang_up(store):
    async def send(message):
        raise ConnectionResetError

    await call(IdempotencyMiddleware(PlainTextResponse("paid"), store), send)
    assert states(store) == {"k": "done"}


async def test_an_unfinished_response_is_unknown(store):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    with pytest.raises(RuntimeError, match="did not finish"):
        await call(IdempotencyMiddleware(app, store), lambda _: asyncio.sleep(0))
    assert states(store) == {"k": "unknown"}


async def test_a_file_response_is_stored_on_a_server_that_sends_files_itself(store):
    app, offers = (
        IdempotencyMiddleware(FileResponse(__file__), store),
        {"http.response.pathsend": {}},
    )
    await call(app, lambda _: asyncio.sleep(0), extensions=offers, asgi={"spec_version": "2.4"})
    assert "test_a_file_response" in (await post(client_of(app), "/")).text


async def test_other_protocols_pass_through(store):
    seen = []

    async def app(scope, receive, send):
        seen.append(scope["type"])

    for kind in ("lifespan", "websocket"):
        await IdempotencyMiddleware(app, store)({"type": kind}, None, None)
    assert seen == ["lifespan", "websocket"]


async def test_no_secret_reaches_the_store_a_log_or_an_answer(shop, store, caplog):
    caplog.set_level(logging.DEBUG, "onceward")
    client, answers = shop(caller=lambda scope: {"/other/A": "secret"}.get(scope["path"])), []
    for key, path in enumerate(["/orders/A?q=secret", "/raises/A", "/other/A"]):
        for body in ("secret", "secret", "secret 2"):
            client.cookies.clear()
            headers = keyed(str(key), Authorization="secret")
            answers.append((await client.post(path, headers=headers, json=body)).text)
    with open(onceward.storage.open_store(store).file, "rb") as file:
        assert b"secret" not in file.read()
    assert "secret" not in caplog.text + "".join(answers)


async def test_the_usual_credential_headers(shop):
    client = shop()
    identifying = (
        "X-AuthToken X-AccessKey X-AppKey X-SessionId X-Password X-Scope-OrgID X-AccountId "
        "X-ClientId X-Company-Id X-Team-Id X-Project-Id X-Uid X-Amzn-Oidc-Data X-Userinfo "
        "Ocp-Apim-Subscription-Key X-Forwarded-Email Stripe-Account Remote-User apikey"
    )
    incidental = (
        "User-Agent X-Request-ID Traceparent X-CSRFToken X-Forwarded-For Sec-Fetch-User Date "
        "X-Amzn-Trace-Id Origin X-Retry-Count X-Idempotency-Key"
    )
    for name in (identifying + " " + incidental).split():
        await post(client, key=name, **{name: "alice"})
        assert replayed(await post(client, key=name, **{name: "bob"})) == (
            name in incidental.split()
        )


async def test_retry_on_sees_through_a_wrapped_applications_500(store):
    app = FastAPI()

    @app.post("/{error}")
    def fail(error: str):
        raise {"refused": ConnectionRefusedError, "timeout": TimeoutError}[error]

    guarded = IdempotencyMiddleware(app, store, retry_on=ConnectionRefusedError)
    for error in ("refused", "timeout"):
        await post(client_of(guarded, raising=False), f"/{error}", error)
    assert states(store) == {"timeout": "unknown"}


async def test_two_layers_on_one_store_are_refused(store):
    inner = IdempotencyMiddleware(PlainTextResponse("paid"), store)
    with pytest.raises(onceward.ConfigurationError, match="another name"):
        await post(client_of(IdempotencyMiddleware(inner, store)))
    named = IdempotencyMiddleware(inner, store, name="outer")
    assert (await post(client_of(named), key="2")).text == "paid"
