"""A config's nodes as the page lists them: in natural order, filtered, and a page at a time."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from onceward.config.answers import STATES, NodeStatus, Status
from onceward.errors import InvalidConfig

_NODES_PER_PAGE = 50
MAX_CELLS = 2000
_MAX_GROUPS_PER_STATE = 5
_MAX_SUGGESTED_LABELS = 200
_NUMBER = re.compile(r"([0-9]+)")


@dataclass(frozen=True)
class Filter:
    """Which nodes to list. The fields are named as in the page's address."""

    node: str = ""
    """A part of the name, in any case."""
    state: str = ""
    label: str = ""
    """Terms that must all match, each KEY=VALUE, or a key or a value alone."""
    canary: bool = False

    def __post_init__(self) -> None:
        if self.state and self.state not in STATES:
            raise InvalidConfig(f"a node's state is one of {', '.join(STATES)}")

    def apply(self, nodes: list[NodeStatus]) -> list[NodeStatus]:
        """Return the nodes that match, in their order, but with an exact match first."""
        if self.state:
            nodes = [node for node in nodes if node.state == self.state]
        if self.canary:
            nodes = [node for node in nodes if node.canary]
        for term in set(self.label.replace(",", " ").split()):
            key, _, value = term.partition("=")
            if value:
                nodes = [node for node in nodes if node.labels.get(key) == value]
            else:
                nodes = [n for n in nodes if key in n.labels or term in n.labels.values()]
        if part := self.node.casefold():
            nodes = [node for node in nodes if part in node.node.casefold()]
            nodes.sort(key=lambda node: (node.node != self.node) + (node.node.casefold() != part))
        return nodes


class Group(NamedTuple):
    """Nodes that have the same state, version and error."""

    state: str
    version: int
    error: str
    names: list[str]


class Fleet:
    """A config's status, with all that its viewers can share whatever their filters are."""

    def __init__(self, status: Status) -> None:
        self.status = status
        self.nodes = sorted(status.nodes, key=_natural_order)
        self.by_name = {node.node: node for node in self.nodes}
        self.groups = _largest_groups(self.nodes)
        self.ungrouped = len(self.nodes) - status.counts["applied"]
        self.ungrouped -= sum(len(group.names) for group in self.groups)
        used = Counter(label for node in self.nodes for label in node.labels.items())
        self.labels = sorted("=".join(pair) for pair, _ in used.most_common(_MAX_SUGGESTED_LABELS))


class Listing:
    """One page of the nodes that match a filter, and the nodes that the map has a cell for."""

    def __init__(self, fleet: Fleet, wanted: Filter, page: int) -> None:
        found = wanted.apply(fleet.nodes)
        self.count, self.pages = len(found), max(math.ceil(len(found) / _NODES_PER_PAGE), 1)
        self.page = min(max(page, 1), self.pages)  # a live list can shrink under its reader
        self.skipped = (self.page - 1) * _NODES_PER_PAGE
        self.rows = found[self.skipped : self.skipped + _NODES_PER_PAGE]
        self.cells = next((each for each in (fleet.nodes, found) if len(each) <= MAX_CELLS), [])
        self.matching = {node.node for node in found} if self.cells else set()


def _natural_order(node: NodeStatus) -> list[str | int]:
    """Return a key by which edge-2 comes before edge-10."""
    parts = _NUMBER.split(node.node.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts


def _largest_groups(nodes: list[NodeStatus]) -> list[Group]:
    """Group the nodes that have not applied their version, with the worst state first."""
    names = defaultdict(list)
    for node in nodes:
        if node.state != "applied":
            names[node.state, node.ack_version, node.error or ""].append(node.node)
    largest = sorted(names, key=lambda key: -len(names[key]))
    return [
        Group(*key, names[key])
        for state in ("rejected", "unhealthy", "pending", "offline")
        for key in [key for key in largest if key[0] == state][:_MAX_GROUPS_PER_STATE]
    ]
