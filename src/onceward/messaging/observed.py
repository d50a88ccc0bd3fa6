"""Messaging's metrics and spans."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from onceward import telemetry
from onceward.errors import OncewardError
from onceward.messaging import admin
from onceward.messaging.database import executor_for
from onceward.messaging.message import Message
from onceward.runtime.flow import Flow, run
from onceward.storage.sql.executor import SqlExecutor
from onceward.storage.sql.store import SqlStore
from onceward.telemetry import Labels, Telemetry

_TOPIC, _GROUP = "messaging.destination.name", "messaging.consumer.group.name"
_AGE, _BACKLOG, _DEAD = "onceward.outbox.age", "onceward.outbox.backlog", "onceward.dead_letters"
# Each gauge, and its name among the totals of `admin.count_holds`.
_HOLDS = {
    "onceward.holds.keys": "keys",
    "onceward.holds.age": "age_seconds",
    "onceward.holds.parked": "parked",
    "onceward.holds.waiting": "waiting",
}
# Counting a backlog of millions takes seconds.
_COUNT_TIMEOUT = 60.0


class GroupTelemetry:
    """Counts and traces the messages of one group on one topic. `system` is the kind of broker."""

    def __init__(self, group: str, topic: str, system: str) -> None:
        self._labels = {_TOPIC: topic, _GROUP: group}
        self._span_name = f"process {topic}"
        self._operation = {"messaging.system": system, "messaging.operation.name": "process"}

    def count(self, outcome: str, messages: int = 1) -> None:
        if messages and (current := telemetry.current()):
            current.messages(messages, self._labels | {"onceward.outcome": outcome})

    def trace(self, message: Message, handling: Flow[Exception | None]) -> Flow[Exception | None]:
        """Wrap in a span the flow that runs a handler and returns its exception."""
        current = telemetry.current()
        return self._in_span(current, message, handling) if current else handling

    def _in_span(
        self, current: Telemetry, message: Message, handling: Flow[Exception | None]
    ) -> Flow[Exception | None]:
        with current.span(self._span_name, self._labels | self._operation, message.headers) as span:
            if error := (yield from handling):
                span.fail(error)
            return error


@contextlib.contextmanager
def reporting_gauges(executor: SqlExecutor | None) -> Iterator[None]:
    """Report the store's backlogs, holds and dead letters for as long as the block runs."""
    with contextlib.ExitStack() as stack:
        if executor and not executor.store.in_memory:
            gauges = executor.store.part(_Gauges)
            stack.enter_context(telemetry.reading(gauges.backlogs, _AGE, _BACKLOG))
            stack.enter_context(telemetry.reading(gauges.holds, *_HOLDS))
            stack.enter_context(telemetry.reading(gauges.dead_letters, _DEAD))
        yield


class _Gauges:
    """Reads the gauges. A store that does not answer gives no reading, rather than an old one."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store

    def backlogs(self) -> Iterator[tuple[str, float, Labels]]:
        for row in self._read(admin.backlogs):
            labels = {_TOPIC: row["topic"], "onceward.reader": row["reader"] or ""}
            yield _AGE, row["age_seconds"] or 0, labels
            yield _BACKLOG, row["backlog"], labels

    def holds(self) -> Iterator[tuple[str, float, Labels]]:
        for row in self._read(admin.count_holds):
            for gauge, total in _HOLDS.items():
                yield gauge, row[total] or 0, {_TOPIC: row["topic"], _GROUP: row["group"]}

    def dead_letters(self) -> Iterator[tuple[str, float, Labels]]:
        for row in self._read(admin.count_dead_letters):
            yield _DEAD, row["count"], {_TOPIC: row["topic"], _GROUP: row["group"]}

    def _read(self, query: Callable[..., list[dict[str, Any]]]) -> list[dict[str, Any]]:
        try:
            executor = executor_for(self._store.for_own_thread())
            # This has the usual time-out, so that a hung store does not hold the export up.
            run(executor.call(lambda db: db.exec_driver_sql("SELECT 1").close()))
            return run(executor.call(query, timeout=_COUNT_TIMEOUT))
        except OncewardError:
            return []
