"""Chooses the implementation of `Records` for a store."""

from onceward.keys.records import Records
from onceward.storage.base import Store


def records_of(store: Store) -> Records:
    # The imports are late, because each kind of store loads its own libraries.
    if store.kind == "redis":
        from onceward.keys.redis import RedisRecords

        return store.part(RedisRecords)  # type: ignore[arg-type]
    from onceward.keys.sql import SqlRecords

    return store.part(SqlRecords)
