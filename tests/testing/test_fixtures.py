"""Each test here runs a user's test twice with one key, and nothing may be left after either."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import celery
import flask
import flask_sqlalchemy
import pytest
import sqlalchemy as sa
import sqlmodel
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.test import AsyncClient, Client, TestCase
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException
from fastapi.testclient import TestClient
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

import onceward.django
from onceward import ConfigurationError, aio, current_session, idempotent, on_commit
from onceward.celery import AtomicTask
from onceward.http import asgi, wsgi
from onceward.messaging import Consumer, send
from onceward.storage.sql import schema
from onceward.testing import crash_points, deliver, join_transaction, sent
from onceward.workflows import workflow
from tests.shops.djangoshop import harness
from tests.support import stores
from tests.support.stores import LEDGER, Entry, states, write
from tests.support.web import client_of, keyed, replayed

MODES = ["create_savepoint", "conditional_savepoint"]
ALL = sa.select(LEDGER.c.entry).order_by(LEDGER.c.id)
KEY = keyed("the same in each test")


@pytest.fixture(params=stores.SQL)
def app_engine(request, ledger):
    engine = ledger(request.param)[1]
    yield engine
    assert_empty(engine)


def on(*kinds):
    return pytest.mark.parametrize("app_engine", kinds, indirect=True)


def assert_empty(engine):
    with engine.connect() as db:
        for table in {"ledger", *schema.DATA_TABLES} & {*sa.inspect(db).get_table_names()}:
            assert not db.exec_driver_sql(f"SELECT * FROM {table}").all(), table


def twice(engine):
    """SQLAlchemy's recipe for joining a session into an external transaction."""
    for _ in range(2):
        with engine.connect() as connection:
            transaction = connection.begin()
            yield connection
            assert transaction.is_active
            transaction.rollback()


def shop(dependency=current_session, **options):
    app = FastAPI()
    app.add_middleware(asgi.IdempotencyMiddleware, **options)
    app.state.hooks = []

    @app.post("/{how}")
    def pay(how: str, db: Annotated[Session, Depends(dependency)]):
        db.add(Entry(entry=how))
        if options.get("atomic") and how == "paid":
            on_commit(lambda: app.state.hooks.append(how))
        if how == "retracted":
            db.flush()
            db.rollback()
        if how != "uncommitted":
            db.commit()
        if how in ("402", "500"):
            raise HTTPException(int(how))
        return how

    return app


def check_atomic(app, read):
    client = TestClient(app)
    first, repeat = (client.post("/paid", headers=KEY) for _ in range(2))
    assert (first.json(), replayed(first), replayed(repeat)) == ("paid", False, True)
    assert app.state.hooks.pop() == "paid"
    assert not app.state.hooks
    for how in ["uncommitted", "retracted", "402", "500"] * 2:
        client.post(f"/{how}", headers=keyed(how))
    assert read()[-3:] == ["paid", "uncommitted", "402"]
    client.post("/unkeyed")
    assert read()[-2:] == ["402", "unkeyed"]


@pytest.mark.parametrize("mode", MODES)
def test_a_session_in_an_external_transaction(app_engine, mode):
    app = shop(store=app_engine, atomic=True)
    for connection in twice(app_engine):
        if app_engine.name == "sqlite":  # or the recipe's own savepoints would commit
            connection.exec_driver_sql("BEGIN")
        with Session(bind=connection, join_transaction_mode=mode) as session:
            session.add(before := Entry(entry="before"))
            session.flush()
            app.dependency_overrides[current_session] = lambda: session
            check_atomic(app, lambda: session.scalars(ALL).all())
            assert (before.entry, session.join_transaction_mode) == ("before", mode)


def any_db(db: Annotated[Session, Depends(current_session)]):
    return db


def get_db(db: Annotated[Session, Depends(any_db)]):
    return db


@on("sqlite", "postgresql")
def test_an_override_that_makes_its_session_on_another_database(app_engine, ledger):
    app, maker = shop(get_db, store=(real := ledger()[1]), atomic=True), sessionmaker(real)
    for connection in twice(app_engine):

        def override(connection=connection):
            with maker(bind=connection) as session:
                yield session

        app.dependency_overrides[get_db] = override
        check_atomic(app, lambda connection=connection: connection.scalars(ALL).all())
    assert_empty(real)


@on("sqlite", "postgresql")
@pytest.mark.parametrize("is_built_first", [True, False])
def test_a_sessionmaker_that_is_bound_to_the_connection(app_engine, is_built_first):
    app = shop(atomic=True, session=(maker := sessionmaker(app_engine)))
    TestClient(app).get("/") if is_built_first else None
    for connection in twice(app_engine):
        maker.configure(bind=connection)
        check_atomic(app, lambda connection=connection: connection.scalars(ALL).all())


@on("sqlite")
@pytest.mark.parametrize("atomic", [True, False])
def test_the_connection_as_the_store(app_engine, atomic):
    for connection in twice(app_engine):
        app = flask.Flask(__name__)
        app.post("/")(lambda: str(write(current_session(), "a").rowcount) if atomic else "1")
        app.wsgi_app = wsgi.IdempotencyMiddleware(app.wsgi_app, connection, atomic=atomic)
        answers = [app.test_client().post("/", headers=KEY) for _ in range(2)]
        assert [(each.text, replayed(each)) for each in answers] == [("1", False), ("1", True)]


@on("postgresql")
def test_flask_sqlalchemy_with_the_connection_for_its_engine(app_engine):
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = app_engine.url
    db = flask_sqlalchemy.SQLAlchemy(app)
    app.wsgi_app = wsgi.IdempotencyMiddleware(app.wsgi_app, db, atomic=True)
    app.post("/")(lambda: str(write(db.session, "a").rowcount) + str(db.session.commit()))
    with app.app_context():
        engines = db.engines
    for connection in twice(engine := engines[None]):
        engines[None] = connection
        answers = [app.test_client().post("/", headers=KEY) for _ in range(2)]
        assert ([*map(replayed, answers)], connection.scalars(ALL).all()) == ([False, True], ["a"])
    engine.dispose()


@on("sqlite")
def test_an_operators_calls_see_the_tests_leased_keys(app_engine):
    divide = idempotent(app_engine, key="by", name="divide")(lambda by: 1 / by)
    for connection in twice(app_engine):
        with join_transaction(connection):
            assert onceward.keys.list(app_engine) == []
            with pytest.raises(ZeroDivisionError):
                divide(0)
            onceward.keys.resolve(app_engine, "0", result=7.0)
            assert divide(0) == 7


@on("sqlite")
def test_an_override_on_another_engine_takes_the_keys_there(app_engine, ledger):
    app, tests_engine = shop(store=app_engine, atomic=True), ledger()[1]
    maker = sessionmaker(tests_engine)
    app.dependency_overrides[current_session] = lambda: maker()
    check_atomic(app, lambda: stores.entries(tests_engine))
    assert len(states(tests_engine)) == 4


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
@on("sqlite")
def test_leased_keys_end_with_the_test(app_engine, kind, new_store):
    def own_session():
        raise AssertionError

    app = shop(own_session, store=(keys := new_store(kind, migrated=kind == "sqlite")))
    for connection in twice(app_engine):
        with Session(bind=connection) as session:
            app.dependency_overrides[own_session] = lambda: session
            answers = [TestClient(app).post("/paid", headers=KEY) for _ in range(2)]
            assert [*map(replayed, answers)] == [False, True]
            assert session.scalars(ALL).all() == ["paid"]
    assert states(keys) == {}


@pytest.mark.parametrize("atomic", [True, False])
def test_sqlmodels_fixtures(atomic, ledger):
    dependency = current_session if atomic else lambda: None
    app = shop(dependency, store=(real := ledger()[1]), atomic=atomic)
    for _ in range(2):
        engine = sqlmodel.create_engine(
            "sqlite://", connect_args={"check_same_thread": False}, poolclass=sa.StaticPool
        )
        LEDGER.create(engine)
        with sqlmodel.Session(engine) as session:

            def get_session_override():
                return session

            app.dependency_overrides[dependency] = get_session_override
            if atomic:
                check_atomic(app, lambda: session.scalars(ALL).all())
            else:
                answers = [TestClient(app).post("/paid", headers=KEY) for _ in range(2)]
                assert [*map(replayed, answers)] == [False, True]
        engine.dispose()
    assert_empty(real)


@pytest.mark.thorough("mysql", "psycopg")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", stores.ASYNC_DRIVERS)
async def test_an_async_session_in_an_external_transaction(kind, mode, ledger):
    url, watch = ledger(kind.partition("+")[0])
    engine, app = create_async_engine(f"{kind}://{url.partition('://')[2]}"), FastAPI()
    app.add_middleware(asgi.IdempotencyMiddleware, store=engine, atomic=True)

    @app.post("/{how}")
    async def pay(how: str, db: Annotated[AsyncSession, Depends(current_session)]):
        db.add(Entry(entry=how))
        await db.commit()
        if how == "500":
            raise HTTPException(500)

    async def on_paid(db, message):
        await write(db, message.value)

    for _ in range(2):
        async with engine.connect() as connection, client_of(app) as client:
            transaction = await connection.begin()
            session = AsyncSession(bind=connection, join_transaction_mode=mode)
            app.dependency_overrides[current_session] = (lambda given: lambda: given)(session)
            paths = ["a", "500", "b", "a", "b"]
            await asyncio.gather(*(client.post(f"/{p}", headers=keyed(p)) for p in paths))
            assert replayed(await client.post("/a", headers=keyed("a")))
            assert "onceward_is_in_use" not in vars(connection.sync_connection)
            assert sorted(await session.scalars(ALL)) == ["a", "b"]
            with join_transaction(session):
                await deliver(aio.Consumer(engine, "t", on_paid, group="g"), "c", id="c", times=2)
            assert sorted(await session.scalars(ALL)) == ["a", "b", "c"]
            await session.close()
            await transaction.rollback()
    await engine.dispose()
    assert_empty(watch)


def test_everything_joins_a_transaction_that_the_test_names(app_engine):
    app, calls = FastAPI(), []
    app.add_middleware(asgi.IdempotencyMiddleware, store=app_engine, atomic=True)
    consumer = Consumer(app_engine, "paid", lambda db, m: write(db, m.value), group="g")
    charge = idempotent(app_engine, key="key", name="charge")(lambda key: calls.append(key))

    def step(db, entry):
        write(db, entry)

    @workflow(app_engine, key="key", name="checkout")
    def checkout(run, key):
        run.write("reserve", step, "reserved")
        run.call("call", lambda: calls.append("call"))

    @celery.Celery(set_as_current=False).task(base=AtomicTask, store=app_engine, shared=False)
    def settle():
        write(current_session(), "settled")

    def afterwards():
        write(current_session(), "afterwards")
        current_session().commit()

    @app.post("/")
    def pay(tasks: BackgroundTasks):
        checkout("1")
        send(current_session(), "paid", "billed")
        tasks.add_task(afterwards)

    for connection in twice(app_engine):
        with join_transaction(connection):
            for _ in range(2):
                TestClient(app).post("/", headers=KEY)
                checkout("1"), charge("1"), settle.apply(task_id="1", throw=True)
                deliver(consumer, sent(connection, "paid"))
        assert connection.scalars(ALL).all() == ["reserved", "afterwards", "settled", "billed"]
    assert calls == ["call", "1"] * 2


@on("sqlite", "postgresql")
@pytest.mark.parametrize("mode", MODES)
def test_crash_points_work_inside_a_fixture(app_engine, mode):
    app = shop(store=app_engine, atomic=True)
    consumer = Consumer(app_engine, "paid", lambda db, m: write(db, m.value), group="g")
    debit = onceward.atomic(key="key", name="debit")(lambda db, key: write(db, key).rowcount)

    @workflow(app_engine, key="key", name="checkout", wait=0)
    def checkout(run, key):
        run.call("charge", lambda: None, on_unknown="retry")
        run.write("confirm", lambda db: write(db, key).rowcount)

    connection = next(tests := twice(app_engine))
    connection.exec_driver_sql("BEGIN" if app_engine.name == "sqlite" else "SELECT 1")
    with Session(bind=connection, join_transaction_mode=mode) as db, join_transaction(db):
        app.dependency_overrides[current_session] = lambda: db
        for call in [
            lambda key: TestClient(app).post(f"/{key}", headers=keyed(key)),
            lambda key: deliver(consumer, key),
            lambda key: (debit(db, key), db.commit()),
            checkout,
        ]:
            for crash in crash_points():
                with crash:
                    call(crash.key)
                call(crash.key)
                assert connection.scalars(ALL).all().count(crash.key) == 1, crash
    list(tests)


@on("sqlite")
def test_a_savepoint_that_comes_first_commits_nothing_on_sqlite(app_engine):
    for connection in twice(app_engine):
        session = Session(connection, join_transaction_mode="create_savepoint")
        with join_transaction(session), session.begin():
            write(session, "a")


@on("sqlite", "postgresql")
def test_a_sessions_commit_ends_what_waits_for_it(app_engine):
    hooks = []
    debit = onceward.atomic(key="key", name="debit")(
        lambda db, key: on_commit(lambda: hooks.append(key))
    )
    pay = idempotent(app_engine, key="key", ignore="db", name="pay", wait=0)(
        lambda db, key: write(db, key).rowcount
    )
    for connection in twice(app_engine):
        maker = sessionmaker(connection, join_transaction_mode="create_savepoint")
        with join_transaction(connection):
            with maker() as db:
                debit(db, "rolled back")
            for _ in range(2):
                with maker.begin() as db:
                    debit(db, "1"), pay(db, "1")
        assert connection.scalars(ALL).all() == ["1"]
    assert hooks == ["1", "1"]


@on("sqlite")
def test_the_recipe_of_sqlalchemy_1_4_in_a_class_with_the_one_for_sqlite(app_engine):
    sa.event.listen(app_engine, "begin", lambda db: db.exec_driver_sql("BEGIN"))
    app = shop(store=app_engine, atomic=True)

    class Test:
        def set_up(self, connection):
            self.session, self.nested = Session(bind=connection), connection.begin_nested()
            app.dependency_overrides[current_session] = lambda: self.session

            @sa.event.listens_for(self.session, "after_transaction_end")
            def end_savepoint(*_):
                if not self.nested.is_active:
                    self.nested = connection.begin_nested()

    for connection in twice(app_engine):
        (test := Test()).set_up(connection)
        check_atomic(app, lambda test=test: test.session.scalars(ALL).all())
        test.session.close()


@on("postgresql")
def test_a_deferred_constraint_fails_the_request_and_spares_the_test(app_engine):
    with app_engine.begin() as db:
        db.exec_driver_sql("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED")
    app = shop(store=app_engine, atomic=True)
    for connection in twice(app_engine):
        with join_transaction(connection):
            TestClient(app).post("/uncommitted", headers=keyed("1"))
            with pytest.raises(sa.exc.IntegrityError):
                TestClient(app).post("/uncommitted", headers=keyed("2"))
        assert connection.scalars(ALL).all() == ["uncommitted"]


@pytest.mark.parametrize("kind", stores.SQL)
def test_the_tables_are_made_at_the_first_request(kind, ledger):
    engine = ledger(kind, migrated=False)[1]
    app = shop(store=engine, atomic=True)
    for connection in twice(engine):
        with join_transaction(connection):
            answers = [TestClient(app).post("/paid", headers=KEY) for _ in range(2)]
        assert [(a.json(), replayed(a)) for a in answers] == [("paid", False), ("paid", True)]
    assert_empty(engine)


def test_tables_that_mysql_hides_from_the_test_are_named(ledger):
    engine = ledger("mysql", migrated=False)[1]
    with engine.begin() as connection, join_transaction(connection):
        connection.execute(ALL)
        with pytest.raises(onceward.SchemaMissing, match="newer than the test's transaction"):
            TestClient(shop(store=engine, atomic=True)).post("/paid", headers=KEY)


@contextlib.contextmanager
def in_a_test_case():
    """What pytest-django's `db` fixture does."""
    TestCase.setUpClass()
    (case := TestCase("__init__"))._pre_setup()
    try:
        yield
    finally:
        case._post_teardown()
        TestCase.tearDownClass()
        TestCase.doClassCleanups()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.parametrize("atomic", [True, False])
def test_djangos_test_case(kind, atomic, ledger, new_store):
    def view(request):
        onceward.django.send("paid", request.path[1:])
        return HttpResponse()

    def handle(message):
        harness.Entry.objects.create(entry=message.value)

    @onceward.django.workflow(key="key", name="checkout", wait=0)
    def checkout(run, key):
        run.call("charge", lambda: None, on_unknown="retry")
        run.write("confirm", lambda: harness.Entry.objects.create(entry=key).pk)

    (url, watch), keys = ledger(kind), new_store("redis")
    options = {"ATOMIC": True} if atomic else {"STORE": keys}
    with harness.database(url) as connection, harness.site(view, **options):
        consumer = onceward.django.Consumer("paid", handle, group="g")
        for _ in range(2):
            with in_a_test_case():
                answers = [Client().post("/O-1", headers=KEY) for _ in range(2)]
                assert [*map(replayed, answers)] == [False, True]
                deliver(consumer, sent(connection, "paid"), times=2)
                assert [each.entry for each in harness.Entry.objects.all()] == ["O-1"]
                for crash in crash_points() if atomic else ():
                    with crash:
                        checkout(crash.key)
                    checkout(crash.key)
                    assert harness.Entry.objects.filter(entry=crash.key).count() == 1
                for crash in crash_points() if atomic else ():
                    for context in crash, contextlib.nullcontext():
                        with context:
                            Client().post(f"/{crash.key}", headers=keyed(crash.key))
                            deliver(consumer, sent(connection, "paid"))
                    assert harness.Entry.objects.filter(entry=crash.key).count() == 1
    assert_empty(watch)
    assert states(keys) == {}


def test_djangos_async_client_in_a_test_case(ledger, new_store):
    keys, post = new_store("redis"), async_to_sync(AsyncClient().post)
    with harness.database(ledger()[0]), harness.site(lambda _: HttpResponse(), STORE=keys):
        for _ in range(2):
            with in_a_test_case():
                assert [replayed(post("/", headers=KEY)) for _ in range(2)] == [False, True]
    assert states(keys) == {}


def test_all_threads_of_a_test_case_share_its_keys(ledger, new_store):
    calls, keys = [], new_store("redis")
    charge = idempotent(keys, key="order", name="charge")(lambda order: calls.append(order))
    with harness.database(ledger()[0]), in_a_test_case(), ThreadPoolExecutor() as pool:
        charge("A")
        pool.submit(charge, "A").result()
    assert (calls, states(keys)) == (["A"], {})


@on("sqlite")
def test_each_store_keeps_its_own_leased_keys(app_engine, new_store):
    calls, url = [], app_engine.url.render_as_string()
    with app_engine.begin() as connection, join_transaction(connection):
        for number, store in enumerate([app_engine, url, new_store("sqlite")]):
            guard = idempotent(store, key="order", ignore="number", name="charge")
            guard(lambda order, number: calls.append(number))("A", number)
    assert calls == [0, 2]


@on("sqlite")
def test_a_tests_own_call_shares_a_key_with_its_request(app_engine, new_store):
    calls, keys = [], new_store("redis")
    charge = idempotent(keys, key="order", name="charge")(lambda order: calls.append(order))
    app = FastAPI()
    app.add_middleware(asgi.IdempotencyMiddleware, store=keys)
    app.post("/")(lambda: charge("A"))
    for connection in twice(app_engine):
        app.dependency_overrides[get_db] = lambda connection=connection: connection
        TestClient(app).post("/", headers=KEY)
        charge("A")
    charge("after the test")
    assert (calls, states(keys)) == (["A", "A", "after the test"], {"after the test": "done"})


@pytest.mark.parametrize("how", ["it uses ours", "it has parameters"])
def test_an_override_that_does_more_still_runs(how, ledger):
    app, directory = shop(get_db, store=ledger()[1], atomic=True), ledger()[1]

    def with_ours():
        raise HTTPException(403, f"{current_session()} is not in {directory.name}")

    def with_parameters(tenant: str = "none"):
        raise HTTPException(403, f"{tenant} is not in {directory.name}")

    app.dependency_overrides[get_db] = with_ours if how == "it uses ours" else with_parameters
    assert TestClient(app).post("/paid", headers=KEY).status_code == 403


def test_an_override_for_another_database_leaves_the_handlers_session(ledger, disposed):
    app = shop(store=(real := ledger()[1]), atomic=True)
    reports = disposed(sa.create_engine("sqlite://", poolclass=sa.StaticPool))
    app.dependency_overrides[int] = lambda: reports
    TestClient(app).post("/paid", headers=KEY)
    assert stores.entries(real) == ["paid"]


def test_only_an_open_transaction_can_be_joined(ledger):
    engine = ledger()[1]
    with engine.connect() as connection:
        for db in engine, connection, Session(engine), "sqlite://":
            with pytest.raises(ConfigurationError, match="begin"), join_transaction(db):
                pass


PRODUCTION = """
import asyncio, sys, httpx, pytest, sqlalchemy as sa, starlette.testclient, unittest.mock
from fastapi import FastAPI
import onceward, onceward.keys
from onceward.http.asgi import IdempotencyMiddleware

cache, app = sa.create_engine("sqlite://"), FastAPI()
app.add_middleware(IdempotencyMiddleware, store=sys.argv[1])
app.dependency_overrides[int] = lambda: cache
app.post("/")(lambda: 1)
client = httpx.AsyncClient(transport=httpx.ASGITransport(app))
asyncio.run(client.post("http://shop.test/", headers={"Idempotency-Key": "1"}))
assert "onceward.testing" not in sys.modules
"""


def test_outside_tests_an_override_moves_no_key(new_store):
    url = new_store("sqlite", migrated=True)
    subprocess.run([sys.executable, "-c", PRODUCTION, url], check=True)
    assert [*states(url).values()] == ["done"]
