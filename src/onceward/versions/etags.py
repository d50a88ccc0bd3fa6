"""Versions as HTTP has them: ETag and If-Match."""

import re

from onceward.errors import InvalidValue, VersionRequired

_OPAQUE = r"[\x21\x23-\x7e]*"
_TAG = re.compile(rf'(W/)?"({_OPAQUE})"')


def etag(version: object) -> str:
    """The value for a response's ETag header."""
    if not re.fullmatch(_OPAQUE, text := str(version)):
        raise InvalidValue("an ETag can hold only visible ASCII characters, and no quote")
    return f'"{text}"'


def if_match(header: str | None) -> frozenset[str] | None:
    """A request's If-Match header as `expect=`. Without one, this raises `VersionRequired`.

    Comparison is strong, so a weak or malformed tag matches nothing. `*` matches any version.
    """
    if not (header := (header or "").strip()):
        raise VersionRequired("send the ETag that you read in an If-Match header")
    if header == "*":
        return None
    tags = _TAG.findall(header) if not _TAG.sub("", header).strip(", \t") else []
    return frozenset(tag for is_weak, tag in tags if not is_weak)
