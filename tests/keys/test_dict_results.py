"""A subclass of dict is replayed with its data, and without its client's credentials."""

import collections
import sqlite3
from contextlib import closing
from datetime import date
from types import SimpleNamespace

import pytest
import stripe
from werkzeug.datastructures import MultiDict

from onceward import idempotent
from tests.keys.replays import RECEIPT, Page, exactly, numbers, replay_of, replay_of_stored


class Resource(dict):
    """As SDKs write them."""

    def __init__(self, values, *, api_key):
        super().__init__(values)
        vars(self).update(api_key=api_key, _bearer=api_key, client=Page([api_key]))
        vars(self).update(request_id="req_1", _unsaved=set())

    def __getattr__(self, name):
        return self[name] if name in self else super().__getattribute__(name)

    def __setitem__(self, name, value):
        raise TypeError("it is read-only")


class Attributes(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


class Ordered(collections.OrderedDict):
    pass


@pytest.mark.parametrize(
    "value",
    [
        Resource({"id": "ch_1", 2: Resource({"id": ""}, api_key="k")}, api_key="k"),
        Attributes(id="ch_1"),
        Ordered(b=1, a=2),
        MultiDict([("a", 1), ("a", 2)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_dict_subclasses(value):
    replayed = replay_of(value)
    assert (exactly(replayed), replayed) == (exactly(value), value)
    assert getattr(replayed, "id", None) == value.get("id")


class Answer(dict):
    __slots__ = ("__dict__", "empty", "status")


def answer(**attributes):
    value = Answer(id="cs_123456789")
    for name, part in attributes.items():
        setattr(value, name, part)
    return value


def test_a_dict_subclass_keeps_its_data_attributes(caplog):
    data = {
        "checkout_url": "https://pay.test/cs_123456789?for=a@b.test",
        "session_id": "cs_123456789",
        "author": "bob",
        "keyboard": {"monkey": [1]},
        "tags": ["key", "x"],
        "created": date(2025, 1, 1),
        "receipt": RECEIPT,
        "page": SimpleNamespace(number=1),
        "has_token": True,
        "api_key": None,
        "_count": 2,
    }
    replayed = replay_of(answer(status=201, inner=answer(note="n"), **data))
    assert (replayed.status, vars(replayed).pop("inner").note, vars(replayed)) == (201, "n", data)
    assert not caplog.records


@pytest.mark.parametrize(
    "attributes",
    [
        {"bearer": "sk_live_1"},
        {"APIKey": "sk_live_1"},
        {"accesstoken": b"sk_live_1"},
        {"credentials": ["sk_live_1"]},
        {"_k": ["sk_live_1"]},
        {"headers": {"Authorization": "sk_live_1"}},
        {"headers": [(b"x-api-key", b"sk_live_1")]},
        {"header": "Bearer sk_live_1"},
        {"url": "https://sk_live_1@pay.test"},
        {"url": "https://pay.test?api_key=sk_live_1"},
        {"inner": answer(token="sk_live_1")},
        {"token": "sk_live_1", "url": "https://pay.test/sk_live_1"},
        {"client": object()},
        {"hooks": collections.defaultdict(lambda: 1)},
    ],
    ids=",".join,
)
def test_attributes_that_are_left_out_are_named_once(attributes, caplog):
    @idempotent("sqlite://", key="key")
    def pay(key):
        return answer(note="n", **attributes)

    for key in (next(numbers), next(numbers)):
        pay(key)
        assert vars(pay(key)) == {"note": "n"}
    (warning,) = caplog.messages
    assert warning.endswith(": " + ", ".join(f"Answer.{name}" for name in attributes))
    assert "sk_live_1" not in warning


def test_an_attribute_that_leads_back_to_its_object_is_left_out(caplog):
    parent = answer()
    parent["lines"] = [answer(parent=parent, note="n") for _ in range(3)]
    assert [vars(line) for line in replay_of(parent)["lines"]] == [{"note": "n"}] * 3
    assert "Answer.parent" in caplog.text


def test_attributes_that_need_an_unloaded_class_are_named(new_store, caplog):
    state = {"items": [["id", 1]], "attributes": {"note": "n"}}
    tree = {"$": "dict subclass", "class": "gone.Gone", "v": state}
    assert replay_of_stored(new_store("sqlite"), tree) == {"id": 1}
    assert "Gone.note" in caplog.text


def test_a_dict_subclass_that_needs_private_state_replays_as_a_dict(caplog):
    class Prefixed(dict):
        def __getitem__(self, key):
            return self._prefix and super().__getitem__(key)

    value = Prefixed(a=1)
    value._prefix, value.note = "p", "n"
    assert exactly(replay_of(value)) == exactly({"a": 1})
    assert "Prefixed._prefix, Prefixed.note" in caplog.text


def test_an_sdks_credentials_are_not_stored(new_store):
    store = new_store("sqlite")
    resource = Resource({"id": "ch_1"}, api_key="sk_test_1")
    data = {"id": "ch_1", "object": "charge", "description": "", "outcome": {"type": "authorized"}}
    charge = stripe.Charge.construct_from(data, "sk_test_1", stripe_account="acct_1")
    ours, theirs, outcome = replay_of([resource, charge, charge.outcome], store=store)
    assert (ours.request_id, ours._unsaved) == ("req_1", set())
    assert (theirs, theirs.stripe_account, outcome) == (charge, "acct_1", charge.outcome)
    with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as db:
        (result,) = db.execute("SELECT result FROM onceward_keys").fetchone()
    assert (b"ch_1" in result, b"sk_test_1" in result) == (True, False)
