"""Typed bodies, batch handlers and `on_dead_letter`."""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Annotated

import msgspec
import pydantic
import pytest

import onceward
from onceward.messaging import TOMBSTONE, Message
from onceward.messaging.handlers import handler_of
from onceward.messaging.tables import DEAD_LETTERS
from onceward.storage.sql.columns import clock
from tests.support import stores
from tests.support.bus import by_key, on, record

if typing.TYPE_CHECKING:
    from fractions import Fraction

    from onceward.messaging import Message as Unimported

pytestmark = pytest.mark.thorough("mysql", "1-postgresql", "3-sqlite")


@dataclasses.dataclass
class Paid:
    cents: Decimal
    day: date


class PaidStruct(msgspec.Struct):
    cents: Decimal
    day: date


class PaidModel(pydantic.BaseModel):
    cents: Decimal
    day: date


@dataclasses.dataclass
class Wrapper:
    paid: PaidModel


def taking(hint):
    def handler(db, message):
        pass

    handler.__annotations__["message"] = hint
    return handler


@on("sqlite")
@pytest.mark.parametrize("kind", [Paid, PaidStruct, PaidModel])
def test_a_body_arrives_as_its_type_or_is_a_dead_letter_at_once(bus, kind, caplog):
    seen, sent = [], kind(cents=Decimal("4.20"), day=date(2027, 1, 2))

    def handler(db, message: Message[kind]):
        seen.append(message.value)

    for id_, body in enumerate([sent, {"cents": "4111"}, b"\xff", TOMBSTONE]):
        bus.send(id_, body=body)
    bus.consumer(handler).drain()
    assert (seen, ["does not fit" in x.error for x in bus.dead_letters]) == ([sent], [True] * 3)
    assert "4111" not in caplog.text


BODY = b'{"cents": "1", "day": "2027-01-02"}'
FIELDS = {"cents": Decimal(1), "day": date(2027, 1, 2)}


@pytest.mark.parametrize(
    ("hint", "body", "value"),
    [
        ("Message[Paid]", BODY, Paid(**FIELDS)),
        (Message["Paid"], BODY, Paid(**FIELDS)),
        (Message[Paid | None], TOMBSTONE, None),
        (Message[list[PaidModel]], b"[%s]" % BODY, [PaidModel(**FIELDS)]),
        (Message[Wrapper], b'{"paid": %s}' % BODY, Wrapper(PaidModel(**FIELDS))),
        (Annotated[Message[int], "a note"], b"1", 1),
        (Message[bytes], b"\xff", b"\xff"),
        (Sequence[Message[int]], b"1", 1),
    ],
)
def test_annotations_as_users_write_them(hint, body, value):
    assert handler_of(taking(hint), "db, message").decode(Message("t", "0", body)) == value


def test_the_annotation_is_found_on_any_callable():
    class Handler:
        def __call__(self, db: "Fraction", message: Message[int]):
            pass

        def with_extra(self, extra, db, message: Message[int], option=1):
            pass

    def supplying_a_client(function):
        return functools.wraps(function)(lambda db, message: function(db, message))

    for function in (
        Handler(),
        Handler().__call__,
        functools.partial(Handler().with_extra, 1),
        supplying_a_client(taking(Message[int])),
    ):
        assert handler_of(function, "db, message").decode(Message("t", "0", b"1")) == 1


def test_an_annotation_that_cannot_be_read_is_refused_only_if_it_types_the_body():
    def batch(db, messages: "list[Unimported]"):
        pass

    assert handler_of(batch, "db, message").takes_batch
    for hint in ("Unimported", Message, Message[typing.Any], None):
        handler = handler_of(taking(hint), "db, message")
        assert (handler.takes_batch, handler.decoder) == (False, None)
    for hint, cause in [("Message[Fraction]", "type checkers"), (Message[range], "no dataclass")]:
        with pytest.raises(onceward.ConfigurationError, match=cause):
            handler_of(taking(hint), "db, message")
    assert Message("t", "0", b"[1]").value == [1]


@on(*stores.SQL)
@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_failing_batch_is_split_until_the_bad_message_stands_alone(bus, concurrency):
    sizes = []

    def handler(db, messages: list[Message[int]]):
        sizes.append(len(messages))
        for message in messages:
            record(db, message)
            assert message.id != "2.42"

    bus.send(*(ids := [f"{n % 5}.{n}" for n in range(100)]), body=1)
    bus.send("unreadable", body="one")
    bus.consumer(handler, attempts=1, batch=32, concurrency=concurrency).drain()
    held = [f"2.{n}" for n in range(42, 100, 5)]
    assert by_key(bus.effects) == by_key(id_ for id_ in ids if id_ not in held)
    assert sorted(x.message_id for x in bus.dead_letters) == ["2.42", "unreadable"]
    assert (8 < max(sizes) <= 32, len(sizes) < 30) == (True, True)


@on("sqlite")
def test_a_slow_batch_is_still_split(bus, monkeypatch):
    monkeypatch.setattr("onceward.messaging.consuming.runners.MAX_JOB_SECONDS", 0)

    async def handler(messages: list[Message]):
        ids = [message.id for message in messages]
        assert "5" not in ids
        seen.extend(ids)

    seen = []
    bus.send(*range(8))
    bus.consumer(handler, attempts=1, delivery="at-least-once").drain()
    assert (sorted(seen), len(bus.dead_letters)) == ([*"0123467"], 1)


@on("sqlite")
def test_at_most_once_a_failing_batch_is_not_run_again(bus):
    sizes = []

    def handler(messages: list[Message]):
        sizes.append(len(messages))
        raise ValueError

    bus.send(*range(4))
    bus.consumer(handler, delivery="at-most-once").drain()
    assert (sizes, len(bus.dead_letters)) == ([4], 4)


@on(*stores.SQL)
@pytest.mark.parametrize("delivery", ["effectively-once", "at-least-once", "at-most-once"])
@pytest.mark.thorough("mysql-at", "postgresql-at")
def test_on_dead_letter_commits_with_the_dead_letter_and_only_once(bus, delivery, command):
    def compensate(db, message, error):
        stores.write(db, f"{message.id} {type(error).__name__}")
        if bus.kind != "sqlite":
            assert message.id not in [x.message_id for x in bus.dead_letters]

    def atomic(db, message: Message[int]):
        record(db, message)
        raise KeyError

    def plain(message: Message[int]):
        raise KeyError

    bus.send("fails", body=1)
    bus.send("unfit", body="one")
    handler = atomic if delivery == "effectively-once" else plain
    for _ in range(2):
        bus.consumer(handler, attempts=2, delivery=delivery, on_dead_letter=compensate).drain()
        assert sorted(bus.effects) == ["fails KeyError", "unfit UnreadableMessage"]
        assert [(x.due_at, x.is_handled) for x in bus.dead_letters] == [(None, True)] * 2
        command("dead-letters", "retry", "--all", "--store", bus.store)


@on("postgresql")
def test_if_on_dead_letter_fails_the_dead_letter_says_so_and_a_retry_runs_it(bus, command, caplog):
    errors = [ValueError, onceward.InProgress]

    async def handler(db, message):
        raise KeyError

    async def compensate(db, message, error):
        await stores.write(db, f"after {message.attempt}")
        if errors:
            raise errors.pop()

    bus.send("k.0", "k.1")
    consumer = bus.consumer(handler, attempts=2, on_dead_letter=compensate)
    consumer.drain()
    (letter,) = bus.dead_letters
    assert (bus.effects, letter.error) == (
        [],
        "on_dead_letter failed with ValueError, after KeyError: ",
    )
    assert "on_dead_letter of the group billing failed" in caplog.text
    command("dead-letters", "retry", "--all", "--store", bus.store)
    consumer.drain()
    assert (bus.effects, bus.count("parked")) == (["after 2"], 1)


@on("sqlite")
def test_a_duplicate_that_runs_before_its_dead_letters_retry_is_not_compensated_again(bus, command):
    settings = {"attempts": 1, "on_dead_letter": lambda db, message, error: record(db, message)}
    bus.send(0)
    bus.consumer(lambda db, message: 1 / 0, **settings).drain()
    command("dead-letters", "retry", "0", "--store", bus.store)
    with bus.engine.begin() as db:  # as if many others were ahead of it
        db.execute(DEAD_LETTERS.update().values(due_at=clock(600)))
    bus.send(0)
    bus.consumer(lambda db, message: 1 / 0, **settings).drain()
    assert (bus.effects, [(x.due_at, x.is_handled) for x in bus.dead_letters]) == (
        ["0"],
        [(None, True)],
    )


@on("sqlite")
def test_an_outage_in_on_dead_letter_does_not_run_the_handler_again(bus):
    runs, errors = [], [onceward.InProgress] * 2

    def compensate(db, message, error):
        if errors:
            raise errors.pop()
        record(db, message)

    bus.send(0)
    settings = {"attempts": 1, "delivery": "at-least-once", "on_dead_letter": compensate}
    bus.consumer(lambda message: runs.append(1) or 1 / 0, **settings).drain()
    assert (runs, bus.effects) == ([1], ["0"])


def test_a_tombstone_is_no_bytes():
    with pytest.raises(onceward.UnreadableMessage, match="a tombstone"):
        handler_of(taking(Message[bytes]), "db, message").decode(Message("t", "0", TOMBSTONE))
