"""The thread that renews a store's leases, and delivers what callers could not."""

import asyncio
import atexit
import logging
import math
import threading
import time
import weakref
from collections import deque

import msgspec

from onceward.keys.lifecycle import Event
from onceward.keys.records import Command, Record, Records, records_of
from onceward.storage.base import TIMEOUT, Store
from onceward.storage.flow import arun, run
from onceward.storage.jobs import IDLE_THREAD_LIFE
from onceward.storage.scoped import PerLoop, PerProcess

logger = logging.getLogger("onceward")

_RENEWALS_PER_LEASE = 3
_RENEWALS_AT_ONCE = 100
_RETRY_PAUSE = 0.2
# Only claims from the start of an outage can have reached the store, and those come first.
_MOST_WITHDRAWALS = 10_000

_keepers: PerProcess["weakref.WeakSet[Keeper]"] = PerProcess(weakref.WeakSet)


class _Lease(msgspec.Struct, gc=False):
    claim: Command
    due: float


class Keeper:
    def __init__(self, records: Records, loop: asyncio.AbstractEventLoop | None) -> None:
        self._records = records
        self._loop = loop
        self._leases: dict[str, _Lease] = {}
        self._outcomes: deque[Command] = deque()
        self._withdrawals: deque[Command] = deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._wake_at = math.inf
        self._running = False

    def hold(self, claim: Command) -> None:
        """Renew this claim's lease until `drop`."""
        # Every call passes here, so it takes the lock only to bring the next wake forward.
        due = time.monotonic() + claim.lease / _RENEWALS_PER_LEASE
        self._leases[claim.token] = _Lease(claim, due)
        if due < self._wake_at:
            with self._lock:
                self._wake(min(due, self._wake_at))

    def drop(self, token: str) -> None:
        self._leases.pop(token, None)

    def deliver(self, command: Command) -> None:
        """Send this command until the store answers."""
        with self._lock:
            if command.event is not Event.WITHDRAW:
                self._outcomes.append(command)
                _keepers.get().add(self)
            elif len(self._withdrawals) < _MOST_WITHDRAWALS:
                self._withdrawals.append(command)
            self._wake(0)

    def flush(self, deadline: float) -> None:
        with self._lock:
            if not self._loop and not self._changed.wait_for(
                lambda: not self._outcomes, deadline - time.monotonic()
            ):
                logger.warning(
                    "Exiting with %d outcomes unsaved; their keys will be unknown",
                    len(self._outcomes),
                )

    def _wake(self, at: float) -> None:
        if not self._running:
            threading.Thread(target=self._serve, name="onceward-keeper", daemon=True).start()
            self._running = True
        self._wake_at = at
        self._changed.notify_all()

    def _serve(self) -> None:
        while self._sleep():
            try:
                self._renew_due()
                self._deliver_one()
            except Exception as error:
                logger.info("Will try again: %s", error)
                time.sleep(_RETRY_PAUSE)
            with self._lock:
                self._wake_at = math.inf  # first, so that a lease which the copy misses wakes us
                owing = self._outcomes or self._withdrawals
                dues = (lease.due for lease in self._leases.copy().values())
                self._wake_at = 0 if owing else min(dues, default=math.inf)
                self._changed.notify_all()

    def _sleep(self) -> bool:
        """Wait for the next piece of work. False ends the thread."""
        with self._lock:
            while (left := self._wake_at - time.monotonic()) > 0:
                woken = self._changed.wait(min(left, IDLE_THREAD_LIFE))
                if not woken and self._wake_at == math.inf:
                    self._running = False
                    return False
            self._running = not (self._loop and self._loop.is_closed())
            return self._running

    def _renew_due(self) -> None:
        now = time.monotonic()
        # A little early too, so that leases come to share their round trips.
        due = [x for x in self._leases.copy().values() if x.due - x.claim.lease / 20 <= now]
        for start in range(0, len(due), _RENEWALS_AT_ONCE):
            leases = due[start : start + _RENEWALS_AT_ONCE]
            # A refusal is no reason to stop: the claim itself may still be on its way.
            self._send([msgspec.structs.replace(x.claim, event=Event.RENEW) for x in leases])
            for lease in leases:
                lease.due = now + lease.claim.lease / _RENEWALS_PER_LEASE

    def _deliver_one(self) -> None:
        if queue := self._outcomes or self._withdrawals:
            command = queue[0]
            try:
                (refusal,) = self._send([command])
            except Exception:
                if queue is self._outcomes:
                    queue.rotate(-1)  # so that one which the store rejects holds up no other
                raise
            queue.popleft()
            report_refusal(command, refusal)

    def _send(self, commands: list[Command]) -> list[Record | None]:
        flow = self._records.apply_aside(commands)
        if not self._loop:
            return run(flow)
        sent = asyncio.run_coroutine_threadsafe(arun(flow), self._loop)
        while not self._loop.is_closed():
            try:
                return sent.result(TIMEOUT)
            except TimeoutError:  # the loop is blocked or stopped
                continue
        raise RuntimeError("the client's event loop has closed")


def report_refusal(command: Command, refusal: Record | None) -> None:
    if refusal and command.event is Event.FINISH:
        logger.warning(
            "%s finished for the key %r after the key had passed to another; "
            "its result was not stored",
            command.identity.name,
            command.identity.key,
        )


def keepers_of(store: Store) -> PerProcess[Keeper] | PerLoop[Keeper]:
    records = records_of(store)
    if store.needs_loop:
        return PerLoop(lambda: Keeper(records, asyncio.get_running_loop()))
    return PerProcess(lambda: Keeper(records, None))


@atexit.register
def _flush_all() -> None:
    deadline = time.monotonic() + TIMEOUT
    for keeper in list(_keepers.get()):
        keeper.flush(deadline)
