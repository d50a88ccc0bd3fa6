"""All that relies on private names of Django's requests and responses.

Django has no public way to ask whether a body was read, to put one back, or to change what a
response closes. `check` tries each name, so that a rename stops the middleware from starting.
"""

import hashlib
import io
from collections.abc import Callable
from typing import Any

import msgspec
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpResponse

from onceward.errors import ConfigurationError
from onceward.http import environ
from onceward.http.content import Spool
from onceward.http.responses import Refusal
from onceward.http.rules import Rules
from onceward.storage.sql.internals import private


def check() -> None:
    request = WSGIRequest({"REQUEST_METHOD": "POST", "wsgi.input": io.BytesIO()})
    _ = request.body, request.FILES  # each sets its private attribute
    for name in ("_body", "_files", "_stream", "_read_started"):
        private(request, name)
    closers_of(HttpResponse())


def closers_of(response: object) -> list[Callable[[], object]]:
    """Return the list of the functions that the response calls when it is closed."""
    return private(response, "_resource_closers")  # type: ignore[no-any-return]


def take_body(request: Any, rules: Rules) -> Spool:
    """Read the body, and leave it for the view to read again.

    `request.body` would hold an upload in memory, and refuse one over 2.5 MB.
    """
    if hasattr(request, "_body"):
        if len(request.body) > rules.max_body:
            raise rules.too_large()
        return Spool(request.body)
    was_read = request._read_started
    if was_read and request.content_type == "multipart/form-data" and hasattr(request, "_files"):
        return _parsed_form(request)
    length = environ.declared_length(request.META)
    try:
        body = environ.spool(request.read, length, rules)
    except Refusal:
        if not was_read:
            raise
    else:
        if length is not None or body.size or not was_read:
            request._onceward_body = body  # its file lasts as long as the request
            request._read_started = False
            rewind_body(request)
            return body
    raise ConfigurationError(
        "a middleware in front of IdempotencyMiddleware has used up the request's stream, so "
        "repeats cannot be compared: put that one behind it, or have it read request.body"
    )


def rewind_body(request: Any) -> None:
    body = getattr(request, "_onceward_body", None)
    is_parsed = hasattr(request, "_files") and request._read_started
    if not body or hasattr(request, "_body") or is_parsed:
        return
    request._stream, request._read_started = body.reader(), False
    if body.size and "wsgi.input" in request.META:
        request.META["wsgi.input"] = request._stream


def _parsed_form(request: Any) -> Spool:
    """Return the parsed form as a body, since an earlier middleware has read request.POST."""
    files = {name: list(map(_describe, uploads)) for name, uploads in request.FILES.lists()}
    return Spool(msgspec.msgpack.encode((sorted(request.POST.lists()), sorted(files.items()))))


def _describe(upload: Any) -> tuple[str, str, bytes]:
    hashed, position = hashlib.sha256(), upload.tell()
    for chunk in upload.chunks():
        hashed.update(chunk)
    upload.seek(position)
    return upload.name, upload.content_type, hashed.digest()
