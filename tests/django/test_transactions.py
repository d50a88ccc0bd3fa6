"""`onceward.django`: atomic functions, sending and consuming through the ORM."""

import contextlib
import subprocess
import sys
import threading
import uuid
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from asgiref.sync import async_to_sync, sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import IntegrityError, connection, connections, transaction
from django.http import HttpResponse

import onceward
from onceward import TransactionMisuse, idempotent, on_commit, outside
from onceward.coordination import Lock
from onceward.django import Consumer, atomic, cancel, send
from onceward.messaging import Message
from onceward.storage.sql import batches
from tests.shops.djangoshop import harness
from tests.shops.djangoshop.harness import Entry
from tests.support import processes, stores
from tests.support.bus import by_key
from tests.support.stores import entries, only, states
from tests.support.waiting import PATIENCE
from tests.support.web import keyed

pytestmark = pytest.mark.migrated


@pytest.fixture(autouse=True)
def database(stack, sql_store, engine):
    return stack.enter_context(harness.database(sql_store))


def add(entry, using="default"):
    return Entry.objects.using(using).create(entry=entry).pk


@atomic(key="order", ignore="then")
def debit(order, then=int):
    pk = add(order)
    send("paid", {"order": order}, partition_key=order)
    then()
    return pk


def orders_received(**options):
    seen = []
    Consumer(
        "paid", lambda message: seen.append(message.json()["order"]), group="g", **options
    ).drain()
    return seen


def test_outside_a_transaction_it_opens_one(engine):
    with pytest.raises(ZeroDivisionError):
        debit("A", lambda: 1 / 0)
    assert debit("A") == debit("A")
    send("paid", {"order": "alone"})
    assert (entries(engine), states(engine)) == (["A"], {"A": "done"})
    assert (orders_received(), connection.in_atomic_block) == (["A", "alone"], False)


def test_a_delayed_message_is_sent_and_cancelled_without_a_db(engine):
    send("paid", {"order": "due"}, at=datetime(2020, 1, 1, tzinfo=UTC))
    send("paid", {"order": "later"}, delay=3600)
    id_ = send("paid", {"order": "cancelled"}, delay=0)
    with contextlib.suppress(KeyError), transaction.atomic():
        assert cancel("paid", id_)
        raise KeyError
    assert [cancel("paid", id_), cancel("paid", id_), orders_received()] == [True, False, ["due"]]


@only("sqlite")
def test_in_a_handler_a_default_ttl_lasts_as_long_as_the_inbox(engine):
    async def nothing(order):
        pass

    with stores.in_a_handler(days=14):
        debit("alone")
        with transaction.atomic():
            debit("in a block")
        async_to_sync(atomic(key="order")(nothing))("async")
        atomic(key="order", name="n", ttl=86_400)(lambda order: None)("given")
    assert stores.days_kept(engine) == {"alone": 14, "in a block": 14, "async": 14, "given": 1}


def test_inside_one_it_commits_with_that(engine):
    onceward.migrate(engine)
    hooks = []
    with contextlib.suppress(KeyError), transaction.atomic():
        debit("undone")
        raise KeyError
    with transaction.atomic():
        with pytest.raises(IntegrityError):
            debit("A", lambda: (transaction.on_commit(lambda: hooks.append("undone")), add(None)))
        debit("A", lambda: transaction.on_commit(lambda: hooks.append(entries(engine))))
    assert (hooks, orders_received()) == ([["A"]], ["A"])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_caught_error_that_broke_the_transaction_is_not_done(engine, is_nested):
    def swallow():
        with contextlib.suppress(IntegrityError):
            add(None)

    with transaction.atomic() if is_nested else contextlib.nullcontext():
        with pytest.raises(TransactionMisuse, match="its own `with transaction"):
            debit("A", swallow)
        add("after")
    assert (entries(engine), states(engine)) == (["after"], {})


def test_an_async_function(engine):
    @atomic(key="order", name="n")
    async def place(order):
        await Entry.objects.acreate(entry=order)
        assert order != "fails"
        return uuid.uuid4()

    async def main():
        with pytest.raises(AssertionError):
            await place("fails")
        assert await place("A") == await place("A")

    async_to_sync(main)()
    assert entries(engine) == ["A"]


def test_a_write_to_another_alias_is_refused(engine, other_alias):
    def on_purpose():
        with outside():
            add("meant", "other")

    with pytest.raises(TransactionMisuse, match=r"DATABASES\['other'\]"):
        debit("A", lambda: add("stray", "other"))
    debit("A", lambda: (on_purpose(), on_commit(lambda: add("later", "other"))))
    assert (entries(engine), entries(other_alias)) == (["A"], ["meant", "later"])


@only("postgresql", "mysql")
def test_the_orm_is_refused_in_a_sqlalchemy_handler(engine):
    with engine.begin() as db:
        onceward.messaging.send(db, "t", 1)
    onceward.messaging.Consumer(engine, "t", lambda db, m: add("x"), group="g", attempts=1).drain()
    with engine.connect() as db:
        error = db.scalar(sa.text("SELECT error FROM onceward_dead_letters"))
    assert (entries(engine), "onceward.django" in error) == ([], True)


@pytest.mark.parametrize("commits", [True, False])
def test_a_leased_function_is_done_when_its_block_commits(engine, new_store, commits):
    store = new_store("sqlite")
    place = idempotent(store, key="order", name="n", wait=0)(lambda order: add(order))
    with contextlib.suppress(KeyError), transaction.atomic():
        assert place("A") == place("A")
        with contextlib.suppress(KeyError), transaction.atomic():
            place("in a savepoint")
            raise KeyError
        assert states(store) == {"A": "running", "in a savepoint": "unknown"}
        if not commits:
            raise KeyError
    assert (entries(engine), states(store)["A"]) == (
        (["A"], "done") if commits else ([], "unknown")
    )


@pytest.mark.parametrize("is_in_a_test_case", [False, True])
def test_a_lock_is_held_until_the_block_ends(new_store, stack, is_in_a_test_case):
    store = new_store("sqlite")
    if is_in_a_test_case:
        (block := transaction.atomic())._from_testcase = True
        stack.enter_context(block)
    with Lock(store, "n") as held:
        pass
    assert held._is_released
    with transaction.atomic():
        with transaction.atomic(), Lock(store, "n", wait=0) as held:
            pass
        assert not held._is_released
    assert held._is_released


def test_a_consumer_undoes_a_failed_message_alone(engine):
    hooks = []

    def handler(message):
        add(message.id)
        on_commit(lambda: hooks.append(message.id in entries(engine) and message.id))
        if message.id == "swallowed":
            with contextlib.suppress(IntegrityError):
                add(None)
        assert message.id != "fails"

    for id_ in ("0", "fails", "swallowed", "0", "1"):
        send("t", None, id=id_)
    Consumer("t", handler, group="g", attempts=2, delay=0).drain()
    assert entries(engine) == hooks == ["0", "1"]


@only("postgresql", "mysql")
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.thorough("mysql")
def test_concurrent_handlers_each_have_a_connection_which_is_closed_at_the_end(engine, is_async):
    together, used = threading.Barrier(4, timeout=PATIENCE), set()

    def handler(message: Message[int]):
        add(message.id)
        used.add(connections["default"])
        together.wait()

    async def awaited(message: Message[int]):
        await sync_to_async(handler)(message)

    for id_ in (ids := [f"{n % 4}.{n}" for n in range(12)]):
        send("t", 1, id=id_, partition_key=id_[0])
    Consumer({"t": awaited if is_async else handler}, group="g", concurrency=4).drain()
    assert by_key(entries(engine)) == by_key(ids)
    assert [each.connection for each in used] == [None] * 4


@pytest.mark.thorough("mysql")
def test_a_batch_is_split_and_its_dead_letter_compensated_through_the_orm(engine):
    def handler(messages: list[Message]):
        for message in messages:
            add(message.id)
            assert message.id != "k.2"

    for number in range(4):
        send("t", None, id=f"k.{number}", partition_key="k")
    compensate = lambda message, error: add(f"undo {message.id}")  # noqa: E731
    Consumer("t", handler, group="g", attempts=1, on_dead_letter=compensate).drain()
    assert entries(engine) == ["k.0", "k.1", "undo k.2"]


@only("postgresql")
@pytest.mark.parametrize("scope", ["LOCAL", "SESSION"])
def test_no_setting_outlasts_its_message(scope):
    seen = []

    def handler(message):
        with connection.cursor() as cursor:
            cursor.execute("SELECT current_setting('app.tenant', true)")
            seen.append(cursor.fetchone()[0] == "a")
            cursor.execute(f"SET {scope} app.tenant = 'a'")

    for _ in range(3):
        send("t", None)
    Consumer("t", handler, group="g").drain()
    assert seen == [False] * 3


@only("postgresql", "mysql")
@pytest.mark.parametrize("delivery", ["effectively-once", "at-least-once"])
@pytest.mark.thorough("at-least-once-mysql")
def test_a_consumer_survives_a_dropped_connection(engine, delivery):
    runs = []

    def drop():
        is_postgresql = connection.vendor == "postgresql"
        with connection.cursor() as cursor, outside(), engine.begin() as db:
            cursor.execute("SELECT pg_backend_pid()" if is_postgresql else "SELECT connection_id()")
            kill = "SELECT pg_terminate_backend(%d, 5000)" if is_postgresql else "KILL %d"
            db.exec_driver_sql(kill % cursor.fetchone())

    def handler(message):
        runs.append(message.id)
        if len(runs) == 2:
            drop()
        add(message.id)

    for id_ in "012":
        send("t", None, id=id_, partition_key="k")
    if delivery == "effectively-once":
        drop()  # while it is idle
    Consumer("t", handler, group="g", delivery=delivery, delay=0).drain()
    assert entries(engine) == ["0", "1", "2"]


@only("postgresql")
def test_a_views_block_raises_a_deferred_constraints_error(stack, engine):
    with engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED"))

    def view(request):
        add("plain")
        with connection.cursor() as cursor, cursor.copy("COPY ledger (entry) FROM STDIN") as copy:
            copy.write_row(["copied"])
        try:
            with transaction.atomic():
                add("plain")
        except IntegrityError:
            return HttpResponse(status=409)
        return HttpResponse()

    stack.enter_context(harness.site(view, ATOMIC=True))
    response = harness.sender(WSGIHandler())(headers=keyed("k"))
    assert (response.status_code, entries(engine)) == (409, ["plain", "copied"])


def post(stack, view, key="k", handler=WSGIHandler):
    stack.enter_context(harness.site(view, ATOMIC=True))
    return harness.sender(handler())(headers=keyed(key) if key else {})


def test_an_atomic_function_in_a_keyed_view(stack, engine):
    def view(request):
        debit("A")
        with transaction.atomic():
            debit("B")
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            debit("undone")
            debit("C", lambda: 1 / 0)
        return HttpResponse()

    onceward.migrate(engine)
    assert (post(stack, view).status_code, entries(engine)) == (200, ["A", "B"])


@pytest.mark.parametrize("is_in_a_block", [False, True])
def test_a_blocks_rollback_spares_what_the_driver_wrote_before(stack, engine, is_in_a_block):
    def view(request):
        with contextlib.suppress(KeyError), transaction.atomic():
            raise KeyError
        with transaction.atomic() if is_in_a_block else contextlib.nullcontext():
            connection.connection.cursor().execute("INSERT INTO ledger (entry) VALUES ('raw')")
        with contextlib.suppress(IntegrityError), transaction.atomic():
            add(None)
        return HttpResponse()

    assert (post(stack, view).status_code, entries(engine)) == (200, ["raw"])


@only("sqlite")
@pytest.mark.parametrize("key", ["k", None])
def test_on_commit_in_an_async_view(stack, key):
    seen = []

    async def view(request):
        on_commit(lambda: seen.append(1))
        return HttpResponse()

    assert (post(stack, view, key, ASGIHandler).status_code, seen) == (200, [1])


@only("sqlite")
def test_one_messages_failing_callback_costs_the_others_nothing():
    seen = []
    for id_ in "102":
        send("t", None, id=id_)
    handler = lambda m: transaction.on_commit(lambda: seen.append(2 // int(m.id)))  # noqa: E731
    Consumer("t", handler, group="g").drain()
    assert seen == [2, 1]


@only("postgresql")
def test_a_lock_that_is_lost_once_the_commit_is_sent_raises_nothing(engine, new_store, monkeypatch):
    store, helds, send_batch = new_store("sqlite"), [], batches.send

    def locking():
        with Lock(store, "n") as held:
            helds.append(held)

    def send_and_lose_the_lock(connection, statements, **options):
        if "COMMIT" in statements:
            helds[0]._until = 0
        return send_batch(connection, statements, **options)

    monkeypatch.setattr(batches, "send", send_and_lose_the_lock)
    debit("A", locking)
    assert (entries(engine), helds[0].lost) == (["A"], True)


def work_until_killed(url, step):
    with harness.database(url):
        edge = processes.die_at_step(step)

        def at_edges(execute, *given):
            edge()
            return (execute(*given), edge())[0]

        def bill(message):
            add(f"billed {message.json()['order']}")

        with connection.execute_wrapper(at_edges):
            debit("A")
            Consumer("paid", bill, group="g", lease=0.2, attempts=1000).drain()


@pytest.mark.thorough
def test_it_debits_sends_and_consumes_once_through_kills(sql_store, engine):
    onceward.migrate(engine)
    deaths = 0
    while processes.exit_code(work_until_killed, sql_store, 1 + deaths * (deaths + 7) // 8):
        deaths += 1
        assert len(set(entries(engine))) == len(entries(engine))
    assert (entries(engine), deaths > 5) == (["A", "billed A"], True)


@only("sqlite")
def test_a_lock_in_a_block_loads_no_sqlalchemy(new_store):
    program = """
import sys, django
from django.conf import settings
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": database})
django.setup()
from django.db import transaction
from onceward import idempotent
from onceward.coordination import Lock
with transaction.atomic(), Lock(sys.argv[1], "n"):
    idempotent(sys.argv[1], key="k", name="n")(lambda k: k)(1)
sys.exit("sqlalchemy" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program, new_store("redis")]).returncode == 0
