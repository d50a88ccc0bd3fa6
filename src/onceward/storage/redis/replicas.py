"""Waits until replicas have a write, before it is reported as made."""

import contextvars
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import redis
from redis.exceptions import MovedError

from onceward.runtime.flow import Flow
from onceward.storage.redis import durability
from onceward.storage.redis.durability import Server
from onceward.storage.redis.links import Link, RawCommand
from onceward.storage.redis.scripts import hash_tag
from onceward.storage.risks import ANY, NONE, Risk, Risks

# This is shorter than a read's time-out, and longer than the second for which a replica that has
# just copied the data may be sent nothing.
_WAIT_MS = 1500
# A server's INFO is cached for this long. Promoting a new replica takes longer.
_INFO_CACHE_SECONDS = 0.5
# After Redis 7.0, WAIT covers only its own connection's writes, and a repeated command makes none,
# so this script makes one. A full Redis allows the DEL, and then lets the script go on.
_MARKER_WRITE = "redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], '', 'PX', 1000)"
_HISTORY = b"onceward:replicas"
_ENOUGH_TAGS_FOR_EVERY_SLOT = 110_000

WAITS = contextvars.ContextVar("onceward_waits_for_replicas", default=True)


class Unconfirmed(redis.RedisError):
    """Too few replicas confirmed a write, which the primary may still have made."""


class Promoted(Unconfirmed):
    """The write waited for a replica, but its server was promoted and needs none. Send it again."""


class Servers:
    """The cached state of a store's primaries. Outside a cluster, the only node is None."""

    def __init__(self, *, cluster: bool, replicas: int | None, accepted: Risks) -> None:
        """`replicas` and `accepted` come from the URL. With None, each server's state decides."""
        self._cluster, self._replicas = cluster, replicas
        self._accepted = accepted | ({Risk.RESTART} if replicas else NONE)
        self._known: dict[str | None, tuple[Server, float]] = {}
        self._is_complete = False
        self.risks: Risks = frozenset({Risk.UNCHECKED})
        """The servers' risks that the URL does not accept."""
        self.no_wait_until = 0.0
        """Until this time, a script for a single server can skip `ReplicatedLink`."""
        self.is_sharded = cluster
        """Whether the keys of one script must share a hash tag."""
        self.lagging: set[str | None] = set()
        """The nodes whose replicas have failed to confirm a write, until a `probe` succeeds."""

    def check(self, link: Link, label: str, accepted: Risks) -> Flow[None]:
        """Ask every primary, and raise `UnsafeStore` if one has a risk that is not accepted."""
        found = {}
        for node in (yield from link.primaries()):
            found[node] = yield from self.inspect(link, node)
        self._known = {node: known for node, known in self._known.copy().items() if node in found}
        self._is_complete = True
        self._update_risks()
        for server in found.values():
            server.refuse(label, accepted | self._accepted)

    def mark_stale(self) -> None:
        """Inspect again before the next script, since another server may have taken the address."""
        self._known = {node: (server, 0.0) for node, (server, _) in self._known.copy().items()}
        self.no_wait_until = 0.0

    def needed(self, link: Link, node: str | None) -> Flow[int]:
        """Return how many replicas must confirm a write to this node."""
        server, until = self._known.get(node, (None, 0.0))
        if not server or time.monotonic() >= until:
            server = yield from self.inspect(link, node, server)
        return self._needed_by(server)

    def are_replicas_needed(self) -> bool:
        return any(self._needed_by(server) for server, _ in self._known.copy().values())

    def inspect(self, link: Link, node: str | None, known: Server | None = None) -> Flow[Server]:
        if self._replicas is not None and self._accepted == ANY:
            server, until = Server(), math.inf  # the URL's options make INFO irrelevant
        else:
            send = functools.partial(link.send_to, node)
            server = yield from durability.inspect(send, history_key(link, node), known)
            until = 0.0 if server.is_replica else time.monotonic() + _INFO_CACHE_SECONDS
        self._known[node] = server, until
        self.no_wait_until = 0.0 if node or self._needed_by(server) else until
        self._update_risks()
        return server

    def shortfall(self, link: Link, node: str | None, cause: str) -> Flow[Unconfirmed]:
        """Return the error for a write that too few replicas confirmed."""
        self.lagging.add(node)
        if self._replicas is not None:
            return Unconfirmed(cause)
        if not self._needed_by((yield from self.inspect(link, node))):
            return Promoted(cause)
        return Unconfirmed(
            f"{cause}. To go on without, add ?replicas=0 to the URL, or if the replica is gone "
            f"for good, run HSET {history_key(link, node).decode()} wait 0"
        )

    def probe(self, link: Link, node: str | None) -> Flow[None]:
        """Raise unless the node's replicas confirm a write that changes nothing."""
        if node in (yield from link.primaries()):  # the caller's map may be older than a failover
            yield from ReplicatedLink(link, self).send([("EVAL", "", 1, history_key(link, node))])
        self.lagging.discard(node)

    def _needed_by(self, server: Server) -> int:
        if self._replicas is not None:
            return self._replicas
        # A demoted node redirects to one that may have a replica, so its writes must wait too.
        return int(server.has_replica or (server.is_replica and self._cluster))

    def _update_risks(self) -> None:
        if self._is_complete:
            each = (server.risks for server, _ in self._known.copy().values())
            self.risks = NONE.union(*each) - self._accepted


def history_key(link: Link, node: str | None) -> bytes:
    """Return a key that lives on this node, and is the same in every process."""
    if not node:
        return _HISTORY
    for tag in range(_ENOUGH_TAGS_FOR_EVERY_SLOT):
        if link.node_of(key := b"%s:{%d}" % (_HISTORY, tag)) == node:
            return key
    raise redis.ConnectionError(f"{node} is no longer a primary")


class ReplicatedLink:
    """Sends scripts, and fails them unless the replicas that their server needs confirm."""

    def __init__(self, link: Link, servers: Servers) -> None:
        self._link, self._servers = link, servers

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        if not WAITS.get():
            return (yield from self._link.send(commands))
        yield from self._link.locate()
        try:
            return (yield from self._send_by_node(commands))
        except MovedError:  # the slot map has been reloaded
            return (yield from self._send_by_node(commands))

    def _send_by_node(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        link = self._link
        by_node: dict[str | None, list[int]] = {}
        for index, command in enumerate(commands):
            by_node.setdefault(link.node_of(command[3]), []).append(index)
        needed = {}
        for node in by_node:
            needed[node] = yield from self._servers.needed(link, node)
        if not any(needed.values()):
            return (yield from link.send(commands))
        answers: dict[int, Any] = {}
        for node, indexes in by_node.items():
            replies = yield from self._confirmed(node, [commands[n] for n in indexes], needed[node])
            answers.update(zip(indexes, replies, strict=True))
        return [answers[index] for index in range(len(commands))]

    def _confirmed(
        self, node: str | None, commands: Sequence[RawCommand], needed: int
    ) -> Flow[list[Any]]:
        # Behind one address, each hash tag may be on a shard of its own.
        tags = {hash_tag(command[3]) for command in (commands[:1] if node else commands)}
        marks = [("EVAL", _MARKER_WRITE, 1, b"onceward:wait:{%s}" % tag) for tag in tags]
        replies = yield from self._link.send_to(
            node, [*commands, *marks, ("WAIT", needed, _WAIT_MS)]
        )
        answers, count = replies[: len(commands)], replies[-1]
        for reply in replies[len(commands) : -1]:
            if isinstance(reply, Exception):
                raise Unconfirmed(f"{type(reply).__name__}: {reply}") from reply
        if isinstance(count, Exception):
            raise Unconfirmed(f"WAIT, which ?replicas=0 in the URL turns off, failed: {count}")
        if count < needed:
            cause = f"{count} of {needed} replicas confirmed the write"
            raise (yield from self._servers.shortfall(self._link, node, cause))
        return answers
