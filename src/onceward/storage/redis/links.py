"""The interface for sending raw commands to Redis, and its implementation on redis-py's clients."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import redis
import redis.asyncio
from redis.exceptions import ClusterDownError, MovedError

from onceward.runtime import background
from onceward.runtime.flow import Flow, awaiting
from onceward.storage.redis import internals, sentinels

RawCommand = tuple[Any, ...]

_CLUSTERS = (redis.RedisCluster, redis.asyncio.RedisCluster)
# After these, a cluster's map may be out of date.
_WRONG_NODE = (redis.ConnectionError, redis.TimeoutError, MovedError)


class Link(ABC):
    """Sends commands, and returns error replies as values.

    A `node` is the name of a cluster's primary, or None where there is only one server.
    """

    @abstractmethod
    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]: ...

    def send_to(self, node: str | None, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        """Send the commands on one connection to that node, and follow no redirect."""
        return self.send(commands)

    def locate(self) -> Flow[None]:
        """Find out where the primaries are, if that is not known or may have changed."""
        yield from ()

    def primaries(self) -> Flow[list[str | None]]:
        yield from self.locate()
        return [None]

    def node_of(self, key: bytes) -> str | None:
        return None


class ClientLink(Link):
    """A link through any redis-py client, sync or async, for one server or a cluster."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._client: Any = None
        self._watcher: sentinels.PrimaryWatcher | None = None
        self._is_cluster = False

    @property
    def client(self) -> Any:
        if self._client is None:
            client = self._connect()  # a sync cluster client connects as it is made
            if internals.sentinel_of(client):
                self._watcher = sentinels.PrimaryWatcher(client.connection_pool)
            self._is_cluster, self._client = isinstance(client, _CLUSTERS), client
        return self._client

    def node_of(self, key: bytes) -> str | None:
        if self._is_cluster:
            with contextlib.suppress(Exception):  # the slot map may not have been read yet
                return str(self._client.get_node_from_key(key).name)
        return None

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        yield from self.locate()
        if len(commands) > 1:
            return (yield from _pipelined(self.client, commands))
        try:
            return [
                (yield awaiting(self.client.execute_command(*commands[0], **internals.UNDECODED)))
            ]
        except redis.ResponseError as error:
            return [error]

    def send_to(self, node: str | None, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        yield from self.locate()
        if not self._is_cluster:
            return (yield from self.send(commands))
        client = self.client
        try:
            if not (target := node and client.get_node(node_name=node)):
                raise ClusterDownError("no node is known to have this key")
            # Its own pipeline would resend WAIT to any node.
            if isinstance(client, redis.RedisCluster):
                replies = yield from _pipelined(client.get_redis_connection(target), commands)
            else:
                replies = yield from _pipelined(client, commands, target)
            # An async pipeline returns a failed connection's error as each command's reply.
            if failure := next((each for each in replies if isinstance(each, _WRONG_NODE)), None):
                raise failure
        except (*_WRONG_NODE, ClusterDownError):
            yield awaiting(internals.reload_slot_map(client))
            raise
        return replies

    def locate(self) -> Flow[None]:
        if isinstance(self.client, redis.asyncio.RedisCluster):
            yield awaiting(self.client.initialize())
        elif self._watcher:
            yield from self._watcher.follow()

    def primaries(self) -> Flow[list[str | None]]:
        yield from self.locate()
        if not self._is_cluster:
            return [None]
        return [*sorted(str(node.name) for node in self.client.get_primaries())]

    def disconnect_soon(self) -> None:
        """Close an async client's idle connections in a task."""
        background.in_task(self.client.connection_pool.disconnect(inuse_connections=False))

    async def aclose(self, *, with_sentinels: bool = True) -> None:
        if self._client is not None:
            await self._client.aclose()
            manager = internals.sentinel_of(self._client)
            for sentinel in manager.sentinels if manager and with_sentinels else ():
                await sentinel.aclose()


def _pipelined(client: Any, commands: Sequence[RawCommand], node: object = None) -> Flow[list[Any]]:
    target, how = ({"target_nodes": node}, {"allow_redirections": False}) if node else ({}, {})
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command, **internals.UNDECODED, **target)
    return list((yield awaiting(pipeline.execute(raise_on_error=False, **how))))
