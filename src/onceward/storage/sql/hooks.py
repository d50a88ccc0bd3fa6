"""What waits for the end of a transaction: callbacks, locks, and the outcomes of leased calls.

This loads no SQLAlchemy, since a Django project that keeps its keys and locks in Redis needs it.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from onceward.runtime import background
from onceward.runtime.flow import Flow, Step, run
from onceward.storage.sql import internals

logger = logging.getLogger("onceward")

_HOOKS = "onceward_hooks"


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


def is_django_in_use() -> bool:
    """Whether Django has made a database connection in this process."""
    return "django.db.backends.base.base" in sys.modules and bool(
        sys.modules["django.conf"].settings.configured
    )


def django_connections() -> list[Any]:
    """Return this thread's Django connections."""
    in_use = is_django_in_use()
    return sys.modules["django.db"].connections.all(initialized_only=True) if in_use else []


def django_transactions() -> list[Any]:
    """Return those that are inside `atomic()`."""
    return [wrapper for wrapper in django_connections() if in_django_transaction(wrapper)]


def in_django_transaction(wrapper: Any) -> bool:
    """Whether the connection is inside `atomic()`. The blocks of a TestCase do not count."""
    if not wrapper.in_atomic_block:
        return False
    of_tests = sum(internals.atomic_blocks(wrapper))
    return not of_tests or any(internals.savepoint_ids(wrapper)[of_tests - 1 :])


def hooks_of_django(wrapper: Any, *, create: bool = True) -> Any:
    """Return the `TransactionHooks` of the connection's open transaction."""
    attributes = vars(wrapper)
    if create and not attributes.get(_HOOKS):
        if _HOOKS not in attributes:
            _observe_django(wrapper)
        attributes[_HOOKS] = TransactionHooks()
    return attributes.get(_HOOKS)


def _observe_django(wrapper: Any) -> None:
    """Django tells of commits only, and too late to stop one, so wrap this connection's methods."""
    attributes = vars(wrapper)

    def around(method: Callable[..., Any]) -> None:
        usual = getattr(wrapper, method.__name__)

        @functools.wraps(usual)
        def observed(*args: Any) -> Any:
            hooks = attributes[_HOOKS]
            return method(usual, hooks, *args) if hooks else usual(*args)

        attributes[method.__name__] = observed

    def end(hooks: TransactionHooks, *, committed: bool) -> None:
        attributes[_HOOKS] = None
        run(hooks.end(committed=committed))

    @around
    def commit(usual: Callable[[], None], hooks: TransactionHooks) -> None:
        wrapper.validate_no_atomic_block()
        try:
            hooks.check()
        except Exception:
            wrapper.rollback()
            raise
        usual()  # if this fails, Django rolls back or closes
        end(hooks, committed=True)

    @around
    def rollback(usual: Callable[[], None], hooks: TransactionHooks) -> None:
        usual()
        end(hooks, committed=False)

    @around
    def close(usual: Callable[[], None], hooks: TransactionHooks) -> None:
        try:
            usual()
        finally:
            end(hooks, committed=False)

    @around
    def savepoint(usual: Callable[[], str], hooks: TransactionHooks) -> str:
        hooks.note_savepoint(name := usual())
        return name

    # In a TestCase, the outermost block of the code under test stands for the transaction.

    @around
    def savepoint_commit(usual: Callable[[str], None], hooks: TransactionHooks, name: str) -> None:
        if is_last := not in_django_transaction(wrapper):
            try:
                hooks.check()
            except Exception:
                wrapper.savepoint_rollback(name)
                raise
        usual(name)
        if is_last:
            end(hooks, committed=True)

    @around
    def savepoint_rollback(
        usual: Callable[[str], None], hooks: TransactionHooks, name: str
    ) -> None:
        usual(name)
        if in_django_transaction(wrapper):
            run(hooks.undo_to(name))
        else:
            end(hooks, committed=False)
