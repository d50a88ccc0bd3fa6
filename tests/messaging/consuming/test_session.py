"""The session that a handler gets, and what of its state may reach the next message."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

import onceward
from onceward.messaging import Consumer, send
from tests.support import stores
from tests.support.bus import on, record


@on("postgresql")
def test_no_session_state_passes_to_the_next_message(bus):
    found, commits = [], []

    def handler(db, message):
        found.append((len(db.identity_map), dict(db.info), db.in_nested_transaction()))
        match message.id:
            case "object":
                db.add(entry := stores.Entry(entry="kept"))
                db.flush()
                commits.append(entry)
            case "info":
                db.info["tenant"] = "a"
            case "nested":
                db.begin_nested()
            case "hook":
                sa.event.listen(db, "before_commit", lambda db: stores.write(db, "hooked"))

    bus.send("object", "info", "nested", "hook", "last")
    bus.consumer(handler).drain()
    assert (found, bus.effects) == ([(0, {}, False)] * 5, ["kept", "hooked"])


@on("postgresql")
def test_listeners_and_settings_stay_with_their_message_and_begin_is_a_savepoint(bus):
    found = []

    def handler(db, message):
        found.append((len(db.dispatch.do_orm_execute), db.autoflush))
        with db.begin():
            record(db, message)
        if message.id == "listens":
            sa.event.listen(db, "do_orm_execute", id)
        db.autoflush = message.id != "sets"

    bus.send(*(ids := ["plain", "listens", "sets", "last"]))
    bus.consumer(handler).drain()
    assert (found, bus.effects) == ([(0, True)] * 4, ids)


@on("postgresql")
def test_a_users_sessionmaker_and_atomic_join_the_transaction(bus):
    debit = onceward.atomic(key="order", name="debit")(
        lambda db, order: stores.write(db, order) and None
    )

    def handler(db, message):
        db.add(stores.Entry(entry=message.id))
        db.flush()
        debit(db, db.info["shop"])
        assert db.connection().scalar(sa.select(stores.LEDGER.c.id).filter_by(entry=message.id))
        assert not bus.ask(
            lambda other: other.scalar(stores.LEDGER.select().filter_by(entry=message.id))
        )
        assert message.id != "0"

    sessions = sessionmaker(bus.engine, info={"shop": "a"}, binds={stores.Entry: bus.engine})
    bus.send(0, 1, 2)
    bus.consumer(handler, store=None, session=sessions, attempts=1).drain()
    assert bus.effects == ["1", "a", "2"]


@on("postgresql")
@pytest.mark.parametrize("through", ["connection", "session", "add"])
@pytest.mark.parametrize("fails", [True, False])
def test_a_task_that_outlives_its_handler_cannot_write(bus, through, fails, caplog):
    tasks, next_has_begun = [], asyncio.Event()

    async def write_late(target):
        await next_has_begun.wait()
        if through == "add":
            return target.add(stores.Entry(entry="late"))
        return await stores.write(target, "late")

    async def handler(db, message):
        if not tasks:
            target = await db.connection() if through == "connection" else db
            tasks.append(asyncio.create_task(write_late(target)))
            assert not fails
        elif message.id == "1":
            db.add(stores.Entry(entry=message.id))
            next_has_begun.set()
            await asyncio.wait(tasks)
            return
        await stores.write(db, message.id)

    bus.send(0, 1)
    bus.consumer(handler).drain()
    assert (sorted(bus.effects), bool(tasks[0].exception())) == (["0", "1"], True)
    assert "message '1'" not in caplog.text


@on("postgresql")
def test_a_handler_may_turn_to_its_tenants_schema(bus):
    def handler(db, message):
        db.execute(sa.text("SET search_path = elsewhere"))
        assert message.id != "1"

    bus.send(0, 1, 2)
    bus.consumer(handler, attempts=2, batch=2).drain()
    assert (bus.count("inbox WHERE state = 'done'"), len(bus.dead_letters)) == (2, 1)


@on("postgresql")
def test_a_tenants_role_and_schema_reach_neither_inbox_nor_outbox(bus):
    with bus.engine.begin() as db:
        db.execute(sa.text(f"CREATE SCHEMA tenant; CREATE ROLE {bus.topic}"))

    def handler(db, message):
        db.connection().execution_options(schema_translate_map={None: "tenant"})
        send(db, "next", 1)
        db.execute(sa.text(f"SET LOCAL ROLE {bus.topic}"))

    bus.send(0)
    bus.consumer(handler, attempts=1).drain()
    assert (bus.count("outbox WHERE topic = 'next'"), bus.dead_letters) == (1, [])


@on("postgresql")
def test_deferred_triggers_run_under_their_handlers_role(bus):
    with bus.engine.begin() as db:
        db.exec_driver_sql(f"""
            CREATE ROLE {bus.topic}; GRANT ALL ON ledger, ledger_id_seq TO {bus.topic};
            CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN UPDATE ledger SET entry = current_user; RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER sign AFTER INSERT ON ledger INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION sign()
        """)

    def handler(db, message):
        db.execute(sa.text(f"SET ROLE {bus.topic}"))
        record(db, message)

    bus.send(0, 1)
    bus.consumer(handler, batch=1).drain()
    assert bus.effects == [bus.topic] * 2


def test_a_setting_that_a_hook_made_for_one_transaction_does_not_outlast_it(new_store):
    engine, seen = sa.create_engine(stores.with_driver(new_store("postgresql")), pool_size=1), []

    @sa.event.listens_for(engine, "begin")
    def choose_tenant(db):
        driver = db.connection.driver_connection
        seen.append(driver.execute("SHOW search_path").fetchone()[0])
        driver.execute("SET LOCAL search_path = tenant, public")

    with engine.begin() as db:
        for number in range(3):
            send(db, "t", number)
    wander = lambda db, message: db.execute(sa.text("SET search_path = elsewhere"))  # noqa: E731
    Consumer(engine, "t", wander, group="g", store=engine, batch=1).drain()
    engine.dispose()
    assert set(seen) == {'"$user", public'}


def test_what_a_checkout_hook_has_set_holds_from_the_first_batch(new_store):
    engine, seen = sa.create_engine(stores.with_driver(new_store("postgresql"))), []
    onceward.migrate(engine)
    engine.dispose()
    sa.event.listen(engine, "checkout", lambda driver, *_: driver.execute("SET work_mem = '7MB'"))
    with engine.begin() as db:
        send(db, "t", 1)

    def handler(db, message):
        seen.append(db.scalar(sa.text("SHOW work_mem")))

    Consumer(engine.url, "t", handler, group="g", store=engine).drain()
    engine.dispose()
    assert seen == ["7MB"]
