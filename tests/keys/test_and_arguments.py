"""Which calls are the same call."""

import enum
import itertools
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.orm import Session
from starlette.datastructures import MultiDict

import onceward
from onceward import idempotent
from onceward.keys.fingerprint import canonical
from tests.support.stores import records

numbers = itertools.count()
NEAR_TWINS = ["x", "X", "x ", " x", "x\0", "x\\x00", "é", "e\u0301", "e", "ß", "ss", "😀", "😁"]
NEAR_TWINS += ["\ud800", "\\xed\\xa0\\x80", "{a}b", "{a}c", "%", "a:b", "k" * 8191, "k" * 8192]
TEXTS = st.text(st.characters(exclude_categories=()), min_size=1) | st.sampled_from(NEAR_TWINS)


def guard(store="sqlite://", **options):
    return idempotent(store, name=f"n{next(numbers)}", **{"key": "key", **options})


def counting(store="sqlite://"):
    return guard(store)(lambda key, value=None: next(numbers))


def test_keys_are_told_apart_exactly(store):
    def check(keys):
        call = counting(store)
        first, again = ([call(key) for key in keys] for _ in range(2))
        assert (len(set(first)), again) == (len(keys), first)

    check([*NEAR_TWINS, b"\xff", b"\xfe", ("a", "b"), ("a:b",), ("a", "b", 1), ("a", "b:1")])
    given(st.lists(TEXTS, unique=True, max_size=3))(check)()


class Kind(enum.IntEnum):
    ANSWER = 42


def test_keys_compare_as_text():
    call, id_ = counting(), uuid.uuid4()
    assert call(42) == call("42") == call(b"42") == call(Kind.ANSWER) != call("042")
    assert call(id_) == call(str(id_))
    assert call(("t", 1)) == call(("t", "1"))


def test_names_and_keys_cannot_run_together():
    def call(name, key):
        return idempotent("sqlite://", key="key", name=name)(lambda key: next(numbers))(key)

    assert call("a:b", "c") != call("a", "b:c")


@pytest.mark.parametrize(
    "key", [None, "", b"", (), ("a", None), 1.5, True, ["a"], "k" * 8193, 10**9000], ids=range(10)
)
def test_a_bad_key_claims_nothing(key, new_store):
    store = new_store("sqlite")
    with pytest.raises(onceward.InvalidKey, match="key"):
        counting(store)(key)
    assert records(store) == []


@dataclass
class Charge:
    cents: int


@dataclass
class Refund:
    cents: int


class Tipped(Charge):
    def __init__(self, cents, tip):
        self.cents, self.tip = cents, tip


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([1, 100], (1.0, Decimal("1.00E2"))),
        (Decimal("0.10"), 0.1),
        (2**70, Decimal(2**70)),
        ({1, "a"}, frozenset({"a", 1})),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
        (Login(password="a"), Login(password="a")),
    ],
)
def test_equal_arguments(one, other):
    call = counting()
    assert call("k", one) == call("k", other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, True),
        (1, "1"),
        ("a", b"a"),
        (None, 0),
        (["ab"], ["a", "b"]),
        ([], {}),
        (Decimal("1." + "0" * 40 + "1"), 1),
        (NOON, NOON.replace(tzinfo=None)),
        (Charge(1), Refund(1)),
        (Charge(1), Charge(2)),
        (Tipped(1, 1), Tipped(1, 2)),
        (Login(password="a"), Login(password="b")),
        (MultiDict([("a", 1), ("a", 3)]), MultiDict([("a", 2), ("a", 3)])),
    ],
)
def test_different_arguments(one, other):
    call = counting()
    call("k", one)
    with pytest.raises(onceward.KeyReused):
        call("k", other)


def test_what_is_left_out_of_the_fingerprint():
    decorate = guard(ignore=["trace", "span"])
    before = decorate(lambda key, cents, trace=None, **more: next(numbers))
    after = decorate(lambda key, db, cents, session, currency="EUR", trace=0, **more: None)
    first = before("k", 5, trace=object())
    assert after("k", object(), 5, Session(), currency="".join("EUR"), span=object()) == first
    with pytest.raises(onceward.KeyReused):
        before("k", 5, coupon="x")


def test_an_argument_that_cannot_be_compared(new_store):
    store, loop = new_store("sqlite"), []
    loop.append(loop)
    for value in (object(), loop):
        with pytest.raises(onceward.InvalidArgument, match=r"ignore=\['value'\]"):
            counting(store)("k", value)
    assert records(store) == []


@pytest.mark.parametrize(
    "key",
    [
        lambda order: order["id"],
        lambda order, cents: order["id"],
        lambda first, second: first["id"],
        lambda *args, **_: args[0]["id"],
        lambda order, prefix="p": f"{prefix}{order['id']}",
        lambda **named: named["order"]["id"],
    ],
)
def test_key_functions(key):
    call = guard(key=key)(lambda order, cents=5: next(numbers))
    assert call({"id": 1}) == call(order={"id": 1}, cents=5) != call({"id": 2})


def test_a_key_function_never_gets_the_wrong_argument():
    call = guard(key=lambda order, prefix="p": f"{prefix}{order}")(lambda cents, order: 1)
    call(5, "A")
    with pytest.raises(onceward.KeyReused):
        call(6, "A")
    with pytest.raises(onceward.ConfigurationError, match="by name"):
        guard(key=lambda order, amount: order)(lambda cents, order: 1)


def test_a_method_tells_tenants_apart():
    class Shop:
        def __init__(self, tenant):
            self.tenant = tenant

        @guard(key=lambda self, order: (self.tenant, order))
        def pay(self, order):
            return next(numbers)

    assert Shop("a").pay(1) == Shop("a").pay("1") != Shop("b").pay(1)


PROGRAM = """
import dataclasses, os, onceward

@dataclasses.dataclass
class Receipt:
    pid: int

@onceward.idempotent(key="order")
def pay(order, tags) -> Receipt:
    return Receipt(os.getpid())

print(pay("A", {"x", "y", "z"}))
"""


def test_a_function_is_the_same_whether_imported_or_run(tmp_path, new_store):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/billing.py").write_text(PROGRAM)
    env = os.environ | {"ONCEWARD_STORE": (store := new_store("sqlite"))}
    ways = (["shop/billing.py"], ["-m", "shop.billing"], ["-c", "import shop.billing"])
    ways += (["-m", "cProfile", "-o", os.devnull, "shop/billing.py"],)
    outputs = {subprocess.check_output([sys.executable, *w], cwd=tmp_path, env=env) for w in ways}
    assert len(outputs) == 1
    assert [record.identity.name for record in records(store)] == ["shop.billing.pay"]


@given(st.floats() | st.integers(-(10**16), 10**16).map(float))
def test_a_float_is_the_decimal_that_it_prints_as(number):
    assert canonical(number) == canonical(Decimal(repr(number)))
