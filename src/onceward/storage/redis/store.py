"""The connections to one Redis, and the deadline on each call."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import redis
import redis.asyncio
import redis.asyncio.sentinel
from redis.exceptions import RedisClusterException
from redis.sentinel import MasterNotFoundError
from redis.utils import HIREDIS_AVAILABLE

from onceward.errors import ConfigurationError, StoreUnavailable
from onceward.flow import Flow, arun, run
from onceward.storage import jobs
from onceward.storage.base import TIMEOUT, Store
from onceward.storage.redis import eviction, sentinels
from onceward.storage.redis.links import ClientLink
from onceward.storage.redis.replicas import ReplicatedLink
from onceward.storage.redis.scripts import Item, KeyScript
from onceward.storage.redis.urls import RedisUrl
from onceward.storage.risks import NONE, Risk, Risks
from onceward.storage.scoped import PerLoop, PerProcess
from onceward.storage.turns import Turnstile

if TYPE_CHECKING:
    from onceward.storage.redis.pipe import Pipe
    from onceward.storage.redis.sockets import Sockets


T = TypeVar("T")

FAILURES = (redis.RedisError, RedisClusterException, OSError)
# A connection that fails this quickly had died while idle, so a new one is worth a try.
_RESEND_WITHIN = 0.4
_MOST_THREADS = 64
_READ_ONLY = re.compile("READONLY|read only replica")

_by_url: dict[RedisUrl, "RedisStore"] = {}


class RedisStore(Store):
    kind = "redis"

    def __init__(self, source: Any) -> None:
        self._url = source if isinstance(source, RedisUrl) else None
        if self._url:
            theirs = source.sentinels and source.sentinels.password
            super().__init__(source.label, source.password, theirs, needs_loop=False)
            self.cluster: bool = source.cluster
            connect, connect_aside = source.client, source.client
        else:
            self.cluster = hasattr(source, "get_primaries")
            settings, manager = source.get_connection_kwargs(), sentinels.manager_of(source)
            super().__init__(
                f"Redis at {settings['host']}" if "host" in settings else "Redis",
                settings.get("password"),
                manager and manager.sentinel_kwargs.get("password"),
                needs_loop=isinstance(source, redis.asyncio.Redis | redis.asyncio.RedisCluster),
            )
            connect = connect_aside = lambda: source
            if not (self.cluster or self.needs_loop):
                connect_aside = functools.partial(_twin, source)
        self.eviction_checked = bool(self._url and self._url.allow_eviction)
        self.mapped = not self.cluster
        self.has_async_client = bool(self._url or self.needs_loop)
        self._link = PerProcess(lambda: self._new_link(connect))
        self.sockets = PerProcess(self._make_sockets)
        self._aside = PerProcess(lambda: self._new_link(connect_aside))
        self._threads = PerProcess(lambda: Turnstile(_MOST_THREADS))
        self._loop_link = PerLoop(self._make_loop_link, lambda link: link.aclose())

    @property
    def client(self) -> Any:
        """The redis-py client, for commands that block or are no scripts."""
        return self._link.get().client

    @property
    def script_link(self) -> ClientLink:
        """Its scripts wait for replicas, if the URL asks for that."""
        return self._link.get()

    def evaluate_all(
        self, script: KeyScript, items: Sequence[Item], *, aside: bool = False
    ) -> Flow[list[Any]]:
        """Run `script` for many keys; `aside`, on a connection that no caller waits for."""
        return self._call(lambda link: script.run(link, items, cluster=self.cluster), aside=aside)

    def scan(self, pattern: bytes, visit: Callable[[list[bytes]], Flow[None]]) -> Flow[None]:
        """Pass every matching key to `visit`, a page at a time. A key may come twice."""
        for node in (yield from self._call(ClientLink.primaries)):
            cursor = None
            while cursor != 0:
                command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 500)
                cursor, keys = yield from self._ask(node, *command)
                cursor = next(iter(cursor.values())) if isinstance(cursor, dict) else cursor
                if keys:
                    yield from visit([k.encode() if isinstance(k, str) else k for k in keys])

    def prepare(self, accepted: Risks = NONE) -> Flow[None]:
        if not (Risk.EVICTION in accepted or self.eviction_checked):
            yield from self._call(functools.partial(eviction.refuse, self.label))
            self.eviction_checked = self.mapped = True
        elif not self.mapped:  # learn which of a cluster's nodes has which keys
            yield from self._call(ClientLink.primaries)
            self.mapped = True

    def node_of(self, key: bytes) -> str | None:
        """None but on a cluster, whose nodes can fail apart."""
        if not self.cluster:
            return None
        return self._aside.get().node_of(key) or self._link.get().node_of(key)

    def checked(self, reply: Any) -> Any:
        """A key's reply from a `KeyScript`, unless that is an error."""
        if type(reply) is list and reply[0] == b"error":
            raise self.unavailable(reply[1].decode(errors="replace"))
        return reply

    def unavailable(self, cause: BaseException | str) -> StoreUnavailable:
        is_replica = isinstance(cause, redis.ReadOnlyError) or _READ_ONLY.search(str(cause))
        if is_replica and self._url and not self.cluster:
            # A failover has made this server a replica, and the address now leads elsewhere.
            if sockets := self.sockets.get():
                sockets.disconnect()
            for link in (self._link.get(), self._aside.get()):
                link.client.connection_pool.disconnect(inuse_connections=False)
            with contextlib.suppress(RuntimeError):  # no event loop here
                self._loop_link.get().disconnect_soon()
        if isinstance(cause, MasterNotFoundError | redis.asyncio.sentinel.MasterNotFoundError):
            cause = sentinels.explain(cause)
        return super().unavailable(cause)

    def batch_link(self) -> "ClientLink | Pipe":
        return self._loop_link.get() if self._url else self._link.get()

    def _ask(self, node: object, *command: object) -> Flow[Any]:
        return self._call(lambda link: link.ask(node, *command))

    def _call(self, work: Callable[[ClientLink], Flow[T]], *, aside: bool = False) -> Flow[T]:
        """Do `work` beside the caller, who waits no longer than the deadline."""
        link = (self._aside if aside else self._link).get()
        flow, deadline = self.resending(lambda: work(link)), time.monotonic() + TIMEOUT
        if self.needs_loop:
            task = jobs.in_task(arun(flow))
            try:
                if not (yield jobs.finished(task, TIMEOUT)):
                    raise self.silent()
            finally:
                task.cancel()
            return task.result()
        threads = Turnstile(1) if aside else self._threads.get()
        ticket, job = threads.ask(), None
        try:
            if ticket.done() or (yield jobs.finished(ticket, TIMEOUT)):
                job = jobs.in_thread(lambda: run(flow))
                job.add_done_callback(lambda _: threads.leave(ticket))
                if (yield jobs.finished(job, deadline - time.monotonic())):
                    return job.result()
            raise self.silent()
        finally:
            if job is None:
                threads.leave(ticket)

    def resending(self, work: Callable[[], Flow[T]]) -> Flow[T]:
        began = time.monotonic()
        try:
            try:
                return (yield from work())
            except redis.ConnectionError as error:
                if not is_stale(error, began):
                    raise
            return (yield from work())
        except FAILURES as error:
            raise self.unavailable(error) from None

    def _new_link(self, connect: Callable[[], Any]) -> ClientLink:
        replicas = self._url.replicas if self._url else 0
        return ReplicatedLink(connect, replicas) if replicas else ClientLink(connect)

    def _make_sockets(self) -> "Sockets | None":
        if not (self._url and self._url.is_plain and HIREDIS_AVAILABLE):
            return None
        from onceward.storage.redis.sockets import Sockets

        return Sockets(self._url.settings())

    def _make_loop_link(self) -> "ClientLink | Pipe":
        assert self._url
        if not (self._url.is_plain and HIREDIS_AVAILABLE):
            return self._new_link(self._url.async_client)
        from onceward.storage.redis.pipe import Pipe

        return Pipe(self._url.settings())


def is_stale(error: Exception, began: float) -> bool:
    return isinstance(error, redis.ConnectionError) and time.monotonic() <= began + _RESEND_WITHIN


def _twin(client: redis.Redis) -> redis.Redis:
    pool: Any = client.connection_pool
    if manager := sentinels.manager_of(client):
        settings = {k: v for k, v in pool.connection_kwargs.items() if k != "connection_pool"}
        return manager.master_for(  # type: ignore[no-any-return]
            pool.service_name, connection_class=pool.connection_class, **settings
        )
    return redis.Redis.from_pool(
        redis.ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs)
    )


def store_of_url(text: str) -> RedisStore:
    url = RedisUrl.parse(text)
    return _by_url.get(url) or _by_url.setdefault(url, RedisStore(url))


def store_of_client(client: object) -> RedisStore:
    clients = (redis.Redis, redis.RedisCluster, redis.asyncio.Redis, redis.asyncio.RedisCluster)
    if not isinstance(client, clients) or type(client).__name__.endswith("Pipeline"):
        raise ConfigurationError(
            f"a Redis store is a URL or a client such as redis.Redis, not {type(client).__name__}"
        )
    # Kept on the client, so that our connections live exactly as long as it does.
    held: dict[str, RedisStore] = vars(client)
    return held.get("_onceward") or held.setdefault("_onceward", RedisStore(client))
