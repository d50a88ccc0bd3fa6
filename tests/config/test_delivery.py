"""Versions reach nodes, and the status says so, through faults. All of it with real processes."""

import itertools
import os
import shutil
import signal
import socket
import sqlite3
import threading
import time

import pytest
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from tests.support.edge import NODE, Meddler, files_in, lines
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE, until

modes = pytest.mark.parametrize("mode", ["push", "pull"])
V1, V2, V3 = ({"app.conf": f"v{n}", "conf.d/a.conf": f"a{n}"} for n in (1, 2, 3))
BAD = {"app.conf": "bad"}
NOT_BAD = "! grep -q bad app.conf"


def relay_to(edge):
    relay = edge.stack.enter_context(Relay(edge.center.port))
    return relay, f"http://127.0.0.1:{relay.port}"


@modes
def test_a_file_deleted_while_a_node_was_offline_is_gone_when_it_returns(edge, mode):
    agent = edge.agent("n1", "--mode", mode)
    edge.settle(n1=("pending", 0))
    edge.publish(V1 | {"old/x.bin": bytes(range(256)), "empty": ""}, "--wait")
    assert (agent.dir / "old/x.bin").read_bytes() == bytes(range(256))
    assert agent.stop() == 0
    edge.settle(n1=("offline", 1))
    edge.publish(V2)
    edge.publish(V3)
    agent.start()
    edge.settle(n1=("applied", 3))
    assert files_in(agent.dir) == V3
    assert sorted(os.listdir(agent.dir)) == [".onceward", "app.conf", "conf.d"]


def test_a_lost_push_is_sent_again_with_backoff(edge):
    meddler, times = Meddler(edge.stack, edge.center), []

    def lose_two(message):
        if message["type"] == "update":
            times.append(time.monotonic())
            return message if len(times) > 2 else None
        return message

    meddler.down = lose_two
    agent = edge.agent(url=meddler.url)
    edge.publish(V1)
    edge.settle(n1=("applied", 1))
    assert (files_in(agent.dir), len(times), meddler.connections) == (V1, 3, 1)
    assert times[2] - times[0] > 2


def test_a_lost_ack_is_not_shown_until_one_comes_and_the_hooks_run_once(edge):
    meddler = Meddler(edge.stack, edge.center)
    meddler.up = lambda report: {"heartbeat": report.get("heartbeat", False)}
    agent = edge.agent("n1", "--reload", "echo ran >> ../ran", url=meddler.url)
    edge.publish(V1)
    until(lambda: len(meddler.pushed) >= 2 and "Applied version 1" in agent.log)
    assert edge.nodes() == {"n1": ("pending", 0)}
    assert "n1" in edge.publish(V1, "--wait", "--timeout", "0.2", code=1)
    meddler.up = lambda report: report
    edge.settle(n1=("applied", 1))
    assert lines(edge.folder / "ran") == ["ran"]


def test_an_ack_is_in_the_very_next_status_and_stored_unasked(edge):
    edge.publish(V1)
    node = edge.socket()
    update = node.exchange()
    assert edge.nodes() == {"raw": ("pending", 0)}
    node.exchange(version=1, hash=update["hash"], heartbeat=True)
    assert edge.nodes() == {"raw": ("applied", 1)}
    edge.publish(V2)
    node.say(version=2, hash=node.hear()["hash"])
    database = edge.stack.enter_context(sqlite3.connect(edge.database))
    until(
        lambda: (
            database.execute("SELECT ack_version FROM onceward_config_nodes").fetchall() == [(2,)]
        )
    )
    edge.center.kill()
    edge.center.start()
    assert edge.nodes()["raw"][1] == 2


def test_the_right_number_with_other_content_is_not_applied(edge):
    edge.publish(V1)
    update = edge.socket().exchange(version=1, hash="0" * 64)
    assert (update["version"], update["base"], edge.nodes()) == (1, "", {"raw": ("pending", 1)})


@modes
@pytest.mark.thorough("pull")
def test_both_ends_notice_a_half_open_connection(edge, mode):
    relay, url = relay_to(edge)
    agent = edge.agent("n1", "--mode", mode, url=url)
    edge.publish(V1, "--wait")
    relay.mode = "hung"
    edge.publish(V2)
    edge.settle(n1=("offline", 1))
    relay.come_up()
    edge.settle(n1=("applied", 2))
    assert files_in(agent.dir) == V2


def test_the_center_closes_a_socket_that_is_silent(edge):
    node = edge.socket(heartbeat=0.1)
    node.say()
    with pytest.raises(Exception, match="going away"):
        node.hear()
    assert edge.nodes() == {"raw": ("offline", 0)}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
@pytest.mark.thorough("kill")
def test_current_nodes_download_nothing_when_the_center_returns(edge, number):
    meddler = Meddler(edge.stack, edge.center)
    pusher = edge.agent("n1", url=meddler.url)
    # Its long poll would hold a stop up for longer than the test waits.
    puller = edge.agent("n2", "--mode", "pull", "--heartbeat", 100)
    edge.settle(n1=("pending", 0), n2=("pending", 0))
    edge.publish(V1, "--wait")
    assert edge.center.stop(number) == (0 if number == signal.SIGTERM else -number)
    assert "ERROR" not in edge.center.log
    until(lambda: "is waiting" in pusher.log and "is waiting" in puller.log)
    edge.center.start()
    until(lambda: "goes on" in pusher.log and "goes on" in puller.log)
    assert (len(meddler.pushed), puller.log.count("Applied")) == (1, 1)
    assert "Applied on 2 nodes" in edge.publish(V2, "--wait")
    assert files_in(pusher.dir) == files_in(puller.dir) == V2


def test_a_stop_does_not_wait_for_a_node_that_has_stopped_reading(edge):
    edge.publish({"large": os.urandom(8 << 20)})
    stuck = edge.stack.enter_context(socket.create_connection(("127.0.0.1", edge.center.port)))
    stuck.sendall(
        f"GET /config?name=app HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {NODE}\r\n\r\n".encode()
    )
    assert b"200" in stuck.recv(100)
    agent = edge.in_memory()
    assert len(agent.wait().files["large"]) == 8 << 20  # nor does it delay another
    assert edge.center.stop() == 0


def test_nodes_stay_due_across_a_stop_so_that_wait_waits_for_them(edge):
    edge.socket().exchange(heartbeat=True)
    edge.center.stop()
    edge.center.start()
    assert edge.nodes() == {"raw": ("pending", 0)}


@modes
@pytest.mark.parametrize("again", [0, 2], ids=["lower", "same-number"])
@pytest.mark.thorough("same-number-pull", "lower-push", "lower-pull")
def test_a_restored_center_brings_its_nodes_back_in_line_and_says_so(edge, mode, again):
    agents = [edge.agent(node, "--mode", mode) for node in ("n1", "n2")]
    edge.publish(V1)
    edge.center.stop()
    shutil.copy(edge.database, backup := edge.folder / "backup")
    edge.center.start()
    edge.publish(V2)
    edge.publish(V3)
    edge.settle(n1=("applied", 3), n2=("applied", 3))
    assert edge.events() == []
    for process in (*agents, edge.center):
        process.stop()
    shutil.copy(backup, edge.database)
    edge.center.start()
    published = [V1, *({"other": str(n)} for n in range(again))]
    for files in published[1:]:
        edge.publish(files)
    for agent in agents:
        agent.start()
    edge.settle(n1=("applied", 1 + again), n2=("applied", 1 + again))
    assert [files_in(agent.dir) for agent in agents] == [published[-1]] * 2
    assert edge.events() == ["restored"]
    assert "restore from a backup" in edge.center.log


def test_a_restore_under_a_running_center_is_noticed(edge):
    agent = edge.in_memory()
    edge.publish(V1)
    live, backup = sqlite3.connect(edge.database), sqlite3.connect(":memory:")
    live.backup(backup)
    edge.publish(V2, "--wait")
    backup.backup(live)
    live.close()
    until(lambda: agent.version == 1)
    assert edge.events() == ["restored"]


@modes
def test_a_center_that_never_heard_of_a_config_wipes_nothing(edge, mode):
    agent = edge.agent("n1", "--mode", mode)
    edge.publish(V1)
    edge.publish(V2, "--wait")
    edge.center.stop()
    edge.database.unlink()
    edge.center.start()
    edge.settle(n1=("pending", 2))
    until(lambda: edge.events() == ["restored"])
    assert files_in(agent.dir) == V2
    edge.publish(V3, "--wait")
    assert (files_in(agent.dir), edge.nodes()) == (V3, {"n1": ("applied", 1)})


@modes
@pytest.mark.thorough("pull")
def test_a_rejected_version_is_not_sent_again_until_it_is_published_again(edge, mode):
    ran, mended = edge.folder / "ran", edge.folder / "mended"
    check = f"echo $ONCEWARD_VERSION >> {ran}; test -e {mended} || {NOT_BAD} || exit 7"
    agent = edge.agent("n1", "--mode", mode, "--check", check)
    edge.publish(V1, "--wait")
    assert "the check hook exited with 7" in edge.publish(BAD, "--wait", code=1)
    assert (edge.nodes(), files_in(agent.dir)) == ({"n1": ("rejected", 1)}, V1)
    agent.kill()
    edge.settle(n1=("offline", 1))
    agent.start()
    edge.settle(n1=("rejected", 1))
    assert "Unchanged" in edge.publish(BAD, "--wait", code=1)
    mended.touch()
    edge.publish(BAD, "--wait")
    assert (lines(ran), edge.nodes()) == (["1", "2", "2", "2"], {"n1": ("applied", 2)})


def test_the_scan_pushes_again_to_a_silent_node_and_not_to_one_that_rejected(edge):
    edge.publish(V1)
    rejecting, silent, busy = edge.socket("a"), edge.socket("b"), edge.socket("c")
    busy.say(applying=(offer := busy.exchange()["offer"]))
    rejection = {"rejected": rejecting.exchange()["offer"], "reason": "no"}
    rejecting.say(**rejection)
    assert silent.exchange() == silent.hear() == silent.hear()
    assert rejecting.exchange(**rejection, heartbeat=True) == {"type": "heartbeat"}
    assert busy.exchange(applying=offer, heartbeat=True) == {"type": "heartbeat"}


@modes
@pytest.mark.thorough("pull")
def test_a_slow_node_delays_no_other_stays_online_and_skips_to_the_newest(edge, mode):
    ran, gate = edge.folder / "ran", edge.folder / "gate"
    reload = f"echo $ONCEWARD_VERSION >> {ran}; until test -e {gate}; do sleep 0.02; done"
    slow, _ = edge.agent("slow", "--mode", mode, "--reload", reload), edge.in_memory("quick")
    edge.publish(V1)
    until(lambda: lines(ran))
    edge.publish(V2)
    edge.publish(V3)
    edge.socket(
        "silent", heartbeat=0.8
    ).say()  # when this is offline, so is any node without heartbeats
    edge.settle(quick=("applied", 3), silent=("offline", 0), slow=("pending", 0))
    assert "is waiting" not in slow.log
    gate.touch()
    edge.settle(slow=("applied", 3))
    assert lines(ran) == ["1", "3"]


def test_only_the_change_travels_and_all_of_it_if_that_does_not_add_up(edge):
    meddler = Meddler(edge.stack, edge.center)
    agent = edge.in_memory(url=meddler.url)
    text = "".join(f"line {n}\n" for n in range(3000))
    edge.publish({"big": text, "same": "s", "gone": "g"}, "--wait")
    edge.publish({"big": text.replace("line 1500", "changed"), "same": "s"}, "--wait")
    first, second = meddler.pushed[0], meddler.pushed[-1]
    assert (first["base"], second["base"], second["deleted"]) == ("", first["hash"], ["gone"])
    assert (list(second["files"]), len(str(second)) < 500) == (["big"], True)

    def damage(message):
        return message | {"deleted": ["same"]} if message.get("base") else message

    meddler.down = damage
    edge.publish({"big": text, "same": "s"}, "--wait")
    assert (meddler.pushed[-1]["base"], agent.files) == ("", {"big": text.encode(), "same": b"s"})
    meddler.down = lambda message: message
    edge.publish({"big": text, "same": "t"}, "--wait")
    assert meddler.pushed[-1]["base"]


def test_a_large_update_is_fetched_and_the_node_still_counts_as_pushed_to(edge):
    files = {"large": os.urandom(300_000).hex()}
    edge.publish(files)
    assert edge.socket().exchange()["type"] == "fetch"
    agent = edge.agent("n1", "--heartbeat", 60)
    edge.settle(n1=("applied", 1))
    assert (files_in(agent.dir), edge.status()["nodes"][0]["mode"]) == (files, "push")


def test_an_agent_starts_and_repairs_its_files_with_the_center_down(edge):
    agent = edge.agent("n1", "--reload", "echo $ONCEWARD_VERSION >> ../ran")
    edge.publish(V1, "--wait")
    agent.stop()
    edge.center.stop()
    agent.start()
    until(lambda: "is waiting" in agent.log)
    assert lines(edge.folder / "ran") == ["1"]
    agent.stop()
    (agent.dir / "app.conf").write_text("v9")
    (agent.dir / "conf.d/a.conf").unlink()
    agent.start()
    until(lambda: lines(edge.folder / "ran") == ["1", "1"])
    assert files_in(agent.dir) == V1
    edge.center.start()
    edge.publish(V2)
    edge.settle(n1=("applied", 2))


def test_two_agents_with_one_name_both_get_the_files_and_are_reported(edge):
    twins = [edge.in_memory("twin", heartbeat=0.05) for _ in range(2)]
    edge.publish(V1)
    until(lambda: edge.events() == ["duplicate"])
    assert [twin.wait().version for twin in twins] == [1, 1]


def test_a_replaced_connection_cannot_speak_for_its_node(edge):
    edge.publish(V1)
    old, new = edge.socket(), edge.socket()
    update = old.exchange()
    new.exchange(version=1, hash=update["hash"], heartbeat=True)
    old.exchange(trouble="stale", applying="1", heartbeat=True)
    old.socket.close()
    new.exchange(version=1, hash=update["hash"], heartbeat=True)
    assert edge.nodes() == {"raw": ("applied", 1)}


def test_get_config(edge):
    def get(**query):
        return edge.http("GET", "/config", token=NODE, **query)

    assert get(since_version=0).status_code == 404
    edge.publish(V1)
    edge.publish(V2)
    assert get(since_version=2).status_code == 304
    for other in (0, 1, 99):
        answer = get(since_version=other).json()
        assert (answer["version"], answer["files"]["app.conf"]) == (2, {"data": "djI="})
    assert get(since_version=2, hash="0" * 64).status_code == 200
    assert get(since_version=2, node="only-reads").status_code == 304
    assert (edge.nodes(), edge.events()) == ({}, [])
    for name, value in itertools.product(("since_version", "wait", "hash"), ("-1", "x", "nan")):
        assert name in get(**{name: value}).json()["detail"]
    assert get(since_version=2, wait=0.05).status_code == 304

    answers = []
    query = {"since_version": 2, "hash": answer["hash"], "node": "n", "wait": 2 * PATIENCE}
    poll = threading.Thread(target=lambda: answers.append(get(**query).json()["version"]))
    poll.start()
    edge.settle(n=("applied", 2))
    edge.publish(V3)
    poll.join(PATIENCE)
    assert (answers, edge.nodes()) == ([3], {"n": ("pending", 2)})


def test_a_killed_puller_is_offline_without_waiting_for_its_heartbeats(edge):
    agent = edge.agent("n1", "--mode", "pull", "--heartbeat", 100)
    edge.publish(V1, "--wait")
    agent.kill()
    edge.settle(n1=("offline", 1))


def test_a_socket_takes_fragments_and_pings_and_refuses_what_is_too_large(edge):
    node = edge.socket()
    node.socket.send(['{"heart', 'beat": ', "true}"])
    assert (node.hear(), node.socket.ping().wait(PATIENCE)) == ({"type": "heartbeat"}, True)
    with pytest.raises(Exception, match="message too big"):
        node.exchange(padding="x" * 70_000)


def test_a_node_that_talks_and_never_reads_is_dropped(edge):
    stuck = edge.stack.enter_context(socket.socket())
    stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    stuck.connect(("127.0.0.1", edge.center.port))
    client = ClientProtocol(parse_uri("ws://center/config/push?name=app&node=n&heartbeat=100"))
    (request := client.connect()).headers["Authorization"] = f"Bearer {NODE}"
    client.send_request(request)
    stuck.sendall(*client.data_to_send())
    client.receive_data(stuck.recv(1000))
    client.send_ping(b"x" * 125)
    pings = b"".join(client.data_to_send()) * 1000
    with pytest.raises(ConnectionError):
        any(stuck.sendall(pings) for _ in range(300))


def test_a_brief_status_counts_as_the_full_one_does(edge):
    edge.publish(V1)
    held = {"version": 1, "hash": edge.status()["hash"], "heartbeat": True}
    reports = {"a": held, "b": held, "gone": held, "troubled": held | {"trouble": "x"}}
    reports |= {"other": held | {"hash": "0" * 64, "applying": "1"}, "new": {}}
    reports |= {"busy": held | {"applying": "1"}}
    nodes = {name: edge.socket(name) for name in reports}
    for name, node in nodes.items():
        node.exchange(**reports[name])
    nodes["gone"].socket.close()
    edge.settle(gone=("offline", 1))
    brief = edge.status(brief=True)
    assert brief["counts"] == edge.status()["counts"]
    assert list(brief["counts"].values()) == [2, 4, 0, 0, 1]
    assert [node["node"] for node in brief["nodes"]] == ["busy", "gone", "new", "other", "troubled"]


def test_an_agent_leaves_a_center_that_hears_it_and_does_not_answer(edge):
    meddler = Meddler(edge.stack, edge.center)
    edge.in_memory(url=meddler.url)
    edge.publish(V1, "--wait")
    meddler.down = lambda _: None
    until(lambda: meddler.connections > 1)
