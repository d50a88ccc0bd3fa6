"""What an agent tells a center of its labels, layout and health, and what it does with answers."""

import json
import logging
import queue
import threading
import urllib.parse

import pytest
from websockets.sync.server import serve

from onceward.config import wire
from tests.config.helpers import config
from tests.support.edge import ADMIN, TOKENS, files_in, lines
from tests.support.scripted import Scripted, reply
from tests.support.servers import free_port
from tests.support.waiting import PATIENCE, until


class PushCenter:
    """Records the reports of one node, and pushes what the test says."""

    def __init__(self, stack):
        self.reports, self.purged, self._sockets = [], 0, queue.Queue()
        server = serve(self._serve, "127.0.0.1", port := free_port())
        self.url = f"http://127.0.0.1:{port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.socket.close)

    def _serve(self, socket):
        self.socket, self.query = socket, query_of(socket.request.path)
        try:
            for message in socket:
                self.reports.append(json.loads(message))
                socket.send(wire.encode(wire.Heartbeat(self.purged)).decode())
        except Exception:  # the agent has hung up
            return

    def push(self, version):
        until(lambda: self.reports)
        self.socket.send(
            wire.encode(wire.update_to(version, f"{version.version}.0", None)).decode()
        )

    def wait_for(self, **fields):
        until(lambda: self.reports and fields.items() <= self.reports[-1].items())

    def states(self):
        """Each version and health that was reported, without repeats."""
        every = [(each.get("version", 0), each.get("health", "")) for each in self.reports]
        return [state for n, state in enumerate(every) if every[n - 1 : n] != [state]]


def query_of(path):
    return dict(urllib.parse.parse_qsl(path.partition("?")[2], keep_blank_values=True))


def test_labels_layouts_lower_versions_and_purges(bare_edge):
    center = PushCenter(bare_edge.stack)
    agent = bare_edge.agent("n1", "--label", "b=2,c=3", "--label", "a=1", url=center.url)
    center.push(config(2, {"job": "s3cret"}))
    center.wait_for(version=2, layout="")
    center.push(executable := config(2, {"job": "s3cret"}, ["job"], ["empty"]))
    center.wait_for(version=2, layout=executable.layout.id)
    assert ((agent.dir / "job").stat().st_mode & 0o777, center.query["labels"]) == (
        0o700,
        "a=1,b=2,c=3",
    )
    center.push(config(1, {"job": "1"}))
    center.wait_for(version=1, layout="")
    assert (files_in(agent.dir), (agent.dir / "empty").exists()) == ({"job": "1"}, False)
    assert "s3cret" in files_in(agent.dir / ".onceward").values()
    center.purged = 2
    until(lambda: "s3cret" not in files_in(agent.dir / ".onceward").values())
    assert not any("health" in report for report in center.reports)


def test_a_label_with_two_values_is_refused(bare_edge):
    agent = bare_edge.agent(
        "n1", "--label", "a=1", "--label", "a=2", url=PushCenter(bare_edge.stack).url
    )
    assert (agent.exit_code(), "two values" in agent.log) == (1, True)


def test_health_is_waiting_in_each_ack_and_then_follows_the_hook(bare_edge, caplog):
    def health(config):
        calls.append(config.version)
        if config.version == 3:
            hung.wait(PATIENCE)
        if verdict[0] is None:
            raise ValueError(config.files)
        return verdict[0]

    caplog.set_level(logging.INFO)
    center, calls, verdict, hung = PushCenter(bare_edge.stack), [], [True], threading.Event()
    bare_edge.in_memory(url=center.url, health=health, on_change=lambda _: None, heartbeat=0.1)
    center.push(config(1, {"a": "s3cret"}))
    for verdict[0], result in ((True, "passing"), (None, "failing"), (True, "passing")):
        center.wait_for(health=result)
        calls.clear()
        until(lambda: len(calls) > 1)
    center.push(config(3, {"a": "3"}))
    until(lambda: 3 in calls)
    verdict[0] = False
    center.push(config(2, {"a": "2"}))
    center.wait_for(version=2)  # while the hook still hangs
    hung.set()
    center.wait_for(health="failing")
    assert center.states() == [
        *((0, ""), (1, "waiting"), (1, "passing"), (1, "failing"), (1, "passing")),
        *((3, "waiting"), (2, "waiting"), (2, "failing")),
    ]
    assert (caplog.text.count("health raised ValueError"), "s3cret" in caplog.text) == (1, False)


@pytest.mark.thorough
def test_a_health_command_runs_in_dir_and_is_ended_for_an_update(bare_edge):
    center, ran = PushCenter(bare_edge.stack), bare_edge.folder / "ran"
    health = "trap '' TERM; echo health$(cat a) >> ../ran"
    health += "; case $(cat a) in 1) sleep 100;; 2) exit 1;; esac"
    reload = "echo begin >> ../ran; sleep 0.3; echo end >> ../ran"
    words = "--health", health, "--reload", reload, "--heartbeat", 0.1, "--hook-timeout", 100
    agent = bare_edge.agent("n1", *words, url=center.url)
    center.push(config(1, {"a": "1"}))
    until(lambda: "health1" in lines(ran))
    for version, result in ((2, "failing"), (3, "passing")):
        center.push(config(version, {"a": str(version)}))
        center.wait_for(version=version, health=result)
    assert lines(ran)[:6] == ["begin", "end", "health1", "begin", "end", "health2"]
    assert ("begin health" in " ".join(lines(ran)), agent.stop()) == (False, 0)
    center.reports.clear()
    agent.start()
    center.wait_for(health="passing")
    assert center.states() == [(3, "waiting"), (3, "passing")]


@pytest.mark.parametrize("status", [304, 404])
@pytest.mark.thorough("404")
def test_a_pulling_agent_hears_of_a_purge_and_reports_health_beside_its_poll(bare_edge, status):
    def answer(request):
        queries.append(query := query_of(request.target))
        if (version := int(query["since_version"])) < 2 and "applying" not in query:
            new = config(version + 1, {"a": ["s3cret", "2"][version]})
            return reply(200, wire.encode(wire.update_to(new, f"{new.version}.0", None)))
        if query.get("health") == "passing" and float(query["wait"]):
            is_held.set()
            released.wait(PATIENCE)
        return reply(status, b'{"detail": "none"}' * (status == 404), Onceward_Purged=1)

    queries, is_held, released, root = (
        [],
        threading.Event(),
        threading.Event(),
        bare_edge.folder / "d",
    )
    center = bare_edge.stack.enter_context(Scripted())
    center.usual = answer
    options = {"mode": "pull", "dir": root, "labels": {"region": "eu"}}
    agent = bare_edge.in_memory(url=center.url, health=lambda _: not is_held.is_set(), **options)
    failing = until(lambda: [query for query in queries if query.get("health") == "failing"])
    released.set()
    assert (float(failing[0]["wait"]), len(queries) - queries.index(failing[0]) < 3) == (0, True)
    assert {(query["labels"], query["layout"]) for query in queries} == {("region=eu", "")}
    until(lambda: "s3cret" not in files_in(root / ".onceward").values())
    assert (agent.version, files_in(root)) == (2, {"a": "2"})


@pytest.mark.parametrize("mode", ["push", "pull"])
@pytest.mark.thorough
def test_a_real_center_takes_back_and_purges_what_failed_its_health(edge, mode):
    words = "--mode", mode, "--label", "region=eu", "--health", "./probe"
    agent, source = edge.agent("n1", *words), edge.source({"probe": "#!/bin/sh\n"})
    (source / "probe").chmod(0o755)
    (source / "empty").mkdir()
    edge.config("publish", "app", source, "--where", "region=eu", "--wait")
    (source / "probe").write_text("#!/bin/sh\nexit 1 # s3cret\n")
    staged = "--where", "region=eu", "--stages", "100", "--bake", "5", "--wait"
    assert "health" in edge.config("publish", "app", source, *staged, code=1)
    until(lambda: files_in(agent.dir) == {"probe": "#!/bin/sh\n"})
    until(lambda: agent.log.count("is passing") >= 1 and edge.nodes()["n1"][0] == "applied")
    edge.config("purge", "app", 2, "--yes")
    until(lambda: "s3cret" not in str(files_in(agent.dir / ".onceward")))
    assert (agent.dir / "empty").is_dir()


@pytest.mark.parametrize("mode", ["push", "pull"])
@pytest.mark.thorough
def test_a_center_of_0_5_serves_this_agent(bare_edge, released, mode):
    port, store = free_port(), f"sqlite:///{bare_edge.database}"
    url = f"http://127.0.0.1:{port}"
    with released.command("center", "--port", port, "--store", store, **TOKENS):
        agent = bare_edge.in_memory(url=url, mode=mode, labels={"a": "1"}, health=lambda _: True)
        until(lambda: "has none for it" in agent._follower.why_empty())
        publish = "config", "publish", "app", bare_edge.source({"a": "1"}), "--wait"
        released.python("-m", "onceward", *publish, ONCEWARD_CENTER=url, ONCEWARD_TOKEN=ADMIN)
    assert agent.files == {"a": b"1"}
