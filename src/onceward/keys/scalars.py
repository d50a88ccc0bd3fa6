"""The standard types that hold no other values, and their exact text."""

import base64
import ipaddress
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple


class Scalar(NamedTuple):
    tag: str
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _dump_time(value: datetime | time) -> list[Any]:
    zone = value.tzinfo
    key = zone.key if isinstance(zone, zoneinfo.ZoneInfo) else None
    return [value.isoformat(), value.fold, key]


def _time_loader(kind: type[datetime] | type[time]) -> Callable[[Any], Any]:
    def load(parts: list[Any]) -> datetime | time:
        text, fold, key = parts
        value = kind.fromisoformat(text).replace(fold=fold)
        return value.replace(tzinfo=zoneinfo.ZoneInfo(key)) if key else value

    return load


def _dump_duration(value: timedelta) -> list[int]:
    return [value.days, value.seconds, value.microseconds]


_BY_TEXT: tuple[Any, ...] = (
    Decimal,
    Fraction,
    uuid.UUID,
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
    type(pathlib.Path()),
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
    ipaddress.IPv4Interface,
    ipaddress.IPv6Interface,
    zoneinfo.ZoneInfo,
)

# int, float and str are here for the values of theirs that JSON cannot hold.
SCALARS: dict[type, Scalar] = {
    int: Scalar("int", hex, lambda text: int(text, 16)),
    float: Scalar("float", repr, float),
    str: Scalar(
        "str",
        lambda text: _base64(text.encode("utf-8", "surrogatepass")),
        lambda text: base64.b64decode(text).decode("utf-8", "surrogatepass"),
    ),
    complex: Scalar("complex", repr, complex),
    bytes: Scalar("bytes", _base64, base64.b64decode),
    bytearray: Scalar("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    range: Scalar("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    date: Scalar("date", date.isoformat, date.fromisoformat),
    datetime: Scalar("datetime", _dump_time, _time_loader(datetime)),
    time: Scalar("time", _dump_time, _time_loader(time)),
    timedelta: Scalar("timedelta", _dump_duration, lambda parts: timedelta(*parts)),
    timezone: Scalar(
        "timezone",
        lambda zone: _dump_duration(zone.utcoffset(None)),
        lambda parts: timezone(timedelta(*parts)),
    ),
    **{kind: Scalar(kind.__name__, str, kind) for kind in _BY_TEXT},
}


def scalar_of(value: object) -> Scalar | None:
    # asyncpg returns UUIDs of a class of its own.
    return SCALARS.get(uuid.UUID if isinstance(value, uuid.UUID) else type(value))
