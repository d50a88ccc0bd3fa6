"""Chooses the idempotency key of each request."""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from onceward.errors import BodyConsumed, ConfigurationError, InvalidKey
from onceward.http import content
from onceward.http.client.bodies import BufferedBody
from onceward.http.content import Spool
from onceward.http.credentials import is_credential, is_custom
from onceward.http.rules import MAX_KEY_LENGTH, tokens
from onceward.keys.identity import digest, key_bytes
from onceward.retry.calls import CallAttempt, Operation, Work, current_attempt
from onceward.runtime.flow import Flow

# A request's metadata has this entry. It holds the header's name, and for each key its path and the
# original key that it was derived from.
_METADATA_ENTRY = "onceward_keys"
# Both libraries join repeated headers with commas.
_SET_COOKIE = re.compile(r"(?:^|,)\s*([^=;,\s]+)=")


def key_of(outcome: Any) -> str | None:
    """Return the key with which to send a request again, given its response or its exception."""
    with contextlib.suppress(AttributeError, KeyError, RuntimeError):  # no request, or no key
        header, known = _metadata(outcome.request)[_METADATA_ENTRY]
        key = _text(outcome.request.headers[header])
        return str(known[key][1]) if key in known else key
    return None


class KeyAssigner:
    def __init__(self, new_key: Callable[[], object], methods: Iterable[str], header: str) -> None:
        if not callable(new_key):
            raise ConfigurationError("new_key must be a function that returns a key")
        (self.header,) = tokens("header", [header])
        self._methods = frozenset(method.upper() for method in tokens("methods", methods))
        self._new_key = new_key

    def assign(self, request: Any, body: bytes | BufferedBody) -> Flow[Operation | None]:
        """Set the request's key. Inside `@retrying`, return the operation that holds it."""
        operation = None
        metadata, path = _metadata(request), urlsplit(str(request.url)).path.rstrip("/")
        _, known = metadata.get(_METADATA_ENTRY, (None, {}))
        if self.header in request.headers:
            key = first = _text(request.headers[self.header])
            used_for, first = known.get(key, (path, first))
            if used_for != path:  # a server that redirects a key counts it as used
                key = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{key} {path}"))
                request.headers[self.header] = key
        elif request.method in self._methods:
            if attempt := current_attempt():
                operation = yield from self._start(attempt, request, path, body)
            made = operation.call.key if operation else self._new_key()
            key = first = request.headers[self.header] = _sendable(made)
        else:
            return None
        known = (known if first in known else {}) | {key: (path, first)}
        metadata[_METADATA_ENTRY] = [self.header, known]
        return operation

    def _start(
        self, attempt: CallAttempt, request: Any, path: str, body: bytes | BufferedBody
    ) -> Flow[Operation]:
        whole = (yield from body.read_ahead()) if isinstance(body, BufferedBody) else Spool(body)
        url, fields = urlsplit(str(request.url)), request.headers
        parsed = content.of_body(_text(fields.get("content-type", "")).encode(), whole)
        operation = attempt.operation(
            (request.method, path),
            Work(digest(url.netloc, url.query, parsed), frozenset(_sender_digests(fields))),
            f"this {request.method} stands where another attempt of the @retrying function around "
            "it sent a different one, whose key it cannot have. Give the request an explicit key, "
            f"in its {self.header} header",
        )
        if isinstance(body, BufferedBody) and whole.size < operation.call.body_size:
            operation.end(has_succeeded=False)
            raise BodyConsumed(
                "an earlier attempt of @retrying has read this request's file or iterator, so it "
                "would be sent short: open or rewind it inside the retried function"
            )
        operation.call.body_size = whole.size
        return operation


def end_operation(operation: Operation, response: Any) -> None:
    """End an operation with the response that it got."""
    # A cookie that the response sets comes back on the next attempt, which is still a repeat.
    names = _SET_COOKIE.findall(response.headers.get("set-cookie", ""))
    operation.may_change.update(f"cookie {name}" for name in names)
    operation.end(has_succeeded=response.status_code < 400)


def _metadata(request: Any) -> Any:
    """Return the metadata that a redirect's request inherits, in httpx or in requests."""
    return request.extensions if hasattr(request, "extensions") else request.hooks


def _sender_digests(fields: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    """Yield digests of the headers and cookies that tell who sends the request."""
    for given, value in fields.items():
        name = _text(given).lower()
        if name == "cookie":
            for cookie in _text(value).split(";"):
                yield f"cookie {cookie.partition('=')[0].strip()}", digest(cookie.strip())
        elif is_credential(name.encode()) or is_custom(name.encode()):
            yield name, digest(_text(value))


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _sendable(made: object) -> str:
    key = _text(key_bytes(made, "what new_key returned"))
    if not (key.isascii() and key.isprintable() and len(key) <= MAX_KEY_LENGTH):
        raise InvalidKey(f"new_key must return up to {MAX_KEY_LENGTH} printable ASCII characters")
    return key
