"""A rename in redis-py raises, and does not silently turn off TLS or Sentinel."""

import pytest
import redis
import redis.asyncio

from onceward.storage.redis import internals
from onceward.storage.redis.urls import RedisUrl


def test_tls():
    plain, secure = (RedisUrl.parse(f"{s}://127.0.0.1").settings() for s in ("redis", "rediss"))
    assert internals.tls_of(plain) is None
    assert internals.tls_of(secure).check_hostname
    del secure.ssl_context
    with pytest.raises(AttributeError):
        internals.tls_of(secure)


@pytest.mark.parametrize("package", [redis, redis.asyncio])
def test_sentinel(package):
    sentinel = package.Sentinel([])
    client = sentinel.master_for("service")
    assert internals.sentinel_of(package.Redis()) is None
    assert internals.sentinel_of(client) is sentinel
    del client.connection_pool.sentinel_manager
    with pytest.raises(AttributeError):
        internals.sentinel_of(client)
