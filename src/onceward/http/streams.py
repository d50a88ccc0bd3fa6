"""Response bodies that a blocking server iterates, and closes when its client has left."""

import contextvars
from collections.abc import Generator
from typing import Self

Chunks = Generator[bytes, None, None]


class Started:
    """A generator that has run to its first yield, which gives no bytes.

    With `run_out`, closing it runs it to its end: a client that hangs up does not stop its
    handler. One that is dropped unclosed is only stopped, since the collector may have closed
    the handler's generator first, which would look like a complete response.
    """

    def __init__(self, chunks: Chunks, *, run_out: bool) -> None:
        self._chunks = chunks
        self._run_out = run_out
        next(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        for _ in self if self._run_out else ():
            pass
        self._stop()

    def _stop(self) -> None:
        self._chunks.close()


class Isolated(Started):
    """Runs in a context of its own, so that what it has entered stays out of the server's."""

    def __init__(self, chunks: Chunks, *, run_out: bool) -> None:
        self._context = contextvars.copy_context()
        super().__init__(chunks, run_out=run_out)

    def __next__(self) -> bytes:
        return self._context.run(next, self._chunks)

    def _stop(self) -> None:
        self._context.run(self._chunks.close)

    __del__ = _stop
