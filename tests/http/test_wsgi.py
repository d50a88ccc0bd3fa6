"""The WSGI middleware against PEP 3333, and among Flask's and other middleware."""

import gc
import io
import sys
from wsgiref.validate import validator

import flask
import pytest
import sqlalchemy as sa
from flask_sqlalchemy import SQLAlchemy
from werkzeug.test import EnvironBuilder

from onceward import (
    ConfigurationError,
    OutsideAttempt,
    TransactionMisuse,
    current,
    current_session,
)
from onceward.http.wsgi import IdempotencyMiddleware
from tests.support.stores import entries, only, states, write
from tests.support.waiting import until
from tests.support.web import keyed, replayed

TEXT = [("Content-Type", "text/plain")]


@pytest.fixture
def store(new_store):
    return new_store("sqlite")


def start(app, headers=None, **more):
    """Gives the heads that the server has got, and the body to iterate."""
    heads, headers = [], keyed("k") if headers is None else headers
    environ = EnvironBuilder(method="POST", headers=headers).get_environ() | more
    return heads, app(environ, lambda *head: heads.append(head))


def call(app, headers=None, **more):
    heads, body = start(app, headers, **more)
    try:
        content = b"".join(body)
    finally:
        getattr(body, "close", lambda: None)()
    ((status, fields),) = heads
    return status, content, dict(fields).get("idempotent-replayed") == "true"


def echo(environ, start_response):
    start_response("200 OK", TEXT)
    return [environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))]


def lazily(environ, start_response):
    yield b""
    start_response("201 Created", TEXT)
    yield from (b"a", b"", b"b")


def by_write(environ, start_response):
    write = start_response("201 Created", TEXT)
    write(b"a")
    return [b"b"]


def second_thoughts(environ, start_response):
    start_response("200 OK", TEXT)
    try:
        raise KeyError
    except KeyError:
        start_response("201 Created", TEXT, sys.exc_info())
    return [b"ab"]


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("app", [lazily, by_write, second_thoughts])
def test_each_way_to_answer(store, app, atomic):
    guarded = validator(IdempotencyMiddleware(app, store, atomic=atomic))
    answers = [call(guarded, headers) for headers in (keyed("k"), keyed("k"), {})]
    assert answers == [("201 Created", b"ab", replay) for replay in (False, True, False)]


def test_an_error_after_the_first_bytes_is_unknown(store):
    def app(environ, start_response):
        start_response("200 OK", TEXT)
        yield b"half"
        try:
            raise KeyError
        except KeyError:
            start_response("500 Error", TEXT, sys.exc_info())
        yield b"an error page"

    with pytest.raises(KeyError):
        call(IdempotencyMiddleware(app, store))
    assert states(store) == {"k": "unknown"}


@pytest.mark.parametrize(
    ("length", "limit", "seen"),
    [
        (None, 9, ["running", "running", "running"]),
        ("3", 9, ["done"]),
        ("3", 1, ["running", "done"]),
    ],
)
def test_the_client_cannot_tell_the_end_before_the_save(store, length, limit, seen):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", length)] if length else [])
        return [b"a", b"b", b"c", b""]

    _, body = start(IdempotencyMiddleware(app, store, max_response=limit))
    chunks = [(chunk, states(store)["k"]) for chunk in body if chunk]
    assert [state for _, state in chunks] == seen
    assert (b"".join(chunk for chunk, _ in chunks), states(store)) == (b"abc", {"k": "done"})


def test_closing_comes_after_the_outcome_and_changes_nothing(store):
    class Body(list):
        def close(self):
            raise LookupError(states(store))

    def app(environ, start_response):
        start_response("200 OK", TEXT)
        return Body([b"paid"])

    with pytest.raises(LookupError, match="done"):
        call(IdempotencyMiddleware(app, store))
    assert call(IdempotencyMiddleware(app, store)) == ("200 OK", b"paid", True)


def test_a_body_that_is_closed_early_is_done_and_one_that_is_dropped_is_unknown(store):
    app = IdempotencyMiddleware(lazily, store)
    start(app, keyed("closed"))[1].close()
    assert call(app, keyed("closed")) == ("201 Created", b"ab", True)
    _, body = start(app, keyed("dropped"))
    with pytest.raises(OutsideAttempt):
        current()
    del body
    gc.collect()
    until(lambda: states(store)["dropped"] == "unknown")


def test_a_server_that_cannot_read_chunks(store):
    app, chunked = IdempotencyMiddleware(echo, store), {"HTTP_TRANSFER_ENCODING": "chunked"}
    assert call(app, **chunked)[0] == "411 Length Required"
    readable = {"wsgi.input_terminated": True, "wsgi.input": io.BytesIO(b"whole")}
    assert call(app, **chunked, **readable)[1] == b"whole"


def test_keys_that_the_server_has_joined(store):
    app = IdempotencyMiddleware(echo, store)
    for key, answer in (("a, b", 400), ("a,", 400), ('a, "a"', 200), ('"a,b" , "a,b"', 200)):
        assert call(app, keyed(key))[0].startswith(str(answer)), key
    assert states(store) == {"a": "done", "a,b": "done"}


def test_who_is_calling(store):
    app = IdempotencyMiddleware(echo, store, credentials="X_Till")
    for key, variable in enumerate(["REMOTE_USER", "HTTP_X_TILL"]):
        answers = [call(app, keyed(str(key)), **{variable: who})[0][:3] for who in "aab"]
        assert answers == ["200", "200", "422"]
    app = IdempotencyMiddleware(echo, store, caller=lambda environ: environ["REMOTE_USER"])
    assert [call(app, REMOTE_USER=who)[2] for who in "aba"] == [False, False, True]


def reading_the_body(app):
    def middleware(environ, start_response):
        environ["wsgi.input"] = io.BytesIO(
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        )
        return app(environ, start_response)

    return middleware


@pytest.mark.parametrize("size", [5, 3 << 20])
def test_uploads_sessions_and_body_readers_before_and_behind(store, size):
    app = flask.Flask(__name__)
    app.secret_key = "only for tests"
    guarded = IdempotencyMiddleware(reading_the_body(app.wsgi_app), store)
    app.wsgi_app = reading_the_body(guarded)

    @app.post("/")
    def upload():
        flask.session["last"] = flask.request.form["note"]
        return {"size": len(flask.request.files["scan"].read())}

    def post(content):
        form = {"note": "n", "scan": (io.BytesIO(content), "scan.png")}
        environ = EnvironBuilder(method="POST", data=form, headers=keyed("k")).get_environ()
        with environ["wsgi.input"]:  # a temporary file, if it is large
            return app.test_client().open(flask.Request(environ), buffered=True)

    first, second, other = post(bytes(size)), post(bytes(size)), post(b"x" * size)
    assert first.json == second.json == {"size": size}
    assert ["Set-Cookie" in response.headers for response in (first, second)] == [True, False]
    assert (replayed(second), other.status_code) == (True, 422)


def test_retry_on_and_on_unknown_under_flask(store):
    def look_up(attempt):
        return flask.Response(f"{attempt.error} {attempt.request['wsgi.input'].read()}", 202)

    app = flask.Flask(__name__)
    options = {"retry_on": ConnectionRefusedError, "on_unknown": look_up}
    app.wsgi_app = IdempotencyMiddleware(app.wsgi_app, store, **options)

    @app.post("/<error>")
    def fail(error):
        raise {"refused": ConnectionRefusedError, "timeout": TimeoutError}[error]

    def post(error):
        return app.test_client().post(f"/{error}", data="body", headers=keyed(error))

    assert [post(error).status_code for error in ("refused", "timeout")] == [500, 500]
    assert states(store) == {"timeout": "unknown"}
    assert (found := post("timeout")).text == "TimeoutError b'body'"
    assert found.status_code == 202


@pytest.mark.parametrize("headers", [keyed("k"), {}], ids=["keyed", "unkeyed"])
def test_flasks_test_client_keeps_a_streams_context(store, headers):
    app = flask.Flask(__name__)
    app.wsgi_app = IdempotencyMiddleware(app.wsgi_app, store)
    app.post("/")(lambda: flask.stream_with_context(flask.request.path for _ in range(2)))
    with app.test_client() as client:
        assert client.post("/", headers=headers).text == "//"


def test_derive_works_in_a_stream_with_a_key_or_without(store):
    def app(environ, start_response):
        start_response("429 Later", TEXT)
        yield b"-"
        yield current().derive("psp").encode()

    guarded = IdempotencyMiddleware(app, store)
    assert [len({call(guarded, h)[1] for _ in range(2)}) for h in (keyed("k"), {})] == [1, 2]


@pytest.mark.parametrize("key", [keyed("k"), {}], ids=["keyed", "unkeyed"])
@pytest.mark.parametrize(("status", "kept"), [(201, 2), (409, 1), (500, None)])
@pytest.mark.thorough("mysql")
def test_what_atomic_mode_commits(engine, key, status, kept):
    app = flask.Flask(__name__)
    app.wsgi_app = IdempotencyMiddleware(app.wsgi_app, engine, atomic=True)

    @app.post("/")
    def create():
        write(current_session(), "first")
        if status != 201:
            current_session().commit()
        write(current_session(), "left open")
        return "", status

    _, body = start(app, key)  # before the server has a byte
    assert len(entries(engine)) == (kept or (0 if key else 1))
    body.close()


@only("postgresql")
def test_flask_sqlalchemy(engine, disposed):
    app = flask.Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=engine.url, TESTING=True)
    db = SQLAlchemy(app)
    with app.app_context():
        options = {"atomic": True, "session": db.session.session_factory}
        app.wsgi_app = IdempotencyMiddleware(app.wsgi_app, disposed(db.engine), **options)

    @app.post("/<how>")
    def create(how):
        if how == "adopted":
            db.session.registry.set(current_session())
        write(db.session, how)
        db.session.commit()
        return {"outside": entries(engine)}

    with pytest.raises(TransactionMisuse, match="current_session"):
        app.test_client().post("/stray", headers=keyed("1"))
    for _ in range(2):
        assert app.test_client().post("/adopted", headers=keyed("2")).json == {"outside": []}
    assert entries(engine) == ["adopted"]


@only("postgresql")
def test_a_commit_that_fails_is_answered_with_503(engine):
    def app(environ, start_response):
        write(current_session(), "paid")
        backend = current_session().scalar(sa.text("SELECT pg_backend_pid()"))
        with engine.connect() as other:
            other.execute(sa.text(f"SELECT pg_terminate_backend({backend}, 5000)"))
        start_response("200 OK", TEXT)
        return [b"paid"]

    assert call(IdempotencyMiddleware(app, engine, atomic=True))[0] == "503 Service Unavailable"
    assert entries(engine) == []


def test_what_cannot_work_is_refused(store):
    async def soon(_):
        pass

    for options, cause in (
        ({"store": store, "caller": soon}, "async"),
        ({"store": store, "on_unknown": soon}, "async"),
        ({"store": "sqlite+aiosqlite://", "atomic": True}, "async driver"),
    ):
        with pytest.raises(ConfigurationError, match=cause):
            IdempotencyMiddleware(echo, **options)
    with pytest.raises(ConfigurationError, match="another name"):
        call(IdempotencyMiddleware(IdempotencyMiddleware(echo, store), store))
