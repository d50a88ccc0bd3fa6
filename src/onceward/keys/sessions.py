"""The SQLAlchemy session of a request under `atomic=True`, with a key or without, or of a task."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import exc
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError, OutsideAttempt, TransactionMisuse
from onceward.keys.atomic_claims import JoinedClaim
from onceward.keys.identity import Identity
from onceward.keys.policy import Policy
from onceward.runtime.flow import Flow, restore
from onceward.storage import fixtures
from onceward.storage.fixture_transactions import FixtureTransaction, maker_in
from onceward.storage.fixtures import Fixture
from onceward.storage.flask_sessions import (
    FlaskSessions,
    SharedSession,
    app_context,
    engine_of,
    is_extension,
)
from onceward.storage.sessionmakers import Maker, maker_for, store_with
from onceward.storage.sql import dialects, django_connections, guards
from onceward.storage.sql.adapters import sqlalchemy as adapter
from onceward.storage.sql.guards import GuardedTransaction
from onceward.storage.sql.hooks import Callback
from onceward.storage.sql.sessions import JoinedSession, commits_of, has_changes
from onceward.storage.sql.store import SqlStore
from onceward.storage.sql.transactions import CallerTransaction, OwnTransaction

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_KEY_IS_FREE = (
    "this request or task has freed its key, and committed nothing. What its session wrote now "
    "would be written a second time by the retry. Make a write that may repeat on another "
    "connection, inside `with onceward.outside():`"
)
_NO_CONTEXT = contextlib.nullcontext()

_current: contextvars.ContextVar["HandlerSession | None"]
_current = contextvars.ContextVar("onceward_session")


def current_session() -> Any:
    """Return the Session of this request or task, or an AsyncSession if its engine is async."""
    if session := _current.get(None):
        return session.get()
    where = "a request under the ASGI or WSGI middleware with atomic=True, or in an AtomicTask"
    if django_connections.is_in_use():
        raise OutsideAttempt(
            "Django needs no current_session(): write through the ORM, which is in the key's "
            "transaction under ATOMIC and in a task. Where a function takes a db, give it "
            f"django.db.connection. SQLAlchemy gets a session in {where} that has a store"
        )
    raise OutsideAttempt(f"current_session() works only in {where}")


def of_this_handler() -> "HandlerSession | None":
    """Return what gives `current_session()`, unless there is none or it has freed its key."""
    session = _current.get(None)
    return session if session and not session.is_retired else None


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Run the block as if no request or task were around it."""
    token = _current.set(None)
    try:
        yield
    finally:
        restore(token)


class Sessions:
    """Where the sessions of a middleware or a task come from."""

    def __init__(self, store: Any, maker: Maker | None, owner: str, flask_app: Any = None) -> None:
        """`owner` is what errors call the feature that needs them.

        `store` may be Flask-SQLAlchemy's `db`, whose `db.session` is then the handler's session.
        """
        self._owner, self._is_testing = owner, fixtures.is_testing()
        self._given = maker, store
        self.flask = flask = FlaskSessions.of(store, maker, flask_app)
        if flask and is_extension(store):
            store, maker = engine_of(store, flask.app), flask.maker
        if fixture := fixtures.in_transaction(store):
            store = fixture.bind.engine
        opened = store_with(maker, store)
        if not isinstance(opened, SqlStore):
            raise ConfigurationError(
                f"{owner} keeps the key in the transaction of the handler's writes, which Redis "
                "cannot join: give the handler's SQL database as the store, or use leased mode"
            )
        self.store, self.make = opened, maker_for(opened, maker)

    def fixture(self) -> Fixture | None:
        """Return where the running test has handlers write, if it has put that elsewhere."""
        if not self._is_testing:
            return fixtures.current()
        maker, store = self._given
        if self.flask and is_extension(store):  # a test puts its connection in `db.engines`
            store = engine_of(store, self.flask.app)
        return fixtures.current(maker, store)

    def new_transaction(self, fixture: Fixture | None, *, in_place: bool) -> OwnTransaction:
        if fixture:
            return FixtureTransaction(fixture, self._owner)
        return adapter.PooledTransaction(self.store, self._owner, in_place=in_place)

    def app_context(self) -> contextlib.AbstractContextManager[None]:
        """Provide the context that Flask-SQLAlchemy's `db.session` needs, if `db` is the store."""
        return app_context(self.flask and self.flask.app)

    def for_request(self, method: str) -> "HandlerSession":
        return HandlerSession(self, is_safe=method.upper() in _SAFE_METHODS)


class HandlerSession:
    """Makes the session when it is first asked for, and settles what the handler leaves in it."""

    def __init__(
        self, sessions: Sessions, *, is_safe: bool = False, in_place: bool = False
    ) -> None:
        """`is_safe` says that the handler is meant only to read, as in a GET.

        `in_place` is for a handler that no client waits for, and so needs no time-outs of ours.
        """
        self._sessions, self._is_safe = sessions, is_safe
        self._fixture = fixture = sessions.fixture()
        self.new_transaction = functools.partial(
            sessions.new_transaction, fixture, in_place=in_place
        )
        self._engine = sessions.store.engine
        self._shared = SharedSession(sessions.flask, self) if sessions.flask else None
        self._lock = threading.Lock()
        self._given: Any = None
        self._db: adapter.SqlAlchemyTransaction | None = None
        self.guard: GuardedTransaction | None = None
        self._joined: JoinedSession | None = None
        self.is_retired = self._has_answered = self._was_settled = False
        self.session: Session | None = None
        self.last_writes: list[Callable[[CallerTransaction], None]] = []
        """Writes that commit with the key, whatever the session does. They run at the end."""

    def __enter__(self) -> None:
        self._tokens = _current.set(self), guards.request_on_commit.set(self.on_commit)
        if self._fixture:
            self._fixture_token = fixtures.of_request.set(self._fixture)
        if self._shared:
            self._shared.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._shared:
            self._shared.__exit__()
        if self._fixture:
            restore(self._fixture_token)
        restore(self._tokens[1])
        restore(self._tokens[0])

    def get(self) -> Any:
        with self._lock:
            if self._given is None:
                self._make()
            return self._given

    def transaction(self) -> CallerTransaction:
        return adapter.SqlAlchemyTransaction(self.get())

    @property
    def has_uncommitted_writes(self) -> bool:
        session = self.session
        return bool(
            session and (has_changes(session) or commits_of(session).open_writes.has_written)
        )

    @property
    def would_hold_writes(self) -> bool:
        """Whether it holds writes, or would if its request had a key and so committed only once."""
        has_committed = self.session and commits_of(self.session).has_committed_writes
        return self.has_uncommitted_writes or bool(has_committed and self.could_be_guarded)

    @property
    def could_be_guarded(self) -> bool:
        """Whether this code would run in a guarded transaction if its request had a key."""
        is_in_a_hook = self.session and commits_of(self.session).is_notifying
        return not (self._is_safe or self._has_answered or is_in_a_hook)

    @property
    def has_hooks(self) -> bool:
        in_session = self.session and commits_of(self.session).has_callbacks
        return bool(in_session or (self.guard and self.guard.db.hooks_in_use()))

    def on_commit(self, callback: Callback) -> None:
        self.get()
        assert self.session
        commits_of(self.session).add(callback)

    def join(self, guard: GuardedTransaction) -> None:
        """From now on it works in the key's transaction."""
        self.guard, guard.on_commit = guard, self.on_commit
        if self._fixture and self._fixture.session:  # which the handler gets without asking us
            self.get()

    def leave(self) -> None:
        """From now on it is an ordinary session."""
        with self._lock:
            self.guard, self._has_answered = None, True
            if self._joined:
                self._joined.leave()
            self._return_tests_session()

    def retire(self) -> None:
        """From now on it refuses to work."""
        with self._lock:
            self.is_retired = True
            self._return_tests_session()
            if self._joined:
                self._joined.retire(_KEY_IS_FREE)

    def discard(self) -> None:
        """Close it after the key's transaction has been rolled back. This does no I/O."""
        self._return_tests_session()
        if self.session:
            with contextlib.suppress(exc.SQLAlchemyError):
                self.session.close()

    @property
    def is_in_use(self) -> bool:
        session = self.session
        return bool(session and (session.in_transaction() or commits_of(session).has_callbacks))

    def settle(self, has_succeeded: bool) -> None:
        """Commit or roll back what the handler has left open. This blocks."""
        if self._shared:
            self._shared.discard_uncommitted()
        if not (self.is_in_use and (session := self.session)):
            return
        commits = commits_of(session)
        is_changed = self.has_uncommitted_writes
        has_effect = is_changed or commits.open_writes.may_have_written or commits.has_callbacks
        if not has_succeeded or (self._is_safe and has_effect):
            session.rollback()
        elif is_changed and commits.has_committed:
            session.rollback()
            raise TransactionMisuse(
                "the handler committed its session, and then changed more without a commit. "
                "Neither keeping nor dropping those changes is safe: call commit() or rollback()"
            )
        elif is_changed and dialects.is_aborted(session.connection()):
            session.rollback()
            raise TransactionMisuse(
                "the handler ended with success, but it had caught a database error that broke its "
                "transaction, so its changes cannot be committed. Put the statement that may fail "
                "in its own `with session.begin_nested():`"
            )
        else:  # with nothing to keep, this still frees the connection and spares loaded objects
            is_repeat = commits.has_committed or (self._was_settled and not has_effect)
            self._was_settled = True
            commits.commit_for_the_handler(quietly=self._is_safe or is_repeat)

    def end(self, status: int) -> Flow[None]:
        """In a request without a key, do `settle`."""
        self._has_answered = True
        if self._db and self.is_in_use:
            with self.app_context():
                yield self._db.step(self.settle, status < 400)

    def app_context(self) -> contextlib.AbstractContextManager[None]:
        """Under Flask-SQLAlchemy, give the commit and its hooks the context that they expect."""
        return self._shared.app_context() if self._shared else _NO_CONTEXT

    def close(self) -> Flow[None]:
        if self._db and self.session and self.is_in_use and not self.is_retired:
            yield self._db.step(self.session.close)

    def _return_tests_session(self) -> None:
        """The test goes on with its own session, so that is neither closed nor retired."""
        if self._fixture and self._given is self._fixture.session:
            self._given = self._db = self.session = self._joined = None

    def _make(self) -> None:
        sessions, fixture = self._sessions, self._fixture
        if not fixture:
            self._given = sessions.make()
        elif fixture.session and self.guard and not self.is_retired:
            self._given = fixture.session
        else:
            self._given = maker_in(fixture, sessions.make, sessions.store.is_async)()
        self._db = adapter.SqlAlchemyTransaction(self._given)
        session = self.session = self._db.session
        assert session
        session.bind = session.bind or self._engine
        commits_of(session)
        if guard := self.guard:
            guard.db.session = session
            # So that the handler's commit() and rollback() end only a savepoint.
            session.join_transaction_mode = "create_savepoint"
            self._joined = JoinedSession(session, guard.connection, guard.db.hooks)
            self._joined.hold_back_hooks()
            if self.is_retired:
                self._joined.retire(_KEY_IS_FREE)


class SessionClaim(JoinedClaim):
    """An attempt whose handler writes through `current_session()`."""

    _savepoint_names = ("onceward_handler",)

    def __init__(
        self, session: HandlerSession, policy: Policy, identity: Identity, owner: str
    ) -> None:
        super().__init__(session.new_transaction, policy, identity, owner)
        self._session = session

    def has_written(self) -> bool:
        session = self._session.session
        has_committed = session and commits_of(session).has_committed_writes
        return bool(has_committed or self._session.last_writes)

    def not_done(self) -> Flow[None]:
        yield from super().not_done()
        self._session.discard()

    def raised(self, error: BaseException) -> Flow[None]:
        # A background task or a late handler must not write what the retry will write too.
        self._session.retire()
        return super().raised(error)

    def abandon(self) -> Flow[bool]:
        self._session.retire()
        if has_ended := (yield from super().abandon()):
            self._session.discard()
        return has_ended

    def done(self, result: bytes) -> Flow[None]:
        with self._session.app_context():
            yield from super().done(result)

    def close(self) -> Flow[None]:
        return self._session.close()

    def _join(self, guard: GuardedTransaction) -> None:
        adapter.lend(guard.connection, self._savepoints[0], standing=True)
        self._session.join(guard)

    def _scope(self) -> HandlerSession:
        return self._session

    def _has_work_left(self) -> bool:
        session = self._session.session
        return bool(self.has_succeeded and session and has_changes(session))

    def _finish_work(self) -> None:
        self._savepoints[0].is_last = True
        self._session.settle(self.has_succeeded)
        for write in self._session.last_writes:
            write(adapter.SqlAlchemyTransaction(self._own.db.connection()))

    def _after_commit(self) -> None:
        self._session.leave()
