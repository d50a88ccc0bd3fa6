"""Buffers a request body that can be read only once, so that it can be sent again."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from onceward.errors import BodyConsumed
from onceward.http.content import Spool
from onceward.runtime.flow import Flow, Step

# This is the largest body that our middleware accepts with a key by default.
MAX_BUFFERED_BYTES = 100 << 20


class BufferedBody:
    """Each iteration yields what has been buffered so far, and then continues with the source.

    Rewinding is no alternative: a pipe cannot be rewound, and a used iterator silently gives an
    empty body.
    """

    def __init__(self, source: Iterable[bytes] | AsyncIterable[bytes]) -> None:
        self.kept = Spool()
        self.is_whole = True
        self._source: Any = source
        self._unread: Any = None

    def __iter__(self) -> Iterator[bytes]:
        yield from self._buffered_chunks()
        while (chunk := self._read()) is not None:
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for kept in self._buffered_chunks():
            yield kept
        while (chunk := await self._aread()) is not None:
            yield chunk

    def read_ahead(self) -> Flow[Spool]:
        """Buffer the body up to the size limit, and return the buffer."""
        step = Step(self._read, self._aread, (True,))
        while self.is_whole and self.kept.size <= MAX_BUFFERED_BYTES and (yield step) is not None:
            pass
        return self.kept

    def _buffered_chunks(self) -> Iterator[bytes]:
        if not self.is_whole:
            raise BodyConsumed(
                "this request's body failed while it was read, or is too large to be kept, "
                "so it cannot be sent again: make a new request with the same key"
            )
        return (chunk for chunk, _ in self.kept.chunks() if chunk)

    def _read(self, ahead: bool = False) -> bytes | None:
        with self._reading():
            self._unread = self._unread or iter(self._source)
            return self._keep(next(self._unread, None), ahead)

    async def _aread(self, ahead: bool = False) -> bytes | None:
        with self._reading():
            self._unread = self._unread or aiter(self._source)
            return self._keep(await anext(self._unread, None), ahead)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.is_whole = False  # a generator that has raised looks finished
            raise

    def _keep(self, chunk: bytes | None, ahead: bool) -> bytes | None:
        if chunk and not ahead and self.kept.size + len(chunk) > MAX_BUFFERED_BYTES:
            self.is_whole = False
            self.kept.close()
        if chunk and self.is_whole:
            self.kept.write(bytes(chunk))  # copied, in case the source reuses its buffer
        return chunk
