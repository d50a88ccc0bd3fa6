"""Rows, writes and races that several of these tests use."""

import pytest

from onceward.versions import StateMachine, insert_once, update_versioned
from tests.support import processes
from tests.support.tables import ACCOUNTS, ORDERS, engine_for

SNAPSHOT = "postgresql REPEATABLE READ"
SETUPS = ["sqlite", "postgresql", SNAPSHOT, "mysql", "mysql READ COMMITTED"]
MOVES = {"CREATED": ["PAID", "CANCELLED"], "PAID": ["SHIPPED"]}
FLOW = StateMachine(ORDERS.c.status, MOVES)
ORDER, ACCOUNT = {"order_id": "O-1"}, {"id": 1}


def only(*setups):
    return pytest.mark.parametrize("setup", setups, indirect=True)


def put(engine, table, **values):
    with engine.begin() as db:
        assert insert_once(db, table, values)


def race(setup, work, count):
    """Runs `work(engine, number)` in that many processes at once, and gives their results."""
    return processes.together(_with_engine, count, setup[1], work)


def _with_engine(number, start, recipe, work):
    engine = engine_for(*recipe)
    engine.connect().close()
    start()
    return work(engine, number)


class Overdrawn(Exception):
    pass


def debit(row):
    if row.balance < 1:
        raise Overdrawn
    return {"balance": row.balance - 1}


def interfering(engine, seen, times):
    def change(row):
        seen.append(row.version)
        if len(seen) <= times:
            update_versioned(engine, ACCOUNTS, ACCOUNT, debit)
        return debit(row)

    return change
