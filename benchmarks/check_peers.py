"""The verdicts of `onceward check` on one endpoint behind each guard. Each gets one run."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psycopg

from benchmarks.figures import print_row
from onceward.check.report import CASES
from tests.support.servers import Postgres, Redis, free_port, program

ROOT = Path(__file__).parent.parent
ASGI = "uvicorn --factory benchmarks.checked_shops:{shop} --port {port} --no-access-log"
WSGI = "gunicorn 'benchmarks.checked_shops:{shop}()' --bind 127.0.0.1:{port} --threads 5"
# Each function of checked_shops, with its package, what sets it apart, and its server.
SHOPS = {
    "onceward_atomic": ("onceward", "atomic", ASGI),
    "onceward_django": ("onceward", "atomic, Django", WSGI),
    "onceward_leased": ("onceward", "leased", ASGI),
    "dbos": ("dbos", "", ASGI),
    "idemkit": ("idemkit", "", ASGI),
    "asgi_idempotency_header": ("asgi-idempotency-header", "", ASGI),
    "fastapi_idempotency_key_on_redis": ("fastapi-idempotency-key", "Redis", ASGI),
    "fastapi_idempotency_key_on_sqlite": ("fastapi-idempotency-key", "SQLite", ASGI),
    "django_idempotency_key": ("django-idempotency-key", "", WSGI),
    "no_guard": ("", "no guard", ASGI),
}


def check(shop, server, database, redis):
    port = free_port()
    count = program("psql"), "-XAt", database, "-c", "SELECT count(*) FROM charges"
    command = [
        *(sys.executable, "-m", "onceward", "check", f"http://127.0.0.1:{port}/pay", "--json"),
        *("--start", f"{shlex.quote(sys.executable)} -m {server.format(shop=shop, port=port)}"),
        *("--count", shlex.join(count), "--data", '{"cents": 4200}'),
        *("--header", "Authorization: Bearer alice", "--other-header", "Authorization: Bearer bob"),
    ]
    paths = os.pathsep.join([str(ROOT), str(ROOT / "src")])
    env = os.environ | {"SHOP_DATABASE": database, "SHOP_REDIS": redis, "PYTHONPATH": paths}
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert ran.stdout, ran.stderr
    return json.loads(ran.stdout)


def table(shops):
    """Print a row for each guard, and then what happened in each case that was not ok."""
    print_row("Guard", *(f"`{case}`" for case in CASES), "Outcome", "Seconds")
    print_row(*["---"] * (len(CASES) + 2), "---:")
    notes = []
    with Postgres() as postgres, Redis() as redis:
        for shop in shops:
            package, variant, server = SHOPS[shop]
            name = ", ".join(filter(None, [package and f"{package} {version(package)}", variant]))
            redis.client.flushall()
            with postgres.empty() as database:
                with psycopg.connect(database) as db:
                    db.execute("CREATE TABLE charges (id serial PRIMARY KEY, cents int)")
                report = check(shop, server, database, redis.url)
            verdicts = [case["verdict"] for case in report["cases"]]
            print_row(name, *verdicts, report["outcome"], f"{report['seconds']:.0f}")
            notes += [
                f"- {name}, `{case['case']}`: {case['detail']}"
                for case in report["cases"]
                if case["verdict"] != "ok" or case["case"] == "kill-after"
            ]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    table(sys.argv[1:] or SHOPS)
