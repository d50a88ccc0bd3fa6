"""What waits for the end of a transaction: callbacks, locks, and the outcomes of leased calls.

This loads no SQLAlchemy, since a Django project that keeps its keys and locks in Redis needs it.
"""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from onceward.runtime import background
from onceward.runtime.flow import Flow, Step, run

logger = logging.getLogger("onceward")


class Listener:
    """Hears what becomes of the work that a transaction did at one point."""

    outlasts_savepoints = False
    """Whether it stays when a savepoint from before it is rolled back."""

    def check(self) -> None:
        """Run before the commit. An exception rolls the transaction back."""

    def committed(self) -> Flow[None]:
        yield from ()

    def undone(self) -> Flow[None]:
        """Run after a rollback, or after a commit that may have failed."""
        yield from ()


class Callback(Listener):
    """A user's function, sync or async. It runs on an event loop only if it was given on one."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._loop: asyncio.AbstractEventLoop | None = None
        with contextlib.suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()

    def committed(self) -> Flow[None]:
        yield Step(self._call, self._call_from_loop)

    def call_now(self) -> None:
        """Call it from blocking code, and log what it raises."""
        run(notify([self], committed=True))

    def _call(self) -> None:
        if not inspect.isawaitable(result := self._function()):
            return
        if self._loop and self._loop.is_running():  # this may be its thread, so do not wait
            self._loop.call_soon_threadsafe(background.in_task, _logging_errors(result))
        else:
            asyncio.run(_logging_errors(result))

    async def _call_from_loop(self) -> None:
        from sqlalchemy.util import greenlet_spawn

        result = await (greenlet_spawn if self._loop else background.off_loop)(self._function)
        if inspect.isawaitable(result):
            await result


async def _logging_errors(work: Awaitable[object]) -> None:
    try:
        await work
    except Exception:
        logger.exception("A function that ran after the commit raised")


def notify(listeners: Iterable[Listener], *, committed: bool) -> Flow[None]:
    """Tell each listener. The outcome stands whatever one raises, so that is only logged."""
    for listener in (rest := iter(listeners)):
        try:
            yield from listener.committed() if committed else listener.undone()
        except Exception:
            logger.exception(
                "A function that ran after the %s raised", "commit" if committed else "rollback"
            )
        except BaseException:  # cancelled, but locks and keys must still be freed
            in_background(list(rest), committed=committed)
            raise


def in_background(listeners: Iterable[Listener], *, committed: bool) -> None:
    background.in_thread(lambda: run(notify(listeners, committed=committed)))


class TransactionHooks:
    """The listeners of one open transaction."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._before: dict[str, int] = {}  # how many listeners there were at each savepoint
        self._has_passed = False
        self.locks: dict[object, Any] = {}
        """The locks that were left inside this transaction, and are held until it ends."""

    def add(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def note_savepoint(self, name: str) -> None:
        self._before[name] = len(self._listeners)

    def undo_to(self, name: str) -> Flow[None]:
        # A savepoint that was not noted is older than this object.
        at = self._before.get(name, 0)
        later = self._listeners[at:]
        self._listeners[at:] = [each for each in later if each.outlasts_savepoints]
        return notify((each for each in later if not each.outlasts_savepoints), committed=False)

    def check(self) -> None:
        """Raise if the transaction must not commit. Once it has passed, the commit may be made."""
        for listener in () if self._has_passed else self._listeners:
            listener.check()
        self._has_passed = True

    def end(self, *, committed: bool) -> Flow[None]:
        return notify(self.take_listeners(), committed=committed)

    def take_listeners(self) -> list[Listener]:
        """Return them with users' callbacks last, since one may take a lock or repeat a call."""
        listeners, self._listeners = self._listeners, []
        return sorted(listeners, key=lambda each: isinstance(each, Callback))
