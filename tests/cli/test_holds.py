"""What the commands say about held keys and delayed messages, and what `forget` deletes."""

import json
import uuid

import pytest
import sqlalchemy as sa

from onceward.errors import ConfigurationError
from onceward.messaging import Message, admin, dead_letters
from onceward.messaging.tables import DEAD_LETTERS, DELAYED, GROUPS, HOLDS, PARKED
from onceward.storage.sql.columns import clock
from tests.support import stores
from tests.support.bus import on

BILLING, MAIL = b"b" * 16, b"m" * 16

pytestmark = pytest.mark.thorough("mysql")


@pytest.fixture
def groups(bus, monkeypatch):
    """Two groups that hold nothing yet."""
    monkeypatch.setenv("ONCEWARD_STORE", bus.store)
    with bus.engine.begin() as db:
        for id_, name in ((BILLING, "billing"), (MAIL, "mail")):
            row = {"id": id_, "name": name, "topic": "t", "uptime": 0, "seen_at": clock()}
            db.execute(GROUPS.insert().values(row))


def hold(bus, key, *, parked, age=0, group_id=BILLING, due_in=None, owner=None, dead=None):
    """Store a hold and its messages. `dead` is the message id of the dead letter that holds it."""
    id_, letter_id, head = uuid.uuid4().bytes, dead and uuid.uuid4().bytes, 254
    with bus.engine.begin() as db:
        row = {"id": id_, "group_id": group_id, "partition_key": key, "owner": owner}
        row |= {"head": head, "tail": head + parked, "dead_letter_id": letter_id}
        due_at = None if due_in is None else clock(due_in)
        db.execute(HOLDS.insert().values(**row, held_at=clock(-age), due_at=due_at))
        for position in range(head, head + parked):
            place = id_ + position.to_bytes(8)
            db.execute(PARKED.insert().values(place=place, inbox_id=id_, wire_id=b"", body=b""))
        if dead:
            message = Message("t", dead, b"")
            letter = dead_letters.DeadLetter(letter_id, group_id, "billing", message, dead, "no", 1)
            dead_letters.save(db, letter)
            its = DEAD_LETTERS.update().where(DEAD_LETTERS.c.id == letter_id)
            db.execute(its.values(hold_id=id_))


def rows_after(head, printed):
    lines = [line.split() for line in printed.splitlines()] + [[]]
    start = next(place for place, words in enumerate(lines) if head in " ".join(words)) + 1
    return [" ".join(words) for words in lines[start : lines.index([], start)]]


@on(*stores.SQL)
def test_the_status_shows_what_is_held_and_for_how_long(bus, groups, command):
    assert "No key is held" in command("messages", "status")
    hold(bus, None, parked=1, age=90_000, due_in=60)
    hold(bus, b"O-1", parked=3, age=36_000, dead="m-1")
    hold(bus, b"O-2", parked=2, age=18_000, due_in=5430)
    hold(bus, b"O-3", parked=1, age=14_400, due_in=600, owner="someone")
    hold(bus, b"O-4", parked=1, age=10_800, due_in=-1, owner="someone who died")
    hold(bus, b"O-1", parked=0, age=7200, group_id=MAIL, dead="m-2")
    hold(bus, b"O-6", parked=4, due_in=-1)
    with bus.engine.begin() as db:
        retried = DEAD_LETTERS.update().where(DEAD_LETTERS.c.group_id == MAIL)
        db.execute(retried.values(due_at=clock()))

    printed = command("messages", "status")
    assert rows_after("HELD KEYS", printed) == ["t billing 5 1 10h 11 1", "t mail 1 1 2h 0 0"]
    assert rows_after("HELD FOR", printed) == [
        "t billing O-1 10h 3 dead letter m-1",
        "t billing O-2 5h 2 next try in 90m",
        "t billing O-3 4h 1 running",
        "t billing O-4 3h 1 due",
        "t mail O-1 2h 0 (retrying) dead letter m-2",
        "These have been held the longest. `onceward messages holds` lists more.",
    ]
    status = json.loads(command("messages", "status", "--json"))
    names = {"topic": "t", "group": "billing", "age_seconds": pytest.approx(36_000, abs=100)}
    totals = {"keys": 5, "keys_held_by_dead_letters": 1, "parked": 11, "waiting": 1}
    oldest = {"partition_key": "O-1", "parked": 3, "state": "dead_letter", "dead_letter": "m-1"}
    assert status["holds"][0] == names | totals
    assert status["longest_held"][0] == names | oldest | {"due_in_seconds": None}

    def listed(*words):
        found = json.loads(command("messages", "holds", "--json", *words))
        return [row["partition_key"] for row in found]

    assert listed("--group", "billing", "--topic", "t") == ["O-1", "O-2", "O-3", "O-4", "O-6"]
    assert (listed("--limit", "2"), listed("--topic", "other")) == (["O-1", "O-2"], [])
    assert "There are more" in command("messages", "holds", "--limit", "5")
    assert "There are more" not in command("messages", "holds", "--limit", "6")
    assert "(holds its key) no" in command("dead-letters", "list")
    assert json.loads(command("dead-letters", "show", "m-1", "--json"))[0]["holds_key"] is True


@on(*stores.SQL)
def test_the_status_shows_delayed_messages(bus, groups, command):
    assert "No delayed messages" in command("messages", "status")
    with bus.engine.begin() as db:
        for number, (topic, delay) in enumerate([("b", 90_000), ("b", 12_000), ("a", -7200)]):
            row = {"topic": topic, "id": str(number), "body": b"", "due_at": clock(delay)}
            db.execute(DELAYED.insert().values(row))
    assert rows_after("DELAYED", command("messages", "status")) == ["a 1 2h ago", "b 2 in 3h"]
    found = json.loads(command("messages", "status", "--json"))["delayed"][1]
    assert found == {"topic": "b", "count": 2, "due_in_seconds": pytest.approx(12_000, abs=100)}


@on("sqlite")
def test_keys_and_ids_stay_text_in_a_terminal(bus, groups, command):
    hold(bus, "é\x1b[2J\n\x9b".encode() + b"\xff", parked=0, dead="m\x07")
    for words in (("messages", "status"), ("messages", "holds")):
        (row,) = rows_after("HELD FOR", command(*words))
        assert row.split()[2::4] == [r"é\x1b[2J\x0a\x9b\xff", "letter"]
    assert "1 dead letter dropped" in command("dead-letters", "drop", row.split()[-1])


@on("sqlite")
def test_holds_whose_group_has_no_row_are_still_shown(bus, groups, command):
    hold(bus, b"O-1", parked=2, group_id=b"\xab" * 16, due_in=-1)
    assert command("messages", "status").count("ab" * 16) == 2


@on(*stores.SQL)
def test_forgetting_loses_parked_messages_only_when_told_to(bus, groups, command):
    hold(bus, b"O-1", parked=3, dead="m-1")
    hold(bus, None, parked=1, due_in=60)
    hold(bus, b"O-1", parked=2, group_id=MAIL, dead="m-2")

    def left():
        return [bus.count(table) for table in ("groups", "holds", "parked")]

    refusal = command("messages", "forget", "billing", "--yes", code=1)
    assert ("4 parked messages" in refusal, "--force" in refusal) == (True, True)
    assert "4 parked messages" in command("messages", "forget", "billing", input="n\n", code=1)
    assert left() == [2, 3, 6]
    assert "deleted 4 parked messages" in command("messages", "forget", "billing", input="y\n")
    assert left() == [1, 1, 2]
    letters = json.loads(command("dead-letters", "list", "--json"))
    assert {row["id"]: row["holds_key"] for row in letters} == {"m-1": False, "m-2": True}
    command("messages", "forget", "mail", "--force")
    assert left() == [0, 0, 0]


@on("sqlite")
def test_a_hold_with_no_message_is_forgotten_without_force(bus, groups, command):
    hold(bus, b"O-1", parked=0, dead="m-1")
    command("messages", "forget", "billing", "--yes")
    assert bus.count("holds") == 0


@on("sqlite")
def test_a_message_that_is_parked_after_the_count_is_not_lost(bus, groups):
    hold(bus, b"O-1", parked=1, due_in=60)
    with pytest.raises(ConfigurationError, match="stop its consumers"):
        bus.ask(admin.forget_holds, [BILLING], False)


@on(*stores.SQL)
def test_each_step_of_forgetting_is_bounded_and_leaves_true_counts(bus, groups, monkeypatch):
    monkeypatch.setattr(admin, "_FORGOTTEN_AT_ONCE", 4)
    for key in (b"O-1", b"O-2"):
        hold(bus, key, parked=5, due_in=60)
    engine = sa.create_engine(bus.engine.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)

    def step():
        with engine.connect() as db:
            were_any = admin.forget_holds(db, [BILLING], True)
            db.commit()
        return were_any, bus.count("parked"), bus.ask(admin.count_parked, [BILLING])

    assert [step() for _ in range(4)] == [(True, 6, 6), (True, 2, 2), (True, 0, 0), (False, 0, 0)]
