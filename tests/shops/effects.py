"""What every shop's handlers do, in a way that can be counted and steered from outside."""

import json
import os
import signal
import time
import uuid
from pathlib import Path


def settings():
    return json.loads(os.environ["SHOP"])


def runs(folder, order):
    path = Path(folder, f"{order}.runs")
    return len(path.read_text()) if path.exists() else 0


def count_run(folder, order):
    with open(Path(folder, f"{order}.runs"), "a") as file:
        file.write("x")


def open_gate(folder, order):
    Path(folder, f"{order}.open").touch()


def is_open(folder, order):
    return Path(folder, f"{order}.open").exists()


def wait_at_gate(folder, order):
    while not is_open(folder, order):
        time.sleep(0.01)


def doom(folder, order):
    Path(folder, f"{order}.kill").touch()


def die_if_doomed(folder, order):
    if (mark := Path(folder, f"{order}.kill")).exists():
        mark.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def happen(folder, order, query, write):
    count_run(folder, order)
    write()
    if query.get("gate"):
        wait_at_gate(folder, order)
    die_if_doomed(folder, order)


def retry_after(query):
    return {"Retry-After": query["retry_after"]} if "retry_after" in query else {}


def receipt(size=0):
    return {"receipt": uuid.uuid4().hex, "size": size}


def noise(folder, order, query):
    """With `halt`, it waits at the gate after its first chunk. With `fail`, it then raises."""
    for number in range(int(query["chunks"])):
        yield os.urandom(1 << 16)
        if number == 0 and query.get("halt"):
            wait_at_gate(folder, order)
        if query.get("fail"):
            raise ConnectionError("the provider hung up")
