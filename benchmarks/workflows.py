"""A checkout that writes, calls and writes, beside dbos and absurd-sdk on PostgreSQL."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import sqlalchemy as sa
from absurd_sdk import Absurd
from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from benchmarks.atomic_postgres import relay_until_killed
from benchmarks.figures import Figure
from benchmarks.harness import Samples
from onceward.workflows import Finisher, workflow
from tests.support import processes
from tests.support.servers import Postgres

TITLE = "A checkout that writes, calls and writes, runs a second"
ROUNDS, FINISHED_RUNS, POLLS = 9, 1_000_000, 100
# The title, the delay to the database, the lines of an order, and the runs in each round.
CASES = [("", 0, 1, 60), (", 100 kB order", 0, 2000, 15), (", 1 ms away", 0.001, 1, 10)]
ORDERS = sa.Table(
    "orders",
    sa.MetaData(),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("charge", sa.Text),
)


def reserving(order_id):
    return ORDERS.insert().values(id=order_id)


def confirming(order_id, paid):
    return ORDERS.update().where(ORDERS.c.id == order_id).values(charge=paid["id"])


def reserve(db, order_id):
    db.execute(reserving(order_id))


def charge(lines):
    return {"id": "ch_0001", "cents": sum(line["cents"] for line in lines)}


def confirm(db, order_id, paid):
    db.execute(confirming(order_id, paid))
    return {"order": order_id, **paid}


def ours(engine):
    @workflow(engine, key="order_id", name="checkout")
    def checkout(run, order_id, lines):
        run.write("reserve", reserve, order_id)
        paid = run.call("charge", charge, lines, on_unknown="retry")
        return run.write("confirm", confirm, order_id, paid)

    return checkout


def ours_async(stack, url):
    engine, loop = create_async_engine(url), stack.enter_context(asyncio.Runner())
    stack.callback(lambda: loop.run(engine.dispose()))

    async def reserve(db, order_id):
        await db.execute(reserving(order_id))

    async def charge_async(lines):
        return charge(lines)

    async def confirm(db, order_id, paid):
        await db.execute(confirming(order_id, paid))
        return {"order": order_id, **paid}

    @workflow(engine, key="order_id", name="checkout")
    async def checkout(run, order_id, lines):
        await run.write("reserve", reserve, order_id)
        paid = await run.call("charge", charge_async, lines, on_unknown="retry")
        return await run.write("confirm", confirm, order_id, paid)

    return lambda *args: loop.run(checkout(*args))


def unguarded(engine):
    def checkout(order_id, lines):
        with Session(engine) as db, db.begin():
            reserve(db, order_id)
        paid = charge(lines)
        with Session(engine) as db, db.begin():
            return confirm(db, order_id, paid)

    return checkout


def with_dbos(stack, url, engine):
    DBOS(config={"name": "shop", "system_database_url": url, "log_level": "ERROR"})
    source = SQLAlchemyDatasource.create(url, engine=engine)

    @source.transaction(isolation_level="READ COMMITTED")
    def reserve_step(order_id):
        return reserve(source.sql_session(), order_id)

    @source.transaction(isolation_level="READ COMMITTED")
    def confirm_step(order_id, paid):
        return confirm(source.sql_session(), order_id, paid)

    charge_step = DBOS.step()(charge)

    @DBOS.workflow()
    def body(order_id, lines):
        reserve_step(order_id)
        return confirm_step(order_id, charge_step(lines))

    def checkout(order_id, lines):
        with SetWorkflowID(order_id):
            return body(order_id, lines)

    DBOS.launch()
    stack.callback(DBOS.destroy, destroy_registry=True)
    return checkout


def with_absurd(stack, url, engine):
    """Its worker runs in the caller's thread, so no polling is counted."""
    app, results = stack.enter_context(contextlib.closing(Absurd(url))), []

    def write(function, *args):
        with Session(engine) as db, db.begin():
            return function(db, *args)

    @app.register_task("checkout")
    def body(given, task):
        task.step("reserve", lambda: write(reserve, given["id"]))
        paid = task.step("charge", lambda: charge(given["lines"]))
        results.append(task.step("confirm", lambda: write(confirm, given["id"], paid)))
        return results[-1]

    def checkout(order_id, lines):
        app.spawn("checkout", {"id": order_id, "lines": lines}, idempotency_key=order_id)
        app.work_batch()
        return results.pop()

    app.create_queue()
    return checkout


def measure(url, delay, size, count):
    lines = [{"sku": f"A-{number:05}", "quantity": 2, "cents": 4200} for number in range(size)]
    with contextlib.ExitStack() as stack:
        if delay:
            port, (near, far) = sa.make_url(url).port, processes.CONTEXT.Pipe()
            stack.enter_context(processes.child(relay_until_killed, port, delay, far))
            url = url.replace(f":{port}", f":{near.recv()}")
        engine = sa.create_engine(url.replace("://", "+psycopg://"))
        stack.callback(engine.dispose)
        contenders = {
            "def": ours(engine),
            "async def": ours_async(stack, engine.url),
            "dbos": with_dbos(stack, url, engine),
            "absurd-sdk": with_absurd(stack, url, engine),
            "no guard": unguarded(engine),
        }
        samples = Samples()
        for round_ in range(-1, ROUNDS):
            for name, checkout in contenders.items():
                began = time.perf_counter()
                for order_id in [str(uuid.uuid4()) for _ in range(count)]:
                    assert checkout(order_id, lines) == {"order": order_id, **charge(lines)}
                if round_ >= 0:
                    samples.add(name, value=count / (time.perf_counter() - began))
        return {name: samples.median(name) for name in contenders}


def poll_time(engine):
    finisher, samples = Finisher([ours(engine)]), Samples()
    for _ in range(POLLS):
        began = time.perf_counter()
        assert not finisher.run_once()
        samples.add(value=1000 * (time.perf_counter() - began))
    return samples.median()


def idle_poll(engine):
    before = poll_time(engine)
    with engine.begin() as db:
        db.exec_driver_sql(
            "INSERT INTO onceward_runs (id, name, key, fingerprint, credentials, state, token, "
            "attempts, steps, started_at, due_at, expires_at) SELECT decode(md5(n::text), 'hex'), "
            "name, n::text, fingerprint, credentials, state, token, 0, steps, started_at, due_at, "
            "expires_at FROM (SELECT * FROM onceward_runs LIMIT 1) AS done, "
            f"generate_series(1, {FINISHED_RUNS}) AS n"
        )
    title = "The finisher's idle pass with a million finished runs, ms"
    return Figure(title, poll_time(engine), "with 1,700", before, is_cost=True, is_alike=False)


def figures():
    with Postgres(durable=True) as server, server.empty() as url:
        engine = sa.create_engine(url.replace("://", "+psycopg://"))
        ORDERS.create(engine)
        command = Path(sys.executable).with_name("absurdctl")
        environment = os.environ | {"ABSURD_DATABASE_URL": url}
        subprocess.run([command, "init"], env=environment, check=True, capture_output=True)
        for title, *case in CASES:
            rates = measure(url, *case)
            for peer in ("dbos", "absurd-sdk", "no guard"):
                yield Figure(f"`@workflow`{title}", rates["def"], peer, rates[peer])
            yield Figure(f"`@workflow`, async{title}", rates["async def"], "dbos", rates["dbos"])
        yield idle_poll(engine)
        engine.dispose()
