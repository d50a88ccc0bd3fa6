"""Versions for nodes with certain labels, and rollouts that widen and roll back by themselves."""

import json
import signal
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from onceward import IllegalTransition
from onceward.cli import app
from onceward.config.center import replica, report_writer, rollouts, stages, status, tables, trials
from tests.support.edge import impatient
from tests.support.waiting import until

pytestmark = pytest.mark.thorough("mysql", "pull")
V1, V2, V3, BAD, SICK = ({"app.conf": text} for text in ("v1", "v2", "v3", "bad", "sick"))
EU, US = ("--where", "region=eu"), ("--where", "region=us")
FOR_LONG = ("--bake", "1h")


class Fleet:
    """Nodes that reject BAD, and the versions that each has applied."""

    def __init__(self, edge):
        self.edge, self.agents, self.applied = edge, {}, {}

    def add(self, node, **options):
        applied = self.applied.setdefault(node, [])
        self.agents[node] = self.edge.in_memory(
            node,
            check=options.pop("check", lambda config: config.files["app.conf"] != b"bad"),
            on_change=lambda config: applied.append(config.version),
            **{"heartbeat": 0.1} | options,
        )
        until(lambda: self.edge.nodes().get(node, ("offline",))[0] != "offline")

    def of(self, count, **options):
        for number in range(count):
            self.add(f"n{number}", **options)
        self.edge.publish(V1, "--wait")
        return self

    @property
    def versions(self):
        return {node: agent.version for node, agent in self.agents.items()}


def regions(edge, **options):
    fleet = Fleet(edge)
    fleet.add("eu", labels={"region": "eu"}, **options)
    fleet.add("gold", labels={"region": "eu", "tier": "gold"}, **options)
    fleet.add("us", labels={"region": "us"}, **options)
    return fleet


def rollout(edge, **options):
    return edge.status(**options)["rollout"]


def reaches(edge, state, **options):
    return until(lambda: (found := rollout(edge, **options))["state"] == state and found)


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_each_node_is_due_the_newest_version_that_matches_its_labels(edge, mode):
    fleet = regions(edge, mode=mode)
    edge.publish(V1, "--wait")
    said = edge.publish(V2, *EU, "--wait")
    assert ("It is for region=eu: 2 nodes" in said, "Applied on 2 nodes" in said) == (True, True)
    edge.publish(V3, "--where", "tier=gold,region=eu", "--wait")
    assert fleet.applied == {"eu": [1, 2], "gold": [1, 2, 3], "us": [1]}
    assert "Version 2 is due on 1 node with region=eu." in edge.config("status", "app")

    fleet.agents["gold"].stop()
    fleet.add("gold", labels={"region": "us"}, mode=mode)
    edge.settle(gold=("applied", 1))
    assert edge.http("GET", "/config", labels="region=eu").json()["version"] == 2
    edge.publish(V2, "--wait")
    assert (set(fleet.versions.values()), edge.events()) == ({4}, [])


def test_a_node_that_no_version_matches_gets_none(edge):
    fleet = regions(edge)
    edge.publish(V1, *US, "--wait")
    assert fleet.versions == {"eu": 0, "gold": 0, "us": 1}
    assert "no version is for its labels" in edge.config("status", "app")
    assert "0 nodes so far" in edge.publish(V2, "--where", "region=EU")


def test_publishing_each_regions_files_again_makes_no_version(edge):
    for files, where in [(V1, EU), (V2, US)]:
        edge.publish(files, *where)
    assert "they are version 1" in edge.publish(V1, *EU)
    assert "they are version 2" in edge.publish(V2, *US)
    edge.publish(V3, "--where", "tier=gold")
    assert "Published version 4" in edge.publish(V1, *EU)  # the gold nodes there had moved on
    assert "Published version 5" in edge.publish(V1)


def test_a_rollback_takes_each_node_to_its_own_last_good_version(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    fleet = regions(edge)
    edge.publish(V1, "--wait")
    edge.publish(V2, "--where", "tier=gold", "--wait")
    edge.publish(V3, *EU, "--wait")
    edge.publish(V2, *US, "--wait")
    assert "Rolled back version 3" in edge.config("rollback", "app", *EU, "--wait")
    assert fleet.versions == {"eu": 1, "gold": 2, "us": 4}
    edge.publish(V3, "--wait")
    assert "Every online node is back" in edge.config("rollback", "app", "--wait")
    assert fleet.versions == {"eu": 1, "gold": 2, "us": 4}
    assert "was rolled back" in edge.config("promote", "app", code=1)
    assert "It is for region=eu" in edge.config("rollback", "app", 3, "--wait")
    assert fleet.versions == {"eu": 6, "gold": 6, "us": 4}
    assert edge.config("history", "app").count("rolled back") == 2
    assert "-v1" in edge.config("diff", "app", 1, 6)
    assert "no node is due" in edge.config("rollback", "app", "--where", "a=b", code=1)


def test_a_rollback_after_a_rollback_undoes_no_good_version(edge):
    fleet = regions(edge)
    for files, where in [(V1, ()), (V2, US), (V3, EU)]:
        edge.publish(files, *where, "--wait")
    edge.publish(BAD, *EU, "--stages", 100, "--wait", code=1)
    for words in ((), EU, ("--expect", 4)):
        assert "rolled back already" in edge.config("rollback", "app", *words, "--wait")
    assert fleet.versions == {"eu": 3, "gold": 3, "us": 2}


def test_waiting_for_a_rollback_judges_only_its_own_nodes(edge):
    fleet = regions(edge)
    edge.publish(V1, *EU, "--wait")
    edge.publish(V2, "--wait")
    said = edge.config("rollback", "app", "--wait", code=1)
    assert "1 of its nodes still run it" in said
    edge.publish(BAD, *US, "--wait", code=1)
    edge.publish(V3, *EU, "--wait")
    edge.config("rollback", "app", "--wait")
    assert fleet.versions == {"eu": 1, "gold": 1, "us": 2}


def pull(edge, node, region, **report):
    """Report as a node that stays online, and return the update that it is due."""
    query = {"node": node, "labels": f"region={region}", "heartbeat": 300, "hash": ""} | report
    return edge.http("GET", "/config", **query)


def due(edge):
    return [each["version"] for each in edge.status()["due"]]


def test_a_version_is_judged_by_its_own_nodes_once_most_have_answered(edge):
    edge.publish(V1)
    edge.publish(V2, *EU)
    offer = pull(edge, "eu1", "eu").json()["offer"]
    pull(edge, "eu1", "eu", rejected=offer)
    edge.publish(V3, *US)
    assert due(edge) == [3, 2, 1]
    for node in ("us1", "us2", "us3"):
        pull(edge, node, "us", since_version=3, hash=edge.status()["hash"])
    pull(edge, "eu2", "eu", applying=offer)
    edge.publish({"a": "4"}, "--where", "tier=gold")
    assert (due(edge), edge.events()) == ([4, 3, 2, 1], [])
    pull(edge, "eu2", "eu", rejected=offer)
    edge.publish({"a": "5"}, "--where", "tier=gold")
    assert (due(edge), edge.events()) == ([5, 3, 1], ["rolled back"])


def test_the_only_version_is_not_rolled_back(edge):
    edge.publish(V1, *EU)
    assert "no earlier version" in edge.config("rollback", "app", code=1)
    assert edge.status()["due"][0]["version"] == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--where", ""), "it is empty"),
        (("--where", "region"), "is no label"),
        (("--where", "region="), "is no label"),
        ((*EU, *US), "two values"),
        (("--stages", "1,10"), "end in 100"),
        (("--stages", "10,1,100"), "rise"),
        (("--stages", ""), "percentage"),
        (("--stages", "100", "--canary", "5"), "--stages or --canary"),
        (("--bake", "5"), "goes with --stages"),
    ],
)
def test_options_that_could_reach_the_wrong_nodes_are_refused(tmp_path, words, cause):
    result = CliRunner().invoke(app, ["config", "publish", "app", str(tmp_path), *words])
    assert (result.exit_code != 0, cause in f"{result.output}{result.exception}") == (True, True)


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_stages_widen_by_themselves(edge, mode):
    fleet = Fleet(edge).of(4, mode=mode)
    said = edge.publish(V2, "--stages", "1,10,50,100", "--bake", 0.3, "--wait")
    assert "Stage 1 of 4 (1%), baking on 1" in said
    assert "Applied on 4 nodes" in said
    assert set(fleet.versions.values()) == {2}
    widened = [each["message"] for each in edge.status()["events"] if each["type"] == "widened"]
    assert [message.split()[-3] for message in widened] == ["4", "2"]  # 10% added no node
    assert (rollout(edge)["state"], edge.in_memory("new").wait().version) == ("done", 2)


def test_a_stage_holds_for_its_bake_and_an_operator_can_end_it(edge):
    fleet = Fleet(edge).of(2)
    edge.publish(V2, "--stages", "50,100", *FOR_LONG)
    assert reaches(edge, "baking")["bake_left"] > 3000
    assert edge.in_memory("new").wait().version == 1
    assert "Unchanged" in edge.publish(V2, "--stages", "50,100", *FOR_LONG)
    assert "goes on without" in edge.publish(V2, "--wait", "--timeout", 0, code=1)
    assert "is on trial for all nodes" in edge.publish(V3, *EU, code=1)
    assert "Rolled back version 2" in edge.config("rollback", "app", "--wait")
    assert sorted(fleet.applied.values()) == [[1], [1, 2, 1]]
    assert "Published version 3" in edge.publish(V2, "--stages", "50,100", *FOR_LONG)
    reaches(edge, "baking")
    assert "Applied on 3 nodes" in edge.config("promote", "app", "--wait")
    assert rollout(edge)["state"] == "done"


def test_a_rejection_in_a_late_stage_takes_every_node_back(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    fleet = Fleet(edge).of(1)
    fleet.add("strict", check=lambda config: config.version == 1)
    assert rollouts.choose_canaries("app", fleet.agents, 1) == {"n0"}
    said = edge.publish(V2, "--stages", "1,100", "--bake", 0, "--wait", code=1)
    assert (
        "rolled back in stage 2 of 2 (100%), as strict rejected it (check returned False)" in said
    )
    assert [1, 2, 1] in fleet.applied.values()
    until(lambda: set(fleet.versions.values()) == {1})
    assert edge.events() == ["rolled back", "widened"]
    assert "rolled back" in edge.config("history", "app")
    assert "rolled back" in edge.config("list")


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_a_failed_health_check_takes_it_back_before_it_widens(edge, mode):
    def is_well(config):
        return config.files["app.conf"] != b"sick"

    fleet = Fleet(edge).of(3, health=is_well, mode=mode)
    said = edge.publish(SICK, "--stages", "1,100", "--bake", 0, "--wait", code=1)
    assert "failed the health check" in said
    assert sorted(fleet.applied.values()) == [[1], [1], [1, 2, 1]]
    said = edge.publish(SICK, "--wait", code=1)
    assert "3 of 3 online nodes fail their health check" in said
    assert "0 rejected, 3 unhealthy, 0 offline" in edge.config("status", "app")


def test_stages_for_a_region_go_back_to_that_regions_version(edge):
    fleet = regions(edge)
    edge.publish(V1, "--wait")
    edge.publish(V2, *EU, "--wait")
    edge.publish(BAD, *EU, "--stages", "100", "--bake", 0, "--wait", code=1)
    assert fleet.versions == {"eu": 2, "gold": 2, "us": 1}
    edge.publish(V3, *EU, "--stages", "50,100", "--bake", 0, "--wait")
    assert fleet.applied == {"eu": [1, 2, 4], "gold": [1, 2, 4], "us": [1]}


def test_a_node_that_freezes_passes_no_stage_and_takes_it_back(bare_edge):
    edge = bare_edge
    edge.start_center(prepare=impatient)
    edge.publish(V1)
    node = edge.socket(heartbeat=0.5)
    node.exchange(version=1, hash=node.exchange()["hash"], heartbeat=True)
    edge.publish(V2, "--stages", "100", "--bake", 0)
    node.say(version=2, hash=node.hear()["hash"])
    assert reaches(edge, "rolled back")["reason"] == "raw went silent"


def test_an_agent_that_restarts_takes_nothing_back(edge):
    fleet = Fleet(edge).of(1)
    edge.publish(V2, "--stages", "100", "--bake", 1)
    reaches(edge, "baking")
    fleet.agents["n0"].stop()
    until(lambda: (found := rollout(edge))["reason"] and not found["bake_left"])
    assert rollout(edge)["reason"] == "n0 did not reconnect yet"
    fleet.add("n0")
    reaches(edge, "done")


def give_up_at_once():
    trials._TIME_TO_APPLY = 0


def test_a_node_that_never_answers_takes_it_back(bare_edge):
    bare_edge.start_center(prepare=give_up_at_once)
    bare_edge.socket().exchange(heartbeat=True)
    said = bare_edge.publish(V1, "--stages", "100", "--wait", code=1)
    assert "raw did not answer yet; nodes that no earlier version is for keep" in said


def as_after_a_long_outage(edge):
    with sqlite3.connect(edge.database) as db:
        db.execute("UPDATE onceward_config_nodes SET heard_at = heard_at - 99")
        db.execute("UPDATE onceward_config_nodes SET online_until = heard_at + 5")


@pytest.mark.parametrize("how", [("--canary", 100), ("--stages", 100, *FOR_LONG)])
def test_a_centers_own_outage_halts_nothing_and_hides_nothing(edge, how):
    edge.publish(V1)
    node = edge.socket()
    held = {"version": 1, "hash": node.exchange()["hash"]}
    node.exchange(**held, heartbeat=True)
    edge.publish(V2, *how)
    offer = node.hear()["offer"]
    edge.center.kill()
    as_after_a_long_outage(edge)
    edge.center.start()
    edge.in_memory("witness")
    edge.settle(witness=("applied", 1), raw=("offline", 1))
    found = edge.status()
    assert (found["canary"] or found["rollout"])["reason"] == "raw did not reconnect yet"
    assert edge.events() == []
    edge.socket().say(**held, rejected=offer, reason="no")
    assert "raw rejected it" in until(lambda: edge.status()["events"])[0]["message"]


def test_no_stage_is_skipped_while_the_fleet_is_coming_back(edge):
    for number in range(9):
        pull(edge, f"away{number}", "eu")
    edge.status()
    edge.center.kill()
    as_after_a_long_outage(edge)
    edge.center.start()
    node = edge.socket()
    node.exchange(heartbeat=True)
    edge.publish(V1, "--stages", "10,100", "--bake", 0)
    held = {"version": 1, "hash": node.hear()["hash"], "heartbeat": True}
    node.exchange(**held)
    reaches(edge, "baking")
    baked = edge.status()["nodes"][-1]["seen_at"]
    until(lambda: node.exchange(**held) and edge.status()["nodes"][-1]["seen_at"] > baked)
    assert not would_advance(edge, uptime=1)
    for number in range(9):
        pull(edge, f"away{number}", "eu")
    assert until(lambda: rollout(edge)["stage"] == 2)


def would_advance(edge, uptime):
    with sa.create_engine(f"sqlite:///{edge.database}", poolclass=sa.NullPool).begin() as db:
        return trials.is_due_to_advance(db, "app", lambda: uptime)


def test_a_node_on_a_replica_that_has_lost_its_store_gets_time_to_move(edge):
    def lapse(seconds):
        with sqlite3.connect(edge.database) as db:
            db.execute("UPDATE onceward_config_nodes SET online_until = heard_at - ?", [seconds])
        return would_advance(edge, uptime=999)

    pull(edge, "n", "eu")
    edge.publish(V1, "--stages", 100)
    edge.center.kill()
    assert [lapse(20), lapse(40)] == [False, True]


def with_a_clock_that_can_be_set():
    def now(db):
        return usual(db) + float(Path("clock").read_text() or 0)

    usual, status._TIME_TO_FIND_CENTER = tables.now, 3
    for module in (replica, report_writer, status, trials):
        module.now = now


@pytest.mark.parametrize("step", [-600, pytest.param(600, marks=pytest.mark.thorough)])
def test_setting_the_databases_clock_neither_ends_a_bake_nor_fails_it(bare_edge, step):
    edge, clock = bare_edge, bare_edge.folder / "clock"
    clock.touch()
    edge.start_center(prepare=with_a_clock_that_can_be_set)
    Fleet(edge).of(1)
    if step > 0:
        edge.http("GET", "/config", since_version=1, wait=3)  # until the center has settled in
    edge.publish(V2, "--stages", 100, "--bake", 300 if step < 0 else 3000)
    seen = until(
        lambda: rollout(edge)["state"] == "baking" and edge.status()["nodes"][0]["seen_at"]
    )
    clock.write_text(str(step))
    until(lambda: abs(edge.status()["nodes"][0]["seen_at"] - seen) > 500)
    assert (rollout(edge)["state"], would_advance(edge, uptime=0)) == ("baking", False)


def test_a_second_cause_of_a_halt_is_recorded_too(bare_edge):
    edge = bare_edge
    edge.start_center(prepare=impatient)
    node = edge.socket()
    node.exchange(heartbeat=True)
    edge.publish(V1, "--canary", 100)
    offer = node.hear()["offer"]
    node.socket.close()
    until(lambda: "raw went silent" in edge.center.log)
    edge.socket().say(rejected=offer)
    until(lambda: "raw rejected it" in edge.center.log)


def look_for_nodes_briefly():
    impatient()
    status._TIME_TO_FIND_CENTER = 1


def test_a_node_that_does_not_return_after_an_outage_takes_it_back(bare_edge):
    edge = bare_edge
    edge.start_center(prepare=look_for_nodes_briefly)
    edge.socket().exchange(heartbeat=True)
    edge.publish(V1, "--stages", 100)
    edge.center.kill()
    as_after_a_long_outage(edge)
    edge.center.start()
    until(lambda: "was rolled back: raw went silent" in edge.center.log)


@pytest.mark.thorough
def test_a_center_that_was_frozen_halts_nothing(bare_edge):
    edge = bare_edge
    edge.start_center(prepare=impatient)
    fleet, clock = Fleet(edge).of(2), edge.start_center(f"sqlite:///{edge.folder}/clock.db")
    edge.publish(V2, "--stages", "50,100", "--bake", 2)
    reaches(edge, "baking")
    edge.center.send(signal.SIGSTOP)
    edge.http("GET", "/config", url=clock.url, wait=8)
    edge.center.send(signal.SIGCONT)
    reaches(edge, "done")
    assert list(fleet.applied.values()) == [[1, 2]] * 2


def test_a_rollout_goes_on_after_its_center_was_killed(edge):
    fleet = Fleet(edge).of(2)
    with ThreadPoolExecutor() as pool:
        said = pool.submit(edge.publish, V2, "--stages", "50,100", "--bake", 0.5, "--wait")
        until(lambda: 2 in fleet.versions.values())
        edge.center.kill()
        edge.center.start()
        assert "Applied on 2 nodes" in said.result()
    assert list(fleet.applied.values()) == [[1, 2]] * 2


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_replicas_make_each_move_once(bare_edge, new_store, kind):
    edge, store = bare_edge, new_store(kind)
    centers = [edge.start_center(store) for _ in range(2)]
    fleet = Fleet(edge)
    for number in range(4):
        fleet.add(f"n{number}", url=centers[number % 2].url)
    edge.publish(V1, "--stages", "25,50,75,100", "--bake", 0, "--wait")
    assert Counter(edge.events()) == {"widened": 3, "promoted": 1}
    assert "".join(center.log for center in centers).count("went on to") == 3


def test_a_move_that_another_replica_has_made_is_not_made_again(edge):
    Fleet(edge).of(2)
    edge.publish(V2, "--stages", "50,100", *FOR_LONG)
    before = reaches(edge, "baking")
    with sa.create_engine(f"sqlite:///{edge.database}", poolclass=sa.NullPool).begin() as db:
        trials.advance(db, "app", lambda: 99)
    assert rollout(edge)["stage"] == before["stage"]


def test_one_nodes_old_rejection_does_not_condemn_the_last_good_version(edge):
    fleet = Fleet(edge).of(3)
    fleet.add("strict", check=lambda config: config.version == 1)
    edge.publish(V2, "--wait", code=1)
    fleet.agents["strict"].stop()
    edge.settle(strict=("offline", 1))
    edge.publish(V3, "--stages", 100, *FOR_LONG)
    reaches(edge, "baking")
    edge.config("rollback", "app", "--wait")
    assert fleet.versions == {"n0": 2, "n1": 2, "n2": 2, "strict": 1}


def test_a_rollout_that_has_ended_makes_no_further_move():
    ended = [state for state in stages.State if all(state != s for s, _ in stages.TRANSITIONS)]
    assert ended == ["done", "rolled back"]
    with pytest.raises(IllegalTransition, match="is done"):
        stages.Stages(1, "", (100,), 0, 0, state=ended[0]).after(stages.Event.WITHDRAWN, 1)


def test_named_files_delete_no_others_unless_told(edge):
    both = edge.source({"a.conf": "1", "b.conf": "1", "job": "1"})
    (both / "empty").mkdir()
    said = edge.config("publish", "app", both)
    assert [line.split() for line in said.splitlines()[1:]] == [
        ["adds", path] for path in ("a.conf", "b.conf", "empty/", "job")
    ]
    (both / "a.conf").write_text("2")
    said = edge.config("publish", "app", both / "a.conf", code=1)
    assert "would delete b.conf, empty/, job from app" in said
    (both / "job").chmod(0o755)
    named = both / "a.conf", both / "job"
    said = json.loads(edge.config("publish", "app", *named, "--replace", "--json"))
    changes = said["version"], said["added"], said["modified"], said["deleted"]
    assert changes == (2, [], ["a.conf", "job"], ["b.conf", "empty/"])
    assert "Unchanged" in edge.config("publish", "app", *named)
    assert "deletes job" in edge.publish({"a.conf": "2"})
    assert "adds    job" in edge.config("rollback", "app")
    assert edge.http("GET", "/config").json()["layout"]["executable"] == ["job"]


def test_named_files_delete_no_file_that_only_one_region_has(edge):
    edge.publish(V1)
    edge.publish(V1 | {"eu.conf": ""}, *EU)
    named = edge.source(V2) / "app.conf"
    assert "would delete eu.conf" in edge.config("publish", "app", named, code=1)
    edge.config("publish", "app", named, *US)


def test_a_node_that_holds_the_files_without_their_layout_is_sent_it(edge):
    (source := edge.source(V1)).joinpath("empty").mkdir()
    edge.config("publish", "app", source)
    held = {"version": 1, "hash": edge.status()["hash"]}
    assert edge.socket("old").exchange(**held, heartbeat=True) == {"type": "heartbeat"}
    update = edge.socket("upgraded").exchange(**held, layout="")
    assert (update["files"], update["layout"]["folders"]) == ({}, ["empty"])
