"""The bodies of operators' requests to the center, and of its responses."""

import itertools
import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from onceward.config.wire import Remark, Version
from onceward.errors import InvalidConfig
from onceward.keys.identity import readable

STATES = ("applied", "pending", "rejected", "unhealthy", "offline")
DEFAULT_BAKE = 60.0
Share = Annotated[float, Meta(gt=0, le=100)]
PublishedVersion = Annotated[int, Meta(ge=1, le=2**63 - 1)]

_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(line: str) -> str:
    """Escape the characters that could control a terminal or change the direction of the text."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], line)


class Command(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A request to change a config.

    Unknown fields are refused, so that a misspelt `canary` cannot send a version to every node.
    """

    expect: Version | None = None
    author: Remark = ""

    @property
    def by(self) -> str:
        """The end of a sentence that names the author, if there is one."""
        return self.author and f" by {readable(' '.join(self.author.split()).encode())}"


class Publish(Command):
    files: dict[str, bytes]
    canary: Share | None = None
    message: Remark = ""
    executable: list[str] = []
    folders: list[str] = []
    """The empty folders."""
    replace: bool = True
    """Whether files that the config has, and that are not among these, may be deleted."""
    where: str = ""
    stages: Annotated[list[Share], Meta(max_length=100)] = []
    bake: Annotated[float, Meta(ge=0, le=30 * 86_400)] = DEFAULT_BAKE

    def __post_init__(self) -> None:
        if self.stages and self.canary:
            raise InvalidConfig("give --stages or --canary: the first stage is the canary")
        is_rising = all(one < later for one, later in itertools.pairwise(self.stages))
        if self.stages and not (is_rising and self.stages[-1] == 100):
            raise InvalidConfig("the stages are percentages that rise and end in 100, as 1,10,100")


class RollBack(Command):
    to: PublishedVersion | None = None
    message: Remark = ""
    where: str | None = None


class Promote(Command):
    force: bool = False


class Forget(Struct, forbid_unknown_fields=True):
    nodes: list[str] = []
    offline_for: Annotated[float, Meta(ge=0)] | None = None


class Purge(Command):
    version: PublishedVersion
    dry_run: bool = False


class NewToken(Struct, forbid_unknown_fields=True):
    name: str
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    """The token's SHA-256."""
    read: Annotated[list[str], Meta(max_length=1000)] = []
    publish: Annotated[list[str], Meta(max_length=1000)] = []


class RevokeToken(Struct, forbid_unknown_fields=True):
    name: str


class TokenEntry(Struct):
    name: str
    created_at: str
    read: list[str]
    publish: list[str]


class ChangeResult(Struct):
    name: str
    version: int
    changed: bool
    canaries: int
    """How many nodes get the version as a canary, or 0 if it goes to every node."""
    copy_of: int | None = None
    added: list[str] = []
    modified: list[str] = []
    deleted: list[str] = []
    """The paths that change for the nodes. An empty folder ends in a slash."""
    where: str = ""
    matches: int | None = None
    """How many known nodes have the labels in `where`."""
    staged: bool = False
    """Whether the canaries are a stage of a rollout that goes on by itself."""
    withdrawn: bool = False
    """Whether `version` was taken back, and no new version made."""


class SharedFiles(Struct):
    paths: list[str]
    versions: list[int]
    """The other versions that have these contents, under whatever path."""


class PurgeResult(Struct):
    name: str
    version: int
    changed: bool
    erased: list[str]
    shared: list[SharedFiles]
    running: list[str]
    """The nodes that still run the version, and keep its files until they apply another."""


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
    labels: dict[str, str] = {}
    health: str | None = None
    """Its health under the version that it is due: waiting, passing or failing."""


class Canary(Struct):
    percent: float
    nodes: int
    state: str
    """One of running, passed and halted."""
    reason: str | None


class StagedRollout(Struct):
    version: int
    where: str
    state: str
    """One of applying, baking, done and rolled back."""
    stages: list[float]
    stage: int
    """The stage that it has reached, from 1."""
    bake: float
    bake_left: float
    nodes: int
    applied: int
    """How many of the stage's `nodes` have applied the version."""
    reason: str | None
    """What it is waiting for, or why it was rolled back."""

    @property
    def is_running(self) -> bool:
        return self.state in ("applying", "baking")

    @property
    def progress(self) -> str:
        """How far it has come, in words."""
        stage = f"stage {self.stage} of {len(self.stages)} ({self.stages[self.stage - 1]:g}%)"
        if self.state == "applying":
            return f"{stage}, applied on {self.applied} of {self.nodes}"
        if self.state == "baking":
            return f"{stage}, baking on {self.nodes} for {self.bake_left:.0f} s more"
        return "done" if self.state == "done" else f"rolled back in {stage}, as {self.reason}"


class DueVersion(Struct):
    version: int
    where: str
    counts: dict[str, int]
    """How many of the nodes that are due it are in each state."""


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
    due: list[DueVersion]
    """The versions that nodes can be due, newest first."""
    rollout: StagedRollout | None = None


class ConfigSummary(Struct):
    name: str
    version: int
    canary: Canary | None
    counts: dict[str, int]
    rollout: StagedRollout | None = None
    due: list[DueVersion] = []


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
    where: str = ""
    purged: bool = False

    @property
    def note(self) -> str:
        copy = f"copy of {self.copy_of}" if self.copy_of else ""
        good, bad = ("", "rejected") if self.released else ("canary", "rolled back")
        state = "purged" if self.purged else bad if self.rejected else good
        where = self.where and f"for {self.where}"
        return "; ".join(filter(None, (self.message, where, copy, state)))


class FileDiff(Struct):
    path: str
    """An empty folder's ends in a slash."""
    change: str
    """One of added, deleted and changed."""
    lines: list[str]
    """The hunks of a unified diff."""
    omitted: str | None = None
    """Why there are no lines: "binary" or "too large"."""
    marks: dict[int, list[tuple[int, int]]] = {}
    """For the index of a line that has changed in part, the start and end of each such part."""
    executable: bool | None = None
    """Whether the file is executable now, if that has changed."""

    @property
    def note(self) -> str:
        """What has changed that the lines do not show."""
        if self.path.endswith("/"):
            return "an empty folder"
        now = "executable" if self.change == "added" else "now executable"
        return {True: now, False: "no longer executable", None: ""}[self.executable]


class Diff(Struct):
    name: str
    old: int
    new: int
    files: list[FileDiff]
