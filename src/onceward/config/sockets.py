"""Either end of a WebSocket, as an asyncio protocol around websockets' parser. It needs no task."""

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
_MAX_UNSENT_BYTES = 4 * wire.MAX_PUSH_BYTES


def frame_of(text: bytes) -> bytes:
    """Encode a server's text frame. It is not masked, so one frame serves every node."""
    return Frame(Opcode.TEXT, text).serialize(mask=False)


class Socket(asyncio.Protocol, ABC):
    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self._message = b""
        self._abort_timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def on_message(self, message: bytes) -> None: ...

    def on_request(self, request: http11.Request) -> None:
        """Handle the opening request, which only a server receives."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._abort_timer:
            self._abort_timer.cancel()

    def pause_writing(self) -> None:
        self.transport.abort()  # the other end has stopped reading

    def data_received(self, data: bytes) -> None:
        self.protocol.receive_data(data)
        for event in self.protocol.events_received():
            if isinstance(event, http11.Request):
                self.on_request(event)
            elif isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._message += event.data
                if event.fin:
                    message, self._message = self._message, b""
                    self.on_message(message)
        self.flush()

    def send_text(self, text: bytes) -> None:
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
        """Close the connection, and abort it if unsent data has not left within a second."""
        if not self.transport.is_closing():
            self.transport.close()
            self._abort_timer = asyncio.get_running_loop().call_later(1, self.transport.abort)
