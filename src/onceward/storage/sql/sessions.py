"""SQLAlchemy sessions in a guarded transaction: joining one to it, and holding back its hooks."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionEvents, SessionTransaction

from onceward.errors import TransactionMisuse
from onceward.storage.sql import engines, guards, hooks, internals
from onceward.storage.sql.hooks import Callback, Listener, TransactionHooks
from onceward.storage.sql.transactions import run_here
from onceward.storage.sql.writes import TRACKER, WriteTracker

# An attribute of a test's connection: a function that gets each session which begins there.
ON_BEGIN = "onceward_on_begin"
_COMMITS = "onceward_commits"
_EVENTS = [
    name for name in vars(SessionEvents) if name[0] != "_" and hasattr(Session.dispatch, name)
]
_listeners_of = operator.attrgetter(*_EVENTS)


def has_changes(session: Session) -> bool:
    """Whether the session holds changes that it has not flushed."""
    return bool(session.new or session.deleted) or any(map(session.is_modified, session.dirty))


class SessionCommits:
    """Follows one session's commits, and runs what waits for them once the data is committed."""

    def __init__(self, session: Session) -> None:
        self._listeners = internals.intercept(session, "after_commit", self._after_commit)
        # The callbacks of a transaction that is rolled back are never looked up again.
        self._waiting: weakref.WeakKeyDictionary[SessionTransaction, list[Listener]]
        self._waiting = weakref.WeakKeyDictionary()
        self._for_the_next: list[Listener] = []
        self._unwritten: dict[SessionTransaction, list[Callable[[Connection], None]]] | None = None
        self._outer: Callable[[], TransactionHooks | None] = lambda: None
        self._session = weakref.ref(session)
        self.joined: Callable[[], TransactionHooks] | None = None
        """Gives the hooks of our own transaction, while the session works inside that."""
        self._is_quiet = False
        self._after_return: list[Listener] = []
        self.has_committed = self.has_committed_writes = False
        self.is_notifying = False
        """Whether the listeners and callbacks of a commit are running."""
        self.writes = WriteTracker()
        """Those of the session's transaction `tracked`."""
        self.tracked: SessionTransaction | None = None

    @property
    def open_writes(self) -> WriteTracker:
        """Return what the session has written, and has neither committed nor rolled back."""
        session = self._session()
        is_current = session and self.tracked and self.tracked is session.get_transaction()
        return self.writes if is_current else WriteTracker()

    @property
    def has_callbacks(self) -> bool:
        return bool(self._for_the_next or any(self._waiting.values()))

    def add(
        self,
        callback: Callback,
        connection: Connection | None = None,
        hooks_of: Callable[[Connection], TransactionHooks] | None = None,
    ) -> None:
        """With `connection`, it also waits for a transaction there that outlasts the session's."""
        if connection and hooks_of:
            self._outer = functools.partial(_if_open, weakref.ref(connection), hooks_of)
        session = self._session()
        assert session
        if current := _innermost(session):
            self._waiting.setdefault(current, []).append(callback)
            self._watch(session.get_transaction())
        else:
            self._for_the_next.append(callback)

    def write_later(self, write: Callable[[Connection], None]) -> None:
        """Have an async session make this write before its next flush, savepoint or commit."""
        session = self._session()
        assert session
        if self._unwritten is None:
            self._unwritten = {}
            event.listen(session, "before_commit", lambda _: self.write_now())
        current = _innermost(session) or Session.begin(session)
        self._unwritten.setdefault(current, []).append(write)

    def write_now(self, transaction: SessionTransaction | None = None) -> None:
        """Make the writes that wait in this transaction, by default the innermost."""
        if self._unwritten and (session := self._session()):
            transaction = transaction or _innermost(session)
            for write in self._unwritten.pop(transaction, ()) if transaction else ():
                assert transaction
                write(transaction.connection(None))

    def commit_for_the_handler(self, *, quietly: bool) -> None:
        """Commit the session. `quietly` leaves its `after_commit` listeners out."""
        session, had_committed = self._session(), self.has_committed
        assert session
        self._is_quiet = quietly
        try:
            session.commit()
        finally:
            self._is_quiet, self.has_committed = False, had_committed

    def note_begin(self, root: SessionTransaction) -> None:
        if self._for_the_next:
            self._waiting[root], self._for_the_next = self._for_the_next, []
            self._watch(root)

    def _watch(self, root: Any) -> None:
        """SQLAlchemy has no event for when a commit has returned, so wrap this transaction's."""
        if "commit" not in vars(root):
            vars(root)["commit"] = functools.partial(self._commit_and_notify, root.commit)

    def pass_up(self, nested: SessionTransaction) -> None:
        if (callbacks := self._waiting.pop(nested, None)) and (outer := nested.parent):
            while outer.parent and not outer.nested:
                outer = outer.parent
            self._waiting.setdefault(outer, []).extend(callbacks)

    def _after_commit(self, session: Session) -> None:
        if nested := session.get_nested_transaction():
            self.pass_up(nested)
            return self._listeners(session)  # type: ignore[no-any-return]
        root = session.get_transaction()
        assert root
        due = self._waiting.pop(root, [])
        self.has_committed_writes |= self.open_writes.may_have_written or bool(due)
        self.has_committed, self.tracked, self.is_notifying = True, None, True
        try:
            self._notify(session, due)
        finally:
            self.is_notifying = False
        return None

    def _notify(self, session: Session, due: list[Listener]) -> None:
        if self._listeners and not self._is_quiet:
            if self.joined:
                due.insert(0, Callback(functools.partial(self._listeners, session)))
            else:
                self._listeners(session)
        if due and (outer := (self.joined or self._outer)()):
            for callback in due:
                outer.add(callback)
        else:  # in this event, they could not use the session
            self._after_return += due

    def _commit_and_notify(self, commit: Callable[..., None], *args: Any, **options: Any) -> None:
        try:
            commit(*args, **options)
        finally:
            due, self._after_return, self.is_notifying = self._after_return, [], True
            try:
                run_here(hooks.notify(due, committed=True))
            finally:
                self.is_notifying = False


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _if_open(
    connection: "weakref.ref[Connection]", hooks_of: Callable[[Connection], TransactionHooks]
) -> TransactionHooks | None:
    return hooks_of(alive) if (alive := connection()) and alive.in_transaction() else None


def commits_of(session: Session) -> SessionCommits:
    commits: SessionCommits = vars(session).get(_COMMITS) or SessionCommits(session)
    vars(session)[_COMMITS] = commits
    return commits


def flush(session: Session) -> None:
    """Write the session's changes, and what waits for that."""
    session.flush()
    if commits := vars(session).get(_COMMITS):
        commits.write_now()


def commit_quietly(session: Session, nested: SessionTransaction) -> None:
    """End our savepoint without the session's commit events, which SQLAlchemy fires for one."""
    if commits := vars(session).get(_COMMITS):
        commits.pass_up(nested)
    usual = {
        name: internals.intercept(session, name, lambda _: None)
        for name in ("before_commit", "after_commit")
        if internals.listeners_of(session, name)
    }
    try:
        nested.commit()
    finally:
        for name, listeners in usual.items():
            internals.set_listeners(session, name, listeners)


class JoinedSession:
    """A user's session that works on the connection of our own transaction, until `leave`."""

    def __init__(
        self, session: Session, connection: Connection, hooks: Callable[[], TransactionHooks]
    ) -> None:
        self.session, self._hooks = session, hooks
        self._connection: Connection | None = connection
        self._engine = connection.engine
        self._refusal: str | None = None
        session.bind = session.bind or self._engine
        # A session that picks its own binds would otherwise write beside the transaction.
        vars(session)["get_bind"] = functools.partial(self._get_bind, session.get_bind)
        self._as_made: object = None

    def hold_back_hooks(self) -> None:
        """Have the session's `after_commit` listeners wait for the real commit."""
        commits_of(self.session).joined = self._hooks

    def leave(self) -> None:
        """From now on it is an ordinary session."""
        self._connection = None
        if commits := vars(self.session).get(_COMMITS):
            commits.joined = None

    def retire(self, reason: str) -> None:
        """From now on it refuses to work, with this reason."""
        self._refusal = reason

    def remember_state(self) -> None:
        is_plain = not (self.session.info or _has_users_listeners(self.session))
        self._as_made = self._state() if is_plain else None

    @property
    def is_like_new(self) -> bool:
        """Whether it holds nothing but what it did at `remember_state`."""
        session = self.session
        if session.identity_map or session.new or session.info or session.in_nested_transaction():
            return False
        return session.is_active and self._state() == self._as_made

    def _state(self) -> object:
        root = self.session.get_transaction()
        attributes = {
            k: v for k, v in vars(self.session).items() if v is not root and v is not None
        }
        return _listeners_of(self.session.dispatch), attributes

    def _get_bind(self, usual: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._refusal:
            raise TransactionMisuse(self._refusal)
        bind: Engine | Connection = usual(*args, **options)
        if bind is self._engine or bind is self._connection:
            return self._connection or bind
        if not (self._connection and engines.joins_transaction(bind, self._engine.pool)):
            return bind
        if bind.get_execution_options() != self._engine.get_execution_options():
            raise TransactionMisuse(
                "the session has a bind whose execution options differ from the store's, and a "
                "guarded transaction has one connection: set them on that, with "
                "session.connection(execution_options=...)"
            )
        return self._connection


def _has_users_listeners(session: Session) -> bool:
    ours = (_note_session, _track_writes)
    return any(each not in ours for some in _listeners_of(session.dispatch) for each in some)


@event.listens_for(Session, "after_transaction_create")
def _note_session(session: Session, transaction: SessionTransaction) -> None:
    commits = vars(session).get(_COMMITS)
    if transaction.parent:
        if commits:
            commits.write_now(transaction.parent)  # its savepoint has not been sent yet
    else:
        if commits:
            commits.note_begin(transaction)
        for guard in guards.watching_guards():
            guard.outside.sessions.append(session)


@event.listens_for(Session, "after_begin")
def _track_writes(
    session: Session, transaction: SessionTransaction, connection: Connection
) -> None:
    if on_begin := vars(connection).get(ON_BEGIN):
        on_begin(session)
    if (commits := vars(session).get(_COMMITS)) and not transaction.parent:
        if commits.tracked is not transaction:
            commits.tracked, commits.writes = transaction, WriteTracker()
        vars(connection)[TRACKER] = commits.writes
