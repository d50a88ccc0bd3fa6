"""Programs that watch their files with inotify hear of each change, and of nothing else."""

import contextlib
import ctypes
import os
import struct

import pytest

from onceward.config.node import watchers
from tests.config.helpers import config, install, running
from tests.support.edge import write

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_TO = 0x2, 0x4, 0x8, 0x80
DELETE_SELF, ANY_CHANGE, DONT_FOLLOW = 0x400, 0xFCE, 0x2000000
libc = ctypes.CDLL(None)


class Watch:
    """A watch that is added once, and never again."""

    def __init__(self, stack, path, flags=0):
        self.descriptor = libc.inotify_init1(os.O_NONBLOCK)
        stack.callback(os.close, self.descriptor)
        assert libc.inotify_add_watch(self.descriptor, bytes(path), ANY_CHANGE | flags) > 0

    def heard(self):
        """Return the mask of the events since the last call, for each name."""
        masks, events = {}, b""
        with contextlib.suppress(BlockingIOError):
            events = os.read(self.descriptor, 1 << 20)
        while events:
            _, mask, _, length = struct.unpack_from("iIII", events)
            name, events = events[16 : 16 + length].rstrip(b"\0").decode(), events[16 + length :]
            masks[name] = masks.get(name, 0) | mask
        return masks


def version(number, a, b="b"):
    return config(number, {"d/a": a, "d/b": b, "d/same": "same"})


def test_every_change_is_heard_of_by_watches_of_any_age(tmp_path, stack):
    def check():
        # fsnotify drops its watch on a file that is moved, and viper stops at one that is deleted.
        assert folder.heard() == {"a": MODIFY | ATTRIB | MOVED_TO}
        assert {its.heard()[""] for its in files} == {MODIFY | ATTRIB | CLOSE_WRITE}
        assert link.heard()[""] & (MODIFY | DELETE_SELF) == MODIFY
        assert same.heard() == {}
        files.append(Watch(stack, root / "d/a"))

    root = write(tmp_path / "dir", {"d/a": "original"})
    files, node = [Watch(stack, root / "d/a")], stack.enter_context(running(root))
    node.install(version(1, "1"))
    assert files[0].heard() == {"": MODIFY | ATTRIB | CLOSE_WRITE}
    folder, same = Watch(stack, root / "d"), Watch(stack, root / "d/same")
    link = Watch(stack, root / "d/a", DONT_FOLLOW)
    for number in range(2, 7):
        node.install(version(number, str(number)), fails=number == 4)
        check()
    node.installer.note_purge(6)
    node.install(version(7, "7"))
    check()
    node.close()
    install(root, version(8, "8"))
    check()


def test_a_write_is_heard_of_only_once_it_is_live(tmp_path, stack):
    async def check(config, staged):
        assert not any(mask & ~ATTRIB for its in watches for mask in its.heard().values())

    async def reload(config):
        heard.append((all(its.heard() for its in watches), (root / "d/a").read_text()))
        await usual(config)

    root, heard = tmp_path / "dir", []
    node = stack.enter_context(running(root))
    node.install(version(1, "1"))
    watches, usual = [Watch(stack, root / "d/a")], node.service.reload
    node.install(version(2, "1", "2"))
    node.service.check, node.service.reload = check, reload
    node.install(version(3, "3", "2"), fails=True)
    assert heard == [(True, "3"), (True, "1")]


def test_a_file_that_changed_before_causes_no_event_when_another_does(tmp_path, stack):
    node = stack.enter_context(running(root := tmp_path / "dir"))
    node.install(version(1, "1"))
    old = Watch(stack, root / "d/a")
    node.install(version(2, "2"))
    new = Watch(stack, root / "d/a")
    assert old.heard()
    node.install(version(3, "2", "3"), version(4, "2", "4"))
    assert (old.heard(), new.heard()) == ({}, {})


def test_a_repair_is_heard_of(tmp_path, stack):
    node = stack.enter_context(running(root := tmp_path / "dir"))
    node.install(version(1, "1"))
    node.installer.note_purge(2)
    watches = Watch(stack, root / "d/a"), Watch(stack, root / "d")
    for text in ("x", "y"):
        (root / "d/a").write_text(text)
        watches[0].heard()
        node.beat()
        assert [mask & MODIFY for its in watches for mask in its.heard().values()] == [MODIFY] * 2


def test_a_rollback_that_a_crash_kept_from_watchers_is_heard_of_at_the_start(tmp_path, stack):
    install(root := tmp_path / "dir", version(1, "1"))
    with running(root) as node:
        node.folder.show(version(2, "2"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(watchers.Watchers, "announce", lambda *_: None)
            node.folder.show(node.folder.held)
    folder = Watch(stack, root / "d")
    install(root)
    assert list(folder.heard()) == ["a"]


@pytest.mark.thorough
def test_few_replaced_files_are_kept_but_a_watched_one_is(tmp_path, stack, monkeypatch):
    monkeypatch.setattr(watchers, "_MAX_FILES", 4)
    node = stack.enter_context(running(root := tmp_path / "dir"))
    node.install(version(1, "1"))
    watch = Watch(stack, root / "d/a")
    for number in range(2, 12):
        node.install(version(number, str(number)))
        assert watch.heard()[""] & (MODIFY | DELETE_SELF) == MODIFY
        assert len(os.listdir(root / ".onceward/watched")) <= 4
