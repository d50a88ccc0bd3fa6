"""A user's sessionmaker or our default one, and the store that goes with it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from onceward.errors import ConfigurationError
from onceward.storage import fixtures
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store
from onceward.storage.sql.engines import database_of
from onceward.storage.sql.store import SqlStore

Maker = sessionmaker[Any] | async_sessionmaker[Any]


def store_with(maker: Maker | None, store: "StoreLike | None") -> Store:
    """Return the store of the sessionmaker's engine, which must be the database that was named."""
    if not isinstance(maker, sessionmaker | async_sessionmaker | None):
        raise ConfigurationError(
            f"session takes a sessionmaker or an async_sessionmaker, not {type(maker).__name__}"
        )
    bind = maker.kw.get("bind") if maker else None
    if fixture := fixtures.in_transaction(bind):  # which stands in for the store during one test
        bind, store = None, fixture.bind.engine if store is None else store
    named = open_store(bind if store is None else store)
    if not (maker and isinstance(named, SqlStore)):
        return named
    bound = named if bind is None else open_store(bind)
    assert isinstance(bound, SqlStore)
    if database_of(named.url) != database_of(bound.url):
        raise ConfigurationError(
            f"session is bound to {bound.label}, but the store is {named.label}: "
            "they must be one database"
        )
    return bound


def maker_for(store: SqlStore, maker: Maker | None) -> Callable[..., Any]:
    if maker and isinstance(maker, async_sessionmaker) != store.is_async:
        raise ConfigurationError("session and store must both be async, or both be sync")
    is_async = store.is_async
    # SQLModel's engines are SQLAlchemy's own, and its models may be imported only after this.
    return maker or (lambda **more: _default_maker(is_async, "sqlmodel" in sys.modules)(**more))


@functools.cache
def _default_maker(is_async: bool, has_sqlmodel: bool) -> Maker:
    kind: Any = AsyncSession if is_async else Session
    if has_sqlmodel:
        kind = _sqlmodel_session(is_async)
    if is_async:  # an expired attribute cannot be loaded without an await
        return async_sessionmaker(class_=kind, expire_on_commit=False)
    return sessionmaker(class_=kind)


def _sqlmodel_session(is_async: bool) -> type:
    """Return SQLModel's class, less its warnings against methods that SQLAlchemy's users call."""
    import sqlmodel
    from sqlmodel.ext.asyncio import session

    if is_async:
        return type("AsyncSession", (session.AsyncSession,), {"execute": AsyncSession.execute})
    usual = {"execute": Session.execute, "query": Session.query}
    return type("Session", (sqlmodel.Session,), usual)
