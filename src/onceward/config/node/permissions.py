"""The mode and group of a node's files, and durable writes that apply them."""

import grp
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from onceward.errors import ConfigurationError


@dataclass(frozen=True)
class Permissions:
    mode: int = 0o600
    group: int = -1

    @classmethod
    def of(cls, mode: int | None, group: str | int | None) -> "Permissions":
        if mode is None:
            mode = 0o600 if group is None else 0o640
        if not isinstance(mode, int) or mode & ~0o777 or not mode & 0o400:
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

    def apply_to(self, path: Path) -> None:
        """Set the path's mode and group. A folder can be entered by whoever can read the files."""
        found, readers = path.stat(), self.mode & 0o444
        is_folder = stat.S_ISDIR(found.st_mode)
        mode = 0o700 | readers | readers >> 2 if is_folder else self.mode
        if self.group not in (-1, found.st_gid):
            os.chown(path, -1, self.group)
        if found.st_mode & 0o777 != mode:
            path.chmod(mode)

    def make_folder(self, path: Path) -> None:
        if not path.is_dir():
            path.mkdir(0o700)
            sync(path.parent)
        self.apply_to(path)

    def write(self, path: Path, data: bytes, scratch: Path) -> None:
        """Replace the file atomically. The caller must sync its folder."""
        descriptor, draft = tempfile.mkstemp(dir=scratch)
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            self.apply_to(Path(draft))
            os.fsync(descriptor)
        os.replace(draft, path)


PRIVATE = Permissions()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
