"""A file's mode, owner and group, and durable writes that apply them."""

import contextlib
import ctypes
import grp
import os
import struct
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from onceward.errors import ConfigurationError

LINUX = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
"""The C library, for the system calls that only Linux has."""

_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_NAMED_USER, _ACL_GROUP, _ACL_NAMED_GROUP, _ACL_MASK = 0x2, 0x4, 0x8, 0x10
# Inode numbers are reused, so this attribute is what tells the agent's file from one made anew.
_MARK = "user.onceward"
# For more files than this, one sync of the whole file system is faster than a sync of each.
_MAX_SINGLE_SYNCS = 100


class Permissions(Struct, frozen=True, omit_defaults=True):
    """Who may use a file or folder. An owner or group of -1, or an ACL of None, is left alone."""

    mode: int
    owner: int = -1
    group: int = -1
    acl: bytes | None = None

    @classmethod
    def of(cls, path: str | Path) -> "Permissions":
        found, acl = os.stat(path), None
        if LINUX:
            acl = b""
            with contextlib.suppress(OSError):  # it has none
                acl = os.getxattr(path, _ACL)
        return cls(found.st_mode & 0o777, found.st_uid, found.st_gid, acl)

    def matches(self, found: os.stat_result) -> bool:
        return (
            found.st_mode & 0o777 == self.mode
            and self.owner in (-1, found.st_uid)
            and self.group in (-1, found.st_gid)
        )

    def admits(self, user: int, groups: Collection[int], bit: int) -> bool:
        """Return whether the mode gives this user the bit, which is 4 to read or 1 to enter."""
        return bool(self.mode >> (6 if user == self.owner else 3 * (self.group in groups)) & bit)

    def shared_with(self, group: int) -> "Permissions":
        """Return these permissions with another group, which may read and not write."""
        bits, before = 4 | self.mode >> 6 & 1, self.mode >> 3 & 7
        if not self.acl:
            return Permissions(self.mode & ~0o070 | bits << 3, self.owner, group, self.acl)
        # With an ACL, the mode's group bits are a mask over the group's entry and the named ones.
        acl, mask = self.acl[:4], before | bits
        for tag, allowed, who in _ACL_ENTRY.iter_unpack(self.acl[4:]):
            limited = allowed & before if tag in (_ACL_NAMED_USER, _ACL_NAMED_GROUP) else allowed
            acl += _ACL_ENTRY.pack(tag, {_ACL_GROUP: bits, _ACL_MASK: mask}.get(tag, limited), who)
        return Permissions(self.mode & ~0o070 | mask << 3, self.owner, group, acl)

    def apply_to(self, path: str | Path) -> None:
        if self.matches(os.lstat(path)) and self.acl in (None, Permissions.of(path).acl):
            return
        # The owner of a folder that we took over could put a link here, to any file on the host.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            self._set(descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self, path: Path) -> None:
        if not path.is_dir():
            path.mkdir(0o700)
            sync(path.parent)
        self.apply_to(path)

    def write(
        self, path: Path, data: bytes, scratch: Path, *, durably: bool = True, marked: bool = False
    ) -> None:
        """Replace the file atomically. The caller must sync its folder."""
        descriptor, draft = tempfile.mkstemp(dir=scratch)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                if marked:
                    mark(descriptor)
                self._set(descriptor)
                if durably:
                    os.fsync(descriptor)
            os.replace(draft, path)
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise

    def _set(self, descriptor: int) -> None:
        found = os.fstat(descriptor)
        if self.owner not in (-1, found.st_uid) or self.group not in (-1, found.st_gid):
            os.fchown(descriptor, self.owner, self.group)
        if self.acl:
            os.setxattr(descriptor, _ACL, self.acl)
        elif self.acl is not None:
            with contextlib.suppress(OSError):  # it has none
                os.removexattr(descriptor, _ACL)
        if self.acl or found.st_mode & 0o777 != self.mode:
            os.fchmod(descriptor, self.mode)


PRIVATE_FILE, PRIVATE_FOLDER = Permissions(0o600), Permissions(0o700)


@dataclass(frozen=True)
class FileOptions:
    """The agent's --file-mode and --file-group. None and -1 mean that they were not given."""

    mode: int | None = None
    group: int = -1

    @classmethod
    def of(cls, mode: int | None, group: str | int | None) -> "FileOptions":
        if mode is not None and (not isinstance(mode, int) or mode & ~0o777 or not mode & 0o400):
            raise ConfigurationError("the file mode is octal, as 0640, and lets the owner read")
        if group is None:
            return cls(mode)
        try:
            gid = int(group) if str(group).isdecimal() else grp.getgrnam(str(group)).gr_gid
        except (KeyError, ValueError):
            raise ConfigurationError(f"there is no group {group!r} on this host") from None
        if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
            raise ConfigurationError(f"this user is not in the group {group!r}")
        return cls(mode, gid)

    @property
    def for_files(self) -> Permissions:
        return Permissions(self.mode or (0o600 if self.group == -1 else 0o640), group=self.group)

    @property
    def for_folders(self) -> Permissions:
        """A folder can be entered by whoever can read the files."""
        return Permissions(0o700 | with_x(self.for_files.mode & 0o444), group=self.group)


def with_x(mode: int) -> int:
    """Return the mode with x wherever it has r."""
    return mode | (mode & 0o444) >> 2


def mark(file: str | int) -> None:
    """Mark a file as the agent's, if its file system has extended attributes."""
    if LINUX:
        with contextlib.suppress(OSError):
            os.setxattr(file, _MARK, b"")


def is_marked(file: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(LINUX) and _MARK in os.listxattr(file)
    return False


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(paths: Collection[Path], inside: Path) -> None:
    """Sync these files and folders, which are on the same file system as `inside`."""
    if not LINUX or len(paths) <= _MAX_SINGLE_SYNCS:
        for path in paths:
            sync(path)
        return
    descriptor = os.open(inside, os.O_RDONLY)
    try:
        if LINUX.syncfs(descriptor):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
    finally:
        os.close(descriptor)
