"""Private servers on free loopback ports, for the tests and the benchmarks.

They are the system's programs, unless ONCEWARD_TEST_SERVERS names others to start in their place.
scripts/install-conda-server lists the names, and installs each once for all checkouts:

    scripts/install-conda-server mysql-9 rabbitmq-4
    ONCEWARD_TEST_SERVERS=mysql-9,rabbitmq-4 .venv/bin/pytest tests/messaging
"""

import contextlib
import functools
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import redis
import sqlalchemy as sa

from tests.support.waiting import until

CHOSEN = os.environ.get("ONCEWARD_TEST_SERVERS", "").replace(",", " ").split()


def _folders_of(name):
    """Where the programs of a server from scripts/install-conda-server are."""
    home = Path("/opt") if os.geteuid() == 0 else Path.home() / ".cache"
    prefix = home / "onceward-servers" / name
    if not (prefix / "installed").exists():
        raise RuntimeError(f"{name} is not installed: scripts/install-conda-server {name}")
    return [str(prefix / "lib/rabbitmq/sbin"), str(prefix / "bin")]


_CHOSEN_FOLDERS = [folder for name in CHOSEN for folder in _folders_of(name)]
_PATH = os.pathsep.join(
    [
        *_CHOSEN_FOLDERS,
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"))[-1:],
        "/usr/lib/rabbitmq/bin",  # not Debian's wrapper, which starts the system's node
        os.environ["PATH"],
        "/usr/sbin",
    ]
)
_PACKAGES = {"postgres": "postgresql", "mariadbd": "mariadb-server", "etcd": "etcd-server"}


class MissingServer(Exception):
    """Its argument is the Debian package to install."""


def program(name):
    if not (path := shutil.which(name, path=_PATH)):
        raise MissingServer(_PACKAGES.get(name, name))
    return path


def end_daemon(pid_file):
    """Ends the process that wrote this file, if it got that far."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for pid in pid_file.read_text().split():
            os.kill(int(pid), signal.SIGTERM)


# Below the ephemeral range, so that no client takes a port while its server restarts.
_ports = itertools.cycle(range(10_000, 32_000))
for _ in range(os.getpid() * 997 % 22_000):
    next(_ports)


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("unreachable")


def certificate(folder):
    """For 127.0.0.1, with its key."""
    pem = folder / "center.pem"
    subject = "-subj", "/CN=center", "-addext", "subjectAltName=IP:127.0.0.1"
    key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem
    command = program("openssl"), "req", "-x509", *key, *subject, "-out", pem
    subprocess.run(command, check=True, capture_output=True)
    return pem


def _memory_folder():
    """Return /dev/shm if it has room for several databases, or else None."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage("/dev/shm").free > 8 << 30 and os.access("/dev/shm", os.W_OK):
            return "/dev/shm"
    return None


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self, parent=None):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="onceward-test-", dir=parent))
        self.process = None
        # PostgreSQL and MariaDB refuse to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def spawn(self, *command):
        # RabbitMQ's script looks for its Erlang on the path.
        path = os.pathsep.join([*_CHOSEN_FOLDERS, os.environ["PATH"]])
        how = {"user": self.user, "cwd": self.folder, "env": {**os.environ, "PATH": path}}
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **how)

    def run(self, *command):
        assert self.spawn(*command).wait() == 0, (self.folder / "log").read_text()

    def start(self):
        def ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(
                OSError, redis.RedisError, sa.exc.DBAPIError, httpx.TransportError
            ):
                return self.ping()

        self.process = self.spawn(*self.command())
        until(ready, patience=120)

    def stop(self):
        if self.process:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Redis(Server):
    def __init__(self, *options):
        super().__init__()
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def command(self):
        basics = ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        if "--appendonly" not in self.options:  # the file outlives a killed server with no fsync
            basics += ["--appendonly", "yes", "--appendfsync", "no"]
        return [program("redis-server"), *basics, *self.options]

    def ping(self):
        return self.client.ping()

    @contextlib.contextmanager
    def empty(self):
        self.client.flushall()
        yield self.url


class RedisCluster(contextlib.ExitStack):
    OPTIONS = ()

    def new_node(self, bus):
        return Redis("--cluster-enabled", "yes", "--cluster-port", bus, *self.OPTIONS)

    def __enter__(self):
        with contextlib.ExitStack() as starting:
            buses = [free_port() for _ in range(3)]
            self.nodes = [starting.enter_context(self.new_node(bus)) for bus in buses]
            edges = itertools.pairwise([0, 5461, 10922, 16384])
            for node, (first, end) in zip(self.nodes, edges, strict=True):
                node.client.execute_command("CLUSTER ADDSLOTSRANGE", first, end - 1)
                meet = ("127.0.0.1", self.nodes[0].port, buses[0])
                node.client.execute_command("CLUSTER MEET", *meet)
            until(lambda: all(self._is_up(node) for node in self.nodes))
            self.push(starting.pop_all())
        self.port = self.nodes[0].port
        self.url = f"redis+cluster://127.0.0.1:{self.port}"
        return self

    @staticmethod
    def _is_up(node):
        return node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok"

    @contextlib.contextmanager
    def empty(self):
        for node in self.nodes:
            node.client.flushall()
        yield self.url


class ShardedRedis(Redis):
    """One plain address that refuses a script over several slots, as sharded services do."""

    def __init__(self, *options):
        super().__init__("--cluster-enabled", "yes", "--cluster-port", free_port(), *options)

    def __enter__(self):
        with contextlib.ExitStack() as starting:
            super().__enter__()
            starting.push(self)
            self.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
            until(lambda: RedisCluster._is_up(self))
            starting.pop_all()
        return self


class OpenSearch(Server):
    """From where scripts/install-opensearch puts it. It runs as a copy that its user can read."""

    INSTALLED = Path(__file__).parents[2] / ".opensearch"

    def prepare(self):
        if not (jars := list(self.INSTALLED.glob("**/lib/opensearch-2*.jar"))):
            raise MissingServer("opensearch")
        self.url, self.home = f"http://127.0.0.1:{self.port}", self.folder / "home"
        shutil.copytree(jars[0].parents[1], self.home, ignore_dangling_symlinks=True)
        for name in ("plugins", "data", "logs"):
            (self.home / name).mkdir(exist_ok=True)
        for path in self.home.rglob("*") if self.user else ():
            shutil.chown(path, self.user)

    def command(self):
        settings = {
            "network.host": "127.0.0.1",
            "http.port": self.port,
            "transport.port": free_port(),
            "discovery.type": "single-node",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        java = Path(program("java")).resolve().parents[1]
        variables = [f"OPENSEARCH_JAVA_HOME={java}", "OPENSEARCH_JAVA_OPTS=-Xms256m -Xmx256m"]
        options = [f"-E{name}={value}" for name, value in settings.items()]
        return ["env", *variables, self.home / "bin/opensearch", *options]

    def ping(self):
        health = f"{self.url}/_cluster/health?wait_for_status=yellow"
        return httpx.get(health, trust_env=False).is_success


class SqlServer(Server):
    """With `durable` off, commits skip the disk; that matters only if the machine dies."""

    _databases = itertools.count()

    def __init__(self, *, durable=False):
        super().__init__(None if durable else _memory_folder())
        self.durable = durable

    @functools.cached_property
    def _admin_engine(self):
        return sa.create_engine(self.admin_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)

    def admin(self, *statements):
        with self._admin_engine.connect() as db:
            results = [db.execute(sa.text(statement)) for statement in statements]
            return results[-1].all() if results[-1].returns_rows else None

    def ping(self):
        return self.admin("SELECT 1")

    def url_of(self, name):
        return f"{self.scheme}://root@127.0.0.1:{self.port}/{name}"

    @contextlib.contextmanager
    def empty(self, options=""):
        name = f"test_{next(self._databases)}"
        self.admin(f"CREATE DATABASE {name} {options}")
        try:
            yield self.url_of(name)
        finally:
            self.drop(name)


class Postgres(SqlServer):
    scheme = "postgresql"
    stop_signal = signal.SIGQUIT

    @property
    def admin_url(self):
        return f"postgresql+psycopg://root@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        initdb = Path(program("postgres")).resolve().with_name("initdb")
        self.run(initdb, "-D", "data", "-U", "root", "-A", "trust", "-E", "UTF8", "--no-sync")

    def command(self):
        settings = ["-c", f"fsync={self.durable}", "-c", "max_connections=200"]
        where = ["-h", "127.0.0.1", "-p", self.port, "-k", self.folder]
        return [program("postgres"), "-D", self.folder / "data", *where, *settings]

    def drop(self, name):
        self.admin(f"DROP DATABASE {name} WITH (FORCE)")


class MariaDb(SqlServer):
    """MariaDB, or Oracle's MySQL if that is chosen."""

    scheme = "mysql"
    is_oracles = any(name.startswith("mysql") for name in CHOSEN)

    @property
    def admin_url(self):
        return f"mysql+pymysql://root@127.0.0.1:{self.port}"

    def _basics(self):
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]

    def prepare(self):
        if self.is_oracles:
            self.run(program("mysqld"), *self._basics(), "--initialize-insecure")
            return
        program("mariadbd")
        how = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        self.run(program("mariadb-install-db"), *self._basics(), *how)

    def command(self):
        oracles = [
            "--mysqlx=OFF",  # which would listen on a fixed port
            f"--sync-binlog={int(self.durable)}",
            "--tls-version=",  # PyMySQL would use TLS, and a relay could not read its statements
            # With these, a transaction cannot write to a MyISAM table.
            "--gtid-mode=OFF",
            "--enforce-gtid-consistency=OFF",
        ]
        return [
            program("mysqld" if self.is_oracles else "mariadbd"),
            *self._basics(),
            *(oracles if self.is_oracles else ()),
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        ]

    def drop(self, name):
        users = f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"
        for (id_,) in self.admin(users):
            with contextlib.suppress(sa.exc.DBAPIError):  # it has just left
                self.admin(f"KILL {id_}")
        self.admin(f"DROP DATABASE {name}")
