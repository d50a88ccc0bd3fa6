"""Where a workflow's transactions come from, and how its write steps get into them."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from onceward.errors import ConfigurationError
from onceward.runtime.flow import Flow, arun, run
from onceward.storage import fixtures
from onceward.storage.fixture_transactions import FixtureTransaction, maker_in
from onceward.storage.fixtures import Fixture
from onceward.storage.registry import StoreLike
from onceward.storage.sessionmakers import Maker, maker_for, store_with
from onceward.storage.sql import schema
from onceward.storage.sql.adapters.sqlalchemy import PooledTransaction, SqlAlchemyTransaction
from onceward.storage.sql.sessions import JoinedSession
from onceward.storage.sql.store import PoolKind, SqlStore
from onceward.storage.sql.transactions import CallerTransaction, OwnTransaction
from onceward.workflows import mapped

Write = Callable[[CallerTransaction, tuple[Any, ...], dict[str, Any]], Flow[Any]]
"""Runs a write step in this transaction, and calls its function with these arguments."""


class Database:
    """A database that is reached through SQLAlchemy. Django's ORM has a subclass."""

    leading_arguments = 1
    """How many arguments a write gets before its own."""

    def __init__(self, store: "StoreLike | None", maker: Maker | None, *, is_async: bool) -> None:
        self._given, self._maker = store, maker
        self.is_async = is_async
        """Whether the flows of its runs are awaited."""

    @property
    def store(self) -> SqlStore:
        return self._opened[0]

    def new_transaction(self) -> OwnTransaction:
        if fixture := self._fixture():
            return FixtureTransaction(fixture, "a workflow", queues=False)
        return PooledTransaction(self.store, "a workflow", schema.RUNS, kind=PoolKind.RUNS)

    def drive(self, flow: Flow[Any]) -> Any:
        """Run a flow for the user's code, or return an awaitable if that code is async."""
        return arun(flow) if self.is_async else run(flow)

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Make a user's function fit to be called from a flow."""
        return function

    def is_in_a_test_case(self) -> bool:
        """Whether nothing really commits, so that a run can share its caller's transaction."""
        return self._fixture() is not None

    def adapt_write(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Under `async def`, a write that is no `async def` gets the session's blocking face."""
        if not self.is_async or _is_awaited(function):
            return self.adapt(function)

        async def blocking(db: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = await db.run_sync(lambda session: function(session, *args, **kwargs))
            if inspect.iscoroutine(result) and getattr(function, "__name__", "") == "<lambda>":
                result.close()  # it only passes its arguments on to an async def
                return await function(db, *args, **kwargs)
            return result

        return blocking

    def own_connection(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which a run does not share a transaction with its caller."""
        return contextlib.nullcontext()

    def check_caller(self) -> None:
        """Raise if the run is started inside a transaction that no guard watches."""

    def check_no_block(self, own: OwnTransaction | None) -> None:
        """Raise if the body has opened a transaction of its own around a step."""

    def leave_thread(self) -> None:
        """Close what a run has opened in one of the finisher's threads."""

    def write(
        self, own: OwnTransaction, work: Write, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Flow[Any]:
        """Give the step a session of its own, so that its result is the same as in a replay."""
        make = self._opened[1]
        if fixture := self._fixture():
            make = maker_in(fixture, make, self.is_async)
        given = make(join_transaction_mode="rollback_only", close_resets_only=False)
        db = SqlAlchemyTransaction(given)
        session = db.session
        assert session
        JoinedSession(session, own.db.connection(), own.db.hooks).hold_back_hooks()

        def end() -> None:
            session.expire_on_commit = False
            session.commit()  # which leaves our transaction open
            session.close()

        try:
            if mapped.has_rows((args, kwargs)):
                reload = functools.partial(mapped.from_session, session)
                args, kwargs = yield db.step(mapped.reloaded, (args, kwargs), reload)
            result = yield from work(db, (given, *args), kwargs)
        except Exception:
            yield db.step(session.close)
            raise
        yield db.step(end)
        return result

    def _fixture(self) -> Fixture | None:
        fixture = fixtures.current(self._maker)
        if fixture and fixture.bind.dialect.is_async != self.is_async:
            raise ConfigurationError(
                "a workflow joins the test's transaction, so it and the test's connection must "
                "both be async, or both be sync"
            )
        return fixture

    @functools.cached_property
    def _opened(self) -> tuple[SqlStore, Callable[..., Any]]:
        """The store is opened at the first run, when its variable or its application exists."""
        store = store_with(self._maker, self._given)
        if not isinstance(store, SqlStore):
            raise ConfigurationError(
                "a workflow commits its steps with your writes, which Redis cannot join: give it "
                "your SQL database"
            )
        if store.is_async != self.is_async:
            if store.is_users_engine or store.in_memory:
                kind, engine = ("an async", "AsyncEngine") if self.is_async else ("a", "Engine")
                raise ConfigurationError(f"give {kind} def workflow an {engine} or a URL")
            store = store.with_driver(is_async=self.is_async)
        return store, maker_for(store, self._maker)


def _is_awaited(function: Any) -> bool:
    """Whether it is an `async def`, perhaps in a partial, a decorator or an object."""
    inner = inspect.unwrap(getattr(function, "func", function))
    return any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__)))
