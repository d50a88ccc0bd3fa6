"""Reading a Django request's body, and leaving it for the view to read."""

import hashlib
from typing import Any

import msgspec

from onceward.errors import ConfigurationError
from onceward.http import environ
from onceward.http.responses import Refusal
from onceward.http.rules import Rules
from onceward.http.spool import Spool

# Django has no public way to ask whether a body was read, or to put one back.


def take(request: Any, rules: Rules) -> Spool:
    """Not by `request.body`, which holds an upload in memory and refuses one over 2.5 MB."""
    if hasattr(request, "_body"):
        if len(request._body) > rules.max_body:
            raise rules.too_large()
        return Spool(request._body)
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
            rewind(request)
            return body
    raise ConfigurationError(
        "a middleware in front of IdempotencyMiddleware has used up the request's stream, so "
        "repeats cannot be compared: put that one behind it, or have it read request.body"
    )


def rewind(request: Any) -> None:
    body = getattr(request, "_onceward_body", None)
    is_parsed = hasattr(request, "_files") and request._read_started
    if not body or hasattr(request, "_body") or is_parsed:
        return
    request._stream, request._read_started = body.reader(), False
    if body.size and "wsgi.input" in request.META:
        request.META["wsgi.input"] = request._stream


def _parsed_form(request: Any) -> Spool:
    """What is left to compare when an earlier middleware has looked at request.POST."""
    files = {name: list(map(_describe, uploads)) for name, uploads in request.FILES.lists()}
    return Spool(msgspec.msgpack.encode((sorted(request.POST.lists()), sorted(files.items()))))


def _describe(upload: Any) -> tuple[str, str, bytes]:
    hashed, position = hashlib.sha256(), upload.tell()
    for chunk in upload.chunks():
        hashed.update(chunk)
    upload.seek(position)
    return upload.name, upload.content_type, hashed.digest()
