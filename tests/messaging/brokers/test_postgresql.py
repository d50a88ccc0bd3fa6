"""An ordered group's takes on PostgreSQL: their cost, and the commits that skip the disk."""

import contextlib

import pytest

from onceward import BrokerUnavailable
from onceward.messaging import admin
from onceward.messaging.brokers.base import Guarantee, Subscription
from onceward.messaging.brokers.sql import Sql
from onceward.messaging.checkpoints import Checkpoints
from onceward.messaging.database import executor_for_thread
from onceward.messaging.message import BATCH_BYTES
from onceward.runtime.flow import run
from tests.messaging.test_outbox_scale import add_rows, change
from tests.support.bus import on
from tests.support.waiting import until

pytestmark = on("postgresql")


def open_source(bus, store=None, guarantee=Guarantee.EFFECTIVELY_ONCE):
    checkpoints = Checkpoints(executor_for_thread(store or bus.store), b"group", None)
    subscription = Subscription(bus.topic, bus.group, True, 600, 1e6, guarantee, checkpoints)
    source = Sql(bus.store).source(subscription)
    return bus.stack.enter_context(contextlib.closing(source))


def take(source, room=1000):
    return until(lambda: source.fetch(room, 0.1))


def ids(deliveries):
    return [each.message.id for each in deliveries]


def end_connection_of(bus, source):
    pid = source._wakeups.connection.connection.driver_connection.info.backend_pid
    change(bus, f"SELECT pg_terminate_backend({pid}, 30000)")


def test_a_take_and_an_ack_are_one_round_trip_each(bus):
    wire = bus.wire_to_store()
    (source := open_source(bus)).fetch(1000, 0)
    source._do_upkeep = lambda: None
    bus.send(*range(300))
    until(lambda: source.fetch(0, 0.01) or source._is_notified)
    source._leases.note_take(has_delivered=False)
    before = sum(wire.round_trips)
    assert source.ack(taken := source.fetch(1000, 0), confirm=False)
    assert (len(taken), sum(wire.round_trips) - before) == (300, 2)


def test_plans_that_were_made_for_empty_tables_read_few_blocks_of_large_ones(bus):
    def cost_of_one_message():
        bus.send("one")
        driver = source._wakeups.connection.connection.driver_connection
        with driver.transaction():  # or the counters could be flushed meanwhile
            (before,) = driver.execute(blocks).fetchone()
            assert source.ack(take(source), confirm=False)
            return driver.execute(blocks).fetchone()[0] - before

    blocks = (
        "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class "
        "WHERE relname ~ '^onceward_(outbox|pending)'"
    )
    change(bus, "ANALYZE")
    (source := open_source(bus)).fetch(1000, 0)
    source._do_upkeep = lambda: None
    few = cost_of_one_message()
    add_rows(bus, [bus.topic], each=4000)
    assert len(take(source, 4000)) == 4000
    change(
        bus,
        "INSERT INTO onceward_outbox (topic, id, body) "
        "SELECT 'another', n, '1' FROM generate_series(1, 20000) n",
    )
    source._upkeep._settling.note([bus.topic])
    run(source._upkeep._settling.step())
    assert 0 < cost_of_one_message() < 4 * few


def test_a_take_is_cut_by_its_bytes_and_passes_deleted_rows(bus):
    add_rows(bus, [bus.topic], each=12, body=bytes(900_000))
    first = take(source := open_source(bus))
    assert sum(len(each.message.body) for each in first[:-1]) < BATCH_BYTES
    change(bus, f"DELETE FROM onceward_outbox WHERE id = '{bus.topic}.7'")
    taken = first + take(source) + take(source)
    assert ids(taken) == [f"{bus.topic}.{n}" for n in range(12) if n != 7]
    assert (source.ack(taken, confirm=False), source.is_drained()) == (True, True)


@pytest.mark.parametrize("case", ["effects here", "another store", "at least once"])
def test_only_a_group_whose_effects_commit_here_skips_the_flush(bus, new_store, case):
    change(
        bus,
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO ledger "
        "(entry) VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$",
        "CREATE TRIGGER note AFTER INSERT OR DELETE ON onceward_pending "
        "FOR EACH ROW EXECUTE FUNCTION note()",
    )
    store = new_store("postgresql") if case == "another store" else None
    guarantee = Guarantee.AT_LEAST_ONCE if case == "at least once" else Guarantee.EFFECTIVELY_ONCE
    bus.send(0, 1)
    first, second = take(source := open_source(bus, store, guarantee))
    assert (source.ack([first], confirm=False), source.ack([second], confirm=True)) == (True, True)
    assert bus.effects == ["off" if case == "effects here" else "on"] * 3 + ["on"]


@pytest.mark.parametrize("has_noticed", [True, False])
def test_no_ack_outlives_the_connection_of_a_take_that_a_crash_could_undo(bus, has_noticed):
    bus.send("undone")
    taken = take(source := open_source(bus))
    end_connection_of(bus, source)
    if has_noticed:
        until(lambda: source.fetch(0, 0.01) or not source._wakeups.connection)
    with pytest.raises(Exception, match="connection"):
        source.ack(taken, confirm=False)
    assert [line["backlog"] for line in bus.ask(admin.backlogs)] == [1]


def test_a_group_whose_takes_are_durable_goes_on_through_another_connection(bus):
    bus.send("k.0")
    taken = take(source := open_source(bus, guarantee=Guarantee.AT_LEAST_ONCE))
    end_connection_of(bus, source)
    assert source.ack(taken, confirm=False)
    bus.send("k.1")
    assert ids(take(source)) == ["k.1"]


def test_a_position_that_has_gone_back_ends_the_source(bus):
    bus.send("k.0")
    take(source := open_source(bus))
    change(bus, "UPDATE onceward_readers SET position = 0", "DELETE FROM onceward_pending")
    with pytest.raises(BrokerUnavailable, match="gone back"):
        take(source)
