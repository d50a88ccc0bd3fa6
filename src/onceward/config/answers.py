"""The bodies of operators' requests to the center, and of its responses."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from onceward.config.wire import Remark, Version

STATES = ("applied", "pending", "rejected", "offline")
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(line: str) -> str:
    """Escape the characters that could control a terminal or change the direction of the text."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], line)


class Command(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request to change a config.

    Unknown fields are refused, so that a misspelt `canary` cannot send a version to every node.
    """

    expect: Version | None = None
    author: Remark = ""


class Publish(Command):
    files: dict[str, bytes]
    canary: Annotated[float, Meta(gt=0, le=100)] | None = None
    message: Remark = ""


class RollBack(Command):
    to: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    message: Remark = ""


class Promote(Command):
    force: bool = False


class Forget(Struct, forbid_unknown_fields=True):
    nodes: list[str] = []
    offline_for: Annotated[float, Meta(ge=0)] | None = None


class ChangeResult(Struct):
    name: str
    version: int
    changed: bool
    canaries: int
    """How many nodes get the version as a canary, or 0 if it goes to every node."""
    copy_of: int | None = None


class NodeStatus(Struct, gc=False):
    node: str
    state: str
    last_word: str
    """What it last reported about the version that it is due: applied, applying, rejected or none.
    """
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
    """One of running, passed and halted."""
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
    """How many offline nodes may just be reconnecting to a center that has recently started."""
    nodes: list[NodeStatus]
    events: list[dict[str, Any]]


class ConfigSummary(Struct):
    name: str
    version: int
    canary: Canary | None
    counts: dict[str, int]


class HistoryEntry(Struct):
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
        state = "rejected" if self.rejected else "" if self.released else "canary"
        return "; ".join(filter(None, (self.message, copy, state)))


class FileDiff(Struct):
    path: str
    change: str
    """One of added, deleted and changed."""
    lines: list[str]
    """The hunks of a unified diff."""
    omitted: str | None = None
    """Why there are no lines: "binary" or "too large"."""


class Diff(Struct):
    name: str
    old: int
    new: int
    files: list[FileDiff]
