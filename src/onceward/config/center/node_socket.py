"""A node's WebSocket, which uvicorn hands over at the upgrade.

Through ASGI, each socket would cost a task, and each push a task and a frame for every node.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, cast

from starlette.requests import HTTPConnection
from starlette.responses import Response
from uvicorn.server import ServerState
from websockets import http11
from websockets.frames import CloseCode
from websockets.protocol import State
from websockets.server import ServerProtocol

from onceward.config import wire
from onceward.config.sockets import SOCKET_LOG, Socket
from onceward.runtime import background


class Hearer(Protocol):
    def hear(self, message: bytes) -> None: ...

    def leave(self) -> None: ...


# Gives a refusal, or what makes the socket's hearer.
Door = Callable[[HTTPConnection], Awaitable["Response | Callable[[NodeSocket], Hearer]"]]


class NodeSocket(Socket):
    protocol: ServerProtocol

    def __init__(self, door: Door, server_state: ServerState, **_: Any) -> None:
        super().__init__(ServerProtocol(max_size=wire.MAX_PUSH, logger=SOCKET_LOG))
        self._door = door
        self._open_ones = cast("set[NodeSocket]", server_state.connections)
        self._hearer: Hearer | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._open_ones.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._open_ones.discard(self)
        if hearer := self._hearer:
            self._hearer = None
            hearer.leave()

    def greet(self, request: http11.Request) -> None:
        background.in_task(self._open(request))

    def hear(self, message: bytes) -> None:
        if self._hearer:
            self._hearer.hear(message)
        else:  # it has not waited for the handshake
            self.transport.abort()

    def close(self, code: int = CloseCode.GOING_AWAY, reason: str = "") -> None:
        """With no wait for an answer, which may never come."""
        if self.protocol.state is State.OPEN:
            self.protocol.send_close(code, reason)
            self.flush()
        self.disconnect()

    def shutdown(self) -> None:
        """uvicorn calls this when it stops."""
        self.close(CloseCode.SERVICE_RESTART)

    async def _open(self, request: http11.Request) -> None:
        path, _, query = request.path.partition("?")
        credentials = request.headers.get_all("Authorization")
        headers = [(b"authorization", value.encode(errors="replace")) for value in credentials]
        scope = {"type": "websocket", "path": path, "headers": headers}
        try:
            answer = await self._door(HTTPConnection(scope | {"query_string": query.encode()}))
            if isinstance(answer, Response):
                response = self.protocol.reject(answer.status_code, bytes(answer.body).decode())
                del response.headers["Content-Type"], response.headers["Content-Length"]
                response.headers.update(answer.headers.items())
            else:
                response = self.protocol.accept(request)
            self.protocol.send_response(response)
            self.flush()
            if not (isinstance(answer, Response) or self.transport.is_closing()):
                self._hearer = answer(self)
        finally:
            if not self._hearer:
                self.disconnect()
