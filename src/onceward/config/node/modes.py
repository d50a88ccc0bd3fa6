"""Decides the mode, owner and group of each file and folder on a node.

For a file, the first of these applies: a chmod on the node, the agent's options, the file that the
agent took over, and 0600.
"""

import contextlib
import logging
import os
import pwd
import stat
import tempfile
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from onceward.config import bundle
from onceward.config.bundle import Config
from onceward.config.node.permissions import FileOptions, Permissions, with_x
from onceward.config.node.state import Kept, State
from onceward.errors import ConfigurationError

logger = logging.getLogger("onceward")


class Modes:
    def __init__(self, state: State, options: FileOptions) -> None:
        self._state, self._journal, self._options = state, state.journal, options
        self._attainable_owners: dict[tuple[int, int], tuple[int, int]] = {}
        self._usual: dict[bool, Permissions] = {}
        self._last_set: dict[int, Permissions] = {}
        """What each inner folder was last given, by its inode."""
        journal, wanted = self._journal, (options.for_files.mode, options.group)
        if state.is_from_0_5:
            journal.resets_modes, journal.is_mode_given = True, options.mode is not None
        if (journal.permissions, journal.is_mode_given) != (wanted, options.mode is not None):
            self._follow_new_options()
            journal.permissions, journal.is_mode_given = wanted, options.mode is not None

    def of_file(self, path: str, is_executable: bool) -> Permissions:
        if kept := self._journal.kept.get(path):
            return self._resolve(kept, is_executable)
        if is_executable not in self._usual:
            usual = self._attainable(self._options.for_files)
            mode = with_x(usual.mode) if is_executable else usual.mode
            self._usual[is_executable] = replace(usual, mode=mode)
        return self._usual[is_executable]

    def of_inner_folder(self, path: str) -> Permissions:
        """Return the permissions of a version's folder. "" stands for those that lead to it too.

        On the way to a file that others may read, it lets in those whom DIR's own folder lets in,
        and nobody else.
        """
        usual = self._options.for_folders
        if not (outer := self._journal.kept_folders.get(path)):
            return usual
        if not path:  # whoever gets here has passed DIR
            hides_names = outer.mode & 0o011 & ~(outer.mode >> 2)
            return replace(usual, mode=usual.mode | (0o011 if hides_names else 0o055))
        return self._attainable(replace(outer, mode=outer.mode & 0o755 | 0o700))

    def make_inner_folder(self, folder: Path, path: str) -> None:
        wanted = self.of_inner_folder(path)
        with contextlib.suppress(FileNotFoundError):
            found = folder.lstat()
            if self._last_set.get(found.st_ino) == wanted and not wanted.matches(found):
                logger.warning(
                    "Undoing a chmod of %s: set modes on DIR's files and folders", folder
                )
        wanted.make_folder(folder)
        self._last_set[folder.lstat().st_ino] = wanted

    def of_outer_folder(self, path: str) -> Permissions:
        """Return the permissions with which to make a missing folder of DIR."""
        if outer := self._journal.kept_folders.get(path):
            return self._attainable(replace(outer, mode=outer.mode | 0o700))
        return self._options.for_folders

    def read_outer_folders(self, *configs: Config) -> None:
        """Note the permissions of DIR's folders on the way to each file that others may read."""
        journal, user = self._journal, os.geteuid()
        shared = [
            path
            for path, kept in journal.kept.items()
            if kept.permissions.mode & 0o077 or kept.permissions.owner != user
        ]
        folders = {"", *bundle.folders_of(shared)} if shared else set()
        if self._options.for_files.mode & 0o077:
            folders.update(*map(bundle.folders_in, configs))
        found = {path: self._outer(path) or journal.kept_folders.get(path) for path in folders}
        journal.kept_folders = {path: its for path, its in found.items() if its}

    def is_outer_folder_unchanged(self, path: str) -> bool:
        kept = self._journal.kept_folders.get(path)
        return not kept or kept == self._outer(path)

    def take_over(self, path: str, is_executable: bool) -> None:
        """Keep the permissions of the file at this path, or raise if a reader would lose access."""
        if not (found := _original_at(self._state.root / path, self._state.root / path)):
            return
        if self._options == FileOptions() and _loses_reader([found], [self._attainable(found)]):
            raise ConfigurationError(
                f"the agent may not give {path[:500]} the owner and group that it has: run it as "
                "root or as that owner, or say who may read with --file-group or --file-mode"
            )
        self._journal.kept[path] = Kept(found, is_executable and bool(found.mode & 0o100))

    def check_folders(self, paths: Collection[str]) -> None:
        """Raise if a version's folders would stop a reader whom DIR's folders let through."""
        outer = {path: its for path, its in self._journal.kept_folders.items() if path}
        if all(self._attainable(its) == its for its in outer.values()):
            return
        for path in sorted(paths):
            way = [outer[folder] for folder in bundle.parents_of(path) if folder in outer]
            file = self.of_file(path, False)
            if _loses_reader([*way, file], [*map(self._attainable, way), file]):
                raise ConfigurationError(
                    f"the agent may not copy the owner and group of the folders above {path[:500]}"
                    ": run it as root, or give those folders a group of both it and the readers"
                )

    def keep_chmod(self, path: str, found: Permissions, is_executable: bool) -> bool:
        """Keep what a user or a hook has set on a file. Return whether that is news."""
        before = self._journal.kept.get(path)
        self._journal.kept[path] = kept = Kept(found, is_executable, is_chmod=True)
        return kept != before

    def _resolve(self, kept: Kept, is_executable: bool) -> Permissions:
        found, options = kept.permissions, self._options
        if not kept.is_chmod and options.group != -1:
            found = found.shared_with(options.group)
        if not kept.is_chmod and options.mode is not None:
            mode = with_x(options.mode) if is_executable else options.mode
            found = replace(found, mode=mode, acl=None)
        elif is_executable != kept.is_executable:
            found = replace(found, mode=with_x(found.mode) if is_executable else found.mode & 0o666)
        return self._attainable(replace(found, mode=found.mode | 0o400))

    def _attainable(self, wanted: Permissions) -> Permissions:
        """Return these permissions with the owner and group that this agent is able to set."""
        key = wanted.owner, wanted.group
        if key not in self._attainable_owners:
            with tempfile.TemporaryFile(dir=self._state.scratch) as trial:
                for change in ((-1, wanted.group), (wanted.owner, -1)):
                    with contextlib.suppress(OSError):
                        os.fchown(trial.fileno(), *change)
                found = os.fstat(trial.fileno())
            self._attainable_owners[key] = found.st_uid, found.st_gid
        owner, group = self._attainable_owners[key]
        if wanted.group in (-1, group):
            return replace(wanted, owner=owner, group=group)
        if wanted.group == self._options.group:  # the write then fails, and says why
            return replace(wanted, owner=owner)
        # Users move between "group" and "others", so both get only what both had.
        common = 0 if wanted.acl else wanted.mode >> 3 & wanted.mode & 0o007
        return Permissions(wanted.mode & 0o700 | common << 3 | common, owner, group)

    def _outer(self, path: str) -> Permissions | None:
        folder = self._state.root / path
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(folder.lstat().st_mode):
                return Permissions.of(folder)
        return None

    def _follow_new_options(self) -> None:
        journal = self._journal
        for folder in (self._state.root / path for path in journal.folders):
            if folder.is_dir() and folder.resolve() == folder:
                self._options.for_folders.apply_to(folder)
        if not journal.permissions:  # the journal is new, so the files know best
            return
        journal.resets_modes = True
        for path in journal.folders:
            journal.kept_folders.pop(path, None)
        for path in [path for path, kept in journal.kept.items() if kept.is_chmod]:
            logger.warning("The agent's options have changed, and replace the chmod of %s", path)
            if (kept := journal.kept.pop(path)).permissions.owner != os.geteuid():
                usual = replace(self._options.for_files, owner=kept.permissions.owner)
                journal.kept[path] = Kept(usual)


def _original_at(file: Path, location: Path) -> Permissions | None:
    """Return who could use a file, or what a link leads to, when it was at `location`."""
    with contextlib.suppress(OSError):
        is_link = file.is_symlink()
        if is_link:
            file = Path(os.path.realpath(location.parent / os.readlink(file)))
        if not file.is_file():
            return None
        found = Permissions.of(file)
        # A key is often kept private by its folder alone.
        for folder in set(file.parents) - set(location.parents) if is_link else ():
            if not (guard := folder.stat()).st_mode & 0o001:
                admits_group = guard.st_mode & 0o010 and found.mode & 0o040
                mode = found.mode & (0o750 if admits_group else 0o700)
                found = Permissions(
                    mode, found.owner, guard.st_gid if admits_group else found.group
                )
        return found
    return None


def _loses_reader(before: list[Permissions], after: list[Permissions]) -> bool:
    """Return whether a user can read only `before`. Each is a file, after the folders above it."""
    if any(old.acl and not new.acl for old, new in zip(before, after, strict=True)):
        return True
    groups = {each.group for each in before}
    users = [(-2, set[int]()), (-2, groups), *((-2, {group}) for group in groups)]
    users += [(its, _groups_of(its)) for its in {each.owner for each in before} - {0, os.geteuid()}]
    return any(_can_read(before, *user) and not _can_read(after, *user) for user in users)


def _can_read(way: list[Permissions], user: int, groups: set[int]) -> bool:
    *folders, file = way
    return file.admits(user, groups, 4) and all(its.admits(user, groups, 1) for its in folders)


def _groups_of(user: int) -> set[int]:
    with contextlib.suppress(KeyError):
        found = pwd.getpwuid(user)
        return set(os.getgrouplist(found.pw_name, found.pw_gid))
    return set()
