"""Reads an agent's folder, from any number of processes."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

from onceward.config import bundle, wire
from onceward.config.bundle import Config, Files
from onceward.config.node.state import read_record, version_of
from onceward.config.node.symlinks import is_our_link
from onceward.errors import CenterUnavailable, ConfigurationError, InvalidConfig

# A tree that does not add up is read again after these pauses, as the agent may be changing it.
_PAUSES = (0.01, 0.05, 0.2)


class Folder:
    """The version that is live in the folder of `onceward agent --dir`, or of `Agent(dir=...)`.

    It needs no token, thread or lock, and may be made before a fork or before the agent's start.
    A read costs one system call until another version goes live, which is before `--reload` runs.
    """

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        if not os.fspath(dir):
            raise ConfigurationError("the agent's folder is given as empty text")
        self._root = Path(dir).absolute()
        self._home = self._root / bundle.STATE_FOLDER
        self._current = str(self._home / "current")
        self._last: tuple[str, Config] | None = None

    def __repr__(self) -> str:
        return f"Folder({str(self._root)!r})"

    def __reduce__(self) -> tuple[type["Folder"], tuple[Path]]:
        return type(self), (self._root,)

    @property
    def config(self) -> Config:
        """The live version. Read it once if several files must come from the same version."""
        tree, last = self._live_tree(), self._last
        if last and last[0] == tree:
            return last[1]
        self._last = last = self._load(tree)
        return last[1]

    @property
    def files(self) -> Files:
        return self.config.files

    @property
    def version(self) -> int:
        """The number of the live version, or 0 until there is one."""
        return version_of(self._live_tree().rpartition("/")[2])

    def json(self, path: str) -> Any:
        """Parse a JSON file. Each call returns a new value, which the caller may change."""
        return self.config.json(path)

    def _live_tree(self) -> str:
        try:
            return os.readlink(self._current)
        except PermissionError as error:
            raise self._refusal(error) from None
        except OSError:
            return ""

    def _load(self, tree: str) -> tuple[str, Config]:
        pauses = iter(_PAUSES)
        while version_of(name := tree.rpartition("/")[2]):
            try:
                if config := self._read_tree(tree, name) or self._read_record(name):
                    return tree, config
            except PermissionError as error:
                if self._live_tree() == tree:
                    raise self._refusal(error) from None
            if self._live_tree() == tree:
                if (pause := next(pauses, None)) is None:
                    raise InvalidConfig(
                        f"the files in {self._root} are not those of version {version_of(name)}: "
                        "they were changed, and a running agent restores them within a heartbeat"
                    )
                time.sleep(pause)
            tree = self._live_tree()
        why = "it has applied none" if self._home.is_dir() else "no agent has run with this folder"
        raise CenterUnavailable(f"the agent has put no version in {self._root} yet: {why}")

    def _read_tree(self, tree: str, name: str) -> Config | None:
        """Return the tree's files if they have the hash that is in its name."""
        top = f"{self._home}/{tree}/"
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            # What has no link in DIR is left over from a hook, and may not be readable.
            paths = sorted(_files_under(top, ""))
            linked = [path for path in paths if is_our_link(self._root, path)]
            for chosen in (linked, paths) if linked != paths else (paths,):
                files = {path: Path(top + path).read_bytes() for path in chosen}
                with contextlib.suppress(UnicodeError):  # no version has such a name
                    config = Config(
                        version_of(name), bundle.hash_of(files), MappingProxyType(files)
                    )
                    if _is_named(config, name):
                        return config
        return None

    def _read_record(self, name: str) -> Config | None:
        """Return the agent's own copy, which only its user can read, if that is of this tree."""
        with contextlib.suppress(OSError, *wire.MALFORMED):
            config, _ = read_record((self._home / "applied.json").read_bytes())
            return config if _is_named(config, name) else None
        return None

    def _refusal(self, error: PermissionError) -> ConfigurationError:
        return ConfigurationError(
            f"this user may not read {error.filename}: give the agent one of this user's groups, "
            "with --file-group or file_group=, and let that group enter its folder"
        )


def _is_named(config: Config, name: str) -> bool:
    return name.startswith(f"{config.version}-{config.hash[:12]}")


def _files_under(top: str, prefix: str) -> Iterator[str]:
    with os.scandir(top + prefix) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _files_under(top, f"{prefix}{entry.name}/")
        elif entry.is_file(follow_symlinks=False):
            yield prefix + entry.name
