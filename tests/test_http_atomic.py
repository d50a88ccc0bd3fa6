"""What is committed under atomic=True, and when."""

import asyncio
import contextlib
import threading
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, FastAPI, Response
from fastapi.responses import StreamingResponse
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

import onceward
from onceward import atomic, current_session, idempotent
from onceward.http.asgi import IdempotencyMiddleware
from tests.support import stores
from tests.support.stores import LEDGER, Entry, entries, only, states, write
from tests.support.waiting import PATIENCE
from tests.support.web import client_of, keyed, problem_of, replayed

Db = Annotated[Session, Depends(current_session)]


@pytest.fixture
def app(engine):
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)
    return app


async def post(app, key="k", path="/", **options):
    return await client_of(app, **options).post(path, headers=keyed(key) if key else {})


@pytest.mark.parametrize(
    ("status", "kept", "key"),
    [
        (201, ["committed", "left"], {"k": "done"}),
        (402, ["committed"], {"k": "done"}),
        (401, ["committed"], {}),
        (500, [], {}),
    ],
)
async def test_what_each_status_commits(app, engine, status, kept, key):
    @app.post("/")
    def create(db: Db):
        write(db, "rolled back")
        db.rollback()
        write(db, "committed")
        db.commit()
        assert entries(engine) == []
        db.add(Entry(entry="left"))
        return Response(status_code=status)

    assert (await post(app)).status_code == status
    assert (entries(engine), states(engine)) == (kept, key)


@pytest.mark.parametrize(
    ("status", "kept"), [(201, ["one", "two"]), (402, ["one"]), (500, ["one"])]
)
async def test_without_a_key_the_session_is_ordinary(app, engine, status, kept):
    @app.post("/")
    def create(db: Db):
        write(db, "one")
        db.commit()
        assert entries(engine) == ["one"]
        db.add(Entry(entry="two"))
        return Response(status_code=status)

    await post(app, key=None)
    assert (entries(engine), engine.pool.checkedout()) == (kept, 0)


@pytest.mark.parametrize("key", ["k", None])
async def test_the_commit_comes_before_the_end_of_a_stream(app, engine, key):
    @app.post("/")
    def create(db: Db):
        return StreamingResponse(write(db, entry) and entry for entry in ("one", "two"))

    seen = []

    async def watched(scope, receive, send):
        async def watch(message):
            seen.append(len(entries(engine)))
            await send(message)

        await app(scope, receive, watch)

    assert (await post(watched, key)).text == "onetwo"
    assert seen == ([2, 2] if key else [0, 0, 0, 2])


@pytest.mark.parametrize("key", ["k", None])
async def test_a_last_flush_that_fails_gives_no_success(app, engine, key):
    @app.post("/")
    def create(db: Db):
        write(db, "first")
        db.add(Entry(entry=None))

    assert (await post(app, key, raising=False)).status_code == 500
    assert (entries(engine), states(engine)) == ([], {})


async def test_background_tasks_get_an_ordinary_session(app, engine):
    def later(db):
        assert db is current_session()
        write(db, "background")
        db.commit()
        with engine.begin() as other:
            write(other, "another connection")
        write(db, "never committed")
        raise KeyError

    @app.post("/")
    def create(db: Db, tasks: BackgroundTasks):
        write(db, "handler")
        tasks.add_task(later, db)

    with pytest.raises(KeyError):
        await post(app)
    assert replayed(await post(app))
    assert entries(engine) == ["handler", "background", "another connection"]
    assert engine.pool.checkedout() == 0


@pytest.mark.parametrize("how", ["commit", "text", "with", "after the response", "swallowed"])
async def test_an_old_get_db_is_refused(app, engine, how):
    def get_db():
        with Session(engine) as db:
            yield db
            db.commit()

    @app.post("/")
    def create(db: Annotated[Session, Depends(get_db)]):
        db.execute(sa.text("SELECT 'update x' /* ; delete */ FROM ledger")).all()
        if how == "text":
            db.execute(sa.text("-- note\n insert into ledger (entry) values ('x')"))
        elif how == "with":
            db.execute(sa.text("WITH a AS (SELECT 1) DELETE FROM ledger"))
        elif how == "swallowed":
            with contextlib.suppress(Exception):
                write(db, "x")
        else:
            db.add(Entry(entry="x"))
        if how == "commit":
            db.commit()

    with pytest.raises(onceward.TransactionMisuse, match="current_session"):
        await post(app)
    assert (entries(engine), states(engine)) == ([], {})


@only("postgresql", "mysql")
async def test_a_connection_may_be_marked_as_outside(app, engine):
    @app.post("/")
    def create(db: Db):
        write(db, "inside")
        with engine.execution_options(onceward_outside=True).begin() as audit:
            write(audit, "audit")
        idempotent(engine, key="order", name="mail")(lambda order: None)("mail")
        return Response(status_code=500)

    await post(app)
    assert (entries(engine), states(engine)) == (["audit"], {"mail": "done"})


@pytest.mark.parametrize("rolls_back", [False, True])
async def test_a_lost_claim_commits_nothing(app, engine, rolls_back):
    @app.post("/")
    def create(db: Db):
        connection = db.connection()
        connection.exec_driver_sql("ROLLBACK")  # what MySQL does at a deadlock
        if engine.dialect.name == "postgresql":
            connection.exec_driver_sql("BEGIN")
        if rolls_back and engine.dialect.name == "mysql":
            db.rollback()
        write(db, "after")

    assert problem_of(await post(app)) == (503, "store-unavailable")
    assert (entries(engine), states(engine)) == ([], {})


async def test_the_save_checks_that_the_claim_is_there(app, engine):
    @app.post("/")
    def create(db: Db):
        write(db, "x")
        db.execute(sa.text("DELETE FROM onceward_keys"))

    assert problem_of(await post(app)) == (503, "store-unavailable")
    assert entries(engine) == []


@pytest.mark.parametrize("ending", ["time-out", "cancellation"])
async def test_a_handler_that_outlives_its_request_cannot_write(engine, ending):
    started, go_on = threading.Event(), threading.Event()
    stragglers = []

    def handler():
        db = current_session()
        write(db, "early")
        started.set()
        go_on.wait(PATIENCE)
        write(db, "late")
        db.commit()

    async def app(scope, receive, send):
        stragglers.append(asyncio.create_task(asyncio.to_thread(handler)))
        await asyncio.to_thread(started.wait, PATIENCE)
        if ending == "cancellation":
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        await Response(status_code=504)(scope, receive, send)

    await asyncio.wait([asyncio.create_task(post(IdempotencyMiddleware(app, engine, atomic=True)))])
    go_on.set()
    with pytest.raises(onceward.TransactionMisuse, match="second time"):
        await stragglers[0]
    retry = IdempotencyMiddleware(Response(), engine, atomic=True)
    assert ((await post(retry)).status_code, entries(engine)) == (200, [])


async def test_keyed_requests_leave_the_pool_to_everyone_else(app, engine):
    def user():
        with engine.connect() as other:
            return other.scalar(sa.select(1))

    @app.post("/{order}", dependencies=[Depends(user)])
    def create(order: str, db: Db):
        write(db, order)

    responses = await asyncio.gather(*(post(app, str(n), f"/{n}") for n in range(80)))
    assert ({r.status_code for r in responses}, len(entries(engine))) == ({200}, 80)


@only("sqlite")
async def test_on_sqlite_requests_queue_without_threads(engine):
    threads = []

    async def app(scope, receive, send):
        threads.append(threading.active_count())
        await Response()(scope, receive, send)

    guarded = IdempotencyMiddleware(app, engine, atomic=True, wait=0)
    await post(guarded)
    responses = await asyncio.gather(*(post(guarded, str(n)) for n in range(80)))
    assert {r.status_code for r in responses} == {200}
    assert max(threads) < threads[0] + 10


@only("sqlite")
async def test_a_leased_call_on_the_same_sqlite_file_fails_at_once(app, sql_store):
    mail = idempotent(sql_store, key="order", name="mail")(lambda order: None)

    @app.post("/")
    def create(tasks: BackgroundTasks):
        with pytest.raises(onceward.TransactionMisuse, match="another file"):
            mail("inside")
        tasks.add_task(mail, "after")

    await post(app)
    assert states(sql_store) == {"k": "done", "after": "done"}


async def test_atomic_functions_join_the_request(app, engine):
    debit = atomic(key="order", name="debit")(lambda db, order: write(db, order) and None)

    @app.post("/")
    def create(db: Db):
        debit(db, "O-1")

    await post(app, "one"), await post(app, "two")
    assert entries(engine) == ["O-1"]


async def test_the_users_own_sessionmaker(engine, sql_store):
    maker = sessionmaker(engine, info={"mine": True}, binds={Entry: engine})
    for number, store in enumerate([None, engine, sql_store]):
        app = FastAPI()
        app.add_middleware(IdempotencyMiddleware, store=store, atomic=True, session=maker)

        @app.post("/")
        def create(db: Db):
            db.add(Entry(entry=str(db.info["mine"])))
            db.commit()

        await post(app, str(number))
    assert entries(engine) == ["True"] * 3


@pytest.mark.parametrize("kind", stores.ASYNC_DRIVERS)
@pytest.mark.parametrize("own_maker", [False, True])
async def test_an_async_engine_gives_an_async_session(kind, own_maker, new_store):
    url = new_store(kind)
    engine, watch = create_async_engine(url), sa.create_engine(stores.with_driver(url))
    LEDGER.create(watch)
    app = FastAPI()
    maker = async_sessionmaker(engine) if own_maker else None
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True, session=maker)

    @app.post("/{status}")
    async def create(status: int, db: Annotated[AsyncSession, Depends(current_session)]):
        await write(await db.connection(), f"committed {status}")
        await db.commit()
        db.add(Entry(entry=f"left {status}"))
        return Response(status_code=status)

    for key, status in (("a", 201), ("a", 201), ("b", 400), ("c", 500), (None, 200)):
        assert (await post(app, key, f"/{status}")).status_code == status
    expected = ["committed 201", "left 201", "committed 400", "committed 200", "left 200"]
    assert entries(watch) == expected
    await engine.dispose()
    watch.dispose()


def test_an_in_memory_test_database_under_the_test_client():
    from fastapi.testclient import TestClient

    shared = {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}}
    engine = sa.create_engine("sqlite://", **shared)
    LEDGER.create(engine)
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)

    @app.post("/{status}")
    def create(status: int, db: Db):
        write(db, str(status))
        return Response(status_code=status)

    for status in (500, 201, 201, 500):
        assert TestClient(app).post(f"/{status}", headers=keyed(str(status))).status_code == status
    assert entries(engine) == ["201"]


async def test_an_autocommit_engine_is_refused(engine):
    loose = engine.execution_options(isolation_level="AUTOCOMMIT")
    with pytest.raises(onceward.TransactionMisuse, match="AUTOCOMMIT"):
        await post(IdempotencyMiddleware(Response(), loose, atomic=True))


def test_current_session_outside_a_request():
    with pytest.raises(onceward.OutsideAttempt, match="atomic=True"):
        current_session()
