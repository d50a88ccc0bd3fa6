"""Metrics and spans. A provider is set once for a process, so each test has one of its own."""

import asyncio
import contextlib
import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from opentelemetry import baggage, context, metrics, trace
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import Span, Tracer, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.responses import Response

import onceward
from onceward.http.asgi import IdempotencyMiddleware
from onceward.messaging import Consumer, Producer, Relay, send
from onceward.messaging.message import MAX_MESSAGE_BYTES, compose
from onceward.messaging.tables import GROUPS, HOLDS
from onceward.storage.sql.columns import clock
from onceward.workflows import Finisher
from tests.support import processes, stores
from tests.support.waiting import until
from tests.workflows.shop import Shop, failing


class Sdk:
    def __init__(self):
        self.reader, self.exporter = InMemoryMetricReader(), InMemorySpanExporter()
        metrics.set_meter_provider(MeterProvider([self.reader]))
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = trace.get_tracer("test").start_as_current_span

    def read(self, name, *labels):
        data = self.reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {
            " ".join(point.attributes[label] for label in labels): (
                point.count if hasattr(point, "count") else point.value
            )
            for metric in found
            if metric.name == name
            for point in metric.data.data_points
        }

    def everything(self):
        spans = "".join(span.to_json() for span in self.exporter.get_finished_spans())
        return spans + self.reader.get_metrics_data().to_json()


def in_a_process(scenario, *args):
    return processes.together(_with_sdk, 1, scenario, *args)[0]


def _with_sdk(_, start, scenario, *args):
    return scenario(Sdk(), *args)


def keyed_calls(sdk, store):
    def charge(order, amount=1):
        if order == "s3cret-fails" and not onceward.current().error:
            raise ValueError("s3cret")
        if order == "s3cret-nested":
            with contextlib.suppress(onceward.InProgress):
                held(order)

    guard = functools.partial(onceward.idempotent, store, key="order", name="pay", wait=0)
    held, retried = guard()(charge), guard(on_unknown="retry")(charge)
    calls = [(held, "s3cret"), (held, "s3cret"), (held, "s3cret", 2), (held, "s3cret-nested")]
    for call, *arguments in calls + [(each, "s3cret-fails") for each in (held, held, retried)]:
        with contextlib.suppress(ValueError, onceward.OncewardError):
            call(*arguments)
    return (
        sdk.read("onceward.keys.claims", "onceward.outcome"),
        sdk.read("onceward.keys.unknowns", "onceward.name"),
        sdk.read("onceward.store.duration", "onceward.command"),
        sdk.everything(),
    )


@stores.only_store("sqlite", "redis")
def test_claims_are_counted_and_timed_with_no_key_in_sight(store):
    claims, unknowns, commands, everything = in_a_process(keyed_calls, store)
    once = dict.fromkeys(["replay", "key_reused", "in_progress", "unknown", "takeover"], 1)
    assert (claims, unknowns) == ({"first_run": 3} | once, {"pay": 1})
    assert commands == {"claim": 8, "take_over": 1, "finish": 3, "fail": 1}
    assert ("claim pay" in everything, "s3cret" in everything) == (True, False)


def a_request_to_a_consumer(sdk, store, broker, is_async):
    async def app(scope, receive, send_):
        for body in ("fine", "s3cret"):
            send(onceward.current_session(), "orders", body, id=body)
        await Response()(scope, receive, send_)

    async def request():
        transport = httpx.ASGITransport(IdempotencyMiddleware(app, store, atomic=True))
        async with httpx.AsyncClient(transport=transport) as client:
            with sdk.span("request"):
                await client.post("http://shop/", headers={"Idempotency-Key": "s3cret"})

    def handle(db, message):
        with sdk.span("handler"):
            pass
        if message.json() != "fine":
            raise ValueError(message.json())

    async def awaited(db, message):
        handle(db, message)

    asyncio.run(request())
    Relay(store, broker).drain()
    with Producer(broker) as producer:
        producer.send("orders", "fine", id="fine")
    Consumer(
        broker, "orders", awaited if is_async else handle, group="g", store=store, attempts=1
    ).drain()
    spans = sdk.exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    tree = [(s.name, s.parent and names[s.parent.span_id], s.status.is_ok) for s in spans]
    return tree, sdk.read("onceward.messages", "onceward.outcome"), sdk.everything()


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
def test_a_trace_goes_from_a_request_through_the_outbox_to_the_handler(new_store, is_async):
    where = new_store("postgresql"), new_store("redis")
    tree, counts, everything = in_a_process(a_request_to_a_consumer, *where, is_async)
    assert tree == [
        *(("claim http", "request", True), ("request", None, True)),
        *(("handler", "process orders", True), ("process orders", "request", True)),
        *(("handler", "process orders", True), ("process orders", "request", False)),
    ]
    assert (counts, "s3cret" in everything) == ({"done": 1, "failed": 1, "duplicate": 1}, False)


def headers_sent(sdk):
    with sdk.span("request"):
        cases = [(b"", None), (b"", {"Traceparent": "theirs"}), (b"x" * MAX_MESSAGE_BYTES, None)]
        return [list(compose("t", body, None, None, given).headers) for body, given in cases]


def test_the_trace_yields_to_the_senders_headers_and_to_the_limits():
    assert in_a_process(headers_sent) == [["traceparent"], ["Traceparent"], []]


def gauges_of_a_consumer(sdk, store):
    with sa.create_engine(stores.with_driver(store)).begin() as db:
        for topic in ("read", "unread", "unread"):
            send(db, topic, 1)
    consumer = Consumer(store, "read", lambda db, message: 1 / 0, group="g", attempts=1)
    (running := threading.Thread(target=consumer.run)).start()
    topic = "messaging.destination.name"
    dead = until(lambda: sdk.read("onceward.dead_letters", topic))
    until(lambda: sdk.read("onceward.outbox.backlog", topic) == {"read": 0, "unread": 2})
    ages = sdk.read("onceward.outbox.age", topic)
    consumer.stop()
    running.join()
    return dead, ages, sdk.read("onceward.outbox.age", topic)


def test_a_running_consumer_reports_the_outbox_and_dead_letters(new_store):
    dead, ages, afterwards = in_a_process(gauges_of_a_consumer, new_store("postgresql"))
    assert (dead, ages["read"], ages["unread"] > 0, afterwards) == ({"read": 1}, 0, True, {})


def gauges_of_holds(sdk, store):
    consumer = Consumer(store, "t", lambda db, message: None, group="g")
    (running := threading.Thread(target=consumer.run)).start()

    def read():
        names, group = ("keys", "parked", "waiting", "age"), "messaging.consumer.group.name"
        return [sdk.read(f"onceward.holds.{name}", group).get("g") for name in names]

    until(lambda: read() == [0, 0, 0, 0])
    with sa.create_engine(store).begin() as db:
        alike = {"group_id": db.scalar(sa.select(GROUPS.c.id)), "head": 0, "due_at": clock(3600)}
        for id_, key, tail, age in ((b"a" * 16, b"O-1", 3, 600), (b"b" * 16, None, 1, 9000)):
            row = {"id": id_, "partition_key": key, "tail": tail, "held_at": clock(-age)}
            db.execute(HOLDS.insert().values(alike | row))
    readings = read()
    consumer.stop()
    running.join()
    return readings


def test_a_running_consumer_reports_what_is_held(new_store):
    readings = in_a_process(gauges_of_holds, new_store("sqlite"))
    assert readings == [1, 3, 1, pytest.approx(600, abs=100)]


def gauges_of_runs(sdk, store, folder):
    shop = Shop(store, folder, on_unknown="hold")
    shop.buy("done")
    for order, shop.hooks in (("refused", {}), ("A", {"after charge": failing(KeyError())})):
        with contextlib.suppress(onceward.Abort, KeyError):
            shop.buy(order)
    finisher = Finisher([shop.checkout])
    (running := threading.Thread(target=finisher.run)).start()
    counts = until(lambda: sdk.read("onceward.runs", "onceward.name", "onceward.state"))
    ages = sdk.read("onceward.runs.age", "onceward.state")
    finisher.stop()
    running.join()
    return counts, ages


def test_a_running_finisher_reports_the_runs_that_are_not_done(new_store, tmp_path):
    stores.LEDGER.create(sa.create_engine(url := new_store("sqlite")))
    counts, ages = in_a_process(gauges_of_runs, url, tmp_path)
    assert counts == {"checkout stuck": 1, "checkout undone": 1}
    assert 0 < ages["stuck"] < 60


def export_nodes_to_a_file():
    def export():
        while not threading.Event().wait(0.05):
            nodes = sdk.read("onceward.config.nodes", "onceward.config", "onceward.state")
            Path("draft").write_text(json.dumps(nodes))
            Path("draft").replace("nodes.json")

    sdk = Sdk()
    threading.Thread(target=export, daemon=True).start()


def test_the_center_reports_nodes_by_state(bare_edge):
    edge, file = bare_edge, bare_edge.folder / "nodes.json"
    edge.start_center(prepare=export_nodes_to_a_file)
    edge.in_memory(name="never-published")
    edge.in_memory()
    edge.socket().exchange(heartbeat=True)
    edge.publish({"a": "1"})
    none = dict.fromkeys(["app rejected", "app unhealthy", "app offline"], 0)
    wanted = {"app applied": 1, "app pending": 1} | none
    until(lambda: file.exists() and json.loads(file.read_text()) == wanted)


def test_unasked_the_library_does_not_load_opentelemetry():
    source = """if True:
        import sys, onceward
        onceward.idempotent("sqlite://", key="order", name="n")(lambda order: 1)(1)
        assert "opentelemetry" not in sys.modules
    """
    ran = subprocess.run([sys.executable, "-c", source], capture_output=True, check=False)
    assert (ran.returncode, ran.stderr) == (0, b"")


FAILING_CONSUMER = """
import logging, sqlalchemy as sa
from onceward.messaging import Consumer, send
{setup}
engine = sa.create_engine("sqlite:///messages.db")
with engine.begin() as db:
    send(db, "paid", "O-1")
consumer = Consumer(engine, "paid", lambda db, message: 1 / 0, group="billing", attempts=1)
"""


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "logging.basicConfig()",
        "logging.getLogger('onceward').addHandler(logging.StreamHandler())",
    ],
    ids=["no logging", "root handler", "our handler"],
)
@pytest.mark.parametrize(
    "words",
    [
        ("-c", "import shop; shop.consumer.drain()"),
        ("-m", "onceward", "consume", "shop:consumer", "--drain"),
    ],
    ids=["program", "command"],
)
@pytest.mark.thorough("command-our", "program-root")
def test_a_dead_letter_is_reported_once_on_standard_error(tmp_path, setup, words):
    (tmp_path / "shop.py").write_text(FAILING_CONSUMER.format(setup=setup))
    ran = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, ""), ran.stderr
    assert ran.stderr.count("it is a dead letter") == 1


def sent_with_baggage(sdk):
    context.attach(baggage.set_baggage("email", "s3cret"))
    with sdk.span("request"):
        cases = None, {"baggage": "mine"}
        return [compose("t", b"", None, None, given).headers for given in cases]


def test_a_requests_baggage_stays_out_of_messages():
    plain, given = in_a_process(sent_with_baggage)
    assert (list(plain), given) == (["traceparent"], plain | {"baggage": "mine"})


def under_a_broken_sdk(sdk, store, broken):
    def fail(*_, **__):
        raise ValueError

    setattr(*broken, fail)
    charge, got = onceward.idempotent(store, key="order", name="n")(lambda order: 7), []
    with Producer(store) as producer:
        producer.send("t", charge(1) + charge(1))
    Consumer(store, "t", lambda db, message: got.append(message.json()), group="g").drain()
    return got


@pytest.mark.thorough("start_span", "get_meter", "inject", "extract")
@pytest.mark.parametrize(
    "broken",
    [
        (Span, "end"),
        (Tracer, "start_span"),
        (MeterProvider, "get_meter"),
        (CompositePropagator, "inject"),
        (CompositePropagator, "extract"),
    ],
    ids=lambda broken: broken[1],
)
def test_a_fault_in_telemetry_changes_no_outcome(new_store, broken):
    assert in_a_process(under_a_broken_sdk, new_store("sqlite"), broken) == [14]
