"""`update_versioned` on a row that many writers change at once."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from onceward import aio
from onceward.versions import contention, update_versioned
from tests.support.tables import ACCOUNTS, column, engine_for
from tests.support.waiting import PATIENCE, until
from tests.versions.helpers import ACCOUNT, SNAPSHOT, debit, only, put, race


def is_locked(engine):
    with engine.connect() as other:
        try:
            if engine.name == "sqlite":
                other.exec_driver_sql("PRAGMA busy_timeout = 0")
                other.exec_driver_sql("BEGIN IMMEDIATE")
            other.execute(ACCOUNTS.select().with_for_update(nowait=True))
        except sa.exc.OperationalError:
            return True
        finally:
            other.invalidate()
    return False


def test_a_writer_that_is_not_alone_locks_at_once(engine):
    def change(row):
        locks.append(is_locked(engine))
        if len(locks) == 1:
            update_versioned(ours, ACCOUNTS, ACCOUNT, change)
        return debit(row)

    put(engine, ACCOUNTS, **ACCOUNT, balance=2)
    ours, locks = engine_for(engine.url), []
    assert update_versioned(ours, ACCOUNTS, ACCOUNT, change) == 2
    assert locks == [False, True, False]
    ours.dispose()


def test_a_crowd_throws_no_work_away_and_leaves_the_pool_free(setup, engine, monkeypatch):
    def change(row):
        connections.append(crowded.pool.checkedout())
        until(lambda: len(connections) > 1)
        return debit(row)

    monkeypatch.setattr(contention, "_PROGRESS_TIMEOUT", PATIENCE)
    put(engine, ACCOUNTS, **ACCOUNT, balance=64)
    crowded, connections = engine_for(*setup[1]), []
    with ThreadPoolExecutor(64) as threads:
        start = functools.partial(threads.submit, update_versioned, crowded, ACCOUNTS, ACCOUNT)
        debits = [start(change)]
        until(lambda: connections)
        debits += [start(change) for _ in range(63)]
        assert sorted(each.result() for each in debits) == list(range(1, 65))
    # Only a writer that found itself alone does not lock, and so may have to run again.
    assert len(connections) < 96
    assert (max(connections) <= 5, column(engine, ACCOUNTS.c.balance)) == (True, [0])
    crowded.dispose()


def test_a_row_that_other_processes_keep_changing_is_locked_until_it_cools(
    setup, engine, monkeypatch
):
    def change(row):
        locks.append(is_locked(engine))
        if len(locks) == 1:
            for _ in range(3):
                update_versioned(engine, ACCOUNTS, ACCOUNT, debit)
        return debit(row)

    monkeypatch.setattr(contention, "_JUMP_SECONDS", PATIENCE)
    put(engine, ACCOUNTS, **ACCOUNT, balance=100)
    ours, locks = engine_for(*setup[1]), []
    for _ in range(20):
        update_versioned(ours, ACCOUNTS, ACCOUNT, change)
    ours.dispose()
    assert (locks, column(engine, ACCOUNTS.c.balance)) == (
        [False, *[True] * 17, *[False] * 3],
        [77],
    )


@only("postgresql")
def test_writers_behind_a_stalled_one_meet_the_databases_time_out_together(
    setup, engine, monkeypatch
):
    monkeypatch.setattr(contention, "_PROGRESS_TIMEOUT", 0.01)
    put(engine, ACCOUNTS, **ACCOUNT, balance=8)
    ours = engine_for(*setup[1])
    with ThreadPoolExecutor(8) as threads, engine.connect() as holder:
        holder.execute(ACCOUNTS.select().with_for_update())
        for _ in range(8):
            threads.submit(update_versioned, ours, ACCOUNTS, ACCOUNT, debit)
        until(lambda: ours.pool.checkedout() == 8)
    ours.dispose()
    assert column(engine, ACCOUNTS.c.balance) == [0]


def impatient(setup):
    """An engine that soon gives up on a lock, and the list of its time-outs."""
    ours, time_outs = engine_for(*setup[1]), []
    limits = {"postgresql": "lock_timeout = 50", "mysql": "innodb_lock_wait_timeout = 0"}

    @sa.event.listens_for(ours, "connect")
    def limit(driver, _):
        driver.cursor().execute(f"SET {limits[ours.name]}")
        driver.commit()

    sa.event.listen(ours, "handle_error", lambda context: time_outs.append(context.statement))
    return ours, time_outs


@only("postgresql", SNAPSHOT, "mysql")
def test_the_lock_on_a_hot_row_makes_no_writer_time_out(setup, engine):
    """The second holds the lock. The third cannot take it, and the first cannot write."""

    def first(row):
        began.append("first")
        until(lambda: "third" in began)
        return debit(row)

    def second(row):
        began.append("second")
        until(lambda: any(each.startswith("UPDATE") for each in time_outs))
        return debit(row)

    def third(row):
        began.append("third")
        until(lambda: len(debits) == 3 and debits[0].done() and debits[1].done())
        return debit(row)

    put(engine, ACCOUNTS, **ACCOUNT, balance=3)
    (ours, time_outs), began, debits = impatient(setup), [], []
    with ThreadPoolExecutor(3) as threads:
        for change in (first, second, third):
            debits.append(threads.submit(update_versioned, ours, ACCOUNTS, ACCOUNT, change))
            until(lambda name=change.__name__: name in began or debits[-1].done())
        assert sorted(each.result() for each in reversed(debits)) == [1, 2, 3]
    ours.dispose()
    assert (time_outs[0].startswith("SELECT"), column(engine, ACCOUNTS.c.balance)) == (True, [0])


@only("postgresql", "mysql")
@pytest.mark.parametrize(("lock_after", "waits"), [(None, 1), (0, 1), (3, 4)])
def test_a_lock_that_stays_is_reported_as_the_databases_time_out(setup, engine, lock_after, waits):
    put(engine, ACCOUNTS, **ACCOUNT, balance=1)
    ours, time_outs = impatient(setup)
    with engine.connect() as holder:
        holder.execute(ACCOUNTS.select().with_for_update())
        with pytest.raises(sa.exc.OperationalError, match="timeout"):
            update_versioned(ours, ACCOUNTS, ACCOUNT, debit, lock_after=lock_after)
    ours.dispose()
    assert len(time_outs) == waits


def debit_in_eight_threads(engine, _):
    with ThreadPoolExecutor(8) as threads:
        debits = threads.map(
            lambda _: update_versioned(engine, ACCOUNTS, ACCOUNT, debit), range(40)
        )
        return list(debits)


def test_crowds_in_several_processes_lose_no_update(setup, engine):
    put(engine, ACCOUNTS, **ACCOUNT, balance=120)
    versions = [each for some in race(setup, debit_in_eight_threads, 3) for each in some]
    assert (sorted(versions), column(engine, ACCOUNTS.c.balance)) == (list(range(1, 121)), [0])


@only("postgresql")
async def test_tasks_that_are_cancelled_in_the_queue_hold_nobody_up(engine, monkeypatch):
    async def stuck(_):
        began.set()
        await asyncio.Future()

    monkeypatch.setattr(contention, "_PROGRESS_TIMEOUT", 10 * PATIENCE)
    put(engine, ACCOUNTS, **ACCOUNT, balance=4)
    ours, began = create_async_engine(engine.url), asyncio.Event()
    tasks = [
        asyncio.create_task(aio.update_versioned(ours, ACCOUNTS, ACCOUNT, change))
        for change in [stuck] * 6 + [debit] * 4
    ]
    await began.wait()
    for task in tasks[:6]:
        task.cancel()
    assert sorted(await asyncio.wait_for(asyncio.gather(*tasks[6:]), PATIENCE)) == [1, 2, 3, 4]
    await asyncio.wait(tasks)
    await ours.dispose()
