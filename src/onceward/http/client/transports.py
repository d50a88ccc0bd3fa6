"""The retrying transports for httpx and httpx2.

The two libraries have one interface but no class in common, so each request shows which of them
is in use. httpx2 is imported only by a request of its own.
"""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import httpx

from onceward.errors import ConfigurationError
from onceward.http.client.bodies import Recording
from onceward.http.client.decisions import ClientOptions, Delivery, Retrier, Wire
from onceward.runtime.flow import Flow, Step, arun, run

if TYPE_CHECKING:
    import httpx2  # type: ignore[import-not-found, unused-ignore]

    class _Transport(httpx.BaseTransport, httpx2.BaseTransport): ...  # type: ignore[misc, unused-ignore]

    class _AsyncTransport(httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport): ...  # type: ignore[misc, unused-ignore]

    _AnyResponse = httpx.Response
else:
    _Transport, _AsyncTransport = httpx.BaseTransport, httpx.AsyncBaseTransport
    _AnyResponse = object

_PHASES = ("connect", "read", "write", "pool")


class RetryTransport(_Transport):
    """Gives each POST and PATCH of an httpx or httpx2 client a key, and retries with it.

    A client ignores its `verify`, `cert`, `limits` and `http2` once it has a transport:
    set them on `transport`, an `HTTPTransport` of the same library.
    """

    def __init__(
        self,
        transport: "httpx.BaseTransport | httpx2.BaseTransport | None" = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        self._retrier = Retrier(**options)
        self._inner = _Inner(transport, "BaseTransport", "HTTPTransport")

    def handle_request(self, request: Any) -> Any:
        library = _library_of(request)
        handle = self._inner.of(library).handle_request
        return run(_deliver(self._retrier, _Wire(library, handle, request)))

    def close(self) -> None:
        for transport in self._inner.all():
            transport.close()


class AsyncRetryTransport(_AsyncTransport):
    """`RetryTransport` for an `AsyncClient`, on asyncio."""

    def __init__(
        self,
        transport: "httpx.AsyncBaseTransport | httpx2.AsyncBaseTransport | None" = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        self._retrier = Retrier(**options)
        self._inner = _Inner(transport, "AsyncBaseTransport", "AsyncHTTPTransport")

    async def handle_async_request(self, request: Any) -> Any:
        library = _library_of(request)
        handle = self._inner.of(library).handle_async_request
        return await arun(_deliver(self._retrier, _Wire(library, handle, request)))

    async def aclose(self) -> None:
        for transport in self._inner.all():
            await transport.aclose()


class _Library:
    """httpx or httpx2, and our subclasses of its classes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module: Any = importlib.import_module(name)
        lib = self.module
        self.errors = (
            lib.TimeoutException,
            lib.NetworkError,
            lib.RemoteProtocolError,
            lib.ProxyError,
        )
        self.unsent = lib.ConnectError, lib.ConnectTimeout, lib.PoolTimeout
        self.stream = type("Stream", (Recording, lib.SyncByteStream, lib.AsyncByteStream), {})
        self.response = type("Response", (_Rereading, lib.Response), {"_module": lib})


_library = functools.cache(_Library)


def _library_of(request: object) -> _Library:
    return _library("httpx" if isinstance(request, httpx.Request) else "httpx2")


class _Inner:
    """The transport that sends each attempt: the one given, or else the library's default."""

    def __init__(self, given: object, base: str, default: str) -> None:
        if given is not None and base not in (kind.__name__ for kind in type(given).__mro__):
            raise ConfigurationError(
                f"transport must be a {base} of httpx or httpx2, not {type(given).__name__}"
            )
        self._given, self._base, self._default = given, base, default
        self._made: dict[str, Any] = {}

    def of(self, library: _Library) -> Any:
        if self._given is None:
            return self._made.get(library.name) or self._made.setdefault(
                library.name, getattr(library.module, self._default)()
            )
        fitting = getattr(library.module, self._base), RetryTransport, AsyncRetryTransport
        if not isinstance(self._given, fitting):
            raise ConfigurationError(
                f"the client is {library.name}'s, so the inner transport must be too, "
                f"such as {library.name}.{self._default}"
            )
        return self._given

    def all(self) -> list[Any]:
        return [*self._made.values()] if self._given is None else [self._given]


def _deliver(retrier: Retrier, wire: "_Wire") -> Flow[Any]:
    delivery = Delivery(retrier, wire)
    response = yield from delivery.begin()
    if not response.is_closed:
        return wire.library.response(response, delivery)
    delivery.read(response)
    return response


class _Wire(Wire):
    def __init__(self, library: _Library, handle: Callable[[Any], Any], request: Any) -> None:
        self.library, self.errors, self.request = library, library.errors, request
        self._module, self._handle = library.module, handle
        # Kept on the request, so that a redirect or the caller can send it again too.
        if not isinstance(request.stream, self._module.ByteStream | Recording):
            request.stream = library.stream(request.stream)
        self.body = request.stream if isinstance(request.stream, Recording) else request.read()

    def send(self, limit: Callable[[float | None], float | None]) -> Step:
        request = self.request
        timeouts = request.extensions.get("timeout", {})
        attempt = self._module.Request(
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
        response.stream, response.is_closed = self._module.ByteStream(raw), False
        try:
            return bytes(self._module.Response(200, headers=response.headers, content=raw).content)
        except self._module.DecodingError:
            return b""

    def close(self, response: httpx.Response) -> Step:
        return _closing(self._module, response)

    def is_unsent(self, error: Exception) -> bool:
        return isinstance(error, self.library.unsent)


def _closing(module: Any, response: httpx.Response) -> Step:
    return Step(module.Response.close, module.Response.aclose, (response,))


async def _joined(stream: httpx.AsyncByteStream) -> bytes:
    return b"".join([chunk async for chunk in stream])


class _Rereading(_AnyResponse):
    """A response that retries a body that is cut short, while the caller has seen none of it.

    A transport is not told whether its caller streams. A client calls `read` only if not.
    """

    _module: Any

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

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the library's own response, since this class cannot be imported."""
        return self._module.Response, (self.status_code,), self.__getstate__() | {"_delivery": None}

    def _read(self) -> Flow[bytes]:
        delivery, source = vars(self).pop("_delivery", None), self
        lib = self._module
        while True:
            try:
                body: bytes = yield Step(lib.Response.read, lib.Response.aread, (source,))
                break
            except BaseException as error:
                yield _closing(lib, source)
                if not (delivery and isinstance(error, Exception)):
                    raise
                cut = error
            try:
                source = yield from delivery.cut(cut)
            except lib.RequestError as error:
                error.request = self.request
                raise
            source.request = self.request
            # The client and its hooks have acted on our status: only good news may replace it.
            if source.status_code != self.status_code and not source.is_success:
                yield _closing(lib, source)
                delivery.explain(cut, f"the retry was answered with {source.status_code}")
                raise cut
        self.status_code, self.headers = source.status_code, source.headers
        self.extensions, self._content = source.extensions, body
        if delivery:
            delivery.read(self)
        return body
