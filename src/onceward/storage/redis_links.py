"""Ways to send raw commands through redis-py. Error replies come back as values."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import redis
import redis.asyncio
from redis.client import NEVER_DECODE

from onceward.flow import Flow, Step
from onceward.storage import jobs

RawCommand = tuple[Any, ...]

_UNDECODED: dict[str, Any] = {NEVER_DECODE: True}
_BETWEEN_QUESTIONS = 0.5
_CLUSTERS = (redis.RedisCluster, redis.asyncio.RedisCluster)


async def _as_given(value: Any) -> Any:
    return await value


def awaiting(call: Any) -> Step:
    """What a redis-py method returned: the answer itself, or one to await."""
    return Step(lambda value: value, _as_given, (call,))


class ClientLink:
    """Any redis-py client, sync or async, for one server or a cluster."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._client: Any = None
        self._ask_sentinels_at = 0.0

    @property
    def client(self) -> Any:
        if self._client is None:
            self._client = self._connect()  # a sync cluster client connects as it is made
        return self._client

    def node_of(self, key: bytes) -> str | None:
        with contextlib.suppress(Exception):  # not a cluster, or its map is not read yet
            return str(self._client.get_node_from_key(key).name)
        return None

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        yield from self.follow_sentinels()
        if len(commands) == 1:
            try:
                return [(yield awaiting(self.client.execute_command(*commands[0], **_UNDECODED)))]
            except redis.ResponseError as error:
                return [error]
        return (yield from self.run_pipeline(self.start_pipeline(commands)))

    def follow_sentinels(self) -> Flow[None]:
        """A deposed primary takes writes until Sentinel demotes it, and they are all lost.

        redis-py asks only for a new connection, and on news it drops the old ones.
        """
        if (now := time.monotonic()) < self._ask_sentinels_at:
            return
        ask = getattr(getattr(self.client, "connection_pool", None), "get_master_address", None)
        self._ask_sentinels_at = now + _BETWEEN_QUESTIONS if ask else math.inf
        try:
            if ask:
                yield awaiting(ask())
        except (
            redis.ConnectionError
        ):  # the primary may well outlive them, and they are slow to fail
            self._ask_sentinels_at = now + 10 * _BETWEEN_QUESTIONS

    def start_pipeline(self, commands: Sequence[RawCommand]) -> Any:
        pipeline = self.client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command, **_UNDECODED)
        return pipeline

    def run_pipeline(self, pipeline: Any) -> Flow[list[Any]]:
        return (yield awaiting(pipeline.execute(raise_on_error=False)))  # type: ignore[no-any-return]

    def primaries(self) -> Flow[list[Any]]:
        if not isinstance(self.client, _CLUSTERS):
            return [None]
        if isinstance(self.client, redis.asyncio.RedisCluster):
            yield awaiting(self.client.initialize())
        return sorted(self.client.get_primaries(), key=lambda node: str(node.name))

    def ask(self, node: Any, *command: Any) -> Flow[Any]:
        """Send a command that has no key to one of `primaries`, and parse its reply."""
        target = {"target_nodes": node} if node else {}
        return (yield awaiting(self.client.execute_command(*command, **target)))

    def disconnect_soon(self) -> None:
        """For an async client."""
        jobs.in_task(self.client.connection_pool.disconnect(inuse_connections=False))

    async def aclose(self) -> None:
        if self._client is not None:
            await self._client.aclose()
            manager = getattr(
                getattr(self._client, "connection_pool", None), "sentinel_manager", None
            )
            for sentinel in manager.sentinels if manager else ():
                await sentinel.aclose()
