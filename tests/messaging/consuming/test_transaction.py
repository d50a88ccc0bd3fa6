"""The transaction that a batch shares: savepoints, forced commits, deadlocks and lost replies."""

import contextlib
import threading
from collections import Counter

import pytest
import sqlalchemy as sa

import onceward
from onceward.messaging import Producer, send
from onceward.messaging.consuming import failures
from tests.support import stores
from tests.support.bus import on, record
from tests.support.waiting import PATIENCE, until


def raising(db):
    raise ValueError


def failing_statement(db):
    stores.write(db, None)


def failing_flush(db):
    db.add(stores.Entry(entry=None))


def swallowed_flush(db):
    connection = db.connection()
    with contextlib.suppress(sa.exc.IntegrityError):
        failing_flush(db)
        db.flush()
    stores.write(connection, "after the rollback")


def committing(db):
    with contextlib.suppress(onceward.TransactionMisuse):
        db.commit()


def rolling_back(db):
    db.connection().rollback()


def leaving_a_savepoint(db):
    db.connection().begin_nested()


FAILURES = [
    raising,
    failing_statement,
    failing_flush,
    swallowed_flush,
    committing,
    rolling_back,
    leaving_a_savepoint,
]


@on(*stores.SQL)
def test_one_that_fails_touches_none_of_its_neighbours(bus):
    runs, ways = Counter(), {way.__name__: way for way in FAILURES}

    def handler(db, message):
        runs[message.id] += 1
        record(db, message)
        send(db, "next", None, id=message.id)
        ways.get(message.id, id)(db)

    good = [str(n) for n in range(len(ways) + 1)]
    bus.send(good[0], *(id_ for pair in zip(ways, good[1:], strict=True) for id_ in pair))
    bus.consumer(handler, attempts=2).drain()
    assert (bus.effects, bus.count("outbox WHERE topic = 'next'")) == (good, len(good))
    assert runs == dict.fromkeys(good, 1) | dict.fromkeys(ways, 2)
    assert sorted(row.message_id for row in bus.dead_letters) == sorted(ways)


@on("postgresql")
def test_a_swallowed_error_and_a_refused_commit_are_their_own_messages(bus):
    with bus.engine.begin() as db:
        db.execute(sa.text("ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED"))

    def handler(db, message):
        record(db, message)
        if message.id == "twice":
            record(db, message)
        with contextlib.suppress(sa.exc.DBAPIError):
            db.execute(sa.text("SELECT 1/0" if message.id == "swallowed" else "SELECT 1"))

    bus.send("0", "twice", "1", "swallowed", "2")
    bus.consumer(handler, attempts=2).drain()
    assert (bus.effects, sorted(x.message_id for x in bus.dead_letters)) == (
        ["0", "1", "2"],
        ["swallowed", "twice"],
    )


@on(*stores.SQL)
@pytest.mark.parametrize("statement", ["COMMIT", "ROLLBACK"])
def test_a_handler_that_ends_the_transaction_by_force_costs_its_neighbours_nothing(bus, statement):
    def handler(db, message):
        record(db, message)
        if message.id == "rogue":
            db.execute(sa.text(statement))

    bus.send("0", "rogue", "1")
    bus.consumer(handler, attempts=2).drain()
    stands = statement == "COMMIT" and bus.kind != "postgresql"
    assert sorted(bus.effects) == ["0", "1", *["rogue"] * stands]
    assert [("may stand" in x.error, x.attempts, x.message_id) for x in bus.dead_letters] == [
        (True, 1, "rogue")
    ]


@on(*stores.SQL)
def test_a_handler_that_rolls_back_by_force_and_commits_anew_is_not_retried(bus):
    def handler(db, message):
        (driver := db.connection().connection).rollback()
        record(db, message)
        driver.commit()

    bus.send(0)
    bus.consumer(handler).drain()
    assert (bus.effects, "may stand" in bus.dead_letters[0].error) == (["0"], True)


@on("postgresql")
def test_a_message_that_always_loses_the_connection_ends_as_a_dead_letter(bus, monkeypatch):
    monkeypatch.setattr(failures, "_MAX_LOST_CONNECTIONS", 2)
    runs = Counter()

    def handler(db, message):
        runs[message.id] += 1
        record(db, message)
        if message.id == "cutter":
            db.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    bus.send("0", "cutter", "1")
    bus.consumer(handler, attempts=2).drain()
    assert (sorted(bus.effects), runs["cutter"], len(bus.dead_letters)) == (["0", "1"], 6, 1)


@on("redis")
@pytest.mark.parametrize("marker", [b"COMMIT\0", b"INSERT INTO ledger"])
def test_a_lost_reply_in_the_transaction_doubles_nothing(bus, marker):
    wire = bus.wire_to_store()

    def handler(db, message):
        if not hasattr(wire, "sprung") and message.id == "1":
            wire.lose_reply_to(marker)
        record(db, message)

    bus.send(0, 1, 2, key="k")
    bus.consumer(handler, attempts=2).drain()
    assert (wire.sprung.is_set(), bus.effects, bus.dead_letters) == (True, ["0", "1", "2"], [])


@on("postgresql")
def test_an_engine_that_commits_each_statement_is_refused(bus):
    bus.send(0)
    with pytest.raises(onceward.TransactionMisuse, match="AUTOCOMMIT"):
        bus.consumer(store=bus.engine.execution_options(isolation_level="AUTOCOMMIT")).drain()
    assert bus.effects == []


@on("postgresql", "mysql")
def test_a_deadlock_uses_up_no_attempt(bus):
    bus.send(0, 1)
    with bus.engine.begin() as db:
        for entry in "ab":
            stores.write(db, entry)
    both, runs = threading.Barrier(2, timeout=PATIENCE), Counter()

    def handler(db, message):
        runs[message.id] += 1
        for id_ in (1, 2) if message.id == "0" else (2, 1):
            db.execute(stores.LEDGER.update().filter_by(id=id_).values(entry=message.id))
            if runs[message.id] == 1 and id_ == int(message.id) + 1:
                both.wait()

    for _ in range(2):
        bus.start(bus.consumer(handler, attempts=1, ordered=False))
    until(lambda: bus.count("inbox WHERE state IN ('done', 'dead')") == 2)
    assert (runs.total() > 2, bus.dead_letters) == (True, [])


@on("postgresql")
@pytest.mark.thorough
def test_consumers_on_a_serializable_engine(bus, caplog):
    strict = bus.engine.execution_options(isolation_level="SERIALIZABLE")
    bus.send(*range(100))
    for _ in range(3):
        bus.start(bus.consumer(store=strict, ordered=False, attempts=1))
    until(lambda: bus.count("inbox WHERE state IN ('done', 'dead')") == 100)
    assert (len(bus.effects), caplog.text) == (100, "")


@on("sqlite")
def test_on_sqlite_a_producer_in_a_handler_does_not_wait_for_itself(bus):
    bus.send(0)
    bus.consumer(lambda db, message: Producer(bus.url).send("next", 1), attempts=1).drain()
    assert "write lock" in bus.dead_letters[0].error
