"""One holder's time with a lock."""

import asyncio
import functools
import logging
import math
import os
import time
from collections.abc import Sequence

from onceward.coordination.backends import OVER, Action, Backend, LockCommand, Name
from onceward.coordination.registry import backend_of
from onceward.errors import LockLost, StoreUnavailable, TransactionMisuse
from onceward.keys.records import new_token
from onceward.runtime import background
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.runtime.leases import LeaseBackend, renewers_of
from onceward.storage.base import Store
from onceward.storage.sql import guards
from onceward.storage.sql.hooks import Listener, TransactionHooks

logger = logging.getLogger("onceward")

# One that goes on while the machine is suspended, as the store's does.
_clock = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    if hasattr(time, "CLOCK_BOOTTIME")
    else time.monotonic
)
_MIN_LEASE = 0.001


class Renewals(LeaseBackend[LockCommand]):
    """What the locks of one store share."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.backend: Backend = backend_of(store)
        self.renewers = renewers_of(self)

    def send(self, commands: Sequence[LockCommand]) -> Flow[list[int]]:
        return self.backend.lock_in_background(commands)

    def renewal(self, held: "BaseHeld") -> LockCommand:
        return held._renewal()

    def report(self, command: LockCommand, reply: int) -> None:
        if command.action is Action.RENEW:
            held, until = command.note
            held._note_renewal(until if reply else -math.inf)


class BaseHeld:
    token = 0
    """The fencing token: larger for each later holder of this lock."""

    def __init__(self, renewals: Renewals, name: Name, lease: float, max_hold: float) -> None:
        self._backend = renewals.backend
        self._shard = self._backend.shard_of_lock(name)
        self._renewer = renewals.renewers.get()[self._shard]
        self._name, self._lease, self._owner = name, min(lease, max_hold), new_token()
        self._process = os.getpid()
        self._is_released = False
        self._kept: _Kept | None = None
        # Counted from before each request, so our lease ends no later than the store's.
        now = _clock()
        self._until, self._end = now + self._lease, now + max_hold

    @property
    def lost(self) -> bool:
        """Whether another may hold the lock by now. This asks no store, and stays True."""
        if _clock() >= self._until or os.getpid() != self._process:
            self._until = -math.inf
        return self._until == -math.inf

    def check(self) -> None:
        """Raise `LockLost` if the lock is lost."""
        if self.lost:
            raise self._loss()

    def _take(self) -> Flow[bool]:
        self.token = yield Step(run, self._ask_to_the_end, (self._ask(),))
        if not self.token or self.lost:  # a reply may take longer than the lease
            return False
        self._renewer.hold(self._owner, min(self._lease, self._until - _clock()), self)
        try:
            yield from self._renewer.connect(self._shard)
        except BaseException:  # cancelled
            self._renewer.drop(self._owner)
            self._withdraw()
            raise
        return True

    def _ask(self) -> Flow[int]:
        command = LockCommand(Action.ACQUIRE, self._name, self._owner, self._lease)
        try:
            return (yield from self._backend.lock(command))
        except BaseException:  # the store may have it all the same
            self._withdraw()
            raise

    async def _ask_to_the_end(self, asking: Flow[int]) -> int:
        """A withdrawal sent at a cancellation could overtake its request, and free nothing."""
        task = background.in_task(arun(asking))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(lambda _: self._withdraw())
            raise

    def _withdraw(self) -> None:
        self._renewer.deliver(self._releasing(), is_withdrawal=True)

    def _release(self, error: BaseException | None = None) -> Flow[None]:
        """Free the lock, or inside a transaction hand it over to that.

        This raises `LockLost` if it was lost, unless that would hide `error`.
        """
        if self._is_released or os.getpid() != self._process:  # a forked child is not the owner
            return
        try:
            transactions = guards.open_transactions()
        except TransactionMisuse:
            yield from self._free(error)
            raise
        if not (transactions or (self._kept and self._kept.is_waiting)):
            return (yield from self._free(error))
        if self._kept and not self._kept.is_taken:  # it has been released already
            return
        self._kept = self._kept or _Kept(self)
        self._kept.keep_in(transactions)
        if self.lost and not error:
            raise self._loss()

    def _free(self, error: BaseException | None) -> Flow[None]:
        self._is_released, is_lost = True, self.lost
        self._renewer.drop(self._owner)
        try:
            answer = yield from self._backend.lock(self._releasing())
            is_lost |= not answer or (answer == OVER and self.lost)
        except BaseException as failure:
            self._withdraw()
            if not isinstance(failure, StoreUnavailable):
                raise
            logger.warning("Releasing the lock %r will be retried: %s", self._name.text, failure)
        self._until = -math.inf if is_lost else math.inf
        if is_lost and not error:
            raise self._loss()
        if is_lost and not isinstance(error, LockLost):
            logger.warning("%s", self._loss())

    def _releasing(self) -> LockCommand:
        return LockCommand(Action.RELEASE, self._name, self._owner, token=self.token)

    def _renewal(self) -> LockCommand:
        now = _clock()
        if self.lost:  # its holder may still be at work, so the lease is left to run out
            self._renewer.drop(self._owner)
        lease = _MIN_LEASE if self.lost else min(self._lease, self._end - now)
        return LockCommand(Action.RENEW, self._name, self._owner, lease, note=(self, now + lease))

    def _note_renewal(self, until: float) -> None:
        if not (self.lost or self._is_released):
            self._until = until

    def _loss(self) -> LockLost:
        return LockLost(
            f"the lock {self._name.text!r} was lost: its lease or max_hold ran out, or the store "
            "forgot it. Another holder may have worked at the same time"
        )


class _Kept:
    """A lock that was left inside transactions. Others get it once they can see those."""

    def __init__(self, held: BaseHeld) -> None:
        self._held, self._key = held, (held._backend.store, held._name.id)
        self._transactions: list[TransactionHooks] = []
        self.is_taken = True
        """Whether a block of the user's holds it now."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._transactions)

    def keep_in(self, transactions: Sequence[TransactionHooks]) -> None:
        self.is_taken = False
        for transaction in transactions:
            transaction.locks[self._key] = self
            transaction.add(_StillHeld(self._held))
            if transaction not in self._transactions:
                self._transactions.append(transaction)
                transaction.add(_Freeing(self, transaction))

    def take_again(self, kind: type[BaseHeld]) -> BaseHeld:
        self._held.check()
        for transaction in self._transactions:
            transaction.locks.pop(self._key, None)
        self.is_taken = True
        self._held.__class__ = kind  # the blocking and the async form differ only in `release`
        return self._held

    def note_end(self, transaction: TransactionHooks) -> Flow[None]:
        self._transactions.remove(transaction)
        if self._transactions or self.is_taken:
            return
        held = self._held
        if not held._backend.store.needs_loop:
            yield from held._free(Exception())
            return
        held._is_released = True  # a transaction may end on another thread than the store's loop
        held._renewer.drop(held._owner)
        held._withdraw()


class _StillHeld(Listener):
    """Stops the commit of work that was done under a lock which has been lost."""

    def __init__(self, held: BaseHeld) -> None:
        self.check = held.check  # type: ignore[method-assign]


class _Freeing(Listener):
    outlasts_savepoints = True

    def __init__(self, kept: _Kept, transaction: TransactionHooks) -> None:
        self._kept, self._transaction = kept, transaction

    def committed(self) -> Flow[None]:
        return self._kept.note_end(self._transaction)

    undone = committed
