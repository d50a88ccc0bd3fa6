"""Puts arguments in a form that is the same for equal values, in every process."""

import enum
import operator
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Mapping, Set
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

import msgspec

from onceward.keys import objects, plain_data
from onceward.keys.scalars import scalar_of

MAX_DEPTH = 100

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_MAX_PLAIN_INTEGER = 40
_LARGE = 4096
_pack = msgspec.msgpack.Encoder().encode
_first = operator.itemgetter(0)


class Incomparable(Exception):
    """A value has no canonical form. The message names only types, since values may be secret."""


def number_text(number: Decimal) -> bytes:
    """Spell equal numbers alike, such as 1, 1.0 and 10e-1, without rounding."""
    if not number.is_finite():
        return str(number).encode()
    number = _EXACT.normalize(number) or Decimal(0)
    plain = int(number.as_tuple().exponent) >= 0 and number.adjusted() < _MAX_PLAIN_INTEGER
    return format(number, "f" if plain else "e").encode()


def canonical(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Return the value as a tree of bytes and tagged tuples, for `digest`."""
    kind = type(value)
    if kind is str:  # the usual types come first, since there may be many
        return value.encode() if value.isascii() else value.encode("utf-8", "surrogatepass")
    if kind is int and value.bit_length() < 64:
        return "number", b"%d" % value
    if kind is dict and depth:
        return _map(value.items(), depth - 1)
    if kind is float and -1e15 < value < 1e15:  # as `number_text` would, in a third of the time
        text = str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "e")
        return "number", text.encode()
    if kind is list and depth:
        return "list", [canonical(item, depth - 1) for item in value]
    if value is None or kind is bool:
        return value
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, int | float | Decimal):
        exact = Decimal(float.__repr__(value) if isinstance(value, float) else value)
        return "number", number_text(exact)
    if isinstance(value, uuid.UUID):  # a queue may deliver it as text the second time
        return str(value).encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", bytes(value)
    if isinstance(value, datetime):
        return "datetime", (value if value.tzinfo is None else value.astimezone(UTC)).isoformat()
    if scalar := scalar_of(value):
        return scalar.tag, canonical(scalar.dump(value))
    if not depth:
        raise Incomparable(f"it is nested over {MAX_DEPTH} deep, or contains itself")
    depth -= 1
    if isinstance(value, list | tuple | deque):
        return "list", [canonical(item, depth) for item in value]
    if isinstance(value, Mapping):
        # A multidict shows only one value for each name in items().
        pairs = value.multi_items() if hasattr(value, "multi_items") else None
        pairs = pairs or (value.lists() if hasattr(value, "lists") else value.items())
        return _map(pairs, depth)
    if isinstance(value, Set):
        return "set", sorted(_pack(canonical(item, depth)) for item in value)
    if (fields := objects.fields_of(value)) is not None:
        if ignored := getattr(type(value), "_onceward_uncompared", None):
            fields = {name: part for name, part in fields.items() if name not in ignored}
        return "object", type(value).__name__, canonical(fields, depth + 1)
    if hasattr(value, "get_secret_value"):  # its own text is only asterisks
        return canonical(value.get_secret_value(), depth)
    if (pydantic := sys.modules.get("pydantic")) and isinstance(value, pydantic.AnyUrl):
        return str(value).encode()
    raise Incomparable(f"{type(value).__qualname__} is not a standard type, a dataclass or a model")


def quick_form(value: Any) -> Any:
    """Do as `canonical` does, but know large plain data by its JSON, in which 1 and 1.0 differ.

    Functions' keys cannot use this, since their stored digests are of the canonical form.
    """
    text = type(value) in (list, tuple, dict) and plain_data.as_json(value, "sorted")
    return ("json", text) if text and len(text) > _LARGE else canonical(value)


def _map(pairs: Iterable[tuple[Any, Any]], depth: int) -> Any:
    packed = []
    for key, item in pairs:
        name = key.encode() if type(key) is str and key.isascii() else canonical(key, depth)
        packed.append((_pack(name), canonical(item, depth)))
    packed.sort(key=_first)
    return "map", packed
