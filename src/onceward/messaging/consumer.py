"""The consumer as a user makes it: checking its options, and starting its fetchers and worker."""

import asyncio
import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

from onceward.errors import ConfigurationError
from onceward.messaging import observed
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import TIMEOUT, Broker, Guarantee, Subscription
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.checkpoints import Checkpoints
from onceward.messaging.consuming import failures
from onceward.messaging.consuming.config import ConsumerConfig
from onceward.messaging.consuming.fetcher import DeliveryBuffer, Fetcher, Wakeup
from onceward.messaging.consuming.inbox import worker_token
from onceward.messaging.consuming.stages import SessionStage, Stage
from onceward.messaging.consuming.topics import AckFirst, AckLast
from onceward.messaging.consuming.worker import Worker
from onceward.messaging.database import executor_for
from onceward.messaging.handlers import (
    Handler,
    check_function,
    failing_if_cancelled,
    handler_of,
    is_async,
)
from onceward.messaging.message import Message, check_name
from onceward.messaging.outbox.readers import DEFAULT_RETENTION
from onceward.runtime import background, hints
from onceward.runtime.backoff import Backoff
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, run
from onceward.runtime.options import whole_number
from onceward.runtime.service import Service, Until
from onceward.storage.registry import VARIABLE, StoreLike, open_store
from onceward.storage.sessionmakers import Maker, maker_for, store_with
from onceward.storage.sql import schema
from onceward.storage.sql.adapters.sqlalchemy import PooledTransaction
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.pools import Pool
from onceward.storage.sql.transactions import step_on

if TYPE_CHECKING:
    from onceward.messaging.brokers.kafka.base import KafkaBase

Function = Callable[..., object]
GuaranteeName = Literal["effectively-once", "at-least-once", "at-most-once"]
AfterDeadLetter = Literal["hold", "continue"]
DEFAULT_GUARANTEE: GuaranteeName = "effectively-once"
DEFAULT_BACKOFF: Backoff = "exponential"
DEFAULT_DELAY, DEFAULT_LEASE = 0.5, 30
DEFAULT_BATCH, _MAX_BATCH_MESSAGES = 256, 500
_MAX_CONCURRENCY = 1000


class BaseConsumer(Service):
    _db_parameter = "db, "
    _has_outputs = False

    def __init__(
        self,
        broker: "StoreLike",
        topic: str | Mapping[str, Function],
        handler: Function | None = None,
        *,
        group: str,
        store: "StoreLike | None" = None,
        delivery: GuaranteeName = DEFAULT_GUARANTEE,
        ordered: bool = True,
        concurrency: int = 1,
        attempts: int | None = None,
        backoff: Backoff = DEFAULT_BACKOFF,
        delay: Duration = DEFAULT_DELAY,
        max_delay: Duration | None = None,
        on_dead_letter: Function | None = None,
        after_dead_letter: AfterDeadLetter = "hold",
        lease: Duration = DEFAULT_LEASE,
        message_id: Callable[[Message], object] | None = None,
        retention: Duration = DEFAULT_RETENTION,
        batch: int = DEFAULT_BATCH,
        session: Maker | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Check the options. Nothing connects until it runs. Durations are seconds or timedeltas.

        Args:
            broker: The URL of Kafka, RabbitMQ, Redis or a SQL store, or your own client or engine.
            topic: The topic to read, or a dict with a handler for each of several topics.
            handler: A function of `(db, message)` in effectively-once, and else of `(message)`.
                Annotate it `Message[Paid]` for a typed body, or `list[Message]` for a batch.
            group: The consumers of one group share one inbox, and each group gets every message.
            store: The SQL database of the inbox and dead letters. By default it is
                `$ONCEWARD_STORE`, or else the broker if that is a SQL store.
            delivery: How many times a message may take effect.
            ordered: Whether the messages of one partition key run one at a time, in order.
            concurrency: How many keys it works on at once: in threads, or tasks for `async def`.
            attempts: How many runs of the handler a message gets before it becomes a dead letter.
                By default they span three hours, and those during an outage do not count.
            backoff: How the pauses between those attempts grow.
            delay: The first pause.
            max_delay: The longest pause. By default it is 20 s, and ten minutes once a message has
                failed for a quarter of an hour. With `attempts` it is 60 s.
            on_dead_letter: A function of `(db, message, error)` that commits with a dead letter.
            after_dead_letter: Whether a dead letter's key waits for an operator, or goes on.
            lease: How soon a dead consumer's messages go to another.
            message_id: A function that returns a message's id, for producers that keep it in the
                body or a header.
            retention: How long a Redis stream or the outbox keeps a message. The inbox keeps its id
                twice as long.
            batch: The most messages that a batch handler gets, or that share an acknowledgement.
            session: Your own sessionmaker, to make the handler's `db`.
            options: Settings for librdkafka or pika.
        """
        super().__init__()
        check_name("group", group, ConfigurationError)
        if delivery not in list(Guarantee):
            raise ConfigurationError(f"delivery is one of {', '.join(Guarantee)}, not {delivery!r}")
        if after_dead_letter not in ("hold", "continue"):
            raise ConfigurationError(
                f'after_dead_letter is "hold" or "continue", not {after_dead_letter!r}'
            )
        self._guarantee = Guarantee(delivery)
        is_atomic = self._guarantee is Guarantee.EFFECTIVELY_ONCE
        parameters = f"{self._db_parameter if is_atomic else ''}message"
        handlers = {
            name: self._handler_of(function, parameters)
            for name, function in _functions_by_topic(topic, handler).items()
        }
        hook = on_dead_letter and self._hook_of(on_dead_letter)
        self._is_async = _are_async(handlers, hook)
        if session and not (is_atomic or hook):
            raise ConfigurationError(f"session is for effectively-once: {delivery} has no db")
        if message_id is not None and (not callable(message_id) or is_async(message_id)):
            raise ConfigurationError("message_id must be a plain function of the message")
        self._broker = self._open_broker(broker, options)
        if self._broker.system == "kafka":
            # The user's function must see that a record has no id, to fall back on another.
            cast("KafkaBase", self._broker).derives_ids = message_id is None
        given = failures.DEFAULT_ATTEMPTS if attempts is None else attempts
        config_of = functools.partial(
            ConsumerConfig,
            group=group,
            guarantee=self._guarantee,
            ordered=bool(ordered),
            concurrency=whole_number("concurrency", concurrency, 1, _MAX_CONCURRENCY),
            attempts=whole_number("attempts", given, 1),
            pause_after=failures.pauses_for(attempts, backoff, delay, max_delay),
            may_pause_topic=attempts is None,
            dead_letter_holds=after_dead_letter == "hold",
            on_dead_letter=hook,
            batch=whole_number("batch", batch, 1, _MAX_BATCH_MESSAGES),
            lease=seconds("lease", lease),
            retention=seconds("retention", retention),
            message_id=message_id,
            has_outputs=self._has_outputs,
        )
        observing = functools.partial(observed.GroupTelemetry, group, system=self._broker.system)
        self._configs = [
            config_of(topic=name, handler=each, telemetry=observing(name))
            for name, each in handlers.items()
        ]
        for config in self._configs:
            self._broker.check(self._subscription(config))
        self._needs_session = is_atomic or bool(hook)
        self._executor = executor = self._open_store(broker, store, session)
        self._maker = (
            maker_for(executor.store, session) if executor and self._needs_session else None
        )
        if is_atomic and executor and executor.store.family == "sqlite":
            for config in self._configs:  # its one write lock is held by the running handler
                config.concurrency = 1

    def __repr__(self) -> str:
        group, topics = self._configs[0].group, ", ".join(each.topic for each in self._configs)
        return f"<the group {group} on {topics} at {self._broker.label}>"

    def _handler_of(self, function: Function, parameters: str) -> Handler:
        return handler_of(function, parameters)

    def _hook_of(self, function: Function) -> Function:
        check_function("on_dead_letter", function, f"{self._db_parameter}message, error")
        return failing_if_cancelled(function)

    def _open_broker(self, broker: "StoreLike", options: Mapping[str, Any] | None) -> Broker:
        return open_broker(broker, options)

    def _open_store(
        self, broker: "StoreLike", store: "StoreLike | None", session: Maker | None
    ) -> SqlExecutor | None:
        """Return the executor of the inbox's store. Only at-most-once can do without one."""
        default = os.environ.get(VARIABLE)  # which may be a Redis, for keys
        if store is None and not session and not (default and open_store(default).kind == "sql"):
            if isinstance(self._broker, Sql):
                store = broker
            elif self._guarantee is Guarantee.AT_MOST_ONCE and not self._needs_session:
                return None
        # An async handler that has no db can have its attempts counted through either driver.
        wanted = None if self._is_async and not self._needs_session else self._is_async
        return executor_for(store_with(session, store), is_async=wanted)

    def _subscription(
        self, config: ConsumerConfig, checkpoints: Checkpoints | None = None
    ) -> Subscription:
        return Subscription(
            config.topic,
            config.group,
            config.ordered,
            config.lease,
            config.retention,
            config.guarantee,
            checkpoints,
            concurrency=config.concurrency,
            is_one_of_several=len(self._configs) > 1,
            patience=self._patience,
        )

    def _serve(self, until: Until) -> Flow[bool]:
        executor = self._executor
        wakeup, token, pool = Wakeup(), worker_token(), self._own_pool()
        make_stage = functools.partial(self._stage, token, pool)
        kind = AckFirst if self._guarantee is Guarantee.AT_MOST_ONCE else AckLast
        topics, fetchers, checkpoints = [], [], list[Checkpoints]()
        for config in self._configs:
            # Unordered consumers share the work, so each takes little until it knows its own speed.
            takes_many = config.ordered or config.handler.takes_batch
            buffer = DeliveryBuffer(max(config.batch * takes_many, config.concurrency), wakeup)
            if executor and not executor.store.in_memory:
                loop = asyncio.get_running_loop() if self._is_async else None
                checkpoints.append(Checkpoints(executor, config.group_id, loop))
            subscription = self._subscription(config, *checkpoints[-1:])
            fetchers.append(Fetcher(self._broker, subscription, buffer, until))
            hook_stage = functools.partial(self._transaction_stage, token, None)
            topics.append(kind(config, executor, buffer, token, self._is_stopping, hook_stage))
        fetching = [background.in_thread(functools.partial(run, each.run())) for each in fetchers]
        try:
            with observed.reporting_gauges(executor):
                for fetcher in fetchers if until is Until.ONE_PASS else ():
                    yield from fetcher.wait_for_first_fetch(self._is_stopping)
                worker = Worker(
                    topics,
                    wakeup,
                    until,
                    self._patience,
                    self._is_stopping,
                    make_stage,
                    self._leave_thread,
                )
                return (yield from worker.run())
        finally:
            for fetcher in fetchers:
                fetcher.end()
            for each in fetching:
                yield background.finished(each, TIMEOUT)
            for saved in checkpoints:
                yield from saved.flush()
            if pool:
                yield step_on(pool.engine, pool.dispose)

    def _own_pool(self) -> Pool | None:
        """Return a connection for each concurrent transaction. The store's pool has too few."""
        config = self._configs[0]
        if not (self._executor and config.is_atomic and config.concurrency > 1):
            return None
        return self._executor.store.own_pool(config.concurrency)

    def _stage(self, token: str, pool: Pool | None) -> Stage:
        """Return what runs a chain of calls."""
        is_atomic = self._guarantee is Guarantee.EFFECTIVELY_ONCE
        return self._transaction_stage(token, pool) if is_atomic else Stage()

    def _transaction_stage(self, token: str, pool: Pool | None) -> Stage:
        assert self._executor
        assert self._maker
        own = PooledTransaction(self._executor.store, "effectively-once", schema.MESSAGES, pool)
        return SessionStage(own, token, self._maker)

    def _leave_thread(self) -> None:
        """Free what the handlers have left in a runner's thread."""


def _functions_by_topic(
    topic: str | Mapping[str, Function], handler: Function | None
) -> Mapping[str, Function]:
    if isinstance(topic, Mapping) == (handler is not None) or not (topic or handler):
        raise ConfigurationError(
            "give a topic and its handler, or else only a dict with a handler for each topic"
            + hints.for_django("Only onceward.django.Consumer takes no broker before them")
        )
    functions = topic if isinstance(topic, Mapping) else None
    for name in functions or [topic]:
        check_name("topic", name, ConfigurationError)
    return functions or {cast(str, topic): cast(Function, handler)}


def _are_async(handlers: Mapping[str, Handler], hook: Function | None) -> bool:
    kinds = {each.is_async for each in handlers.values()} | ({is_async(hook)} if hook else set())
    if len(kinds) > 1:
        raise ConfigurationError(
            "a consumer's handlers and its on_dead_letter must all be `async def`, or none of them"
        )
    return kinds.pop()
