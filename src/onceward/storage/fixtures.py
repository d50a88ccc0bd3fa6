"""Finds the transaction that a user's test will roll back, so that keys are rolled back with it.

Atomic keys go into that transaction, through `fixture_transactions.py`. A leased key must outlast
its handler's rollbacks, so it goes to a database in memory that is emptied after the test. Outside
a test this finds nothing, and loads no SQLAlchemy.
"""

import contextvars
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onceward.runtime.flow import run
from onceward.storage.base import Store
from onceward.storage.sql import django_testing

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

_TEST_RUNNERS = frozenset(("_pytest.config", "_pytest.main", "unittest.main", "unittest.suite"))

of_request: contextvars.ContextVar["Fixture | None"]
of_request = contextvars.ContextVar("onceward_fixture", default=None)
joined: list["Fixture"] = []
"""Those of the open `join_transaction` blocks. They hold for all threads."""

# For each fixture's lifetime, the stand-in for each database.
_memories: weakref.WeakKeyDictionary[object, dict[object, Store]] = weakref.WeakKeyDictionary()
# The lifetime that a test's requests have used, under that test's name. It has one entry at most.
_shown_by_requests: dict[str | None, object] = {}
_spare_memories: list[Store] = []


@dataclass(eq=False)
class Fixture:
    """Where a test has its application write: a connection in a transaction, or an engine."""

    bind: "Connection | Engine"
    session: Any = None
    """The test's own Session or AsyncSession, if its handlers get that one."""
    maker: Any = None
    """The test's own sessionmaker."""
    connection: "Connection | None" = None
    """The connection of our outermost open transaction."""

    @property
    def is_temporary(self) -> bool:
        """Whether nothing that is written there outlasts the tests."""
        from onceward.storage.sql import engines

        return self.bind is not self.bind.engine or engines.is_in_memory(self.bind.engine.url)

    @property
    def lifetime(self) -> object:
        """An object that the next test does not have."""
        return getattr(self.bind, "get_transaction", lambda: None)() or self.bind

    def binding(self, make: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that does as `make` does, and binds the session to this fixture."""

        def make_bound(**options: Any) -> Any:
            given = make(**{"join_transaction_mode": "create_savepoint"} | options)
            getattr(given, "sync_session", given).bind = self.bind
            return given

        return make_bound


def is_testing() -> bool:
    """Whether a test runner is at work. That one is imported shows nothing, as in production."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(top))
    return not _TEST_RUNNERS.isdisjoint(modules) or django_testing.is_testing()


# REST framework imports `django.test` in production too, where each call would walk the stack.
_was_testing = functools.cache(is_testing)


def running_test() -> str | None:
    """Return the name of the running test, which only pytest gives."""
    return os.environ.get("PYTEST_CURRENT_TEST")


def note_request(fixture: Fixture) -> None:
    """Have the test's own leased calls share their keys with this request's from now on."""
    _shown_by_requests.clear()
    if fixture.is_temporary and (test := running_test()):
        _shown_by_requests[test] = fixture.lifetime


def fixture_of(given: Any) -> Fixture | None:
    """Return where a session, a sessionmaker, a connection or an engine of SQLAlchemy's writes."""
    if "sqlalchemy" not in sys.modules:
        return None
    from sqlalchemy import Connection, Engine
    from sqlalchemy.ext.asyncio import (
        AsyncConnection,
        AsyncEngine,
        AsyncSession,
        async_sessionmaker,
    )
    from sqlalchemy.orm import Session, scoped_session, sessionmaker

    session = maker = None
    given = given.session_factory if isinstance(given, scoped_session) else given
    if isinstance(given, Session | AsyncSession):
        session, given = given, given.bind
    elif isinstance(given, sessionmaker | async_sessionmaker):
        maker, given = given, given.kw.get("bind")
    if isinstance(given, AsyncConnection | AsyncEngine):
        given = given.sync_connection if isinstance(given, AsyncConnection) else given.sync_engine
    if isinstance(given, Engine) or (isinstance(given, Connection) and given.in_transaction()):
        return Fixture(given, session, maker)
    return None


def in_transaction(given: Any) -> Fixture | None:
    """Do as `fixture_of` does, but only in a test, and only for a connection's transaction."""
    bind = given.kw.get("bind") if hasattr(given, "kw") else given
    if not (hasattr(bind, "in_transaction") and hasattr(bind, "engine") and is_testing()):
        return None
    return fixture_of(given)


def current(*given: object) -> Fixture | None:
    """Return the running test's fixture, which one of these sessionmakers or stores may show."""
    found = of_request.get() or (joined[-1] if joined else None)
    for each in given:
        found = found or (None if each is None else in_transaction(each))
    return found


def for_leased_keys(store: Store, *given: object, follows_requests: bool = True) -> Store:
    """Return the store that stands in for this one during a test, or else this one."""
    lifetime = None
    if fixture := current(*given):
        lifetime = fixture.lifetime if fixture.is_temporary else None
    elif _shown_by_requests and follows_requests and running_test() in _shown_by_requests:
        lifetime = _shown_by_requests[running_test()]
    elif "django.test" in sys.modules and (_was_testing() or django_testing.is_testing()):
        lifetime = django_testing.test_case_block()
    if lifetime is None or not getattr(lifetime, "is_active", True):
        return store
    memories, database = _memories.setdefault(lifetime, {}), _database_of(store)
    if database not in memories:
        memories[database] = memory = _empty_memory()
        weakref.finalize(lifetime, _spare_memories.append, memory)
    return memories[database]


def _database_of(store: Store) -> object:
    """Return a value that is equal for stores that would share their keys."""
    from onceward.storage.sql import engines
    from onceward.storage.sql.store import SqlStore

    return engines.address_of(store.engine) if isinstance(store, SqlStore) else store.label


def _empty_memory() -> Store:
    """Making the tables takes longer than most tests, so the database of an ended one is used."""
    from onceward.storage.sql import engines
    from onceward.storage.sql.store import SqlStore

    memory = _spare_memories.pop() if _spare_memories else None
    if not isinstance(memory, SqlStore):
        memory = SqlStore(engines.build(engines.parse("sqlite://")), ours=True)
    run(memory.call(lambda connection: connection.exec_driver_sql("DELETE FROM onceward_keys")))
    return memory
