"""Turns a middleware's options into its store and its kind of exchange, under any server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onceward.errors import ConfigurationError
from onceward.http.exchange import Exchange
from onceward.http.identity import KeyedRequest
from onceward.http.rules import Rules
from onceward.keys.leased import LeasedClaim, Leases
from onceward.storage import fixtures
from onceward.storage.base import Store
from onceward.storage.registry import StoreLike, open_store

if TYPE_CHECKING:
    from flask_sqlalchemy import SQLAlchemy

    from onceward.keys.atomic_claims import JoinedClaim
    from onceward.keys.sessions import Sessions
    from onceward.storage.sessionmakers import Maker


def check_caller(caller: object) -> None:
    if not (caller is None or callable(caller)):
        raise ConfigurationError("caller must be a function of the request")


@dataclass
class MiddlewareConfig:
    rules: Rules
    caller: Callable[[Any], Any] | None
    store: Store
    new_exchange: Callable[[KeyedRequest, Any], Exchange]
    sessions: "Sessions | None" = None

    def __post_init__(self) -> None:
        check_caller(self.caller)

    @classmethod
    def of(
        cls,
        rules: Rules,
        caller: Callable[[Any], Any] | None,
        store: "StoreLike | SQLAlchemy | None",
        *,
        atomic: bool = False,
        session: "Maker | None" = None,
        flask_app: object = None,
    ) -> "MiddlewareConfig":
        if atomic:
            from onceward.keys.sessions import SessionClaim, Sessions

            sessions = Sessions(store, session, "atomic=True", flask_app)

            def claim(keyed: KeyedRequest) -> SessionClaim:
                joining = sessions.for_request(keyed.method)
                return SessionClaim(joining, rules.policy, keyed.identity, "the request")

            return cls(rules, caller, sessions.store, _atomic_exchanges(rules, claim), sessions)
        if session is not None:
            raise ConfigurationError("session is for atomic mode: add atomic=True")
        fixture = fixtures.in_transaction(store)
        opened = open_store(fixture.bind.engine if fixture else store, flask_app)
        usual, is_testing = opened.part(Leases), fixtures.is_testing()

        def leased(keyed: KeyedRequest, request: Any) -> Exchange:
            leases = usual
            if is_testing or fixtures.joined:
                leases = fixtures.for_leased_keys(opened, store).part(Leases)
            return Exchange(
                rules, LeasedClaim(leases, rules.policy, keyed.identity), keyed, request
            )

        return cls(rules, caller, opened, leased)

    @classmethod
    def of_django(
        cls, rules: Rules, caller: Callable[[Any], Any] | None, alias: str
    ) -> "MiddlewareConfig":
        """Return the config that keeps keys in the transaction of one of Django's connections."""
        from onceward.keys.django_claims import DjangoClaim
        from onceward.storage.sql.adapters.django import of_alias

        def claim(keyed: KeyedRequest) -> DjangoClaim:
            return DjangoClaim(alias, rules.policy, keyed.identity, "the request")

        return cls(rules, caller, of_alias(alias).store, _atomic_exchanges(rules, claim))


def _atomic_exchanges(
    rules: Rules, claim: Callable[[KeyedRequest], "JoinedClaim"]
) -> Callable[[KeyedRequest, Any], Exchange]:
    from onceward.http.atomic import AtomicExchange  # which loads SQLAlchemy

    return lambda keyed, request: AtomicExchange(rules, claim(keyed), keyed, request)
