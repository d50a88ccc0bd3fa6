"""The agent's check and reload hooks."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.config.helpers import BAD, V1, V2, config, install
from tests.support.edge import files_in, lines
from tests.support.waiting import until


def test_check_runs_among_the_staged_files_and_reload_among_the_live_ones(edge):
    log = edge.folder / "seen"
    check = (
        f'echo check $(cat app.conf) $(cat "$ONCEWARD_DIR/app.conf") >> {log}; echo x > app.conf'
    )
    reload = f"echo reload $(cat app.conf) $ONCEWARD_NODE$ONCEWARD_TOKEN >> {log}"
    agent = edge.agent("n1", "--check", check, "--reload", f"{reload}; ! grep bad app.conf")
    edge.publish(V1, "--wait")
    said = edge.publish({"app.conf": "bad-s3cret", "extra": "x"}, "--wait", code=1)
    assert log.read_text().splitlines() == [
        *("check v1", "reload v1 n1"),
        *("check bad-s3cret v1", "reload bad-s3cret n1", "reload v1 n1"),
    ]
    assert ("the reload hook exited with 1" in said, files_in(agent.dir)) == (True, V1)
    assert "s3cret" in agent.log
    assert "s3cret" not in said + edge.center.log + str(edge.status())


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"


def test_a_hook_that_outlasts_its_limit_is_ended_with_its_children(edge):
    hook = "if grep -q bad app.conf; then trap '' TERM; sleep 100 & echo $! > ../pid; wait; fi"
    agent = edge.agent("n1", "--reload", hook, "--hook-timeout", 1.5)
    edge.publish(V1, "--wait")
    assert "the reload hook timed out after 1.5 s" in edge.publish(BAD, "--wait", code=1)
    until(lambda: not is_running(*lines(edge.folder / "pid")))
    assert files_in(agent.dir) == V1


def test_a_daemon_that_a_hook_starts_lives_on(edge):
    edge.agent("n1", "--reload", "sleep 60 & echo $! > ../pid")
    edge.publish(V1, "--wait")
    (pid,) = lines(edge.folder / "pid")
    assert is_running(pid)
    os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
@pytest.mark.thorough("term")
def test_a_version_whose_reload_was_cut_short_is_neither_acknowledged_nor_rejected(edge, number):
    wait = "while test -e ../hold; do sleep 0.02; done"
    agent = edge.agent("n1", "--reload", f"cat app.conf >> ../ran; echo >> ../ran; {wait}")
    edge.publish(V1, "--wait")
    (edge.folder / "hold").touch()
    edge.publish(V2)
    until(lambda: lines(edge.folder / "ran") == ["v1", "v2"])
    agent.stop(number)
    (edge.folder / "hold").unlink()
    assert files_in(agent.dir) == (V1 if number == signal.SIGTERM else V2)
    edge.settle(n1=("offline", 1))
    agent.start()
    edge.settle(n1=("applied", 2))
    assert (lines(edge.folder / "ran")[-1], files_in(agent.dir)) == ("v2", V2)


def test_a_rejection_ends_when_the_hooks_are_changed(edge):
    agent = edge.agent("n1", "--check", "false")
    edge.publish(V1, "--wait", code=1)
    agent.stop()
    edge.agent("n1", "--check", "true")
    edge.settle(n1=("applied", 1))


def test_a_reload_that_failed_on_going_back_stays_owed(tmp_path):
    install(root := tmp_path / "dir", config(1, V1))
    assert "last version restored, no" in install(root, config(2, V2), failing=[1, 2]).trouble
    root.with_suffix(".loaded").unlink()
    assert (install(root).trouble, root.with_suffix(".loaded").exists()) == ("", True)


def test_a_start_does_not_count_as_applied_while_it_owes_a_reload(edge):
    agent = edge.agent("n1", "--reload", "while test -e ../hold; do sleep 0.02; done")
    edge.publish(V1, "--wait")
    agent.stop()
    edge.settle(n1=("offline", 1))
    (agent.dir / "app.conf").unlink()
    (edge.folder / "hold").touch()
    agent.start()
    edge.settle(n1=("pending", 1))
    (edge.folder / "hold").unlink()
    edge.settle(n1=("applied", 1))


def test_a_reload_that_changes_the_files_is_reported_and_slowed_down(edge):
    edge.agent("n1", "--heartbeat", 0.05, "--reload", "echo x >> app.conf; echo ran >> ../ran")
    edge.publish(V1)
    until(lambda: "keeps changing" in str(edge.status()["nodes"]))
    edge.socket("clock", heartbeat=0.1).say()
    edge.settle(clock=("offline", 0), n1=("pending", 1))
    assert len(lines(edge.folder / "ran")) <= 5


def test_a_hook_does_not_outlive_a_killed_agent(edge):
    agent = edge.agent("n1", "--reload", "sleep 100 & echo $! > ../pid; wait")
    edge.publish(V1)
    (pid,) = until(lambda: lines(edge.folder / "pid"))
    agent.kill()
    until(lambda: not is_running(pid))


def test_a_stop_in_the_midst_of_a_reload_reloads_the_last_version(edge):
    reload = "echo $ONCEWARD_VERSION >> ../ran; test $ONCEWARD_VERSION = 1 || sleep 100"
    agent = edge.agent("n1", "--reload", reload)
    edge.publish(V1, "--wait")
    edge.publish(V2)
    until(lambda: lines(edge.folder / "ran") == ["1", "2"])
    assert (agent.stop(), lines(edge.folder / "ran")) == (0, ["1", "2", "1"])
