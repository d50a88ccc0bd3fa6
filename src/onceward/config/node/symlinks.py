"""The paths that programs read: DIR/a/b is a link to .onceward/current/a/b.

So one rename of `current` changes every file. Each step here leaves what can be read as it was,
and none follows a link that is not ours.
"""

import contextlib
import ctypes
import enum
import os
import stat
from collections.abc import Collection
from pathlib import Path

from onceward.config import bundle
from onceward.config.node.permissions import Permissions, sync
from onceward.config.node.state import State, remove

_HERE, _EXCHANGE = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)


class Found(enum.Enum):
    NOTHING = enum.auto()
    OUR_LINK = enum.auto()
    FOLDER = enum.auto()
    OTHER = enum.auto()
    BEHIND_OUR_LINK = enum.auto()  # a file of the live version stands where its folder will be


class Symlinks:
    def __init__(self, state: State, permissions: Permissions) -> None:
        self._state, self._root, self._permissions = state, state.root, permissions

    def survey(self, paths: Collection[str]) -> dict[str, Found | None]:
        """What is at the paths and their folders. None is behind something of someone else's."""
        found: dict[str, Found | None] = {}
        for path in sorted({*paths, *bundle.folders_of(paths)}):
            match found.get(path.rpartition("/")[0], Found.FOLDER):
                case Found.FOLDER:
                    found[path] = self._look_at(path)
                case Found.NOTHING:
                    found[path] = Found.NOTHING
                case Found.OUR_LINK | Found.BEHIND_OUR_LINK:
                    found[path] = Found.BEHIND_OUR_LINK
                case _:
                    found[path] = None
        return found

    def obstacles(self, files: Collection[str], found: dict[str, Found | None]) -> list[str]:
        """Others' files or links where a folder must be, and their folders where a file must."""
        return [
            path
            for path, what in found.items()
            if (what is Found.OTHER and path not in files)
            or (what is Found.FOLDER and path in files and not self._is_all_ours(path))
        ]

    def add(self, files: Collection[str], found: dict[str, Found | None]) -> None:
        """Before the switch. A new link leads nowhere until then."""
        changed = set()
        for path, what in found.items():
            place = self._root / path
            if path not in files:
                if what is Found.NOTHING:
                    self._permissions.make_folder(place)
                continue
            if what is Found.NOTHING:
                place.symlink_to(_target(path))
            elif what in (Found.OTHER, Found.FOLDER):
                (draft := self._state.spare_path()).symlink_to(_target(path))
                _swap(draft, place) if what is Found.FOLDER else os.replace(draft, place)
            else:
                continue
            changed.add(place.parent)
        for folder in changed:
            sync(folder)

    def tidy(self, files: Collection[str]) -> None:
        """After the switch."""
        journal, needed = self._state.journal, bundle.folders_of(files)
        old = (journal.links | journal.folders - {"."}).difference(files)
        for path, what in reversed(self.survey(old).items()):
            place = self._root / path
            if what is Found.OUR_LINK and path in needed:
                self._unfold(path, files)
            elif what is Found.OUR_LINK and path in journal.displaced:
                saved = self._state.home / journal.displaced[path]
                os.replace(saved, place) if os.path.lexists(saved) else place.unlink()
                sync(place.parent)
            elif what is Found.OUR_LINK and path not in files:
                place.unlink()
                sync(place.parent)
            elif what is Found.FOLDER and path in journal.folders and path not in needed:
                with contextlib.suppress(OSError):  # someone else has put a file in it
                    place.rmdir()

    def _unfold(self, top: str, files: Collection[str]) -> None:
        """Turn a link to a folder into a folder of links, where others' files are safe."""
        inside = [path for path in files if path.startswith(f"{top}/")]
        draft, below = self._state.spare_path(), len(top) + 1
        folders = [draft / its[below:] for its in sorted(bundle.folders_of(inside)) if its >= top]
        for folder in folders:
            self._permissions.make_folder(folder)
        for path in inside:
            (draft / path[below:]).symlink_to(_target(path))
        for folder in folders:
            sync(folder)
        _swap(draft, self._root / top)
        sync((self._root / top).parent)

    def _look_at(self, path: str) -> Found:
        place = f"{self._root}/{path}"
        try:
            mode = os.lstat(place).st_mode
        except FileNotFoundError:
            return Found.NOTHING
        if stat.S_ISLNK(mode) and os.readlink(place) == _target(path):
            return Found.OUR_LINK
        return Found.FOLDER if stat.S_ISDIR(mode) else Found.OTHER

    def _is_all_ours(self, folder: str) -> bool:
        paths = (f"{folder}/{name}" for name in os.listdir(self._root / folder))
        return all(
            (what := self._look_at(path)) is Found.OUR_LINK
            or (what is Found.FOLDER and self._is_all_ours(path))
            for path in paths
        )


def _target(path: str) -> str:
    """Relative, so that DIR can be moved, or mounted in a container."""
    return f"{'../' * path.count('/')}{bundle.STATE}/current/{path}"


def _swap(draft: Path, place: Path) -> None:
    """A plain rename cannot put a link in a folder's place, or the reverse."""
    if not _renameat2 or _renameat2(_HERE, bytes(draft), _HERE, bytes(place), _EXCHANGE):
        in_background = draft.with_suffix(".old")
        os.rename(place, in_background)
        os.rename(draft, place)
        draft = in_background
    remove(draft)
