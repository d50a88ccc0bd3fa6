"""The async twins of onceward's blocking calls."""

import importlib
from typing import TYPE_CHECKING

from onceward.coordination.aio import Lock, Sequence, Snowflake, Stock
from onceward.flow import arun
from onceward.storage.urls import StoreLike, open_store

if TYPE_CHECKING:
    from onceward.versions.aio import StateMachine, insert_once, update_versioned, upsert
    from onceward.versions.search_aio import create_once, update_document

__all__ = [
    "Lock",
    "Sequence",
    "Snowflake",
    "StateMachine",
    "Stock",
    "create_once",
    "insert_once",
    "migrate",
    "update_document",
    "update_versioned",
    "upsert",
]


async def migrate(store: "StoreLike | None" = None) -> None:
    """Make or upgrade onceward's tables. On Redis this does nothing."""
    await arun(open_store(store).migrate())


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loaded at first use, so that a Redis user loads no SQLAlchemy."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "search_aio" if name in ("create_once", "update_document") else "aio"
        return globals().setdefault(
            name, getattr(importlib.import_module(f"onceward.versions.{home}"), name)
        )
