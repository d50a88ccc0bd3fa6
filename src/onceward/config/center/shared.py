"""The latest results of some work, which all who ask for one meanwhile wait for together."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from onceward.runtime import background

T = TypeVar("T")


class Shared(Generic[T]):
    def __init__(self, most: int, weigh: Callable[[T], int] = lambda _: 1) -> None:
        self._most, self._weigh = most, weigh
        self._running: dict[object, asyncio.Task[T]] = {}
        self._done: OrderedDict[object, T] = OrderedDict()

    async def get(self, key: object, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        if key in self._done:
            self._done.move_to_end(key)
            return self._done[key]
        if key not in self._running:
            self._running[key] = background.in_task(self._keep(key, work(*args)))
        return await asyncio.shield(self._running[key])

    async def _keep(self, key: object, work: Coroutine[Any, Any, T]) -> T:
        try:
            result = self._done[key] = await work
        finally:
            del self._running[key]
        while sum(map(self._weigh, self._done.values())) > self._most:
            self._done.popitem(last=False)
        return result
