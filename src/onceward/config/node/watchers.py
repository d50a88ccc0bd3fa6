"""Tells programs that watch their files of a change, which the switch of `current` does not do.

inotify watches an inode, and a program's watch stays on the one that was live when it began. So
replaced files are kept in `watched`, and each of them gets the events of its path.
"""

import collections
import contextlib
import ctypes
import fcntl
import glob
import os
import re
import signal
import stat
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from onceward.config import bundle
from onceward.config.node.permissions import LINUX, PRIVATE_FOLDER
from onceward.config.node.state import State
from onceward.config.node.symlinks import is_our_link

# Past either limit, the oldest files go until half of it is left, unless a watch on them is seen.
_MAX_FILES, _MAX_BYTES = 400, 8 << 20

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_UTIME_NOW, _UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2
_ONLY_MTIME = (ctypes.c_long * 4)(0, _UTIME_OMIT, 0, _UTIME_NOW)
_NAME = re.compile(r"(\d+)-([0-9a-f]+)-\d+")


class _Replaced(NamedTuple):
    version: int
    key: str
    file: Path


class Watchers:
    """No failure here is raised, so that a full disk cannot stop a rollback."""

    def __init__(self, state: State) -> None:
        self._state, self._folder = state, state.home / "watched"

    def keep(self, file: Path, path: str, version: int) -> None:
        """Keep a file that is about to be replaced. Version 0 means that it is the user's own."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := file.lstat()).st_mode):
                PRIVATE_FOLDER.make_folder(self._folder)
                os.link(file, self._folder / f"{version}-{_key(path)}-{found.st_ino}")

    def announce(self, paths: Collection[str]) -> None:
        """Cause the events of a write and of a rename for paths whose new content is live."""
        if not paths:
            return
        replaced = collections.defaultdict(list)
        for each in self._list():
            replaced[each.key].append(each.file)
        trees = self._state.trees()
        for path in paths:
            with contextlib.suppress(OSError):
                self._announce_in_folder(path)
            for file in (*(tree / path for tree in trees), *replaced[_key(path)]):
                _touch(file)

    def trim(self) -> None:
        with contextlib.suppress(OSError):
            files = [(each.file, each.file.lstat()) for each in sorted(self._list(), reverse=True)]
            if len(files) <= _MAX_FILES and sum(its.st_size for _, its in files) <= _MAX_BYTES:
                return
            watched, count, size = _watched_inodes(), 0, 0
            for file, found in files:
                if count < _MAX_FILES // 2 and size + found.st_size <= _MAX_BYTES // 2:
                    count, size = count + 1, size + found.st_size
                elif found.st_ino not in watched:
                    file.unlink()

    def erase(self, last_version: int, live_version: int) -> None:
        """Erase the files of this version and lower ones. It raises if one stays."""
        for version, _, file in self._list():
            found = file.lstat()
            if version == live_version and found.st_nlink > 1:  # an edit, which stays saved
                continue
            if 0 < version <= last_version and found.st_size and not _empty(file):
                file.unlink()

    def _list(self) -> list[_Replaced]:
        with contextlib.suppress(FileNotFoundError):
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self._folder)))
            return [_Replaced(int(its[1]), its[2], self._folder / its[0]) for its in matches]
        return []

    def _announce_in_folder(self, path: str) -> None:
        """Rename a new link over the path's link, and then that one back, as it may be watched."""
        state, location = self._state, self._state.root / path
        if not is_our_link(state.root, path):
            return
        _set_times(location)
        (new := state.new_scratch_path()).symlink_to(os.readlink(location))
        old = state.new_scratch_path()
        with contextlib.suppress(OSError):  # this file system has no hard links
            os.link(location, old, follow_symlinks=False)
        os.replace(new, location)
        os.replace(old, location)


def _key(path: str) -> str:
    return bundle.sha256(path.encode())[:16]


def _set_times(file: Path) -> None:
    """Cause IN_ATTRIB and IN_MODIFY on a file or link, and on its folder."""
    os.utime(file, follow_symlinks=False)
    if LINUX:  # to inotify, a new mtime without a new atime is a write
        LINUX.utimensat(_AT_FDCWD, bytes(file), _ONLY_MTIME, _AT_SYMLINK_NOFOLLOW)


def _touch(file: Path) -> None:
    """Cause IN_ATTRIB, IN_MODIFY and IN_CLOSE_WRITE on a file, without changing its content."""
    with contextlib.suppress(OSError):
        if not stat.S_ISREG((found := file.lstat()).st_mode):
            return
        _set_times(file)
        if found.st_mode & 0o111:
            with file.open("rb") as opened:
                if opened.read(4).startswith((b"#!", b"\x7fELF")):
                    return  # a program cannot be started while it is open for writing
        os.close(os.open(file, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def _empty(file: Path) -> bool:
    """Empty a file, unless it has another name, or a program has it open or mapped."""
    if not LINUX or file.lstat().st_nlink > 1:
        return False
    with contextlib.suppress(OSError):
        file.chmod(file.lstat().st_mode & 0o777 | 0o200)
        with file.open("r+b") as opened:
            # The kernel grants this lease only to a file's sole user. If another one comes, it
            # sends a signal, and the usual one would end this process.
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            opened.truncate(0)
        return True
    return False


def _watched_inodes() -> set[int]:
    """Return the inodes that are watched by the processes which this one may look into."""
    inodes: set[int] = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == "anon_inode:inotify":
                text = Path(link.replace("/fd/", "/fdinfo/")).read_text()
                inodes.update(int(inode, 16) for inode in re.findall(r" ino:([0-9a-f]+)", text))
    return inodes
