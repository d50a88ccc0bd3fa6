"""A client sends the whole body again at each attempt."""

import io
import os

import pytest

from onceward import BodyConsumed
from onceward.http.client import bodies
from tests.http.client.libraries import NETWORK
from tests.support.scripted import LOST, Scripted, reply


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

    monkeypatch.setattr(bodies, "MAX_BUFFERED_BYTES", 5)
    peer.script = [reply(503)]
    refused = client.send(peer.url, body=iter([b"1234", b"5678"]))
    with pytest.raises(BodyConsumed):
        client.resend(refused.request)
    assert (refused.status_code, [r.body for r in peer.requests]) == (503, [b"12345678"])
