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
    "session": "`@atomic` on a Session",
    "connection": "`@atomic` on a Connection",
    "after_a_read": "`@atomic` after a read",
    "async_session": "`@atomic` on an AsyncSession",
    "async_session_on_asyncpg": "`@atomic` on an AsyncSession over asyncpg",
    "django": "`onceward.django.atomic`",
    "psycopg3": "`@atomic` on psycopg 3",
    "async_psycopg": "`@atomic` on psycopg 3, async",
    "psycopg2": "`@atomic` on psycopg 2",
    "asyncpg": "`@atomic` on asyncpg",
    "fastapi": "Atomic FastAPI request, `def`",
    "async_fastapi": "Atomic FastAPI request, `async def`",
    "django_request": "Atomic Django request",
}


def relay_until_killed(port, delay, pipe):
    with Relay(port, delay) as relay:
        pipe.send(relay.port)
        pipe.recv()


@contextlib.contextmanager
def delayed(url, delay):
    """Give the URL of a relay, in a process of its own so that it takes none of our time."""
    port, (ours, theirs) = sa.make_url(url).port, processes.CONTEXT.Pipe()
    with processes.child(relay_until_killed, port, delay, theirs):
        yield url.replace(f":{port}", f":{ours.recv()}")


def measure(url, delay, names=tuple(CASES)):
    with contextlib.ExitStack() as stack:
        if delay:
            url = stack.enter_context(delayed(url, delay))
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
                title = CASES[name] + ", 1 ms away" * bool(delay)
                yield Figure(title, guarded, "no guard", unguarded)
        with engine.connect() as db:
            expected = 2 * len(CASES) * (ROUNDS + 1) * sum(CALLS.values())
            assert db.scalar(sa.select(debits.ACCOUNTS.c.balance)) == -expected
        engine.dispose()
