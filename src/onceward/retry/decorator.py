"""The `@retrying` decorator."""

import functools
import inspect
import uuid
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from onceward.errors import ConfigurationError
from onceward.retry.arguments import CallFingerprint
from onceward.retry.calls import Call, CallAttempt, KeyNeeded, Operation, Work, current_attempt
from onceward.runtime.backoff import DEFAULT_ATTEMPTS, DEFAULT_DELAY, Backoff, Schedule
from onceward.runtime.durations import Duration
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.runtime.functions import refuse_coroutine, refuse_unwrappable

P = ParamSpec("P")
R = TypeVar("R")

ErrorFilter: TypeAlias = type[Exception] | Iterable[type[Exception]] | Callable[[Exception], bool]


def retrying(
    *,
    on: ErrorFilter,
    attempts: int | None = DEFAULT_ATTEMPTS,
    deadline: Duration | None = None,
    backoff: Backoff = "jittered",
    delay: Duration = DEFAULT_DELAY,
    max_delay: Duration | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Call the function again, after a pause, when it raises one of `on`.

    When the attempts or the time run out, the last exception is raised unchanged. Durations are
    seconds or timedeltas.

    Args:
        on: An exception type, several, or a function that says whether to retry an exception.
        attempts: The most attempts in all, or None for no limit.
        deadline: How long after the first attempt another may still start.
        backoff: "fixed" pauses for `delay`, "exponential" doubles that each time, and "jittered"
            takes a random pause up to the exponential one.
        delay: The first pause.
        max_delay: The longest pause. The default is 10 s, or `delay` if that is longer.
    """
    schedule = Schedule(
        attempts=attempts, deadline=deadline, backoff=backoff, delay=delay, max_delay=max_delay
    )
    matches = _predicate(on)

    def is_retryable(error: Exception) -> bool:
        return not isinstance(error, KeyNeeded) and matches(error)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        refuse_unwrappable(function)

        def attempts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flow[Any]:
            operation, fingerprint = _start(function, args, kwargs)
            bound: Any = functools.partial(function, *args, **kwargs)

            def attempt() -> Flow[Any]:
                with CallAttempt(operation).current():
                    return (yield Step(bound, bound))

            has_succeeded = False
            try:
                result = yield from schedule.repeat(attempt, is_retryable)
                has_succeeded = True
            finally:
                if fingerprint:
                    fingerprint.note_end()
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
) -> tuple[Operation, CallFingerprint | None]:
    outer = current_attempt()
    if outer is None:
        return Operation(Call(str(uuid.uuid4())), Work()), None
    fingerprint = CallFingerprint(outer.call.memo, function, args, kwargs)
    work, other = Work(fingerprint.digest), "a different one"
    if fingerprint.digest is None:
        # A unique sender keeps it from matching another call that is too large to compare.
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
    return operation, fingerprint


def _predicate(on: ErrorFilter) -> Callable[[Exception], bool]:
    if callable(on) and not isinstance(on, type) and not inspect.iscoroutinefunction(on):
        return on
    given: tuple[Any, ...] = tuple(on) if isinstance(on, Iterable) else (on,)
    if not given or not all(isinstance(x, type) and issubclass(x, Exception) for x in given):
        raise ConfigurationError(
            f"on takes subclasses of Exception, or a plain function of the exception, not {on!r}"
        )
    return lambda error: isinstance(error, given)
