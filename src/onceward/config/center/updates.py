"""Encodes each update once, however many nodes need it, in a bounded amount of memory."""

import asyncio
import gzip
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection

from onceward.config import wire
from onceward.config.bundle import Config
from onceward.config.center import blobs, history
from onceward.config.center.rollouts import Offer
from onceward.config.center.tables import SLOW_TIMEOUT, ConfigTables
from onceward.config.sockets import frame_of
from onceward.config.wire import Report
from onceward.runtime import background

T = TypeVar("T")

_MAX_FULL_BYTES = 160 << 20
_MAX_PATCH_BYTES = 48 << 20
_MIN_ENTRY_BYTES = 4096
_MAX_REMEMBERED = 100


class EncodedUpdate:
    """An update, encoded once in each of the forms in which it is sent."""

    def __init__(self, update: wire.Update) -> None:
        self.body = wire.encode(update)
        self.zipped = gzip.compress(self.body, 1)
        self.notice = wire.encode(wire.Fetch(update.version, update.offer))
        self.frame = frame_of(self.body if len(self.body) <= wire.MAX_PUSH_BYTES else self.notice)
        self.size = max(len(self.body) + len(self.zipped) + len(self.frame), _MIN_ENTRY_BYTES)


class UpdateCache:
    """The updates of one rollout: full ones, and patches from the versions that nodes hold.

    A slow download keeps its update in memory even if the cache drops it. So no patch is dropped,
    and once there are too many, other nodes share the full update.
    """

    def __init__(self, config: str, tables: ConfigTables, encoding: asyncio.Lock) -> None:
        self._config, self._tables, self._encoding = config, tables, encoding
        self._full = AsyncCache[EncodedUpdate](_MAX_FULL_BYTES, lambda update: update.size)
        self._patches = AsyncCache[EncodedUpdate | None](100_000)
        self._patch_bytes = 0
        self._remembered: dict[object, EncodedUpdate] = {}

    async def get(self, due: Offer, base: str) -> EncodedUpdate:
        """Return the update from the version with the hash `base`, or from none if it is empty."""
        patch = base and await self._patches.get((due, base), self._encode_patch, due, base)
        return patch or await self._full.get(due, self._encode_full, due)

    def remember(self, due: Offer, report: Report, update: EncodedUpdate) -> None:
        """Have `cached` answer other nodes that make this report."""
        if len(self._remembered) < _MAX_REMEMBERED and len(update.body) <= wire.MAX_PUSH_BYTES:
            self._remembered[due.id, report.version, report.hash, report.full] = update

    def cached(self, due: Offer, report: Report) -> EncodedUpdate | None:
        return self._remembered.get((due.id, report.version, report.hash, report.full))

    async def _encode_full(self, due: Offer) -> EncodedUpdate:
        async with self._encoding:
            _, new, _ = await self._load(due, "")
            return await background.off_loop(
                lambda: EncodedUpdate(wire.update_to(new, due.id, None))
            )

    async def _encode_patch(self, due: Offer, base: str) -> EncodedUpdate | None:
        """Return None if the patch saves little, has no room, or is from a purged version."""

        def encode() -> EncodedUpdate | None:
            update = wire.update_to(new, due.id, old)
            size = len(wire.encode(update))
            is_worth_it = size <= wire.MAX_PUSH_BYTES or size < whole
            return EncodedUpdate(update) if is_worth_it and 2 * size <= room else None

        async with self._encoding:
            if (room := _MAX_PATCH_BYTES - self._patch_bytes) <= 0:
                return None
            try:
                old, new, whole = await self._load(due, base)
            except blobs.Missing:
                return None
            if patch := await background.off_loop(encode):
                self._patch_bytes += patch.size
            return patch

    async def _load(self, due: Offer, base: str) -> tuple[Config, Config, int]:
        return await self._tables.read(_load_changes, self._config, due, base, timeout=SLOW_TIMEOUT)


def _load_changes(db: Connection, config: str, due: Offer, base: str) -> tuple[Config, Config, int]:
    """Return the files that differ in the old and in the new version, and the new one's size."""
    size, layout = history.details(db, config, due.version)
    old, new = blobs.load_manifests(db, config, base, due.hash)
    changed = {path: hash_ for path, hash_ in new.items() if old.get(path) != hash_}
    replaced = {path: old[path] for path in changed if path in old}
    contents = blobs.load(db, config, {*changed.values(), *replaced.values()})
    before = dict.fromkeys(old.keys() - new.keys(), b"")  # a deleted file's content is not needed
    before |= {path: contents[hash_] for path, hash_ in replaced.items()}
    after = {path: contents[hash_] for path, hash_ in changed.items()}
    return Config(0, base, before), Config(due.version, due.hash, after, layout), size


class AsyncCache(Generic[T]):
    """An LRU cache of async results, in which concurrent callers of one key share one task."""

    def __init__(self, capacity: int, weigh: Callable[[T], int] = lambda _: 1) -> None:
        self._capacity, self._weigh = capacity, weigh
        self._weight = 0
        self._running: dict[object, asyncio.Task[T]] = {}
        self._done: OrderedDict[object, T] = OrderedDict()

    async def get(self, key: object, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        if key in self._done:
            self._done.move_to_end(key)
            return self._done[key]
        if key not in self._running:
            self._running[key] = background.in_task(self._compute(key, work(*args)))
        return await asyncio.shield(self._running[key])

    async def _compute(self, key: object, work: Coroutine[Any, Any, T]) -> T:
        try:
            result = self._done[key] = await work
        finally:
            del self._running[key]
        self._weight += self._weigh(result)
        while self._weight > self._capacity:
            self._weight -= self._weigh(self._done.popitem(last=False)[1])
        return result
