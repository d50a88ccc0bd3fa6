"""The retrying transports for httpx."""

from collections.abc import Callable
from typing import Any, Unpack

import httpx

from onceward.errors import ConfigurationError
from onceward.flow import Flow, Step, arun, run
from onceward.http.client.bodies import Recording
from onceward.http.client.decisions import ClientOptions, Delivery, Retrier, Wire

_PHASES = ("connect", "read", "write", "pool")


class RetryTransport(httpx.BaseTransport):
    """Gives each POST and PATCH a key, and retries with it.

    httpx ignores a client's `verify`, `cert`, `limits` and `http2` once it has a transport:
    set them on `transport`, an `httpx.HTTPTransport`.
    """

    def __init__(
        self, transport: httpx.BaseTransport | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._retrier = Retrier(**options)
        self._transport = _checked(transport or httpx.HTTPTransport(), httpx.BaseTransport)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return run(_deliver(self._retrier, _Wire(self._transport.handle_request, request)))

    def close(self) -> None:
        self._transport.close()


class AsyncRetryTransport(httpx.AsyncBaseTransport):
    """`RetryTransport` for an `httpx.AsyncClient`, on asyncio."""

    def __init__(
        self, transport: httpx.AsyncBaseTransport | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._retrier = Retrier(**options)
        self._transport = _checked(
            transport or httpx.AsyncHTTPTransport(), httpx.AsyncBaseTransport
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        wire = _Wire(self._transport.handle_async_request, request)
        return await arun(_deliver(self._retrier, wire))

    async def aclose(self) -> None:
        await self._transport.aclose()


def _checked(transport: Any, kind: type) -> Any:
    if not isinstance(transport, kind):
        raise ConfigurationError(
            f"transport must be an httpx.{kind.__name__}, not {type(transport).__name__}"
        )
    return transport


def _deliver(retrier: Retrier, wire: "_Wire") -> Flow[httpx.Response]:
    delivery = Delivery(retrier, wire)
    response: httpx.Response = yield from delivery.begin()
    if not response.is_closed:
        return _Response(response, delivery)
    delivery.read(response)
    return response


class _Stream(Recording, httpx.SyncByteStream, httpx.AsyncByteStream):
    pass


class _Wire(Wire):
    errors = (
        httpx.TimeoutException,
        httpx.NetworkError,
        httpx.RemoteProtocolError,
        httpx.ProxyError,
    )

    def __init__(self, handle: Callable[[httpx.Request], Any], request: httpx.Request) -> None:
        self._handle = handle
        self.request = request
        # Kept on the request, so that a redirect or the caller can send it again too.
        if not isinstance(request.stream, httpx.ByteStream | _Stream):
            request.stream = _Stream(request.stream)
        self.body = request.stream if isinstance(request.stream, _Stream) else request.read()

    def send(self, limit: Callable[[float | None], float | None]) -> Step:
        request = self.request
        timeouts = request.extensions.get("timeout", {})
        attempt = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions=request.extensions
            | {"timeout": {phase: limit(timeouts.get(phase)) for phase in _PHASES}},
        )
        if not isinstance(self.body, Recording):
            attempt.read()  # so that an inner transport finds `content`
        return Step(self._handle, self._handle, (attempt,))

    def peek(self, response: httpx.Response) -> Flow[bytes]:
        if response.is_closed:  # an inner transport has read it, and its connection is another's
            return response.content
        raw = yield Step(b"".join, _joined, (response.stream,))
        yield self.close(response)
        response.stream, response.is_closed = httpx.ByteStream(raw), False
        try:
            return httpx.Response(200, headers=response.headers, content=raw).content
        except httpx.DecodingError:
            return b""

    def close(self, response: httpx.Response) -> Step:
        return _closing(response)

    def is_unsent(self, error: Exception) -> bool:
        return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)


def _closing(response: httpx.Response) -> Step:
    return Step(httpx.Response.close, httpx.Response.aclose, (response,))


async def _joined(stream: httpx.AsyncByteStream) -> bytes:
    return b"".join([chunk async for chunk in stream])


class _Response(httpx.Response):
    """Retries a body that is cut short, while the caller has seen none of it.

    A transport is not told whether its caller streams. A client calls `read` only if not.
    """

    def __init__(self, inner: httpx.Response, delivery: Delivery) -> None:
        super().__init__(
            inner.status_code,
            headers=inner.headers,
            stream=inner.stream,
            extensions=inner.extensions,
        )
        self._delivery: Delivery | None = delivery

    def read(self) -> bytes:
        return run(self._read())

    async def aread(self) -> bytes:
        return await arun(self._read())

    def close(self) -> None:
        super().close()
        self._streamed()

    async def aclose(self) -> None:
        await super().aclose()
        self._streamed()

    def _streamed(self) -> None:
        if delivery := vars(self).pop("_delivery", None):
            delivery.read(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_delivery": None}

    def _read(self) -> Flow[bytes]:
        delivery, source = vars(self).pop("_delivery", None), self
        while True:
            try:
                body: bytes = yield Step(httpx.Response.read, httpx.Response.aread, (source,))
                break
            except BaseException as error:
                yield _closing(source)
                if not (delivery and isinstance(error, Exception)):
                    raise
                cut = error
            try:
                source = yield from delivery.cut(cut)
            except httpx.RequestError as error:
                error.request = self.request
                raise
            source.request = self.request
            # The client and its hooks have acted on our status: only good news may replace it.
            if source.status_code != self.status_code and not source.is_success:
                yield _closing(source)
                delivery.explain(cut, f"the retry was answered with {source.status_code}")
                raise cut
        self.status_code, self.headers = source.status_code, source.headers
        self.extensions, self._content = source.extensions, body
        if delivery:
            delivery.read(self)
        return body
