"""New projects that follow only the docs take an order, a task and a webhook through kill -9.

Each process is killed once before its commit, and once after it but before it has the reply.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import celery
import httpx
import pytest
import sqlalchemy as sa

from tests.shops.djangoshop import project
from tests.shops.servers import running
from tests.support.stores import with_driver
from tests.support.waiting import until
from tests.test_docs import ROOT, blocks, save
from tests.test_webhooks import PAID, SECRET, deliver, source_of

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(300)]

CELERY, FORMS, WEBHOOKS = (
    ROOT / f"docs/how-to/{name}.md" for name in ("celery", "django-forms", "webhooks")
)


class FastApi:
    server, worker = "web:api", "tasks"
    orders, invoices, history = "orders", "invoices", "history"

    def __init__(self, folder, python, url):
        save(CELERY, folder)
        hooks = source_of("main.py").replace('"sqlite:///shop.db"', 'os.environ["DATABASE_URL"]')
        (folder / "main.py").write_text(hooks)
        with open(folder / "web.py", "a") as file:
            file.write("import main\napi.include_router(main.app.router)\n")
        python("-c", "import web")

    def prepare_order(self, client):
        key = {"Idempotency-Key": str(uuid.uuid4())}
        return lambda: client.post("/orders", headers=key).json()["id"]

    def expect_payment(self, db, order):
        """Both pages have the same table of orders."""


class Django:
    server, worker = "shop.asgi:application", "shop"
    orders, invoices, history = "shop_order", "shop_invoice", "orders_history"

    def __init__(self, folder, python, url):
        python("-m", "django", "startproject", "shop", ".")
        python("manage.py", "startapp", "orders")
        save(FORMS, folder)
        (folder / "shop/templates").mkdir()
        (folder / "shop/templates/order.html").write_text(blocks(FORMS, "html")[0])
        urls = (path := folder / "shop/urls.py").read_text()
        save(CELERY, folder)
        view = path.read_text().removeprefix(urls)
        path.write_text(urls.replace("def thanks(", f"{view}\n\ndef thanks("))
        save(WEBHOOKS, folder)
        with open(folder / "shop/settings.py", "a") as file:
            file.write(f'DATABASES["default"] = {project.database(url)}\n')
            file.write('DATABASES["default"]["PORT"] = os.environ["DATABASE_PORT"]\n')
        python("manage.py", "makemigrations", "shop", "orders")
        python("manage.py", "migrate")

    def prepare_order(self, client):
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]+)"', client.get("/").text)
        fields = {"item": "tea", "quantity": 2, **dict(hidden)}
        return lambda: client.post("/", data=fields).headers["Location"].rpartition("/")[2]

    def expect_payment(self, db, order):
        db.execute(sa.text("INSERT INTO orders_order VALUES (:id, 'NEW')"), {"id": order})


class Process:
    """A server or a worker, which reaches the database through a relay that can stall it."""

    def __init__(self, stack, relay, words, **options):
        self._stack, self._relay, self._words, self._options = stack, relay, words, options
        self._start()

    def _start(self):
        self._process = self._stack.enter_context(running(*self._words, **self._options))

    @contextlib.contextmanager
    def killed_after(self, insert, *, has_committed):
        """Kill and restart it once the database has made this insert, or its commit too."""
        marker = b"COMMIT" if has_committed else insert
        self._relay.lose_reply_to(marker, after=insert, then="hung")
        yield
        assert self._relay.sprung.wait(60)
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._relay.cut()
        self._relay.come_up()
        self._start()


@pytest.mark.parametrize("framework", [FastApi, Django])
def test_each_step_has_one_effect(framework, tmp_path, stack, new_store, server, relayed):
    url, broker = new_store("postgresql"), server("rabbitmq").url
    engine = sa.create_engine(with_driver(url), poolclass=sa.NullPool)

    def options(url):
        secrets = dict.fromkeys(("CARRIER_WEBHOOK_SECRET", "STRIPE_WEBHOOK_SECRET"), SECRET)
        database = {"DATABASE_URL": with_driver(url), "DATABASE_PORT": str(sa.make_url(url).port)}
        return {"cwd": tmp_path, "env": os.environ | secrets | database | {"BROKER_URL": broker}}

    def python(*words):
        subprocess.run([sys.executable, *words], check=True, **options(url))

    def start(*words, **more):
        relay, through = relayed(url)
        return Process(stack, relay, words, **options(through), **more)

    def count(table):
        with engine.connect() as db:
            return db.scalar(sa.text(f"SELECT count(*) FROM {table}"))

    shop, pool = framework(tmp_path, python, url), stack.enter_context(ThreadPoolExecutor())
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    web = start("uvicorn", shop.server, f"--fd={listener.fileno()}", pass_fds=[listener.fileno()])
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    fresh = httpx.Limits(max_keepalive_connections=0)
    client = httpx.Client(base_url=address, timeout=60, trust_env=False, limits=fresh)
    stack.enter_context(client)

    def insert_into(table):
        return (
            f'INSERT INTO "{table}"' if framework is Django else f"INSERT INTO {table}"
        ).encode()

    def through_kills(request, table):
        for rows in (0, 1):
            with web.killed_after(insert_into(table), has_committed=rows):
                answer = pool.submit(request)
            assert isinstance(answer.exception(), httpx.TransportError)
            assert count(table) == rows
        result = request()
        assert (request(), count(table)) == (result, 1)
        return result

    order = through_kills(shop.prepare_order(client), shop.orders)

    with open(log := tmp_path / "worker.log", "a") as file:
        words = "celery", "-A", shop.worker, "worker", "-c", "2", "-l", "INFO", "--without-mingle"
        worker = start(*words, stdout=file, stderr=file)
        for rows in (0, 1):
            with worker.killed_after(insert_into(shop.invoices), has_committed=rows):
                pass
            assert count(shop.invoices) == rows
    until(lambda: "succeeded" in log.read_text())
    with celery.Celery(broker=broker, set_as_current=False).connection() as connection:
        assert connection.default_channel.queue_declare("celery", passive=True).message_count == 0

    with engine.begin() as db:
        shop.expect_payment(db, order)
    assert through_kills(lambda: deliver(client, PAID, order), shop.history) == 204
    assert [count(each) for each in (shop.orders, shop.invoices, shop.history)] == [1, 1, 1]
