"""One middleware's rules and store, whatever server it runs under."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onceward.errors import ConfigurationError
from onceward.http.exchange import Exchange
from onceward.http.identity import KeyedRequest
from onceward.http.rules import Rules
from onceward.keys.leased import LeasedClaim, Leases
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store

if TYPE_CHECKING:
    from onceward.http.sessions import Sessions
    from onceward.storage.sessionmakers import Maker

# Set on a request, to its store and its exchange, while its handler runs.
CLAIMED = "onceward.claimed"
# A larger body is read and compared in a thread.
COMPARED_ON_THE_LOOP = 1 << 17


@dataclass
class Guard:
    rules: Rules
    caller: Callable[[Any], Any] | None
    store: Store
    start: Callable[[KeyedRequest, Any], Exchange]
    sessions: "Sessions | None" = None

    def __post_init__(self) -> None:
        if not (self.caller is None or callable(self.caller)):
            raise ConfigurationError("caller must be a function of the request")

    @classmethod
    def of(
        cls,
        rules: Rules,
        caller: Callable[[Any], Any] | None,
        store: "StoreLike | None",
        *,
        atomic: bool = False,
        session: "Maker | None" = None,
    ) -> "Guard":
        if atomic:
            from onceward.http.sessions import SessionExchange, Sessions

            sessions = Sessions(store, session)
            start = functools.partial(SessionExchange, rules, sessions)
            return cls(rules, caller, sessions.store, start, sessions)
        if session is not None:
            raise ConfigurationError("session is for atomic mode: add atomic=True")
        opened = open_store(store)
        leases = opened.part(Leases)

        def leased(keyed: KeyedRequest, request: Any) -> Exchange:
            return Exchange(
                rules, LeasedClaim(leases, rules.policy, keyed.identity), keyed, request
            )

        return cls(rules, caller, opened, leased)

    def exchange(self, keyed: KeyedRequest, request: Any, marks: Mapping[str, Any]) -> Exchange:
        if CLAIMED in marks and self._is_same_claim(marks[CLAIMED], keyed):
            raise ConfigurationError(
                "two IdempotencyMiddleware layers claim this request's key in one store: "
                "remove one, or give it another name"
            )
        return self.start(keyed, request)

    def _is_same_claim(self, claimed: tuple[Store, Exchange], keyed: KeyedRequest) -> bool:
        store, outer = claimed
        return store is self.store and outer.keyed.identity.id == keyed.identity.id
