"""Waiting for a lock, for both twins."""

import math
import time
from typing import Generic, TypeVar

from onceward.coordination.backends import Name
from onceward.coordination.holds import BaseHeld, Renewals
from onceward.coordination.registry import Client
from onceward.errors import LockTimeout
from onceward.runtime import background
from onceward.runtime.backoff import Schedule
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, pause
from onceward.runtime.scoped import PerProcess
from onceward.runtime.semaphores import KeyedLock
from onceward.storage import risks
from onceward.storage.registry import StoreLike
from onceward.storage.sql import guards

H = TypeVar("H", bound=BaseHeld)

_POLLING = Schedule(delay=0.004, max_delay=0.1)


# Of those in one process who want a lock, only the first asks the store.
_queues = PerProcess(KeyedLock)


class BaseLock(Client, Generic[H]):
    _held_type: type[H]

    def __init__(
        self,
        store: "StoreLike | None",
        name: object,
        *,
        lease: Duration = 30,
        wait: Duration | None = 10,
        max_hold: Duration | None = None,
        allow_loss: bool = False,
        allow_eviction: bool = False,
    ) -> None:
        """`lease` is how long the lock outlasts a dead process; a live one renews it.

        `wait=None` waits for ever. After `max_hold`, even a live holder loses the lock.
        """
        accepted = risks.accepted(allow_loss=allow_loss, allow_eviction=allow_eviction)
        super().__init__(store, accepted | risks.FORGETTING)
        self._name = Name.of("lock", name)
        self._lease = seconds("lease", lease)
        self._wait = math.inf if wait is None else seconds("wait", wait, zero=True, forever=True)
        self._max_hold = math.inf if max_hold is None else seconds("max_hold", max_hold)
        self._renewals = self._store.part(Renewals)
        # Threads and tasks may share this object, and a holder that has lost may still be inside.
        self._inside: list[tuple[object, H]] = []

    def _acquire(self) -> Flow[H]:
        for transaction in guards.open_transactions():
            # It was left inside this transaction, which holds it until its end.
            if kept := transaction.locks.get((self._store, self._name.id)):
                return kept.take_again(self._held_type)  # type: ignore[no-any-return]
        yield from self._prepare()
        deadline, polls = time.monotonic() + self._wait, 0
        # Threads queue apart from tasks, whose loop they may be blocking.
        queues, queue = _queues.get(), (self._store, self._name.id, self.is_async)
        turn = queues.join(queue)
        try:
            while turn and not turn.done() and (left := deadline - time.monotonic()) > 0:
                yield background.finished(turn, min(left, background.TICK))
            while True:
                held = self._held_type(self._renewals, self._name, self._lease, self._max_hold)
                if (yield from held._take()):
                    return held
                if (left := deadline - time.monotonic()) <= 0:
                    raise LockTimeout(
                        f"the lock {self._name.text!r} did not come free within {self._wait:g} s"
                    )
                polls += 1
                yield pause(min(_POLLING.pause_after(polls), left))
        finally:
            queues.leave(queue, turn)

    def _enter(self, frame: object) -> Flow[H]:
        """A block is known by its frame: a framework may leave it on another thread."""
        held = yield from self._acquire()
        self._inside.append((frame, held))
        return held

    def _exit(self, frame: object, error: BaseException | None) -> Flow[None]:
        inside = self._inside.copy()
        # In doubt, as under an ExitStack, the oldest: the live hold then lasts to the last exit.
        entry = next((each for each in reversed(inside) if each[0] is frame), inside[0])
        self._inside.remove(entry)
        return entry[1]._release(error)
