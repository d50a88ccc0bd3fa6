"""The clients' options, inner transports and optional libraries."""

import pickle
import subprocess
import sys

import httpx
import httpx2
import pytest

from onceward import ConfigurationError
from onceward.http.client import AsyncRetryTransport, RetryAdapter, RetryTransport
from tests.http.client.libraries import AsyncHttpx2, Httpx, Httpx2, Requests
from tests.support.scripted import LOST, problem, reply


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


def test_a_session_can_be_pickled(stack, peer):
    session, peer.script = pickle.loads(pickle.dumps(Requests(stack, delay=0).session)), [LOST]
    assert stack.enter_context(session).post(peer.url).text == "ok"


@pytest.mark.parametrize("kind", [RetryTransport, AsyncRetryTransport, RetryAdapter])
def test_bad_options(kind):
    for options in ({"budget": 0}, {"new_key": "abc"}, {"header": "a b"}):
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
