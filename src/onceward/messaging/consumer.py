"""Checking a consumer's options, and putting its parts together."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack

from onceward.errors import ConfigurationError
from onceward.messaging import observed
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import TIMEOUT, Broker, Subscription
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.consuming.acking_first import AckingFirst
from onceward.messaging.consuming.acking_last import AckingLast
from onceward.messaging.consuming.delivery_buffer import DeliveryBuffer
from onceward.messaging.consuming.fetcher import Fetcher
from onceward.messaging.consuming.group import ConsumerConfig, Promise
from onceward.messaging.consuming.inbox import Inbox
from onceward.messaging.consuming.stages import Bare, InTransaction
from onceward.messaging.consuming.worker import Worker
from onceward.messaging.database import Database
from onceward.messaging.handlers import check_handler, failing_if_cancelled, is_async
from onceward.messaging.message import Message, check_name
from onceward.messaging.outbox.readers import RETENTION
from onceward.messaging.service import Service
from onceward.runtime import background
from onceward.runtime.backoff import Schedule
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow
from onceward.runtime.options import refuse_unknown, whole
from onceward.storage.registry import VARIABLE, StoreLike, open_store
from onceward.storage.sessionmakers import Maker, maker_for, store_with
from onceward.storage.sql.store import SqlStore

# PostgreSQL slows down for everyone once a transaction has more than 64 savepoints that wrote.
_BATCH, _MAX_BATCH = 64, 500


class ConsumerOptions(TypedDict, total=False):
    """Durations are seconds or timedeltas."""

    ordered: bool
    """Whether each partition key keeps its order: True."""
    attempts: int
    """How many runs of the handler a message gets, those that kill the process too: 5."""
    backoff: Literal["fixed", "exponential", "jittered"]
    """How the pauses between them grow: "exponential"."""
    delay: Duration
    """The first pause: 0.5 s."""
    max_delay: Duration
    """The longest: 60 s."""
    lease: Duration
    """How soon a dead consumer's messages go to another: 30 s."""
    message_id: Callable[[Message], object] | None
    """For producers that keep the id elsewhere, as in the body."""
    retention: Duration
    """How long a stream or the outbox keeps a message, and half as long as the inbox: 7 days."""
    batch: int
    """The most messages in one transaction: 64."""
    options: Mapping[str, Any] | None
    """Settings for librdkafka or pika."""


class BaseConsumer(Service):
    def __init__(
        self,
        broker: "StoreLike",
        topic: str,
        handler: Callable[..., object],
        *,
        group: str,
        store: "StoreLike | None" = None,
        delivery: Literal["effectively-once", "at-least-once", "at-most-once"] = "effectively-once",
        session: Maker | None = None,
        **options: Unpack[ConsumerOptions],
    ) -> None:
        """Nothing connects until it runs.

        The handler takes `(db, message)` in effectively-once, and else only the message.
        """
        super().__init__()
        self._group = _group(group, topic, handler, delivery, options)
        self._is_async = is_async(handler)
        self._broker = self._open(broker, options.get("options"))
        self._broker.check(self._subscription())
        self._group.system = self._broker.system
        is_atomic = self._group.is_atomic
        if session and not is_atomic:
            raise ConfigurationError(f"session is for effectively-once: {delivery} has no db")
        usual = os.environ.get(VARIABLE)  # which may be a Redis, for keys
        has_store = store is not None or session or (usual and open_store(usual).kind == "sql")
        if not has_store and isinstance(self._broker, Sql):
            store, has_store = broker, True
        self._database = self._maker = None
        if has_store or self._group.promise is not Promise.AT_MOST_ONCE:
            # A blocking driver can keep the books of an async handler that has no db.
            wanted = self._is_async if is_atomic or not self._is_async else None
            self._database = Database(store_with(session, store), is_async=wanted)
            self._maker = maker_for(self._database.store, session) if is_atomic else None
        if self._is_async:
            self._group.handler = failing_if_cancelled(handler)

    def _open(self, broker: "StoreLike", options: Mapping[str, Any] | None) -> Broker:
        return open_broker(broker, options)

    def __repr__(self) -> str:
        return f"<the group {self._group.name} on {self._group.topic} at {self._broker.label}>"

    def _subscription(self) -> Subscription:
        group = self._group
        return Subscription(group.topic, group.name, group.ordered, group.lease, group.retention)

    def _serve(self, *, drains: bool) -> Flow[None]:
        # Out of order, it starts small, until it knows how fast its handler is.
        buffer = DeliveryBuffer(self._group.batch if self._group.ordered else 1)
        fetcher = Fetcher(self._broker, self._subscription(), buffer, drains=drains)
        feeding = background.in_thread(fetcher.serve)
        try:
            with observed.watching(self._database):
                yield from self._worker(buffer).work()
        finally:
            fetcher.end()
            yield background.finished(feeding, TIMEOUT)

    def _worker(self, buffer: DeliveryBuffer) -> Worker:
        def is_stopping() -> bool:
            return self._is_stopping

        if self._group.promise is Promise.AT_MOST_ONCE:
            return AckingFirst(self._group, self._database, buffer, is_stopping)
        assert self._database
        stage = functools.partial(self._stage, self._database.store)
        return AckingLast(self._group, self._database, buffer, is_stopping, stage)

    def _stage(self, store: SqlStore, inbox: Inbox) -> Bare:
        group = self._group
        return InTransaction(group, store, self._maker, inbox) if self._maker else Bare(group)


def _group(
    name: str, topic: str, handler: Callable[..., object], delivery: str, options: ConsumerOptions
) -> ConsumerConfig:
    refuse_unknown(options, ConsumerOptions, "a consumer has")
    check_name("topic", topic, ConfigurationError)
    check_name("group", name, ConfigurationError)
    if delivery not in list(Promise):
        raise ConfigurationError(f"delivery is one of {', '.join(Promise)}, not {delivery!r}")
    promise = Promise(delivery)
    check_handler(handler, "db, message" if promise is Promise.EFFECTIVELY_ONCE else "message")
    message_id = options.get("message_id")
    if message_id is not None and (not callable(message_id) or is_async(message_id)):
        raise ConfigurationError("message_id must be a plain function of the message")
    delay = seconds("delay", options.get("delay", 0.5), zero=True)
    pauses = Schedule(
        backoff=options.get("backoff", "exponential"),
        delay=delay,
        max_delay=options.get("max_delay", max(delay, 60)),
    )
    return ConsumerConfig(
        name=name,
        topic=topic,
        promise=promise,
        handler=handler,
        ordered=bool(options.get("ordered", True)),
        attempts=whole("attempts", options.get("attempts", 5), 1),
        pauses=pauses,
        batch=whole("batch", options.get("batch", _BATCH), 1, _MAX_BATCH),
        lease=seconds("lease", options.get("lease", 30)),
        retention=seconds("retention", options.get("retention", RETENTION)),
        message_id=message_id,
    )
