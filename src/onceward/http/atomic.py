"""A keyed request whose writes, key and response are committed together."""

import contextlib
from typing import Any

from sqlalchemy import exc

from onceward.errors import StoreUnavailable
from onceward.http.exchange import Exchange, unavailable
from onceward.http.responses import Headers, Response
from onceward.http.rules import Rules
from onceward.http.sessions import Sessions
from onceward.http.strays import StrayWatch
from onceward.keys.identity import Identity
from onceward.keys.sql import holding_write_lock
from onceward.keys.transaction import TransactionClaim
from onceward.storage import dialects, jobs
from onceward.storage.base import TIMEOUT
from onceward.storage.flow import Flow

_IN_DOUBT = "The request took effect once or not at all."


class AtomicExchange(Exchange):
    __slots__ = ("_context", "_lock", "_session", "_store", "_watch")

    claim: TransactionClaim
    holds_whole_response = True

    def __init__(
        self, rules: Rules, sessions: Sessions, identity: Identity, request: Any, path: str
    ) -> None:
        self._store = sessions.store
        super().__init__(
            rules, TransactionClaim(self._store, rules.policy, identity), request, path
        )
        self._session = sessions.for_request()
        self._watch = StrayWatch(self._store.engine)

    def __enter__(self) -> None:
        self._session.join(self.claim.connection)
        self._context = contextlib.ExitStack()
        for part in (self._attempt, self._session, self._watch):
            self._context.enter_context(part)
        self._lock = self._context.enter_context(holding_write_lock(self._store.file))

    def __exit__(self, *_: object) -> None:
        self._context.close()

    def settle(self, status: int, headers: Headers, body: bytes | None) -> Flow[Response | None]:
        try:
            if status >= 500:
                yield from self._abandon()
                return None
            yield from self._end_session(keep=status < 400)
            yield from super().settle(status, headers, body)
        except BaseException as error:
            self._session.retire()
            yield from self.claim.raised(error)
            if isinstance(error, StoreUnavailable):
                return unavailable(error, _IN_DOUBT)
            raise
        finally:
            self._stop_watching()
        if status == 408:
            self._session.retire()
        self._session.leave()
        return None

    def raised(self, error: BaseException) -> Flow[Response | None]:
        self._session.retire()
        self._stop_watching()
        yield from self.claim.raised(error)
        # The handler rolled back after a deadlock, which had taken the claim with it.
        if dialects.fault_of(error) is dialects.Fault.NO_SAVEPOINT:
            return unavailable(self._store.unavailable(error), _IN_DOUBT)
        return None

    def close(self) -> Flow[None]:
        return self._session.close()

    def _end_session(self, *, keep: bool) -> Flow[None]:
        session = self._session.blocking if self._session.in_use else None

        def end() -> None:
            if keep or self._watch.caught:
                self._watch.check()
            if session:
                (session.commit if keep else session.rollback)()

        if self._watch.sessions or self._watch.caught or session:
            unflushed = session and keep and (session.new or session.dirty or session.deleted)
            yield from self.claim.last_writes(end, slow=bool(unflushed))

    def _abandon(self) -> Flow[None]:
        # A time-out middleware answers while the handler is still at work.
        self._session.retire()
        if (yield jobs.finished(self.claim.abandon(), TIMEOUT)) and self._session.in_use:
            with contextlib.suppress(exc.SQLAlchemyError):
                self._session.blocking.close()

    def _stop_watching(self) -> None:
        self._watch.active = False
        self._lock.clear()
