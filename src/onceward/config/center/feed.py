"""Decides which update each node of a config is due, and encodes each update once."""

import asyncio
import contextlib
import functools
import gzip
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, Protocol, TypeVar

from onceward.config import wire
from onceward.config.bundle import Config, Files
from onceward.config.center import history, status
from onceward.config.center.rollouts import Offer, Rollout
from onceward.config.center.tables import SLOW_TIMEOUT, ConfigTables
from onceward.config.sockets import frame_of
from onceward.config.wire import Report
from onceward.errors import OncewardError
from onceward.runtime import background
from onceward.runtime.service import Outage

T = TypeVar("T")

_NOTIFY_BATCH_SIZE = 250

_MAX_CACHED_BYTES = 160 << 20
_MIN_ENTRY_BYTES = 256 << 10


class Listener(Protocol):
    """A node's open WebSocket or long poll."""

    def check_for_update(self) -> None:
        """Send the node an update if one is due, as after a change of the rollout."""

    def disconnect(self) -> None: ...


class EncodedUpdate:
    """An update, encoded once in each of the forms in which it is sent."""

    def __init__(self, update: wire.Update) -> None:
        self.body = wire.encode(update)
        self.zipped = gzip.compress(self.body, 1)
        self.notice = wire.encode(wire.Fetch(update.version, update.offer))
        self.frame = frame_of(self.body if len(self.body) <= wire.MAX_PUSH_BYTES else self.notice)


class Feed:
    """One config on this replica: its current rollout, and the nodes that wait for a change."""

    def __init__(
        self, name: str, tables: ConfigTables, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self.name, self._refresh = name, refresh
        self.is_read = False
        self.used_at = time.monotonic()
        self.listeners: set[Listener] = set()
        self.outage = Outage(f"Pushing {name}")
        self.rollout, self._file_cache = Rollout(name), FileCache(name, tables)
        self._update_cache = UpdateCache(self.rollout, self._file_cache)

    def set_rollout(self, rollout: Rollout) -> None:
        previous, self.rollout = self.rollout.due(None), rollout
        self._update_cache = UpdateCache(rollout, self._file_cache)
        if self.listeners:
            background.in_task(self._notify_listeners(Report(previous.version, previous.hash)))

    def is_behind(self, node: str | None, report: Report) -> bool:
        due = self.rollout.due(node)
        # Only a GET that is not a node's report names a version without its hash.
        holds = report.version == due.version and report.hash in (due.hash, "")
        return not (holds or report.applying or report.rejected == due.id)

    def cached_update(self, node: str | None, report: Report) -> EncodedUpdate | None:
        return self._update_cache.cached_update(node, report)

    async def update_for(self, node: str | None, report: Report) -> EncodedUpdate | None:
        """Return the update that the node is due, or None if it needs none."""
        is_fresh = False
        while self.is_behind(node, report):
            update_cache = self._update_cache
            if report.version >= update_cache.rollout.due(node).version and not is_fresh:
                # The node may come from a replica that has seen a newer rollout. Read the database
                # again, so that it is not sent back to an older version.
                await self._refresh()
                is_fresh = True
                continue
            update = await update_cache.update_for(node, report)
            if update_cache is self._update_cache:
                self.outage.end()
                return update
        return None

    async def _notify_listeners(self, previous: Report) -> None:
        """Encode the update that most nodes need, and then notify all listeners."""
        if previous.version < self.rollout.stable_version:
            with contextlib.suppress(OncewardError):  # each node's own attempt reports the error
                await self.update_for(None, previous)
        for count, listener in enumerate(list(self.listeners), 1):
            if listener in self.listeners:
                listener.check_for_update()
            if count % _NOTIFY_BATCH_SIZE == 0:
                await asyncio.sleep(0)


class FileCache:
    """Caches the files of a few versions. They are found by hash, so any rollout can use them."""

    def __init__(self, name: str, tables: ConfigTables) -> None:
        self._name, self.tables = name, tables
        self._files = _AsyncCache[Files](3)
        # Updates are encoded one at a time, which limits how many old versions are in memory.
        self.lock = asyncio.Lock()

    async def load(self, version: int, hash_: str) -> Config:
        read = functools.partial(self.tables.read, timeout=SLOW_TIMEOUT)
        files = await self._files.get(hash_, read, history.load_files, self._name, hash_)
        return Config(version, hash_, files)


class UpdateCache:
    """The updates of one rollout. Each is encoded once, however many nodes need it."""

    def __init__(self, rollout: Rollout, file_cache: FileCache) -> None:
        self.rollout, self._file_cache, self._tables = rollout, file_cache, file_cache.tables
        self._hashes, self._restores = _AsyncCache[str | None](1000), _AsyncCache[None](1000)
        self._updates = _AsyncCache[EncodedUpdate | None](_MAX_CACHED_BYTES, _size_of)
        self._latest: tuple[object, EncodedUpdate | None] = None, None

    async def update_for(self, node: str | None, report: Report) -> EncodedUpdate | None:
        rollout, held = self.rollout, (report.version, report.hash)
        due, is_ours = rollout.due(node), await self._is_in_history(report)
        # A node outside the canary can have the canary's version only from a promotion that the
        # database has since lost.
        is_ahead = held == (rollout.version, rollout.hash) and due.version != rollout.version
        if node and report.hash and (is_ahead or not is_ours):
            await self._restores.get(held, self._record_restore, node, report)
        if not due.version:
            return None
        base = report.hash if is_ours and not report.full else ""
        changes = await self._updates.get((due, base), self._encode, due, base)
        update = changes or await self._updates.get((due, ""), self._encode, due, "")
        if report.version < due.version and (is_ours or not report.version):
            self._latest = (due, *held, report.full), update
        return update

    def cached_update(self, node: str | None, report: Report) -> EncodedUpdate | None:
        """Return the last update at once if this node needs the same one, as most do."""
        key, update = self._latest
        is_same = key == (self.rollout.due(node), report.version, report.hash, report.full)
        return update if is_same else None

    async def _is_in_history(self, report: Report) -> bool:
        look_up = self._tables.read, history.hash_at, self.rollout.config, report.version
        return bool(report.hash) and report.hash == await self._hashes.get(report.version, *look_up)

    async def _record_restore(self, node: str, report: Report) -> None:
        message = (
            f"{node} holds a version {report.version} that this center has not sent it, "
            "as after a restore from a backup: nodes take the center's version"
        )
        record = functools.partial(
            status.record_event,
            node=node,
            node_version=report.version,
            version=self.rollout.version,
        )
        held = [report.version, report.hash]
        await self._tables.write(record, self.rollout.config, "restored", held, message)

    async def _encode(self, due: Offer, base: str) -> EncodedUpdate | None:
        """Encode an update from `base`. Return None if it would be no smaller than a full one."""

        def encode() -> EncodedUpdate | None:
            update = EncodedUpdate(wire.update_to(new, due.id, old))
            whole = sum(map(len, new.files.values()))
            return None if old and len(update.body) > max(whole, wire.MAX_PUSH_BYTES) else update

        async with self._file_cache.lock:
            old = await self._file_cache.load(0, base) if base else None
            new = await self._file_cache.load(due.version, due.hash)
            return await background.off_loop(encode)


def _size_of(update: EncodedUpdate | None) -> int:
    return max(len(update.body) + len(update.zipped) if update else 0, _MIN_ENTRY_BYTES)


class _AsyncCache(Generic[T]):
    """An LRU cache of async results, in which concurrent callers of one key share one task."""

    def __init__(self, capacity: int, weigh: Callable[[T], int] = lambda _: 1) -> None:
        self._capacity, self._weigh = capacity, weigh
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
        while sum(map(self._weigh, self._done.values())) > self._capacity:
            self._done.popitem(last=False)
        return result
