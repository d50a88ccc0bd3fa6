"""Runs Lua scripts on a server or a cluster."""

import hashlib
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

from redis.exceptions import NoScriptError

from onceward.runtime.flow import Flow

Item = tuple[bytes, bytes]

_HASH_TAG = re.compile(rb"[^{]*\{([^}]+)\}")


def hash_tag(key: bytes) -> bytes:
    """Return the part of the key that a cluster hashes. Keys with one tag share a slot."""
    return found[1] if (found := _HASH_TAG.match(key)) else key


def lua(package: str, name: str) -> str:
    return resources.files(package).joinpath(f"{name}.lua").read_text()


class Script:
    """A Lua script, which must be safe to run twice."""

    def __init__(self, source: str) -> None:
        self._source = source.encode()
        self.sha = hashlib.sha1(self._source, usedforsecurity=False).hexdigest().encode()

    def call(self, link: Any, calls: Sequence[tuple[Any, ...]]) -> Flow[list[Any]]:
        """Run the script for each call, which is the number of keys, the keys and the arguments."""
        replies: list[Any] = yield from link.send([("EVALSHA", self.sha, *each) for each in calls])
        if unloaded := [n for n, reply in enumerate(replies) if isinstance(reply, NoScriptError)]:
            # EVAL loads and runs in one step, so no flush can come between the two.
            again = yield from link.send([("EVAL", self._source, *calls[n]) for n in unloaded])
            for n, reply in zip(unloaded, again, strict=True):
                replies[n] = reply
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


class KeyScript(Script):
    """A script that takes one argument for each key, and returns one reply for each: see each.lua.

    With `companion`, each key has a second key with that suffix. These follow the first keys in
    KEYS, and need a hash tag to share their slot.
    """

    def __init__(self, source: str, companion: bytes = b"") -> None:
        super().__init__(f"{source}\n{lua(__package__, 'each')}")
        self._companion = companion

    def operands(self, keys: Sequence[bytes], arguments: Sequence[bytes]) -> tuple[Any, ...]:
        if self._companion:
            keys = [*keys, *(key + self._companion for key in keys)]
        return len(keys), *keys, *arguments

    def run(self, link: Any, items: Sequence[Item], *, sharded: bool) -> Flow[list[Any]]:
        # Keys are grouped by tag and not by slot, since sharded services hash tags differently.
        by_tag: dict[bytes, list[int]] = {}
        if sharded:
            for index, (key, _) in enumerate(items):
                by_tag.setdefault(hash_tag(key), []).append(index)
        groups = [[items[index] for index in indexes] for indexes in by_tag.values()] or [[*items]]
        operands = [self.operands(*zip(*group, strict=True)) for group in groups]
        replies = yield from self.call(link, operands)
        if not by_tag:
            return replies[0]  # type: ignore[no-any-return]
        results: list[Any] = [None] * len(items)
        for indexes, reply in zip(by_tag.values(), replies, strict=True):
            for index, result in zip(indexes, reply, strict=True):
                results[index] = result
        return results
