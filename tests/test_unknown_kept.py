"""An unknown key is kept until it is settled, also one that 0.5.0 stored for 30 days."""

import contextlib
import os

import pytest
import sqlalchemy as sa

import onceward
from onceward import idempotent
from tests.support.processes import exit_code
from tests.support.waiting import until


def charging(store, runs=None, **options):
    @idempotent(store, key="order", name="n", **options)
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


def expiries(store):
    from tests.support.stores import records  # which the release cannot import

    return {record.identity.key: record.expires_at for record in records(store)}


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
    assert_never_run_again(store)

    def lasting():
        return sum(node.ttl(key) == -1 for node in nodes for key in node.keys("onceward:key:*"))

    until(lambda: lasting() == 2)
    assert {key for key, expiry in expiries(store).items() if expiry} == {"done"}
    assert_never_run_again(store)
    if others:
        until(lambda: nodes[0].ttl("onceward:expiry-scan") > 24 * 3600)
