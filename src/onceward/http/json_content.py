"""JSON in a form that does not depend on whitespace, the order of members, or spelling.

Parsed whole, JSON can take over twenty times its size in memory. So a large text is split into
pieces, without being parsed, and each piece is rewritten alone. Where a limit below is passed, that
part is compared as written, apart from whitespace: a repeat may then be refused, but two different
texts never become equal.
"""

import gc
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from onceward.keys.fingerprint import MAX_DEPTH, number_text

PIECE = 32 << 10  # bytes that are parsed at once
# Past either of these two, only the objects that are larger than a piece are sorted.
MAX_VALUES = 850_000
MAX_CONTAINERS = 300_000
MAX_DECIMALS = 100_000  # the pieces after these keep the spelling of their numbers
MAX_NAMES = 3_500_000  # characters, in all the objects that are larger than a piece
MAX_STRING = 1 << 20  # bytes; a longer one keeps its escapes
# Each level of nesting that is larger than a piece is read once more, to split it.
MAX_SPLITS = 30
MAX_SPLIT_BYTES = 48 << 20

_EXPONENT_COST = 4  # in decimals
_NAME_COST = 64  # in characters, beside its own
_LONG_NUMBER = b"0" * 300  # Python reads and writes integers in quadratic time
_MAX_PLAIN_EXPONENT = 40
_BATCH = 2048
_BACKSLASH = ord("\\")
_SHAPE = bytes.maketrans(b"123456789{", b"000000000[")

Parse = Callable[[bytes], Any]


def _number(text: str) -> Raw:
    """One spelling for each value of a number that has a fraction or an exponent."""
    if "e" in text or "E" in text:
        number = Decimal(text)
        if abs(number.adjusted()) > _MAX_PLAIN_EXPONENT:
            return Raw(number_text(number))
        text = f"{number:f}"
    if text[-1] == "0" and "." in text:
        text = text.rstrip("0").removesuffix(".")
    return Raw("0" if text == "-0" else text)


_parse = msgspec.json.Decoder(float_hook=_number).decode
_elements = msgspec.json.Decoder(list[Raw]).decode
_write = msgspec.json.Encoder(order="deterministic").encode


def rewrite(text: bytes, parse: Parse = _parse) -> bytes:
    """The whole text, with its members sorted and no whitespace."""
    tree = parse(text)
    # A fixed limit: where RecursionError strikes depends on the stack, so a retry could differ.
    if len(text) > 2 * MAX_DEPTH and text.count(b"[") + text.count(b"{") > MAX_DEPTH:
        level = [tree]
        for _ in range(MAX_DEPTH):
            if not (level := gc.get_referents(*level)):  # their children, at the speed of C
                break
        else:
            raise ValueError("nested too deeply")
    written = _write(tree)
    # Parsers disagree on a name that is repeated. Ours drops one, and a colon with it.
    colons = text.count(b":")
    if _BACKSLASH in text:
        unescaped = text.replace(b"\\\\", b"").lower()
        colons += unescaped.count(b"\\u003a")
    if written.count(b":") != colons:
        raise ValueError("a name is repeated")
    return written


def rewrite_large(text: bytes) -> bytes:
    """The same as `rewrite`, at a bounded cost, for a text that is larger than a piece."""
    text = msgspec.json.format(text, indent=-1)  # so that no limit depends on whitespace
    if len(text) <= PIECE:
        return rewrite(text)
    splits = min(MAX_SPLITS, MAX_SPLIT_BYTES // len(text))
    return b"".join(_Splitter(text).pieces(Raw(text), splits))


def _is_worth_parsing(text: bytes) -> bool:
    """Whether there is time to parse all of this text. The counts are upper bounds."""
    shape = text.translate(_SHAPE)
    return (
        shape.count(b",") <= MAX_VALUES
        and shape.count(b"[") <= MAX_CONTAINERS
        and _LONG_NUMBER not in shape
    )


class _Name(str):
    """A type that msgspec asks its hook for, which lets us count names as they are read."""


class _Splitter:
    """Rewrites one large text piece by piece."""

    def __init__(self, text: bytes) -> None:
        self._parses = _is_worth_parsing(text)
        self._room_for_decimals = MAX_DECIMALS
        self._names_read, self._room_for_names = 0, MAX_NAMES

    def pieces(self, value: Raw, splits: int) -> Iterator[bytes | memoryview]:
        text = memoryview(value)
        if self._parses and len(text) <= (MAX_STRING if text[0] == ord('"') else PIECE):
            yield self._rewrite(bytes(text))
        elif splits and self._parses and text[0] == ord("["):
            yield b"["
            yield from self._items(None, _elements(value), splits - 1)
            yield b"]"
        elif splits and text[0] == ord("{") and (members := self._members(value)):
            names = sorted(members)
            yield b"{"
            yield from self._items(names, [members[name] for name in names], splits - 1)
            yield b"}"
        else:
            yield text

    def _items(
        self, names: list[str] | None, values: list[Raw], splits: int
    ) -> Iterator[bytes | memoryview]:
        """An array's elements or an object's members, parsed in batches that fit in a piece."""
        if len(values) <= _BATCH and sum(map(len, values)) <= PIECE:
            batch = _write(dict(zip(names, values, strict=True)) if names else values)
            yield (self._rewrite(batch) if self._parses else batch)[1:-1]
        elif len(values) == 1:
            yield _write(names[0]) + b":" if names else b""
            yield from self.pieces(values[0], splits)
        else:
            size = min(_BATCH, len(values) // 2)
            for start in range(0, len(values), size):
                batch_names = names and names[start : start + size]
                yield b"," if start else b""
                yield from self._items(batch_names, values[start : start + size], splits)

    def _rewrite(self, piece: bytes) -> bytes:
        hook = self._read_decimal if self._room_for_decimals > 0 else Raw
        return rewrite(piece, msgspec.json.Decoder(float_hook=hook).decode)

    def _read_decimal(self, text: str) -> Raw:
        self._room_for_decimals -= _EXPONENT_COST if "e" in text or "E" in text else 1
        return _number(text)

    def _members(self, value: Raw) -> dict[str, Raw] | None:
        """An object's members, with their values unparsed; None if there are too many."""
        before = self._names_read
        try:
            members = msgspec.json.decode(value, type=dict[_Name, Raw], dec_hook=self._read_name)
        except OverflowError:
            return None
        if len(members) != self._names_read - before:
            raise ValueError("a name is repeated")
        return {str(name): part for name, part in members.items()}

    def _read_name(self, _: type, name: str) -> _Name:
        self._names_read += 1
        self._room_for_names -= _NAME_COST + len(name)
        if self._room_for_names < 0:
            raise OverflowError
        return _Name(name)
