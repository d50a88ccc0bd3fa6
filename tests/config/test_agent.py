"""The agent in Python, its callbacks, and its reconnections."""

import asyncio
import gc
import itertools
import logging
import runpy
import threading

import pytest

import onceward
from onceward.config import Agent
from onceward.config.node import connection, follower
from onceward.config.node import installer as installers
from tests.config.helpers import BAD, V1, V2, config
from tests.support.edge import NODE
from tests.support.scripted import Scripted, reply
from tests.support.servers import free_port
from tests.support.waiting import PATIENCE, auntil, until


def test_the_agent_in_python(edge, caplog):
    caplog.set_level(logging.DEBUG)
    calls = []

    def on_change(new):
        calls.append(new.version)
        if b"bad" in new.files["app.conf"]:
            raise ValueError(new.files["app.conf"])

    edge.publish(V1)
    with Agent("app", node="m1", on_change=on_change, center=edge.center.url, token=NODE) as agent:
        assert (agent.version, agent.files["app.conf"], calls) == (1, b"v1", [1])
        with pytest.raises(TypeError):
            agent.files["app.conf"] = b""
        with pytest.raises(onceward.ConfigurationError, match="running already"):
            agent.start()
        said = edge.publish({"app.conf": "bad-s3cret"}, "--wait", code=1)
        assert ("on_change raised ValueError" in said, agent.version) == (True, 1)
        edge.publish(V2, "--wait")
        assert (agent.config.version, calls) == (3, [1, 2, 1, 3])
    edge.settle(m1=("offline", 3))
    assert "s3cret" not in said + caplog.text + repr(agent.config)
    assert "djI=" not in caplog.text


@pytest.mark.parametrize("mode", ["push", "pull"])
async def test_the_async_agent_starts_from_its_folder_with_the_center_down(edge, mode):
    calls = []

    async def on_change(new):
        calls.append((new.version, asyncio.get_running_loop()))

    options = {"dir": edge.folder / "m1", "token": NODE, "on_change": on_change, "mode": mode}
    edge.publish(V1)
    async with onceward.aio.Agent("app", node="m1", center=edge.center.url, **options) as agent:
        edge.publish(V2)
        await auntil(lambda: agent.version == 2)
    edge.center.stop()
    async with onceward.aio.Agent("app", node="m1", center=edge.center.url, **options) as agent:
        assert agent.files == config(2, V2).files
    assert calls == [(version, asyncio.get_running_loop()) for version in (1, 2, 2)]


def test_a_callback_that_is_late_is_undone_after_it_returns(edge, caplog):
    gate, used = threading.Event(), []

    def on_change(new):
        if new.version == 2:
            gate.wait(PATIENCE)
        used.append(new.version)
        if new.version == 2:
            raise ValueError(new.files)

    agent = edge.in_memory(on_change=on_change, hook_timeout=1)
    edge.publish(V1, "--wait")
    assert "on_change timed out" in edge.publish(V2, "--wait", code=1)
    gate.set()
    until(lambda: len(used) == 3)
    assert (used, agent.version) == ([1, 2, 1], 1)
    agent.stop()
    gc.collect()
    assert "v2" not in caplog.text


def test_an_agent_without_a_version_says_why(edge):
    def why(agent):
        with pytest.raises(onceward.CenterUnavailable) as caught:
            agent.wait(0)
        return str(caught.value)

    cases = {
        "has none for it": edge.in_memory(name="unknown"),
        "answered 401": edge.in_memory(token="wrong"),
        "401: the token": edge.in_memory(token="wrong", mode="pull"),
        "is unavailable": edge.in_memory(url=f"http://127.0.0.1:{free_port()}"),
        "check returned False": edge.in_memory(check=lambda _: False),
    }
    edge.publish(V1)
    for words, agent in cases.items():
        until(lambda words=words, agent=agent: words in why(agent))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"node": ""}, "node's name"),
        ({"node": "a\nb"}, "node's name"),
        ({"mode": "poll"}, "mode is"),
        ({"heartbeat": 0.001}, "heartbeat is"),
        ({"token": ""}, "ONCEWARD_TOKEN"),
        ({"token": "s3cret\nx"}, "no header can carry"),
        ({"center": "localhost:8750"}, "is a URL"),
        ({"center": "http://user:s3cret@localhost"}, "is a URL"),
        ({"ca_file": "missing.pem"}, "CA file"),
        ({"file_mode": 640}, "octal"),
        ({"file_group": "no-such-group"}, "no group"),
        ({"on_change": "reload"}, "function"),
        ({"health": "true"}, "function"),
        ({"labels": "region=eu"}, "is a dict"),
        ({"labels": {"shard": 1}}, "is no label"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(onceward.OncewardError, match=cause) as caught:
        Agent("app", **{"node": "n", "token": "t"} | options)
    assert "s3cret" not in str(caught.value)


async def test_a_callback_may_meet_a_cancelled_task_or_stop_its_agent(edge):
    async def on_change(new):
        if new.version == 2:
            (worker := asyncio.create_task(asyncio.sleep(100))).cancel()
            await worker
        if new.version == 3:
            await agent.stop()

    edge.publish(V1)
    options = {"center": edge.center.url, "token": NODE, "on_change": on_change}
    async with onceward.aio.Agent("app", node="m1", **options) as agent:
        edge.publish(V2)
        await auntil(lambda: "on_change raised CancelledError" in str(edge.status()))
        edge.publish(BAD)
        await auntil(lambda: edge.nodes()["m1"][0] == "offline")
    assert agent.version == 3


@pytest.mark.parametrize("mode", ["push", "pull"])
@pytest.mark.thorough("pull")
def test_an_agent_outlasts_any_answer_and_says_what_is_wrong(edge, caplog, mode):
    caplog.set_level(logging.INFO)
    gateway = edge.stack.enter_context(Scripted())
    answers = itertools.cycle([reply(502, b"<html>"), reply(200, b"[" * 99), b"junk\r\n\r\n"])
    gateway.usual = lambda _: next(answers)
    edge.in_memory(url=gateway.url, mode=mode)
    edge.in_memory(url=f"{edge.center.url}/prefix", mode=mode)
    edge.in_memory(name="misspelt", mode=mode)
    until(lambda: len(gateway.requests) > 3)
    for words in ("status 502", "no such path", "no version of misspelt"):
        until(lambda words=words: words in caplog.text)


def test_early_in_an_outage_a_try_and_its_random_pause_fit_in_five_seconds():
    timeout, schedule = follower._EARLY_TRIES
    pauses = [schedule.pause_after(failures) for failures in range(1, 200)]
    assert (timeout + max(pauses) < 5, len(set(pauses)) > 100) == (True, True)
    assert follower._EARLY_OUTAGE_SECONDS >= 10


def test_a_callback_that_fails_on_going_back_is_called_again(edge, monkeypatch):
    def on_change(new):
        calls.append(new.version)
        if 1 < len(calls) < 5:
            raise ConnectionError

    calls = []
    monkeypatch.setattr(installers, "_RELOAD_RETRY_PAUSE", 0.1)
    edge.in_memory(on_change=on_change)
    edge.publish(V1, "--wait")
    edge.publish(V2, "--wait", code=1)
    until(lambda: edge.status()["nodes"][0]["error"] == "on_change raised ConnectionError")
    assert calls == [1, 2, 1, 1, 1]


def test_a_websockets_whose_redirects_we_cannot_turn_off_is_refused(monkeypatch):
    monkeypatch.delattr("websockets.asyncio.client.connect.process_redirect")
    with pytest.raises(ImportError, match="this version of websockets"):
        runpy.run_path(connection.__file__)
