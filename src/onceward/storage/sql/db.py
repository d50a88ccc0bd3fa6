"""A caller's `db`: a Session or a Connection, sync or async, behind one face."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import greenlet_spawn

from onceward.errors import ConfigurationError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.flow import Step
from onceward.storage.sql import dialects, engines
from onceward.storage.sql.store import store_of_engine

KINDS = (Session, Connection, AsyncSession, AsyncConnection, scoped_session, async_scoped_session)


def step_on(engine: Engine, work: Callable[..., Any], *args: Any) -> Step:
    """Run blocking code that uses this engine, or the sync face of an async one."""
    awaited = (
        greenlet_spawn if engine.dialect.is_async else functools.partial(_off_the_loop, engine)
    )
    return Step(work, functools.partial(awaited, work), args)


async def _off_the_loop(engine: Engine | None, work: Callable[..., Any], *args: Any) -> Any:
    if engine and engines.is_in_memory(engine.url):  # whose connection may belong to this thread
        return work(*args)
    return await background.to_the_end(background.in_thread(lambda: work(*args)))


class CallerTransaction:
    def __init__(self, given: object) -> None:
        if not isinstance(given, KINDS):
            raise ConfigurationError(
                f"db must be a SQLAlchemy Session or Connection, not {type(given).__name__}"
            )
        if isinstance(given, scoped_session | async_scoped_session):
            given = given()
        self.is_async = not isinstance(given, Session | Connection)
        self.blocking: Session | Connection = (
            getattr(given, "sync_session", None) or getattr(given, "sync_connection", given)  # type: ignore[assignment]
        )

    def step(self, work: Callable[..., Any], *args: Any) -> Step:
        """Run blocking code that uses this db."""
        return Step(work, functools.partial(self.awaited, work), args)

    async def awaited(self, work: Callable[..., Any], *args: Any) -> Any:
        if self.is_async:
            return await greenlet_spawn(work, *args)
        is_bound = isinstance(self.blocking, Connection) or self.blocking.bind
        return await _off_the_loop(self.engine if is_bound else None, work, *args)

    @property
    def engine(self) -> Engine:
        if isinstance(self.blocking, Connection):
            return self.blocking.engine
        try:
            return self.blocking.get_bind().engine
        except exc.UnboundExecutionError:
            raise ConfigurationError(
                "this Session has no default bind, so the key has no database: give it one"
            ) from None

    def connection(self) -> Connection:
        dialects.family(self.engine.dialect)
        return self.blocking.connection() if isinstance(self.blocking, Session) else self.blocking

    def flush(self) -> None:
        if isinstance(self.blocking, Session):
            self.blocking.flush()

    def savepoint(self) -> Any:
        savepoint = self.blocking.begin_nested()
        if isinstance(self.blocking, Session):
            self.blocking.connection()  # a session sends SAVEPOINT only when it is next used
        return savepoint

    def holds(self, savepoint: Any) -> bool:
        """Whether the savepoint is still there to roll back to, even after a failed flush."""
        if isinstance(self.blocking, Connection):
            return bool(savepoint.is_active)
        inner = self.blocking.get_nested_transaction()
        while inner is not None and inner is not savepoint:
            inner = inner.parent
        return inner is savepoint

    def invalidate(self) -> None:
        """Make the open transaction fail at its commit."""
        if self.blocking.in_transaction():
            with contextlib.suppress(exc.SQLAlchemyError):  # then it is spoilt already
                self.connection().invalidate()

    def unavailable(self, cause: BaseException) -> StoreUnavailable:
        return store_of_engine(self.engine).unavailable(cause)
