"""A node's DIR. Each change can be cut short at any point, and is whole or not there."""

import os
from pathlib import Path

from onceward.config import bundle
from onceward.config.bundle import Config
from onceward.config.node.generations import Generations
from onceward.config.node.hooks import Rejection
from onceward.config.node.installer import NOTHING
from onceward.config.node.permissions import Permissions
from onceward.config.node.state import State
from onceward.config.node.symlinks import Found, Symlinks
from onceward.errors import ConfigurationError


class Folder:
    def __init__(self, root: str | os.PathLike[str], name: str, permissions: Permissions) -> None:
        if not os.fspath(root):
            raise ConfigurationError("the agent's folder is given as empty text")
        self.state = State(Path(root).resolve(), name, permissions)
        try:
            self.state.start()
            self.held = self.state.read_applied() or self._what_is_live()
            """What to go back to."""
        except BaseException as error:
            self.state.close()
            if not isinstance(error, OSError):
                raise
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigurationError(f"cannot use {error.filename or root}: {cause}") from None
        self._generations = Generations(self.state, permissions)
        self._links = Symlinks(self.state, permissions)

    @property
    def owes_reload(self) -> bool:
        """Whether the files have changed since a reload last passed."""
        return self.state.journal.owes_reload

    @property
    def was_empty(self) -> bool:
        """Whether going back leaves nothing for a program to load."""
        return not (self.held.files or self.state.journal.displaced)

    def stage(self, config: Config) -> Path:
        """Have the version's files in a folder of their own."""
        self.state.open()
        generations = self._generations
        place, faults = generations.place_of(config), generations.faults(config)
        if faults and place == generations.live:
            self._owe_reload()
        generations.write(config, faults)
        return place

    def show(self, config: Config) -> None:
        """Make DIR hold this version. It serves to go live, to go back, and to repair.

        Going back writes no data, so it works on a full disk.
        """
        if config is NOTHING and not self.owes_reload:
            return
        place, state, files = self.stage(config), self.state, config.files
        journal, found = state.journal, self._links.survey(files)
        if obstacles := self._links.obstacles(files, found):
            self._clear(obstacles, config)
            found = self._links.survey(files)
        unlinked = [path for path in files if found[path] is not Found.OUR_LINK]
        for path in unlinked:
            if found[path] is Found.OTHER:
                self._displace(path)
        journal.links |= files.keys()
        journal.folders |= {p for p in found if p not in files and found[p] is not Found.FOLDER}
        if unlinked or place != self._generations.live:
            self._owe_reload()
        self._links.add(files, found)
        self._generations.switch_to(config)
        self._links.tidy(files)
        if config is self.held and config.version and not state.has_applied:
            state.write_applied(config)

    def commit(self, config: Config) -> None:
        """From here on the version stays."""
        self.state.write_applied(config)
        self.held = config
        self.state.write_refusal(None)

    def settle(self, still_owes_reload: bool) -> None:
        """With the held version shown, forget the way back."""
        state, journal = self.state, self.state.journal
        self._generations.prune(self.held)
        journal.links, journal.displaced = set(self.held.files), {}
        journal.folders = {path for path in journal.folders if (state.root / path).is_dir()}
        journal.owes_reload = still_owes_reload
        state.write_journal()

    def _what_is_live(self) -> Config:
        """With no record of a version, its files must still outlast a rejection of the next."""
        state = self.state
        if self.owes_reload and not state.has_applied:  # the first one was cut short
            return NOTHING
        live = {path: state.current / path for path in state.journal.links}
        files = {path: file.read_bytes() for path, file in live.items() if file.is_file()}
        return Config(0, bundle.hash_of(files), files) if files else NOTHING

    def _clear(self, obstacles: list[str], config: Config) -> None:
        """A new version yields to what is there. The held one was there first."""
        if config is not self.held:
            kind = "file" if obstacles[0] in config.files else "folder"
            raise Rejection(
                f"{obstacles[0][:500]} must be a {kind}, but the node has other files there"
            )
        for path in obstacles:
            self.state.save(self.state.root / path, path, moving=True)

    def _displace(self, path: str) -> None:
        state, found = self.state, self.state.root / path
        saved = state.save(found, path)
        if path in self.held.files:  # ours, which an editor has replaced
            return
        state.journal.displaced[path] = saved
        if not (self._generations.live and state.current.is_dir()):
            self.stage(self.held)
            self._generations.switch_to(self.held)
        self._generations.stand_in(found, path)

    def _owe_reload(self) -> None:
        self.state.journal.owes_reload = True
        self.state.write_journal()
