"""One small program for each kind of guard. Each is a context that gives a function of a key.

An effect in the database is a row of the ledger, and one outside is a line in a file.
"""

import asyncio
import contextlib
from pathlib import Path

import celery
import flask
import sqlalchemy as sa
from django import db as django_db
from django.http import HttpResponse
from django.test import Client
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import onceward
import onceward.django
from onceward import aio, current, current_session, on_commit
from onceward.celery import AtomicTask, IdempotentTask
from onceward.http import asgi, wsgi
from onceward.messaging import Consumer
from onceward.storage.sql.engines import with_usual_driver
from onceward.testing import deliver
from onceward.workflows import Abort, workflow
from tests.shops.djangoshop import harness
from tests.support.stores import with_driver, write
from tests.support.web import client_of, keyed

NO_BROKER = "memory://"
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = contextlib.contextmanager(function)
    return PROGRAMS[function.__name__]


class Shop:
    def __init__(self, url, folder, lease=30):
        self.url, self.file, self.lease = url, Path(folder, "effects"), lease
        self.around_effect = lambda: None

    def effect(self, line):
        self.around_effect()
        with open(self.file, "a") as file:
            print(line, file=file)
        self.around_effect()

    def effects(self):
        return self.file.read_text().splitlines() if self.file.exists() else []

    @contextlib.contextmanager
    def engine(self):
        yield (engine := sa.create_engine(with_driver(self.url)))
        engine.dispose()

    @contextlib.contextmanager
    def async_engine(self):
        url = with_usual_driver(sa.make_url(self.url), is_async=True)
        with asyncio.Runner() as runner:
            yield (engine := create_async_engine(url)), runner.run
            runner.run(engine.dispose())


@program
def leased(shop):
    @onceward.idempotent(shop.url, key="key", name="charge", lease=shop.lease, wait=0)
    def charge(key):
        current().note(order="O-1")
        shop.effect(key)

    yield charge


@program
def leased_async(shop):
    @onceward.idempotent(shop.url, key="key", name="charge", lease=shop.lease, wait=0)
    async def charge(key):
        shop.effect(key)

    yield lambda key: asyncio.run(charge(key))


@program
def leased_request(shop):
    app = FastAPI()
    app.add_middleware(asgi.IdempotencyMiddleware, store=shop.url, lease=shop.lease, wait=0)
    app.post("/{key}")(lambda key: shop.effect(key))
    with TestClient(app) as client:
        yield lambda key: client.post(f"/{key}", headers=keyed(key))


@program
def leased_task(shop):
    @celery.Celery(broker=NO_BROKER, set_as_current=False).task(
        base=IdempotentTask, store=shop.url, name="mail", lease=shop.lease, wait=0, shared=False
    )
    def mail(key):
        shop.effect(key)

    yield lambda key: mail.apply([key], task_id=key, throw=True)


@program
def leased_in_transaction(shop):
    """Its key is done only when its caller commits."""

    @onceward.idempotent(shop.url, key="key", ignore="db", name="pay", lease=shop.lease, wait=0)
    def pay(db, key):
        write(db, key)

    def call(key):
        with Session(engine) as db:
            pay(db, key)
            db.commit()

    with shop.engine() as engine:
        yield call


@program
def atomic(shop):
    @onceward.atomic(key="key", name="debit", wait=0)
    def debit(db, key):
        write(db, key)
        on_commit(lambda: shop.effect(key))

    def call(key):  # with one session for all calls, which no block rolls back
        debit(db, key)
        db.commit()

    with shop.engine() as engine, Session(engine) as db:
        yield call


@program
def atomic_async(shop):
    @onceward.atomic(key="key", name="debit", wait=0)
    async def debit(db, key):
        await write(db, key)

    async def call(key):
        await debit(db, key)
        await db.commit()

    with shop.async_engine() as (engine, run):
        db = AsyncSession(engine)
        yield lambda key: run(call(key))
        run(db.close())


@program
def fastapi_request(shop):
    app = FastAPI()

    @app.middleware("http")
    async def inner(request, call_next):
        return await call_next(request)

    @app.post("/{key}")
    def pay(key: str):
        write(current_session(), key)
        current_session().commit()
        on_commit(lambda: shop.effect(key))

    with shop.engine() as engine:
        app.add_middleware(asgi.IdempotencyMiddleware, store=engine, atomic=True, wait=0)
        app.middleware("http")(inner)
        with TestClient(app) as client:
            yield lambda key: client.post(f"/{key}", headers=keyed(key)).raise_for_status()


@program
def async_request(shop):
    app = FastAPI()

    @app.post("/{key}")
    async def pay(key: str):
        await write(current_session(), key)

    async def call(key):
        async with client_of(app) as client:
            (await client.post(f"/{key}", headers=keyed(key))).raise_for_status()

    with shop.async_engine() as (engine, run):
        app.add_middleware(asgi.IdempotencyMiddleware, store=engine, atomic=True, wait=0)
        yield lambda key: run(call(key))


@program
def flask_request(shop):
    app = flask.Flask(__name__)

    @app.post("/<key>")
    def pay(key):
        write(current_session(), key)
        return "paid"

    def call(key):
        assert app.test_client().post(f"/{key}", headers=keyed(key)).text == "paid"

    with shop.engine() as engine:
        app.wsgi_app = wsgi.IdempotencyMiddleware(app.wsgi_app, engine, atomic=True, wait=0)
        yield call


@program
def django_request(shop):
    def pay(request):
        harness.Entry.objects.create(entry=request.path[1:])
        django_db.transaction.on_commit(lambda: shop.effect(request.path[1:]))
        return HttpResponse("paid")

    def call(key):
        assert Client().post(f"/{key}", headers=keyed(key)).content == b"paid"

    with harness.database(shop.url), harness.site(pay, ATOMIC=True, WAIT=0):
        yield call


@program
def django_function(shop):
    @onceward.django.atomic(key="key", name="debit", wait=0)
    def debit(key):
        harness.Entry.objects.create(entry=key)

    with harness.database(shop.url):
        yield django_db.transaction.atomic(debit)


@program
def atomic_task(shop):
    with shop.engine() as engine:

        @celery.Celery(broker=NO_BROKER, set_as_current=False).task(
            base=AtomicTask, store=engine, name="settle", wait=0, shared=False
        )
        def settle(key):
            write(current_session(), key)

        yield lambda key: settle.apply([key], task_id=key, throw=True)


@program
def handler(shop):
    def on_paid(db, message):
        write(db, message.value)
        on_commit(lambda: shop.effect(message.value))

    consumer = Consumer(shop.url, "paid", on_paid, group="billing")
    yield lambda key: deliver(consumer, key, id=key)


@program
def async_handler(shop):
    async def on_paid(db, message):
        await write(db, message.value)

    with shop.async_engine() as (engine, run):
        consumer = aio.Consumer(engine, "paid", on_paid, group="billing")
        yield lambda key: run(deliver(consumer, key, id=key))


@program
def django_handler(shop):
    with harness.database(shop.url):
        consumer = onceward.django.Consumer(
            "paid", lambda message: harness.Entry.objects.create(entry=message.value), group="g"
        )
        yield lambda key: deliver(consumer, key, id=key)


def _reserve(db, key):
    write(db, key)


@program
def checkout(shop):
    with shop.engine() as engine:

        @workflow(engine, key="key", name="checkout", lease=shop.lease, wait=0)
        def checkout(run, key):
            run.write("reserve", _reserve, key)
            run.call("charge", shop.effect, key)
            run.write("confirm", _reserve, f"{key} confirmed")

        yield checkout


@program
def aborted_async_checkout(shop):
    async def reserve(db, key):
        await write(db, key)
        return key

    async def release(db, key):
        await write(db, f"{key} released")

    async def charge(key):
        shop.effect(key)

    def call(key):
        with contextlib.suppress(Abort):
            run(checkout(key))

    with shop.async_engine() as (engine, run):

        @workflow(engine, key="key", name="checkout", lease=shop.lease, wait=0)
        async def checkout(run, key):
            await run.write("reserve", reserve, key, undo=release)
            await run.call("charge", charge, key, on_unknown="retry")
            raise Abort("sold out")

        yield call


@program
def django_checkout(shop):
    def reserve(key):
        harness.Entry.objects.create(entry=key)

    @onceward.django.workflow(key="key", name="checkout", lease=shop.lease, wait=0)
    def checkout(run, key):
        run.write("reserve", reserve, key)
        run.call("charge", shop.effect, key)

    with harness.database(shop.url):
        yield checkout
