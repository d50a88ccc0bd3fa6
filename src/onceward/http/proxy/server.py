"""Listening, and draining at a signal."""

import logging
import socket
from collections.abc import Callable

import httpx

from onceward.errors import ConfigurationError
from onceward.http.proxy.app import Proxy
from onceward.runtime import serving

_THIS_HOST = ("localhost", "127.0.0.1", "::1")
_HERE_TOO = (*_THIS_HOST, "0.0.0.0", "::")


def listen(host: str, port: int, upstream: httpx.URL) -> socket.socket:
    if upstream.port == port and upstream.host in _THIS_HOST and host in _HERE_TOO:
        raise ConfigurationError("the upstream is the proxy's own address: give another --port")
    return serving.listen(host, port)


def serve(app: Proxy, listener: socket.socket, drain: float, ready: Callable[[], None]) -> None:
    # h11 is the parser that is always there, so that targets are read in one way.
    config = serving.settings(app, drain, http="h11", ws="none", date_header=False)
    logging.getLogger("uvicorn.error").addFilter(_is_not_about_upgrades)
    server = serving.Server(config)
    ready()
    server.run([listener])


def _is_not_about_upgrades(record: logging.LogRecord) -> bool:
    """To ignore an Upgrade header is no fault, and Java's client sends one with each request."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))
