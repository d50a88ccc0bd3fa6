"""One endpoint behind each guard, for `onceward check`. It inserts a row in PostgreSQL.

Each function makes an application, and imports its own guard, so that a restart is quick.
"""

import os

DATABASE, REDIS = os.environ["SHOP_DATABASE"], os.environ["SHOP_REDIS"]
INSERT = "INSERT INTO charges (cents) VALUES (%(cents)s) RETURNING id"


def new_engine():
    import sqlalchemy as sa

    return sa.create_engine(DATABASE.replace("://", "+psycopg://"))


def charge(connection, order):
    return {"charge": connection.exec_driver_sql(INSERT, order).scalar()}


def no_guard():
    from fastapi import FastAPI

    app, engine = FastAPI(), new_engine()

    @app.post("/pay", status_code=201)
    def pay(order: dict[str, int]):
        with engine.begin() as connection:
            return charge(connection, order)

    return app


def behind(middleware, **options):
    app = no_guard()
    app.add_middleware(middleware, **options)
    return app


def onceward_atomic():
    from fastapi import FastAPI

    from onceward import current_session
    from onceward.http.asgi import IdempotencyMiddleware

    app = FastAPI()
    app.add_middleware(IdempotencyMiddleware, store=new_engine(), atomic=True)

    @app.post("/pay", status_code=201)
    def pay(order: dict[str, int]):
        db = current_session()
        receipt = charge(db.connection(), order)
        db.commit()
        return receipt

    return app


def onceward_leased():
    from onceward.http.asgi import IdempotencyMiddleware

    return behind(IdempotencyMiddleware, store=REDIS)


def idemkit():
    from idemkit import HttpConfig, IdempotencyMiddleware, RedisBackend

    config = HttpConfig(scope=lambda request: request.headers.get("authorization"))
    return behind(IdempotencyMiddleware, backend=RedisBackend.from_url(REDIS), config=config)


def asgi_idempotency_header():
    import redis.asyncio
    from idempotency_header_middleware import IdempotencyHeaderMiddleware
    from idempotency_header_middleware.backends import RedisBackend

    backend = RedisBackend(redis.asyncio.from_url(REDIS))
    return behind(IdempotencyHeaderMiddleware, backend=backend, enforce_uuid4_formatting=True)


def fastapi_idempotency_key_on_redis():
    from fastapi_idempotency_key import IdempotencyMiddleware, RedisBackend

    return behind(IdempotencyMiddleware, backend=RedisBackend(redis_url=REDIS))


def fastapi_idempotency_key_on_sqlite():
    from fastapi_idempotency_key import IdempotencyMiddleware, SQLiteBackend

    return behind(IdempotencyMiddleware, backend=SQLiteBackend(database_path="keys.db"))


def dbos():
    from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
    from fastapi import FastAPI, Header

    DBOS(config={"name": "shop", "system_database_url": DATABASE, "log_level": "ERROR"})
    app, source = FastAPI(), SQLAlchemyDatasource.create(DATABASE, engine=new_engine())

    @source.transaction()
    def insert(order):
        return charge(source.sql_session().connection(), order)

    @DBOS.workflow()
    def checkout(order):
        return insert(order)

    @app.post("/pay", status_code=201)
    def pay(order: dict[str, int], idempotency_key: str = Header(), authorization: str = Header()):
        with SetWorkflowID(f"{authorization} {idempotency_key}"):
            return checkout(order)

    DBOS.launch()
    return app


urlpatterns = []


def django_with(middleware, **more):
    import json
    from urllib.parse import urlsplit

    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.db import connection
    from django.http import JsonResponse
    from django.urls import path

    def pay(request):
        with connection.cursor() as cursor:
            cursor.execute(INSERT, json.loads(request.body))
            return JsonResponse({"charge": cursor.fetchone()[0]}, status=201)

    urlpatterns.append(path("pay", pay))
    url = urlsplit(DATABASE)
    database = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "NAME": url.path[1:]}
    database |= {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None}
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        DATABASES={"default": database},
        MIDDLEWARE=[middleware],
        **more,
    )
    return get_wsgi_application()


def onceward_django():
    return django_with("onceward.http.django.IdempotencyMiddleware", ONCEWARD={"ATOMIC": True})


def django_idempotency_key():
    # Without a TTL, a kill could leave its one lock held for ever.
    lock = {"CLASS": "idempotency_key.locks.redis.MultiProcessRedisLock", "TTL": 5}
    return django_with(
        "idempotency_key.middleware.IdempotencyKeyMiddleware",
        CACHES={"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": REDIS}},
        IDEMPOTENCY_KEY={
            "STORAGE": {"CLASS": "idempotency_key.storage.CacheKeyStorage"},
            "LOCK": lock | {"LOCATION": REDIS},
            "CONFLICT_STATUS_CODE": None,
        },
    )
