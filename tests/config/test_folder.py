"""A node's folder holds one whole version, through crashes, edits and full disks."""

import base64
import contextlib
import functools
import grp
import itertools
import json
import os
import pathlib
import shutil
import signal
import stat
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onceward
from onceward.config import Folder, bundle
from onceward.config.node import monitor
from onceward.config.node.folder import AgentFolder
from onceward.config.node.hooks import Rejection
from onceward.config.node.permissions import FileOptions, Permissions
from tests.config.helpers import V1, V2, Service, config, install, running, saved
from tests.support import processes
from tests.support.edge import Meddler, files_in, write
from tests.support.waiting import until

THEIRS = {"theirs": "t", "d/theirs": "t", "found": "t"}
LAYOUT_1, LAYOUT_2 = (["gone"], ["old/empty"]), (["app.conf"], ["d/gone", "file/empty"])


def entries(root):
    return {str(p.relative_to(root)) for p in root.rglob("*") if ".onceward" not in p.parts}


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
    install(root, config(2, V2, *LAYOUT_2), failing=failing)


@pytest.mark.parametrize("failing", [(), (2,)], ids=["applied", "rejected"])
@pytest.mark.parametrize("first", [V1, {}], ids=["second", "first"])
@pytest.mark.parametrize("stride", [1, 11], ids=["all", "some"])
@pytest.mark.thorough("all-", "second-rejected", "first-applied", "first-rejected")
@pytest.mark.timeout(400)  # there are hundreds of steps
def test_kill_9_at_any_step_leaves_one_whole_version(tmp_path, monkeypatch, first, failing, stride):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    start = write(tmp_path / "start", THEIRS)
    install(start, *[config(1, first, *LAYOUT_1)] * bool(first))
    old, new, seen = THEIRS | first, THEIRS | V2, set()
    for step in itertools.count(1, stride):
        root = shutil.copytree(start, tmp_path / str(step), symlinks=True)
        code = processes.exit_code(die_while_installing, root, step, failing)
        assert files_in(root) in (old, new), step
        seen.add(files_in(root) == new)
        restarted = install(root)
        files = new if restarted.applied.version == 2 else old
        assert (files_in(root), restarted.trouble) == (files, ""), step
        folders = bundle.folders_of(files) | bundle.folders_in(restarted.applied)
        assert entries(root) == files.keys() | folders, step
        executable = tuple(path for path in files if os.access(root / path, os.X_OK))
        assert executable == restarted.applied.layout.executable, step
        if (loaded := root.with_suffix(".loaded")).exists():
            assert loaded.read_text() == repr(sorted(files.items())), step
        assert install(root, config(3, V2)).applied.version == 3
        assert (files_in(root), saved(root)) == (new, ["t"]), step
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert (files, seen, step > 20) == (old if failing else new, {False, True}, True)


paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
trees = st.dictionaries(paths, st.sampled_from("xyX/"), min_size=1, max_size=4).map(
    lambda files: {p: c for p, c in files.items() if p not in bundle.folders_of(files)}
)


def version_of(number, tree):
    """Of the contents, "/" stands for an empty folder, and "X" for an executable "x"."""
    files = {path: its.lower() for path, its in tree.items() if its != "/"} or {"z": "z"}
    marked = ([path for path in tree if tree[path] == mark] for mark in "X/")
    return config(number, files, *marked)


def shown_in(root):
    return {
        path: "/" if file.is_dir() else file.read_text() + "*" * os.access(file, os.X_OK)
        for path in map(str, (each.relative_to(root) for each in root.rglob("*")))
        if ".onceward" not in path and (file := root / path)
    }


def expected_of(version):
    marks = dict.fromkeys(version.layout.executable, "*")
    files = {path: data.decode() + marks.get(path, "") for path, data in version.files.items()}
    return files | dict.fromkeys(bundle.folders_in(version), "/")


steps = st.tuples(st.integers(1, 3), trees, st.booleans(), st.booleans())


@given(st.lists(steps, min_size=2, max_size=5))
def test_any_run_of_versions_leaves_exactly_the_last_good_one(tmp_path_factory, history):
    async def check(config, staged):
        checked.append(shown_in(staged) == expected_of(config))

    root, good, checked = tmp_path_factory.mktemp("run") / "dir", bundle.NO_CONFIG, []
    with contextlib.ExitStack() as stack, mock.patch("os.fsync"):
        node = stack.enter_context(running(root))
        for number, tree, fails, restarts in history:
            if (version := version_of(number, tree)) == good or (fails and number == good.version):
                continue
            if restarts:
                stack.close()
                node = stack.enter_context(running(root))
            node.service.check = check
            node.install(version, fails=fails)
            good = good if fails else version
            assert (shown_in(root), node.installer.trouble) == (expected_of(good), "")
            assert not any((root / folder).is_symlink() for folder in bundle.folders_in(good))
            assert len(os.listdir(root / ".onceward/versions")) <= 2
            assert (all(checked), saved(root), node.folder.is_intact()) == (True, [], True)
            assert not good.version or Folder(root).files == good.files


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
    "no empty folder": lambda root: (root / "old/empty").rmdir(),
    "no journal": lambda root: (root / ".onceward/journal.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_start_restores_what_differs(tmp_path, damage):
    root = tmp_path / "dir"
    install(root, config(1, V1, *LAYOUT_1))
    root.with_suffix(".loaded").unlink()
    install(root)
    assert not root.with_suffix(".loaded").exists()
    DAMAGES[damage](root)
    install(root)
    assert (files_in(root), root.with_suffix(".loaded").exists()) == (V1, True)
    assert shown_in(root) == expected_of(config(1, V1, *LAYOUT_1))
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
    opening = functools.partial(AgentFolder, tmp_path / "dir", options=FileOptions())
    with pytest.raises(onceward.ConfigurationError, match="holds the config app"):
        opening("other")
    first = opening("app")
    with pytest.raises(onceward.ConfigurationError, match="another agent"):
        opening("app")
    first.state.close()
    (tmp_path / "dir/.onceward/journal.json").write_text('{"format": 3}')
    with pytest.raises(onceward.ConfigurationError, match="newer onceward"):
        opening("app")
    with pytest.raises(onceward.ConfigurationError, match="not a folder"):
        AgentFolder(tmp_path / "dir/app.conf", "app", FileOptions())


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


def test_going_back_needs_no_room_on_the_disk(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    async def fill_the_disk_and_fail(self, config):
        monkeypatch.setattr(Permissions, "write", full)
        if config.version == 2:
            (root / "new").chmod(0o644)  # which the journal would note
            raise Rejection("no")

    root = write(tmp_path / "dir", THEIRS)
    install(root, config(1, V1))
    monkeypatch.setattr(Service, "reload", fill_the_disk_and_fail)
    monkeypatch.setattr(Service, "identity", "these hooks")
    assert (install(root, config(2, V2)).reason, files_in(root)) == ("no", THEIRS | V1)


def fail_to_write_while_full():
    write = Permissions.write

    def unless_full(self, path, *more, **options):
        if os.path.exists("full") and path.name == "app.conf":
            raise OSError(28, "No space left on device")
        write(self, path, *more, **options)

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
    install(root, config(1, {"a": "1", "b": "1"}), options=FileOptions(0o644))
    assert (seen, copies()) == ([0o600] * 2, [])


def test_a_users_chmod_of_the_folder_stays_until_the_options_change(tmp_path):
    install(root := tmp_path / "dir")
    install(root, config(1, V1), options=FileOptions(0o644))
    assert root.stat().st_mode & 0o777 == 0o755
    root.chmod(0o751)
    install(root, config(2, V2), options=FileOptions(0o644))
    assert root.stat().st_mode & 0o777 == 0o751


def test_a_forked_child_does_not_keep_the_folder(tmp_path):
    folder = AgentFolder(tmp_path, "app", FileOptions())
    inherited = os.dup(folder.state._lock)
    folder.state.close()
    assert AgentFolder(tmp_path, "app", FileOptions()).held.version == 0
    os.close(inherited)


def test_what_a_reload_leaves_in_the_way_does_not_keep_its_version_live(tmp_path, monkeypatch):
    async def leave_a_file(self, config):
        if config.version == 2:
            (root / "conf/app.pid").write_text("7")
            raise Rejection("no")

    root, first = tmp_path / "dir", {"main": "good", "conf": "1"}
    monkeypatch.setattr(Service, "reload", leave_a_file)
    installer = install(root, config(1, first), config(2, {"main": "bad", "conf/a": "2"}))
    assert (files_in(root), installer.trouble, saved(root)) == (first, "", ["7"])


MANY = {f"d{number % 7}/f{number}": f"{number:>200}" for number in range(150)}


def inodes(root):
    files = (file for file in root.rglob("*") if not file.is_dir())
    return {(found.st_ino, found.st_ctime_ns, found.st_size) for found in map(os.lstat, files)}


@pytest.mark.parametrize("has_check", [False, True])
def test_one_changed_file_writes_few(tmp_path, monkeypatch, has_check):
    monkeypatch.setattr(Service, "checks_on_disk", has_check)
    root = tmp_path / "dir"
    with running(root) as node:
        node.install(config(1, MANY))
        for version in (2, 3, 4):
            before, record = inodes(root), (root / ".onceward/applied.json").read_bytes()
            times = os.stat(root / "d0/f0").st_mtime_ns
            node.install(config(version, files := MANY | {f"d{version}/f{version}": "new"}))
            assert len(inodes(root) - before) < 15 + 2 * has_check
            assert (root / ".onceward/applied.json").read_bytes().startswith(record)
            assert os.stat(root / "d0/f0").st_mtime_ns == times
    shutil.rmtree(root / ".onceward/versions")
    assert (install(root).applied.version, files_in(root)) == (4, files)


def test_a_record_whose_last_line_was_cut_short_is_of_the_version_before(tmp_path):
    root, record = tmp_path / "dir", tmp_path / "dir/.onceward/applied.json"
    install(root, config(1, MANY), config(2, MANY | {"a": "2"}), config(3, MANY | {"a": "3"}))
    record.write_bytes(record.read_bytes()[:-9])
    assert (install(root).applied.version, files_in(root)["a"]) == (2, "2")
    install(root, config(4, MANY | {"a": "4"}))
    assert (install(root).applied.version, files_in(root)["a"]) == (4, "4")


@pytest.mark.parametrize("damage", [*list(DAMAGES)[:-1], "no record", "moved"])
@pytest.mark.thorough("no ", "moved", "deleted")
def test_an_idle_agent_looks_at_few_files_and_still_finds_a_change(tmp_path, damage):
    root, version = tmp_path / "dir", config(1, MANY | V1, *LAYOUT_1)
    more = {
        "no record": lambda root: (root / ".onceward/applied.json").unlink(),
        "moved": lambda root: root.rename(tmp_path / "away"),
    }
    with running(root) as node:
        node.install(version)
        with mock.patch("os.lstat", wraps=os.lstat) as lstat:
            node.beat()
        assert 0 < lstat.call_count <= 2 * monitor.BATCH_SIZE
        (DAMAGES | more)[damage](root)
        node.beat()
        assert (shown_in(root), node.folder.state.has_applied) == (expected_of(version), True)
        assert saved(root) == ["v9"] * (damage in ("edited", "replaced"))


def test_an_edit_that_inotify_misses_is_found_in_turn(tmp_path):
    with running(root := tmp_path / "dir") as node:
        node.install(config(1, MANY))
        os.link((root / "d1/f99").resolve(), tmp_path / "elsewhere")
        node.beat()
        (tmp_path / "elsewhere").write_text("edited")
        for _ in range(len(MANY) // monitor.BATCH_SIZE + 1):
            node.beat()
    assert (files_in(root), saved(root)) == (MANY, ["edited"])


def test_a_check_cannot_change_a_live_file(tmp_path):
    async def check(config, staged):
        (staged / "gone").write_text("spoilt")
        assert (root / "gone").read_text() == "1"

    with running(root := tmp_path / "dir") as node:
        node.install(config(1, V1))
        node.service.check = check
        node.install(config(2, V1 | {"app.conf": "v2"}))
    assert (files_in(root), saved(root)) == (V1 | {"app.conf": "v2"}, [])


def holders_of(root, text):
    files = (file for file in (root / ".onceward").rglob("*") if file.is_file())
    forms = text.encode(), base64.b64encode(text.encode())
    return [file for file in files if any(form in file.read_bytes() for form in forms)]


@pytest.mark.parametrize("when", ["live", "previous", "older", "restarted", "rejected"])
@pytest.mark.thorough("older", "restarted")
def test_a_purged_version_leaves_no_copy(tmp_path, when):
    root = write(tmp_path / "dir", {"key": "the original", "same": "s3cret"})
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(running(root))
        node.install(
            config(1, MANY | {"key": "s3cret", "same": "s3cret"}), fails=when == "rejected"
        )
        if when == "rejected":
            (root / "same").unlink()
        else:
            (root / "key").write_text("s3cret, edited")
            node.beat()
        if when == "live":
            node.installer.note_purge(1)
            node.beat()
            assert (files_in(root)["key"], len(saved(root))) == ("s3cret", 3)
        for version in range(2, 5 if when == "older" else 3):
            node.install(config(version, files := MANY | {"key": f"v{version}"}))
        if when == "restarted":
            stack.close()
            node = stack.enter_context(running(root))
        if when != "live":
            assert holders_of(root, "s3cret")
            node.installer.note_purge(1)
            node.beat()
        assert (holders_of(root, "s3cret"), saved(root)) == ([], ["the original"])
    assert (install(root).applied.version, files_in(root)) == (version, files)


def test_a_purge_erases_what_a_damaged_record_has_left(tmp_path):
    install(root := tmp_path / "dir", config(1, {"key": "s3cret"}))
    with (root / ".onceward/applied.json").open("r+b") as record:
        record.write(b"junk")
    with running(root) as node:
        node.installer.note_purge(1)
        node.beat()
        node.folder.show(config(2, {"key": "2"}))
    with running(root) as node:  # after a crash, which must cost no file
        assert list(files_in(root)) == ["key"]
        node.installer.note_purge(1)
        node.install(config(3, {"key": "3"}))
    assert holders_of(root, "s3cret") == []


def test_a_purge_does_not_empty_a_file_that_a_program_has_open(tmp_path):
    with running(root := tmp_path / "dir") as node:
        node.install(config(1, {"key": "s3cret"}))
        with open(root / "key") as opened:
            node.installer.note_purge(1)
            node.install(config(2, {"key": "2"}))
            assert (holders_of(root, "s3cret"), opened.read()) == ([], "s3cret")


def replace_link(file, text):
    file.unlink()
    file.write_text(text)


@pytest.mark.parametrize("following", [{"b": "2"}, {"a/b": "2"}])
def test_a_file_that_replaced_a_link_goes_with_its_version(tmp_path, following):
    with running(root := tmp_path / "dir") as node:
        node.install(config(1, {"a": "1"}))
        replace_link(root / "a", "edited")
        node.install(config(2, following))
    assert (files_in(root), saved(root)) == (following, ["edited"])


@pytest.mark.parametrize("path", ["held", "new", "found"])
def test_what_a_failed_reload_made_of_a_version_is_saved_and_purged_with_it(tmp_path, path):
    async def reload(config):
        if config.version == 2:
            replace_link(root / path, "s3cret, edited")
            raise Rejection("no")

    with running(root := write(tmp_path / "dir", {"found": "mine"})) as node:
        node.install(config(1, {"held": "1"}))
        node.service.reload = reload
        node.install(config(2, dict.fromkeys(["held", "new", "found"], "s3cret")), fails=True)
        assert (files_in(root), saved(root)) == ({"held": "1", "found": "mine"}, ["s3cret, edited"])
        node.installer.note_purge(2)
        node.beat()
    assert holders_of(root, "s3cret") == []


@pytest.mark.parametrize("path", ["same", "changed", "gone"])
@pytest.mark.parametrize("then", ["update", "restart"])
def test_a_write_to_the_previous_version_is_saved(tmp_path, path, then):
    with running(root := tmp_path / "dir") as node:
        node.install(config(1, {"same": "1", "changed": "1", "gone": "1"}))
        previous = (root / ".onceward/current").resolve()
        node.install(config(2, {"same": "1", "changed": "2"}))
        (previous / path).write_text("edited")
        if then == "update":
            node.install(config(3, {"same": "1", "changed": "3"}))
    install(root, config(4, {"same": "1", "changed": "4"}))
    assert (files_in(root), saved(root)) == ({"same": "1", "changed": "4"}, ["edited"])


def test_a_write_to_a_rejected_version_is_purged_while_the_first_is_held(tmp_path):
    with running(root := tmp_path / "dir") as node:
        node.install(config(1, {"a": "1"}))
        node.install(config(2, {"a": "s3cret", "b": "s3cret"}), fails=True)
        for file in root.glob(".onceward/versions/2-*/*"):
            file.write_text("s3cret, edited")
        assert holders_of(root, "edited")
        node.installer.note_purge(2)
        node.beat()
    assert holders_of(root, "s3cret") == []


def test_a_program_in_the_previous_version_sees_no_unchecked_file(tmp_path):
    async def check(config, staged):
        seen.append(files_in(pathlib.Path()))
        raise Rejection("no")

    seen = []
    with running(root := tmp_path / "dir") as node:
        node.install(config(1, {"a": "1"}))
        with contextlib.chdir(root / ".onceward/current"):
            node.install(config(2, {"a": "2"}))
            node.service.check = check
            node.install(config(3, {"a": "bad"}), fails=True)
    assert seen == [{"a": "1"}]


def test_an_agent_without_a_check_keeps_no_copy_for_one(tmp_path, monkeypatch):
    install(root := tmp_path / "dir", config(1, V1))
    assert files_in(root / ".onceward/staged") == V1
    monkeypatch.setattr(Service, "checks_on_disk", False)
    install(root, config(2, V2))
    assert (files_in(root), (root / ".onceward/staged").exists()) == (V2, False)


OLD_AGENT = """
import itertools, json, os, shutil, sys
from onceward.config import Config, bundle
from onceward.config.node.folder import Folder
from onceward.config.node.permissions import Permissions

def install(root, version, files):
    files = {path: text.encode() for path, text in files.items()}
    folder = Folder(root, "app", Permissions())
    config = Config(version, bundle.hash_of(files), files)
    folder.show(config), folder.commit(config), folder.settle(False), folder.state.close()

def die_before(call, steps, step):
    return lambda *args, **more: os._exit(9) if next(steps) == step else call(*args, **more)

start, (first, second), os.fsync = sys.argv[1], json.loads(sys.argv[2]), lambda _: None
install(start, 1, first)
for step in itertools.count(1):
    root = shutil.copytree(start, f"{start}-{step}", symlinks=True)
    if not os.fork():
        steps = itertools.count(1)
        for name in ("replace", "rename", "symlink", "link", "unlink", "rmdir"):
            setattr(os, name, die_before(getattr(os, name), steps, step))
        install(root, 2, second)
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@pytest.mark.thorough
def test_a_folder_of_0_5_opens_whole_wherever_its_agent_died(tmp_path, released, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    start = write(tmp_path / "dir", THEIRS | {"app.conf": "t"})
    (start / "app.conf").chmod(0o604)
    released.python("-c", OLD_AGENT, start, json.dumps([V1, V2]))
    roots, versions = list(tmp_path.glob("dir-*")), set()
    for root in roots:
        reader = Folder(root)
        assert reader.files == config(0, [V1, V2][reader.version - 1]).files, root
        version = install(root).applied.version
        assert files_in(root) == THEIRS | [V1, V2][version - 1], root
        assert [(root / "app.conf").stat().st_mode & 0o777, reader.version] == [0o600, version]
        install(root, config(3, V2), config(4, V1))
        assert (files_in(root)["app.conf"], set(saved(root))) == ("v1", {"t"}), root
        versions.add(version)
    assert (versions, len(roots) > 20) == ({1, 2}, True)
    with pytest.raises(AssertionError, match="newer onceward"):
        released.python("-c", OLD_AGENT, root, json.dumps([V1, V2]))
