"""What is in users' stores must stay readable, and equal calls must keep their digests."""

import os
import sqlite3
import uuid
from dataclasses import dataclass
from decimal import Decimal

import sqlalchemy as sa

from onceward import idempotent
from onceward.coordination import Lock, Sequence, Stock
from onceward.http.asgi import IdempotencyMiddleware
from onceward.messaging import Consumer, Message, Outputs, Relay
from onceward.messaging.brokers.base import Delivery, Ownership
from onceward.messaging.outbox import readers
from onceward.storage.sql import schema
from tests.support.edge import files_in, write
from tests.support.web import client_of, keyed, replayed

FORMAT_1 = {
    b"onceward:key:406936b182a20708ec6c02d616023c64": (
        b'[1,"done","34165bf1a7012ad622a68dd0",1798739805459,1798739805460,0,0,["http","k","b8'
        b'4b9e9a448dc450640e604d2e51f27a","b56db0734a8551d3e28512abdbb69026",null]]\nh\x93'
        b"\xcc\xc9\x91\x92\xc4\x0econtent-length\xc4\x014\xc4\x04paid"
    ),
    b"onceward:key:e9831d2e3467a7d3bcdfb008f280837d": (
        b'[1,"done","ccc751e53d434f2c9c331431",1798739805454,1798739805455,0,0,["shop.pay","O-'
        b'1","12279a48316560f1d3ff251aee51a325","",null]]\nv{"$":"object","class":"tests.te'
        b'st_stored_formats.Receipt","v":{"id":{"$":"UUID","v":"00000000-0000-0000-0000-000000'
        b'000007"},"amount":{"$":"Decimal","v":"9.90"}}}'
    ),
}


@dataclass
class Receipt:
    id: uuid.UUID
    amount: Decimal


def function(store, body):
    @idempotent(store, key="order", name="shop.pay", ttl=None)
    def pay(order, amount, tags) -> Receipt:
        return body()

    return pay("O-1", Decimal("9.90"), {"gift": True, "lines": [1, 2.5]})


async def request(store, app):
    client = client_of(IdempotencyMiddleware(app, store, ttl=None))
    return await client.post("/orders?a=1", json={"b": 1.5}, headers=keyed("k", Authorization="x"))


def test_coordination_records_are_read(new_store, server):
    store, client = new_store("redis"), server("redis").client
    stock_key = "onceward:stock:{5d52d71b21c5ac9437155c171b022897}"
    fields = {"count": 5, "adelivery": "added 10 0", "ra": "confirmed 2 0", "rb": "reserved 3 1"}
    client.hset(stock_key, mapping=fields)
    client.zadd(f"{stock_key}:lapses", {"rb": 1})
    client.set("onceward:lock:46b7ed8df4616ea61823bda86397cf7d", "1 aa 1 8000000000000000 0")
    client.set("onceward:sequence:6613ea8c6012c2c87472f8c669f6bc25", 8000000000000000)
    (stock := Stock(store, "n")).add(10, key="delivery")
    assert (stock.reservations(), stock.available()) == (
        [("a", 2, "confirmed"), ("b", 3, "lapsed")],
        8,
    )
    with Lock(store, "n") as held:
        assert held.token == Sequence(store, "n").next() == 8000000000000001


async def test_records_of_format_1_are_replayed(new_store, server):
    store = new_store("redis")
    server("redis").client.mset(FORMAT_1)
    assert function(store, None) == Receipt(uuid.UUID(int=7), Decimal("9.90"))
    response = await request(store, None)
    assert (response.status_code, response.text, replayed(response)) == (201, "paid", True)


def test_messages_keep_their_digests():
    consumer = Consumer("sqlite:///unused.db", "payments", lambda db, message: 0, group="billing")
    delivery = Delivery(Message("payments", "7c1d", b""), None, Ownership(None), None)
    assert [
        consumer._configs[0].identify(delivery).inbox_id.hex(),
        readers.id_of(readers.ReaderKind.GROUP, "billing", "payments").hex(),
        readers.id_of(
            readers.ReaderKind.RELAY, Relay("sqlite:///unused.db", "kafka://127.0.0.1").name, "t"
        ).hex(),
        Outputs("billing", delivery.message).send("t", 1),
    ] == [
        "9f3124cb650967029b30ce18b2df875a",
        "2228999ad29e63e011d57626703f3f30",
        "b4d25377981e8dbf3a21d9c576f0ee49",
        "a7949070-beb5-b505-526f-00451a8cd9f9",
    ]


ONE = "ac855670be9059146ae0012ae447eab62c032e5d77b96bf9440c905968416133"
TWO = "8504bac37a4f4f451c7a1f22ea0e72ddf7446d3cc08d5cb471749176a60ce94f"
CONTENT = "7692c3ad3540bb803c020b3aee66cd8887123234ea0c6e7143c0add73ff431ed"
CENTER_1 = f"""
INSERT INTO onceward_configs VALUES ('app', 'd82b', 2, '{TWO}', 1, '{ONE}', 0, 50.0, '["n1"]');
INSERT INTO onceward_config_versions VALUES
    ('app', 1, '{ONE}', 1798768034.453, 1, 3, 'deploy@ci', '', 0, 1, 0),
    ('app', 2, '{TWO}', 1798768034.591, 1, 3, 'deploy@ci', '', 0, 0, 0);
INSERT INTO onceward_config_blobs VALUES
    ('app', '{CONTENT}', 0, X'7801CBCF4B050002910143'),
    ('app', '{ONE}', 0, X'78010DCAC10180300804B0BF5374038143C07128D0FD47D0BCE3F64A211B8FD2DE412812\
DAC819B3EA887016087492CAC659FF90DD8E73143CBD56DF797D95AE12A9');
INSERT INTO onceward_config_nodes VALUES
    ('app', 'n1', 1, '{ONE}', '2.0.{TWO[:16]}', '', 'it failed', '', 'push', 0, 1798768034.6);
INSERT INTO onceward_config_events VALUES ('app', 'a420', 1798768034.704,
    '{{"type": "halted", "at": "2027-01-01T01:47:14Z", "version": 2,
      "attempt": 0, "message": ""}}');
"""
FOLDER_1 = {
    "applied.json": f'{{"type":"update","version":1,"hash":"{ONE}","offer":"","base":"",'
    '"files":{"d/a":{"data":"b25l"}},"deleted":[]}',
    "journal.json": '{"displaced":{},"folders":[".","d"],"format":1,"links":["d/a"],"name":"app",'
    '"owes_reload":false,"permissions":[384,-1]}',
    "rejected.json": f'{{"offer":"2.0.{TWO[:16]}","reason":"it failed",'
    '"hooks":"aaf36424c5a563e1d5d6166854f25c2dc0132e513a1a6b9cd77e45bb8307b43a"}',
    f"versions/1-{ONE[:12]}/d/a": "one",
    f"versions/1-{ONE[:12]}.sha256": f"{CONTENT}  d/a\n",
}


def test_a_centers_tables_and_an_agents_folder_are_read(bare_edge):
    edge = bare_edge
    with sa.create_engine(f"sqlite:///{edge.database}", poolclass=sa.NullPool).begin() as db:
        schema.ensure(db, schema.CONFIGS)
    with sqlite3.connect(edge.database) as db:
        db.executescript(CENTER_1)
    edge.start_center()
    (root := edge.folder / "n1/d").mkdir(parents=True)
    (root / "a").symlink_to("../.onceward/current/d/a")
    (write(root.parent / ".onceward", FOLDER_1) / "current").symlink_to(f"versions/1-{ONE[:12]}")
    assert (edge.in_memory().wait().files, edge.events()[-1]) == ({"d/a": b"one"}, "halted")
    agent = edge.agent("n1", "--check", "! grep -q bad d/a")
    edge.settle(n1=("rejected", 1))
    assert (files_in(agent.dir), "WARNING" in agent.log) == ({"d/a": "one"}, False)
    edge.publish({"b": "two"}, "--wait")
    assert sorted(os.listdir(agent.dir)) == [".onceward", "b"]
