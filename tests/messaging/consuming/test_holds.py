"""Failures that wait in the store, and the keys that they and dead letters hold."""

import time
from datetime import timedelta

import pytest
import sqlalchemy as sa

import onceward
from onceward import RetryLater
from onceward.messaging import TOMBSTONE, Message, holds, send
from onceward.messaging.consuming import fetcher
from onceward.messaging.database import transaction
from onceward.messaging.tables import DEAD_LETTERS, HOLDS, INBOX
from onceward.storage.sql.columns import clock
from tests.messaging.consuming.test_scale import connected, double, new_ids, rows_read, trips
from tests.support import stores
from tests.support.bus import by_key, on, record
from tests.support.waiting import until

pytestmark = pytest.mark.thorough("mysql", "drop-postgresql", "delay1")


def failing_on(*ids):
    def handler(db, message):
        record(db, message)
        assert message.id not in ids

    return handler


@on(*stores.SQL, "rabbitmq")
@pytest.mark.thorough("sqlite", "rabbitmq")
def test_no_number_of_messages_behind_a_failure_holds_up_another_key(bus, monkeypatch):
    monkeypatch.setattr(fetcher, "_MAX_BUFFERED_MESSAGES", 100)
    bus.send(*(ids := [f"bad.{n}" for n in range(600)]), "good.0")
    bus.consumer(failing_on("bad.0"), delay=600).drain()
    assert (bus.effects, bus.count("parked")) == (["good.0"], 600)
    bus.make_due()
    bus.consumer().drain()
    assert (bus.effects[1:], bus.count("parked"), bus.count("holds")) == (ids, 0, 0)


@on(*stores.SQL)
@pytest.mark.parametrize("verb", ["retry", "drop"])
def test_a_dead_letter_holds_its_key_until_it_is_retried_or_dropped(bus, verb, command):
    bus.send("k.0", "k.1", "k.2", "other.0")
    bus.consumer(failing_on("k.1"), attempts=2).drain()
    for later in (["k.3", "other.1"], ["k.2", "k.1"]):  # new ones, and duplicates
        bus.send(*later)
        bus.consumer().drain()
    assert (bus.effects, bus.count("parked")) == (["k.0", "other.0", "other.1"], 2)
    command("dead-letters", verb, "k.1", "--store", bus.store)
    bus.consumer().drain()
    bus.send("k.4")
    bus.consumer().drain()
    assert bus.effects[3:] == [*["k.1"] * (verb == "retry"), "k.2", "k.3", "k.4"]
    assert [bus.count(table) for table in ("parked", "holds", "dead_letters")] == [0, 0, 0]


@on("postgresql")
def test_a_retried_dead_letter_that_fails_again_goes_on_holding(bus, command):
    bus.send("k.0", "k.1")
    bus.consumer(failing_on("k.0"), attempts=1).drain()
    command("dead-letters", "retry", "--all", "--store", bus.store)
    bus.consumer(failing_on("k.0"), attempts=2, delay=600).drain()
    (letter,) = bus.dead_letters
    assert (bus.effects, letter.due_at > time.time() + 500) == ([], True)
    bus.make_due()
    with bus.engine.begin() as db:
        db.execute(DEAD_LETTERS.update().values(due_at=clock()))
    bus.consumer(failing_on("k.0"), attempts=2).drain()
    assert (bus.effects, [(x.attempts, x.due_at) for x in bus.dead_letters]) == ([], [(2, None)])


@on("sqlite")
def test_an_unreadable_message_takes_its_turn_before_it_holds_its_key(bus):
    def handler(db, message: Message[int]):
        assert message.id != "k.0" or message.attempt > 1
        record(db, message)

    for id_, body in [("k.0", 1), ("k.1", "one"), ("k.2", 1)]:
        bus.send(id_, body=body)
    bus.consumer(handler).drain()
    assert (bus.effects, [x.message_id for x in bus.dead_letters]) == (["k.0"], ["k.1"])


@on("sqlite")
@pytest.mark.parametrize(
    "options", [{"ordered": False}, {"after_dead_letter": "continue"}, {"delivery": "at-most-once"}]
)
def test_what_holds_nothing(bus, options):
    seen = []

    def handler(*given):
        assert given[-1].id != "k.0"
        seen.append(given[-1].id)

    bus.send("k.0", "k.1")
    bus.consumer(handler, attempts=2, **options).drain()
    assert (seen, len(bus.dead_letters), bus.count("holds")) == (["k.1"], 1, 0)


@on("sqlite")
def test_a_message_with_no_key_waits_alone(bus):
    bus.send("bad", "good")
    bus.consumer(failing_on("bad"), delay=600).drain()
    assert (bus.effects, bus.count("holds WHERE partition_key IS NULL")) == (["good"], 1)


@on(*stores.SQL)
def test_a_parked_message_comes_back_unchanged(bus):
    seen, key = [], b"\xff\0"
    bodies = [b"first", TOMBSTONE, bytes(range(256)) * 3000, b""]
    with bus.engine.begin() as db:
        for number, body in enumerate(bodies):
            send(db, bus.topic, body, id=f"😀{number}", partition_key=key, headers={"é": "\0'"})
    bus.consumer(lambda db, message: 1 / 0, delay=600).drain()
    bus.make_due()
    bus.consumer(lambda db, message: seen.append(message)).drain()
    assert [(m.id, m.body, m.partition_key, m.headers, m.is_tombstone) for m in seen] == [
        (f"😀{number}", body, key, {"é": "\0'"}, body is TOMBSTONE)
        for number, body in enumerate(bodies)
    ]


@on("sqlite")
def test_a_parked_message_is_remembered_however_long_it_waits(bus):
    bus.send("k.0", "k.1")
    bus.consumer(failing_on("k.0"), delay=600).drain()
    with bus.engine.begin() as db:
        db.execute(sa.text("UPDATE onceward_groups SET uptime = 1e15"))
    bus.consumer().drain()
    bus.send("k.1", key="another key")
    bus.send("k.1", body="another body")
    bus.consumer().drain()
    assert (bus.effects, bus.count("parked"), len(bus.dead_letters)) == ([], 2, 1)
    bus.make_due()
    bus.consumer().drain()
    assert (bus.effects, bus.count("inbox WHERE expires > 2e15")) == (["k.0", "k.1"], 0)


@on(*stores.SQL)
def test_a_key_goes_on_if_its_dead_letter_is_deleted_by_hand(bus):
    bus.send("k.0", "k.1")
    bus.consumer(failing_on("k.0"), attempts=1).drain()
    with bus.engine.begin() as db:
        db.execute(DEAD_LETTERS.delete())
    bus.consumer().drain()
    assert bus.effects == ["k.1"]


@on("postgresql")
def test_a_consumer_whose_lease_has_gone_to_another_deletes_nothing(bus):
    bus.send("k.0", "k.1")
    bus.consumer(failing_on("k.0"), delay=600).drain()
    group_id = bus.consumer()._configs[0].group_id
    with connected(bus) as db:
        for token in ("frozen", "successor"):
            bus.make_due()
            with transaction(db):
                (page,) = holds.take(db, group_id, token, 30, 10)
        with transaction(db):
            assert not holds.give_back(db, {page.hold.id: holds.Return("frozen", 2, 0)})
            assert not holds.renew(db, {page.hold.id: "frozen"}, 30)
    assert bus.count("parked") == 2


@on("postgresql")
@pytest.mark.thorough
def test_a_parked_message_slower_than_the_lease_runs_once(bus):
    runs = []

    def handler(message):
        runs.append(message.attempt)
        assert message.attempt > 1
        time.sleep(4)

    bus.send("k.0")
    for _ in range(2):
        bus.start(bus.consumer(handler, delivery="at-least-once", lease=2))
    until(lambda: runs[1:] and not bus.count("holds"))
    assert runs == [1, 2]


@on("postgresql")
@pytest.mark.parametrize("delay", [0.3, timedelta(seconds=0.3)])
def test_retry_later_waits_in_order_and_uses_up_no_attempt(bus, delay, caplog):
    runs = []

    def handler(db, message):
        runs.append((message.id, message.attempt, time.monotonic()))
        record(db, message)
        if len(runs) <= 2:
            raise RetryLater(delay)

    bus.send("k.0", "k.1")
    bus.consumer(handler, attempts=1).drain()
    assert [run[:2] for run in runs] == [("k.0", 1)] * 3 + [("k.1", 1)]
    assert (runs[2][2] - runs[0][2] >= 0.6, bus.effects, caplog.text) == (True, ["k.0", "k.1"], "")


@on("sqlite")
def test_retry_later_with_no_time_is_a_failure(bus):
    def handler(db, message):
        raise RetryLater("soon")

    bus.send(0)
    bus.consumer(handler, attempts=1).drain()
    assert "RetryLater's delay must be" in bus.dead_letters[0].error


@on("sqlite")
def test_a_drain_waits_only_for_what_is_due_within_its_patience(bus):
    def handler(db, message):
        assert message.attempt > 1
        record(db, message)

    bus.send("k.0")
    bus.consumer(handler, delay=1.5).drain(patience=0)
    assert bus.effects == []
    bus.consumer(handler).drain()
    assert bus.effects == ["k.0"]


@on("postgresql", "mysql")
def test_parking_and_taking_need_no_statement_for_each_message(bus):
    bus.send("k.0")
    bus.consumer(failing_on("k.0"), delay=600).drain()
    bus.send(*(ids := [f"k.{n}" for n in range(1, 800)]))
    wire = bus.wire_to_store()
    bus.consumer(lambda message: None, delivery="at-least-once").drain()
    bus.make_due()
    seen = []
    bus.consumer(lambda message: seen.append(message.id), delivery="at-least-once").drain()
    assert (seen[1:], trips(wire) < 500) == (ids, True)


@on(*stores.SQL)
def test_finding_due_holds_reads_none_of_the_others(bus):
    bus.send("k.0")
    consumer = bus.consumer(failing_on("k.0"), delay=600)
    consumer.drain()
    group_id = consumer._configs[0].group_id

    def look():
        db.execute(holds.NEXT_DUE, {"p_group": group_id})
        with transaction(db):
            holds.take(db, group_id, "ours", 30, 5)

    with connected(bus) as db:
        double(db, HOLDS, 12, id=new_ids(bus))
        if bus.kind != "sqlite":
            db.exec_driver_sql(f"ANALYZE {'TABLE' * (bus.kind == 'mysql')} {HOLDS.name}")
        waiting = rows_read(db, look)
        db.execute(HOLDS.update().values(due_at=clock(-1)))
        assert (waiting < 100, rows_read(db, look) < 300) == (True, True)


@on("postgresql", "sqlite")
def test_a_released_consumers_mark_is_refused_only_while_its_group_has_a_hold(bus):
    bus.send("k.0", "done")
    bus.consumer(failing_on("k.0"), delay=600).drain()
    marking = INBOX.update().values(state="alone", token="0123abcd")
    with pytest.raises(sa.exc.DBAPIError, match="would overtake"), bus.engine.begin() as db:
        db.execute(marking)
    with bus.engine.begin() as db:
        db.execute(HOLDS.delete())
        assert db.execute(marking).rowcount == 2


@on("postgresql")
def test_a_guarded_function_keeps_its_key_as_long_as_the_inbox_keeps_the_id(bus):
    charge = onceward.idempotent(bus.store, key="id_", name="charge")(lambda id_: None)
    bus.send(0)
    bus.consumer(
        lambda message: charge(message.id), delivery="at-least-once", concurrency=2
    ).drain()
    assert bus.count("keys WHERE expires_at > now() + '14 days'") == 1


@on("postgresql")
def test_a_busy_key_catches_up_and_leaves_the_store(bus):
    def handler(db, message):
        assert message.id != "k.0" or message.attempt > 1
        record(db, message)

    bus.send(*(ids := [f"{'kj'[n % 2]}.{n}" for n in range(1000)]))
    bus.consumer(handler, concurrency=4).drain()
    assert (by_key(bus.effects), bus.count("holds")) == (by_key(ids), 0)


@on("sqlite", "postgresql")
def test_a_message_can_be_parked_while_its_earlier_copy_still_is(bus):
    settings = {"delivery": "at-least-once", "delay": 600}
    bus.send("x")
    bus.consumer(lambda message: 1 / 0, **settings).drain()
    with bus.engine.begin() as db:  # as after a death between its success and its lease's end
        db.execute(INBOX.delete())
    bus.send("x", "y")
    bus.consumer(lambda message: 1 / 0, **settings).drain()
    assert bus.count("parked") == 3


@on("sqlite")
def test_each_of_several_dead_letters_holds_their_key(bus, command):
    def commit_by_force(db, messages: list[Message]):
        db.execute(sa.text("COMMIT"))

    bus.send("k.0", "k.1")
    bus.consumer(commit_by_force).drain()
    bus.send("k.2")
    for id_, effects in [("k.0", []), ("k.1", ["k.2"])]:
        command("dead-letters", "drop", id_, "--store", bus.store)
        bus.consumer().drain()
        assert bus.effects == effects
