"""Driving ASGI applications in process, and reading their answers."""

import ssl

import httpx

from onceward.http.responses import PROBLEM_PREFIX


def client_of(app, **options):
    transport = httpx.ASGITransport(app, raise_app_exceptions=options.pop("raising", True))
    return httpx.AsyncClient(transport=transport, base_url="http://shop.test", **options)


def keyed(key, **headers):
    return {"Idempotency-Key": key, **{k.replace("_", "-"): v for k, v in headers.items()}}


def problem_of(response):
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["type"].removeprefix(PROBLEM_PREFIX)


def replayed(response):
    return response.headers.get("idempotent-replayed") == "true"


def plain_client(**options):
    """Return a client that uses no proxy, and spends no time on loading certifi's certificates."""
    return httpx.Client(trust_env=False, verify=ssl.create_default_context(), **options)
