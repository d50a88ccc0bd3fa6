"""The httpx transports and the requests adapter: one suite, against a real server."""

import asyncio
import contextvars
import gzip
import io
import itertools
import os
import pickle
import ssl
import subprocess
import sys
import time
import uuid
from email.utils import formatdate

import httpx
import httpx2
import pytest
import requests

from onceward import BodyConsumed, ConfigurationError, InvalidKey, KeyReused
from onceward.http.client import (
    AsyncRetryTransport,
    RetryAdapter,
    RetryTransport,
    bodies,
    decisions,
    key_of,
)
from onceward.retry import retrying
from onceward.runtime.flow import Step
from tests.support.scripted import CUT, LOST, Scripted, problem, reply, then_wait
from tests.support.servers import free_port
from tests.support.waiting import PATIENCE

NETWORK = (httpx.TransportError, httpx2.TransportError, requests.RequestException)


class Httpx:
    lib = httpx

    def __init__(self, stack, **options):
        transport = RetryTransport(**options)
        self.client = stack.enter_context(
            self.lib.Client(transport=transport, follow_redirects=True)
        )

    def send(self, url, method="POST", body=None, timeout=PATIENCE, **more):
        return self.client.request(method, url, content=body, timeout=timeout, **more)

    def resend(self, request):
        return self.client.send(request)

    def stream(self, url):
        with self.client.stream("POST", url) as response:
            return response.status_code, b"".join(response.iter_bytes())


class AsyncHttpx:
    lib = httpx

    def __init__(self, stack, **options):
        self.run = stack.enter_context(asyncio.Runner()).run
        transport = AsyncRetryTransport(**options)
        self.client = self.lib.AsyncClient(transport=transport, follow_redirects=True)
        stack.callback(lambda: self.run(self.client.aclose()))

    def send(self, url, method="POST", body=None, timeout=PATIENCE, **more):
        async def chunks():
            for chunk in body:
                yield chunk

        content = body if isinstance(body, bytes | None) else chunks()
        sending = self.client.request(method, url, content=content, timeout=timeout, **more)
        return self.run(sending, context=contextvars.copy_context())

    def resend(self, request):
        return self.run(self.client.send(request))

    def stream(self, url):
        async def read():
            async with self.client.stream("POST", url) as response:
                return response.status_code, b"".join([c async for c in response.aiter_bytes()])

        return self.run(read())


class Httpx2(Httpx):
    lib = httpx2


class AsyncHttpx2(AsyncHttpx):
    lib = httpx2


class Requests:
    def __init__(self, stack, **options):
        self.session = stack.enter_context(requests.Session())
        self.session.trust_env = False
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, RetryAdapter(**options))

    def send(self, url, method="POST", body=None, timeout=PATIENCE, **more):
        return self.session.request(method, url, data=body, timeout=timeout, **more)

    def resend(self, request):
        return self.session.send(request)

    def stream(self, url):
        with self.session.post(url, stream=True) as response:
            return response.status_code, b"".join(response.iter_content(1))


@pytest.fixture(params=[Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Requests])
def make(request, stack):
    return lambda **options: request.param(stack, **{"delay": 0} | options)


@pytest.fixture
def peer(stack):
    return stack.enter_context(Scripted())


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were asked for. None is taken."""
    asked = []

    def pause(seconds):
        asked.append(seconds)
        return Step(time.sleep, asyncio.sleep, (0,))

    monkeypatch.setattr(decisions, "pause", pause)
    return asked


def test_each_request_has_one_key_on_all_its_attempts(make, peer):
    client, peer.script = make(), [LOST, reply(503), reply(), LOST]
    first, second = client.send(peer.url, body=b"a"), client.send(peer.url, "PATCH", b"a")
    assert peer.keys == [key_of(first)] * 3 + [key_of(second)] * 2
    assert uuid.UUID(key_of(first)) != uuid.UUID(key_of(second))
    assert (first.text, {request.body for request in peer.requests}) == ("ok", {b"a"})


def test_the_callers_key_is_kept_and_new_key_makes_the_others(make, peer):
    client, peer.script = make(new_key=itertools.count(1).__next__), [LOST]
    client.send(peer.url, headers={"idempotency-key": "mine"})
    client.send(peer.url)
    assert peer.keys == ["mine", "mine", "1"]
    for bad in (None, "", "a\r\nX: 1", "k" * 256):
        with pytest.raises(InvalidKey, match="new_key"):
            make(new_key=lambda bad=bad: bad).send(peer.url)


def test_a_method_without_a_key_is_retried_only_if_it_is_idempotent(make, peer):
    client = make(methods=["PUT"], header="X-Once")
    for method, attempts, has_key in (("GET", 2, False), ("PUT", 2, True), ("POST", 1, False)):
        peer.script, peer.requests = [reply(503)], []
        client.send(peer.url, method)
        assert ["X-Once" in r.headers for r in peer.requests] == [has_key] * attempts


def test_which_replies_are_retried(make, peer):
    running = problem(409, "in-progress").partition(b"\r\n\r\n")[2]
    as_problem = {"Content_Type": "application/problem+json"}
    zipped = reply(409, gzip.compress(running), Content_Encoding="gzip", **as_problem)
    passing = [*map(reply, (408, 429, 502, 503, 504)), problem(409, "in-progress"), zipped]
    final = [
        *map(reply, (201, 400, 401, 409, 422, 500, 501)),
        problem(409, "out-of-stock"),
        problem(422, "key-reused"),
        problem(500, "outcome-unknown"),
        problem(502, "outcome-unknown"),
        reply(409, b"[" * 9999, **as_problem),
    ]
    client = make()
    for answer in [LOST, CUT, *passing, *final]:
        peer.script, peer.requests = [answer], []
        response = client.send(peer.url)
        assert len(peer.requests) == (1 if answer in final else 2), answer
        assert answer.endswith(response.content) if answer in final else response.text == "ok"


@pytest.mark.parametrize("status", [408, 409, 429, 502, 503, 504])
def test_a_replayed_answer_is_never_retried(make, peer, status):
    peer.script = [LOST, reply(status, b"stored", Idempotent_Replayed="true", Retry_After=0)]
    response = make().send(peer.url)
    assert (response.status_code, response.text, len(peer.requests)) == (status, "stored", 2)


def test_another_servers_409_is_retried_if_the_key_may_still_be_running(make, peer):
    client, busy = make(), reply(409, b'{"error": {"code": "idempotency_key_in_use"}}')
    for script, status in (
        ([reply(409, Retry_After=0)], 200),
        ([LOST, busy, busy], 200),
        ([CUT, busy], 200),
        ([reply(504), busy], 200),
        ([busy], 409),
        ([reply(429), busy], 409),
        ([LOST, busy, busy, busy, busy], 409),
    ):
        peer.script, peer.requests = list(script), []
        assert client.send(peer.url).status_code == status, script
        assert peer.keys == peer.keys[:1] * (len(script) + (status == 200))


def test_a_409_follows_a_lost_attempt_of_an_earlier_send_of_its_key(make, peer):
    client, peer.script = make(attempts=2), [LOST, LOST, reply(409)]
    with pytest.raises(NETWORK) as raised:
        client.send(peer.url)
    assert client.send(peer.url, headers={"Idempotency-Key": key_of(raised.value)}).text == "ok"
    assert len(peer.requests) == 4


def test_a_refused_connection_is_no_lost_attempt(make, stack, monkeypatch):
    def start_the_server(_):
        peers.append(stack.enter_context(Scripted(port)))
        peers[0].script = [reply(409)]
        return Step(time.sleep, asyncio.sleep, (0,))

    port, peers = free_port(), []
    monkeypatch.setattr(decisions, "pause", start_the_server)
    assert make().send(f"http://127.0.0.1:{port}").status_code == 409


def test_a_real_conflict_after_a_lost_attempt_is_not_retried_for_ever(make, peer, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_LOST_ATTEMPT_TIME", 0)
    for options, status in (({}, 409), ({"deadline": PATIENCE}, 200)):
        peer.script = [LOST, reply(409)]
        assert make(attempts=None, **options).send(peer.url).status_code == status


def test_a_time_out_is_retried(make, peer):
    peer.script = [then_wait(), then_wait(reply(200, b"ha", Content_Length=4))]
    assert make(attempts=9).send(peer.url, timeout=0.3).text == "ok"
    assert len(set(peer.keys)) == 1


def test_a_stream_is_not_read_ahead_or_retried_once_it_flows(make, peer):
    client, peer.script = make(), [reply(503), problem(409, "in-progress"), CUT]
    with pytest.raises(NETWORK):
        client.stream(peer.url)
    assert len(peer.requests) == 3
    peer.script = [reply(409, b"sold out")]
    assert client.stream(peer.url) == (409, b"sold out")


def test_a_reply_that_is_cut_every_time(make, peer):
    peer.usual = lambda _: CUT
    with pytest.raises(NETWORK) as raised:
        make(attempts=3).send(peer.url)
    assert peer.keys == [key_of(raised.value)] * 3


@pytest.mark.parametrize("kind", [Httpx, AsyncHttpx, Httpx2, AsyncHttpx2])
def test_httpx_never_turns_a_status_that_hooks_have_seen_into_a_failure(kind, stack, peer):
    client, peer.script = kind(stack, delay=0), [CUT, reply(500), CUT, reply(201, X_Try=2)]
    with pytest.raises(kind.lib.RemoteProtocolError):
        client.send(peer.url)
    response = client.send(peer.url)
    assert (response.status_code, response.headers["x-try"], response.text) == (201, "2", "ok")
    assert response.elapsed
    assert isinstance(response, kind.lib.Response)
    assert pickle.loads(pickle.dumps(response)).text == "ok"


def test_after_giving_up_the_key_is_there_to_try_again(make, peer):
    client, peer.script = make(attempts=2), [LOST, LOST, reply(503), reply(503, b"busy")]
    with pytest.raises(NETWORK) as raised:
        client.send(peer.url, body=iter([b"a", b"b"]))
    assert key_of(raised.value) in raised.value.__notes__[0]
    refused = client.resend(raised.value.request)
    assert (refused.status_code, refused.text) == (503, "busy")
    assert client.resend(refused.request).text == "ok"
    assert [(r.key, r.body) for r in peer.requests] == [(key_of(refused), b"ab")] * 5
    assert key_of(ValueError()) is key_of(httpx.ReadError("")) is None


def test_a_server_that_is_down(make, pauses):
    with pytest.raises(NETWORK) as raised:
        make().send(f"http://127.0.0.1:{free_port()}")
    assert (len(pauses), bool(key_of(raised.value))) == (4, True)


def test_retry_after(make, peer, pauses):
    def waited(client, value, **headers):
        peer.script = [reply(429, Retry_After=value, **headers)]
        pauses.clear()
        return client.send(peer.url).status_code == 200 and pauses[0]

    usual, skewed = make(), {"Date": "Sun, 06 Nov 1994 08:49:30 GMT"}
    assert waited(usual, 7) == 7
    assert waited(usual, "Sun, 06 Nov 1994 08:49:37 GMT", **skewed) == 7
    assert waited(usual, "Sun Nov  6 08:49:37 1994", **skewed) == 7
    assert 20 < waited(usual, formatdate(time.time() + 40, usegmt=True)) <= 40
    for useless in ("soon", "-5", "nan", formatdate(0, usegmt=True)):
        assert waited(usual, useless) is not False
        assert pauses == [0]
    assert waited(usual, 3600) is waited(usual, "9" * 5000) is waited(make(deadline=5), 7) is False
    assert waited(make(deadline=7200), 3600) == 3600
    assert 7 < waited(make(delay=1), 7) <= 8
    assert waited(make(deadline=60, delay=100, backoff="fixed"), 7) == 7


def test_the_deadline_ends_an_attempt_that_has_no_time_out(make, peer):
    peer.usual = lambda _: then_wait()
    with pytest.raises((httpx.TimeoutException, httpx2.TimeoutException, requests.Timeout)):
        make(deadline=0.3, attempts=None).send(peer.url, timeout=None)


def test_a_body_that_can_be_read_once_is_sent_whole_again(make, peer):
    client, large = make(), os.urandom(3 << 20)
    for body, whole in (
        ((part for part in (b"a", b"", b"b")), b"ab"),
        (iter([large[:100], large[100:]]), large),
        (io.BytesIO(b"file"), b"file"),
    ):
        peer.script, peer.requests = [LOST, reply(503)], []
        client.send(peer.url, body=body)
        assert [request.body for request in peer.requests] == [whole] * 3


def test_an_upload_that_is_cut_halfway_goes_on_where_it_stopped(make, stack):
    class Impatient(Scripted):
        def verify_request(self, request, _):
            is_first, self.met = not hasattr(self, "met"), True
            return not (is_first and request.recv(100))

    peer, parts = stack.enter_context(Impatient()), [os.urandom(1 << 20) for _ in range(24)]
    make().send(peer.url, body=iter(parts))
    assert [request.body == b"".join(parts) for request in peer.requests] == [True]


def test_a_file_field_is_sent_again(make, peer):
    class Unseekable(io.RawIOBase):
        read = io.BytesIO(b"the scan").read

    peer.script = [LOST]
    make().send(peer.url, files={"scan": ("scan.png", Unseekable())})
    first, second = (request.body for request in peer.requests)
    assert b"the scan" in first == second


def test_a_body_that_was_not_kept_is_not_sent_again(make, peer, monkeypatch):
    def broken():
        yield b"half"
        raise ConnectionResetError

    client = make()
    with pytest.raises((ConnectionResetError, *NETWORK)):
        client.send(peer.url, body=broken())
    assert peer.requests == []

    monkeypatch.setattr(bodies, "MAX_KEPT", 5)
    peer.script = [reply(503)]
    refused = client.send(peer.url, body=iter([b"1234", b"5678"]))
    with pytest.raises(BodyConsumed):
        client.resend(refused.request)
    assert (refused.status_code, [r.body for r in peer.requests]) == (503, [b"12345678"])


def test_a_discarded_response_gives_its_connection_back(peer, stack):
    endless = then_wait(reply(503, b"1\r\na\r\n", Content_Length=None, Transfer_Encoding="chunked"))
    one = httpx.Limits(max_connections=1)
    for client in (
        Httpx(stack, transport=httpx.HTTPTransport(limits=one), delay=0),
        AsyncHttpx(stack, transport=httpx.AsyncHTTPTransport(limits=one), delay=0),
        Httpx2(stack, transport=httpx2.HTTPTransport(limits=one), delay=0),
        AsyncHttpx2(stack, transport=httpx2.AsyncHTTPTransport(limits=one), delay=0),
        Requests(stack, adapter=requests.adapters.HTTPAdapter(1, 1, pool_block=True), delay=0),
    ):
        peer.script = [endless, reply(503), reply(503, bytes(1 << 17))]
        peer.was_left.clear()
        assert client.stream(peer.url) == (200, b"ok")
        assert peer.was_left.wait(PATIENCE)


def test_the_budget_stops_retries_in_an_outage_and_successes_refill_it(make, peer):
    def attempts(*script):
        peer.script, peer.requests = list(script), []
        client.send(peer.url)
        return len(peer.requests)

    client, down = make(budget=6), [reply(503)] * 5
    assert [attempts(*down[:4]) for _ in range(10)] == [5] * 10  # each gives its retries back
    assert [attempts(*down) for _ in range(4)] == [5, 5, 1, 1]
    assert [attempts(reply(500)) for _ in range(9)] + [attempts(*down)] == [1] * 10
    assert [attempts() for _ in range(5)] + [attempts(*down)] == [1] * 5 + [5]
    assert attempts(*[problem(409, "in-progress")] * 4) == 5
    with Scripted() as other:
        other.script = [LOST]
        assert client.send(other.url).text == "ok"
    client = make(budget=None)
    assert [attempts(*down) for _ in range(15)] == [5] * 15


@pytest.mark.parametrize("is_down", [False, True])
async def test_the_budget_with_many_requests_at_once(is_down):
    keys = []

    def answer(request):
        keys.append(request.headers["Idempotency-Key"])
        return httpx.Response(503 if is_down or keys.count(keys[-1]) == 1 else 200)

    transport = AsyncRetryTransport(httpx.MockTransport(answer), delay=0.01)
    async with httpx.AsyncClient(transport=transport) as client:
        responses = await asyncio.gather(*(client.post("http://shop.test") for _ in range(300)))
    assert {response.status_code for response in responses} == {503 if is_down else 200}
    assert 330 <= len(keys) <= 300 + 30 * 4 if is_down else len(keys) == 600


def test_inside_retrying_the_outer_retry_repeats_no_key(make, peer):
    client, plans = make(attempts=1), [["a", "a", "b"], ["b", "a", "a", "c"]]

    @retrying(on=ValueError, delay=0)
    def checkout():
        for name in plans.pop(0):
            client.send(peer.url, body=iter([name.encode()]))
        client.send(f"{peer.url}/scans", files={"scan": ("scan.png", b"x")})
        peer.script = [reply(503)]  # so that its key may go to one with a later timestamp
        client.send(f"{peer.url}/mail", json={"at": len(plans)})
        if plans:
            raise ValueError

    checkout()
    plans.append(["a"])
    checkout()
    names = list(dict.fromkeys(peer.keys))
    assert [names.index(key) for key in peer.keys] == [0, 1, 2, 3, 4, 2, 0, 1, 5, 3, 4, 6, 7, 8]
    assert peer.requests[0].body == b"a"


def test_inside_retrying_senders_are_told_apart_and_a_new_token_is_no_new_request(make, peer):
    client, plans = make(attempts=1), [["a x", "b x", "a y"], ["b x", "c y"]]
    peer.script = [reply(), reply(), reply(401)]

    @retrying(on=ValueError, delay=0)
    def pay_out():
        for account, body in map(str.split, plans.pop(0)):
            client.send(peer.url, body=body.encode(), headers={"Stripe-Account": account})
        if plans:
            raise ValueError

    pay_out()
    assert [peer.keys.index(key) for key in peer.keys] == [0, 1, 2, 1, 2]


@pytest.mark.parametrize(
    "request_for",
    [
        lambda who: {"json": {"payee": who}},
        lambda who: {"body": iter([who.encode()])},
        lambda who: {"params": {"payee": who}},
        lambda who: {"headers": {"X-Payee": who}},
        lambda who: {"headers": {"Stripe-Account": who}},
        lambda who: {"headers": {"Authorization": f"Bearer {who}"}},
        lambda who: {"headers": {"Cookie": f"theme=dark; session={who}"}},
    ],
    ids=["body", "stream", "query", "header", "account", "token", "cookie"],
)
def test_inside_retrying_a_key_that_succeeded_goes_to_no_other_request(make, peer, request_for):
    client, todo = make(), ["alice", "bob"]

    def payroll(key_for):
        while todo:
            given = request_for(todo[0])
            headers = given.pop("headers", {}) | key_for(todo[0])
            client.send(peer.url, headers=headers, **given)
            if todo.pop(0) == "alice":
                raise ValueError

    with pytest.raises(KeyReused, match="explicit key, in its Idempotency-Key header"):
        retrying(on=Exception, delay=0)(payroll)(lambda _: {})
    assert (len(peer.requests), todo) == (1, ["bob"])
    todo.insert(0, "alice")
    retrying(on=ValueError, delay=0)(payroll)(lambda who: {"Idempotency-Key": who})
    assert peer.keys[1:] == ["alice", "bob"]


def test_inside_retrying_a_lost_request_keeps_its_key_through_a_new_timestamp(make, peer):
    client, stamps, peer.script = make(attempts=1), itertools.count(), [LOST]
    retrying(on=NETWORK, delay=0)(lambda: client.send(peer.url, json={"at": next(stamps)}))()
    assert peer.keys == peer.keys[:1] * 2


def test_inside_retrying_a_cookie_that_the_response_set_makes_no_other_request(make, peer):
    client = make()
    expires = "Expires=Wed, 21 Oct 2099 07:28:00 GMT"
    peer.usual = lambda _: reply(
        Set_Cookie=f"a={len(peer.keys)}; {expires}\r\nSet-Cookie: b={len(peer.keys)}"
    )

    @retrying(on=ValueError, delay=0)
    def checkout():
        client.send(peer.url)
        if len(peer.keys) < 3:
            raise ValueError

    checkout()
    assert [r.headers["Cookie"] for r in peer.requests] == [None, "a=1; b=1", "a=2; b=2"]
    assert peer.keys == peer.keys[:1] * 3


@pytest.mark.parametrize("first", [LOST, reply()], ids=["lost", "answered"])
def test_inside_retrying_a_spent_body_is_not_sent_empty(make, peer, first):
    client, body, peer.script = make(attempts=1), iter([b"the scan"]), [first]

    def upload():
        client.send(peer.url, body=body)
        raise ValueError

    with pytest.raises(BodyConsumed, match="inside the retried function"):
        retrying(on=(*NETWORK, ValueError), delay=0)(upload)()
    assert [request.body for request in peer.requests] == [b"the scan"]


@pytest.mark.parametrize("kind", [Httpx, Httpx2])
def test_an_inner_transport_that_reads_its_responses(kind, peer, stack):
    class Logging(kind.lib.HTTPTransport):
        def handle_request(self, request):
            (response := super().handle_request(request)).read()
            return response

    client = kind(stack, transport=Logging(), delay=0)
    peer.script = [reply(503), problem(409, "in-progress"), problem(409, "sold-out")]
    assert "sold-out" in client.send(peer.url, timeout=2).text
    assert (client.send(peer.url, timeout=2).text, len(peer.requests)) == ("ok", 4)


def test_key_of_knows_the_header(make, peer):
    response = make(header="X-Once").send(peer.url, headers={"X-Once": b"abc"})
    assert key_of(response) == "abc"


def test_a_redirect_keeps_the_body_and_gets_a_key_for_its_path(make, peer):
    client, moves = make(), [reply(307, Location="/old/"), reply(308, Location="/new"), LOST]
    peer.script = [*moves]
    moved = client.send(f"{peer.url}/old", body=iter([b"a"]))
    peer.script = [*moves]
    client.resend(moved.history[0].request)
    peer.script = [*moves]
    client.send(f"{peer.url}/old", body=b"a", headers={"Idempotency-Key": key_of(moved)})
    old, new = peer.keys[0], peer.keys[2]
    assert (peer.keys, old == new) == ([old, old, new, new] * 3, False)
    assert {request.body for request in peer.requests} == {b"a"}


def test_an_untrusted_certificate_is_not_retried(make, stack, pauses, tmp_path):
    pem, subject = tmp_path / "server.pem", ["-subj", "/CN=shop.test"]
    options = ["-x509", "-nodes", "-newkey", "ed25519", "-keyout", pem, "-out", pem, *subject]
    subprocess.run(["openssl", "req", *options], check=True, capture_output=True)
    context, peer = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Scripted()
    context.load_cert_chain(pem)
    peer.socket = context.wrap_socket(peer.socket, server_side=True)
    with peer, pytest.raises(NETWORK, match="CERTIFICATE_VERIFY_FAILED"):
        make().send(peer.url.replace("http", "https"))
    assert pauses == []


def test_a_session_can_be_pickled(stack, peer):
    session, peer.script = pickle.loads(pickle.dumps(Requests(stack, delay=0).session)), [LOST]
    assert stack.enter_context(session).post(peer.url).text == "ok"


@pytest.mark.parametrize("kind", [RetryTransport, AsyncRetryTransport, RetryAdapter])
def test_bad_options(kind):
    for options in ({"budget": 0}, {"new_key": "abc"}, {"header": "a b"}, {"verify": False}):
        with pytest.raises(ConfigurationError, match=next(iter(options))):
            kind(**options)
    with pytest.raises(ConfigurationError, match="not int"):
        kind(5)


def test_an_inner_transport_of_the_other_library_is_refused_before_anything_is_sent(stack, peer):
    for client in (
        Httpx(stack, transport=httpx2.HTTPTransport()),
        AsyncHttpx2(stack, transport=httpx.AsyncHTTPTransport()),
    ):
        with pytest.raises(ConfigurationError, match=rf"such as {client.lib.__name__}\."):
            client.send(peer.url)
    assert peer.requests == []


@pytest.mark.parametrize(
    "program",
    [
        "import httpx; run(httpx); assert not {'requests', 'httpx2'} & sys.modules.keys()",
        "import httpx2; httpx2.alias_httpx(); run(httpx2)",
    ],
    ids=["httpx needs no other library", "httpx2 standing in for httpx"],
)
def test_a_program_with_one_library(program, peer):
    run = f"""import sys
def run(lib):
    from onceward.http.client import RetryTransport
    lib.Client(transport=RetryTransport(delay=0)).post({peer.url!r}).raise_for_status()
"""
    peer.script = [LOST]
    subprocess.run([sys.executable, "-c", run + program], check=True)
    assert peer.keys == peer.keys[:1] * 2
