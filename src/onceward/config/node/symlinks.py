"""The links that programs read: DIR/a/b points to .onceward/current/a/b.

One rename of `current` therefore changes every file. No step here changes what a program reads, and
none follows a link that the agent did not make.
"""

import contextlib
import enum
import os
import stat
from collections.abc import Collection
from pathlib import Path

from onceward.config import bundle
from onceward.config.bundle import Config
from onceward.config.node.modes import Modes
from onceward.config.node.permissions import LINUX, sync, sync_all
from onceward.config.node.state import State, remove

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_renameat2 = getattr(LINUX, "renameat2", None)


class Found(enum.Enum):
    NOTHING = enum.auto()
    OUR_LINK = enum.auto()
    FOLDER = enum.auto()
    OTHER = enum.auto()
    BEHIND_OUR_LINK = enum.auto()  # the live version has a file where this path needs a folder


class Symlinks:
    def __init__(self, state: State, modes: Modes) -> None:
        self._state, self._root, self._modes = state, state.root, modes

    def scan(
        self, files: Collection[str], folders: Collection[str] = ()
    ) -> dict[str, Found | None]:
        """Return what is at each path and folder, or None behind someone else's file or link."""
        found: dict[str, Found | None] = {}
        paths = {*files, *folders}
        for path in sorted(paths | bundle.folders_of(paths)):
            match found.get(path.rpartition("/")[0], Found.FOLDER):
                case Found.FOLDER:
                    found[path] = self._classify(path)
                case Found.NOTHING:
                    found[path] = Found.NOTHING
                case Found.OUR_LINK | Found.BEHIND_OUR_LINK:
                    found[path] = Found.BEHIND_OUR_LINK
                case _:
                    found[path] = None
        return found

    def obstacles(self, config: Config, found: dict[str, Found | None]) -> list[str]:
        """Return the paths where someone else's file blocks a folder, or their folder a file."""
        files = config.files
        # Nothing is put in an empty folder, so their link to a folder will do for one.
        met = {path for path in config.layout.folders if (self._root / path).is_dir()}
        return [
            path
            for path, what in found.items()
            if (what is Found.OTHER and path not in files and path not in met)
            or (what is Found.FOLDER and path in files and not self._is_all_ours(path))
        ]

    def add(self, files: Collection[str], found: dict[str, Found | None]) -> None:
        """Make the missing links and folders before the switch. A new link dangles until then."""
        changed = set()
        for path, what in found.items():
            location = self._root / path
            if path not in files:
                if what is Found.NOTHING:
                    self._modes.of_outer_folder(path).make_folder(location)
                continue
            if what is Found.NOTHING:
                location.symlink_to(_target(path))
            elif what in (Found.OTHER, Found.FOLDER):
                (draft := self._state.new_scratch_path()).symlink_to(_target(path))
                _swap(draft, location) if what is Found.FOLDER else os.replace(draft, location)
            else:
                continue
            changed.add(location.parent)
        sync_all(changed, self._root)

    def tidy(self, config: Config) -> None:
        """Remove the old links and folders after the switch, and put displaced files back."""
        journal, files, needed = self._state.journal, config.files, bundle.folders_in(config)
        old = (journal.links | journal.folders - {"."}).difference(files)
        for path, what in reversed(self.scan(old).items()):
            location = self._root / path
            if what is Found.OUR_LINK and path in needed:
                self._unfold(path, config)
            elif what is Found.OUR_LINK and path in journal.displaced:
                saved = self._state.home / journal.displaced[path]
                os.replace(saved, location) if os.path.lexists(saved) else location.unlink()
                sync(location.parent)
            elif what is Found.OUR_LINK and path not in files:
                location.unlink()
                sync(location.parent)
            elif what is Found.FOLDER and path in journal.folders and path not in needed:
                with contextlib.suppress(OSError):  # someone else has put a file in it
                    location.rmdir()

    def _unfold(self, top: str, config: Config) -> None:
        """Turn a link to a folder into a folder of links, so that others can add files to it."""
        inside = [path for path in config.files if path.startswith(f"{top}/")]
        draft, below = self._state.new_scratch_path(), len(top) + 1
        folders = sorted(p for p in bundle.folders_in(config) if f"{p}/".startswith(f"{top}/"))
        for path in folders:
            self._modes.of_outer_folder(path).make_folder(draft / path[below:])
        for path in inside:
            (draft / path[below:]).symlink_to(_target(path))
        sync_all([draft / path[below:] for path in folders], draft)
        _swap(draft, self._root / top)
        sync((self._root / top).parent)

    def _classify(self, path: str) -> Found:
        if is_our_link(self._root, path):
            return Found.OUR_LINK
        try:
            mode = os.lstat(f"{self._root}/{path}").st_mode
        except FileNotFoundError:
            return Found.NOTHING
        return Found.FOLDER if stat.S_ISDIR(mode) else Found.OTHER

    def _is_all_ours(self, folder: str) -> bool:
        paths = (f"{folder}/{name}" for name in os.listdir(self._root / folder))
        return all(
            (what := self._classify(path)) is Found.OUR_LINK
            or (what is Found.FOLDER and self._is_all_ours(path))
            for path in paths
        )


def is_our_link(root: Path, path: str) -> bool:
    try:
        return os.readlink(f"{root}/{path}") == _target(path)
    except OSError:
        return False


def _target(path: str) -> str:
    """Return the link's target. It is relative, so that DIR can be moved or mounted."""
    return f"{'../' * path.count('/')}{bundle.STATE_FOLDER}/current/{path}"


def _swap(draft: Path, location: Path) -> None:
    """Replace a folder with a link or the reverse, which a plain rename cannot do."""
    if not _renameat2 or _renameat2(
        _AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(location), _RENAME_EXCHANGE
    ):
        replaced = draft.with_suffix(".old")
        os.rename(location, replaced)
        os.rename(draft, location)
        draft = replaced
    remove(draft)
