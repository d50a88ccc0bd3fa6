"""The folder of each version, and `current`, the link to the one that is live."""

import contextlib
import os
import stat
from collections.abc import Collection
from pathlib import Path

from onceward.config import bundle
from onceward.config.bundle import Config
from onceward.config.node.permissions import PRIVATE, Permissions, sync
from onceward.config.node.state import State, remove


class Generations:
    """A folder that has been live has a list of its files beside it, by which edits are found."""

    def __init__(self, state: State, permissions: Permissions) -> None:
        self._state, self._permissions = state, permissions
        self._before: Path | None = None

    def place_of(self, config: Config) -> Path:
        return self._state.versions / f"{config.version}-{config.hash[:12]}"

    @property
    def live(self) -> Path | None:
        current = self._state.current
        return self._state.home / os.readlink(current) if current.is_symlink() else None

    def faults(self, config: Config) -> list[str]:
        """Make the version's folders, and return the paths that lack their content."""
        place = self.place_of(config)
        for folder in (place, *(place / path for path in sorted(bundle.folders_of(config.files)))):
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
            self._permissions.make_folder(folder)
        return [path for path, data in config.files.items() if not self._holds(place / path, data)]

    def write(self, config: Config, paths: Collection[str]) -> None:
        place = self.place_of(config)
        for path in paths:
            if (place / path).is_dir():
                remove(place / path)
            elif (place / path).is_file() and _listing(place).exists():
                self._state.save(place / path, path)  # it was edited through its link
            self._permissions.write(place / path, config.files[path], self._state.scratch)
        for folder in {(place / path).parent for path in paths}:
            sync(folder)

    def switch_to(self, config: Config) -> None:
        state, place = self._state, self.place_of(config)
        if not _listing(place).exists():
            PRIVATE.write(_listing(place), bundle.manifest_of(config.files), state.scratch)
        if place == (live := self.live):
            return
        (draft := state.spare_path()).symlink_to(place.relative_to(state.home))
        if not live:  # a copy of DIR may have made a folder of it
            remove(state.current)
        os.replace(draft, state.current)
        self._before = live
        sync(state.home)

    def stand_in(self, found: Path, path: str) -> None:
        """So that a found file reads the same, to the same users, from its link to the switch."""
        stand_in = self._state.current / path
        for parent in bundle.parents_of(path):
            self._permissions.make_folder(self._state.current / parent)
        remove(stand_in)
        if found.is_symlink():
            stand_in.symlink_to(os.path.realpath(found))
        else:
            os.replace(self._state.twin_of(found), stand_in)
        sync(stand_in.parent)

    def prune(self, held: Config) -> None:
        """The one before the live one stays, for a reader who is still in it."""
        for place in filter(Path.is_dir, self._state.versions.iterdir()):
            if place == self.live:
                _keep_only(place, held.files)
                continue
            if (listing := _listing(place)).exists():
                listed = bundle.read_manifest(listing.read_bytes())
                for path, hash_ in listed.items():
                    if (file := place / path).is_file() and _hash_of(file) != hash_:
                        self._state.save(file, path)
                _keep_only(place, listed)
                listing.unlink()
            if place != self._before:
                with contextlib.suppress(OSError):  # a hook may have left what we cannot delete
                    remove(place)

    def _holds(self, file: Path, data: bytes) -> bool:
        try:
            found = file.lstat()
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(found.st_mode) or found.st_size != len(data):
            return False
        self._permissions.give(file)
        return file.read_bytes() == data


def _listing(place: Path) -> Path:
    return place.with_suffix(".sha256")


def _hash_of(file: Path) -> str:
    return bundle.sha256(file.read_bytes())


def _keep_only(place: Path, paths: Collection[str]) -> None:
    """Stand-ins go, and whatever a check has left."""
    folders = bundle.folders_of(paths)
    for prefix in ("", *(f"{folder}/" for folder in folders)):
        with contextlib.suppress(OSError):
            for path in (prefix + name for name in os.listdir(place / prefix)):
                if path not in paths and path not in folders:
                    remove(place / path)
