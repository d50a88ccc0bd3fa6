"""The agent's own files, in DIR/.onceward. docs/config-agent.md describes the format."""

import contextlib
import fcntl
import hashlib
import logging
import os
import secrets
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from onceward.config import bundle, wire
from onceward.config.bundle import Config
from onceward.config.node.permissions import PRIVATE, Permissions, sync
from onceward.errors import ConfigurationError

logger = logging.getLogger("onceward")

_FORMAT = 1


class _Header(Struct):
    format: int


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
    owes_reload: bool = False
    permissions: tuple[int, int] | None = None
    """The mode and group last set on those folders. A user's chmod stays until they change."""


class StoredRejection(Struct):
    """The offer that a hook last rejected, with the identity of the hooks at that time."""

    offer: str
    reason: str
    hooks: str


class State:
    """Reads and writes DIR/.onceward, and holds the lock that keeps a second agent out."""

    def __init__(self, root: Path, name: str, permissions: Permissions) -> None:
        self.root, self.home = root, root / bundle.STATE_FOLDER
        self.versions, self.scratch = self.home / "versions", self.home / "tmp"
        self.current, self._applied = self.home / "current", self.home / "applied.json"
        self._rejected = self.home / "rejected.json"
        self._permissions = permissions
        self._lock: int | None = None
        self.journal = Journal(_FORMAT, name)
        self.rejection: StoredRejection | None = None
        self._written = b""
        self._pid = os.getpid()

    def start(self) -> None:
        self.open()
        self._read_journal(self.journal.name)
        with contextlib.suppress(FileNotFoundError, *wire.MALFORMED):
            self.rejection = msgspec.json.decode(self._rejected.read_bytes(), type=StoredRejection)
        journal, wanted = self.journal, (self._permissions.mode, self._permissions.group)
        if journal.permissions != wanted:
            for folder in (self.root / path for path in journal.folders):
                if folder.is_dir() and folder.resolve() == folder:
                    self._permissions.apply_to(folder)
            journal.permissions = wanted
            self.write_journal()

    def open(self) -> None:
        """Make and lock the state folder. Each check repeats this, in case it was deleted."""
        if not self.root.is_dir():
            self.root.parent.mkdir(parents=True, exist_ok=True)
            self._permissions.make_folder(self.root)
            self.journal.folders.add(".")
        self.home.mkdir(0o700, exist_ok=True)
        if self._lock is None or not os.fstat(self._lock).st_nlink:
            self.close()
            self._take_lock()
            self._written = b""
        for folder in (self.home, self.versions):
            self._permissions.make_folder(folder)
        PRIVATE.make_folder(self.scratch)
        for leftover in self.scratch.iterdir():
            remove(leftover)

    def close(self) -> None:
        if self._lock is not None:
            if os.getpid() == self._pid:  # closing is not enough if a forked child has a copy
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None

    def new_scratch_path(self) -> Path:
        return self.scratch / secrets.token_hex(8)

    def write_journal(self) -> None:
        if (data := msgspec.json.encode(self.journal, order="sorted")) != self._written:
            self._write(self.home / "journal.json", data)
            self._written = data

    @property
    def has_applied(self) -> bool:
        return self._applied.exists()

    def read_applied(self) -> Config | None:
        try:
            return wire.result_of(wire.read_update(self._applied.read_bytes()), {})
        except FileNotFoundError:
            return None
        except wire.MALFORMED:
            logger.warning("%s is damaged: the center will send the files again", self._applied)
            return None

    def write_applied(self, config: Config) -> None:
        """Record the applied version with its files, from which the folder can be repaired."""
        self._write(self._applied, wire.encode(wire.update_to(config, "", None)))

    def write_rejection(self, rejection: StoredRejection | None) -> None:
        if rejection:
            self._write(self._rejected, msgspec.json.encode(rejection))
        else:
            with contextlib.suppress(OSError):  # a leftover file is harmless, as its offer is over
                self._rejected.unlink()

    def duplicate_of(self, found: Path) -> Path:
        """Return a hard link to the file in the scratch folder, or else a copy of it."""
        duplicate = self.new_scratch_path()
        try:
            os.link(
                found, duplicate, follow_symlinks=False
            )  # unlike a copy, a link keeps the owner
        except OSError:
            shutil.copy2(found, duplicate, follow_symlinks=False)
        if not duplicate.is_symlink() and duplicate.is_file():
            sync(duplicate)
        return duplicate

    def save(self, found: Path, path: str, *, moving: bool = False) -> str:
        """Save a file that someone else put at a published path, and return where it is."""
        if found.is_symlink() or not found.is_file():
            tag = secrets.token_hex(6)
        else:
            # Named by content, so that a file which keeps coming back is saved once.
            with found.open("rb") as file:
                tag = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        copy = self.home / "saved" / tag / path
        PRIVATE.make_folder(self.home / "saved")
        copy.parent.mkdir(parents=True, exist_ok=True)
        os.replace(found if moving else self.duplicate_of(found), copy)
        for folder in copy.relative_to(self.home).parents:
            sync(self.home / folder)
        logger.warning("%s was not as published: it is saved as %s", self.root / path, copy)
        return str(copy.relative_to(self.home))

    def _take_lock(self) -> None:
        self._lock = os.open(self.home / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ConfigurationError(f"another agent is using {self.root}") from None

    def _read_journal(self, name: str) -> None:
        try:
            data = (self.home / "journal.json").read_bytes()
            is_newer = msgspec.json.decode(data, type=_Header).format > _FORMAT
            found = None if is_newer else msgspec.json.decode(data, type=Journal)
        except FileNotFoundError:
            return
        except wire.MALFORMED:
            logger.warning("The journal in %s is damaged: starting a new one", self.home)
            self.journal.owes_reload = self.has_applied
            return
        if not found:
            raise ConfigurationError(f"{self.root} was written by a newer onceward: upgrade this")
        if found.name != name and found.links:
            raise ConfigurationError(
                f"{self.root} holds the config {found.name}: give each config a folder of its own"
            )
        self.journal, found.name = found, name

    def _write(self, path: Path, data: bytes) -> None:
        PRIVATE.write(path, data, self.scratch)
        sync(self.home)


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
