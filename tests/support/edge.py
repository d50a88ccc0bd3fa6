"""Centers and agents as real processes of the command, and an operator to drive them."""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path

from typer.testing import CliRunner
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect
from websockets.sync.server import serve

from onceward.cli import app, main
from onceward.config import Agent
from onceward.config.center import replica, status
from tests.support import processes
from tests.support.servers import free_port
from tests.support.waiting import PATIENCE, until
from tests.support.web import plain_client

ADMIN, NODE = "admin-s3cret-token", "node-s3cret-token"
TOKENS = {"ONCEWARD_ADMIN_TOKEN": ADMIN, "ONCEWARD_NODE_TOKEN": NODE}


def _command(words, environment, log, prepare):
    os.environ.update(environment)
    os.chdir(log.parent)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = ["onceward", *map(str, words)]
    if prepare:
        prepare()
    main()


def never_look_unasked():
    """For a center that reads its store only when a request makes it."""

    async def idle(self):
        pass

    replica.Replica._follow = idle


def impatient():
    """For a center that calls a node silent soon after it has gone."""
    status._TIME_TO_RECONNECT = 0.5


class Process:
    def __init__(self, stack, words, environment, log, prepare=None):
        self._stack, self._arguments, self._log = stack, (words, environment, log, prepare), log
        self.start()

    def start(self):
        self.process = self._stack.enter_context(processes.child(_command, *self._arguments))

    def send(self, number):
        os.kill(self.process.pid, number)

    def stop(self, number=signal.SIGTERM):
        self.send(number)
        return self.exit_code()

    def kill(self):
        self.stop(signal.SIGKILL)

    def exit_code(self):
        self.process.join(PATIENCE)
        return self.process.exitcode

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""


class Center(Process):
    def __init__(self, stack, words, environment, log, prepare=None):
        self.port = free_port()
        self.url = f"http{'s' if '--tls-cert' in words else ''}://127.0.0.1:{self.port}"
        super().__init__(stack, [*words, "--port", self.port], environment, log, prepare)

    def start(self):
        def is_ready():
            assert self.process.is_alive(), self.log
            return self.log.count("Listening on") > before

        before = self.log.count("Listening on")
        super().start()
        until(is_ready)


class Edge:
    """A config is "app" unless a test says otherwise."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.database = folder / "center.db"
        self._numbers = itertools.count()
        self.center = None
        self.client = stack.enter_context(plain_client(timeout=PATIENCE))

    def run(self, *words, environment=None, prepare=None, kind=Process):
        log = self.folder / f"{words[0]}-{next(self._numbers)}.log"
        return kind(self.stack, words, environment or {}, log, prepare)

    def start_center(self, store=None, *words, environment=TOKENS, prepare=None):
        words = ("center", "--store", store or f"sqlite:///{self.database}", *words)
        center = self.run(*words, environment=environment, prepare=prepare, kind=Center)
        self.center = self.center or center
        return center

    def agent(self, node="n1", *words, url=None, prepare=None, name="app", **environment):
        environment = {
            "ONCEWARD_CENTER": url or self.center.url,
            "ONCEWARD_TOKEN": NODE,
        } | environment
        words = ("agent", name, "--node", node, "--dir", node, "--heartbeat", 0.3, *words)
        agent = self.run(*words, environment=environment, prepare=prepare)
        agent.dir = self.folder / node
        return agent

    def in_memory(self, node="m1", url=None, name="app", **options):
        options = {"center": url or self.center.url, "token": NODE, "heartbeat": 0.3} | options
        agent = Agent(name, node=node, **options).start()
        self.stack.callback(agent.stop)
        return agent

    def config(self, *words, code=0, url=None, token=ADMIN, only_stdout=False):
        environment = {"ONCEWARD_CENTER": url or self.center.url, "ONCEWARD_TOKEN": token}
        result = CliRunner().invoke(app, ["config", *map(str, words)], env=environment)
        assert result.exit_code == code, (result.output, result.exception)
        if only_stdout:
            return result.stdout
        return result.output + (str(result.exception) if code else "")

    def source(self, files):
        return write(self.folder / f"source-{next(self._numbers)}", files)

    def publish(self, files, *words, name="app", **options):
        return self.config("publish", name, self.source(files), *words, **options)

    def http(self, method, path, token=ADMIN, url=None, body=None, headers=None, **query):
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        where = f"{url or self.center.url}{path}"
        params = {"name": "app"} | query
        return self.client.request(method, where, params=params, headers=headers, json=body)

    def status(self, **options):
        return self.http("GET", "/config/status", **options).json()

    def nodes(self, **options):
        nodes = self.status(**options).get("nodes", ())
        return {node["node"]: (node["state"], node["ack_version"]) for node in nodes}

    def settle(self, url=None, **wanted):
        """Wait until the status shows these nodes so."""
        with contextlib.suppress(AssertionError):
            return until(lambda: wanted.items() <= self.nodes(url=url).items())
        raise AssertionError(f"{self.status(url=url)} is not {wanted}")

    def events(self):
        return [event["type"] for event in self.status()["events"]]

    def socket(self, node="raw", token=NODE, url=None, heartbeat=30):
        """A node that says only what the test makes it say."""
        where = f"ws{(url or self.center.url)[4:]}/config/push?name=app&node={node}"
        headers = {"Authorization": f"Bearer {token}"}
        socket = connect(f"{where}&heartbeat={heartbeat}", additional_headers=headers, proxy=None)
        socket.close_timeout = 1  # its center may be frozen
        return Raw(self.stack.enter_context(socket))


class Raw:
    def __init__(self, socket):
        self.socket = socket

    def say(self, **report):
        self.socket.send(json.dumps(report))

    def hear(self):
        return json.loads(self.socket.recv(PATIENCE))

    def exchange(self, **report):
        self.say(**report)
        return self.hear()


class Meddler:
    """Stands between agents and a center, and passes each message through `up` or `down`."""

    def __init__(self, stack, center):
        self.up = self.down = lambda message: message
        self.connections, self.pushed = 0, []
        self._center = center
        server = serve(self._join, "127.0.0.1", port := free_port())
        self.url = f"http://127.0.0.1:{port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.socket.close)

    def _join(self, node):
        self.connections += 1
        headers = {"Authorization": node.request.headers["Authorization"]}
        where = f"ws{self._center.url[4:]}{node.request.path}"
        with contextlib.suppress(OSError, WebSocketException):
            center = connect(where, additional_headers=headers, proxy=None)
            with center:
                threading.Thread(target=self._pump, args=(center, node, False), daemon=True).start()
                self._pump(node, center, True)

    def _pump(self, source, sink, is_up):
        with contextlib.suppress(WebSocketException):
            for message in map(json.loads, source):
                if not is_up and message["type"] != "heartbeat":
                    self.pushed.append(message)
                if (passed := (self.up if is_up else self.down)(message)) is not None:
                    sink.send(json.dumps(passed))
        sink.close()


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def files_in(folder):
    """What a program can read there."""
    found = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != ".onceward"]
        for file in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                found[str(file.relative_to(folder))] = file.read_text("latin-1")
    return found


def lines(file):
    return file.read_text().split() if file.exists() else []
