"""The SQLAlchemy session of a request under `atomic=True`."""

import contextvars
import threading
from typing import Any, NoReturn, cast

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from onceward.errors import ConfigurationError, OutsideAttempt, TransactionMisuse
from onceward.runtime.flow import Flow, restore
from onceward.storage.registry import StoreLike
from onceward.storage.sessionmakers import Maker, maker_for, store_with
from onceward.storage.sql.db import CallerTransaction
from onceward.storage.sql.engines import OUTSIDE, is_inside
from onceward.storage.sql.store import SqlStore

_current: contextvars.ContextVar["RequestSession"] = contextvars.ContextVar("onceward_session")


def current_session() -> Any:
    """The request's Session, or its AsyncSession if the middleware has an async engine."""
    try:
        request = _current.get()
    except LookupError:
        raise OutsideAttempt(
            "current_session() works only in a request under IdempotencyMiddleware(atomic=True)"
        ) from None
    return request.get()


class Sessions:
    """Where a middleware's sessions come from."""

    def __init__(self, store: "StoreLike | None", maker: Maker | None) -> None:
        opened = store_with(maker, store)
        if not isinstance(opened, SqlStore):
            raise ConfigurationError(
                "atomic=True keeps the key in the transaction of the handler's writes, which "
                "Redis cannot join: give the handler's SQL database as the store, or drop atomic"
            )
        self.store, self.make = opened, maker_for(opened, maker)

    def for_request(self) -> "RequestSession":
        return RequestSession(self)


class RequestSession:
    """Made when first asked for. From `join` to `leave`, it works in the key's transaction."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._engine = sessions.store.engine
        self._lock = threading.Lock()
        self._session: Session | AsyncSession | None = None
        self._connection: Connection | None = None
        self._retired = False
        self.db: CallerTransaction | None = None

    def __enter__(self) -> None:
        self._reset = _current.set(self)

    def __exit__(self, *_: object) -> None:
        restore(self._reset)

    def get(self) -> Session | AsyncSession:
        with self._lock:
            if self._session is None:
                self._session = self._sessions.make()
                self.db = CallerTransaction(self._session)
                self._adopt(self.blocking)
            return self._session

    @property
    def blocking(self) -> Session:
        assert self.db
        return cast(Session, self.db.blocking)

    @property
    def in_use(self) -> bool:
        return self.db is not None and self.blocking.in_transaction()

    def join(self, connection: Connection) -> None:
        self._connection = connection

    def leave(self) -> None:
        """From now on it is an ordinary session."""
        self._connection = None

    def retire(self) -> None:
        """From now on it refuses to work."""
        self._retired = True

    def end(self, status: int) -> Flow[None]:
        """In a request without a key, settle what the handler left open."""
        if self.db and self.in_use:
            yield self.db.step(self.blocking.commit if status < 400 else self.blocking.rollback)

    def close(self) -> Flow[None]:
        if self.db and self.in_use and not self._retired:
            yield self.db.step(self.blocking.close)

    def _adopt(self, session: Session) -> None:
        session.bind = session.bind or self._engine
        if not (self._connection or self._retired):
            return
        usual = session.get_bind

        def get_bind(*args: Any, **options: Any) -> Engine | Connection:
            if self._retired:
                _refuse_stragglers()
            bind = usual(*args, **options)
            if not (self._connection and is_inside(bind, self._engine.pool)):
                return bind
            if bind.get_execution_options() != self._engine.get_execution_options():
                raise TransactionMisuse(
                    "the session has a bind whose execution options differ from the store's, "
                    "and a keyed request has one connection: set them on that, with "
                    "session.connection(execution_options=...)"
                )
            return self._connection

        session.get_bind = get_bind  # type: ignore[method-assign]
        # So that the handler's commit() and rollback() end only a savepoint.
        session.join_transaction_mode = "create_savepoint"


def _refuse_stragglers() -> NoReturn:
    raise TransactionMisuse(
        "this request's answer has freed its key, and committed nothing. What its session "
        "wrote now would be written a second time by the retry. For a write that may repeat, "
        f"use engine.execution_options({OUTSIDE}=True)"
    )
