"""What the versioned writes share: bad input, unusual connections, and the async twins."""

import asyncio
import enum

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from onceward import ConfigurationError, InvalidValue, VersionConflict, aio
from onceward.versions import StateMachine, insert_once, update_versioned, upsert
from tests.support import stores
from tests.support.tables import ACCOUNTS, ORDERS, PRICES, Base, column, engine_for
from tests.versions.helpers import ACCOUNT, FLOW, MOVES, ORDER, debit, interfering, only, put


@only("sqlite")
def test_bad_input(engine):
    with engine.begin() as db:
        for call, cause in (
            (lambda: update_versioned(db, PRICES, ACCOUNT, debit, version="seen_at"), "one tick"),
            (lambda: update_versioned(db, PRICES, ACCOUNT, debit, version="barcode"), "integer"),
            (lambda: update_versioned(db, ORDERS, ORDER, debit), "version="),
            (lambda: update_versioned(db, PRICES, {}, debit), "which row"),
            (lambda: update_versioned("sqlite://", PRICES, ACCOUNT, debit), "engine"),
            (lambda: upsert(db, PRICES, {"cents": 1}), "prices.id"),
            (lambda: upsert(db, PRICES, ACCOUNT | {"cents": PRICES.c.cents + 1}), "reads a column"),
            (lambda: FLOW.advance(db, {"order_id": 7}, "PAID"), "int is no key"),
            (lambda: FLOW.advance(db, ORDER | {"customer": None}, "PAID"), "NoneType is no key"),
            (lambda: upsert(db, PRICES, ACCOUNT, version="version"), "prices.version"),
            (lambda: upsert(db, PRICES, ACCOUNT, version="seen_at"), "timestamp"),
            (lambda: upsert(db, PRICES, ACCOUNT, version=True), "name, or False"),
            (lambda: FLOW.advance(db, ORDER, "PAID", version=1), "name, or False"),
            (lambda: update_versioned(db, PRICES, ACCOUNT, debit, version=False), "needs a"),
            (lambda: insert_once(db, PRICES, [ACCOUNT]), "dict"),
            (lambda: insert_once(db, PRICES, {"sku": 1}), "no column 'sku'"),
            (lambda: insert_once(db, "prices", ACCOUNT), "Table"),
            (lambda: insert_once(engine, PRICES, ACCOUNT), "Session or Connection"),
            (lambda: insert_once(AsyncSession(), PRICES, ACCOUNT), "onceward.aio"),
            (lambda: FLOW.advance(db, ORDER, "PAID", {"status": "x"}), "cannot set"),
        ):
            with pytest.raises((ConfigurationError, InvalidValue), match=cause):
                call()


def test_an_autocommit_connection_is_left_without_a_transaction(engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=10)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        assert update_versioned(db, ACCOUNTS, ACCOUNT, interfering(engine, [], 1)) == 2
    assert column(engine, ACCOUNTS.c.balance) == [8]


async def test_tasks_that_share_an_in_memory_database():
    engine = create_async_engine("sqlite+aiosqlite://")
    async with engine.begin() as db:
        await db.run_sync(ACCOUNTS.create)
        await aio.insert_once(db, ACCOUNTS, ACCOUNT | {"balance": 30})

    async def later(turns):
        for _ in range(turns):
            await asyncio.to_thread(int)
        await aio.update_versioned(engine, ACCOUNTS, ACCOUNT, debit)

    await asyncio.gather(*map(later, range(30)))
    async with engine.connect() as db:
        assert await db.scalar(sa.select(ACCOUNTS.c.balance)) == 0
    await engine.dispose()


def test_an_index_on_an_expression_and_an_enum_with_an_alias():
    phase = enum.Enum("Phase", {"NEW": 1, "CREATED": 1, "PAID": 2, "SHIPPED": 3})
    columns = sa.Column("tenant", sa.Integer), sa.Column("phase", sa.Enum(phase), default=phase.NEW)
    index = sa.Index("u", "tenant", sa.text("lower(mail)"), unique=True)
    table = sa.Table("t", sa.MetaData(), *columns, sa.Column("mail", sa.Text), index)
    machine = StateMachine(table.c.phase, {"NEW": ["PAID"], "PAID": ["SHIPPED"]})
    with sa.create_engine("sqlite://").begin() as db:
        table.create(db)
        db.execute(table.insert(), [{"tenant": 1, "mail": mail} for mail in "ab"])
        with pytest.raises(InvalidValue, match="several rows"):
            machine.advance(db, {"tenant": 1}, "PAID")
        assert machine.advance(db, {"mail": "a"}, "PAID")
        assert db.scalars(sa.select(table.c.phase)).all() == [phase.PAID, phase.NEW]


@pytest.mark.parametrize("kind", [*stores.ASYNC_DRIVERS, "postgresql", "sqlite"])
async def test_the_async_twins(new_store, kind, disposed):
    url = new_store(kind)
    blocking = disposed(engine_for(stores.with_driver(url)))
    Base.metadata.create_all(blocking)
    engine = create_async_engine(url) if "+" in kind else blocking
    db, flow = (
        AsyncSession(engine) if "+" in kind else Session(engine),
        aio.StateMachine(ORDERS.c.phase, MOVES),
    )
    for answer in (True, False):
        assert await aio.insert_once(db, ORDERS, ORDER) is answer
        assert await flow.advance(db, ORDER, "PAID") is answer
        for version in (1, 2):
            values = ACCOUNT | {"balance": 40, "version": version}
            assert await aio.upsert(db, ACCOUNTS, values, version="version") is answer
    assert await aio.update_versioned(db, ACCOUNTS, ACCOUNT, debit, expect=2) == 3
    with pytest.raises(VersionConflict):
        await aio.update_versioned(db, ACCOUNTS, ACCOUNT, debit, expect=None)
    pricing = aio.StateMachine(PRICES.c.cents, {1: [1]})
    for version in (None, False):
        assert await aio.upsert(db, PRICES, {"id": 1, "cents": 1}, version=version)
        assert await pricing.advance(db, ACCOUNT, 1, version=version)
    assert await aio.upsert(db, PRICES, {"id": 1, "cents": 1})
    assert await aio.update_versioned(db, PRICES, ACCOUNT, lambda _: {}) == 2
    await (db.commit() if "+" in kind else asyncio.to_thread(db.commit))

    async def slowly(row):
        await asyncio.sleep(0)
        return debit(row)

    debits = (aio.update_versioned(engine, ACCOUNTS, ACCOUNT, slowly) for _ in range(39))
    assert sorted(await asyncio.gather(*debits)) == list(range(4, 43))

    began = asyncio.Event()
    stuck = asyncio.create_task(
        aio.update_versioned(
            engine, ACCOUNTS, ACCOUNT, lambda _: began.set() or asyncio.Future(), lock_after=0
        )
    )
    await began.wait()
    stuck.cancel()
    await asyncio.wait([stuck])
    assert (engine.pool.checkedout(), column(blocking, ACCOUNTS.c.balance)) == (0, [0])
    await (engine.dispose() if "+" in kind else asyncio.sleep(0))
