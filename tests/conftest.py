import ast
import asyncio
import contextlib
import functools
import gc
import inspect
import logging
import os
import ssl
from pathlib import Path

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, settings
from sqlalchemy.ext.asyncio import create_async_engine
from typer.testing import CliRunner

from onceward.cli import app
from onceward.runtime import leases
from tests.support import brokers, kafka, replicated, servers, stores
from tests.support.bus import BROKERS, Bus
from tests.support.edge import Edge
from tests.support.relay import Relay
from tests.support.released import MissingHistory, Released

_SERVERS = {
    "postgresql": servers.Postgres,
    "mysql": servers.MariaDb,
    "redis": servers.Redis,
    "cluster": servers.RedisCluster,
    "sentinel": replicated.SentinelPair,
    "opensearch": servers.OpenSearch,
    "rabbitmq": brokers.RabbitMq,
    "kafka": kafka.Kafka,
    "kafka-secured": kafka.SecuredKafka,
    "kafka-mock": kafka.MockKafka,
}
_MISSING = "Skipped: missing server: "


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="more examples and combinations")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        items[:] = [item for item in items if not _is_thorough(item)]


def _is_thorough(item):
    marks = item.iter_markers("thorough")
    return any(not mark.args or any(word in item.name for word in mark.args) for mark in marks)


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=500 if config.getoption("--thorough") else 50,
        suppress_health_check=list(HealthCheck),
    )
    config.addinivalue_line("markers", "thorough(*words): only in make test-all, if named so")
    config.addinivalue_line("markers", "migrated(flag): new stores may have our tables already")
    settings.load_profile("seeded")
    os.environ.pop("ONCEWARD_STORE", None)
    _trust_lazily()


def _trust_lazily():
    """Have OpenSSL look up a CA in the system's folder when it needs one.

    Otherwise each PyMySQL connection and httpx client, here and in child processes, parses the
    whole bundle of certificates, which takes longer than most tests.
    """
    if folder := ssl.get_default_verify_paths().capath:
        os.environ.update(SSL_CERT_FILE="", SSL_CERT_DIR=folder)


def pytest_collection_finish():
    """Keep the garbage collector from scanning every module and test again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _parsing_undisturbed():
    """Hypothesis parses source, and Python 3.11 fails at that if a finalizer runs meanwhile."""

    def parse(*args, usual=ast.parse, **kwargs):
        was_on = gc.isenabled()
        gc.disable()
        try:
            return usual(*args, **kwargs)
        finally:
            if was_on:
                gc.enable()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ast, "parse", parse)
        yield


@pytest.fixture(autouse=True)
def _log_level_as_it_was():
    """A command that runs in this process raises it."""
    yield
    logging.getLogger("onceward").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _nothing_left_to_deliver():
    """An outcome for a store that is gone would be retried beside all later tests."""
    yield
    for renewer in list(leases._renewers.get()):
        for each in filter(None, (renewer, renewer._confirmer)):
            each._outcomes.clear()
            each._withdrawals.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in wanted}))
    return True


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    missing = [reason.removeprefix(_MISSING) for reason in reasons if reason.startswith(_MISSING)]
    if missing:
        scripted = {"kafka", "opensearch"}.intersection(missing)
        packages = " ".join(sorted(set(missing) - scripted))
        remedies = [f"sudo apt-get install {packages}"] * bool(packages)
        remedy = "; ".join(remedies + [f"scripts/install-{name}" for name in sorted(scripted)])
        terminalreporter.write_line(f"Skipped {len(missing)} tests that need a server: {remedy}")


def started(stack, server):
    try:
        return stack.enter_context(server)
    except servers.MissingServer as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"missing server: {missing}")


@pytest.fixture(scope="session")
def server():
    """The shared server of a kind, started when it is first asked for."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: started(stack, _SERVERS[kind]()))


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    try:
        return Released("0.5.0", tmp_path_factory.mktemp("released"))
    except MissingHistory as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def nginx():
    try:
        return Path(servers.program("nginx"))
    except servers.MissingServer:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("missing server: nginx-light")


@pytest.fixture
def own_redis(stack):
    return lambda *options: started(stack, servers.Redis(*options))


@pytest.fixture
def new_store(request, stack, server, tmp_path):
    """Gives the URL of an empty store, such as for "mysql" or "mysql+asyncmy"."""
    mark = request.node.get_closest_marker("migrated")
    may_copy = mark and all(mark.args) and not request.config.getoption("--thorough")

    def make(kind, migrated=may_copy):
        new = stores.migrated if migrated else stores.empty
        return stack.enter_context(new(kind, server, tmp_path))

    return make


@pytest.fixture(params=stores.ALL)
def store(request, new_store):
    return new_store(request.param)


@pytest.fixture(params=stores.SQL)
def sql_store(request, new_store):
    return new_store(request.param)


@pytest.fixture
def engine(sql_store):
    engine = sa.create_engine(stores.with_driver(sql_store))
    stores.LEDGER.create(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def disposed(stack):
    """Takes an engine and returns it, to be disposed of when the test ends."""

    def add(engine):
        stack.callback(engine.dispose)
        return engine

    return add


@pytest.fixture
def other_alias(new_store):
    """Adds the alias "other" to Django's databases, and gives an engine to watch it with."""
    from django.db import connections

    from tests.shops.djangoshop import project

    url = new_store("sqlite")
    stores.LEDGER.create(other := sa.create_engine(url))
    settings = connections.configure_settings({"default": project.database(url)})["default"]
    connections.settings["other"] = settings
    yield other
    connections["other"].close()
    del connections["other"], connections.settings["other"]


@pytest.fixture(params=BROKERS)
def bus(request, server, new_store, stack):
    return Bus(request.param, server, new_store, stack)


@pytest.fixture
def async_ledger(new_store, stack):
    """Gives an async engine on a database with a ledger, and a blocking one to watch it with."""

    def make(kind):
        url = new_store(kind)
        watch = sa.create_engine(stores.with_driver(url))
        stack.callback(watch.dispose)
        stores.LEDGER.create(watch)
        return create_async_engine(url), watch

    return make


@pytest.fixture
def relayed(stack):
    """Puts a relay in front of a store, and gives it with the URL that goes through it."""

    def make(url):
        port = sa.make_url(url).port
        relay = stack.enter_context(Relay(port))
        return relay, url.replace(f":{port}", f":{relay.port}")

    return make


@pytest.fixture(params=["def", "async def"])
def guarded(request):
    """Applies a decorator to a function or its async twin, and gives a blocking callable."""

    def apply(decorator):
        def decorate(function):
            if request.param == "def":
                return decorator(function)

            @functools.wraps(function)
            async def twin(*args, **kwargs):
                return function(*args, **kwargs)

            wrapped = decorator(twin)
            return lambda *args, **kwargs: asyncio.run(wrapped(*args, **kwargs))

        return decorate

    return apply


@pytest.fixture
def command():
    """Runs `onceward` in this process, and gives what it printed."""

    def invoke(*words, code=0, input=None):
        result = CliRunner().invoke(app, list(words), input=input)
        assert result.exit_code == code, (result.output, result.exception)
        return result.output or str(result.exception)

    return invoke


@pytest.fixture
def bare_edge(stack, tmp_path):
    return Edge(stack, tmp_path)


@pytest.fixture
def edge(bare_edge):
    """With a center on SQLite."""
    bare_edge.database.write_bytes(stores.sqlite_template())
    bare_edge.start_center()
    return bare_edge
