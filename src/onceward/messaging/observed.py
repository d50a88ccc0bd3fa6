"""Messaging's metrics and spans."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from onceward import telemetry
from onceward.errors import OncewardError
from onceward.messaging import admin
from onceward.messaging.consuming.group import ConsumerConfig, PendingMessage
from onceward.messaging.database import Database
from onceward.runtime.flow import Flow, run
from onceward.storage.sql.store import SqlStore
from onceward.telemetry import Labels, Telemetry

_TOPIC, _GROUP = "messaging.destination.name", "messaging.consumer.group.name"
_AGE, _BACKLOG, _DEAD = "onceward.outbox.age", "onceward.outbox.backlog", "onceward.dead_letters"


def handling(
    group: ConsumerConfig, job: PendingMessage, work: Flow[Exception | None]
) -> Flow[Exception | None]:
    seen = telemetry.current()
    return _in_span(seen, group, job, work) if seen else work


def count(group: ConsumerConfig, outcome: str, messages: int = 1) -> None:
    if messages and (seen := telemetry.current()):
        seen.messages(messages, _labels(group) | {"onceward.outcome": outcome})


@contextlib.contextmanager
def watching(database: Database | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if database and not database.store.in_memory:
            gauges = database.store.part(_Gauges)
            stack.enter_context(telemetry.reading(gauges.ages, _AGE, _BACKLOG))
            stack.enter_context(telemetry.reading(gauges.letters, _DEAD))
        yield


def _in_span(
    seen: Telemetry, group: ConsumerConfig, job: PendingMessage, work: Flow[Exception | None]
) -> Flow[Exception | None]:
    about = {"messaging.system": group.system, "messaging.operation.name": "process"}
    with seen.span(f"process {group.topic}", _labels(group) | about, job.message.headers) as span:
        if error := (yield from work):
            span.fail(error)
        return error


def _labels(group: ConsumerConfig) -> Labels:
    return {_TOPIC: group.topic, _GROUP: group.name}


class _Gauges:
    """A store that does not answer gives no reading, rather than an old one."""

    def __init__(self, store: SqlStore) -> None:
        self._store = store

    def _read(self, work: Callable[..., list[dict[str, Any]]]) -> list[dict[str, Any]]:
        return run(Database(self._store.off_its_loop(), is_async=None).call(work))

    def ages(self) -> Iterator[tuple[str, float, Labels]]:
        with contextlib.suppress(OncewardError):
            for each in self._read(admin.backlogs):
                labels = {_TOPIC: each["topic"], "onceward.reader": each["reader"] or ""}
                yield _AGE, each["age_seconds"] or 0, labels
                yield _BACKLOG, each["backlog"], labels

    def letters(self) -> Iterator[tuple[str, float, Labels]]:
        with contextlib.suppress(OncewardError):
            for each in self._read(admin.letter_counts):
                yield _DEAD, each["count"], {_TOPIC: each["topic"], _GROUP: each["group"]}
