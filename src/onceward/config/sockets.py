"""Either end of a WebSocket, as an asyncio protocol around websockets' parser. It needs no task.

Nearly every read is one whole, short text frame. Those are read and written here, which takes a
fifth of the library's time. The library handles everything else.
"""

import asyncio
import functools
import logging
import os
from abc import ABC, abstractmethod
from typing import cast

from websockets import http11
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side, State

from onceward.config import wire

# At DEBUG, websockets logs headers and frames: the token and the files.
SOCKET_LOG = logging.Logger("onceward.socket", logging.CRITICAL + 1)  # noqa: LOG001
_MAX_UNSENT_BYTES = 4 * wire.MAX_PUSH_BYTES
_WHOLE_TEXT, _MASKED, _MASK_BYTES = 0x81, 0x80, 4
_OPEN = State.OPEN


@functools.lru_cache(maxsize=256)
def _header(length: int, mask_bit: int) -> bytes:
    """Return a text frame's bytes before its mask, as RFC 6455 lays them out in section 5.2."""
    if length < 126:
        return bytes((_WHOLE_TEXT, mask_bit | length))
    code, width = (126, 2) if length < 1 << 16 else (127, 8)
    return bytes((_WHOLE_TEXT, mask_bit | code)) + length.to_bytes(width)


def _masked(text: bytes, mask: bytes) -> bytes:
    length = len(text)
    repeated = (mask * (length // _MASK_BYTES + 1))[:length]
    return (int.from_bytes(text) ^ int.from_bytes(repeated)).to_bytes(length)


def frame_of(text: bytes) -> bytes:
    """Encode a server's text frame. It is not masked, so one frame serves every node."""
    return _header(len(text), 0) + text


class Socket(asyncio.Protocol, ABC):
    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self._message = b""
        # Only a client's frames are masked.
        self._mask_bit = _MASKED if protocol.side is Side.SERVER else 0
        self._mask_bytes = _MASK_BYTES if self._mask_bit else 0
        self._unparsed = 0
        """How many bytes the library holds of a frame that is not whole yet."""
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
        rest = len(data) - self._mask_bytes
        start = 2 if rest < 128 else 4
        length = rest - start  # of the text, if this is one whole frame
        is_at_a_frame = not self._unparsed and self.protocol.state is _OPEN
        if not (
            is_at_a_frame
            and 0 < length < 1 << 16
            and data[:start] == _header(length, self._mask_bit)
        ):
            self._parse(data)
        elif self._mask_bit:
            self.on_message(_masked(data[-length:], data[start:-length]))
        else:
            self.on_message(data[-length:])

    def _parse(self, data: bytes) -> None:
        self._unparsed += len(data)
        self.protocol.receive_data(data)
        for event in self.protocol.events_received():
            if isinstance(event, http11.Request):
                self._unparsed = 0
                self.on_request(event)
            elif isinstance(event, Frame):
                length = len(event.data)
                self._unparsed -= len(_header(length, 0)) + self._mask_bytes + length
                if event.opcode in DATA_OPCODES:
                    self._message += event.data
                    if event.fin:
                        message, self._message = self._message, b""
                        self.on_message(message)
        self.flush()

    def send_text(self, text: bytes) -> None:
        """Send a client's message."""
        if self.protocol.state is _OPEN:
            mask = os.urandom(_MASK_BYTES)
            self.send(_header(len(text), _MASKED) + mask + _masked(text, mask))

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
