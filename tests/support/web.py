"""Driving ASGI applications, in process and under uvicorn."""

import contextlib
import json
import os
import socket
import subprocess
import sys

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


@contextlib.contextmanager
def worker(**settings):
    """A uvicorn process that serves tests/support/shop.py. Gives its URL and the process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        descriptor, port = listener.fileno(), listener.getsockname()[1]
        options = ["--factory", f"--fd={descriptor}", "--log-level=critical"]
        process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "tests.support.shop:from_environment", *options],
            env=os.environ | {"SHOP": json.dumps(settings)},
            pass_fds=[descriptor],
        )
    try:
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()
