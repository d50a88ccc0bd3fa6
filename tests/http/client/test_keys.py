"""Which key a client's request gets, also inside `@retrying`."""

import itertools
import uuid

import httpx
import pytest

from onceward import BodyConsumed, InvalidKey, KeyReused
from onceward.http.client import key_of
from onceward.retry import retrying
from tests.http.client.libraries import NETWORK
from tests.support.scripted import LOST, reply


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
