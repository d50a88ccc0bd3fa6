"""The retrying adapter for requests."""

import array
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import requests
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError
from urllib3.util import Timeout

from onceward.errors import ConfigurationError
from onceward.http.client.bodies import BufferedBody
from onceward.http.client.decisions import Retrier, RetryLoop, Sender
from onceward.http.rules import KEY_HEADER, KEYED_METHODS
from onceward.retry.budget import DEFAULT_BUDGET
from onceward.runtime.backoff import DEFAULT_ATTEMPTS, DEFAULT_DELAY, Backoff, Schedule
from onceward.runtime.durations import Duration
from onceward.runtime.flow import Flow, Step, run

_BLOCK_BYTES = 1 << 16


class RetryAdapter(BaseAdapter):
    """Gives each POST and PATCH a key, and retries with it. Mount it for http:// and https://.

    `adapter` sends each attempt, and is an `HTTPAdapter` by default. The other options are those of
    `RetryTransport`.
    """

    def __init__(
        self,
        adapter: BaseAdapter | None = None,
        *,
        attempts: int | None = DEFAULT_ATTEMPTS,
        deadline: Duration | None = None,
        backoff: Backoff = "jittered",
        delay: Duration = DEFAULT_DELAY,
        max_delay: Duration | None = None,
        new_key: Callable[[], object] = uuid.uuid4,
        budget: int | None = DEFAULT_BUDGET,
        methods: Iterable[str] = KEYED_METHODS,
        header: str = KEY_HEADER,
    ) -> None:
        if not isinstance(adapter, BaseAdapter | None):
            raise ConfigurationError(
                f"adapter must be a requests adapter, not {type(adapter).__name__}"
            )
        schedule = Schedule(
            attempts=attempts, deadline=deadline, backoff=backoff, delay=delay, max_delay=max_delay
        )
        self._retrier = Retrier(schedule, budget, new_key, methods, header)
        self._adapter = adapter or HTTPAdapter()

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: bool | str = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        send = functools.partial(self._adapter.send, verify=verify, cert=cert, proxies=proxies)
        retries = RetryLoop(self._retrier, _Sender(send, request, stream, timeout))
        response: requests.Response = run(retries.begin())
        response.connection = self  # type: ignore[assignment]  # digest auth sends through this
        retries.finish(response)
        return response

    def close(self) -> None:
        self._adapter.close()


class _Body(BufferedBody):
    def seek(self, position: int) -> None:
        """Do nothing. requests rewinds a body before a redirect, but iterating restarts it."""


class _Sender(Sender):
    errors = (
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.ChunkedEncodingError,
    )

    def __init__(
        self,
        send: Callable[..., requests.Response],
        request: requests.PreparedRequest,
        stream: bool,
        timeout: Any,
    ) -> None:
        self._send, self._stream, self._timeout = send, stream, timeout
        self.request = request
        body: Any = request.body or b""
        if isinstance(body, str | bytes | bytearray | memoryview | array.array):
            self.body = _as_bytes(body)
        elif isinstance(body, _Body):
            self.body = body
        else:
            chunks = _blocks_of(body) if hasattr(body, "read") else body
            self.body = self.request.body = _Body(map(_as_bytes, chunks))

    def send(self, limit: Callable[[float | None], float | None]) -> Step:
        timeout = self._timeout
        if isinstance(timeout, Timeout):
            timeout = timeout.clone()
            timeout.total = limit(timeout.total)  # type: ignore[arg-type]
        else:
            timeout = tuple(map(limit, timeout)) if isinstance(timeout, tuple) else limit(timeout)
        return Step(self._attempt, _never, (timeout,))

    def peek(self, response: requests.Response) -> Flow[bytes]:
        body: bytes = yield Step(self._content, _never, (response,))
        return body

    def close(self, response: requests.Response) -> Step:
        return Step(response.close, _never)

    def is_unsent(self, error: Exception) -> bool:
        # A refused connection and a failed lookup are subclasses of this one.
        return any(isinstance(getattr(x, "reason", None), ConnectTimeoutError) for x in error.args)

    def _attempt(self, timeout: Any) -> requests.Response:
        response = self._send(self.request, stream=self._stream, timeout=timeout)
        if not self._stream:
            self._content(response)
        return response

    def _content(self, response: requests.Response) -> bytes:
        try:
            return response.content
        except BaseException as error:
            response.close()
            if isinstance(error, requests.RequestException):
                error.request = self.request
            raise


def _blocks_of(file: Any) -> Iterator[str | bytes]:
    while block := file.read(_BLOCK_BYTES):
        yield block


def _as_bytes(chunk: Any) -> bytes:
    return chunk.encode() if isinstance(chunk, str) else bytes(chunk)


def _never(*_: object) -> NoReturn:
    raise AssertionError("requests has no async form")
