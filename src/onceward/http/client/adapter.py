"""The retrying adapter for requests."""

import array
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Unpack

import requests
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError
from urllib3.util import Timeout

from onceward.errors import ConfigurationError
from onceward.http.client.bodies import Recording
from onceward.http.client.decisions import ClientOptions, Delivery, Retrier, Wire
from onceward.runtime.flow import Flow, Step, run

_BLOCK = 1 << 16


class RetryAdapter(BaseAdapter):
    """Gives each POST and PATCH a key, and retries with it. Mount it for http:// and https://.

    `adapter` sends each attempt: an `HTTPAdapter`, unless you give your own.
    """

    def __init__(
        self, adapter: BaseAdapter | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        if not isinstance(adapter, BaseAdapter | None):
            raise ConfigurationError(
                f"adapter must be a requests adapter, not {type(adapter).__name__}"
            )
        self._retrier = Retrier(**options)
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
        delivery = Delivery(self._retrier, _Wire(send, request, stream, timeout))
        response: requests.Response = run(delivery.begin())
        response.connection = self  # type: ignore[assignment]  # digest auth sends through this
        delivery.read(response)
        return response

    def close(self) -> None:
        self._adapter.close()


class _Body(Recording):
    def seek(self, position: int) -> None:
        """requests rewinds a body before a redirect; each pass of this one starts afresh."""


class _Wire(Wire):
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
    while block := file.read(_BLOCK):
        yield block


def _as_bytes(chunk: Any) -> bytes:
    return chunk.encode() if isinstance(chunk, str) else bytes(chunk)


def _never(*_: object) -> NoReturn:
    raise AssertionError("requests has no async form")
