import asyncio
import contextlib
import gc
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import onceward
from onceward import atomic, idempotent
from onceward.coordination import Lock
from tests.support import stores
from tests.support.stores import LEDGER, Entry, entries, only, states, write
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.migrated


@pytest.fixture(params=["Session", "Connection"])
def open_db(request, engine):
    return sessionmaker(engine) if request.param == "Session" else engine.connect


def plain_debit(db, order, fails=False):
    write(db, order)
    if fails:
        raise ValueError("declined")
    return uuid.uuid4()


debit = atomic(key="order", ignore="fails")(plain_debit)


def test_a_repeat_is_replayed(engine, open_db, guarded):
    debit = guarded(atomic(key="order"))(plain_debit)
    with open_db() as db:
        receipt = debit(db, "A")
        assert debit(db, "A") == receipt
        db.commit()
    with open_db() as db:
        assert debit(db, "A") == receipt
        with pytest.raises(onceward.KeyReused):
            debit(db, "A", fails=True)
        db.commit()
    assert entries(engine) == ["A"]


@pytest.mark.migrated(False)
def test_it_is_done_only_when_the_caller_commits(engine, open_db):
    for _ in range(2):  # on SQLite the first rollback takes our tables with it
        with open_db() as db:
            debit(db, "A")
            db.rollback()
        assert entries(engine) == []
    with open_db() as db:
        debit(db, "A")
        db.commit()
    assert (entries(engine), states(engine)) == (["A"], {"A": "done"})


def test_an_exception_undoes_its_writes_and_key_and_nothing_else(engine, open_db, guarded):
    onceward.migrate(engine)
    with open_db() as db:
        write(db, "before")
        with pytest.raises(ValueError, match="declined"):
            guarded(atomic(key="order"))(plain_debit)(db, "A", fails=True)
        write(db, "after")
        db.commit()
    assert (entries(engine), states(engine)) == (["before", "after"], {})


def test_orm_objects_follow_the_savepoint(engine):
    @atomic(key="order")
    def add(db, order, entry):
        db.add(Entry(entry=entry))

    with scoped_session(sessionmaker(engine))() as db:
        db.add(mine := Entry(entry="mine"))
        with pytest.raises(sa.exc.IntegrityError):
            add(db, "A", None)
        add(db, "A", "valid")
        assert mine.entry == "mine"
        add(db, "A", "valid")
        assert not sa.inspect(mine).expired
        db.commit()
    assert entries(engine) == ["mine", "valid"]


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
@pytest.mark.parametrize("swallowed", [False, True])
def test_ending_the_transaction_inside_raises(engine, open_db, ending, swallowed):
    @atomic(key="order")
    def meddle(db, order):
        write(db, order)
        with contextlib.suppress(*[Exception] * swallowed):
            getattr(db, ending)()

    with open_db() as db:
        with pytest.raises(onceward.TransactionMisuse, match=rf"{ending}\(\) inside"):
            meddle(db, "A")
        write(db, "after")
        db.commit()
    assert (entries(engine), states(engine)) == (["after"], {})


def test_nested_calls_keep_the_commit_guard(engine, open_db):
    @atomic(key="order")
    def outer(db, order):
        debit(db, order)
        db.commit()

    with open_db() as db:
        with pytest.raises(onceward.TransactionMisuse, match="outer"):
            outer(db, "A")
        db.commit()
    assert entries(engine) == []


def test_writes_after_a_lost_transaction_cannot_be_committed(engine, open_db):
    onceward.migrate(engine)

    @atomic(key="order")
    def carry_on(db, order):
        db.execute(sa.text("ROLLBACK"))  # what MySQL does at a deadlock
        if engine.dialect.name == "postgresql":
            db.execute(sa.text("BEGIN"))
        write(db, order)

    with open_db() as db:
        write(db, "before")
        with pytest.raises(onceward.TransactionLost):
            carry_on(db, "A")
        with pytest.raises(sa.exc.SQLAlchemyError):
            db.commit()
    assert entries(engine) == []


def test_autocommit_is_refused(engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        refusal = pytest.raises(onceward.TransactionMisuse, match="AUTOCOMMIT")
        with refusal:
            debit(db, "A")
    assert entries(engine) == []


@pytest.mark.parametrize("first_commits", [True, False])
def test_a_duplicate_waits_for_the_first_transaction(engine, open_db, first_commits):
    onceward.migrate(engine)
    hasty, patient = (atomic(key="order", wait=wait)(plain_debit) for wait in (0.05, PATIENCE))

    def duplicate():
        with open_db() as db:
            db.execute(LEDGER.select()).all()  # on MySQL, this takes a snapshot
            receipt = patient(db, "A")
            db.commit()
            return receipt

    with ThreadPoolExecutor(4) as threads, open_db() as first, open_db() as second:
        receipt = patient(first, "A")
        waiting = [threads.submit(duplicate) for _ in range(4)]
        with pytest.raises(onceward.InProgress):
            hasty(second, "A")
        second.execute(LEDGER.select()).all()
        second.rollback()
        first.commit() if first_commits else first.rollback()
        (answer,) = {each.result() for each in waiting}
    assert (answer == receipt) == first_commits
    assert entries(engine) == ["A"]


@pytest.mark.migrated(False)
def test_racing_first_uses_have_one_effect_each(engine):
    everyone = threading.Barrier(12)

    def call(number):
        everyone.wait()
        with Session(engine) as db, db.begin():
            return atomic(key="order", wait=PATIENCE)(plain_debit)(db, f"O-{number % 3}")

    with ThreadPoolExecutor(12) as threads:
        assert len(set(threads.map(call, range(12)))) == 3
    assert sorted(entries(engine)) == ["O-0", "O-1", "O-2"]


def test_an_expired_key_runs_again(engine):
    brief = atomic(key="order", ttl=0.05)(plain_debit)
    for _ in range(2):
        with engine.begin() as db:
            brief(db, "A")
        until(lambda: not states(engine))
    assert entries(engine) == ["A", "A"]


def test_a_key_left_unknown_in_leased_mode_is_honoured(engine):
    with pytest.raises(ZeroDivisionError):
        idempotent(engine, key="order", name="n")(lambda order: 1 / 0)("A")
    with engine.begin() as db:
        with pytest.raises(onceward.OutcomeUnknown):
            atomic(key="order", name="n")(plain_debit)(db, "A")
        atomic(key="order", name="n", on_unknown="retry")(plain_debit)(db, "A")
    assert (entries(engine), states(engine)) == (["A"], {"A": "done"})


@only("postgresql")
def test_a_bulk_transaction_does_not_fill_the_lock_table(engine):
    with engine.begin() as db:
        for number in range(200):
            debit(db, number)
        held = (
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert db.scalar(sa.text(held)) == 64


@only("postgresql")
def test_a_stale_snapshot_gives_the_databases_error_and_no_second_effect(engine):
    onceward.migrate(engine)
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as stale:
        stale.execute(LEDGER.select())
        with engine.begin() as db:
            debit(db, "A")
        with pytest.raises(sa.exc.OperationalError, match="serialize"):
            debit(stale, "A")
        stale.commit()
    assert entries(engine) == ["A"]


@only("postgresql")
def test_translated_schemas_have_keys_of_their_own(engine):
    receipts = set()
    for tenant in ("one", "two", "one"):
        with engine.execution_options(schema_translate_map={None: tenant}).connect() as db:
            db.execute(sa.text(f"CREATE SCHEMA IF NOT EXISTS {tenant}"))
            LEDGER.create(db, checkfirst=True)
            db.commit()
            receipts.add(debit(db, "A"))
            db.commit()
    assert len(receipts) == 2
    one, two = (engine.execution_options(schema_translate_map={None: t}) for t in ("one", "two"))
    with one.begin() as first, two.begin() as second:
        assert debit(first, "B") != debit(second, "B")


@only("mysql")
def test_a_duplicate_waits_for_no_lock_when_only_other_schemas_are_translated(engine):
    moved = engine.execution_options(schema_translate_map={"tenant": "acme"})
    debit = atomic(key="order", name="debit", wait=0)(lambda db, order: None)
    with moved.begin() as first, moved.connect() as second, ThreadPoolExecutor(1) as thread:
        debit(first, "O-1")
        try:
            error = thread.submit(debit, second, "O-1").exception(10)
        finally:
            first.rollback()
    assert isinstance(error, onceward.InProgress)


@only("mysql")
def test_the_callers_lock_wait_is_left_as_it_was(engine):
    with engine.begin() as db:
        db.execute(sa.text("SET innodb_lock_wait_timeout = 7"))
        debit(db, "A")
        assert db.scalar(sa.text("SELECT @@innodb_lock_wait_timeout")) == 7


@only("sqlite")
def test_a_leased_call_on_the_same_sqlite_file_fails_at_once(engine, sql_store, new_store):
    def mail(store):
        return idempotent(store, key="order", name="mail")(lambda order: "sent")("A")

    @atomic(key="order")
    def place(db, order):
        with pytest.raises(onceward.TransactionMisuse, match="another file"):
            mail(sql_store)
        return mail(new_store("sqlite"))

    with engine.begin() as db:
        assert place(db, "A") == "sent"
    assert mail(sql_store) == "sent"


def test_in_memory_sqlite_needs_no_extra_step(guarded):
    engine = sa.create_engine("sqlite://")
    LEDGER.create(engine)
    debit = guarded(atomic(key="order"))(plain_debit)
    mail = guarded(idempotent(engine, key="order", name="n"))(lambda order: uuid.uuid4())
    with Session(engine) as db:
        write(db, "never committed")
        assert mail("A") == mail("A")
        db.rollback()
        assert debit(db, "A") == debit(db, "A")
        db.commit()
    assert entries(engine) == ["A"]


@pytest.mark.parametrize("kind", stores.ASYNC_DRIVERS)
@pytest.mark.parametrize("as_session", [True, False])
async def test_async_drivers(kind, as_session, async_ledger):
    engine, watch = async_ledger(kind)

    @atomic(key="order", ignore="ending", wait=PATIENCE)
    async def debit(db, order, ending=None):
        await write(db, order)
        if ending == "commit":
            await db.commit()
        if ending == "cancel":
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        return uuid.uuid4()

    async def call(order, ending=None):
        async with AsyncSession(engine) if as_session else engine.connect() as db:
            try:
                return await debit(db, order, ending)
            finally:
                await db.commit()

    assert len(set(await asyncio.gather(*(call("A") for _ in range(8))))) == 1
    with pytest.raises(onceward.TransactionMisuse):
        await call("B", "commit")
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(call("C", "cancel"))
    assert (entries(watch), states(watch)) == (["A"], {"A": "done"})
    await engine.dispose()


@pytest.mark.migrated(False)
async def test_a_duplicate_waits_for_the_call_that_is_making_the_tables(async_ledger, monkeypatch):
    engine, watch = async_ledger("sqlite+aiosqlite")
    monkeypatch.setattr("onceward.storage.sql.dialects.SQLITE_TIMEOUT", 0.01)
    is_running, is_locked_out = asyncio.Event(), asyncio.Event()

    @sa.event.listens_for(engine.sync_engine, "handle_error")
    def note(context):
        if "locked" in str(context.original_exception):
            asyncio.get_running_loop().call_later(0.1, is_locked_out.set)

    @atomic(key="order", wait=PATIENCE)
    async def debit(db, order):
        await write(db, order)
        is_running.set()
        await is_locked_out.wait()

    async def call():
        async with engine.begin() as db:
            await debit(db, "A")

    first = asyncio.create_task(call())
    await is_running.wait()
    await asyncio.gather(first, call())
    assert entries(watch) == ["A"]
    await engine.dispose()


def test_a_method_takes_db_after_self(engine):
    class Wallet:
        def __init__(self, tenant):
            self.tenant = tenant

        @atomic(key=lambda self, order: (self.tenant, order))
        def debit(self, db, order):
            write(db, self.tenant)

    with engine.begin() as db:
        for tenant in ("a", "b", "a"):
            Wallet(tenant).debit(db, "O-1")
    assert entries(engine) == ["a", "b"]


@only("postgresql", "mysql")
def test_a_database_that_is_down(engine, sql_store, relayed):
    relay, url = relayed(sql_store)
    behind = sa.create_engine(stores.with_driver(url))
    with Session(behind) as db:
        debit(db, "A")
        db.commit()
    relay.go_down()
    for _ in ("a pooled connection", "a new one"):
        with Session(behind) as db, pytest.raises(onceward.StoreUnavailable):
            debit(db, "B")
    assert entries(engine) == ["A"]


@pytest.mark.parametrize("kind", ["postgresql+asyncpg", "sqlite+aiosqlite"])
@pytest.mark.parametrize("inside_another", [False, True])
async def test_calls_that_overlap_on_one_db_are_refused(kind, inside_another, async_ledger):
    engine, watch = async_ledger(kind)
    started, go_on = asyncio.Event(), asyncio.Event()

    @atomic(key="order")
    async def debit(db, order):
        started.set()
        await go_on.wait()
        await write(db, order)

    async def both(db, order):
        first = asyncio.create_task(debit(db, "A"))
        await started.wait()
        with pytest.raises(onceward.TransactionMisuse, match="one after another"):
            await asyncio.wait_for(debit(db, "B"), 5)
        go_on.set()
        await first
        await debit(db, "C")

    async with AsyncSession(engine) as db:
        await (atomic(key="order")(both) if inside_another else both)(db, "outer")
        await db.commit()
    assert entries(watch) == ["A", "C"]
    await engine.dispose()


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_ending_it_through_a_transaction_object_leaves_nothing(engine, open_db, ending):
    onceward.migrate(engine)

    @atomic(key="order")
    def meddle(db, order):
        write(db, "early")
        getattr(db.get_transaction(), ending)()
        write(db, "late")

    with open_db() as db:
        with pytest.raises((onceward.TransactionMisuse, onceward.TransactionLost)):
            meddle(db, "A")
        with contextlib.suppress(sa.exc.SQLAlchemyError):
            db.commit()
    assert (entries(engine), states(engine)) == ([], {})


def test_a_forgotten_session_gives_its_connection_back(engine):
    debit(Session(engine), "A")
    gc.collect()
    assert engine.pool.checkedout() == 0


@only("postgresql")
@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
def test_the_first_call_of_a_transaction_is_undone_like_any_other(engine, open_db, fails):
    onceward.migrate(engine)
    with open_db() as db:
        debit(db, "never committed")
    with open_db() as db:
        with contextlib.suppress(ValueError):
            debit(db, "first", fails)
        write(db, "the caller's")
        with pytest.raises(ValueError, match="declined"):
            debit(db, "later", fails=True)
        db.commit()
    assert entries(engine) == ["first"] * (not fails) + ["the caller's"]
    with open_db() as db:
        assert debit(db, "first", fails=False)
        db.commit()
    assert entries(engine).count("first") == 1


@only("postgresql")
def test_the_first_call_of_a_transaction_may_have_savepoints_and_a_failed_flush(engine):
    @atomic(key="order", name="n")
    def place(db, order, clashes):
        db.add(entry := Entry(entry=order))
        with contextlib.suppress(ValueError), db.begin_nested():
            plain_debit(db, "undone", fails=True)
        with db.begin_nested():
            write(db, "kept")
        if clashes:
            db.expunge(entry)
            db.add(Entry(id=entry.id, entry="twin"))

    with Session(engine) as db:
        place(db, "never committed", False)
    with Session(engine) as db:
        with pytest.raises(sa.exc.IntegrityError):
            place(db, "A", True)
        place(db, "A", False)
        db.commit()
    assert entries(engine) == ["A", "kept"]


@only("postgresql")
def test_what_a_begin_hook_did_outlasts_a_first_call_that_raises(engine, open_db):
    onceward.migrate(engine)
    with open_db() as db:
        debit(db, "never committed")
    sa.event.listen(engine, "begin", lambda db: db.exec_driver_sql("SET LOCAL work_mem = '7MB'"))
    with open_db() as db:
        with pytest.raises(ValueError, match="declined"):
            debit(db, "A", fails=True)
        assert db.scalar(sa.text("SHOW work_mem")) == "7MB"


@only("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("how", ["DEALLOCATE ALL", "the driver, after a rollback"])
def test_a_session_that_loses_its_prepared_statements(engine, driver, how, disposed):
    url = engine.url.set(drivername=f"postgresql+{driver}")
    with disposed(sa.create_engine(url)).connect() as db:

        @atomic(key="order", name="n")
        def debit(db, order):
            with contextlib.suppress(ValueError), db.begin_nested():
                if order == 10 and how != "DEALLOCATE ALL":
                    raise ValueError
            write(db, order)

        for order in range(14):
            debit(db, order)
            if order == 10 and how == "DEALLOCATE ALL":
                assert db.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements")) >= 3
                db.connection.cursor().execute("SELECT 1; DEALLOCATE ALL; SELECT 1")
            db.commit()
    assert len(entries(engine)) == 14


@pytest.mark.parametrize("is_first", [True, False])
def test_a_sessions_commit_hooks_do_not_hear_of_our_savepoint(engine, is_first):
    heard = []
    with Session(engine) as db:
        for name in ("before_commit", "after_commit"):
            sa.event.listen(db, name, lambda db, name=name: heard.append((name, entries(engine))))
        if not is_first:
            db.connection()
        debit(db, "A")
        assert heard == []
        db.commit()
    assert heard == [("before_commit", []), ("after_commit", ["A"])]


def test_on_commit_follows_the_functions_own_savepoints(engine, open_db, guarded):
    seen = []

    async def later():
        seen.append("async")

    @guarded(atomic(key="order"))
    def place(db, order):
        with contextlib.suppress(KeyError), db.begin_nested():
            onceward.on_commit(lambda: seen.append("undone"))
            raise KeyError
        with db.begin_nested():
            onceward.on_commit(lambda: seen.append("kept"))
        onceward.on_commit(lambda: 1 / 0)
        onceward.on_commit(later)

    with open_db() as db:
        place(db, "A")
        db.commit()
    assert seen == ["kept", "async"]


@only("postgresql")
def test_a_leased_claim_that_got_in_between_wins(engine):
    rival = idempotent(engine, key="order", name="n")(lambda order: "theirs")

    @atomic(key="order", name="n")
    def debit(db, order):
        write(db, order)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(rival, order).result() and "ours"

    with engine.begin() as db:
        with pytest.raises(onceward.TransactionLost, match="overtaken"):
            debit(db, "A")
        assert debit(db, "A") == "theirs"
    assert entries(engine) == []


async def test_the_tasks_of_one_call_take_turns_at_a_lock(async_ledger, new_store):
    (engine, _), store, tokens = async_ledger("postgresql+asyncpg"), new_store("redis"), []

    async def work():
        async with onceward.aio.Lock(store, "n", wait=5) as held:
            await asyncio.sleep(0)
            tokens.append(held.token)

    @atomic(key="order")
    async def both(db, order):
        await asyncio.gather(work(), work(), work())

    async with engine.begin() as db:
        await both(db, "A")
    await work()
    assert tokens[0] == tokens[1] == tokens[2] < tokens[3]
    await engine.dispose()


@only("postgresql")
def test_a_lock_is_freed_when_the_connection_is_lost_inside_it(engine, new_store):
    lock = Lock(new_store("sqlite"), "n", wait=0)

    @atomic(key="order")
    def cut(db, order):
        with lock:
            db.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    with Session(engine) as db, pytest.raises(sa.exc.OperationalError):
        cut(db, "A")
    lock.acquire().release()
