"""Whatever a handler can return is replayed exactly."""

import collections
import enum
import functools
import itertools
import json
import pathlib
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
import stripe
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.datastructures import MultiDict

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


@attrs.define
class Tip:
    cents: int = attrs.field(converter=lambda cents: cents + 1)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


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


ran = []


class Tool:
    def __init__(self, *args, **kwargs):
        ran.append("constructor")

    __setstate__ = __init__


@dataclass
class Temporary:
    path: str

    def __del__(self):
        ran.append("finalizer")


@dataclass
class Command:
    line: str

    def __call__(self):
        ran.append("call")


class Hooked(msgspec.Struct):
    line: str

    def __post_init__(self):
        ran.append("post_init")


class Open(enum.Enum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        ran.append("missing")


@dataclass
class Setting:
    def __post_init__(self):
        ran.append("post_init")

    line = property(lambda self: "", lambda self, value: ran.append("setter"))


def replay_of_stored(store, tree):
    pay, key = idempotent(store, key="key", name="altered")(lambda key: None), next(numbers)
    pay(key)
    with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as db, db:
        db.execute("UPDATE onceward_keys SET result = ?", [b"v" + json.dumps(tree).encode()])
    return pay(key)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("this.Anything", {}),
        ("os.getpid", []),
        ("pydantic.types.ImportString", '"this"'),
        (f"{__name__}.Tool", {"line": "x"}),
        (f"{__name__}.Temporary", {"path": "x"}),
        (f"{__name__}.Command", {"line": "x"}),
        (f"{__name__}.Hooked", {"line": "x"}),
        (f"{__name__}.Open", 2),
    ],
)
def test_an_altered_record_runs_no_code_and_imports_nothing(new_store, name, content):
    assert pydantic.ImportString
    store = new_store("sqlite")
    for tag in ("object", "unannotated", "dict subclass", "mapped"):
        with pytest.raises(onceward.ResultNotStored):
            replay_of_stored(store, {"$": tag, "class": name, "v": content})
    assert (ran, "this" in sys.modules) == ([], False)


def test_an_altered_row_with_too_few_values_is_refused(new_store):
    with pytest.raises(onceward.ResultNotStored):
        replay_of_stored(new_store("sqlite"), {"$": "sqlite3.Row", "names": ["a", "b"], "v": [1]})


def test_an_altered_record_calls_no_setter(new_store):
    tree = {"$": "object", "class": f"{__name__}.Setting", "v": {"line": "x"}}
    assert type(replay_of_stored(new_store("sqlite"), tree)) is Setting
    assert ran == []
