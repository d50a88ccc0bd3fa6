"""Request bodies in a form that is the same when their content is.

The work for one body is bounded whatever its shape: what would cost more is compared as written.
"""

import functools
import hashlib
import math
import re
from decimal import Decimal
from operator import itemgetter

import msgspec
from python_multipart.multipart import MultipartParser, parse_options_header

from onceward.http.json_content import PIECE, rewrite, rewrite_large
from onceward.http.spool import Spool
from onceward.keys.fingerprint import number_text

# Past these, and when it is malformed, a body is compared as bytes.
MAX_PARSED = 8 << 20
MAX_FIELDS = 10_000
MAX_PART_HEADERS = 1 << 20  # bytes in all of a multipart body, each header counting 32 more

_FORM, _MULTIPART = b"application/x-www-form-urlencoded", b"multipart/form-data"
_MALFORMED = (msgspec.DecodeError, ValueError, ArithmeticError, RecursionError)
_PERCENT = ord("%")
_STRAY_PERCENT = re.compile(rb"%(?![0-9a-fA-F]{2})")
_MAX_STRAYS = 100_000  # percent signs or backslashes that a client should have escaped
_by_name = itemgetter(0)
_pack = msgspec.msgpack.Encoder().encode
_parse_json_in_0_5 = msgspec.json.Decoder(
    float_hook=lambda text: msgspec.Raw(number_text(Decimal(text)))
).decode


@functools.lru_cache(maxsize=64)
def _media_type(content_type: bytes) -> tuple[bytes, bool]:
    media_type = content_type.partition(b";")[0].strip().lower()
    return media_type, media_type.endswith((b"/json", b"+json"))


def of_body(content_type: bytes, body: Spool) -> tuple[object, ...]:
    media_type, is_json = _media_type(content_type)
    try:
        if is_json and body.size <= PIECE:
            return "json", media_type, rewrite(body.whole())
        if is_json and body.size <= MAX_PARSED:
            return "json", media_type, rewrite_large(body.whole())
        if media_type == _FORM and body.size <= MAX_PARSED:
            return "form", of_fields(body.whole())
        if media_type == _MULTIPART:
            return "multipart", _parts(content_type, body, MAX_PART_HEADERS)
    except _MALFORMED:
        pass
    return _as_bytes(media_type, body)


def of_body_in_0_5(content_type: bytes, body: Spool) -> tuple[object, ...]:
    """The form that the digests in 0.5.0's records were made from. Its cost has no such bound."""
    media_type, is_json = _media_type(content_type)
    try:
        if is_json and body.size <= MAX_PARSED:
            return "json", media_type, rewrite(body.whole(), _parse_json_in_0_5)
        if media_type == _FORM and body.size <= MAX_PARSED:
            return "form", _fields(body.whole(), MAX_PARSED)
        if media_type == _MULTIPART:
            return "multipart", _parts(content_type, body, math.inf)
    except _MALFORMED:
        pass
    return _as_bytes(media_type, body)


def _as_bytes(media_type: bytes, body: Spool) -> tuple[object, ...]:
    hashed = hashlib.sha256()
    for chunk, _ in body.chunks():
        hashed.update(chunk)
    return "bytes", media_type, hashed.digest()


def of_fields(encoded: bytes) -> object:
    """A query or a form. Only the order of one name's values counts."""
    return _fields(encoded, _MAX_STRAYS)


def _fields(encoded: bytes, max_strays: int) -> object:
    if encoded.count(b"&") > MAX_FIELDS:
        return encoded
    fields = [field.split(b"=", 1) for field in encoded.replace(b"+", b" ").split(b"&")]
    if _PERCENT in encoded:
        if encoded.count(b"\\") > max_strays:
            return encoded
        try:
            fields = [[_unescape(part) for part in field] for field in fields]
        except UnicodeDecodeError:  # a % that starts no escape, and stands for itself
            del fields
            mended, strays = _STRAY_PERCENT.subn(b"%25", encoded, max_strays)
            return _fields(mended, max_strays) if strays < max_strays else encoded
    fields.sort(key=_by_name)
    return fields


def _unescape(part: bytes) -> bytes:
    if _PERCENT not in part:
        return part
    # As Python's own escapes, which C decodes. urllib's unquote takes sixty times the input's size.
    return (
        part.replace(b"\\", b"\\\\")
        .replace(b"%", b"\\x")
        .decode("unicode_escape")
        .encode("latin-1")
    )


def _parts(content_type: bytes, body: Spool, header_room: float) -> list[tuple[bytes, bytes]]:
    """Each part's name and digest. The boundary, which a client makes anew, is left out."""
    parts: list[tuple[bytes, bytes]] = []
    headers: list[tuple[bytes, bytes]] = []
    name, value, content, complete = bytearray(), bytearray(), hashlib.sha256(), False

    def on_header_end() -> None:
        nonlocal header_room
        if (header_room := header_room - len(name) - len(value) - 32) < 0:
            raise ValueError("too many headers")
        headers.append((bytes(name).lower(), bytes(value)))
        name.clear()
        value.clear()

    def on_part_end() -> None:
        nonlocal content
        if len(parts) >= MAX_FIELDS:
            raise ValueError("too many parts")
        _, disposition = parse_options_header(dict(headers).get(b"content-disposition"))
        whole = _pack((sorted(headers, key=_by_name), content.digest()))
        parts.append((disposition.get(b"name", b""), hashlib.sha256(whole).digest()))
        headers.clear()
        content = hashlib.sha256()

    def on_end() -> None:
        nonlocal complete
        complete = True

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise ValueError("no boundary")
    parser = MultipartParser(
        boundary,
        {
            "on_header_field": lambda data, start, end: name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: value.extend(data[start:end]),
            "on_header_end": on_header_end,
            "on_part_data": lambda data, start, end: content.update(data[start:end]),
            "on_part_end": on_part_end,
            "on_end": on_end,
        },
    )
    for chunk, _ in body.chunks():
        parser.write(chunk)
    if not complete:
        raise ValueError("no closing boundary")
    return sorted(parts, key=_by_name)
