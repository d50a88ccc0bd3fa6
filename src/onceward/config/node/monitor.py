"""Picks the few paths that an idle agent compares with its copy at each heartbeat."""

import contextlib
import ctypes
import itertools
import logging
import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from onceward.config.node import forks
from onceward.config.node.permissions import LINUX

logger = logging.getLogger("onceward")

# This many paths are looked at in turn at each heartbeat, which finds what inotify cannot report.
BATCH_SIZE = 32
_BATCH_SIZE_WITHOUT_INOTIFY = 1000

_MODIFY, _ATTRIB, _MOVED, _CREATE, _DELETE, _OVERFLOW = 0x2, 0x4, 0xC0, 0x100, 0x200, 0x4000
_OF_LINKS = _ATTRIB | _MOVED | _CREATE | _DELETE
_EVENT = struct.Struct("iIII")


class Monitor:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._folders: dict[int, str] = {}
        self._turns: Iterator[str] = iter(())
        self._batch_size, self._has_warned = 0, False

    def watch(self, root: Path, tree: Path, files: Collection[str], folders: set[str]) -> None:
        """Begin to watch these paths, both in DIR and in the live version."""
        paths = [*folders, *files]
        self._turns, self._batch_size = itertools.cycle(paths), min(len(paths), BATCH_SIZE)
        self.close()
        if len(paths) <= BATCH_SIZE:
            return
        try:
            self._add_watches(root, tree, folders)
        except OSError as error:
            self.close()
            self._batch_size = min(len(paths), _BATCH_SIZE_WITHOUT_INOTIFY)
            if self._batch_size < len(paths) and not self._has_warned:
                self._has_warned = True
                logger.warning("Edits in %s are found more slowly without inotify: %s", root, error)

    def next_batch(self) -> list[str]:
        return list(itertools.islice(self._turns, self._batch_size))

    def changed(self) -> set[str]:
        """Return the paths with events since the last call. "" means that any may have changed."""
        paths = set()
        with contextlib.suppress(BlockingIOError):
            while self._descriptor is not None:
                events, start = os.read(self._descriptor, 1 << 16), 0
                while start < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, start)
                    start += _EVENT.size + length
                    name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                    path = f"{self._folders.get(watch, '')}/{name}".strip("/")
                    paths.add("" if mask & _OVERFLOW else path)
        return paths

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor, self._folders = self._descriptor, None, {}
            forks.close(descriptor)

    def _add_watches(self, root: Path, tree: Path, folders: set[str]) -> None:
        if not LINUX:
            raise OSError("this is not Linux")
        self._descriptor = _checked(LINUX.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        forks.keep_from_children(self._descriptor)
        # Writes in DIR itself are to other files, such as a busy log.
        for top, mask in ((root, _OF_LINKS), (tree, _OF_LINKS | _MODIFY)):
            for folder in folders:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    watch = LINUX.inotify_add_watch(self._descriptor, bytes(top / folder), mask)
                    self._folders[_checked(watch)] = folder


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
