"""Checks the durations that users give, and formats times for them to read."""

import math
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

from onceward.errors import ConfigurationError

Duration = float | timedelta

DAY = 86_400.0
# Longer spans count as for ever, which keeps every deadline inside each store's range of dates.
_MAX_SECONDS = 100 * 365 * DAY

redelivered_for: ContextVar[float] = ContextVar("onceward_redelivered_for", default=0.0)
"""In a message's handler, the seconds for which the inbox keeps that message's id."""


def seconds(option: str, value: Duration, *, zero: bool = False, forever: bool = False) -> float:
    """Return `value` in seconds, or `math.inf` for ever."""
    span = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(span, bool) or not isinstance(span, int | float):
        raise ConfigurationError(
            f"{option} must be a number of seconds or a timedelta, not {type(value).__name__}"
        )
    if not (span > 0 or (zero and span == 0)):
        raise ConfigurationError(
            f"{option} must be {'0 or more' if zero else 'more than 0'} seconds, not {span:g}"
        )
    if span <= _MAX_SECONDS:
        return float(span)
    if not forever:
        raise ConfigurationError(f"{option} cannot last for ever: give a number of seconds")
    return math.inf


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
