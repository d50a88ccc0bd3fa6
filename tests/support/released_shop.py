"""A program that uses only what 0.5.0 documented, so that every version can run it."""

import asyncio
import contextlib
import logging
import os
import uuid
from dataclasses import dataclass
from decimal import Decimal

import httpx
import sqlalchemy as sa

import onceward
from onceward.coordination import Lock, Sequence, Stock
from onceward.http.asgi import IdempotencyMiddleware
from onceward.messaging import Consumer, Relay, send

RANDOM_KEY = "0b9f6e0c-6a53-4f0e-9d3b-5f1c2a7e8d41"
_BROWSER = {"Authorization": "Bearer a", "Cookie": "sid=1; _ga=2", "X-Site": "north"}
REQUESTS = {
    "anonymous": {"json": {"b": 1.5, "a": [1, {"c": None}]}},
    RANDOM_KEY: {"json": {"sku": "A"}},
    "credentials": {"data": {"a": "1 2", "b": "é"}, "headers": _BROWSER},
    "caller": {"files": {"f": ("a.csv", b"1,2")}, "headers": {"X-Verified": "7", **_BROWSER}},
    "bytes": {"content": b"\xff", "params": {"a": "1"}},
}


@dataclass
class Receipt:
    by: str
    id: uuid.UUID
    amount: Decimal


def _engine(url):
    for family, driver in (("postgresql", "psycopg"), ("mysql", "pymysql")):
        url = url.replace(f"{family}://", f"{family}+{driver}://")
    return sa.create_engine(url, poolclass=sa.NullPool)


def _outcome(function, *args):
    try:
        return repr(function(*args))
    except Exception as error:
        return type(error).__name__


def call_functions(store, version, amount="9.90"):
    """Each call's outcome. A result names the version that ran the function."""

    def receipt():
        return Receipt(version, uuid.UUID(onceward.current().derive("charge")), Decimal(amount))

    @onceward.idempotent(store, key="order", name="pay")
    def pay(order, amount, tags) -> Receipt:
        if order == "cut short" and version == "0.5.0":
            raise TimeoutError
        return receipt()

    @onceward.atomic(key="order", name="debit")
    def debit(db, order, amount) -> Receipt:
        return receipt()

    orders = ["O-1", 2, "cut short"]
    outcomes = {str(order): _outcome(pay, order, Decimal(amount), {"a": [1.5]}) for order in orders}
    if not store.startswith("redis"):
        with _engine(store).begin() as db:
            outcomes["atomic"] = _outcome(debit, db, "O-1", amount)
    return outcomes


def post(store, version, requests=REQUESTS, options=None):
    """Each answer's status and body. A body names the version that ran the handler."""

    async def app(scope, receive, send):
        status = 502 if scope["query_string"] == b"fail=" + version.encode() else 201
        await send({"type": "http.response.start", "status": status, "headers": []})
        body = f"{version} {onceward.current().derive('charge')}"
        await send({"type": "http.response.body", "body": body.encode()})

    def caller(scope):
        return dict(scope["headers"]).get(b"x-verified")

    async def post_all():
        guarded = IdempotencyMiddleware(app, store, caller=caller, **(options or {}))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(guarded)) as client:
            answers = {}
            for key, request in requests.items():
                headers = {"Idempotency-Key": key, **request.get("headers", {})}
                url = "http://shop.test/orders"
                response = await client.post(url, **(request | {"headers": headers}))
                answers[key] = [response.status_code, response.text]
            return answers

    return asyncio.run(post_all())


def post_to_django(folder, version):
    """The body for a signed-in user, then the statuses of two repeats. Run it in a new process."""
    import django
    from django.conf import settings
    from django.core.management import call_command
    from django.http import HttpResponse
    from django.test import Client
    from django.urls import path

    settings.configure(
        SECRET_KEY="only for tests",
        ALLOWED_HOSTS=["*"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/d.db"}},
        INSTALLED_APPS=[f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions")],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "onceward.http.django.IdempotencyMiddleware",
        ],
        ONCEWARD={"ATOMIC": True, "CREDENTIALS": ["X-Site"]},
        ROOT_URLCONF=(path("", lambda _: HttpResponse(version)),),
    )
    django.setup()
    call_command("migrate", verbosity=0)
    client = Client(headers={"Idempotency-Key": "k", "Authorization": "a", "X-Site": "north"})
    client.force_login(django.contrib.auth.get_user_model().objects.get_or_create(username="a")[0])
    body = client.post("/", {"sku": "A"}).content.decode()
    others = [{"Authorization": "b"}, {"X-Site": "south"}]
    return [body, *(client.post("/", {"sku": "A"}, headers=other).status_code for other in others)]


def coordinate(store):
    (stock := Stock(store, "sku")).add(10, key="delivery")
    stock.reserve(3, key="basket")
    with Lock(store, "report") as held:
        return [stock.available(), held.token, Sequence(store, "prices").next()]


def consume(store, broker, refused=None, topic="paid"):
    """The messages that had their effect. The one with the id `refused` becomes a dead letter."""
    handled = []

    def handle(db, message):
        if message.id == refused:
            raise onceward.UnreadableMessage("refused")
        handled.append([message.id, message.partition_key, message.json(), message.headers["h"]])

    Consumer(broker, topic, handle, group="billing", store=store, lease=6).drain()
    return handled


def consume_until_a_warning(store, broker, topic):
    """The ids that were handled before the first warning, and its text."""
    handled, warnings = [], []

    def handle(db, message):
        handled.append(message.id)
        consumer.stop()

    def note(record):
        warnings.append(record.getMessage())
        consumer.stop()

    logging.getLogger("onceward").addFilter(note)
    (consumer := Consumer(broker, topic, handle, group="billing", store=store, lease=6)).run()
    return handled, "".join(warnings)


def send_messages(store, broker, ids, publish=True, topic="paid", key=None):
    with _engine(store).begin() as db:
        for id_ in ids:
            send(db, topic, {"n": id_}, id=id_, partition_key=key or f"k-{id_}", headers={"h": "é"})
    if publish and broker != store:
        Relay(store, broker, name="main").drain()


def leave_messages_in_flight(store, broker):
    onceward.migrate(store)
    if broker.startswith("amqp"):
        consume(store, broker)  # which makes the group's queue
    send_messages(store, broker, ["handled", "dead"])
    handled = consume(store, broker, refused="dead")
    send_messages(store, broker, ["published", "handled"])
    send_messages(store, broker, ["in the outbox"], publish=False)
    return handled


def race_for_keys(store, version, count):
    """Debit each order in turn, in step with a worker of the other version."""
    engine, results = _engine(store), []

    @onceward.atomic(key="order", name="debit", wait=30)
    def debit(db, order):
        db.execute(sa.text("INSERT INTO ledger (entry) VALUES (:order)"), {"order": order})
        return version

    def run(sql):
        with engine.begin() as db:
            result = db.execute(sa.text(sql))
            return result.returns_rows and result.scalar()

    for order in range(count):
        run(f"INSERT INTO arrivals VALUES ({order})")
        while run(f"SELECT count(*) FROM arrivals WHERE number = {order}") < 2:
            pass
        with engine.begin() as db:
            results.append(debit(db, str(order)))
    return results


def charging(store, runs=None, **options):
    @onceward.idempotent(store, key="order", name="n", **options)
    def charge(order):
        if runs is not None:
            runs.append(order)
        elif order == "died":
            os._exit(0)
        elif order == "failed":
            raise TimeoutError

    return charge


def leave_unsettled(store):
    charge = charging(store, lease=0.2)
    charge("done")
    with contextlib.suppress(TimeoutError):
        charge("failed")
    print("null", flush=True)  # the result, for `released`
    charge("died")
