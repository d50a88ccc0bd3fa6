"""Who may read a node's files: modes and owners that were found, given or set."""

import contextlib
import logging
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

import onceward
from onceward.config import Folder
from onceward.config.node.hooks import Rejection
from onceward.config.node.permissions import FileOptions
from tests.config.helpers import config, install, running
from tests.support.edge import files_in, write

SERVICE, AGENT, STRANGER, GROUP = 61001, 61002, 61003, 61010
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def root():
    """A DIR that every user can reach."""
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o777)
        (folder := Path(top, "dir")).mkdir()
        folder.chmod(0o755)
        yield folder


@contextlib.contextmanager
def acting_as(user, *groups):
    before = os.getgroups()
    os.setgroups(groups)
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(before)


def put(file, mode, owner=-1, group=-1):
    write(file.parent, {file.name: "original"})
    os.chown(file, owner, group)
    file.chmod(mode)


def let_service_read(file, mask=4):
    entries = [(1, 6, -1), (2, 4, SERVICE), (4, 0, -1), (0x10, mask, -1), (0x20, 0, -1)]
    acl = struct.pack("<I" + "HHi" * 5, 2, *(each for entry in entries for each in entry))
    os.setxattr(file, "system.posix_acl_access", acl)


def mode_of(file):
    return file.stat().st_mode & 0o777


def readable(root, paths, *user):
    """Return the paths that this user can read by any way."""
    trees, found = [*root.glob(".onceward/versions/*"), root / ".onceward/staged"], set()
    with acting_as(*user):
        for path in paths:
            for top in (root, *trees):
                with contextlib.suppress(PermissionError, FileNotFoundError):
                    (top / path).read_bytes()
                    found.add(path if top == root or path in found else f"{top}/{path}")
    return found


@as_root
def test_a_file_that_is_taken_over_keeps_its_readers_and_gains_none(root):
    def check():
        assert readable(root, paths, SERVICE) == {"public", "own", "closed/key"}
        assert readable(root, paths, STRANGER, GROUP) == {"public", "d/shared"}
        assert readable(root, paths, STRANGER) == {"public"}
        assert ((root / "own").stat().st_uid, mode_of(root / "d/shared")) == (SERVICE, 0o640)

    put(root / "public", 0o644)
    put(root / "own", 0o600, SERVICE)
    put(root / "d/shared", 0o640, 0, GROUP)
    put(root / "closed/key", 0o644)
    put(root.parent / "vault/key", 0o644)
    (root / "linked").symlink_to("../vault/key")
    os.chown(root / "closed", SERVICE, -1)
    for folder in (root / "closed", root.parent / "vault"):
        folder.chmod(0o700)
    paths = ["public", "own", "d/shared", "closed/key", "linked", "new"]
    for version in (1, 2, 3):
        install(root, config(version, dict.fromkeys(paths, str(version))))
        check()
    install(root, config(4, {"new": "4"}), config(5, dict.fromkeys(paths, "5")))
    check()
    with running(root) as node:
        for folder in (root / "closed", root / ".onceward/versions", root):
            shutil.rmtree(folder)
            node.beat()
            check()


@as_root
def test_an_access_list_is_kept(root):
    put(root / "a", 0o600, 0, GROUP)
    let_service_read(root / "a")
    for version in (1, 2, 3):
        install(root, config(version, {"a": str(version)}))
        assert (readable(root, "a", SERVICE), readable(root, "a", STRANGER, GROUP)) == (
            {"a"},
            set(),
        )


@as_root
@pytest.mark.parametrize(
    ("options", "modes", "group"),
    [
        (FileOptions(0o640), [0o640, 0o640, 0o750], SERVICE),
        (FileOptions(None, GROUP), [0o640, 0o644, 0o750], GROUP),
    ],
)
def test_options_decide_what_they_name(root, options, modes, group):
    put(root / "a", 0o600, SERVICE, SERVICE)
    put(root / "b", 0o664)
    install(root, config(1, dict.fromkeys("abx", "1"), executable="x"), options=options)
    assert [mode_of(root / name) for name in "abx"] == modes
    assert ((root / "a").stat().st_uid, (root / "a").stat().st_gid) == (SERVICE, group)
    install(root)
    assert [mode_of(root / name) for name in "abx"] == [0o600, 0o664, 0o700]


@as_root
def test_an_agent_that_cannot_chown_locks_no_reader_out(root):
    os.chown(root, AGENT, AGENT)
    put(root / "public", 0o664, SERVICE, SERVICE)
    put(root / "shared", 0o640, 0, GROUP)
    put(root / "own", 0o640, SERVICE, GROUP)
    both = {"public": "1", "shared": "1"}
    with acting_as(AGENT, GROUP):
        refused = install(root, config(1, both), config(2, both | {"own": "2"}))
    assert (refused.applied.version, "--file-group" in refused.reason) == (1, True)
    assert (files_in(root)["own"], mode_of(root / "public")) == ("original", 0o644)
    assert readable(root, both, STRANGER, GROUP) == {"public", "shared"}
    with acting_as(AGENT, GROUP):
        install(root, config(2, {"own": "2"}), options=FileOptions(None, GROUP))
    assert readable(root, ["own"], SERVICE, GROUP) == {"own"}


@pytest.mark.parametrize("who", ["check", "reload", "user", "user while it is stopped"])
def test_a_chmod_lasts_until_the_options_change(root, who, caplog):
    async def hook(config, staged=root):
        if config.version == 1:
            (staged / "job").chmod(0o750)

    caplog.set_level(logging.INFO)
    with running(root) as node:
        setattr(node.service, who, hook)
        node.install(config(1, {"job": "1", "other": "1"}))
        if who == "user":
            (root / "job").chmod(0o750)
        node.beat()
    if "stopped" in who:
        (root / "job").chmod(0o750)
    for version in (2, 3):
        install(root, config(version, {"job": "2", "other": str(version)}))
        assert (mode_of(root / "job"), mode_of(root / "other")) == (0o750, 0o600)
    assert caplog.text.count("keep the mode and owner") == 1
    install(root, options=FileOptions(0o400))
    assert (mode_of(root / "job"), "replace the chmod of job" in caplog.text) == (0o400, True)


@as_root
@pytest.mark.parametrize("closed", ["d", "d/key"])
def test_a_chmod_closes_the_previous_version_too(root, closed):
    put(root / "d/key", 0o644)
    with running(root) as node:
        node.install(config(1, {"d/key": "1"}), config(2, {"d/key": "1", "other": "2"}))
        assert readable(root, ["d/key"], STRANGER) == {"d/key"}
        (root / closed).chmod(0o700)
        node.beat()
    assert readable(root, ["d/key"], STRANGER) == set()


def test_the_executable_bit_comes_and_goes_on_a_kept_mode(root):
    put(root / "job", 0o640)
    for executable, mode in (([], 0o640), (["job"], 0o750), ([], 0o640)):
        install(root, config(1, {"job": "1"}, executable))
        assert mode_of(root / "job") == mode


def test_a_chmod_of_the_agents_own_folders_is_not_undone_in_silence(root, caplog):
    with running(root) as node:
        node.install(config(1, {"a": "1"}))
        (root / ".onceward/current").chmod(0o777)
        node.beat()
    assert (mode_of(root / ".onceward/current"), "Undoing a chmod" in caplog.text) == (0o700, True)


@as_root
def test_a_reader_needs_only_the_group(root):
    install(root, config(1, {"d/a": "1"}), options=FileOptions(None, GROUP))
    with acting_as(SERVICE, GROUP):
        assert Folder(root).json("d/a") == 1
    with acting_as(SERVICE), pytest.raises(onceward.ConfigurationError, match="--file-group"):
        Folder(root).json("d/a")
    (root / "d/a").write_text("2")
    assert Folder(root).json("d/a") == 1
    with acting_as(SERVICE, GROUP), pytest.raises(onceward.InvalidConfig, match="were changed"):
        Folder(root).json("d/a")


def test_a_chmod_of_a_tree_that_is_not_live_is_undone(root):
    with running(root) as node:
        node.install(config(1, {"key": "1"}))
        previous = (root / "key").resolve()
        node.install(config(2, {"key": "1", "other": "2"}))
        for file in (previous, *root.glob(".onceward/staged/key")):
            file.chmod(0o644)
        node.install(config(3, {"key": "1", "other": "3"}))
    assert {mode_of(file) for file in root.rglob("key")} == {0o600}


def test_a_check_that_fails_changes_no_mode(root):
    async def check(config, staged):
        (staged / "key").chmod(0o644)
        raise Rejection("no")

    with running(root) as node:
        node.install(config(1, {"key": "1"}))
        node.service.check = check
        node.install(config(2, {"key": "2"}), fails=True)
    assert {mode_of(file) for file in root.rglob("key")} == {0o600}


@pytest.mark.parametrize("who", ["check", "reload", "user while it is stopped"])
def test_a_file_that_is_made_anew_is_not_taken_for_a_chmod(root, who):
    def remake(file):
        file.unlink()  # ext4 gives the next file the same inode number
        file.write_text("1")
        file.chmod(0o644)

    async def hook(config, staged=root / ".onceward/current"):
        remake(staged / "key")

    with running(root) as node:
        setattr(node.service, who, hook)
        node.install(config(1, {"key": "1"}))
        assert mode_of(root / "key") == 0o600
    if "stopped" in who:
        remake((root / "key").resolve())
    for versions in ([], [config(2, {"key": "2"})]):
        install(root, *versions)
        assert mode_of(root / "key") == 0o600


@as_root
@pytest.mark.parametrize("command", [["chmod", "-R", "a+rX"], ["chown", "-R", str(STRANGER)]])
def test_the_agents_own_copies_stay_private_after_a_recursive_change(root, command):
    put(root / "a", 0o600)
    with running(root) as node:
        node.install(config(1, {"a": "1"}), config(2, {"a": "2"}))
        subprocess.run([*command, root], check=True)
        node.beat()
        patterns = "*.json", "saved/*/a", "watched/*"
        copies = [file for each in patterns for file in (root / ".onceward").glob(each)]
        assert len(copies) > 3
        assert readable(root, ["a", *copies], STRANGER) == {"a"}


def test_a_chmod_of_the_record_alone_is_undone(root):
    with running(root) as node:
        node.install(config(1, {"a": "1"}))
        (record := root / ".onceward/applied.json").chmod(0o644)
        node.beat()
    assert mode_of(record) == 0o600


def test_an_upgrade_takes_no_mode_from_a_saved_file(root):
    install(root, config(1, {"key": "1"}))
    (root / ".onceward/journal.json").write_text('{"format": 1, "name": "app", "links": ["key"]}')
    (root / ".onceward/saved").mkdir()
    put(edit := root / ".onceward/saved/0123456789ab/key", 0o644)
    os.utime(edit, (0, 0))  # as after `cp -p`
    install(root)
    assert mode_of(root / "key") == 0o600


@as_root
@pytest.mark.parametrize(
    ("folder", "file", "is_taken"),
    [
        ((0o750, AGENT, SERVICE), (0o644, AGENT, AGENT), False),
        ((0o705, AGENT, SERVICE), (0o644, AGENT, AGENT), False),
        ((0o770, SERVICE, GROUP), (0o644, AGENT, AGENT), False),
        ((0o755, AGENT, AGENT), (0o604, AGENT, SERVICE), False),
        ((0o770, SERVICE, GROUP), (0o640, AGENT, GROUP), True),
        ((0o755, AGENT, SERVICE), (0o644, AGENT, AGENT), True),
    ],
)
def test_an_agent_that_cannot_chown_changes_no_reader_of_a_folder(root, folder, file, is_taken):
    def readers():
        users = [SERVICE], [STRANGER], [STRANGER, GROUP], [STRANGER, SERVICE]
        return [readable(root, ["d/key"], *user) for user in users]

    os.chown(root, AGENT, AGENT)
    put(root / "d/key", *file)
    os.chown(root / "d", *folder[1:])
    (root / "d").chmod(folder[0])
    before = readers()
    with acting_as(AGENT, GROUP):
        installer = install(root, config(1, {"d/key": "1"}))
    assert (installer.applied.version, readers()) == (is_taken, before)
    assert is_taken or "run it as root" in installer.reason


@as_root
@pytest.mark.parametrize("options", [FileOptions(None, GROUP), FileOptions(0o644)])
@pytest.mark.parametrize("mode", [0o700, 0o750])
@pytest.mark.parametrize("path", ["d/found", "d/new"])
def test_options_open_no_way_around_the_users_folder(root, options, mode, path):
    put(root / "d/found", 0o644)
    os.chown(root / "d", 0, SERVICE)
    (root / "d").chmod(mode)
    install(root, config(1, {path: "1"}), config(2, {path: "2"}), options=options)
    assert readable(root, [path], STRANGER, GROUP) == set()
    assert readable(root, [path], SERVICE, GROUP) == ({path} if mode == 0o750 else set())


@as_root
@pytest.mark.parametrize("mask", [4, 0])
def test_the_group_is_added_to_an_access_list(root, mask):
    put(root / "a", 0o600)
    let_service_read(root / "a", mask)
    put(root / "b", 0o644)  # so that the folders let everyone through, and the list alone decides
    install(root, config(1, {"a": "1", "b": "1"}), options=FileOptions(None, GROUP))
    assert readable(root, "a", STRANGER, GROUP) == {"a"}
    assert readable(root, "a", SERVICE) == ({"a"} if mask else set())


def test_a_chmod_by_the_check_comes_before_the_mode_of_a_file_that_is_taken_over(root):
    async def check(config, staged):
        (staged / "key").chmod(0o600)

    put(root / "key", 0o644)
    with running(root) as node:
        node.service.check = check
        node.install(config(1, {"key": "1"}))
    assert mode_of(root / "key") == 0o600


def test_a_folder_that_is_made_again_follows_the_new_options(root):
    install(root, config(1, {"d/a": "1"}), options=FileOptions(0o644))
    shutil.rmtree(root / "d")
    install(root, options=FileOptions(0o640))
    assert [mode_of(top / "d") for top in (root, root / ".onceward/current")] == [0o750] * 2
