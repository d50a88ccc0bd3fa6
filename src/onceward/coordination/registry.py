"""Chooses the `Backend` for a store."""

from typing import Any

from onceward.coordination.backends import Backend
from onceward.runtime.flow import Flow
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store
from onceward.storage.risks import Risks


class Client:
    """The base of `Lock`, `Sequence`, `Snowflake` and `Stock`, which opens their store."""

    is_async = False

    def __init__(self, store: "StoreLike | None", accepted: Risks) -> None:
        self._store = open_store(store)
        if not self.is_async:
            self._store.require_sync(f"use onceward.aio.{type(self).__name__}")
        self._backend = backend_of(self._store)
        self._accepted = accepted

    def _prepare(self) -> Flow[None]:
        return self._store.prepare(self._accepted)


def backend_of(store: Store) -> Backend:
    return store.part(_make_backend)


def _make_backend(store: Any) -> Backend:
    # These are imported late, because each kind of store needs its own libraries.
    if store.kind == "redis":
        from onceward.coordination.redis import RedisBackend

        return RedisBackend(store)
    from onceward.coordination.sql import SqlBackend

    return SqlBackend(store)
