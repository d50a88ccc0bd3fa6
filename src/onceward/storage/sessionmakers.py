"""A user's sessionmaker, and the store that goes with it."""

from typing import Any

from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

from onceward.errors import ConfigurationError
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


def maker_for(store: SqlStore, maker: Maker | None) -> Maker:
    if maker and isinstance(maker, async_sessionmaker) != store.is_async:
        raise ConfigurationError("session and store must both be async, or both be sync")
    # An expired attribute cannot be loaded without an await.
    return maker or (
        async_sessionmaker(expire_on_commit=False) if store.is_async else sessionmaker()
    )
