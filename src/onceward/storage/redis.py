"""Redis as a store: one server, a cluster, or a primary that Sentinel names."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import redis
import redis.asyncio
from redis.exceptions import NoPermissionError, RedisClusterException
from redis.utils import HIREDIS_AVAILABLE

from onceward.errors import ConfigurationError, StoreUnavailable, UnsafeStore
from onceward.flow import Flow, arun, run
from onceward.storage import jobs
from onceward.storage.base import TIMEOUT, Store
from onceward.storage.batching import Batch, Batcher
from onceward.storage.redis_links import ClientLink
from onceward.storage.redis_replicas import ReplicatedLink
from onceward.storage.redis_scripts import Item, Script
from onceward.storage.redis_urls import RedisUrl
from onceward.storage.scoped import PerLoop, PerProcess

if TYPE_CHECKING:
    from onceward.storage.redis_pipe import Pipe
    from onceward.storage.redis_sockets import Sockets

    Link = ClientLink | Pipe | Sockets

T = TypeVar("T")
Evaluator = Callable[[bytes, bytes], Any]

_FAILURES = (redis.RedisError, RedisClusterException, OSError)
# A connection that fails this quickly had died while idle, so a new one is worth a try.
_RESEND_WITHIN = 0.4
_MOST_THREADS = 64
_LET_THROUGH = "To accept the risk, pass allow_eviction=True or add ?allow_eviction=true to the URL"

_by_url: dict[RedisUrl, "RedisStore"] = {}


class RedisStore(Store):
    kind = "redis"

    def __init__(self, source: Any) -> None:
        self._url = source if isinstance(source, RedisUrl) else None
        if self._url:
            super().__init__(source.label, source.password, needs_loop=False)
            self.cluster: bool = source.cluster
            connect, connect_aside = source.client, source.client
        else:
            self.cluster = hasattr(source, "get_primaries")
            settings = source.get_connection_kwargs()
            super().__init__(
                f"Redis at {settings['host']}" if "host" in settings else "Redis",
                settings.get("password"),
                needs_loop=isinstance(source, redis.asyncio.Redis | redis.asyncio.RedisCluster),
            )
            connect = connect_aside = lambda: source
            if not (self.cluster or self.needs_loop):
                connect_aside = functools.partial(_twin, source)
        self.eviction_checked = bool(self._url and self._url.allow_eviction)
        self.mapped = not self.cluster
        self._link = PerProcess(lambda: self._new_link(connect))
        self._sockets = PerProcess(self._make_sockets)
        self._aside = PerProcess(lambda: self._new_link(connect_aside))
        self._threads = PerProcess(lambda: jobs.Turnstile(_MOST_THREADS))
        self._loop_link = PerLoop(self._make_loop_link, lambda link: link.aclose())

    @property
    def client(self) -> Any:
        """The redis-py client, for commands that block or are no scripts."""
        return self._link.get().client

    @property
    def script_link(self) -> ClientLink:
        """Its scripts wait for replicas, if the URL asks for that."""
        return self._link.get()

    def evaluators(self, script: Script) -> tuple[Evaluator, Callable[..., Awaitable[Any]]]:
        """The two halves of a step that runs `script` for one key and its argument.

        Concurrent tasks share their round trips.
        """
        queues: PerLoop[dict[str | None, Batcher]] = PerLoop(dict)

        def submit(key: bytes, argument: bytes) -> Awaitable[Any]:
            # A queue for each node, so that one hung node holds up only its own keys.
            node = self._batch_link().node_of(key) if self.cluster else None  # type: ignore[union-attr]
            batchers = queues.get()
            if node not in batchers:
                send = functools.partial(self._send_batch, script, self._batch_link())
                batchers[node] = Batcher(self, send)
            return batchers[node].submit(key, argument)

        return functools.partial(self._evaluate_now, script), submit

    def evaluate_all(
        self, script: Script, items: Sequence[Item], *, aside: bool = False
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

    def prepare(self, *, allow_eviction: bool) -> Flow[None]:
        if not (allow_eviction or self.eviction_checked):
            yield from self._refuse_eviction()
        elif not self.mapped:  # learn which of a cluster's nodes has which keys
            yield from self._call(ClientLink.primaries)
            self.mapped = True

    def _refuse_eviction(self) -> Flow[None]:
        """Raise if a primary may drop keys before they expire."""

        def check(link: ClientLink) -> Flow[None]:
            for node in (yield from link.primaries()):
                try:
                    # Managed services block CONFIG GET, but not INFO.
                    memory = yield from link.ask(node, "INFO", "memory")
                except NoPermissionError:
                    raise UnsafeStore(
                        f"cannot tell whether {self.label} evicts keys: give this Redis user "
                        f"the permission +info. {_LET_THROUGH}"
                    ) from None
                policy = memory.get("maxmemory_policy", "noeviction")
                if policy != "noeviction" and memory.get("maxmemory") != 0:
                    raise UnsafeStore(
                        f"{self.label} has the eviction policy {policy}, which can drop a key "
                        "and let its effect happen again: set maxmemory-policy to noeviction. "
                        f"{_LET_THROUGH}"
                    )

        yield from self._call(check)
        self.eviction_checked = self.mapped = True

    def node_of(self, key: bytes) -> str | None:
        """None but on a cluster, whose nodes can fail apart."""
        if not self.cluster:
            return None
        return self._aside.get().node_of(key) or self._link.get().node_of(key)

    def rejected(self, message: str) -> StoreUnavailable:
        """Describe a script's error."""
        if self._url and not self.cluster and "READONLY" in message:
            # A failover has made this server a replica, and the address now leads elsewhere.
            if sockets := self._sockets.get():
                sockets.disconnect()
            for link in (self._link.get(), self._aside.get()):
                link.client.connection_pool.disconnect(inuse_connections=False)
            with contextlib.suppress(RuntimeError):  # no event loop here
                self._loop_link.get().disconnect_soon()
        return self.unavailable(message)

    def _ask(self, node: object, *command: object) -> Flow[Any]:
        return self._call(lambda link: link.ask(node, *command))

    def _call(self, work: Callable[[ClientLink], Flow[T]], *, aside: bool = False) -> Flow[T]:
        """Do `work` beside the caller, who waits no longer than the deadline."""
        link = (self._aside if aside else self._link).get()
        flow, deadline = self._resending(lambda: work(link)), time.monotonic() + TIMEOUT
        if self.needs_loop:
            task = jobs.in_task(arun(flow))
            try:
                if not (yield jobs.finished(task, TIMEOUT)):
                    raise self.silent()
            finally:
                task.cancel()
            return task.result()
        threads = jobs.Turnstile(1) if aside else self._threads.get()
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

    def _resending(self, work: Callable[[], Flow[T]]) -> Flow[T]:
        began = time.monotonic()
        try:
            try:
                return (yield from work())
            except redis.ConnectionError as error:
                if not _is_stale(error, began):
                    raise
            return (yield from work())
        except _FAILURES as error:
            raise self.unavailable(error) from None

    def _evaluate_now(self, script: Script, key: bytes, argument: bytes) -> Any:
        items = [(key, argument)]
        if not (sockets := self._sockets.get()):
            return run(self.evaluate_all(script, items))[0]
        # A socket's time-outs are deadline enough. The usual case takes the short way.
        began = time.monotonic()
        try:
            reply = sockets.ask((b"EVALSHA", script.sha, *script.operands((key,), (argument,))))
            if type(reply) is list:
                return reply[0]
        except _FAILURES as error:
            if not _is_stale(error, began):
                raise self.unavailable(error) from None
        return run(self._resending(lambda: script.run(sockets, items, cluster=False)))[0]

    def _send_batch(self, script: Script, link: "Link", batcher: Batcher, batch: Batch) -> None:
        wire = getattr(link, "wire", None)
        if not wire:
            return self._send_with_care(script, link, batcher, batch)

        def on_reply(reply: Any) -> None:
            if not isinstance(reply, Exception):
                batcher.settle(batch, reply)
            elif batch.abort:
                self._send_with_care(script, link, batcher, batch)

        batch.abort = wire.transport.abort
        command = (b"EVALSHA", script.sha, *script.operands(batch.keys, batch.arguments))
        wire.request(command, on_reply)
        return None

    def _send_with_care(self, script: Script, link: "Link", batcher: Batcher, batch: Batch) -> None:
        """Send from a task, which can connect, load the script and try again."""
        items = list(zip(batch.keys, batch.arguments, strict=True))
        if self._url or self.needs_loop:
            flow = self._resending(lambda: script.run(link, items, cluster=self.cluster))
        else:
            flow = self.evaluate_all(script, items)

        def on_done(task: asyncio.Task[list[Any]]) -> None:
            error = (
                self.unavailable("the call was cancelled") if task.cancelled() else task.exception()
            )
            batcher.settle(batch, error if isinstance(error, Exception) else task.result())

        task = jobs.in_task(arun(flow))
        task.add_done_callback(on_done)
        batch.abort = task.cancel

    def _batch_link(self) -> "Link":
        return self._loop_link.get() if self._url else self._link.get()

    def _new_link(self, connect: Callable[[], Any]) -> ClientLink:
        replicas = self._url.replicas if self._url else 0
        return ReplicatedLink(connect, replicas) if replicas else ClientLink(connect)

    def _make_sockets(self) -> "Sockets | None":
        if not (self._url and self._url.is_plain and HIREDIS_AVAILABLE):
            return None
        from onceward.storage.redis_sockets import Sockets

        return Sockets(self._url.settings())

    def _make_loop_link(self) -> "ClientLink | Pipe":
        assert self._url
        if not (self._url.is_plain and HIREDIS_AVAILABLE):
            return self._new_link(self._url.async_client)
        from onceward.storage.redis_pipe import Pipe

        return Pipe(self._url.settings())


def _is_stale(error: Exception, began: float) -> bool:
    return isinstance(error, redis.ConnectionError) and time.monotonic() <= began + _RESEND_WITHIN


def _twin(client: redis.Redis) -> redis.Redis:
    pool = client.connection_pool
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
