"""Locks, ids and stock for `onceward.aio`. `onceward.coordination` describes each call."""

import sys

from onceward.coordination.entries import Event, Reservation
from onceward.coordination.holds import BaseHeld
from onceward.coordination.locks import BaseLock
from onceward.coordination.sequences import BaseSequence
from onceward.coordination.snowflakes import BaseSnowflake
from onceward.coordination.stocks import BaseStock
from onceward.runtime.durations import Duration
from onceward.runtime.flow import arun


class Held(BaseHeld):
    async def release(self) -> None:
        await arun(self._release())


class Lock(BaseLock[Held]):
    is_async = True
    _held_type = Held

    async def acquire(self) -> Held:
        return await arun(self._acquire())

    async def __aenter__(self) -> Held:
        return await arun(self._enter(sys._getframe(1)))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await arun(self._exit(sys._getframe(1), error))


class Sequence(BaseSequence):
    is_async = True

    async def next(self) -> int:
        return await arun(self._next())


class Snowflake(BaseSnowflake):
    is_async = True

    async def next(self) -> int:
        return await arun(self._next())


class Stock(BaseStock):
    is_async = True

    async def add(self, quantity: int, *, key: object) -> None:
        await arun(self._add(quantity, key))

    async def reserve(
        self, quantity: int = 1, *, key: object, lapse: Duration | None = None
    ) -> bool:
        return await arun(self._reserve(quantity, key, lapse))

    async def confirm(self, key: object) -> None:
        await arun(self._settle(Event.CONFIRM, key))

    async def cancel(self, key: object) -> None:
        await arun(self._settle(Event.CANCEL, key))

    async def available(self) -> int:
        return await arun(self._available())

    async def reservations(self) -> list[Reservation]:
        return await arun(self._reservations())

    async def delete(self) -> None:
        await arun(self._delete())
