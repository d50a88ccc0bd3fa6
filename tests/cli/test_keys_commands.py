import json
import os
import re
import subprocess
import sys
import uuid
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import pytest
import sqlalchemy as sa
import typer
from typer.testing import CliRunner

import onceward
from onceward import idempotent
from onceward.cli import app
from onceward.demo import show
from onceward.keys.identity import Identity, abbreviated
from onceward.keys.lifecycle import Event
from onceward.keys.records import Command
from onceward.keys.registry import records_of
from onceward.runtime.flow import run
from onceward.storage.registry import open_store
from tests.shops.effects import runs
from tests.shops.fastapishop import build
from tests.support import many_keys, stores
from tests.support.servers import free_port
from tests.support.stores import states
from tests.support.waiting import until
from tests.support.web import client_of, keyed, problem_of

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def keys(store):
    def invoke(*args, code=0, input=None):
        result = CliRunner().invoke(app, ["keys", *args, "--store", store], input=input)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in args else result.output

    return invoke


def command(*args):
    return subprocess.run([sys.executable, "-m", "onceward", *args], capture_output=True, text=True)


def leave_unknown(store, key, name="pay", error=TimeoutError):
    def fail(order):
        raise error

    with pytest.raises(error):
        idempotent(store, key="order", name=name)(fail)(key)


def repeat(store, key, name="pay", returns=None):
    def pay(order):
        return "ran"

    if returns:
        pay.__annotations__["return"] = returns
    return idempotent(store, key="order", name=name)(pay)(key)


@pytest.mark.thorough("mysql", "cluster")
def test_list_and_show(store, keys):
    repeat(store, "A")
    leave_unknown(store, "B")
    lapsing = Command(Event.CLAIM, Identity(bytes(16), "mail", "C", ""), "aa", lease=0.001)
    run(records_of(open_store(store)).apply(lapsing))
    until(lambda: states(store)["C"] == "unknown")
    listed = {row["key"]: (row["state"], row["error"]) for row in keys("list", "--json")}
    assert listed == {
        "A": ("done", None),
        "B": ("unknown", "TimeoutError"),
        "C": ("unknown", "LeaseLapsed"),
    }
    assert [r["key"] for r in keys("list", "--json", "--state=unknown", "--name=pay")] == ["B"]
    assert re.search(r"unknown +\d+s +pay +B +TimeoutError", keys("list"))
    assert "1 of 3 shown" in keys("list", "--limit=1")
    shown = keys("show", "A", "--json")
    assert (shown["result"], keys("show", "--id", shown["id"], "--json")["key"]) == ("ran", "A")
    assert "no such key" in keys("show", "a", code=1)


@on_sqlite
def test_a_long_list_is_not_counted(store, keys):
    many_keys.fill(store, 1001)
    printed = keys("list").splitlines()
    assert (len(printed), printed[-1]) == (102, "The first 100 shown; see --limit.")
    assert len(keys("list", "--json")) == 1001


def test_an_abbreviated_key_is_found_by_either_text(store, keys):
    def finish(name, text):
        command = Command(Event.FINISH, Identity(os.urandom(16), name, text, ""), "aa")
        run(records_of(open_store(store)).apply(command))

    key, alike = (f"order-0199c82c-c000-7000-8000-00000000000{n}" for n in (1, 2))
    for each in (key, alike):
        finish("http", abbreviated(each.encode()))
    printed = keys("show", key, "--json")["key"]
    assert (printed in keys("list"), printed == abbreviated(key.encode())) == (True, True)
    assert keys("show", printed, "--json")["key"] == printed
    finish("pay", key)
    assert "several records" in keys("release", key, "--force", code=1)
    keys("release", key, "--name=http", "--force")
    assert set(states(store)) == {key, abbreviated(alike.encode())}


def test_filters_that_match_nothing_are_no_errors(store, keys):
    leave_unknown(store, "A")
    for option in ("--name=\udcff", "--error=\udcff", "--error=%", "--since=9999-12-30T00:00Z"):
        assert keys("list", option, "--json") == []
    for since in ("99999999d", "0001-01-03T00:00Z"):
        assert len(keys("list", f"--since={since}", "--json")) == 1


@pytest.mark.thorough("mysql", "cluster", "sqlite")
def test_a_key_that_runs_for_long_stands_out(store, keys):
    for number in range(3):
        repeat(store, number)

    @idempotent(store, key="order", lease=0.6)
    def stuck(order):
        assert "LONG" not in keys("list")
        return until(lambda: "RUNNING FOR LONG" in keys("list").splitlines()[1])

    assert stuck("A")


def test_release_one(store, keys):
    for name in ("pay", "mail"):
        leave_unknown(store, "A", name)
    assert "choose with --name or --id" in keys("release", "A", code=1)
    assert keys("release", "A", "--name=pay", "--json")["released"] == 1
    assert repeat(store, "A") == "ran"
    assert "done, not unknown" in keys("release", "A", "--name=pay", code=1)
    keys("release", "A", "--name=pay", "--force")
    assert states(store) == {"A": "unknown"}


@pytest.mark.thorough("mysql")
def test_release_many_says_how_many_and_asks(store, keys):
    for number in range(130):
        leave_unknown(store, number, error=ConnectionError)
    leave_unknown(store, "other error")
    leave_unknown(store, "other name", "mail", ConnectionError)
    repeat(store, "done")
    selection = ("release", "--name=pay", "--error=Connection", "--since=1h")
    for answer in ("n\n", ""):
        assert "Found 130 unknown keys" in keys(*selection, input=answer, code=1)
    assert "Released 0 keys" in keys("release", "--since=2999-01-01T00:00Z")
    assert len(states(store)) == 133
    assert "Released 130 keys" in keys(*selection, input="y\n")
    assert keys("release", "--name=mail", "--yes", "--json")["released"] == 1
    assert states(store) == {"other error": "unknown", "done": "done"}


@on_sqlite
def test_a_key_that_changes_while_the_operator_decides_is_left_alone(store, keys, monkeypatch):
    def paused_holder(event, lease=0):
        command = Command(event, Identity(bytes(16), "pay", "A", ""), "aa", lease=lease)
        run(records_of(open_store(store)).apply(command))

    paused_holder(Event.CLAIM, lease=0.001)
    until(lambda: states(store) == {"A": "unknown"})
    monkeypatch.setattr("typer.confirm", lambda *_, **__: paused_holder(Event.FINISH))
    assert "Left alone 1 key" in keys("release", "--name=pay")
    assert states(store) == {"A": "done"}


@dataclass
class Receipt:
    id: uuid.UUID
    amount: Decimal


class Declined(pydantic.BaseModel):
    reason: str


def test_resolve_gives_the_annotated_type(store, keys):
    id_, union = uuid.uuid4(), Receipt | Declined
    for key in "ABCD":
        leave_unknown(store, key)
    keys("resolve", "A", "--result", json.dumps({"id": str(id_), "amount": "9.90"}))
    keys("resolve", "B", "--result", '{"reason": "funds"}', "--ttl=forever")
    keys("resolve", "C", "--result", '{"typo": 1}')
    keys("resolve", "D")
    assert repeat(store, "A", returns=union) == Receipt(id_, Decimal("9.90"))
    assert repeat(store, "B", returns=union) == Declined(reason="funds")
    for key in "CD":
        with pytest.raises(onceward.ResultNotStored, match="operator"):
            repeat(store, key, returns=union)
    keys("resolve", "C", "--result=[1]", code=1)
    keys("resolve", "C", "--result=[1]", "--force")
    assert repeat(store, "C") == [1]


@on_sqlite
def test_a_resolved_key_is_kept_for_ever_unless_a_ttl_is_given(store, keys):
    for key in "AB":
        leave_unknown(store, key)
    keys("resolve", "A")
    keys("resolve", "B", "--ttl=2h")
    a, b = (stores.records(store, key=key)[0] for key in "AB")
    assert (a.expires_at, round(b.expires_at - b.updated_at)) == (None, 7200)


@on_sqlite
async def test_resolve_a_request(store, keys, tmp_path):
    client = client_of(build(store, tmp_path), raising=False)

    async def post(**headers):
        return await client.post("/raises/A", headers=keyed("k", **headers))

    await post(Authorization="alice")
    keys("resolve", "k", "--status=201", '--result={"paid": true}')
    response = await post(Authorization="alice")
    assert (response.status_code, response.json(), runs(tmp_path, "A")) == (201, {"paid": True}, 1)
    assert problem_of(await post(Authorization="mallory")) == (422, "other-credentials")
    assert keys("show", "k", "--json")["result"]["status"] == 201


@on_sqlite
def test_keys_stay_text(store, keys):
    key = "[bold]\x1b[2J\nforged"
    idempotent(store, key="order", name="pay")(lambda order: order)(key)
    printed = keys("list") + keys("show", key)
    assert "[bold]\\x1b[2J\\x0aforged" in printed
    assert "\x1b" not in printed
    assert keys("show", keys("list", "--json")[0]["key"], "--json")["result"] == key


@on_sqlite
@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["release"], "--name, --error or --since"),
        (["release", "--name=pay", "--force"], "one key at a time"),
        (["release", "A", "--since=1h"], "select many"),
        (["release", "--since=yesterday"], "such as 15m"),
        (["show", "--id=xyz"], "32 hex"),
        (["resolve", "A", "--result={"], "--result"),
        (["resolve", "A", "--ttl=0"], "more than 0"),
    ],
)
def test_bad_usage_changes_nothing(store, keys, args, cause):
    leave_unknown(store, "A")
    assert cause in keys(*args, code=2)
    assert states(store) == {"A": "unknown"}


def test_errors_come_without_a_traceback():
    down = f"postgresql://u:hunter2@127.0.0.1:{free_port()}/db"
    for args, cause in (
        (["keys", "list"], "ONCEWARD_STORE"),
        (["migrate", "--store", down], "unavailable"),
        (["demo", "--store", down], "unavailable"),
    ):
        result = command(*args)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr
        assert "hunter2" not in result.stderr


@pytest.mark.parametrize("words", ["keys list", "messages status", "dead-letters retry --all"])
def test_a_mistyped_store_is_no_all_clear_and_is_left_alone(words, new_store, tmp_path):
    file, database = tmp_path / "typo.db", new_store("postgresql")
    for store in (f"sqlite:///{file}", database):
        result = CliRunner().invoke(app, [*words.split(), "--store", store])
        assert "check that it is the right store" in str(result.exception)
    engine = sa.create_engine(stores.with_driver(database), poolclass=sa.NullPool)
    assert (file.exists(), sa.inspect(engine).get_table_names()) == (False, [])


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:a s3cr@s3cr@host/db",
        "kafka://host:1?sasl.password=a@s3cr)s3cr&x.secret=s3cr",
    ],
)
def test_a_url_in_the_wrong_place_shows_no_password(url):
    result = CliRunner().invoke(app, ["keys", "list", url])
    assert (result.exit_code, "host" in result.output, "s3cr" in result.output) == (2, True, False)


def test_every_command_and_option_explains_itself():
    waiting = [([], typer.main.get_command(app))]
    for words, each in waiting:
        assert [one.name for one in each.params if not one.help] == [], words
        listing = CliRunner().invoke(app, [*words, "--help"]).output.partition("Commands:")[2]
        assert each.help
        assert "..." not in listing
        waiting += (([*words, name], sub) for name, sub in getattr(each, "commands", {}).items())
    assert len(waiting) > 25
    assert re.fullmatch(r"onceward [\d.]+\n", CliRunner().invoke(app, ["--version"]).output)


@pytest.mark.thorough
def test_output_that_cannot_be_written():
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "onceward", "--version"]
        said = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True).stderr
    assert ("No space left" in said, "Traceback" in said) == (True, False)


@pytest.mark.thorough
def test_a_demo_that_is_terminated_leaves_nothing_behind(tmp_path):
    words = [sys.executable, "-m", "onceward", "demo", "config", "--nodes", "10"]
    where = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(words, env=where, stdout=subprocess.DEVNULL, process_group=0) as demo:
        until(lambda: list(tmp_path.glob("*/center.db")))
        demo.terminate()
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, 0)


@pytest.mark.thorough("mysql", "sqlite")
def test_migrate(sql_store):
    assert command("migrate", "--store", sql_store).returncode == 0
    engine = sa.create_engine(stores.with_driver(sql_store), poolclass=sa.NullPool)
    assert sa.inspect(engine).has_table("onceward_keys")


@pytest.mark.parametrize("kind", [None, "postgresql", "mysql", "redis"])
@pytest.mark.thorough("mysql", "postgresql", "cluster", "redis")
def test_the_demo_doubles_unguarded_and_not_guarded(kind, new_store):
    store = kind and new_store(kind)
    result = command("demo", *(["--store", store] if store else []))
    assert result.returncode == 0, result.stderr
    totals = re.search(r"all\D+(\d+)\D+(\d+)\D+(\d+)", result.stdout.partition("kill -9")[2])
    assert totals.groups() == ("34", "78", "34")
    assert not store or states(store) == {}


def test_the_demo_fails_if_the_guard_does(monkeypatch):
    workers = show.two_workers
    monkeypatch.setattr(show, "two_workers", lambda _, env: workers("unguarded", env))
    monkeypatch.setattr(show, "_FAULTS", {"reply lost": show._FAULTS["reply lost"]})
    assert CliRunner().invoke(app, ["demo"]).exit_code == 1
