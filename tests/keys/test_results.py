"""Whatever a handler can return is replayed exactly."""

import collections
import enum
import functools
import pathlib
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self, TypedDict
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onceward
from onceward import idempotent
from tests.keys.replays import RECEIPT, Line, Page, Receipt, Status, exactly, numbers, replay_of

ANY_TEXT = st.text(st.characters(exclude_categories=()))
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5.5)), ZoneInfo("Europe/Berlin")])
HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(2**62, 2**70),
    st.floats(allow_nan=False),
    ANY_TEXT,
    st.sampled_from(["$", "v", "\ud83d\ude00", "\0"]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.complex_numbers(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times(timezones=ZONES),
    st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=ZONES),
    st.timedeltas(),
    st.ip_addresses(),
)
VALUES = st.recursive(
    HASHABLE | st.floats() | st.binary().map(bytearray),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.sets(HASHABLE, max_size=3),
        st.frozensets(HASHABLE, max_size=3),
        st.dictionaries(HASHABLE | st.tuples(HASHABLE), inner),
        st.dictionaries(st.sampled_from(["$", "v", "class"]), inner),
    ),
    max_leaves=8,
)


def test_standard_types_on_every_store(store):
    @given(VALUES)
    def check(value):
        assert exactly(replay_of(value, store=store)) == exactly(value)

    check()


@pytest.mark.parametrize(
    "value",
    [
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], maxlen=3),
        range(1, 9, 2),
        SimpleNamespace(a=(1,), inner=SimpleNamespace(**{"$": 2})),
        pathlib.Path("a/b"),
        Decimal("NaN"),
        -0.0,
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
    ids=repr,
)
def test_rarer_standard_types(value):
    assert exactly(replay_of(value, dict[str, float])) == exactly(value)


def test_rows_of_sqlite3():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        row = db.execute(
            """SELECT 1 AS id, x'00' AS id, count(*), 0.5 AS 'a", "b [c]'"""
        ).fetchone()
    replayed = replay_of(row)
    assert (type(replayed), replayed, replayed.keys()) == (sqlite3.Row, row, row.keys())
    assert replayed["ID"] == 1


def test_a_huge_integer():
    assert replay_of(10**5000) == 10**5000


@dataclass(frozen=True, slots=True)
class Declined:
    id: uuid.UUID
    lines: list


class Outcome:
    pass


@dataclass
class Doubling(Outcome):
    cents: int
    seen: list = field(init=False, default_factory=list)

    def __post_init__(self):
        self.cents *= 2
        self.note = "made"

    @functools.cached_property
    def tool(self):
        return object()


@dataclass
class Child(Doubling):
    pass


class Model(pydantic.BaseModel, extra="allow"):
    cents: Annotated[int, pydantic.AfterValidator(lambda cents: cents + 1)] = pydantic.Field(
        alias="c"
    )
    amount: Decimal = Decimal("1.50")
    at: datetime | None = None
    link: pydantic.HttpUrl | None = None
    hidden: str = pydantic.Field("default", exclude=True)
    inner: "Model | None" = None
    _private: int = 3


class Struct(msgspec.Struct, frozen=True):
    kind: Literal[Status.PAID]


@attrs.define
class Tip:
    cents: int = attrs.field(converter=lambda cents: cents + 1)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Wrapped(TypedDict):
    receipt: Receipt


MODEL = Model(
    c=1, at="2025-01-01T00:00:00+02:00", link="https://a.test", hidden="h", inner={"c": 5}, x=(1,)
)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (RECEIPT, Receipt),
        (RECEIPT, "Declined | Receipt"),
        (Declined(uuid.uuid4(), []), Receipt | Declined | None),
        ({"a": [RECEIPT]}, dict[str, list[Receipt]]),
        ({"receipt": RECEIPT}, Wrapped),
        (Child(2), Doubling),
        (Child(2), Outcome),
        (Page([Line("a", 1)]), Page[Line]),
        (MODEL, Receipt | Model),
        (pydantic.RootModel[list[int]]([1]), pydantic.RootModel[list[int]]),
        (Struct(Status.PAID), Struct),
        (Tip(5), Tip),
        (Access.READ | Access.WRITE, Access),
        (RECEIPT, "Receipt | OnlyForTypeCheckers"),
    ],
)
@pytest.mark.parametrize("is_annotated", [True, False])
def test_classes(value, annotation, is_annotated):
    replayed = replay_of(value, annotation if is_annotated else Any)
    assert (type(replayed), replayed) == (type(value), value)


def test_state_beside_the_fields():
    value = Doubling(1)
    assert value.tool
    assert replay_of(value, Doubling).note == "made"
    assert replay_of(MODEL, Model).model_fields_set == MODEL.model_fields_set


@dataclass
class Order:
    number: int

    @classmethod
    @idempotent("sqlite://", key=lambda key: key)
    def place(cls, key) -> Self:
        return cls(next(numbers))


def test_self():
    assert Order.place(1) == Order.place(1)


def test_a_model_may_gain_a_private_attribute():
    old, new = (
        pydantic.create_model("Paid", cents=int, **more) for more in ({}, {"__base__": Private})
    )
    assert replay_of(old(cents=5), old, later=new)._seen == []


class Private(pydantic.BaseModel):
    _seen: list = pydantic.PrivateAttr(default_factory=list)


def test_a_local_class_in_quotes():
    @dataclass
    class Local:
        cents: int

    @idempotent("sqlite://", key="key")
    def pay(key) -> "Local":
        return Local(next(numbers))

    assert pay(1) == pay(1)


def test_named_tuples_that_a_driver_makes_for_each_query():
    @idempotent("sqlite://", key="fields", name="rows")
    def query(fields):
        return collections.namedtuple("Row", fields)(*range(len(fields.split())))

    rows = [query("id total"), query("id")]
    assert [query("id total")._asdict(), query("id")._asdict()] == [row._asdict() for row in rows]


def test_a_class_may_move_and_gain_fields_with_defaults():
    def version(*fields):
        return make_dataclass("Paid", fields)

    old, new = version("cents"), version("cents", ("currency", str, "EUR"))
    new.__module__ = "elsewhere"
    assert replay_of(old(5), old, later=new) == new(5, "EUR")
    with pytest.raises(onceward.ResultNotStored, match="no longer fits"):
        replay_of(old(5), old, later=version("cents", "required"))


class Secretive(pydantic.BaseModel):
    password: pydantic.SecretStr


class Checked(msgspec.Struct):
    cents: int

    def __post_init__(self):
        assert self.cents


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "annotation", "cause"),
    [
        (object(), Any, "object is not a standard type"),
        (Checked(1), Any, "does not name it"),
        (iter([]), type(iter([])), "not a standard type"),
        (Secretive(password="x"), Secretive, "SecretStr in it would be stored in the clear"),
        (Secretive(password="x"), Any, "SecretStr in it would be stored in the clear"),
        (looped(), Any, "contains itself"),
        ("x" * (11 << 20), str, "over 10 MiB"),
    ],
    ids=range(7),
)
def test_an_unstorable_result_still_counts_as_done(value, annotation, cause):
    with pytest.raises(onceward.ResultNotStored, match=cause):
        replay_of(value, annotation)


SHAPES = """
import attrs, dataclasses, enum, msgspec, pydantic, typing

Status = enum.Enum("Status", "PAID")

class Line(typing.NamedTuple):
    cents: int

@attrs.define
class Tip:
    cents: int

class Tax(msgspec.Struct):
    cents: int

class Resource(dict):
    pass

class Page(pydantic.BaseModel, typing.Generic[(T := typing.TypeVar("T"))]):
    items: list[T]

@dataclasses.dataclass(slots=True)
class Receipt:
    parts: list
"""
PROGRAM = """
import dataclasses, os, onceward, stripe

@dataclasses.dataclass
class Local:
    pid: int

@onceward.idempotent("sqlite:///keys.db", key="order")
def pay(order):
    import sqlalchemy as sa
    from shapes import Line, Page, Receipt, Resource, Status, Tax, Tip

    row = sa.create_engine("sqlite://").connect().execute(sa.text("SELECT 1 AS n")).one()
    charge = stripe.Charge.construct_from({"id": "ch_1", "object": "charge"}, "sk_test_1")
    page = Page[int](items=[1])
    parts = [Local(os.getpid()), Status.PAID, Line(1), Tip(2), Tax(3), Resource(a=1), row]
    return Receipt(parts), charge, page

receipt, charge, page = pay(1)
print(receipt, [type(part) for part in receipt.parts], receipt.parts[-1].n)
print(type(charge), charge.id, page.items)
"""


def test_another_process_replays_results_with_no_annotation(tmp_path):
    (tmp_path / "shapes.py").write_text(SHAPES)
    (tmp_path / "shop.py").write_text(PROGRAM)
    first, again = (
        subprocess.check_output([sys.executable, "shop.py"], cwd=tmp_path) for _ in range(2)
    )
    assert first == again
