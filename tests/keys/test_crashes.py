"""kill -9 before and after each I/O step, then a retry from another process."""

import asyncio
import itertools
import signal
from pathlib import Path

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

import onceward
from onceward import atomic, current_session, idempotent
from onceward.http.asgi import IdempotencyMiddleware
from tests.support import processes, stores
from tests.support.stores import entries, states, write
from tests.support.waiting import PATIENCE
from tests.support.web import client_of, keyed, problem_of

SURFACES = pytest.mark.parametrize("surface", ["decorator", "middleware"])


def post(effect, order, edge, **options):
    async def app(scope, receive, send):
        effect()
        await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body", "body": order.encode()})

    async def request():
        async with client_of(IdempotencyMiddleware(app, wait=PATIENCE, **options)) as client:
            response = await client.post("/", headers=keyed(order))
            edge()
            if response.status_code != 201:
                assert problem_of(response) == (500, "outcome-unknown")
                raise onceward.OutcomeUnknown
            return response.text

    return asyncio.run(request())


def pay_atomically(surface, url, order, step=None):
    edge = processes.die_at_step(step) if step else lambda: None
    if surface == "middleware":

        def effect():
            write(current_session(), order)
            current_session().commit()

        return post(effect, order, edge, store=url, atomic=True)

    @atomic(key="order", name="pay", wait=PATIENCE)
    def pay(db, order):
        write(db, order)
        return order

    with Session(sa.create_engine(stores.with_driver(url), poolclass=sa.NullPool)) as db:
        receipt = pay(db, order)
        db.commit()
        return receipt


def pay_leased(surface, url, folder, order, step=None):
    edge = processes.die_at_step(step) if step else lambda: None

    def effect():
        edge()
        with open(Path(folder, order), "a") as file:
            file.write("x")
        edge()

    if surface == "middleware":
        return post(effect, order, edge, store=url, lease=0.2)

    @idempotent(url, key="order", name="pay", lease=0.2, wait=PATIENCE)
    def pay(order):
        effect()
        return order

    return pay(order)


def kills(function, *args):
    """Gives each order whose process was killed, one step later each time, until one lives."""
    for step in itertools.count(1):
        code = processes.exit_code(function, *args, f"O-{step}", step)
        assert code in (0, -signal.SIGKILL)
        yield f"O-{step}"
        if code == 0:
            return


@SURFACES
@pytest.mark.thorough(
    "sqlite-middleware", "mysql-middleware", "postgresql-decorator", "mysql-decorator"
)
@pytest.mark.thorough("sqlite")
def test_atomic_has_exactly_one_effect(engine, sql_store, surface):
    onceward.migrate(sql_store)
    orders, survived = [], set()
    for order in kills(pay_atomically, surface, sql_store):
        survived.add(order in entries(engine))
        assert pay_atomically(surface, sql_store, order) == order
        orders.append(order)
    assert entries(engine) == orders
    assert survived == {True, False}
    assert len(orders) > 12


@SURFACES
@pytest.mark.thorough(
    "cluster",
    "mysql",
    "postgresql-middleware",
    "sqlite-decorator",
    "sqlite-middleware",
    "redis-decorator",
)
def test_leased_never_has_two_effects_or_a_silent_zero(store, tmp_path, surface):
    onceward.migrate(store)
    seen = set()
    for order in kills(pay_leased, surface, store, tmp_path):
        try:
            answer = pay_leased(surface, store, tmp_path, order) == order
        except onceward.OutcomeUnknown:
            answer = states(store)[order]
        effects = Path(tmp_path, order)
        seen.add((answer, effects.read_text() if effects.exists() else ""))
    assert seen == {(True, "x"), ("unknown", ""), ("unknown", "x")}


def migrate(url, step):
    processes.die_at_step(step)
    onceward.migrate(url)


@pytest.mark.parametrize("kind", stores.SQL)
@pytest.mark.timeout(400)
@pytest.mark.thorough
def test_a_migration_that_is_killed_is_finished_by_the_next(kind, server, tmp_path):
    for step in itertools.count(2, 2):
        with stores.empty(kind, server, tmp_path) as url:
            code = processes.exit_code(migrate, url, step)
            engine = sa.create_engine(stores.with_driver(url))
            assert idempotent(engine, key="order", name="n")(lambda order: 1)("A") == 1
            assert len(sa.inspect(engine).get_indexes("onceward_keys")) == 4
            engine.dispose()
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert step > 10
