"""The retrying transports for httpx and httpx2.

The two libraries have the same interface but no class in common, so the type of each request tells
which is in use. httpx2 is imported only when one of its requests arrives.
"""

import functools
import importlib
import uuid
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import httpx

from onceward.errors import ConfigurationError
from onceward.http.client.bodies import BufferedBody
from onceward.http.client.decisions import Retrier, RetryLoop, Sender
from onceward.http.rules import KEY_HEADER, KEYED_METHODS
from onceward.retry.budget import DEFAULT_BUDGET
from onceward.runtime.backoff import DEFAULT_ATTEMPTS, DEFAULT_DELAY, Backoff, Schedule
from onceward.runtime.durations import Duration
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


T = TypeVar("T")


class _BaseRetryTransport(Generic[T]):
    """The constructor that the sync and the async transport share."""

    _inner_classes: tuple[str, str]  # the names of an inner transport's base and default class

    def __init__(
        self,
        transport: T | None = None,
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
        """`attempts`, `deadline`, `backoff`, `delay` and `max_delay` are those of `@retrying`.

        Args:
            transport: Sends each attempt. The default is the library's `HTTPTransport`.
            new_key: Makes a request's key.
            budget: How many retries to one server may fail before requests stop being retried,
                or None for no limit.
            methods: The methods that get a key.
            header: The header that carries the key.
        """
        schedule = Schedule(
            attempts=attempts, deadline=deadline, backoff=backoff, delay=delay, max_delay=max_delay
        )
        self._retrier = Retrier(schedule, budget, new_key, methods, header)
        self._inner = _InnerTransports(transport, *self._inner_classes)


class RetryTransport(_BaseRetryTransport["httpx.BaseTransport | httpx2.BaseTransport"], _Transport):
    """Gives each POST and PATCH of an httpx or httpx2 client a key, and retries with it.

    A client ignores its `verify`, `cert`, `limits` and `http2` once it has a transport:
    set them on `transport`, an `HTTPTransport` of the same library.
    """

    _inner_classes = "BaseTransport", "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        library = _library_of(request)
        handle = self._inner.of(library).handle_request
        return run(_send(self._retrier, _Sender(library, handle, request)))

    def close(self) -> None:
        for transport in self._inner.all():
            transport.close()


class AsyncRetryTransport(
    _BaseRetryTransport["httpx.AsyncBaseTransport | httpx2.AsyncBaseTransport"], _AsyncTransport
):
    """`RetryTransport` for an `AsyncClient`, on asyncio."""

    _inner_classes = "AsyncBaseTransport", "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        library = _library_of(request)
        handle = self._inner.of(library).handle_async_request
        return await arun(_send(self._retrier, _Sender(library, handle, request)))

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
        self.stream = type("Stream", (BufferedBody, lib.SyncByteStream, lib.AsyncByteStream), {})
        self.response = type("Response", (_RetryingResponse, lib.Response), {"_module": lib})


_library = functools.cache(_Library)


def _library_of(request: object) -> _Library:
    return _library("httpx" if isinstance(request, httpx.Request) else "httpx2")


class _InnerTransports:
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


def _send(retrier: Retrier, sender: "_Sender") -> Flow[Any]:
    retries = RetryLoop(retrier, sender)
    response = yield from retries.begin()
    if not response.is_closed:
        return sender.library.response(response, retries)
    retries.finish(response)
    return response


class _Sender(Sender):
    def __init__(self, library: _Library, handle: Callable[[Any], Any], request: Any) -> None:
        self.library, self.errors, self.request = library, library.errors, request
        self._module, self._handle = library.module, handle
        # The buffer is kept on the request, so that a redirect or the caller can resend it too.
        if not isinstance(request.stream, self._module.ByteStream | BufferedBody):
            request.stream = library.stream(request.stream)
        self.body = request.stream if isinstance(request.stream, BufferedBody) else request.read()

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
        if not isinstance(self.body, BufferedBody):
            attempt.read()  # so that an inner transport finds `content`
        return Step(self._handle, self._handle, (attempt,))

    def peek(self, response: httpx.Response) -> Flow[bytes]:
        if response.is_closed:  # an inner transport has read it, and released the connection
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


class _RetryingResponse(_AnyResponse):
    """A response that retries if its body is cut short before the caller has seen any of it.

    A transport is not told whether its caller streams, but a client calls `read` only if it does
    not.
    """

    _module: Any

    def __init__(self, inner: httpx.Response, retries: RetryLoop) -> None:
        super().__init__(
            inner.status_code,
            headers=inner.headers,
            stream=inner.stream,
            extensions=inner.extensions,
        )
        self._retries: RetryLoop | None = retries

    def read(self) -> bytes:
        return run(self._read())

    async def aread(self) -> bytes:
        return await arun(self._read())

    def close(self) -> None:
        super().close()
        self._finish_stream()

    async def aclose(self) -> None:
        await super().aclose()
        self._finish_stream()

    def _finish_stream(self) -> None:
        if retries := vars(self).pop("_retries", None):
            retries.finish(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the library's own response, since this class cannot be imported."""
        return self._module.Response, (self.status_code,), self.__getstate__() | {"_retries": None}

    def _read(self) -> Flow[bytes]:
        retries, source = vars(self).pop("_retries", None), self
        lib = self._module
        while True:
            try:
                body: bytes = yield Step(lib.Response.read, lib.Response.aread, (source,))
                break
            except BaseException as error:
                yield _closing(lib, source)
                if not (retries and isinstance(error, Exception)):
                    raise
                cut = error
            try:
                source = yield from retries.retry_body(cut)
            except lib.RequestError as error:
                error.request = self.request
                raise
            source.request = self.request
            # The client and its hooks have acted on our status, so only a success may replace it.
            if source.status_code != self.status_code and not source.is_success:
                yield _closing(lib, source)
                retries.add_note(cut, f"the retry was answered with {source.status_code}")
                raise cut
        self.status_code, self.headers = source.status_code, source.headers
        self.extensions = source.extensions
        self._content = body  # private to httpx: if it is renamed, `content` below raises
        if retries:
            retries.finish(self)
        return self.content
