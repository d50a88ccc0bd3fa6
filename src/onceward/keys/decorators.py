"""`@idempotent` and `@atomic`."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, Unpack

from onceward.errors import ConfigurationError
from onceward.keys.attempt import Attempt
from onceward.keys.claim import Claim
from onceward.keys.identity import Identity
from onceward.keys.leased import LeasedClaim, Leases
from onceward.keys.naming import full_name
from onceward.keys.policy import RETRY, Options, Policy
from onceward.keys.results import Results, needs_session
from onceward.keys.signature import KeySource, Signature
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.runtime.functions import refuse_coroutine, refuse_unwrappable
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store

P = ParamSpec("P")
R = TypeVar("R")
# From a call's identity and its `db` argument, to its claim and to that db if it is a Session.
_MakeClaim = Callable[[Identity, object], tuple[Claim, Any]]


def idempotent(
    store: "StoreLike | None" = None,
    *,
    key: KeySource,
    ignore: str | Iterable[str] = (),
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run the function at most once for each key, and replay its result to repeats.

    `key` names a parameter, or is a function of the arguments. The other arguments, but for
    those in `ignore`, must be equal on a repeat. Unless it has a `name`, so must the text, numbers
    and UUIDs that it captured as a closure. `store` defaults to $ONCEWARD_STORE.
    """
    given = None if store is None else open_store(store)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        guard = _Guard(function, key, ignore, options, takes_db=False)

        def checked(opened: Store) -> Store:
            if not guard.is_async:
                opened.require_sync(f"make {function.__qualname__} an async def")
            return opened

        fixed = given and checked(given)

        def claim(identity: Identity, _: object) -> tuple[Claim, None]:
            leases = (fixed or checked(open_store(None))).part(Leases)
            return LeasedClaim(leases, guard.policy, identity), None

        return guard.wrap(claim)

    return decorate


def atomic(
    *, key: KeySource, ignore: str | Iterable[str] = (), **options: Unpack[Options]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Keep the key in the same transaction as the function's writes: exactly one effect.

    The function's first argument is its caller's Session or Connection, and the caller commits.
    """
    from sqlalchemy.orm import Session

    from onceward.keys.savepoint import SavepointClaim
    from onceward.storage.sql.db import CallerTransaction

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        guard = _Guard(function, key, ignore, options, takes_db=True)

        def claim(identity: Identity, given: object) -> tuple[Claim, CallerTransaction | None]:
            db = CallerTransaction(given)
            if db.is_async and not guard.is_async:
                raise ConfigurationError(
                    f"{function.__qualname__} got an async db: make it an async def, "
                    "or call it through `await db.run_sync(...)`"
                )
            in_session = db if isinstance(db.blocking, Session) else None
            return SavepointClaim(db, guard.policy, identity), in_session

        return guard.wrap(claim)

    return decorate


class _Guard:
    def __init__(
        self,
        function: Callable[..., Any],
        key: KeySource,
        ignore: str | Iterable[str],
        options: Options,
        *,
        takes_db: bool,
    ) -> None:
        named = options.get("name") is not None
        _refuse_unfit(function, named=named)
        self._function = function
        self.is_async = inspect.iscoroutinefunction(function)
        self.policy = Policy(full_name(function), **options)
        if inspect.iscoroutinefunction(self.policy.on_unknown) and not self.is_async:
            raise ConfigurationError(
                f"on_unknown is an async def, but {function.__qualname__} is not: make them alike"
            )
        around = sys._getframe(2)
        self._signature = Signature(
            function, key, ignore, takes_db=takes_db, caller=None if named else around
        )
        # An annotation in quotes may name a class that is local to where the function stands.
        local = {} if around.f_locals is around.f_globals else around.f_locals
        self._results = Results(
            function, {k: v for k, v in local.items() if issubclass(type(v), type)}
        )

    def wrap(self, make_claim: _MakeClaim) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await arun(self._call(make_claim, args, kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            return run(self._call(make_claim, args, kwargs))

        return functools.wraps(self._function)(awaited if self.is_async else called)

    def _call(
        self,
        make_claim: _MakeClaim,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Flow[Any]:
        bound = self._signature.bind(args, kwargs)
        identity = self._signature.identify(self.policy.name, bound)
        claim, db = make_claim(identity, bound.arguments.get(self._signature.db_name or ""))
        session = db and db.blocking
        if identity.credentials:
            claim.compare = functools.partial(self._signature.compare, claim)
        if record := (yield from claim.acquire()):
            if db and needs_session(record.result):
                return (yield db.step(self._results.load, identity, record.result, session))
            return self._results.load(identity, record.result)

        attempt = Attempt(
            identity.name, identity, arguments=bound.arguments, unknown=claim.predecessor
        )
        try:
            with attempt:
                result = yield from claim.look_up(attempt)
                if result is RETRY:
                    handler = functools.partial(self._function, *args, **kwargs)
                    result = yield Step(handler, handler)
                elif result is None and not self._results.may_be_none():
                    raise ConfigurationError(
                        f"on_unknown returned None, which {self._function.__qualname__} never "
                        "does: return its result, or onceward.RETRY"
                    )
            refuse_coroutine(self._function, result)  # to call that done would be a silent zero
            if db and result is not None and (session.new or session.dirty):
                yield db.step(db.flush)  # a mapped object in the result needs its primary key
        except BaseException as error:
            yield from claim.raised(error)
            raise
        yield from claim.done(self._results.dump(identity, result, session))
        return result


def _refuse_unfit(function: Callable[..., Any], *, named: bool) -> None:
    refuse_unwrappable(function)
    if inspect.ismethod(function) and not named:
        raise ConfigurationError(
            "a bound method's keys would be shared by all instances: give it name="
        )
    if function.__qualname__.endswith("<lambda>") and not named:
        raise ConfigurationError("a lambda has no name to keep its keys under: give it name=")
