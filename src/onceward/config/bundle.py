"""A config's files: the limits on their paths and sizes, and the hash that identifies them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from onceward.errors import InvalidConfig, NotFound

Files: TypeAlias = Mapping[str, bytes]

MAX_BYTES = 32 << 20
MAX_FILES = 10_000
MAX_NAME_LENGTH = 200
STATE_FOLDER = ".onceward"

_MAX_PATH_BYTES, _MAX_NAME_BYTES, _MAX_FOLDER_DEPTH = 1024, 255, 32
_FORBIDDEN_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Layout(Struct, frozen=True, omit_defaults=True):
    """What a version has beside its files' contents.

    It is no part of the version's hash, so an agent that knows nothing of it can still check that.
    """

    id: str = ""
    """A digest of the rest, which a node reports. It is empty if the rest is."""
    executable: tuple[str, ...] = ()
    """The files that are executable."""
    folders: tuple[str, ...] = ()
    """The folders that are empty."""

    @classmethod
    def of(cls, executable: Collection[str], folders: Collection[str]) -> "Layout":
        if not (executable or folders):
            return NO_LAYOUT
        listed = tuple(sorted(set(executable))), tuple(sorted(set(folders)))
        return cls(sha256(ascii(listed).encode()), *listed)


NO_LAYOUT = Layout()


@dataclass(frozen=True)
class Config:
    """One version of a config."""

    version: int
    hash: str
    files: Files = field(repr=False)
    """A read-only mapping from each path to its content."""
    layout: Layout = field(default=NO_LAYOUT, repr=False)

    def json(self, path: str) -> Any:
        """Parse a JSON file. Each call returns a new value, which the caller may change."""
        if (data := self.files.get(path)) is None:
            raise NotFound(f"version {self.version} has no file {path!r}")
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            return msgspec.json.decode(data)
        try:
            return json.loads(data)  # it is slower, but takes a BOM and UTF-16
        except ValueError as error:
            where = f", at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InvalidConfig(f"{path} of version {self.version} is not JSON{where}") from None


NO_CONFIG = Config(0, "", {})


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def manifest_of(files: Files) -> bytes:
    return "".join([f"{sha256(files[path])}  {path}\n" for path in sorted(files)]).encode()


def read_manifest(manifest: bytes) -> dict[str, str]:
    return {line[66:].decode(): line[:64].decode() for line in manifest.splitlines()}


def hash_of(files: Files) -> str:
    return sha256(manifest_of(files))


def parents_of(path: str) -> Iterator[str]:
    """Yield the folders that contain the path, from the top down."""
    return (path[:end] for end, letter in enumerate(path) if letter == "/")


def folders_of(paths: Collection[str]) -> set[str]:
    lowest = {path[: path.rfind("/") + 1] for path in paths}
    return {parent for path in lowest for parent in parents_of(path)}


def folders_in(config: Config) -> set[str]:
    """Return all of a version's folders, the empty ones too."""
    return folders_of([*config.files, *(f"{path}/" for path in config.layout.folders)])


def check_name(what: str, name: object) -> str:
    if not (
        isinstance(name, str)
        and 0 < len(name) <= MAX_NAME_LENGTH
        and name.isprintable()
        and name == name.strip()
    ):
        raise InvalidConfig(
            f"{what} is 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end"
        )
    return name


def check_size(count: int, size: int) -> None:
    if count > MAX_FILES:
        raise InvalidConfig(f"there are too many files: the limit is {MAX_FILES:,}")
    if size > MAX_BYTES:
        raise InvalidConfig(f"the files are too large: the limit is {MAX_BYTES >> 20} MiB in all")


def check(files: Files, layout: Layout = NO_LAYOUT) -> None:
    """Raise unless the files are a valid config. The center and each node both check this."""
    if not files:
        raise InvalidConfig("there are no files, and an empty config would wipe every node")
    check_size(len(files) + len(layout.folders), sum(map(len, files.values())))
    for path in (*files, *layout.folders):
        if problem := _problem_with(path):
            raise InvalidConfig(f"the path {path[:200]!r} {problem}")
    if both := folders_of([*files, *(f"{each}/" for each in layout.folders)]) & files.keys():
        raise InvalidConfig(f"the path {min(both)!r} is both a file and a folder")
    if unknown := set(layout.executable) - files.keys():
        raise InvalidConfig(f"the path {min(unknown)[:200]!r} is executable, but is no file")
    if not re.fullmatch("([0-9a-f]{64})?", layout.id):  # no center would take a report of it
        raise InvalidConfig("the layout's id is not a SHA-256")


def _problem_with(path: str) -> str | None:
    if _FORBIDDEN_CHARACTER.search(path):
        return "has a control character, or is not UTF-8"
    parts = path.encode().split(b"/")
    if not {b"", b".", b".."}.isdisjoint(parts):
        return "is not a plain relative path"
    if path.casefold().partition("/")[0] == STATE_FOLDER:
        return "is where agents keep their state"
    if len(path.encode()) > _MAX_PATH_BYTES or max(map(len, parts)) > _MAX_NAME_BYTES:
        return f"is over {_MAX_PATH_BYTES} bytes long, or has a part of over {_MAX_NAME_BYTES}"
    return (
        f"is over {_MAX_FOLDER_DEPTH} folders deep" if len(parts) > _MAX_FOLDER_DEPTH + 1 else None
    )
