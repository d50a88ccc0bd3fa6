"""The shop in Flask."""

import sqlalchemy as sa
from flask import Flask, Response, jsonify, redirect, request

from onceward import current_session, migrate
from onceward.http.wsgi import IdempotencyMiddleware
from tests.shops import effects
from tests.support.stores import with_driver, write


def build(store, folder, atomic=False, **options):
    app = Flask(__name__)
    if atomic:
        store = sa.create_engine(with_driver(store))
    app.wsgi_app = IdempotencyMiddleware(app.wsgi_app, store, atomic=atomic, **options)
    migrate(store)  # so that with --preload, the workers are forked after use

    @app.before_request
    def effect():
        if order := (request.view_args or {}).get("order"):
            effects.happen(
                folder, order, request.args, lambda: atomic and write(current_session(), order)
            )
            if atomic and request.args.get("commit"):
                current_session().commit()

    @app.route("/orders/<order>", methods=["POST", "PATCH", "PUT"])
    @app.post("/other/<order>")
    @app.post("/threaded/<order>")
    def create(order):
        response = jsonify(effects.receipt(len(request.get_data())))
        response.status_code = int(request.args.get("status", 201))
        response.headers.update(effects.retry_after(request.args))
        response.set_cookie("session", "secret-cookie")
        response.headers.extend([("X-Twice", "one"), ("X-Twice", "two")])
        return response

    @app.post("/orders/<slashed>/")
    def drop_slash(slashed):
        return redirect(f"/orders/{slashed}", 307)

    @app.post("/raises/<order>")
    def raises(order):
        raise ConnectionError("the provider hung up")

    @app.post("/redirect/<order>")
    def elsewhere(order):
        return redirect(request.args["to"], int(request.args["status"]))

    @app.post("/stream/<order>")
    def stream(order):
        return Response(effects.noise(folder, order, request.args))

    return app


def from_environment():
    return build(**effects.settings())
