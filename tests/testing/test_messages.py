import asyncio
import dataclasses

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

import onceward.django
from onceward import ConfigurationError, InvalidMessage, OncewardError, UnreadableMessage, aio
from onceward.messaging import Consumer, Message, cancel, send
from onceward.testing import deliver, sent
from tests.shops.djangoshop import harness
from tests.support import adapters, stores
from tests.support.servers import free_port
from tests.support.stores import entries, write


@dataclasses.dataclass
class Paid:
    order: str


def record(db, message):
    write(db, message.value)


@pytest.mark.thorough("mysql", "InAutocommit", "Pool", "Psycopg2", "Django-postgresql")
@pytest.mark.parametrize(("library", "kind"), adapters.ALL)
def test_sent_reads_what_each_kind_of_db_has_sent(library, kind, ledger, stack):
    library = library(ledger(kind)[0], stack)
    sending = library.helper("send")
    with library.transaction() as db:
        sending(db, "paid", {"order": "Ö-1"}, partition_key="k", id="é", headers={"a": "b"})
        sending(db, "other", b"\xff")
        (message,) = library.wait(sent(db, "paid"))
    with library.transaction() as db:
        sending(db, "paid", "rolled back")
        raise adapters.RolledBack
    assert message == Message("paid", "é", message.body, "k", {"a": "b"})
    assert message.json() == {"order": "Ö-1"}
    assert [each.body for each in library.wait(sent(library.db))] == [message.body, b"\xff"]
    if library.is_plain:
        assert not onceward.storage.sql.adapters.transaction_of(library.db).is_open()


def test_sent_has_delayed_messages_last_and_makes_no_table(engine):
    with Session(engine) as db:
        assert sent(db, "paid") == sent(engine) == []
        assert sa.inspect(engine).get_table_names() == ["ledger"]
        with engine.begin() as other:
            send(other, "paid", 3, delay=900)
            cancel(other, "paid", send(other, "paid", 0, delay=1))
            send(other, "paid", 2, delay=60)
            send(other, "paid", 1)
        assert [message.json() for message in sent(db, "paid")] == [1, 2, 3]
        assert not db.in_transaction()


async def test_sent_takes_an_async_engine(new_store):
    engine = create_async_engine(new_store("sqlite+aiosqlite"))
    async with engine.begin() as db:
        await aio.send(db, "paid", 1)
    assert [message.json() for message in await sent(engine, "paid")] == [1]
    await engine.dispose()


@pytest.mark.parametrize("kind", stores.SQL)
def test_a_message_that_arrives_twice_has_one_effect_and_needs_no_broker(kind, ledger):
    url, watch = ledger(kind)
    consumer = Consumer(f"redis://127.0.0.1:{free_port()}", "paid", record, group="g", store=url)
    deliver(consumer, "O-1", times=2)
    deliver(consumer, "O-1")  # another message, as from another send
    assert entries(watch) == ["O-1", "O-1"]


@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once"])
def test_the_other_guarantees_show_their_duplicates_and_errors(delivery, ledger):
    seen = []
    consumer = Consumer(
        ledger()[0], "n", lambda m: seen.append(1 / m.value), group="g", delivery=delivery
    )
    deliver(consumer, 1, times=2)
    assert seen == [1, 1]
    with pytest.raises(ZeroDivisionError):
        deliver(consumer, 0)


def test_async_and_blocking_handlers_work_in_both_kinds_of_consumer(ledger):
    url, watch = ledger()

    async def awaited(db, message):
        await write(db, message.value)

    deliver(Consumer(url, "paid", awaited, group="g", concurrency=8), "a", times=2)
    for handler in awaited, record:
        asyncio.run(deliver(aio.Consumer(url, "paid", handler, group="g"), "b", times=2))
    assert entries(watch) == ["a", "b", "b"]


def test_a_database_in_memory_works(stack):
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool)
    stack.callback(engine.dispose)
    stores.LEDGER.create(engine)
    broker = f"redis://127.0.0.1:{free_port()}"
    deliver(Consumer(broker, "paid", record, group="g", store=engine), "a", times=2)
    assert entries(engine) == ["a"]


def test_sent_messages_reach_typed_and_batch_handlers(ledger):
    (url, engine), seen = ledger(), []

    def on_paid(db, message: Message[Paid]):
        seen.append((message.value, message.partition_key))

    def on_views(db, messages: list[Message]):
        seen.append([message.value for message in messages])

    consumer = Consumer(url, {"paid": on_paid, "views": on_views}, group="g")
    with engine.begin() as db:
        send(db, "paid", Paid("O-1"), partition_key="k")
        for number in range(3):
            send(db, "views", number)
    deliver(consumer, sent(engine, "paid")[0], times=2)
    deliver(consumer, sent(engine), times=2)
    deliver(consumer, [7], topic="views")
    assert seen == [(Paid("O-1"), "k"), [0, 1, 2], [[7]]]
    with pytest.raises(UnreadableMessage):
        deliver(consumer, {"order": 1}, topic="paid")


def test_a_failure_is_raised_and_each_redelivery_is_the_next_attempt(ledger):
    (url, watch), attempts = ledger(), []

    def fail(db, message):
        write(db, "undone")
        attempts.append(message.attempt)
        raise KeyError

    def on_dead_letter(db, message, error):
        write(db, "dead")

    options = {"attempts": 2, "delay": 60, "on_dead_letter": on_dead_letter}
    consumer = Consumer(url, "paid", fail, group="g", **options)
    for _ in range(2):
        with pytest.raises(KeyError):
            deliver(consumer, {}, id="1", times=3)
    deliver(consumer, {}, id="1")
    assert (attempts, entries(watch)) == ([1, 2], ["dead"])
    with pytest.raises(OncewardError, match="another body"):
        deliver(consumer, [], id="1")


def test_djangos_consumer_takes_an_async_handler(ledger):
    url, watch = ledger()

    async def handle(message):
        await harness.Entry.objects.acreate(entry=message.value)

    with harness.database(url) as connection:
        onceward.django.send("paid", "O-1")
        deliver(onceward.django.Consumer("paid", handle, group="g"), sent(connection), times=2)
    assert entries(watch) == ["O-1"]


def test_bad_input_is_named(ledger):
    url, engine = ledger()
    one = Consumer(url, "paid", record, group="g")
    two = Consumer(url, {"a": record, "b": record}, group="g")
    for call, text in [
        (lambda: deliver(record, 1), "takes a Consumer, not function"),
        (lambda: deliver(one, 1, times=0), "times"),
        (lambda: deliver(one, 1, topic="a"), "reads paid, not a"),
        (lambda: deliver(two, 1), "name one with topic="),
        (lambda: deliver(one, Message("paid", "1", b"1"), id="2"), "has its own"),
        (lambda: deliver(one, [Message("paid", "1", b"1"), 2]), "only messages"),
        (lambda: sent(url, "paid"), "db must be"),
        (lambda: sent(engine, ""), "a topic is"),
    ]:
        with pytest.raises(ConfigurationError, match=text):
            call()
    with pytest.raises(InvalidMessage):
        deliver(one, object())
