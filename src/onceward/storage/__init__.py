"""Stores: their URLs, connections and tables. Drivers are imported only when a store needs them."""

from onceward.runtime.flow import run
from onceward.storage.registry import StoreLike, open_store, upgrade

__all__ = ["StoreLike", "include_name", "migrate"]


def migrate(store: "StoreLike | None" = None) -> None:
    """Make or upgrade onceward's tables. On Redis, keep 0.5.0's unknown keys from expiring."""
    opened = open_store(store)
    opened.require_sync("await onceward.aio.migrate(store)")
    run(upgrade(opened))


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Alembic's `include_name` hook, for an `env.py` that turns onceward's plugin off."""
    return not (type_ == "table" and (name or "").startswith("onceward_"))
