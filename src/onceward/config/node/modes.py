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
from pathlib import Path

from msgspec.structs import replace

from onceward.config import bundle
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
            self._recover_originals()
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

        On the way to a file that others may read, it lets in those whom DIR's own folder lets in.
        """
        usual = self._options.for_folders
        if not (outer := self._journal.kept_folders.get(path)):
            return usual
        if not path:  # whoever gets here has passed DIR
            hides_names = outer.mode & 0o011 & ~(outer.mode >> 2)
            return replace(usual, mode=usual.mode | (0o011 if hides_names else 0o055))
        inner = self._attainable(outer if usual.group == -1 else replace(outer, group=usual.group))
        return replace(inner, mode=inner.mode & 0o755 | usual.mode)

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

    def read_outer_folders(self) -> None:
        """Note the permissions of DIR's folders on the way to each file that others may read."""
        journal, user = self._journal, os.geteuid()
        shared = [
            path
            for path, kept in journal.kept.items()
            if kept.permissions.mode & 0o077 or kept.permissions.owner != user
        ]
        folders = {"", *bundle.folders_of(shared)} if shared else ()
        found = {path: self._outer(path) or journal.kept_folders.get(path) for path in folders}
        journal.kept_folders = {path: its for path, its in found.items() if its}

    def is_outer_folder_unchanged(self, path: str) -> bool:
        kept = self._journal.kept_folders.get(path)
        return not kept or kept == self._outer(path)

    def take_over(self, path: str, is_executable: bool) -> None:
        """Keep the permissions of the file at this path, or raise if a reader would lose access."""
        if not (found := _original_at(self._state.root / path, self._state.root / path)):
            return
        if self._options == FileOptions() and _loses_reader(found, self._attainable(found)):
            raise ConfigurationError(
                f"the agent may not give {path[:500]} the owner and group that it has: run it as "
                "root or as that owner, or say who may read with --file-group or --file-mode"
            )
        self._journal.kept[path] = Kept(found, is_executable and bool(found.mode & 0o100))

    def keep_chmod(self, path: str, found: Permissions, is_executable: bool) -> bool:
        """Keep what a user or a hook has set on a file. Return whether that is news."""
        before = self._journal.kept.get(path)
        self._journal.kept[path] = kept = Kept(found, is_executable, is_chmod=True)
        return kept != before

    def _resolve(self, kept: Kept, is_executable: bool) -> Permissions:
        found, options = kept.permissions, self._options
        if not kept.is_chmod and options.group != -1:
            mode = found.mode & ~0o070 | 0o040 | (found.mode & 0o100) >> 3
            found = replace(found, mode=mode, group=options.group)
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
        # Another group must not get what was meant for that one.
        return Permissions(wanted.mode & ~0o070 | (wanted.mode & 0o007) << 3, owner, group)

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
        for path in [path for path, kept in journal.kept.items() if kept.is_chmod]:
            logger.warning("The agent's options have changed, and replace the chmod of %s", path)
            if (kept := journal.kept.pop(path)).permissions.owner != os.geteuid():
                usual = replace(self._options.for_files, owner=kept.permissions.owner)
                journal.kept[path] = Kept(usual)

    def _recover_originals(self) -> None:
        """Find the files that 0.5.0 took over. Unlike saved edits, they are older than the lock."""
        state, began = self._state, (self._state.home / "lock").stat().st_mtime_ns
        originals = [
            (found.st_mtime_ns, path, file)
            for tag in state.saved.glob("*")
            for file in tag.rglob("*")
            if (path := str(file.relative_to(tag))) in self._journal.links
            and (found := file.lstat()).st_mtime_ns <= began
        ]
        for _, path, file in sorted(originals):
            if original := _original_at(file, state.root / path):
                self._journal.kept[path] = Kept(original)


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


def _loses_reader(before: Permissions, after: Permissions) -> bool:
    if before.mode & 0o004:
        return False
    if before.mode & 0o040 and before.group != after.group:
        return True
    if before.owner in (0, after.owner):
        return False
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(before.owner)
        return not (
            after.mode & 0o040 and after.group in os.getgrouplist(user.pw_name, user.pw_gid)
        )
    return True
