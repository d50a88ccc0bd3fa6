"""A keyed Django request whose ORM writes, key and response are committed together."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created

from onceward.errors import StoreUnavailable, TransactionMisuse
from onceward.http.django.claim import DjangoClaim
from onceward.http.django.database import database_of
from onceward.http.exchange import IN_DOUBT, Exchange, unavailable
from onceward.http.guard import Guard
from onceward.http.responses import Headers, Response
from onceward.http.rules import Rules, is_failure
from onceward.http.writes import WriteTracker, is_write
from onceward.runtime.flow import Flow
from onceward.storage.sql.write_locks import holding_write_lock

_current: contextvars.ContextVar["DjangoExchange | None"]
_current = contextvars.ContextVar("onceward_django", default=None)


def guard(rules: Rules, caller: Callable[[Any], Any] | None, alias: str) -> Guard:
    connection_created.connect(_watch)
    return Guard(
        rules,
        caller,
        database_of(connections[alias]),
        lambda keyed, request: DjangoExchange(
            rules, DjangoClaim(alias, rules.policy, keyed.identity), keyed, request
        ),
    )


class DjangoExchange(Exchange):
    claim: DjangoClaim
    holds_whole_response = True
    stray: TransactionMisuse | None = None

    def __enter__(self) -> None:
        self._context = contextlib.ExitStack()
        self._context.enter_context(self._attempt)
        self._context.callback(_current.reset, _current.set(self))
        self._writes = WriteTracker()
        self._context.enter_context(self.claim.wrapper.execute_wrapper(self._note_statement))
        self._lock = self._context.enter_context(holding_write_lock(self.claim.database.file))

    def __exit__(self, *_: object) -> None:
        self._context.close()

    def settle(self, status: int, headers: Headers, body: bytes | None) -> Flow[Response | None]:
        if is_failure(status):
            return (yield from self.raised(self.error or RuntimeError(f"HTTP {status}")))
        if self.stray:  # the view caught it, and has answered without that write
            yield from self.raised(self.stray)
            raise self.stray
        self.claim.may_drop_writes = status >= 400
        self.claim.after_commit = self._lock.clear
        # An on_commit function is an effect too, which only a commit lets happen.
        has_written = self._writes.has_committed or self.claim.has_commit_hooks
        has_written = has_written and not self.claim.wrapper.needs_rollback
        commits = self.rules.commits(status, headers, self.keyed.path, has_written=has_written)
        try:
            yield from self._done(status, headers, body) if commits else self.claim.not_done()
        except StoreUnavailable as error:
            return (yield from self.raised(error)) or unavailable(error, IN_DOUBT)
        return None

    def _note_statement(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        result = execute(sql, params, many, context)
        self._writes.note(str(sql), context["cursor"].rowcount)
        return result


def _watch(connection: Any, **_: object) -> None:
    if _refuse_stray not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _refuse_stray)  # Django pops from the end


def _refuse_stray(execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
    """Each thread has a connection of its own, and only one holds the key."""
    if (exchange := _current.get()) and not exchange.claim.is_committed:
        ours, theirs = exchange.claim.wrapper, context["connection"]
        if theirs is not ours and theirs.alias == ours.alias and is_write(str(sql)):
            exchange.stray = TransactionMisuse(
                "this write is on another thread's connection, so it would commit apart from the "
                "request's idempotency key, and happen twice after a crash: use sync_to_async "
                "as it is by default, or transaction.on_commit, or another database alias"
            )
            raise exchange.stray
    return execute(sql, params, many, context)
