"""Finding the primary that Sentinel names, and leaving one that it has deposed."""

import re
import time
from dataclasses import dataclass
from typing import Any

import redis
import redis.asyncio
from redis.backoff import NoBackoff

from onceward.runtime.flow import Flow, awaiting

# Short, as a call may have to pass over several sentinels that are gone.
_TIMEOUT: dict[str, Any] = {"socket_connect_timeout": 0.5, "socket_timeout": 0.5}
_MIN_GAP, _MAX_GAP = 0.5, 5.0


@dataclass(frozen=True, repr=False)
class Sentinels:
    addresses: tuple[tuple[str, int], ...]
    service: str
    username: str | None
    password: str | None

    def client(self, package: Any, url: str, usual: dict[str, Any]) -> Any:
        """`package` is redis or redis.asyncio. Each new connection asks who the primary is."""
        settings = usual | package.connection.parse_url(url)
        del settings["host"]
        if settings.pop("connection_class", None):
            settings["ssl"] = True
        settings["retry"] = package.retry.Retry(NoBackoff(), 0)
        shared = {k: v for k, v in settings.items() if k.startswith(("ssl", "retry"))}
        login = {"username": self.username, "password": self.password}
        sentinel = package.Sentinel(self.addresses, 0, shared | login | _TIMEOUT)
        return sentinel.master_for(self.service, **settings)


def manager_of(client: Any) -> Any:
    """The `Sentinel` that made this client, if one did."""
    return getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)


def explain(error: Exception) -> str:
    """Without the clients' reprs, which in some versions of redis-py have their passwords."""
    said, _, tries = str(error).partition(" : ")
    causes = dict.fromkeys(re.findall(r"\)> - (.*?)(?=, <redis|\Z)", tries))
    return f"{said}{''.join(f'; a sentinel gave {cause}' for cause in causes)}"


class Watch:
    """A deposed primary takes writes until Sentinel demotes it, and they are all lost.

    redis-py asks who the primary is only for a new connection.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._primary: object = None
        self._ask_at = 0.0

    def follow(self) -> Flow[None]:
        if (began := time.monotonic()) < self._ask_at:
            return
        self._ask_at = began + _MIN_GAP
        try:
            primary = yield awaiting(self._pool.get_master_address())
        except redis.ConnectionError:
            # Sentinels that are gone are slow to fail, and the primary may well outlive them.
            # Those that say at once that it is down are about to replace it.
            took = time.monotonic() - began
            self._ask_at = began + min(max(4 * took, _MIN_GAP), _MAX_GAP)
            return
        earlier, self._primary = self._primary, primary
        # redis-py has dropped the idle connections. Before 8, an async pool keeps the busy ones.
        if earlier not in (None, primary) and isinstance(self._pool, redis.asyncio.ConnectionPool):
            yield awaiting(self._pool.disconnect())
