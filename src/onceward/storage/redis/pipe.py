"""One pipelined connection to a single Redis, for an event loop.

redis-py's async connection needs a task to write and read, which is most of the cost of a call.
Here the caller writes its command directly, and a callback gets the reply as it arrives.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import hiredis
import redis
from redis.exceptions import NoScriptError

from onceward.runtime.flow import Flow, awaiting
from onceward.storage.redis.internals import tls_of
from onceward.storage.redis.links import Link, RawCommand


def _error(message: str) -> Exception:
    return (NoScriptError if message.startswith("NOSCRIPT") else redis.ResponseError)(message)


def new_reader() -> hiredis.Reader:
    return hiredis.Reader(replyError=_error, protocolError=redis.InvalidResponse)


def setup_commands(settings: Any) -> list[RawCommand]:
    """Return the commands that a new connection must send first."""
    username, password = settings.username, settings.password
    login = (username, password or "") if username else (password,)
    commands = (
        (username or password, ("AUTH", *login)),
        (settings.db, ("SELECT", settings.db)),
        (settings.client_name, ("CLIENT", "SETNAME", settings.client_name)),
    )
    return [command for wanted, command in commands if wanted]


class _Connection(asyncio.Protocol):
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

    async def execute(self, *commands: RawCommand) -> list[Any]:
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


class PipelinedLink(Link):
    def __init__(self, settings: Any) -> None:
        """`settings` is an unconnected redis-py connection, made from the URL."""
        self._settings = settings
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()

    @property
    def connection(self) -> _Connection | None:
        """The connection if it is open, or else None."""
        connection = self._connection
        return connection if connection and not connection.transport.is_closing() else None

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        return (yield awaiting(self._execute(commands)))  # type: ignore[no-any-return]

    async def _execute(self, commands: Sequence[RawCommand]) -> list[Any]:
        async with self._connecting:
            connection = self._connection = self.connection or await self._connect()
        return await connection.execute(*commands)

    async def _connect(self) -> _Connection:
        settings = self._settings
        _, connection = await asyncio.get_running_loop().create_connection(
            _Connection, settings.host, settings.port, ssl=tls_of(settings)
        )
        for command in setup_commands(settings):
            if isinstance(reply := (await connection.execute(command))[0], Exception):
                connection.transport.abort()
                raise reply
        return connection

    def disconnect_soon(self) -> None:
        if self._connection:
            self._connection.transport.abort()

    async def aclose(self) -> None:
        self.disconnect_soon()
