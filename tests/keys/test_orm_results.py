"""SQLAlchemy's rows and mapped objects as results."""

from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    relationship,
    validates,
)

from onceward import atomic, idempotent
from tests.support.stores import LEDGER, only, write


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int] = mapped_column("total_cents")
    lines: Mapped[list["Line"]] = relationship(back_populates="order", cascade="all, delete")

    @validates("total")
    def add_fee(self, _, total):
        return total + 1


class Line(Base):
    __tablename__ = "order_lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(sa.ForeignKey("orders.id"))
    order: Mapped[Order] = relationship(back_populates="lines")


@pytest.fixture
def shop(engine):
    Base.metadata.create_all(engine)
    return engine


@atomic(key="key")
def place(db, key):
    db.add(order := Order(total=100, lines=[Line(), Line()]))
    return order


def test_rows(engine):
    @atomic(key="key")
    def add(db, key):
        write(db, "a")
        query = sa.select(LEDGER, sa.literal(Decimal("1.50")).label("price"))
        rows, mappings = db.execute(query).all(), db.execute(query).mappings().all()
        return rows, mappings, db.execute(sa.text("SELECT 1, 2 AS n, 3 AS n")).one()

    with engine.begin() as db:
        first, again = add(db, 1), add(db, 1)
    assert again == first
    (row,), (mapping,), _ = again
    assert (type(row), type(mapping)) == (type(first[0][0]), sa.RowMapping)
    assert row._asdict() == dict(mapping) == {"id": 1, "entry": "a", "price": Decimal("1.50")}
    assert row.entry == mapping["entry"] == row[1]


def test_an_atomic_repeat_gets_the_row_from_its_own_session(shop):
    with Session(shop) as db, db.begin():
        first = place(db, 1)
        assert place(db, 1) is first
        first.total = 200
    with Session(shop) as db, db.begin():
        again = place(db, 1)
        assert (again in db, again.total, len(again.lines)) == (True, 201, 2)
        assert db.scalars(sa.select(Order)).all() == [again]


@only("sqlite")
def test_a_row_that_has_been_deleted_replays_as_it_was(shop):
    with Session(shop) as db, db.begin():
        db.delete(place(db, 1))
    with Session(shop) as db, db.begin():
        again = place(db, 1)
        assert (sa.inspect(again).detached, again.total) == (True, 101)
        assert [line.order for line in again.lines] == [again, again]
    with Session(shop) as db:
        assert db.scalars(sa.select(Order)).all() == []


@only("sqlite")
def test_a_database_error_in_a_replay_is_the_callers_to_see(shop):
    with Session(shop) as db, db.begin():
        place(db, 1)
    Base.metadata.drop_all(shop)
    with Session(shop) as db, pytest.raises(sa.exc.OperationalError):
        place(db, 1)


@pytest.mark.parametrize("kind", ["sqlite+aiosqlite", "postgresql+asyncpg"])
async def test_an_async_repeat_finds_loaded_what_the_first_caller_did(async_ledger, kind):
    engine, watch = async_ledger(kind)
    Base.metadata.create_all(watch)

    @atomic(key="key")
    async def place(db, key):
        db.add(order := Order(total=100, lines=[Line()]))
        return {"order": order, "lines": order.lines}

    for _ in range(2):
        async with AsyncSession(engine) as db, db.begin():
            placed = await place(db, 1)
            assert (placed["order"].id, placed["order"].lines) == (1, placed["lines"])
    await engine.dispose()


@only("sqlite")
def test_a_leased_repeat_gets_a_detached_copy(shop, new_store):
    @idempotent(new_store("sqlite"), key="key")
    def place(key):
        db.add(order := Order(total=100))
        db.commit()
        return db.execute(sa.select(Order, Order.id)).one(), order, db.commit(), Order(total=5)

    with Session(shop) as db:
        place(1)
    row, order, _, unsaved = place(1)
    assert (sa.inspect(order).detached, order.id, order.total, row.Order) == (True, 1, 101, order)
    assert (sa.inspect(unsaved).transient, unsaved.total) == (True, 6)
