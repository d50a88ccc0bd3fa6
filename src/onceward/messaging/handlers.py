"""What a consumer asks of its handler."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from onceward.errors import ConfigurationError
from onceward.runtime.functions import is_generator, signature_of


def check_handler(handler: Callable[..., object], parameters: str) -> None:
    if is_generator(handler):
        raise ConfigurationError("the handler is a generator, whose body would never run")
    try:
        signature_of(handler, follow_wrapped=False).bind(*parameters.split())
    except TypeError:
        raise ConfigurationError(f"the handler must be a function of ({parameters})") from None
    except ValueError:  # some built-in functions have no signature
        pass


def is_async(handler: Callable[..., object]) -> bool:
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def failing_if_cancelled(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Awaiting a task that was cancelled is the handler's failure, and no call to shut down."""

    @functools.wraps(handler)
    async def awaited(*args: object) -> object:
        try:
            return await handler(*args)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("something that the handler awaited was cancelled") from error

    return awaited
