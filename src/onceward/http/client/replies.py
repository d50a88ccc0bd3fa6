"""Reads from a response whether and when to retry. It does no I/O."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import msgspec

from onceward.http.responses import PROBLEM_PREFIX, PROBLEM_TYPE

_TRANSIENT_STATUSES = frozenset({408, 429, 502, 503, 504})
_MAX_PEEK_BYTES = 1 << 16
_NUMBER = re.compile(r"\d+(?:\.\d+)?", re.ASCII)


class _Problem(msgspec.Struct):
    type: str


def is_worth_reading(status: int, headers: Mapping[str, str], follows_loss: bool) -> bool:
    """Whether to read the body before deciding, for its problem type or to free the connection."""
    is_problem = headers.get("content-type", "").lower().startswith(PROBLEM_TYPE)
    if not (asks_for_retry(status, headers, b"", follows_loss) or (status == 409 and is_problem)):
        return False
    length = headers.get("content-length", "")
    return float(length) <= _MAX_PEEK_BYTES if _NUMBER.fullmatch(length) else is_problem


def asks_for_retry(
    status: int, headers: Mapping[str, str], body: bytes, follows_loss: bool
) -> bool:
    """Whether another attempt may get a better answer.

    `follows_loss` says that an earlier attempt may still be running. Other servers report that
    with a 409 that looks like any other conflict.
    """
    if status != 409 and status not in _TRANSIENT_STATUSES:
        return False
    if headers.get("idempotent-replayed", "").strip().lower() == "true":
        return False  # it is stored, so every attempt would get it again
    try:
        problem = msgspec.json.decode(body, type=_Problem).type
    except (msgspec.DecodeError, ValueError, RecursionError):
        problem = ""
    if status == 409 and problem.startswith(PROBLEM_PREFIX):
        return problem == PROBLEM_PREFIX + "in-progress"
    if status == 409:
        return "retry-after" in headers or follows_loss
    return not problem.endswith("outcome-unknown")  # a gateway may have changed our 500


def retry_after(headers: Mapping[str, str]) -> float:
    """The pause that the server asks for, in seconds."""
    value = headers.get("retry-after", "").strip()
    if _NUMBER.fullmatch(value):
        return float(value)
    if not (then := _date(value)):
        return 0.0
    # The pause is measured on the server's clock, which may be far from ours.
    now = _date(headers.get("date", "")) or datetime.now(UTC)
    return max((then - now).total_seconds(), 0.0)


def _date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC)
