"""From a user's `db` or engine to the code that serves both twins."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError
from onceward.runtime.flow import Flow
from onceward.storage.sql.adapters import blocking_transaction_of, is_db, transaction_of
from onceward.storage.sql.transactions import CallerTransaction
from onceward.versions.updates import VersionedUpdate


def blocking(work: Callable[..., bool], db: object, *args: Any) -> bool:
    if isinstance(db, Connection | Session):
        return work(db, *args)
    given = blocking_transaction_of(db)
    return given.call(_on, given, work, *args)


async def awaited(work: Callable[..., bool], db: object, *args: Any) -> bool:
    given = transaction_of(db)
    return await given.awaited(_on, given, work, *args)


def _on(db: CallerTransaction, work: Callable[..., bool], *args: Any) -> bool:
    return work(db.for_sqlalchemy(), *args)


def updating(
    update: VersionedUpdate, given: object, attempts: int, lock_after: int | None, *, awaited: bool
) -> Flow[Any]:
    if isinstance(given, Engine):
        return update.on(given, attempts, lock_after)
    if isinstance(given, AsyncEngine) and awaited:
        return update.on(given.sync_engine, attempts, lock_after)
    if isinstance(given, AsyncEngine):
        raise ConfigurationError("the engine is async: await the twin in onceward.aio")
    if not is_db(given):
        raise ConfigurationError(
            f"give a SQLAlchemy engine, Session or Connection, or a connection of Django, psycopg "
            f"or asyncpg, not {type(given).__name__}"
        )
    return update.within((transaction_of if awaited else blocking_transaction_of)(given), attempts)
