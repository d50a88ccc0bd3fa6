"""Connects to the primary that Sentinel names, and leaves it after a failover."""

import re
import time
from dataclasses import dataclass
from typing import Any

import redis
import redis.asyncio
from redis.backoff import NoBackoff

from onceward.runtime.flow import Flow, awaiting

# The time-outs are short, because a call may have to skip several sentinels that are down.
_TIMEOUT: dict[str, Any] = {"socket_connect_timeout": 0.5, "socket_timeout": 0.5}
_MIN_INTERVAL, _MAX_INTERVAL = 0.5, 5.0


@dataclass(frozen=True, repr=False)
class Sentinels:
    addresses: tuple[tuple[str, int], ...]
    service: str
    username: str | None
    password: str | None

    def client(self, package: Any, url: str, defaults: dict[str, Any]) -> Any:
        """Return a client of `package`, redis or redis.asyncio, for the service's primary."""
        settings = defaults | package.connection.parse_url(url)
        del settings["host"]
        if settings.pop("connection_class", None):
            settings["ssl"] = True
        settings["retry"] = package.retry.Retry(NoBackoff(), 0)
        shared = {k: v for k, v in settings.items() if k.startswith(("ssl", "retry"))}
        login = {"username": self.username, "password": self.password}
        sentinel = package.Sentinel(self.addresses, 0, shared | login | _TIMEOUT)
        return sentinel.master_for(self.service, **settings)


def explain(error: Exception) -> str:
    """Return the error's text without the clients' reprs, which may contain passwords."""
    message, _, tries = str(error).partition(" : ")
    causes = dict.fromkeys(re.findall(r"\)> - (.*?)(?=, <redis|\Z)", tries))
    return f"{message}{''.join(f'; a sentinel gave {cause}' for cause in causes)}"


class PrimaryWatcher:
    """Asks the sentinels regularly for the primary, which redis-py does only when it connects.

    A replaced primary takes writes until Sentinel demotes it, and all of those are lost.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._primary: object = None
        self._ask_at = 0.0

    def follow(self) -> Flow[None]:
        if (began := time.monotonic()) < self._ask_at:
            return
        self._ask_at = began + _MIN_INTERVAL
        try:
            primary = yield awaiting(self._pool.get_master_address())
        except redis.ConnectionError:
            # Sentinels that are down are slow to fail and the primary may well be fine, so they are
            # asked less often. Those that answer at once that it is down are about to replace it.
            took = time.monotonic() - began
            self._ask_at = began + min(max(4 * took, _MIN_INTERVAL), _MAX_INTERVAL)
            return
        earlier, self._primary = self._primary, primary
        # redis-py has dropped the idle connections. Before 8, an async pool keeps the busy ones.
        if earlier not in (None, primary) and isinstance(self._pool, redis.asyncio.ConnectionPool):
            yield awaiting(self._pool.disconnect())
