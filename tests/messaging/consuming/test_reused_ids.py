"""A message that has an earlier one's id and another body."""

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from onceward import idempotent
from onceward.messaging import Message
from onceward.messaging.outbox import sending
from tests.support import stores
from tests.support.bus import on


def record_body(db, message):
    stores.write(db, message.json())


@on(*stores.SQL)
@pytest.mark.thorough("mysql")
def test_it_is_one_dead_letter_that_holds_no_key_and_runs_once_when_retried(bus, command):
    for id_, body in [("A", "created"), ("A", "paid"), ("A", "created"), ("A", "paid"), ("B", "b")]:
        bus.send(id_, body=body, key="O-1")
    bus.consumer(record_body).drain()
    (letter,) = bus.dead_letters
    assert (bus.effects, letter.message_id, letter.body) == (["created", "b"], "A", b'"paid"')
    assert "earlier message with another body" in letter.error
    command("dead-letters", "retry", "A", "--store", bus.store)
    bus.consumer(record_body).drain()
    bus.send("A", body="paid")
    bus.consumer(record_body).drain()
    assert (bus.effects, bus.dead_letters) == (["created", "b", "paid"], [])


@on(*stores.SQL)
def test_it_does_not_vanish_behind_a_dead_letter_of_a_group_without_an_inbox(bus):
    settings = {"delivery": "at-least-once", "attempts": 1}
    for body in ("fine", "bad", "bad", "other"):
        bus.send("A", body=body)
    bus.consumer(lambda message: 1 / (message.json() != "bad"), **settings).drain()
    assert sorted(row.body for row in bus.dead_letters) == [b'"bad"', b'"other"']


@on("sqlite")
@pytest.mark.parametrize("why", ["message_id", "origin", "stored by 0.5"])
def test_it_is_a_duplicate_where_bodies_may_differ(bus, why):
    options = {"message_id": lambda message: message.id} if why == "message_id" else {}
    for body in (b'"first"', b'"second"'):
        with bus.engine.begin() as db:
            message = Message(bus.topic, "A", body)
            sending.insert(db, [replace(message, origin=-7) if why == "origin" else message])
            if why == "stored by 0.5":
                db.execute(sa.text("UPDATE onceward_inbox SET fingerprint = NULL"))
        bus.consumer(record_body, **options).drain()
    assert (bus.effects, bus.dead_letters) == (["first"], [])


def test_a_duplicate_at_another_offset_is_the_same_argument_to_a_guarded_function(new_store):
    runs = []
    guard = idempotent(new_store("sqlite"), key=lambda message: message.id, name="n")
    handle = guard(lambda message: runs.append(message.offset))
    for offset in (1, 2):
        handle(Message("t", "A", b"1", partition=0, offset=offset))
    assert runs == [1]
