"""From Python 3.14, an annotation may name what is defined later, or only for type checkers."""

import functools
import itertools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import attrs
import msgspec
import pytest
import sqlalchemy as sa

import onceward
from onceward import atomic, idempotent
from onceward.messaging import Consumer, Processor, send
from onceward.retry import retrying
from tests.support.stores import only

if TYPE_CHECKING:
    from decimal import Decimal

    from sqlalchemy.orm import Session

    from onceward import Attempt
    from onceward.messaging import Message

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
numbers = itertools.count()


@only("sqlite")
def test_atomic_with_a_key_function_under_another_decorator(engine):
    def key(order: Decimal) -> Decimal:
        return order

    @atomic(key=key)
    @retrying(on=OSError)
    def debit(db: Session, order: Decimal, how: sa.not_imported.Thing = None) -> Decimal:
        return next(numbers)

    with engine.begin() as db:
        assert debit(db, 1) == debit(db, 1)


def test_results_and_arguments_whose_fields_cannot_be_evaluated():
    class Line(NamedTuple):
        cents: Decimal

    class Tax(msgspec.Struct):
        cents: Decimal

    @attrs.define
    class Tip:
        cents: Decimal

    @dataclass
    class Order:
        parts: list[Line | Tax | Tip | Decimal]

        @idempotent("sqlite://", key=lambda key: key)
        def pay(self, key: Decimal, tip: Tip) -> Order:  # noqa: F821
            return Order([Line(next(numbers)), Tax(1), tip])

    assert Order([]).pay(1, Tip(2)) == Order([]).pay(1, Tip(2))


def test_the_return_annotation_is_read_when_another_cannot_be_evaluated():
    def look_up(attempt: Attempt) -> Decimal | None:
        return None

    @idempotent("sqlite://", key="key", on_unknown=look_up)
    @retrying(on=OSError, attempts=1)
    def pay(key: Decimal) -> int:
        raise TimeoutError

    with pytest.raises(TimeoutError):
        pay(1)
    with pytest.raises(onceward.ConfigurationError, match="returned None"):
        pay(1)


@only("sqlite")
def test_message_handlers(engine):
    handled = []

    def handle(db: Session, message: Message, extra: Decimal = 0) -> Decimal:
        handled.append(message.json())

    class Handler:
        def __call__(self, db: Session, message: Message) -> Decimal:
            handle(db, message)

    with engine.begin() as db:
        send(db, "paid", {"order": 1})
    for group, handler in enumerate([handle, Handler(), functools.partial(handle, extra=1)]):
        Consumer(engine, "paid", handler, group=f"g{group}").drain()
        Processor("kafka://127.0.0.1:1", "paid", handler, group="g", store=engine)
    assert handled == [{"order": 1}] * 3
