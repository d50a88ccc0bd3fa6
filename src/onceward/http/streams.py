"""Response bodies that a blocking server iterates, and closes when its client has left."""

import contextvars
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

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
        self._chunks.close()


def within(scopes: Sequence[AbstractContextManager[Any]], chunks: Chunks) -> Chunks:
    """What the scopes set is seen while `chunks` runs, and not by the server between its steps.

    It runs in the server's own context, where a framework expects to find what it has set.
    """
    own = contextvars.Context()
    for scope in scopes:
        own.run(scope.__enter__)

    def step(work: Callable[..., Any], *args: Any) -> Any:
        tokens = [variable.set(value) for variable, value in own.items()]
        try:
            return work(*args)
        finally:
            for token in tokens:
                token.var.reset(token)

    chunk: bytes | None = None
    try:
        while (chunk := step(next, chunks, None)) is not None:
            yield chunk
    finally:
        try:
            if chunk is not None:
                step(chunks.close)
        finally:
            for scope in reversed(scopes):
                own.run(scope.__exit__, None, None, None)
