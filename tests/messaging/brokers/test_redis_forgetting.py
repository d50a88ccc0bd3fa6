"""A Redis that loses a stream, or its last entries, after it has confirmed them."""

import pytest
import sqlalchemy as sa

from onceward import InProgress
from onceward.messaging import Producer, Relay, aio, send
from tests.support import stores
from tests.support.bus import on
from tests.support.waiting import until


def watcher(bus, seen, **options):
    """A group with no inbox, which would show any duplicate."""
    settings = {"delivery": "at-least-once"} | options
    return bus.consumer(lambda message: seen.append(message.id), **settings)


def stream(bus):
    return [fields[b"id"].decode() for _, fields in bus.server.client.xrange(bus.topic)]


@on("redis")
@pytest.mark.parametrize("loss", ["all", "stream", "stream, then another sender", "last entries"])
def test_the_relay_resends_in_order_and_ahead_of_newer_rows(bus, loss):
    client, others = bus.server.client, []
    bus.send("k.0")
    snapshot = client.dump(bus.topic)
    bus.send("k.1", "k.2")
    client.flushall() if loss == "all" else client.delete(bus.topic)
    if loss == "last entries":
        client.restore(bus.topic, 0, snapshot)
    if "another" in loss:
        with Producer(bus.url) as producer:
            others.append(producer.send(bus.topic, 1))
    bus.send("k.3")
    assert stream(bus) == [*others, "k.0", "k.1", "k.2", "k.3"]


@on("redis")
def test_a_loss_between_two_checks_does_not_let_a_new_row_overtake(bus, monkeypatch):
    monkeypatch.setattr("onceward.messaging.relay._MARK_POLL_SECONDS", 600)
    bus.send("k.0")
    bus.start(bus.relay())
    bus.send("k.1", publish=False)
    until(lambda: bus.count("readers WHERE marked = 2"))
    bus.server.client.flushall()
    bus.send("k.2", publish=False)
    until(lambda: "k.2" in stream(bus))
    assert stream(bus) == ["k.0", "k.1", "k.2"]


@on("redis", "cluster")
def test_an_idle_relay_notices(bus):
    bus.send(0, 1)
    bus.start(bus.relay())
    with bus.server.empty():
        bus.start(bus.consumer())
        assert bus.until_effects(2) == ["0", "1"]


@on("redis")
def test_a_redis_that_is_killed_without_its_file(bus, own_redis):
    bus.url = (server := own_redis("--appendonly", "no")).url
    bus.send(0, 1, publish=False)
    (relay := bus.relay(allow_loss=True)).drain()
    server.stop()
    server.start()
    relay.drain()
    bus.consumer().drain()
    assert bus.effects == ["0", "1"]


@on("redis")
def test_trimming_is_not_forgetting(bus):
    bus.send(0, 1)
    for _ in range(2):
        bus.consumer(retention=0.001).drain()
    assert stream(bus) == []
    bus.send(2)
    bus.server.client.xtrim(bus.topic, 0, approximate=False)
    bus.send(3)
    assert stream(bus) == ["3"]


@on("redis")
@pytest.mark.parametrize("ordered", [True, False])
def test_a_group_without_an_inbox_runs_only_what_it_had_not_finished(bus, ordered):
    ahead, behind, at_most_once = [], [], []
    groups = [
        watcher(bus, ahead, group="ahead", ordered=ordered),
        watcher(bus, at_most_once, group="once", delivery="at-most-once", ordered=ordered),
    ]
    bus.send(*(ids := [str(n) for n in range(300)]))
    for group in groups:
        group.drain()
    bus.send("unread")
    bus.server.client.flushall()
    bus.send("new")
    for group in (*groups, watcher(bus, behind, group="behind")):
        group.drain()
    assert ahead == behind == [*ids, "unread", "new"]
    assert at_most_once == [*ids, "new"]


@on("redis")
def test_a_message_that_waits_for_a_retry_is_not_taken_for_finished(bus, monkeypatch):
    def fail_on_a(message):
        seen.append(message.id)
        if message.id == "a.0":
            raise InProgress

    monkeypatch.setattr("onceward.messaging.consuming.failures._SHORT_OUTAGES", 1000)  # not parked
    seen = []
    bus.send("z.0", "a.0", "b.0")
    stop = bus.start(bus.consumer(fail_on_a, delivery="at-least-once"))
    until(
        lambda: "b.0" in seen and bus.server.client.xpending(bus.topic, bus.group)["pending"] == 1
    )
    stop()
    bus.server.client.flushall()
    bus.publish()
    watcher(bus, seen := []).drain()
    assert seen == ["a.0", "b.0"]


@on("redis")
async def test_an_async_group_keeps_its_place_through_its_own_engine(bus, async_ledger):
    async def handler(message):
        seen.append(message.id)

    seen, (engine, _) = [], async_ledger("postgresql+asyncpg")
    options = bus.options(store=engine, delivery="at-least-once")
    for id_ in ("0", "1"):
        bus.server.client.flushall()
        bus.send(id_)
        await aio.Consumer(bus.url, bus.topic, handler, **options).drain()
    await engine.dispose()
    assert seen == ["0", "1"]


@on("redis")
def test_two_outboxes_of_one_stream_are_told_apart(bus, new_store, stack):
    seen, engine = [], sa.create_engine(stores.with_driver(second := new_store("mysql")))
    stack.callback(engine.dispose)
    bus.send("a", "b")
    watcher(bus, seen).drain()
    with engine.begin() as db:
        send(db, bus.topic, 1, id="second")
    (other := Relay(second, bus.url, name="main")).drain()
    bus.server.client.flushall()
    bus.publish()
    other.drain()
    watcher(bus, seen).drain()
    assert seen == ["a", "b", "second"]


@on("redis")
@pytest.mark.parametrize("denied", ["xinfo", "xgroup"])
def test_a_relay_that_may_not_keep_a_mark_sends_each_row_once(bus, own_redis, denied):
    server = own_redis()
    server.client.execute_command("ACL SETUSER", "relay", "on", ">pw", "~*", "+@all", f"-{denied}")
    bus.url, bus.server = server.url.replace("//", "//relay:pw@"), server
    for id_ in range(3):
        bus.send(id_)
    assert stream(bus) == ["0", "1", "2"]


@on("redis")
def test_a_retried_message_does_not_hold_the_groups_place_back(bus):
    def fail_once(message):
        seen.append(message.id)
        assert seen != ["0"]

    seen = []
    bus.send(*range(300))
    bus.consumer(fail_once, delivery="at-least-once", delay=0.5).drain()
    bus.server.client.flushall()
    bus.send("new")
    assert watcher(bus, seen).run_once()
    assert (len(seen), seen[-1]) == (302, "new")
