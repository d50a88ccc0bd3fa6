"""The config demo's center process, and a network in front of it that can fail."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import AsyncIterator

from onceward.config.access import ADMIN_TOKEN, NODE_TOKEN
from onceward.errors import OncewardError


class Center:
    def __init__(self, folder: str, certificate: str | None = None) -> None:
        self._tls = ["--tls-cert", certificate] if certificate else []
        self.admin_token, self.node_token = secrets.token_hex(16), secrets.token_hex(16)
        self.port = 0
        self._store = f"sqlite:///{folder}/center.db"
        self._process: subprocess.Popen[str] | None = None

    @property
    def url(self) -> str:
        return f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}"

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def start(self) -> None:
        command = [sys.executable, "-m", "onceward", "center", "--store", self._store]
        self._process = subprocess.Popen(
            [*command, *self._tls, "--port", str(self.port)],
            env=os.environ | {ADMIN_TOKEN: self.admin_token, NODE_TOKEN: self.node_token},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert self._process.stdout
        if not (first_line := self._process.stdout.readline()).startswith("Listening"):
            raise OncewardError(f"the demo's center did not start: {first_line}")
        self.port = int(first_line.rpartition(":")[2])

    def stop(self, number: int = signal.SIGTERM) -> None:
        if process := self._process:
            self._process = None
            process.send_signal(number)
            process.communicate()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)


class Network:
    """A TCP relay to the center that can drop a direction's data without telling either end."""

    def __init__(self, center: Center) -> None:
        self._center = center
        self._open_to_center: set[object] = set()
        self._open_to_nodes: set[object] = set()
        self._connections: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[str]:
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=2048)
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def lose_pushes(self) -> None:
        self._open_to_nodes.clear()

    def lose_acks(self) -> None:
        self._open_to_center.clear()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(connection := asyncio.create_task(self._relay(reader, writer)))
        connection.add_done_callback(self._connections.discard)

    async def _relay(self, from_node: asyncio.StreamReader, to_node: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_node), contextlib.suppress(OSError):
            from_center, to_center = await asyncio.open_connection("127.0.0.1", self._center.port)
            await asyncio.gather(
                _forward(from_node, to_center, self._open_to_center),
                _forward(from_center, to_node, self._open_to_nodes),
            )


async def _forward(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, forwarding: set[object]
) -> None:
    forwarding.add(source)
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            if source in forwarding:
                sink.write(data)
