"""Metrics and spans for OpenTelemetry. Until a program sets a provider, none are made.

A label is a name that the programmer chose, or one of a few words: never a key, an id or an error's
text.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from opentelemetry.metrics import Observation
    from opentelemetry.trace import Span

Labels: TypeAlias = dict[str, str]
# Gives the gauge, the value and the labels of each reading.
Source: TypeAlias = Callable[[], Iterable[tuple[str, float, Labels]]]

_GAUGES = {
    "onceward.outbox.age": ("s", "The age of the oldest message that a reader has yet to take"),
    "onceward.outbox.backlog": ("{message}", "Messages that a reader has yet to take"),
    "onceward.dead_letters": ("{message}", "Dead letters in the store"),
    "onceward.config.nodes": ("{node}", "Nodes in each state"),
}
_SECONDS = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5]
_APIS = ("opentelemetry.trace", "opentelemetry.metrics")

_making = threading.Lock()
_telemetry: "Telemetry | None" = None
_sources: dict[object, tuple[Source, frozenset[str]]] = {}


class Telemetry:
    def __init__(self) -> None:
        from opentelemetry import metrics, propagate, trace

        self._metrics, self._propagate, self._trace = metrics, propagate, trace
        self._tracer, meter = trace.get_tracer("onceward"), metrics.get_meter("onceward")
        self.claims = meter.create_counter(
            "onceward.keys.claims", "{claim}", "Calls and requests with a key, by what came of it"
        )
        self.unknowns = meter.create_counter(
            "onceward.keys.unknowns", "{attempt}", "Attempts that left their outcome unknown"
        )
        self.store_time = meter.create_histogram(
            "onceward.store.duration",
            "s",
            "One command for a key",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self.messages = meter.create_counter(
            "onceward.messages", "{message}", "What consumers did with messages"
        )
        for name, about in _GAUGES.items():
            meter.create_observable_gauge(name, [functools.partial(self._observe, name)], *about)

    @contextlib.contextmanager
    def span(
        self, name: str, labels: Labels, headers: Mapping[str, str] | None = None
    ) -> Iterator["Span"]:
        """With a message's headers, it continues the trace of the message's sender."""
        kinds = self._trace.SpanKind
        with self._tracer.start_as_current_span(
            name,
            None if headers is None else self._propagate.extract(headers),
            kinds.INTERNAL if headers is None else kinds.CONSUMER,
            labels,
            record_exception=False,  # whose text may quote a key or a body
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                self.fail(span, error)
                raise

    def fail(self, span: "Span", error: BaseException) -> None:
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(self._trace.StatusCode.ERROR)

    def trace_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        self._propagate.inject(headers)
        return headers

    def _observe(self, gauge: str, _: Any) -> list["Observation"]:
        # Two consumers of one store would each read it, and say the same.
        readers = {source for source, gauges in list(_sources.values()) if gauge in gauges}
        return [
            self._metrics.Observation(value, labels)
            for read in readers
            for name, value, labels in read()
            if name == gauge
        ]


def current() -> Telemetry | None:
    global _telemetry
    if not _telemetry and "opentelemetry" in sys.modules and _has_a_provider():
        with _making:
            _telemetry = _telemetry or Telemetry()
    return _telemetry


@contextlib.contextmanager
def reading(source: Source, *gauges: str) -> Iterator[None]:
    """Have the exporter's thread ask `source` for these gauges, while the block lasts."""
    current()
    _sources[ticket := object()] = source, frozenset(gauges)
    try:
        yield
    finally:
        del _sources[ticket]


def _has_a_provider() -> bool:
    """The API's own providers do nothing, and are not quick about it."""
    for name, getter in zip(_APIS, ("get_tracer_provider", "get_meter_provider"), strict=True):
        get = getattr(sys.modules.get(name), getter, None)
        if get and not type(get()).__module__.startswith(_APIS):
            return True
    return False
