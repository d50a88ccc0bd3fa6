"""The updates of one rollout. Each is made once, however many nodes need it."""

import asyncio
import functools
import gzip

from onceward.config import wire
from onceward.config.bundle import Config, Files
from onceward.config.center import contents, events, history
from onceward.config.center.database import SLOW, Database
from onceward.config.center.rollouts import Offer, Rollout
from onceward.config.center.shared import Shared
from onceward.config.sockets import frame_of
from onceward.config.wire import Report
from onceward.runtime import background

_MAX_BYTES = 160 << 20
_LEAST_WEIGHT = 256 << 10


class Parcel:
    """An update in each of the forms in which it travels."""

    def __init__(self, update: wire.Update) -> None:
        self.body = wire.encode(update)
        self.zipped = gzip.compress(self.body, 1)
        self.notice = wire.encode(wire.Fetch(update.version, update.offer))
        self.frame = frame_of(self.body if len(self.body) <= wire.MAX_PUSH else self.notice)


class Archive:
    """A config's latest few versions. A hash names the same files in any rollout."""

    def __init__(self, name: str, database: Database) -> None:
        self._name, self.database = name, database
        self._files = Shared[Files](3)
        self.turn = asyncio.Lock()  # or nodes on many old versions would have them all in memory

    async def load(self, version: int, hash_: str) -> Config:
        read = functools.partial(self.database.read, timeout=SLOW)
        files = await self._files.get(hash_, read, contents.load, self._name, hash_)
        return Config(version, hash_, files)


class UpdateCache:
    def __init__(self, rollout: Rollout, archive: Archive) -> None:
        self.rollout, self._archive, self._database = rollout, archive, archive.database
        self._hashes, self._restores = Shared[str | None](1000), Shared[None](1000)
        self._parcels = Shared[Parcel | None](_MAX_BYTES, _weight)
        self._latest: tuple[object, Parcel | None] = None, None

    async def parcel_for(self, node: str | None, report: Report) -> Parcel | None:
        rollout, held = self.rollout, (report.version, report.hash)
        due, is_ours = rollout.due(node), await self._is_in_history(report)
        # Only a promotion, which the history then has lost, sends the canary's version to others.
        is_ahead = held == (rollout.version, rollout.hash) and due.version != rollout.version
        if node and report.hash and (is_ahead or not is_ours):
            await self._restores.get(held, self._note_restore, node, report)
        if not due.version:
            return None
        base = report.hash if is_ours and not report.full else ""
        changes = await self._parcels.get((due, base), self._pack, due, base)
        parcel = changes or await self._parcels.get((due, ""), self._pack, due, "")
        if report.version < due.version and (is_ours or not report.version):
            self._latest = (due, *held, report.full), parcel
        return parcel

    def at_hand(self, node: str | None, report: Report) -> Parcel | None:
        """Without a wait, for a node that is where the last one was, as most are."""
        key, parcel = self._latest
        is_same = key == (self.rollout.due(node), report.version, report.hash, report.full)
        return parcel if is_same else None

    async def _is_in_history(self, report: Report) -> bool:
        look_up = self._database.read, history.hash_at, self.rollout.config, report.version
        return bool(report.hash) and report.hash == await self._hashes.get(report.version, *look_up)

    async def _note_restore(self, node: str, report: Report) -> None:
        message = (
            f"{node} holds a version {report.version} that this center has not sent it, "
            "as after a restore from a backup: nodes take the center's version"
        )
        note = functools.partial(
            events.note, node=node, node_version=report.version, version=self.rollout.version
        )
        held = [report.version, report.hash]
        await self._database.write(note, self.rollout.config, "restored", held, message)

    async def _pack(self, due: Offer, base: str) -> Parcel | None:
        """None if the changes are so large that the one full update may as well serve."""

        def pack() -> Parcel | None:
            parcel = Parcel(wire.update_to(new, due.id, old))
            whole = sum(map(len, new.files.values()))
            return None if old and len(parcel.body) > max(whole, wire.MAX_PUSH) else parcel

        async with self._archive.turn:
            old = await self._archive.load(0, base) if base else None
            new = await self._archive.load(due.version, due.hash)
            return await background.off_loop(pack)


def _weight(parcel: Parcel | None) -> int:
    return max(len(parcel.body) + len(parcel.zipped) if parcel else 0, _LEAST_WEIGHT)
