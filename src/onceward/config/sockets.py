"""Either end of a WebSocket, without a task: websockets' parser on an asyncio transport."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import cast

from websockets import http11
from websockets.frames import DATA_OPCODES, Frame, Opcode
from websockets.protocol import Protocol, State

from onceward.config import wire

# At DEBUG, websockets logs headers and frames: the token and the files.
SOCKET_LOG = logging.Logger("onceward.socket", logging.CRITICAL + 1)  # noqa: LOG001
_MAX_UNREAD = 4 * wire.MAX_PUSH


def frame_of(text: bytes) -> bytes:
    """The same for every node, as a server's frames are not masked."""
    return Frame(Opcode.TEXT, text).serialize(mask=False)


class Socket(asyncio.Protocol, ABC):
    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self._message = b""
        self._last_resort: asyncio.TimerHandle | None = None

    @abstractmethod
    def hear(self, message: bytes) -> None: ...

    def greet(self, request: http11.Request) -> None:
        """Only a server is sent one."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_MAX_UNREAD)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._last_resort:
            self._last_resort.cancel()

    def pause_writing(self) -> None:
        self.transport.abort()  # the other end has stopped reading

    def data_received(self, data: bytes) -> None:
        self.protocol.receive_data(data)
        for event in self.protocol.events_received():
            if isinstance(event, http11.Request):
                self.greet(event)
            elif isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._message += event.data
                if event.fin:
                    message, self._message = self._message, b""
                    self.hear(message)
        self.flush()

    def say(self, text: bytes) -> None:
        if self.protocol.state is State.OPEN:
            self.protocol.send_text(text)
            self.flush()

    def send(self, frame: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(frame)

    def flush(self) -> None:
        for data in self.protocol.data_to_send():
            if data:
                self.send(data)
            else:
                self.disconnect()

    def disconnect(self) -> None:
        """What is unsent gets a moment, and no more: the other end may be gone."""
        if not self.transport.is_closing():
            self.transport.close()
            self._last_resort = asyncio.get_running_loop().call_later(1, self.transport.abort)
