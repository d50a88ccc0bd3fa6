"""How far a group has come, kept in its store for when its broker forgets that."""

import asyncio
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection, select

from onceward.errors import OncewardError
from onceward.messaging.tables import CHECKPOINTS
from onceward.runtime import background
from onceward.runtime.flow import Flow, arun, run
from onceward.storage.sql.bulk import upserting
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.pools import QUEUE_TIMEOUT

T = TypeVar("T")

logger = logging.getLogger("onceward")

_c = CHECKPOINTS.c


class Checkpoint(NamedTuple):
    position: int
    proof: str = ""
    """Up to 255 ASCII characters by which a source can tell that a log is still the same one."""


class Checkpoints:
    """One group's checkpoints, by the name of their log, such as a Kafka partition's number.

    A source calls `load` and `save` from the fetcher's thread. The work runs on `loop` if the
    consumer has one, because a user's async engine cannot be used anywhere else.
    """

    def __init__(
        self, executor: SqlExecutor, group_id: bytes, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._executor, self._group_id, self._loop = executor, group_id, loop
        self.store = executor.store
        self._lock = threading.Lock()
        self._unsaved: dict[str, Checkpoint] = {}
        self._saving: Future[None] | None = None

    def load(self) -> dict[str, Checkpoint]:
        """Return the latest checkpoints, or raise if the store is unavailable."""
        with self._lock:
            unsaved = dict(self._unsaved)
        return self._start(self._executor.call(self._read)).result(2 * QUEUE_TIMEOUT) | unsaved

    def note(self, latest: Mapping[str, Checkpoint]) -> None:
        """Keep these for the next `save`."""
        with self._lock:
            self._unsaved |= latest

    def save(self, latest: Mapping[str, Checkpoint]) -> None:
        """Write these in the background. What is not written now goes with the next call."""
        self.note(latest)
        if self._unsaved and not (self._saving and not self._saving.done()):
            self._saving = self._start(self._write_unsaved())

    def flush(self) -> Flow[None]:
        """Write what is left, at the end of the consumer's run."""
        if self._saving:
            yield from background.until_done(self._saving)
        yield from self._write_unsaved()

    def _start(self, flow: Flow[T]) -> Future[T]:
        if self._loop:
            return asyncio.run_coroutine_threadsafe(arun(flow), self._loop)
        return background.in_thread(lambda: run(flow))

    def _write_unsaved(self) -> Flow[None]:
        with self._lock:
            writing = dict(self._unsaved)
        try:
            if writing:
                yield from self._executor.transact(self._write, writing)
        except OncewardError as error:
            logger.info("A group's checkpoints are not saved yet: %s", error)
            return
        with self._lock:
            self._unsaved = dict(self._unsaved.items() - writing.items())

    def _read(self, db: Connection) -> dict[str, Checkpoint]:
        rows = db.execute(
            select(_c.log, _c.position, _c.proof).where(_c.group_id == self._group_id)
        )
        return {log: Checkpoint(position, proof) for log, position, proof in rows}

    def _write(self, db: Connection, latest: Mapping[str, Checkpoint]) -> None:
        rows = [
            {"group_id": self._group_id, "log": log, **checkpoint._asdict()}
            for log, checkpoint in sorted(latest.items())
        ]
        db.execute(upserting(db, CHECKPOINTS, rows, Checkpoint._fields))
