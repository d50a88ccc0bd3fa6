"""A FastAPI application whose effects can be counted from outside."""

import asyncio
import json
import os
import signal
import uuid
from pathlib import Path
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.concurrency import run_in_threadpool

from onceward import current_session
from onceward.http.asgi import IdempotencyMiddleware
from tests.support.stores import with_driver, write


def runs(folder, order):
    path = Path(folder, f"{order}.runs")
    return len(path.read_text()) if path.exists() else 0


def open_gate(folder, order):
    Path(folder, f"{order}.open").touch()


def build(store, folder, atomic=False, **options):
    app = FastAPI()
    is_async = "+" in store.partition(":")[0]
    if atomic:
        store = create_async_engine(store) if is_async else sa.create_engine(with_driver(store))
    app.add_middleware(IdempotencyMiddleware, store=store, atomic=atomic, **options)

    async def effect(
        order: str,
        db: Annotated[Any, Depends(current_session if atomic else lambda: None)],
        gate: bool = False,
    ):
        with open(Path(folder, f"{order}.runs"), "a") as file:
            file.write("x")
        if atomic:
            await (write(db, order) if is_async else run_in_threadpool(write, db, order))
        while gate and not Path(folder, f"{order}.open").exists():
            await asyncio.sleep(0.01)
        if Path(folder, f"{order}.kill").exists():
            os.remove(Path(folder, f"{order}.kill"))
            os.kill(os.getpid(), signal.SIGKILL)

    effects = [Depends(effect)]

    @app.api_route("/orders/{order}", methods=["POST", "PATCH", "PUT"], dependencies=effects)
    @app.post("/other/{order}", dependencies=effects)
    async def create(request: Request, response: Response, status: int = 201):
        response.status_code = status
        response.set_cookie("session", "secret-cookie")
        response.headers.append("X-Twice", "one")
        response.headers.append("X-Twice", "two")
        return {"receipt": uuid.uuid4().hex, "size": len(await request.body())}

    @app.post("/threaded/{order}", dependencies=effects, status_code=201)
    def in_a_thread():
        return {"receipt": uuid.uuid4().hex}

    @app.post("/raises/{order}", dependencies=effects)
    def raises():
        raise ConnectionError("the provider hung up")

    @app.post("/redirect/{order}", dependencies=effects)
    def redirect(to: str, status: int):
        return RedirectResponse(to, status)

    @app.post("/stream/{order}", dependencies=effects)
    def stream(chunks: int):
        return StreamingResponse(os.urandom(1 << 16) for _ in range(chunks))

    return app


def from_environment():
    return build(**json.loads(os.environ["SHOP"]))
