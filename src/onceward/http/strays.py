"""Stopping a keyed request from writing on a connection that does not hold its key."""

import contextlib
import contextvars
from typing import Any

from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.orm import Session

from onceward.errors import TransactionMisuse
from onceward.http.writes import is_write
from onceward.runtime.flow import restore
from onceward.storage.sql.engines import OUTSIDE, database_of
from onceward.storage.sql.store import SqlStore

_current: contextvars.ContextVar["OutsideWriteGuard | None"]
_current = contextvars.ContextVar("onceward_strays", default=None)


class OutsideWriteGuard:
    """Refuses the write itself, not its commit, which may come only after the response."""

    def __init__(self, store: SqlStore) -> None:
        self._pool = store.engine.pool
        # Beside a URL, the user's `get_db` cannot but be on an engine of its own.
        self._database = (
            None if store.is_users_engine or store.in_memory else database_of(store.url)
        )
        self.active = True
        self.sessions: set[Session] = set()
        self.caught: TransactionMisuse | None = None
        for target, name, listener in (
            (Engine, "before_cursor_execute", _check_statement),
            (Session, "after_transaction_create", _note_session),
        ):
            if not event.contains(target, name, listener):
                event.listen(target, name, listener)

    def __enter__(self) -> None:
        self._reset = _current.set(self)

    def __exit__(self, *_: object) -> None:
        restore(self._reset)

    def watches(self, bind: Engine | Connection) -> bool:
        if not self.active or bind.get_execution_options().get(OUTSIDE):
            return False
        engine = bind.engine
        return engine.pool is self._pool or bool(
            self._database and self._database == database_of(engine.url)
        )

    def check(self) -> None:
        """Raise if a write was refused, or another session is saving one for later."""
        for session in list(self.sessions):
            with contextlib.suppress(exc.UnboundExecutionError):
                if has_unflushed(session) and self.watches(session.get_bind()):
                    session.flush()
        if self.caught:
            raise self.caught


def has_unflushed(session: Session) -> bool:
    return bool(session.new or session.dirty or session.deleted)


def _check_statement(
    connection: Connection, _: object, statement: str, __: object, context: Any, ___: object
) -> None:
    watch = _current.get()
    if not (watch and watch.watches(connection)):
        return
    if context and context.execution_options.get(OUTSIDE):
        return
    if is_write(statement):
        watch.caught = TransactionMisuse(
            "this write would commit apart from the request's idempotency key, and happen twice "
            "after a crash: get the session from onceward.current_session. If it is meant to "
            f"be outside, use engine.execution_options({OUTSIDE}=True)"
        )
        raise watch.caught


def _note_session(session: Session, _: object) -> None:
    if (watch := _current.get()) and watch.active:
        watch.sessions.add(session)
