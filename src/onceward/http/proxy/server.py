"""Listening, and draining at a signal."""

import logging
import os
import signal
import socket
from collections.abc import Callable

import httpx
import uvicorn

from onceward.errors import ConfigurationError
from onceward.http.proxy.app import Proxy

_BACKLOG = 2048
# Longer than the 60 s for which load balancers reuse a connection.
_KEEP_ALIVE = 75
_THIS_HOST = ("localhost", "127.0.0.1", "::1")
_HERE_TOO = (*_THIS_HOST, "0.0.0.0", "::")


def listen(host: str, port: int, upstream: httpx.URL) -> socket.socket:
    if upstream.port == port and upstream.host in _THIS_HOST and host in _HERE_TOO:
        raise ConfigurationError("the upstream is the proxy's own address: give another --port")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ConfigurationError(f"cannot listen on {host} port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: Proxy, listener: socket.socket, drain: float, ready: Callable[[], None]) -> None:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",  # the one that is always there, so that targets are read in one way
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=drain,  # type: ignore[arg-type]
    )
    logging.getLogger("uvicorn.error").addFilter(_is_not_about_upgrades)
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has drained. Its default action would end the
    # process before the last outcomes are saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    ready()
    server.run([listener])


def _is_not_about_upgrades(record: logging.LogRecord) -> bool:
    """To ignore an Upgrade header is no fault, and Java's client sends one with each request."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))
