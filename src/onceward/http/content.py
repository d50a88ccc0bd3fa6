"""Request bodies in a form that is the same when their content is."""

import functools
import hashlib
import re
from decimal import Decimal
from operator import itemgetter
from typing import Any

import msgspec
from python_multipart.multipart import MultipartParser, parse_options_header

from onceward.http.spool import Spool
from onceward.keys.fingerprint import DEEPEST, number_text

# Past these, and when it is malformed, a body is compared as bytes.
LARGEST_PARSED = 8 << 20
MOST_FIELDS = 10_000

_BACKSLASH = ord("\\")
# Not urllib's unquote, which takes sixty times the size of its input.
_ESCAPES = re.compile(rb"(?:%[0-9a-fA-F]{2})++")
_by_name = itemgetter(0)
_pack = msgspec.msgpack.Encoder().encode
_parse_json = msgspec.json.Decoder(
    float_hook=lambda text: msgspec.Raw(number_text(Decimal(text)))
).decode
_write_json = msgspec.json.Encoder(order="deterministic").encode


@functools.lru_cache(maxsize=64)
def _media_type(content_type: bytes) -> tuple[bytes, bool]:
    media_type = content_type.partition(b";")[0].strip().lower()
    return media_type, media_type.endswith((b"/json", b"+json"))


def of_body(content_type: bytes, body: Spool) -> tuple[object, ...]:
    media_type, is_json = _media_type(content_type)
    try:
        if is_json and body.size <= LARGEST_PARSED:
            return "json", media_type, _json(body.whole())
        if media_type == b"application/x-www-form-urlencoded" and body.size <= LARGEST_PARSED:
            return "form", of_fields(body.whole())
        if media_type == b"multipart/form-data":
            return "multipart", _parts(content_type, body)
    except (msgspec.DecodeError, ValueError, ArithmeticError, RecursionError):
        pass
    hashed = hashlib.sha256()
    for chunk, _ in body.chunks():
        hashed.update(chunk)
    return "bytes", media_type, hashed.digest()


def of_fields(encoded: bytes) -> object:
    """A query or a form. Only the order of one name's values counts."""
    if encoded.count(b"&") > MOST_FIELDS:
        return encoded
    fields = (field.replace(b"+", b" ").split(b"=", 1) for field in encoded.split(b"&"))
    return sorted(
        ([_ESCAPES.sub(_unescape, part) for part in field] for field in fields), key=_by_name
    )


def _unescape(run: re.Match[bytes]) -> bytes:
    return bytes.fromhex(run[0].replace(b"%", b"").decode())


def _json(text: bytes) -> bytes:
    tree = _parse_json(text)
    # A fixed limit: where RecursionError strikes depends on the stack, so a retry could differ.
    if len(text) > 2 * DEEPEST and text.count(b"[") + text.count(b"{") > DEEPEST:
        level = [tree]
        for _ in range(DEEPEST):
            level = [child for node in level for child in _children(node)]
        if level:
            raise ValueError("nested too deeply")
    written = _write_json(tree)
    # Parsers disagree on a name that is repeated. Ours drops one, and a colon with it.
    colons = text.count(b":")
    if _BACKSLASH in text:
        unescaped = text.replace(b"\\\\", b"").lower()
        colons += unescaped.count(b"\\u003a")
    if written.count(b":") != colons:
        raise ValueError("a name is repeated")
    return written


def _children(node: Any) -> Any:
    return node.values() if type(node) is dict else node if type(node) is list else ()


def _parts(content_type: bytes, body: Spool) -> list[tuple[bytes, bytes]]:
    """Each part's name and digest. The boundary, which a client makes anew, is left out."""
    parts: list[tuple[bytes, bytes]] = []
    headers: list[tuple[bytes, bytes]] = []
    name, value, content, complete = bytearray(), bytearray(), hashlib.sha256(), False

    def on_header_end() -> None:
        headers.append((bytes(name).lower(), bytes(value)))
        name.clear()
        value.clear()

    def on_part_end() -> None:
        nonlocal content
        if len(parts) >= MOST_FIELDS:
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
