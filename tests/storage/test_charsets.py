"""No text stops a group or a center, whatever the charset of its connection or database."""

import json
import uuid

import pytest
import sqlalchemy as sa

import onceward
from onceward.messaging import Consumer, Message, Producer, Relay, admin, dead_letters, send
from onceward.messaging.outbox import wakeups
from onceward.storage.registry import open_store
from tests.support import stores
from tests.support.waiting import until

# A kind of store, the encoding of its database, and its URL's query.
NARROW = [
    ("sqlite", "", ""),
    ("mysql", "", "?charset=utf8"),
    ("mysql", "", "?charset=latin1"),
    ("postgresql", "", "?client_encoding=latin1"),
    ("postgresql", "LATIN1", ""),
    ("postgresql", "SQL_ASCII", ""),
    *(
        pytest.param(each, marks=pytest.mark.thorough)
        for each in [
            ("postgresql", "", "?client_encoding=sql_ascii"),
            ("postgresql", "EUC_JP", "?client_encoding=utf8"),
            ("postgresql+psycopg2", "LATIN1", ""),
            ("postgresql+psycopg2", "SQL_ASCII", ""),
            ("postgresql+asyncpg", "LATIN1", ""),
            ("mysql+asyncmy", "", "?charset=latin1"),
        ]
    ),
]
# Each of these is what another would be stored as, if escapes or replacements were ambiguous.
IDS = ["两", "\\u4e24", "\x1f\\u4e24", "?", "😀", "😁", "é", "É", "é ", "a\x01", "a\\x01"]
TOPIC, GROUP = "两" * 80, "组😀"


@pytest.fixture(params=NARROW, ids=lambda each: "-".join(filter(None, each)))
def narrow(request, new_store, server, stack):
    kind, encoding, query = request.param
    url = new_store(kind)
    if encoding:
        name, postgres = f"encoded_{uuid.uuid4().hex}", server("postgresql")
        postgres.admin(f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0")
        stack.callback(postgres.drop, name)
        url = f"{url.rpartition('/')[0]}/{name}"
    return url + query


def test_any_text_becomes_a_dead_letter_that_is_found_and_retried_whole(narrow, new_store, command):
    def fail(db, message):
        raise ValueError(f"{message.id}: 件 \0 \udc80 😀")

    def as_json(*words):
        return json.loads(command(*words, "--json", "--store", narrow))

    def listed(*filters):
        return [row["id"] for row in as_json("dead-letters", "list", *filters)]

    def consumer(handler):
        return Consumer(broker, TOPIC, handler, group=GROUP, store=narrow, attempts=1)

    broker, seen = new_store("redis"), []
    with Producer(broker) as producer:
        for id_ in IDS:
            producer.send(TOPIC, id_, id=id_, partition_key=id_, headers={"名": id_})
    consumer(fail).drain()

    assert len(listed("--topic", TOPIC, "--group", GROUP, "--error", "件")) == len(IDS)
    assert (listed("--error", "😁:"), listed("--error", "4ef6")) == (["😁"], [])
    for id_ in IDS[:-1]:
        (found,) = as_json("dead-letters", "show", id_)
        assert (found["topic"], found["group"], found["headers"]) == (TOPIC, GROUP, {"名": id_})
        assert found["error"].endswith(": 件 \\x00 \\udc80 😀")
        assert found["traceback"].endswith(found["error"])
    # Two ids are printed alike, so the printed form finds both.
    assert len(as_json("dead-letters", "show", "a\\x01")) == 2
    (counted,) = as_json("messages", "status")["dead_letters"]
    assert (counted["group"], counted["count"]) == (GROUP, len(IDS))

    assert as_json("dead-letters", "drop", "😁") == {"dropped": 1}
    as_json("dead-letters", "retry", "--all")
    consumer(lambda db, m: seen.append((m.topic, m.id, m.json(), m.partition_key))).drain()
    assert sorted(seen) == sorted((TOPIC, id_, id_, id_) for id_ in IDS if id_ != "😁")
    command("messages", "forget", GROUP, "--topic", TOPIC, "--yes", "--store", narrow)


@pytest.mark.parametrize(
    "narrow", [NARROW[2], NARROW[4]], indirect=True, ids=["mysql", "postgresql"]
)
def test_text_that_was_stored_plainly_is_still_found(narrow):
    onceward.migrate(narrow)
    letter = dead_letters.DeadLetter(b"0" * 16, b"g" * 16, "g", Message("t", "", b""), "", "", 1)
    with sa.create_engine(stores.with_driver(narrow), poolclass=sa.NullPool).begin() as db:
        dead_letters.save(db, letter)
        old = {"message_id": "é\\x00", "topic": "thé", "error": "b'\\xff' é"}
        db.execute(dead_letters.DEAD_LETTERS.update().values(old))
        (row,) = admin.find_dead_letters(db, ["é\\x00"], "thé", None, "\\xff' é")
    assert {name: getattr(row, name) for name in old} == old


@pytest.mark.parametrize("narrow", NARROW[1:5], indirect=True, ids=lambda each: "".join(each))
def test_a_value_that_a_store_cannot_hold_is_no_outage(narrow):
    charge = onceward.idempotent(narrow, key="order", name="charge")(lambda order: order)
    with pytest.raises(onceward.ConfigurationError, match="cannot hold a value"):
        charge("😀")
    assert charge("plain") == "plain"


@pytest.mark.parametrize(
    "narrow",
    [NARROW[4], *(pytest.param(NARROW[n], marks=pytest.mark.thorough) for n in (1, 2, 3, 5))],
    indirect=True,
    ids=lambda each: "".join(each),
)
def test_no_text_stops_a_center(bare_edge, narrow):
    edge, trouble = bare_edge, "磁盘 😀 \\u4e24"
    edge.start_center(narrow)
    edge.publish({"a": "1"}, "-m", "两件 😀", name="café")
    edge.http("GET", "/config", name="café", node="né", hash="", trouble=f"{trouble}\0")
    nodes = until(lambda: edge.status(name="café").get("nodes"))
    assert [(node["node"], node["error"]) for node in nodes] == [("né", f"{trouble}\\x00")]
    assert edge.http("GET", "/config/history", name="café").json()[0]["message"] == "两件 😀"

    is_limited = "encoded_" in narrow  # in LATIN1 by the character, and in SQL_ASCII by the length
    for names in ({"name": "café", "node": "两" * 200}, {"name": "两" * 200, "node": "n"}):
        answer = edge.http("GET", "/config", hash="", **names)
        assert ("cannot hold" in answer.text, answer.status_code < 500) == (is_limited, True)
    assert len(edge.status(name="café")["nodes"]) == (1 if is_limited else 2)


def test_an_id_goes_through_the_outbox_exactly_or_is_refused(narrow, new_store):
    seen, refused = [], []
    with Producer(narrow, attempts=1) as producer:
        for id_ in IDS:
            try:
                producer.send("t", id_, id=id_, partition_key="两", headers={"两": "😀"})
            except onceward.MessageRefused:
                refused.append(id_)
    Consumer(
        narrow, "t", lambda db, m: seen.append(m), group="g", store=new_store("sqlite")
    ).drain()
    assert [(m.id, m.json(), m.headers) for m in seen] == [
        (id_, id_, {"两": "😀"}) for id_ in IDS if id_ not in refused
    ]
    assert not refused or "encoded" in narrow


@stores.only("mysql")
def test_a_narrow_connection_sends_and_reads_ids_and_a_url_any_topic(sql_store, new_store, command):
    narrow, seen = sa.create_engine(stores.with_driver(sql_store) + "?charset=latin1"), []
    with narrow.begin() as db:
        ids = [send(db, "t", 1, id=id_) for id_ in ("😀", "😁")]
        with pytest.raises(onceward.InvalidMessage, match="lacks a character"):
            send(db, "两", 1)
        db.exec_driver_sql("INSERT INTO onceward_outbox (topic, id, body) VALUES ('u ', 'a', '')")
    Consumer(narrow, "t", lambda db, message: seen.append(message.id), group="g").drain()
    Consumer(narrow, "u", lambda db, message: seen.append(message.id), group="g").drain()
    narrow.dispose()
    with Producer(url := sql_store + "?charset=latin1") as producer:
        producer.send("两", 1)
    Relay(url, new_store("redis")).drain()
    assert seen == [*ids, "a"]
    assert "两" in command("messages", "status", "--store", url)


@pytest.mark.parametrize("narrow", [("postgresql", "LATIN1", "")], indirect=True)
def test_a_notification_names_its_topic_in_the_databases_encoding(narrow, stack, monkeypatch):
    monkeypatch.setattr(wakeups, "_POLL_SECONDS_WHILE_LISTENING", 600)
    stack.callback((listener := wakeups.Wakeups(open_store(narrow))).close)
    listener.wait(0)
    with Producer(narrow) as producer:
        producer.send("bestätigung", 1)
    assert until(lambda: listener.wait(0.1)) == {"bestätigung"}
