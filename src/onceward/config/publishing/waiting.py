"""`--wait`: watching a version reach its nodes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from onceward.config.answers import Node, Status
from onceward.config.publishing.client import Client
from onceward.errors import CenterUnavailable

_POLL = 0.1
_MIN_TRY = 3.0
# As long as agents take to find a center that has just started.
_TIME_TO_CONNECT = 5.0
# A reload may restart the node's network.
_TIME_TO_RETURN = 30.0


@dataclass
class Progress:
    status: Status
    version: int

    def nodes(self, *states: str) -> list[Node]:
        """Of those that are due the version."""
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
        """What stands against success as things are now."""
        if self._dead_end:
            return self._dead_end
        if fallen := self._gone("applying") + self._gone("rejected"):
            return f"{fallen} of its nodes went offline in applying it"
        if not self.online:
            return "no node is online"
        if behind := len(self.nodes("pending", "rejected")):
            return f"{behind} of {self.online} online nodes did not apply it"
        return None

    def is_final(self, waited: float) -> bool:
        if self._dead_end:
            return True
        if self._gone("applying") and waited < _TIME_TO_RETURN:
            return False
        if self.nodes("pending") or self.status.returning:
            return False
        return self.online > 0 or waited >= _TIME_TO_CONNECT

    @property
    def _dead_end(self) -> str | None:
        status = self.status
        if status.version != self.version:
            return f"version {status.version} took its place"
        if status.canary and status.canary.state == "halted":
            return f"its canary halted, as {status.canary.reason}"
        return None

    def _gone(self, last_word: str) -> int:
        return sum(node.last_word == last_word for node in self.nodes("offline"))


def watch(
    client: Client, name: str, version: int, timeout: float, show: Callable[[Progress], None]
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
        # A long status must leave the center most of its time for the nodes.
        time.sleep(min(max(_POLL, 2 * (time.monotonic() - asked)), 1))
