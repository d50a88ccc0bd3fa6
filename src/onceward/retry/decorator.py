"""`@retrying`."""

import functools
import hashlib
import inspect
import uuid
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar, Unpack

from onceward.errors import ConfigurationError
from onceward.flow import Flow, Step, arun, run
from onceward.functions import refuse_coroutine, refuse_unwrappable
from onceward.retry.calls import Call, Run, current_run
from onceward.retry.schedule import RetryOptions, Schedule

P = ParamSpec("P")
R = TypeVar("R")

Passing: TypeAlias = type[Exception] | Iterable[type[Exception]] | Callable[[Exception], bool]


def retrying(
    *, on: Passing, **options: Unpack[RetryOptions]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Call the function again, after a pause, when it raises one of `on`.

    `on` is an exception type, several, or a function that judges the exception. When the attempts
    or the time run out, the last exception comes out as it is.
    """
    schedule, is_passing = Schedule(**options), _judge(on)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        refuse_unwrappable(function)

        def attempts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flow[Any]:
            call = _call_for(function, args, kwargs)
            bound: Any = functools.partial(function, *args, **kwargs)

            def attempt() -> Flow[Any]:
                with Run(call).current():
                    return (yield Step(bound, bound))

            call.is_running = True
            try:
                result = yield from schedule.repeat(attempt, is_passing)
            finally:
                call.is_running = False
            refuse_coroutine(function, result)
            return result

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await arun(attempts(args, kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            return run(attempts(args, kwargs))

        wrapper: Callable[..., Any] = awaited if inspect.iscoroutinefunction(function) else called
        return functools.wraps(function)(wrapper)

    return decorate


def _call_for(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    outer = current_run()
    if outer is None:
        return Call(str(uuid.uuid4()))
    # With a new key for each outer attempt, the outer retry would repeat this call's effect.
    try:
        arguments = ascii((args, kwargs))
    except Exception:  # then its place among its like must do
        arguments = ""
    kind = function.__module__, function.__qualname__
    call = outer.operation(kind, hashlib.sha256(arguments.encode()).digest())
    call.arguments.append((args, kwargs))
    return call


def _judge(on: Passing) -> Callable[[Exception], bool]:
    if callable(on) and not isinstance(on, type) and not inspect.iscoroutinefunction(on):
        return on
    given: tuple[Any, ...] = tuple(on) if isinstance(on, Iterable) else (on,)
    if not given or not all(isinstance(x, type) and issubclass(x, Exception) for x in given):
        raise ConfigurationError(
            f"on takes subclasses of Exception, or a plain function of the exception, not {on!r}"
        )
    return lambda error: isinstance(error, given)
