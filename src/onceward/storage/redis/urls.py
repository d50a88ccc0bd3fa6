"""Parses a Redis URL, and opens clients for it."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from onceward.errors import ConfigurationError
from onceward.storage import risks
from onceward.storage.base import MALFORMED
from onceward.storage.redis.sentinels import Sentinels

# Even if a connect and a read both time out, the call ends within the promised five seconds.
_BLOCKING: dict[str, Any] = {"socket_connect_timeout": 2.0, "socket_timeout": 2.5}
# Each thread in a call needs a connection, and redis-py would refuse the 101st.
_POOLED = _BLOCKING | {"max_connections": 10_000}


@dataclass(frozen=True, repr=False)
class RedisUrl:
    url: str
    label: str
    password: str | None
    cluster: bool
    sentinels: Sentinels | None
    accepted: risks.Risks
    replicas: int | None

    @classmethod
    def parse(cls, text: str) -> "RedisUrl":
        try:
            parts = urlsplit(text)
        except ValueError:
            raise ConfigurationError(MALFORMED) from None
        if parts.fragment or "@" in parts.path + parts.query.split("=")[0]:
            raise ConfigurationError(MALFORMED)
        scheme, _, kind = parts.scheme.partition("+")
        query, sentinels = dict(parse_qsl(parts.query)), None
        login, at, hosts = parts.netloc.rpartition("@")
        path = parts.path.rstrip("/")
        if kind == "sentinel":
            sentinels, database = _sentinels_in(parts, query)
            label, hosts = f"{parts.scheme}://{hosts}{path}", "primary"
        else:
            label, database = (
                "{}://{}:{}{}".format(parts.scheme, *_address(hosts, 6379), path),
                path,
            )
        if not re.fullmatch(r"/?\d*", database):
            raise ConfigurationError("a Redis URL's path is a database number, as in /0")
        if kind == "cluster" and database.strip("/0"):
            raise ConfigurationError("Redis Cluster has database 0 only: drop the URL's path")
        flags = {name: _flag(query, name) for name in ("allow_loss", "allow_eviction")}
        replicas = query.pop("replicas", None)
        if replicas is not None and not re.fullmatch(r"[0-9]{1,2}", replicas):
            raise ConfigurationError("replicas in a Redis URL is how many must confirm a write")
        parsed = cls(
            url=f"{scheme}://{login}{at}{hosts}{database}?{urlencode(query)}",
            label=label,
            password=unquote(parts.password or "") or query.get("password"),
            cluster=kind == "cluster",
            sentinels=sentinels,
            accepted=risks.accepted(**flags),
            replicas=None if replicas is None else int(replicas),
        )
        try:
            parsed.settings()
        except (TypeError, ValueError, redis.RedisError):
            raise ConfigurationError(
                f"the URL of {parsed.label} has an option that redis-py does not accept: "
                f"check {', '.join(query)}"
            ) from None
        return parsed

    @property
    def is_plain(self) -> bool:
        """Whether this is one server at a fixed address, which needs no redis-py client."""
        return not (self.cluster or self.sentinels)

    def client(self) -> Any:
        if self.sentinels:
            return self.sentinels.client(redis, self.url, _POOLED)
        if self.cluster:
            return redis.RedisCluster.from_url(
                self.url, retry=redis.retry.Retry(NoBackoff(), 1), **_POOLED
            )
        return redis.Redis.from_url(self.url, **_POOLED)

    def async_client(self) -> Any:
        if self.sentinels:
            return self.sentinels.client(redis.asyncio, self.url, _POOLED)
        if not self.cluster:
            return redis.asyncio.Redis.from_url(self.url, **_BLOCKING)
        return redis.asyncio.RedisCluster.from_url(
            self.url, retry=redis.asyncio.retry.Retry(NoBackoff(), 1), **_BLOCKING
        )

    def settings(self) -> Any:
        """Return an unconnected redis-py connection, whose attributes are the parsed URL."""
        pool: Any = redis.asyncio.ConnectionPool.from_url(self.url, **_BLOCKING)
        return pool.make_connection()


def _flag(query: dict[str, str], name: str) -> bool:
    """Take a true-or-false option out of `query`."""
    if (value := query.pop(name, "false").lower()) not in ("true", "false", "1", "0"):
        raise ConfigurationError(f"{name} in a Redis URL is true or false")
    return value in ("true", "1")


def _address(text: str, default_port: int) -> tuple[str, int]:
    try:
        if (parts := urlsplit(f"//{text}")).hostname:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ConfigurationError(MALFORMED)


def _sentinels_in(parts: SplitResult, query: dict[str, str]) -> tuple[Sentinels, str]:
    """Return the sentinels and the rest of the path, and take their options out of `query`."""
    service, slash, database = parts.path.strip("/").partition("/")
    if not service:
        raise ConfigurationError(
            "a Sentinel URL names the service, as in redis+sentinel://a:26379,b:26379/mymaster"
        )
    addresses = (_address(host, 26379) for host in parts.netloc.rpartition("@")[2].split(","))
    login = query.pop("sentinel_username", None), query.pop("sentinel_password", None)
    return Sentinels(tuple(addresses), unquote(service), *login), slash + database
