"""Naming a test's transaction, where onceward cannot find it by itself."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from onceward.errors import ConfigurationError
from onceward.storage import fixtures
from onceward.storage.fixture_transactions import prepare

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session


@contextlib.contextmanager
def join_transaction(
    db: "Connection | AsyncConnection | Session | AsyncSession",
) -> Iterator[None]:
    """Have all keys in this block roll back with the open transaction of a test's connection.

    `db` is that SQLAlchemy connection, or a session that is bound to it.
    """
    fixture = fixtures.fixture_of(db)
    if not (fixture and fixture.is_temporary):
        raise ConfigurationError(
            "join_transaction takes a SQLAlchemy connection on which begin() has been called, or a "
            f"session that is bound to one, and this {type(db).__name__} is neither"
        )
    prepare(fixture)
    fixtures.joined.append(fixture)
    try:
        yield
    finally:
        fixtures.joined.remove(fixture)
