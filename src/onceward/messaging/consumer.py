"""The consumer as a user makes it: checking its options, and starting its fetcher and worker."""

import asyncio
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

from onceward.errors import ConfigurationError
from onceward.messaging import observed
from onceward.messaging.brokers import open_broker
from onceward.messaging.brokers.base import TIMEOUT, Broker, Guarantee, Subscription
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.checkpoints import Checkpoints
from onceward.messaging.consuming.config import ConsumerConfig
from onceward.messaging.consuming.fetcher import DeliveryBuffer, Fetcher
from onceward.messaging.consuming.inbox import Inbox
from onceward.messaging.consuming.stages import SessionStage, Stage
from onceward.messaging.consuming.worker import AckFirstWorker, AckLastWorker, Worker
from onceward.messaging.database import executor_for
from onceward.messaging.gaps import refusing_gaps
from onceward.messaging.message import Message, check_name
from onceward.messaging.outbox.readers import DEFAULT_RETENTION
from onceward.runtime import background
from onceward.runtime.backoff import Backoff, Schedule
from onceward.runtime.durations import Duration, seconds
from onceward.runtime.flow import Flow, run
from onceward.runtime.functions import is_generator, signature_of
from onceward.runtime.options import whole_number
from onceward.runtime.service import Service, Until
from onceward.storage.registry import VARIABLE, StoreLike, open_store
from onceward.storage.sessionmakers import Maker, maker_for, store_with
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import SqlStore

if TYPE_CHECKING:
    from onceward.messaging.brokers.kafka.base import KafkaBase

GuaranteeName = Literal["effectively-once", "at-least-once", "at-most-once"]
DEFAULT_GUARANTEE: GuaranteeName = "effectively-once"
DEFAULT_BACKOFF: Backoff = "exponential"
DEFAULT_ATTEMPTS, DEFAULT_DELAY, DEFAULT_LEASE = 5, 0.5, 30
# PostgreSQL slows down for everyone once a transaction has more than 64 savepoints that wrote.
DEFAULT_BATCH, _MAX_BATCH_MESSAGES = 64, 500


class BaseConsumer(Service):
    _handler_parameters = "db, message"  # in effectively-once

    def __init__(
        self,
        broker: "StoreLike",
        topic: str,
        handler: Callable[..., object],
        *,
        group: str,
        store: "StoreLike | None" = None,
        delivery: GuaranteeName = DEFAULT_GUARANTEE,
        ordered: bool = True,
        attempts: int = DEFAULT_ATTEMPTS,
        backoff: Backoff = DEFAULT_BACKOFF,
        delay: Duration = DEFAULT_DELAY,
        max_delay: Duration | None = None,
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
            topic: The topic to read.
            handler: A function of `(db, message)` in effectively-once, and else of `(message)`.
            group: The consumers of one group share one inbox, and each group gets every message.
            store: The SQL database of the inbox and dead letters. By default it is
                `$ONCEWARD_STORE`, or else the broker if that is a SQL store.
            delivery: How many times a message may take effect.
            ordered: Whether the messages of one partition key run one at a time, in order.
            attempts: How many runs of the handler a message gets, including those that kill the
                process, before it becomes a dead letter.
            backoff: How the pauses between those attempts grow.
            delay: The first pause.
            max_delay: The longest pause. By default it is 60 s, or `delay` if that is longer.
            lease: How soon a dead consumer's messages go to another.
            message_id: A function that returns a message's id, for producers that keep it in the
                body or a header.
            retention: How long a Redis stream or the outbox keeps a message. The inbox keeps its id
                twice as long.
            batch: The most messages in one transaction.
            session: Your own sessionmaker, to make the handler's `db`.
            options: Settings for librdkafka or pika.
        """
        super().__init__()
        check_name("topic", topic, ConfigurationError)
        check_name("group", group, ConfigurationError)
        if delivery not in list(Guarantee):
            raise ConfigurationError(f"delivery is one of {', '.join(Guarantee)}, not {delivery!r}")
        is_atomic = Guarantee(delivery) is Guarantee.EFFECTIVELY_ONCE
        check_handler(handler, self._handler_parameters if is_atomic else "message")
        if session and not is_atomic:
            raise ConfigurationError(f"session is for effectively-once: {delivery} has no db")
        if message_id is not None and (not callable(message_id) or is_async(message_id)):
            raise ConfigurationError("message_id must be a plain function of the message")
        if max_delay is None:
            max_delay = max(seconds("delay", delay, zero=True), 60)
        self._is_async = is_async(handler)
        self._broker = self._open_broker(broker, options)
        if self._broker.system == "kafka":
            # The user's function must see that a record has no id, to fall back on another.
            cast("KafkaBase", self._broker).derives_ids = message_id is None
            handler, message_id = refusing_gaps(handler), message_id and refusing_gaps(message_id)
        self._config = config = ConsumerConfig(
            group=group,
            topic=topic,
            guarantee=Guarantee(delivery),
            handler=_failing_if_cancelled(handler) if self._is_async else handler,
            ordered=bool(ordered),
            attempts=whole_number("attempts", attempts, 1),
            backoff=Schedule(backoff=backoff, delay=delay, max_delay=max_delay),
            batch=whole_number("batch", batch, 1, _MAX_BATCH_MESSAGES),
            lease=seconds("lease", lease),
            retention=seconds("retention", retention),
            message_id=message_id,
            telemetry=observed.GroupTelemetry(group, topic, self._broker.system),
        )
        self._broker.check(self._subscription())
        self._executor = executor = self._open_store(broker, store, session)
        self._maker = maker_for(executor.store, session) if executor and config.is_atomic else None

    def __repr__(self) -> str:
        return f"<the group {self._config.group} on {self._config.topic} at {self._broker.label}>"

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
            elif self._config.guarantee is Guarantee.AT_MOST_ONCE:
                return None
        # An async handler that has no db can have its attempts counted through either driver.
        wanted = None if self._is_async and not self._config.is_atomic else self._is_async
        return executor_for(store_with(session, store), is_async=wanted)

    def _subscription(self, checkpoints: Checkpoints | None = None) -> Subscription:
        config = self._config
        return Subscription(
            config.topic,
            config.group,
            config.ordered,
            config.lease,
            config.retention,
            config.guarantee,
            checkpoints,
            patience=self._patience,
        )

    def _serve(self, until: Until) -> Flow[bool]:
        # Unordered consumers share the work, so each takes little until it knows its own speed.
        buffer = DeliveryBuffer(self._config.batch if self._config.ordered else 1)
        executor, checkpoints = self._executor, None
        if executor and not executor.store.in_memory:
            loop = asyncio.get_running_loop() if self._is_async else None
            checkpoints = Checkpoints(executor, self._config.group_id, loop)
        fetcher = Fetcher(self._broker, self._subscription(checkpoints), buffer, until)
        fetching = background.in_thread(lambda: run(fetcher.run()))
        try:
            with observed.reporting_gauges(self._executor):
                if until is Until.ONE_PASS:
                    yield from fetcher.wait_for_first_fetch(self._is_stopping)
                return (yield from self._worker(buffer, until).run())
        finally:
            fetcher.end()
            yield background.finished(fetching, TIMEOUT)
            if checkpoints:
                yield from checkpoints.flush()

    def _worker(self, buffer: DeliveryBuffer, until: Until) -> Worker:
        config, executor = self._config, self._executor
        if config.guarantee is Guarantee.AT_MOST_ONCE:
            return AckFirstWorker(config, executor, buffer, until, self._is_stopping)
        assert executor
        make_stage = functools.partial(self._stage, executor.store)
        return AckLastWorker(config, executor, buffer, until, self._is_stopping, make_stage)

    def _stage(self, store: SqlStore, inbox: Inbox) -> Stage:
        """Return what runs the handlers of one batch."""
        config = self._config
        return SessionStage(config, store, self._maker, inbox) if self._maker else Stage(config)


def check_handler(handler: Callable[..., object], parameters: str) -> None:
    """Raise unless `handler` can be called with `parameters`, such as "db, message"."""
    if is_generator(handler):
        raise ConfigurationError("the handler is a generator, whose body would never run")
    try:
        signature_of(handler, follow_wrapped=False).bind(*parameters.split())
    except TypeError:
        raise ConfigurationError(f"the handler must be a function of ({parameters})") from None
    except ValueError:  # some built-in functions have no signature
        pass


def is_async(handler: Callable[..., object]) -> bool:
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def _failing_if_cancelled(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Make awaiting a cancelled task a failure of the handler, instead of the consumer's end."""

    @functools.wraps(handler)
    async def wrapper(*args: object) -> object:
        try:
            return await handler(*args)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("something that the handler awaited was cancelled") from error

    return wrapper
