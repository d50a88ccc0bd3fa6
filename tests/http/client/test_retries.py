"""What the clients retry, when, and within which budget."""

import asyncio
import gzip
import pickle
import ssl
import subprocess
import time
from email.utils import formatdate

import httpx
import httpx2
import pytest
import requests

from onceward.http.client import AsyncRetryTransport, decisions, key_of
from onceward.runtime.flow import Step
from tests.http.client.libraries import NETWORK, AsyncHttpx, AsyncHttpx2, Httpx, Httpx2, Requests
from tests.support.scripted import CUT, LOST, Scripted, problem, reply, then_wait
from tests.support.servers import free_port
from tests.support.waiting import PATIENCE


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
