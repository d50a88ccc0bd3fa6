"""`@retrying`."""

import functools
import inspect
import uuid
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar, Unpack

from onceward.errors import ConfigurationError
from onceward.retry.arguments import Description
from onceward.retry.calls import Call, KeyNeeded, Operation, Run, Work, current_run
from onceward.runtime.backoff import RetryOptions, Schedule
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.runtime.functions import refuse_coroutine, refuse_unwrappable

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
    schedule, is_named = Schedule(**options), _judge(on)

    def is_passing(error: Exception) -> bool:
        return not isinstance(error, KeyNeeded) and is_named(error)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        refuse_unwrappable(function)

        def attempts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flow[Any]:
            operation, description = _start(function, args, kwargs)
            bound: Any = functools.partial(function, *args, **kwargs)

            def attempt() -> Flow[Any]:
                with Run(operation).current():
                    return (yield Step(bound, bound))

            has_succeeded = False
            try:
                result = yield from schedule.repeat(attempt, is_passing)
                has_succeeded = True
            finally:
                if description:
                    description.note_end()
                operation.end(has_succeeded=has_succeeded)
            refuse_coroutine(function, result)
            return result

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await arun(attempts(args, kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            return run(attempts(args, kwargs))

        wrapper: Callable[..., Any] = awaited if inspect.iscoroutinefunction(function) else called
        return functools.wraps(function)(wrapper)

    return decorate


def _start(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Operation, Description | None]:
    outer = current_run()
    if outer is None:
        return Operation(Call(str(uuid.uuid4())), Work()), None
    description = Description(outer.call.descriptions, function, args, kwargs)
    work, other = Work(description.digest), "a different one"
    if description.digest is None:
        # A sender of its own keeps it from being taken for a repeat of another such call.
        work = Work(None, frozenset({("call", uuid.uuid4().bytes)}))
        other = "one that it is too large to compare with"
    # With a new key for each outer attempt, the outer retry would repeat this call's effect.
    operation = outer.operation(
        (function.__module__, function.__qualname__),
        work,
        f"this call of {function.__qualname__} stands where another attempt of the @retrying "
        f"function around it made {other}, whose key it cannot have. Give the work an "
        "explicit key, and use that in place of current_key() and in its requests' headers",
    )
    return operation, description


def _judge(on: Passing) -> Callable[[Exception], bool]:
    if callable(on) and not isinstance(on, type) and not inspect.iscoroutinefunction(on):
        return on
    given: tuple[Any, ...] = tuple(on) if isinstance(on, Iterable) else (on,)
    if not given or not all(isinstance(x, type) and issubclass(x, Exception) for x in given):
        raise ConfigurationError(
            f"on takes subclasses of Exception, or a plain function of the exception, not {on!r}"
        )
    return lambda error: isinstance(error, given)
