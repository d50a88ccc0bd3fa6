"""Whatever a handler can return is replayed exactly."""

import collections
import enum
import functools
import itertools
import pathlib
import uuid
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onceward
from onceward import idempotent

T = TypeVar("T")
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
numbers = itertools.count()


def exactly(value):
    """Tells apart what == does not: 1, 1.0 and True, or Decimal 1.0 and 1.00."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), repr(value)


def replay_of(value, annotation=Any, store="sqlite://", later=None):
    def handler(key):
        return value

    def repeat(key):
        raise AssertionError("it ran again")

    handler.__annotations__["return"] = annotation
    repeat.__annotations__["return"] = later or annotation
    key, guard = next(numbers), idempotent(store, key="key", name="results")
    assert guard(handler)(key) is value
    return guard(repeat)(key)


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
        pathlib.Path("a/b"),
        Decimal("NaN"),
        -0.0,
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
    ids=repr,
)
def test_rarer_standard_types(value):
    assert exactly(replay_of(value, dict[str, float])) == exactly(value)


def test_a_huge_integer():
    assert replay_of(10**5000) == 10**5000


class Status(enum.Enum):
    PAID = "paid"
    HELD = (1, 2)


class Line(NamedTuple):
    sku: str
    cents: int


@dataclass(frozen=True, slots=True)
class Receipt:
    id: uuid.UUID
    lines: "list[Line]"
    status: Status = Status.PAID
    extra: Any = None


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


@dataclass
class Page(Generic[T]):
    items: list[T]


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


class Wrapped(TypedDict):
    receipt: Receipt


RECEIPT = Receipt(uuid.uuid4(), [Line("a", 1)], Status.HELD, {1: (2,)})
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
        (RECEIPT, "Receipt | OnlyForTypeCheckers"),
    ],
)
def test_annotated_classes(value, annotation):
    replayed = replay_of(value, annotation)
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


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "annotation", "cause"),
    [
        (object(), Any, "does not name object"),
        (RECEIPT, Any, "does not name Receipt"),
        (iter([]), type(iter([])), "not a standard type"),
        (Secretive(password="x"), Secretive, "SecretStr"),
        (looped(), Any, "contains itself"),
        ("x" * (11 << 20), str, "over 10 MiB"),
    ],
    ids=range(6),
)
def test_an_unstorable_result_still_counts_as_done(value, annotation, cause):
    with pytest.raises(onceward.ResultNotStored, match=cause):
        replay_of(value, annotation)
