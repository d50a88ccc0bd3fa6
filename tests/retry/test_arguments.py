"""How `@retrying` tells a repeat of a nested call from different work."""

import array
import asyncio
import collections
import dataclasses
import datetime
import decimal
import functools
import io
import logging
import pathlib
import sqlite3
import subprocess
import sys
import threading
import types

import httpx
import pydantic
import pytest
import redis
import requests
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from onceward import KeyReused
from onceward.retry import current_key, retrying

again = retrying(on=ConnectionError, delay=0)
key_for = again(lambda *_: current_key())


def twice(attempt, items=("ann", "ann")):
    """The results of `attempt(item)` in two attempts of one outer call."""
    results = []

    @again
    def outer():
        results.append(attempt(items[len(results)]))
        if len(results) < 2:
            raise ConnectionError

    outer()
    return results


def assert_tells_apart(attempt, items=("ann", "bob")):
    first, second = twice(attempt, items[:1] * 2)
    assert first == second
    with pytest.raises(KeyReused, match="explicit key"):
        twice(attempt, items)


@dataclasses.dataclass
class Payout:
    iban: object = dataclasses.field(repr=False)


class Client:
    """A customer, whose repr and pickle both leave out who it is."""

    def __init__(self, who):
        self.who = who

    def __repr__(self):
        return "<Client>"

    def __getstate__(self):
        return {}


@dataclasses.dataclass(slots=True, repr=False)
class Slotted:
    who: str


class Secret(pydantic.BaseModel):
    who: pydantic.SecretStr


class Batch(list):
    def __init__(self, who):
        self.who = who


def in_a_cycle(who):
    payout = Payout([who])
    payout.iban.append(payout)
    return payout


VALUES = {
    "a hidden field": Payout,
    "a constant repr": Client,
    "slots": Slotted,
    "pydantic": lambda who: Secret(who=who),
    "a namespace": lambda who: types.SimpleNamespace(to=Client(who)),
    "nested": lambda who: {"to": [collections.deque([{Client(who)}])]},
    "a list's attribute": Batch,
    "a cycle": in_a_cycle,
    "a partial": lambda who: functools.partial(print, Client(who)),
    "an exception": lambda who: ValueError(Client(who)),
    "a buffer": lambda who: io.BytesIO(who.encode()),
    "an array": lambda who: array.array("b", who.encode()),
    "a date": lambda who: datetime.date(2020, 1, ord(who[0]) - 96),
    "a decimal": lambda who: decimal.Decimal(ord(who[0])),
    "a path": pathlib.Path,
    "much plain data": lambda who: [{"n": n} for n in range(50_000)] + [who],
    "many objects": lambda who: [*map(Client, range(100)), Client(who)],
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_value_is_compared_by_its_state(make):
    def captured(who):
        value = make(who)
        return again(lambda: (value, current_key())[1])()

    assert_tells_apart(lambda who: key_for(make(who)))
    assert_tells_apart(captured)


RESOURCES = {
    "httpx": httpx.Client,
    "requests": requests.Session,
    "redis": redis.Redis,
    "sqlite": lambda: sqlite3.connect(":memory:"),
    "session": Session,
}


@pytest.mark.parametrize("opened", RESOURCES.values(), ids=RESOURCES)
def test_each_attempt_may_open_its_own_client(opened):
    def attempt(who):
        with opened() as client:
            key = key_for(client, Payout([client, threading.Lock()]), who)
        client.close()
        return key

    assert_tells_apart(attempt)


class Base(DeclarativeBase):
    pass


class Employee(Base):
    __tablename__ = "employees"
    id: Mapped[int] = mapped_column(primary_key=True)
    visits: Mapped[int] = mapped_column(default=0)

    def __repr__(self):
        return "<Employee>"


def test_a_sqlalchemy_row_is_compared_by_its_primary_key(stack):
    engine = sa.create_engine("sqlite://")
    stack.callback(engine.dispose)
    Base.metadata.create_all(engine)
    with Session(engine) as db, db.begin():
        db.add_all([Employee(id=1), Employee(id=2)])

    def reloaded(number):
        with Session(engine) as db, db.begin():
            row = db.get(Employee, number)
            row.visits += 1
            return key_for(row), key_for(db.execute(sa.select(sa.literal(number))).one())

    assert_tells_apart(reloaded, (1, 2))
    assert_tells_apart(lambda number: key_for(Employee(visits=number)), (1, 2))


DJANGO = """
import django
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()
from django.db import connection, models
from tests.retry.test_arguments import assert_tells_apart, key_for

class Employee(models.Model):
    visits = models.IntegerField(default=0)
    __str__ = lambda self: "Ann Lee"
    class Meta:
        app_label = "staff"

with connection.schema_editor() as editor:
    editor.create_model(Employee)
Employee.objects.bulk_create([Employee(id=1), Employee(id=2)])

def reloaded(number):
    Employee.objects.update(visits=models.F("visits") + 1)
    return key_for(Employee.objects.get(id=number), connection)

assert_tells_apart(reloaded, (1, 2))
assert_tells_apart(lambda number: key_for(Employee(visits=number)), (1, 2))
"""  # noqa: E501


def test_a_django_row_is_compared_by_its_primary_key():
    root = pathlib.Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", DJANGO], cwd=root, check=True)


def test_an_argument_that_is_changed_between_calls():
    client = Client(None)
    assert_tells_apart(lambda who: vars(client).update(who=who) or key_for(client))


def test_a_captured_value_that_is_changed_between_calls_but_not_one_that_the_call_fills():
    payload, log = {}, []

    @again
    def pay(part):
        log.append((payload["to"], part))
        return current_key()

    assert_tells_apart(lambda who: payload.update(to=who) or [pay(1), pay(2)])


def test_a_variable_that_both_the_call_and_its_caller_set():
    payee = None

    @again
    def pay():
        nonlocal payee
        payee = None
        return current_key()

    def attempt(who):
        nonlocal payee
        payee = who
        return pay()

    assert_tells_apart(attempt)


class Gateway:
    def __init__(self):
        self.payee, self.calls, self.logger = None, 0, logging.getLogger(__name__)

    @again
    def pay(self, _):
        self.calls += 1
        return current_key()


def test_a_method_may_change_its_object():
    gateway = Gateway()

    def attempt(who):
        gateway.payee = who
        gateway.logger.debug("paying")
        return gateway.pay(1), gateway.pay(2)

    assert_tells_apart(attempt)


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_call_that_takes_its_work_out_of_a_collection(is_captured):
    todo = Payout(["ann", "bob"])
    pay = again(lambda source=todo: (source.iban.pop(0), current_key()))
    with pytest.raises(KeyReused):
        twice(lambda _: pay() if is_captured else pay(todo))


async def test_a_change_for_the_next_call_is_not_put_down_to_one_that_still_runs():
    payload, keys = {}, []

    @retrying(on=TimeoutError)
    async def pay():
        key = payload["to"], current_key()
        for _ in range(3):  # until the next call has started
            await asyncio.sleep(0)
        return key

    @again
    async def outer():
        if keys:
            return await pay()
        tasks = []
        for payload["to"] in ("ann", "bob"):
            tasks.append(asyncio.create_task(pay()))
            await asyncio.sleep(0)
        keys.extend(await asyncio.gather(*tasks))
        raise ConnectionError

    assert await outer() == keys[1]


def deep(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), [])


@pytest.mark.parametrize("value", [deep(5000), [Client(0)] * 20_000], ids=["deep", "wide"])
@pytest.mark.parametrize("is_reordered", [False, True])
def test_work_too_large_to_compare_gets_a_key_only_once(value, is_reordered):
    keys = []
    with pytest.raises(KeyReused, match="too large"):
        twice(
            lambda items: keys.extend(map(key_for, items)),
            ([value, 1], [1, value] if is_reordered else [value, 1]),
        )
    assert len(set(keys)) == 2
