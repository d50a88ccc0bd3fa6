"""A real HTTP server that answers as a test tells it to, and notes what it was sent."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from onceward.http.responses import PROBLEM_PREFIX


def reply(status=200, body=b"ok", **headers):
    fields = {"Content-Length": len(body)} | {k.replace("_", "-"): v for k, v in headers.items()}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + body


def problem(status, kind):
    body = json.dumps({"type": PROBLEM_PREFIX + kind}).encode()
    return reply(status, body, Content_Type="application/problem+json")


def then_hang_up(sent):
    def act(handler):
        handler.wfile.write(sent)
        handler.close_connection = True

    return act


def then_wait(sent=b""):
    """Until the other side hangs up."""

    def act(handler):
        handler.wfile.write(sent)
        handler.rfile.read(1)
        handler.close_connection = True
        handler.server.was_left.set()

    return act


LOST = then_hang_up(b"")
CUT = then_hang_up(reply(200, b"ha", Content_Length=4))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def _answer(self):
        try:
            body = self._body()
        except ValueError:
            self.close_connection = True
            return
        seen = SimpleNamespace(
            method=self.command,
            target=self.requestline.split()[1],
            headers=self.headers,
            key=self.headers["Idempotency-Key"],
            body=body,
            port=self.client_address[1],
        )
        action = self.server.note(seen)
        with contextlib.suppress(OSError):
            action(self) if callable(action) else self.wfile.write(action)

    def _body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    """Takes each answer from `script`, and then from `usual`, a function of the request."""

    request_queue_size = 512

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests = [], []
        self.usual = lambda _: reply()
        self.was_left = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def note(self, request):
        self.requests.append(request)
        return self.script.pop(0) if self.script else self.usual(request)

    @property
    def keys(self):
        return [request.key for request in self.requests]
