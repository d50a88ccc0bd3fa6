"""Concurrent claims and results on a SQL store share round trips, and follow the same rules."""

import asyncio
import contextvars
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from onceward import StoreUnavailable, idempotent
from onceward.keys import rows
from onceward.keys.leased import Leases
from onceward.keys.lifecycle import Event, State
from onceward.keys.records import Command, new_token
from onceward.keys.registry import records_of
from onceward.runtime import background
from onceward.runtime.flow import arun, run
from onceward.storage.registry import open_store
from onceward.storage.sql import group_commit
from onceward.storage.sql.group_commit import GroupCommit
from tests.keys.test_store_contract import identity, model_of
from tests.support import stores
from tests.support.stores import only, states
from tests.support.waiting import PATIENCE, auntil

SERVERS = only("postgresql", "mysql")
# How a record gets into each state, with the token "aa".
SETUPS = {
    "absent": [],
    "expired": [(Event.FINISH, {"keep": 0.001})],
    "running": [(Event.CLAIM, {"lease": 600})],
    "lapsed": [(Event.CLAIM, {"lease": 0.001})],
    "done": [(Event.FINISH, {"result": b"first"})],
    "unknown": [(Event.FAIL, {"error": "Timeout"})],
    "withdrawn": [(Event.WITHDRAW, {"keep": 600})],
}


async def together(records, commands):
    """Apply the commands at once. Two others go ahead, so that all of these go in groups."""
    ahead = [Command(commands[0].event, identity(), "zz", lease=600) for _ in range(2)]
    return (await asyncio.gather(*(arun(records.apply(c)) for c in [*ahead, *commands])))[2:]


def claims(count):
    return [Command(Event.CLAIM, identity(), new_token(), lease=600) for _ in range(count)]


@pytest.mark.thorough("+")
@pytest.mark.parametrize("kind", [*stores.SQL, *stores.ASYNC_DRIVERS, "postgresql+psycopg2"])
@pytest.mark.parametrize("event", [Event.CLAIM, Event.FINISH])
async def test_a_group_follows_the_life_cycle(new_store, kind, event):
    records, cases = records_of(open_store(new_store(kind))), {}
    for (state, setup), sender in itertools.product(SETUPS.items(), ["aa", "bb"]):
        key = cases[state, sender] = identity()
        for earlier, content in setup:
            await arun(records.apply(Command(earlier, key, "aa", **content)))
    while (await arun(records.read(cases["lapsed", "bb"].id))).state is not State.LAPSED:
        pass
    content = {"lease": 600} if event is Event.CLAIM else {"result": b"second"}
    commands = [Command(event, key, sender, **content) for (_, sender), key in cases.items()]
    refusals = await together(records, commands)
    for ((state, sender), key), refusal in zip(cases.items(), refusals, strict=True):
        state = state.replace("expired", "absent")
        target, record = model_of(event, state, "aa", sender, ""), await arun(records.read(key.id))
        if target:
            assert (refusal, record.state, record.token) == (None, target, sender)
            assert record.result == content.get("result", b"")
        else:
            assert (refusal.state, refusal.token) == (state, "aa")
            assert record is None if state == "withdrawn" else record.token == "aa"
            assert refusal.result == (b"first" if state == "done" else b"")


@SERVERS
async def test_a_group_stores_what_a_single_command_does(sql_store):
    records, result = records_of(open_store(sql_store)), bytes(range(256))
    keys = [identity("a'\"\\%s :b", "shop.pay") for _ in range(3)]
    await together(records, [Command(Event.CLAIM, key, "aa", 100.5, 20.25) for key in keys])
    running = await arun(records.read(keys[0].id))
    assert running.lease_until - running.started_at == pytest.approx(20.25, abs=0.01)
    assert running.expires_at - running.started_at == pytest.approx(120.75, abs=0.01)
    large = result * 256
    endings = zip(keys, [(50, result), (float("inf"), b""), (50, large)], strict=True)
    await together(
        records, [Command(Event.FINISH, k, "aa", keep, result=r) for k, (keep, r) in endings]
    )
    first, empty, big = await together(records, [Command(Event.CLAIM, k, "bb") for k in keys])
    assert (first.identity, first.result, first.lease_until) == (keys[0], result, None)
    assert first.started_at == running.started_at
    assert first.expires_at - first.updated_at == pytest.approx(50, abs=0.01)
    assert (empty.result, empty.expires_at, big.result) == (b"", None, large)


@SERVERS
async def test_results_of_any_size_arrive_whole(sql_store):
    records = records_of(open_store(sql_store))
    sizes = [n + d for n in (1, 256, 512, 4096, 16_381, 21_845, 32_768, 65_536) for d in (-1, 0, 1)]
    for some in (sizes, *itertools.pairwise(sizes)):
        await together(records, commands := claims(len(some)))
        for command, size in zip(commands, some, strict=True):
            command.event, command.result = Event.FINISH, os.urandom(size)
        assert not any(await together(records, commands))
        repeats = [Command(Event.CLAIM, command.identity, "bb") for command in commands]
        replays = await together(records, repeats)
        assert [each.result for each in replays] == [command.result for command in commands]


@SERVERS
async def test_duplicates_in_one_group_have_one_winner(sql_store):
    records, keys = records_of(open_store(sql_store)), [identity() for _ in range(5)]
    await arun(records.apply(Command(Event.FINISH, keys[0], "aa")))
    commands = [Command(Event.CLAIM, key, new_token(), lease=600) for key in keys * 3]
    refusals = await together(records, commands)
    winners = [c for c, refusal in zip(commands, refusals, strict=True) if not refusal]
    assert sorted(c.identity.id for c in winners) == sorted(key.id for key in keys[1:])
    for winner in winners:
        assert (await arun(records.read(winner.identity.id))).token == winner.token


@SERVERS
async def test_concurrent_calls_share_round_trips(sql_store, relayed):
    relay, url = relayed(sql_store)

    @idempotent(url, key="order")
    async def charge(order):
        return order

    await asyncio.gather(*map(charge, range(-16, 0)))
    relay.requests.clear()
    for orders in (range(100), range(100), range(50, 150)):
        assert await asyncio.gather(*map(charge, orders)) == [*orders]
    assert sum(b"onceward_keys" in request for request in relay.requests) < 60


@only("postgresql")
def test_threads_share_round_trips_too(sql_store, relayed):
    relay, url = relayed(sql_store)
    records, barrier = records_of(open_store(url)), threading.Barrier(32)

    def claim(command):
        barrier.wait()
        return run(records.apply(command))

    with ThreadPoolExecutor(32) as threads:
        assert [*threads.map(claim, commands := claims(32))] == [None] * 32
    assert any(b"json_to_recordset" in request for request in relay.requests)
    assert all(run(records.read(c.identity.id)).token == c.token for c in commands)


@pytest.mark.thorough("+")
@pytest.mark.parametrize("kind", ["postgresql", "mysql", "mysql+asyncmy", "mysql+aiomysql"])
async def test_a_lone_leased_call_takes_two_round_trips(new_store, relayed, kind):
    relay, url = relayed(new_store(kind))

    @idempotent(url, key="order")
    async def charge(order):
        return order

    for order in range(10):
        await charge(order)
    before = sum(relay.round_trips)
    for order in range(10, 50):
        await charge(order)
    assert (sum(relay.round_trips) - before) // 40 == 2


@only("mysql")
def test_a_transaction_that_a_hook_begins_is_committed(sql_store, engine):
    sa.event.listen(engine, "begin", lambda db: db.connection.driver_connection.begin())
    idempotent(engine, key="order", name="pay")(lambda order: None)("O-1")
    assert states(sql_store) == {"O-1": "done"}


@SERVERS
@pytest.mark.parametrize("event", [Event.CLAIM, Event.FINISH])
async def test_a_locked_key_holds_up_no_other(sql_store, engine, event):
    records, commands = records_of(open_store(sql_store)), claims(8)
    await together(records, commands if event is Event.FINISH else claims(1))
    with engine.connect() as holder:
        assert rows.apply(holder, commands[0]) is None
        for command in commands:
            command.event = event
        ahead = [Command(event, identity(), "zz", lease=600) for _ in range(2)]
        calls = [asyncio.create_task(arun(records.apply(c))) for c in [*ahead, *commands]]
        locked = calls.pop(2)
        assert await asyncio.gather(*calls) == [None] * 9
        assert not locked.done()
    assert await locked is None


@SERVERS
async def test_a_lost_reply_to_a_group_loses_no_claim(sql_store, relayed):
    relay, url = relayed(sql_store)
    records = records_of(open_store(url))
    await together(records, claims(1))
    relay.lose_reply_to((commands := claims(8))[0].token.encode().hex().encode())
    if url.startswith("postgresql"):
        relay.lose_reply_to(commands[0].token.encode())
    assert await together(records, commands) == [None] * 8
    assert relay.sprung.is_set()


@only("sqlite")
async def test_cancelled_duplicates_in_a_delayed_group_leave_their_key_free(sql_store):
    store, began, may_go = open_store(sql_store), threading.Event(), threading.Event()
    records, renewer = records_of(store), store.part(Leases).renewers.get()[None]
    apply_group = records._apply_group

    def delayed(*args):
        began.set()
        may_go.wait(PATIENCE)
        return apply_group(*args)

    records._apply_group = delayed

    @idempotent(sql_store, key="order", wait=5)
    async def charge(order):
        return order

    await charge("makes the tables")
    calls = [asyncio.create_task(charge(order)) for order in "ABCCD"]
    await auntil(began.is_set)
    for call in calls[2:4]:
        call.cancel()
    await asyncio.wait(calls[2:4])
    await auntil(lambda: not renewer._withdrawals)
    may_go.set()
    await asyncio.wait(calls)
    assert await charge("C") == "C"


@only("postgresql")
@pytest.mark.parametrize("event", ["before_cursor_execute", "do_execute"])
async def test_each_caller_keeps_the_schema_that_a_hook_gives_it(engine, event):
    tenant = contextvars.ContextVar("tenant", default="public")
    idempotent(engine, key="order", name="pay")(lambda order: None)("makes the tables")
    with engine.begin() as db:
        for name in "ab":
            db.exec_driver_sql(f"CREATE SCHEMA {name}")
            db.exec_driver_sql(
                f"CREATE TABLE {name}.onceward_keys (LIKE onceward_keys INCLUDING ALL)"
            )

    @sa.event.listens_for(engine, event, named=True)
    def choose_schema(cursor, **_):
        cursor.execute(f"SET search_path = {tenant.get()}")

    @idempotent(engine, key="order")
    async def whose(order):
        return tenant.get()

    async def call(name, order):
        tenant.set(name)
        return await whose(order)

    for name in "ab":
        assert await asyncio.gather(*(call(name, order) for order in range(8))) == [name] * 8


@only("sqlite")
@pytest.mark.parametrize("event", ["after_cursor_execute", "after_execute", "commit"])
async def test_a_hook_that_follows_a_statement_runs_in_its_callers_context(engine, event):
    records, request, seen = records_of(open_store(engine)), contextvars.ContextVar("request"), []
    request.set("ours")
    sa.event.listen(engine, event, lambda *_: seen.append(request.get(None)))
    assert await together(records, claims(4)) == [None] * 4
    assert {*seen} == {"ours"}


@only("sqlite")
async def test_callers_send_for_themselves_if_connecting_needs_their_context(sql_store, disposed):
    engine, app = disposed(sa.create_engine(sql_store, pool_recycle=0)), contextvars.ContextVar("a")
    app.set("ours")
    sa.event.listen(engine, "connect", lambda *_: app.get())
    assert await together(records_of(open_store(engine)), claims(4)) == [None] * 4


@only("sqlite")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a factory must take all options there")
async def test_groups_work_under_a_task_factory_that_takes_no_context(sql_store):
    asyncio.get_running_loop().set_task_factory(lambda loop, work: asyncio.Task(work, loop=loop))
    calls = together(records_of(open_store(sql_store)), claims(4))
    assert await asyncio.wait_for(calls, 10) == [None] * 4


@SERVERS
async def test_a_group_goes_to_the_engines_schema(sql_store, engine, stack):
    name = f"{engine.url.database}_%:x"
    with engine.begin() as db:
        db.execute(sa.schema.CreateSchema(name))
    moved = engine.execution_options(schema_translate_map={None: name})
    records, commands = records_of(open_store(moved)), claims(4)
    sent = []
    records._groups[Event.CLAIM]._send_alone = lambda c: sent.append(c) or records._send_alone(c)
    assert await together(records, commands) == [None] * 4
    assert len(sent) == 2
    with moved.connect() as db:
        assert db.scalar(sa.select(sa.func.count()).select_from(rows.KEYS)) == 6


def grouping(send_group):
    """Give a group commit whose first two callers never end, and the commands sent alone."""
    alone, never = [], background.Future()

    def send_alone(command):
        yield from background.until_done(never) if command is None else ()
        alone.append(command)

    return GroupCommit(send_alone, send_group, lambda _: True, lambda _: 200_000), alone


async def test_an_outage_fails_the_whole_queue_at_once(monkeypatch):
    monkeypatch.setattr(group_commit, "_QUICK_FAILURE", 0)
    sent = []

    def send_group(commands):
        sent.append(commands)
        yield background.finished(background.Future(), 0.001)
        raise StoreUnavailable("down")

    groups, _ = grouping(send_group)
    calls = [asyncio.create_task(arun(groups.send(c))) for c in [None, None, *range(20)]]
    errors = await asyncio.gather(*calls[2:], return_exceptions=True)
    assert ([*map(str, errors)], sent) == (["down"] * 20, [(0, 1), (2, 3)])


async def test_a_cancelled_callers_command_is_not_sent():
    def send_group(commands):
        yield from ()
        return [commands] * len(commands)

    groups, _ = grouping(send_group)
    calls = [asyncio.create_task(arun(groups.send(c))) for c in [None, None, 1, 2]]
    asyncio.get_running_loop().call_soon(calls[2].cancel)
    assert await calls[3] == (2,)


def test_threads_send_for_themselves_when_no_thread_can_be_started(monkeypatch):
    def refuse(work):
        raise RuntimeError("can't start new thread")

    groups, alone = grouping(None)
    groups._of_threads.get().callers += [None, None]
    monkeypatch.setattr(background, "in_thread", refuse)
    run(groups.send(1))
    assert alone == [1]


def test_a_caller_that_is_interrupted_as_it_starts_a_thread_strands_no_other(monkeypatch):
    def interrupt(work):
        raise KeyboardInterrupt

    def send_group(commands):
        yield from ()
        return commands

    groups, _ = grouping(send_group)
    groups._of_threads.get().callers += [None, None]
    with monkeypatch.context() as patch:
        patch.setattr(background, "in_thread", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(groups.send(1))
    assert background.in_thread(lambda: run(groups.send(2))).result(10) == 2


def test_an_interrupted_threads_command_is_not_sent(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    def send_group(commands):
        yield from ()
        return [commands] * len(commands)

    groups, _ = grouping(send_group)
    groups._of_threads.get().callers += [None, None]
    with monkeypatch.context() as patch:
        patch.setattr(group_commit._Queue, "_start_sender", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(groups.send(1))
    assert run(groups.send(2)) == (2,)
