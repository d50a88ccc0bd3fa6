"""Many processes on one host: `Folder`, and an `Agent` that a fork has inherited."""

import asyncio
import contextlib
import contextvars
import ctypes
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from unittest import mock

import httpx
import pytest

import onceward
from onceward.config import Agent, Folder
from onceward.config.node.hooks import CallbackHooks, Rejection
from tests.config.helpers import config, install, running
from tests.support import processes
from tests.support.edge import NODE
from tests.support.servers import free_port
from tests.support.waiting import until


def test_a_folder_follows_the_live_version_and_is_cheap_to_ask(tmp_path):
    async def reload(config):
        during.append(folder.json("a.json"))
        await usual(config)

    folder, during = Folder(root := tmp_path / "dir"), []
    with pytest.raises(onceward.CenterUnavailable, match="no agent has run"):
        folder.json("a.json")
    with running(root) as node:
        node.install(config(1, {"a.json": "[0]"}), fails=True)
        with pytest.raises(onceward.CenterUnavailable, match="applied none"):
            folder.json("a.json")
        assert folder.version == 0
        usual, node.service.reload = node.service.reload, reload
        node.install(first := config(1, {"a.json": "\ufeff[1]", "d/b": "s3cret"}))
        node.install(config(2, {"a.json": "[2]"}), fails=True)
    assert (during, folder.version, folder.config) == ([[1], [2], [1]], 1, first)
    folder.json("a.json").append("spoilt")
    with mock.patch("os.scandir") as scandir:
        assert (folder.json("a.json"), scandir.called) == ([1], False)
    assert pickle.loads(pickle.dumps(folder)).files == first.files
    with pytest.raises(onceward.NotFound, match="no file 'c'"):
        folder.json("c")
    with pytest.raises(onceward.InvalidConfig, match=r"d/b of version 1 is not JSON, at line 1$"):
        folder.json("d/b")


def numbered(version):
    return config(version, {f"d{n}/f{(n + version) % 9}": str(version) for n in range(5)})


def switch_often(root, count):
    os.fsync = lambda _: None
    with running(root) as node:
        for version in range(2, count + 1):
            node.installer.note_purge(version * (version % 2))
            node.install(numbered(version), fails=version % 7 == 0)


@pytest.mark.thorough
def test_each_read_is_of_one_whole_version_while_versions_come_and_go(tmp_path):
    install(root := tmp_path / "dir", numbered(1))
    seen = set()
    with (
        processes.child(switch_often, root, 80) as agent,
        mock.patch.object(Folder, "_read_record", return_value=None),  # as for another user
    ):
        while agent.is_alive():
            read = Folder(root).config
            assert read == numbered(read.version)
            seen.add(read.version)
        assert (agent.exitcode, len(seen) > 10) == (0, True)


def serve_from_a_fork(pipe, kind, options):
    """Start an agent, and fork a worker that evaluates what the test sends."""

    def work():
        if not os.fork():
            with contextlib.suppress(EOFError):
                while True:
                    source = pipe.recv()
                    try:
                        pipe.send(eval(source, {"agent": agent, "run": asyncio.run}))
                    except onceward.OncewardError as error:
                        pipe.send(str(error))
            os._exit(0)

    async def main():
        await (await agent.start()).wait()
        await asyncio.sleep(0.1)  # so that a long poll is open
        work()
        await asyncio.Event().wait()

    options |= {"on_change": lambda _: None} if options.pop("on_change", False) else {}
    agent = (Agent if kind == "sync" else onceward.aio.Agent)("app", node="m1", **options)
    if kind == "aio":
        asyncio.run(main())
    agent.start().wait()
    work()
    threading.Event().wait()


@pytest.fixture
def forked(edge):
    def start(kind, heartbeat=0.3, **options):
        def ask(source):
            ours.send(source)
            return ours.recv()

        ours, theirs = multiprocessing.Pipe()
        edge.stack.callback(ours.close)
        options |= {"center": edge.center.url, "token": NODE, "heartbeat": heartbeat}
        parent = edge.stack.enter_context(processes.child(serve_from_a_fork, theirs, kind, options))
        assert ask("1") == 1
        return parent, ask

    edge.publish({"a": "1"})
    return start


@pytest.mark.parametrize(("kind", "mode"), [("sync", "push"), ("aio", "pull")])
@pytest.mark.thorough("aio")
def test_an_inherited_agent_reads_its_folder_and_holds_nothing_open(edge, forked, kind, mode):
    parent, ask = forked(kind, heartbeat=100, dir=edge.folder / "m1", mode=mode)
    edge.publish({"a": "2"}, "--wait")
    assert ask("agent.version, agent.files['a']") == (2, b"2")
    assert ask("agent.wait().version" if kind == "sync" else "run(agent.wait()).version") == 2
    os.kill(parent.pid, 9)
    edge.settle(m1=("offline", 2))
    until(lambda: not parent.is_alive())
    assert "has exited" in ask("agent.version")  # as in a program that has made itself a daemon
    assert install(edge.folder / "m1").applied.version == 2


@pytest.mark.parametrize("kind", ["sync", "aio"])
@pytest.mark.thorough("aio")
def test_a_worker_that_on_change_cannot_reach_is_never_silently_stale(edge, forked, kind):
    _, ask = forked(kind, dir=edge.folder / "m1", on_change=True)
    calling = "{}" if kind == "sync" else "run({})"
    for source in ("agent.version", "agent.files", calling.format("agent.start()")):
        assert "after the fork" in ask(source)
    edge.settle(m1=("applied", 1))
    edge.publish({"a": "2"})
    edge.settle(m1=("pending", 2))
    assert "forked before it" in edge.status()["nodes"][0]["error"]
    assert ask(calling.format("agent.stop()")) is None
    edge.settle(m1=("applied", 2))


def fork_during_on_change(is_inside):
    def fork():
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)

    async def on_change(_):
        if is_inside:
            fork()
        else:  # as a server does that replaces a worker just then
            contextvars.Context().run(fork)

    reader, writer = os.pipe()
    hooks = CallbackHooks(None, on_change, None, 30)
    hooks.open("app")
    asyncio.run(hooks.reload(version := config(1, {"a": "1"})))
    assert bool(hooks.trouble(version)) != is_inside


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_worker_forked_while_on_change_runs_is_stale_unless_that_forked_it(is_inside):
    assert processes.exit_code(fork_during_on_change, is_inside) == 0


def fork_during_a_failing_on_change():
    async def on_change(given):
        if given.version == 2:
            if not contextvars.Context().run(os.fork):
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
            raise ValueError

    reader, writer = os.pipe()
    hooks = CallbackHooks(None, on_change, None, 30)
    hooks.open("app")
    asyncio.run(hooks.reload(good := config(1, {"a": "1"})))
    with pytest.raises(Rejection):
        asyncio.run(hooks.reload(config(2, {"a": "2"})))
    asyncio.run(hooks.reload(good))
    assert hooks.trouble(good)


def test_a_worker_that_may_hold_part_of_a_rejected_version_is_stale():
    assert processes.exit_code(fork_during_a_failing_on_change) == 0


def fork_from_c(options):
    with Agent("app", node="m1", **options) as agent:
        if not (pid := ctypes.PyDLL(None).fork()):
            try:
                os._exit(agent.version)
            except onceward.ConfigurationError:
                os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.thorough
def test_an_agent_notices_a_fork_that_python_was_not_told_of(edge):
    edge.publish({"a": "1"})
    assert processes.exit_code(fork_from_c, {"center": edge.center.url, "token": NODE}) == 0


def fork_from_c_with_on_change(tells_child, how_it_ends):
    (commands, tell), (hear, replies) = os.pipe(), os.pipe()
    hooks = CallbackHooks(None, lambda _: None, None, 30)
    hooks.open("app")
    asyncio.run(hooks.reload(first := config(1, {"a": "1"})))
    if not (pid := ctypes.PyDLL(None).fork()):
        if tells_child:
            ctypes.pythonapi.PyOS_AfterFork_Child()
        os.close(tell)
        os.write(replies, b".")
        os.read(commands, 1)
        if how_it_ends == "own agent":
            CallbackHooks(None, lambda _: None, None, 30).open("app")
            os.write(replies, b".")
            os.read(commands, 1)
        os._exit(0)
    os.read(hear, 1)
    assert not hooks.trouble(first)
    asyncio.run(hooks.reload(second := config(2, {"a": "2"})))
    assert "forked before it" in hooks.trouble(second)
    os.write(tell, b".")
    os.read(hear, 1) if how_it_ends == "own agent" else os.waitpid(pid, 0)
    assert not hooks.trouble(second)


@pytest.mark.parametrize(("tells_child", "how_it_ends"), [(False, "own agent"), (True, "exit")])
def test_a_worker_forked_from_c_is_never_silently_stale(tells_child, how_it_ends):
    if tells_child and sys.version_info >= (3, 14):
        pytest.skip("this Python aborts if it is told of a fork only afterwards")
    assert processes.exit_code(fork_from_c_with_on_change, tells_child, how_it_ends) == 0


def fork_for_other_work(options):
    with (
        Agent("app", node="m1", on_change=lambda _: None, **options),
        multiprocessing.get_context("fork").Pool(1) as pool,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=os.getpid),
    ):
        print("forked", pool.apply(abs, [-1]), flush=True)
        sys.stdin.read()


@pytest.mark.thorough
def test_forks_for_other_work_do_not_hold_a_version_up(edge):
    edge.publish({"a": "1"})
    options = {"center": edge.center.url, "token": NODE}
    source = f"from {__name__} import *; fork_for_other_work({options})"
    with subprocess.Popen(
        [sys.executable, "-c", source], stdin=-1, stdout=-1, stderr=-1
    ) as program:
        assert program.stdout.readline() == b"forked 1\n"
        edge.publish({"a": "2"}, "--wait")
        assert program.communicate()[1].count(b"Version 2 is in use only here") == 1


APP = """
from onceward.config import Agent, Folder

limits = {}
agent = Agent("app", node="web", heartbeat=0.3, %s).start()
agent.wait()

def app(environ, start_response):
    try:
        body = %s
    except Exception as error:
        body = str(error).encode()
    start_response("200 OK", [])
    return [body]
"""


@pytest.mark.parametrize(
    ("options", "read", "state", "answer"),
    [
        ("dir='live'", "agent.files['a']", "applied", "2"),
        ("dir='live'", "Folder('live').files['a']", "applied", "2"),
        ("", "agent.files['a']", "applied", "gunicorn --preload"),
        ("on_change=lambda new: limits.update(new.files)", "limits['a']", "pending", "1"),
    ],
    ids=["dir", "folder", "memory", "global"],
)
@pytest.mark.thorough
def test_under_gunicorn_with_preload(edge, options, read, state, answer):
    def get():
        with contextlib.suppress(httpx.TransportError):
            return edge.client.get(f"http://{address}").text

    edge.publish({"a": "1"})
    (edge.folder / "site_app.py").write_text(APP % (options, read))
    address, variables = f"127.0.0.1:{free_port()}", {"ONCEWARD_CENTER": edge.center.url}
    words = "--preload", "--workers", "2", "--bind", address, "--no-control-socket", "site_app:app"
    environment = os.environ | variables | {"ONCEWARD_TOKEN": NODE}
    server = subprocess.Popen(
        [sys.executable, "-m", "gunicorn", *words], cwd=edge.folder, env=environment
    )
    edge.stack.enter_context(server)
    edge.stack.callback(server.terminate)
    until(get)
    edge.publish({"a": "2"})
    edge.settle(web=(state, 2))
    assert all(answer in get() for _ in range(10))
