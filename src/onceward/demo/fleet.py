"""The config demo's parts: a center in a process, real agents, and a network that can fail."""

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
        if not (greeting := self._process.stdout.readline()).startswith("Listening"):
            raise OncewardError(f"the demo's center did not start: {greeting}")
        self.port = int(greeting.rpartition(":")[2])

    def stop(self, number: int = signal.SIGTERM) -> None:
        if process := self._process:
            self._process = None
            process.send_signal(number)
            process.communicate()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)


class Network:
    """A relay to the center. A link that dies carries nothing more, and neither end is told."""

    def __init__(self, center: Center) -> None:
        self._center = center
        self._carrying_up: set[object] = set()
        self._carrying_down: set[object] = set()
        self._links: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[str]:
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=2048)
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            for link in self._links:
                link.cancel()
            await asyncio.gather(*self._links, return_exceptions=True)

    def lose_pushes(self) -> None:
        self._carrying_down.clear()

    def lose_acks(self) -> None:
        self._carrying_up.clear()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._links.add(link := asyncio.create_task(self._join(reader, writer)))
        link.add_done_callback(self._links.discard)

    async def _join(self, from_node: asyncio.StreamReader, to_node: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_node), contextlib.suppress(OSError):
            from_center, to_center = await asyncio.open_connection("127.0.0.1", self._center.port)
            await asyncio.gather(
                _carry(from_node, to_center, self._carrying_up),
                _carry(from_center, to_node, self._carrying_down),
            )


async def _carry(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, carrying: set[object]
) -> None:
    carrying.add(source)
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            if source in carrying:
                sink.write(data)
