"""What `onceward check` says of servers that are right, and of servers that are wrong."""

import contextlib
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from onceward.check import cases
from tests.check.conftest import HERE, KILLS, PYTHON, counting
from tests.support.servers import free_port, program
from tests.test_docs import ROOT, blocks, save

thorough = pytest.mark.thorough


def test_the_how_to_passes_with_the_atomic_middleware(check, monkeypatch):
    save(page := ROOT / "docs/how-to/check.md", Path())
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    line = blocks(page, "sh")[0].replace("8000", str(check.port)).replace("\\\n", "")
    _, _, url, *flags = shlex.split(line)
    options = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    if not shutil.which("sqlite3"):
        options["count"] = counting("shop.db", "charges")
    assert check(url=url, **options) == 0, check.out + check.err

    def rounded(text):
        return re.sub(r"Killed .* ms", "", text).strip()

    assert rounded(check.out) == rounded(blocks(page, "text")[0])


def test_no_guard_fails_and_the_report_says_how_to_repeat_it(check):
    assert check("none") == 1
    failed = re.findall(r"^(\S+) +DOUBLED ", check.out, re.MULTILINE)
    assert failed == ["repeat", "concurrent", "other-body", "lost-reply", "kill-after"]
    assert check.out.count("To repeat it:") == 5
    assert "Failed. An effect was doubled: repeat, concurrent," in check.out
    assert """-H "Idempotency-Key: $KEY" -H 'Authorization: ***'""" in check.out
    assert "Duplicates at the same moment" in check.err


@thorough("forks", "idle", "500")
@pytest.mark.parametrize("quirk", ["", "forks", "idle-threads", "says-500"])
def test_lock_run_store_fails_only_when_it_is_killed(check, quirk):
    assert check.verdicts(f"lock_run_store {quirk}") == (1, {"kill-after": "doubled"})


@thorough
@pytest.mark.parametrize("quirk", ["", "forks", "idle-threads"])
def test_nearly_every_kill_lands_between_the_effect_and_its_record(check, monkeypatch, quirk):
    monkeypatch.setattr(cases, "_KILLS", ["kill-after"] * 20)
    assert check(f"lock_run_store {quirk}", only=["kill-after"], within="100s") == 1
    with contextlib.closing(sqlite3.connect("shop.db")) as db:
        query = "SELECT (SELECT count(*) FROM charges) - (SELECT count(*) FROM keys)"
        ((doubled,),) = db.execute(query)
    assert doubled >= 17


@pytest.mark.parametrize(
    ("guard", "case", "verdict"),
    [
        ("look_run_store", "concurrent", "doubled"),
        # On a busy machine its one kill can miss the gap.
        pytest.param("store_run", "kill-before", "lost", marks=thorough),
        ("atomic any-request", "other-body", "lost"),
        ("atomic any-caller", "other-credentials", "leaked"),
        ("atomic resets", "kill-before", "lost"),
        ("atomic third-twice", "kill-after", "doubled"),
        pytest.param("atomic third-lost", "kill-after", "lost", marks=thorough),
        pytest.param("accepts_first", "kill-before", "lost", marks=thorough),
        pytest.param("repeats_later", "repeat", "doubled", marks=thorough),
        ("atomic any-caller gzip", "other-credentials", "leaked"),
        pytest.param(
            "atomic any-caller chunked huge", "other-credentials", "leaked", marks=thorough
        ),
        pytest.param("later", "repeat", "doubled", marks=thorough),
        pytest.param("none two-rows", "lost-reply", "doubled", marks=thorough),
    ],
)
def test_each_mistake_is_named(check, guard, case, verdict):
    assert check.verdicts(guard, only=[case]) == (1, {case: verdict})


@thorough
@pytest.mark.parametrize("quirk", ["", "two-rows", "forks"])
def test_a_guard_that_is_not_ours_can_pass(check, quirk):
    assert check.verdicts(f"atomic {quirk}") == (0, {})


@thorough
@pytest.mark.parametrize("delay", [0.1, 0.3, 2])
def test_a_request_that_the_server_resumes_by_itself_is_counted_as_its_own(check, delay):
    assert check.verdicts(f"resumes {delay} atomically", only=KILLS) == (0, {})
    code, found = check.verdicts(f"resumes {delay}", only=KILLS)
    found.pop("kill-before", None)  # its retry may race the resumed request, which doubles it too
    assert (code, found) == (1, {"kill-after": "doubled"})


@thorough
def test_a_doubled_effect_does_not_make_up_for_a_lost_one(check, monkeypatch):
    monkeypatch.setattr(cases, "_KILLS", KILLS)  # a slow server leaves time for no more
    found = check.verdicts("store_run then-forgets", only=KILLS)
    assert found == (1, {"kill-after": "doubled", "kill-before": "lost"})


@thorough
def test_a_request_that_resumes_during_another_keys_retry_is_no_double(check, monkeypatch):
    monkeypatch.setattr(cases, "_KILLS", KILLS)
    assert check.verdicts("resumes 600 atomically at-a-retry", only=KILLS) == (0, {})
    assert "with no other key open" in check.err


@thorough
def test_a_count_that_fails_after_the_retry_is_not_a_loss(check):
    count = f"""if [ $(wc -l < pids) = 2 ] && ! mkdir counted; then exit 1; fi
        {counting("shop.db", "charges")}"""
    assert check.verdicts(only=["kill-before"], count=count) == (3, {"kill-before": "not shown"})


@thorough
def test_a_restart_that_fails_is_not_blamed_on_another_key(check):
    found = check.verdicts("atomic third-start-fails", only=["kill-after"])
    assert found == (3, {"kill-after": "not shown"})
    assert "the port is in use" in check.cases["kill-after"]["detail"]


@thorough
def test_a_count_that_prints_0_for_a_moment_is_not_a_loss(check):
    # As `sqlite3 ... | wc -l` does if it meets a lock, here right after the restart.
    count = f"""if [ $(wc -l < pids) = 2 ] && mkdir met 2>/dev/null; then echo 0
        else {counting("shop.db", "charges")}; fi"""
    assert check.verdicts(only=["kill-before"], count=count) == (0, {})
    assert Path("met").exists()


@thorough
def test_an_api_without_callers_may_vary_its_replays(check):
    only = ["other-credentials"]
    found = check.verdicts("atomic any-caller stamps", only=only, header="Accept: */*")
    assert found == (0, {"other-credentials": "skipped"})


@thorough
def test_a_long_retry_after_does_not_hide_a_short_lock(check):
    found = check.verdicts("lock_run_store says-wait", only=["kill-after"])
    assert found == (1, {"kill-after": "doubled"})


@thorough
def test_a_key_that_never_runs_again_passes(check):
    only = ["kill-after"]
    assert check.verdicts("never_again", only=only) == (0, {"kill-after": "no answer"})


@thorough
def test_a_lock_that_outlasts_the_check_is_not_a_pass(check):
    found = check.verdicts("lock_run_store long-lock", only=["kill-after"], within="12s")
    assert found == (3, {"kill-after": "blocked"})


def test_a_variant_that_is_always_refused_proves_nothing(check):
    guard, only = "atomic login two-prices", ["other-body", "other-credentials"]
    assert check.verdicts(guard, only=only) == (0, dict.fromkeys(only, "skipped"))
    invalid = {"other_data": '{"cents": 6}', "other_header": "Authorization: Bearer of-eve"}
    assert check.verdicts(guard, only=only, **invalid) == (3, dict.fromkeys(only, "not shown"))
    valid = {"other_data": '{"cents": 50}', "other_header": "Authorization: Bearer of-bob"}
    found = check.verdicts(f"{guard} any-request", only=only, **valid)
    assert found == (1, {"other-body": "lost", "other-credentials": "leaked"})


@thorough
def test_a_count_that_needs_the_server_leaves_the_kills_undecided(check):
    count = f"{program('curl')} -s --noproxy '*' http://127.0.0.1:{check.port}/"
    assert check.verdicts(only=KILLS, count=count) == (3, dict.fromkeys(KILLS, "not shown"))
    assert "while the server is frozen" in check.cases["kill-after"]["detail"]


@thorough
def test_the_printed_request_is_the_one_that_was_sent(check):
    data = """{"note": "it's {key}"}"""
    check.verdicts("none", only=["repeat"], path="/pay/{key}", data=data, header="Accept: a/b")
    curl = check.cases["repeat"]["steps"][1].removeprefix("The request is: ")
    printing = f'KEY=7c1d; curl() {{ printf "%s\\n" "$@"; }}; {curl}'
    words = subprocess.check_output(["sh", "-c", printing], text=True).splitlines()
    assert words[3] == f"http://127.0.0.1:{check.port}/pay/7c1d"
    assert {"Idempotency-Key: 7c1d", "Accept: a/b", """{"note": "it's 7c1d"}"""} < set(words)
    with contextlib.closing(sqlite3.connect("shop.db")) as db:
        assert not db.execute("SELECT * FROM charges WHERE body LIKE '%{key}%'").fetchall()


@pytest.fixture
def node():
    if not (path := shutil.which("node")):
        pytest.skip("missing program: nodejs")
    return shlex.join([path, str(HERE / "shop.js")])


@thorough
def test_a_bare_node_server_fails(check, node):
    code, found = check.verdicts(start=f"{node} {check.port}", count="wc -l charges.txt")
    doubled = ["repeat", "concurrent", "other-body", "lost-reply", "kill-after"]
    assert (code, found) == (1, dict.fromkeys(doubled, "doubled"))


@thorough
@pytest.mark.parametrize(("on_unknown", "verdict"), [("hold", "no answer"), ("retry", "doubled")])
def test_a_node_server_behind_the_proxy(check, node, on_unknown, verdict):
    upstream = free_port()
    start = f"""{node} {upstream} & {PYTHON} -m onceward proxy --port {check.port} --lease 3s \
        --upstream http://127.0.0.1:{upstream} --store sqlite:///proxy.db --on-unknown {on_unknown}
    """
    code, found = check.verdicts(start=start, count="wc -l < charges.txt")
    assert found.pop("kill-before", "no answer") == "no answer"
    assert (code, found) == (int(verdict == "doubled"), {"kill-after": verdict})
