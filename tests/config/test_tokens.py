"""Named tokens: what each may do, how it is stored, and that a revocation counts at once."""

import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from websockets.exceptions import ConnectionClosed, InvalidStatus

import onceward
from onceward.config.access import ADMIN_TOKEN, Access
from onceward.config.center import tokens
from tests.support.edge import ADMIN, NODE, never_look_unasked
from tests.support.relay import Relay
from tests.support.waiting import until

pytestmark = pytest.mark.thorough("mysql")
V1, V2 = {"app.conf": "v1"}, {"app.conf": "v2"}
READS = ["/config", "/config/status", "/config/history"]
CHANGES = [f"/config/{verb}" for verb in ("publish", "rollback", "promote", "forget")]
ADMINS = ["/config/purge", "/tokens/create", "/tokens/revoke"]


def create(edge, name, *scope, **options):
    return edge.config("token", "create", name, *scope, only_stdout=True, **options).strip()


def test_a_token_reaches_only_its_configs(edge):
    def codes(token, method, paths, name):
        return {edge.http(method, path, token, body={}, name=name).status_code for path in paths}

    for name in ("app", "app2", "edge-eu"):
        edge.publish(V1, name=name)
    reader = create(edge, "fleet", "--read", "app", "--read", "edge-*")
    publisher = create(edge, "ci", "--publish", "app")
    for name in ("app", "edge-eu"):
        assert codes(reader, "GET", READS, name) == {200}
        assert codes(reader, "POST", CHANGES, name) == {403}
        assert codes(reader, "GET", ["/config/diff"], name) == {403}
    assert codes(publisher, "GET", [*READS, "/config/diff"], "app") == {200}
    for token in (reader, publisher):
        for name in ("app2", "APP", "missing"):
            assert codes(token, "GET", [*READS, "/config/diff"], name) == {403}
            assert codes(token, "POST", CHANGES, name) == {403}
    for token in (reader, publisher, NODE):
        assert codes(token, "POST", ADMINS, "app") == codes(token, "GET", ["/tokens"], "") == {403}
    listed = json.loads(edge.config("list", "--json", token=reader))
    assert [config["name"] for config in listed] == ["app", "edge-eu"]
    with pytest.raises(InvalidStatus, match="403"):
        edge.socket(token=create(edge, "other", "--read", "app2"))
    assert edge.in_memory(token=reader).wait().version == 1
    assert "the token fleet may not publish app" in edge.publish(V2, token=reader, code=1)


def test_history_names_the_token_whatever_the_request_says(edge):
    token, body = create(edge, "ci", "--publish", "app"), {"files": {"a": ""}, "author": "the boss"}
    edge.http("POST", "/config/publish", token, body=body)
    assert edge.http("GET", "/config/history").json()[0]["author"] == "ci"


def test_a_token_is_made_once_and_stored_only_as_a_digest(edge):
    relay = edge.stack.enter_context(Relay(edge.center.port))
    relay.lose_reply_to(b"/tokens/create")
    token = create(edge, "ci", "--publish", "app", url=f"http://127.0.0.1:{relay.port}")
    assert relay.sprung.is_set()
    edge.publish(V1, token=token)
    assert token.encode() not in edge.database.read_bytes() + edge.center.log.encode()
    assert edge.config("token", "list").splitlines()[1].split()[::2] == ["ci", "app"]
    assert "named ci already" in edge.config("token", "create", "ci", "--read", "x", code=1)
    assert "could do nothing" in edge.config("token", "create", "idle", code=1)
    assert "no token named nx" in edge.config("token", "revoke", "nx", code=1)
    edge.config("token", "revoke", "ci")
    again = create(edge, "ci", "--publish", "app")
    assert [edge.http("GET", "/config", each).status_code for each in (token, again)] == [401, 200]


def test_a_revocation_counts_at_once_on_another_replica(bare_edge, sql_store):
    edge = bare_edge
    edge.start_center(sql_store)
    other = edge.start_center(sql_store, prepare=never_look_unasked).url
    edge.publish(V1)
    token, kept = (create(edge, name, "--read", "app") for name in ("Flotte é", "kept"))
    revoked, spared = (edge.socket(each[-9:], each, other) for each in (token, kept))
    held = {"version": 1, "hash": revoked.exchange()["hash"], "heartbeat": True}
    spared.exchange()
    assert revoked.exchange(**held) == spared.exchange(**held) == {"type": "heartbeat"}
    with ThreadPoolExecutor() as pool:
        query = {"node": "puller", "since_version": 1, "hash": held["hash"], "wait": 30}
        poll = pool.submit(edge.http, "GET", "/config", token, other, **query)
        edge.settle(puller=("applied", 1))
        edge.config("token", "revoke", "Flotte é")
        edge.publish(V2)
        assert edge.http("GET", "/config", token, other).status_code == 401
        assert poll.result().status_code == 401
    assert spared.hear()["version"] == 2
    with pytest.raises(ConnectionClosed):
        revoked.hear()


def test_an_agent_whose_token_is_revoked_keeps_its_files_and_says_why(edge, caplog):
    edge.publish(V1)
    agent = edge.in_memory(token=create(edge, "fleet", "--read", "app"))
    agent.wait()
    with sqlite3.connect(edge.database) as db:  # as another replica would
        db.execute("DELETE FROM onceward_config_tokens")
    edge.settle(m1=("offline", 1))
    until(lambda: "has been revoked" in caplog.text)
    assert agent.files == {"app.conf": b"v1"}


def test_the_shared_token_can_be_turned_off_and_a_proxy_can_do_tls(bare_edge):
    center = bare_edge.start_center(None, "--no-node-token", "--behind-tls-proxy")
    codes = [bare_edge.http("GET", "/configs", token).status_code for token in (NODE, ADMIN)]
    assert (codes, "Tokens are in" in center.log) == ([401, 200], False)


def test_a_login_lasts_only_while_its_own_token_is_accepted(monkeypatch, tmp_path):
    def with_admins(admins):
        monkeypatch.setenv("ONCEWARD_ADMIN_TOKEN", admins)
        return tokens.Tokens(tmp_path / "unused")

    monkeypatch.setenv("ONCEWARD_NODE_TOKEN", "old new\n")
    both, engine = with_admins("first second"), sa.create_engine(f"sqlite:///{tmp_path}/c.db")
    grants = [both.own(token) for token in ("old", "new", "second", "", "old new")]
    assert [grant and grant.is_admin for grant in grants] == [False, False, True, None, None]
    onceward.migrate(engine)
    with engine.begin() as db:
        cookie = both.open_session(db, "first", both.own("first"))
        assert both.session(db, cookie).is_admin
        assert not with_admins("second").session(db, cookie)
        assert not any(both.session(db, wrong) for wrong in ("", "é", f"9{cookie}"))
        monkeypatch.setattr(tokens, "SESSION_LIFE", -2)
        assert not both.session(db, both.open_session(db, "first", both.own("first")))
    engine.dispose()


@pytest.mark.parametrize(
    "line", ["{}=old new", "{}='old new'  # the admin", 'export {} = "old new"\r', "{}=old new #1"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_token_file_is_read_as_people_edit_it(tmp_path, monkeypatch, line, encoding):
    monkeypatch.delenv(ADMIN_TOKEN, raising=False)
    (file := tmp_path / "tokens").write_text(
        f"{line.format(ADMIN_TOKEN)}\n# {ADMIN_TOKEN}=gone\n", encoding
    )
    accepted = tokens.Tokens(file, has_node_token=False)
    words = ["old", "new", "#", "#1", "the", "admin", "gone"]
    assert [word for word in words if accepted.own(word)] == ["old", "new"]


@pytest.mark.parametrize(
    "text",
    ["s3cret # admin", "s3cret ; admin", "Token: s3cret", "Admin token\ns3cret", "a = s3cret"],
)
def test_no_word_of_a_comment_becomes_a_token(tmp_path, monkeypatch, text):
    monkeypatch.setenv(ADMIN_TOKEN, text)
    with pytest.raises(onceward.ConfigurationError, match="comment or a title") as raised:
        tokens.Tokens(tmp_path / "tokens", has_node_token=False)
    assert "s3cret" not in str(raised.value)


def test_a_token_may_come_from_a_file_that_windows_saved(tmp_path, monkeypatch):
    monkeypatch.setenv(ADMIN_TOKEN, "\ufeffold\r\nnew\r")
    accepted = tokens.Tokens(tmp_path / "tokens", has_node_token=False)
    assert all(map(accepted.own, ["old", "new"]))
    assert Access(None, "\ufeffnew\r").headers == {"Authorization": "Bearer new"}
    with pytest.raises(onceward.ConfigurationError, match="UTF-16"):
        Access(None, os.fsdecode("new".encode("utf-16").replace(b"\0", b"")))
