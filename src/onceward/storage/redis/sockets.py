"""A pool of plain sockets to a single Redis, for blocking callers.

It bypasses redis-py's client, pool and parser, which cost as much as the round trip itself.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

import hiredis
import redis

from onceward.runtime.flow import Flow
from onceward.storage.redis.internals import tls_of
from onceward.storage.redis.links import Link, RawCommand
from onceward.storage.redis.pipe import new_reader, setup_commands

_RECEIVE_BYTES = 1 << 16


class _Socket:
    def __init__(self, settings: Any) -> None:
        self._reader = new_reader()
        self._socket = socket.create_connection(
            (settings.host, settings.port), settings.socket_connect_timeout
        )
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._socket.settimeout(settings.socket_timeout)
            if tls := tls_of(settings):
                self._socket = tls.wrap_socket(self._socket, server_hostname=settings.host)
            for command in setup_commands(settings):
                if isinstance(reply := self.execute([command])[0], Exception):
                    raise reply
        except BaseException:
            self.close()
            raise

    def execute(self, commands: Sequence[RawCommand]) -> list[Any]:
        replies = []
        try:
            self._socket.sendall(b"".join(map(hiredis.pack_command, commands)))
            while data := self._socket.recv(_RECEIVE_BYTES):
                self._reader.feed(data)
                while (reply := self._reader.gets()) is not False:
                    replies.append(reply)
                    if len(replies) == len(commands):
                        return replies
        except TimeoutError:
            raise
        except OSError as error:
            raise redis.ConnectionError(error) from None
        raise redis.ConnectionError("the connection was closed")

    def close(self) -> None:
        self._socket.close()


class SocketLink(Link):
    def __init__(self, settings: Any) -> None:
        """`settings` is an unconnected redis-py connection, made from the URL."""
        self._settings = settings
        self._idle: deque[_Socket] = deque()

    def execute(self, *commands: RawCommand) -> list[Any]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Socket(self._settings)
        try:
            replies = connection.execute(commands)
        except BaseException:
            connection.close()  # otherwise the next caller could get this one's reply
            self.disconnect()  # the others have most likely died with it
            raise
        self._idle.append(connection)
        return replies

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        yield from ()
        return self.execute(*commands)

    def disconnect(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    __del__ = disconnect
