"""A one-row debit on PostgreSQL with and without its guard: commits a second, median of rounds."""

import contextlib
import time

import sqlalchemy as sa

from benchmarks import debits
from benchmarks.figures import Figure
from benchmarks.harness import Samples
from tests.support import processes
from tests.support.relay import Relay
from tests.support.servers import Postgres

TITLE = "A debit on PostgreSQL, commits a second"
ROUNDS = 15
CALLS = {0: 60, 0.001: 10}  # in each round, by the relay's delay
CASES = {
    "session": ("`@atomic` on a Session", 0.75),
    "connection": ("`@atomic` on a Connection", 0.75),
    "after_a_read": ("`@atomic` after a read", 0.75),
    "async_session": ("`@atomic` on an AsyncSession", 0.75),
    "async_session_on_asyncpg": ("`@atomic` on an AsyncSession over asyncpg", None),
    "django": ("`onceward.django.atomic`", 0.75),
    "psycopg3": ("`@atomic` on psycopg 3", None),
    "async_psycopg": ("`@atomic` on psycopg 3, async", None),
    "psycopg2": ("`@atomic` on psycopg 2", None),
    "asyncpg": ("`@atomic` on asyncpg", None),
    "fastapi": ("Atomic FastAPI request, `def`", 0.7),
    "async_fastapi": ("Atomic FastAPI request, `async def`", 0.7),
    "django_request": ("Atomic Django request", 0.7),
}


def relay_until_killed(port, delay, pipe):
    with Relay(port, delay) as relay:
        pipe.send(relay.port)
        pipe.recv()


def measure(url, delay, names=tuple(CASES)):
    with contextlib.ExitStack() as stack:
        if delay:  # in a process of its own, so that it takes no turns at the interpreter
            port, (ours, theirs) = sa.make_url(url).port, processes.CONTEXT.Pipe()
            stack.enter_context(processes.child(relay_until_killed, port, delay, theirs))
            url = url.replace(f":{port}", f":{ours.recv()}")
        cases, samples = debits.Debits(url, stack), Samples()
        for name in names:
            pair = getattr(cases, name)()
            for round_ in range(-1, ROUNDS):
                for is_guarded, make_debits in enumerate(pair):
                    began = time.perf_counter()
                    make_debits(CALLS[delay])
                    if round_ >= 0:
                        rate = CALLS[delay] / (time.perf_counter() - began)
                        samples.add(name, is_guarded, value=rate)
            yield name, samples.median(name, False), samples.median(name, True)


def figures():
    with Postgres(durable=True) as server, server.empty() as url:
        engine = debits.prepare(url)
        for delay in CALLS:
            for name, unguarded, guarded in measure(url, delay):
                title, target = CASES[name]
                title += ", 1 ms away" * bool(delay)
                yield Figure(
                    title, guarded, "no guard", unguarded, target=None if delay else target
                )
        with engine.connect() as db:
            expected = 2 * len(CASES) * (ROUNDS + 1) * sum(CALLS.values())
            assert db.scalar(sa.select(debits.ACCOUNTS.c.balance)) == -expected
        engine.dispose()
