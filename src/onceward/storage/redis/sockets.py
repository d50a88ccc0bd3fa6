"""Kept connections to a single Redis, for blocking callers.

redis-py's client, pool and parser cost as much as the round trip itself.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

import hiredis
import redis

from onceward.runtime.flow import Flow
from onceward.storage.redis.links import Link, RawCommand
from onceward.storage.redis.pipe import greeting, new_reader, tls_of

_BLOCK = 1 << 16


class _Socket:
    def __init__(self, to: Any) -> None:
        self._reader = new_reader()
        self._socket = socket.create_connection((to.host, to.port), to.socket_connect_timeout)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._socket.settimeout(to.socket_timeout)
            if tls := tls_of(to):
                self._socket = tls.wrap_socket(self._socket, server_hostname=to.host)
            for command in greeting(to):
                if isinstance(reply := self.ask([command])[0], Exception):
                    raise reply
        except BaseException:
            self.close()
            raise

    def ask(self, commands: Sequence[RawCommand]) -> list[Any]:
        replies = []
        try:
            self._socket.sendall(b"".join(map(hiredis.pack_command, commands)))
            while data := self._socket.recv(_BLOCK):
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


class Sockets(Link):
    def __init__(self, settings: Any) -> None:
        """`settings` is an unconnected redis-py connection, made from the URL."""
        self._settings = settings
        self._idle: deque[_Socket] = deque()

    def ask(self, *commands: RawCommand) -> list[Any]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Socket(self._settings)
        try:
            replies = connection.ask(commands)
        except BaseException:
            connection.close()  # or the next caller could get this one's reply
            self.disconnect()  # the others have most likely died with it
            raise
        self._idle.append(connection)
        return replies

    def send(self, commands: Sequence[RawCommand]) -> Flow[list[Any]]:
        yield from ()
        return self.ask(*commands)

    def disconnect(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    __del__ = disconnect
