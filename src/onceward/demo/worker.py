"""One worker of the demo's API, which kills itself when a request asks for it."""

import os
import signal
import socket
import sys
import threading
from typing import Any

import uvicorn

from onceward import RETRY, Attempt
from onceward.demo import checkout
from onceward.http import Response
from onceward.http.asgi import App, IdempotencyMiddleware, Message, Receive, Scope, Send


def dying_on_request(app: App) -> App:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def die_first(message: Message) -> None:
            if message.get("status") == 201:  # the charge is committed, and no reply has left
                os.kill(os.getpid(), signal.SIGKILL)
            await send(message)

        await app(
            scope,
            receive,
            die_first if (b"x-demo-kill-attempt", b"1") in scope["headers"] else send,
        )

    return wrapped


def without_key(app: App) -> App:
    """Hide the key from the API's atomic middleware, so that the handler runs unguarded."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        headers = [field for field in scope["headers"] if field[0] != b"idempotency-key"]
        await app({**scope, "headers": headers}, receive, send)

    return wrapped


def look_in_ledger(attempt: Attempt) -> Any:
    charges = checkout.charges
    with checkout.engine.connect() as db:
        charge = db.execute(charges.select().where(charges.c.order_id == attempt.key)).first()
    if charge is None:
        return RETRY
    return Response.json(201, {"charge": charge.id, "order_id": attempt.key, "cents": charge.cents})


def build(mode: str) -> App:
    if mode == "atomic":
        return dying_on_request(checkout.app)
    unguarded = dying_on_request(without_key(checkout.app))
    if mode == "unguarded":
        return unguarded
    return IdempotencyMiddleware(unguarded, lease=2, on_unknown=look_in_ledger)


def exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    config = uvicorn.Config(build(sys.argv[1]), log_level="error", lifespan="off")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
