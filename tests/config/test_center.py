"""Versions, canaries and replicas, on each database."""

import base64
import json
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
import uvicorn
from starlette.requests import HTTPConnection

from onceward import ConfigurationError
from onceward.config.center import replica, rollouts
from onceward.config.center.api import Api
from onceward.config.center.tables import ConfigTables
from onceward.config.center.tokens import Tokens
from onceward.runtime import serving
from tests.support import stores
from tests.support.edge import NODE, TOKENS, impatient, never_look_unasked
from tests.support.relay import Relay
from tests.support.waiting import until

pytestmark = pytest.mark.thorough("mysql")
V1, V2, V3 = ({"app.conf": f"v{n}"} for n in (1, 2, 3))
BAD = {"app.conf": "bad"}
servers = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


def order(files, **more):
    return {"files": {p: base64.b64encode(c.encode()).decode() for p, c in files.items()}, **more}


def versions(edge):
    return [entry["version"] for entry in json.loads(edge.config("history", "app", "--json"))]


def fleet(edge, count, **options):
    """Nodes that reject BAD, and the versions that each has been sent."""
    seen = {f"n{number}": [] for number in range(count)}

    def checker(node):
        return lambda config: (
            seen[node].append(config.version) or config.files["app.conf"] != b"bad"
        )

    agents = {node: edge.in_memory(node, check=checker(node), **options) for node in seen}
    until(lambda: len(edge.nodes()) == count)
    return agents, seen


def canaries(edge):
    return [node["node"] for node in edge.status()["nodes"] if node["canary"]]


def test_versions_only_rise_and_all_survives_a_restart(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    agent = edge.in_memory("Nœud 1")
    large = {"app.conf": os.urandom(1 << 20), "é/空": b"", "É/空": b"\0\xff"}
    assert "Published version 1" in edge.publish(large, "--expect", 0, "-m", "the first ✓")
    assert "Unchanged" in edge.publish(large)
    assert "at version 1, not 0" in edge.publish(V2, "--expect", 0, code=1)
    edge.publish(V2, "--expect", 1)
    assert "Unchanged" in edge.publish(V2, "--expect", 1)
    assert "at version 2, not 7" in edge.publish(V2, "--expect", 7, code=1)
    assert "Published version 1" in edge.publish(V3, name="APP")
    assert "version 3 of app, a copy of version 1" in edge.config("rollback", "app", "--wait")
    assert agent.files == large
    assert "no version 9" in edge.config("rollback", "app", 9, code=1)
    agent.stop()
    edge.center.stop()
    edge.center.start()
    assert (versions(edge), edge.nodes()["Nœud 1"][1]) == ([3, 2, 1], 3)
    assert "the first ✓" in edge.config("history", "app")
    assert edge.in_memory("new").wait().files == large
    assert [its["name"] for its in json.loads(edge.config("list", "--json"))] == ["APP", "app"]


def test_a_publish_whose_reply_is_lost_makes_one_version(edge):
    relay = edge.stack.enter_context(Relay(edge.center.port))
    relay.lose_reply_to(b"/config/publish")
    said = edge.publish(V1, "--expect", 0, url=f"http://127.0.0.1:{relay.port}")
    assert relay.sprung.is_set()
    assert ("Published version 1" in said, versions(edge)) == (True, [1])


def test_a_late_retry_does_not_undo_what_came_between(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)

    def post(verb, key, body):
        return edge.http("POST", f"/config/{verb}", body=body, headers={"Idempotency-Key": key})

    requests = [("publish", "a", order(V1)), ("publish", "b", order(V1))]
    requests += [("publish", "c", order(V2)), ("rollback", "d", {}), ("publish", "e", order(V3))]
    answers = [post(*request).json() for request in requests]
    assert [post(*request).json() for request in requests] == answers
    assert versions(edge) == [4, 3, 2, 1]
    assert post("publish", "a", order(V2)).status_code == 422


@servers
def test_two_replicas_act_as_one(bare_edge, new_store, kind):
    edge, store = bare_edge, new_store(kind)
    urls = [edge.start_center(store).url for _ in range(2)]
    agents = [edge.in_memory(f"n{n}", urls[n % 2], mode=["push", "pull"][n // 2]) for n in range(4)]
    until(lambda: len(edge.nodes()) == 4)
    together = threading.Barrier(4)

    def publish(number, version):
        body = order({"by": f"{version} {number}"}, expect=version)
        together.wait()
        return edge.http("POST", "/config/publish", url=urls[number % 2], body=body).status_code

    with ThreadPoolExecutor(4) as pool:
        for version in range(5):
            codes = list(pool.map(publish, range(4), [version] * 4))
            assert sorted(codes) == [200, 412, 412, 412]
    for url in urls:
        edge.settle(url, **{f"n{n}": ("applied", 5) for n in range(4)})
    assert {agent.files["by"] for agent in agents} == {b"4 %d" % codes.index(200)}
    assert (versions(edge), edge.events()) == ([5, 4, 3, 2, 1], [])


@servers
def test_racing_publishes_of_files_in_common_all_succeed(bare_edge, new_store, kind):
    def publish(number):
        body = order({"shared": str(number // 4), "own": str(number)})
        headers = {"Idempotency-Key": str(number)}
        together.wait()
        return bare_edge.http("POST", "/config/publish", body=body, headers=headers).status_code

    bare_edge.start_center(new_store(kind))
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(publish, range(20))) == {200}
    assert versions(bare_edge) == list(range(20, 0, -1))


def test_a_replica_that_lags_sends_no_node_backwards(edge):
    lagging = edge.start_center(prepare=never_look_unasked)
    edge.publish(V1)
    edge.socket("opener", url=lagging.url).exchange()
    edge.publish(V2)
    held = {"version": 2, "hash": edge.status()["hash"]}
    node = edge.socket(url=lagging.url)
    assert node.exchange(**held, heartbeat=True) == {"type": "heartbeat"}
    edge.publish(V3)
    assert edge.http("GET", "/config", url=lagging.url, since_version=1).json()["version"] == 3
    assert (node.hear()["version"], edge.events()) == (3, [])


def test_a_replica_that_lost_a_node_does_not_overwrite_the_one_that_has_it(bare_edge, sql_store):
    edge = bare_edge
    first, second = edge.start_center(sql_store), edge.start_center(sql_store)
    edge.publish(V1)
    old = edge.socket(url=first.url)
    update = old.exchange()
    witness = edge.socket("witness", url=first.url)
    witness.exchange()
    edge.socket(url=second.url).say(version=1, hash=update["hash"])
    edge.settle(raw=("applied", 1))
    old.socket.close()
    witness.socket.close()
    edge.settle(witness=("offline", 0))
    assert edge.nodes()["raw"] == ("applied", 1)


def test_acks_are_stored_after_the_databases_clock_was_set_back(bare_edge, engine, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    edge.publish(V1)
    node = edge.socket()
    update = node.exchange()
    edge.settle(raw=("pending", 0))
    with engine.begin() as db:
        db.execute(sa.text("UPDATE onceward_config_nodes SET heard_at = heard_at + 3600"))
    node.say(version=1, hash=update["hash"])
    edge.settle(raw=("applied", 1))


def let_go_quickly():
    replica._MAX_CUTOFF = 1


@servers
def test_a_center_outlasts_its_store(bare_edge, new_store, relayed, kind):
    edge, (relay, store) = bare_edge, relayed(new_store(kind))
    edge.start_center(store, prepare=let_go_quickly)
    agent, node = edge.in_memory(), edge.socket()
    edge.publish(V1)
    update = node.exchange()
    agent.wait()
    relay.go_down()
    node.exchange(version=1, hash=update["hash"], heartbeat=True)
    with pytest.raises(Exception, match="going away"):  # so that it finds another replica
        node.hear()
    assert edge.http("GET", "/healthz").status_code == 503
    assert str(relay.port) not in edge.http("GET", "/config/status").text
    relay.come_up()
    until(lambda: edge.http("GET", "/healthz").status_code == 200)
    assert edge.nodes()["raw"][1] == 1
    edge.publish(V2)
    edge.settle(m1=("applied", 2))
    assert "Traceback" not in edge.center.log


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_a_bad_canary_reaches_only_the_canaries(edge, mode):
    _, seen = fleet(edge, 10, mode=mode)
    edge.publish(V1, "--wait")
    assert "its canary halted" in edge.publish(BAD, "--canary", 20, "--wait", code=1)
    chosen = canaries(edge)
    edge.settle(**dict.fromkeys(chosen, ("rejected", 1)))
    assert "halted" in edge.config("promote", "app", code=1)
    assert "halted" in edge.publish(BAD, "--canary", 50, code=1)
    assert edge.in_memory("late", mode=mode).wait().version == 1
    assert edge.http("GET", "/config", token=NODE).json()["version"] == 1
    assert (len(chosen), edge.events()) == (2, ["halted"])
    assert "a copy of version 1" in edge.config("rollback", "app", "--wait")
    assert seen == {node: [1, 2, 3] if node in chosen else [1, 3] for node in seen}
    edge.publish(V2)
    assert "a copy of version 3" in edge.config("rollback", "app")


@pytest.mark.thorough("sqlite")
def test_a_canary_is_widened_and_promoted(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    agents, _ = fleet(edge, 4)

    def running():
        return sorted(agent.version for agent in agents.values())

    assert "Applied on 1 node." in edge.publish(V1, "--canary", "0.1%", "--wait")
    assert running() == [0, 0, 0, 1]
    edge.config("promote", "app", "--wait")
    edge.publish(V2, "--canary", 25, "--wait")
    assert "It is a canary on 1 node" in edge.publish(V2, "--wait")
    edge.publish(V2, "--canary", 50, "--wait")
    assert running() == [1, 1, 2, 2]
    assert "not 1 as expected" in edge.config("promote", "app", "--expect", 1, code=1)
    assert "Applied on 4 nodes" in edge.config("promote", "app", "--wait")
    assert "There is no canary" in edge.config("promote", "app")
    assert (running(), versions(edge), edge.events()) == ([2] * 4, [2, 1], ["promoted"] * 2)
    edge.publish(V3)
    assert "a copy of version 2" in edge.config("rollback", "app")


def test_a_silent_canary_halts_it(bare_edge):
    edge = bare_edge
    edge.start_center(prepare=impatient)
    assert "no node of app is online" in edge.publish(V1, "--canary", 10, code=1)
    assert edge.http("GET", "/config/status").status_code == 404
    agent = edge.agent()
    edge.publish(V1, "--wait")
    agent.send(signal.SIGSTOP)
    edge.publish(V2, "--canary", 10)
    assert "n1" in edge.config("promote", "app", code=1)
    until(lambda: "halted: n1 went silent" in edge.center.log)
    assert "n1 went silent" in edge.publish(V2, "--wait", code=1)
    edge.config("forget", "app", "n1")
    assert "n1 left the status" in edge.config("promote", "app", code=1)
    assert "Promoted version 2" in edge.config("promote", "app", "--force")


@pytest.mark.parametrize(
    ("percent", "of", "count"), [(7, 100, 7), (0.1, 1000, 1), (1, 3, 1), (100, 3, 3), (25, 10, 3)]
)
def test_the_canaries_share(percent, of, count):
    nodes = [str(number) for number in range(of)]
    chosen = rollouts.choose_canaries("app", nodes, percent)
    assert (len(chosen), chosen) == (count, rollouts.choose_canaries("app", nodes[::-1], percent))


def test_forgetting_nodes(edge):
    agents, _ = fleet(edge, 3)
    assert "stop its agent first" in edge.config("forget", "app", "n0", code=1)
    assert "no node named nx" in edge.config("forget", "app", "nx", code=1)
    assert "name the nodes" in edge.config("forget", "app", code=1)
    agents["n0"].stop()
    agents["n1"].stop()
    edge.settle(n0=("offline", 0), n1=("offline", 0))
    assert "Forgot 0 nodes" in edge.config("forget", "app", "--offline-for", "1d")
    assert "Forgot 1 node." in edge.config("forget", "app", "n0")
    assert json.loads(edge.config("forget", "app", "--offline-for", 0, "--json")) == ["n1"]
    assert list(edge.nodes()) == ["n2"]


@stores.only("sqlite")
def test_damaged_files_are_never_sent(bare_edge, engine, sql_store):
    bare_edge.start_center(sql_store)
    bare_edge.publish(V1)
    with engine.begin() as db:
        db.execute(sa.text("DELETE FROM onceward_config_blobs"))
    assert bare_edge.http("GET", "/config").status_code == 503
    bare_edge.publish(V2)
    assert bare_edge.in_memory().wait().version == 2


def test_a_version_that_most_nodes_rejected_is_not_the_last_good_one(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    fleet(edge, 2)
    edge.in_memory("takes-anything")
    edge.publish(V1, "--wait")
    for number in range(2):
        edge.publish(BAD | {"try": str(number)}, "--wait", code=1)
    assert "version 4 of app, a copy of version 1" in edge.config("rollback", "app", "--wait")
    edge.publish(BAD, "--wait", code=1)
    edge.publish(V2, "--canary", 1)
    assert edge.in_memory("new").wait().version == 4
    assert "promote it instead" in edge.config("rollback", "app", 6, code=1)
    assert (edge.config("history", "app").count("rejected"), edge.events()) == (3, [])


def test_a_canarys_rejection_outlasts_its_node(edge):
    agents, _ = fleet(edge, 1)
    edge.in_memory("takes-anything")
    edge.publish(V1, "--wait")
    edge.settle(**{"takes-anything": ("applied", 1)})
    edge.publish(BAD, "--canary", 100)
    edge.settle(n0=("rejected", 1), **{"takes-anything": ("applied", 2)})
    agents["n0"].stop()
    edge.settle(n0=("offline", 1))
    assert "n0 rejected it" in edge.config("promote", "app", code=1)
    edge.config("forget", "app", "n0")
    assert "halted" in edge.config("promote", "app", code=1)


def test_a_restore_that_loses_only_a_promotion_is_reported(edge):
    agents, _ = fleet(edge, 2)
    edge.publish(V1, "--wait")
    edge.publish(V2, "--canary", 50, "--wait")
    live, backup = sqlite3.connect(edge.database), sqlite3.connect(edge.folder / "backup")
    live.backup(backup)
    edge.config("promote", "app", "--wait")
    live.close()
    backup.close()
    os.replace(edge.folder / "backup", edge.database)  # under the center's open connection
    until(lambda: sorted(agent.version for agent in agents.values()) == [1, 2])
    assert "restored" in edge.events()


@stores.only("postgresql")
def test_a_center_that_cannot_write_is_not_healthy(bare_edge, engine, sql_store):
    def allow_writes(check):
        with engine.begin() as db:
            db.execute(sa.text(f"ALTER TABLE onceward_config_nodes {check}"))

    edge = bare_edge
    edge.start_center(sql_store, prepare=let_go_quickly)
    allow_writes("ADD CONSTRAINT never CHECK (false)")
    edge.in_memory()
    until(lambda: edge.http("GET", "/healthz").status_code == 503)
    allow_writes("DROP CONSTRAINT never")
    edge.settle(m1=("pending", 0))


def test_a_damaged_row_stops_no_other_config(edge):
    agent = edge.in_memory()
    edge.in_memory(name="other")
    edge.publish(V1, "--wait", name="other")
    with sqlite3.connect(edge.database) as db:
        db.execute("UPDATE onceward_configs SET canaries = '', stamp = 'edited'")
    until(lambda: "the stored row of other is damaged" in edge.center.log)
    edge.publish(V1)
    assert agent.wait().version == 1


def test_a_replica_that_stalled_does_not_overwrite_what_was_heard_meanwhile(edge):
    stalling = edge.start_center()
    edge.publish(V1)
    old, witness = edge.socket(url=stalling.url), edge.socket("witness", url=stalling.url)
    update = old.exchange()
    witness.exchange()
    edge.settle(raw=("pending", 0), witness=("pending", 0))
    with sqlite3.connect(edge.database) as db:  # so that it does not stall with SQLite's lock
        db.execute("BEGIN EXCLUSIVE")
        stalling.send(signal.SIGSTOP)
    old.say(trouble="stale")
    witness.say(version=1, hash=update["hash"])
    edge.socket().say(version=1, hash=update["hash"])
    edge.socket("clock", heartbeat=0.1).say()
    edge.settle(raw=("applied", 1), clock=("offline", 0))
    stalling.send(signal.SIGCONT)
    edge.settle(witness=("applied", 1))
    assert edge.nodes()["raw"] == ("applied", 1)


def test_a_rejection_that_comes_after_the_next_publish_still_counts(edge):
    edge.publish(V1)
    node = edge.socket()
    held = {"version": 1, "hash": node.exchange()["hash"]}
    node.exchange(**held, heartbeat=True)
    edge.publish(BAD)
    offer = node.hear()["offer"]
    node.exchange(**held, applying=offer, heartbeat=True)
    edge.publish(V3, "--canary", 100)
    node.exchange(**held, rejected=offer)
    assert "a copy of version 1" in edge.config("rollback", "app")


async def test_a_socket_that_opens_while_the_center_stops_is_refused(tmp_path, monkeypatch):
    async def refresh_and_stop():
        await refresh()
        center.stop()

    for name, token in TOKENS.items():
        monkeypatch.setenv(name, token)
    center = replica.Replica(
        ConfigTables(f"sqlite:///{tmp_path}/center.db"), Tokens(tmp_path / "tokens")
    )
    refresh, center.refresh = center.refresh, refresh_and_stop
    scope = {"type": "websocket", "path": "/config/push", "query_string": b"name=app&node=n1"}
    upgrade = HTTPConnection(scope | {"headers": [(b"authorization", f"Bearer {NODE}".encode())]})
    answer = await Api(center).admit_socket(upgrade)
    assert answer.status_code == 503


def test_a_uvicorn_that_has_renamed_what_we_override_is_refused(monkeypatch):
    monkeypatch.delattr(uvicorn.Server, "main_loop")
    with pytest.raises(ConfigurationError, match=r"no Server\.main_loop"):
        serving.Server(uvicorn.Config(None, log_config=None))
