"""The code in the docs runs."""

import contextlib
import importlib
import os
import re
import shlex
import signal
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from onceward import idempotent
from onceward.cli import app
from tests.shops.servers import running
from tests.support.scripted import LOST, Scripted, reply
from tests.support.servers import free_port, program
from tests.support.stores import states

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TOOLS = f'python() {{ {sys.executable} "$@"; }}; onceward() {{ python -m onceward "$@"; }}'


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def save(page, folder, api=""):
    for block in blocks(page, "python"):  # some start with the name of their file
        path = folder / (block.split()[1] if block[0] == "#" else "page.py")
        path.parent.mkdir(exist_ok=True)
        with open(path, "a") as file:
            file.write(block.replace("http://localhost:8000", api))


DJANGO = ROOT / "docs/how-to/django.md"
# A page whose blocks all name their files is a project, and has a test of its own.
PROGRAMS = [page for page in PAGES if any(block[0] != "#" for block in blocks(page, "python"))]


@pytest.mark.parametrize("page", PROGRAMS, ids=name_of)
def test_each_pages_python_runs_as_one_program(page, tmp_path):
    with Scripted() as api:  # which loses each request's first reply
        api.usual = lambda request: LOST if api.keys.count(request.key) == 1 else reply(201, b"{}")
        save(page, tmp_path, api.url)
        assert subprocess.run([sys.executable, "page.py"], cwd=tmp_path).returncode == 0
    assert all(api.keys.count(key) > 1 for key in api.keys)


def comparable(printed):
    """The words of a command's output, without the times and ages that differ in each run."""
    # Python 3.13 renamed the status 422.
    printed = printed.replace("Unprocessable Content", "Unprocessable Entity")
    return re.sub(r"(?m)^[\d-]{10} [\d:,]{12}|\b\d+s\b", "TIME", printed).split()


def test_the_tutorials_commands_print_what_it_shows(tmp_path, stack):
    # Each server inherits this socket, so a request waits in its backlog until one has started.
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    address, descriptor = f"127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
    second_terminal = stack.enter_context(contextlib.ExitStack())
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    curl = f"{program('curl')} --silent --show-error --noproxy '*' "

    def type_in(command):
        line = command.replace("localhost:8000", address).replace("curl ", curl)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = os.environ | {"PATH": path}
        ran = subprocess.run(f"exec {line}", shell=True, cwd=tmp_path, env=environment, **output)
        return ran.stdout + "Killed" * (ran.returncode == -signal.SIGKILL)

    text = (ROOT / "docs/tutorial.md").read_text()
    (_, install), *steps = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)
    assert "pip install" in install
    for language, block in steps:
        if language == "python":
            with open(tmp_path / block.split()[1], "a") as file:
                file.write(block)
        elif language == "sh":
            second_terminal.close()
            server = [*block.split(), f"--fd={descriptor}"]
            second_terminal.enter_context(running(*server, cwd=tmp_path, pass_fds=[descriptor]))
        else:
            assert block.startswith("$ ")
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", block):
                assert comparable(type_in(command)) == comparable(shown), command


def test_the_django_page_works_in_a_new_project(tmp_path):
    subprocess.run([sys.executable, "-m", "django", "startproject", "shop", tmp_path], check=True)
    save(DJANGO, tmp_path)
    ran = subprocess.run([sys.executable, "manage.py", "test"], cwd=tmp_path, capture_output=True)
    assert (ran.returncode, b"Ran 1 test" in ran.stderr) == (0, True), ran.stderr
    using = "from shop.billing import *; found_team('A'), found_team('A'), consumer.drain()"
    using += "; import shop.views"
    printing = "print(list(Group.objects.order_by('id').values_list('name', flat=True)))"
    for words in (["migrate"], ["shell", "-c", f"{using}; {printing}"]):
        ran = subprocess.run(
            [sys.executable, "manage.py", *words], cwd=tmp_path, capture_output=True
        )
    assert b"['A', 'A admins']" in ran.stdout, ran.stderr


def test_the_forms_page_works_in_a_new_project(tmp_path):
    subprocess.run([sys.executable, "-m", "django", "startproject", "shop", tmp_path], check=True)
    save(page := ROOT / "docs/how-to/django-forms.md", tmp_path)
    (template,) = blocks(page, "html")
    (tmp_path / "shop/templates").mkdir()
    (tmp_path / template.split()[1]).write_text(template)
    ran = subprocess.run([sys.executable, "manage.py", "test"], cwd=tmp_path, capture_output=True)
    assert (ran.returncode, b"Ran 1 test" in ran.stderr) == (0, True), ran.stderr


def test_the_testing_pages_tests_pass(tmp_path):
    save(ROOT / "docs/how-to/testing.md", tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-Werror"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (ran.returncode, "4 passed" in ran.stdout) == (0, True), ran.stdout


def test_the_messages_page_pays_once_however_often_it_is_consumed(tmp_path):
    save(ROOT / "docs/how-to/messages.md", tmp_path)
    consume = ["-m", "onceward", "consume", "shop:billing", "--drain"]
    for words in (["page.py"], consume, consume):
        subprocess.run([sys.executable, *words], cwd=tmp_path, check=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "messages.db")) as db:
        assert db.execute("SELECT * FROM paid").fetchall() == [("O-1",), ("O-2",)]


@pytest.mark.thorough
def test_the_failures_page_finds_retries_and_drops_its_dead_letter(tmp_path):
    save(page := ROOT / "docs/how-to/failures.md", tmp_path)
    look, retry, drop = blocks(page, "sh")
    consume = "onceward consume shipping:consumer --drain"
    script = "\n".join([TOOLS, "python page.py", look, retry, consume, drop])
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert "LookupError: no such address" in printed
    with contextlib.closing(sqlite3.connect(tmp_path / "failures.db")) as db:
        topics = db.execute("SELECT topic FROM onceward_outbox ORDER BY topic").fetchall()
        assert topics == [("paid",), ("refunds",)]
        assert db.execute("SELECT * FROM onceward_dead_letters").fetchall() == []


@pytest.mark.thorough
@pytest.mark.parametrize("framework", ["fastapi", "flask"])
def test_a_frameworks_page_takes_its_order_once(framework, tmp_path, stack):
    save(page := ROOT / f"docs/how-to/{framework}.md", tmp_path)
    port = str(free_port())
    _, start, send = (
        shlex.split(block.replace("8000", port).replace("\\\n", "")) for block in blocks(page, "sh")
    )
    server = stack.enter_context(running(*start, cwd=tmp_path, stderr=subprocess.PIPE))
    assert any(b"running on" in line.lower() for line in server.stderr)
    send = [program("curl"), *send[1:], "--silent", "--noproxy", "*"]
    replies = [subprocess.check_output(send, text=True).split("\n\n") for _ in range(2)]
    assert [body.strip() for _, body in replies] == ['{"id":1,"sku":"A"}'] * 2
    assert ["idempotent-replayed: true" in head for head, _ in replies] == [False, True]


def test_the_proxy_page(tmp_path, stack):
    service, port = stack.enter_context(Scripted()), free_port()
    start, send = (shlex.split(block) for block in blocks(ROOT / "docs/how-to/proxy.md", "sh"))
    start = [word.replace("http://127.0.0.1:3000", service.url) for word in start]
    start = [word.replace("8700", str(port)) for word in start]
    stack.enter_context(running(*start, cwd=tmp_path, stdout=subprocess.PIPE)).stdout.readline()
    send = [program("curl"), *(word.replace("8700", str(port)) for word in send[1:])]
    assert [subprocess.check_output([*send, "--noproxy", "*"]) for _ in range(2)] == [b"ok"] * 2
    assert len(service.requests) == 1


def test_the_readme_shows_the_demos_api_and_it_charges_once(tmp_path, stack):
    source = blocks(PAGES[0], "python")[0]
    assert source == (ROOT / "src/onceward/demo/checkout.py").read_text()
    (tmp_path / "checkout.py").write_text(source)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    command = [sys.executable, "-m", "uvicorn", "checkout:app", f"--fd={listener.fileno()}"]
    server = stack.enter_context(
        subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()])
    )
    stack.callback(server.kill)
    _, _, method, _, header, url = shlex.split(blocks(PAGES[0], "sh")[1])
    url = url.replace("localhost:8000", f"127.0.0.1:{listener.getsockname()[1]}")
    with httpx.Client(headers=[header.split(": ")], timeout=30, trust_env=False) as client:
        assert [client.request(method, url).json()["charge"] for _ in range(2)] == [1, 1]


def test_the_commands_run(new_store):
    store = new_store("sqlite")

    @idempotent(store, key="order", name="shop.charge")
    def charge(order):
        raise ConnectionError

    for order in ("O-1", "O-2", "7c1d", "O-3"):
        with pytest.raises(ConnectionError):
            charge(order)
    for line in "".join(blocks(ROOT / "docs/reference/command.md", "sh")).splitlines():
        result = CliRunner().invoke(app, shlex.split(line)[1:], env={"ONCEWARD_STORE": store})
        assert result.exit_code == 0, (line, result.output)
    assert states(store) == {"O-2": "done", "7c1d": "done"}


@pytest.mark.thorough
def test_the_on_call_page_settles_every_key(tmp_path):
    save(page := ROOT / "docs/how-to/on-call.md", tmp_path)
    script = "\n".join([TOOLS, "python page.py", *blocks(page, "sh")])
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    listing, report = blocks(page, "text")
    assert (printed.split()[:7], printed.endswith(report)) == (listing.split()[:7], True)
    assert [*states(f"sqlite:///{tmp_path}/on-call.db").values()] == ["done"] * 75


def test_the_api_page_lists_every_public_name_and_no_other():
    listed = {}
    for section in (ROOT / "docs/reference/api.md").read_text().split("\n## `")[1:]:
        rows = re.findall(r"(?m)^\| (\[?`.*?) \|(.*)", section)
        assert all("](" in names + meaning for names, meaning in rows)
        names = re.findall(r"`(\w+)`", " ".join(names for names, _ in rows))
        listed[section.split("`")[0]] = set(names)
    public = {}
    for path in ROOT.glob("src/onceward/**/*.py"):
        if re.search(r"(?m)^__all__\b", path.read_text()):
            parts = path.relative_to(ROOT / "src").with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            public[module] = set(importlib.import_module(module).__all__)
    # This is not in `__all__`, so that `import *` works without requests.
    public["onceward.http.client"].add("RetryAdapter")
    assert listed == public


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
