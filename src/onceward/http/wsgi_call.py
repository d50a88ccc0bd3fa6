"""Calling a WSGI application, in any of the ways that PEP 3333 lets it answer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from onceward.http import responses
from onceward.http.streams import Chunks


class Call:
    """The application's side of one request. Its head reaches the server with the first bytes."""

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
        self._head: tuple[str, list[tuple[str, str]]] | None = None
        self._written: deque[bytes] = deque()
        self._result: Iterable[bytes] = ()
        self._is_fixed = self._is_sent = self._has_yielded = False
        self._cut_short_by: BaseException | None = None
        self.error: BaseException | None = None

    def begin(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterator[bytes]:
        """Run the application until its head is known, and return its body."""
        self._result = app(environ, self._start)
        chunks = iter(self._result)
        # Until the first bytes, an application may still replace its head with an error's.
        while not self._written and (chunk := next(chunks, None)) is not None:
            if chunk:
                self._written.append(chunk)
        if not self._head:
            raise RuntimeError("the application did not call start_response")
        self._is_fixed = True
        self.status, self.headers = int(self._head[0][:3]), responses.encoded(self._head[1])
        self.is_framed = responses.is_framed(self.status, self.headers)
        return self._body(chunks)

    def send_head(self) -> None:
        if not self._is_sent:
            assert self._head
            self._is_sent = True
            self._start_response(*self._head)

    def headers_if_added_to(self) -> responses.Headers:
        """The headers that were sent, if outer middleware has added some in place."""
        assert self._head
        return responses.encoded(self._head[1]) if len(self._head[1]) != len(self.headers) else ()

    def pass_on(self, chunks: Iterable[bytes]) -> Chunks:
        self.send_head()
        if not self._has_yielded:
            self._has_yielded = True
            yield b""  # which `Started` takes
        yield from chunks

    def close(self) -> None:
        if hasattr(self._result, "close"):
            self._result.close()

    def _body(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            while self._written:
                yield self._written.popleft()
            if (chunk := next(chunks, None)) is None and not self._written:
                if self._cut_short_by:  # inner middleware has caught it, and ended the body
                    raise self._cut_short_by
                return
            self._written.append(chunk or b"")

    def _start(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self._is_fixed:
            self._cut_short_by = (
                exc_info[1].with_traceback(exc_info[2])
                if exc_info
                else responses.IncompleteResponse("the application started a second response")
            )
            raise self._cut_short_by
        self._head, self.error = (status, list(headers)), exc_info and exc_info[1]
        return self._written.append
