"""Stores a result, and returns what a repeat gets."""

import enum
import itertools
import json
import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from onceward import idempotent

T = TypeVar("T")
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


@dataclass
class Page(Generic[T]):
    items: list[T]


RECEIPT = Receipt(uuid.uuid4(), [Line("a", 1)], Status.HELD, {1: (2,)})


def replay_of_stored(store, tree):
    pay, key = idempotent(store, key="key", name="altered")(lambda key: None), next(numbers)
    pay(key)
    with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as db, db:
        db.execute("UPDATE onceward_keys SET result = ?", [b"v" + json.dumps(tree).encode()])
    return pay(key)
