"""`--wait`, which polls the status until a version has reached its nodes or has failed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from onceward.config import labels
from onceward.config.answers import NodeStatus, StagedRollout, Status
from onceward.config.publishing.client import AdminClient
from onceward.errors import CenterUnavailable

DEFAULT_TIMEOUT = 120.0
_POLL_INTERVAL = 0.1
_MIN_TRY = 3.0
# Agents take up to this long to connect to a center that has just started.
_TIME_TO_CONNECT = 5.0
# A node may be offline for this long while it applies, since a reload can restart its network.
_TIME_TO_RETURN = 30.0


@dataclass
class Progress:
    """How far a version has come. The status must list every node that has not applied it."""

    status: Status
    version: int

    def nodes(self, *states: str) -> list[NodeStatus]:
        """Return the nodes that are due the version and are in one of these states."""
        due = (node for node in self.status.nodes if node.due_version == self.version)
        return [node for node in due if node.state in states]

    def count(self, *states: str) -> int:
        ours = (due for due in self.status.due if due.version == self.version)
        return sum(due.counts[state] for due in ours for state in states)

    @property
    def applied(self) -> int:
        return self.count("applied")

    @property
    def online(self) -> int:
        return self.count("applied", "pending", "rejected", "unhealthy")

    @property
    def rollout(self) -> StagedRollout | None:
        rollout = self.status.rollout
        return rollout if rollout and rollout.version == self.version else None

    @property
    def is_rolling_out(self) -> bool:
        return self.rollout is not None and self.rollout.is_running

    @property
    def was_rolled_back(self) -> bool:
        return self.rollout is not None and self.rollout.state == "rolled back"

    @property
    def failure(self) -> str | None:
        """Why the version cannot be called applied at this moment, or None."""
        if self._final_failure:
            return self._final_failure
        if self.rollout and self.rollout.is_running:
            return f"its rollout goes on without this command, and is at {self.rollout.progress}"
        if lost := self._count_offline("applying") + self._count_offline("rejected"):
            return f"{lost} of its nodes went offline in applying it"
        if not self.online:
            return "no node is online and due it"
        if behind := self.count("pending", "rejected"):
            return f"{behind} of {self.online} online nodes did not apply it"
        if unhealthy := self.count("unhealthy"):
            return f"{unhealthy} of {self.online} online nodes fail their health check"
        return (reason := self._canary_is("running")) and f"its canary is running, as {reason}"

    def is_final(self, waited: float) -> bool:
        if self._final_failure:
            return True
        if self.is_rolling_out or self._canary_is("running"):
            return False
        if self._count_offline("applying") and waited < _TIME_TO_RETURN:
            return False
        if self.count("pending") or self.status.returning:
            return False
        return self.online > 0 or waited >= _TIME_TO_CONNECT

    @property
    def _final_failure(self) -> str | None:
        status = self.status
        if self.rollout and self.was_rolled_back:
            return f"it was {self.rollout.progress}"
        if all(due.version != self.version for due in status.due):
            is_newest = status.version == self.version
            return "it was rolled back" if is_newest else f"version {status.version} took its place"
        return (reason := self._canary_is("halted")) and f"its canary halted, as {reason}"

    def _canary_is(self, state: str) -> str | None:
        """Return the reason if this version is a canary in that state."""
        canary = self.status.canary if self.status.version == self.version else None
        return canary.reason if canary and canary.state == state else None

    def _count_offline(self, last_word: str) -> int:
        return sum(node.last_word == last_word for node in self.nodes("offline"))


@dataclass
class Withdrawal(Progress):
    """How far the nodes with the labels in `where` have gone back from a version."""

    where: str

    def nodes(self, *states: str) -> list[NodeStatus]:
        selector = labels.parse(self.where)
        return [
            node
            for node in self.status.nodes
            if node.state in states
            and selector <= node.labels.items()
            and (node.due_version or node.ack_version == self.version)
        ]

    def count(self, *states: str) -> int:
        """Count the nodes that have applied whatever their labels, since they are not listed."""
        return len(self.nodes(*states)) + self.status.counts["applied"] * ("applied" in states)

    @property
    def failure(self) -> str | None:
        behind = self.nodes("pending", "rejected", "unhealthy")
        if stuck := sum(not node.due_version for node in behind):
            return f"{stuck} of its nodes still run it, as no other version is for them"
        return f"{len(behind)} of its nodes are not back and healthy" if behind else None

    def is_final(self, waited: float) -> bool:
        return not (self.status.returning or any(n.due_version for n in self.nodes("pending")))


def watch(
    client: AdminClient,
    name: str,
    read: Callable[[Status], Progress],
    timeout: float | None,
    show: Callable[[Progress], None],
) -> Progress:
    """Return the last progress. With no `timeout`, a staged rollout's time does not count."""
    began, limit = time.monotonic(), DEFAULT_TIMEOUT if timeout is None else timeout
    while True:
        asked = time.monotonic()
        try:
            status = client.brief_status(name, max(began + limit - asked, _MIN_TRY))
        except CenterUnavailable:
            if time.monotonic() - began >= limit:
                raise
        else:
            show(progress := read(status))
            if timeout is None and progress.is_rolling_out:
                began = time.monotonic()
            if (waited := time.monotonic() - began) >= limit or progress.is_final(waited):
                return progress
        # Poll a slow status less often, so that the center keeps most of its time for the nodes.
        time.sleep(min(max(_POLL_INTERVAL, 2 * (time.monotonic() - asked)), 1))
