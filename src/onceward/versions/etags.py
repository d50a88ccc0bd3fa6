"""Versions as HTTP has them: ETag and If-Match."""

import re

from onceward.errors import InvalidValue, VersionRequired
from onceward.versions.changes import ANY, AnyVersion

_OPAQUE = r"[\x21\x23-\x7e]*"
_TAG = re.compile(rf'(?:W/)?"({_OPAQUE})"')
# When they compress a response, nginx makes its tag weak, and Apache adds the coding to it.
_CODING = re.compile(r"-(?:gzip|br|zstd|deflate)$")


def etag(version: object) -> str:
    """The value for a response's ETag header."""
    if not re.fullmatch(_OPAQUE, text := str(version)):
        raise InvalidValue("an ETag can hold only visible ASCII characters, and no quote")
    return f'"{text}"'


def if_match(header: str | None) -> frozenset[str] | AnyVersion:
    """A request's If-Match header as `expect=`. Without one, this raises `VersionRequired`.

    Our tags name a version and not the response's bytes, so one still matches after a proxy has
    changed it for compression. A malformed tag matches nothing, and `*` matches any version.
    """
    if not (header := (header or "").strip()):
        raise VersionRequired("send the ETag that you read in an If-Match header")
    if header == "*":
        return ANY
    tags = _TAG.findall(header) if not _TAG.sub("", header).strip(", \t") else []
    return frozenset(form for tag in tags for form in (tag, _CODING.sub("", tag)))
