"""What a handler can learn about the attempt that it is running in."""

import contextvars
import os
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any

from onceward.errors import OutsideAttempt
from onceward.keys.identity import Identity, digest, key_bytes
from onceward.keys.records import Record
from onceward.runtime.flow import restore

_current: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("onceward_attempt")


class Attempt:
    """One run of a guarded function or request."""

    __slots__ = ("_id", "_reset", "_unknown", "arguments", "key", "name", "request")

    def __init__(
        self,
        name: str,
        identity: Identity | None,
        *,
        arguments: Mapping[str, Any] = MappingProxyType({}),
        request: Any = None,
        unknown: Record | None = None,
    ) -> None:
        self.name = name
        self.key = identity.key if identity else None
        """The key as text; None in a request that has none."""
        self.arguments = arguments
        """A function's arguments, by parameter name."""
        self.request = request
        """A request's ASGI scope, WSGI environ or Django request."""
        self._id = identity.id if identity else None
        self._unknown = unknown

    @property
    def error(self) -> str | None:
        """How the earlier attempt became unknown, if this one follows such an attempt."""
        return self._unknown.cause if self._unknown else None

    @property
    def earlier_start(self) -> datetime | None:
        """When that earlier attempt started."""
        return datetime.fromtimestamp(self._unknown.started_at, UTC) if self._unknown else None

    def derive(self, label: str) -> str:
        """Return a UUID for a downstream call, which is the same on each attempt with this key."""
        self._id = self._id or os.urandom(16)
        seed = digest("derive", self._id, key_bytes(label, "the label"))
        return str(uuid.UUID(bytes=seed, version=4))

    def __enter__(self) -> None:
        self._reset = _current.set(self)

    def __exit__(self, *_: object) -> None:
        restore(self._reset)

    def __repr__(self) -> str:
        return f"<Attempt {self.name} {self.key!r}>"


def current() -> Attempt:
    """Return the innermost attempt that is running."""
    try:
        return _current.get()
    except LookupError:
        raise OutsideAttempt(
            "current() works only inside @idempotent, @atomic, or a request that "
            "IdempotencyMiddleware guards"
        ) from None
