"""The released code writes to real stores, and today's code must open all of it."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import sqlalchemy as sa

from tests.support import released_shop as shop
from tests.support import stores
from tests.support.edge import ADMIN, NODE, TOKENS, files_in
from tests.support.released import ROOT
from tests.support.servers import free_port
from tests.support.waiting import until

OLD, NEW = "0.5.0", "today"
every_format = stores.only_store(*stores.SQL, "redis")


@every_format
def test_functions_keys_are_compared_and_replayed(released, store):
    first = released.call(shop.call_functions, store, OLD)
    assert OLD in first["O-1"]
    assert shop.call_functions(store, NEW) == first | {"cut short": "OutcomeUnknown"}
    assert set(shop.call_functions(store, NEW, amount="1").values()) == {"KeyReused"}


@every_format
@pytest.mark.thorough("mysql", "sqlite")
def test_responses_are_compared_and_replayed(released, store):
    first = released.call(shop.post, store, OLD)
    assert {(status, body.split()[0]) for status, body in first.values()} == {(201, OLD)}
    assert shop.post(store, NEW) == first


def changed(key, **headers):
    request = shop.REQUESTS[key]
    return {key: request | {"headers": request.get("headers", {}) | headers}}


@stores.only_store("sqlite", "redis")
def test_old_responses_go_by_the_old_rule(released, store):
    first = released.call(shop.post, store, OLD)
    assert shop.post(store, NEW, changed("credentials", **{"X-Site": "south"})) == {
        "credentials": first["credentials"]
    }
    for request, problem in [
        (changed("credentials", Authorization="Bearer b"), "other-credentials"),
        (changed("credentials", Cookie="sid=1"), "other-credentials"),
        (changed("anonymous", Cookie="sid=1"), "other-credentials"),
        ({"anonymous": {"json": {"b": 2}}}, "key-reused"),
    ]:
        ((status, body),) = shop.post(store, NEW, request).values()
        assert (status, problem in body) == (422, True)


@stores.only_store("postgresql", "redis")
def test_old_and_new_workers_never_both_run_a_key(released, store):
    requests = {key: {"json": 1} for key in ("guessable", shop.RANDOM_KEY)}
    assert {status for status, _ in shop.post(store, NEW, requests).values()} == {201}
    assert {status for status, _ in released.call(shop.post, store, OLD, requests).values()} == {
        422
    }


@pytest.mark.thorough("mysql")
@stores.only("postgresql", "mysql")
def test_old_and_new_workers_that_race_have_one_effect(released, sql_store, engine):
    with engine.begin() as db:
        db.execute(sa.text("CREATE TABLE arrivals (number INTEGER)"))
    with ThreadPoolExecutor(1) as thread:
        old = thread.submit(released.call, shop.race_for_keys, sql_store, OLD, 60)
        winners = shop.race_for_keys(sql_store, NEW, 60)
    assert (old.result(), set(winners)) == (winners, {OLD, NEW})
    assert stores.entries(engine) == [str(order) for order in range(60)]


@stores.only_store("mysql", "redis")
@pytest.mark.thorough("mysql")
def test_an_old_unknown_request_is_taken_over_with_the_same_derived_key(released, store):
    requests = {"k": {"params": {"fail": OLD}}}
    ((status, body),) = released.call(shop.post, store, OLD, requests).values()
    assert (status, shop.post(store, NEW, requests)["k"][0]) == (502, 500)
    for _ in range(2):
        retried = shop.post(store, NEW, requests, {"on_unknown": "retry"})
        assert retried == {"k": [201, body.replace(OLD, NEW)]}


def test_a_django_users_response_is_replayed(released, tmp_path):
    first = released.call(shop.post_to_django, str(tmp_path), OLD)
    assert first == [OLD, 422, 422]
    script = "import sys, tests.support.released_shop as s; print(s.post_to_django(*sys.argv[1:]))"
    command = [sys.executable, "-c", script, tmp_path, NEW]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"{first}\n"


@every_format
@pytest.mark.thorough("mysql", "sqlite")
def test_locks_sequences_and_stock_go_on(released, store):
    available, token, number = released.call(shop.coordinate, store)
    later = shop.coordinate(store)
    assert (available, later[0], later[1] > token, later[2] > number) == (7, 7, True, True)


@pytest.mark.thorough("rabbitmq", "sqlite")
@pytest.mark.parametrize("kind", [*stores.SQL, "redis", "rabbitmq", "kafka"])
def test_messages_in_flight_have_one_effect(released, kind, new_store, server, command):
    store = new_store(kind if kind in stores.SQL else "sqlite")
    if kind in stores.ALL:
        broker = store if kind in stores.SQL else new_store(kind)
    else:
        broker = server(kind).url
    if kind == "kafka":
        server(kind).create("paid")
    assert released.call(shop.leave_messages_in_flight, store, broker) == [_message("handled")]
    command("dead-letters", "retry", "dead", "--store", store)
    shop.send_messages(store, broker, ["new"])
    wanted = ["dead", "in the outbox", "new", "published"]
    assert sorted(shop.consume(store, broker)) == list(map(_message, wanted))


@pytest.mark.parametrize("kind", [*stores.SQL, "rabbitmq"])
@pytest.mark.thorough("sqlite", "postgresql", "rabbitmq")
def test_a_released_consumer_does_not_overtake_a_held_key(
    released, kind, new_store, server, command
):
    store = new_store(kind if kind in stores.SQL else "sqlite")
    broker = store if kind in stores.SQL else server(kind).url
    released.call(shop.consume, store, broker, None, "held")
    shop.send_messages(store, broker, ["dead"], topic="held")
    shop.consume(store, broker, "dead", "held")
    shop.send_messages(store, broker, ["later"], topic="held", key="k-dead")
    handled, warning = released.call(shop.consume_until_a_warning, store, broker, "held")
    assert (handled, "would overtake" in warning) == ([], True)
    command("dead-letters", "drop", "dead", "--store", store)
    assert [each[0] for each in released.call(shop.consume, store, broker, None, "held")] == [
        "later"
    ]


def _message(id_):
    return [id_, f"k-{id_}", {"n": id_}, "é"]


@pytest.mark.thorough("mysql")
@pytest.mark.parametrize("mode", ["push", pytest.param("pull", marks=pytest.mark.thorough)])
def test_a_released_agent_follows_a_new_center(released, edge, mode):
    folder, where = edge.folder / "n1", {"ONCEWARD_CENTER": edge.center.url, "ONCEWARD_TOKEN": NODE}
    agent = ("agent", "app", "--node", "n1", "--dir", folder, "--mode", mode, "--heartbeat", 0.1)
    with released.command(*agent, **where):
        edge.publish({"a": "leak"})
        edge.settle(n1=("applied", 1))
        (source := edge.source({"a": "2"})).joinpath("empty").mkdir()
        (source / "a").chmod(0o755)
        edge.config("publish", "app", source, "--wait")
        edge.config("purge", "app", 1, "--yes")
        edge.publish({"a": "3"}, "--stages", 100, "--bake", 0.2, "--wait")
        edge.publish({"a": "4"}, "--stages", 100)
        edge.settle(n1=("applied", 4))
        edge.config("rollback", "app", "--wait")
        assert files_in(folder) == {"a": "3"}


@pytest.mark.thorough("sqlite")
def test_a_center_and_an_agent_go_on(released, sql_store, bare_edge):
    edge, port = bare_edge, free_port()
    where = {"ONCEWARD_CENTER": f"http://127.0.0.1:{port}"}

    def is_listening():
        with contextlib.suppress(httpx.TransportError):
            return edge.client.get(where["ONCEWARD_CENTER"])

    agent = ("agent", "app", "--node", "n1", "--dir", edge.folder / "n1")
    with released.command("center", "--store", sql_store, "--port", port, **TOKENS):
        until(is_listening)
        publish = ("config", "publish", "app", edge.source({"d/a": "one"}))
        released.python("-m", "onceward", *publish, **where, ONCEWARD_TOKEN=ADMIN)
        with released.command(*agent, **where, ONCEWARD_TOKEN=NODE):
            edge.settle(url=where["ONCEWARD_CENTER"], n1=("applied", 1))

    edge.start_center(sql_store)
    assert edge.in_memory().wait().files == {"d/a": b"one"}
    folder = edge.agent("n1").dir
    edge.publish({"d/a": "one", "b": "two"})
    edge.settle(n1=("applied", 2))
    assert files_in(folder) == {"d/a": "one", "b": "two"}
