"""Django's ATOMIC: the key in the transaction of Django's own connection."""

import contextlib
import subprocess
import sys

import pytest
import sqlalchemy as sa
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import IntegrityError, connection, transaction
from django.http import Http404, HttpResponse

from onceward import idempotent
from onceward.keys import rows
from tests.shops.djangoshop import harness
from tests.shops.djangoshop.harness import Entry
from tests.support.servers import free_port
from tests.support.stores import entries, only, states
from tests.support.waiting import until
from tests.support.web import keyed, problem_of, replayed

pytestmark = pytest.mark.migrated


@pytest.fixture(params=[WSGIHandler, ASGIHandler])
def serve(request, stack, sql_store, engine):
    """Gives a function that sends the view a keyed request."""

    def make(view, url=sql_store, options=None, **database):
        stack.enter_context(harness.database(url, **database))
        stack.enter_context(harness.site(view, ATOMIC=True, **options or {}))
        send = harness.sender(request.param())
        return lambda key="k", **more: send(headers=keyed(key), **more)

    return make


def add(entry):
    return Entry.objects.create(entry=entry)


@pytest.mark.parametrize("atomic_requests", [False, True])
@pytest.mark.thorough("mysql")
def test_nested_blocks_and_on_commit(serve, engine, sql_store, atomic_requests):
    hooks = []

    def view(request):
        add("plain")
        with transaction.atomic():
            add("nested")
            transaction.on_commit(lambda: hooks.append((entries(engine), states(sql_store))))
        with contextlib.suppress(KeyError), transaction.atomic():
            add("undone")
            transaction.on_commit(lambda: hooks.append("undone"))
            raise KeyError
        return HttpResponse(len(entries(engine)))

    post = serve(view, ATOMIC_REQUESTS=atomic_requests)
    assert [(r.text, replayed(r)) for r in (post(), post())] == [("0", False), ("0", True)]
    assert hooks == [(["plain", "nested"], {"k": "done"})]


@pytest.mark.parametrize(
    ("ending", "atomic_requests", "kept", "is_done"),
    [
        (409, False, True, True),
        (408, False, False, False),
        (429, False, False, False),
        (503, False, False, False),
        (KeyError, False, False, False),
        (Http404, False, True, True),
        (Http404, True, False, False),
    ],
)
@pytest.mark.thorough("ASGIHandler-mysql", "WSGIHandler-postgresql", "ASGIHandler-sqlite", "mysql")
def test_what_is_committed(serve, engine, sql_store, ending, atomic_requests, kept, is_done):
    hooks = []

    def view(request):
        add("tried")
        transaction.on_commit(lambda: hooks.append("tried"))
        if isinstance(ending, int):
            return HttpResponse(status=ending)
        raise ending

    status = {KeyError: 500, Http404: 404}.get(ending, ending)
    assert serve(view, ATOMIC_REQUESTS=atomic_requests)().status_code == status
    assert entries(engine) == hooks == ["tried"] * kept
    assert states(sql_store) == ({"k": "done"} if is_done else {})


def read_only():
    Entry.objects.count()
    Entry.objects.filter(entry="no such").update(entry="changed")


def undone():
    with contextlib.suppress(KeyError), transaction.atomic():
        with transaction.atomic():
            add("undone")
        raise KeyError


def broken():
    with contextlib.suppress(IntegrityError):
        clash_in_the_orm(add("undone").id)


def written_before_a_rollback():
    add("kept")
    undone()


def hooked():
    transaction.on_commit(lambda: add("kept"))


@pytest.mark.parametrize("work", [read_only, undone, broken, written_before_a_rollback, hooked])
@pytest.mark.thorough("ASGIHandler")
def test_a_403_keeps_the_key_only_with_an_effect(serve, engine, work):
    post = serve(lambda _: work() or HttpResponse(status=403))
    is_kept = work in (written_before_a_rollback, hooked)
    assert [(r.status_code, replayed(r)) for r in (post(), post())] == [
        (403, False),
        (403, is_kept),
    ]
    assert entries(engine) == ["kept"] * is_kept


@pytest.mark.thorough("mysql")
def test_rest_frameworks_rollback_under_atomic_requests(serve, engine):
    from rest_framework import decorators, exceptions

    @decorators.api_view(["POST"])
    @decorators.authentication_classes([])
    def view(request):
        add("tried")
        raise exceptions.ValidationError("no sku")

    post = serve(view, ATOMIC_REQUESTS=True)
    assert (post().status_code, replayed(post()), entries(engine)) == (400, True, [])


def clash_in_the_orm(taken):
    Entry.objects.create(id=taken, entry="clash")


def clash_on_a_cursor(taken):
    connection.cursor().execute("INSERT INTO ledger VALUES (%s, 'clash')", [taken])


@pytest.mark.parametrize("clash", [clash_in_the_orm, clash_on_a_cursor])
@pytest.mark.thorough("ASGIHandler-mysql")
def test_a_view_that_catches_what_broke_its_transaction(serve, engine, caplog, clash):
    def view(request):
        with contextlib.suppress(IntegrityError):
            clash(add("tried").id)
        return HttpResponse(status=int(request.body))

    post = serve(view)
    assert (post(content="409").status_code, replayed(post(content="409"))) == (409, True)
    if clash is clash_on_a_cursor and engine.name != "postgresql":  # nothing is broken
        assert entries(engine) == ["tried"]
        return
    assert (post("other", content="201").status_code, entries(engine)) == (500, [])
    assert "transaction.atomic()" in caplog.text


def test_an_on_commit_function_that_raises_changes_nothing(serve, engine, caplog):
    def view(request):
        transaction.on_commit(lambda: clash_in_the_orm(add("later").id))
        return HttpResponse(add("paid").entry)

    post = serve(view)
    assert [post().text for _ in range(2)] == ["paid"] * 2
    assert (entries(engine), "IntegrityError" in caplog.text) == (["paid", "later"], True)


@only("sqlite", "postgresql")
def test_a_deferred_constraint_commits_nothing(serve, engine, sql_store, caplog):
    with engine.begin() as db:
        reference = "REFERENCES ledger DEFERRABLE INITIALLY DEFERRED"
        db.execute(sa.text(f"CREATE TABLE notes (entry INTEGER {reference})"))

    def view(request):
        connection.cursor().execute("INSERT INTO notes VALUES (404)")
        return HttpResponse(add("paid").entry)

    assert (serve(view)().status_code, entries(engine), states(sql_store)) == (500, [], {})
    assert "django.db.utils.IntegrityError" in caplog.text


@pytest.mark.parametrize("how", ["rollback", "close"])
def test_a_transaction_that_ended_under_the_view(serve, engine, how):
    endings = [how]

    def view(request):
        add("first")
        if endings:  # as a deadlock on MySQL does, or a lost connection
            getattr(connection.connection, endings.pop())()
        return HttpResponse()

    post = serve(view)
    assert (problem_of(post()), entries(engine)) == ((503, "store-unavailable"), [])
    assert (post().status_code, entries(engine)) == (200, ["first"])


def test_an_async_view_writes_in_the_transaction(serve, engine):
    async def view(request):
        await Entry.objects.acreate(entry="tried")
        return HttpResponse(status=int(request.body))

    post = serve(view)
    assert (post(content="500").status_code, entries(engine)) == (500, [])
    assert (post(content="201").status_code, entries(engine)) == (201, ["tried"])


def test_a_write_from_another_thread_is_refused(serve, engine, caplog):
    def stray():
        with contextlib.closing(connection), contextlib.suppress(Exception):
            add("stray")

    async def view(request):
        await sync_to_async(stray, thread_sensitive=False)()
        return HttpResponse()

    assert (serve(view)().status_code, entries(engine)) == (500, [])
    assert "another thread's connection" in caplog.text


@only("sqlite")
def test_a_leased_call_on_the_same_file(serve, sql_store, caplog):
    mail = idempotent(sql_store, key="to", name="mail")(lambda to: None)

    def view(request):
        mail("now") if request.body else transaction.on_commit(lambda: mail("later"))
        return HttpResponse()

    post = serve(view)
    assert (post(content="now").status_code, "write lock" in caplog.text) == (500, True)
    assert (post().status_code, states(sql_store)) == (200, {"k": "done", "later": "done"})


@only("postgresql", "mysql")
def test_a_database_that_is_down(serve, sql_store):
    down = sa.make_url(sql_store).set(port=free_port())
    assert problem_of(serve(HttpResponse, down)()) == (503, "store-unavailable")


@only("postgresql", "mysql")
def test_a_kept_connection_that_died_while_idle(stack, sql_store, relayed):
    relay, url = relayed(sql_store)
    stack.enter_context(harness.database(url, CONN_MAX_AGE=None))
    stack.enter_context(harness.site(lambda _: HttpResponse(), ATOMIC=True))
    send = harness.sender(WSGIHandler())
    for key in "12":
        assert send(headers=keyed(key)).status_code == 200
        relay.cut()


@only("postgresql")
@pytest.mark.parametrize(
    "options",
    [{"server_side_binding": True}, {"isolation_level": 4}, {"pool": {"min_size": 1}}],
    ids=str,
)
def test_postgresqls_options(serve, engine, stack, options):
    post = serve(lambda _: HttpResponse(add("paid").entry), OPTIONS=options, TIME_ZONE="Asia/Tokyo")
    stack.callback(connection.close_pool)
    assert ([post().text for _ in range(2)], entries(engine)) == (["paid"] * 2, ["paid"])


def test_expired_keys_run_again_and_are_swept(serve, engine):
    post = serve(lambda _: HttpResponse(), options={"TTL": 0.01})
    post("old")
    until(lambda: not replayed(post()))

    def is_swept():
        post()
        with engine.connect() as db:
            return "old" not in db.scalars(sa.select(rows.KEYS.c.key)).all()

    until(is_swept)


@only("postgresql")
def test_a_connection_that_never_commits_is_refused(serve, caplog):
    assert serve(HttpResponse, AUTOCOMMIT=False)().status_code == 500
    assert "AUTOCOMMIT is off" in caplog.text


USERS_TESTS = """
import sys
if sys.argv[2] == "psycopg2":
    sys.modules["psycopg"] = None
from tests.shops.djangoshop import project
project.configure(
    DATABASES={"default": project.database(sys.argv[1])},
    MIDDLEWARE=[project.OURS],
    ONCEWARD={"ATOMIC": True},
    FOLDER=sys.argv[3],
)
from django import test
from django.test.runner import DiscoverRunner
from tests.shops.djangoshop.models import Entry

class Orders(test.TestCase):
    def test_once(self):
        for _ in range(2):
            self.client.cookies.clear()
            self.client.post("/orders/A", headers={"Idempotency-Key": type(self).__name__})
        self.assertEqual(Entry.objects.count(), 1)

    def test_with_the_same_key(self):
        with self.captureOnCommitCallbacks() as callbacks:
            self.test_once()
        self.assertEqual(callbacks, [])

    async def test_async(self):
        await self.async_client.post("/orders/A", headers={"Idempotency-Key": "Orders"})
        self.assertEqual(await Entry.objects.acount(), 1)

class Committed(test.TransactionTestCase):
    test_once = Orders.test_once

sys.exit(DiscoverRunner(interactive=False).run_tests(["__main__"]))
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "postgresql psycopg2", "mysql"])
@pytest.mark.thorough("mysql")
def test_a_projects_own_tests_need_no_extra_step(new_store, tmp_path, kind):
    family, _, driver = kind.partition(" ")
    command = [sys.executable, "-c", USERS_TESTS, new_store(family), driver, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Ran 4 tests" in result.stderr) == (0, True), result.stderr
