"""What every read-change-write shares, on SQL and on a search engine."""

import enum
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from onceward.errors import ConfigurationError, VersionConflict
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow, Step

T = TypeVar("T")

# A version, or a set of them as `if_match` gives. They compare as text. None is a NULL version.
Expected: TypeAlias = object


class AnyVersion(enum.Enum):
    """No check. It is not None, which may be what a client saw, or a field that it left out."""

    ANY = enum.auto()


ANY = AnyVersion.ANY


class Conflict(Exception):
    """Our own write lost a race. Not VersionConflict, which the user's function may raise."""


def contending(attempt: Callable[[int], Flow[T]], attempts: int, what: str) -> Flow[T]:
    """`attempt` gets the number of conflicts so far."""
    failures = itertools.count()
    try:
        return (
            yield from _schedule(attempts).repeat(lambda: attempt(next(failures)), _is_conflict)
        )
    except Conflict as conflict:
        raise VersionConflict(
            f"{what} was changed by others during each of {attempts} attempts"
        ) from conflict.__cause__


def check_expected(expect: Expected, current: object, what: str) -> None:
    if expect is ANY:
        return
    allowed = expect if isinstance(expect, frozenset | set | list | tuple) else [expect]
    if str(current) not in map(str, allowed):
        remedy = "expect=None matches only NULL" if expect is None else "read it again"
        raise VersionConflict(f"{what} is at version {current}, not the expected one: {remedy}")


def calling(change: Callable[[Any], Any], current: object) -> Step:
    return Step(_call, _await, (change, current))


def _call(change: Callable[[Any], Any], current: object) -> Any:
    if inspect.iscoroutine(result := change(current)):
        result.close()
        raise ConfigurationError("the function is async: use the twin in onceward.aio")
    return result


async def _await(change: Callable[[Any], Any], current: object) -> Any:
    return await result if inspect.isawaitable(result := change(current)) else result


def _is_conflict(error: Exception) -> bool:
    return isinstance(error, Conflict)


@functools.lru_cache(maxsize=64, typed=True)
def _schedule(attempts: int) -> Schedule:
    return Schedule(attempts=attempts, delay=0.005, max_delay=0.5)
