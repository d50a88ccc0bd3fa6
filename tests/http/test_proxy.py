"""`onceward proxy` as a real process, between raw sockets and a scripted upstream."""

import gzip
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from typer.testing import CliRunner

from onceward import ConfigurationError
from onceward.cli import app
from tests.shops.servers import proxy
from tests.support.scripted import CUT, LOST, Scripted, reply, then_hang_up, then_wait
from tests.support.servers import free_port
from tests.support.stores import states
from tests.support.waiting import PATIENCE, until
from tests.support.web import keyed, problem_of, replayed

CHUNKED = {"Content_Length": None, "Transfer_Encoding": "chunked"}


class Rig:
    def __init__(self, stack, store, *options, upstream=None, prefix=""):
        self.store, self.peer = store, None if upstream else stack.enter_context(Scripted())
        started = proxy(upstream or self.peer.url + prefix, store, *options)
        self.url, self.process = stack.enter_context(started)
        client = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.client = stack.enter_context(client)

    def post(self, key="k", path="/", **headers):
        return self.client.post(path, headers=keyed(key, **headers))

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)

    def raw(self, line, *headers, body=""):
        """Returns the status."""
        with self.connect() as connection:
            connection.sendall("\r\n".join([f"{line} HTTP/1.1", *headers, "", body]).encode())
            return int(connection.makefile().readline().split()[1])


@pytest.fixture
def start(stack, new_store):
    return lambda *options, **more: Rig(stack, new_store("sqlite"), *options, **more)


def test_hop_by_hop_and_forwarding_headers(start):
    rig = start()
    hops = ["Keep-Alive: 5", "TE: trailers", "Upgrade: h2c", "Proxy-Authorization: x", "X-Hop: 1"]
    earlier = ["Via: 1.0 edge", "X-Forwarded-For: 192.0.2.7", "Forwarded: for=192.0.2.7"]
    claims = ["X-Forwarded-Host: evil.test", "X_Forwarded_Proto: https", "X_Forwarded_For: ::2"]
    mine = ['Host: shop.test:80";for=x', "Connection: X-Hop, Content-Length", "Content-Length: 2"]
    assert rig.raw("PUT /", *mine, *hops, *earlier, *claims, "X-A: 1", "X-A: 2", body="ab") == 200
    (seen,) = rig.peer.requests
    assert sorted((name.lower(), value) for name, value in seen.headers.items()) == [
        ("content-length", "2"),
        ("forwarded", r'for=192.0.2.7, for=127.0.0.1;host="shop.test:80\";for=x";proto=http'),
        ("host", rig.peer.url.removeprefix("http://")),
        ("via", "1.0 edge, 1.1 onceward"),
        ("x-a", "1"),
        ("x-a", "2"),
        ("x-forwarded-for", "192.0.2.7, 127.0.0.1"),
        ("x-forwarded-host", 'shop.test:80";for=x'),
        ("x-forwarded-proto", "http"),
    ]
    rig.peer.script = [reply(Connection="x-hop", X_Hop=1, Keep_Alive=5, Server="node")]
    assert sorted(rig.post().headers) == ["content-length", "date", "server"]


def test_behind_another_proxy(start):
    rig = start("--preserve-host", "--behind-proxy", "--caller-header=X-User")
    for user, token in ("a1", "a2", "b1"):
        rig.post(Host="shop.test", X_Forwarded_Proto="https", X_User=user, Authorization=token)
    seen = [(r.headers["Host"], r.headers.get_all("X-Forwarded-Proto")) for r in rig.peer.requests]
    assert seen == [("shop.test", ["https"])] * 2


def test_it_talks_to_the_upstream_only(start, stack):
    other, rig = stack.enter_context(Scripted()), start()
    host = other.url.removeprefix("http://")
    odd = "/a/../b%2Fc//d;e?x=%zz&x=|"
    for target in (f"{other.url}/a?b", other.url, f"//{host}/a", odd):
        assert rig.raw(f"GET {target}", f"Host: {host}") == 200
    for line in (f"CONNECT {host}", f"GET @{host}/a", f"GET ftp://{host}/", "GET *"):
        assert rig.raw(line, f"Host: {host}") == 400
    assert [rig.raw("OPTIONS *", "Host: x", f"Max-Forwards: {n}") for n in (0, 2)] == [200, 200]
    assert rig.peer.requests[-1].headers["Max-Forwards"] == "1"
    rig.peer.script = [reply(302, Location=other.url)]
    assert rig.client.get("/moved").headers["location"] == other.url
    targets = [request.target for request in rig.peer.requests]
    assert (targets, other.requests) == (["/a?b", "/", f"//{host}/a", odd, "*", "/moved"], [])


@pytest.mark.parametrize("options", [[], ["--preserve-host"]], ids=str)
def test_an_upstream_with_a_path(start, options):
    rig = start(*options, prefix="/api/")
    assert {rig.raw(f"GET /{up}/admin", "Host: x") for up in ("..", "%2e%2E", "..;")} == {400}
    rig.peer.script = [reply(307, Location=f"{rig.url if options else rig.peer.url}/api/orders/")]
    assert rig.post(path="/orders").headers["location"] == "/orders/"
    assert rig.post(path="/orders/").text == "ok"
    assert [request.target for request in rig.peer.requests] == ["/api/orders", "/api/orders/"]


def test_compressed_bodies_stay_untouched(start):
    rig, packed = start(), gzip.compress(b"x" * 1000)
    rig.peer.script = [reply(201, packed, Content_Encoding="gzip")]
    for _ in range(2):
        headers = keyed("k", Content_Encoding="gzip", Content_Type="application/json")
        with rig.client.stream("POST", "/", content=packed, headers=headers) as response:
            assert b"".join(response.iter_raw()) == packed
            assert response.headers["content-encoding"] == "gzip"
    assert [request.body for request in rig.peer.requests] == [packed]


def test_responses_that_have_no_body(start):
    rig = start()
    rig.peer.script = [
        reply(s, b"", Content_Length=n) for s, n in ((200, 9), (304, 9), (204, None))
    ]
    assert rig.client.head("/").headers["content-length"] == "9"
    assert (rig.client.get("/").status_code, rig.post().status_code) == (304, 204)
    first, second, keyed_ = (request.port for request in rig.peer.requests)
    assert keyed_ not in (first, second)


def test_a_request_without_a_key_streams_both_ways_until_its_client_leaves(start, stack):
    upstream = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    rig = start(upstream=f"http://127.0.0.1:{upstream.getsockname()[1]}")

    def read_up_to(end, marker):
        seen = b""
        while marker not in seen:
            seen += end.recv(1000) or pytest.fail("the connection ended")

    with rig.connect() as client:
        client.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nfirst")
        served = stack.enter_context(upstream.accept()[0])
        served.settimeout(PATIENCE)
        read_up_to(served, b"first")
        client.sendall(b"last")
        read_up_to(served, b"last")
        served.sendall(reply(200, b"5\r\nevent\r\n", **CHUNKED))
        read_up_to(client, b"event")
    assert served.recv(1) == b""


@pytest.mark.parametrize("then", ["closes", "stays", "half closes"])
def test_an_upload_that_is_refused_unread(start, stack, then):
    upstream = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    rig = start(upstream=f"http://127.0.0.1:{upstream.getsockname()[1]}")
    with ThreadPoolExecutor(1) as threads:
        for _ in range(5):
            sent = threads.submit(rig.client.post, "/", content=bytes(20 << 20), headers=keyed("k"))
            served = stack.enter_context(upstream.accept()[0])
            served.recv(100)
            served.sendall(reply(401, Content_Length=None if then == "half closes" else 2))
            if then != "stays":
                served.close() if then == "closes" else served.shutdown(socket.SHUT_WR)
            assert sent.result().status_code == 401
    assert states(rig.store) == {}


def test_an_upload_that_is_accepted_early_arrives_whole(start, stack):
    upstream = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    rig, body = start(upstream=f"http://127.0.0.1:{upstream.getsockname()[1]}"), b"\1" * (20 << 20)
    with ThreadPoolExecutor(1) as threads:
        sent = threads.submit(rig.client.post, "/", content=body, headers=keyed("k"))
        served = stack.enter_context(upstream.accept()[0])
        served.recv(1)
        head = reply(202, X_Large="x" * 30_000)
        for at in range(0, len(head), 1000):
            served.sendall(head[at : at + 1000])
        assert served.makefile("rb").read().count(1) == len(body)
        assert sent.result().status_code == 202


def test_connections_are_kept_for_a_while_and_not_after_an_ambiguous_request(start):
    rig = start()
    assert [rig.client.get("/").text for _ in range(3)] == ["ok"] * 3
    assert len({request.port for request in rig.peer.requests}) < 3
    rig.peer.script = [then_wait(reply())]
    rig.client.get("/")
    assert rig.peer.was_left.wait(PATIENCE)
    with rig.connect() as client:
        framings = b"Content-Length: 3\r\nTransfer-Encoding: chunked"
        client.sendall(b"PUT / HTTP/1.1\r\nHost: x\r\n%s\r\n\r\n1\r\na\r\n0\r\n\r\n" % framings)
        assert client.makefile("rb").read().endswith(b"ok")
    assert (rig.peer.requests[-1].headers["Content-Length"], rig.peer.requests[-1].body) == (
        None,
        b"a",
    )


def test_an_upstream_that_cannot_be_reached_is_not_done(start, stack):
    port = free_port()
    rig = start(upstream=f"http://127.0.0.1:{port}")
    for response in (rig.post(), rig.client.get("/")):
        assert problem_of(response) == (502, "upstream-unreachable")
    peer = stack.enter_context(Scripted(port))
    assert (rig.post().text, peer.keys) == ("ok", ["k"])


def test_a_failed_handshake_is_not_done(start, stack):
    rig = start(upstream=stack.enter_context(Scripted()).url.replace("http", "https"))
    assert (problem_of(rig.post()), states(rig.store)) == ((502, "upstream-unreachable"), {})


def test_an_upstream_that_fails_after_it_got_the_request_is_unknown(start):
    rig = start("--timeout=0.5", "--retry-on=502", "--retry-on=504")
    failures = {
        "lost": (LOST, (502, "upstream-broke-off")),
        "cut": (CUT, (502, "upstream-broke-off")),
        "garbled": (then_hang_up(b"SSH-2.0\r\n\r\n"), (502, "upstream-broke-off")),
        "silent": (then_wait(), (504, "upstream-silent")),
    }
    for key, (action, answer) in failures.items():
        rig.peer.script = [action]
        assert problem_of(rig.post(key)) == answer
        assert problem_of(rig.post(key)) == (500, "outcome-unknown")
    rig.peer.script = [then_hang_up(reply(200, b"1\r\na\r\n", **CHUNKED)), reply(502)]
    with pytest.raises(httpx.RemoteProtocolError):
        rig.post("stream")
    assert rig.post("listed").status_code == 502
    assert states(rig.store) == dict.fromkeys([*failures, "stream"], "unknown")


def held(rig, stack):
    """Starts a keyed request that the upstream holds. Gives its future, and what releases it."""
    release = threading.Event()
    rig.peer.script = [lambda handler: release.wait() and handler.wfile.write(reply(201))]
    future = stack.enter_context(ThreadPoolExecutor(1)).submit(rig.post)
    stack.callback(release.set)
    until(lambda: rig.peer.requests)
    return future, release


def is_refusing(rig):
    try:
        rig.connect().close()
    except ConnectionError:
        return True


def test_it_drains_on_sigterm(start, stack):
    rig = start()
    future, release = held(rig, stack)
    rig.process.send_signal(signal.SIGTERM)
    until(lambda: is_refusing(rig))
    release.set()
    assert (future.result().status_code, rig.process.wait(PATIENCE)) == (201, 0)
    assert replayed(Rig(stack, rig.store).post())


@pytest.mark.parametrize(
    ("option", "number"), [("--drain=0.1", signal.SIGTERM), ("--lease=0.3", signal.SIGKILL)]
)
def test_a_request_that_outlasts_its_proxy_is_unknown(start, stack, option, number):
    rig = start(option)
    held(rig, stack)
    rig.process.send_signal(number)
    rig.process.wait(PATIENCE)
    assert problem_of(Rig(stack, rig.store).post()) == (500, "outcome-unknown")


def test_it_listens_on_loopback_only(start):
    assert start().url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--upstream localhost:3000", "such as http://"),
        ("--upstream http://localhost:99999", "such as http://"),
        ("--upstream http://user:secret@localhost", "no login"),
        ("--upstream http://localhost:8700", "own address"),
        ("--upstream http://localhost --lease 0", "--lease must be more than 0"),
        ("--upstream http://localhost --port {taken}", "already in use"),
    ],
)
def test_bad_options(stack, options, cause):
    taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    arguments = ["proxy", "--store", "sqlite://", *options.format(taken=taken).split()]
    with pytest.raises(ConfigurationError, match=cause) as raised:
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "secret" not in str(raised.value)
