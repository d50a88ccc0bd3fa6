"""Reads the paths on a command line into a config's files."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from onceward.config import bundle
from onceward.errors import InvalidConfig

# A repository's history may hold old secrets, and an agent's state is not part of a config.
_LEFT_OUT = frozenset({".git", ".hg", ".svn", bundle.STATE_FOLDER})
_MAX_FOLDER_ENTRIES = 10 * bundle.MAX_FILES


class Sources:
    def __init__(self, paths: Sequence[Path], *, follow_links: bool = False) -> None:
        self.files: dict[str, bytes] = {}
        self.origins: dict[str, Path] = {}
        self.left_out: list[Path] = []
        self.names_files = False
        """Whether any of the paths was a file, and not a folder."""
        self._executable: list[str] = []
        self._folders: list[str] = []
        self._follow_links = follow_links
        self._size = self._entries = 0
        try:
            for path in paths:
                if path.is_dir():
                    self._add_folder(path, "", [path.resolve()])
                else:
                    self.names_files = True
                    self._add_file(path, path.name)
        except OSError as error:
            raise InvalidConfig(f"cannot read {error.filename}: {error.strerror}") from None
        filled = bundle.folders_of([*self.files, *self._folders])
        self.layout = bundle.Layout.of(self._executable, set(self._folders) - filled)
        bundle.check(self.files, self.layout)

    def _add_folder(self, folder: Path, prefix: str, above: list[Path]) -> None:
        for entry in sorted(folder.iterdir()):
            self._entries += 1
            if self._entries > _MAX_FOLDER_ENTRIES or len(above) > 100:
                raise InvalidConfig(f"{above[0]} has too many folders, or too deep ones")
            if entry.name in _LEFT_OUT or _is_emacs_lock(entry):
                self.left_out.append(entry)
                continue
            real = Path(os.path.realpath(entry))
            if not (self._follow_links or real.is_relative_to(above[0])):
                raise InvalidConfig(
                    f"{entry} is a link to a place outside the folder: "
                    "publish what it leads to with --follow-links"
                )
            if not entry.is_dir():
                self._add_file(entry, prefix + entry.name)
            elif real in above:
                raise InvalidConfig(f"{entry} is a link to a folder that it is in")
            else:
                self._folders.append(prefix + entry.name)
                self._add_folder(entry, f"{prefix}{entry.name}/", [*above, real])

    def _add_file(self, file: Path, path: str) -> None:
        found = file.stat()
        if not stat.S_ISREG(found.st_mode):
            raise InvalidConfig(f"{file} is neither a file nor a folder")
        if path in self.origins:
            if self.origins[path].samefile(file):
                return
            raise InvalidConfig(
                f"{self.origins[path]} and {file} would both be published as {path}"
            )
        bundle.check_size(len(self.files) + 1, self._size + found.st_size)
        self.origins[path], self.files[path] = file, file.read_bytes()
        self._size += len(self.files[path])
        if found.st_mode & stat.S_IXUSR:
            self._executable.append(path)


def _is_emacs_lock(entry: Path) -> bool:
    return entry.name.startswith(".#") and entry.is_symlink()
