"""Waiting for a lock, for both twins."""

import asyncio
import math
import threading
import time
from typing import Generic, TypeVar

from onceward.coordination.backends import Client, Name
from onceward.coordination.holds import BaseHeld, Renewals
from onceward.durations import Duration, seconds
from onceward.errors import LockTimeout
from onceward.flow import Flow, pause
from onceward.retry.schedule import Schedule
from onceward.storage.urls import StoreLike

H = TypeVar("H", bound=BaseHeld)

_POLLING = Schedule(delay=0.004, max_delay=0.1)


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
        allow_eviction: bool = False,
    ) -> None:
        """`lease` is how long the lock outlasts a dead holder; a live one renews it.

        `wait=None` waits for ever. After `max_hold`, even a live holder loses the lock.
        """
        super().__init__(store, allow_eviction)
        self._name = Name.of("lock", name)
        self._lease = seconds("lease", lease)
        self._wait = math.inf if wait is None else seconds("wait", wait, zero=True, forever=True)
        self._max_hold = math.inf if max_hold is None else seconds("max_hold", max_hold)
        self._renewals = self._store.part(Renewals)
        # Threads and tasks may share this object, and a holder that has lost may still be inside.
        self._inside: list[tuple[object, H]] = []

    def _acquire(self) -> Flow[H]:
        yield from self._prepare()
        deadline, polls = time.monotonic() + self._wait, 0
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

    def _enter(self) -> Flow[H]:
        held = yield from self._acquire()
        self._inside.append((self._me(), held))
        return held

    def _exit(self, error: BaseException | None) -> Flow[None]:
        me, inside = self._me(), self._inside.copy()
        # A framework may leave the block on another thread than the one that entered it.
        entry = next((each for each in reversed(inside) if each[0] is me), inside[0])
        self._inside.remove(entry)
        return entry[1]._release(error)

    def _me(self) -> object:
        return asyncio.current_task() if self.is_async else threading.current_thread()
