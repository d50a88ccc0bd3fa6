"""The round trips to the database that a guard adds to a one-row debit, counted by a relay."""

import contextlib

import sqlalchemy as sa

from benchmarks import debits
from benchmarks.figures import Figure
from tests.support.relay import Relay
from tests.support.servers import MariaDb, Postgres

TITLE = "Round trips of a guarded debit"
CALLS = 20
# How many may be added, on PostgreSQL and on MariaDB.
CASES = {
    "fastapi": ("A FastAPI request whose handler commits", 1, 4),
    "django_request": ("A Django request whose view has an `atomic()` block", 1, 4),
    "session": ("`@atomic`", 1, 4),
    "after_a_read": ("`@atomic` after a read", 2, 4),
    "django": ("`onceward.django.atomic`", 1, 4),
}


def count(url):
    """Give each case's title, its round trips without and with the guard, and the most to add."""
    debits.prepare(url).dispose()
    port = sa.make_url(url).port
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(Relay(port))
        cases = debits.Debits(url.replace(f":{port}", f":{relay.port}"), stack)

        def of(make_debits):
            make_debits(10)  # so that the connections are open, and the statements prepared
            before = list(relay.round_trips)
            make_debits(CALLS)
            # Of the busiest connection, since a sweep may be at work on another.
            return max(b - a for a, b in zip(before, relay.round_trips, strict=False)) // CALLS

        for name, (title, *most) in CASES.items():
            yield title, *map(of, getattr(cases, name)()), most[url.startswith("mysql")]


def figures():
    for name, kind in (("PostgreSQL", Postgres), ("MariaDB", MariaDb)):
        with kind() as server, server.empty() as url:
            for title, unguarded, guarded, _ in count(url):
                yield Figure(f"{title}, {name}", guarded, "no guard", unguarded, is_cost=True)
