"""An HTTP client that can send without reading and hang up at any point.

It connects only to the request's host: it uses no proxy and follows no redirect.
"""

import contextlib
import socket
import ssl
import struct
import time
import zlib
from dataclasses import dataclass, field
from typing import Self

import h11

from onceward.check.request import Request
from onceward.errors import ConfigurationError
from onceward.http.client.replies import asks_for_retry

_MAX_BODY = 1 << 20
_CONNECT_TIMEOUT = 2.0


@dataclass(frozen=True)
class Reply:
    """A whole response, or with status 0, the reason why none came."""

    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    failure: str = ""

    def __str__(self) -> str:
        return str(self.status) if self.status else f"no response ({self.failure})"

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300 or self.status in (302, 303)

    @property
    def asks_for_retry(self) -> bool:
        """Whether a good client would go on sending the request until its deadline."""
        if self.status in (0, 423, 425):
            return True
        return asks_for_retry(self.status, self.headers, self.body, follows_loss=True)

    def repeats(self, first: "Reply") -> bool:
        """Whether this holds the first response. Some guards replay it under the status 409."""
        if (self.body, self.headers.get("location")) != (first.body, first.headers.get("location")):
            return False
        return self.status == first.status or bool(self.body)


def is_listening(request: Request) -> bool:
    try:
        _connect(request, _CONNECT_TIMEOUT).close()
    except socket.gaierror as error:
        raise ConfigurationError(f"cannot look up {request.url.host}: {error.strerror}") from None
    except OSError:
        return False
    return True


def _connect(request: Request, timeout: float) -> socket.socket:
    host = request.url.host
    if host == "localhost":  # which a resolver could map to another machine
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", request.port), timeout)
        host = "::1"
    return socket.create_connection((host, request.port), timeout)


def _decoded(body: bytearray, headers: dict[str, str]) -> bytes:
    """Undo gzip or deflate. gzip holds a time, so one body can differ each time that it is sent."""
    if headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
        with contextlib.suppress(zlib.error):
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, _MAX_BODY)
    return bytes(body)


class Connection:
    """Carries one request. A network failure becomes its reply, and is not raised."""

    def __init__(self, request: Request, key: str, timeout: float) -> None:
        self._request, self._key, self._timeout = request, key, max(timeout, 0.001)
        self._http = h11.Connection(h11.CLIENT)
        self._socket: socket.socket | None = None
        self._head: h11.Response | None = None
        self._body = bytearray()
        self.reply: Reply | None = None
        try:
            self._socket = _connect(request, self._timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if request.url.scheme == "https":
                context = ssl.create_default_context()
                self._socket = context.wrap_socket(self._socket, server_hostname=request.url.host)
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"the server's certificate is refused ({error.verify_message}): "
                "name its CA's file in $SSL_CERT_FILE, or use http://"
            ) from None
        except OSError as error:
            if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
                raise ConfigurationError("the server does not speak TLS: use http://") from None
            self._fail(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self) -> None:
        if not self._socket:
            return
        request, content = self._request, self._request.content(self._key)
        given = {name.lower() for name, _ in request.headers}
        usual = {
            "Host": request.url.netloc.decode(),
            "User-Agent": "onceward-check",
            "Accept": "*/*",
            request.key_header: self._key,
            "Content-Length": str(len(content)),
        }
        fields = [*(f for f in usual.items() if f[0].lower() not in given), *request.headers]
        head = h11.Request(
            method=request.method,
            target=request.target(self._key),
            headers=[(n.encode(), value.encode(errors="surrogateescape")) for n, value in fields],
        )
        events = head, h11.Data(data=content), h11.EndOfMessage()
        try:
            self._socket.sendall(b"".join(self._http.send(event) or b"" for event in events))
        except OSError as error:
            self._fail(error)

    def poll(self, timeout: float = 0.0) -> Reply | None:
        """Read for up to that long, and return the reply if it is whole."""
        deadline = time.monotonic() + timeout
        while self._socket and not self.reply:
            try:
                self._socket.settimeout(max(deadline - time.monotonic(), 0))
                self._receive(self._socket.recv(1 << 16))
            except (TimeoutError, BlockingIOError, ssl.SSLWantReadError):
                break
            except (OSError, h11.RemoteProtocolError) as error:
                self._fail(error)
            if time.monotonic() > deadline:
                break
        return self.reply

    def read(self, timeout: float) -> Reply:
        reply = self.poll(timeout) or Reply(failure="timed out")
        self.close()
        return reply

    def close(self, *, reset: bool = False) -> None:
        if self._socket:
            if reset:
                linger = struct.pack("ii", 1, 0)
                with contextlib.suppress(OSError):
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self._socket.close()
            self._socket = None

    def _receive(self, data: bytes) -> None:
        if not (data or self._head):
            raise ConnectionError("the server hung up")
        self._http.receive_data(data)
        while (event := self._http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.Response):
                self._head = event
            elif isinstance(event, h11.Data):
                self._body += event.data[: _MAX_BODY - len(self._body)]
            elif isinstance(event, h11.EndOfMessage) and self._head:
                headers = {n.decode(): v.decode("latin-1") for n, v in self._head.headers}
                self.reply = Reply(self._head.status_code, headers, _decoded(self._body, headers))
                return

    def _fail(self, error: Exception) -> None:
        if isinstance(error, OSError):
            self.reply = Reply(failure=(error.strerror or str(error)).lower())
        else:
            self.reply = Reply(failure="what came was cut short, or is not HTTP/1.1")
        self.close()
