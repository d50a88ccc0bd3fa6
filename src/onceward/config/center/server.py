"""Starts and stops the center's server."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import ipaddress
import logging
import os
import platform
import resource
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

import uvicorn

from onceward.config.access import ADMIN_TOKEN, NODE_TOKEN
from onceward.config.center.api import Api
from onceward.config.center.pushing import NodeSocket
from onceward.config.center.replica import Replica
from onceward.config.center.tables import ConfigTables
from onceward.config.center.tokens import Tokens
from onceward.errors import ConfigurationError
from onceward.runtime import serving
from onceward.storage import registry
from onceward.storage.base import describe

logger = logging.getLogger("onceward")

_DRAIN_TIMEOUT = 2.0
_M_MMAP_THRESHOLD = -3  # from malloc.h
_MAX_SOCKETS = 1 << 20


def allow_many_sockets() -> None:
    """Raise the limit on open files, which is usually 1,024, since each node takes one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (min(hard_limit % 2**63, _MAX_SOCKETS), 10_240):  # macOS allows only 10,240
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
            break


def _shrink_tls_buffers() -> None:
    """Have asyncio keep one TLS record's 16 KiB for each node, in place of 256 KiB.

    The setting is private to asyncio. Without it the center only needs more memory.
    """
    with contextlib.suppress(ImportError):
        from asyncio.sslproto import SSLProtocol

        SSLProtocol.max_size = 16 << 10


def _unmap_large_buffers() -> None:
    """Have glibc give each large buffer back to the system when it is freed.

    Otherwise each thread keeps those of up to 32 MiB, and a large config costs hundreds of MB more.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def serve(
    store: str | None,
    host: str,
    port: int,
    tls: tuple[Path, Path | None] | None,
    echo: Callable[[str], None],
    *,
    is_behind_tls_proxy: bool,
    has_node_token: bool,
) -> None:
    os.umask(0o077)  # a new SQLite file will hold every config
    allow_many_sockets()
    _shrink_tls_buffers()
    _unmap_large_buffers()
    tables = ConfigTables(store or os.environ.get(registry.VARIABLE) or "sqlite:///onceward.db")
    token_file = Path(tables.store.file or "onceward").with_suffix(".tokens").absolute()
    tokens = Tokens(token_file, has_node_token=has_node_token)
    replica = Replica(tables, tokens)
    api = Api(replica)
    settings = serving.settings(
        api,
        _DRAIN_TIMEOUT,
        loop="asyncio",  # always installed, like h11; others gain little and behave differently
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
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not (tls or is_behind_tls_proxy or is_local):
            raise ConfigurationError(
                f"on {host}, plain HTTP would show tokens and configs to the network: "
                "pass --tls-cert, or --behind-tls-proxy if a proxy in front of the center does TLS"
            )

        def print_address() -> None:
            if tokens.file:
                echo(f"Tokens are in {tokens.file}")
            address = serving.address_of(host, listener)
            echo(f"Listening on {'https' if tls else 'http'}://{address}")

        if tokens.file and not tables.store.file:
            logger.warning(
                "Replicas need the same tokens: set $%s, and $%s or --no-node-token",
                ADMIN_TOKEN,
                NODE_TOKEN,
            )
        server = _Server(settings, replica, api, print_address)
        server.run([listener])


class _Server(serving.Server):
    """Runs the replica's loops for as long as it serves requests."""

    def __init__(
        self, settings: uvicorn.Config, replica: Replica, api: Api, ready: Callable[[], None]
    ) -> None:
        super().__init__(settings)
        self._replica, self._api, self._ready = replica, api, ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._replica.tables.open()
        await self._replica.refresh()
        # With its default settings, the collector would walk every connection at each burst of
        # pushes.
        gc.freeze()
        gc.set_threshold(20_000, 10, 20)
        await super().startup(sockets)
        self._ready()

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as group:
            loops = group.create_task(self._api.run())
            await super().main_loop()
            loops.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._replica.stop()
        await super().shutdown(sockets)
        await self._replica.save_before_exit()
