"""The folder of each version, and `current`, the link to the live one.

There are two such trees, which share no file. The next version is made from the one that is not
live, by writing only the files that differ. So a file that stays the same is neither written nor
linked, which its watchers would hear of.

A check runs in a third tree, `staged`, which is never live. So it cannot touch a live file, and a
program that still has the previous tree open sees nothing that has not passed the check.

From a switch until it is settled, each tree has a manifest beside it, with the hashes of the files
in which it differs from the other. They show what was edited, also after a crash.
"""

import contextlib
import logging
import os
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from onceward.config import bundle
from onceward.config.bundle import Config, Files
from onceward.config.node.modes import Modes
from onceward.config.node.permissions import (
    PRIVATE_FILE,
    Permissions,
    is_marked,
    mark,
    sync,
    sync_all,
)
from onceward.config.node.state import State, remove, tree_name, version_of
from onceward.config.node.watchers import Watchers

logger = logging.getLogger("onceward")

_SPARE = "spare"


class _Entry(Struct, gc=False):
    """What the agent knows of one file in a tree, so that it need not read the file again."""

    data: bytes | None
    is_executable: bool
    wanted: Permissions
    seen: Permissions | None = None
    identity: tuple[int, bool] | None = None
    """Its inode and whether it has the agent's mark, or None if it was written before the start."""
    stamp: tuple[int, ...] = ()
    may_be_watched: bool = True


class Versions:
    def __init__(self, state: State, modes: Modes, watchers: Watchers, held: Config) -> None:
        self._state, self._modes, self._watchers = state, modes, watchers
        self._previous: Path | None = None
        self._previous_manifest = state.home / "previous.sha256"
        self._entries: defaultdict[Path, dict[str, _Entry]] = defaultdict(dict)
        if (tree := self.path_of(held)) == state.live and not state.journal.resets_modes:
            executable = set(held.layout.executable)
            for path in held.files:  # so that a chmod since the last run is noticed
                wanted = modes.of_file(path, path in executable)
                self._entries[tree][path] = _Entry(None, path in executable, wanted)
        if tree == state.live and len(others := self._unused_trees(held)) == 1:
            with contextlib.suppress(OSError):  # the previous tree may have been written to since
                own = bundle.read_manifest(self._previous_manifest.read_bytes())
                self._save_edits_by_hash(others[0], own, held.files.keys() | own.keys(), held)
        self._previous_manifest.unlink(missing_ok=True)

    def path_of(self, config: Config) -> Path:
        return self._state.versions / tree_name(config)

    def keep_chmods(self, *, is_checked: bool = False) -> None:
        """Make the modes and owners that users and hooks have set last for later versions.

        They are learnt from the live tree, and from the staged one once its check has passed.
        """
        news: list[str] = []
        for tree in filter(None, (self._state.staged if is_checked else None, self._state.live)):
            for path, entry, found in self._touched(tree):
                file = f"{tree}/{path}"
                if not _is_same_file(file, found, entry):
                    self._reset_mode(file, path, entry)
                    continue
                before, entry.seen = entry.seen, Permissions.of(file)
                if entry.seen != before if before else not entry.wanted.matches(found):
                    news += [path] * self._modes.keep_chmod(path, entry.seen, entry.is_executable)
                    entry.wanted = self._modes.of_file(path, entry.is_executable)
        if news:
            more = f" and {len(set(news)) - 1} more" if len(set(news)) > 1 else ""
            where = self._state.root / news[0]
            logger.info("Later versions keep the mode and owner that were set on %s%s", where, more)

    def stage(self, config: Config) -> Path:
        """Make the staged tree hold this version. It is not synced, as a start compares it."""
        tree = self._state.staged
        self._keep_only(tree, config)
        outdated = self.outdated_paths(tree, config)
        for path in outdated:
            if (tree / path).is_dir():
                remove(tree / path)
        files = {path: config.files[path] for path in outdated}
        self._write_files(tree, files, set(config.layout.executable))
        return tree

    def remove_staged(self) -> None:
        self._remove(self._state.staged)

    def recycle(self, config: Config, held: Config) -> None:
        """Give a new version the tree that is not in use, without the files that it lacks."""
        tree, others = self.path_of(config), self._unused_trees(held)
        for other in others:
            self._close(other, held)
        self._previous_manifest.unlink(missing_ok=True)
        if others and not tree.exists():
            self._rename(self._previous if self._previous in others else others[0], tree)
        if tree not in (self._state.live, self.path_of(held)):
            self._save_edits(tree, self._entries[tree].keys() - config.files.keys(), held)
            for path in held.files.keys() - config.files.keys():
                self._keep_for_watchers(tree, path, self._version_in(tree, path, held))
            self._keep_only(tree, config)

    def outdated_paths(self, tree: Path, config: Config) -> list[str]:
        """Make the version's folders, and return the paths whose content is missing or wrong."""
        for path in ("", *sorted(bundle.folders_in(config))):
            if (folder := tree / path).is_symlink() or folder.is_file():
                folder.unlink()
            self._modes.make_inner_folder(folder, path)
        entries, executable = self._entries[tree], set(config.layout.executable)
        is_live = tree == self._state.live
        return [
            path
            for path, data in config.files.items()
            if not self._holds(entries, f"{tree}/{path}", path, data, path in executable, is_live)
        ]

    def write(self, tree: Path, config: Config, paths: Collection[str], held: Config) -> None:
        state, executable = self._state, set(config.layout.executable)
        was_live = tree == state.live or _manifest_path(tree).exists()
        self._save_edits(tree, () if was_live else paths, held)
        for path in paths:
            if (file := tree / path).is_dir():
                remove(file)
            elif was_live and file.is_file():  # it was edited through its link
                state.save(file, path, config.version or 1)
            version = config.version if was_live else self._version_in(tree, path, held)
            self._keep_for_watchers(tree, path, version)
        self._write_files(tree, {path: config.files[path] for path in paths}, executable)
        if tree != self.path_of(held):
            for path in paths:
                if held.files.get(path) == config.files[path]:  # some programs poll the mtime
                    with contextlib.suppress(OSError):
                        found = os.stat(self.path_of(held) / path)
                        os.utime(tree / path, ns=(found.st_atime_ns, found.st_mtime_ns))

    def switch_to(self, config: Config, held: Config) -> set[str]:
        """Make the version live, and return the paths whose files have changed."""
        state, tree = self._state, self.path_of(config)
        if tree == (live := state.live):
            return set()
        if config is not held:
            self._write_manifests(config, held)
        (draft := state.new_scratch_path()).symlink_to(tree.relative_to(state.home))
        if not live:  # copying DIR may have turned the link into a folder
            remove(state.current)
        changed = self.unsettled_paths() or set(config.files if config is held else ())
        os.replace(draft, state.current)
        self._previous = live
        for entry in self._entries[tree].values():
            entry.may_be_watched = True
        sync(state.home)
        return changed

    def unsettled_paths(self) -> set[str]:
        """Return the paths that a switch has changed, from then until it is settled."""
        return {path for tree in self._state.trees() for path in _read_manifest(tree)}

    def copy_displaced(self, found: Path, path: str) -> None:
        """Copy a displaced file into the live version, with its owner and mode.

        Its path then reads the same between the moment it becomes a link and the switch.
        """
        live = self._state.current.resolve()
        for parent in ("", *bundle.parents_of(path)):
            self._modes.make_inner_folder(live / parent, parent)
        remove(copy := live / path)
        if found.is_symlink():
            copy.symlink_to(os.path.realpath(found))
        else:
            self._state.duplicate(found, copy)
        sync(copy.parent)

    def prune(self, held: Config, purged: int) -> None:
        """Leave the live tree and one other.

        That is the previous version, for programs that still read it, or a copy of the live one.
        """
        live, others = self.path_of(held), self._unused_trees(held)
        for tree in others:
            self._close(tree, held)
        for manifest in self._state.versions.glob("*.sha256"):
            manifest.unlink()
        self._keep_only(live, held)
        spare = self._state.versions / _SPARE
        kept = next((tree for tree in (self._previous, spare, *others) if tree in others), spare)
        for tree in set(others) - {kept}:
            self._remove(tree)
        if not held.files:
            self._remove(kept)
        elif kept != self._previous or version_of(kept.name) <= purged:
            try:
                self._previous_manifest.unlink(missing_ok=True)
                self._rename(kept, spare)
                self._save_edits(spare, self._entries[spare].keys() - held.files.keys(), held)
                self._keep_only(spare, held)
                self.write(spare, held, self.outdated_paths(spare, held), held)
            except OSError:  # the next version is then written whole
                self._remove(spare)
        else:
            self._update_modes(kept)
        self._prune_staged(held)
        trees = *self._state.trees(), self._state.staged
        self._entries = defaultdict(dict, {tree: self._entries[tree] for tree in trees})

    def is_unchanged(self, tree: Path, path: str) -> bool:
        entry = self._entries[tree].get(path)
        return bool(entry and _is_unchanged(f"{tree}/{path}", entry))

    def _prune_staged(self, held: Config) -> None:
        """Leave the held version in the staged tree, and nothing that a check has made of it."""
        if self._state.staged.exists():
            try:
                self.stage(held) if held.files else self.remove_staged()
            except OSError:
                self.remove_staged()

    def _unused_trees(self, held: Config) -> list[Path]:
        in_use = self._state.live, self.path_of(held)
        return [tree for tree in self._state.trees() if tree not in in_use]

    def _holds(
        self,
        entries: dict[str, _Entry],
        file: str,
        path: str,
        data: bytes,
        is_executable: bool,
        is_live: bool,
    ) -> bool:
        entry, wanted = entries.get(path), self._modes.of_file(path, is_executable)
        is_as_wanted = entry and (entry.wanted, entry.is_executable) == (wanted, is_executable)
        if entry and is_as_wanted and entry.data == data and _is_unchanged(file, entry):
            return True
        found = _regular(file)
        if not found or found.st_size != len(data) or _read(file) != data:
            return False
        if is_live and entry and is_as_wanted and entry.identity == _identity(file, found):
            entry.data, entry.stamp = data, ()  # a chmod that came just now is learnt next time
            return True
        identity = _adopt(file, wanted)
        entries[path] = _Entry(data, is_executable, wanted, Permissions.of(file), identity)
        if _stamp(os.lstat(file)) == _stamp(found):
            entries[path].stamp = _reliable_stamp(found)
        return True

    def _write_files(self, tree: Path, files: Files, executable: Collection[str]) -> None:
        entries, is_live = self._entries[tree], tree == self._state.live
        for path, data in files.items():
            file, wanted = tree / path, self._modes.of_file(path, path in executable)
            entries.pop(path, None)
            wanted.write(file, data, self._state.scratch, durably=is_live, marked=True)
            seen, identity = Permissions.of(file), _identity(str(file), file.lstat())
            entries[path] = _Entry(data, path in executable, wanted, seen, identity, (), is_live)
        if tree == self._state.staged:
            return
        written = [tree / path for path in files]
        try:
            sync_all([*(() if is_live else written), *{file.parent for file in written}], tree)
        except OSError:
            for file in () if is_live else written:  # they must not pass for good ones later
                file.unlink()
            raise

    def _write_manifests(self, new: Config, old: Config) -> None:
        changed = {*new.layout.executable} ^ {*old.layout.executable}
        changed.update(path for path, _ in new.files.items() ^ old.files.items())
        for config in (old, new):
            manifest = bundle.manifest_of(
                {p: config.files[p] for p in changed & config.files.keys()}
            )
            PRIVATE_FILE.write(_manifest_path(self.path_of(config)), manifest, self._state.scratch)

    def _close(self, tree: Path, held: Config) -> None:
        """Save the edits in a tree that has been live, and take out files that may be watched."""
        if not _manifest_path(tree).exists():
            return
        version, entries = version_of(tree.name), self._entries[tree]
        own, others = _read_manifest(tree), _read_manifest(self.path_of(held))
        for path in (added := others.keys() - own.keys()):
            if os.path.islink(file := f"{tree}/{path}") or _regular(file):
                os.unlink(file)  # it is the copy of a displaced file
        self._save_edits_by_hash(tree, own, own.keys() | (held.files.keys() - added), held)
        # Replacing them when the tree is used again would tell their watchers of no change.
        with contextlib.suppress(OSError):
            files = {
                p: _read(f"{tree}/{p}") for p in own if p in entries and _regular(f"{tree}/{p}")
            }
            for path in own:
                self._keep_for_watchers(tree, path, version)
            self._write_files(tree, files, {p for p in files if entries[p].is_executable})
        _manifest_path(tree).replace(self._previous_manifest)

    def _touched(self, tree: Path) -> Iterator[tuple[str, _Entry, os.stat_result]]:
        """Yield the files of a tree that may have changed since the agent last looked."""
        for path, entry in self._entries.get(tree, {}).items():
            if (found := _regular(f"{tree}/{path}")) and _stamp(found) != entry.stamp:
                yield path, entry, found

    def _update_modes(self, tree: Path) -> None:
        """Give a tree that is not live the live one's modes, as a file may now be private."""
        journal, entries = self._state.journal, self._entries[tree]
        for path in sorted({"", *journal.kept_folders, *bundle.folders_of(journal.kept)}):
            if (tree / path).is_dir():
                self._modes.make_inner_folder(tree / path, path)
        for path, entry, _ in self._touched(tree):
            if not _is_unchanged(f"{tree}/{path}", entry):
                self._reset_mode(f"{tree}/{path}", path, entry)
        for path in journal.kept.keys() & entries.keys():
            entry, file = entries[path], f"{tree}/{path}"
            if self._modes.of_file(path, entry.is_executable) != entry.wanted and _regular(file):
                self._reset_mode(file, path, entry)

    def _reset_mode(self, file: str, path: str, entry: _Entry) -> None:
        """Give a file the permissions of its path, and take it as the agent's from now on."""
        wanted = self._modes.of_file(path, entry.is_executable)
        with contextlib.suppress(PermissionError):  # the next repair reports it
            entry.identity, entry.stamp = _adopt(file, wanted), ()
            entry.wanted, entry.seen = wanted, Permissions.of(file)

    def _save_edits(self, tree: Path, paths: Collection[str], held: Config) -> None:
        """Save what a program has written to these files since their tree was live."""
        for path in paths:
            entry, file = self._entries[tree].get(path), f"{tree}/{path}"
            if entry and entry.data is not None and _regular(file) and _read(file) != entry.data:
                self._state.save(tree / path, path, self._version_in(tree, path, held) or 1)

    def _save_edits_by_hash(
        self, tree: Path, own: dict[str, str], paths: Collection[str], held: Config
    ) -> None:
        """Save the files that are neither as in the tree's manifest nor, if not in it, as held."""
        entries = self._entries[tree]
        for path in paths:
            file, entry = f"{tree}/{path}", entries.get(path)
            if (entry and _is_unchanged(file, entry)) or not _regular(file):
                continue
            if bundle.sha256(_read(file)) != (own.get(path) or bundle.sha256(held.files[path])):
                self._state.save(tree / path, path, version_of(tree.name) or 1)
                if entry:
                    entry.data = None  # so that it is saved only once

    def _version_in(self, tree: Path, path: str, held: Config) -> int:
        """Return the version of a reused tree's file, or else the lowest that it can be.

        A purge erases lower versions too, but never the held one.
        """
        entry = self._entries[tree].get(path)
        if entry and entry.data is not None and entry.data == held.files.get(path):
            return held.version
        return 2 if held.version == 1 else 1

    def _keep_for_watchers(self, tree: Path, path: str, version: int) -> None:
        entry = self._entries[tree].get(path)
        if not entry or entry.may_be_watched:
            self._watchers.keep(tree / path, path, version or 1)

    def _keep_only(self, tree: Path, config: Config) -> None:
        """Remove all other files, such as copies of displaced files and a check's leftovers."""
        entries, folders = self._entries[tree], bundle.folders_in(config)
        for path in entries.keys() - config.files.keys():
            del entries[path]
        for prefix in ("", *(f"{folder}/" for folder in sorted(folders))):
            if (tree / prefix).is_symlink():
                (tree / prefix).unlink()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                for path in (prefix + name for name in os.listdir(tree / prefix)):
                    if path not in config.files and path not in folders:
                        with contextlib.suppress(OSError):  # a hook's, which we may not delete
                            remove(tree / path)

    def _rename(self, tree: Path, new: Path) -> None:
        self._previous = None
        if tree != new:
            tree.rename(new)
            self._entries[new] = self._entries.pop(tree, {})
            sync(new.parent)

    def _remove(self, tree: Path) -> None:
        self._entries.pop(tree, None)
        with contextlib.suppress(OSError):  # a hook may have left what we cannot delete
            remove(tree)


def _manifest_path(tree: Path) -> Path:
    return tree.with_suffix(".sha256")


def _read_manifest(tree: Path) -> dict[str, str]:
    try:
        return bundle.read_manifest(_manifest_path(tree).read_bytes())
    except FileNotFoundError:
        return {}


def _regular(file: str) -> os.stat_result | None:
    try:
        found = os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


def _read(file: str) -> bytes:
    with open(file, "rb", buffering=0) as opened:
        return opened.read()


def _identity(file: str, found: os.stat_result) -> tuple[int, bool]:
    return found.st_ino, is_marked(file)


def _adopt(file: str, wanted: Permissions) -> tuple[int, bool]:
    """Give a file these permissions and the agent's mark, and return its identity."""
    if not is_marked(file):
        mark(file)
    wanted.apply_to(file)
    return _identity(file, os.lstat(file))


def _is_same_file(file: str, found: os.stat_result, entry: _Entry) -> bool:
    """Return whether this is the file that the agent wrote, so that its mode is someone's choice.

    After a start only the mark can tell. A file without one is trusted if it lets nobody else in.
    """
    if entry.identity:
        return entry.identity == _identity(file, found)
    added = found.st_mode & 0o077 & ~entry.wanted.mode
    is_same_owner = replace(entry.wanted, mode=found.st_mode & 0o777).matches(found)
    return is_marked(file) or (is_same_owner and not added)


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _reliable_stamp(found: os.stat_result) -> tuple[int, ...]:
    """Return no stamp for a file so new that an edit could still get the same time."""
    tick = 0.05 if found.st_ctime_ns % 10**9 else 2.0
    return _stamp(found) if time.time() - found.st_ctime > tick else ()


def _is_unchanged(file: str, entry: _Entry) -> bool:
    if not (found := _regular(file)):
        return False
    if _stamp(found) == entry.stamp:
        return True
    stamp = _reliable_stamp(found)
    if Permissions.of(file) != entry.seen or _identity(file, found) != entry.identity:
        return False
    if entry.data is None or found.st_size != len(entry.data) or _read(file) != entry.data:
        return False
    entry.stamp = stamp
    return True
