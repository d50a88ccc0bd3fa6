"""A one-row debit through each interface, with and without its guard."""

import asyncio
import contextlib
import uuid
from typing import Annotated

import asyncpg
import psycopg
import psycopg2
import sqlalchemy as sa
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, transaction
from django.http import JsonResponse
from django.test import RequestFactory
from fastapi import Depends, FastAPI
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import onceward.django
from benchmarks.harness import ORDER, post
from onceward import atomic, current_session
from onceward.http.asgi import IdempotencyMiddleware
from tests.shops.djangoshop import harness
from tests.support.stores import with_driver

ACCOUNTS = sa.Table(
    "accounts",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("balance", sa.BigInteger),
)
DEBIT = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"
guard = atomic(key="order", name="debit")


def prepare(url):
    engine = sa.create_engine(with_driver(url))
    ACCOUNTS.create(engine)
    with engine.begin() as db:
        db.execute(ACCOUNTS.insert().values(id=1, balance=0))
    onceward.migrate(engine)
    return engine


def debit(db, order):
    db.execute(ACCOUNTS.update().where(ACCOUNTS.c.id == 1).values(balance=ACCOUNTS.c.balance - 1))


async def async_debit(db, order):
    await db.run_sync(debit, order)


def cursor_debit(db, order):
    with db.cursor() as cursor:
        cursor.execute(DEBIT)


async def driver_debit(db, order):
    await db.execute(DEBIT)


class Debits:
    """Each method gives two functions, unguarded and guarded, that make a number of debits."""

    def __init__(self, url, stack):
        self.url, self.stack = url, stack
        self.run = stack.enter_context(asyncio.Runner()).run
        self.engine = sa.create_engine(with_driver(url))
        stack.callback(self.engine.dispose)
        stack.enter_context(harness.database(url, CONN_MAX_AGE=None))

    def _blocking(self, one, *works):
        return [lambda n, work=work: [one(work, uuid.uuid4()) for _ in range(n)] for work in works]

    def _awaited(self, one, *works):
        async def many(work, count):
            for _ in range(count):
                await one(work, uuid.uuid4())

        return [lambda count, work=work: self.run(many(work, count)) for work in works]

    def _async_engine(self, driver):
        engine = create_async_engine(self.url.replace(":", f"+{driver}:", 1))
        self.stack.callback(lambda: self.run(engine.dispose()))
        return engine

    def session(self, *, reads_first=False, open_db=Session):
        def one(work, order):
            with open_db(self.engine) as db:
                if reads_first:
                    db.execute(sa.select(ACCOUNTS.c.balance).where(ACCOUNTS.c.id == 1))
                work(db, order)
                db.commit()

        return self._blocking(one, debit, guard(debit))

    def after_a_read(self):
        return self.session(reads_first=True)

    def connection(self):
        return self.session(open_db=sa.Engine.connect)

    def async_session(self, driver="psycopg_async"):
        engine = self._async_engine(driver)

        async def one(work, order):
            async with AsyncSession(engine) as db:
                await work(db, order)
                await db.commit()

        return self._awaited(one, async_debit, guard(async_debit))

    def async_session_on_asyncpg(self):
        return self.async_session("asyncpg")

    def psycopg3(self, library=psycopg):
        db = self.stack.enter_context(contextlib.closing(library.connect(self.url)))
        one = lambda work, order: (work(db, order), db.commit())  # noqa: E731
        return self._blocking(one, cursor_debit, guard(cursor_debit))

    def psycopg2(self):
        return self.psycopg3(psycopg2)

    def async_psycopg(self, connect=psycopg.AsyncConnection.connect):
        db = self.run(connect(self.url))
        self.stack.callback(lambda: self.run(db.close()))

        async def one(work, order):
            async with db.transaction():
                await work(db, order)

        return self._awaited(one, driver_debit, guard(driver_debit))

    def asyncpg(self):
        return self.async_psycopg(asyncpg.connect)

    def django(self):
        def work(order):
            cursor_debit(connection, order)

        guarded = onceward.django.atomic(key="order", name="debit")(work)
        return self._blocking(lambda work, order: work(order), transaction.atomic(work), guarded)

    def fastapi(self):
        def get_db():
            with Session(self.engine) as db:
                yield db

        def make(dependency):
            def order(body: dict, db: Annotated[Session, Depends(dependency)]):
                debit(db, None)
                db.commit()
                return {"paid": True}

            return order

        return self._requests(self.engine, make(get_db), make(current_session))

    def async_fastapi(self):
        engine = self._async_engine("psycopg_async")

        async def get_db():
            async with AsyncSession(engine) as db:
                yield db

        def make(dependency):
            async def order(body: dict, db: Annotated[AsyncSession, Depends(dependency)]):
                await async_debit(db, None)
                await db.commit()
                return {"paid": True}

            return order

        return self._requests(engine, make(get_db), make(current_session))

    def _requests(self, engine, *handlers):
        apps = FastAPI(), FastAPI()
        for app, handler in zip(apps, handlers, strict=True):
            app.post("/orders", status_code=201)(handler)
        apps[1].add_middleware(IdempotencyMiddleware, store=engine, atomic=True)
        return self._awaited(lambda app, key: post(app, str(key).encode(), 201), *apps)

    def django_request(self):
        @transaction.atomic
        def view(request):
            cursor_debit(connection, None)
            return JsonResponse({"paid": True}, status=201)

        with harness.site(view, middleware=()):
            unguarded = WSGIHandler()
        self.stack.enter_context(harness.site(view, ATOMIC=True))

        def one(handler, key):
            headers = {"Idempotency-Key": str(key)}
            request = RequestFactory().post("/", ORDER, "application/json", headers=headers)
            response = handler(request.environ, lambda *_: None)
            assert response.status_code == 201, response.content
            response.close()

        return self._blocking(one, unguarded, WSGIHandler())
