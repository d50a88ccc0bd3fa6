"""One config as this replica serves it. Each update is made once, however many nodes need it."""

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
from onceward.config.center import contents, events, history
from onceward.config.center.database import SLOW, Database
from onceward.config.center.rollouts import Offer, Rollout
from onceward.config.wire import Report
from onceward.errors import OncewardError
from onceward.retry.outages import Outage
from onceward.storage import jobs

T = TypeVar("T")

_WOKEN_AT_ONCE = 250
_FETCH = wire.encode(wire.Fetch()).decode()


class Parcel:
    """An update in each of the forms in which it travels."""

    def __init__(self, config: Config, offer: str, base: Config | None) -> None:
        self.body = wire.encode(wire.update_to(config, offer, base))
        self.zipped = gzip.compress(self.body, 1)
        self.push = self.body.decode() if len(self.body) <= wire.LARGEST_PUSH else _FETCH


class Listener(Protocol):
    def look(self) -> None:
        """The rollout has changed."""

    def hang_up(self) -> None: ...


class _Shared(Generic[T]):
    """The latest few results of some work, which all who ask meanwhile wait for together."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._tasks: OrderedDict[object, asyncio.Task[T]] = OrderedDict()

    async def get(self, key: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._tasks.get(key)
        if not task or (task.done() and task.exception()):
            task = self._tasks[key] = jobs.in_task(work())
        self._tasks.move_to_end(key)
        if len(self._tasks) > self._most:
            self._tasks.popitem(last=False)
        return task.result() if task.done() else await asyncio.shield(task)

    def clear(self) -> None:
        self._tasks.clear()


class Feed:
    def __init__(
        self, name: str, database: Database, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self.name = name
        self.rollout = Rollout(name)
        self.is_read = False
        self.used_at = time.monotonic()
        self.listeners: set[Listener] = set()
        self.outage = Outage(f"Pushing {name}")
        self._database, self._refresh = database, refresh
        self._files = _Shared[Files](3)
        self._parcels = _Shared[Parcel](8)
        self._hashes, self._losses = _Shared[str | None](1000), _Shared[None](1000)
        self._packing = asyncio.Lock()

    def take(self, rollout: Rollout) -> None:
        usual, self.rollout = self.rollout.due(None), rollout
        for shared in (self._hashes, self._losses, self._parcels):
            shared.clear()
        if self.listeners:
            jobs.in_task(self._announce(Report(usual.version, usual.hash)))

    async def _announce(self, usual: Report) -> None:
        """With the update that most nodes need at hand, none of them has to wait for it."""
        if usual.version < self.rollout.stable_version:
            with contextlib.suppress(OncewardError):  # each node's own try reports that
                await self.parcel_for(None, usual)
        for count, listener in enumerate(list(self.listeners), 1):
            if listener in self.listeners:
                listener.look()
            if count % _WOKEN_AT_ONCE == 0:
                await asyncio.sleep(0)

    def is_behind(self, node: str | None, report: Report) -> bool:
        due = self.rollout.due(node)
        holds = report.version == due.version and report.hash in (due.hash, "")
        return not (holds or report.applying or report.rejected == due.id)

    async def parcel_for(self, node: str | None, report: Report) -> Parcel | None:
        is_fresh = False
        while self.is_behind(node, report):
            rollout = self.rollout
            due = rollout.due(node)
            if report.version >= due.version and not is_fresh:
                # It may come from a replica that knows more, and must not be sent backwards.
                await self._refresh()
                is_fresh = True
                continue
            has_base = await self._is_ours(node, report) and not report.full
            if not due.version and self.rollout is rollout:
                break
            if self.rollout is rollout:
                key = due, report.hash if has_base else ""
                parcel = await self._parcels.get(key, functools.partial(self._pack, *key))
                if self.rollout is rollout:
                    return parcel
        return None

    async def _is_ours(self, node: str | None, report: Report) -> bool:
        """Whether what the node holds is in our history. If not, we have lost some of that."""
        version, hash_ = report.version, report.hash
        look_up = functools.partial(self._database.read, history.hash_at, self.name, version)
        if not hash_ or hash_ == await self._hashes.get(version, look_up):
            return bool(hash_)
        if node:
            await self._losses.get((version, hash_), lambda: self._note_loss(node, report))
        return False

    async def _note_loss(self, node: str, report: Report) -> None:
        message = (
            f"{node} holds a version {report.version} that is not in this center's history, "
            "as after a restore from a backup: nodes take the center's version"
        )
        note = functools.partial(
            events.note, node=node, node_version=report.version, version=self.rollout.version
        )
        held = [report.version, report.hash]
        await self._database.write(note, self.name, "restored", held, message)

    async def _pack(self, due: Offer, base: str) -> Parcel:
        async with self._packing:  # or nodes on many old versions would have them all in memory
            old = Config(0, base, await self._load(base)) if base else None
            new = Config(due.version, due.hash, await self._load(due.hash))
            return await jobs.off_loop(Parcel, new, due.id, old)

    async def _load(self, hash_: str) -> Files:
        return await self._files.get(
            hash_, lambda: self._database.read(contents.load, self.name, hash_, timeout=SLOW)
        )
