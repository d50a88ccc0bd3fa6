"""The thread that renews a store's leases, and retries the commands that callers could not send."""

import asyncio
import atexit
import itertools
import logging
import math
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow, arun, pause, run
from onceward.runtime.scoped import PerLoop, PerProcess

logger = logging.getLogger("onceward")

C = TypeVar("C")
T = TypeVar("T")

_RENEWALS_PER_LEASE = 3
_BATCH_SIZE = 100
_MAX_BATCH_BYTES = 1 << 20
_BACKOFF = Schedule(delay=0.1, max_delay=0.5)
_WITHDRAWAL_EXIT_TIMEOUT = 1.5
# Only the claims from the start of an outage can have reached the store, and they are queued first.
_MAX_WITHDRAWALS = 10_000
# Servers close idle connections, so the one for renewals is checked again after this long.
_CONNECTION_CHECK_INTERVAL = 30.0
_CONNECT_TIMEOUT = 1.0

_renewers: PerProcess["weakref.WeakSet[LeaseRenewer[Any]]"] = PerProcess(weakref.WeakSet)


class LeaseStore(Protocol):
    """The part of a store that renewals use."""

    needs_loop: bool

    def in_background(self, flow: Flow[T]) -> background.Job[T]: ...

    def unconfirmed(self, write: Flow[T]) -> Flow[T]: ...

    def waits_for_replicas(self) -> bool: ...

    def connect_for_renewals(self, shard: str | None) -> Flow[None]: ...

    async def leave_loop(self) -> None: ...


class LeaseBackend(ABC, Generic[C]):
    """Builds and sends one capability's commands for a `LeaseRenewer`."""

    store: LeaseStore

    @abstractmethod
    def send(self, commands: Sequence[C]) -> Flow[list[Any]]:
        """Send commands, each of which must be safe to send twice.

        They use the connection for renewals, unless they wait for a replica.
        """

    @abstractmethod
    def renewal(self, held: Any) -> C: ...

    @abstractmethod
    def report(self, command: C, reply: Any) -> None: ...

    def size(self, command: C) -> int:
        return 0

    def connect(self, shard: str | None) -> Flow[None]:
        """Open the connection that `send` uses."""
        return self.store.connect_for_renewals(shard)


class _Lease(msgspec.Struct, gc=False):
    held: Any
    span: float
    due: float


class LeaseRenewer(Generic[C]):
    """Renews leases from a thread, which never waits for replicas and so is not delayed by them."""

    _EXIT_WARNING = "%d outcomes were not saved; their keys are unknown"

    def __init__(self, backend: LeaseBackend[C], loop: asyncio.AbstractEventLoop | None) -> None:
        self._backend = backend
        self.loop = loop
        self._leases: dict[str, _Lease] = {}
        self._outcomes: deque[C] = deque()
        self._withdrawals: deque[C] = deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._wake_at = math.inf
        self._running = self._stopped = False
        self._connecting: background.Job[None] | None = None
        self._confirmer: _Confirmer[C] | None = None
        self.connected_until = 0.0
        """Until this time, `connect` assumes that the connection is open."""

    def connect(self, shard: str | None = None) -> Flow[None]:
        """Open the connection for renewals before a holder starts its work.

        By the first renewal, the server or this process may be unable to open another. A failure
        is not raised, since renewals try again, and can use the callers' connections too.
        """
        if time.monotonic() < self.connected_until:
            return
        with self._lock:
            if not self._connecting or self._connecting.done():
                self._connecting = self._backend.store.in_background(self._backend.connect(shard))
            connecting = self._connecting
        yield background.finished(connecting, _CONNECT_TIMEOUT)
        self.connected_until = time.monotonic() + _CONNECTION_CHECK_INTERVAL

    def hold(self, token: str, span: float, held: Any) -> None:
        """Keep renewing a lease of `span` seconds until `drop` is called."""
        # Every guarded call runs this, so it takes the lock only to wake the thread earlier.
        due = time.monotonic() + span / _RENEWALS_PER_LEASE
        self._leases[token] = _Lease(held, span, due)
        if due < self._wake_at:
            with self._lock:
                self._wake(min(due, self._wake_at))

    def holds(self, token: str) -> bool:
        return token in self._leases

    def drop(self, token: str) -> None:
        self._leases.pop(token, None)

    def deliver(self, command: C, *, is_withdrawal: bool = False) -> None:
        """Keep sending this command until the store answers.

        A withdrawal may be given up, since it only shortens the time that others wait.
        """
        _renewers.get().add(self)
        if not is_withdrawal:
            self._enqueue(self._outcomes, [command])
        elif len(self._withdrawals) < _MAX_WITHDRAWALS:
            self._enqueue(self._withdrawals, [command])

    def delays_exit(self, since: float) -> bool:
        """Whether a process that began to exit at `since` should still wait for queued commands."""
        waited = time.monotonic() - since
        if self._outcomes and waited >= TIMEOUT:
            logger.warning(self._EXIT_WARNING, len(self._outcomes))
            return False
        # Withdrawals get less time, as most are for claims that never reached the store.
        if self._outcomes or (self._withdrawals and waited < _WITHDRAWAL_EXIT_TIMEOUT):
            return True
        return bool(self._confirmer and self._confirmer.delays_exit(since))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify_all()
        if self._confirmer:
            self._confirmer.stop()

    def _enqueue(self, queue: deque[C], commands: list[C]) -> None:
        with self._lock:
            queue.extend(commands)
            self._wake(0)

    def _wake(self, at: float) -> None:
        if not self._running:
            threading.Thread(target=self._serve, name="onceward-lease-renewer", daemon=True).start()
            self._running = True
        self._wake_at = at
        self._changed.notify_all()

    def _serve(self) -> None:
        failures = 0
        while self._sleep():
            try:
                self._renew_due()
                # The queues take turns after a failure, so that neither can block the other.
                if self._withdrawals and (failures % 2 or not self._outcomes):
                    self._deliver_some(self._withdrawals, _BATCH_SIZE)
                else:  # one at a time after a failure, to isolate a command that is rejected
                    self._deliver_some(self._outcomes, 1 if failures else _BATCH_SIZE)
                failures = 0
            except Exception as error:
                logger.info("Will try again: %s", error)
                failures += 1
                time.sleep(_BACKOFF.pause_after(failures))
            with self._lock:
                self._wake_at = math.inf  # set first, so that a lease added meanwhile wakes us
                is_pending = self._outcomes or self._withdrawals
                dues = (lease.due for lease in self._leases.copy().values())
                self._wake_at = 0 if is_pending else min(dues, default=math.inf)

    def _sleep(self) -> bool:
        """Wait until there is work, and return False if the thread should end instead."""
        with self._lock:
            while not self._stopped and (left := self._wake_at - time.monotonic()) > 0:
                woken = self._changed.wait(min(left, background.IDLE_THREAD_LIFE))
                if not woken and self._wake_at == math.inf:
                    self._running = False
                    return False
            self._running = not (self._stopped or (self.loop and self.loop.is_closed()))
            return self._running

    def _renew_due(self) -> None:
        now = time.monotonic()
        # Leases that are nearly due are renewed too, so that they come to share round trips.
        due = [x for x in self._leases.copy().values() if x.due - x.span / 20 <= now]
        for start in range(0, len(due), _BATCH_SIZE):
            leases = due[start : start + _BATCH_SIZE]
            # A refused renewal is sent again later, because the claim may still be on its way.
            renewals = [self._backend.renewal(lease.held) for lease in leases]
            self._report(renewals, self._send(renewals))
            for lease in leases:
                lease.due = now + lease.span / _RENEWALS_PER_LEASE

    def _deliver_some(self, queue: deque[C], limit: int) -> None:
        with self._lock:
            commands = list(itertools.islice(queue, limit))
        if not commands:
            return
        if sum(map(self._backend.size, commands)) > _MAX_BATCH_BYTES:
            del commands[1:]
        try:
            replies = self._send(commands)
            if queue is self._outcomes:
                self._on_saved(commands, replies)
            else:
                self._report(commands, replies)
        except Exception:
            with self._lock:
                queue.rotate(-1)
            raise
        for _ in commands:
            queue.popleft()

    def _send(self, commands: list[C]) -> list[Any]:
        return self._run(self._backend.store.unconfirmed(self._backend.send(commands)))

    def _on_saved(self, outcomes: list[C], replies: list[Any]) -> None:
        if self._backend.store.waits_for_replicas():
            confirmer = self._confirmer = self._confirmer or _Confirmer(self._backend, self.loop)
            confirmer._enqueue(confirmer._outcomes, outcomes)
        else:
            self._report(outcomes, replies)

    def _report(self, commands: list[C], replies: list[Any]) -> None:
        for command, reply in zip(commands, replies, strict=True):
            self._backend.report(command, reply)

    def _run(self, flow: Flow[list[Any]]) -> list[Any]:
        if not self.loop:
            return run(flow)
        sent = asyncio.run_coroutine_threadsafe(arun(flow), self.loop)
        while not self.loop.is_closed():
            try:
                return sent.result(TIMEOUT)
            except TimeoutError:  # the loop is blocked or stopped
                continue
        raise RuntimeError("the client's event loop has closed")


class _Confirmer(LeaseRenewer[C]):
    """Resends saved outcomes until replicas confirm them, so that a failover loses none."""

    _EXIT_WARNING = "%d outcomes reached no replica; a failover would leave their keys unknown"

    def _send(self, commands: list[C]) -> list[Any]:
        return self._run(self._backend.send(commands))

    def _on_saved(self, outcomes: list[C], replies: list[Any]) -> None:
        self._report(outcomes, replies)


LeaseRenewers = (
    PerProcess[dict[str | None, LeaseRenewer[C]]] | PerLoop[dict[str | None, LeaseRenewer[C]]]
)


def renewers_of(backend: LeaseBackend[C]) -> LeaseRenewers[C]:
    """Return a renewer for each shard, so that a shard that is down delays no other's leases."""
    if not backend.store.needs_loop:
        return PerProcess(lambda: defaultdict(lambda: LeaseRenewer(backend, None)))
    return PerLoop(
        lambda: defaultdict(lambda: LeaseRenewer(backend, asyncio.get_running_loop())),
        lambda renewers: _finish_with_loop(backend.store, list(renewers.values())),
    )


async def _finish_with_loop(store: LeaseStore, renewers: list[LeaseRenewer[Any]]) -> None:
    await arun(_finish(renewers))
    # Queued commands may have reconnected after the user, or the loop, closed the connections.
    if any(renewer in _renewers.get() for renewer in renewers):
        await store.leave_loop()


def _finish(renewers: list[LeaseRenewer[Any]]) -> Flow[None]:
    began = time.monotonic()
    for renewer in renewers:
        while renewer.delays_exit(began):
            yield pause(0.02)
        if renewer.loop:
            renewer.stop()


@atexit.register
def _finish_at_exit() -> None:
    run(_finish([renewer for renewer in _renewers.get() if not renewer.loop]))
