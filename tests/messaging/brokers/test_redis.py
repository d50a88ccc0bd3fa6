"""Redis Streams' entries and trimming, seen through a plain client."""

import json

import pytest

import onceward
from onceward.messaging import Producer
from tests.support.bus import faults, on, received, send_samples


@on("redis")
def test_redis_entries(bus):
    client = bus.server.client
    send_samples(bus)
    entries = [fields for _, fields in client.xrange(bus.topic)]
    assert [fields.pop(b"relay").split(b":")[1] for fields in entries] == [b"1", b"2"]
    assert entries == [
        {
            b"id": b"A",
            b"partition_key": b"O-1",
            b"body": b'{"cents":1}',
            b"headers": b'{"\\u00e9":"1"}',
        },
        {b"id": b"B", b"partition_key": b"", b"body": b""},
    ]
    for fields in (
        {"body": "anonymous"},
        {"body": "anonymous"},
        {"id": "C", "body": "", "headers": "{"},
        {"id": b"\xff", "body": ""},
        {"id": "D", "cents": "5"},
        {"id": "C", "body": "x", "headers": '{"n": 1}'},
    ):
        client.xadd(bus.topic, fields)
    assert received(bus)[2:] == [("C", None, b"x", {"n": "1"})]
    assert faults(bus) == [
        "it has no id",
        "it has no id",
        "its headers are not a JSON object",
        "its id is not UTF-8",
        "it has no field named body",
    ]
    assert json.loads(bus.dead_letters[4].body) == {"id": "D", "cents": "5"}
    assert (
        client.xpending(bus.topic, bus.group)["pending"],
        client.xinfo_consumers(bus.topic, bus.group),
    ) == (0, [])


@on("redis")
def test_a_stream_is_trimmed_of_only_what_is_old_and_acknowledged_by_every_group(bus):
    client, lengths = bus.server.client, []
    for place in (*(f"1-{n}" for n in range(250)), "*"):
        client.xadd(bus.topic, {"id": place, "body": ""}, id=place)
    client.xgroup_create(bus.topic, "slow", "0")
    for step in (
        lambda: None,
        lambda: client.xreadgroup("slow", "x", {bus.topic: ">"}),
        lambda: client.xack(bus.topic, "slow", *(f"1-{n}" for n in range(250) if n != 120)),
        lambda: client.xack(bus.topic, "slow", "1-120", client.xrevrange(bus.topic)[0][0]),
    ):
        step()
        for _ in range(2):
            bus.consumer().drain()
        lengths.append(client.xlen(bus.topic))
    assert lengths == [251, 251, 131, 1]


@on("redis")
def test_a_consumer_outlives_deleted_entries_and_a_flush(bus):
    client = bus.server.client
    bus.send("deleted", "kept")
    client.xgroup_create(bus.topic, bus.group, "0")
    client.xdel(bus.topic, client.xreadgroup(bus.group, "dead", {bus.topic: ">"})[0][1][0][0])
    bus.start(bus.consumer())
    bus.until_effects(1)
    client.flushall()
    client.script_flush()
    bus.send("after")
    assert bus.until_effects(2) == ["kept", "after"]


@on("redis")
def test_a_full_redis_can_still_be_consumed_and_one_that_evicts_is_refused(bus, own_redis):
    bus.url = (server := own_redis()).url
    bus.consumer().drain()
    bus.send("0")
    server.client.config_set("maxmemory", 1)
    with pytest.raises(onceward.BrokerUnavailable, match="maxmemory"):
        Producer(bus.url, attempts=1).send(bus.topic, 1)
    bus.consumer().drain()
    assert bus.effects == ["0"]
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    bus.url += "/1"
    with pytest.raises(onceward.UnsafeStore):
        bus.consumer().drain()


@on("cluster")
def test_a_stream_with_a_hash_tag_of_its_own(bus):
    bus.topic = "{orders}:paid"
    bus.send("0")
    bus.consumer().drain()
    assert bus.effects == ["0"]
