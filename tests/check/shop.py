"""A small API with one of several guards, right or wrong: shop.py PORT GUARD [QUIRK]...

It needs only the standard library, so it starts quickly. Its effects are rows in shop.db.
"""

import contextlib
import gzip
import json
import os
import socketserver
import sqlite3
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler

PORT, GUARD, *QUIRKS = sys.argv[1:]
LOCK_TIME = 600 if "long-lock" in QUIRKS else 1
SCHEMA = """
CREATE TABLE IF NOT EXISTS charges (id INTEGER PRIMARY KEY, body);
CREATE TABLE IF NOT EXISTS keys (key PRIMARY KEY, request, response, locked_until);
"""


def connect():
    db = sqlite3.connect("shop.db", isolation_level=None, timeout=20)
    db.execute("PRAGMA synchronous = OFF")
    return contextlib.closing(db)


def charge(db, request):
    rows, number = 2 if "two-rows" in QUIRKS else 1, None
    if {"third-lost", "third-twice"} & {*QUIRKS} and len([*db.execute("SELECT 1 FROM keys")]) == 2:
        rows = 2 * ("third-twice" in QUIRKS)
    for _ in range(rows):
        number = db.execute("INSERT INTO charges (body) VALUES (?)", [request]).lastrowid
    return json.dumps({"charge": number})


def stored(db, key, request):
    row = db.execute("SELECT request, response FROM keys WHERE key = ?", [key]).fetchone()
    if not (row and row[1]):
        return None
    return (201, row[1]) if row[0] == request or "any-request" in QUIRKS else (422, "reused")


def store(db, key, request, response):
    db.execute("REPLACE INTO keys VALUES (?, ?, ?, NULL)", [key, request, response])
    return 201, response


def none(db, key, request):
    return 201, charge(db, request)


def charge_later(request, delay):
    def run():
        with connect() as own:
            charge(own, request)

    threading.Timer(delay, run).start()
    return 202, "{}"


def later(db, key, request):
    return charge_later(request, 0.2)


def repeats_later(db, key, request):
    if stored(db, key, request):
        charge_later(request, 1)
    return atomic(db, key, request)


def accepts_first(db, key, request):
    """The handler makes the charge after it has answered."""
    if db.execute("INSERT OR IGNORE INTO keys (key) VALUES (?)", [key]).rowcount:
        return 202, "{}"
    return 422, "a duplicate"


def atomic(db, key, request):
    db.execute("BEGIN EXCLUSIVE")
    answer = stored(db, key, request) or store(db, key, request, charge(db, request))
    db.execute("COMMIT")
    return answer


def look_run_store(db, key, request):
    if answer := stored(db, key, request):
        return answer
    time.sleep(0.02 * (GUARD == "look_run_store"))
    return store(db, key, request, charge(db, request))


def lock_run_store(db, key, request):
    locking = """INSERT INTO keys (key, locked_until) VALUES (?1, ?2 + ?3) ON CONFLICT
        DO UPDATE SET locked_until = ?2 + ?3 WHERE locked_until < ?2"""
    if db.execute(locking, [key, time.time(), LOCK_TIME]).rowcount:
        return store(db, key, request, charge(db, request))
    return stored(db, key, request) or (500 if "says-500" in QUIRKS else 409, "in progress")


def store_run(db, key, request):
    if not db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?, '{}', 0)", [key, request]).rowcount:
        return stored(db, key, request)
    sum(range(300_000))
    if "then-forgets" in QUIRKS:
        db.execute("DELETE FROM keys WHERE key = ?", [key])
        return store(db, key, request, charge(db, request))
    charge(db, request)
    return 201, "{}"


def never_again(db, key, request):
    if db.execute("INSERT OR IGNORE INTO keys (key) VALUES (?)", [key]).rowcount:
        return store(db, key, request, charge(db, request))
    return stored(db, key, request) or (410, "it may have been done")


def resumes(db, key, request):
    """Record the request first, so that the next start can finish it in the background."""
    if not db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?, NULL, 0)", [key, request]).rowcount:
        if "at-a-retry" in QUIRKS and unfinished:
            resume([unfinished.pop()])
            return 409, "in progress"
        return stored(db, key, request) or (409, "in progress")
    sum(range(300_000))
    return (atomic if "atomically" in QUIRKS else look_run_store)(db, key, request)


def resume(unfinished):
    with connect() as db:
        for key, request in unfinished:
            (atomic if "atomically" in QUIRKS else look_run_store)(db, key, request)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1" if "chunked" in QUIRKS else "HTTP/1.0"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        caller = self.headers["Authorization"]
        if self.path == "/moved":
            self.answer(307, "", Location=os.environ["ELSEWHERE"])
        elif not self.path.startswith("/pay"):
            self.answer(404, "no such page")
        elif "login" in QUIRKS and caller not in ("Bearer of-alice", "Bearer of-bob"):
            print("refused", caller, flush=True)
            self.answer(401, f"who is {caller}?")
        elif "two-prices" in QUIRKS and json.loads(body) not in ({"cents": 5}, {"cents": 50}):
            self.answer(422, "no such price")
        else:
            request = body if "any-caller" in QUIRKS else f"{caller} {body}"
            with connect() as db:
                status, answer = globals()[GUARD](db, self.headers["Idempotency-Key"], request)
                self.answer(status, answer)
                if (GUARD, status) == ("accepts_first", 202):
                    sum(range(1_000_000))
                    charge(db, request)

    def do_GET(self):
        with connect() as db:
            self.answer(200, str(db.execute("SELECT count(*) FROM charges").fetchone()[0]))

    def answer(self, status, body, **headers):
        self.send_response(status)
        if "says-wait" in QUIRKS:
            self.send_header("Retry-After", 600)
        content = (body + f" at {time.time()}" * ("stamps" in QUIRKS)).encode()
        if "huge" in QUIRKS:
            content += b" " * 5_000_000
        if "gzip" in QUIRKS:
            content = gzip.compress(content, 1, mtime=time.monotonic_ns() % 2**32)
            headers["Content-Encoding"] = "gzip"
        if "chunked" in QUIRKS:
            content = b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content)
            headers["Transfer-Encoding"] = "chunked"
        else:
            headers["Content-Length"] = len(content)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


with open("pids", "a+") as pids:
    print(os.getpid(), file=pids)
    pids.seek(0)
    if "third-start-fails" in QUIRKS and len(pids.readlines()) == 3:
        sys.exit("the port is in use")
with connect() as db:
    db.executescript(SCHEMA + "DELETE FROM charges;" * ("resets" in QUIRKS))
    if GUARD == "resumes":
        unfinished = db.execute("SELECT key, request FROM keys WHERE response IS NULL").fetchall()
        threading.Timer(float(QUIRKS[0]), resume, [unfinished]).start()
for _ in range(40 * ("idle-threads" in QUIRKS)):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
kind = socketserver.ForkingTCPServer if "forks" in QUIRKS else socketserver.ThreadingTCPServer
kind.allow_reuse_address = True
kind(("127.0.0.1", int(PORT)), Handler).serve_forever()
