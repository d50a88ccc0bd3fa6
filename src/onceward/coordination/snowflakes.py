"""Ids made of a time, a worker and a count: 41, 10 and 12 bits.

A process leases a worker for a window of the store's time, and makes only ids whose time lies
in it. Windows of one worker never overlap, so no pause or clock can cause a duplicate.
"""

import random
import threading
import time

from onceward.coordination.backends import Backend, Window
from onceward.coordination.registry import Client
from onceward.errors import ConfigurationError, StoreUnavailable
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, pause
from onceward.runtime.scoped import PerProcess
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage import risks
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike

EPOCH = 1_767_225_600_000  # 2026-01-01, which lasts to 2095
WORKERS = 1 << 10
_IDS_PER_MILLISECOND = 1 << 12
_MAX_LEASE_SECONDS = 30


class _Lease:
    """One process's worker id and window. A forked child starts without a window."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Threads queue apart from tasks, whose loop they may be blocking.
        self.renewing = {False: FairSemaphore(1), True: FairSemaphore(1)}
        self.failure: StoreUnavailable | None = None
        self.worker = random.SystemRandom().randrange(WORKERS)
        self.window = Window(0, 0, 0)
        self.read_at = 0.0

    def now(self) -> int:
        """Estimate the store's time. The local clock may jump, or differ from other hosts'."""
        return self.window.now + int((time.monotonic() - self.read_at) * 1000)


class _Generator:
    """Makes the ids. A process has one for each store, so that all its ids increase."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lease = PerProcess(_Lease)
        self._moment = self._count = 0  # those of the latest id; a forked child continues from them

    def make(self) -> int | None:
        """Return the next id, or None if the window is used up."""
        lease = self._lease.get()
        with lease.lock:
            moment, count = max(lease.now(), lease.window.start), 0
            if moment <= self._moment:
                carry, count = divmod(self._count + 1, _IDS_PER_MILLISECOND)
                moment = self._moment + carry
            if moment >= lease.window.end:
                return None
            self._moment, self._count = moment, count
            return (moment - EPOCH) << 22 | lease.worker << 12 | count

    def renew(self, backend: Backend, span: int, is_async: bool) -> Flow[None]:
        lease = self._lease.get()
        window, failure = lease.window, lease.failure

        def renew_if_still_needed() -> Flow[None]:
            if lease.failure is not failure:  # otherwise each waiter would time out in turn
                raise StoreUnavailable(str(lease.failure))
            if lease.window is window:
                try:
                    yield from self._find_window(backend, lease, span)
                except StoreUnavailable as error:
                    lease.failure = StoreUnavailable(str(error))
                    raise

        return lease.renewing[is_async].during(renew_if_still_needed())

    def _find_window(self, backend: Backend, lease: _Lease, span: int) -> Flow[None]:
        not_before = max(lease.window.end, self._moment + 1)
        for offset in range(WORKERS):
            worker = (lease.worker + offset) % WORKERS
            if window := (yield from backend.lease_worker(worker, not_before, span)):
                read_at = time.monotonic()
                if window.start > not_before:  # wait, or a later process could make a smaller id
                    yield pause((window.start - window.now) / 1000)
                with lease.lock:
                    if window.end > lease.window.end:
                        lease.worker, lease.window, lease.read_at = worker, window, read_at
                        self._count = (
                            _IDS_PER_MILLISECOND - 1
                        )  # another worker must start a new millisecond
                return
        raise StoreUnavailable(f"all {WORKERS} Snowflake workers of {self._store.label} are leased")


class BaseSnowflake(Client):
    def __init__(
        self,
        store: "StoreLike | None" = None,
        *,
        lease: Duration = 1,
        allow_loss: bool = False,
        allow_eviction: bool = False,
    ) -> None:
        """`lease` is how long ids are made without asking the store."""
        accepted = risks.accepted(allow_loss=allow_loss, allow_eviction=allow_eviction)
        super().__init__(store, accepted | risks.FORGETTING)
        self._span = max(round(seconds("lease", lease) * 1000), 10)
        if self._span > _MAX_LEASE_SECONDS * 1000:
            raise ConfigurationError(
                f"lease is at most {_MAX_LEASE_SECONDS} s, "
                "since on a new Redis everyone waits for it"
            )
        self._generator = self._store.part(_Generator)

    def _next(self) -> Flow[int]:
        while (made := self._generator.make()) is None:
            yield from self._prepare()
            yield from self._generator.renew(self._backend, self._span, self.is_async)
        return made
