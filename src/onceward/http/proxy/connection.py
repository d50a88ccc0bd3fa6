"""One HTTP/1.1 connection to the upstream, which can read while it writes.

httpcore sends the whole body before it reads, so it would lose the response of a server that
refuses an upload without reading it.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any, cast

import h11

_MAX_UNREAD_BYTES = 1 << 18
_MAX_HEAD_BYTES = 1 << 17


class UpstreamConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._unread = 0
        self._is_broken = False
        self.on_idle_event: Callable[[], object] | None = None

    async def send(self, event: h11.Event) -> None:
        await self._writable.wait()
        if self.transport.is_closing():
            raise ConnectionError
        self.transport.write(self._http.send(event) or b"")

    async def flushed(self) -> None:
        await self._writable.wait()

    async def receive(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._is_broken:  # an end of file would wrongly complete some responses
                raise ConnectionError
            self._unread = 0
            self._readable.clear()
            self.transport.resume_reading()
            await self._readable.wait()
        return event

    def abort(self) -> None:
        self._is_broken = True
        self.transport.abort()

    def reset(self) -> bool:
        """Prepare for another request, and return whether the connection can be reused."""
        is_done = self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
        if not is_done or any(self._http.trailing_data) or self.transport.is_closing():
            return False
        self._http.start_next_cycle()
        self.transport.resume_reading()
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)  # so that `flushed` waits for every byte

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        self._unread += len(data)
        if self._unread > _MAX_UNREAD_BYTES:
            self.transport.pause_reading()
        self._wake()

    def eof_received(self) -> bool:
        self._http.receive_data(b"")
        self._wake()
        # The upstream may still be reading, so stay half open. TLS does not allow that.
        return not self.transport.get_extra_info("sslcontext")

    def connection_lost(self, cause: Exception | None) -> None:
        if not (cause or self._is_broken):
            self._http.receive_data(b"")
        elif cause and not self.transport.get_extra_info("sslcontext"):
            # A write that fails closes the transport at once, with the answer still unread.
            with contextlib.suppress(OSError, AttributeError, RuntimeError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                if last := os.read(descriptor, _MAX_UNREAD_BYTES):
                    self._http.receive_data(last)
        self._is_broken = True
        self._writable.set()
        self._wake()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _wake(self) -> None:
        self._readable.set()
        if self.on_idle_event:
            self.on_idle_event()
