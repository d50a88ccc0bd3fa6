"""The simulated process of one `with crash:` block: where it dies, and what it holds by then.

A crash is an exception that no `except Exception` catches. From then until the end of the block,
the process is dead, and `points.py` keeps its writes from the stores.
"""

import contextlib
import contextvars
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from onceward.keys.leased import LeasedClaim
from onceward.keys.lifecycle import Event
from onceward.keys.records import Command
from onceward.runtime import background
from onceward.runtime.flow import Flow, restore, run
from onceward.storage import fixtures
from onceward.storage.sql import batches, guards
from onceward.storage.sql.adapters.bridge import PlainTransaction
from onceward.storage.sql.adapters.sqlalchemy import SqlAlchemyTransaction
from onceward.storage.sql.transactions import CallerTransaction
from onceward.workflows.claims import CallClaim

logger = logging.getLogger("onceward.testing")

RUN_OUT = -0.001
"""A lease of so many seconds has just ended."""

# This is no context variable, since a process dies with all of its threads.
running: list["Process"] = []
_is_exempt = contextvars.ContextVar("onceward_no_points", default=False)


class Crashed(BaseException):
    """Unwinds the code that a simulated crash has ended."""


class Point(NamedTuple):
    """Points go by name, since a first call may make commits that later ones do not."""

    name: str
    number: int

    def __str__(self) -> str:
        return self.name + f" (number {self.number})" * (self.number > 1)


def current() -> "Process | None":
    return None if _is_exempt.get() else next(iter(running), None)


@contextlib.contextmanager
def no_points() -> Iterator[None]:
    """Run the block as if it were outside the process."""
    token = _is_exempt.set(True)
    try:
        yield
    finally:
        restore(token)


class Process:
    def __init__(self, tried: set[Point]) -> None:
        """It dies at the first point that is not in `tried`, and adds that."""
        self._tried = tried
        self._passed: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.died_at: Point | None = None
        self.has_begun_work = False
        """Whether it has claimed a key or called a handler, and not only met a duplicate."""
        self.claims: dict[LeasedClaim, Command] = {}
        """Each leased claim that it has tried, and the command that ends its lease."""
        self._ended: set[LeasedClaim] = set()
        self._transactions: dict[object, CallerTransaction] = {}

    @property
    def has_met_a_guard(self) -> bool:
        return bool(self._passed)

    def is_dead_at(self, name: str) -> bool:
        """Pass a point where nothing may be raised. A later point must raise instead."""
        with self._lock:
            if not self.died_at:
                self._passed[name] += 1
                if (point := Point(name, self._passed[name])) not in self._tried:
                    self._tried.add(point)
                    self.died_at = point
                    logger.warning("Crashing %s", point)  # which a failed test then shows
            return bool(self.died_at)

    def reach(self, name: str) -> None:
        """Pass a point, and raise if the process dies here or has died."""
        self.is_dead_at(name)
        self.require_alive()

    def require_alive(self) -> None:
        if self.died_at:
            raise Crashed(str(self.died_at))

    def note_claim(self, claim: LeasedClaim, command: Command) -> None:
        # It changes only a record that is running and still has this token.
        self.claims[claim] = msgspec.structs.replace(command, event=Event.RENEW, lease=RUN_OUT)

    def note_transaction(self, db: CallerTransaction) -> None:
        """Have a crash roll back one of the application's transactions."""
        if not guards.open_guards():
            self._transactions.setdefault(getattr(db, "blocking", db), db)

    def end_what_needs_the_loop(self) -> Flow[None]:
        """Call this while the crash unwinds, since the end of the block cannot await."""
        yield from self._roll_back_callers()
        for claim, ending in [*self.claims.items()]:
            store = claim._records.store
            if store.kind == "redis" and store.needs_loop and background.is_on_a_loop():
                self._drop(claim)
                yield from claim._records.apply(ending)
                self._ended.add(claim)

    def _roll_back_callers(self) -> Flow[None]:
        """End their transactions as the server would, since the test may go on using a `db`."""
        for handle, db in [*self._transactions.items()]:
            # This fails inside a guard, and for an async db in blocking code: a later try works.
            with contextlib.suppress(Exception):
                yield db.step(roll_back, db)
                del self._transactions[handle]

    def leave_store_as_if_killed(self) -> None:
        """End what the unwinding has left: transactions first, which may have SQLite's lock."""
        self._transactions = {k: db for k, db in self._transactions.items() if not db.is_async}
        run(self._roll_back_callers())
        for claim, ending in self.claims.items():
            self._drop(claim)
            # The lease of a workflow's call has ended with that of its run.
            if not (claim in self._ended or isinstance(claim, CallClaim)):
                _apply_from_anywhere(claim, ending)

    def _drop(self, claim: LeasedClaim) -> None:
        if renewer := getattr(claim, "_renewer", None):
            renewer.drop(self.claims[claim].token)


def _apply_from_anywhere(claim: LeasedClaim, command: Command) -> None:
    records = claim._records
    if getattr(records.store, "in_memory", False):
        run(records.apply(command))
    else:
        run(records.apply_blocking(command, lambda _: None))


def roll_back(db: CallerTransaction) -> None:
    """Roll back, but never the transaction of the test's fixture."""
    if isinstance(db, PlainTransaction):
        if guards.guards_on(db.driver):
            raise RuntimeError("a guarded call is still running there")
        # The driver, or a block of the test's, believes that a transaction is open.
        batches.send(db.connection(), ["ROLLBACK AND CHAIN"] * db.is_open())
    elif isinstance(db, SqlAlchemyTransaction):
        bind = db.session.bind if db.session else db.blocking
        is_tests = any(bind is each.bind for each in fixtures.joined) or bool(db.session)
        if not (isinstance(bind, Connection) and is_tests) or (db.session and _has_own(db)):
            db.rollback()


def _has_own(db: SqlAlchemyTransaction) -> bool:
    """Whether a session that is bound to a connection has its own transaction or savepoint."""
    assert db.session
    bind, mode = db.session.bind, db.session.join_transaction_mode
    assert isinstance(bind, Connection)
    return mode in ("create_savepoint", "control_fully") or bind.in_nested_transaction()
