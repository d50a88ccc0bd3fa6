"""Django and WSGI middleware on Redis, in process: requests a second, median of 9 rounds."""

import io
import time
import types
import uuid

from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path

from benchmarks.figures import Figure
from benchmarks.harness import HEADERS, ORDER, RECEIPT, Samples
from onceward.http.wsgi import IdempotencyMiddleware
from tests.shops.djangoshop import harness  # noqa: F401 - it sets Django up
from tests.support.servers import Redis

TITLE = "Django and WSGI middleware on Redis, requests a second"
ROUNDS = 9
REQUESTS = 1500
PEER = "django-idempotency-key"
ENVIRON = {
    "REQUEST_METHOD": "POST",
    "PATH_INFO": "/orders",
    "SCRIPT_NAME": "",
    "QUERY_STRING": "",
    "SERVER_NAME": "shop.test",
    "SERVER_PORT": "80",
    "wsgi.url_scheme": "http",
    **{
        ("" if name.startswith(b"content") else "HTTP_")
        + name.decode().upper().replace("-", "_"): value.decode()
        for name, value in HEADERS
    },
}


class Shop:
    """One Django view behind every contender, so that they differ only in the middleware."""

    runs = 0

    def create(self, request):
        assert request.body == ORDER
        self.runs += 1
        headers = {"Content-Type": "application/json", "Content-Length": len(RECEIPT)}
        return HttpResponse(RECEIPT, status=201, headers=headers)


def contenders(shop, url):
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("orders", shop.create)]
    # The peer as its docs set it up for several processes: records in a cache, and a Redis lock.
    peer = {
        "STORAGE": {"CLASS": "idempotency_key.storage.CacheKeyStorage"},
        "LOCK": {"CLASS": "idempotency_key.locks.redis.MultiProcessRedisLock", "LOCATION": url},
        "CONFLICT_STATUS_CODE": None,
    }
    settings = override_settings(
        ROOT_URLCONF=urls,
        ALLOWED_HOSTS=["*"],
        CACHES={"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}},
        IDEMPOTENCY_KEY=peer,
        ONCEWARD={"STORE": url},
    )
    settings.enable()

    def handler(*middleware):
        with override_settings(MIDDLEWARE=middleware):
            return WSGIHandler()

    return {
        "Django": handler("onceward.http.django.IdempotencyMiddleware"),
        "WSGI": IdempotencyMiddleware(handler(), url),
        PEER: handler("idempotency_key.middleware.IdempotencyKeyMiddleware"),
    }


def rate(app, keys):
    def start_response(status, _):
        assert status == "201 Created", status

    began = time.perf_counter()
    for key in keys:
        environ = ENVIRON | {"HTTP_IDEMPOTENCY_KEY": key, "wsgi.input": io.BytesIO(ORDER)}
        body = app(environ, start_response)
        assert b"".join(body) == RECEIPT
        if hasattr(body, "close"):
            body.close()
    return len(keys) / (time.perf_counter() - began)


def figures():
    shop, samples, kinds = Shop(), Samples(), ("first calls", "replays")
    with Redis() as server:
        apps = contenders(shop, server.url)
        for warming in (True, *[False] * ROUNDS):
            for name, app in apps.items():
                server.client.flushall()
                keys, shop.runs = [str(uuid.uuid4()) for _ in range(REQUESTS)], 0
                for kind in kinds:
                    value = rate(app, keys)
                    assert shop.runs == len(keys), f"{name} ran {shop.runs} of {len(keys)}"
                    if not warming:
                        samples.add(name, kind, value=value)
    for shell in ("Django", "WSGI"):
        for kind in kinds:
            ours, peer = samples.median(shell, kind), samples.median(PEER, kind)
            yield Figure(f"{shell}, {kind}", ours, PEER, peer)
