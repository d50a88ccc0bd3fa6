"""Consuming messages in the transactions of Django's ORM."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from asgiref.sync import async_to_sync
from django import db as django_db
from django.db import DEFAULT_DB_ALIAS, connections

from onceward import messaging
from onceward.messaging.consumer import (
    DEFAULT_ATTEMPTS,
    DEFAULT_BACKOFF,
    DEFAULT_BATCH,
    DEFAULT_DELAY,
    DEFAULT_GUARANTEE,
    DEFAULT_LEASE,
    GuaranteeName,
    check_handler,
    is_async,
)
from onceward.messaging.consuming.config import PendingMessage
from onceward.messaging.consuming.inbox import Inbox
from onceward.messaging.consuming.stages import Stage, TransactionStage
from onceward.messaging.message import Message
from onceward.messaging.outbox.readers import DEFAULT_RETENTION
from onceward.runtime.backoff import Backoff
from onceward.runtime.durations import Duration
from onceward.runtime.flow import Flow, Step
from onceward.runtime.service import Until
from onceward.storage.registry import StoreLike
from onceward.storage.sql import schema
from onceward.storage.sql.adapters.django import DjangoBlock, of_alias
from onceward.storage.sql.adapters.sqlalchemy import check_other_sessions
from onceward.storage.sql.guards import GuardedTransaction
from onceward.storage.sql.store import SqlStore


class Consumer(messaging.Consumer):
    """Runs `handler(message)` on each message of a topic. Its ORM writes commit with the inbox."""

    _handler_parameters = "message"

    def __init__(
        self,
        topic: str,
        handler: Callable[[Message], object],
        *,
        group: str,
        broker: "StoreLike | None" = None,
        using: str = DEFAULT_DB_ALIAS,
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
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`using` is the alias of the inbox's database, which is also the default `broker`.

        The other options are those of `onceward.messaging.Consumer`.
        """
        check_handler(handler, "message")
        self._using, self._given_broker, self._broker_options = using, broker, options
        engine = of_alias(using).engine
        super().__init__(
            engine if broker is None else broker,
            topic,
            # A transaction belongs to one thread, to which Django brings the handler's queries.
            async_to_sync(handler) if is_async(handler) else handler,  # type: ignore[arg-type]
            group=group,
            store=engine,
            delivery=delivery,
            ordered=ordered,
            attempts=attempts,
            backoff=backoff,
            delay=delay,
            max_delay=max_delay,
            lease=lease,
            message_id=message_id,
            retention=retention,
            batch=batch,
            options=options,
        )

    def _serve(self, until: Until) -> Flow[bool]:
        # Since this was made, the test runner may have pointed the alias at another database.
        engine = of_alias(self._using).engine
        if self._given_broker is None:
            self._broker = self._open_broker(engine, self._broker_options)
        self._executor = self._open_store(engine, engine, None)
        return super()._serve(until)

    def _stage(self, store: SqlStore, inbox: Inbox) -> Stage:
        _close_dead_connections()
        if not self._config.is_atomic:
            return Stage(self._config)
        block = DjangoBlock(self._using, "effectively-once", schema.MESSAGES)
        return _OrmStage(self._config, block, inbox)


def _close_dead_connections() -> None:
    """Do what Django does between requests, so that the next handler connects anew."""
    for wrapper in connections.all(initialized_only=True):
        is_suspect = wrapper.connection and wrapper.errors_occurred and not wrapper.in_atomic_block
        if is_suspect and not wrapper.is_usable():
            with contextlib.suppress(django_db.Error):
                wrapper.close()


class _OrmStage(TransactionStage):
    def _run_handler(self, guard: GuardedTransaction, pending: PendingMessage) -> Flow[object]:
        db, savepoint, handler = self._own.db, self._savepoint, self._config.handler
        savepoint.nested = None
        db.call(savepoint.set)
        db.enter(savepoint)
        result = yield Step(handler, handler, (pending.lend(),))
        guard.check()
        check_other_sessions(guard)
        db.prepare_to_leave(savepoint)
        return result

    def _keep(self) -> None:
        super()._keep()
        self._own.db.leave(self._savepoint)

    def _undo(self) -> None:
        if self._savepoint.nested is not None:
            self._own.db.abort(self._savepoint)
        super()._undo()
