"""`@atomic` for functions that write through Django's ORM."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import async_to_sync, sync_to_async
from django.db import DEFAULT_DB_ALIAS

from onceward.keys.atomic_claims import SavepointClaim, TransactionClaim
from onceward.keys.claim import Claim
from onceward.keys.decorators import KeyedFunction
from onceward.keys.identity import Identity
from onceward.keys.policy import DEFAULT_TTL, DEFAULT_WAIT, OnUnknown, Options, Policy
from onceward.keys.signature import KeySource
from onceward.runtime.durations import Duration
from onceward.runtime.flow import run
from onceward.storage.sql.adapters.django import DjangoBlock, of_alias
from onceward.storage.sql.transactions import CallerTransaction

P = ParamSpec("P")
R = TypeVar("R")


def atomic(
    *,
    key: KeySource,
    using: str = DEFAULT_DB_ALIAS,
    ignore: str | Iterable[str] = (),
    name: str | None = None,
    ttl: Duration | None = DEFAULT_TTL,
    wait: Duration = DEFAULT_WAIT,
    on_unknown: OnUnknown = "hold",
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Keep the key in the same transaction as the function's ORM writes: exactly one effect.

    Inside `transaction.atomic()` it commits with that block, and otherwise when it returns.
    `using` is the database's alias. The other options are those of `onceward.atomic`.
    """
    options = Options(name=name, ttl=ttl, wait=wait, on_unknown=on_unknown)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        keyed = KeyedFunction(function, key, ignore, options, takes_db=False)

        def claim(
            policy: Policy, identity: Identity, _: dict[str, Any]
        ) -> tuple[Claim, CallerTransaction]:
            if (db := of_alias(using)).wrapper.in_atomic_block:
                return SavepointClaim(db, policy, identity), db
            block = functools.partial(DjangoBlock, using, identity.name)
            return TransactionClaim(block, policy, identity, identity.name), db

        if not inspect.iscoroutinefunction(function):
            return keyed.wrap(claim)

        @functools.wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            # A transaction belongs to one thread, to which Django brings the function's queries.
            flow = keyed.call(claim, args, kwargs, async_to_sync)
            return await sync_to_async(run)(flow)

        return awaited  # type: ignore[return-value]

    return decorate
