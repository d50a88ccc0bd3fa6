"""The short ways to run a script for one key, which every call of a user's takes."""

import asyncio
import functools
import time
from collections.abc import Awaitable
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
        store, script, items = self._store, self._script, [(key, argument)]
        if not (sockets := store.sockets.get()):
            return run(store.evaluate_all(script, items))[0]
        # A socket's time-outs are deadline enough.
        if (began := time.monotonic()) < store.servers.no_wait_until:
            try:
                command = (b"EVALSHA", script.sha, *script.operands((key,), (argument,)))
                (reply,) = sockets.ask(command)
                if type(reply) is list:
                    return reply[0]
            except FAILURES as error:
                if not is_stale(error, began):
                    raise store.unavailable(error) from None
                store.servers.doubt()
        return run(store.resending(lambda: store.evaluate_on(sockets, script, items)))[0]

    def soon(self, key: bytes, argument: bytes, preview: Preview | None = None) -> Awaitable[Any]:
        """Concurrent tasks share their round trips."""
        store, batchers = self._store, self._queues.get()
        # A queue for each node, so that one hung node holds up only its own keys.
        node = store.batch_link().node_of(key) if store.cluster else None
        if node not in batchers:
            batchers[node] = Batcher(store, functools.partial(self._send, store.batch_link()))
        return batchers[node].submit(key, argument, preview)

    def _send(self, link: Any, batcher: Batcher, batch: Batch) -> None:
        servers = self._store.servers
        if not (wire := getattr(link, "wire", None)) and hasattr(link, "wire"):
            servers.doubt()  # a new connection may lead to another server
        must_split = servers.is_sharded and len(batch.keys) > 1
        if not wire or must_split or time.monotonic() >= servers.no_wait_until:
            return self._send_with_care(link, batcher, batch)

        def on_reply(reply: Any) -> None:
            if not isinstance(reply, Exception):
                batcher.settle(batch, reply)
            elif batch.abort:
                self._send_with_care(link, batcher, batch)

        batch.abort, script = wire.transport.abort, self._script
        command = (b"EVALSHA", script.sha, *script.operands(batch.keys, batch.arguments))
        wire.request(command, on_reply)
        return None

    def _send_with_care(self, link: Any, batcher: Batcher, batch: Batch) -> None:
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
