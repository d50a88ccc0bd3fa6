"""Responses that come in pieces: what is stored of them, and when the client may see each."""

from collections.abc import Generator, Iterable, Iterator
from typing import Self

from onceward.http.content import Spool
from onceward.http.exchange import Exchange
from onceward.http.responses import Headers, IncompleteResponse, header, is_framed

Chunks = Generator[bytes, None, None]

# An endless stream would fill the disk while its transaction waits for the last byte.
MAX_HELD = 1 << 30


class ResponseBuffer:
    """Keeps a body for storing, and withholds its end until the outcome is settled."""

    __slots__ = (
        "_bytes_missing",
        "_is_framed",
        "_kept",
        "_limit",
        "_must_hold",
        "_withheld",
        "is_holding",
    )

    def __init__(self, exchange: Exchange, status: int, headers: Headers) -> None:
        self._limit = exchange.rules.max_response
        self._must_hold = exchange.holds_whole_response
        self._is_framed = is_framed(status, headers)
        self.is_holding = self._is_framed or self._must_hold
        length = (header(headers, b"content-length") or b"").strip()
        has_body = status not in (204, 304) and exchange.keyed.method != "HEAD"
        self._bytes_missing = int(length) if has_body and length.isdigit() else 0
        self._kept = Spool()
        self._withheld = b""

    def take(self, chunk: bytes) -> Iterable[bytes]:
        """Keep the chunk, and return what may be sent to the client now."""
        self._keep(chunk)
        if not self.is_holding:
            return self._release([chunk])
        if self._must_hold:
            if self._kept.size > max(self._limit, MAX_HELD):
                raise RuntimeError("atomic mode cannot hold back a response of over 1 GiB")
        elif self._kept.size > self._limit:
            self.is_holding = False
            return self._release(piece for piece, _ in self._kept.chunks())
        return ()

    def finish(self, last: bytes = b"") -> bytes | None:
        """Return the whole body, unless it is too large to store."""
        self._keep(last)
        if self._bytes_missing > 0:
            raise IncompleteResponse("the response ended before its Content-Length was reached")
        if not self.is_holding:
            self._withheld += last
        return self._kept.whole() if self._kept.size <= self._limit else None

    def rest(self) -> Iterable[bytes]:
        """Return what is left to send once the outcome is settled. It has at least one piece."""
        return (piece for piece, _ in self._kept.chunks()) if self.is_holding else [self._withheld]

    def close(self) -> None:
        self._kept.close()

    def _keep(self, chunk: bytes) -> None:
        self._bytes_missing -= len(chunk)
        if self.is_holding or self._kept.size <= self._limit:
            self._kept.write(chunk)

    def _release(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in filter(None, pieces):
            if self._is_framed:  # any piece may complete the body, so one is always withheld
                piece, self._withheld = self._withheld, piece
            if piece:
                yield piece


class StartedStream:
    """The body for a blocking server, from a generator that is at once run to its first yield.

    That yield must give no bytes. With `drain`, `close` runs the generator to its end, so a client
    that hangs up does not stop its handler. Garbage collection does not drain it: the handler's
    generator may have been closed first, which would look like a complete response.
    """

    def __init__(self, chunks: Chunks, *, drain: bool) -> None:
        self._chunks = chunks
        self._drain = drain
        next(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        for _ in self if self._drain else ():
            pass
        self._chunks.close()
