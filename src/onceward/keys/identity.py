"""Which record a call belongs to, and what that call asks for."""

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
    """Stores go by `id` alone, so no collation or length limit can confuse two keys.

    `name` and `key` are for people to read. The other two are digests.
    """

    id: bytes
    name: str
    key: str
    fingerprint: str
    credentials: str = ""


def digest(*parts: object) -> bytes:
    """128 bits that stand for `parts`, which are packed so that none can run into the next."""
    hashed = _EMPTY.copy()
    hashed.update(_pack(parts))
    return hashed.digest()


def key_bytes(value: object, what: str = "the key") -> bytes:
    """The text of a key, so that 42 and "42" are one."""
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
    """The record's id and the key's readable text. A tuple is a key made of parts."""
    if not isinstance(value, tuple):
        raw = key_bytes(value)
        return digest(name, raw), readable(raw)
    parts = [key_bytes(part, "a part of the key") for part in value]
    return digest(name, parts), readable(key_bytes(b":".join(parts)))


def is_guessable(key: bytes) -> bool:
    """Whether the key lacks a UUID, a ULID and 32 hex digits."""
    # A plain UUID is told without the pattern, which costs each request three times as much.
    return key.translate(_HEX_AS_ZERO) != _UUID_SHAPE and not _RANDOM.search(key)


def abbreviated(key: bytes) -> str:
    """Readable text from which an unguessable key cannot be rebuilt. Others are left whole.

    The digest after the prefix tells apart keys that start alike, as UUIDv7s of one minute do.
    """
    if not (random := _RANDOM.search(key)):
        return readable(key)
    prefix = readable(key[: random.start() + _SHOWN_OF_RANDOM])
    return f"{prefix}...{digest('abbreviation', key)[:8].hex()}"


def text_or_bytes(raw: bytes) -> str | bytes:
    """A key as it was most likely given."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def readable(raw: bytes) -> str:
    """Text that every database can store, and that cannot steer a terminal or forge a log line."""
    text = raw.decode("utf-8", "backslashreplace")
    return text if text.isprintable() else _CONTROL.sub(lambda c: f"\\x{ord(c[0]):02x}", text)
