"""Half a stream is never replayed as a whole one, whatever middleware hides its failure."""

import contextlib
import sys

import pytest
import sqlalchemy as sa
from django.core.handlers.wsgi import WSGIHandler
from django.http import StreamingHttpResponse
from fastapi import BackgroundTasks, FastAPI, Response
from fastapi.responses import StreamingResponse
from starlette.middleware.gzip import GZipMiddleware
from werkzeug.debug import DebuggedApplication

from onceward import current_session
from onceward.http import asgi, wsgi
from tests.shops.djangoshop import harness
from tests.support import stores
from tests.support.stores import states
from tests.support.web import client_of, keyed, replayed


@pytest.fixture
def store(new_store):
    return new_store("sqlite")


async def passing(request, call_next):
    return await call_next(request)


async def reading(request, call_next):
    response = await call_next(request)
    return Response(b"".join([chunk async for chunk in response.body_iterator]))


def ending(app, *, swallows):
    async def middleware(scope, receive, send):
        try:
            await app(scope, receive, send)
        except ConnectionError:
            await send({"type": "http.response.body"})
            if not swallows:
                raise

    return middleware


ADD = {
    "passing": lambda app: app.middleware("http")(passing),
    "reading": lambda app: app.middleware("http")(reading),
    "gzip": lambda app: app.add_middleware(GZipMiddleware, minimum_size=0),
    "ending": lambda app: app.add_middleware(ending, swallows=False),
    "swallowing": lambda app: app.add_middleware(ending, swallows=True),
}
# From the inside out. "mount" and "wrap" go on with a new application around the one so far.
ORDERS = [
    "passing ours",
    "ours passing",
    "passing passing ours passing",
    "passing gzip ours",
    "reading ours",
    "passing mount ours",
    "passing wrap",
    "ending ours",
    "swallowing ours",
]


def build(order, store, atomic):
    app = FastAPI()

    @app.post("/{failure}")
    def export(failure: str, tasks: BackgroundTasks):
        def rows():
            if failure != "first":
                yield b"half"
            if failure in ("first", "halfway"):
                raise ConnectionError
            yield b" and half"

        if atomic:
            stores.write(current_session(), failure)
        if failure == "afterwards":
            tasks.add_task(lambda: 1 / 0)
        return StreamingResponse(rows())

    for layer in order.split():
        if layer == "ours":
            app.add_middleware(asgi.IdempotencyMiddleware, store=store, atomic=atomic)
        elif layer == "wrap":
            app = asgi.IdempotencyMiddleware(app, store, atomic=atomic)
        elif layer == "mount":
            inner, app = app, FastAPI()
            app.mount("/", inner)
        else:
            ADD[layer](app)
    return app


@pytest.mark.parametrize("atomic", [False, True], ids=["leased", "atomic"])
@pytest.mark.parametrize("order", ORDERS)
async def test_a_stream_that_fails_among_asgi_middleware(store, order, atomic):
    stores.LEDGER.create(engine := sa.create_engine(store))
    client, whole = client_of(build(order, store, atomic), raising=False), ["never", "afterwards"]
    for failure in ["first", "halfway", *whole]:
        _, repeat = [await client.post(f"/{failure}", headers=keyed(failure)) for _ in range(2)]
        assert replayed(repeat) == (failure in whole)
        assert failure not in whole or repeat.text == "half and half"
    failed = {} if atomic else {"first": "unknown", "halfway": "unknown"}
    assert (states(store), stores.entries(engine)) == (
        failed | dict.fromkeys(whole, "done"),
        whole * atomic,
    )


async def test_retry_on_sees_the_exception_that_cut_the_stream(store):
    app = asgi.IdempotencyMiddleware(build("passing", None, False), store, retry_on=ConnectionError)
    with pytest.raises(ConnectionError):
        await client_of(app).post("/halfway", headers=keyed("k"))
    assert states(store) == {}


async def test_a_stream_may_end_where_its_iterator_does(store):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        chunks = iter([b"a", b"b"])
        try:
            while True:
                await send({"type": "http.response.body", "body": next(chunks), "more_body": True})
        except StopIteration:
            await send({"type": "http.response.body"})

    await client_of(asgi.IdempotencyMiddleware(app, store)).post("/", headers=keyed("k"))
    assert states(store) == {"k": "done"}


@pytest.mark.parametrize("shell", ["asgi", "wsgi", "django"])
async def test_a_stream_that_is_shorter_than_it_said(stack, store, shell):
    length = {"Content-Length": "8"}

    def wsgi_app(environ, start_response):
        start_response("200 OK", [*length.items()])
        return [b"half"]

    view = lambda _: StreamingHttpResponse([b"half"], headers=length)  # noqa: E731
    stack.enter_context(harness.site(view, STORE=store))
    with pytest.raises(RuntimeError, match="Content-Length"):  # noqa: PT012
        if shell == "asgi":
            app = asgi.IdempotencyMiddleware(StreamingResponse([b"half"], headers=length), store)
            await client_of(app).post("/", headers=keyed("k"))
        else:
            app = wsgi.IdempotencyMiddleware(wsgi_app, store) if shell == "wsgi" else WSGIHandler()
            harness.sender(app)(headers=keyed("k"))
    assert states(store) == {"k": "unknown"}


def catching(app):
    def middleware(environ, start_response):
        try:
            yield from app(environ, start_response)
        except ConnectionError:
            with contextlib.suppress(ConnectionError):
                start_response("500 Failed", [], sys.exc_info())

    return middleware


@pytest.mark.parametrize("hiding", [DebuggedApplication, catching])
def test_a_stream_that_fails_behind_wsgi_middleware(store, hiding):
    def app(environ, start_response):
        start_response("200 OK", [])
        yield b"half"
        raise ConnectionError

    with pytest.raises((ConnectionError, RuntimeError)):
        harness.sender(wsgi.IdempotencyMiddleware(hiding(app), store))(headers=keyed("k"))
    assert states(store) == {"k": "unknown"}
