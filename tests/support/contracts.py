"""The pytest plugin of `make test-servers`, which keeps the tests that matter for one server.

Those are the tests that use the server in ONCEWARD_TEST_SERVERS, in the suites listed here.
"""

import inspect
import re

import pytest
from hypothesis import settings

from tests.support.servers import CHOSEN

# The beginnings of paths under tests/.
_CONTRACTS = (
    "coordination/",
    "keys/test_group_commit",
    "keys/test_store_contract",
    "messaging/brokers/test_contract",
    "messaging/brokers/test_rabbitmq",
    "messaging/brokers/test_redis",
    "messaging/brokers/test_sql",
    "messaging/test_outbox.py",
    "storage/test_mysql_sessions",
    "storage/test_schema",
    "versions/test_inserts",
)
_WIDER = (
    *_CONTRACTS,
    "config/test_center",
    "keys/test_atomic",
    "keys/test_key_search",
    "messaging/consuming/",
    "messaging/test_outbox",
    "messaging/test_statements",
    "storage/test_adapters",
    "storage/test_failover",
    "storage/test_pgbouncer",
    "storage/test_redis_durability",
    "storage/test_round_trips",
    "storage/test_store_faults",
    "versions/",
)
_MYSQL, _POSTGRESQL, _REDIS = "mysql", "postgres|pgbouncer", "redis|cluster|sentinel"
# For each server, the words by which a test names it, and its suites.
_SERVERS = {
    "mysql-8": (_MYSQL, _CONTRACTS),
    "mysql-9": (_MYSQL, _WIDER),
    "postgresql-18": (_POSTGRESQL, _WIDER),
    "rabbitmq-4": ("rabbit", _WIDER),
    # The tests start a cluster with options that came in Redis 7.
    "redis-6": ("(?s)^(?!.*(cluster|sentinel|sharded)).*redis", _CONTRACTS),
    "redis-8": (_REDIS, _WIDER),
    "valkey-9": (_REDIS, _WIDER),
}
_ANY_BACK_END = "|".join([_MYSQL, _POSTGRESQL, _REDIS, "rabbit", "sqlite", "kafka"])


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if len(CHOSEN) != 1 or CHOSEN[0] not in _SERVERS:
        raise pytest.UsageError(f"set ONCEWARD_TEST_SERVERS to one of {', '.join(_SERVERS)}")
    if CHOSEN[0].startswith("mysql"):
        # The quick tests leave out many pairings with MySQL. More examples would add only time.
        config.option.thorough = True
        settings.register_profile("few", settings.default, max_examples=50)
        settings.load_profile("few")


def pytest_collection_modifyitems(items):
    words, suites = _SERVERS[CHOSEN[0]]
    items[:] = [
        item
        for item in items
        if item.nodeid.removeprefix("tests/").startswith(suites)
        and re.search(words, _naming_its_server(item).lower())
    ]


def _naming_its_server(item):
    """A test's parameters name its server. If they name none, its code or its file does."""
    parameters = item.name.partition("[")[2]
    if re.search(_ANY_BACK_END, parameters.lower()):
        return parameters
    return " ".join([item.path.name, *item.fixturenames, inspect.getsource(item.function)])
