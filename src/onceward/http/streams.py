"""Response bodies that a blocking server iterates, and closes when its client has left."""

import contextvars
from collections.abc import Generator
from typing import Self

Chunks = Generator[bytes, None, None]


class Started:
    """A generator that has run to its first yield, which gives no bytes.

    It is closed even if the server or an outer middleware drops it: a key depends on that.
    """

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        next(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()

    def __del__(self) -> None:
        self.close()


class Isolated(Started):
    """Runs in a context of its own, so that what it has entered stays out of the server's."""

    def __init__(self, chunks: Chunks) -> None:
        self._context = contextvars.copy_context()
        super().__init__(chunks)

    def __next__(self) -> bytes:
        return self._context.run(next, self._chunks)

    def close(self) -> None:
        self._context.run(self._chunks.close)


def to_the_end(chunks: Chunks) -> Chunks:
    """When this is closed, run `chunks` out: a client that hangs up does not stop its handler."""
    try:
        for chunk in chunks:  # noqa: UP028 - `yield from` would pass the close on
            yield chunk
    except GeneratorExit:
        for _ in chunks:
            pass
