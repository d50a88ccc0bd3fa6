"""What every store has in common."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from onceward.errors import ConfigurationError, MissingDriver, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, arun, run
from onceward.storage.risks import NONE, Risks

T = TypeVar("T")

SQLITE_TIMEOUT = TIMEOUT - 0.5
MALFORMED = (
    "the store URL is malformed: expected scheme://user:password@host:port/database, "
    "with characters such as @ / # ? in the password percent-encoded"
)
_EXTRAS = {
    "redis": "redis",
    "psycopg": "postgres",
    "psycopg_async": "postgres",
    "pymysql": "mysql",
    "asyncmy": "mysql",
    "confluent-kafka": "kafka",
    "pika": "rabbitmq",
}


def missing_driver(driver: str, user: str = "store") -> MissingDriver:
    extra = _EXTRAS.get(driver)
    fix = f"install onceward with its extra, onceward[{extra}]" if extra else f"install {driver}"
    return MissingDriver(f"this {user} needs the driver {driver}, which cannot be imported: {fix}")


def describe(cause: BaseException | str, *secrets: str | None) -> str:
    """Describe the cause in one short line without the secrets, for a log or an error."""
    if isinstance(cause, BaseException):
        cause = getattr(cause, "orig", None) or cause
        cause = f"{type(cause).__name__}: {cause}"
    for secret in sorted(filter(None, secrets), key=len, reverse=True):  # one may hold another
        cause = cause.replace(secret, "***")
    return cause.partition("\n")[0][:300]


class Store:
    """One database or Redis, and the connections that we hold to it."""

    kind: str
    cluster = False  # whether it has nodes that can fail separately

    def __init__(self, label: str, *secrets: str | None, needs_loop: bool) -> None:
        self.label = label
        self._secrets = secrets
        # A user's own async client works only on the event loop of its caller.
        self.needs_loop = needs_loop
        self._parts: dict[object, Any] = {}

    def part(self, make: Callable[[Self], T]) -> T:
        """Return the object that `make` builds for this store. It is built only once."""
        if make not in self._parts:
            self._parts.setdefault(make, make(self))
        return self._parts[make]  # type: ignore[no-any-return]

    def require_sync(self, remedy: str) -> None:
        if self.needs_loop:
            raise ConfigurationError(
                f"an async client cannot serve blocking code: {remedy}, "
                "or give the store as a URL or a sync client"
            )

    def in_background(self, flow: Flow[T]) -> background.Job[T]:
        """Start a flow that uses this store, in a thread or a task."""
        return (
            background.in_task(arun(flow))
            if self.needs_loop
            else background.in_thread(lambda: run(flow))
        )

    def unavailable(self, cause: BaseException | str) -> StoreUnavailable:
        """Describe a failure. Raise the result `from None`: drivers' errors quote values."""
        return StoreUnavailable(f"the store {self.label} is unavailable: {self.describe(cause)}")

    def describe(self, cause: BaseException | str) -> str:
        return describe(cause, *self._secrets)

    def timed_out(self, timeout: float = TIMEOUT) -> StoreUnavailable:
        return self.unavailable(f"no answer within {timeout:.0f} s")

    def prepare(self, accepted: Risks = NONE) -> Flow[None]:
        """Raise if a write would not be safe, given the risks that the caller accepts."""
        yield from ()

    def is_prepared(self, accepted: Risks) -> bool:
        """Whether `prepare` and `require_replicas` are known to have nothing to do."""
        return False

    def checked_write(self, accepted: Risks, write: Flow[T]) -> Flow[T]:
        """Do `write` between two calls of `prepare`, since the server may have changed."""
        yield from self.prepare(accepted)
        result = yield from write
        yield from self.prepare(accepted)
        return result

    def require_replicas(self, shard: str | None) -> Flow[None]:
        """Raise if this shard's replicas have stopped confirming writes, and still do not."""
        yield from ()

    def waits_for_replicas(self) -> bool:
        """Whether a write would wait for replicas, as far as is known."""
        return False

    def unconfirmed(self, write: Flow[T]) -> Flow[T]:
        """Do `write` without waiting for replicas."""
        return write

    def connect_for_renewals(self, shard: str | None) -> Flow[None]:
        """Open the connection that renews leases, or make sure that it still works."""
        yield from ()

    async def leave_loop(self) -> None:
        """Close the connections on the running event loop, which is about to end."""

    def require_tables(self, revision: str) -> Flow[None]:
        """Raise if tables are missing, so that a mistyped URL does not look like an empty store."""
        yield from ()
