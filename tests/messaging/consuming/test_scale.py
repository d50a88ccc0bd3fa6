"""No distance, number of topics or amount of history stops a consumer or a command."""

import contextlib
import json
import logging
import time

import pytest
import sqlalchemy as sa

from onceward.cli import message_admin
from onceward.messaging import Message, admin, dead_letters
from onceward.messaging.brokers.base import Delivery, Ownership
from onceward.messaging.consuming.failures import AttemptResult
from onceward.messaging.consuming.inbox import Inbox
from onceward.messaging.database import transaction
from onceward.messaging.outbox import readers
from onceward.messaging.tables import DEAD_LETTERS, INBOX, OUTBOX, READERS
from onceward.storage.sql.columns import clock
from tests.support import stores
from tests.support.bus import on
from tests.support.waiting import until

far = on("postgresql", "mysql")
MANY = 250


def trips(wire):
    return sum(wire.round_trips)


def letter(number, group_id=b"g" * 16, body=b""):
    message = Message("t", str(number), body)
    return dead_letters.DeadLetter(
        number.to_bytes(16), group_id, "g", message, message.id, "failed", 1
    )


def save(bus, letters):
    with bus.engine.begin() as db:
        dead_letters.save_all(db, letters)


@contextlib.contextmanager
def connected(bus):
    """A connection like those of our executors."""
    url = stores.with_driver(bus.store)
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as db:
        yield db


def rows_read(db, work):
    """Return how many rows or index entries the server looked at. For SQLite it is an estimate."""
    if db.dialect.name == "sqlite":
        steps = []
        db.connection.driver_connection.set_progress_handler(lambda: steps.append(1), 5)
        work()
        return len(steps)

    def so_far():
        if db.dialect.name == "mysql":
            status = db.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler%%'")
            counted = ("Handler_read", "Handler_icp_attempts")
            return sum(int(count) for name, count in status if name.startswith(counted))
        if db.dialect.server_version_info < (15,):
            pytest.skip("this server cannot be told to publish its counts")
        db.exec_driver_sql("SELECT pg_stat_force_next_flush()")
        return db.exec_driver_sql(
            "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)"
            " + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"
        ).scalar()

    before = so_far()
    work()
    return so_far() - before


def double(db, table, times, **changed):
    """Double the rows `times` times. `changed` gives a new value from a column and their count."""
    for _ in range(times):
        count = db.scalar(sa.select(sa.func.count()).select_from(table))
        values = [changed[c.name](c, count) if c.name in changed else c for c in table.c]
        db.execute(table.insert().from_select(table.c.keys(), sa.select(*values)))


def new_ids(bus):
    made = {
        "sqlite": sa.func.randomblob(16),
        "postgresql": sa.func.uuid_send(sa.func.gen_random_uuid()),
        "mysql": sa.func.unhex(sa.func.replace(sa.func.uuid(), "-", "")),
    }
    return lambda *_: made[bus.kind]


@far
@pytest.mark.parametrize("fate", ["runs", "is given up"])
def test_marking_recording_and_sweeping_take_no_statement_for_each_message(bus, fate):
    config = bus.consumer()._configs[0]
    inbox, wire = Inbox(config, "ours"), bus.wire_to_store()
    fault = "unreadable" if fate == "is given up" else None
    deliveries = (
        Delivery(Message("t", str(n), b""), None, Ownership(None), None) for n in range(MANY)
    )
    messages = [config.identify(each) for each in deliveries]
    for pending in messages:
        pending.fault = fault
    with connected(bus) as db:
        before = trips(wire)
        inbox.mark_in_flight(db, messages[:1])  # so that not all of the rest are new
        plan = inbox.mark_in_flight(db, messages)
        for number, attempt in enumerate(plan.attempts):
            attempt.result, attempt.runs = [AttemptResult.DEAD, AttemptResult.FAILED][number % 2], 1
        with transaction(db):
            inbox.record(db, [*plan.attempts, *plan.given_up])
        assert [row.message_id for row in bus.dead_letters] == [
            str(number) for number in range(0, MANY, 1 if fault else 2)
        ]
        inbox.count_uptime(db, 1, True)
        db.execute(sa.text("UPDATE onceward_groups SET uptime = 1000000"))
        inbox.count_uptime(db, 1, True)
        with transaction(db):
            inbox.sweep(db)
        assert (bus.count("inbox"), trips(wire) - before < 60) == (0, True)


@far
def test_the_commands_take_no_statement_for_each_dead_letter(bus, command):
    group_id = bus.consumer()._configs[0].group_id
    save(bus, [letter(number, group_id) for number in range(MANY)])
    wire = bus.wire_to_store()
    command("dead-letters", "list", "--store", bus.store)  # this connects

    def cost(*words):
        before = trips(wire)
        assert f"{MANY} dead letters" in command("dead-letters", *words, "--store", bus.store)
        return trips(wire) - before

    assert cost("retry", "--all") < 50
    with connected(bus) as db:
        due, before = dead_letters.find_due(db, [group_id]), trips(wire)
        taken = dead_letters.take(db, due, 30)
        assert trips(wire) - before < 10
    assert [row.message_id for row in taken] == [*map(str, range(dead_letters.RETRIED_AT_ONCE))]
    assert cost("drop", "--all", "--yes") < 50


@on("sqlite")
def test_the_commands_go_through_more_dead_letters_than_they_hold(bus, command, monkeypatch):
    monkeypatch.setattr(message_admin, "_FOUND_AT_ONCE", 4)
    save(bus, [letter(number) for number in range(10)])
    with bus.engine.begin() as db:
        db.execute(DEAD_LETTERS.update().values(failed_at=clock(-60)))
    assert "10 dead letters" in command("dead-letters", "retry", "--all", "--store", bus.store)
    said = command("dead-letters", "drop", "--all", "--store", bus.store, input="y\n")
    assert ("4 dead letters or more" in said, "10 dead letters dropped" in said) == (True, True)


@on(*stores.SQL)
@pytest.mark.thorough("mysql", "postgresql")
def test_large_dead_letters_are_saved_within_the_packet_limit_and_taken_a_few_at_a_time(bus):
    save(bus, [letter(number, body=bytes(1_000_000)) for number in range(20)])
    with connected(bus) as db:
        with transaction(db):
            dead_letters.make_due(db, ids := [number.to_bytes(16) for number in range(20)])
        assert [row.id for row in dead_letters.take(db, ids, 30)] == ids[:5]


@on(*stores.SQL)
def test_polls_sweeps_and_the_status_read_no_history(bus):
    bus.send(0, 1)
    consumer = bus.consumer()
    consumer.drain()
    inbox, group_id = Inbox(consumer._configs[0], "ours"), consumer._configs[0].group_id
    save(bus, [letter(0, group_id), letter(1, group_id)])

    def sweep():
        inbox.count_uptime(db, 1, True)
        with transaction(db):
            inbox.sweep(db)

    with connected(bus) as db:
        double(db, INBOX, 11, id=new_ids(bus))
        double(db, DEAD_LETTERS, 11, id=new_ids(bus))
        double(db, OUTBOX, 11, number=sa.Column.__add__, position=sa.Column.__add__)
        db.execute(READERS.update().values(position=4093))
        if bus.kind != "sqlite":
            for table in (INBOX, DEAD_LETTERS, OUTBOX):
                db.exec_driver_sql(f"ANALYZE {'TABLE' * (bus.kind == 'mysql')} {table.name}")
        costs = {
            "sweep": rows_read(db, sweep),
            "idle poll": rows_read(db, lambda: dead_letters.find_due(db, [group_id])),
            "status": rows_read(db, lambda: admin.backlogs(db)),
        }
        assert [row["backlog"] for row in admin.backlogs(db)] == [3]
        db.execute(DEAD_LETTERS.update().values(due_at=clock(-1)))
        costs["busy poll"] = rows_read(db, lambda: dead_letters.find_due(db, [group_id, b"x" * 16]))
    assert {name: cost for name, cost in costs.items() if cost > 300} == {}


@far
@pytest.mark.thorough("mysql")
def test_the_status_and_forgetting_take_no_statement_for_each_topic(bus, command):
    topics = [f"t{number:03}" for number in range(MANY)]
    alike = {"kind": "relay", "name": "r", "position": 1, "retention": 1, "offered": 0}
    with bus.engine.begin() as db:
        for topic in topics:
            id_ = readers.id_of(readers.ReaderKind.RELAY, "r", topic)
            db.execute(READERS.insert(), {"id": id_, "topic": topic, **alike})
        rows = [{"topic": topic, "position": place} for topic in topics for place in (0, 1, 2)]
        db.execute(OUTBOX.insert().values(id="x", body=b""), rows)
    wire = bus.wire_to_store()
    command("dead-letters", "list", "--store", bus.store)  # this connects
    with connected(bus) as db:
        before = trips(wire)
        admin.log.topics(db)
        listing, before = trips(wire) - before, trips(wire)
    status = json.loads(command("messages", "status", "--json", "--store", bus.store))
    assert [(row["topic"], row["backlog"]) for row in status["outbox"]] == [(t, 2) for t in topics]
    command("messages", "forget", "r", "--yes", "--store", bus.store)
    assert (bus.count("readers"), trips(wire) - before - listing < 100) == (0, True)


@on("sqlite")
@pytest.mark.parametrize("table", ["inbox", "groups", "dead_letters"])
def test_upkeep_that_fails_blocks_no_delivery(bus, table, caplog):
    change = {"inbox": "DELETE", "groups": "UPDATE", "dead_letters": "UPDATE"}[table]
    bus.send("old")
    bus.consumer().drain()
    save(bus, [letter(0, bus.consumer()._configs[0].group_id)])
    with bus.engine.begin() as db:
        db.execute(INBOX.update().values(expires=-1))
        db.execute(
            DEAD_LETTERS.update().values(due_at=clock() if table == "dead_letters" else None)
        )
        db.exec_driver_sql(
            f"CREATE TRIGGER refuse BEFORE {change} ON onceward_{table} "
            "BEGIN SELECT RAISE(ABORT, 'refused'); END"
        )
    with caplog.at_level(logging.WARNING, "onceward"):
        bus.start(bus.consumer())
        until(lambda: "refused" in caplog.text)
    bus.send("new")
    assert bus.until_effects(2) == ["old", "new"]


@on("sqlite")
def test_a_row_is_kept_long_enough_although_the_uptime_cannot_be_read(bus, monkeypatch):
    config = bus.consumer()._configs[0]
    inbox, later = Inbox(config, "ours"), time.monotonic() + 1000
    pending = config.identify(Delivery(Message("t", "0", b""), None, Ownership(None), None))
    with connected(bus) as db, monkeypatch.context() as patch:
        inbox.count_uptime(db, 1, True)
        patch.setattr(time, "monotonic", lambda: later)
        inbox.mark_in_flight(db, [pending])
        assert db.scalar(sa.select(INBOX.c.expires)) > inbox.expires + 900_000
