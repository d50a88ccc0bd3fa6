"""A node's folder, its hooks, and the agent in Python."""

import asyncio
import contextlib
import functools
import gc
import grp
import itertools
import logging
import os
import shutil
import signal
import stat
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onceward
from onceward.config import Agent, Config, bundle
from onceward.config.node import follower
from onceward.config.node import installer as installers
from onceward.config.node.folder import Folder
from onceward.config.node.folder_installer import FolderInstaller
from onceward.config.node.hooks import Hooks, Rejection
from onceward.config.node.permissions import Permissions
from tests.support import processes
from tests.support.edge import NODE, Meddler, files_in, lines, write
from tests.support.scripted import Scripted, reply
from tests.support.servers import free_port
from tests.support.waiting import PATIENCE, auntil, until

V1 = {"app.conf": "v1", "gone": "1", "d/gone": "1", "file": "1", "folder/a/b": "1"}
V2 = {"app.conf": "v2", "new": "2", "e/f/new": "2", "file/a/b": "2", "folder": "2", "found": "2"}
THEIRS = {"theirs": "t", "d/theirs": "t", "found": "t"}
BAD = {"app.conf": "bad"}


def config(version, files):
    files = {path: text.encode() for path, text in files.items()}
    return Config(version, bundle.hash_of(files), files)


class Service(Hooks):
    """A program that reads the folder at each reload, and remembers that across our crash."""

    def __init__(self, root, failing=()):
        self.root, self.failing = root, failing

    async def check(self, config, staged):
        pass

    async def reload(self, config):
        self.root.with_suffix(".loaded").write_text(repr(sorted(files_in(self.root).items())))
        if config.version in self.failing:
            raise Rejection("no")


def install(root, *configs, failing=(), permissions=None):
    """What an agent does at its start, and with these versions."""

    async def work():
        await installer.open()
        await installer.repair()
        for each in configs:
            await installer.install(each, "offer")

    folder = Folder(root, "app", permissions or Permissions())
    installer = FolderInstaller("app", Service(root, failing), folder)
    try:
        asyncio.run(work())
    finally:
        installer.close()
    return installer


def entries(root):
    return {str(p.relative_to(root)) for p in root.rglob("*") if ".onceward" not in p.parts}


def saved(root):
    return sorted(files_in(root / ".onceward/saved").values())


def die_while_installing(root, step, failing):
    steps = itertools.count(1)

    def before(call):
        @functools.wraps(call)
        def marked(*args, **kwargs):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)

        return marked

    for name in ("replace", "rename", "symlink", "link", "unlink", "rmdir"):
        setattr(os, name, before(getattr(os, name)))
    os.fsync = lambda _: None  # a kill loses no cached write
    install(root, config(2, V2), failing=failing)


@pytest.mark.parametrize("failing", [(), (2,)], ids=["applied", "rejected"])
@pytest.mark.parametrize("first", [V1, {}], ids=["second", "first"])
@pytest.mark.thorough("second-rejected", "first-applied", "first-rejected")
def test_kill_9_at_any_step_leaves_one_whole_version(tmp_path, first, failing):
    start = write(tmp_path / "start", THEIRS)
    install(start, *[config(1, first)] * bool(first))
    old, new, seen = THEIRS | first, THEIRS | V2, set()
    for step in itertools.count(1):
        root = shutil.copytree(start, tmp_path / str(step), symlinks=True)
        code = processes.exit_code(die_while_installing, root, step, failing)
        assert files_in(root) in (old, new), step
        seen.add(files_in(root) == new)
        restarted = install(root)
        files = new if restarted.applied.version == 2 else old
        assert (files_in(root), restarted.trouble) == (files, ""), step
        assert entries(root) == files.keys() | bundle.folders_of(files), step
        if (loaded := root.with_suffix(".loaded")).exists():
            assert loaded.read_text() == repr(sorted(files.items())), step
        assert install(root, config(3, V2)).applied.version == 3
        assert (files_in(root), saved(root)) == (new, ["t"]), step
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert (files, seen, step > 20) == (old if failing else new, {False, True}, True)


paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
trees = st.dictionaries(paths, st.sampled_from("xy"), min_size=1, max_size=4).map(
    lambda files: {p: c for p, c in files.items() if p not in bundle.folders_of(files)}
)


@given(st.lists(st.tuples(trees, st.booleans()), min_size=2, max_size=5))
def test_any_run_of_versions_leaves_exactly_the_last_good_one(tmp_path_factory, history):
    root, good = tmp_path_factory.mktemp("run") / "dir", {}
    for version, (files, fails) in enumerate(history, 1):
        installer = install(root, config(version, files), failing=[version] * fails)
        good = good if fails else files
        assert (files_in(root), installer.trouble) == (good, "")
        assert entries(root) == good.keys() | bundle.folders_of(good)
        assert not any((root / folder).is_symlink() for folder in bundle.folders_of(good))
        assert len(os.listdir(root / ".onceward/versions")) <= 3


def test_what_is_found_at_a_published_path_is_saved_and_returns_with_a_rejection(tmp_path):
    root, outside = write(tmp_path / "dir", {"a": "mine"}), write(tmp_path / "out", {"b": "out"})
    (root / "a").chmod(0o604)
    (root / "b").symlink_to("../out/b")
    both = {"a": "new", "b": "new"}
    install(root, config(1, both), failing=[1])
    assert (root / "a").lstat().st_mode == stat.S_IFREG | 0o604
    assert (os.readlink(root / "b"), files_in(root)) == ("../out/b", {"a": "mine", "b": "out"})
    install(root, config(1, both), config(2, {"c": "c"}))
    assert (files_in(root), saved(root), files_in(outside)) == ({"c": "c"}, ["mine"], {"b": "out"})


@pytest.mark.parametrize("path", ["link/x", "link/sub/x", "file/x", "folder"])
def test_what_is_in_the_way_and_not_ours_is_left_alone(tmp_path, path):
    outside = write(tmp_path / "out", {"x": "out"})
    root = write(tmp_path / "dir", {"file": "mine", "folder/sub/file": "mine"})
    (root / "link").symlink_to(outside)
    install(root, config(1, {"a": "1"}))
    before = files_in(root)
    installer = install(root, config(2, {"a": "2", path: "2"}))
    assert (installer.applied.version, files_in(root), entries(outside)) == (1, before, {"x"})
    assert "the node has" in installer.reason


def test_an_old_path_is_not_deleted_through_someone_elses_link(tmp_path):
    root = tmp_path / "dir"
    install(root, config(1, {"d/x": "1"}))
    (root / "d").rename(tmp_path / "out")
    (root / "d").symlink_to(tmp_path / "out")
    assert (install(root).trouble, files_in(root)) == ("", {"d/x": "1"})
    shutil.rmtree(root / "d")
    (root / "d").symlink_to(tmp_path / "out")
    assert install(root, config(2, {"a": "2"})).trouble == ""
    assert os.listdir(tmp_path / "out") == ["x"]


DAMAGES = {
    "edited": lambda root: (root / "app.conf").write_text("v9"),
    "replaced": lambda root: write(root, {"t": "v9"}) and (root / "t").replace(root / "app.conf"),
    "deleted": lambda root: shutil.rmtree(root / "folder"),
    "no versions": lambda root: shutil.rmtree(root / ".onceward/versions"),
    "no current": lambda root: (root / ".onceward/current").unlink(),
    "no journal": lambda root: (root / ".onceward/journal.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_start_restores_what_differs(tmp_path, damage):
    root = tmp_path / "dir"
    install(root, config(1, V1))
    root.with_suffix(".loaded").unlink()
    install(root)
    assert not root.with_suffix(".loaded").exists()
    DAMAGES[damage](root)
    install(root)
    assert (files_in(root), root.with_suffix(".loaded").exists()) == (V1, True)
    assert saved(root) == ["v9"] * (damage in ("edited", "replaced"))


def test_a_copy_of_the_folder_that_followed_its_links_works(tmp_path):
    install(tmp_path / "dir", config(1, V1))
    root = shutil.copytree(tmp_path / "dir", tmp_path / "copy")
    assert (install(root).trouble, files_in(root)) == ("", V1)
    assert (install(root, config(2, V2)).applied.version, files_in(root)) == (2, V2)


def test_a_damaged_record_costs_no_file(tmp_path):
    root = tmp_path / "dir"
    install(root, config(1, V1))
    (root / ".onceward/applied.json").write_bytes(b"\0" * 100)
    assert (install(root).applied.version, files_in(root)) == (0, V1)
    assert (install(root, config(2, V2), failing=[2]).applied.version, files_in(root)) == (0, V1)
    assert (install(root, config(2, V2)).applied.version, files_in(root)) == (2, V2)


@pytest.mark.parametrize("step", range(1, 16, 2))
def test_a_full_disk_rejects_and_keeps_the_last_version(tmp_path, monkeypatch, step):
    def fsync(_):
        if next(steps) == step:
            raise OSError(28, "No space left on device")

    root, steps = tmp_path / "dir", itertools.count(1)
    install(root, config(1, V1))
    monkeypatch.setattr(os, "fsync", fsync)
    installer = install(root, config(2, V2))
    assert (installer.applied.version, files_in(root)) == (1, V1)
    assert "No space left" in installer.reason


def test_a_folder_has_one_agent_one_config_and_a_known_format(tmp_path):
    install(tmp_path / "dir", config(1, V1))
    opening = functools.partial(Folder, tmp_path / "dir", permissions=Permissions())
    with pytest.raises(onceward.ConfigurationError, match="holds the config app"):
        opening("other")
    first = opening("app")
    with pytest.raises(onceward.ConfigurationError, match="another agent"):
        opening("app")
    first.state.close()
    (tmp_path / "dir/.onceward/journal.json").write_text('{"format": 2}')
    with pytest.raises(onceward.ConfigurationError, match="newer onceward"):
        opening("app")
    with pytest.raises(onceward.ConfigurationError, match="not a folder"):
        Folder(tmp_path / "dir/app.conf", "app", Permissions())


def test_files_are_private_unless_a_mode_or_group_says_otherwise(edge):
    def modes():
        everything = [agent.dir, *agent.dir.rglob("*")]
        return {
            path: (found := path.stat()).st_mode & 0o777 | found.st_gid << 9 for path in everything
        }

    agent = edge.agent(prepare=functools.partial(os.umask, 0))
    edge.publish(V1, "--wait")
    agent.stop()
    assert not any(mode & 0o077 for mode in modes().values())
    group = grp.getgrgid(1 if os.geteuid() == 0 else os.getegid())
    words = "--file-group", group.gr_name, "--file-mode", "0440"
    agent = edge.agent("n1", *words, prepare=functools.partial(os.umask, 0o077))
    until(lambda: (agent.dir / "app.conf").stat().st_mode & 0o777 == 0o440)
    edge.publish(V2, "--wait")
    found, real = modes(), (agent.dir / "e/f/new").resolve()
    way = [agent.dir / "e/f", *(p for p in real.parents if p.is_relative_to(agent.dir))]
    assert {found[folder] for folder in way} == {0o750 | group.gr_gid << 9}
    assert found[real] == 0o440 | group.gr_gid << 9
    assert found[agent.dir / ".onceward/applied.json"] & 0o777 == 0o600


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


def test_a_running_agent_restores_its_folder_and_says_when_it_cannot(edge):
    agent = edge.agent("n1", "--reload", "test ! -e ../broken")
    edge.publish(V1, "--wait")
    agent.send(signal.SIGSTOP)
    shutil.rmtree(agent.dir)
    (edge.folder / "broken").touch()
    agent.send(signal.SIGCONT)
    edge.settle(n1=("pending", 1))
    assert "the reload hook exited with 1" in edge.status()["nodes"][0]["error"]
    (edge.folder / "broken").unlink()
    edge.settle(n1=("applied", 1))
    until(lambda: (agent.dir / ".onceward/applied.json").exists())
    assert files_in(agent.dir) == V1


def test_no_path_from_the_center_reaches_outside(edge):
    meddler = Meddler(edge.stack, edge.center)
    agent = edge.agent(url=meddler.url)
    for number, path in enumerate(["../escaped", f"{edge.folder}/escaped", ".onceward/lock"]):
        forged = {"files": {path: {"data": ""}}, "hash": bundle.hash_of({path: b""}), "base": ""}
        meddler.down = lambda said, forged=forged: said | forged if "files" in said else said
        assert "the path" in edge.publish({"n": str(number)}, "--wait", code=1)
    assert (list(edge.folder.rglob("escaped")), files_in(agent.dir)) == ([], {})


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
        ({"reload": print}, "no option 'reload'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(onceward.OncewardError, match=cause) as caught:
        Agent("app", **{"node": "n", "token": "t"} | options)
    assert "s3cret" not in str(caught.value)


def test_going_back_needs_no_room_on_the_disk(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    async def fill_the_disk_and_fail(self, config):
        monkeypatch.setattr(Permissions, "write", full)
        if config.version == 2:
            raise Rejection("no")

    root = write(tmp_path / "dir", THEIRS)
    install(root, config(1, V1))
    monkeypatch.setattr(Service, "reload", fill_the_disk_and_fail)
    monkeypatch.setattr(Service, "identity", "these hooks")
    assert (install(root, config(2, V2)).reason, files_in(root)) == ("no", THEIRS | V1)


def fail_to_write_while_full():
    write = Permissions.write

    def unless_full(self, path, *more):
        if os.path.exists("full") and path.name == "app.conf":
            raise OSError(28, "No space left on device")
        write(self, path, *more)

    Permissions.write = unless_full


def test_a_version_that_did_not_fit_is_tried_again(edge):
    edge.agent(prepare=fail_to_write_while_full)
    (edge.folder / "full").touch()
    assert "No space left" in edge.publish(V1, "--wait", code=1)
    (edge.folder / "full").unlink()
    edge.settle(n1=("applied", 1))


@pytest.mark.parametrize(("hook", "failing"), [("check", []), ("reload", []), ("reload", [2])])
def test_an_edit_during_a_hook_is_saved(tmp_path, monkeypatch, hook, failing):
    async def edit(self, config, *more):
        if config.version == 2:
            (root / "app.conf").write_text("edited")
        await usual(self, config, *more)

    root, usual = tmp_path / "dir", getattr(Service, hook)
    monkeypatch.setattr(Service, hook, edit)
    install(root, config(1, V1), config(2, V2), config(3, V1), config(4, V2), failing=failing)
    assert (saved(root), files_in(root)) == (["edited"], V2)


def test_a_found_file_is_never_readable_by_more_users(tmp_path, monkeypatch):
    def copies():
        found = (root / ".onceward/versions").glob("*/*")
        return [file.stat().st_mode & 0o777 for file in found if file.read_text() == "key"]

    async def look(self, config):
        seen.extend(copies())

    root, seen = write(tmp_path / "dir", {"a": "key"}), []
    (root / "b").symlink_to(write(tmp_path / "out", {"b": "key"}) / "b")
    for name in "ab":
        (root / name).chmod(0o600)
    monkeypatch.setattr(Service, "reload", look)
    install(root, config(1, {"a": "1", "b": "1"}), permissions=Permissions(0o644))
    assert (seen, copies()) == ([0o600] * 2, [])


def test_a_users_chmod_of_the_folder_stays_until_the_options_change(tmp_path):
    install(root := tmp_path / "dir")
    install(root, config(1, V1), permissions=Permissions(0o644))
    assert root.stat().st_mode & 0o777 == 0o755
    root.chmod(0o751)
    install(root, config(2, V2), permissions=Permissions(0o644))
    assert root.stat().st_mode & 0o777 == 0o751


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


def test_a_forked_child_does_not_keep_the_folder(tmp_path):
    folder = Folder(tmp_path, "app", Permissions())
    inherited = os.dup(folder.state._lock)
    folder.state.close()
    assert Folder(tmp_path, "app", Permissions()).held.version == 0
    os.close(inherited)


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
    patience, schedule = follower._EARLY_TRIES
    pauses = [schedule.pause_after(failures) for failures in range(1, 200)]
    assert (patience + max(pauses) < 5, len(set(pauses)) > 100) == (True, True)
    assert follower._EARLY >= 10


def test_what_a_reload_leaves_in_the_way_does_not_keep_its_version_live(tmp_path, monkeypatch):
    async def leave_a_file(self, config):
        if config.version == 2:
            (root / "conf/app.pid").write_text("7")
            raise Rejection("no")

    root, first = tmp_path / "dir", {"main": "good", "conf": "1"}
    monkeypatch.setattr(Service, "reload", leave_a_file)
    installer = install(root, config(1, first), config(2, {"main": "bad", "conf/a": "2"}))
    assert (files_in(root), installer.trouble, saved(root)) == (first, "", ["7"])


def test_a_callback_that_fails_on_going_back_is_called_again(edge, monkeypatch):
    def on_change(new):
        calls.append(new.version)
        if 1 < len(calls) < 5:
            raise ConnectionError

    calls = []
    monkeypatch.setattr(installers, "REST", 0.1)
    edge.in_memory(on_change=on_change)
    edge.publish(V1, "--wait")
    edge.publish(V2, "--wait", code=1)
    until(lambda: edge.status()["nodes"][0]["error"] == "on_change raised ConnectionError")
    assert calls == [1, 2, 1, 1, 1]
