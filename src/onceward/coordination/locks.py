"""Acquires and releases a lock, for the blocking and the async `Lock` alike."""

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


# Among the waiters for a lock in one process, only the first polls the store.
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
        """A live holder renews the lock, and a dead one loses it after `lease`.

        `wait=None` waits for ever. After `max_hold`, even a live holder loses the lock.
        """
        accepted = risks.accepted(allow_loss=allow_loss, allow_eviction=allow_eviction)
        super().__init__(store, accepted | risks.FORGETTING)
        self._name = Name.of("lock", name)
        self._lease = seconds("lease", lease)
        self._wait = math.inf if wait is None else seconds("wait", wait, zero=True, forever=True)
        self._max_hold = math.inf if max_hold is None else seconds("max_hold", max_hold)
        self._renewals = self._store.part(Renewals)
        # Threads and tasks may share this object, and one that lost the lock may be in its block.
        self._entered: list[tuple[object, H]] = []

    def _acquire(self) -> Flow[H]:
        if held := self._take_from_transaction():
            return held
        yield from self._prepare()
        deadline, polls = time.monotonic() + self._wait, 0
        # Threads queue apart from tasks, whose loop they may be blocking.
        queues, queue = _queues.get(), (self._store, self._name.id, self.is_async)
        waiter = queues.join(queue)
        try:
            while waiter and not waiter.done() and (left := deadline - time.monotonic()) > 0:
                yield background.finished(waiter, min(left, background.TICK))
                if held := self._take_from_transaction():
                    return held
            while True:
                if polls and (held := self._take_from_transaction()):
                    return held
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
            queues.leave(queue, waiter)

    def _take_from_transaction(self) -> H | None:
        """Return the lock if an open transaction holds it for this code, or for another task."""
        for transaction in guards.open_transactions():
            if kept := transaction.locks.get((self._store, self._name.id)):
                return kept.take_again(self._held_type)  # type: ignore[no-any-return]
        return None

    def _enter(self, frame: object) -> Flow[H]:
        """Acquire the lock for the `with` block in this frame, which may end on another thread."""
        held = yield from self._acquire()
        self._entered.append((frame, held))
        return held

    def _exit(self, frame: object, error: BaseException | None) -> Flow[None]:
        entered = self._entered.copy()
        # If no frame matches, as under an ExitStack, the oldest hold ends. The newest is the one
        # that has the lock, and it then lasts until the last exit.
        entry = next((each for each in reversed(entered) if each[0] is frame), entered[0])
        self._entered.remove(entry)
        return entry[1]._release(error)
