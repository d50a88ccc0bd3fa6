"""Tables as users have them, for the tests of versions."""

import enum
import uuid

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, mapped_column


class Base(DeclarativeBase):
    pass


class Status(enum.Enum):
    CREATED, PAID, SHIPPED, CANCELLED = "created", "paid", "shipped", "cancelled"


CUSTOMERS = sa.Table("customers", Base.metadata, sa.Column("id", sa.Integer, primary_key=True))
ORDERS = sa.Table(
    "orders",
    Base.metadata,
    sa.Column("order_id", sa.String(8), primary_key=True),
    sa.Column("amount", sa.Integer, nullable=False, default=1),
    sa.Column("receipt", sa.String(8), unique=True),
    sa.Column("customer", sa.ForeignKey(CUSTOMERS.c.id)),
    sa.Column("status", sa.String(16), default="CREATED"),
    sa.Column("phase", sa.Enum(Status), default=Status.CREATED),
)
PRICES = sa.Table(
    "prices",
    Base.metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("version", sa.BigInteger),  # before the others, which MySQL assigns in order
    sa.Column("cents", sa.Integer),
    sa.Column("barcode", sa.String(8), unique=True),
    sa.Column("details", sa.JSON),
    sa.Column("touched", sa.String(8), onupdate=lambda: "yes"),
    sa.Column("seen_at", sa.DateTime),
)
ACCOUNTS = sa.Table(
    "accounts",
    Base.metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("balance", sa.Integer),
    sa.Column("version", sa.Integer, default=0),
)


class Seat(Base):
    """A key of two columns, attributes named apart from them, and SQLAlchemy's own counter."""

    __tablename__ = "order"
    hall = mapped_column("select", sa.Integer, primary_key=True)
    number = mapped_column("no.", sa.Integer, primary_key=True)
    state = mapped_column("key", sa.String(8), default="free")
    holder = mapped_column(sa.String(8))
    revision = mapped_column("rev", sa.Integer, nullable=False)
    __mapper_args__ = {"version_id_col": revision}  # noqa: RUF012


class Payment(Base):
    __tablename__ = "payments"
    id = mapped_column(sa.Integer, primary_key=True)
    kind = mapped_column(sa.String(8))
    cents = mapped_column(sa.Integer)
    version = mapped_column(sa.Integer, default=1)
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "other"}  # noqa: RUF012


class Cash(Payment):
    __mapper_args__ = {"polymorphic_identity": "cash"}  # noqa: RUF012


class Card(Payment):
    __tablename__ = "cards"
    card_id = mapped_column(sa.ForeignKey(Payment.id), primary_key=True)
    digits = mapped_column(sa.String(8), unique=True)
    __mapper_args__ = {"polymorphic_identity": "card"}  # noqa: RUF012


class Page(Base):
    __tablename__ = "pages"
    id = mapped_column(sa.Integer, primary_key=True)
    text = mapped_column(sa.String(8))
    tag = mapped_column(sa.String(32))
    __mapper_args__ = {  # noqa: RUF012
        "version_id_col": tag,
        "version_id_generator": lambda _: uuid.uuid4().hex,
    }


def engine_for(url, level=None, **options):
    engine = sa.create_engine(url, **{"isolation_level": level} if level else {}, **options)
    if engine.name == "sqlite":
        sa.event.listen(
            engine, "connect", lambda driver, _: driver.execute("PRAGMA foreign_keys=1")
        )
    return engine


def column(engine, wanted):
    with engine.connect() as db:
        return db.scalars(sa.select(wanted).order_by(wanted)).all()
