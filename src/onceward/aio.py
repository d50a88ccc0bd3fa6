"""The async twins of onceward's blocking calls."""

from onceward.flow import arun
from onceward.storage.urls import StoreLike, open_store

__all__ = ["migrate"]


async def migrate(store: "StoreLike | None" = None) -> None:
    """Make or upgrade onceward's tables. On Redis this does nothing."""
    await arun(open_store(store).migrate())
