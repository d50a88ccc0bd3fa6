"""What SQL and search engines share: expected versions, their ETags, and retries at a conflict."""

import enum
import functools
import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from onceward.errors import ConfigurationError, InvalidValue, VersionConflict, VersionRequired
from onceward.runtime.backoff import Schedule
from onceward.runtime.flow import Flow, Step

T = TypeVar("T")

_OPAQUE = r"[\x21\x23-\x7e]*"
_TAG = re.compile(rf'(?:W/)?"({_OPAQUE})"')
# When they compress a response, nginx makes its tag weak, and Apache adds the coding to it.
_CODING = re.compile(r"-(?:gzip|br|zstd|deflate)$")

# A version, or a set of them as `if_match` gives. They compare as text. None is a NULL version.
Expected: TypeAlias = object


class AnyVersion(enum.Enum):
    """Matches any version. None would not do, since it may be a field that a client left out."""

    ANY = enum.auto()


ANY = AnyVersion.ANY


class Conflict(Exception):
    """Our write lost a race, and is retried. A user's `VersionConflict` must not be."""


def etag(version: object) -> str:
    """Return the value for a response's ETag header."""
    if not re.fullmatch(_OPAQUE, text := str(version)):
        raise InvalidValue("an ETag can hold only visible ASCII characters, and no quote")
    return f'"{text}"'


def if_match(header: str | None) -> frozenset[str] | AnyVersion:
    """Turn a request's If-Match header into `expect=`. Without one, raise `VersionRequired`.

    Our tags name a version and not the response's bytes, so one still matches after a proxy has
    changed it for compression. A malformed tag matches nothing, and `*` matches any version.
    """
    if not (header := (header or "").strip()):
        raise VersionRequired("send the ETag that you read in an If-Match header")
    if header == "*":
        return ANY
    tags = _TAG.findall(header) if not _TAG.sub("", header).strip(", \t") else []
    return frozenset(form for tag in tags for form in (tag, _CODING.sub("", tag)))


def retry_conflicts(attempt: Callable[[int], Flow[T]], attempts: int, what: str) -> Flow[T]:
    """Repeat `attempt` while it raises `Conflict`. It gets the number of conflicts so far."""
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


def change_step(change: Callable[[Any], Any], current: object) -> Step:
    """Call the user's function. It may be async only if the flow is awaited."""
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
