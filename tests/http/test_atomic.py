"""What is committed under atomic=True, and when."""

import asyncio
import contextlib
import threading
from typing import Annotated

import anyio.to_thread
import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, FastAPI, Response
from fastapi.responses import StreamingResponse
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker
from starlette.concurrency import run_in_threadpool

import onceward
from onceward import atomic, current_session, idempotent
from onceward.http.asgi import IdempotencyMiddleware
from onceward.storage.sql import deadlocks
from tests.support import stores
from tests.support.stores import LEDGER, Entry, entries, only, states, write
from tests.support.waiting import PATIENCE, auntil
from tests.support.web import client_of, keyed, problem_of, replayed

pytestmark = pytest.mark.migrated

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
        (201, ["committed"], {"k": "done"}),
        (402, ["committed"], {"k": "done"}),
        (401, ["committed"], {"k": "done"}),
        (429, [], {}),
        (500, [], {}),
    ],
)
@pytest.mark.thorough("mysql")
async def test_what_each_status_commits(app, engine, status, kept, key):
    @app.post("/")
    def create(db: Db):
        write(db, "rolled back")
        db.rollback()
        write(db, "committed")
        db.commit()
        assert entries(engine) == []
        if status >= 400:
            db.add(Entry(entry="left"))
        return Response(status_code=status)

    assert (await post(app)).status_code == status
    assert (entries(engine), states(engine)) == (kept, key)


def only_read(db):
    db.scalar(sa.select(sa.func.count()).select_from(LEDGER))
    db.execute(LEDGER.update().where(LEDGER.c.entry == "no such").values(entry="changed"))
    db.commit()


def never_commit(db):
    write(db, "undone")
    with db.begin_nested():
        write(db, "undone too")


def roll_back(db):
    with contextlib.suppress(KeyError), db.begin_nested():
        write(db, "undone")
        raise KeyError
    db.commit()


def commit_first(db):
    db.add(Entry(entry="kept"))
    db.commit()
    never_commit(db)


@pytest.mark.parametrize("work", [only_read, never_commit, roll_back, commit_first])
async def test_a_404_keeps_the_key_only_with_a_committed_write(app, engine, work):
    @app.post("/", status_code=404)
    def create(db: Db):
        work(db)

    is_kept = work is commit_first
    assert [replayed(await post(app)) for _ in range(2)] == [False, is_kept]
    assert entries(engine) == ["kept"] * is_kept


@only("postgresql")
async def test_a_function_that_writes_counts_as_a_write(app, engine):
    body = "INSERT INTO ledger (entry) VALUES ('failed login')"
    with engine.begin() as db:
        db.execute(sa.text(f"CREATE FUNCTION note() RETURNS void LANGUAGE sql AS $${body}$$"))

    @app.post("/", status_code=401)
    def log_in(db: Db):
        db.execute(sa.select(sa.func.note()))
        db.commit()

    assert [replayed(await post(app)) for _ in range(2)] == [False, True]
    assert entries(engine) == ["failed login"]


@pytest.mark.parametrize("status", [425, 429, 402, 403])
@pytest.mark.thorough("mysql")
async def test_a_status_that_frees_the_key_commits_nothing_later_either(engine, status):
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True, retry_on=402)

    def later(db):
        write(db, "background")
        db.commit()

    @app.post("/", status_code=status)
    def create(db: Db, tasks: BackgroundTasks):
        (never_commit if status == 403 else commit_first)(db)
        tasks.add_task(later, db)

    with pytest.raises(onceward.TransactionMisuse, match="second time"):
        await post(app)
    assert (entries(engine), states(engine)) == ([], {})


@pytest.mark.parametrize("status", [402, 500])
async def test_without_a_key_the_session_is_ordinary(app, engine, status):
    @app.post("/")
    def create(db: Db):
        write(db, "one")
        db.commit()
        assert entries(engine) == ["one"]
        db.add(Entry(entry="two"))
        return Response(status_code=status)

    await post(app, key=None)
    assert (entries(engine), engine.pool.checkedout()) == (["one"], 0)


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
@pytest.mark.thorough("mysql")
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


@only("sqlite", "mysql")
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
        with pytest.raises(onceward.TransactionMisuse), engine.begin() as other:
            write(other, "late, on another connection")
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


@pytest.mark.thorough("mysql")
async def test_keyed_requests_leave_the_pool_to_everyone_else(app, engine):
    def user():
        with engine.connect() as other:
            return other.scalar(sa.select(1))

    @app.post("/{order}", dependencies=[Depends(user)])
    def create(order: str, db: Db):
        write(db, order)

    onceward.migrate(engine)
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
async def test_an_async_engine_gives_an_async_session(kind, own_maker, async_ledger):
    engine, watch = async_ledger(kind)
    app = FastAPI()
    maker = async_sessionmaker(engine) if own_maker else None
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True, session=maker)

    @app.post("/{status}")
    async def create(status: int, db: Annotated[AsyncSession, Depends(current_session)]):
        await write(await db.connection(), f"committed {status}")
        if status >= 400:
            await db.commit()
        db.add(Entry(entry=f"left {status}"))
        return Response(status_code=status)

    for key, status in (("a", 201), ("a", 201), ("b", 400), ("c", 500), (None, 200)):
        assert (await post(app, key, f"/{status}")).status_code == status
    expected = ["committed 201", "left 201", "committed 400", "committed 200", "left 200"]
    assert entries(watch) == expected
    await engine.dispose()


def test_an_in_memory_test_database_under_the_test_client():
    from fastapi.testclient import TestClient

    shared = {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}}
    engine = sa.create_engine("sqlite://", **shared)
    LEDGER.create(engine)
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)

    def user():
        with Session(engine) as other:  # closing it rolls back the one connection
            return other.scalar(sa.select(1))

    @app.post("/{status}", dependencies=[Depends(user)])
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


@pytest.mark.parametrize("given", ["a URL", "a derived engine"])
async def test_an_old_get_db_is_refused_whatever_the_store(engine, sql_store, given):
    app = FastAPI()
    store = sql_store if given == "a URL" else engine.execution_options(logging_token="x")
    app.add_middleware(IdempotencyMiddleware, store=store, atomic=True)

    @app.post("/")
    def create():
        with engine.begin() as db:
            write(db, "x")

    with pytest.raises(onceward.TransactionMisuse, match="current_session"):
        await post(app)


async def test_the_connection_cannot_be_committed(app, engine):
    @app.post("/")
    def create(db: Db):
        write(db, "x")
        db.connection().commit()

    with pytest.raises(onceward.TransactionMisuse, match="commit the session"):
        await post(app)
    assert (entries(engine), states(engine)) == ([], {})


async def test_a_failed_commit_runs_no_background_task(app):
    mails = []

    @app.post("/")
    def create(db: Db, tasks: BackgroundTasks):
        db.execute(sa.text("ROLLBACK"))
        write(db, "after")
        tasks.add_task(mails.append, "confirmed")

    assert ((await post(app)).status_code, mails) == (503, [])


@only("mysql")
async def test_the_handlers_bad_data_is_not_the_stores_fault(app, engine, caplog):
    with engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger MODIFY entry DATE"))

    @app.post("/")
    def create(db: Db):
        db.add(Entry(entry="hunter2"))

    assert (await post(app, raising=False)).status_code == 500
    assert "hunter2" not in caplog.text


@only("postgresql")
@pytest.mark.parametrize("how", ["SET", "SET LOCAL", "translation", "bind"])
async def test_a_handler_may_turn_to_its_tenants_schema(app, engine, how):
    to_tenant = {"schema_translate_map": {None: "tenant"}}
    with engine.execution_options(**to_tenant).begin() as db:
        db.execute(sa.text("CREATE SCHEMA tenant"))
        LEDGER.create(db)

    @app.post("/")
    def create(db: Db):
        if how == "bind":
            db.bind = engine.execution_options(**to_tenant)
        elif how == "translation":
            db.connection(execution_options=to_tenant)
        else:
            db.execute(sa.text(f"{how} search_path TO tenant"))
        write(db, "x")

    for key in "aab":
        refusal = pytest.raises(onceward.TransactionMisuse, match="execution options")
        with refusal if how == "bind" else contextlib.nullcontext():
            await post(app, key)
    tenants = entries(engine.execution_options(**to_tenant))
    assert (entries(engine), tenants) == ([], [] if how == "bind" else ["x", "x"])


def touch_the_row(db):
    db.execute(LEDGER.update().values(entry=LEDGER.c.entry + "x"))
    db.commit()


@pytest.fixture
def row(engine):
    with engine.begin() as db:
        write(db, "")


async def test_async_handlers_on_a_sync_session_share_a_row(app, engine, row):
    @app.post("/")
    async def create(db: Db):
        touch_the_row(db)

    responses = await asyncio.gather(*(post(app, str(n)) for n in range(20)))
    assert ({r.status_code for r in responses}, entries(engine)) == ({200}, ["x" * 20])


@only("postgresql", "mysql")
async def test_a_statement_that_would_freeze_the_loop_is_cut_off(app, engine, row, monkeypatch):
    monkeypatch.setattr(deadlocks, "MAX_BLOCK_SECONDS", 1)
    locked, go_on = asyncio.Event(), asyncio.Event()

    @app.post("/")
    async def create(db: Db):
        touch_the_row(db)
        locked.set()
        await go_on.wait()

    holder = asyncio.create_task(post(app, "a"))
    await locked.wait()
    with pytest.raises(onceward.TransactionMisuse, match="AsyncEngine"):
        await post(app, "b")
    go_on.set()
    assert ((await holder).status_code, entries(engine)) == (200, ["x"])


async def test_unkeyed_requests_cannot_take_the_holders_last_thread(app, engine, row):
    limiter, locked = anyio.to_thread.current_default_thread_limiter(), asyncio.Event()
    limiter.total_tokens = 4

    @app.post("/holder")
    async def holder(db: Db):
        await run_in_threadpool(touch_the_row, db)
        locked.set()
        await auntil(lambda: limiter.borrowed_tokens == 4 and engine.pool.checkedout() == 4)
        await run_in_threadpool(int)  # as FastAPI does to check a response model

    @app.post("/")
    def create():
        touch_the_row(current_session())

    first = asyncio.create_task(post(app, "k", "/holder"))
    await locked.wait()
    responses = await asyncio.gather(first, *(post(app, None) for _ in range(4)))
    assert ({r.status_code for r in responses}, entries(engine)) == ({200}, ["x" * 5])
    assert limiter.total_tokens == 4


@only("postgresql")
async def test_repeats_do_not_queue_for_a_connection(engine, sql_store, relayed):
    relay, url = relayed(sql_store)
    small = sa.create_engine(stores.with_driver(url), pool_size=1, max_overflow=0)
    started, go_on = asyncio.Event(), asyncio.Event()

    async def handler(scope, receive, send):
        if scope["path"] == "/slow":
            started.set()
            await go_on.wait()
        await Response()(scope, receive, send)

    app = IdempotencyMiddleware(handler, small, atomic=True, wait=0.05)
    await post(app, "done")
    slow = asyncio.create_task(post(app, "slow", "/slow"))
    await started.wait()
    assert replayed(await post(app, "done"))
    assert problem_of(await post(app, "slow", "/slow")) == (409, "in-progress")
    relay.go_down()
    assert problem_of(await post(app, "new")) == (503, "store-unavailable")
    go_on.set()
    await slow
