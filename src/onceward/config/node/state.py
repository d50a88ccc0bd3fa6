"""The agent's own files, in DIR/.onceward. docs/reference/config-agent.md describes the format."""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from onceward.config import bundle, wire
from onceward.config.bundle import Config
from onceward.config.node import forks
from onceward.config.node.permissions import PRIVATE_FILE, PRIVATE_FOLDER, Permissions, sync
from onceward.errors import ConfigurationError

logger = logging.getLogger("onceward")

_FORMAT = 2
# What holds files' contents or names, and is for the agent alone whoever may read the live files.
_PRIVATE_MODES = {
    **dict.fromkeys(("applied.json", "journal.json", "rejected.json", "previous.sha256"), 0o600),
    **dict.fromkeys(("saved", "watched", "tmp"), 0o700),
}
_TREE_NAME = re.compile(r"(\d+)-")


class _Header(Struct):
    format: int
    owes_reload: bool = False
    """Only format 1 has this."""


class Kept(Struct, frozen=True, omit_defaults=True):
    """The permissions that a file keeps in every version."""

    permissions: Permissions
    is_executable: bool = False
    """Whether it was published as executable then. A change of that adds or removes the x."""
    is_chmod: bool = False
    """Whether they were set on the agent's file, and not found on a file that it took over."""


class Journal(Struct):
    """Records what will change in DIR, so that the next start can finish or undo it."""

    format: int
    name: str
    links: set[str] = set()
    """The paths at which the agent may have made a link."""
    folders: set[str] = set()
    """The folders that the agent made. "." is DIR itself."""
    displaced: dict[str, str] = {}
    """For each displaced file, where it was saved. A rollback puts it back."""
    permissions: tuple[int, int] | None = None
    """The mode and group of the agent's options. A user's chmod stays until they change."""
    is_mode_given: bool = False
    resets_modes: bool = False
    """Whether the files may still have the modes of earlier options, which are then no chmod."""
    kept: dict[str, Kept] = {}
    kept_folders: dict[str, Permissions] = {}
    """DIR's folders on the way to the kept files that others may read. "" is DIR itself."""


class StoredRejection(Struct):
    """The offer that a hook last rejected, with the identity of the hooks at that time."""

    offer: str
    reason: str
    hooks: str


class State:
    """Reads and writes DIR/.onceward, and holds the lock that keeps a second agent out."""

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.home = root, root / bundle.STATE_FOLDER
        self.versions, self.scratch = self.home / "versions", self.home / "tmp"
        self.current, self._applied = self.home / "current", self.home / "applied.json"
        self._rejected = self.home / "rejected.json"
        self.saved, self._owed = self.home / "saved", self.home / "reload-owed"
        self.staged = self.home / "staged"
        self._lock: int | None = None
        self.journal = Journal(_FORMAT, name)
        self.rejection: StoredRejection | None = None
        self.owes_reload = False
        """Whether the files have changed since a reload last passed."""
        self.is_from_0_5 = False
        # The versions in applied.json, and how many more bytes may be appended to it.
        self._recorded: list[int] = []
        self._room = 0
        self._record_stamp: tuple[int, ...] = ()
        self._written = b""
        self._pid = os.getpid()

    def read(self) -> None:
        self._read_journal(self.journal.name)
        with contextlib.suppress(FileNotFoundError, *wire.MALFORMED):
            self.rejection = msgspec.json.decode(self._rejected.read_bytes(), type=StoredRejection)

    def open(self) -> bool:
        """Make and lock the state folder, and delete drafts. Return whether DIR had to be made."""
        if is_new := not self.root.is_dir():
            self.root.parent.mkdir(parents=True, exist_ok=True)
            PRIVATE_FOLDER.make_folder(self.root)
            self.journal.folders.add(".")
        self.home.mkdir(0o700, exist_ok=True)
        if not self.is_locked:
            self.close()
            self._take_lock()
            self._written = b""
        self.versions.mkdir(0o700, exist_ok=True)
        self.scratch.mkdir(0o700, exist_ok=True)
        for name, mode in _PRIVATE_MODES.items():  # `chmod -R` or `chown -R` may have opened them
            with contextlib.suppress(OSError):
                Permissions(mode, os.geteuid()).apply_to(f"{self.home}/{name}")
        for leftover in self.scratch.iterdir():
            remove(leftover)
        return is_new

    @property
    def is_locked(self) -> bool:
        """Whether this agent holds the lock, which it loses if the folder is deleted or moved."""
        try:
            found = os.stat(self.home / "lock")
        except OSError:
            return False
        return self._lock is not None and os.path.samestat(os.fstat(self._lock), found)

    def close(self) -> None:
        if self._lock is not None:
            if os.getpid() == self._pid:  # closing is not enough if a forked child has a copy
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            forks.close(self._lock)
            self._lock = None

    @property
    def live(self) -> Path | None:
        """The tree that `current` leads to."""
        try:
            return self.home / os.readlink(self.current)
        except OSError:
            return None

    def trees(self) -> list[Path]:
        return sorted(filter(Path.is_dir, self.versions.iterdir()))

    def new_scratch_path(self) -> Path:
        return self.scratch / secrets.token_hex(8)

    def write_journal(self) -> None:
        """Store the journal, and whether a reload is owed.

        That is a file of its own, so that a version with the same paths leaves the journal alone.
        """
        if self.owes_reload and not self._owed.exists():
            self._owed.touch(0o600)
            sync(self.home)
        if (data := msgspec.json.encode(self.journal, order="sorted")) != self._written:
            self._write(self.home / "journal.json", data)
            self._written = data
        if not self.owes_reload and self._owed.exists():
            self._owed.unlink()
            sync(self.home)

    @property
    def has_applied(self) -> bool:
        return self._applied.exists()

    @property
    def is_record_intact(self) -> bool:
        """Whether applied.json is as this agent last read or wrote it."""
        return bool(self._record_stamp) and self._record_stamp == self._stamp_record()

    def read_applied(self) -> Config | None:
        try:
            data = self._applied.read_bytes()
            config, versions = read_record(data)
        except FileNotFoundError:
            return None
        except wire.MALFORMED:
            logger.warning("%s is damaged: the center will send the files again", self._applied)
            return None
        if len(versions) == data.count(b"\n") + 1:  # otherwise a crash has cut the last line short
            whole = len(data.partition(b"\n")[0])
            self._recorded, self._room = versions, whole // 2 - (len(data) - whole)
            self._record_stamp = self._stamp_record()
        return config

    def write_applied(self, config: Config, base: Config | None = None) -> None:
        """Record the applied version with its files, from which the folder can be repaired.

        A small change from `base`, which is the recorded version, is appended.
        """
        if base and base.version and self.is_record_intact:
            line = b"\n" + wire.encode(wire.update_to(config, "", base, patching=False))
            if len(line) <= self._room:
                self._append(line)
                self._recorded, self._room = (
                    [*self._recorded, config.version],
                    self._room - len(line),
                )
                return
        self._write(self._applied, data := wire.encode(wire.update_to(config, "", None)))
        self._recorded, self._room = [config.version], len(data) // 2
        self._record_stamp = self._stamp_record()

    def erase(self, last_version: int, held: Config) -> None:
        """Erase this version and lower ones from the record and `saved`, except the held one."""
        is_clean = self.is_record_intact and all(n > last_version for n in self._recorded[:-1])
        if held.version and not is_clean:
            self.write_applied(held)
        elif not held.version and self.has_applied:
            # It is damaged. Without any record, a crash would be taken for one in a first version.
            self._write(self._applied, b"")
        for folder in self.saved.glob("v*-*"):
            version = version_of(folder.name[1:])
            if 0 < version <= last_version and version != held.version:
                logger.warning("Deleting %s, as old versions were purged", folder)
                remove(folder)

    def _append(self, line: bytes) -> None:
        size = self._applied.stat().st_size
        try:
            with self._applied.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(self._applied, size)
            self._record_stamp = self._stamp_record()
            raise
        self._record_stamp = self._stamp_record()

    def _stamp_record(self) -> tuple[int, ...]:
        try:
            found = self._applied.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_ctime_ns, found.st_mode, found.st_uid

    def write_rejection(self, rejection: StoredRejection | None) -> None:
        if rejection:
            self._write(self._rejected, msgspec.json.encode(rejection))
        else:
            with contextlib.suppress(OSError):  # a leftover file is harmless, as its offer is over
                self._rejected.unlink()

    def duplicate(self, found: Path, copy: Path) -> None:
        """Make a hard link to the file, which keeps its owner, or else a copy of it."""
        remove(copy)
        try:
            # It is not made as a draft, because some watchers give up on a file that is renamed.
            os.link(found, copy, follow_symlinks=False)
        except OSError:
            shutil.copy2(found, draft := self.new_scratch_path(), follow_symlinks=False)
            os.replace(draft, copy)
        if not copy.is_symlink() and copy.is_file():
            sync(copy)

    def save(self, found: Path, path: str, version: int = 0, *, moving: bool = False) -> str:
        """Save a file that someone else put at a published path, and return where it is.

        `version` is the one whose content it may hold, so that a purge erases it too.
        """
        if found.is_symlink() or not found.is_file():
            tag = secrets.token_hex(6)
        else:
            # Named by content, so that a file which keeps coming back is saved once.
            with found.open("rb") as file:
                tag = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        copy = self.saved / (f"v{version}-{tag}" if version else tag) / path
        PRIVATE_FOLDER.make_folder(self.saved)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if moving:
            os.replace(found, copy)
        else:
            self.duplicate(found, copy)
        for folder in copy.relative_to(self.home).parents:
            sync(self.home / folder)
        logger.warning("%s was not as published: it is saved as %s", self.root / path, copy)
        return str(copy.relative_to(self.home))

    def _take_lock(self) -> None:
        self._lock = os.open(self.home / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        forks.keep_from_children(self._lock)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ConfigurationError(f"another agent is using {self.root}") from None

    def _read_journal(self, name: str) -> None:
        self.owes_reload = self._owed.exists()
        try:
            data = (self.home / "journal.json").read_bytes()
            header = msgspec.json.decode(data, type=_Header)
            found = None if header.format > _FORMAT else msgspec.json.decode(data, type=Journal)
        except FileNotFoundError:
            return
        except wire.MALFORMED:
            logger.warning("The journal in %s is damaged: starting a new one", self.home)
            self.owes_reload |= self.has_applied
            return
        if not found:
            raise ConfigurationError(f"{self.root} was written by a newer onceward: upgrade this")
        if found.name != name and found.links:
            raise ConfigurationError(
                f"{self.root} holds the config {found.name}: give each config a folder of its own"
            )
        self.owes_reload |= header.owes_reload
        self.is_from_0_5, self._written = header.format == 1, data
        self.journal, found.name, found.format = found, name, _FORMAT

    def _write(self, path: Path, data: bytes) -> None:
        PRIVATE_FILE.write(path, data, self.scratch)
        sync(self.home)


def tree_name(config: Config) -> str:
    """Return the name of a version's tree, from which readers learn its number and hash."""
    layout = f"-{bundle.sha256(config.layout.id.encode())[:8]}" if config.layout.id else ""
    return f"{config.version}-{config.hash[:12]}{layout}"


def version_of(name: str) -> int:
    """Return the version in a tree's name, or 0 if it has none."""
    return int(match[1]) if (match := _TREE_NAME.match(name)) else 0


def read_record(data: bytes) -> tuple[Config, list[int]]:
    """Return the version that applied.json adds up to, and the version of each of its lines."""
    first, *more = data.split(b"\n")
    updates = [wire.read_update(line) for line in (first, *more[:-1])]
    with contextlib.suppress(*wire.MALFORMED):  # a line that was cut short was never acknowledged
        updates += map(wire.read_update, more[-1:])
    files: dict[str, wire.Change] = {}
    for update in updates:
        for path in update.deleted:
            files.pop(path, None)
        files |= update.files
    whole = msgspec.structs.replace(updates[-1], base="", files=files, deleted=[])
    return wire.result_of(whole, {}), [update.version for update in updates]


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
