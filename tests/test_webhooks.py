"""The programs of docs/how-to/webhooks.md, each in a new project on a real server."""

import base64
import contextlib
import functools
import hmac
import itertools
import json
import os
import socket
import sqlite3
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import sqlalchemy as sa
import stripe
from standardwebhooks import Webhook

from tests.shops.djangoshop import project
from tests.support.stores import days_kept, with_driver
from tests.test_docs import ROOT, blocks, save

PAGE = ROOT / "docs/how-to/webhooks.md"
SECRET, WRONG = (f"whsec_{base64.b64encode(each * 24).decode()}" for each in (b"s", b"w"))
PAID, CANCELLED, SHIPPED = "payment_intent.succeeded", "payment_intent.canceled", "parcel.shipped"
EITHER_SENDER = pytest.mark.parametrize("kind", [PAID, SHIPPED])
pytestmark = pytest.mark.thorough("django")
_pending = itertools.count()


def source_of(name):
    return next(block for block in blocks(PAGE, "python") if block.startswith(f"# {name}\n"))


def deliver(client, kind, order, secret=SECRET, *, age=0, headers=()):
    """Send the event as its sender does: with one id, and a new signature each time."""
    id_, at = f"evt_{order}_{kind[-8:].strip('.')}", datetime.now(UTC) - timedelta(seconds=age)
    if kind.startswith("parcel"):
        sender, body = "carrier", json.dumps({"type": kind, "data": {"order": order}})
        signed = {
            "webhook-id": id_,
            "webhook-timestamp": str(int(at.timestamp())),
            "webhook-signature": Webhook(secret).sign(id_, at, body),
        }
    else:
        intent = {"object": "payment_intent", "metadata": {"order": order} if order else {}}
        event = {"id": id_, "object": "event", "type": kind, "data": {"object": intent}}
        sender, body = "stripe", json.dumps(event | {"pending_webhooks": next(_pending)})
        sign = stripe.WebhookSignature.generate_signature_header
        signed = {"Stripe-Signature": sign(body, secret, int(at.timestamp()))}
    headers = signed | dict(headers)
    return client.post(f"/webhooks/{sender}", content=body, headers=headers).status_code


class Project:
    """The page's project, with the middleware at its strictest."""

    def __init__(self, framework, folder, url=None):
        self.folder, self.is_django = folder, framework == "django"
        self.file = folder / ("db.sqlite3" if self.is_django else "shop.db")
        self.engine = sa.create_engine(url or f"sqlite:///{self.file}", poolclass=sa.NullPool)
        self._tables = (
            ("orders_order", "orders_history") if self.is_django else ("orders", "history")
        )
        if not self.is_django:
            strict = source_of("main.py").replace("atomic=True", "atomic=True, required=True")
            (folder / "main.py").write_text(
                strict.replace("sqlite:///shop.db", str(self.engine.url))
            )
            return
        self._python("-m", "django", "startproject", "shop", ".")
        self._python("manage.py", "startapp", "orders")
        save(PAGE, folder)
        with open(folder / "shop/settings.py", "a") as file:
            file.write('MIDDLEWARE += ["onceward.http.django.IdempotencyMiddleware"]\n')
            file.write('ONCEWARD = {"ATOMIC": True, "REQUIRED": True}\n')
            if url:
                given = project.database(url, ENGINE="django.db.backends.postgresql")
                file.write(f'DATABASES["default"] = {given}\n')
        self._python("manage.py", "makemigrations")
        self._python("manage.py", "migrate")

    def _environment(self, secret=SECRET):
        return os.environ | {"CARRIER_WEBHOOK_SECRET": secret, "STRIPE_WEBHOOK_SECRET": secret}

    def _python(self, *words):
        subprocess.run(
            [sys.executable, *words], cwd=self.folder, env=self._environment(), check=True
        )

    @contextlib.contextmanager
    def served(self, secret):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            app, fd = "shop.asgi:application" if self.is_django else "main:app", listener.fileno()
            command = [sys.executable, "-m", "uvicorn", app, f"--fd={fd}"]
            options = {"cwd": self.folder, "env": self._environment(secret), "pass_fds": [fd]}
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with (
                subprocess.Popen(command, **options) as server,
                httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
            ):
                try:
                    client.get("/")
                    yield client
                finally:
                    server.kill()

    def deliver(self, *event, to=None, **options):
        return deliver(to or self.client, *event, **options)

    def sql(self, text, **values):
        with self.engine.begin() as db:
            result = db.execute(sa.text(text.format(*self._tables)), values)
            return result.returns_rows and result.scalars().all()

    def order(self, ready_for=PAID, id_=None):
        id_, status = id_ or uuid.uuid4().hex, "PAID" if ready_for == SHIPPED else "NEW"
        self.sql("INSERT INTO {0} (id, status) VALUES (:id, :status)", id=id_, status=status)
        return id_

    def status(self, order):
        return self.sql("SELECT status FROM {0} WHERE id = :id", id=order)[0]

    def history(self, order):
        return sorted(self.sql("SELECT event FROM {1} WHERE order_id = :id", id=order))


@pytest.fixture(scope="module", params=["fastapi", "django"])
def shop(request, tmp_path_factory):
    shop = Project(request.param, tmp_path_factory.mktemp(request.param))
    with shop.served(SECRET) as shop.client:
        yield shop


@EITHER_SENDER
def test_a_forgery_does_not_block_the_true_delivery(shop, kind):
    order, key = shop.order(kind), {"Idempotency-Key": uuid.uuid4().hex}
    assert shop.deliver(kind, order, WRONG) == shop.deliver(kind, order, WRONG, headers=key) == 400
    assert (shop.deliver(kind, order, age=600), shop.history(order)) == (400, [])
    assert shop.deliver(kind, order, headers=key) == shop.deliver(kind, order) == 204
    assert shop.history(order) == [kind]


@pytest.mark.parametrize("sender", ["carrier", "stripe"])
def test_a_request_without_a_signature_is_refused(shop, sender):
    for body in (b"", b"{}", b"\xff"):
        assert shop.client.post(f"/webhooks/{sender}", content=body).status_code == 400


@pytest.mark.thorough
def test_what_a_wrong_secret_has_rejected_is_taken_later(shop):
    orders = {kind: shop.order(kind) for kind in (PAID, SHIPPED)}
    with shop.served(WRONG) as mistaken:
        assert {shop.deliver(kind, order, to=mistaken) for kind, order in orders.items()} == {400}
    for kind, order in orders.items():
        assert (shop.deliver(kind, order), shop.history(order)) == (204, [kind])


@EITHER_SENDER
def test_concurrent_duplicates_have_one_effect_and_a_key_that_stays(shop, kind):
    order = shop.order(kind)
    with ThreadPoolExecutor(6) as threads:
        answers = {*threads.map(lambda _: shop.deliver(kind, order), range(6))}
    assert 204 in answers <= {204, 503}
    assert (shop.deliver(kind, order), shop.history(order)) == (204, [kind])
    assert set(days_kept(f"sqlite:///{shop.file}").values()) == {None}


def test_an_early_event_is_asked_for_again_and_a_stale_one_is_not(shop):
    order = uuid.uuid4().hex
    assert shop.deliver(PAID, order) == 503
    shop.order(id_=order)
    answers = [shop.deliver(kind, order) for kind in (SHIPPED, PAID, SHIPPED, CANCELLED, PAID)]
    assert answers == [503, 204, 204, 204, 204]
    assert (shop.status(order), shop.history(order)) == ("SHIPPED", [SHIPPED, CANCELLED, PAID])


def test_an_event_that_is_not_ours_is_acknowledged(shop):
    order = shop.order()
    answers = [shop.deliver(*each) for each in ((PAID, ""), ("payment_intent.created", order))]
    assert (answers, shop.history(order)) == ([204, 204], [])


@pytest.mark.thorough
def test_a_database_that_is_held_up_makes_the_sender_retry(shop):
    order = shop.order()
    with contextlib.closing(sqlite3.connect(shop.file)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert shop.deliver(PAID, order) == 503
    assert (shop.deliver(PAID, order), shop.history(order)) == (204, [PAID])


@pytest.mark.thorough
@pytest.mark.parametrize("framework", ["fastapi", "django"])
def test_on_postgresql_an_outage_makes_the_sender_retry(framework, tmp_path, new_store, relayed):
    relay, url = relayed(with_driver(new_store("postgresql")))
    shop = Project(framework, tmp_path, url)
    with shop.served(SECRET) as shop.client:
        order = shop.order()
        assert shop.deliver(SHIPPED, order) == 503
        relay.go_down()
        assert [shop.deliver(PAID, order) for _ in range(2)] == [503, 503]
        relay.come_up()
        with ThreadPoolExecutor(6) as threads:
            assert (
                204 in {*threads.map(lambda _: shop.deliver(PAID, order), range(6))} <= {204, 503}
            )
        assert (shop.deliver(SHIPPED, order), shop.history(order)) == (204, [SHIPPED, PAID])


def test_an_unsigned_id_is_replaced_by_the_bodys_digest():
    exec(source_of("github_events.py"), names := {})
    verified_id = functools.partial(names["verified_id"], secret="secret")
    first, second = (f"sha256={hmac.new(b'secret', b, 'sha256').hexdigest()}" for b in (b"1", b"2"))
    assert None is not verified_id(b"1", first) != verified_id(b"2", second) is not None
    assert [verified_id(b"2", each) for each in (first, "", "é")] == [None] * 3
