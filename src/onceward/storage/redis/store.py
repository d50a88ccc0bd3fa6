"""The Redis store: its connections, and the deadline on each call."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import redis
import redis.asyncio
import redis.asyncio.sentinel
from redis.exceptions import MovedError, RedisClusterException
from redis.sentinel import MasterNotFoundError
from redis.utils import HIREDIS_AVAILABLE

from onceward.errors import ConfigurationError, StoreUnavailable
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, arun, restore, run
from onceward.runtime.scoped import PerLoop, PerProcess
from onceward.runtime.semaphores import FairSemaphore
from onceward.storage.base import Store
from onceward.storage.redis import internals, sentinels
from onceward.storage.redis.links import ClientLink, Link
from onceward.storage.redis.replicas import WAITS, Promoted, ReplicatedLink, Servers
from onceward.storage.redis.scripts import Item, KeyScript
from onceward.storage.redis.urls import RedisUrl
from onceward.storage.risks import NONE, Risks

if TYPE_CHECKING:
    from onceward.storage.redis.pipe import PipelinedLink
    from onceward.storage.redis.sockets import SocketLink


T = TypeVar("T")
Work = Callable[[ClientLink], Flow[T]]

FAILURES = (redis.RedisError, RedisClusterException, OSError)
# A connection that fails within this time had died while idle, so the call is sent again.
_RESEND_WITHIN = 0.4
_MAX_THREADS = 64
_READ_ONLY = re.compile("READONLY|read only replica")
_CROSS_SLOT = re.compile("CROSSSLOT|same slot")

_by_url: dict[RedisUrl, "RedisStore"] = {}


class RedisStore(Store):
    kind = "redis"

    def __init__(self, source: Any) -> None:
        self._url = source if isinstance(source, RedisUrl) else None
        if self._url:
            sentinel_password = source.sentinels and source.sentinels.password
            super().__init__(source.label, source.password, sentinel_password, needs_loop=False)
            self.cluster = source.cluster
            connect, connect_in_background = source.client, source.client
        else:
            self.cluster = hasattr(source, "get_primaries")
            settings, manager = source.get_connection_kwargs(), internals.sentinel_of(source)
            super().__init__(
                f"Redis at {settings['host']}" if "host" in settings else "Redis",
                settings.get("password"),
                manager and manager.sentinel_kwargs.get("password"),
                needs_loop=isinstance(source, redis.asyncio.Redis | redis.asyncio.RedisCluster),
            )
            connect = connect_in_background = lambda: source
            if not self.cluster:
                connect_in_background = functools.partial(internals.clone_client, source)
        self.servers = Servers(
            cluster=self.cluster,
            replicas=self._url.replicas if self._url else None,
            accepted=self._url.accepted if self._url else NONE,
        )
        self.has_async_client = bool(self._url or self.needs_loop)
        self._link = PerProcess(lambda: ClientLink(connect))
        self.sockets = PerProcess(self._make_sockets)
        self._background_link: PerProcess[ClientLink] | PerLoop[ClientLink]
        if self.needs_loop and not self.cluster:  # the user's client still needs the sentinels
            close = functools.partial(ClientLink.aclose, with_sentinels=False)
            self._background_link = PerLoop(lambda: ClientLink(connect_in_background), close)
        else:
            self._background_link = PerProcess(lambda: ClientLink(connect_in_background))
        self._on_own_loop: PerProcess[dict[object, RedisStore]] = PerProcess(dict)
        self._threads = PerProcess(lambda: FairSemaphore(_MAX_THREADS))
        self._loop_link = PerLoop(self._make_loop_link, lambda link: link.aclose())

    @property
    def client(self) -> Any:
        """The redis-py client, for commands that block or are not scripts."""
        return self._link.get().client

    @property
    def script_link(self) -> ReplicatedLink:
        """A link whose scripts wait for replicas if their server requires that."""
        return ReplicatedLink(self._link.get(), self.servers)

    def on_own_loop(self, key: bytes) -> "RedisStore":
        """Return a store for the server that a user's async client knows to have this key.

        It has its own connections, which are only for `background.on_own_loop`.
        """
        kind, settings = internals.server_of(self.client, key)
        stores = self._on_own_loop.get()
        if (address := (settings.get("host"), settings.get("port"))) not in stores:
            pool = redis.asyncio.ConnectionPool(connection_class=kind, **settings)
            stores.setdefault(address, RedisStore(redis.asyncio.Redis.from_pool(pool)))
        return stores[address]

    def evaluate_all(
        self, script: KeyScript, items: Sequence[Item], *, in_background: bool = False
    ) -> Flow[list[Any]]:
        """Run `script` for many keys.

        With `in_background`, an `unconfirmed` write uses the connection for renewals. Other writes
        never do, because they could hold that connection while they wait for replicas.
        """
        work = functools.partial(self.evaluate_on, script=script, items=items)
        if WAITS.get() or not in_background:
            return (yield from self.call(work))
        # If that connection is lost and no new one can be had, the callers' may still work.
        with contextlib.suppress(StoreUnavailable):
            return (yield from self._call_at_once(work, self._background_link.get()))
        return (yield from self._call_at_once(work, self._link.get()))

    def evaluate_on(self, link: Link, script: KeyScript, items: Sequence[Item]) -> Flow[list[Any]]:
        servers, replicated = self.servers, ReplicatedLink(link, self.servers)
        if not servers.is_sharded:
            try:
                return (yield from script.run(replicated, items, sharded=False))
            except redis.ResponseError as error:
                if not _CROSS_SLOT.search(str(error)):
                    raise
                servers.is_sharded = True  # it is sharded behind one address; nothing has run
        return (yield from script.run(replicated, items, sharded=True))

    def scan(self, pattern: bytes, visit: Callable[[list[bytes]], Flow[None]]) -> Flow[None]:
        """Pass every matching key to `visit`, a page at a time. A key may come twice."""
        for node in (yield from self.call(ClientLink.primaries)):
            cursor = None
            while cursor != 0:
                cursor, keys = yield from self._scan_node(node, cursor or 0, pattern)
                if keys:
                    yield from visit(keys)

    def scan_page(self, pattern: bytes, position: bytes) -> Flow[tuple[bytes | None, list[bytes]]]:
        """Return the next position, or None at the end, and the matching keys up to there.

        A position can be stored. An empty one, or one on a node that is gone, starts the scan.
        """
        nodes = yield from self.call(ClientLink.primaries)
        at, _, name = position.decode().partition(" ")
        node, cursor = name or None, int(at or 0)
        if node not in nodes:
            node, cursor = nodes[0], 0
        cursor, keys = yield from self._scan_node(node, cursor, pattern)
        if not cursor:
            if node == nodes[-1]:
                return None, keys
            node = nodes[nodes.index(node) + 1]
        return f"{cursor} {node or ''}".encode(), keys

    def _scan_node(self, node: str | None, cursor: int, pattern: bytes) -> Flow[Any]:
        return self.ask(node, "SCAN", cursor, "MATCH", pattern, "COUNT", 500)

    def count_keys(self) -> Flow[int]:
        """Return how many keys the database has, ours or not."""
        count = 0
        for node in (yield from self.call(ClientLink.primaries)):
            count += yield from self.ask(node, "DBSIZE")
        return count

    def is_prepared(self, accepted: Risks) -> bool:
        return self.servers.risks <= accepted and not self.servers.lagging

    def prepare(self, accepted: Risks = NONE) -> Flow[None]:
        if not self.servers.risks <= accepted:
            yield from self.call(lambda link: self.servers.check(link, self.label, accepted))

    def require_replicas(self, shard: str | None) -> Flow[None]:
        if shard in self.servers.lagging:
            yield from self.call(lambda link: self.servers.probe(link, shard))

    def waits_for_replicas(self) -> bool:
        return self.servers.are_replicas_needed()

    def unconfirmed(self, write: Flow[T]) -> Flow[T]:
        token = WAITS.set(False)
        try:
            return (yield from write)
        finally:
            restore(token)

    def connect_for_renewals(self, shard: str | None) -> Flow[None]:
        yield from self._call_at_once(
            lambda link: link.send_to(shard, [("PING",)]), self._background_link.get()
        )

    async def leave_loop(self) -> None:
        if isinstance(self._background_link, PerLoop):
            await self._background_link.close()
        # This is the user's client, which connects again if it is used again.
        if self.cluster:
            await self.client.aclose()
        else:
            await self.client.connection_pool.disconnect(inuse_connections=False)

    def node_of(self, key: bytes) -> str | None:
        """Return the cluster node that has this key, or None outside a cluster."""
        if not self.cluster:
            return None
        return self._background_link.get().node_of(key) or self._link.get().node_of(key)

    def checked(self, reply: Any) -> Any:
        """Return one key's reply from a `KeyScript`, or raise if it is an error."""
        if type(reply) is list and reply[0] == b"error":
            raise self.unavailable(reply[1].decode(errors="replace"))
        return reply

    def unavailable(self, cause: BaseException | str) -> StoreUnavailable:
        self.servers.mark_stale()
        if not self.cluster and (isinstance(cause, MovedError) or "MOVED " in str(cause)):
            cause = "it is a node of a cluster: use redis+cluster://, or a RedisCluster client"
        is_replica = isinstance(cause, redis.ReadOnlyError) or _READ_ONLY.search(str(cause))
        if is_replica and self._url and not self.cluster:
            # A failover has made this server a replica, and the address now leads elsewhere.
            if sockets := self.sockets.get():
                sockets.disconnect()
            for link in (self._link.get(), self._background_link.get()):
                link.client.connection_pool.disconnect(inuse_connections=False)
            with contextlib.suppress(RuntimeError):  # no event loop here
                self._loop_link.get().disconnect_soon()
        if isinstance(cause, MasterNotFoundError | redis.asyncio.sentinel.MasterNotFoundError):
            cause = sentinels.explain(cause)
        return super().unavailable(cause)

    def batch_link(self) -> "ClientLink | PipelinedLink":
        return self._loop_link.get() if self._url else self._link.get()

    def ask(self, node: str | None, *command: object) -> Flow[Any]:
        """Send one command to that node and return its reply, without a wait for replicas."""
        (reply,) = yield from self.call(lambda link: link.send_to(node, [command]))
        if isinstance(reply, Exception):
            raise self.unavailable(reply)
        return reply

    def call(self, work: Work[T]) -> Flow[T]:
        """Run `work` in a thread or task, so that the caller can stop waiting at the deadline."""
        return self._call(work, self._link.get(), self._threads.get())

    def _call_at_once(self, work: Work[T], link: ClientLink) -> Flow[T]:
        """Like `call`, but without queueing for threads that may all be waiting for replicas."""
        return self._call(work, link, FairSemaphore(1))

    def _call(self, work: Work[T], link: ClientLink, threads: FairSemaphore) -> Flow[T]:
        flow, deadline = self.resending(lambda: work(link)), time.monotonic() + TIMEOUT
        if self.needs_loop:
            task = background.in_task(arun(flow))
            try:
                if not (yield background.finished(task, TIMEOUT)):
                    raise self.timed_out()
            finally:
                task.cancel()
            return task.result()
        permit, job = threads.ask(), None
        try:
            if permit.done() or (yield background.finished(permit, TIMEOUT)):
                job = background.in_thread(lambda: run(flow))
                job.add_done_callback(lambda _: threads.leave(permit))
                if (yield background.finished(job, deadline - time.monotonic())):
                    return job.result()
            raise self.timed_out()
        finally:
            if job is None:
                threads.leave(permit)

    def resending(self, work: Callable[[], Flow[T]]) -> Flow[T]:
        """Run `work`, and once more if its connection was stale or its server was promoted."""
        began = time.monotonic()
        try:
            try:
                return (yield from work())
            except redis.ConnectionError as error:
                if not is_stale(error, began):
                    raise
                self.servers.mark_stale()
            except Promoted:
                pass
            return (yield from work())
        except FAILURES as error:
            raise self.unavailable(error) from None

    def _make_sockets(self) -> "SocketLink | None":
        if not (self._url and self._url.is_plain and HIREDIS_AVAILABLE):
            return None
        from onceward.storage.redis.sockets import SocketLink

        return SocketLink(self._url.settings())

    def _make_loop_link(self) -> "ClientLink | PipelinedLink":
        assert self._url
        if not (self._url.is_plain and HIREDIS_AVAILABLE):
            return ClientLink(self._url.async_client)
        from onceward.storage.redis.pipe import PipelinedLink

        return PipelinedLink(self._url.settings())


def is_stale(error: Exception, began: float) -> bool:
    """Whether the error means that the connection had already died while it was idle."""
    return isinstance(error, redis.ConnectionError) and time.monotonic() <= began + _RESEND_WITHIN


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
