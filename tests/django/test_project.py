"""A new project with the app installed, through its own `manage.py` and test runner."""

import os
import re
import signal
import subprocess
import sys

import httpx
import pytest
import sqlalchemy as sa

from tests.shops.djangoshop import project
from tests.support.scripted import Scripted
from tests.support.stores import states, with_driver
from tests.test_docs import ROOT, save

APP = ROOT / "docs/reference/django-app.md"
TESTS = """
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import connection
from django.test import TestCase, TransactionTestCase
from onceward.django import Consumer, atomic, send

billing = Consumer("made", lambda m: Group.objects.create(name=m.json()), group="billing")


def make(using):
    @atomic(key="name", name="make", using=using)
    def make(name):
        send("made", "billed", id="m-1", using=using)
        Group.objects.using(using).create(name=name)

    make("A"), make("A")
    return Group.objects.using(using).filter(name="A").count()


class Plain(TransactionTestCase):
    def test_1(self):
        self.assertEqual(make("default"), 1)
        if connection.vendor != "sqlite" or not connection.is_in_memory_db():
            billing.drain()
            self.assertEqual(Group.objects.filter(name="billed").count(), 1)

    test_2 = test_1


class FewApps(Plain):
    available_apps = ["django.contrib.auth", "django.contrib.contenttypes"]


class Serialized(Plain):
    serialized_rollback = True


class Other(TransactionTestCase):
    databases = {"default", "other"}

    def test_1(self):
        self.assertEqual(make("other"), 1)
        call_command("migrate", database="other", verbosity=0)
        Group.objects.using("other").all().delete()
        self.assertEqual(make("other"), 0)

    test_2 = test_1


class RolledBack(TestCase):
    def test_1(self):
        self.assertEqual(make("default"), 1)

    test_2 = test_1
"""


@pytest.fixture
def shop(tmp_path):
    """Gives a function that adds to a file of a new project, which has the docs' settings."""
    subprocess.run([sys.executable, "-m", "django", "startproject", "shop", tmp_path], check=True)
    save(APP, tmp_path)

    def add(name, text):
        with open(tmp_path / "shop" / name, "a") as file:
            file.write(f"\n{text}\n")

    return add


@pytest.fixture
def manage(tmp_path):
    def run(*words, code=0, flags=(), input=None):
        command = [sys.executable, *flags, "manage.py", *words]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, input=input)
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran.stdout + ran.stderr

    return run


def point_at(shop, kind, new_store):
    family = kind.partition("-")[0]
    if kind != "memory":
        given = project.database(url := new_store(family))
        shop("settings.py", f"DATABASES['default'] = {given}")
    shop("settings.py", "DATABASES['other'] = {'ENGINE': 'django.db.backends.sqlite3'}")
    if family == "sqlite":
        shop("settings.py", "DATABASES['default']['TEST'] = {'NAME': BASE_DIR / 'test.db'}")
    if family == "mysql":
        shop("settings.py", "import pymysql; pymysql.install_as_MySQLdb()")
    if kind.endswith("psycopg2"):
        shop("settings.py", "import sys; sys.modules['psycopg'] = None")
    return kind != "memory" and url


@pytest.mark.thorough("sqlite", "postgresql", "mysql")
@pytest.mark.parametrize(
    "how",
    [
        "memory",
        "sqlite --keepdb",
        "sqlite --parallel=2",
        "postgresql",
        "postgresql --parallel=2",
        "postgresql-psycopg2",
        "mysql",
    ],
)
def test_each_test_starts_with_empty_tables_and_the_database_is_dropped(
    how, shop, manage, new_store
):
    kind, *words = how.split()
    point_at(shop, kind, new_store)
    shop("test_more.py", TESTS)
    shop("settings.py", "TEST_NON_SERIALIZED_APPS = INSTALLED_APPS")
    for _ in range(2 if "--keepdb" in words else 1):
        assert "Ran 12 tests" in manage("test", "--noinput", *words)


@pytest.mark.thorough
def test_without_the_app_too_a_consumer_lets_the_database_be_dropped(shop, manage, new_store):
    point_at(shop, "postgresql", new_store)
    shop("settings.py", "INSTALLED_APPS.remove('onceward.django')")
    shop("test_more.py", TESTS)
    assert "Destroying test database" in manage("test", "shop.test_more.Plain.test_1")


def test_the_app_and_its_checks_load_no_sqlalchemy_and_add_no_migration(shop, manage):
    printed = manage("makemigrations", "--check", flags=["-X", "importtime"])
    assert "onceward.http.django.settings" in printed
    assert not re.search("sqlalchemy|typer|System check", printed)


@pytest.mark.thorough
def test_from_a_shell(shop, manage, new_store, tmp_path):
    url = point_at(shop, "postgresql-psycopg2", new_store)
    shop("more.py", TESTS)
    assert "dead-letters" in manage("help", "onceward")
    assert "Usage: manage.py onceward keys" in manage("onceward", "keys", "list", "-x", code=2)
    assert manage("onceward", "keys", "list", code=1).count("Error") == 1
    assert "Traceback" in manage("onceward", "keys", "list", "--traceback", code=1)
    manage("migrate")
    manage("shell", "-c", "from shop.more import *; make('default')")
    manage("onceward", "consume", "shop.more:billing", "--settings=shop.settings", "--drain")
    assert "done" in manage("onceward", "keys", "show", "--no-color", "--", "A")
    with (engine := sa.create_engine(with_driver(url))).connect() as db:
        assert db.scalars(sa.text("SELECT name FROM auth_group ORDER BY id")).all() == [
            "A",
            "billed",
        ]
    engine.dispose()
    manage("flush", "--noinput")
    assert states(url) == {"A": "done"}
    plain = [sys.executable, "-m", "onceward", "consume", "shop.more:billing"]
    ran = subprocess.run(plain, cwd=tmp_path, capture_output=True, text=True)
    assert "run `manage.py onceward consume shop.more:billing`" in ran.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["center", "proxy"])
def test_a_server_keeps_to_the_aliass_schema(name, shop, new_store, tmp_path, stack):
    engine = sa.create_engine(with_driver(point_at(shop, "postgresql", new_store)))
    stack.callback(engine.dispose)
    with engine.begin() as db:
        db.exec_driver_sql("CREATE SCHEMA tenant")
    shop("settings.py", "DATABASES['default']['OPTIONS'] = {'options': '-c search_path=tenant'}")
    service = stack.enter_context(Scripted())
    more = ["--upstream", service.url] * (name == "proxy")
    command = [sys.executable, "manage.py", "onceward", name, "--port=0", *more]
    tokens = {"ONCEWARD_ADMIN_TOKEN": "a" * 32, "ONCEWARD_NODE_TOKEN": "n" * 32}
    running = subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, env=os.environ | tokens
    )
    stack.enter_context(running)
    stack.callback(running.kill)
    address = re.search(r"http://\S+", running.stdout.readline())[0]
    for _ in range(2 * (name == "proxy")):
        httpx.post(address, headers={"Idempotency-Key": "1"}, trust_env=False).raise_for_status()
    running.send_signal(signal.SIGTERM)
    assert (running.wait(), len(service.requests)) == (0, int(name == "proxy"))
    assert "onceward_keys" in sa.inspect(engine).get_table_names("tenant")
    assert sa.inspect(engine).get_table_names() == []
