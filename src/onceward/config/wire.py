"""The messages between a node and the center. docs/reference/config-protocol.md specifies them."""

from types import MappingProxyType
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from onceward.config import bundle, patches
from onceward.config.bundle import NO_LAYOUT, Config, Files, Layout
from onceward.errors import InvalidConfig

Version: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Hash: TypeAlias = Annotated[str, Meta(pattern=r"\A([0-9a-f]{64})?\Z")]
OfferId: TypeAlias = Annotated[str, Meta(pattern=r"\A[0-9a-f.]{0,120}\Z")]
Remark: TypeAlias = Annotated[str, Meta(max_length=2000)]
Health: TypeAlias = Literal["", "waiting", "passing", "failing"]

DEFAULT_HEARTBEAT, MIN_HEARTBEAT, MAX_HEARTBEAT = 4.0, 0.05, 300.0
# A larger update is fetched over HTTP, where a slow node cannot make the center hold a copy for it.
MAX_PUSH_BYTES = 64 << 10
# This fits the largest config in base64, with its paths.
MAX_BODY_BYTES = 64 << 20
# The answer to a long poll has `Heartbeat.purged` in this header, unless it is 0.
PURGED_HEADER = "Onceward-Purged"


def silence_limit(heartbeat: float) -> float:
    """Return how long the center waits for a report before it counts the node as offline."""
    return max(3 * heartbeat, 2.0)


def answer_limit(heartbeat: float) -> float:
    """Return how long a node waits for the center. It is shorter, since reconnecting is cheap."""
    return min(heartbeat + max(3.0, heartbeat / 2), silence_limit(heartbeat))


class Report(Struct, omit_defaults=True, frozen=True, gc=False):
    """A node's whole state, so that any later report makes up for a lost one."""

    version: Version = 0
    hash: Hash = ""
    rejected: OfferId = ""
    reason: Remark = ""
    trouble: Remark = ""
    applying: OfferId = ""
    full: bool = False
    heartbeat: bool = False
    layout: Hash | None = None
    """The id of the applied version's layout. None is from an agent that ignores layouts."""
    health: Health = ""
    """What the health hook last said of the applied version. It is empty if there is no hook."""

    def checked(self) -> "Report":
        if bool(self.version) != bool(self.hash):
            raise InvalidConfig("a report has both a version and its hash, or neither")
        return self


class Change(Struct, omit_defaults=True):
    data: bytes | None = None
    patch: list[patches.Piece] | None = None


class Update(Struct, tag="update", omit_defaults=True):
    version: Version
    hash: Hash
    offer: OfferId
    base: Hash
    files: dict[str, Change]
    deleted: list[str]
    layout: Layout = NO_LAYOUT


class Fetch(Struct, tag="fetch"):
    """Tells the node to download an update that is too large to push."""

    version: Version
    offer: OfferId


class Heartbeat(Struct, tag="heartbeat", omit_defaults=True):
    purged: Version = 0
    """The highest version that has been purged. A node keeps no old copy of it or a lower one."""


# In msgspec 0.19, DecodeError is not a subclass of ValueError.
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)

encode = msgspec.json.Encoder().encode
read_report = msgspec.json.Decoder(Report).decode
read_notice = msgspec.json.Decoder(Update | Fetch).decode
read_update = msgspec.json.Decoder(Update).decode
read_push = msgspec.json.Decoder(Update | Fetch | Heartbeat).decode


def update_to(config: Config, offer: str, base: Config | None, *, patching: bool = True) -> Update:
    """Return the update that turns `base` into `config`. Without a base, it has every file."""
    old = base.files if base else {}
    changes = {
        path: _change(old.get(path) if patching else None, data)
        for path, data in config.files.items()
        if old.get(path) != data
    }
    deleted = sorted(old.keys() - config.files.keys())
    since = base.hash if base else ""
    return Update(config.version, config.hash, offer, since, changes, deleted, config.layout)


def _change(old: bytes | None, new: bytes) -> Change:
    whole = Change(data=new)
    if not old:
        return whole
    patched = Change(patch=patches.make(old, new))
    return patched if len(encode(patched)) < len(new) * 4 // 3 else whole


def result_of(update: Update, held: Files) -> Config:
    """Apply an update to the held files. Raise `InvalidConfig` unless the result has its hash."""
    old = held if update.base else {}
    files, room = dict(old.items()), bundle.MAX_BYTES
    for path in update.deleted:
        files.pop(path, None)
    for path, change in update.files.items():
        if change.data is None:
            files[path] = patches.apply(old.get(path, b""), change.patch or [], room)
        else:
            files[path] = change.data
        room -= len(files[path])
    # The old paths have been checked and sorted already.
    if old and len(old) == len(files) and not update.deleted and update.layout == NO_LAYOUT:
        bundle.check_size(len(files), sum(map(len, files.values())))
    else:
        bundle.check(files := dict(sorted(files.items())), update.layout)
    if bundle.hash_of(files) != update.hash:
        raise InvalidConfig("the files do not match their hash")
    return Config(update.version, update.hash, MappingProxyType(files), update.layout)
