"""`enqueue`, `.delay()` in a transaction, and the relay."""

import asyncio
import contextlib
import os
import sqlite3
import threading
import unittest
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import kombu
import pytest
import sqlalchemy as sa
from celery import Celery, Task, chain, chord, group, signals
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import TestCase
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import onceward
from onceward import ConfigurationError, TransactionMisuse, aio, current_session, outside
from onceward.celery import AtomicTask, IdempotentTask, enqueue, relay_from, relays
from onceward.http.asgi import IdempotencyMiddleware
from onceward.messaging import Consumer, Relay, send
from onceward.storage.registry import open_store
from tests.celery.conftest import Queue
from tests.shops.djangoshop import harness
from tests.support import stores
from tests.support.stores import Entry, entries, only, write
from tests.support.waiting import PATIENCE, until
from tests.support.web import client_of, keyed

sqlite = only("sqlite")
both_brokers = pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)


def make_tasks(queue, store):
    @queue.task(AtomicTask, store=store)
    def settle(order):
        write(current_session(), f"settled {order}")
        return order

    @queue.task(Task)
    def plain(order):
        return order

    return settle, plain


@pytest.fixture
def tasks(queue, engine):
    return make_tasks(queue, engine)


def published(queue, store):
    """What is in the broker before any relay has run, and what a relay then adds."""
    before = queue.sent()
    queue.relay(store)
    return before, queue.sent()


@both_brokers
@pytest.mark.thorough("rabbitmq", "mysql")
def test_a_task_is_published_if_and_only_if_the_transaction_commits(queue, engine, tasks):
    settle, plain = tasks
    with engine.begin() as db:
        result = enqueue(db, settle.s("A"))
        enqueue(db, plain.s("B"))
    with Session(engine) as db:
        enqueue(db, settle.s("rolled back"))
    assert not queue.take()
    queue.relay(engine)
    assert (queue.run_all(), result.get(), entries(engine)) == (["done"] * 2, "A", ["settled A"])


@sqlite
def test_a_chain_a_group_and_a_chord_wait_for_the_commit(queue, engine, tasks):
    _, plain = tasks
    with engine.begin() as db:
        chained = enqueue(db, chain(plain.s("A"), plain.s()))
        grouped = enqueue(db, group(plain.s("B"), plain.s("C")))
        joined = enqueue(db, chord([plain.s("D"), plain.s("E")], plain.s()))
    assert not queue.take()
    queue.relay(engine)
    queue.run_all()
    assert (chained.get(), grouped.get(), joined.get()) == ("A", ["B", "C"], ["D", "E"])


@sqlite
@pytest.mark.parametrize("form", ["countdown", "aware", "naive", "text"])
def test_a_countdown_or_eta_waits_in_the_database(queue, engine, tasks, form):
    def after(seconds):
        moment = datetime.now(UTC) + timedelta(seconds=seconds)
        etas = {"aware": moment, "naive": moment.replace(tzinfo=None), "text": moment.isoformat()}
        return {"eta": etas[form]} if form in etas else {"countdown": seconds}

    with engine.begin() as db:
        for order, seconds in (("later", 600), ("soon", 0.1), ("past", -5)):
            enqueue(db, tasks[0].s(order).set(**after(seconds)))
    queue.relay(engine, patience=60)
    messages = queue.take()
    assert sorted(each.decode()[0][0] for each in messages) == ["past", "soon"]
    assert [each.headers["eta"] for each in messages] == [None, None]


@sqlite
@both_brokers
@pytest.mark.thorough("rabbitmq")
@pytest.mark.parametrize("options", [{}, {"serializer": "pickle", "compression": "zlib"}])
def test_the_message_is_the_one_that_celery_would_send(queue, engine, tasks, stack, options):
    def add_a_header(headers, **_):
        headers["trace"] = "of the sender"

    signals.before_task_publish.connect(add_a_header)
    stack.callback(signals.before_task_publish.disconnect, add_a_header)
    name = f"{queue.name}.urgent"
    exchange = kombu.Exchange(name, "topic")
    queue.app.amqp.queues.add(kombu.Queue(name, exchange, "order.#", max_priority=5))
    options |= {"queue": name, "routing_key": "order.paid", "priority": 3, "task_id": "same"}
    signature = tasks[1].s([Decimal("9.90"), "é\n", uuid.UUID(int=1)]).set(**options)
    with engine.begin() as db:
        enqueue(db, signature)
    queue.relay(engine)  # which declares the queue
    signature.delay()
    relayed, direct = queue.take(name)
    for each in (relayed, direct):
        each.properties.pop("delivery_tag", None)
    assert (relayed.body, relayed.headers) == (direct.body, direct.headers)
    assert (relayed.properties, relayed.headers["trace"]) == (direct.properties, "of the sender")


@sqlite
def test_enqueuing_needs_neither_the_broker_nor_the_backend(queue, broker, engine, relayed, stack):
    relay, url = relayed(broker)
    distant = Queue(url, stack)
    distant.app.conf.update(result_backend=url, task_default_queue=queue.name)
    settle, _ = make_tasks(distant, engine)
    relay.go_down()
    with engine.begin() as db:
        assert not enqueue(db, settle.s("A")).ignored
    with pytest.raises(onceward.BrokerUnavailable):
        relays._WorkerRelay(distant.app, open_store(engine)).run_once()
    relay.come_up()
    distant.relay(engine)
    assert [each.headers["ignore_result"] for each in queue.take()] == [False]


@sqlite
@pytest.mark.thorough
@pytest.mark.parametrize("broker", ["rabbitmq"], indirect=True)
def test_what_rabbitmq_refuses_is_a_dead_letter_and_the_rest_goes_on(
    queue, engine, sql_store, tasks, command
):
    plain, add = tasks[1], queue.app.amqp.queues.add
    queue.take(clashing := f"{queue.name}.clashing")
    add(kombu.Queue(clashing, max_priority=5))
    add(kombu.Queue(unbound := f"{queue.name}.unbound", kombu.Exchange(unbound, "topic"), "a"))
    with engine.begin() as db:
        enqueue(db, plain.s("A"))
        enqueue(db, plain.s("x").set(queue=clashing))
        enqueue(db, plain.s("x").set(queue=unbound, routing_key="b"))
        enqueue(db, plain.s("x").set(exchange="missing", routing_key="b"))
        send(db, "onceward.celery.shop", b"not a task")
        enqueue(db, plain.s("B"))
    queue.relay(engine)
    assert set(queue.sent()) == {"A", "B"}
    with engine.connect() as db:
        assert db.scalar(sa.text("SELECT count(*) FROM onceward_dead_letters")) == 4


@sqlite
@pytest.mark.thorough
@pytest.mark.parametrize("broker", ["rabbitmq"], indirect=True)
def test_a_task_stays_in_the_outbox_until_rabbitmq_confirms_it(queue, engine, tasks):
    full = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queue.app.amqp.queues.add(kombu.Queue(name := f"{queue.name}.small", queue_arguments=full))
    with engine.begin() as db:
        for order in "AB":
            enqueue(db, tasks[1].s(order).set(queue=name))
    relays._WorkerRelay(queue.app, open_store(engine)).run_once()
    assert queue.sent(name) == ["A"]
    queue.relay(engine)
    assert queue.sent(name) == ["B"]


@sqlite
def test_it_raises_if_no_worker_would_read_the_outbox(queue, engine, new_store):
    queue.task(AtomicTask, store="redis://is.no.sql", name="mistaken")(lambda: None)
    settle, plain = make_tasks(queue, new_store("sqlite"))
    delay = onceward.atomic(key="order", name="order")(lambda db, order: settle.delay(order).id)
    with engine.begin() as db:
        for attempt in (lambda: enqueue(db, plain.s("A")), lambda: delay(db, "A")):
            with pytest.raises(ConfigurationError, match=r"relay_from\(app, URL\)"):
                attempt()
        with pytest.raises(ConfigurationError, match="takes a signature"):
            enqueue(db, plain)
        relay_from(queue.app, str(engine.url))
        with pytest.raises(ConfigurationError, match="several Celery apps"):
            enqueue(db, plain.s("A") | Celery(set_as_current=False).signature("other"))
        enqueue(db, plain.s("A"))
    assert published(queue, engine) == ([], ["A"])


@sqlite
def test_a_signature_that_was_sent_before_waits_for_the_commit_too(queue, engine):
    relay_from(queue.app, engine)
    (signature := queue.app.signature("elsewhere", ["A"])).delay()
    with engine.begin() as db:
        enqueue(db, signature)
    assert published(queue, engine) == (["A"], ["A"])


@sqlite
def test_an_ordinary_relay_leaves_tasks_to_the_workers(
    queue, engine, sql_store, tasks, new_store, command
):
    with engine.begin() as db:
        send(db, "paid", 1)
        enqueue(db, tasks[0].s("A"))
        enqueue(db, tasks[0].s("B").set(eta=datetime(2020, 1, 1, tzinfo=UTC)))
    Relay(engine, other := new_store("sqlite"), name="usual").drain()
    with sa.create_engine(other).connect() as db:
        assert db.scalars(sa.text("SELECT topic FROM onceward_outbox")).all() == ["paid"]
    assert command("messages", "status", "--store", sql_store).count("usual") == 1
    assert sorted(published(queue, engine)[1]) == ["A", "B"]


# What a handler does, its answer, and whether the task is then sent.
HANDLERS = [
    ("add delay", 201, True),
    ("add delay commit", 201, True),
    ("add flush delay commit", 201, True),
    ("add commit delay", 201, True),
    ("add commit read delay close", 201, True),
    ("add commit delay", 404, True),
    ("delay", 404, True),
    ("add later commit", 201, True),
    ("listen add commit", 201, True),
    ("add delay rollback", 201, False),
    ("add flush delay", 409, False),
    ("add savepoint add delay undo commit", 201, False),
    ("add delay savepoint add undo commit", 201, True),
    ("add delay savepoint outermost", 201, True),
]


async def post(store, settle, steps, status, headers):
    def act(db):
        savepoints = []
        for step in steps.split():
            if step == "delay":
                yield lambda: settle.delay("A")
            elif step == "later":
                yield lambda: onceward.on_commit(lambda: settle.delay("A"))
            elif step == "listen":
                session = getattr(db, "sync_session", db)
                sa.event.listen(session, "after_flush", lambda *_: settle.delay("A"))
            elif step == "add":
                yield lambda: db.add(Entry(entry="order"))
            elif step == "read":
                yield lambda: db.execute(sa.select(1))
            elif step == "outermost":
                yield db.get_transaction().commit
            elif step == "savepoint":
                savepoints.append((yield db.begin_nested))
            else:
                yield savepoints.pop().rollback if step == "undo" else getattr(db, step)

    async def view(request):
        actions, result = act(current_session()), None
        with contextlib.suppress(StopIteration):
            while True:
                result = actions.send(result)()
                result = await result if hasattr(result, "__await__") else result
        return Response(status_code=status)

    app = IdempotencyMiddleware(
        Starlette(routes=[Route("/", view, methods=["POST"])]), store, atomic=True
    )
    async with client_of(app) as client:
        for _ in range(2 if headers else 1):
            assert (await client.post("/", headers=headers)).status_code == status


@pytest.mark.thorough("postgresql", "mysql")
@pytest.mark.parametrize("kind", ["sqlite+aiosqlite", *stores.SQL, "postgresql+asyncpg"])
@pytest.mark.parametrize("key", ["keyed", "unkeyed"])
async def test_delay_in_a_request(queue, new_store, kind, key):
    url = new_store(kind)
    stores.LEDGER.create(engine := sa.create_engine(stores.with_driver(url)))
    settle, _ = make_tasks(queue, url)
    await asyncio.to_thread(queue.relay, engine)
    for steps, status, is_sent in HANDLERS:
        await post(url, settle, steps, status, keyed(f"{steps} {status}") if key == "keyed" else {})
        direct, relayed = await asyncio.to_thread(published, queue, engine)
        assert direct + relayed == ["A"] * is_sent, (steps, status)
        # Without a key, a task that follows the commit has no transaction to wait for.
        is_late = key == "unkeyed" and steps.endswith(("delay", "close"))
        assert not direct or is_late or "later" in steps, steps
    engine.dispose()


@sqlite
async def test_a_keyed_request_that_fails_sends_nothing(queue, engine, tasks):
    await post(engine, tasks[0], "add commit delay", 503, keyed("1"))
    assert published(queue, engine) == ([], [])


@sqlite
async def test_a_request_without_a_key_also_learns_that_no_worker_reads(queue, engine, new_store):
    settle, _ = make_tasks(queue, new_store("sqlite"))
    with pytest.raises(ConfigurationError, match="relay_from"):
        await post(engine, settle, "add commit delay", 201, {})
    for key in ({}, keyed("1")):  # after the real commit, it needs none
        await post(engine, settle, "add later commit", 201, key)
    assert queue.sent() == ["A", "A"]


@sqlite
def test_delay_in_a_function_a_handler_and_a_task(queue, engine, tasks):
    settle, _ = tasks

    @onceward.atomic(key="order")
    def place(db, order):
        with pytest.raises(TransactionMisuse, match="would never end"):
            settle.delay(order).get()
        with outside():
            settle.delay(f"outside {order}")
        send(db, "placed", order)

    @queue.task(AtomicTask, store=engine)
    def parent():
        settle.apply_async(["of a task"], countdown=0)
        current_session().add(Entry(entry="flushed at the end"))
        sa.event.listen(current_session(), "after_flush", lambda *_: settle.delay("of a listener"))

    for order, ending in (("A", "commit"), ("A", "commit"), ("B", "rollback")):
        with Session(engine) as db:
            place(db, order)
            getattr(db, ending)()
    Consumer(engine, "placed", lambda db, message: settle.delay("of a handler"), group="g").drain()
    parent.apply().get()
    outsiders = ["outside A", "outside B"]
    assert published(queue, engine) == (
        outsiders,
        ["A", "of a handler", "of a listener", "of a task"],
    )


@pytest.mark.thorough("postgresql")
@pytest.mark.parametrize("kind", ["sqlite+aiosqlite", "postgresql+asyncpg"])
async def test_async_sessions_and_connections(queue, async_ledger, kind):
    engine, watch = async_ledger(kind)
    settle, _ = make_tasks(queue, watch)

    @onceward.atomic(key="order")
    async def place(db, order):
        settle.delay(order)
        assert order != "fails"

    async def handle(db, message):
        settle.delay("of a handler")

    async with AsyncSession(engine) as db, db.begin():
        await place(db, "first")
        await place(db, "second")
        with pytest.raises(AssertionError):
            await place(db, "fails")
        await aio.enqueue(db, settle.s("enqueued"))
        await aio.send(db, "placed", 1)
    async with engine.begin() as db:
        with pytest.raises(TransactionMisuse, match=r"aio\.enqueue"):
            await place(db, "on a connection")
    await aio.Consumer(engine, "placed", handle, group="g").drain()
    await engine.dispose()
    sent = await asyncio.to_thread(published, queue, watch)
    assert sent == ([], ["first", "second", "enqueued", "of a handler"])


@sqlite
@pytest.mark.parametrize("key", [keyed("1"), {}], ids=["keyed", "unkeyed"])
async def test_an_eager_task_runs_after_the_commit(queue, engine, tasks, key):
    queue.app.conf.task_always_eager = True
    await post(engine, tasks[0], "add delay rollback add delay", 201, key)
    await post(engine, tasks[0], "add commit delay", 201, key and keyed("2"))
    with engine.begin() as db:
        result = enqueue(db, tasks[0].s("B"))
    assert (entries(engine), result.get()) == ([*["order", "settled A"] * 2, "settled B"], "B")


@pytest.fixture
def in_django(queue, stack, sql_store, engine):
    stack.enter_context(harness.database(sql_store))

    @queue.task(AtomicTask)
    def settle(order):
        harness.Entry.objects.create(entry=f"settled {order}")
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            harness.Entry.objects.create(entry="undone")
            raise ZeroDivisionError
        assert order != "fails"

    return settle


@pytest.mark.thorough("mysql")
def test_django_needs_no_store(queue, engine, in_django):
    email = queue.task(IdempotentTask, key="order")(lambda order: None)
    with transaction.atomic():
        in_django.delay("A")
        in_django.delay_on_commit("fails")
        enqueue(connection, email.s("B"))
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            in_django.delay("rolled back")
            raise ZeroDivisionError
    assert not queue.take()
    queue.relay(relays.django_store("default").engine)
    assert [queue.run(each) for each in queue.take() * 2] == ["done", "AssertionError", "done"] * 2
    assert (entries(engine), len(stores.states(engine))) == (["settled A"], 2)
    in_django.delay("outside a block")
    assert queue.sent() == ["outside a block"]


@sqlite
def test_an_eager_task_runs_in_a_django_test_case(queue, in_django):
    queue.app.conf.update(task_always_eager=True, task_eager_propagates=True)

    class Case(TestCase):
        def runTest(self):
            with transaction.atomic():
                in_django.delay("A")
                failed = in_django.delay("fails")
            assert [each.entry for each in harness.Entry.objects.all()] == ["settled A"]
            assert failed.state == "FAILURE"

    assert unittest.TestSuite([Case()]).run(unittest.TestResult()).wasSuccessful()


@sqlite
def test_a_block_on_an_alias_that_no_worker_reads_raises(in_django, other_alias):
    with transaction.atomic("other"), pytest.raises(ConfigurationError, match="using='other'"):
        in_django.delay("A")


@only("postgresql")
def test_a_django_task_whose_connection_is_cut_runs_again(queue, engine, in_django):
    ends = ["SELECT 1", "SELECT pg_terminate_backend(pg_backend_pid())"]

    @queue.task(AtomicTask)
    def settle():
        harness.Entry.objects.create(entry="A")
        connection.cursor().execute(ends.pop())

    settle.delay()
    assert (queue.run_all(), entries(engine)) == (["Ignore", "done"], ["A"])


@pytest.mark.thorough("postgresql", "mysql")
@pytest.mark.parametrize("handler", [WSGIHandler, ASGIHandler])
@pytest.mark.parametrize("is_async", [False, True])
def test_delay_in_a_django_view(queue, engine, in_django, handler, is_async):
    def view(request):
        in_django.delay(status := int(request.GET["status"]))
        return HttpResponse(status=status)

    async def async_view(request):
        return view(request)

    with harness.site(async_view if is_async else view, ATOMIC=True):
        for status in (201, 201, 503):
            answer = harness.sender(handler())(
                params={"status": status}, headers=keyed(f"{status}")
            )
            assert answer.status_code == status
    assert published(queue, engine) == ([], [201])


def test_an_app_has_one_topic_whether_its_module_is_run_or_imported(monkeypatch):
    spec = type("Spec", (), {"name": "shop.tasks"})
    monkeypatch.setattr("__main__.__spec__", spec)
    topics = {
        relays.topic_of(Celery(name, set_as_current=False)) for name in ("__main__", "shop.tasks")
    }
    assert topics == {"onceward.celery.shop.tasks"}


@sqlite
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_waits_for_the_relays_pass(queue, engine, tasks, monkeypatch, stack):
    """Or the child would believe for ever that another of its connections holds the write lock."""
    is_writing, may_end = threading.Event(), threading.Event()

    def slowly(outbox, db, topics):
        db.execute(sa.text("UPDATE onceward_topics SET head = head"))
        is_writing.set()
        may_end.wait(PATIENCE)
        monkeypatch.undo()
        return []

    monkeypatch.setattr("onceward.messaging.outbox.relaying.Outbox.lease", slowly)
    with engine.begin() as db:
        enqueue(db, tasks[0].s("A"))
    engine.dispose()
    relay = relays._WorkerRelay(queue.app, open_store(engine))
    relay.start()
    stack.callback(relay.end)
    is_writing.wait(PATIENCE)

    def end_once_the_fork_waits():
        with contextlib.suppress(AssertionError):
            until(lambda: relay.turns._waiting, patience=2)
        may_end.set()

    threading.Thread(target=end_once_the_fork_waits).start()
    if not (child := os.fork()):
        try:
            sqlite3.connect(engine.url.database, timeout=4).execute("BEGIN IMMEDIATE")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
