"""The session that a handler borrows, in its batch's transaction."""

import contextvars
import functools
import operator
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionEvents

from onceward.errors import TransactionMisuse
from onceward.keys.fence import Fence
from onceward.storage.engines import OUTSIDE
from onceward.storage.makers import Maker

_HOOKS = operator.attrgetter(
    *(name for name in vars(SessionEvents) if hasattr(Session.dispatch, name) and name[0] != "_")
)

_current: contextvars.ContextVar["Loan | None"] = contextvars.ContextVar(
    "onceward_loan", default=None
)


class Loan:
    """Make it and end it in the context that the handler runs in."""

    def __init__(self, make: Maker, connection: Connection) -> None:
        self.db: Any = make(join_transaction_mode="rollback_only", close_resets_only=False)
        self.session = session = getattr(self.db, "sync_session", self.db)
        session.bind = connection
        if "binds" in make.kw or type(session).get_bind is not Session.get_bind:
            _reroute(session, connection)
        session.begin = functools.partial(_begin_within, session)
        self.fence = Fence("the handler", session, connection)
        self.fence.put_up()
        self.is_over = False
        _current.set(self)
        self._as_made = self._attributes() if self._is_bare() else None

    @property
    def is_like_new(self) -> bool:
        """Then it can serve the next message: making one costs as much as a small handler."""
        return self._is_bare() and self._attributes() == self._as_made

    def end(self) -> Session:
        """Return the session, which can now be committed and closed."""
        self.is_over = True
        _current.set(None)
        self.fence.take_down()
        self.fence.remove()
        return self.session  # type: ignore[no-any-return]

    def _is_bare(self) -> bool:
        session = self.session
        return session.is_active and not (
            session.identity_map
            or session.new
            or session.info
            or session.in_nested_transaction()
            or any(_HOOKS(session.dispatch))
        )

    def _attributes(self) -> dict[str, object]:
        return {**vars(self.session), "_transaction": None}


def refuse_stragglers(connection: Connection) -> None:
    """A task that outlives its handler would write in the next message's savepoint."""

    @event.listens_for(connection, "before_cursor_execute")
    def check(*_: object) -> None:
        if (loan := _current.get()) and loan.is_over:
            raise TransactionMisuse("the handler that started this task has ended: await it there")


def _begin_within(session: Session, nested: bool = True) -> Any:
    """The transaction has begun already, so `with db.begin():` is a savepoint."""
    return type(session).begin(session, nested=True)


def _reroute(session: Session, connection: Connection) -> None:
    """A session that picks its own binds would write beside the transaction."""
    usual = session.get_bind

    def get_bind(*args: Any, **options: Any) -> Any:
        bind = usual(*args, **options)
        is_ours = bind.engine.pool is connection.engine.pool
        return connection if is_ours and not bind.get_execution_options().get(OUTSIDE) else bind

    session.get_bind = get_bind  # type: ignore[method-assign]
