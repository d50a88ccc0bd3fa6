"""Reads the paths on a command line into a config's files."""

import errno
import fnmatch
import glob
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from onceward.config import bundle
from onceward.errors import InvalidConfig

# A repository's history may hold old secrets, and an agent's state is not part of a config.
_LEFT_OUT = frozenset({".git", ".hg", ".svn", bundle.STATE_FOLDER})
_MAX_FOLDER_ENTRIES = 10 * bundle.MAX_FILES
_MAX_ATTEMPTS = 50
_KUBELET_LINK = "..data"
_GENERATION_LINKS = (_KUBELET_LINK, f"{bundle.STATE_FOLDER}/current")
_SPECIAL_FILES = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a pipe"}


class Sources:
    """The files at some paths. Those of a Kubernetes volume or an agent are of one generation."""

    def __init__(self, paths: Sequence[Path], *, follow_links: bool = False) -> None:
        self._follow_links = follow_links
        for _ in range(_MAX_ATTEMPTS):
            self._generations = _Generations()
            try:
                self._read(paths)
            except (InvalidConfig, OSError) as error:
                if self._generations.swapped():
                    continue
                if isinstance(error, OSError):
                    raise InvalidConfig(f"cannot read {error.filename}: {error.strerror}") from None
                raise
            if not self._generations.swapped():
                return
        raise InvalidConfig(f"{self._generations.swapped()} keeps changing while it is read")

    def matching(self, names: Iterable[str]) -> dict[str, set[str]]:
        """Return the files that each file, folder or glob names, as published or on disk."""
        published: dict[str, set[str]] = {}
        on_disk: dict[str, set[str]] = {}
        for path, origin in self.origins.items():
            for key in (path, *bundle.parents_of(path)):
                published.setdefault(key, set()).add(path)
            for place in {os.path.abspath(origin), os.path.realpath(origin)}:
                for key in (place, *bundle.parents_of(place)):
                    on_disk.setdefault(key or "/", set()).add(path)

        def pick(name: str) -> set[str]:
            plain = os.path.normpath(name)
            found = published.get(plain, set()) | on_disk.get(os.path.realpath(name), set())
            if found or glob.escape(name) == name:
                return found
            absolute = os.path.normpath(os.path.join(glob.escape(os.getcwd()), name))
            for index, pattern in ((published, plain), (on_disk, absolute)):
                # fnmatch's * also matches a /, so ** needs help only to match no folder.
                for each in {pattern, pattern.replace("**/", "")}:
                    found.update(*(index[key] for key in fnmatch.filter(index, each)))
            return found

        return {name: pick(name) if name else set() for name in names}

    def _read(self, paths: Sequence[Path]) -> None:
        self.files: dict[str, bytes] = {}
        self.origins: dict[str, Path] = {}
        self.left_out: list[Path] = []
        self.masked: set[str] = set()
        """The files that are links to /dev/null."""
        self.names_files = False
        """Whether any of the paths was a file, and not a folder."""
        self._executable: list[str] = []
        self._folders: list[str] = []
        self._size = self._entries = 0
        for path in paths:
            self._generations.live_copy_of(_real(path))
            if stat.S_ISDIR((found := _stat(path, path)).st_mode):
                self._add_folder(path, path, "", [_real(path)])
            else:
                self.names_files = True
                self._add_file(path, path, found, path.name)
        filled = bundle.folders_of([*self.files, *self._folders])
        self.layout = bundle.Layout.of(self._executable, set(self._folders) - filled)
        bundle.check(self.files, self.layout)

    def _add_folder(self, folder: Path, origin: Path, prefix: str, above: list[Path]) -> None:
        """Add what is in `folder`, which the user knows as `origin`."""
        if (entries := self._generations.entries_of(folder, above[-1])) is None:
            return
        if prefix:
            self._folders.append(prefix[:-1])
        for name, entry in sorted(entries.items()):
            self._entries += 1
            if self._entries > _MAX_FOLDER_ENTRIES or len(above) > 100:
                raise InvalidConfig(f"{above[0]} has too many folders, or too deep ones")
            is_kubelets = name.startswith("..") and _KUBELET_LINK in entries
            if name in _LEFT_OUT or is_kubelets or _is_emacs_lock(entry):
                self.left_out.append(origin / name)
            else:
                self._add_entry(entry, origin / name, prefix + name, above)

    def _add_entry(self, entry: Path, origin: Path, path: str, above: list[Path]) -> None:
        if is_link := entry.is_symlink():
            self._generations.live_copy_of(_real(entry))
        found = _stat(entry, origin)
        may_leave = self._follow_links or _is_masked(entry, found)
        if is_link and not (may_leave or _real(entry).is_relative_to(above[0])):
            raise InvalidConfig(
                f"{origin} is a link to a place outside the folder: "
                "publish what it leads to with --follow-links"
            )
        if not stat.S_ISDIR(found.st_mode):
            self._add_file(entry, origin, found, path)
        elif (real := _real(entry)) in above:
            raise InvalidConfig(f"{origin} is a link to a folder that it is in")
        else:
            self._add_folder(entry, origin, f"{path}/", [*above, real])

    def _add_file(self, file: Path, origin: Path, found: os.stat_result, path: str) -> None:
        is_masked = _is_masked(file, found)
        if not (is_masked or stat.S_ISREG(found.st_mode)):
            kind = _SPECIAL_FILES.get(stat.S_IFMT(found.st_mode), "a device")
            raise InvalidConfig(f"{origin} is {kind}, and only files and folders can be published")
        if path in self.origins:
            if self.origins[path].samefile(file):
                return
            raise InvalidConfig(
                f"{self.origins[path]} and {origin} would both be published as {path}"
            )
        bundle.check_size(len(self.files) + 1, self._size + found.st_size)
        self.origins[path], self.files[path] = origin, b"" if is_masked else file.read_bytes()
        self._size += len(self.files[path])
        if is_masked:
            self.masked.add(path)
        elif found.st_mode & stat.S_IXUSR:
            self._executable.append(path)


class _Generations:
    """Follows the folders whose files the kubelet or an agent swaps all at once.

    Both keep each generation in a folder of its own, swap one link to the live one, and make the
    visible paths links through that one. They add and delete those before or after the swap, so
    only the generation's own folder says which files it has.
    """

    def __init__(self) -> None:
        self._links: dict[Path, object] = {}
        self._live_copies: dict[Path, Path | None] = {}

    def swapped(self) -> Path | None:
        """Return a link that was swapped since it was first seen, if there is one."""
        return next((link for link, was in self._links.items() if _identity(link) != was), None)

    def live_copy_of(self, real: Path) -> Path | None:
        """Return where the live generation would have this path, and watch that generation."""
        for folder in (*reversed(real.parents), real):
            if folder not in self._live_copies:
                outer = self._live_copies.get(folder.parent)
                self._live_copies[folder] = self._link_in(folder) or (outer and outer / folder.name)
        return self._live_copies[real]

    def entries_of(self, folder: Path, real: Path) -> dict[str, Path] | None:
        """Return where to read each entry, or None for a folder of another generation."""
        if not (live := self.live_copy_of(real)):
            return {entry.name: entry for entry in folder.iterdir()}
        published, visible = _names_in(live), _names_in(folder)
        entries = {name: live / name for name in published or ()}
        for name in visible or ():
            try:
                is_own = os.path.normpath(real / os.readlink(folder / name)) != str(live / name)
            except OSError as error:
                is_own = error.errno != errno.ENOENT
            if is_own:
                entries[name] = folder / name
        is_of_another = published is None and not entries and visible != []
        return None if is_of_another else entries

    def _link_in(self, folder: Path) -> Path | None:
        for link in (folder / name for name in _GENERATION_LINKS):
            # One that leads out of the folder would get around --follow-links.
            if (identity := _identity(link)) and folder in _real(link).parents:
                self._links[link] = identity
                return link
        return None


def _identity(link: Path) -> object:
    """Return what changes when the link is replaced, or None if it is no link."""
    try:
        return os.readlink(link), (found := link.lstat()).st_ino, found.st_ctime_ns
    except OSError:
        return None


def _names_in(folder: Path) -> list[str] | None:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _stat(file: Path, origin: Path) -> os.stat_result:
    try:
        return file.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) and os.path.islink(file):
            where = "in a loop" if error.errno == errno.ELOOP else "to nothing"
            raise InvalidConfig(f"{origin} is a link that leads {where}") from None
        raise


def _is_masked(file: Path, found: os.stat_result) -> bool:
    return stat.S_ISCHR(found.st_mode) and file.is_symlink() and _real(file) == Path(os.devnull)


def _is_emacs_lock(entry: Path) -> bool:
    return entry.name.startswith(".#") and entry.is_symlink()
