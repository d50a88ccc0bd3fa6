"""Locks, ids and stock for blocking code."""

import sys

from onceward.coordination.entries import Event, Reservation
from onceward.coordination.holds import BaseHeld
from onceward.coordination.locks import BaseLock
from onceward.coordination.sequences import BaseSequence
from onceward.coordination.snowflakes import BaseSnowflake
from onceward.coordination.stocks import BaseStock
from onceward.runtime.durations import Duration
from onceward.runtime.flow import run


class Held(BaseHeld):
    """A lock, as its holder has it."""

    def release(self) -> None:
        """Free the lock, or raise `LockLost` if it was lost."""
        run(self._release())


class Lock(BaseLock[Held]):
    """A lock with a fencing token, renewed while its holder lives. It is not re-entrant."""

    _held_type = Held

    def acquire(self) -> Held:
        """Take the lock without a `with` block, or raise `LockTimeout` after `wait`."""
        return run(self._acquire())

    def __enter__(self) -> Held:
        return run(self._enter(sys._getframe(1)))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        run(self._exit(sys._getframe(1), error))


class Sequence(BaseSequence):
    def next(self) -> int:
        """Return a number above every earlier one of this name, on any node. It may skip some."""
        return run(self._next())


class Snowflake(BaseSnowflake):
    def next(self) -> int:
        """Return a unique 63-bit id, in order of time: exactly in a process, else roughly."""
        return run(self._next())


class Stock(BaseStock):
    """A count that never goes below zero. Each call is safe to repeat with its key."""

    def add(self, quantity: int, *, key: object) -> None:
        run(self._add(quantity, key))

    def reserve(self, quantity: int = 1, *, key: object, lapse: Duration | None = None) -> bool:
        """Return whether this key holds the stock: False if it is sold out, cancelled or lapsed."""
        return run(self._reserve(quantity, key, lapse))

    def confirm(self, key: object) -> None:
        """Make the sale final, or raise `NotFound`, `ReservationLapsed` or `IllegalTransition`."""
        run(self._settle(Event.CONFIRM, key))

    def cancel(self, key: object) -> None:
        """Put the stock back, and refuse a later `reserve`. This raises after `confirm`."""
        run(self._settle(Event.CANCEL, key))

    def available(self) -> int:
        return run(self._available())

    def reservations(self) -> list[Reservation]:
        """Return every key that has reserved or cancelled, for reconciling."""
        return run(self._reservations())

    def delete(self) -> None:
        """Forget the count and all keys."""
        run(self._delete())
