"""Reading what was sent, and delivering a message to a consumer without its broker."""

import asyncio
import copy
import dataclasses
import functools
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, overload

from sqlalchemy import Connection, Engine, inspect, select
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import greenlet_spawn

from onceward.errors import ConfigurationError, OncewardError
from onceward.keys.identity import digest
from onceward.messaging import aio, blocking
from onceward.messaging.brokers.base import Delivery, Guarantee, Ownership
from onceward.messaging.consumer import BaseConsumer
from onceward.messaging.consuming.failures import MessageAttempt
from onceward.messaging.consuming.fetcher import DeliveryBuffer, Wakeup
from onceward.messaging.consuming.inbox import Plan, worker_token
from onceward.messaging.consuming.runners import Job
from onceward.messaging.consuming.stages import SessionStage
from onceward.messaging.consuming.topics import POLL_SECONDS, AckFirst, AckLast, Topic
from onceward.messaging.consuming.worker import Worker
from onceward.messaging.message import Message, check_name, compose, decode
from onceward.messaging.tables import DELAYED, INBOX, OUTBOX
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow, arun, awaiting, pause, run
from onceward.runtime.options import whole_number
from onceward.runtime.service import Until
from onceward.storage import fixtures
from onceward.storage.fixture_transactions import FixtureTransaction, maker_in, store_of
from onceward.storage.sql import dialects, schema, texts
from onceward.storage.sql.adapters import AsyncDb, Db, transaction_of
from onceward.storage.sql.adapters.bridge import PlainTransaction
from onceward.storage.sql.adapters.sqlalchemy import SqlAlchemyTransaction
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import PoolKind, SqlStore
from onceward.storage.sql.transactions import CallerTransaction, OwnTransaction, run_here
from onceward.testing import crashes, process

T = TypeVar("T")

_OWNER = "effectively-once"


@overload
def sent(db: "Db | Engine", topic: str | None = None) -> list[Message]: ...  # type: ignore[overload-overlap]
@overload
def sent(db: "AsyncDb | AsyncEngine", topic: str | None = None) -> Awaitable[list[Message]]: ...
def sent(db: Any, topic: str | None = None) -> list[Message] | Awaitable[list[Message]]:
    """Return the messages that `db` sees in the outbox, oldest first, and then the delayed ones.

    `db` is what `send` takes, or an engine. Await the result if it is async. Without `topic`, this
    returns the messages of all topics.
    """
    if topic is not None:
        check_name("topic", topic, ConfigurationError)
    if isinstance(db, AsyncEngine):
        return greenlet_spawn(_read_from, db.sync_engine, topic)
    if isinstance(db, Engine):
        return _read_from(db, topic)
    given = transaction_of(db)
    if given.is_async:
        return given.awaited(_read_in, given, topic)
    return given.call(_read_in, given, topic)


def _read_in(db: CallerTransaction, topic: str | None) -> list[Message]:
    """Begin no transaction that outlasts this, since its snapshot could hide later messages."""
    if isinstance(db, SqlAlchemyTransaction) and not db.blocking.in_transaction():
        return _read_from(db.session.get_bind() if db.session else db.connection(), topic)
    is_ours = isinstance(db, PlainTransaction) and not db.is_open()
    messages = _read(db.connection(), topic)
    if is_ours and isinstance(db, PlainTransaction) and db.is_open():
        run_here(_finished(db.driver.rollback()))
    return messages


def _finished(call: object) -> Flow[None]:
    yield awaiting(call)


def _read_from(bind: Engine | Connection, topic: str | None) -> list[Message]:
    if isinstance(bind, Engine):
        with bind.connect() as connection:
            return _read(connection, topic)
    if bind.in_transaction():
        return _read(bind, topic)
    with bind.begin():
        return _read(bind, topic)


def _read(connection: Connection, topic: str | None) -> list[Message]:
    # The outbox is in the engine's schema, even if this connection has turned to a tenant's.
    translation = connection.engine.get_execution_options().get("schema_translate_map") or {}
    as_utf8 = functools.partial(texts.as_utf8, dialects.family(connection.dialect))
    messages = []
    for table, order in (OUTBOX, ["number"]), (DELAYED, ["due_at", "number"]):
        if not inspect(connection).has_table(table.name, translation.get(None)):
            continue
        c = table.c
        query = select(as_utf8(c.topic), as_utf8(c.id), c.body, c.partition_key, as_utf8(c.headers))
        options = {"schema_translate_map": translation or None}
        rows = connection.execute(query.order_by(*c[*order]), execution_options=options)
        for name, id_, body, key, headers in rows:
            if topic in (None, name := name if isinstance(name, str) else name.decode()):
                messages.append(decode(name, id_, body, key, headers)[0])
    return messages


@overload
def deliver(
    consumer: blocking.Consumer,
    body: object,
    *,
    times: int = 1,
    topic: str | None = None,
    id: object = None,
    partition_key: object = None,
    headers: Mapping[str, str] | None = None,
) -> None: ...
@overload
def deliver(
    consumer: aio.Consumer,
    body: object,
    *,
    times: int = 1,
    topic: str | None = None,
    id: object = None,
    partition_key: object = None,
    headers: Mapping[str, str] | None = None,
) -> Awaitable[None]: ...
def deliver(
    consumer: BaseConsumer,
    body: object,
    *,
    times: int = 1,
    topic: str | None = None,
    id: object = None,
    partition_key: object = None,
    headers: Mapping[str, str] | None = None,
) -> Awaitable[None] | None:
    """Give a consumer a message as its broker would, and raise what its handler raises.

    The real handler and inbox run, and nothing connects to the broker. Await the result if the
    consumer is from `onceward.aio`.

    Args:
        consumer: The consumer, which need not be running.
        body: What `send` takes, or a `Message` from `sent`, or a list of those for one batch.
        times: How often the same message arrives.
        topic: Needed only if the consumer has several.
        id: The message's id. The default is a new one. In a `crash_points` loop, it is the same
            for equal bodies until the next crash.
        partition_key, headers: As for `send`.
    """
    if not isinstance(consumer, blocking.Consumer | aio.Consumer):
        raise ConfigurationError(f"deliver takes a Consumer, not {type(consumer).__name__}")
    whole_number("times", times, 1)
    topics = [config.topic for config in consumer._configs]
    messages = _messages_of(topics, body, topic, id, partition_key, headers)
    flow = _deliver(copy.copy(consumer), messages, times)
    if isinstance(consumer, aio.Consumer):
        return arun(flow) if consumer._is_async else background.off_loop(run, flow)
    if not consumer._is_async:
        return run(flow)
    if background.is_on_a_loop():
        raise ConfigurationError("an event loop is running here: use onceward.aio.Consumer")
    return asyncio.run(arun(flow))


def _messages_of(
    topics: Sequence[str],
    body: object,
    topic: str | None,
    id_: object,
    key: object,
    headers: Mapping[str, str] | None,
) -> list[Message]:
    given = body if isinstance(body, list) else [body]
    if messages := [each for each in given if isinstance(each, Message)]:
        if len(messages) < len(given) or any(x is not None for x in (topic, id_, key, headers)):
            raise ConfigurationError(
                "a Message has its own topic, id, partition_key and headers: give only messages"
            )
    elif topic is None and len(topics) > 1:
        raise ConfigurationError(f"this consumer reads {', '.join(topics)}: name one with topic=")
    else:
        message = compose(topics[0] if topic is None else topic, body, key, id_, headers)
        if id_ is None and (crash := crashes.of_this_pass()):
            id_ = uuid.UUID(bytes=digest(crash.key, message.topic, message.body), version=4)
            message = compose(message.topic, body, key, id_, headers)
        messages = [message]
    if unread := {each.topic for each in messages} - {*topics}:
        raise ConfigurationError(f"this consumer reads {', '.join(topics)}, not {min(unread)}")
    return messages


def _deliver(consumer: BaseConsumer, messages: Sequence[Message], times: int) -> Flow[None]:
    """`consumer` is a copy, which may be turned to the test's transaction."""
    _use_tests_database(consumer)
    for _ in range(times):
        wakeup, token, errors = Wakeup(), worker_token(), list[BaseException]()
        topics = [
            _topic_with(consumer, name, messages, wakeup, token, errors)
            for name in dict.fromkeys(each.topic for each in messages)
        ]
        stages = functools.partial(consumer._stage, token, None)
        for _ in range(round(TIMEOUT / POLL_SECONDS)):
            worker = Worker(topics, wakeup, Until.ONE_PASS, 0, errors.__len__, stages, lambda: None)  # type: ignore[arg-type]
            yield from worker.run()
            if errors:
                raise errors[0]
            if all(topic.buffer.is_empty for topic in topics):
                break
            yield pause(POLL_SECONDS)
        else:
            raise OncewardError("another consumer is running this message, and has not finished")


def _use_tests_database(consumer: Any) -> None:
    if alias := getattr(consumer, "_using", None):
        from onceward.storage.sql.adapters.django import DjangoBlock, of_alias

        # Only Django's own connection sees into a TestCase, or into a database in memory.
        blocks = functools.partial(DjangoBlock, alias, _OWNER, schema.MESSAGES)
        consumer._executor = _Executor(of_alias(alias).store, blocks)
    elif consumer._executor and (fixture := fixtures.current(consumer._maker)):
        store = store_of(fixture)
        if store.is_async != consumer._is_async and (store.is_async or consumer._maker):
            raise ConfigurationError(
                "the handler and the test's connection must both be async, or both be sync"
            )
        own = functools.partial(FixtureTransaction, fixture, _OWNER, queues=False)
        make = maker_in(fixture, consumer._maker, store.is_async)
        consumer._executor = _Executor(store, own)
        consumer._transaction_stage = lambda token, _: SessionStage(own(), token, make)


class _Executor(SqlExecutor):
    """Does the inbox's work on the connection that the test uses."""

    def __init__(self, store: SqlStore, new_transaction: Callable[[], OwnTransaction]) -> None:
        super().__init__(store, schema.MESSAGES)
        self._new_transaction = new_transaction

    def call(self, work: Callable[..., T], *args: Any, **options: Any) -> Flow[Any]:
        def in_test(connection: Connection) -> T:
            vars(connection)[dialects.IN_TEST] = True
            try:
                return work(connection, *args)
            finally:
                del vars(connection)[dialects.IN_TEST]

        if options.get("kind") is PoolKind.RENEWALS:  # from a thread that must not use it
            return None
        own = self._new_transaction()
        try:
            result = yield from own.begin(in_test)
            with process.no_points():
                yield from own.commit(lambda: None, lambda before, after: None, TIMEOUT)
        finally:
            yield from own.rollback()
        return result


class _Buffer(DeliveryBuffer):
    """Stands in for the broker, which takes each acknowledgement at once."""

    def release(self, deliveries: Sequence[Delivery], *, ack: bool) -> None:
        super().release(deliveries, ack=False)

    def request_confirmed_ack(self, delivery: Delivery) -> Future[bool]:
        return background.in_place(lambda: True)


class _Delivering(Topic):
    """Runs only the test's messages, and collects their errors."""

    errors: list[BaseException]

    def take_work(self, *, now: bool) -> Flow[None]:
        yield from ()
        self.scheduler.take_arrivals()

    def _note_errors(self, attempts: Sequence[MessageAttempt]) -> None:
        errors = (each.error for each in attempts if each.error)
        self.errors += (OncewardError(each) if isinstance(each, str) else each for each in errors)


class _AckFirst(_Delivering, AckFirst):
    def _log(self, attempt: MessageAttempt) -> None:
        super()._log(attempt)
        self._note_errors([attempt])


class _AckLast(_Delivering, AckLast):
    message_ids: Sequence[bytes] = ()

    def sweep(self) -> Flow[None]:
        yield from super().sweep()
        # A message that has failed runs again when it is delivered again, without its pause.
        if ids := self.message_ids:
            self.message_ids = ()
            hastening = INBOX.update().where(INBOX.c.id.in_(ids)).values(due_at=None)
            yield from self.executor.write(lambda db: db.execute(hastening).close())

    def note_results(self, job: Job) -> None:
        super().note_results(job)
        self._note_errors(job.attempts)

    def _follow(self, plan: Plan) -> Flow[None]:
        self._note_errors(plan.given_up)
        return super()._follow(plan)


def _topic_with(
    consumer: BaseConsumer,
    name: str,
    messages: Sequence[Message],
    wakeup: Wakeup,
    token: str,
    errors: list[BaseException],
) -> Topic:
    """Return the worker's object for one topic, with that topic's messages in its buffer."""
    config = next(each for each in consumer._configs if each.topic == name)
    config = dataclasses.replace(config, concurrency=1)  # so that the handler runs in this thread
    ownership = Ownership(None)
    deliveries = [Delivery(each, None, ownership, None) for each in messages if each.topic == name]
    (buffer := _Buffer(len(deliveries), wakeup)).deliver(deliveries)
    kind = _AckFirst if config.guarantee is Guarantee.AT_MOST_ONCE else _AckLast
    hook_stage = functools.partial(consumer._transaction_stage, token, None)
    topic = kind(config, consumer._executor, buffer, token, lambda: False, hook_stage)
    topic.errors = errors
    if isinstance(topic, _AckLast):
        topic.message_ids = [config.identify(each).inbox_id for each in deliveries]
    return topic
