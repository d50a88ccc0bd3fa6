"""What the commands print, and who may do what."""

import json
import logging
import os
import pty
import signal
import sqlite3
import stat
import subprocess
import sys
import threading

import pytest
from websockets.exceptions import InvalidStatus

from onceward.config.access import Access
from onceward.config.publishing import waiting
from onceward.config.publishing.client import AdminClient
from tests.support.edge import ADMIN, NODE, TOKENS, files_in
from tests.support.relay import Relay
from tests.support.scripted import Scripted, reply
from tests.support.servers import certificate, free_port, program
from tests.support.waiting import until

V1, V2 = {"app.conf": "v1\n"}, {"app.conf": "v2\n"}
READS = ["/config", "/configs", "/config/status", "/config/history"]
CHANGES = [f"/config/{verb}" for verb in ("publish", "rollback", "promote", "forget")]


def test_status_history_list_and_diff(edge):
    assert "no configs yet" in edge.config("list")
    for verb in ("status", "history", "diff", "rollback", "promote"):
        assert "no config named app" in edge.config(verb, "app", code=1)
    edge.in_memory("edge-1")
    edge.publish({"a": "one\ntwo\n", "gone": "x", "bin": b"\0"}, "-m", "first\n\x1b[2J")
    assert "no earlier version" in edge.config("rollback", "app", code=1)
    files = {"a": "one\n\x1b[2Jtwo\r\n", "new": "", "bin": b"\0\1"}
    said = json.loads(edge.publish(files, "--wait", "--json"))
    assert (said["version"], said["changed"], said["error"]) == (2, True, None)

    status = json.loads(edge.config("status", "app", "--json"))
    assert {"version": 2, "events": []}.items() <= status.items()
    wanted = {"node": "edge-1", "ack_version": 2, "state": "applied"}
    assert wanted.items() <= status["nodes"][0].items()
    assert edge.config("status", "app").splitlines() == [
        *("app: version 2", "1 applied, 0 pending, 0 rejected, 0 offline", ""),
        *("NODE    STATE    RUNS  DUE  NOTE", "edge-1  applied  2     2"),
    ]
    assert edge.config("list").splitlines()[1].split() == ["app", "2", "1", "0", "0", "0"]
    assert edge.config("history", "app").splitlines()[2].endswith(r"first \x1b[2J")
    assert len(edge.config("history", "app", "--limit", 1).splitlines()) == 2
    assert edge.config("diff", "app").splitlines() == [
        *("--- 1/a", "+++ 2/a", "@@ -1,2 +1,2 @@", " one", "-two", r"+\x1b[2Jtwo\r"),
        "Binary files 1/bin and 2/bin differ",
        *("--- 1/gone", "+++ /dev/null", "@@ -1,1 +0,0 @@", "-x", "\\ No newline at end of file"),
        *("--- /dev/null", "+++ 2/new"),
    ]
    assert "+one" in edge.config("diff", "app", 0, 1)
    assert "are the same" in edge.config("diff", "app", 2, 2)


def test_a_nodes_words_cannot_steer_the_terminal(edge):
    edge.publish(V1)
    node = edge.socket()
    node.exchange(rejected=node.exchange()["offer"], reason="\x1b[2J\nno\0", heartbeat=True)
    assert edge.config("status", "app").endswith("\\x1b[2J\\x0ano\\x00\n")
    node.socket.send("{]")
    with pytest.raises(Exception, match="not a report"):
        node.hear()


def test_wait_fails_with_no_node_and_names_those_that_are_behind(edge, monkeypatch):
    monkeypatch.setattr(waiting, "_TIME_TO_CONNECT", 0)
    assert "no node is online" in edge.publish(V1, "--wait", code=1)
    edge.in_memory("good").wait()
    gone = edge.in_memory("gone")
    edge.settle(gone=("applied", 1))
    gone.stop()
    assert "1 offline node will get it" in edge.publish(V2, "--wait")
    edge.socket("mute").exchange()
    said = edge.publish(V2, "--wait", "--timeout", 0.2, code=1)
    assert ("mute  pending" in said, "1 of 2 online nodes" in said) == (True, True)


def test_wait_ends_when_a_newer_version_comes(edge):
    node = edge.socket()
    node.exchange(heartbeat=True)

    def overtake():
        node.hear()
        edge.http("POST", "/config/publish", body={"files": {"a": ""}})

    threading.Thread(target=overtake).start()
    assert "version 2 took its place" in edge.publish(V1, "--wait", code=1)


@pytest.mark.thorough
def test_wait_draws_a_bar_on_a_terminal(edge):
    edge.socket().exchange(heartbeat=True)
    ours, theirs = pty.openpty()
    words = "config", "publish", "app", edge.source(V1), "--wait", "--timeout", "0.5"
    environment = os.environ | {"ONCEWARD_CENTER": edge.center.url, "ONCEWARD_TOKEN": ADMIN}
    command = [sys.executable, "-m", "onceward", *words]
    subprocess.run(command, env=environment | {"TERM": "xterm"}, stderr=theirs, check=False)
    assert b"0/1" in os.read(ours, 1 << 16)


def test_bad_files_publish_nothing_and_no_check_skips_only_the_parsers(edge):
    assert "a.json, line 2" in edge.publish({"a.json": "{\n,}"}, code=1)
    assert "no files" in edge.publish({}, "--no-check", code=1)
    assert "No such file" in edge.config("publish", "app", "missing\x1b", code=1)
    assert "percentage" in edge.publish(V1, "--canary", "nan", code=2)
    assert "config's name" in edge.publish(V1, name=" app", code=1)
    for body in ({"files": {}}, {"files": {"../a": ""}}, {"files": {"a": ""}, "canery": 1}, [1]):
        assert edge.http("POST", "/config/publish", body=body).status_code == 400
    assert "Published version 1" in edge.publish({"a.json": "{\n,}"}, "--no-check")


def test_a_body_over_the_limit_is_refused_before_it_is_read(edge):
    words = "-H", f"Authorization: Bearer {ADMIN}", "-H", "Content-Length: 999999999", "-d", "{"
    curl = [program("curl"), "-s", "--noproxy", "*", "-m", "20", *words]
    assert b"too large" in subprocess.check_output(
        [*curl, f"{edge.center.url}/config/publish?name=a"]
    )


def test_who_may_do_what(edge):
    def codes(token, method, paths):
        return {edge.http(method, path, token=token, body={}).status_code for path in paths}

    edge.publish(V1)
    assert codes(None, "GET", ["/healthz"]) == codes(NODE, "GET", READS) == {200}
    assert codes(NODE, "POST", CHANGES) == codes(NODE, "GET", ["/config/diff"]) == {403}
    for token in (None, "wrong", ADMIN[:-1], ADMIN + "x"):
        assert (
            codes(token, "GET", [*READS, "/config/diff"]) == codes(token, "POST", CHANGES) == {401}
        )
        with pytest.raises(InvalidStatus, match="401"):
            edge.socket(token=token)
    latin = {"Authorization": b"Bearer \xe9"}
    assert edge.http("GET", "/config", token=None, headers=latin).status_code == 401
    assert "403" in edge.publish(V2, token=NODE, code=1)
    assert (edge.nodes(), edge.center.log.count("\n")) == ({}, 1)


def test_tokens_are_made_kept_private_and_used_again(bare_edge):
    center = bare_edge.start_center(environment={}, prepare=no_umask)
    file = bare_edge.folder / "center.tokens"
    kept = dict(line.split("=") for line in file.read_text().splitlines())
    assert (str(file) in center.log, set(kept)) == (True, set(TOKENS))
    assert not any(token in center.log for token in kept.values())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (file, bare_edge.database)} == {0o600}
    center.stop(signal.SIGINT)
    file.chmod(0o644)
    center.start()
    bare_edge.publish(V1, token=kept["ONCEWARD_ADMIN_TOKEN"])
    assert bare_edge.in_memory(token=kept["ONCEWARD_NODE_TOKEN"]).wait().version == 1
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    said = bare_edge.config("publish", "app", file, token=kept["ONCEWARD_ADMIN_TOKEN"], code=1)
    assert "center.tokens holds your token" in said


def no_umask():
    os.umask(0)


@pytest.mark.parametrize(
    ("words", "environment", "cause"),
    [
        ((), {"ONCEWARD_NODE_TOKEN": ADMIN}, "any node could publish"),
        (("--store", "redis://127.0.0.1:1"), {}, "cannot keep any"),
        (("--store", "sqlite:///missing/x.db"), {}, "unavailable"),
        (("--host", "0.0.0.0"), {}, "--behind-tls-proxy"),
        (("--tls-cert", "missing.pem"), {}, "TLS certificate"),
    ],
)
def test_a_center_that_cannot_start_says_why(bare_edge, words, environment, cause):
    center = bare_edge.run("center", "--port", 0, *words, environment=TOKENS | environment)
    assert (center.exit_code(), cause in center.log, "Traceback" in center.log) == (1, True, False)


def log_everything():
    logging.basicConfig(level=logging.DEBUG)


def test_over_tls_with_neither_a_token_nor_a_file_in_any_log(bare_edge, monkeypatch):
    edge, pem = bare_edge, certificate(bare_edge.folder)
    center = edge.start_center(None, "--tls-cert", pem, prepare=log_everything)
    doubter = edge.agent("doubter")
    trust = {"prepare": log_everything, "ONCEWARD_CA_FILE": str(pem)}
    agents = [edge.agent(mode, "--mode", mode, **trust) for mode in ("push", "pull")]
    monkeypatch.setenv("ONCEWARD_CA_FILE", str(pem))
    edge.publish({"a": "s3cret"})
    until(lambda: all(files_in(agent.dir) == {"a": "s3cret"} for agent in agents))
    until(lambda: "CERTIFICATE_VERIFY_FAILED" in doubter.log)
    assert "set $ONCEWARD_CA_FILE" in doubter.log
    logs = "".join(process.log for process in (center, doubter, *agents))
    assert ("DEBUG" in logs, "s3cret" in logs, "czNjcmV0" in logs) == (True, False, False)


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_a_redirect_does_not_take_an_agent_elsewhere(bare_edge, caplog, mode):
    other, center = (bare_edge.stack.enter_context(Scripted()) for _ in range(2))
    where = other.url.replace("http", "ws") if mode == "push" else other.url
    center.usual = lambda _: reply(307, b"", Location=where)
    bare_edge.in_memory(url=center.url, mode=mode)
    until(lambda: "status 307" in caplog.text)
    assert other.requests == []


def test_the_environments_proxy_only_tunnels(monkeypatch):
    proxy = f"http://127.0.0.1:{free_port()}"
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, proxy)
    monkeypatch.setenv("no_proxy", "near.test")
    centers = ["https://far.test", "http://far.test", "https://near.test", "https://127.0.0.1"]
    assert [Access(center, "t").proxy for center in centers] == [proxy, None, None, None]


@pytest.mark.thorough
def test_the_demo(command):
    assert "All 1,000 nodes hold the newest" in command("demo", "config")


@pytest.mark.parametrize("mode", ["push", "pull"])
@pytest.mark.thorough("pull")
def test_wait_fails_if_the_version_kills_a_node(edge, mode):
    hook = (
        "if grep -q v2 app.conf; then until test -e ../go; do sleep 0.02; done; kill -9 $PPID; fi"
    )
    edge.agent("n1", "--mode", mode, "--reload", hook, "--heartbeat", 60 if mode == "push" else 0.3)
    edge.in_memory()
    edge.publish(V1)
    edge.settle(n1=("applied", 1), m1=("applied", 1))
    edge.publish(V2)
    until(lambda: edge.status()["nodes"][1]["last_word"] == "applying")
    (edge.folder / "go").touch()
    edge.settle(n1=("offline", 1), m1=("applied", 2))
    with AdminClient(Access(edge.center.url, ADMIN)) as client:
        progress = waiting.Progress(client.status("app"), 2)
    assert (progress.is_final(9), "1 of its nodes went offline" in progress.failure) == (
        False,
        True,
    )
    assert "silent while applying" in edge.config("status", "app")
    assert "1 offline node will get it" in edge.publish(V1, "--wait")


def test_a_puller_that_downloads_for_long_goes_on_reporting(edge):
    def get(**query):
        return edge.http("GET", "/config", node="n", hash="", **query).json()

    edge.publish({"large": os.urandom(100_000)})
    assert (get(notice=True)["type"], get()["type"]) == ("fetch", "update")
    relay = edge.stack.enter_context(Relay(edge.center.port))
    relay.lose_reply_to(b"ack=false")
    agent = edge.in_memory(url=f"http://127.0.0.1:{relay.port}", mode="pull")
    assert (agent.wait().version, relay.sprung.is_set()) == (1, True)
    assert any(b"applying=1." in request for request in relay.requests)


def test_wait_gives_nodes_time_to_find_a_center_that_has_just_returned(edge):
    edge.publish(V1)
    edge.socket("away").exchange()
    edge.settle(away=("pending", 0))
    edge.center.stop()
    with sqlite3.connect(edge.database) as db:  # as after a long outage
        db.execute("UPDATE onceward_config_nodes SET online_until = heard_at")
    edge.center.start()
    edge.in_memory()
    edge.settle(m1=("applied", 1), away=("offline", 0))
    with AdminClient(Access(edge.center.url, ADMIN)) as client:
        assert not waiting.Progress(client.status("app"), 1).is_final(99)


def test_the_timeout_bounds_a_wait_on_a_hung_center(edge, monkeypatch):
    def freeze():
        node.hear()
        until(lambda: polls)
        edge.center.send(signal.SIGSTOP)

    def counted(self, *more):
        polls.append(1)
        return usual(self, *more)

    node, polls, usual = edge.socket(), [], AdminClient.brief_status
    monkeypatch.setattr(AdminClient, "brief_status", counted)
    monkeypatch.setattr(waiting, "_MIN_TRY", 0.2)
    node.exchange(heartbeat=True)
    threading.Thread(target=freeze).start()
    said = edge.publish(V1, "--wait", "--timeout", 1.5, "--json", code=1)
    assert ('"version": 1' in said, "published, but not confirmed" in said) == (True, True)


def test_a_report_needs_its_hash(edge):
    assert edge.http("GET", "/config", node="n", since_version=1, hash="").status_code == 400
    with pytest.raises(Exception, match="both a version and its hash"):
        edge.socket().exchange(version=1)
