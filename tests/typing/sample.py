"""A program for mypy to check; it is never run. Each `type: ignore` is a call that must fail."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import assert_type

import django.db
import httpx
import psycopg
import requests
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.applications import Starlette

import onceward
from onceward import RETRY, Attempt, aio, atomic, current, idempotent
from onceward.config import Agent, Config
from onceward.coordination import Held, Lock, Reservation, Sequence, Snowflake, Stock
from onceward.http.asgi import IdempotencyMiddleware
from onceward.http.client import AsyncRetryTransport, RetryAdapter, RetryTransport, key_of
from onceward.messaging import Consumer, Message, Producer, Relay, send
from onceward.retry import current_key, retrying
from onceward.versions import StateMachine, etag, insert_once, upsert

STORE = "sqlite://"


def look_up(attempt: Attempt) -> object:
    assert_type(attempt.earlier_start, datetime | None)
    return RETRY


@idempotent(STORE, key="order", ttl=timedelta(days=7), on_unknown=look_up, retry_on=OSError)
def charge(order: str, cents: int) -> int:
    assert_type(current().derive("psp"), str)
    return cents


@idempotent(key=lambda order: order, ttl=None, on_unknown="retry")
async def notify(order: str) -> bytes:
    return order.encode()


@atomic(key="order", name="shop.debit")
def debit(db: Session, order: str) -> list[str]:
    return [order]


@retrying(on=(ConnectionError, TimeoutError), attempts=None, deadline=30, backoff="fixed")
def pay(cents: int) -> str:
    return current_key()


async def decorators_keep_the_signature(db: Session) -> None:
    assert_type(charge("O-1", cents=1), int)
    assert_type(await notify("O-1"), bytes)
    assert_type(debit(db, "O-1"), list[str])
    assert_type(pay(1), str)

    charge("O-1", "1")  # type: ignore[arg-type]
    debit(db)  # type: ignore[call-arg]
    pay(euros=1)  # type: ignore[call-arg]


def options_are_checked() -> None:
    idempotent(STORE)  # type: ignore[call-arg]
    idempotent(STORE, key="order", timeout=5)  # type: ignore[call-arg]
    idempotent(STORE, key="order", on_unknown="skip")  # type: ignore[arg-type]
    atomic(key="order", ttl="1d")  # type: ignore[arg-type]
    retrying(on=OSError, backoff="linear")  # type: ignore[arg-type]
    retrying(on=OSError, tries=3)  # type: ignore[call-arg]
    onceward.idempotant  # type: ignore[attr-defined]  # noqa: B018


def http(engine: sa.Engine, error: httpx.TransportError) -> None:
    app = Starlette()
    app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True, required=True)
    httpx.Client(transport=RetryTransport(httpx.HTTPTransport(), attempts=3, budget=None))
    httpx.AsyncClient(transport=AsyncRetryTransport(deadline=timedelta(seconds=5)))
    requests.Session().mount("https://", RetryAdapter(methods=["POST"]))
    assert_type(key_of(error), str | None)

    IdempotencyMiddleware(app, STORE, max_body="1 MiB")  # type: ignore[arg-type]
    RetryTransport(retries=3)  # type: ignore[call-arg]
    httpx.Client(transport=AsyncRetryTransport())  # type: ignore[arg-type]


async def versions(db: Session, async_db: AsyncSession, orders: sa.Table) -> None:
    assert_type(insert_once(db, orders, {"id": 1}), bool)
    assert_type(await aio.upsert(async_db, orders, {"id": 1}, version=False), bool)
    assert_type(StateMachine(orders.c.status, {"NEW": ["PAID"]}).advance(db, {}, "PAID"), bool)
    assert_type(etag(3), str)

    upsert(db, orders, {"id": 1}, version=True)  # type: ignore[arg-type]


async def coordination() -> None:
    with Lock(STORE, "report", lease=30, wait=None) as held:
        assert_type(held, Held)
        assert_type(held.token, int)
    async with aio.Lock(STORE, "report") as awaited:
        assert_type(awaited.lost, bool)
    assert_type(Sequence(STORE, "prices").next(), int)
    assert_type(Snowflake(STORE).next(), int)
    assert_type(await aio.Stock(STORE, "sku").reserve(key="O-1"), bool)
    assert_type(Stock(STORE, "sku").reservations(), list[Reservation])

    Stock(STORE, "sku").reserve(1)  # type: ignore[call-arg]
    aio.Sequence(STORE, "prices").next()  # type: ignore[unused-coroutine]


def on_paid(db: Session, message: Message) -> None:
    assert_type(message.body, bytes)
    assert_type(send(db, "receipts", message.json(), partition_key=message.partition_key), str)


async def messages(db: AsyncSession) -> None:
    Consumer(STORE, "paid", on_paid, group="billing", attempts=3, lease=timedelta(minutes=1)).run()
    await aio.Consumer(STORE, "paid", on_paid, group="billing").drain()
    Relay(STORE, "redis://", topics=["paid"]).drain()
    assert_type(await aio.send(db, "paid", {"order": "O-1"}), str)
    with Producer(STORE, attempts=3) as producer:
        assert_type(producer.send("paid", b""), str)

    Consumer(STORE, "paid", on_paid)  # type: ignore[call-arg]
    Consumer(STORE, "paid", on_paid, group="g", delivery="once")  # type: ignore[arg-type]
    Consumer(STORE, "paid", on_paid, group="g", retries=3)  # type: ignore[call-arg]


async def config() -> None:
    with Agent("gateway", node="edge-1", check=lambda config: "a" in config.files) as agent:
        assert_type(agent.files, Mapping[str, bytes])
    async with aio.Agent("gateway", node="edge-1", mode="pull") as awaited:
        assert_type(await awaited.wait(5), Config)

    Agent("gateway")  # type: ignore[call-arg]
    Agent("gateway", node="edge-1", mode="poll")  # type: ignore[arg-type]


async def a_db_has_a_type(
    session: AsyncSession, plain: psycopg.Connection, awaited: psycopg.AsyncConnection
) -> None:
    db: onceward.Db = plain
    assert_type(send(db, "paid", {}), str)
    assert_type(send(django.db.connection, "paid", {}), str)
    assert_type(await aio.send(awaited, "paid", {}), str)

    send(session, "paid", {})  # type: ignore[arg-type]
    send(awaited, "paid", {})  # type: ignore[arg-type]
    send(sa.create_engine(STORE), "paid", {})  # type: ignore[arg-type]
