"""`onceward check` talks only to its URL, ends only what it started, and explains a bad setup."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from onceward.check.redaction import Redactor
from onceward.check.request import Request
from tests.check.conftest import PYTHON, counting, survivors
from tests.support.servers import free_port

FLOOD = "yes | head -c 100000; exec sleep 600"


@pytest.fixture
def no_network(monkeypatch):
    """Make every socket and every lookup fail the test before it reaches the system."""

    def refuse(*args, **_):
        pytest.fail(f"the network was used: {args}")

    for name in ("socket", "create_connection", "getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        monkeypatch.setattr(socket, name, refuse)


@pytest.fixture
def bystander():
    """A listener that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "host", ["shop.invalid", "192.0.2.1", "[2001:db8::1]", "127.0.0.1.invalid", "localhost.invalid"]
)
def test_a_url_that_is_not_loopback_is_refused_unless_allowed(check, no_network, host):
    assert check(url=f"http://{host}/pay", start="touch started") == 1
    assert "is not a loopback address" in check.err
    assert "--allow-remote" in check.err
    assert not Path("started").exists()
    assert Request.parse(f"http://{host}/pay", allow_remote=True).url.host == host.strip("[]")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.1", "[::1]", "LOCALHOST"])
def test_loopback_is_known_without_a_lookup(no_network, host):
    assert Request.parse(f"http://{host}:81/pay").port == 81


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "127.0.0.1:8000/pay"}, "must have http://"),
        ({"url": "http://127.0.0.1:99999/"}, "a valid port"),
        ({"url": "http://127.0.0.1:of-alice@shop.invalid/"}, "take the login out"),
        ({"data": "{cents: 5}"}, "--data is not JSON"),
        ({"header": "Bearer of-alice"}, "--header number 1 is not a header"),
        ({"header": "A: b\r\nC: d"}, "is not a header"),
        ({"header": "Idempotency-Key: 1"}, "the check sets it"),
        ({"method": "PO ST"}, "--method"),
        ({"count": " "}, "give a shell line"),
        ({"skip": "everything"}, "give some of repeat,"),
        ({"within": "0s"}, "at least 1s"),
        ({"other_data": '{"cents":5}'}, "must differ from --data"),
        ({"other_header": "Authorization: Bearer of-alice"}, "must differ from --header"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(check, no_network, options, message):
    assert check(start="touch started", **options) in (1, 2)
    assert message in check.err
    assert "of-alice" not in check.err
    assert not Path("started").exists()


def test_it_uses_no_proxy_and_follows_no_redirect(check, bystander, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "ELSEWHERE"):
        monkeypatch.setenv(name, bystander)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert check(url=f"http://localhost:{check.port}/moved") == 1
    assert f"got 307 ({bystander}). The check follows no redirect" in check.err


def test_a_server_that_it_did_not_start_is_sent_nothing(check):
    with socket.create_server(("127.0.0.1", check.port)) as listener:
        assert check(start="touch started") == 1
        with listener.accept()[0] as probe:
            assert probe.recv(1) == b""
    assert "something already answers" in check.err
    assert not Path("started").exists()


@pytest.mark.parametrize(
    ("guard", "options", "message"),
    [
        ("", {"start": "echo no module; exit 4"}, "--start exited with 4"),
        ("", {"start": "true"}, "must keep the server in the foreground"),
        ("atomic", {"path": "/nowhere"}, "got 404 (no such page). Check the URL's path"),
        ("atomic", {"count": "echo many", "within": "8s"}, "--count must print one whole number"),
        ("atomic", {"count": "echo 7"}, "--count went from 7 to 7"),
        ("atomic", {"count": FLOOD, "within": "8s"}, "--count printed more than 64 KB"),
        ("atomic gzip chunked", {"path": "/nowhere"}, "got 404 (no such page)"),
        ("atomic login", {"header": "Authorization: Bearer of-eve"}, "401 (who is ***?)"),
    ],
)
@pytest.mark.thorough("went from", "whole number", "more than")
def test_a_faulty_setup_is_explained(check, guard, options, message):
    assert check(guard, **options) == 1
    assert message in check.err
    assert "of-eve" not in check.err


def test_passwords_in_a_programs_output_are_hidden(check):
    Path("log").write_text("at postgresql://shop:hunter2@db/shop with API_TOKEN=7c1d\n")
    assert check(start="cat log; false") == 1
    assert "at postgresql://shop:***@db/shop with API_TOKEN=***\n" in check.err


def test_a_programs_output_cannot_control_the_terminal(check):
    Path("log").write_text("\x1b]0;title\x07 of-\x00alice \u202eab\x9b\n")
    assert check(start="cat log; false") == 1
    assert "]0;title *** ab\n" in check.err


def test_two_hosts_are_refused(check, no_network):
    assert check("atomic", "--header=Host: a", header="Host: b", start="touch started") == 1
    assert "--header gives Host twice" in check.err


@pytest.mark.parametrize(
    "options",
    [
        {"header": "Proxy-Authorization: Bearer hunter2"},
        {"header": "X-CSRF-Token: hunter2"},
        {"header": "X-Signature: hunter2"},
        {"path": "/pay?key=hunter2"},
        {"data": '{"password": "hunter2"}'},
        {"data": """{"password": "it's \\"hunter\\""}"""},
        {"data": '{"password": "hunter\u00e9"}'},
    ],
    ids=lambda options: next(iter(options.values())),
)
@pytest.mark.thorough("X-", "?key", "it's", "xe9")
def test_the_steps_hold_no_credentials(check, options):
    assert check("none", only=["other-body"], **options) == 1
    assert "To repeat it" in check.out
    assert "hunter" not in check.out + check.err


def test_the_printed_request_keeps_what_is_no_secret():
    data = '{"order_key": "{key}", "auth": {"user": "al", "pass": "x"}}'
    request = Request.parse(
        "http://127.0.0.1/pay", data=data, headers=["Referer: http://127.0.0.1"]
    )
    curl = request.as_curl(Redactor([request], []))
    assert " http://127.0.0.1/pay " in curl
    assert curl.endswith("""'{"order_key": "'"$KEY"'", "auth": {"user": "al", "pass": "***"}}'""")


def test_the_printed_request_is_safe_to_show_and_to_paste():
    data = "\x1b[2J it's \\ \udcff {key} \u202e"
    request = Request.parse(
        "http://127.0.0.1/pay?a[]=1",
        method="A|B",
        headers=["Content-Type: text/plain"],
        data=data,
        key_header="A`b`$c",
    )
    curl = request.as_curl(lambda text: text)
    assert curl.isprintable()
    printing = f'KEY=7c1d; curl() {{ printf "%s\\n" "$@"; }}; {curl}'
    words = subprocess.check_output(["bash", "-c", printing]).splitlines()
    assert {b"A|B", b"A`b`$c: 7c1d", b"--globoff", request.content("7c1d")} < set(words)


@pytest.mark.thorough
def test_a_server_on_another_port_is_pointed_out(check):
    other = free_port()
    start = check.shop("atomic").replace(f" {check.port} ", f" {other} ")
    assert check(start=start, within="6s") == 1
    assert f"It listens on port {other}." in check.err


@pytest.mark.thorough
def test_a_count_that_hangs_is_ended_when_the_time_is_up(check):
    assert check(count="echo $$ >> pids; exec sleep 600", within="3s") == 1
    assert check.err.splitlines()[-1].startswith("Error: --count did not end")


@pytest.mark.thorough("SIGTERM", "SIGHUP")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_ends_all_that_it_started_and_nothing_else(check, name):
    # The server has a child in another session, which ignores SIGTERM. The count reports when it
    # finds the server frozen, and then hangs there.
    stubborn = "import os, signal; os.setsid(); signal.signal(15, signal.SIG_IGN); signal.pause()"
    start = f"{PYTHON} -IS -c '{stubborn}' & echo $! >> pids; echo $$ > shell; {check.shop('none')}"
    count = f"""case $(ps -o stat= -p $(cat shell)) in T*)
        echo $$ >> pids; echo > frozen; while :; do :; done
    esac; {counting("shop.db", "charges")}"""
    os.mkfifo("frozen")
    words = check.words(start=start, count=count, only=["kill-after"])
    with contextlib.ExitStack() as stack:

        def started(*command):
            process = stack.enter_context(subprocess.Popen(command, preexec_fn=as_in_a_terminal))
            stack.callback(process.terminate)
            return process

        def as_in_a_terminal():
            signal.signal(signal.Signals[name], signal.SIG_DFL)

        neighbour, command = (
            started("sleep", "600"),
            started(sys.executable, "-m", "onceward", *words),
        )
        Path("frozen").read_text()
        assert len(survivors()) == 3
        command.send_signal(signal.Signals[name])
        assert command.wait(30) == 128 + signal.Signals[name]
        assert survivors() == []
        assert psutil.Process(neighbour.pid).status() == psutil.STATUS_SLEEPING
