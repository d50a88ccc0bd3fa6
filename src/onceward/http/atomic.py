"""A keyed request whose writes, key and response are committed together."""

import contextlib
from typing import Any

from sqlalchemy import Connection, Engine, event, exc

from onceward.errors import StoreUnavailable
from onceward.http import stalls
from onceward.http.exchange import IN_DOUBT, Exchange, unavailable
from onceward.http.identity import KeyedRequest
from onceward.http.responses import Headers, Response
from onceward.http.rules import Rules, is_failure
from onceward.http.sessions import Sessions
from onceward.http.strays import OutsideWriteGuard, has_unflushed
from onceward.http.writes import WriteTracker
from onceward.keys.transaction import TransactionClaim
from onceward.runtime import background
from onceward.runtime.background import TIMEOUT
from onceward.runtime.flow import Flow
from onceward.storage.sql import faults
from onceward.storage.sql.write_locks import holding_write_lock

_TRACKER = "onceward_writes"


class AtomicExchange(Exchange):
    claim: TransactionClaim
    holds_whole_response = True

    def __init__(self, rules: Rules, sessions: Sessions, keyed: KeyedRequest, request: Any) -> None:
        self._store = sessions.store
        claim = TransactionClaim(self._store, rules.policy, keyed.identity)
        super().__init__(rules, claim, keyed, request)
        self._session = sessions.for_request()
        self._watch = OutsideWriteGuard(self._store)

    def __enter__(self) -> None:
        connection = self.claim.connection
        self._session.join(connection)
        self._writes = _track_writes(connection)
        self._context = contextlib.ExitStack()
        for part in (self._attempt, self._session, self._watch, stalls.holding_locks(connection)):
            self._context.enter_context(part)
        self._lock = self._context.enter_context(holding_write_lock(self._store.file))

    def __exit__(self, *_: object) -> None:
        self._context.close()

    def settle(self, status: int, headers: Headers, body: bytes | None) -> Flow[Response | None]:
        # A background task, or a handler that timed out, may still write. If the key is free, the
        # retry would write that again, so the session stays shut and the watch stays on.
        path, has_written = self.keyed.path, self._writes.has_committed
        commits = self.rules.commits(status, headers, path, has_written=has_written)
        try:
            if is_failure(status):
                yield from self._abandon()
                return None
            self._plan_last_work(keep=commits and status < 400)
            yield from self._done(status, headers, body) if commits else self.claim.not_done()
        except BaseException as error:
            yield from self.raised(error)
            if isinstance(error, StoreUnavailable):
                return unavailable(error, IN_DOUBT)
            raise
        finally:
            self._lock.clear()
        if commits:
            self._session.leave()
            self._watch.active = False
        else:
            self._session.retire()
        return None

    def raised(self, error: BaseException) -> Flow[Response | None]:
        self._session.retire()
        yield from super().raised(error)
        # The handler rolled back after a deadlock, which had taken the claim with it.
        if faults.fault_of(error) is faults.Fault.NO_SAVEPOINT:
            return unavailable(self._store.unavailable(error), IN_DOUBT)
        return None

    def close(self) -> Flow[None]:
        return self._session.close()

    def _plan_last_work(self, *, keep: bool) -> None:
        session = self._session.blocking if self._session.in_use else None

        def end() -> None:
            if keep or self._watch.caught:
                self._watch.check()
            if session:
                (session.commit if keep else session.rollback)()

        self.claim.last_work = end, bool(keep and session and has_unflushed(session))

    def _abandon(self) -> Flow[None]:
        self._session.retire()
        if (yield background.finished(self.claim.abandon(), TIMEOUT)) and self._session.in_use:
            with contextlib.suppress(exc.SQLAlchemyError):
                self._session.blocking.close()


def _track_writes(connection: Connection) -> WriteTracker:
    # One listener for all connections, because adding one to each request's is slow.
    if not event.contains(Engine, "after_cursor_execute", _note_statement):
        event.listen(Engine, "after_cursor_execute", _note_statement)
    tracker = vars(connection)[_TRACKER] = WriteTracker()
    return tracker


def _note_statement(connection: Connection, cursor: Any, statement: str, *_: object) -> None:
    if tracker := vars(connection).get(_TRACKER):
        tracker.note(statement, cursor.rowcount)
