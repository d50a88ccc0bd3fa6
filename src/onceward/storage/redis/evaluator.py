"""The fast paths for running a script on one key, which every guarded call takes."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from onceward.runtime import background
from onceward.runtime.flow import Step, arun, run
from onceward.runtime.scoped import PerLoop
from onceward.storage.redis.batching import Batch, Batcher, Preview
from onceward.storage.redis.scripts import KeyScript
from onceward.storage.redis.store import FAILURES, RedisStore, is_stale


class Evaluator:
    def __init__(self, store: RedisStore, script: KeyScript) -> None:
        self._store, self._script = store, script
        self._queues: PerLoop[dict[str | None, Batcher]] = PerLoop(dict)

    def step(self, key: bytes, argument: bytes) -> Step:
        return Step(self.now, self.soon, (key, argument))

    def now(self, key: bytes, argument: bytes, _: Preview | None = None) -> Any:
        """Run the script and block until its reply, on a plain socket where possible."""
        store, script, items = self._store, self._script, [(key, argument)]
        if not (sockets := store.sockets.get()):
            return run(store.evaluate_all(script, items))[0]
        # The socket's own time-outs serve as the deadline.
        if (began := time.monotonic()) < store.servers.no_wait_until:
            try:
                command = (b"EVALSHA", script.sha, *script.operands((key,), (argument,)))
                (reply,) = sockets.execute(command)
                if type(reply) is list:
                    return reply[0]
            except FAILURES as error:
                if not is_stale(error, began):
                    raise store.unavailable(error) from None
                store.servers.mark_stale()
        return run(store.resending(lambda: store.evaluate_on(sockets, script, items)))[0]

    def soon(self, key: bytes, argument: bytes, preview: Preview | None = None) -> Awaitable[Any]:
        """Queue the script for the next batch, and return an awaitable for its reply."""
        store, batchers = self._store, self._queues.get()
        # Each node has its own queue, so that a hung node holds up only its own keys.
        node = store.batch_link().node_of(key) if store.cluster else None
        if node not in batchers:
            batchers[node] = Batcher(store, functools.partial(self._send, store.batch_link()))
        return batchers[node].submit(key, argument, preview)

    def after_sending(self, key: bytes, callback: Callable[[], None]) -> None:
        """Call back when the batches in which this loop may have queued the key have ended."""
        if background.is_on_a_loop() and (batchers := self._queues.get()):
            node = self._store.batch_link().node_of(key) if self._store.cluster else None
            if node in batchers:
                batchers[node].after_sending(callback)

    def _send(self, link: Any, batcher: Batcher, batch: Batch) -> None:
        servers = self._store.servers
        if not (connection := getattr(link, "connection", None)) and hasattr(link, "connection"):
            servers.mark_stale()  # a new connection may lead to another server
        must_split = servers.is_sharded and len(batch.keys) > 1
        if not connection or must_split or time.monotonic() >= servers.no_wait_until:
            return self._send_from_task(link, batcher, batch)

        def on_reply(reply: Any) -> None:
            if not isinstance(reply, Exception):
                batcher.settle(batch, reply)
            elif batch.abort:
                self._send_from_task(link, batcher, batch)

        batch.abort, script = connection.transport.abort, self._script
        command = (b"EVALSHA", script.sha, *script.operands(batch.keys, batch.arguments))
        connection.request(command, on_reply)
        return None

    def _send_from_task(self, link: Any, batcher: Batcher, batch: Batch) -> None:
        """Send from a task, which can connect, load the script, wait for replicas and try again."""
        store, script = self._store, self._script
        items = list(zip(batch.keys, batch.arguments, strict=True))
        if store.has_async_client:
            flow = store.resending(lambda: store.evaluate_on(link, script, items))
        else:
            flow = store.evaluate_all(script, items)

        def on_done(task: asyncio.Task[list[Any]]) -> None:
            cancelled = task.cancelled()
            error = store.unavailable("the call was cancelled") if cancelled else task.exception()
            batcher.settle(batch, error if isinstance(error, Exception) else task.result())

        task = background.in_task(arun(flow))
        task.add_done_callback(on_done)
        batch.abort = task.cancel
