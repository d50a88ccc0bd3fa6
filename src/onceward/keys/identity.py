"""Turns a key into its record's id and its readable text."""

import datetime
import decimal
import enum
import hashlib
import re
import uuid

import msgspec

from onceward.errors import InvalidKey

MAX_KEY_LENGTH = 8192
_TEXTUAL = (uuid.UUID, decimal.Decimal, datetime.date)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# A UUID, 32 hex digits or a ULID. A run of decimal digits is more likely an order's number.
_RANDOM = re.compile(
    rb"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
    rb"|(?!\d{32})[0-9a-f]{32}"
    rb"|(?<![0-9a-z])(?!\d{26})[0-7][0-9a-hjkmnp-tv-z]{25}(?![0-9a-z])",
    re.IGNORECASE,
)
_HEX_AS_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_UUID_SHAPE = str(uuid.UUID(int=0)).encode()
_SHOWN_OF_RANDOM = 8
_EMPTY = hashlib.blake2b(digest_size=16)
_pack = msgspec.msgpack.Encoder().encode


class Identity(msgspec.Struct, gc=False):
    """Which record a call belongs to, and digests of what the call asks for and of who makes it.

    `name` and `key` are for people to read. Stores look records up by `id` alone, so no collation
    or length limit can confuse two keys.
    """

    id: bytes
    name: str
    key: str
    fingerprint: str
    credentials: str = ""


def digest(*parts: object) -> bytes:
    """Return a 128-bit hash of `parts`, which are packed so that their boundaries count."""
    hashed = _EMPTY.copy()
    hashed.update(_pack(parts))
    return hashed.digest()


def key_bytes(value: object, what: str = "the key") -> bytes:
    """Return the key's text, so that 42 and "42" are one key."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, int) and not isinstance(value, bool):
        if value.bit_length() > MAX_KEY_LENGTH:
            raise InvalidKey(f"{what} is too large a number")
        value = int.__repr__(value)
    elif isinstance(value, _TEXTUAL):
        value = str(value)
    if value is None or (isinstance(value, str | bytes) and not value):
        raise InvalidKey(f"{what} is {value!r}: give each operation a key of its own")
    if not isinstance(value, str | bytes):
        raise InvalidKey(
            f"{what} is a {type(value).__name__}, which has no exact text: "
            "use a string, bytes, an integer or a UUID"
        )
    if len(value) > MAX_KEY_LENGTH:
        raise InvalidKey(f"{what} is over {MAX_KEY_LENGTH} characters long: use a digest of it")
    return bytes(value) if isinstance(value, bytes) else value.encode("utf-8", "surrogatepass")


def locate(name: str, value: object) -> tuple[bytes, str]:
    """Return the record's id and the key's readable text. A tuple is a key made of parts."""
    if not isinstance(value, tuple):
        raw = key_bytes(value)
        return digest(name, raw), readable(raw)
    parts = [key_bytes(part, "a part of the key") for part in value]
    return digest(name, parts), readable(key_bytes(b":".join(parts)))


def is_guessable(key: bytes) -> bool:
    """Whether the key lacks a UUID, a ULID and 32 hex digits."""
    # A plain UUID is recognized without the pattern, which takes three times as long.
    return key.translate(_HEX_AS_ZERO) != _UUID_SHAPE and not _RANDOM.search(key)


def abbreviated(key: bytes) -> str:
    """Return text from which a random key cannot be rebuilt. Other keys are left whole.

    The digest after the prefix tells apart keys that start alike, as UUIDv7s of one minute do.
    """
    if not (random := _RANDOM.search(key)):
        return readable(key)
    prefix = readable(key[: random.start() + _SHOWN_OF_RANDOM])
    return f"{prefix}...{digest('abbreviation', key)[:8].hex()}"


def text_or_bytes(raw: bytes) -> str | bytes:
    """Return the key as text if it is UTF-8, since it was then most likely given so."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def readable(raw: bytes) -> str:
    """Return text that every database can store, and that is safe in a terminal or a log."""
    text = raw.decode("utf-8", "backslashreplace")
    return text if text.isprintable() else _CONTROL.sub(lambda c: f"\\x{ord(c[0]):02x}", text)
