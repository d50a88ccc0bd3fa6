"""What operators ask of the center, and what it answers."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from onceward.config.wire import Remark, Version

STATES = ("applied", "pending", "rejected", "offline")
_UNSEEN = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(line: str) -> str:
    """A line of a file, which can then neither steer a terminal nor read in another order."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], line)


class Order(Struct, kw_only=True, forbid_unknown_fields=True):
    """A misspelt `canary` must not send a version to every node."""

    expect: Version | None = None
    author: Remark = ""


class Publish(Order):
    files: dict[str, bytes]
    canary: Annotated[float, Meta(gt=0, le=100)] | None = None
    message: Remark = ""


class RollBack(Order):
    to: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    message: Remark = ""


class Promote(Order):
    force: bool = False


class Forget(Struct, forbid_unknown_fields=True):
    nodes: list[str] = []
    offline_for: Annotated[float, Meta(ge=0)] | None = None


class Outcome(Struct):
    name: str
    version: int
    changed: bool
    canaries: int
    """0 if the version goes to every node."""
    copy_of: int | None = None


class Node(Struct, gc=False):
    node: str
    state: str
    last_word: str
    """On the version that it is due: applied, applying, rejected or none."""
    ack_version: int
    due_version: int
    canary: bool
    error: str | None
    mode: str
    seen_at: float


class Canary(Struct):
    percent: float
    nodes: int
    state: str
    """running, passed or halted."""
    reason: str | None


class Status(Struct):
    name: str
    version: int
    hash: str
    stable_version: int
    attempt: int
    canary: Canary | None
    counts: dict[str, int]
    returning: int
    """Offline nodes that may only be looking for a center that has just come back."""
    nodes: list[Node]
    events: list[dict[str, Any]]


class Summary(Struct):
    name: str
    version: int
    canary: Canary | None
    counts: dict[str, int]


class Entry(Struct):
    version: int
    hash: str
    published_at: str
    files: int
    size: int
    author: str
    message: str
    copy_of: int | None
    released: bool
    rejected: bool

    @property
    def note(self) -> str:
        copy = f"copy of {self.copy_of}" if self.copy_of else ""
        fate = "rejected" if self.rejected else "" if self.released else "canary"
        return "; ".join(filter(None, (self.message, copy, fate)))


class FileDiff(Struct):
    path: str
    change: str
    """added, deleted or changed."""
    lines: list[str]
    """The hunks of a unified diff."""
    omitted: str | None = None
    """Why there are none: binary, or too large."""


class Diff(Struct):
    name: str
    old: int
    new: int
    files: list[FileDiff]
