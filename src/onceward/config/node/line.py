"""What a node's two ways to the center have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from onceward.config import bundle, wire
from onceward.config.access import Access
from onceward.config.wire import Fetch, Report, Update
from onceward.errors import ConfigurationError


@dataclass(frozen=True)
class Route:
    access: Access
    name: str
    node: str
    mode: str
    heartbeat: float

    def __post_init__(self) -> None:
        bundle.check_name("a config's name", self.name)
        bundle.check_name("a node's name", self.node)
        if self.mode not in ("push", "pull"):
            raise ConfigurationError(f'mode is "push" or "pull", not {self.mode!r}')
        if not wire.MIN_HEARTBEAT <= self.heartbeat <= wire.MAX_HEARTBEAT:
            raise ConfigurationError(
                f"heartbeat is {wire.MIN_HEARTBEAT} to {wire.MAX_HEARTBEAT:g} seconds"
            )

    @property
    def query(self) -> dict[str, Any]:
        return {"name": self.name, "node": self.node, "heartbeat": self.heartbeat}


class Node(Protocol):
    on_news: Callable[[], None]
    """Set by the line, and called when the report may have changed."""

    def report(self) -> Report: ...

    def hear(self, offered: Update | Fetch | None) -> None:
        """The center has answered."""
