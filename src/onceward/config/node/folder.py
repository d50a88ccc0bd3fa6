"""The folder on a node, DIR, and the copy of each version inside it."""

import contextlib
import os
import stat
from collections.abc import Collection
from pathlib import Path

from onceward.config import bundle
from onceward.config.bundle import NO_CONFIG, Config
from onceward.config.node.hooks import Rejection
from onceward.config.node.permissions import PRIVATE, Permissions, sync
from onceward.config.node.state import State, remove
from onceward.config.node.symlinks import Found, Symlinks
from onceward.errors import ConfigurationError


class AgentFolder:
    """The folder that the agent keeps. A crash at any point leaves one whole version in it."""

    def __init__(self, root: str | os.PathLike[str], name: str, permissions: Permissions) -> None:
        if not os.fspath(root):
            raise ConfigurationError("the agent's folder is given as empty text")
        self.state = State(Path(root).resolve(), name, permissions)
        try:
            self.state.start()
            self.held = self.state.read_applied() or self._read_live_files()
            """The last applied version, which a rollback restores."""
        except BaseException as error:
            self.state.close()
            if not isinstance(error, OSError):
                raise
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigurationError(f"cannot use {error.filename or root}: {cause}") from None
        self._versions = VersionFolders(self.state, permissions)
        self._links = Symlinks(self.state, permissions)

    @property
    def owes_reload(self) -> bool:
        """Whether the files have changed since a reload last passed."""
        return self.state.journal.owes_reload

    @property
    def was_empty(self) -> bool:
        """Whether a rollback leaves no files for a program to load."""
        return not (self.held.files or self.state.journal.displaced)

    def stage(self, config: Config) -> Path:
        """Write the version's files to a folder of their own, and return that folder."""
        self.state.open()
        versions = self._versions
        staged, outdated = versions.path_of(config), versions.outdated_paths(config)
        if outdated and staged == versions.live:
            self._owe_reload()
        versions.write(config, outdated)
        return staged

    def show(self, config: Config) -> None:
        """Make DIR show this version. Applying, rolling back and repairing all use this.

        A rollback writes no file contents, so it works on a full disk.
        """
        if config is NO_CONFIG and not self.owes_reload:
            return
        staged, state, files = self.stage(config), self.state, config.files
        journal, found = state.journal, self._links.scan(files)
        if obstacles := self._links.obstacles(files, found):
            self._clear_obstacles(obstacles, config)
            found = self._links.scan(files)
        unlinked = [path for path in files if found[path] is not Found.OUR_LINK]
        for path in unlinked:
            if found[path] is Found.OTHER:
                self._displace(path)
        journal.links |= files.keys()
        journal.folders |= {p for p in found if p not in files and found[p] is not Found.FOLDER}
        if unlinked or staged != self._versions.live:
            self._owe_reload()
        self._links.add(files, found)
        self._versions.switch_to(config)
        self._links.tidy(files)
        if config is self.held and config.version and not state.has_applied:
            state.write_applied(config)

    def commit(self, config: Config) -> None:
        """Record the version as applied, after which it is not rolled back."""
        self.state.write_applied(config)
        self.held = config
        self.state.write_rejection(None)

    def settle(self, still_owes_reload: bool) -> None:
        """Delete what a rollback would have needed. Call it while the held version is live."""
        state, journal = self.state, self.state.journal
        self._versions.prune(self.held)
        journal.links, journal.displaced = set(self.held.files), {}
        journal.folders = {path for path in journal.folders if (state.root / path).is_dir()}
        journal.owes_reload = still_owes_reload
        state.write_journal()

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

    def _displace(self, path: str) -> None:
        """Save someone else's file that is at a published path, before a link replaces it."""
        state, found = self.state, self.state.root / path
        saved = state.save(found, path)
        if path in self.held.files:  # it was our link, which an editor has replaced with a file
            return
        state.journal.displaced[path] = saved
        if not (self._versions.live and state.current.is_dir()):
            self.stage(self.held)
            self._versions.switch_to(self.held)
        self._versions.copy_displaced(found, path)

    def _owe_reload(self) -> None:
        self.state.journal.owes_reload = True
        self.state.write_journal()


class VersionFolders:
    """The folder of each version, and `current`, the link to the live one.

    A folder that has been live has a manifest beside it, which shows whether its files were edited.
    """

    def __init__(self, state: State, permissions: Permissions) -> None:
        self._state, self._permissions = state, permissions
        self._previous: Path | None = None

    def path_of(self, config: Config) -> Path:
        return self._state.versions / f"{config.version}-{config.hash[:12]}"

    @property
    def live(self) -> Path | None:
        current = self._state.current
        return self._state.home / os.readlink(current) if current.is_symlink() else None

    def outdated_paths(self, config: Config) -> list[str]:
        """Make the version's folders, and return the paths whose content is missing or wrong."""
        version_dir = self.path_of(config)
        for folder in (
            version_dir,
            *(version_dir / path for path in sorted(bundle.folders_of(config.files))),
        ):
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
            self._permissions.make_folder(folder)
        return [
            path for path, data in config.files.items() if not self._holds(version_dir / path, data)
        ]

    def write(self, config: Config, paths: Collection[str]) -> None:
        version_dir = self.path_of(config)
        for path in paths:
            if (version_dir / path).is_dir():
                remove(version_dir / path)
            elif (version_dir / path).is_file() and _manifest_path(version_dir).exists():
                self._state.save(version_dir / path, path)  # it was edited through its link
            self._permissions.write(version_dir / path, config.files[path], self._state.scratch)
        for folder in {(version_dir / path).parent for path in paths}:
            sync(folder)

    def switch_to(self, config: Config) -> None:
        state, version_dir = self._state, self.path_of(config)
        if not _manifest_path(version_dir).exists():
            PRIVATE.write(
                _manifest_path(version_dir), bundle.manifest_of(config.files), state.scratch
            )
        if version_dir == (live := self.live):
            return
        (draft := state.new_scratch_path()).symlink_to(version_dir.relative_to(state.home))
        if not live:  # copying DIR may have turned the link into a folder
            remove(state.current)
        os.replace(draft, state.current)
        self._previous = live
        sync(state.home)

    def copy_displaced(self, found: Path, path: str) -> None:
        """Copy a displaced file into the live version, with its owner and mode.

        Its path then reads the same between the moment it becomes a link and the switch.
        """
        copy_displaced = self._state.current / path
        for parent in bundle.parents_of(path):
            self._permissions.make_folder(self._state.current / parent)
        remove(copy_displaced)
        if found.is_symlink():
            copy_displaced.symlink_to(os.path.realpath(found))
        else:
            os.replace(self._state.duplicate_of(found), copy_displaced)
        sync(copy_displaced.parent)

    def prune(self, held: Config) -> None:
        """Delete old versions, but keep the previous one for programs that still read it."""
        for version_dir in filter(Path.is_dir, self._state.versions.iterdir()):
            if version_dir == self.live:
                _keep_only(version_dir, held.files)
                continue
            if (manifest := _manifest_path(version_dir)).exists():
                listed = bundle.read_manifest(manifest.read_bytes())
                for path, hash_ in listed.items():
                    if (file := version_dir / path).is_file() and _hash_of(file) != hash_:
                        self._state.save(file, path)
                _keep_only(version_dir, listed)
                manifest.unlink()
            if version_dir != self._previous:
                with contextlib.suppress(OSError):  # a hook may have left what we cannot delete
                    remove(version_dir)

    def _holds(self, file: Path, data: bytes) -> bool:
        try:
            found = file.lstat()
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(found.st_mode) or found.st_size != len(data):
            return False
        self._permissions.apply_to(file)
        return file.read_bytes() == data


def _manifest_path(version_dir: Path) -> Path:
    return version_dir.with_suffix(".sha256")


def _hash_of(file: Path) -> str:
    return bundle.sha256(file.read_bytes())


def _keep_only(version_dir: Path, paths: Collection[str]) -> None:
    """Remove all other files, such as copies of displaced files and a check's leftovers."""
    folders = bundle.folders_of(paths)
    for prefix in ("", *(f"{folder}/" for folder in folders)):
        with contextlib.suppress(OSError):
            for path in (prefix + name for name in os.listdir(version_dir / prefix)):
                if path not in paths and path not in folders:
                    remove(version_dir / path)
