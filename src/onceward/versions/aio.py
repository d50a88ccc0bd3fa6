"""The async twins, which `onceward.aio` exports. A sync db or engine is served from threads."""

from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Engine, Row, Table
from sqlalchemy.ext.asyncio import AsyncEngine

from onceward.runtime.flow import arun
from onceward.storage.sql.adapters import AsyncDb
from onceward.versions import calls, inserts, upserts
from onceward.versions.changes import ANY, Expected
from onceward.versions.machines import Machine
from onceward.versions.stamps import VersionOption
from onceward.versions.targets import Values, target_of
from onceward.versions.updates import DEFAULT_ATTEMPTS, DEFAULT_LOCK_AFTER, VersionedUpdate


async def insert_once(db: AsyncDb, table: Table | type, values: Values) -> bool:
    """See `onceward.versions.insert_once`."""
    return await calls.awaited(inserts.insert_once, db, target_of(table), values)


async def upsert(
    db: AsyncDb, table: Table | type, values: Values, *, version: VersionOption = None
) -> bool:
    """See `onceward.versions.upsert`."""
    return await calls.awaited(upserts.upsert, db, target_of(table), values, version)


class StateMachine(Machine):
    """See `onceward.versions.StateMachine`."""

    async def advance(
        self,
        db: AsyncDb,
        where: Values,
        to: Any,
        values: Values | None = None,
        *,
        version: VersionOption = None,
    ) -> bool:
        return await calls.awaited(self._advance, db, where, to, values, version)


async def update_versioned(
    engine: "Engine | AsyncEngine | AsyncDb",
    table: Table | type,
    where: Values,
    change: Callable[[Row[Any]], Values | Awaitable[Values]],
    *,
    version: str | None = None,
    expect: Expected = ANY,
    attempts: int = DEFAULT_ATTEMPTS,
    lock_after: int | None = DEFAULT_LOCK_AFTER,
) -> Any:
    """See `onceward.versions.update_versioned`. Here `change` may be async."""
    update = VersionedUpdate(target_of(table), where, change, version, expect)
    return await arun(calls.updating(update, engine, attempts, lock_after, awaited=True))
