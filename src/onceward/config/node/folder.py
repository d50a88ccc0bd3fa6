"""A node's DIR. Each change can be cut short at any point, and is whole or not there."""

import contextlib
import os
import stat
from pathlib import Path

from onceward.config import bundle
from onceward.config.bundle import Config
from onceward.config.node.permissions import Permissions, sync
from onceward.config.node.state import State, remove
from onceward.config.node.symlinks import Found, Symlinks
from onceward.errors import ConfigurationError

NOTHING = Config(0, "", {})


class Folder:
    def __init__(self, root: str | os.PathLike[str], name: str, permissions: Permissions) -> None:
        if not os.fspath(root):
            raise ConfigurationError("the agent's folder is given as empty text")
        try:
            self.state = State(Path(root).resolve(), name, permissions)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigurationError(f"cannot use the folder {root}: {cause}") from None
        self._permissions = permissions
        self._links = Symlinks(self.state, permissions)
        self._before: Path | None = None

    def read(self) -> Config:
        """The last version applied. If its record is lost, the files on disk, as version 0."""
        state = self.state
        if applied := state.read_applied():
            return applied
        if state.journal.owes_reload and not state.has_applied:  # the first one was cut short
            return NOTHING
        live = {path: state.current / path for path in state.journal.links}
        files = {path: file.read_bytes() for path, file in live.items() if file.is_file()}
        return Config(0, bundle.hash_of(files), files) if files else NOTHING

    def stage(self, config: Config) -> Path:
        """Have the version's files in a folder of their own, exactly."""
        self.state.open()
        place = self._place_of(config)
        is_live = place == self._live()
        folders = [place, *(place / path for path in sorted(bundle.folders_of(config.files)))]
        for folder in folders:
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
            self._permissions.make_folder(folder)
        wrong = [path for path, data in config.files.items() if not self._holds(place / path, data)]
        if wrong and is_live:
            self._owe_reload()
        for path in wrong:
            if is_live and (place / path).is_file():  # it was edited through its link
                self.state.save(place / path, path)
            elif (place / path).is_dir():
                remove(place / path)
            self._permissions.write(place / path, config.files[path], self.state.scratch)
        for folder in {(place / path).parent for path in wrong}:
            sync(folder)
        return place

    def show(self, config: Config) -> None:
        """Make DIR hold this version. It serves to go live, to go back, and to repair."""
        if config is NOTHING and not self.state.journal.owes_reload:
            return
        place, state, files = self.stage(config), self.state, config.files
        journal, found = state.journal, self._links.survey(files)
        self._links.refuse_obstacles(files, found)
        unlinked = {path: found[path] for path in files if found[path] is not Found.OUR_LINK}
        for path in (path for path, what in unlinked.items() if what is Found.OTHER):
            saved = state.save(state.root / path, path)
            if path not in journal.links:
                journal.displaced[path] = saved
                self._stand_in(path)
        journal.links |= files.keys()
        journal.folders |= {p for p in found if p not in files and found[p] is not Found.FOLDER}
        if unlinked or place != self._live():
            self._owe_reload()
        self._links.add(files, found)
        if place != (live := self._live()):
            self._before = live
            self._switch_to(place)
        self._links.tidy(files)
        if "." in journal.folders:
            self._permissions.give(state.root)
        if config.version and not journal.owes_reload and not state.has_applied:
            state.write_applied(config)

    def settle(self, config: Config) -> None:
        """The version is shown and reloaded: forget the way back."""
        state, journal = self.state, self.state.journal
        journal.links, journal.displaced, journal.owes_reload = set(config.files), {}, False
        journal.folders = {path for path in journal.folders if (state.root / path).is_dir()}
        state.write_journal()
        # The one before stays, for a reader who is still in it.
        for place in set(state.versions.iterdir()) - {self._live(), self._before}:
            with contextlib.suppress(OSError):  # a hook may have left what we cannot delete
                remove(place)

    def _owe_reload(self) -> None:
        self.state.journal.owes_reload = True
        self.state.write_journal()

    def _place_of(self, config: Config) -> Path:
        return self.state.versions / f"{config.version}-{config.hash[:12]}"

    def _live(self) -> Path | None:
        current = self.state.current
        return self.state.home / os.readlink(current) if current.is_symlink() else None

    def _switch_to(self, place: Path) -> None:
        (draft := self.state.spare_path()).symlink_to(place.relative_to(self.state.home))
        if not self.state.current.is_symlink():  # a copy of DIR may have made a folder of it
            remove(self.state.current)
        os.replace(draft, self.state.current)
        sync(self.state.home)

    def _stand_in(self, path: str) -> None:
        """So that a found file still reads the same between its link and the switch."""
        if not self.state.current.is_dir():
            self._switch_to(self.stage(NOTHING))
        found, stand_in = self.state.root / path, self.state.current / path
        for parent in bundle.parents_of(path):
            self._permissions.make_folder(self.state.current / parent)
        remove(stand_in)
        if found.is_file():
            self._permissions.write(stand_in, found.read_bytes(), self.state.scratch)
            sync(stand_in.parent)

    def _holds(self, file: Path, data: bytes) -> bool:
        try:
            found = file.lstat()
            if not stat.S_ISREG(found.st_mode) or found.st_size != len(data):
                return False
        except FileNotFoundError:
            return False
        self._permissions.give(file)
        return file.read_bytes() == data
