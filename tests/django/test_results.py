"""Instances of Django's models as results."""

import dataclasses
import datetime
import subprocess
import sys
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.db.models import F, signals
from django.test.utils import CaptureQueriesContext

import onceward
from onceward import ResultNotStored, idempotent
from onceward.django import atomic
from onceward.keys.results import Results
from tests.django import models
from tests.django.models import Account, OpenAccount, Order, Savings, Seat, Status, Token
from tests.support.stores import only

SECRET = "pbkdf2$not-for-the-store"


@dataclasses.dataclass
class Receipt:
    order: Order
    others: dict


@pytest.fixture(autouse=True)
def _database(sql_store):
    with models.database(sql_store):
        yield


@pytest.fixture
def leased(new_store):
    return idempotent(new_store("sqlite"), key="key")


@pytest.fixture
def stored(monkeypatch):
    """Collects the results as they go to the store."""
    results, dump = [], Results.dump
    monkeypatch.setattr(Results, "dump", lambda *args: results.append(dump(*args)) or results[-1])
    return results


def test_an_atomic_call_replays_the_row_as_it_is_now():
    @atomic(key="key")
    def open_account(key):
        return OpenAccount.objects.create(name="ann", password=SECRET)

    first = open_account("k")
    Account.objects.update(balance=0)  # which its manager hides
    with transaction.atomic():
        inside = open_account("k")
    for again in (open_account("k"), inside):
        assert (type(again), again.pk, again.balance) == (OpenAccount, first.pk, 0)
        assert (again._state.db, again.get_deferred_fields()) == ("default", set())
    Account.objects.all().delete()
    gone = open_account("k")
    assert (gone.pk, gone.name, gone.balance, gone.created) == (first.pk, "ann", 100, first.created)


@only("sqlite")
def test_on_djangos_connection_as_db():
    @onceward.atomic(key="key")
    def book(db, key):
        return [Seat.objects.create(row="A", number=1), Savings.objects.create()]

    with transaction.atomic():
        first = book(connection, "k")
        Seat.objects.update(guest="ann")
        Savings.objects.update(rate=9)
        seat, savings = book(connection, "k")
    assert ([seat, savings], seat.guest, savings.rate) == (first, "ann", 9)


@only("sqlite")
def test_an_async_caller_gets_the_relatives_that_were_loaded():
    @atomic(key="key")
    async def order(key):
        return await Order.objects.acreate(account=await Account.objects.acreate(name="ann"))

    async def name():
        return (await order("k")).account.name

    assert [async_to_sync(name)() for _ in range(2)] == ["ann", "ann"]


@only("sqlite")
def test_a_relative_that_has_been_replaced_is_not_replayed():
    @atomic(key="key")
    def order(key):
        return Order.objects.create(account=Account.objects.create(name="ann"))

    order("k")
    Order.objects.update(account=Account.objects.create(name="bob"))
    assert order("k").account.name == "bob"


def test_a_leased_call_replays_the_loaded_fields_without_a_query(leased):
    values = {"price": Decimal("1.50"), "wait": datetime.timedelta(1), "extra": {"$": [1]}}
    values |= {"status": Status.PAID, "invoice": "a.pdf"}

    @leased
    def order(key):
        Order.objects.create(account=Account.objects.create(name="ann"), scan=b"\xff", **values)
        order = Order.objects.select_related("account").annotate(more=F("items") + 1).get()
        return Receipt(order, {"same": [order, order.account]})

    first = order("k")
    Order.objects.update(price=9)
    with CaptureQueriesContext(connection) as queries:
        again = order("k")
        assert {name: getattr(again.order, name) for name in values} == values
        assert (again.order.more, again.order.scan, again.order.account.name) == (4, b"\xff", "ann")
    assert (again, len(queries), again.order._state.adding) == (first, 0, False)
    assert list(map(id, again.others["same"])) == [id(again.order), id(again.order.account)]


@only("sqlite")
@pytest.mark.parametrize("is_atomic", [False, True])
def test_secrets_are_not_stored_and_are_read_when_used(leased, stored, is_atomic):
    @(atomic(key="key") if is_atomic else leased)
    def order(key):
        account = Account.objects.create(password=SECRET)
        account.token = Token.objects.create(key="t" * 40, account=account)
        return Order.objects.create(account=account, step="classified", extra={"api_key": SECRET})

    order("k")
    again = order("k")
    assert not [text for text in (SECRET, "classified") if text.encode() in stored[0]]
    assert (b"t" * 40 in stored[0]) is is_atomic  # whose store is the token's own database
    assert (again.step, again.extra["api_key"]) == ("classified", SECRET)
    assert (again.account.password, again.account.token.key) == (SECRET, "t" * 40)


@only("sqlite")
def test_an_unsaved_instance_stays_unsaved(leased, caplog):
    @leased
    def draft(key):
        return Account(name="ann", password=SECRET)

    draft("k")
    again = draft("k")
    assert (again.pk, again.name, again._state.adding) == (None, "ann", True)
    assert "Account.password" in caplog.text


@only("sqlite")
def test_a_replay_sends_only_the_signals_of_a_query(leased, stack):
    @leased
    def open_account(key):
        return Account.objects.create()

    def note(signal, **_):
        sent.append(signal)

    open_account("k")
    sent = []
    for signal in (signals.pre_init, signals.post_init, signals.pre_save, signals.post_save):
        signal.connect(note)
        stack.callback(signal.disconnect, note)
    open_account("k")
    assert sent == [signals.pre_init, signals.post_init]


@only("sqlite")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: {"all": Account.objects.all()},
            "QuerySet is a query, not its rows: return a list",
        ),
        (lambda: Token(key="t" * 40), "primary key of djangoshop.Token may be a secret"),
    ],
)
def test_what_cannot_be_stored_is_still_done(leased, make, words):
    @leased
    def work(key):
        return make()

    assert work("k") is not None
    with pytest.raises(ResultNotStored, match=words):
        work("k")


@only("sqlite")
def test_a_model_that_is_not_installed_is_not_imported(leased, monkeypatch):
    dump = Results.dump
    monkeypatch.setattr(Results, "dump", lambda *a: dump(*a).replace(b"djangoshop.", b"colorsys."))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)

    @leased
    def open_account(key):
        return Account.objects.create()

    open_account("k")
    with pytest.raises(ResultNotStored, match=r"has not installed the model 'colorsys\.Account'"):
        open_account("k")
    assert "colorsys" not in sys.modules


ON_REDIS = """
import sys, django, onceward
from django.conf import settings

settings.configure(INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
django.setup()
from django.contrib.auth.models import User

@onceward.idempotent(sys.argv[1], key="key")
def user(key):
    return User(pk=1, username="ann")

assert user("k") == user("k") and user("k").get_deferred_fields() == set()
assert "sqlalchemy" not in sys.modules
"""


@only("sqlite")
def test_a_redis_user_loads_no_sqlalchemy(new_store):
    subprocess.run([sys.executable, "-c", ON_REDIS, new_store("redis")], check=True)
