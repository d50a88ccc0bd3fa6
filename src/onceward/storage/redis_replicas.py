"""Having a write reach the replicas before anyone hears that it was made."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import redis

from onceward.flow import Flow
from onceward.storage.redis_links import ClientLink, RawCommand

# Shorter than a read's time-out.
_PATIENCE_MS = 1000
_HASH_TAG = re.compile(rb"[^{]*\{([^}]+)\}")


class ReplicatedLink(ClientLink):
    """It sends scripts, and fails them unless that many replicas confirm."""

    def __init__(self, connect: Callable[[], Any], replicas: int) -> None:
        super().__init__(connect)
        self._replicas = replicas

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        yield from self.follow_sentinels()
        yield from self.primaries()  # an async cluster client reads its map at first use
        pipeline = self.start_pipeline(commands)
        keys = [_as_bytes(command[3]) for command in commands]
        nodes = {self.node_of(key): key for key in keys}
        for node, key in nodes.items():
            # After Redis 7.0, WAIT covers only its connection's writes, and a repeat makes none.
            tag = found[1] if (found := _HASH_TAG.match(key)) else key
            pipeline.execute_command("SET", b"onceward:wait:{%s}" % tag, b"", "PX", _PATIENCE_MS)
            target = {"target_nodes": self.client.get_node_from_key(key)} if node else {}
            pipeline.execute_command("WAIT", self._replicas, _PATIENCE_MS, **target)
        replies = yield from self.run_pipeline(pipeline)
        answers, counts = replies[: len(commands)], replies[len(commands) + 1 :: 2]
        for count in counts:
            if isinstance(count, Exception):
                raise count
            if count < self._replicas:
                raise redis.RedisError(f"{count} of {self._replicas} replicas confirmed the write")
        if nodes.keys() != {self.node_of(key) for key in keys}:
            raise redis.RedisError(
                "a key moved to another node while its write was being confirmed"
            )
        return answers


def _as_bytes(key: str | bytes) -> bytes:
    return key.encode() if isinstance(key, str) else key
