"""A keyed request whose writes, key and response are committed together."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from onceward.errors import StoreUnavailable
from onceward.http.exchange import IN_DOUBT, Exchange, unavailable
from onceward.http.identity import KeyedRequest
from onceward.http.responses import Headers, Response
from onceward.http.rules import Rules, is_failure
from onceward.keys.atomic_claims import TransactionClaim
from onceward.runtime.flow import Flow
from onceward.storage.sql import faults
from onceward.storage.sql.guards import GuardedTransaction
from onceward.storage.sql.transactions import OwnTransaction


class AtomicExchange(Exchange, ABC):
    """The rules of atomic mode. A subclass gives the handler its way into the transaction."""

    claim: TransactionClaim
    holds_whole_response = True

    def __init__(
        self,
        rules: Rules,
        new_transaction: Callable[[], OwnTransaction],
        keyed: KeyedRequest,
        request: Any,
    ) -> None:
        claim = TransactionClaim(new_transaction, rules.policy, keyed.identity, "the request")
        super().__init__(rules, claim, keyed, request)
        claim.on_claimed, claim.on_committed = self._join, self._after_commit

    def __enter__(self) -> None:
        self._context = contextlib.ExitStack()
        for scope in (self._attempt, self.claim.running(), *self._scopes()):
            self._context.enter_context(scope)

    def __exit__(self, *_: object) -> None:
        self._context.close()

    def settle(self, status: int, headers: Headers, body: bytes | None) -> Flow[Response | None]:
        guard = self.claim.guard
        assert guard
        if is_failure(status):  # perhaps a time-out, after which the handler is still at work
            self._free_key()
            self._after_rollback(has_ended=(yield from self.claim.abandon()))
            return None
        try:
            if self.rules.commits(
                status, headers, self.keyed.path, has_written=self._has_written()
            ):
                self.claim.last_work = self._last_work(status)
                yield from self._done(status, headers, body)
            else:
                guard.check()
                self._free_key()
                yield from self.claim.not_done()
                self._after_rollback(has_ended=True)
        except BaseException as error:
            yield from self.raised(error)
            if isinstance(error, StoreUnavailable):
                return unavailable(error, IN_DOUBT)
            raise
        return None

    def raised(self, error: BaseException) -> Flow[Response | None]:
        self._free_key()
        yield from super().raised(error)
        # The handler rolled back after a deadlock, which had taken the claim with it.
        if faults.fault_of(error) is faults.Fault.NO_SAVEPOINT:
            return unavailable(self.claim.store.unavailable(error), IN_DOUBT)
        return None

    @abstractmethod
    def _join(self, guard: GuardedTransaction) -> None:
        """Prepare the claimed transaction for the handler."""

    @abstractmethod
    def _scopes(self) -> list[contextlib.AbstractContextManager[Any]]:
        """Return what is entered around each part of the handler's work."""

    @abstractmethod
    def _has_written(self) -> bool:
        """Whether a 4xx answer would commit a write or a callback."""

    @abstractmethod
    def _last_work(self, status: int) -> tuple[Callable[[], None], bool]:
        """Return what settles the work that the handler left open, and whether that may write."""

    def _free_key(self) -> None:
        """Keep a background task or a late handler from writing what the retry will write too."""

    def _after_commit(self) -> None:
        pass

    def _after_rollback(self, *, has_ended: bool) -> None:
        pass
