"""`--wait`, which polls the status until a version has reached its nodes or has failed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from onceward.config.answers import NodeStatus, Status
from onceward.config.publishing.client import AdminClient
from onceward.errors import CenterUnavailable

_POLL_INTERVAL = 0.1
_MIN_TRY = 3.0
# Agents take up to this long to connect to a center that has just started.
_TIME_TO_CONNECT = 5.0
# A node may be offline for this long while it applies, since a reload can restart its network.
_TIME_TO_RETURN = 30.0


@dataclass
class Progress:
    status: Status
    version: int

    def nodes(self, *states: str) -> list[NodeStatus]:
        """Return the nodes that are due the version and are in one of these states."""
        due = (node for node in self.status.nodes if node.due_version == self.version)
        return [node for node in due if node.state in states]

    @property
    def applied(self) -> int:
        unlisted = sum(self.status.counts.values()) - len(self.status.nodes)
        return len(self.nodes("applied")) + unlisted * (self.status.version == self.version)

    @property
    def online(self) -> int:
        return self.applied + len(self.nodes("pending", "rejected"))

    @property
    def failure(self) -> str | None:
        """Why the version cannot be called applied at this moment, or None."""
        if self._final_failure:
            return self._final_failure
        if lost := self._count_offline("applying") + self._count_offline("rejected"):
            return f"{lost} of its nodes went offline in applying it"
        if not self.online:
            return "no node is online"
        if behind := len(self.nodes("pending", "rejected")):
            return f"{behind} of {self.online} online nodes did not apply it"
        return None

    def is_final(self, waited: float) -> bool:
        if self._final_failure:
            return True
        if self._count_offline("applying") and waited < _TIME_TO_RETURN:
            return False
        if self.nodes("pending") or self.status.returning:
            return False
        return self.online > 0 or waited >= _TIME_TO_CONNECT

    @property
    def _final_failure(self) -> str | None:
        status = self.status
        if status.version != self.version:
            return f"version {status.version} took its place"
        if status.canary and status.canary.state == "halted":
            return f"its canary halted, as {status.canary.reason}"
        return None

    def _count_offline(self, last_word: str) -> int:
        return sum(node.last_word == last_word for node in self.nodes("offline"))


def watch(
    client: AdminClient, name: str, version: int, timeout: float, show: Callable[[Progress], None]
) -> Progress:
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        try:
            status = client.brief_status(name, max(began + timeout - asked, _MIN_TRY))
        except CenterUnavailable:
            if time.monotonic() - began >= timeout:
                raise
        else:
            show(progress := Progress(status, version))
            if (waited := time.monotonic() - began) >= timeout or progress.is_final(waited):
                return progress
        # Poll a slow status less often, so that the center keeps most of its time for the nodes.
        time.sleep(min(max(_POLL_INTERVAL, 2 * (time.monotonic() - asked)), 1))
