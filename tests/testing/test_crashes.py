import asyncio
import contextlib
import itertools
import logging
import threading

import pytest
import redis.asyncio
import sqlalchemy as sa
from django.db import transaction
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker

import onceward
from onceward import ConfigurationError, OutcomeUnknown, current_session, idempotent
from onceward.coordination import Lock
from onceward.http.asgi import IdempotencyMiddleware
from onceward.keys.claim import Claim
from onceward.messaging import Consumer, send
from onceward.testing import crash_points, deliver
from onceward.workflows import Finisher, workflow
from tests.shops.djangoshop import harness
from tests.support import adapters
from tests.support.stores import entries, states, write
from tests.support.web import keyed
from tests.testing.shop import PROGRAMS, Shop

LEASED = ["leased", "leased_async", "leased_request", "leased_task"]
WITH_A_CALL = ["checkout", "django_checkout", "leased_in_transaction"]
ATOMIC = [name for name in PROGRAMS if name not in LEASED + WITH_A_CALL]


def outcomes(call, count):
    """Crash at each point and try again. Give how often the effect had happened after each."""
    counts = []
    for crash in crash_points():
        with crash:
            call(crash.key)
        with contextlib.suppress(OutcomeUnknown):
            call(crash.key)
        counts.append(count(crash.key))
    return counts


@pytest.mark.thorough(
    "mysql", "postgresql-django", "postgresql-a", "postgresql-h", "postgresql-flask"
)
@pytest.mark.parametrize("name", ATOMIC)
@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mysql"])
def test_an_atomic_effect_happens_once_through_a_crash_at_each_point(kind, name, ledger, tmp_path):
    url, watch = ledger(kind)
    found = set()
    with PROGRAMS[name](Shop(url, tmp_path)) as call:
        for crash in crash_points():
            with crash:
                call(crash.key)
            found.add(entries(watch).count(crash.key))
            call(crash.key)  # with wait=0, so a lock that was left would fail it
            assert entries(watch).count(crash.key) == 1, crash
    assert found == {0, 1}


@pytest.mark.thorough("mysql", "postgresql", "cluster")
@pytest.mark.parametrize("name", LEASED)
def test_a_leased_key_is_left_free_or_lapsed_or_done(store, name, tmp_path):
    shop, found = Shop(store, tmp_path), []
    with PROGRAMS[name](shop) as call:
        for crash in crash_points():
            with crash:
                call(crash.key)
            left = [state for key, state in states(store).items() if key[:8] == crash.key[:8]]
            found.append((*left, shop.effects().count(crash.key)))
            with contextlib.suppress(OutcomeUnknown):
                call(crash.key)
            assert shop.effects().count(crash.key) == (found[-1] != ("unknown", 0))
    assert [*dict.fromkeys(found)] == [(0,), ("unknown", 0), ("unknown", 1), ("done", 1)]


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
async def test_a_lease_runs_out_on_a_users_async_client(kind, new_store):
    if kind == "redis":
        client = redis.asyncio.from_url(new_store(kind))
    else:
        client = create_async_engine(new_store("sqlite+aiosqlite"))
    causes = []

    @idempotent(client, key="key", wait=0, on_unknown=lambda a: causes.append(a.error) or "found")
    async def charge(key) -> str:
        return "charged"

    for crash in crash_points():
        with crash:
            await charge(crash.key)
        await charge(crash.key)
    await (client.aclose() if kind == "redis" else client.dispose())
    assert causes == ["LeaseLapsed"] * 2


def test_it_catches_a_retry_that_is_not_safe(new_store):
    charges = []
    charge = idempotent(new_store("sqlite"), key="key", name="charge", on_unknown="retry")(
        lambda key: charges.append(key)
    )
    assert max(outcomes(charge, charges.count)) == 2


def test_it_catches_an_outside_effect_in_an_atomic_request(ledger):
    app, charges = FastAPI(), []
    app.add_middleware(IdempotencyMiddleware, store=ledger()[1], atomic=True)
    app.post("/{key}")(lambda key: charges.append(key))
    client = TestClient(app, raise_server_exceptions=False)
    assert max(outcomes(lambda key: client.post(f"/{key}", headers=keyed(key)), charges.count)) == 2


@pytest.mark.parametrize("delivery", ["effectively-once", "at-least-once"])
def test_it_catches_an_outside_effect_in_a_handler(delivery, ledger):
    charges = []
    handler = (lambda db, message: charges.append(message.value)) if delivery[0] == "e" else None
    handler = handler or (lambda message: charges.append(message.value))
    consumer = Consumer(ledger()[0], "paid", handler, group="billing", delivery=delivery)
    assert outcomes(lambda key: deliver(consumer, key), charges.count)[:3] == [1, 1, 2]


@pytest.mark.parametrize("how", ["session", "connection", "autocommit", "block", "django"])
def test_it_crashes_between_the_applications_own_commits(how, ledger, new_store):
    """The handler takes its first write as proof of the second."""
    url, engine = ledger()

    def commit(entry):
        if how in ("block", "django"):
            with transaction.atomic() if how == "block" else contextlib.nullcontext():
                harness.Entry.objects.create(entry=entry)
        elif how == "autocommit":
            with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
                write(db, entry)
        else:
            with (sessionmaker(engine) if how == "session" else engine).begin() as db:
                write(db, entry)

    @idempotent(new_store("sqlite"), key="key", name="pay", on_unknown="retry")
    def pay(key):
        try:
            if key not in entries(engine):
                commit(key)
                commit(f"{key} paid")
        except BaseException:
            commit("a dead process cleans nothing up")
            raise

    with harness.database(url):
        assert {*outcomes(pay, lambda key: entries(engine).count(f"{key} paid"))} == {0, 1}
    assert not [entry for entry in entries(engine) if "dead process" in entry]


@pytest.mark.parametrize("name", ["atomic", "fastapi_request", "django_request", "handler"])
def test_a_crash_after_the_commit_loses_what_waits_for_it(name, ledger, tmp_path):
    shop = Shop(ledger()[0], tmp_path)
    with PROGRAMS[name](shop) as call:
        assert {*outcomes(call, lambda key: shop.effects().count(key))} == {0, 1}


def test_a_crash_after_the_commit_loses_a_sessions_listener(ledger):
    mails, debit = [], onceward.atomic(key="key", name="debit")(lambda db, key: None)

    def call(key):
        with Session(engine) as db:
            is_new = key not in entries(engine)
            debit(db, key)
            if is_new:
                write(db, key)
                sa.event.listen(db, "after_commit", lambda _: mails.append(key))
            db.commit()

    engine = ledger()[1]
    assert {*outcomes(call, mails.count)} == {0, 1}


@pytest.mark.parametrize("library", [adapters.Psycopg, adapters.Psycopg2, adapters.Asyncpg])
def test_a_plain_drivers_transaction_is_rolled_back(library, ledger, stack):
    url, watch = ledger("postgresql")
    library = library(url, stack)
    debit = library.atomic(name="debit")(lambda db, key: None)
    for crash in crash_points():
        library.execute(library.db, "BEGIN") if library.is_async else None
        with crash:
            library.write(library.db, crash.key)
            debit(library.db, crash.key)
        library.commit(library.db)
        assert entries(watch).count(crash.key) == (not crash.point)


@pytest.mark.parametrize(
    "library",
    [adapters.SqlAlchemySession, adapters.SqlAlchemyOnPsycopg2, adapters.SqlAlchemyOnAsyncpg],
)
def test_a_write_before_a_leased_call_is_rolled_back(library, ledger, stack):
    url, watch = ledger("postgresql")
    library = library(url, stack)
    guard = idempotent(url, key="key", name="charge", on_unknown="retry")
    charge = library.decorated(guard, lambda key: None)
    for crash in crash_points():
        with crash:
            library.write(library.db, crash.key)
            charge(crash.key)
        library.commit(library.db)
        assert entries(watch).count(crash.key) == (not crash.point)


def test_the_block_ends_only_after_our_rollback(ledger):
    app, engine, ended = FastAPI(), ledger("postgresql")[1], []
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)

    @app.post("/")
    def pay():
        connection = current_session().connection()
        ended.append(event := threading.Event())
        sa.event.listen(connection, "rollback", lambda _: event.wait(0.1) or event.set())

    for crash in itertools.islice(crash_points(), 2):  # before the claim, and before the commit
        with crash:
            TestClient(app).post("/", headers=keyed(crash.key))
    assert [event.is_set() for event in ended] == [True]


def test_the_finisher_ends_a_crashed_run_at_once_and_nothing_was_undone(ledger):
    engine, charges = ledger()[1], []

    def step(db, entry):
        write(db, entry)

    @workflow(engine, key="key", name="checkout")
    def checkout(run, key):
        run.write("reserve", step, key, undo=lambda db, _: step(db, "released"))
        run.call("charge", lambda: charges.append(key), on_unknown="retry")
        run.write("confirm", step, f"{key} confirmed")

    finished = []
    for crash in crash_points():
        with crash:
            checkout(crash.key)
        finished.append(Finisher([checkout]).run_once())
        assert entries(engine).count(crash.key) == entries(engine).count(f"{crash.key} confirmed")
    assert any(finished)
    assert "released" not in entries(engine)


def test_a_real_consumer_can_crash_and_go_on_at_once(ledger):
    url, engine = ledger()
    consumer = Consumer(url, "paid", lambda db, m: write(db, m.value), group="billing")
    for crash in crash_points():
        with engine.begin() as db:
            send(db, "paid", crash.key)
        with crash:
            consumer.run_once()
        consumer.run_once()
        assert entries(engine).count(crash.key) == 1


def test_a_death_counts_against_its_message(ledger):
    url, attempts = ledger()[0], []
    consumer = Consumer(url, "paid", lambda db, m: attempts.append(1), group="g", attempts=1)
    for crash in itertools.islice(crash_points(), 2):  # before the mark, and after it
        with crash:
            deliver(consumer, {}, id="1")
    with pytest.raises(onceward.OncewardError, match="the process died"):
        deliver(consumer, {}, id="1")
    assert attempts == []


def test_a_lock_is_free_after_a_crash(new_store):
    url = new_store("sqlite")
    charge = idempotent(url, key="key", name="charge", on_unknown="retry")(lambda key: None)

    def call(key):
        with Lock(url, "account", wait=0):
            charge(key)

    assert len(outcomes(call, len)) == 5


def test_a_handler_that_swallows_the_crash_still_changes_nothing(ledger, new_store):
    engine, keys, app = ledger()[1], new_store("sqlite"), FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)
    charge = idempotent(keys, key="key", name="charge")(lambda key: None)

    @app.post("/{key}")
    def pay(key: str):
        with contextlib.suppress(BaseException):
            charge(key)
        write(current_session(), key)

    for headers in keyed, lambda key: {}:
        for crash in crash_points():
            with crash:
                TestClient(app).post(f"/{crash.key}", headers=headers(crash.key))
            if "charge" in (crash.point or ""):
                assert crash.key not in entries(engine)


def test_a_crash_behind_inner_middleware_leaves_the_client_working(new_store):
    app, keys, charges = FastAPI(), new_store("redis"), []
    charge = idempotent(keys, key="key", name="charge", on_unknown=lambda _: None)(
        lambda key: charges.append(key)
    )

    @app.middleware("http")
    async def inner(request, call_next):
        return await call_next(request)

    app.add_middleware(IdempotencyMiddleware, store=keys, on_unknown="retry", wait=0)
    app.post("/{key}")(lambda key: charge(key))
    with TestClient(app) as client:

        def call(key):
            client.post(f"/{key}", headers=keyed(key)).raise_for_status()

        assert outcomes(call, charges.count) == [1, 1, 1, 0, 1, 1, 1, 1, 1]


def test_a_block_with_no_point_raises(ledger):
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=ledger()[1], atomic=True)
    app.post("/")(lambda: write(current_session(), "paid").rowcount)
    with pytest.raises(AssertionError, match="no place to crash"):
        outcomes(lambda key: TestClient(app).post("/"), len)


@pytest.mark.parametrize("kind", ["key", "message"])
def test_a_fixed_key_raises_since_only_its_replay_would_be_tested(kind, ledger):
    engine = ledger()[1]
    charge = idempotent(engine, key="key", name="charge")(lambda key: None)
    consumer = Consumer(engine, "paid", lambda db, message: None, group="g")
    call = charge if kind == "key" else lambda id_: deliver(consumer, "O-1", id=id_)
    with pytest.raises(AssertionError, match="only met a key or a message that was already done"):
        outcomes(lambda _: call("1"), len)


def test_a_loop_that_another_test_left_open_gives_no_ids(ledger, monkeypatch):
    handled = []
    consumer = Consumer(ledger()[1], "paid", lambda db, message: handled.append(1), group="g")
    with contextlib.closing(crash_points()) as left_open:
        next(left_open)
        monkeypatch.setenv("PYTEST_CURRENT_TEST", "the next test")
        deliver(consumer, "O-1"), deliver(consumer, "O-1")
    assert handled == [1, 1]


def test_misuse_raises(new_store):
    with pytest.raises(AssertionError, match="inside `with crash:`"):
        list(crash_points())
    crash = next(crash_points())
    with crash, pytest.raises(ConfigurationError, match="not inside another"):
        next(crash_points()).__enter__()
    with pytest.raises(ConfigurationError, match="once in each pass"):
        crash.__enter__()


def test_the_blocks_own_error_is_raised_and_no_wrapper_stays(new_store, caplog):
    usual, points = Claim.acquire, []
    divide = idempotent(new_store("sqlite"), key="key", name="divide")(lambda key: 1 / 0)

    def crash_each():
        for crash in crash_points():
            with crash:
                divide(crash.key)
            points.append(crash.point)

    with pytest.raises(ZeroDivisionError):
        crash_each()
    assert Claim.acquire is usual
    assert points == [
        "before divide claims its key",
        "after divide has claimed its key",
        "before divide saves its outcome",
        "after divide has saved its outcome",
    ]
    assert ("onceward.testing", logging.WARNING, f"Crashing {points[0]}") in caplog.record_tuples


async def test_concurrent_calls_die_together(new_store):
    url = new_store("sqlite")

    @idempotent(url, key="key", name="charge", wait=0)
    async def charge(key):
        await asyncio.sleep(0)

    for crash in crash_points():
        with crash:
            await asyncio.gather(*(charge(f"{crash.key}{n}") for n in "ab"), return_exceptions=True)
        assert "running" not in states(url).values()
