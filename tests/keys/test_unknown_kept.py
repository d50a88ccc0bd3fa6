"""An unknown key is kept until it is settled, also one that 0.5.0 stored for 30 days."""

import uuid

import pytest
import sqlalchemy as sa

import onceward
from onceward.keys.leased import Leases
from onceward.runtime.flow import run
from onceward.storage.redis import expiry
from onceward.storage.registry import open_store
from tests.support.processes import exit_code
from tests.support.released_shop import charging, leave_unsettled
from tests.support.stores import records
from tests.support.waiting import until

POSITION = "onceward:expiry-scan"


def expiries(store):
    return {record.identity.key: record.expires_at for record in records(store)}


def lasting(nodes):
    return sum(node.ttl(key) == -1 for node in nodes for key in node.keys("onceward:key:*"))


def assert_never_run_again(store):
    runs = []
    for order in ("failed", "died"):
        with pytest.raises(onceward.OutcomeUnknown):
            charging(store, runs)(order)
    assert runs == []


def test_a_failed_and_a_lapsed_key_never_expire(store):
    assert exit_code(leave_unsettled, store) == 0
    assert_never_run_again(store)
    assert {key for key, expiry in expiries(store).items() if expiry} == {"done"}


@pytest.mark.thorough("mysql")
def test_the_sweep_spares_those_of_the_release(sql_store, engine, released):
    released.call(leave_unsettled, sql_store)
    with engine.begin() as db:  # 30 days later
        assert db.execute(sa.text("UPDATE onceward_keys SET expires_at = started_at")).rowcount == 3

    assert_never_run_again(sql_store)

    def kept():
        with engine.connect() as db:
            return set(db.scalars(sa.text("SELECT k.key FROM onceward_keys AS k")))

    charging(sql_store)("new")
    until(lambda: kept() == {"failed", "died", "new"})
    assert_never_run_again(sql_store)


@pytest.mark.parametrize(("kind", "others"), [("redis", 0), ("redis", 3000), ("cluster", 0)])
def test_redis_stops_expiring_those_of_the_release(kind, others, new_store, server, released):
    store = f"{new_store(kind)}?client_name=with-{others}"  # a store that has made no call yet
    nodes = [node.client for node in getattr(server(kind), "nodes", [server(kind)])]
    for number in range(others):
        nodes[0].set(number, "")
    released.call(leave_unsettled, store)
    assert all(expiries(store).values())
    charging(store)("done")
    until(lambda: lasting(nodes) == 2)
    assert {key for key, expiry in expiries(store).items() if expiry} == {"done"}
    assert_never_run_again(store)
    if others:
        until(lambda: nodes[0].get(POSITION) == b"done")
        assert nodes[0].ttl(POSITION) > 24 * 3600


@pytest.fixture
def crowded(new_store, server, released):
    """Gives a Redis with the release's keys among many others, and its nodes' clients."""

    def make(kind):
        store = f"{new_store(kind)}?client_name={uuid.uuid4().hex}"
        nodes = [node.client for node in getattr(server(kind), "nodes", [server(kind)])]
        open_store(store).client.mset({f"{{other}}{number}": "" for number in range(3000)})
        released.call(leave_unsettled, store)
        assert lasting(nodes) == 0
        return store, nodes

    return make


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_migrate_scans_to_the_end_whatever_workers_have_noted(kind, crowded, command):
    store, nodes = crowded(kind)
    open_store(store).client.set(POSITION, "done")
    command("migrate", "--store", store)
    assert lasting(nodes) == 2
    assert {key for key, expiry in expiries(store).items() if expiry} == {"done"}


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_processes_that_end_at_once_complete_the_scan_between_them(kind, crowded, monkeypatch):
    store, nodes = crowded(kind)
    opened, runs = open_store(store), 0
    monkeypatch.setattr(opened, "in_background", lambda flow: None)  # as it dies with its process
    while not run(expiry.resume_scan(opened)):
        assert (runs := runs + 1) < 20
    assert runs > 3
    assert lasting(nodes) == 2


def test_a_worker_takes_over_a_scan_that_was_cut_short(crowded, monkeypatch):
    store, nodes = crowded("redis")
    opened = open_store(store)
    with monkeypatch.context() as patch:
        patch.setattr(opened, "in_background", lambda flow: None)
        run(opened.part(Leases).connect(None))
    assert nodes[0].get(POSITION) not in (None, b"done")
    charging(store)("done")
    until(lambda: nodes[0].get(POSITION) == b"done")
    assert lasting(nodes) == 2


@pytest.mark.parametrize("memory", [0, 1], ids=["room", "full"])
def test_a_repeat_takes_the_expiry_off_its_own_key(memory, own_redis, released, monkeypatch):
    server = own_redis()
    released.call(leave_unsettled, server.url)
    monkeypatch.setattr("onceward.storage.redis.expiry._FEW_KEYS", 0)
    server.client.set(POSITION, "done")
    server.client.config_set("maxmemory", memory)
    assert_never_run_again(server.url)
    assert lasting([server.client]) == 2
    assert {key for key, expiry in expiries(server.url).items() if expiry} == {"done"}
