"""Starting and stopping the center."""

import asyncio
import asyncio.sslproto
import contextlib
import functools
import gc
import ipaddress
import logging
import os
import resource
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

import uvicorn

from onceward.config.access import ADMIN_TOKEN, NODE_TOKEN
from onceward.config.center.api import Api
from onceward.config.center.database import SLOW, Database, now
from onceward.config.center.node_socket import NodeSocket
from onceward.config.center.replica import Replica
from onceward.config.center.tokens import Tokens
from onceward.errors import ConfigurationError
from onceward.runtime import serving
from onceward.storage import registry
from onceward.storage.base import describe

logger = logging.getLogger("onceward")

_DRAIN = 2.0
_MAX_SOCKETS = 1 << 20


def allow_many_sockets() -> None:
    """The usual limit is 1,024 open files, and each node is one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (min(most % 2**63, _MAX_SOCKETS), 10_240):  # macOS takes no more than that
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
            break


def serve(
    store: str | None,
    host: str,
    port: int,
    tls: tuple[Path, Path | None] | None,
    say: Callable[[str], None],
) -> None:
    os.umask(0o077)  # a new SQLite file will hold every config
    allow_many_sockets()
    # asyncio would keep 256 KiB for each node. TLS has no record larger than this.
    asyncio.sslproto.SSLProtocol.max_size = 16 << 10
    database = Database(store or os.environ.get(registry.VARIABLE) or "sqlite:///onceward.db")
    tokens = Tokens(Path(database.store.file or "onceward").with_suffix(".tokens").absolute())
    replica = Replica(database)
    api = Api(replica, tokens)
    settings = serving.settings(
        api,
        _DRAIN,
        loop="asyncio",  # the two that are always there: others gain little, and differ
        http="h11",
        ws=functools.partial(NodeSocket, api.admit_socket),
        ssl_certfile=tls and tls[0],
        ssl_keyfile=tls and tls[1],
    )
    try:
        settings.load()
    except (ssl.SSLError, OSError) as error:
        files = " and ".join(str(file) for file in tls or () if file)
        raise ConfigurationError(
            f"cannot load the TLS certificate and its key, as PEM, from {files}: {describe(error)}"
        ) from None

    with serving.listen(host, port) as listener:

        def greet() -> None:
            if tokens.file:
                say(f"Tokens are in {tokens.file}")
            say(f"Listening on {'https' if tls else 'http'}://{serving.address_of(host, listener)}")

        if tokens.file and not database.store.file:
            logger.warning(
                "Replicas need the same tokens: set $%s and $%s", ADMIN_TOKEN, NODE_TOKEN
            )
        if not tls and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Tokens and configs travel in the clear: use --tls-cert, or a TLS proxy")
        server = _Server(settings, replica, api, greet)
        serving.stop_at_signals(server)
        server.run([listener])


class _Server(uvicorn.Server):
    def __init__(
        self, settings: uvicorn.Config, replica: Replica, api: Api, ready: Callable[[], None]
    ) -> None:
        super().__init__(settings)
        self._replica, self._api, self._ready = replica, api, ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._replica.database.read(now, timeout=SLOW)  # which makes the tables
        await self._replica.refresh()
        # As usually set, each burst of pushes would have the collector walk every connection.
        gc.freeze()
        gc.set_threshold(20_000, 10, 20)
        await super().startup(sockets)
        self._ready()

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as group:
            upkeep = group.create_task(self._api.run())
            await super().main_loop()
            upkeep.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._replica.stop()
        await super().shutdown(sockets)
        await self._replica.save_at_last()
