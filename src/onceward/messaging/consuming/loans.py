"""The session that a handler borrows, in its batch's transaction."""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session, SessionEvents

from onceward.errors import TransactionMisuse
from onceward.keys.fence import CommitGuard
from onceward.storage.sessionmakers import Maker
from onceward.storage.sql.engines import is_inside

_EVENTS = [
    name for name in vars(SessionEvents) if name[0] != "_" and hasattr(Session.dispatch, name)
]
_hooks_of = operator.attrgetter(*_EVENTS)
_WAYS_IN = (
    *("add", "delete", "merge", "expunge", "expunge_all", "flush", "refresh"),
    *("execute", "scalar", "scalars", "get", "begin", "commit", "rollback", "close", "reset"),
)

# Not empty while its handler runs. Tasks that a handler starts keep a copy of its context.
_turn: contextvars.ContextVar[list[None] | None]
_turn = contextvars.ContextVar("onceward_turn", default=None)


class JoinedSession:
    """Make it and end it in the context that the handler runs in."""

    def __init__(self, make: Maker, connection: Connection) -> None:
        self.db: Any = make(join_transaction_mode="rollback_only", close_resets_only=False)
        self._session: Session = getattr(self.db, "sync_session", self.db)
        session = self._session
        session.bind = connection
        if "binds" in make.kw or type(session).get_bind is not Session.get_bind:
            _reroute(session, connection)
        vars(session)["begin"] = functools.partial(_begin_within, session)
        self.fence = CommitGuard("the handler", session, connection)
        self.fence.put_up()
        if self.db is not session:
            _keep_to_turns(session, *_WAYS_IN)
        is_plain = not (session.info or any(_hooks_of(session.dispatch)))
        self._as_made = self._traits() if is_plain else None

    @property
    def is_like_new(self) -> bool:
        """Then it can serve the next message: making one costs as much as a small handler."""
        session = self._session
        if session.identity_map or session.new or session.info or session.in_nested_transaction():
            return False
        return session.is_active and self._traits() == self._as_made

    def end(self) -> Session:
        """Return the session, which can now be committed and closed."""
        self.fence.take_down()
        self.fence.remove()
        return self._session

    def _traits(self) -> object:
        return _hooks_of(self._session.dispatch), {**vars(self._session), "_transaction": None}


def in_turns(handler: Callable[..., Any], connection: Connection) -> Callable[..., Any]:
    """A task that outlived its async handler would write in the next message's savepoint."""
    _keep_to_turns(connection, "execute", "scalar", "exec_driver_sql")

    async def handle(*args: object) -> object:
        token = _turn.set(turn := [None])
        try:
            return await handler(*args)
        finally:
            turn.clear()
            _turn.reset(token)

    return handle


def _keep_to_turns(holder: object, *methods: str) -> None:
    for name in methods:
        vars(holder)[name] = functools.partial(_if_in_turn, getattr(holder, name))


def _if_in_turn(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if _turn.get() == []:
        raise TransactionMisuse("the handler that started this task has ended: await it there")
    return method(*args, **options)


def _begin_within(session: Session, nested: bool = True) -> Any:
    """The transaction has begun already, so `with db.begin():` is a savepoint."""
    return type(session).begin(session, nested=True)


def _reroute(session: Session, connection: Connection) -> None:
    """A session that picks its own binds would write beside the transaction."""
    usual = session.get_bind

    def get_bind(*args: Any, **options: Any) -> Any:
        bind = usual(*args, **options)
        return connection if is_inside(bind, connection.engine.pool) else bind

    vars(session)["get_bind"] = get_bind
