"""Under a default name, what a closure captured counts as arguments."""

import enum
import functools
import itertools
import json
import math
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path

import attrs
import msgspec
import pydantic
import pytest
import sqlalchemy as sa
from django.utils.functional import SimpleLazyObject

import onceward
from onceward import atomic, idempotent
from onceward.retry import retrying
from tests.support.stores import entries, write

numbers = itertools.count()


@pytest.fixture
def guard():
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool)
    yield functools.partial(idempotent, engine, key="order")
    engine.dispose()


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def for_tenant(tenant, function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return tenant and function(*args, **kwargs)

    return wrapper


def plain_charge(order):
    return next(numbers)


def directly(guard, tenant):
    @guard()
    def charge(order):
        return [tenant is None, next(numbers)]

    return charge


def under_other_decorators(guard, tenant):
    @guard()
    @retrying(on=OSError)
    @functools.lru_cache(maxsize=0)
    @passing_through
    def charge(order):
        return tenant and next(numbers)

    return charge


def under_a_decorator_without_wraps(guard, tenant):
    def charge(order):
        return tenant and next(numbers)

    def wrapper(order):
        return charge(order)

    return guard()(wrapper)


def in_a_wrapper(guard, tenant):
    return guard()(for_tenant(tenant, plain_charge))


def in_a_partial(guard, tenant):
    send = functools.partial(for_tenant, tenant)

    @guard()
    def charge(order):
        return send(plain_charge)(order)

    return charge


def as_a_default(guard, tenant):
    @guard()
    def charge(order, currency="EUR", tenant=tenant):
        return next(numbers)

    return charge


def as_a_keyword_default(guard, tenant):
    @guard()
    def charge(order, *, prefix=f"{tenant}-"):
        return next(numbers)

    return charge


def assigned_after_the_def(guard, given):
    @guard()
    def charge(order):
        return tenant and next(numbers)

    tenant = given
    return charge


@pytest.mark.parametrize(
    "make",
    [
        directly,
        under_other_decorators,
        under_a_decorator_without_wraps,
        in_a_wrapper,
        in_a_partial,
        as_a_default,
        as_a_keyword_default,
        assigned_after_the_def,
    ],
)
def test_closures_do_not_replay_each_others_results(guard, make):
    assert make(guard, "north")(1) == make(guard, "north")(1)
    with pytest.raises(onceward.KeyReused, match="captured other values") as raised:
        make(guard, "south")(1)
    assert "south" not in str(raised.value)
    assert type(raised.value) is onceward.KeyReused


def test_functions_under_one_decorator_without_wraps_are_told_apart(guard):
    def timed(function):
        def wrapper(*args):
            return function(*args)

        return guard(key=lambda *args: args[0])(wrapper)

    def refund(order):
        return "refunded"

    assert timed(plain_charge)(1) == timed(plain_charge)(1)
    with pytest.raises(onceward.KeyReused):
        timed(refund)(1)


Region = enum.Enum("Region", "NORTH SOUTH")


@dataclass(frozen=True)
class Tenant:
    id: object
    trace: str = field(default="", compare=False)

    def email(self):
        pass

    def sms(self):
        pass


@dataclass
class Tally:
    calls: int


@attrs.frozen
class FrozenAttrs:
    id: int


class FrozenModel(pydantic.BaseModel, frozen=True):
    id: int


class FrozenStruct(msgspec.Struct, frozen=True):
    id: int


def holding_itself(name):
    tenant = Tenant(None)
    object.__setattr__(tenant, "id", (name, tenant))
    return tenant


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 2),
        (2**300, 2**301),
        (0.5, 1.5),
        (Decimal("0.1"), Decimal("0.2")),
        (True, False),
        (b"a", b"b"),
        (uuid.UUID(int=1), uuid.UUID(int=2)),
        (date(2025, 1, 1), date(2025, 1, 2)),
        (Region.NORTH, Region.SOUTH),
        (("eu", 1, []), ("eu", 2, [])),
        (None, "south"),
        ([], "south"),
        ("south", None),
        ("postgresql://app:a@db/north", "postgresql://app:a@db/south"),
        ("https://api:north@mail.test", "https://api:south@mail.test"),
        ("HTTPS://api:north@mail.test", "HTTPS://api:south@mail.test"),
        ("smtp://h:25/alice@x.test", "smtp://h:25/bob@x.test"),
        ("smtp://h:25?to=alice@x.test", "smtp://h:25?to=bob@x.test"),
        ("postgresql://app:a@db/north?as=a@b", "postgresql://app:a@db/south?as=a@b"),
        (Path("north"), Path("south")),
        (timedelta(1), timedelta(2)),
        (ip_address("192.0.2.1"), ip_address("192.0.2.2")),
        (frozenset("ab"), frozenset("ac")),
        (Tenant("north"), Tenant("south")),
        (FrozenAttrs(1), FrozenAttrs(2)),
        (FrozenModel(id=1), FrozenModel(id=2)),
        (FrozenStruct(1), FrozenStruct(2)),
        (FrozenStruct(1), FrozenAttrs(1)),
        (holding_itself("north"), holding_itself("south")),
        (Tenant, Tally),
        (Tenant.email, Tenant.sms),
        (Tenant(1).email, Tenant(1).sms),
        (Tenant(1).email, Tenant(2).email),
        (lambda tenant: tenant.email(), lambda tenant: tenant.sms()),
        (functools.cache(Tenant.email), functools.cache(Tenant.sms)),
        (Tenant(functools.partial(print, end="a")), Tenant(functools.partial(print, end="b"))),
        (math.floor, math.ceil),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_that_count(guard, one, other):
    assert directly(guard, one)(1) == directly(guard, one)(1)
    with pytest.raises(onceward.KeyReused):
        directly(guard, other)(1)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (42, "42"),
        (uuid.UUID(int=1), str(uuid.UUID(int=1))),
        ([], [1]),
        ({"calls": 1}, {"calls": 2}),
        ({1}, {2}),
        (bytearray(1), bytearray(2)),
        (Tally(1), Tally(2)),
        (Tenant([]), Tenant([1])),
        (Tenant(1, trace="a"), Tenant(1, trace="b")),
        ([].append, [1].append),
        (sa.create_engine("sqlite://").connect, sa.create_engine("sqlite://").connect),
        (datetime(2025, 1, 1, 1), datetime(2025, 1, 1, 2)),
        ("postgresql://app:old@db/shop", "postgresql://app:new@db/shop"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_differences_that_do_not_count(guard, one, other):
    assert directly(guard, one)(1) == directly(guard, other)(1)


CAPTURING = """
import dataclasses, os, onceward

@dataclasses.dataclass(frozen=True)
class Tenant:
    parts: frozenset

    def send(self):
        pass

def make(captured):
    @onceward.idempotent("sqlite:///keys.db", key="order")
    def charge(order):
        return captured and os.getpid()
    return charge

print(make(Tenant(frozenset([*"abcdefgh", object(), Tenant, make, lambda: 1, [].append])).send)(1))
"""


def test_what_counts_is_the_same_in_every_process(tmp_path):
    (tmp_path / "shop.py").write_text(CAPTURING)
    run = functools.partial(subprocess.check_output, cwd=tmp_path)
    first = run([sys.executable, "shop.py"], env=os.environ | {"PYTHONHASHSEED": "1"})
    again = run([sys.executable, "-c", "import shop"], env=os.environ | {"PYTHONHASHSEED": "2"})
    assert first == again


def test_what_our_own_decorators_captured_does_not_count(guard):
    def make(errors):
        return guard()(retrying(on=errors)(plain_charge))

    assert make(OSError)(1) == make((OSError, KeyError))(1)


def test_a_captured_proxy_is_not_loaded(guard):
    charge = directly(guard, SimpleLazyObject(lambda: 1 / 0))
    assert charge(1) == charge(1)


@pytest.mark.thorough("mysql", "cluster")
def test_on_every_store(store, guarded):
    def guard():
        return guarded(idempotent(store, key="order"))

    assert directly(guard, "north")(1) == directly(guard, "north")(1)
    with pytest.raises(onceward.KeyReused, match=r"this one has (function, )?tenant"):
        directly(guard, "south")(1)


def test_atomic(engine):
    def debit_for(tenant):
        @atomic(key="order")
        def debit(db, order):
            write(db, tenant)

        with engine.begin() as db:
            debit(db, 1)

    debit_for("north")
    debit_for("north")
    with pytest.raises(onceward.KeyReused):
        debit_for("south")
    assert entries(engine) == ["north"]


def test_a_closures_own_counters_and_flags_may_change(guard):
    runs = logged = 0
    is_warm = False

    def log():
        nonlocal logged
        logged += 1

    def make():
        @guard()
        def charge(order):
            def count():
                nonlocal runs
                runs += 1

            count()
            log()
            return runs, logged, is_warm

        return charge

    assert make()(1) == make()(1) == (1, 1, False)
    charge = make()
    is_warm = True
    assert charge(1) == (1, 1, False)


def test_a_variable_counts_with_the_value_that_it_has_at_the_call(guard):
    tenant = "north"

    @guard()
    def charge(order):
        return tenant

    charge(1)
    tenant = "south"
    with pytest.raises(onceward.KeyReused):
        charge(1)


def test_the_ways_out_that_the_error_names(guard):
    def make(tenant, trace, **options):
        @guard(**options)
        def charge(order):
            return tenant, trace

        return charge

    def keyed(tenant, trace):
        return make(tenant, trace, key=lambda order: (tenant, order), ignore="trace")

    assert keyed("north", 1)(1) == keyed("north", 2)(1) == ("north", 1)
    assert keyed("south", 3)(1) == ("south", 3)
    assert make("north", 1, name="n")(1) == make("south", 2, name="n")(1)
    with pytest.raises(onceward.ConfigurationError, match="tracer"):
        make("north", 1, ignore="tracer")


def test_a_nested_function_may_gain_a_parameter_with_a_literal_default(guard):
    @guard()
    def charge(order):
        return next(numbers)

    first = charge(1)

    @guard()
    def charge(order, currency="EUR"):
        raise AssertionError("it ran again")

    assert charge(1) == first


def module(source, **names):
    exec(source, names := globals() | names)
    return names


def test_defaults_that_a_loop_binds_at_the_top_of_a_module(guard):
    source = """if True:
        for tenant in tenants:
            @guard()
            def charge(order, tenant=tenant):
                return next(numbers)
            charge(1)
    """
    module(source, guard=guard, tenants=["north", "north"])
    with pytest.raises(onceward.KeyReused):
        module(source, guard=guard, tenants=["south"])


def test_a_function_that_is_defined_once_may_change_its_decorators_and_defaults(guard):
    source = """if True:
        for _ in range(2):
            pass

        @guard()
        @functools.partial(for_tenant, setting)
        def charge(order, timeout=setting):
            return next(numbers)
    """
    before, after = (module(source, guard=guard, setting=setting) for setting in (5, 10))
    assert before["charge"](1) == after["charge"](1)


SHOP = """
import json, os, sys, onceward

def make(tenant):
    @onceward.idempotent(sys.argv[1], key="order")
    def charge(order, cents):
        return [tenant, os.getpid()]
    return charge

def outcome(tenant, order, cents):
    try:
        return make(tenant)(order, cents)
    except onceward.KeyReused:
        return "reused"
"""


@pytest.mark.thorough("mysql", "sqlite", "cluster")
def test_records_of_0_5_are_replayed_by_their_old_rule(store, released, monkeypatch):
    def in_0_5(*args):
        return json.loads(released.python("-c", f"{SHOP}print(json.dumps(outcome{args}))", store))

    monkeypatch.setattr("sys.argv", ["-c", store])
    outcome = module(SHOP, __name__="__main__", __spec__=None, __file__=None)["outcome"]
    first = in_0_5("north", "old", 5)
    assert outcome("north", "old", 5) == outcome("south", "old", 5) == first
    assert outcome("north", "old", 6) == "reused"

    assert outcome("north", "new", 5) != "reused"
    assert outcome("south", "new", 5) == in_0_5("north", "new", 5) == "reused"
