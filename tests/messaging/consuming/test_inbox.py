"""The inbox's marks, and the sweep of its rows."""

import pytest
import sqlalchemy as sa

from onceward.messaging import dead_letters
from onceward.messaging.consuming.claims import claims_on
from onceward.messaging.consuming.inbox import Inbox
from onceward.storage.sql.adapters import transaction_of
from onceward.storage.sql.transactions import Savepoint
from tests.support import stores
from tests.support.bus import on
from tests.support.waiting import PATIENCE, until


@on(*stores.SQL)
@pytest.mark.parametrize("grace", [True, False])
def test_a_rival_between_mark_and_claim_neither_doubles_nor_makes_a_dead_letter(
    bus, grace, monkeypatch
):
    mark_in_flight, plans = Inbox.mark_in_flight, []

    def mark_and_stall(inbox, db, messages, is_probe):
        plan = mark_in_flight(inbox, db, messages)
        monkeypatch.setattr(Inbox, "mark_in_flight", mark_in_flight)
        db.commit()  # SQLite has one writer
        if not grace:
            with bus.engine.begin() as other:
                other.execute(
                    sa.text("UPDATE onceward_inbox SET marked_at = '2001-01-01 00:00:00'")
                )
        rival = Inbox(inbox._config, "wrival")
        rival.expires = inbox.expires
        plans.append(theirs := rival.mark_in_flight(db, messages))
        db.commit()
        with bus.engine.begin() as other:
            claims = claims_on(other, "wrival", Savepoint(transaction_of(other), "rival"))
            if theirs.attempts and claims.open([messages[0].inbox_id]):
                stores.write(other, "the rival's")
                claims.finish([], [], has_succeeded=True)
        return plan

    monkeypatch.setattr(Inbox, "mark_in_flight", mark_and_stall)
    monkeypatch.setattr("onceward.messaging.consuming.inbox._CLAIM_GRACE_SECONDS", PATIENCE)
    bus.send("ours")
    bus.consumer().drain()
    assert (len(plans[0].busy), bus.effects) == ((1, ["ours"]) if grace else (0, ["the rival's"]))


@on("postgresql")
@pytest.mark.thorough
def test_a_slow_handler_with_no_transaction_is_not_taken_for_dead(bus, command, monkeypatch):
    runs, taken, read = [], [], dead_letters.message_of
    monkeypatch.setattr(dead_letters, "message_of", lambda row: taken.append(row) or read(row))

    def handler(message):
        runs.append(message.id)
        assert len(runs) > 1
        bus.send("0")  # for the other consumer, which meets our mark
        began = bus.ask(lambda db: db.scalar(sa.text("SELECT marked_at FROM onceward_inbox")))
        until(lambda: bus.count(f"inbox WHERE marked_at > '{began}'::timestamptz + '3.5 s'"))
        found.append(
            (
                len(runs),
                len(taken),
                [row.due_at is not None for row in bus.dead_letters],
            )
        )
        for consumer in consumers:
            consumer.stop()

    settings, found = (
        {"delivery": "at-least-once", "attempts": 1, "ordered": False, "lease": 2},
        [],
    )
    bus.send("0")
    bus.consumer(handler, **settings).drain()
    command("dead-letters", "retry", "0", "--store", bus.store)
    consumers = [bus.consumer(handler, **settings) for _ in range(2)]
    for consumer in consumers:
        bus.start(consumer)
    assert until(lambda: found)[0] == (2, 1, [True])


@on(*stores.SQL)
@pytest.mark.thorough("mysql")
def test_the_inbox_is_swept_by_the_groups_uptime_and_not_the_calendar(bus):
    bus.send(0, 1)
    bus.consumer(retention=3600).drain()
    with bus.engine.begin() as db:
        db.execute(sa.text("UPDATE onceward_groups SET seen_at = '2001-01-01 00:00:00'"))
    bus.send(0, 2)
    stop = bus.start(bus.consumer(retention=0.2))
    assert bus.until_effects(3) == ["0", "1", "2"]
    until(lambda: bus.count("inbox") == 2 and not bus.count("groups WHERE seen_at < '2002-01-01'"))
    stop()
    assert bus.count("inbox") == 2


@on("postgresql")
def test_short_runs_sweep_the_inbox(bus):
    bus.send(0)
    for _ in range(2):
        bus.consumer(lambda message: None, delivery="at-least-once").drain()
    assert bus.count("inbox") == 0
