"""Under atomic=True, a handler behaves the same with a key and without one."""

import asyncio
import contextlib
import threading
from typing import Annotated

import anyio.to_thread
import pytest
import sqlalchemy as sa
from fastapi import Depends, FastAPI, Response
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

import onceward
from onceward import current_session, on_commit
from onceward.coordination import Lock
from onceward.http.asgi import IdempotencyMiddleware
from onceward.storage.sql import batches, deadlocks, transactions
from tests.support import stores
from tests.support.stores import LEDGER, Entry, entries, only, states, write
from tests.support.waiting import PATIENCE, auntil
from tests.support.web import client_of, keyed, problem_of, replayed

pytestmark = pytest.mark.migrated

Db = Annotated[Session, Depends(current_session)]
with_and_without_a_key = pytest.mark.parametrize("key", ["k", None])


@pytest.fixture
def maker(engine):
    return sessionmaker(engine)


@pytest.fixture
def app(maker):
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, atomic=True, session=maker, methods=["POST", "GET"])
    return app


async def send(app, key="k", method="POST", path="/", **options):
    headers = keyed(key) if key else {}
    return await client_of(app, **options).request(method, path, headers=headers)


@with_and_without_a_key
@pytest.mark.parametrize("status", [201, 500])
async def test_hooks_run_after_the_real_commit_only(app, maker, engine, key, status):
    seen = []
    sa.event.listen(maker, "after_commit", lambda db: seen.append(("listener", entries(engine))))

    @app.post("/", status_code=status)
    def create(db: Db):
        write(db, "undone")
        on_commit(lambda: seen.append("undone"))
        db.rollback()
        on_commit(lambda: seen.append(("on_commit", entries(engine))))
        write(db, "kept")
        db.commit()
        db.execute(LEDGER.select())

    await send(app, key)
    is_committed = status == 201 or not key
    assert seen == [("listener", ["kept"]), ("on_commit", ["kept"])] * is_committed


@with_and_without_a_key
@pytest.mark.parametrize("kind", ["postgresql+asyncpg", "sqlite+aiosqlite"])
async def test_an_async_callback_is_awaited(async_ledger, kind, key):
    (engine, watch), seen, app = async_ledger(kind), [], FastAPI()
    app.add_middleware(IdempotencyMiddleware, atomic=True, session=async_sessionmaker(engine))

    async def notify():
        await asyncio.sleep(0)
        seen.append(entries(watch))

    @app.post("/")
    async def create():
        on_commit(notify)
        current_session().add(Entry(entry="kept"))

    await send(app, key)
    assert seen == [["kept"]]
    await engine.dispose()


@with_and_without_a_key
@pytest.mark.parametrize("how", ["in memory", "flushed", "committed"])
async def test_a_get_commits_only_what_its_handler_commits(app, engine, key, how):
    with engine.begin() as db:
        write(db, "4111")

    @app.get("/")
    def show(db: Db):
        (entry := db.get(Entry, 1)).entry = "****"
        {"flushed": db.flush, "committed": db.commit}.get(how, int)()
        return entry.entry

    assert (await send(app, key, "GET")).json() == "****"
    assert entries(engine) == ["****" if how == "committed" else "4111"]


@with_and_without_a_key
@pytest.mark.parametrize("more", ["object", "statement", "undone", "read"])
async def test_changes_that_are_left_after_a_commit_fail(app, engine, key, more):
    @app.post("/")
    def create(db: Db):
        db.add(entry := Entry(entry="first"))
        db.commit()
        entry.entry = "changed" if more == "object" else entry.entry
        if more == "statement":
            write(db, "second")
        if more == "undone":
            with contextlib.suppress(KeyError), db.begin_nested():
                write(db, "second")
                raise KeyError

    is_refused = more in ("object", "statement")
    refusal = pytest.raises(onceward.TransactionMisuse, match="changed more without a commit")
    with refusal if is_refused else contextlib.nullcontext():
        await send(app, key)
    assert entries(engine) == ([] if is_refused and key else ["first"])


@only("sqlite")
@with_and_without_a_key
@pytest.mark.parametrize("commits", [True, False])
async def test_a_hook_may_read_through_the_session(app, key, commits):
    seen = []

    @app.post("/")
    def create(db: Db):
        write(db, "a")
        onceward.on_commit(lambda: seen.append(db.scalar(sa.select(LEDGER.c.entry))))
        if commits:
            db.commit()

    assert ((await send(app, key)).status_code, seen) == (200, ["a"])


@pytest.mark.parametrize("driver", ["psycopg_async", "asyncpg"])
@pytest.mark.parametrize("commits", [True, False])
@with_and_without_a_key
async def test_a_caught_error_loses_no_write_in_silence(async_ledger, driver, commits, key):
    engine, watch = async_ledger(f"postgresql+{driver}")
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)

    @app.post("/")
    async def create():
        await write(db := onceward.current_session(), "a")
        if commits:
            await db.commit()
        with contextlib.suppress(sa.exc.DBAPIError):
            await db.execute(sa.text("SELECT 1 / 0"))

    response = await send(app, key, raising=False)
    await engine.dispose()
    assert (response.status_code, entries(watch)) == ((200, ["a"]) if commits else (500, []))


@only("postgresql")
async def test_a_commit_sends_nothing_while_no_constraint_can_be_deferred(app, engine, monkeypatch):
    monkeypatch.setattr(transactions, "_CATALOG_TRUSTED_FOR", 60)
    sent, send_batch = [], batches.send

    def noting(connection, statements, **options):
        sent.extend(statements)
        return send_batch(connection, statements, **options)

    @app.post("/")
    def create(db: Db):
        for entry in "ab":
            write(db, entry)
            db.commit()
        write(db, "rolled back")
        db.rollback()
        write(db, "in a transaction that fails")
        with contextlib.suppress(sa.exc.DataError):
            db.execute(sa.text("SELECT 1 / 0"))
        db.commit()

    monkeypatch.setattr(batches, "send", noting)
    assert (await send(app, "1")).status_code == 200
    # The first commit asks the catalog, and the last finds that a statement has failed.
    assert (entries(engine), sent.count("SAVEPOINT onceward_check")) == (["a", "b"], 2)
    assert (
        sent.count("SAVEPOINT onceward_handler") - sent.count("RELEASE SAVEPOINT onceward_handler")
        < 2
    )


@only("postgresql")
@with_and_without_a_key
async def test_a_handlers_commit_raises_a_deferred_constraints_error(app, engine, key):
    with engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED"))

    @app.post("/")
    def create(db: Db):
        write(db, "a")
        db.commit()
        write(db, "a")  # still deferred
        db.execute(LEDGER.delete().where(LEDGER.c.id == 2))
        db.commit()
        write(db, "a")
        try:
            db.commit()
        except sa.exc.IntegrityError as error:
            db.rollback()
            return Response(error.orig.diag.constraint_name, status_code=409)

    response = await send(app, key)
    assert (response.status_code, response.text, entries(engine)) == (
        409,
        "ledger_entry_key",
        ["a"],
    )


@only("postgresql", "mysql")
async def test_a_lock_around_a_read_and_a_commit_loses_no_update(app, engine, new_store):
    store, reads = new_store("redis"), threading.Semaphore(0)
    with engine.begin() as db:
        write(db, "")

    @app.post("/")
    def create(db: Db):
        with Lock(store, "row", wait=PATIENCE):
            seen = db.scalar(sa.select(LEDGER.c.entry))
            reads.release()
            db.execute(LEDGER.update().values(entry=seen + "x"))
            db.commit()
        reads.acquire()
        if reads.acquire(timeout=0.15):  # another has read, which it must not have yet
            reads.release()

    responses = await asyncio.gather(*(send(app, str(n)) for n in range(4)))
    assert ({r.status_code for r in responses}, entries(engine)) == ({200}, ["x" * 4])


@only("mysql")
@pytest.mark.parametrize("ending", [500, 429, KeyError])
async def test_a_write_that_mysql_cannot_roll_back_makes_the_key_unknown(app, engine, ending):
    with engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ENGINE = MyISAM"))

    @app.post("/")
    def create(db: Db):
        write(db, "stays")
        if ending is KeyError:
            raise ending
        return Response(status_code=ending)

    await send(app, raising=False)
    assert (problem_of(await send(app)), entries(engine)) == ((500, "outcome-unknown"), ["stays"])


@only("postgresql")
async def test_a_tenant_that_a_begin_hook_chooses_gets_no_others_response(app, engine):
    onceward.migrate(engine)
    tenants = ["north"]
    with engine.begin() as db:
        db.execute(sa.text("CREATE SCHEMA north; CREATE SCHEMA south"))

    @sa.event.listens_for(engine, "begin")
    def choose(db):
        db.exec_driver_sql(f"SET LOCAL search_path = {tenants[-1]}, public")

    app.post("/")(lambda: None)
    assert [replayed(await send(app)) for _ in range(2)] == [False, True]
    tenants.append("south")
    assert (problem_of(await send(app)), states(engine)) == ((422, "key-reused"), {"k": "done"})


@only("postgresql")
@pytest.mark.parametrize("count", [20, 120])
async def test_a_burst_without_keys_does_not_deadlock_on_the_pool(engine, count):
    small = sa.create_engine(engine.url, pool_size=2, max_overflow=0, pool_timeout=PATIENCE / 2)
    anyio.to_thread.current_default_thread_limiter().total_tokens = 4
    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=small, atomic=True)

    class Answer(BaseModel):
        number: int

    @app.get("/", response_model=Answer)  # which FastAPI checks in another turn of a thread
    def show(db: Db):
        return {"number": db.scalar(sa.select(1))}

    responses = await asyncio.gather(*(send(app, None, "GET") for _ in range(count)))
    assert {response.status_code for response in responses} == {200}
    small.dispose()


@only("postgresql")
async def test_a_slow_statement_on_another_database_is_not_cut_off(app, new_store, monkeypatch):
    monkeypatch.setattr(deadlocks, "MAX_BLOCK_SECONDS", 0.01)
    other = sa.create_engine(stores.with_driver(new_store("postgresql")))
    started, go_on = threading.Event(), threading.Event()
    app.post("/")(lambda: started.set() or go_on.wait(PATIENCE))
    holder = asyncio.create_task(send(app))
    await asyncio.to_thread(started.wait, PATIENCE)
    try:
        with other.connect() as db:
            assert db.scalar(sa.text("SELECT 1 FROM pg_sleep(0.2)")) == 1
    finally:
        go_on.set()
    assert (await holder).status_code == 200
    other.dispose()


@with_and_without_a_key
@pytest.mark.parametrize("commits", [True, False])
@only("sqlite")
async def test_hooks_can_read_the_sessions_objects(app, maker, key, commits):
    seen = []
    sa.event.listen(maker, "after_commit", lambda db: seen.append(db.info["entry"].id))

    @app.post("/")
    def create(db: Db):
        db.add(entry := db.info.setdefault("entry", Entry(entry="x")))
        on_commit(lambda: seen.append(entry.entry))
        if commits:
            db.commit()

    await send(app, key)
    assert seen == [1, "x"]


@with_and_without_a_key
@only("sqlite")
async def test_a_callback_from_before_the_first_statement_is_rolled_back_too(app, key):
    seen = []

    @app.post("/")
    def create(db: Db):
        on_commit(lambda: seen.append("sent"))
        write(db, "undone")
        db.rollback()

    assert ((await send(app, key)).status_code, seen) == (200, [])


@only("sqlite")
async def test_an_atomic_call_from_an_executor_joins_the_request(app, engine):
    debit = onceward.atomic(key="order", name="n")(lambda db, order: write(db, order).rowcount)

    @app.post("/")
    async def create(db: Db):
        await asyncio.get_running_loop().run_in_executor(None, debit, db, "A")

    assert ((await send(app)).status_code, entries(engine)) == (200, ["A"])


async def cancel_at(engine, statement, request):
    """Cancel the request while its thread is about to send a statement, and then let that go."""
    reached, go_on = threading.Event(), threading.Event()

    @sa.event.listens_for(engine, "before_cursor_execute")
    def hold(connection, cursor, sql, *_):
        if sql.startswith(statement) and not reached.is_set():
            reached.set()
            go_on.wait(PATIENCE)

    task = asyncio.create_task(request)
    assert await asyncio.to_thread(reached.wait, PATIENCE)
    task.cancel()
    await asyncio.wait([task])
    go_on.set()


@only("sqlite")
@pytest.mark.parametrize("statement", ["INSERT INTO onceward_keys", "UPDATE onceward_keys"])
async def test_a_cancellation_at_the_claim_or_the_commit_leaves_nothing_held(
    app, engine, new_store, statement
):
    onceward.migrate(engine)
    store, seen = new_store("sqlite"), []

    @app.post("/")
    def create(db: Db):
        with Lock(store, "n", wait=PATIENCE / 2):
            write(db, "x")
        on_commit(lambda: seen.append(1))

    await cancel_at(engine, statement, send(app, "cancelled"))
    assert (await send(app, "later")).status_code == 200
    await auntil(lambda: len(seen) == len(entries(engine)))


@only("postgresql")
async def test_a_cancellation_in_a_callback_leaves_the_others_to_run(app, engine, new_store):
    store, has_begun, seen = new_store("sqlite"), asyncio.Event(), []
    pay = onceward.idempotent(store, key="k", name="pay")(
        lambda k: write(current_session(), k).rowcount
    )

    async def for_ever():
        has_begun.set()
        await asyncio.Event().wait()

    @app.post("/")
    def create():
        on_commit(for_ever)
        on_commit(lambda: seen.append(states(store)))
        pay("A")

    task = asyncio.create_task(send(app))
    await has_begun.wait()
    task.cancel()
    await asyncio.wait([task])
    await auntil(lambda: seen)
    assert seen == [{"A": "done"}]
