"""A Flink job that fails midway and replays from its checkpoint, and still pays each event once.

    sh scripts/install-flink
    .venv-flink/bin/python examples/flink_sink.py sqlite:///payouts.db [--unguarded]

The store is a SQLAlchemy URL, such as postgresql+psycopg://user@host/database.

A checkpoint rewinds Flink's source and state, but not the rows that a function has committed.
`pay` and `Sink` are what a real job needs. The rest stages the failure.

A sink that copies its source's versions uses `upsert(..., version="version")` in place of `pay`.
Other writes to that table then need `version=False`: see docs/how-to/flink.md.
"""

import argparse
import os
import socket
import sys
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path

import httpx
import sqlalchemy as sa
from pyflink.common import Configuration, Duration, WatermarkStrategy
from pyflink.datastream import MapFunction, StreamExecutionEnvironment
from pyflink.datastream.connectors.file_system import FileSource, StreamFormat

from onceward import atomic

CHECKPOINT, FAILURE, EVENTS = 100, 150, 300  # each is a count of events

metadata = sa.MetaData()
payouts, deliveries = (
    sa.Table(name, metadata, sa.Column("run", sa.String(32)), sa.Column("event", sa.Integer))
    for name in ("flink_payouts", "flink_deliveries")
)


# The ttl must outlast any checkpoint or savepoint that may be restored.
@atomic(name="flink.pay", key=lambda run, event: (run, event), ttl=timedelta(days=7))
def pay(db, run, event):
    db.execute(payouts.insert().values(run=run, event=event))


class Sink(MapFunction):
    """A map, because PyFlink's own sinks can only wrap Java ones."""

    def __init__(self, store, effect, run, fuse):
        self.store, self.effect, self.run, self.fuse = store, effect, run, fuse

    def open(self, context):
        self.engine = sa.create_engine(self.store)  # not earlier: Flink pickles the sink

    def map(self, line):
        event = int(line)
        if event == FAILURE and not self.fuse.exists():
            self.fuse.touch()
            raise RuntimeError("the staged failure")
        with self.engine.begin() as db:
            self.effect(db, self.run, event)
            # Outside the guard, to show the replay.
            db.execute(deliveries.insert().values(run=self.run, event=event))
        return line

    def close(self):
        self.engine.dispose()


def start(sink, inbox, port):
    # Python workers listen on every interface, whatever the bind hosts. So start no pool of them,
    # and run the sink inside the JVM ("thread"), which finds this environment by PATH.
    os.environ["_python_worker_execution_mode"] = "process"  # noqa: SIM112
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    hosts = ["jobmanager.bind-host", "taskmanager.bind-host", "rest.bind-address", "rest.address"]
    settings = dict.fromkeys(hosts, "127.0.0.1") | {
        "rest.bind-port": str(port),
        "parallelism.default": "1",
        "python.execution-mode": "thread",
        "python.executable": sys.executable,
        # `main` asks for the checkpoint, and no timed one may fall between it and the failure.
        "execution.checkpointing.interval": "1 h",
        "execution.checkpointing.min-pause": "1 h",
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": "1",
    }
    config = Configuration()
    for name, value in settings.items():
        config.set_string(name, value)
    env = StreamExecutionEnvironment.get_execution_environment(config)
    files = FileSource.for_record_stream_format(StreamFormat.text_line_format(), inbox)
    source = files.monitor_continuously(Duration.of_millis(100)).build()
    env.from_source(source, WatermarkStrategy.no_watermarks(), "events").map(sink)
    return env.execute_async("payouts")


def main(store, effect):
    run, engine = uuid.uuid4().hex, sa.create_engine(store)
    metadata.create_all(engine)

    def events(table):
        with engine.connect() as db:
            return sorted(db.scalars(sa.select(table.c.event).filter_by(run=run)))

    def until(condition):
        while not (value := condition()):
            if ended.done():
                ended.result()  # raises what ended the job
            time.sleep(0.1)
        return value

    def feed(numbers):
        hidden = Path(inbox, ".part")  # the source skips dot files, so it never reads half of one
        hidden.write_text("".join(f"{number}\n" for number in numbers))
        hidden.rename(Path(inbox, str(numbers[0])))
        until(lambda: numbers[-1] in events(deliveries))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as inbox, httpx.Client(trust_env=False, timeout=60) as rest:
        job = start(Sink(store, effect, run, Path(inbox, ".failed")), inbox, port)
        ended = job.get_job_execution_result()
        checkpoints = f"http://127.0.0.1:{port}/jobs/{job.get_job_id()}/checkpoints"
        feed(range(CHECKPOINT))
        rest.post(checkpoints, json={}).raise_for_status()
        until(lambda: rest.get(checkpoints).json()["latest"]["completed"])
        feed(range(CHECKPOINT, EVENTS))
        restored = until(lambda: rest.get(checkpoints).json()["latest"]["restored"])
        job.cancel().result()

    paid, delivered = events(payouts), events(deliveries)
    again = [event for event in range(EVENTS) if delivered.count(event) > 1]
    print(f"Flink restored checkpoint {restored['id']} and replayed {again[0]} to {again[-1]}.")
    print(f"{EVENTS} events, {len(delivered)} deliveries, {len(paid)} payouts")
    return paid == list(range(EVENTS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("store")
    parser.add_argument("--unguarded", action="store_true", help="pay without @atomic")
    options = parser.parse_args()
    sys.exit(not main(options.store, pay.__wrapped__ if options.unguarded else pay))
