"""How far a keyed 100 MiB upload raises a uvicorn worker's peak memory, in MiB."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from benchmarks.figures import Figure
from tests.support.servers import Redis

TITLE = "A 100 MiB upload, rise in peak memory in MiB"
MIB = 1 << 20
_PART = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="big"\r\n\r\n'
FORMS = {
    "application/octet-stream": (b"", b""),
    "application/json": (b'["', b'"]'),
    "multipart/form-data; boundary=cut": (_PART, b"\r\n--cut--\r\n"),
}


async def count_bytes(scope, receive, send):
    size, more = 0, True
    while more:
        message = await receive()
        size, more = size + len(message["body"]), message.get("more_body")
    await send({"type": "http.response.start", "status": 201, "headers": []})
    await send({"type": "http.response.body", "body": b"%d" % size})


def guarded():
    from onceward.http.asgi import IdempotencyMiddleware

    return IdempotencyMiddleware(count_bytes)


def unguarded():
    return count_bytes


def peak(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def upload(url, content_type, size):
    start, end = FORMS[content_type]
    filler = size - len(start) - len(end)
    chunks = [start, *[b"x" * MIB] * (filler // MIB), b"x" * (filler % MIB), end]
    headers = {"Idempotency-Key": os.urandom(8).hex(), "Content-Type": content_type}
    response = httpx.post(url, content=iter(chunks), headers=headers, timeout=60, trust_env=False)
    assert response.text == str(size), response.text


def rise(factory, store, content_type):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/", listener.fileno()
        options = ["--factory", "--lifespan=off", "--log-level=error", f"--fd={fd}"]
        worker = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", f"{__name__}:{factory}", *options],
            env=os.environ | {"ONCEWARD_STORE": store},
            pass_fds=[fd],
        )
        try:
            upload(url, content_type, 1000)
            before = peak(worker.pid)
            upload(url, content_type, 100 * MIB)
            return peak(worker.pid) - before
        finally:
            worker.kill()
            worker.wait()


def figures():
    with Redis() as server:
        for content_type in FORMS:
            plain, ours = (
                rise(name, server.url, content_type) for name in ("unguarded", "guarded")
            )
            what = content_type.partition(";")[0]
            yield Figure(what, ours, "no guard", plain, is_cost=True)
