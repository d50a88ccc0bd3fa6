"""From a user's arguments to the flow that serves both twins."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError
from onceward.runtime.flow import Flow
from onceward.storage.sql.db import KINDS, CallerTransaction
from onceward.versions.updates import VersionedUpdate


def blocking(db: object) -> Session | Connection:
    if isinstance(db, (Connection, Session)):
        return db
    if (given := CallerTransaction(db)).is_async:
        raise ConfigurationError("db is async: await the twin in onceward.aio")
    return given.blocking


async def awaited(work: Callable[..., bool], db: object, *args: Any) -> bool:
    given = CallerTransaction(db)
    return await given.awaited(work, given.blocking, *args)  # type: ignore[no-any-return]


def updating(
    update: VersionedUpdate, given: object, attempts: int, lock_after: int | None, *, awaited: bool
) -> Flow[Any]:
    if isinstance(given, Engine):
        return update.on(given, attempts, lock_after)
    if isinstance(given, AsyncEngine) and awaited:
        return update.on(given.sync_engine, attempts, lock_after)
    if isinstance(given, AsyncEngine):
        raise ConfigurationError("the engine is async: await the twin in onceward.aio")
    if not isinstance(given, KINDS):
        raise ConfigurationError(
            f"give a SQLAlchemy engine, Session or Connection, not {type(given).__name__}"
        )
    return update.within(CallerTransaction(given if awaited else blocking(given)), attempts)
