"""What the proxy's and the center's servers share: listening, and stopping at a signal."""

import os
import signal
import socket
from typing import Any

import uvicorn

from onceward.errors import ConfigurationError

_BACKLOG = 2048
# This is longer than the 60 s for which load balancers reuse a connection.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ConfigurationError(f"cannot listen on {host} port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(host: str, listener: socket.socket) -> str:
    return f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def settings(app: Any, drain: float, **more: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain,  # type: ignore[arg-type]
        **more,
    )


class Server(uvicorn.Server):
    """A uvicorn server whose `run` returns normally after SIGTERM or SIGINT."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        # We set or override these undocumented names, so a rename would otherwise go unnoticed.
        plain = uvicorn.Server(config)
        for name in ("should_exit", "startup", "main_loop", "shutdown"):
            if not hasattr(plain, name):
                raise ConfigurationError(
                    f"uvicorn {uvicorn.__version__} has no Server.{name}: install an older version"
                )
        # uvicorn raises the signal again when it has drained. Its default action would end the
        # process before the last writes to the store.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
