"""A node's folder holds one whole version, through crashes, edits and full disks."""

import functools
import grp
import itertools
import os
import shutil
import signal
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onceward
from onceward.config import bundle
from onceward.config.node.folder import AgentFolder
from onceward.config.node.hooks import Rejection
from onceward.config.node.permissions import Permissions
from tests.config.helpers import V1, V2, Service, config, install
from tests.support import processes
from tests.support.edge import Meddler, files_in, write
from tests.support.waiting import until

THEIRS = {"theirs": "t", "d/theirs": "t", "found": "t"}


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
    opening = functools.partial(AgentFolder, tmp_path / "dir", permissions=Permissions())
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
        AgentFolder(tmp_path / "dir/app.conf", "app", Permissions())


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


def test_a_forked_child_does_not_keep_the_folder(tmp_path):
    folder = AgentFolder(tmp_path, "app", Permissions())
    inherited = os.dup(folder.state._lock)
    folder.state.close()
    assert AgentFolder(tmp_path, "app", Permissions()).held.version == 0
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
