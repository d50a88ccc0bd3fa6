"""Checks the options that the decorators and the middlewares share."""

import copy
import enum
import math
from collections.abc import Callable, Iterable
from typing import Any, Final, Literal, TypeAlias, TypedDict, Unpack

from onceward.errors import ConfigurationError
from onceward.keys.attempt import Attempt
from onceward.runtime.durations import DAY, Duration, redelivered_for, seconds
from onceward.runtime.options import refuse_unknown
from onceward.storage import risks


class _Retry(enum.Enum):
    RETRY = "RETRY"

    def __repr__(self) -> str:
        return "onceward.RETRY"


RETRY: Final = _Retry.RETRY
"""What an `on_unknown` function returns when it finds that the effect did not happen."""

OnUnknown: TypeAlias = Literal["hold", "retry"] | Callable[[Attempt], Any]
Retryable: TypeAlias = type[BaseException] | int


class _NotGiven(float):
    """A default that `is` tells apart from the same number given by a user."""


DEFAULT_TTL, DEFAULT_LEASE, DEFAULT_WAIT = _NotGiven(DAY), 30, 5
_MAX_NAME_LENGTH = 500


class Options(TypedDict, total=False):
    """Durations are seconds or timedeltas."""

    name: str | None
    """What the keys belong to."""
    ttl: Duration | None
    """How long a done key is replayed: 24 hours. None is for ever."""
    lease: Duration
    """How long after its process dies an attempt counts as unknown: 30 s."""
    wait: Duration
    """How long a duplicate waits for the first attempt's result: 5 s."""
    on_unknown: OnUnknown
    """What a repeat of an unknown attempt does: "hold", "retry", or call this function."""
    retry_on: Retryable | Iterable[Retryable]
    """The exception types and HTTP statuses that mean that the effect did not happen."""
    allow_loss: bool
    """Accept a Redis that may forget keys, at a restart or when its memory is full."""
    allow_eviction: bool
    """Accept a Redis that may drop keys when its memory is full, but keeps them at a restart."""


class Policy:
    def __init__(self, default_name: str, /, **options: Unpack[Options]) -> None:
        refuse_unknown(options, Options, "the shared ones are")
        name, ttl = options.get("name"), options.get("ttl", DEFAULT_TTL)
        self.name = _name(default_name if name is None else name)
        self.ttl = math.inf if ttl is None else seconds("ttl", ttl, forever=True)
        self._has_default_ttl = ttl is DEFAULT_TTL
        # An unknown key never expires, since its effect could then happen again.
        self.unknown_kept = math.inf
        self.lease = seconds("lease", options.get("lease", DEFAULT_LEASE))
        self.wait = seconds("wait", options.get("wait", DEFAULT_WAIT), zero=True, forever=True)
        self.accepted_risks = risks.accepted(
            allow_loss=options.get("allow_loss", False),
            allow_eviction=options.get("allow_eviction", False),
        )
        self.on_unknown = options.get("on_unknown", "hold")
        if not (callable(self.on_unknown) or self.on_unknown in ("hold", "retry")):
            raise ConfigurationError(
                f'on_unknown is "hold", "retry" or a function, not {self.on_unknown!r}'
            )
        retry_on = _retry_on(options.get("retry_on", ()))
        self.retry_errors = tuple(each for each in retry_on if isinstance(each, type))
        self.retry_statuses = frozenset(each for each in retry_on if isinstance(each, int))

    def for_call(self) -> "Policy":
        """Return the policy of a function's call that starts now.

        In a message's handler, a default ttl lasts as long as the message may come again.
        """
        if (needed := redelivered_for.get()) <= self.ttl or not self._has_default_ttl:
            return self
        longer = copy.copy(self)
        longer.ttl = seconds("ttl", needed, forever=True)
        return longer


def _name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise ConfigurationError(f"name must be 1 to {_MAX_NAME_LENGTH} printable characters")
    return name


def _retry_on(given: Retryable | Iterable[Retryable]) -> list[Retryable]:
    many = isinstance(given, Iterable) and not isinstance(given, str | type)
    values: list[Any] = list(given) if many else [given]  # type: ignore[arg-type]
    for value in values:
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if not (is_error or (isinstance(value, int) and 400 <= value <= 599)):
            raise ConfigurationError(
                f"retry_on takes exception types and HTTP statuses from 400 to 599, not {value!r}"
            )
    return values
