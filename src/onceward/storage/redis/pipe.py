"""One pipelined connection to a single Redis, for an event loop.

redis-py's async connection needs a task to write and to read, and is the larger part of what
a call costs. Here a command leaves in its caller's turn, and a reply is handed on as it arrives.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import hiredis
import redis
from redis.exceptions import NoScriptError

from onceward.runtime.flow import Flow, awaiting
from onceward.storage.redis.links import Link, RawCommand


def _error(message: str) -> Exception:
    return (NoScriptError if message.startswith("NOSCRIPT") else redis.ResponseError)(message)


def new_reader() -> hiredis.Reader:
    return hiredis.Reader(replyError=_error, protocolError=redis.InvalidResponse)


def tls_of(settings: Any) -> ssl.SSLContext | None:
    return settings.ssl_context.get() if hasattr(settings, "ssl_context") else None


def greeting(to: Any) -> list[RawCommand]:
    """What a new connection sends first."""
    login = (to.username, to.password or "") if to.username else (to.password,)
    commands = (
        (to.username or to.password, ("AUTH", *login)),
        (to.db, ("SELECT", to.db)),
        (to.client_name, ("CLIENT", "SETNAME", to.client_name)),
    )
    return [command for wanted, command in commands if wanted]


class _Wire(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._reader = new_reader()
        self._waiting: deque[Callable[[Any], None]] = deque()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def request(self, command: RawCommand, on_reply: Callable[[Any], None]) -> None:
        packed = hiredis.pack_command(command)
        self._waiting.append(on_reply)
        self.transport.write(packed)

    async def ask(self, *commands: RawCommand) -> list[Any]:
        if self.transport.is_closing():
            raise redis.ConnectionError("the connection was closed")
        packed = b"".join(map(hiredis.pack_command, commands))
        replies: list[Any] = []
        future = asyncio.get_running_loop().create_future()
        self._waiting.extend([replies.append] * (len(commands) - 1))
        self._waiting.append(lambda reply: None if future.done() else future.set_result(reply))
        self.transport.write(packed)
        try:
            last = await future
        except asyncio.CancelledError:  # the batcher has given up on it
            self.transport.abort()
            raise
        if isinstance(last, redis.ConnectionError):
            raise last
        return [*replies, last]

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            self._waiting.popleft()(reply)

    def connection_lost(self, cause: Exception | None) -> None:
        while self._waiting:
            self._waiting.popleft()(redis.ConnectionError("the connection was closed"))


class Pipe(Link):
    def __init__(self, settings: Any) -> None:
        """`settings` is an unconnected redis-py connection, made from the URL."""
        self._settings = settings
        self._wire: _Wire | None = None
        self._connecting = asyncio.Lock()

    @property
    def wire(self) -> _Wire | None:
        """The connection, if it is open."""
        return self._wire if self._wire and not self._wire.transport.is_closing() else None

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        return (yield awaiting(self._ask(commands)))  # type: ignore[no-any-return]

    async def _ask(self, commands: Sequence[RawCommand]) -> list[Any]:
        async with self._connecting:
            wire = self._wire = self.wire or await self._connect()
        return await wire.ask(*commands)

    async def _connect(self) -> _Wire:
        to = self._settings
        _, wire = await asyncio.get_running_loop().create_connection(
            _Wire, to.host, to.port, ssl=tls_of(to)
        )
        for command in greeting(to):
            if isinstance(reply := (await wire.ask(command))[0], Exception):
                wire.transport.abort()
                raise reply
        return wire

    def disconnect_soon(self) -> None:
        if self._wire:
            self._wire.transport.abort()

    async def aclose(self) -> None:
        self.disconnect_soon()
