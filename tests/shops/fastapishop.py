"""The shop in FastAPI. Without a store it is unguarded, as the proxy's upstream."""

import asyncio
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.concurrency import run_in_threadpool

from onceward import current_session
from onceward.http.asgi import IdempotencyMiddleware
from tests.shops import effects
from tests.support.stores import with_driver, write


def build(store, folder, atomic=False, **options):
    app = FastAPI()
    is_async = atomic and "+" in store.partition(":")[0]
    if atomic:
        store = create_async_engine(store) if is_async else sa.create_engine(with_driver(store))
    if store:
        app.add_middleware(IdempotencyMiddleware, store=store, atomic=atomic, **options)

    async def effect(
        order: str,
        db: Annotated[Any, Depends(current_session if atomic else lambda: None)],
        gate: bool = False,
        commit: bool = False,
    ):
        effects.count_run(folder, order)
        if atomic:
            await (write(db, order) if is_async else run_in_threadpool(write, db, order))
            if commit:
                await (db.commit() if is_async else run_in_threadpool(db.commit))
        while gate and not effects.is_open(folder, order):
            await asyncio.sleep(0.01)
        effects.die_if_doomed(folder, order)

    effective = [Depends(effect)]

    @app.api_route("/orders/{order}", methods=["POST", "PATCH", "PUT"], dependencies=effective)
    @app.post("/other/{order}", dependencies=effective)
    async def create(request: Request, response: Response, status: int = 201):
        response.status_code = status
        response.headers.update(effects.retry_after(request.query_params))
        response.set_cookie("session", "secret-cookie")
        response.headers.append("X-Twice", "one")
        response.headers.append("X-Twice", "two")
        return effects.receipt(len(await request.body()))

    @app.post("/threaded/{order}", dependencies=effective, status_code=201)
    def in_a_thread():
        return effects.receipt()

    @app.post("/raises/{order}", dependencies=effective)
    def raises():
        raise ConnectionError("the provider hung up")

    @app.post("/redirect/{order}", dependencies=effective)
    def redirect(to: str, status: int):
        return RedirectResponse(to, status)

    @app.post("/stream/{order}", dependencies=effective)
    def stream(order: str, request: Request):
        return StreamingResponse(effects.noise(folder, order, request.query_params))

    return app


def from_environment():
    return build(**effects.settings())
