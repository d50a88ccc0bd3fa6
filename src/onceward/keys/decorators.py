"""`@idempotent` and `@atomic`."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from onceward.errors import ConfigurationError
from onceward.keys import leased_calls
from onceward.keys.attempt import Attempt
from onceward.keys.claim import Claim
from onceward.keys.identity import Identity
from onceward.keys.leased import Leases
from onceward.keys.policy import (
    DEFAULT_LEASE,
    DEFAULT_TTL,
    DEFAULT_WAIT,
    RETRY,
    OnUnknown,
    Options,
    Policy,
    Retryable,
)
from onceward.keys.results import Results, needs_db
from onceward.keys.signature import KeySource, Signature
from onceward.runtime.durations import Duration
from onceward.runtime.flow import Flow, Step, arun, run
from onceward.runtime.functions import full_name, refuse_coroutine, refuse_unwrappable
from onceward.storage.base import Store
from onceward.storage.fixtures import for_leased_keys
from onceward.storage.registry import StoreLike, open_store
from onceward.storage.sql.adapters import transaction_of

if TYPE_CHECKING:
    from onceward.storage.sql.transactions import CallerTransaction

P = ParamSpec("P")
R = TypeVar("R")
# From a call's policy, identity and arguments, to its claim and to its db if it is atomic.
MakeClaim = Callable[[Policy, Identity, dict[str, Any]], tuple[Claim, "CallerTransaction | None"]]


def idempotent(
    store: "StoreLike | None" = None,
    *,
    key: KeySource,
    ignore: str | Iterable[str] = (),
    name: str | None = None,
    ttl: Duration | None = DEFAULT_TTL,
    wait: Duration = DEFAULT_WAIT,
    lease: Duration = DEFAULT_LEASE,
    on_unknown: OnUnknown = "hold",
    retry_on: Retryable | Iterable[Retryable] = (),
    allow_loss: bool = False,
    allow_eviction: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run the function at most once for each key, and replay its result to repeats.

    Args:
        store: Where the keys are kept. The default is $ONCEWARD_STORE.
        key: The name of a parameter, or a function of the arguments.
        ignore: Parameters and captured variables that may differ on a repeat. All others must be
            equal.
        name: What the keys belong to. The default is the function's module and name, and then the
            text, numbers and UUIDs that it captured as a closure count as arguments.
        ttl: How long a done key is replayed, in seconds or as a timedelta. None is for ever.
            In a message's handler, the default is as long as the inbox keeps the message's id.
        wait: How long a duplicate waits for the first attempt's result.
        lease: How long after its process dies an attempt counts as unknown.
        on_unknown: What a repeat of an unknown attempt does: "hold", "retry", or a function.
        retry_on: The exception types that mean that the effect did not happen.
        allow_loss: Accept a Redis that may forget keys, at a restart or when its memory is full.
        allow_eviction: Accept a Redis that may drop keys when its memory is full.
    """
    given = None if store is None else open_store(store)
    options = Options(
        name=name, ttl=ttl, wait=wait, lease=lease, on_unknown=on_unknown, retry_on=retry_on
    )
    options.update({"allow_loss": allow_loss, "allow_eviction": allow_eviction})

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        keyed = KeyedFunction(function, key, ignore, options, takes_db=False)

        def checked(opened: Store) -> Store:
            if not keyed.is_async:
                opened.require_sync(f"make {function.__qualname__} an async def")
            return opened

        fixed = given and checked(given)

        def claim(
            policy: Policy, identity: Identity, arguments: dict[str, Any]
        ) -> tuple[Claim, None]:
            leases = for_leased_keys(fixed or checked(open_store(None))).part(Leases)
            return leased_calls.claim_for(leases, policy, identity, arguments.values()), None

        return keyed.wrap(claim)

    return decorate


def atomic(
    *,
    key: KeySource,
    ignore: str | Iterable[str] = (),
    name: str | None = None,
    ttl: Duration | None = DEFAULT_TTL,
    wait: Duration = DEFAULT_WAIT,
    lease: Duration = DEFAULT_LEASE,
    on_unknown: OnUnknown = "hold",
    retry_on: Retryable | Iterable[Retryable] = (),
    allow_loss: bool = False,
    allow_eviction: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Keep the key in the same transaction as the function's writes: exactly one effect.

    The function's first argument is its caller's `Db` or `AsyncDb`, and the caller commits.

    Args:
        key: The name of a parameter, or a function of the arguments.
        ignore: Parameters and captured variables that may differ on a repeat. All others must be
            equal.
        name: What the keys belong to. The default is the function's module and name.
        ttl: How long a done key is replayed, in seconds or as a timedelta. None is for ever.
            In a message's handler, the default is as long as the inbox keeps the message's id.
        wait: How long a duplicate waits for the first attempt's transaction to end.
        on_unknown: What a repeat does if the key is unknown, as after a write that MySQL could not
            roll back: "hold", "retry", or call this function.
        lease, retry_on, allow_loss, allow_eviction: As for `idempotent`, so that one set of options
            serves both. A transaction needs none of them.
    """
    from onceward.keys.atomic_claims import SavepointClaim  # which loads SQLAlchemy

    options = Options(
        name=name, ttl=ttl, wait=wait, lease=lease, on_unknown=on_unknown, retry_on=retry_on
    )
    options.update({"allow_loss": allow_loss, "allow_eviction": allow_eviction})

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        keyed = KeyedFunction(function, key, ignore, options, takes_db=True)

        def claim(
            policy: Policy, identity: Identity, arguments: dict[str, Any]
        ) -> tuple[Claim, "CallerTransaction | None"]:
            db = transaction_of(arguments[keyed.db_name])
            if db.is_async and not keyed.is_async:
                raise ConfigurationError(
                    f"{function.__qualname__} got an async db: make it an async def, "
                    "or call it through `await db.run_sync(...)`"
                )
            return SavepointClaim(db, policy, identity), db

        return keyed.wrap(claim)

    return decorate


class ReplayedFunction:
    """A function whose result is stored under a claim, and replayed from there."""

    def __init__(self, function: Callable[..., Any], local_classes: Mapping[str, type]) -> None:
        self.function = function
        self.results = Results(function, local_classes)

    def once(
        self,
        claim: Claim,
        db: "CallerTransaction | None",
        arguments: dict[str, Any],
        handler: Callable[[], Any],
    ) -> Flow[Any]:
        """Replay the claim's result, or else call `handler` and store what it returns."""
        identity, session = claim.identity, db.session if db else None
        if record := (yield from claim.acquire()):
            if db and needs_db(record.result):
                return (yield db.step(self.results.load, identity, record.result, db))
            return self.results.load(identity, record.result)

        attempt = Attempt(
            identity.name, identity, arguments=arguments, unknown=claim.predecessor, claim=claim
        )
        try:
            with attempt, claim.running():
                result = yield from claim.look_up(attempt)
                if result is RETRY:
                    result = yield Step(handler, handler)
                elif result is None and not self.results.may_be_none():
                    raise ConfigurationError(
                        f"on_unknown returned None, which {self.function.__qualname__} never "
                        "does: return its result, or onceward.RETRY"
                    )
                refuse_coroutine(self.function, result)  # its effect has not happened
                if db and session and (session.new or session.dirty):
                    yield db.step(db.flush)  # a mapped object in the result needs its primary key
        except BaseException as error:
            yield from claim.raised(error)
            raise
        yield from claim.done(self.results.dump(identity, result, db))
        return result


class KeyedFunction(ReplayedFunction):
    """A decorated function, and the steps of one call to it."""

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
        self.is_async = inspect.iscoroutinefunction(function)
        self.policy = Policy(full_name(function), **options)
        if inspect.iscoroutinefunction(self.policy.on_unknown) and not self.is_async:
            raise ConfigurationError(
                f"on_unknown is an async def, but {function.__qualname__} is not: make them alike"
            )
        around = sys._getframe(2)
        self.signature = Signature(
            function, key, ignore, takes_db=takes_db, caller=None if named else around
        )
        self.db_name = self.signature.db_name or ""
        # An annotation in quotes may name a class that is local to where the function stands.
        local = {} if around.f_locals is around.f_globals else around.f_locals
        super().__init__(function, {k: v for k, v in local.items() if issubclass(type(v), type)})

    def wrap(self, make_claim: MakeClaim) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await arun(self.call(make_claim, args, kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            return run(self.call(make_claim, args, kwargs))

        return functools.wraps(self.function)(awaited if self.is_async else called)

    def call(
        self,
        make_claim: MakeClaim,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        adapt: Callable[[Any], Any] = lambda function: function,
    ) -> Flow[Any]:
        """`adapt` makes the function fit for the way in which this flow is run."""
        bound = self.signature.bind(args, kwargs)
        identity = self.signature.identify(self.policy.name, bound)
        claim, db = make_claim(self.policy.for_call(), identity, bound.arguments)
        if identity.credentials:
            claim.compare = functools.partial(self.signature.compare, claim)
        handler = functools.partial(adapt(self.function), *args, **kwargs)
        return (yield from self.once(claim, db, bound.arguments, handler))


def _refuse_unfit(function: Callable[..., Any], *, named: bool) -> None:
    refuse_unwrappable(function)
    if inspect.ismethod(function) and not named:
        raise ConfigurationError(
            "a bound method's keys would be shared by all instances: give it name="
        )
    if function.__qualname__.endswith("<lambda>") and not named:
        raise ConfigurationError("a lambda has no name to keep its keys under: give it name=")
