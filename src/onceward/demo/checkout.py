import os

import sqlalchemy as sa
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from onceward import current_session
from onceward.http.asgi import IdempotencyMiddleware

engine = sa.create_engine(os.environ.get("CHECKOUT_DB", "sqlite:///checkout.db"))
charges = sa.Table(
    "checkout_charges",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("order_id", sa.String(64)),
    sa.Column("cents", sa.Integer),
)
charges.create(engine, checkfirst=True)


def pay(request: Request) -> JSONResponse:
    charge = {"order_id": request.path_params["order"], "cents": 4200}
    db = current_session()
    number = db.execute(charges.insert(), charge).inserted_primary_key.id
    db.commit()
    return JSONResponse({"charge": number, **charge}, status_code=201)


app = Starlette(routes=[Route("/orders/{order}/pay", pay, methods=["POST"])])
app.add_middleware(IdempotencyMiddleware, store=engine, atomic=True)
