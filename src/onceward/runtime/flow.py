"""Rules are generators that yield their I/O as steps; `run` and `arun` carry the steps out.

A rule is thus written once, and serves `def` and `async def` callers alike.
"""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class Step(msgspec.Struct):
    """One piece of I/O, in its blocking and its awaitable form."""

    sync: Callable[..., Any]
    aio: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...] = ()


class Twins(msgspec.Struct):
    """A function that has a blocking and an awaitable form."""

    sync: Callable[..., Any]
    aio: Callable[..., Awaitable[Any]]

    def __call__(self, *args: Any) -> Any:
        return self.sync(*args)

    def step(self, *args: Any) -> Step:
        return Step(self.sync, self.aio, args)


Flow = Generator[Step, Any, T]


def pause(seconds: float) -> Step:
    return Step(time.sleep, asyncio.sleep, (seconds,))


def awaiting(call: Any) -> Step:
    """Make a step of what a client's method returned: a result if sync, an awaitable if async."""
    return Step(lambda answer: answer, lambda pending: pending, (call,))


def restore(token: contextvars.Token[Any]) -> None:
    """Undo a variable's `set`, unless an abandoned flow is being closed in another context."""
    try:  # noqa: SIM105 - this is on every call's path, and suppress() is slower
        token.var.reset(token)
    except ValueError:
        pass


def run(flow: Flow[T]) -> T:
    advance: Callable[[Any], Step] = flow.send
    outcome: Any = None
    thrown: list[BaseException] = []
    while True:
        try:
            step = advance(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        except RuntimeError as error:
            # A generator disguises a handler's StopIteration as RuntimeError (PEP 479).
            if isinstance(error.__cause__, StopIteration) and error.__cause__ in thrown:
                raise error.__cause__ from None
            raise
        try:
            advance, outcome = flow.send, step.sync(*step.args)
        except BaseException as error:
            advance, outcome = flow.throw, error
            if isinstance(error, StopIteration):
                thrown.append(error)


async def arun(flow: Flow[T]) -> T:
    failed = False
    outcome: Any = None
    while True:
        try:
            step = flow.throw(outcome) if failed else flow.send(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            failed, outcome = False, await step.aio(*step.args)
        except BaseException as error:
            failed, outcome = True, error
