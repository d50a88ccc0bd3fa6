"""The config pages work as written, with a real nginx."""

import base64
import hashlib
import os
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.edge import ADMIN, NODE
from tests.support.nginx import in_front_of
from tests.support.servers import certificate, end_daemon, free_port
from tests.support.waiting import until
from tests.test_docs import ROOT, blocks


def test_nginx_in_five_minutes(tmp_path, stack, nginx):
    port, site = free_port(), free_port()
    center, agent, *operator = (
        block.replace("8080", str(site)) for block in blocks(ROOT / "docs/how-to/config.md", "sh")
    )
    path = f"{Path(sys.executable).parent}:{nginx.parent}:{os.environ['PATH']}"
    facts = {"PATH": path, "ONCEWARD_CENTER": f"http://127.0.0.1:{port}", "no_proxy": "*"}
    options = {"cwd": tmp_path, "env": os.environ | facts, "shell": True, "text": True}

    def start(line, **more):
        process = subprocess.Popen(line, start_new_session=True, **options, **more)
        stack.enter_context(process)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
        return process

    stack.callback(end_daemon, tmp_path / "live/nginx.pid")
    assert "Tokens" in start(f"{center.strip()} --port {port}", stdout=-1).stdout.readline()
    assert "Following" in start(agent, stderr=-1).stderr.readline()
    said = subprocess.check_output("set -e\n" + "".join(operator), **options)
    assert (said.count("hello\n"), said.count("Applied on 1 node")) == (2, 2)
    assert "the check hook exited with 1" in said


def test_replicas_behind_the_proxy_in_the_docs(bare_edge, new_store, nginx, monkeypatch):
    edge, store = bare_edge, new_store("postgresql")
    centers = [edge.start_center(store) for _ in range(2)]
    url, pem = in_front_of(edge, nginx, centers)
    monkeypatch.setenv("ONCEWARD_CA_FILE", str(pem))
    agents = [edge.in_memory(f"n{n}", url, mode=["push", "pull"][n % 2]) for n in range(4)]
    until(lambda: len(edge.nodes()) == 4)
    edge.publish({"large": os.urandom(200_000)}, "--wait", url=url)
    centers[0].kill()
    assert "Applied on 4 nodes" in edge.publish({"a": "2"}, "--wait", url=url)
    assert [agent.files for agent in agents] == [{"a": b"2"}] * 4
    trust = ssl.create_default_context(cafile=pem)
    with httpx.Client(verify=trust, trust_env=False, follow_redirects=True) as browser:
        assert "status?name=app" in browser.post(f"{url}/login", data={"token": ADMIN}).text


@pytest.mark.thorough
def test_the_production_set_up(bare_edge, monkeypatch):
    edge, port, pem = bare_edge, free_port(), certificate(bare_edge.folder)
    center, operator = blocks(ROOT / "docs/how-to/config-center.md", "sh")
    url, path = f"https://127.0.0.1:{port}", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    monkeypatch.setenv("ONCEWARD_CA_FILE", str(pem))
    environment = os.environ | {"PATH": path}
    operator = operator.replace("https://config.example.com:8750", url)
    options = {"cwd": edge.folder, "env": environment, "shell": True, "text": True}
    line = center.replace("--host 0.0.0.0", f"--port {port}")
    process = subprocess.Popen(line, stdout=-1, start_new_session=True, **options)
    edge.stack.enter_context(process)
    edge.stack.callback(os.killpg, process.pid, signal.SIGKILL)
    assert "Listening" in process.stdout.readline()
    assert "deploy-ci" in subprocess.check_output(f"set -e\n{operator}", **options)
    nodes, ci = ((edge.folder / f"{name}.token").read_text() for name in ("web-nodes", "deploy-ci"))
    edge.publish({"a": "1"}, name="web", url=url, token=ci)
    assert edge.in_memory(url=url, name="web", token=nodes).wait().files == {"a": b"1"}


@pytest.mark.thorough
def test_the_rollouts_page(bare_edge):
    edge = bare_edge
    agents, *operator = blocks(ROOT / "docs/how-to/config-rollouts.md", "sh")
    center = edge.start_center()
    (edge.folder / "onceward.tokens").write_text(
        f"ONCEWARD_ADMIN_TOKEN={ADMIN}\nONCEWARD_NODE_TOKEN={NODE}\n"
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "ONCEWARD_CENTER": center.url}
    options = {"cwd": edge.folder, "env": environment, "shell": True, "text": True}
    line = agents.replace("--label", "--heartbeat 0.5 --label") + "wait"
    process = edge.stack.enter_context(subprocess.Popen(line, start_new_session=True, **options))
    edge.stack.callback(os.killpg, process.pid, signal.SIGKILL)
    until(lambda: len(edge.http("GET", "/config/status", name="shop").json().get("nodes", ())) == 4)
    script = "set -e\n" + "".join(operator).replace("--bake 5s", "--bake 1s")
    assert subprocess.check_output(script, **options).count("It was rolled back") == 1
    files = [file.read_text() for file in sorted(edge.folder.glob("??-?/app.conf"))]
    assert files == ["four, for Europe\n"] * 2 + ["three\n"] * 2


def test_the_python_example(edge):
    source = "".join(blocks(ROOT / "docs/reference/config-agent.md", "py"))
    edge.publish({"limits.json": '{"rate": 7}'}, name="gateway")
    environment = os.environ | {"ONCEWARD_CENTER": edge.center.url, "ONCEWARD_TOKEN": NODE}
    source += "import sys; assert 'sqlalchemy' not in sys.modules"
    said = subprocess.check_output([sys.executable, "-c", source], env=environment, cwd=edge.folder)
    assert said == b"1 7\n1 7\n"


def test_an_agent_written_from_the_protocol_page_alone(edge):
    def piece(path, each):
        return base64.b64decode(each) if isinstance(each, str) else held[path][each[0] :][: each[1]]

    held, node, text = {}, edge.socket(), b"".join(b"%d\n" % n for n in range(999))
    node.say()
    for files in ({"é": text, "z": b"", "gone": b"x"}, {"é": text.replace(b"500", b"!"), "z": b""}):
        edge.publish(files)
        update = node.hear()
        new = {path: held[path] for path in held if path not in update["deleted"]}
        for path, change in update["files"].items():
            pieces = change["patch"] if "patch" in change else [change["data"]]
            new[path] = b"".join(piece(path, each) for each in pieces)
        listed = [
            f"{hashlib.sha256(new[p]).hexdigest()}  {p}\n" for p in sorted(new, key=str.encode)
        ]
        assert (new, hashlib.sha256("".join(listed).encode()).hexdigest()) == (
            files,
            update["hash"],
        )
        held = new
        node.exchange(version=update["version"], hash=update["hash"], heartbeat=True)
    assert ("patch" in update["files"]["é"], edge.nodes()) == (True, {"raw": ("applied", 2)})
