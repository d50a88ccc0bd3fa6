"""The folder on a node, DIR, which shows one whole version."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from onceward.config import bundle
from onceward.config.bundle import NO_CONFIG, Config
from onceward.config.node.hooks import Rejection
from onceward.config.node.modes import Modes
from onceward.config.node.monitor import Monitor
from onceward.config.node.permissions import FileOptions
from onceward.config.node.state import State, version_of
from onceward.config.node.symlinks import Found, Symlinks, is_our_link
from onceward.config.node.versions import Versions
from onceward.config.node.watchers import Watchers
from onceward.errors import ConfigurationError


class AgentFolder:
    """The folder that the agent keeps. A crash at any point leaves one whole version in it."""

    def __init__(self, root: str | os.PathLike[str], name: str, options: FileOptions) -> None:
        if not os.fspath(root):
            raise ConfigurationError("the agent's folder is given as empty text")
        self.state = state = State(Path(root).resolve(), name)
        self._watchers, self._monitor = Watchers(state), Monitor()
        try:
            is_new = state.open()
            state.read()
            self.held = state.read_applied() or self._read_live_files()
            """The last applied version, which a rollback restores."""
            self._modes = Modes(state, options)
            if is_new:
                options.for_folders.apply_to(state.root)
            self._versions = Versions(state, self._modes, self._watchers, self.held)
            self._prepare()
            state.write_journal()
            self._links = Symlinks(state, self._modes)
            # A crash may have come before the watchers were told.
            self._unannounced = self._versions.unsettled_paths() if state.owes_reload else set()
        except BaseException as error:
            state.close()
            if not isinstance(error, OSError):
                raise
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigurationError(f"cannot use {error.filename or root}: {cause}") from None
        self._folders: set[str] = set()
        self._was_intact = False
        self._checking: Config | None = None
        self.purged = 0
        """No old copy of this version or a lower one is kept."""
        self._erased = 0

    @property
    def owes_reload(self) -> bool:
        """Whether the files have changed since a reload last passed."""
        return self.state.owes_reload

    @property
    def owes_purge(self) -> bool:
        return self._erased < self.purged

    @property
    def was_empty(self) -> bool:
        """Whether a rollback leaves no files for a program to load."""
        return not (self.held.files or self.state.journal.displaced)

    def close(self) -> None:
        self._monitor.close()
        self.state.close()

    def is_intact(self) -> bool:
        """Return whether nothing suggests a change on disk, without looking at every file."""
        state, changed = self.state, self._monitor.changed()
        edited = [path for path in changed if path in self.held.files]
        self._was_intact = (
            self._was_intact
            and not state.owes_reload
            and state.is_locked
            and (state.is_record_intact or not self.held.version)
            and self._folders.isdisjoint(changed)
            and self._are_intact([*edited, *self._monitor.next_batch()])
        )
        return self._was_intact

    def stage(self, config: Config) -> Path:
        """Write the version's files to a folder for its check, and return that folder."""
        self._begin(config)
        self._checking = config
        return self._versions.stage(config)

    def remove_staged(self) -> None:
        self._versions.remove_staged()

    def show(self, config: Config) -> None:
        """Make DIR show this version. Applying, rolling back and repairing all use this.

        A rollback writes no file contents, so it works on a full disk.
        """
        if config is NO_CONFIG and not self.owes_reload:
            return
        tree, state, files = self._write_tree(config), self.state, config.files
        if tree != state.live:
            self._relink_outgoing(config)
        journal, found = state.journal, self._links.scan(files, config.layout.folders)
        if obstacles := self._links.obstacles(config, found):
            self._clear_obstacles(obstacles, config)
            found = self._links.scan(files, config.layout.folders)
        unlinked = [path for path in files if found[path] is not Found.OUR_LINK]
        for path in unlinked:
            if found[path] is Found.OTHER:
                self._displace(path, config)
        missing = {
            path
            for path, what in found.items()
            if path not in files and what not in (Found.FOLDER, Found.OTHER)
        }
        journal.links |= files.keys()
        journal.folders |= missing
        # The way back has been in the journal since the switch, so a rollback need not write it.
        is_rollback = config is self.held and state.owes_reload
        if (unlinked or missing or tree != state.live) and not is_rollback:
            self._owe_reload()
        self._links.add(files, found)
        self._unannounced.update(unlinked)
        self._unannounced |= self._versions.switch_to(config, self.held)
        self._links.tidy(config)
        self._watchers.announce(self._unannounced)
        self._unannounced.clear()
        journal.resets_modes = False
        if config is self.held and config.version and not state.is_record_intact:
            state.write_applied(config)

    def commit(self, config: Config) -> None:
        """Record the version as applied, after which it is not rolled back."""
        self.state.write_applied(config, self.held)
        self.held = config
        self.state.write_rejection(None)

    def settle(self, still_owes_reload: bool) -> None:
        """Delete what a rollback would have needed. Call it while the held version is live."""
        state, journal, held, purged = self.state, self.state.journal, self.held, self.purged
        self._open()
        journal.kept = {  # a file that is the user's again is looked at anew next time
            path: kept
            for path, kept in journal.kept.items()
            if path in held.files or not os.path.lexists(state.root / path)
        }
        self._prepare()
        self._versions.prune(held, purged)
        journal.links, journal.displaced = set(held.files), {}
        journal.folders = {path for path in journal.folders if (state.root / path).is_dir()}
        state.owes_reload = still_owes_reload
        state.write_journal()
        self._watchers.trim()
        if purged:
            self._erase(purged)
        self._folders = {"", *bundle.folders_in(held)} if held.files else set()
        self._monitor.watch(state.root, self._versions.path_of(held), held.files, self._folders)
        self._was_intact = self._are_intact([*self._folders, *held.files])

    def purge(self) -> None:
        """Erase the old copies of purged versions, while the held version is live."""
        purged, state = self.purged, self.state
        if state.journal.displaced or state.live not in (None, self._versions.path_of(self.held)):
            return  # a rollback has yet to succeed, and needs what is here
        self._open()
        self._versions.prune(self.held, purged)
        self._erase(purged)

    def _erase(self, purged: int) -> None:
        self.state.erase(purged, self.held)
        self._watchers.erase(purged, self.held.version)
        self._erased = purged

    def _begin(self, config: Config) -> None:
        """Decide the permissions of the version's files and folders."""
        is_checked, self._checking, self._was_intact = config is self._checking, None, False
        self._open(is_checked=is_checked)
        executable = set(config.layout.executable)
        new_paths = config.files.keys() - self.held.files.keys()
        for path, what in self._links.scan(new_paths).items():
            # A chmod by the check comes before the mode of the file that is taken over.
            is_decided = is_checked and path in self.state.journal.kept
            if what is Found.OTHER and path in new_paths and not is_decided:
                self._modes.take_over(path, path in executable)
        self._prepare(config)
        self._modes.check_folders(new_paths)

    def _write_tree(self, config: Config) -> Path:
        versions, held = self._versions, self.held
        self._begin(config)
        if config is not held:
            versions.recycle(config, held)
        tree = versions.path_of(config)
        outdated = versions.outdated_paths(tree, config)
        if outdated and tree == self.state.live:
            self._owe_reload()
            self._unannounced.update(outdated)
        versions.write(tree, config, outdated, held)
        return tree

    def _open(self, *, is_checked: bool = False) -> None:
        if self.state.open():
            self._modes.of_outer_folder("").apply_to(self.state.root)
        self._versions.keep_chmods(is_checked=is_checked)

    def _prepare(self, *coming: Config) -> None:
        """Let those who may read the files through the folders that lead to the versions."""
        self._modes.read_outer_folders(self.held, *coming)
        for folder in (self.state.home, self.state.versions):
            self._modes.make_inner_folder(folder.resolve(), "")

    def _are_intact(self, paths: Iterable[str]) -> bool:
        root, tree = self.state.root, self._versions.path_of(self.held)
        if self.held.files and tree != self.state.live:
            return False
        with contextlib.suppress(OSError):
            return all(
                is_our_link(root, path) and self._versions.is_unchanged(tree, path)
                if path in self.held.files
                else self._is_folder_intact(tree, path)
                for path in paths
            )
        return False

    def _is_folder_intact(self, tree: Path, path: str) -> bool:
        outer = self.state.root / path
        return (
            outer.is_dir()
            and (not outer.is_symlink() or path in self.held.layout.folders)
            and self._modes.is_outer_folder_unchanged(path)
            and self._modes.of_inner_folder(path).matches((tree / path).lstat())
        )

    def _read_live_files(self) -> Config:
        """Return live files that have no record as version 0, so that a rollback keeps them."""
        state = self.state
        if self.owes_reload and not state.has_applied:  # a crash interrupted the first version
            return NO_CONFIG
        live = {path: state.current / path for path in state.journal.links}
        files = {path: file.read_bytes() for path, file in live.items() if file.is_file()}
        return Config(0, bundle.hash_of(files), files) if files else NO_CONFIG

    def _clear_obstacles(self, obstacles: list[str], config: Config) -> None:
        """Reject a new version that other files obstruct, or move them away for the held one."""
        if config is not self.held:
            kind = "file" if obstacles[0] in config.files else "folder"
            raise Rejection(
                f"{obstacles[0][:500]} must be a {kind}, but the node has other files there"
            )
        for path in obstacles:
            self.state.save(self.state.root / path, path, moving=True)

    def _relink_outgoing(self, config: Config) -> None:
        """Save files that have replaced our links at paths which the next switch removes."""
        state, is_rollback = self.state, config is self.held
        paths = (
            state.journal.links if is_rollback else self.held.files.keys()
        ) - config.files.keys()
        for path, what in self._links.scan(paths).items():
            if what is Found.OTHER and path in paths and (state.current / path).is_file():
                with contextlib.suppress(*[OSError] * is_rollback):  # a full disk must not stop it
                    self._save_edit(path)
                    self._links.add([path], {path: what})

    def _save_edit(self, path: str) -> None:
        """Save the file with which an editor has replaced our link.

        It was made from the live version, which during a rollback is not the held one.
        """
        state, found = self.state, self.state.root / path
        version = (version_of(state.live.name) if state.live else self.held.version) or 1
        state.save(found, path, version)
        self._watchers.keep(found, path, version)

    def _displace(self, path: str, config: Config) -> None:
        """Save someone else's file that is at a published path, before a link replaces it."""
        state, held, found = self.state, self.held, self.state.root / path
        if path in held.files:
            self._save_edit(path)
            return
        version = config.version if _has_content(found, config.files[path]) else 0
        state.journal.displaced[path] = state.save(found, path, version)
        self._watchers.keep(found, path, version)
        if not (state.live and state.current.is_dir()):
            self._write_tree(held)
            self._prepare(config)
            self._versions.switch_to(held, held)
        self._versions.copy_displaced(found, path)

    def _owe_reload(self) -> None:
        self.state.owes_reload = True
        self.state.write_journal()


def _has_content(file: Path, data: bytes) -> bool:
    is_regular = file.is_file() and not file.is_symlink()
    return is_regular and file.stat().st_size == len(data) and file.read_bytes() == data
