"""The session that a handler borrows, in its batch's transaction."""

import operator
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from onceward.keys.fence import Fence
from onceward.storage.engines import OUTSIDE
from onceward.storage.makers import Maker

_HOOKS = operator.attrgetter(
    "after_begin", "before_commit", "after_commit", "after_transaction_end"
)


class Loan:
    """Make it and take its fence down in the context that the handler runs in."""

    def __init__(self, make: Maker, connection: Connection) -> None:
        self.db: Any = make(join_transaction_mode="rollback_only", close_resets_only=False)
        self.session: Session = getattr(self.db, "sync_session", self.db)
        self.session.bind = connection
        if "binds" in make.kw or type(self.session).get_bind is not Session.get_bind:
            _reroute(self.session, connection)
        self.fence = Fence("the handler", self.session, connection)
        self.fence.put_up()

    @property
    def is_like_new(self) -> bool:
        """Then it serves the next message too: making one costs as much as a small handler."""
        session = self.session
        return session.is_active and not (
            session.identity_map
            or session.new
            or session.info
            or session.in_nested_transaction()
            or any(_HOOKS(session.dispatch))
        )

    def end(self) -> Session:
        """Return the session, which can now be committed and closed."""
        self.fence.take_down()
        self.fence.remove()
        return self.session


def _reroute(session: Session, connection: Connection) -> None:
    """A session that picks its own binds would write beside the transaction."""
    usual = session.get_bind

    def get_bind(*args: Any, **options: Any) -> Any:
        bind = usual(*args, **options)
        is_ours = bind.engine.pool is connection.engine.pool
        return connection if is_ours and not bind.get_execution_options().get(OUTSIDE) else bind

    session.get_bind = get_bind  # type: ignore[method-assign]
