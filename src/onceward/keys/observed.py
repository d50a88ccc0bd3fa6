"""A claim's metrics and span."""

import time
from collections.abc import Callable
from typing import TypeVar

from onceward.errors import InProgress, KeyReused, OutcomeUnknown, StoreUnavailable
from onceward.keys.records import Command, Record
from onceward.runtime.flow import Flow
from onceward.telemetry import Telemetry

T = TypeVar("T")
Take = Callable[[Command], Flow[Record | None]]

_REFUSALS = {
    InProgress: "in_progress",
    KeyReused: "key_reused",
    OutcomeUnknown: "unknown",
    StoreUnavailable: "store_unavailable",
}


def acquiring(
    telemetry: Telemetry, name: str, acquire: Callable[[Take], Flow[Record | None]], take: Take
) -> Flow[Record | None]:
    outcome, labels, events = "error", {"onceward.name": name}, []

    def timed_take(command: Command) -> Flow[Record | None]:
        events.append(command.event)
        return timed(telemetry, command, take(command))

    with telemetry.span(f"claim {name}", labels) as span:
        try:
            record = yield from acquire(timed_take)
            outcome = "replay" if record else "first_run" if events[-1] == "claim" else "takeover"
            return record
        except Exception as error:
            refusals = (word for kind, word in _REFUSALS.items() if isinstance(error, kind))
            outcome = next(refusals, outcome)
            raise
        finally:
            span.label("onceward.outcome", outcome)
            telemetry.claims(1, labels | {"onceward.outcome": outcome})


def timed(telemetry: Telemetry, command: Command, work: Flow[T]) -> Flow[T]:
    began = time.perf_counter()
    try:
        return (yield from work)
    finally:
        labels = {"onceward.name": command.identity.name, "onceward.command": str(command.event)}
        telemetry.store_time(time.perf_counter() - began, labels)
