"""Values that must not cross a fork or an event loop, such as pools and threads."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_per_process: "weakref.WeakSet[PerProcess[Any]]" = weakref.WeakSet()
# A child keeps what it inherited alive: a finalizer could close a socket that the parent uses.
_inherited: list[object] = []


class PerProcess(Generic[T]):
    """A value that is made at first use, and again in a forked child.

    `make` must not do I/O, because racing threads may each call it, and only one result is kept.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._slot: dict[None, T] = {}
        _per_process.add(self)

    def get(self) -> T:
        try:
            return self._slot[None]
        except KeyError:
            return self._slot.setdefault(None, self._make())


def _forget_the_parent() -> None:
    for holder in _per_process:
        _inherited.append(holder._slot)
        holder._slot = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parent)


class PerLoop(Generic[T]):
    """A value for each event loop, closed when its loop shuts down."""

    def __init__(
        self, make: Callable[[], T], close: Callable[[T], Awaitable[object]] | None = None
    ) -> None:
        self._make = make
        self._close = close
        self._values: PerProcess[dict[asyncio.AbstractEventLoop, tuple[T, object]]]
        self._values = PerProcess(dict)
        self._latest: tuple[object, Any] = None, None

    def get(self) -> T:
        loop = asyncio.get_running_loop()
        latest_loop, latest = self._latest
        if loop is latest_loop:
            return latest  # type: ignore[no-any-return]
        values = self._values.get()
        if loop not in values:
            for other in list(values):
                if other.is_closed():
                    values.pop(other, None)
            value = self._make()
            closer = self._close_at_shutdown(value)
            if self._close:  # a loop that is shutting down warns of each generator that starts
                with contextlib.suppress(StopIteration):
                    closer.asend(None).send(None)
            values[loop] = value, closer
        self._latest = loop, values[loop][0]
        return values[loop][0]

    async def close(self) -> None:
        """Close the running loop's value, if it has one. That may be done more than once."""
        if self._close and (held := self._values.get().get(asyncio.get_running_loop())):
            await self._close(held[0])

    async def _close_at_shutdown(self, value: T) -> AsyncGenerator[None, None]:
        # Closing its started async generators is the only shutdown hook that a loop has.
        try:
            yield
        finally:
            if self._close:
                await self._close(value)
