"""Reading a Redis URL into the clients that we open."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from onceward.errors import ConfigurationError
from onceward.storage.urls import MALFORMED

# A connect and a read that both run out still end within the promised five seconds.
_BLOCKING: dict[str, Any] = {"socket_connect_timeout": 2.0, "socket_timeout": 2.5}
# Each thread in a call needs a connection, and redis-py would refuse the 101st.
_MOST_CONNECTIONS = 10_000


@dataclass(frozen=True, repr=False)
class RedisUrl:
    url: str
    label: str
    password: str | None
    cluster: bool
    allow_eviction: bool

    @classmethod
    def parse(cls, text: str) -> "RedisUrl":
        try:
            parts = urlsplit(text)
            port = parts.port or 6379
        except ValueError:
            raise ConfigurationError(MALFORMED) from None
        if not parts.hostname or parts.fragment or "@" in parts.path + parts.query.split("=")[0]:
            raise ConfigurationError(MALFORMED)
        if not re.fullmatch(r"/?\d*/?", parts.path):
            raise ConfigurationError("a Redis URL's path is a database number, as in /0")
        scheme, _, cluster = parts.scheme.partition("+")
        if cluster and parts.path.strip("/0"):
            raise ConfigurationError("Redis Cluster has database 0 only: drop the URL's path")
        query = dict(parse_qsl(parts.query))
        allow_eviction = query.pop("allow_eviction", "false").lower()
        if allow_eviction not in ("true", "false", "1", "0"):
            raise ConfigurationError("allow_eviction in a Redis URL is true or false")
        parsed = cls(
            url=f"{scheme}://{parts.netloc}{parts.path.rstrip('/')}?{urlencode(query)}",
            label=f"{parts.scheme}://{parts.hostname}:{port}{parts.path.rstrip('/')}",
            password=unquote(parts.password or "") or query.get("password"),
            cluster=bool(cluster),
            allow_eviction=allow_eviction in ("true", "1"),
        )
        try:
            parsed.settings()
        except (TypeError, ValueError, redis.RedisError):
            raise ConfigurationError(
                f"the URL of {parsed.label} has an option that redis-py does not accept: "
                f"check {', '.join(query)}"
            ) from None
        return parsed

    def client(self) -> Any:
        options: dict[str, Any] = {"max_connections": _MOST_CONNECTIONS, **_BLOCKING}
        if self.cluster:
            return redis.RedisCluster.from_url(
                self.url, retry=redis.retry.Retry(NoBackoff(), 1), **options
            )
        return redis.Redis.from_url(self.url, **options)

    def async_client(self) -> Any:
        if not self.cluster:
            return redis.asyncio.Redis.from_url(self.url, **_BLOCKING)
        return redis.asyncio.RedisCluster.from_url(
            self.url, retry=redis.asyncio.retry.Retry(NoBackoff(), 1), **_BLOCKING
        )

    def settings(self) -> Any:
        """An unconnected connection, which holds the URL as redis-py reads it."""
        pool: Any = redis.asyncio.ConnectionPool.from_url(self.url, **_BLOCKING)
        return pool.make_connection()
