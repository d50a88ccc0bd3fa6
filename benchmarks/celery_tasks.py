"""An `AtomicTask` beside a plain Celery task that inserts the same row, with fsync on."""

import os
import time
import uuid
import warnings
from typing import NamedTuple

import celery
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

import onceward
from benchmarks.figures import Figure
from benchmarks.harness import Samples
from onceward.celery import AtomicTask
from tests.support import processes, stores
from tests.support.brokers import RabbitMq
from tests.support.relay import Relay
from tests.support.servers import Postgres, Redis
from tests.support.waiting import until

TITLE = "Celery tasks that insert a row, tasks a second"
ROUNDS, TASKS = 15, 120
THREADS = 8


class Case(NamedTuple):
    orm: str = "SQLAlchemy"
    pool: str = "prefork"
    broker: str = "Redis"
    delay: float = 0
    padding: int = 0
    """The size of an argument that the task does not use."""

    def __str__(self):
        more = [", 1 ms away"] * bool(self.delay) + [", 100 kB of arguments"] * bool(self.padding)
        return f"{self.orm}, {self.pool}, {self.broker}{''.join(more)}"


CASES = (
    Case(),
    Case(pool="threads"),
    Case(broker="RabbitMQ"),
    Case(orm="Django"),
    Case(delay=0.001),
    Case(padding=100_000),
)


def app_on(broker, queue):
    return celery.Celery("shop", broker=broker, task_default_queue=queue)


def work(case, store, broker, queue, ended):
    warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")
    if case.orm == "Django":  # with this, Celery closes Django's connections after each task
        os.environ["DJANGO_SETTINGS_MODULE"] = "tests.shops.djangoshop.project"
    app, options = app_on(broker, queue), {}
    if case.orm == "Django":
        from tests.shops.djangoshop import project

        project.configure(DATABASES={"default": project.database(store)})
        from tests.shops.djangoshop.models import Entry

        def insert(number, _):
            Entry.objects.create(entry=f"O-{number}")
    else:
        options["session"] = sessionmaker(sa.create_engine(stores.with_driver(store)))

        def insert(number, sessions):
            with sessions() as db:
                db.add(stores.Entry(entry=f"O-{number}"))
                db.commit()

    @app.task(name="plain")
    def plain(number, padding):
        insert(number, options.get("session"))

    @app.task(name="atomic", base=AtomicTask, **options)
    def atomic(number, padding):
        insert(number, onceward.current_session)

    def note_end(args, **_):
        ended[args[0]] = time.perf_counter()

    celery.signals.task_postrun.connect(note_end)
    if case.pool == "threads":  # which with a limit stands idle until a poll sends its ACKs
        app.conf.worker_prefetch_multiplier = 0
    alone = dict.fromkeys(("without_gossip", "without_mingle", "without_heartbeat"), True)
    size = THREADS if case.pool == "threads" else os.cpu_count()
    app.Worker(pool_cls=case.pool, concurrency=size, **alone, quiet=True, loglevel="ERROR").start()


def rates(case, store, broker):
    """One worker gets runs of each task by turns, so that the machine's drift hits both alike."""
    runs, queue = ["plain", "atomic"] * ROUNDS, uuid.uuid4().hex
    ended, samples = processes.CONTEXT.RawArray("d", len(runs) * TASKS), Samples()
    with app_on(broker, queue) as app:
        for number in range(len(ended)):
            app.send_task(runs[number // TASKS], [number, "x" * case.padding])
    with processes.child(work, case, store, broker, queue, ended):
        until(lambda: time.sleep(0.2) or all(ended), patience=300)
    for at, name in enumerate(runs):
        times = sorted(ended[at * TASKS : (at + 1) * TASKS])[TASKS // 10 : -TASKS // 10]
        samples.add(name, value=(len(times) - 1) / (times[-1] - times[0]))
    return samples.median("plain"), samples.median("atomic")


def figures(cases=CASES):
    with Postgres(durable=True) as server, server.empty() as url, Redis() as redis:
        stores.LEDGER.create(engine := sa.create_engine(stores.with_driver(url)))
        onceward.migrate(url)
        with RabbitMq() as rabbit:
            for case in cases:
                broker = (redis if case.broker == "Redis" else rabbit).url
                with Relay(server.port, case.delay) as relay:
                    store = url.replace(f":{server.port}", f":{relay.port}") if case.delay else url
                    theirs, ours = rates(case, store, broker)
                yield Figure(str(case), ours, "a plain task", theirs)
        engine.dispose()
