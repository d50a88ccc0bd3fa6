"""Time-outs measure a store's silence, and the sweep of keys stays out of others' way."""

import os
import threading
import time

import pytest
import sqlalchemy as sa

import onceward
from onceward import StoreUnavailable
from onceward.coordination.backends import Action, LockCommand, Name
from onceward.coordination.sql import SqlBackend
from onceward.coordination.sql.tables import LOCKS
from onceward.keys.identity import Identity
from onceward.keys.lifecycle import Event
from onceward.keys.records import Command
from onceward.keys.registry import records_of
from onceward.keys.rows import KEYS
from onceward.runtime.flow import arun, run
from onceward.storage.registry import open_store
from onceward.storage.sql import pools, schema, sweep
from onceward.storage.sql.columns import clock
from tests.support import stores
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE, until

TIMEOUT = 0.5


def answering_for(seconds):
    def work(db):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            db.exec_driver_sql("SELECT pg_sleep(0.02)")
        return "done"

    return work


@pytest.mark.parametrize("kind", ["postgresql", "postgresql+asyncpg"])
async def test_work_goes_on_while_the_store_answers(new_store, kind, monkeypatch):
    store = open_store(new_store(kind))

    async def call(work):
        return await arun(store.call(work, timeout=TIMEOUT, revision=schema.NOTHING))

    await arun(store.call(answering_for(0), revision=schema.NOTHING))  # this connects
    assert await call(answering_for(2 * TIMEOUT)) == "done"
    with pytest.raises(StoreUnavailable, match="no answer"):
        await call(lambda db: [db.exec_driver_sql(f"SELECT pg_sleep({s})") for s in (0, PATIENCE)])
    monkeypatch.setattr(pools, "_MAX_SECONDS_WITH_ANSWERS", TIMEOUT)
    with pytest.raises(StoreUnavailable, match="no answer"):
        await call(answering_for(PATIENCE))


def expired_keys(engine, count):
    records = records_of(open_store(engine))
    ids = [os.urandom(16) for _ in range(count)]
    for id_ in ids:
        run(records.apply(Command(Event.FAIL, Identity(id_, "old", "k", ""), "aa", 600)))
    with engine.begin() as db:
        db.execute(KEYS.update().values(expires_at=clock(-1)))
    return ids


@stores.only("mysql")
def test_the_sweep_of_keys_waits_for_no_running_call(engine):
    running, *_ = expired_keys(engine, 4)
    with engine.begin() as rival, engine.connect() as db:
        rival.execute(KEYS.update().where(KEYS.c.id == running).values(expires_at=None))
        sweep.Sweeper(KEYS).sweep_if_due(db, 1)
        until(lambda: db.rollback() or db.scalars(sa.select(KEYS.c.id)).all() == [running])


@stores.only("postgresql")
def test_no_second_sweep_of_keys_starts_beside_a_long_one(engine, monkeypatch):
    sweeper, started, over = sweep.Sweeper(KEYS), [], threading.Event()
    monkeypatch.setattr(sweep, "_MIN_INTERVAL", 0)
    monkeypatch.setattr(sweeper, "_batch", lambda db: (started.append(1), over.wait(PATIENCE)))
    with engine.connect() as db:
        sweeper.sweep_if_due(db, 0)
        until(lambda: started)
        monkeypatch.setattr(sweep.background, "in_thread", started.append)
        sweeper.sweep_if_due(db, 0)
        count = len(started)
        over.set()
        until(lambda: sweeper.sweep_if_due(db, 0) or len(started) > count)
    assert count == 1


@stores.only("sqlite")
def test_a_sweep_that_fails_loses_no_outcome(engine):
    expired_keys(engine, 1)
    with engine.begin() as db:
        db.exec_driver_sql(
            "CREATE TRIGGER refuse BEFORE DELETE ON onceward_keys "
            "BEGIN SELECT RAISE(ABORT, 'refused'); END"
        )

    @onceward.atomic(key="order", name="debit")
    def debit(db, order):
        stores.write(db, order)

    with engine.begin() as db:
        debit(db, "A")
    assert stores.entries(engine) == ["A"]


@pytest.mark.thorough
@stores.only("postgresql", "mysql")
def test_a_distant_store_gets_its_tables_and_releases_many_keys(sql_store, stack, command):
    port = sa.make_url(sql_store).port
    wire = stack.enter_context(Relay(port, delay=0.05))
    distant = sql_store.replace(f":{port}", f":{wire.port}")

    def fail(order):
        raise ConnectionError

    for store, order in [(distant, 0), *((sql_store, order) for order in range(1, 100))]:
        with pytest.raises(ConnectionError):
            onceward.idempotent(store, key="order", name="charge")(fail)(order)
    said = command("keys", "release", "--name", "charge", "--yes", "--store", distant)
    assert "Released 100 keys" in said


@pytest.mark.parametrize("kind", ["key", "lock"])
def test_renewals_share_their_statements_and_keep_their_own_answers(engine, kind):
    store, statements = open_store(engine), []
    ids = [os.urandom(16) for _ in range(100)]

    def command(number, is_renewal, token=None):
        token, lease = token or f"t{number}", 600 if is_renewal else 60
        if kind == "lock":
            action = Action.RENEW if is_renewal else Action.ACQUIRE
            return LockCommand(action, Name(ids[number], "n"), token, lease)
        event = Event.RENEW if is_renewal else Event.CLAIM
        return Command(event, Identity(ids[number], "n", "k", ""), token, lease=lease, keep=600)

    def apply(commands):
        if kind == "lock":
            return [*map(bool, run(SqlBackend(store).lock_in_background(commands)))]
        return [not refusal for refusal in run(records_of(store).apply_in_background(commands))]

    assert all(apply([command(number, False) for number in range(100)]))
    sa.event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    answers = apply([command(0, True, "another"), *(command(n, True) for n in range(1, 100))])
    assert answers == [False] + [True] * 99
    assert sum("onceward" in statement for statement in statements) <= 4
    table = LOCKS if kind == "lock" else KEYS
    with engine.connect() as db:
        renewed = db.scalars(sa.select(table.c.id).where(table.c.lease_until > clock(300)))
        assert {*renewed} == {*ids[1:]}
