"""Which paths `exclude` covers, and how their requests are served."""

import flask
import pytest
from fastapi import FastAPI, Request
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from onceward import ConfigurationError, current, current_session
from onceward.http import asgi, wsgi
from onceward.http.rules import Rules
from tests.support.stores import entries, only, write
from tests.support.web import client_of, keyed


@pytest.mark.parametrize(
    ("pattern", "excluded", "guarded"),
    [
        (
            "/login",
            ["/login", "/login/"],
            ["/login/x", "/logins", "/a/login", "/LOGIN", "/login\n"],
        ),
        ("/login/", ["/login", "/login/"], ["/login/x"]),
        ("/", ["/", ""], ["/a"]),
        ("/a.b", ["/a.b"], ["/axb"]),
        ("/up/*", ["/up/", "/up/a", "/up/a/b..c/"], ["/up", "/ups/a"]),
        ("/up/**", ["/up/a/b"], ["/up/../pay", "/up/a/..", "/up/..;/pay", "/up/a\\..\\..\\pay"]),
        ("/users/*/avatar", ["/users/7/avatar/"], ["/users/7/orders/avatar", "/users/avatar"]),
        ("/caf%C3%A9/%2A", ["/café/*"], ["/café/x", "/caf%C3%A9/%2A"]),
        ("/v1/jobs:cancel", ["/v1/jobs:cancel"], ["/v1/jobs"]),
    ],
)
def test_patterns(pattern, excluded, guarded):
    for rules in (Rules(exclude=pattern), Rules(exclude=iter(["/other", pattern]))):
        assert [path for path in excluded + guarded if rules.excludes(path)] == excluded


def test_nothing_is_excluded_by_default():
    assert not any(map(Rules().excludes, ("", "/")))


def test_a_pattern_that_could_never_match_is_refused():
    for pattern in ("login", "*", "", "^/login$", "https://shop.test/login", None, b"/login"):
        with pytest.raises(ConfigurationError, match="start with a slash"):
            Rules(exclude=[pattern])
    parameters = ("/u/{id}", "/u/<int:id>", "/u/:id")
    for pattern in (*parameters, "/u/.*", "/u$", "/u?a=1", "/a,/b", "/a/**/b", "/a/../b"):
        with pytest.raises(ConfigurationError, match="for a part that varies"):
            Rules(exclude=[pattern])


async def test_asgi_paths_are_those_of_the_routes(new_store):
    api, site = FastAPI(), FastAPI()
    site.root_path = "/log"  # as its deprecated argument does
    for app in (api, site):
        app.post("/{path:path}")(lambda: None)
    options = {"store": new_store("sqlite"), "required": True, "exclude": ["/login", "/é"]}
    api.add_middleware(asgi.IdempotencyMiddleware, **options)
    site.add_middleware(asgi.IdempotencyMiddleware, **options)
    outer = FastAPI()
    outer.mount("/v1", api)
    for app, path, status in (
        (outer, "/v1/login", 200),
        (outer, "/v1/%C3%A9", 200),
        (outer, "/v1/v1/login", 400),
        (site, "/log/login", 200),
        (site, "/login", 200),  # a server that leaves root_path out of the path
        (site, "/log/pay", 400),
    ):
        assert (await client_of(app).post(path)).status_code == status, path


def test_wsgi_paths_are_those_of_the_routes(new_store):
    app = flask.Flask(__name__)
    app.post("/<path:path>")(lambda path: "")
    options = {"required": True, "exclude": ["/login", "/é"]}
    guarded = wsgi.IdempotencyMiddleware(app, new_store("sqlite"), **options)
    client = Client(DispatcherMiddleware(None, {"/v1": guarded}))
    paths = ("/v1/login", "/v1/%C3%A9", "/v1/v1/login")
    assert [client.post(path, buffered=True).status_code for path in paths] == [200, 200, 400]


@only("sqlite")
async def test_an_excluded_route_streams_its_body_and_has_a_session_and_an_attempt(engine):
    app, read = FastAPI(), []
    app.add_middleware(
        asgi.IdempotencyMiddleware, store=engine, atomic=True, exclude="/hook", max_body=1
    )

    @app.post("/hook")
    async def hook(request: Request):
        read.append("begun")
        await request.body()
        write(current_session(), "hook")
        return current().key

    async def body():
        assert read == ["begun"]
        yield b"large"

    assert (await client_of(app).post("/hook", content=body(), headers=keyed("k"))).json() is None
    assert entries(engine) == ["hook"]
