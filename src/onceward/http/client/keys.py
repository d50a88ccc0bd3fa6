"""Which key a request gets."""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from onceward.errors import BodyConsumed, ConfigurationError, InvalidKey
from onceward.http import content
from onceward.http.client.bodies import Recording
from onceward.http.credentials import is_credential, is_custom
from onceward.http.rules import MAX_KEY_LENGTH, tokens
from onceward.http.spool import Spool
from onceward.keys.identity import digest, key_bytes
from onceward.retry.calls import Operation, Run, Work, current_run
from onceward.runtime.flow import Flow

# In the notes on a request: the header, and for each key its path and the key that it came from.
_NOTE = "onceward_keys"
# Both libraries join repeated headers with commas.
_SET_COOKIE = re.compile(r"(?:^|,)\s*([^=;,\s]+)=")


def key_of(outcome: Any) -> str | None:
    """The key to send a request again with, from its response or its exception."""
    with contextlib.suppress(AttributeError, KeyError, RuntimeError):  # no request, or no key
        header, known = _notes(outcome.request)[_NOTE]
        key = _text(outcome.request.headers[header])
        return str(known[key][1]) if key in known else key
    return None


class Keys:
    def __init__(self, new_key: Callable[[], object], methods: Iterable[str], header: str) -> None:
        if not callable(new_key):
            raise ConfigurationError("new_key must be a function that returns a key")
        (self.header,) = tokens("header", [header])
        self._methods = frozenset(method.upper() for method in tokens("methods", methods))
        self._new_key = new_key

    def give(self, request: Any, body: bytes | Recording) -> Flow[Operation | None]:
        """Set the request's key. Inside `@retrying`, return the operation that holds it."""
        operation = None
        notes, path = _notes(request), urlsplit(str(request.url)).path.rstrip("/")
        _, known = notes.get(_NOTE, (None, {}))
        if self.header in request.headers:
            key = first = _text(request.headers[self.header])
            used_for, first = known.get(key, (path, first))
            if used_for != path:  # a server that redirects a key counts it as used
                key = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{key} {path}"))
                request.headers[self.header] = key
        elif request.method in self._methods:
            if run := current_run():
                operation = yield from self._start(run, request, path, body)
            made = operation.call.key if operation else self._new_key()
            key = first = request.headers[self.header] = _sendable(made)
        else:
            return None
        notes[_NOTE] = [self.header, (known if first in known else {}) | {key: (path, first)}]
        return operation

    def _start(self, run: Run, request: Any, path: str, body: bytes | Recording) -> Flow[Operation]:
        whole = (yield from body.read_ahead()) if isinstance(body, Recording) else Spool(body)
        url, fields = urlsplit(str(request.url)), request.headers
        parsed = content.of_body(_text(fields.get("content-type", "")).encode(), whole)
        operation = run.operation(
            (request.method, path),
            Work(digest(url.netloc, url.query, parsed), frozenset(_sender(fields))),
            f"this {request.method} stands where another attempt of the @retrying function around "
            "it sent a different one, whose key it cannot have. Give the request an explicit key, "
            f"in its {self.header} header",
        )
        if isinstance(body, Recording) and whole.size < operation.call.body_size:
            operation.end(has_succeeded=False)
            raise BodyConsumed(
                "an earlier attempt of @retrying has read this request's file or iterator, so it "
                "would be sent short: open or rewind it inside the retried function"
            )
        operation.call.body_size = whole.size
        return operation


def conclude(operation: Operation, response: Any) -> None:
    """End an operation with its response."""
    # A cookie that the response sets comes back on the next attempt, which is still a repeat.
    names = _SET_COOKIE.findall(response.headers.get("set-cookie", ""))
    operation.may_change.update(f"cookie {name}" for name in names)
    operation.end(has_succeeded=response.status_code < 400)


def _notes(request: Any) -> Any:
    """What the request of a redirect inherits, in httpx or in requests."""
    return request.extensions if hasattr(request, "extensions") else request.hooks


def _sender(fields: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    for given, value in fields.items():
        name = _text(given).lower()
        if name == "cookie":
            for crumb in _text(value).split(";"):
                yield f"cookie {crumb.partition('=')[0].strip()}", digest(crumb.strip())
        elif is_credential(name.encode()) or is_custom(name.encode()):
            yield name, digest(_text(value))


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _sendable(made: object) -> str:
    key = _text(key_bytes(made, "what new_key returned"))
    if not (key.isascii() and key.isprintable() and len(key) <= MAX_KEY_LENGTH):
        raise InvalidKey(f"new_key must return up to {MAX_KEY_LENGTH} printable ASCII characters")
    return key
