"""Running a block once for each point at which its process could die."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterator
from typing import Self

from onceward.errors import ConfigurationError
from onceward.storage.fixtures import running_test
from onceward.testing import points, process
from onceward.testing.process import Crashed, Point, Process

_MAX_POINTS = 1000
_NO_POINT = (
    "crash_points found no place to crash, so it has tested nothing: the block made no guarded "
    "call in this process. Check that a request has an Idempotency-Key and reaches the "
    "middleware, and that a task runs here, as with apply()"
)
_ONLY_DUPLICATES = (
    "crash_points has tested nothing: the block only met a key or a message that was already done. "
    "Make its key or id from crash.key, which is new in each pass"
)

_passes: list["Crash"] = []


class Crash:
    """One pass of a `crash_points` loop. The code in its `with` block dies at one point."""

    key: str
    """A new UUID, to use as this pass's key."""

    def __init__(self, tried: set[Point]) -> None:
        self.key = str(uuid.uuid4())
        self._process, self._test = Process(tried), running_test()
        self._block: contextlib.ExitStack | None = None

    @property
    def point(self) -> str | None:
        """Where the block has crashed. In the last pass it runs to its end, and this is None."""
        return self._process.died_at and str(self._process.died_at)

    def __repr__(self) -> str:
        return f"<Crash {self.point or 'that has not happened'}, with the key {self.key}>"

    def __enter__(self) -> Self:
        if self._block or process.running:
            raise ConfigurationError("use `with crash:` once in each pass, and not inside another")
        with contextlib.ExitStack() as block:
            points.install(block)
            process.running.append(self._process)
            block.callback(process.running.clear)
            self._block = block.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        assert self._block
        with self._block:
            if not self._process.died_at:
                return False
            self._process.leave_store_as_if_killed()
        # A framework may have made another exception of the crash, or a response.
        return error is None or _follows_from_crash(error)


def _follows_from_crash(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_follows_from_crash, error.exceptions))
    if isinstance(error, asyncio.CancelledError):  # of a task that the block has awaited
        with contextlib.suppress(RuntimeError):
            return not ((task := asyncio.current_task()) and task.cancelling())
        return True
    return isinstance(error, Crashed | Exception)


def crash_points() -> Iterator[Crash]:
    """Yield a `Crash` for each point at which the code in `with crash:` could die, and one more.

    A crash ends the block and leaves the store as a killed process would, with its leases run out.
    The last pass runs to its end, as when only the reply is lost. This raises `AssertionError` if
    the block has no such point.
    """
    tried: set[Point] = set()
    while len(tried) < _MAX_POINTS:
        _passes.append(crash := Crash(tried))
        try:
            yield crash
        finally:
            _passes.remove(crash)
        if not crash._block:
            raise AssertionError("nothing has crashed: put the first try inside `with crash:`")
        if not tried:
            raise AssertionError(_NO_POINT)
        if not crash.point:
            if not crash._process.has_begun_work:
                raise AssertionError(_ONLY_DUPLICATES)
            return
    raise AssertionError(
        f"the block has crashed at {_MAX_POINTS} points, and has more: give it less work, and the "
        "same in each pass"
    )


def of_this_pass() -> Crash | None:
    """A failed test's traceback can keep its loop open, so only this test's loops count."""
    return next((crash for crash in reversed(_passes) if crash._test == running_test()), None)
