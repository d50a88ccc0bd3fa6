"""A response that comes in pieces: what is kept of it, and what the client may see yet."""

from collections.abc import Iterable, Iterator

from onceward.http.exchange import Exchange
from onceward.http.responses import Headers, IncompleteResponse, header, is_framed
from onceward.http.spool import Spool

# An endless stream would fill the disk while its transaction waits for the last byte.
MAX_HELD = 1 << 30


class ResponseBuffer:
    """The client must not be able to tell that it has the whole before the outcome is settled."""

    __slots__ = (
        "_is_framed",
        "_kept",
        "_limit",
        "_missing",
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
        self._missing = int(length) if has_body and length.isdigit() else 0
        self._kept = Spool()
        self._withheld = b""

    def take(self, chunk: bytes) -> Iterable[bytes]:
        """Return what to pass on now."""
        self._keep(chunk)
        if not self.is_holding:
            return self._passing([chunk])
        if self._must_hold:
            if self._kept.size > max(self._limit, MAX_HELD):
                raise RuntimeError("atomic mode cannot hold back a response of over 1 GiB")
        elif self._kept.size > self._limit:
            self.is_holding = False
            return self._passing(piece for piece, _ in self._kept.chunks())
        return ()

    def finish(self, last: bytes = b"") -> bytes | None:
        """The whole body, unless it is too large to store."""
        self._keep(last)
        if self._missing > 0:
            raise IncompleteResponse("the response ended before its Content-Length was reached")
        if not self.is_holding:
            self._withheld += last
        return self._kept.whole() if self._kept.size <= self._limit else None

    def rest(self) -> Iterable[bytes]:
        """What to pass on once the outcome is settled: one piece at least."""
        return (piece for piece, _ in self._kept.chunks()) if self.is_holding else [self._withheld]

    def close(self) -> None:
        self._kept.close()

    def _keep(self, chunk: bytes) -> None:
        self._missing -= len(chunk)
        if self.is_holding or self._kept.size <= self._limit:
            self._kept.write(chunk)

    def _passing(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in filter(None, pieces):
            if self._is_framed:  # so one piece behind: any may be the one that completes it
                piece, self._withheld = self._withheld, piece
            if piece:
                yield piece
